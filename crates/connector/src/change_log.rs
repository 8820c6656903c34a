//! Change data capture (CDC): a database's log, as a *journal* (a transfer with `mode: journal`) follows it.
//!
//! A connector rarely implements these traits itself. It implements the smaller `LogReader` of `rowferry_journal`,
//! which makes a change log of that.

use async_trait::async_trait;
use rowferry_core::{Meter, Position, Result};
use rowferry_job::Transfer;

use crate::CommitPermit;
use crate::source::Source;

/// What a change log is opened for.
pub struct LogRequest {
    pub transfer: Transfer,
    /// The name for the objects that the connector creates on the source, such as a replication slot.
    pub name: String,
    /// The log is read for a plan or a preview, so nothing may be left on the source.
    pub is_dry_run: bool,
}

/// How much log a source has, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogUsage {
    /// The size of all the log that the source keeps.
    pub retained: u64,
    /// The size of the log after the journal's position, if that is known.
    pub lag: Option<u64>,
}

/// What a look at a source has shown.
pub enum Outlook {
    /// A run would have something to do, or only a run can tell.
    News,
    /// A run would find nothing. If only other tables have changed, `passed` is the position after those changes.
    Nothing { passed: Option<Box<Position>> },
}

/// This is called when a look comes upon its first change.
pub type OnFirstChange = Box<dyn FnOnce() + Send + Sync>;

/// The log of one transfer. A *position* is a point between two of its transactions.
///
/// A first run calls `start_anew` and `next`, reads the batch, and calls `keep`. Later runs start at `next`. A run that
/// fails is repeated from the same position, so the changes after a position must stay readable until `release`.
#[async_trait]
pub trait ChangeLog: Send {
    /// Reads the changes after `position`, or a first snapshot if that has no value. With `is_continuous`, it keeps the
    /// batch small, and may return the one that [`Self::look`] has found.
    async fn next(
        &mut self,
        position: &Position,
        is_continuous: bool,
        meter: &Meter,
    ) -> Result<Box<dyn ChangeBatch>>;

    /// Finds out whether [`Self::next`] would have anything to do. A continuous job calls this while it waits. It takes
    /// no snapshot, and changes nothing on the source except that it may release the log up to `position`.
    ///
    /// Unless it `is_thorough`, it may assume that nothing has happened while the log has not grown. A transaction can
    /// take long to read, so `on_first_change` tells the caller early that the answer will be news.
    async fn look(
        &mut self,
        position: &Position,
        is_thorough: bool,
        on_first_change: OnFirstChange,
    ) -> Result<Outlook>;

    /// Tells the source to retain its log from the first snapshot on. It is called once the batch is stored, so that a
    /// snapshot which fails holds no log.
    async fn keep(&mut self) -> Result<()>;

    /// Lets the source drop its log up to a position that the coordinator has stored.
    async fn release(&mut self, durable: &Position) -> Result<()>;

    /// Removes what an earlier journal of the same name has left, so that a first snapshot can be taken. `permit` is
    /// the coordinator's consent to that.
    async fn start_anew(&mut self, permit: CommitPermit) -> Result<()>;

    /// Deletes the objects that the journal has created on its source, once the coordinator grants `permit`.
    async fn forget(&mut self, permit: CommitPermit) -> Result<()>;

    /// Measures the log, so that a user can see how far the journal is behind at `position`.
    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage>;
}

/// Every transaction between two positions, read like the tables of any other source.
pub trait ChangeBatch: Source {
    /// Returns the function that moves a position past this batch, to be called once all its rows have been read.
    /// The function does not keep the batch's snapshot open.
    fn position_mover(&self) -> Box<dyn FnOnce(&mut Position) + Send>;

    /// Whether some of its rows come from a snapshot, and not from the log.
    fn has_snapshot(&self) -> bool;

    /// Whether a load may have to copy an omitted value from one target row to a row with another key. A log omits a
    /// large value that an update leaves unchanged, so a load takes it from the target, which gives a wrong value if
    /// the target is ahead of the position. `has_unseen_changes` says that further changes wait beside those in this
    /// batch.
    fn may_move_omitted_values(&self, has_unseen_changes: bool) -> bool;
}
