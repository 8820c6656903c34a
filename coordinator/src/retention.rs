//! Work tables and old runs go when nothing can need them any more.

use std::time::Duration;

use rowferry_types::{Result, RunId};
use rowferry_worktable::Shelf;

use crate::dispatcher::Dispatcher;
use crate::run::State;
use crate::time::Timestamp;
use crate::{Coordinator, StateStore};

const AT_LEAST_EVERY: Duration = Duration::from_mins(10);

impl Coordinator {
    pub async fn sweep(&self) -> Result<()> {
        let _no_backup = match &self.0.state {
            StateStore::File(file) => match crate::backup::try_hold(file)? {
                None => return Ok(()),
                hold => hold,
            },
            StateStore::Shared(_) => None,
        };
        let history = self.0.history;
        self.with(move |dispatcher| dispatcher.store.forget_before(Timestamp::now().minus(history))).await?;
        for shelf in [Shelf::Rows, Shelf::Marks, Shelf::Rejects] {
            let (stored, retention) = (self.0.work.runs(shelf).await?, self.0.retention);
            let unneeded = self.with(move |dispatcher| {
                let is_unneeded =
                    |run: RunId| Ok((!is_needed(dispatcher, shelf, &run, retention)?).then_some(run));
                stored.into_iter().map(is_unneeded).collect::<Result<Vec<_>>>()
            });
            for run in unneeded.await?.into_iter().flatten() {
                self.0.work.remove(shelf, &run).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn keep_sweeping(&self) {
        loop {
            if let Err(fault) = self.sweep().await {
                tracing::warn!("cannot remove old work tables: {fault}");
            }
            let _ = tokio::time::timeout(AT_LEAST_EVERY, self.0.run_ended.notified()).await;
        }
    }
}

/// Only a job's latest run can be retried. Rejects may be the only copy of their rows, and stay.
fn is_needed(dispatcher: &Dispatcher, shelf: Shelf, id: &RunId, retention: Duration) -> Result<bool> {
    let store = &dispatcher.store;
    let Some(run) = store.run(id)? else { return Ok(dispatcher.is_active(id)) };
    Ok(match run.state {
        _ if shelf == Shelf::Rejects => true,
        _ if shelf == Shelf::Rows && store.has_backlog_from(id)? => true,
        _ if shelf == Shelf::Marks && store.has_marks_from(id)? => true,
        State::Running => true,
        State::Succeeded | State::Partial => false,
        _ if run.is_in_doubt() => true,
        State::Failed | State::Cancelled => {
            run.ended.is_some_and(|ended| Timestamp::now() < ended + retention)
                && store.latest_run(&run.job)?.is_some_and(|latest| latest.id == run.id)
        }
    })
}
