//! The buffer into which a log reader pushes the changes of one batch.
//!
//! The log mixes all tables, while a batch is read one table at a time, so the buffer sorts changes by table.
//! Beyond a few MiB it spills them to disk, so a transaction may have any size.
//!
//! A *chunk* holds many changes of one table. A change has a *cell* for each column, and a `_seq` that numbers it. A
//! table's *shape* is its definition as a journal stores it with its position.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::fmt::Display;
use std::path::Path;

use rowferry_connector::change_log::OnFirstChange;
use rowferry_core::{Result, TableShape};
use rowferry_data::{BATCH_BYTES, BATCH_ROWS, changes};

use crate::chunk::{Cell, ChangeOrigin, Chunk};
use crate::snapshot_need::SnapshotNeed;
use crate::spill::{SpillFile, SpilledChunk};
use crate::table::FollowedTable;

/// This limit is for all tables together.
const MAX_BYTES_IN_MEMORY: usize = 8 << 20;

/// The transaction on the source that has made a change.
#[derive(Default)]
pub struct SourceTransaction {
    /// In microseconds since 1970.
    pub commit_time: i64,
    /// The transaction's id, as the source's own tools show it.
    pub id: String,
    /// A position from which this transaction is the first one in the log.
    pub position: String,
}

/// The changes of one batch. A parameter named `table` is an index into [`Self::tables`].
pub struct ChangeBuffer {
    tables: Vec<BufferedTable>,
    spill_file: SpillFile,
    /// The size of all open chunks together.
    bytes_in_memory: usize,
    last_sequence: i64,
    change_count: u64,
    moves_omitted_values: bool,
    on_first_change: Option<OnFirstChange>,
}

struct BufferedTable {
    followed: FollowedTable,
    need: SnapshotNeed,
    /// The table's changes are those of these chunks, and then those of the open one.
    spilled_chunks: Vec<SpilledChunk>,
    open_chunk: Chunk,
    /// The `_seq` of the table's last truncate.
    last_truncate: Option<i64>,
    is_filtered: bool,
}

impl ChangeBuffer {
    /// `needs` has one entry for each table. `last_sequence` is the `_seq` with which the previous batch ended.
    /// `scratch` is the folder for spilled chunks.
    pub(crate) fn new(
        tables: Vec<FollowedTable>,
        needs: Vec<SnapshotNeed>,
        last_sequence: i64,
        scratch: &Path,
    ) -> Self {
        let mut buffered = Vec::new();
        for (followed, need) in tables.into_iter().zip(needs) {
            buffered.push(BufferedTable {
                followed,
                need,
                spilled_chunks: Vec::new(),
                open_chunk: Chunk::default(),
                last_truncate: None,
                is_filtered: false,
            });
        }
        Self {
            tables: buffered,
            spill_file: SpillFile::new(scratch),
            bytes_in_memory: 0,
            last_sequence,
            change_count: 0,
            moves_omitted_values: false,
            on_first_change: None,
        }
    }

    /// Has `call` called as soon as a change is pushed.
    pub(crate) fn call_on_first_change(&mut self, call: OnFirstChange) {
        self.on_first_change = Some(call);
    }

    /// Makes a buffer that follows no table, for a reader that only wants to pass over a part of the log.
    pub fn without_tables() -> Self {
        // Without tables, nothing is numbered or spilled, so the sequence and the folder do not matter.
        Self::new(Vec::new(), Vec::new(), 0, Path::new(""))
    }

    pub fn tables(&self) -> impl Iterator<Item = &FollowedTable> {
        self.tables.iter().map(|table| &table.followed)
    }

    pub fn table_count(&self) -> usize {
        self.tables.len()
    }

    pub fn table(&self, table: usize) -> &FollowedTable {
        &self.tables[table].followed
    }

    /// Returns the first table that `matches`, among those whose changes are still wanted.
    pub fn find_table(&self, matches: impl Fn(&FollowedTable) -> bool) -> Option<usize> {
        self.tables.iter().position(|table| !table.need.reloads && matches(&table.followed))
    }

    /// The table's shape at the position from which the log is read, if that is known.
    pub fn stored_shape(&self, table: usize) -> Option<&TableShape> {
        self.tables[table].need.stored_shape.as_ref()
    }

    /// Whether the column was added since that position. Older changes lack it, and a reader pushes NULL for them.
    pub fn is_new_column(&self, table: usize, column: &str) -> bool {
        self.tables[table].need.is_new_column(column)
    }

    /// Whether the table gets a snapshot in place of its changes, so that a reader need not decode them.
    pub fn is_reloaded(&self, table: usize) -> bool {
        self.tables[table].need.reloads
    }

    /// Whether some or all of the table's rows come from a snapshot.
    pub fn needs_snapshot(&self, table: usize) -> bool {
        self.tables[table].need.needs_snapshot()
    }

    /// How many changes have been pushed, including those that were dropped or filtered out afterwards.
    pub fn change_count(&self) -> u64 {
        self.change_count
    }

    /// Adds one change, with a cell for each column of the table's schema.
    ///
    /// `op` is `PUT` for an insert and `DELETE` for a delete. An update is a `BEFORE` and then at once an `AFTER`.
    /// The `BEFORE` may be missing if the row has kept its key. These constants are in [`rowferry_data::changes`].
    pub fn push<'a>(
        &mut self,
        table: usize,
        op: &str,
        transaction: &SourceTransaction,
        cells: impl Iterator<Item = Cell<'a>>,
    ) -> Result<()> {
        if self.is_reloaded(table) {
            return Ok(());
        }
        if let Some(call) = self.on_first_change.take() {
            call();
        }
        self.last_sequence += 1;
        self.change_count += 1;
        let origin = ChangeOrigin {
            sequence: self.last_sequence,
            commit_time: transaction.commit_time,
            transaction: transaction.id.as_bytes(),
            position: transaction.position.as_bytes(),
        };
        let chunk = &mut self.tables[table].open_chunk;
        let size_before = chunk.bytes.len();
        chunk.push(op, origin, cells);
        self.bytes_in_memory += chunk.bytes.len() - size_before;
        if op == changes::BEFORE {
            // The two rows of an update stay in one chunk, so that `where` can judge them together.
            return Ok(());
        }
        if chunk.rows >= BATCH_ROWS || chunk.bytes.len() >= BATCH_BYTES {
            self.spill(table)?;
        } else if self.bytes_in_memory > MAX_BYTES_IN_MEMORY {
            for table in 0..self.tables.len() {
                self.spill(table)?;
            }
        }
        Ok(())
    }

    /// Adds the change that says that the table was truncated.
    pub fn push_truncate(&mut self, table: usize, transaction: &SourceTransaction) -> Result<()> {
        if self.is_reloaded(table) {
            return Ok(());
        }
        let column_count = self.table(table).schema.fields().len();
        self.push(table, changes::TRUNCATE, transaction, std::iter::repeat_n(Cell::Null, column_count))?;
        self.tables[table].last_truncate = Some(self.last_sequence);
        Ok(())
    }

    /// Has the table read from a snapshot, because the log cannot tell what has become of its rows. Its changes
    /// are dropped, also those that are still to come. `reason` completes "the table is read again, since".
    pub fn read_again(&mut self, table: usize, reason: impl Display) {
        let table = &mut self.tables[table];
        table.need.read_again(reason.to_string());
        self.bytes_in_memory -= table.open_chunk.bytes.len();
        table.open_chunk = Chunk::default();
        table.spilled_chunks.clear();
        table.last_truncate = None;
    }

    /// Records that some changes show only the key of the row as it was before, although the catalog now promises
    /// the whole row. That happens when the table's setting was changed after they were logged.
    pub fn limit_before_images_to_key(&mut self, table: usize) {
        self.tables[table].followed.limit_before_images_to_key();
    }

    /// Records that an update has changed a row's key while the log has left one of its values out. A load must then
    /// copy that value from the target's old row.
    pub fn set_moves_omitted_values(&mut self) {
        self.moves_omitted_values = true;
    }

    /// Records that the reader has applied `where` to the table's changes. The source then applies it to a snapshot
    /// too, so that both select the same rows.
    pub fn set_filtered(&mut self, table: usize) {
        self.tables[table].is_filtered = true;
    }

    /// How many chunks the table has, on disk and in memory.
    pub fn chunk_count(&self, table: usize) -> usize {
        let table = &self.tables[table];
        table.spilled_chunks.len() + usize::from(table.open_chunk.rows > 0)
    }

    /// Returns a copy of one of the table's chunks. It blocks if that chunk is on disk.
    pub fn read_chunk(&self, table: usize, chunk_index: usize) -> Result<Chunk> {
        let table = &self.tables[table];
        match table.spilled_chunks.get(chunk_index) {
            Some(spilled) => self.spill_file.read(*spilled),
            None => Ok(table.open_chunk.clone()),
        }
    }

    /// Stores a chunk that the reader has altered, in place of the one that [`Self::read_chunk`] returned.
    pub fn replace_chunk(&mut self, table: usize, chunk_index: usize, chunk: Chunk) -> Result<()> {
        let table = &mut self.tables[table];
        match table.spilled_chunks.get_mut(chunk_index) {
            Some(spilled) => *spilled = self.spill_file.write(&chunk)?,
            None => {
                self.bytes_in_memory =
                    self.bytes_in_memory - table.open_chunk.bytes.len() + chunk.bytes.len();
                table.open_chunk = chunk;
            }
        }
        Ok(())
    }

    /// Moves the table's open chunk to disk.
    fn spill(&mut self, table: usize) -> Result<()> {
        let table = &mut self.tables[table];
        let chunk = std::mem::take(&mut table.open_chunk);
        self.bytes_in_memory -= chunk.bytes.len();
        if chunk.rows > 0 {
            table.spilled_chunks.push(self.spill_file.write(&chunk)?);
        }
        Ok(())
    }

    /// Says which of the table's rows must come from a snapshot.
    pub(crate) fn need(&self, table: usize) -> &SnapshotNeed {
        &self.tables[table].need
    }

    pub(crate) fn needs(&self) -> impl Iterator<Item = &SnapshotNeed> {
        self.tables.iter().map(|table| &table.need)
    }

    /// The `_seq` of the last change.
    pub(crate) fn last_sequence(&self) -> i64 {
        self.last_sequence
    }

    pub(crate) fn last_truncate(&self, table: usize) -> Option<i64> {
        self.tables[table].last_truncate
    }

    pub(crate) fn is_filtered(&self, table: usize) -> bool {
        self.tables[table].is_filtered
    }

    pub(crate) fn moves_omitted_values(&self) -> bool {
        self.moves_omitted_values
    }
}
