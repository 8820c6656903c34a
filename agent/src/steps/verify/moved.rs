//! Finds out whether a source has changed since the job's last run, which would explain a difference that `verify`
//! has found. It runs the transfer once more, and throws the rows away.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC). A work table holds a step's output rows,
//! and is *sealed* once it is complete and the list of its files is stored.

use std::sync::Arc;

use async_trait::async_trait;
use rowferry_core::{Meter, Result};
use rowferry_data::Rejects;
use rowferry_job::{Action, Cursor, Transfer};
use rowferry_proto::v1::{self, Purpose};
use rowferry_worktable::{Manifest, Resumed, Segment, SegmentInfo, TableId, WorkTables};

use crate::steps::context::{Attempt, TableWork};
use crate::steps::{diff, journal, transfer};

/// Returns `None` if that cannot be told.
pub(super) async fn has_source_moved(
    attempt: &Attempt,
    transfer: &Transfer,
    verification: &v1::Verification,
) -> Option<bool> {
    // Rows that were read and still wait for the load explain a difference just as well.
    if verification.has_backlog {
        return Some(true);
    }
    // With a cursor, one new row is the answer. Without one, all rows are read and their hash (the digest) is compared
    // with the last run's.
    let has_cursor = transfer.cursor.is_some();
    if !has_cursor && verification.digest.is_empty() {
        return None;
    }
    let mut transfer = transfer.clone();
    // The rows that a `lookback` sends again are not new.
    if let Some(Cursor::Column { lookback, .. }) = &mut transfer.cursor {
        *lookback = None;
    }
    let assignment = v1::Assignment {
        purpose: Purpose::Run.into(),
        limit: has_cursor.then_some(1),
        ..v1::Assignment::clone(&attempt.assignment)
    };
    let probe = Attempt {
        assignment: Arc::new(assignment),
        action: Arc::new(Action::Transfer(transfer.clone())),
        work_tables: Arc::new(DiscardWrites(Arc::clone(&attempt.work_tables))),
        whole: TableWork::unnamed(Meter::default(), Rejects::up_to(attempt.assignment.reject)),
        ..attempt.clone()
    };
    let result = if transfer.is_journal() {
        journal::run(&probe, &transfer).await
    } else if transfer.is_diff() {
        diff::run(&probe, &transfer).await
    } else {
        transfer::run(&probe, &transfer).await
    };
    match result {
        Ok(_) if has_cursor => Some(probe.whole.meter.counts().written > 0),
        Ok(output) => Some(output.digest != verification.digest),
        Err(fault) => {
            tracing::warn!("cannot tell whether the source has moved: {fault}");
            None
        }
    }
}

/// A work store that keeps nothing new. It still reads, because a cursor needs what its last run has stored.
struct DiscardWrites(Arc<dyn WorkTables>);

#[async_trait]
impl WorkTables for DiscardWrites {
    /// Discards the segment.
    async fn put(&self, _: &TableId, _: &Segment) -> Result<()> {
        Ok(())
    }

    /// Nothing is stored, so there is no earlier attempt to continue from.
    async fn resume(&self, _: &TableId, _: u64) -> Result<Resumed> {
        Ok(Resumed::default())
    }

    /// No reader can follow a table whose rows are discarded.
    async fn announce(&self, _: &TableId, _: &Manifest) -> Result<bool> {
        Ok(false)
    }

    /// Discards the manifest, since the segments that it lists were not stored.
    async fn seal(&self, _: &TableId, _: &Manifest) -> Result<()> {
        Ok(())
    }

    /// Reads the manifest of a complete table, which lists its segments.
    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        self.0.manifest(table).await
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        self.0.get(table, info).await
    }
}
