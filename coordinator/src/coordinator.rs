//! The coordinator as the rest of the program sees it: a handle that is cheap to clone.
//!
//! The *state* is its database of jobs and runs. The *work store* holds the *work tables*, which are the rows that
//! steps pass to each other. A run's *receipt* is its status and counts as clients see them.

use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Lease, Result, ResultStream, RunId, blocking, fault};
use rowferry_identity::Peer;
use rowferry_job::{Definition, Params};
use rowferry_proto::v1;
use rowferry_worktable::WorkStore;
use tokio::time::Instant;

use crate::dispatcher::grants::{self, Grant};
use crate::dispatcher::{DispatcherHandle, agents, jobs, metrics, runs, tick};
use crate::service::agent_logs::LogReaders;
use crate::service::{alerts, ownership, retention, session};
use crate::settings::Settings;
use crate::store::{StateStore, Store};

/// The wait for an alarm is measured anew this often, in case the system's clock has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// The work tables of a run are swept when it ends, and all of them this often.
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Clone)]
pub struct Coordinator {
    pub(crate) dispatcher: DispatcherHandle,
    pub(crate) work: WorkStore,
    pub(crate) log_readers: LogReaders,
    state: StateStore,
    settings: Arc<Settings>,
}

impl Coordinator {
    /// Opens the state, and resumes the runs that were active in it.
    pub async fn open(state: StateStore, work: WorkStore, settings: &Settings) -> Result<Self> {
        let settings = Arc::new(settings.clone());
        let dispatcher = {
            let state = state.clone();
            let settings = Arc::clone(&settings);
            blocking(move || DispatcherHandle::open(Store::open(&state)?, settings)).await?
        };
        Ok(Self { dispatcher, work, log_readers: LogReaders::default(), state, settings })
    }

    /// Does the background work for as long as it is polled: it keeps time, removes old work tables and posts alerts.
    pub async fn keep_house(self) {
        tokio::join!(
            self.keep_ticking(),
            self.keep_sweeping(),
            alerts::keep_posting(&self.dispatcher, &self.settings)
        );
    }

    async fn keep_ticking(&self) {
        let mut next_alarm = self.dispatcher.next_alarm();
        let mut last_time = self.settings.clock.now();
        loop {
            let now = self.settings.clock.now();
            let is_set_back = std::mem::replace(&mut last_time, now).since(now) > LONGEST_SLEEP;
            let next = *next_alarm.borrow_and_update();
            let pause = next.map_or(LONGEST_SLEEP, |time| time.since(now).min(LONGEST_SLEEP));
            if !is_set_back && !pause.is_zero() {
                let _ = tokio::time::timeout(pause, next_alarm.changed()).await;
                continue;
            }
            let work = if is_set_back { tick::note_clock_set_back } else { tick::tick };
            if let Err(fault) = self.dispatcher.with(work).await {
                tracing::error!("{fault}");
            }
        }
    }

    async fn keep_sweeping(&self) {
        // Only a full sweep deletes old runs, so a short history needs it more often.
        let interval = self.settings.history.clamp(Duration::from_secs(1), SWEEP_INTERVAL);
        let mut next_full_sweep = Instant::now();
        loop {
            let is_full = Instant::now() >= next_full_sweep;
            if is_full {
                next_full_sweep = Instant::now() + interval;
            }
            if let Err(fault) =
                retention::sweep(&self.dispatcher, &self.work, &self.state, &self.settings, is_full).await
            {
                tracing::warn!("cannot remove old work tables: {fault}");
            }
            let _ = tokio::time::timeout_at(next_full_sweep, self.dispatcher.sweep_requested()).await;
        }
    }

    /// Removes the work tables and old runs that nothing can need any more.
    pub async fn sweep(&self) -> Result<()> {
        let is_full = true;
        retention::sweep(&self.dispatcher, &self.work, &self.state, &self.settings, is_full).await
    }

    /// Stores a job file that runs in this process. The job moves to whatever project the file names now.
    pub async fn apply(&self, definition: Definition) -> Result<v1::ApplyJobResponse> {
        // `true` permits that move.
        self.dispatcher.with(move |dispatcher| jobs::apply(dispatcher, definition, true)).await
    }

    /// Lets no more runs start, because the process is about to stop.
    pub async fn drain(&self) -> Result<()> {
        self.dispatcher
            .with(|dispatcher| {
                dispatcher.is_draining = true;
                Ok(())
            })
            .await
    }

    /// Fails unless the state can be read within a few seconds.
    pub async fn check_health(&self) -> Result<()> {
        let answer = self.dispatcher.with(|dispatcher| dispatcher.store.instance());
        match tokio::time::timeout(Duration::from_secs(10), answer).await {
            Ok(instance) => instance.map(drop),
            Err(_) => Err(fault!(Timeout, "the coordinator's state does not answer")),
        }
    }

    /// Gives the metrics in the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        self.dispatcher.with(|dispatcher| metrics::render(dispatcher)).await
    }

    /// Starts a run of a stored job, and returns its first receipt.
    pub async fn start(&self, job: String, params: Params) -> Result<v1::Run> {
        // The run has no idempotency key.
        self.dispatcher.with(move |dispatcher| runs::start(dispatcher, &job, &params, None)).await
    }

    /// Resumes the job's last run if it was cut off, or has a load that may have committed, since starting anew could
    /// load rows twice. A run of another version or with other parameters is cancelled instead, unless it has such a
    /// load. Returns `None` if a new run may start.
    pub async fn resume(&self, job: String, params: Params) -> Result<Option<v1::Run>> {
        self.dispatcher.with(move |dispatcher| runs::resume(dispatcher, &job, &params)).await
    }

    pub async fn cancel(&self, run: RunId) -> Result<v1::Run> {
        self.dispatcher.with(move |dispatcher| runs::cancel(dispatcher, &run)).await
    }

    /// Gives the run's receipt now and as it changes. The stream ends with the receipt of the ended run.
    pub fn watch(&self, run: RunId) -> ResultStream<v1::Run> {
        self.dispatcher.watch(run)
    }

    /// Says what `caller` may touch in the work store under `lease`.
    pub async fn grant(&self, caller: Peer, lease: Lease) -> Result<Grant> {
        self.dispatcher
            .for_agent(move |dispatcher| {
                let agent = agents::authenticate(&dispatcher.store, &caller)?;
                grants::for_lease(dispatcher.view(), &agent, &lease)
            })
            .await
    }

    /// Opens the session of the agent `local`.
    pub async fn attach_local(
        &self,
        mut requests: ResultStream<v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>> {
        let hello = session::hello(&mut requests).await?;
        Ok(session::attach(&self.dispatcher, &self.work, None, hello, requests))
    }

    /// Takes the log that the agent `local` was ordered to send.
    pub async fn relay_local_log(&self, pieces: ResultStream<v1::SendLogRequest>) -> Result<()> {
        self.log_readers.relay(&AgentName::local(), pieces).await
    }

    /// Waits for the session of the agent `local`, which opens as the process starts.
    pub async fn local_is_online(&self) -> Result<()> {
        session::wait_for_local(&self.dispatcher).await
    }

    /// Fails if the state's work tables are in another work store.
    pub async fn check_work_store(&self) -> Result<()> {
        ownership::check(&self.dispatcher, &self.work).await
    }

    /// Makes the state and the work store name each other. `authority` is the fingerprint of this coordinator's
    /// certificate authority.
    pub async fn claim_work_store(&self, authority: &str) -> Result<()> {
        ownership::claim(&self.dispatcher, &self.work, authority).await
    }
}
