//! One batch of a journal, which the agent reads like any other source.
//!
//! Each table gives its buffered changes first. If it needs rows from the snapshot, those follow, in the form of
//! changes.
//!
//! The *change columns*, from `_op` to `_omitted`, follow a table's own columns and say what happened and when. `_seq`
//! numbers the changes. An *omitted* value is one that the log has left out, and a *before image* is what it shows of a
//! row before an update or a delete. Buffered changes lie in *chunks* of many rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use futures::{StreamExt, TryFutureExt};
use rowferry_connector::change_log::ChangeBatch;
use rowferry_connector::source::{self, Reading, Request, Source};
use rowferry_core::{JournalState, Position, Result, ResultStream, fault, produce};
use rowferry_data::Rows;
use rowferry_data::changes::{self, Span};
use rowferry_job::{Origin, TableName, Transfer};

use crate::buffer::ChangeBuffer;
use crate::columns::binary_types;
use crate::decode::DecodeColumn;
use crate::record_batch::{decode_chunk, with_change_columns};

/// A dry run needs only a sample, so its batch ends at the first commit after this many changes.
pub(crate) const DRY_RUN_CHANGES: u64 = 10_000;

/// The changes between two positions, and perhaps a snapshot at the second one.
pub(crate) struct JournalBatch {
    table_names: Vec<TableName>,
    changes: Arc<ChangeBuffer>,
    decoder: DecodeColumn,
    snapshot: Option<Arc<dyn Source>>,
    /// The `_time` of the snapshot's rows, in microseconds since 1970.
    snapshot_time: i64,
    /// The highest `_seq` so far. It grows while the snapshot is read, perhaps by several tables at once.
    last_sequence: Arc<AtomicI64>,
    end_position: String,
    /// What is to be stored with `end_position`. Its `sequence` is only known once all rows have been read.
    end_state: JournalState,
}

impl JournalBatch {
    pub(crate) fn new(
        changes: ChangeBuffer,
        decoder: DecodeColumn,
        snapshot: Option<Arc<dyn Source>>,
        end_position: String,
        end_state: JournalState,
    ) -> Self {
        Self {
            table_names: changes.tables().map(|table| table.logged.name.clone()).collect(),
            last_sequence: Arc::new(AtomicI64::new(changes.last_sequence())),
            changes: Arc::new(changes),
            decoder,
            snapshot,
            snapshot_time: chrono::Utc::now().timestamp_micros(),
            end_position,
            end_state,
        }
    }

    /// Whether the batch has neither changes nor a snapshot.
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.change_count() == 0 && self.snapshot.is_none()
    }

    /// Returns the index of the table that a request is for. A transfer of a single table may write that table's
    /// name in another way than the catalog does, so its name is not compared.
    fn requested_table(&self, request: &Request) -> Result<usize> {
        let is_requested = |name: &TableName| {
            !request.is_one_of_many || request.transfer.origin == Origin::Table(name.written())
        };
        let table = self.table_names.iter().position(is_requested);
        table.ok_or_else(|| fault!(Internal, "the journal does not follow this table"))
    }

    /// Decodes the table's buffered changes on a thread that may block, one record batch for each chunk.
    fn logged_rows(&self, table: usize, schema: SchemaRef, denied: Vec<String>) -> ResultStream<RecordBatch> {
        let changes = Arc::clone(&self.changes);
        let decoder = self.decoder;
        produce(move |producer| {
            let mut rows_before = 0;
            for chunk_index in 0..changes.chunk_count(table) {
                let chunk = changes.read_chunk(table, chunk_index)?;
                // `where` may have emptied a chunk.
                if chunk.rows > 0 {
                    producer.send(decode_chunk(&chunk, &schema, &denied, decoder, rows_before)?)?;
                    rows_before += chunk.rows as u64;
                }
            }
            Ok(())
        })
    }

    /// Reads the rows that the table needs from the snapshot. The read begins when the stream is first polled, so
    /// these rows get their `_seq` and hold a connection only after the table's changes have been sent.
    fn snapshot_rows(
        &self,
        snapshot: Arc<dyn Source>,
        table: usize,
        transfer: &Transfer,
        schema: SchemaRef,
        denied: Vec<String>,
    ) -> ResultStream<RecordBatch> {
        let need = self.changes.need(table);
        let table_schema = Arc::clone(&self.changes.table(table).schema);
        let names = table_schema.fields().iter().map(|field| field.name().clone());
        // This transfer needs no connection's name, since it goes straight to the open snapshot.
        let table_transfer = Transfer {
            columns: names.filter(|name| !denied.contains(name)).collect(),
            filter: if self.changes.is_filtered(table) { transfer.filter.clone() } else { None },
            types: binary_types(transfer),
            ..Transfer::whole("", Origin::Table(self.table_names[table].written()))
        };
        let request =
            Request { resend: need.resend.clone(), is_one_of_many: true, ..Request::new(table_transfer) };
        // A reloaded table's rows are inserts. Rows that are resent for a new column or partition are updates.
        let change_columns = SnapshotChangeColumns {
            op: if need.reloads { changes::PUT } else { changes::AFTER },
            last_sequence: Arc::clone(&self.last_sequence),
            time: self.snapshot_time,
            position: self.end_position.clone(),
        };
        let start_reading = async move {
            let rows = snapshot.read(&request).await?.rows;
            Ok(rows
                .map_batches(schema, move |batch, _| {
                    let columns = with_denied_columns(batch, &table_schema, &denied);
                    Ok(change_columns.append_to(&columns, batch.num_rows()))
                })
                .batches)
        };
        start_reading.try_flatten_stream().boxed()
    }
}

/// Returns the columns of a snapshot's batch, with NULLs where `table_schema` has one of the `denied` columns.
fn with_denied_columns(batch: &RecordBatch, table_schema: &Schema, denied: &[String]) -> Vec<ArrayRef> {
    let mut read = batch.columns().iter();
    let mut columns = Vec::new();
    for field in table_schema.fields() {
        if denied.contains(field.name()) {
            columns.push(new_null_array(field.data_type(), batch.num_rows()));
        } else {
            columns.extend(read.next().cloned());
        }
    }
    columns
}

/// The values of the change columns for one table's rows from a snapshot.
struct SnapshotChangeColumns {
    op: &'static str,
    last_sequence: Arc<AtomicI64>,
    time: i64,
    position: String,
}

impl SnapshotChangeColumns {
    /// Returns `table_columns`, followed by the change columns for their `rows` rows.
    fn append_to(&self, table_columns: &[ArrayRef], rows: usize) -> Vec<ArrayRef> {
        let count = i64::try_from(rows).unwrap_or_default();
        let first_sequence = self.last_sequence.fetch_add(count, Ordering::Relaxed) + 1;
        let op = StringArray::new_repeated(self.op, rows);
        let sequence = Int64Array::from_iter_values(first_sequence..first_sequence + count);
        let time = TimestampMicrosecondArray::from_value(self.time, rows).with_timezone("UTC");
        let transaction = StringArray::new_null(rows);
        let position = StringArray::new_repeated(self.position.as_str(), rows);
        let omitted = StringArray::new_null(rows);
        let change_columns: [ArrayRef; 6] = [
            Arc::new(op),
            Arc::new(sequence),
            Arc::new(time),
            Arc::new(transaction),
            Arc::new(position),
            Arc::new(omitted),
        ];
        table_columns.iter().cloned().chain(change_columns).collect()
    }
}

#[async_trait]
impl Source for JournalBatch {
    /// The tables that the patterns in the transfer's `tables` have chosen.
    fn tables(&self) -> &[TableName] {
        &self.table_names
    }

    /// How many reads can run at once.
    fn parallel_reads(&self) -> usize {
        self.snapshot.as_ref().map_or(2, |snapshot| snapshot.parallel_reads())
    }

    /// Changes and snapshot rows must be treated alike. So `types` is left to the caller for both, and so is `where`
    /// unless the log reader has applied it to the changes.
    async fn read(&self, request: &Request) -> Result<Reading> {
        let table = self.requested_table(request)?;
        let followed = self.changes.table(table);
        let need = self.changes.need(table);
        // This refuses a request for a column that the table lacks.
        source::columns_to_read(
            followed.schema.fields().iter().map(|field| field.name().as_str()),
            request,
            None,
        )?;
        let schema = with_change_columns(&followed.schema);
        // The caller drops the columns that the connection denies, so a bad value in one must not stop the journal.
        let mut denied = Vec::new();
        for field in followed.schema.fields() {
            if request.protection.as_ref().is_some_and(|rules| rules.denies(field.name())) {
                denied.push(field.name().clone());
            }
        }

        let mut batches = self.logged_rows(table, Arc::clone(&schema), denied.clone());
        if let Some(snapshot) = &self.snapshot
            && need.needs_snapshot()
            && !request.columns_only
        {
            let snapshot_rows = self.snapshot_rows(
                Arc::clone(snapshot),
                table,
                &request.transfer,
                Arc::clone(&schema),
                denied,
            );
            batches = batches.chain(snapshot_rows).boxed();
        }
        // The span tells a load what these changes mean for the rows that were sent earlier.
        let span = Span {
            reloads: need.reloads,
            truncated: self.changes.last_truncate(table),
            from_start: need.reloads,
            is_reread: need.reason.is_some(),
        };
        let rows = Rows { schema, key: followed.key.clone(), batches };
        Ok(Reading { span, filtered: self.changes.is_filtered(table), ..Reading::unfiltered(rows) })
    }
}

impl ChangeBatch for JournalBatch {
    fn has_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Whether an update may have changed a row's key while omitting a value, which a load must then copy from the old
    /// row. If not all changes have been seen, this is assumed for every log that can omit values.
    fn may_move_omitted_values(&self, has_unseen_changes: bool) -> bool {
        // A log that shows whole before images never has to omit a value.
        let may_omit = self.changes.tables().any(|table| table.logged.before_image_columns.is_some());
        let is_only_a_sample = has_unseen_changes || self.changes.change_count() >= DRY_RUN_CHANGES;
        self.changes.moves_omitted_values() || (may_omit && is_only_a_sample)
    }

    /// Returns a function that moves a position to this batch's end. It must be called after all rows have been read.
    fn position_mover(&self) -> Box<dyn FnOnce(&mut Position) + Send> {
        let end_position = self.end_position.clone();
        let end_state = self.end_state.clone();
        let last_sequence = Arc::clone(&self.last_sequence);
        Box::new(move |position| {
            let sequence = last_sequence.load(Ordering::Relaxed);
            position.value = Some(end_position);
            position.journal = Some(Box::new(JournalState { sequence, ..end_state }));
        })
    }
}
