//! Converts columns between the types that files store and the *plain* types of a work table, in which one step of a
//! job hands its rows to the next.
//!
//! Files have many Arrow layouts for one kind of value, and a work table has one. For example, a UUID is 16 bytes in a
//! Parquet file, and text in a work table. No conversion here changes a value: it fails instead.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, SchemaRef};
use rowferry_core::terms::{COLUMNS, TYPES};
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_data::{
    ConversionError, SqlType, Tags, build_batch, convert, describe, format_uuid, plain_type, to_plain, uuid,
};
use rowferry_job::Format;

pub(super) use crate::arrays::{cast, convert_each, type_mismatch};
use crate::nested::{inner_fields, leaves, map_leaves, rebuilt};
use crate::storage::rewound;
use crate::{Codec, Emit, Reader, intervals};

/// The metadata key with which Arrow says what a field's values stand for.
pub(super) const EXTENSION: &str = "ARROW:extension:name";
/// The value of [`EXTENSION`] for 16 bytes that are a UUID.
pub(super) const UUID: &str = "arrow.uuid";
/// The metadata key of a field whose values would lose their meaning. Its value says what they are, for the message.
/// The file's other columns can still be read.
pub(super) const UNREADABLE: &str = "rowferry.unreadable";

/// Returns the field in which a transfer reads a file's column. `stated_type` is the column's entry in `types`, to
/// which the agent converts it later. So a text file's column stays text, and a UUID may stay bytes.
pub(super) fn source_field(field: &Field, stated_type: Option<&SqlType>, format: Format) -> Result<Field> {
    let untagged = |data_type| Field::new(field.name(), data_type, field.is_nullable());
    match stated_type {
        Some(_) if format.is_text() => Ok(untagged(DataType::Utf8).with_notation(field.notation().as_ref())),
        Some(SqlType::Binary) if is_uuid(field) => Ok(untagged(field.data_type().clone())),
        _ => plain_field(field),
    }
}

fn is_uuid(field: &Field) -> bool {
    field.data_type() == &DataType::FixedSizeBinary(16)
        && field.metadata().get(EXTENSION).is_some_and(|name| name == UUID)
}

/// Returns the field in which a work table holds a file's column. It fails if any part is marked as [`UNREADABLE`].
pub(super) fn plain_field(field: &Field) -> Result<Field> {
    if let Some(kind) = leaves(field).iter().find_map(|leaf| leaf.metadata().get(UNREADABLE)) {
        let name = field.name();
        return Err(fault!(Unsupported, "column `{name}` holds {kind}, which rowferry cannot read")
            .with_hint(format!("write it as text, or leave it out with {COLUMNS}")));
    }
    Ok(map_leaves(field, &mut |leaf| {
        if is_uuid(leaf) {
            let mut text = leaf.clone().with_data_type(DataType::Utf8).with_meaning(SqlType::Uuid);
            text.metadata_mut().remove(EXTENSION);
            return text;
        }
        let plain = leaf.clone().with_data_type(plain_type(leaf.data_type()));
        match leaf.data_type() {
            DataType::Duration(_) | DataType::Interval(_) => plain.with_meaning(SqlType::Interval),
            _ => plain,
        }
    }))
}

/// Reads all rows of a target's own file, in the plain types of `output`.
pub(super) fn read_all_as(codec: &dyn Codec, file: &File, output: &SchemaRef, emit: Emit<'_>) -> Result<()> {
    let reader = Reader::plain(&|| Ok(()));
    let file_schema = codec.schema(&|visit| visit(rewound(file)?), &reader)?;
    let all_columns = Vec::from_iter(0..output.fields().len());
    let mut rows_before = 0;
    codec.read(rewound(file)?, &file_schema, &all_columns, &reader, &mut |batch| {
        let converted = typed(&batch, output, rows_before)?;
        rows_before += batch.num_rows() as u64;
        emit(converted)
    })
}

/// Converts a batch that a codec has read to the plain types of `output`. `rows_before` counts the rows before it,
/// so that a fault can name its row.
pub(super) fn typed(batch: &RecordBatch, output: &SchemaRef, rows_before: u64) -> Result<RecordBatch> {
    let mut arrays = Vec::new();
    for (values, field) in batch.columns().iter().zip(output.fields()) {
        arrays.push(rebuilt(values, field, &plain_values).map_err(|error| {
            let hint =
                format!("correct the value, or give the column another type with {TYPES}, such as text");
            error.at(field.name(), &describe(field.data_type()), rows_before, &hint)
        })?);
    }
    build_batch(output, arrays, batch.num_rows())
        .or_fault(Code::BadFile, "read the file as its schema describes it")
}

/// Converts a file's values that are not nested to the plain type of `to`.
pub(super) fn plain_values(values: &ArrayRef, to: &Field) -> Result<ArrayRef, ConversionError> {
    match values.as_fixed_size_binary_opt() {
        Some(ids) if to.meaning() == Some(SqlType::Uuid) => {
            let texts = ids.iter().map(|id| Some(format_uuid(id?.try_into().ok()?)));
            Ok(Arc::new(texts.collect::<StringArray>()))
        }
        _ => convert(&to_plain(values)?, to.data_type()),
    }
}

/// Converts plain values to the type of a file's `column`, for writing. It fails unless that type holds them exactly.
pub(super) fn to_file_type(values: &ArrayRef, column: &Field) -> Result<ArrayRef, ConversionError> {
    if values.data_type() == column.data_type() {
        return Ok(Arc::clone(values));
    }
    rebuilt(values, column, &|values, to| match (values.data_type(), to.data_type()) {
        (from, to) if from == to => Ok(Arc::clone(values)),
        (DataType::Utf8, DataType::FixedSizeBinary(16)) => uuid_bytes(values.as_string()),
        (DataType::Utf8, to @ (DataType::Interval(_) | DataType::Duration(_))) => {
            intervals::parse_as(values.as_string(), to)
        }
        // Another kind of list first becomes an ordinary one, whose items can then be converted.
        (from, DataType::List(_)) if let [item] = inner_fields(from)[..] => {
            to_file_type(&cast(values, &DataType::List(Arc::clone(item)))?, to)
        }
        (_, to) => cast_exactly(values, to),
    })
}

/// The fault for a value that a file's `column` cannot hold. `rows_before` counts the rows before its batch.
pub(super) fn unfit(error: ConversionError, column: &Field, rows_before: u64) -> Fault {
    error.at(column.name(), &column.type_name(), rows_before, "correct the value, or load a new file")
}

/// Parses UUIDs into their 16 bytes.
fn uuid_bytes(texts: &StringArray) -> Result<ArrayRef, ConversionError> {
    let ids = convert_each(texts, "the value is not a UUID", uuid)?;
    let ids = FixedSizeBinaryArray::try_from_sparse_iter_with_size(ids.into_iter(), 16);
    Ok(Arc::new(ids.map_err(|_| type_mismatch())?))
}

/// Casts values, and fails if any would change. Arrow's casts round, and give NULL for what does not fit. So the
/// result is cast back, and compared.
fn cast_exactly(values: &ArrayRef, to: &DataType) -> Result<ArrayRef, ConversionError> {
    let cast_leniently = |values: &ArrayRef, to| {
        cast_with_options(values, to, &CastOptions::default()).map_err(|_| type_mismatch())
    };
    let stored = cast_leniently(values, to)?;
    let back = cast_leniently(&stored, values.data_type())?;
    if *back == **values {
        return Ok(stored);
    }
    let row = (0..values.len()).find(|row| *back.slice(*row, 1) != *values.slice(*row, 1));
    Err(ConversionError::new(row.unwrap_or(0), "the file's own type cannot hold the value exactly"))
}

/// Whether a load has given a file's number column, which the file has as `earlier`, another type.
pub(crate) fn is_widened(earlier: &Field, next: &Field) -> bool {
    let holding = |field: &Field| SqlType::holding(&plain_type(field.data_type()));
    earlier.data_type().is_numeric() && next.data_type().is_numeric() && holding(earlier) != holding(next)
}
