//! Turns a chunk of changes, which is stored row by row, into an Arrow record batch.
//!
//! A change has a *cell* for each of its table's columns. A cell that the log has left out is *omitted*. It becomes
//! NULL, and its column is named in the change's `_omitted`.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use rowferry_core::Result;
use rowferry_data::{build_batch, changes, describe, literal};

use crate::chunk::{Cell, Chunk, damaged};
use crate::decode::{ColumnCells, DecodeColumn, decode_strings};

/// Returns the schema of a table's changes: its own columns, and then the change columns from `_op` to `_omitted`.
pub(crate) fn with_change_columns(table_schema: &Schema) -> SchemaRef {
    let mut fields = table_schema.fields().to_vec();
    fields.extend(changes::fields().map(Arc::new));
    Arc::new(Schema::new(fields))
}

/// Decodes a chunk. `schema` comes from [`with_change_columns`]. `rows_before` counts the rows of the table's
/// earlier chunks, so that an error can name its row. The `denied` columns are not decoded, and are NULL.
pub(crate) fn decode_chunk(
    chunk: &Chunk,
    schema: &SchemaRef,
    denied: &[String],
    decoder: DecodeColumn,
    rows_before: u64,
) -> Result<RecordBatch> {
    let table_fields = &schema.fields()[..schema.fields().len() - changes::COLUMNS.len()];
    let columns = ChunkColumns::split(chunk, table_fields).ok_or_else(damaged)?;
    let mut arrays = Vec::new();
    for (field, cells) in table_fields.iter().zip(&columns.table_columns) {
        if denied.contains(field.name()) {
            arrays.push(new_null_array(field.data_type(), chunk.rows));
        } else {
            arrays.push(decode_table_column(cells, field, decoder, rows_before)?);
        }
    }
    let strings = |cells: &ColumnCells<'_>| decode_strings(cells).map_err(|_| damaged());
    arrays.extend([
        strings(&columns.ops)?,
        Arc::new(Int64Array::from(columns.sequences)),
        Arc::new(TimestampMicrosecondArray::from(columns.commit_times).with_timezone("UTC")),
        strings(&columns.transactions)?,
        strings(&columns.positions)?,
        Arc::new(columns.omitted_lists.into_iter().collect::<StringArray>()),
    ]);
    build_batch(schema, arrays, chunk.rows)
}

/// Decodes one of the table's own columns. Texts that depend on a session's time zone or locale are normalized,
/// just as a snapshot's are.
fn decode_table_column(
    cells: &ColumnCells<'_>,
    field: &Field,
    decoder: DecodeColumn,
    rows_before: u64,
) -> Result<ArrayRef> {
    let data_type = field.data_type();
    let fix = match data_type {
        DataType::Utf8 => {
            "make the column binary with `types`, or correct the value and run `rowferry reset`"
        }
        _ => "run `rowferry reset` to reload the table",
    };
    decoder(cells, data_type)
        .and_then(|values| literal::normalized(&values, field))
        .map_err(|error| error.at(field.name(), &describe(data_type), rows_before, fix))
}

/// A chunk's content, column by column. The cells still point into the chunk.
#[derive(Default)]
struct ChunkColumns<'a> {
    table_columns: Vec<Vec<Option<&'a [u8]>>>,
    ops: Vec<Option<&'a [u8]>>,
    sequences: Vec<i64>,
    commit_times: Vec<i64>,
    transactions: Vec<Option<&'a [u8]>>,
    positions: Vec<Option<&'a [u8]>>,
    omitted_lists: Vec<Option<Arc<str>>>,
}

impl<'a> ChunkColumns<'a> {
    /// Sorts a chunk's cells into columns. Returns `None` if the chunk is damaged.
    fn split(chunk: &'a Chunk, table_fields: &[FieldRef]) -> Option<Self> {
        let table_columns = table_fields.iter().map(|_| Vec::with_capacity(chunk.rows)).collect();
        let mut columns = Self { table_columns, ..Self::default() };
        let mut reader = chunk.reader();
        let mut omitted_names = Vec::new();
        let mut last_omitted = OmittedListCache::default();
        for _ in 0..chunk.rows {
            columns.ops.push(Some(reader.take_value()?));
            let origin = reader.take_origin()?;
            columns.sequences.push(origin.sequence);
            columns.commit_times.push(origin.commit_time);
            columns.transactions.push(Some(origin.transaction));
            columns.positions.push(Some(origin.position));

            omitted_names.clear();
            for (field, cells) in table_fields.iter().zip(&mut columns.table_columns) {
                match reader.take_cell()? {
                    Cell::Value(bytes) => cells.push(Some(bytes)),
                    Cell::Null => cells.push(None),
                    Cell::Omitted => {
                        cells.push(None);
                        omitted_names.push(field.name());
                    }
                }
            }
            columns.omitted_lists.push(last_omitted.list_for(&omitted_names));
        }
        Some(columns)
    }
}

/// Remembers the last `_omitted` value. Most rows omit the same columns, so their JSON list is written only once.
#[derive(Default)]
struct OmittedListCache<'a> {
    names: Vec<&'a String>,
    list: Option<Arc<str>>,
}

impl<'a> OmittedListCache<'a> {
    /// Returns the `_omitted` value for these columns, which is NULL if there are none.
    fn list_for(&mut self, names: &[&'a String]) -> Option<Arc<str>> {
        if names.is_empty() {
            return None;
        }
        if self.names != names {
            self.names = names.to_vec();
            self.list = changes::format_omitted(names).map(Into::into);
        }
        self.list.clone()
    }
}
