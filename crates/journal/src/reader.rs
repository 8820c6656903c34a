//! The trait that a connector implements, so that a journal can follow its database's log.
//!
//! A table's *shape* is its definition as a journal stores it with its position. A *cell* is one column's value in one
//! change. History is *lost* when the changes since the position can no longer be read.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::fmt::Display;
use std::sync::Arc;

use async_trait::async_trait;
use rowferry_connector::CommitPermit;
use rowferry_connector::change_log::LogUsage;
use rowferry_connector::source::Source;
use rowferry_core::{Fault, Result};
use rowferry_job::{Origin, TableName};

use crate::buffer::ChangeBuffer;
use crate::decode::DecodeColumn;
use crate::table::LoggedTable;

/// Reads one database's log, such as PostgreSQL's WAL or MySQL's binlog.
///
/// # Positions
///
/// A position is a text that names a point between two transactions in the log. Its form is the reader's own, such
/// as `0/16B3748`. The journal only stores positions and tests them for equality, so one point must always have the
/// same text. A user can also set a position, so a reader must refuse a text that it cannot parse.
///
/// # The order of calls
///
/// If the transfer has no position yet, [`start_anew`](Self::start_anew) comes first. Then, for each batch, the
/// journal calls:
///
/// 1. [`end_position`](Self::end_position), to learn how far to read.
/// 2. [`prepare_tables`](Self::prepare_tables), to learn the tables and their shapes.
/// 3. [`take_snapshot`](Self::take_snapshot), if a table is new or its shape has changed. The batch then ends at the
///    snapshot's position.
/// 4. [`read_changes`](Self::read_changes), and then [`complete_changes`](Self::complete_changes).
/// 5. [`keep`](Self::keep), once the batch's rows are stored.
///
/// If step 4 shows that a table needs a snapshot and there is none, the journal drops the changes and repeats steps
/// 3 and 4. A failed run is repeated from the stored position too. So a reader must be able to read a range again
/// until it is told that the range is durable.
///
/// A continuous job uses one reader for many batches, and the reader may keep its connection open between them. While
/// it waits for changes, it calls [`inspect_tables`](Self::inspect_tables) in place of step 2, and then only step 4.
///
/// A server that keeps its log by age, as MySQL does, needs none of the methods that have a default.
///
/// # Dry runs
///
/// A reader that was opened for a dry run must leave nothing on the source, and must not let it drop any log.
/// It is not asked for a snapshot, but for [`open_source`](Self::open_source).
#[async_trait]
pub trait LogReader: Send {
    /// Returns the function that turns this reader's cells into Arrow arrays. The journal never looks into a cell,
    /// so the reader may encode values as it likes.
    fn column_decoder(&self) -> DecodeColumn;

    /// Tells the reader, before each batch, whether the transfer has a position already. If it has, a server setting
    /// that keeps changes out of the log is lost history. If not, that setting only needs to be corrected.
    fn set_resuming(&mut self, _is_resuming: bool) {}

    /// Returns the position after the log's last transaction. An idle continuous job calls this up to ten times a second.
    /// It comes first, so it also refuses a server whose settings do not allow a journal.
    async fn end_position(&mut self) -> Result<String>;

    /// Describes the tables that `origin` chooses, and does whatever the server needs in order to log their changes.
    /// It refuses a table that cannot be followed.
    async fn prepare_tables(&mut self, origin: &Origin) -> Result<Vec<LoggedTable>>;

    /// Does what [`prepare_tables`](Self::prepare_tables) does, but changes nothing on the server. It returns `None` if
    /// something there needs to be changed.
    async fn inspect_tables(&mut self, origin: &Origin) -> Result<Option<Vec<LoggedTable>>> {
        Ok(Some(self.prepare_tables(origin).await?))
    }

    /// Opens an ordinary source for `tables`, which is not tied to a position. A dry run reads rows from it. Other
    /// runs only ask it for columns, and do so for any followed table, also for one that is not among `tables`.
    async fn open_source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>>;

    /// Takes a snapshot of `tables` that shows every transaction before its position, and none after it.
    ///
    /// `is_first` says that the transfer has no position yet. The log will then be read from this snapshot on, once
    /// [`keep`](Self::keep) has been called.
    async fn take_snapshot(&mut self, tables: Vec<TableName>, is_first: bool) -> Result<LogSnapshot>;

    /// Pushes the changes of the transactions that committed within `range` into `changes`, in the order of their
    /// commits, and returns the position that it has reached. A transaction is pushed whole or not at all.
    ///
    /// If the log cannot show what became of a table's rows, the reader calls [`ChangeBuffer::read_again`].
    ///
    /// `evidence` is a text in the reader's own form, which is stored with the position. It must prove that the log
    /// before `range.from` is still the one that was read, because a restored server can grow past a position with
    /// other transactions. If the proof fails, the reader returns [`history_lost`]. Otherwise it replaces the text
    /// with evidence for the position that it returns. The text is empty after a user has set the position, and for
    /// a first snapshot, whose range is empty too.
    async fn read_changes(
        &mut self,
        range: LogRange<'_>,
        evidence: &mut String,
        changes: &mut ChangeBuffer,
    ) -> Result<String>;

    /// Does to the changes what only the server can do, such as computing generated columns that the log lacks.
    ///
    /// `filter` is the transfer's `where`. A reader that applies it to a table calls [`ChangeBuffer::set_filtered`].
    /// For the other tables, the agent applies it later.
    async fn complete_changes(&mut self, _changes: &mut ChangeBuffer, _filter: Option<&str>) -> Result<()> {
        Ok(())
    }

    /// Returns the columns whose values [`complete_changes`](Self::complete_changes) needs to compute `column`.
    /// The journal follows them even if the transfer's `columns` leaves them out.
    fn generation_inputs(&self, _table: &LoggedTable, _column: &str) -> Vec<String> {
        Vec::new()
    }

    /// Returns a note for the user about each table that a wildcard in `origin` has skipped because it has no log.
    async fn skipped_table_notes(
        &mut self,
        _origin: &Origin,
        _followed: &[TableName],
    ) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Removes what an earlier journal of the same name has left on the server, so that a first snapshot can be taken.
    /// The reader must await `permit`, the coordinator's consent, before it removes anything, since another attempt may
    /// have taken over.
    async fn start_anew(&mut self, _permit: CommitPermit) -> Result<()> {
        Ok(())
    }

    /// Has the server keep its log from the first snapshot on. This is called once a batch is stored, so that a
    /// snapshot which fails holds no log. After any batch but the first, it has nothing to do.
    async fn keep(&mut self) -> Result<()> {
        Ok(())
    }

    /// Lets the server drop its log before `durable`, a position that the coordinator has stored. `evidence` is what
    /// [`read_changes`](Self::read_changes) gave with that position.
    async fn release(&mut self, _durable: &str, _evidence: &str) -> Result<()> {
        Ok(())
    }

    /// Removes all that the journal has created on the server, when its job is reset or deleted. The reader must await
    /// `permit` first.
    async fn forget(&mut self, _permit: CommitPermit) -> Result<()> {
        Ok(())
    }

    /// Measures how much log the server keeps, and how much of that follows `position`. It returns [`history_lost`] if
    /// it can tell that the log no longer continues from there.
    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage>;
}

/// The part of the log that one batch covers.
pub struct LogRange<'a> {
    /// The coordinator has stored everything before this position, so the server may drop that log. It can lie
    /// before `from`, since a continuous job passes over empty ranges without storing them.
    pub durable: &'a str,
    pub from: &'a str,
    pub to: &'a str,
    /// Once the buffer has this many changes, the reader may stop at the next commit, short of `to`.
    /// `u64::MAX` means that it must reach `to`.
    pub enough_changes: u64,
}

/// The database as it was at one position of its log.
pub struct LogSnapshot {
    pub position: String,
    /// The tables as the snapshot sees them, in the order in which they were asked for.
    pub tables: Vec<LoggedTable>,
    /// The journal sends it one request for each table that needs rows. The snapshot ends when this is dropped.
    pub source: Arc<dyn Source>,
}

/// The fault for a log that no longer continues from the position. It stops the step until someone resets it.
pub fn history_lost(cause: impl Display) -> Fault {
    Fault::history_lost(cause, None)
}
