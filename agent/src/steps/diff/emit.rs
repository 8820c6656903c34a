//! Gives a diff's changes the form of a journal's: each row has the table's columns, and then the change columns from
//! `_op` to `_omitted`. An update is two rows, its before-image and the new row.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::{Schema, SchemaRef};
use rowferry_core::produce;
use rowferry_data::{Rows, build_batch, changes};

use super::compare::{Changes, Kind};
use super::encoding::{RowBuffer, RowEncoding};

/// The values of the change columns for one table in one run.
#[derive(Clone)]
pub(super) struct ChangeColumns {
    /// The `_seq` of the change before the table's first.
    pub sequence: i64,
    /// When the source was read, in microseconds since 1970.
    pub time: i64,
    /// The run stands in for a position in a log, and for a transaction.
    pub run: String,
    /// The table is sent whole, and like a journal's snapshot belongs to no transaction.
    pub is_snapshot: bool,
}

impl ChangeColumns {
    /// Adds the change columns to the `columns` of the next rows, which have these operations.
    fn append(&mut self, mut columns: Vec<ArrayRef>, operations: Vec<&str>) -> Vec<ArrayRef> {
        let count = operations.len();
        let sequence = Int64Array::from_iter_values((self.sequence + 1..).take(count));
        self.sequence += (count as u64).cast_signed();
        let run: ArrayRef = Arc::new(StringArray::new_repeated(self.run.as_str(), count));
        let nulls: ArrayRef = Arc::new(StringArray::new_null(count));
        // These columns are in the order of `changes::fields`.
        columns.extend([
            Arc::new(StringArray::from(operations)) as ArrayRef,
            Arc::new(sequence),
            Arc::new(TimestampMicrosecondArray::from_value(self.time, count).with_timezone("UTC")),
            Arc::clone(if self.is_snapshot { &nulls } else { &run }),
            run,
            nulls,
        ]);
        columns
    }
}

fn with_change_columns(schema: &Schema) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    fields.extend(changes::fields().map(Arc::new));
    Arc::new(Schema::new(fields))
}

/// Presents each row as an insert, in the order in which it comes.
pub(super) fn as_inserts(rows: Rows, mut change_columns: ChangeColumns) -> Rows {
    let schema = with_change_columns(&rows.schema);
    rows.map_batches(schema, move |batch, _| {
        Ok(change_columns.append(batch.columns().to_vec(), vec![changes::PUT; batch.num_rows()]))
    })
}

/// Streams the changes that a comparison has found, one kind after the other. No batch ends inside an update.
pub(super) fn as_rows(
    found: Arc<Changes>,
    encoding: Arc<RowEncoding>,
    key: Vec<String>,
    mut change_columns: ChangeColumns,
) -> Rows {
    let schema = with_change_columns(&encoding.schema);
    let batch_schema = Arc::clone(&schema);
    let batches = produce(move |producer| {
        let mut buffer = RowBuffer::default();
        let mut operations = Vec::new();
        let mut send = |buffer: &mut RowBuffer, operations: Vec<&str>| {
            let count = operations.len();
            let columns = change_columns.append(buffer.take_columns(&encoding)?, operations);
            producer.send(build_batch(&batch_schema, columns, count)?)
        };
        for kind in Kind::IN_ORDER.into_iter().filter(|kind| found.rows_of(*kind) > 0) {
            let mut reader = found.file.read()?;
            while let Some([_, old, new]) = reader.current() {
                let rows: &[(&str, &[u8])] = match kind {
                    _ if Kind::of(old, new) != kind => &[],
                    Kind::Delete => &[(changes::DELETE, old)],
                    Kind::Update => &[(changes::BEFORE, old), (changes::AFTER, new)],
                    Kind::Insert => &[(changes::PUT, new)],
                };
                for (operation, row) in rows {
                    operations.push(*operation);
                    buffer.push(row);
                }
                if buffer.is_full() {
                    send(&mut buffer, std::mem::take(&mut operations))?;
                }
                reader.advance()?;
            }
        }
        if operations.is_empty() { Ok(()) } else { send(&mut buffer, operations) }
    });
    Rows { schema, key, batches }
}
