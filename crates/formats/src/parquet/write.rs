//! Writes a Parquet file's next version, which keeps the column types, the compression and the metadata of the
//! earlier version if it builds on one.
//!
//! A load's input is stored as Parquet files called *segments*, whose pages are copied where that is possible. The
//! *ledger* is the file's own record of the last batch that each load has committed. `notes` are the footer's key-value
//! metadata.

use std::fs::File;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use rowferry_core::Result;
use rowferry_data::build_batch;

use super::errors::unwritable;
use super::file::ParquetFile;
use super::row_groups::{RowGroupWriter, SegmentPages};
use super::schema::{self, FieldForms};
use super::{metadata, values};
use crate::calendar::{Notes, declare_gregorian};
use crate::columns::{is_widened, to_file_type, typed, unfit};
use crate::{LEDGER_KEY, Version};

/// A column with more distinct values than fit in here gains little from a dictionary, and hashing them is slow.
const LARGEST_DICTIONARY: usize = 128 << 10;

/// Writes the whole file to `out`: the earlier rows if the version appends, the new rows, and the ledger. `compression`
/// is the one that the load's options state.
pub(super) fn write(out: File, version: Version<'_>, compression: Option<Compression>) -> Result<()> {
    let Version { earlier, appends, schema, ledger, mut segments, batches, alive: check_cancelled, .. } =
        version;
    let earlier = match earlier {
        Some(file) => Some(ParquetFile::open(file, check_cancelled)?),
        None => None,
    };
    let (columns, notes) = next_columns_and_metadata(earlier.as_ref(), schema);
    // Readers such as pyarrow take the file's metadata from its Arrow schema.
    let stored_fields: Vec<_> = columns.iter().map(|column| column.stored.clone()).collect();
    let stored_schema = Arc::new(Schema::new_with_metadata(stored_fields, notes.clone()));

    let old_groups = earlier.iter().flat_map(|file| file.footer.row_groups());
    let mut old_chunks = old_groups.flat_map(|group| group.columns());
    let old_compression = old_chunks.clone().next().map(ColumnChunkMetaData::compression);
    let compression = compression.or(old_compression).unwrap_or(Compression::ZSTD(ZstdLevel::default()));
    // Segments use delta encoding. If the existing file does not, its readers may not support that encoding.
    let may_have_deltas = earlier.is_none()
        || old_chunks.any(|chunk| chunk.encodings_mask().is_set(Encoding::DELTA_BINARY_PACKED));

    // Each batch is paired with its slice of a segment. The first one shows whether the segments suit this file.
    let mut batches = batches
        .map(|batch| -> Result<_> {
            let batch = batch?;
            let slice = segments.as_mut().and_then(|cursor| cursor.advance(batch.num_rows() as u64));
            Ok((batch, slice))
        })
        .peekable();
    let copies_pages = may_have_deltas
        && matches!(compression, Compression::ZSTD(_))
        && stores_values_unchanged(schema, &columns)
        && match batches.peek() {
            Some(Ok((_, Some(slice)))) => SegmentPages::find(slice, &stored_schema).is_some(),
            _ => false,
        };

    let old_schema = earlier.as_ref().map(|file| file.footer.file_metadata().schema_descr());
    let parquet_schema = schema::for_writing(&stored_schema, old_schema).map_err(unwritable)?;
    let properties = writer_properties(compression, notes, copies_pages);
    let mut writer = RowGroupWriter::new(out, Arc::clone(&stored_schema), parquet_schema, properties)
        .map_err(unwritable)?;

    if appends && let Some(earlier) = &earlier {
        let mut rows_kept = 0;
        earlier.read(&Vec::from_iter(0..columns.len()), check_cancelled, &mut |batch| {
            let batch = typed(&batch, schema, rows_kept)?;
            let batch = to_stored(&batch, schema, &columns, &stored_schema, rows_kept)?;
            rows_kept += batch.num_rows() as u64;
            // The earlier rows come from no segment, so they are always encoded.
            writer.write(&batch, None).map_err(unwritable)
        })?;
    }
    let mut rows_added = 0;
    for next in batches {
        let (batch, slice) = next?;
        let batch = to_stored(&batch, schema, &columns, &stored_schema, rows_added)?;
        rows_added += batch.num_rows() as u64;
        writer.write(&batch, if copies_pages { slice } else { None }).map_err(unwritable)?;
    }
    writer.close(KeyValue::new(LEDGER_KEY.into(), ledger()?)).map_err(unwritable)
}

/// The writer's settings. With `copies_pages`, the file gets no page indexes.
fn writer_properties(compression: Compression, notes: Notes, copies_pages: bool) -> WriterProperties {
    let entries = notes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect();
    // Copied pages have no page indexes, and some readers want those for all row groups or for none.
    let statistics = if copies_pages { EnabledStatistics::Chunk } else { EnabledStatistics::Page };
    WriterProperties::builder()
        .set_compression(compression)
        .set_statistics_enabled(statistics)
        .set_offset_index_disabled(copies_pages)
        .set_key_value_metadata(Some(entries))
        .set_dictionary_page_size_limit(LARGEST_DICTIONARY)
        .build()
}

/// Converts a batch with the columns of `schema` into the types that the file stores.
fn to_stored(
    batch: &RecordBatch,
    schema: &Schema,
    columns: &[FieldForms],
    stored_schema: &SchemaRef,
    rows_before: u64,
) -> Result<RecordBatch> {
    let mut arrays = Vec::new();
    for ((plain, field), column) in batch.columns().iter().zip(schema.fields()).zip(columns) {
        let stored = to_file_type(plain, &column.logical)
            .and_then(|logical| values::to_stored(&logical, &column.stored));
        arrays.push(stored.map_err(|error| unfit(error, field, rows_before))?);
    }
    build_batch(stored_schema, arrays, batch.num_rows())
}

/// Whether [`to_stored`] has nothing to convert.
fn stores_values_unchanged(schema: &Schema, columns: &[FieldForms]) -> bool {
    schema.fields().iter().zip(columns).all(|(field, column)| {
        field.data_type() == column.logical.data_type() && field.data_type() == column.stored.data_type()
    })
}

/// The columns and the metadata of the next version. `schema` starts with the columns of `earlier`, and may add more.
/// It may also have wider number types for them.
fn next_columns_and_metadata(earlier: Option<&ParquetFile>, schema: &Schema) -> (Vec<FieldForms>, Notes) {
    let mut columns = earlier.map(ParquetFile::columns).unwrap_or_default();
    let mut notes = earlier.map(|file| file.notes.clone()).unwrap_or_default();
    let added: Vec<Field> =
        schema.fields().iter().skip(columns.len()).map(|field| field.as_ref().clone()).collect();
    notes.remove(LEDGER_KEY);
    notes.remove(ARROW_SCHEMA_META_KEY);
    declare_gregorian(&mut notes);
    metadata::update(&mut notes, &added);
    for (column, field) in columns.iter_mut().zip(schema.fields()) {
        if is_widened(&column.logical, field) {
            metadata::change_type(&mut notes, field);
            *column = FieldForms::same(column.stored.clone().with_data_type(field.data_type().clone()));
        }
    }
    columns.extend(added.into_iter().map(FieldForms::same));
    (columns, notes)
}
