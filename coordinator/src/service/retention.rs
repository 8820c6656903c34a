//! Removes work tables and old runs when nothing can need them any more.
//!
//! A run can leave three kinds of work table: its rows, its rejected rows, and its *marks*, which are the hashes by
//! which a cursor recognises the rows that it has read.

use std::time::Duration;

use rowferry_core::{Result, RunId, blocking};
use rowferry_worktable::{TableKind, WorkStore};

use crate::backup;
use crate::dispatcher::{Dispatcher, DispatcherHandle};
use crate::run::{RunOutline, RunState};
use crate::settings::Settings;
use crate::store::{StateStore, Store};
use crate::time::Timestamp;

/// The dispatcher judges this many runs in one turn.
const RUNS_AT_ONCE: usize = 200;

/// Deletes the work tables that the runs since the last sweep have left unused. A sweep that `is_full` looks at all work
/// tables, and first deletes the runs that are too old for the history. It does nothing while a backup is being made.
pub(crate) async fn sweep(
    handle: &DispatcherHandle,
    work: &WorkStore,
    state: &StateStore,
    settings: &Settings,
    is_full: bool,
) -> Result<()> {
    let _backup_lock = match state {
        StateStore::File(file) => {
            let file = file.clone();
            let Some(lock) = blocking(move || backup::try_lock_for_sweep(&file)).await? else {
                return Ok(());
            };
            Some(lock)
        }
        StateStore::Shared(_) => None,
    };
    let retention = settings.retention;
    let now = settings.clock.now();
    let start_of_history = now.minus(settings.history);
    let request = handle
        .with(move |dispatcher| {
            if is_full {
                dispatcher.store.forget_before(start_of_history)?;
            }
            Ok(dispatcher.sweep_queue.take())
        })
        .await?;
    // A state from a backup does not know the runs since then, and in a shared work store another coordinator may
    // still need their tables. Run ids sort by time, so the recent ones are those from this id on.
    let first_recent = RunId::new(now.minus(retention).into());

    for kind in [TableKind::Rows, TableKind::Marks, TableKind::Rejects] {
        let runs = if is_full || request.wants_all {
            work.runs(kind).await?
        } else {
            request.runs.iter().cloned().collect()
        };
        for some in runs.chunks(RUNS_AT_ONCE) {
            let may_be_anothers =
                |id: &RunId| work.is_shared() && *id >= first_recent && !request.ended_ad_hoc.contains(id);
            let some = Vec::from_iter(some.iter().map(|id| (id.clone(), may_be_anothers(id))));
            let unneeded = handle.with(move |dispatcher| {
                let mut unneeded = Vec::new();
                for (id, may_be_anothers) in some {
                    if !are_tables_needed(dispatcher, kind, &id, retention)?.unwrap_or(may_be_anothers) {
                        unneeded.push(id);
                    }
                }
                Ok(unneeded)
            });
            for id in unneeded.await? {
                work.remove(kind, &id).await?;
            }
        }
    }
    Ok(())
}

/// Whether a run's tables of this kind must stay, or `None` if the run is unknown.
fn are_tables_needed(
    dispatcher: &Dispatcher,
    kind: TableKind,
    id: &RunId,
    retention: Duration,
) -> Result<Option<bool>> {
    let store = &dispatcher.store;
    let is_in_use = match kind {
        // Rejects may be the only copy of their rows.
        TableKind::Rejects => store.has_run(id)?,
        // A load has yet to take these rows.
        TableKind::Rows => store.has_backlog_from(id)?,
        TableKind::Marks => store.has_boundary_hashes_from(id)?,
    };
    if is_in_use || dispatcher.active.contains(id) {
        return Ok(Some(true));
    }
    let Some(run) = store.outline(id)? else { return Ok(None) };
    may_run_again(store, &run, retention, dispatcher.now()).map(Some)
}

/// Whether a run may still need its own tables.
fn may_run_again(store: &Store, run: &RunOutline, retention: Duration, now: Timestamp) -> Result<bool> {
    Ok(match run.state {
        RunState::Running => true,
        RunState::Succeeded | RunState::Partial => false,
        // A load may have committed, and the retry that finds out needs the tables.
        RunState::Failed | RunState::Cancelled if run.totals.is_in_doubt => true,
        // A retry needs the tables, but only a job's latest run can be retried.
        RunState::Failed | RunState::Cancelled => {
            run.ended.is_some_and(|ended| now < ended + retention)
                && store.latest_run(&run.job)?.is_some_and(|latest| latest.id == run.id)
        }
    })
}
