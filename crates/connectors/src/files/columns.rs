//! A file's columns, in the types that a work table holds.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, SchemaRef};
use rowferry_job::Format;
use rowferry_types::{
    Code, OrFault, Result, SqlType, Tags, batch_of, convert, describe, fault, plain_type, to_json, to_plain,
    uuid_text,
};

use super::limits::inner_types;
use super::storage::rewound;
use super::{Codec, Emit, Reader};
use crate::source::SET_TYPES;

/// Arrow's own mark for 16 bytes that are a UUID.
pub(super) const UUID: (&str, &str) = ("ARROW:extension:name", "arrow.uuid");

/// A file's column as a transfer reads it. `asked` is its entry in `types`.
pub(super) fn source_field(field: &Field, asked: Option<&SqlType>, format: Format) -> Result<Field> {
    let text = Field::new(field.name(), DataType::Utf8, field.is_nullable());
    match asked {
        Some(_) if format.is_text() => Ok(text.with_notation(field.notation().as_ref())),
        Some(SqlType::Json | SqlType::Text) if holds_union(field.data_type()) => Ok(text.with_nullable(true)),
        _ if holds_union(field.data_type()) => Err(fault!(
            Unsupported,
            "column `{}` holds a union of several types; make it json with `types`, or leave it out with `columns`",
            field.name()
        )),
        None | Some(SqlType::Uuid | SqlType::Text)
            if field.metadata().get(UUID.0).is_some_and(|name| name == UUID.1) =>
        {
            Ok(text.with_meaning(SqlType::Uuid))
        }
        _ => plain_field(field),
    }
}

/// Reads all of a file as the types of `output`.
pub(super) fn read_as(codec: &dyn Codec, file: &File, output: &SchemaRef, emit: Emit<'_>) -> Result<()> {
    let (reader, mut before) = (Reader::plain(&|| Ok(())), 0);
    let stored = codec.schema(&|visit| visit(rewound(file)?), &reader)?;
    codec.read(rewound(file)?, &stored, &Vec::from_iter(0..output.fields().len()), &reader, &mut |batch| {
        before += batch.num_rows() as u64;
        emit(typed(&batch, output, before - batch.num_rows() as u64)?)
    })
}

pub(super) fn typed(batch: &RecordBatch, output: &SchemaRef, before: u64) -> Result<RecordBatch> {
    let typed = |(column, field): (&ArrayRef, &Arc<Field>)| {
        let plain = match column.as_fixed_size_binary_opt() {
            Some(ids) if field.meaning() == Some(SqlType::Uuid) => Ok(Arc::new(
                ids.iter().map(|id| Some(uuid_text(id?.try_into().ok()?))).collect::<StringArray>(),
            ) as ArrayRef),
            _ if holds_union(column.data_type()) => to_json(column).map(|json| Arc::new(json) as ArrayRef),
            _ => to_plain(column),
        };
        plain
            .and_then(|plain| convert(&plain, field.data_type()))
            .map_err(|misfit| misfit.at(field.name(), &describe(field.data_type()), before, SET_TYPES))
    };
    let typed = batch.columns().iter().zip(output.fields()).map(typed).collect::<Result<_>>()?;
    batch_of(output, typed, batch.num_rows())
        .or_fault(Code::BadFile, "read the file as its schema describes it")
}

/// A file's column as a work table holds it.
pub(super) fn plain_field(field: &Field) -> Result<Field> {
    if holds_union(field.data_type()) {
        return Err(fault!(
            Unsupported,
            "column `{}` holds a union of several types, which rowferry cannot write; give it one type",
            field.name()
        ));
    }
    let plain = field.clone().with_data_type(plain_type(field.data_type()));
    let is_span = matches!(field.data_type(), DataType::Duration(_) | DataType::Interval(_));
    Ok(if is_span { plain.with_meaning(SqlType::Interval) } else { plain })
}

fn holds_union(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Union(..)) || inner_types(data_type).into_iter().any(holds_union)
}
