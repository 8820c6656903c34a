//! Work tables go when nothing can need them any more.

use std::time::Duration;

use rowferry_types::{Result, RunId};

use crate::Coordinator;
use crate::run::State;
use crate::store::Store;
use crate::time::Timestamp;

const AT_LEAST_EVERY: Duration = Duration::from_mins(10);

impl Coordinator {
    pub async fn sweep(&self) -> Result<()> {
        let (stored, retention) = (self.0.work.runs().await?, self.0.retention);
        for run in stored {
            let id = run.clone();
            if !self.with(move |dispatcher| is_needed(&dispatcher.store, &id, retention)).await? {
                self.0.work.remove(&run).await?;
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

/// Only a job's latest run can be retried.
fn is_needed(store: &Store, id: &RunId, retention: Duration) -> Result<bool> {
    let Some(run) = store.run(id)? else { return Ok(false) };
    Ok(match run.state {
        State::Running => true,
        State::Succeeded => false,
        _ if run.is_in_doubt() => true,
        State::Failed | State::Cancelled => {
            run.ended.is_some_and(|ended| Timestamp::now() < ended + retention)
                && store.latest_run(&run.job)?.is_some_and(|latest| latest.id == run.id)
        }
    })
}
