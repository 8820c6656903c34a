//! Where the reading of each table starts, and where a cursor stands once all rows have been read.
//!
//! A *position* says how far a cursor has read. It is small and is kept by the coordinator. What else a cursor must
//! remember, its *records*, is in a work table that the position's field `marks` points to. A position's `evidence` is
//! the few facts by which the next run recognises the same database. It is `stopped` if that source's history is lost,
//! as after a restore.

use std::sync::{Arc, Mutex, PoisonError};

use arrow::datatypes::SchemaRef;
use rowferry_connector::privacy::Masks;
use rowferry_connector::source::FileHistory;
use rowferry_core::{Position, Result, blocking};

use crate::steps::context::Attempt;
use crate::steps::cursor::{
    CursorRecord, CursorRecords, GatedRead, NextState, Tracker, store_columns_read, store_masks,
};

/// Where one table's reading starts. The default reads all rows, and ignores the transfer's cursor.
#[derive(Default)]
pub(super) struct TableStart {
    pub position: Position,
    pub record: Option<CursorRecord>,
    /// The run will leave a position, or shows what the next one would read.
    pub follows_cursor: bool,
}

impl TableStart {
    /// Picks one table's part out of the whole step's position and records.
    pub(super) fn new(table: &Option<String>, step: &Position, records: &CursorRecords) -> Self {
        let of_table = step.of(table.as_deref()).cloned().unwrap_or_default();
        // What `reset --to` has set holds for every table, and so does a stop of the whole step.
        let position = Position {
            value: of_table.value.or(step.value.clone()),
            stopped: of_table.stopped.or(step.stopped.clone()),
            columns: of_table.columns,
            evidence: of_table.evidence,
            marks: step.marks.clone(),
            ..Position::default()
        };
        Self { position, record: records.by_table.get(table).cloned(), follows_cursor: true }
    }

    /// The start of a cursor that reads its table as if for the first time.
    pub(super) fn from_nothing() -> Self {
        Self { follows_cursor: true, ..Self::default() }
    }

    /// The files that `cursor: files` has read in earlier runs.
    pub(super) fn file_history(&self) -> Result<FileHistory> {
        match &self.record {
            None => Ok(FileHistory::default()),
            Some(CursorRecord::State(state)) => FileHistory::decode(state),
            // Earlier releases stored only a hash for each file.
            Some(CursorRecord::BoundaryHashes(hashes)) => {
                let run_time = self.position.marks.as_ref().and_then(|lease| lease.run.time());
                Ok(FileHistory::from_first_release(hashes, run_time.map(Into::into)))
            }
        }
    }
}

/// What the reading of one table leaves behind, besides its rows.
pub(super) struct ReadState {
    pub table: Option<String>,
    /// The columns as the source gave them.
    pub columns: SchemaRef,
    /// How the connection has masked them.
    pub masks: Masks,
    pub progress: CursorProgress,
    /// The table was read from nothing, because its history was lost or its columns have changed.
    pub is_reloaded: bool,
}

pub(super) enum CursorProgress {
    /// The cursor is a column. The `tracker` knows its greatest value. Only a cursor on a database has a `gated` read,
    /// which gives the evidence and the record for the next run.
    Column { tracker: Arc<Mutex<Tracker>>, gated: Option<Box<GatedRead>> },
    /// The files that have been read by now, or `None` if nothing about them has changed.
    Files(Option<Box<FileHistory>>),
}

/// Moves the step's position past the rows that were read, and stores the cursor's records if they have changed.
pub(super) async fn advance(
    attempt: &Attempt,
    mut position: Position,
    mut records: CursorRecords,
    tables: Vec<ReadState>,
) -> Result<Position> {
    // `reset --to` sets one value for the whole step. Each of several tables now takes it as its own.
    let shared_value = position.value.clone();
    let mut have_records_changed = false;
    position.stopped = None;
    for ReadState { table, columns, masks, progress, is_reloaded } in tables {
        if table.is_some() {
            position.value = None;
        }
        let of_table = position.for_table_mut(table.as_deref());
        if is_reloaded {
            *of_table =
                Position { x: of_table.x.take(), marks: of_table.marks.take(), ..Position::default() };
        } else if of_table.value.is_none() {
            of_table.value.clone_from(&shared_value);
        }
        let before = records.by_table.remove(&table);
        let mut after = if is_reloaded { None } else { before.clone() };
        match progress {
            CursorProgress::Column { tracker, gated } => {
                advance_column(of_table, &mut after, &tracker, gated).await?
            }
            CursorProgress::Files(Some(history)) => {
                store_columns_read(of_table, &columns)?;
                of_table.value = Some(history.count().to_string());
                records.file_columns = Some(columns);
                after = Some(CursorRecord::State(Arc::new(blocking(move || history.encode()).await?)));
            }
            CursorProgress::Files(None) => {}
        }
        store_masks(of_table, &masks)?;
        have_records_changed |= after != before;
        if let Some(after) = after {
            records.by_table.insert(table, after);
        }
    }
    if have_records_changed && records.by_table.is_empty() {
        position.marks = None;
    } else if have_records_changed {
        position.marks = Some(attempt.lease.clone());
        records.store(attempt).await?;
    }
    Ok(position)
}

/// Updates the position and the record of one table whose cursor is a column.
async fn advance_column(
    position: &mut Position,
    record: &mut Option<CursorRecord>,
    tracker: &Mutex<Tracker>,
    gated: Option<Box<GatedRead>>,
) -> Result<()> {
    let moved = tracker.lock().unwrap_or_else(PoisonError::into_inner).new_position()?;
    if let Some(moved) = moved {
        position.value = moved.value;
        position.columns = moved.columns;
        position.evidence.clear();
        *record = (!moved.boundary_hashes.is_empty())
            .then_some(CursorRecord::BoundaryHashes(moved.boundary_hashes));
    }
    // A cursor on a database renews its state even if it has not moved.
    if let Some(gated) = gated
        && let Some(value) = position.value.clone()
    {
        let NextState { evidence, state } = blocking(move || gated.finish(&value)).await?;
        position.evidence = evidence;
        position.columns.clear();
        *record = Some(CursorRecord::State(Arc::new(state)));
    }
    Ok(())
}
