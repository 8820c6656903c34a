//! Asks a cursor's source whether a run would have anything to do. A poll reads as a run does, with the same proof of
//! the position, but it stops at the first new row, runs no script and stores nothing.
//!
//! A cursor's *position* is how far it has read, and its *records* are what else it remembers between runs. Its
//! *repeats* are the rows that every run reads again, such as those within a `lookback`.

use std::sync::{Arc, PoisonError};

use futures::TryStreamExt;
use rowferry_connector::source::{Request, Source};
use rowferry_core::{Meter, Position, Result};
use rowferry_data::Rejects;
use rowferry_job::Transfer;

use super::position::{CursorProgress, TableStart};
use super::{request_for, table, table_names};
use crate::steps::context::{Attempt, TableWork};
use crate::steps::cursor::{CursorRecords, Repeats, RowSums};
use crate::steps::last_batch::{self, SourceColumns};

/// What a poll has found, from the least urgent to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::steps) enum Finding {
    Nothing,
    /// There are no rows, but a run would bring the position's proof up to date.
    StalePosition,
    News,
}

/// Polls one cursor from one position. It fetches the records only once, so a poll asks nothing of the coordinator.
pub(in crate::steps) struct CursorPoller<'a> {
    attempt: &'a Attempt,
    transfer: Transfer,
    position: &'a Position,
    records: CursorRecords,
    repeats: Arc<Repeats>,
}

impl<'a> CursorPoller<'a> {
    pub(in crate::steps) async fn new(
        attempt: &'a Attempt,
        transfer: &Transfer,
        position: &'a Position,
    ) -> Result<Self> {
        Ok(Self {
            attempt,
            // There is no earlier attempt whose rows a poll could take over.
            transfer: Transfer { resumes: false, ..transfer.clone() },
            position,
            records: CursorRecords::read(attempt, position).await?,
            repeats: attempt.host.last_repeats.recall(attempt, position),
        })
    }

    /// Reads the source once. It fails if a run would fail to read it.
    pub(in crate::steps) async fn poll(&self) -> Result<Finding> {
        let source = self.attempt.open_source(&self.transfer).await?;
        let whole = TableWork::unnamed(Meter::default(), Rejects::up_to(self.attempt.assignment.reject));
        let sums = RowSums::default();
        let mut columns = Vec::new();
        let mut finding = Finding::Nothing;
        for name in table_names(source.as_ref(), &self.transfer) {
            let work = whole.for_table(name.as_deref());
            let polled = self.poll_table(source.as_ref(), &work, &sums).await;
            let (of_table, source_columns) = polled.map_err(|fault| work.blame(fault))?;
            if of_table == Finding::News {
                return Ok(Finding::News);
            }
            finding = finding.max(of_table);
            columns.push(source_columns);
        }
        let is_unchanged = last_batch::had_columns(self.position, &columns)?
            && self.repeats.cover(&Repeats::new(&sums, &whole));
        Ok(if is_unchanged { finding } else { Finding::News })
    }

    /// Reads one table until it is sure to have news. Rows that may be repeats are only added to `sums`.
    async fn poll_table(
        &self,
        source: &dyn Source,
        work: &TableWork,
        sums: &RowSums,
    ) -> Result<(Finding, SourceColumns)> {
        let name = &work.name;
        let request = Request {
            last_columns: self.records.file_columns.clone(),
            ..request_for(&self.transfer, name.clone())
        };
        let start = TableStart::new(name, self.position, &self.records);
        let value = start.position.value.clone();
        let (table, state) = table::read(self.attempt, work, source, request, start).await?;
        let columns = (name.clone(), state.columns);
        let (tracker, gated) = match state.progress {
            _ if state.is_reloaded => return Ok((Finding::News, columns)),
            CursorProgress::Column { tracker, gated } => (tracker, gated),
            // Any file with rows to read changes the list of files, and so does one that was only touched or removed.
            CursorProgress::Files(Some(_)) => return Ok((Finding::News, columns)),
            CursorProgress::Files(None) => return Ok((Finding::Nothing, columns)),
        };

        let repeated_rows = self.repeats.row_count(name);
        let mut rows = table.rows;
        if repeated_rows > 0 {
            rows = sums.observe(name.clone(), rows);
        }
        let mut row_count = 0;
        while let Some(batch) = rows.batches.try_next().await? {
            row_count += batch.num_rows() as u64;
            if row_count > repeated_rows {
                return Ok((Finding::News, columns));
            }
        }
        // The same rows may have greater values in the cursor's column, if `columns` leaves that out.
        let reached = tracker.lock().unwrap_or_else(PoisonError::into_inner).new_position()?;
        let finding = if reached.is_some_and(|reached| reached.value != value) {
            Finding::News
        } else if gated.is_some_and(|gated| gated.is_stale) {
            Finding::StalePosition
        } else {
            Finding::Nothing
        };
        Ok((finding, columns))
    }
}
