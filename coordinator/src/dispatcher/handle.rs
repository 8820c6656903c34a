//! Shares the dispatcher between async tasks, which take turns with it.
//!
//! A caller waits in a fair queue, and takes a thread only for its own turn. Only a few calls on behalf of agents are in
//! that queue at once. So a fleet that reports faster than the state can be written is slowed down through its links,
//! and a user's command waits for a few events and not for the whole fleet.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use rowferry_core::{AgentName, Code, OrFault, Result, ResultStream, RunId, blocking};
use rowferry_proto::v1;
use tokio::sync::{Mutex, Notify, Semaphore, watch};

use super::engine::Dispatcher;
use super::holds;
use crate::run::RunState;
use crate::settings::Settings;
use crate::store::Store;
use crate::time::Timestamp;

/// A watcher gets a receipt this often even if nothing has changed, since the run's duration grows.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A receipt costs as much as it has entries, so a watcher pauses this long for each before it gets the next.
const PAUSE_FOR_ENTRY: Duration = Duration::from_millis(1);
const AGENT_CALLS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub(crate) struct DispatcherHandle {
    dispatcher: Arc<Mutex<Dispatcher>>,
    agent_calls: Arc<Semaphore>,
    changes: watch::Receiver<()>,
    ends: watch::Receiver<()>,
    next_alarm: watch::Sender<Option<Timestamp>>,
    sweep_requests: Arc<Notify>,
}

/// What the stream of [`DispatcherHandle::watch`] keeps between two receipts.
struct Watcher {
    handle: DispatcherHandle,
    run: RunId,
    /// How long it waits before the next receipt, unless a run ends. It is `None` before the first.
    pause: Option<Duration>,
}

impl Watcher {
    async fn wait_for_change(&mut self) {
        if let Some(pause) = self.pause {
            let has_ended = tokio::time::timeout(pause, self.handle.ends.changed()).await.is_ok();
            if !has_ended {
                let _ = tokio::time::timeout(WATCH_INTERVAL, self.handle.changes.changed()).await;
            }
        }
        self.handle.changes.mark_unchanged();
        self.handle.ends.mark_unchanged();
    }
}

impl DispatcherHandle {
    /// Opens the dispatcher. This function blocks.
    pub(crate) fn open(store: Store, settings: Arc<Settings>) -> Result<Self> {
        let dispatcher = Dispatcher::open(store, settings)?;
        Ok(Self {
            agent_calls: Arc::new(Semaphore::new(AGENT_CALLS_AT_ONCE)),
            changes: dispatcher.changes.subscribe(),
            ends: dispatcher.ends.subscribe(),
            next_alarm: watch::Sender::new(dispatcher.alarms.next()),
            sweep_requests: Arc::clone(&dispatcher.sweep_queue.requests),
            dispatcher: Arc::new(Mutex::new(dispatcher)),
        })
    }

    /// Does `work` with the dispatcher. The work may write to disk, so it runs on a thread for blocking calls.
    pub(crate) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Dispatcher) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut dispatcher = Arc::clone(&self.dispatcher).lock_owned().await;
        let next_alarm = self.next_alarm.clone();
        blocking(move || {
            let result = work(&mut dispatcher);
            let next = dispatcher.alarms.next();
            next_alarm.send_if_modified(|known| std::mem::replace(known, next) != next);
            result
        })
        .await
    }

    /// Like [`Self::with`], for work that an agent has caused.
    pub(crate) async fn for_agent<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Dispatcher) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.agent_calls.acquire().await.or_fault(Code::Internal, "wait for the dispatcher")?;
        self.with(work).await
    }

    /// Gives a receiver that wakes whenever a run has changed or an agent has come online.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone()
    }

    /// Gives a receiver with the time at which the dispatcher next needs a tick.
    pub(crate) fn next_alarm(&self) -> watch::Receiver<Option<Timestamp>> {
        self.next_alarm.subscribe()
    }

    /// Waits until some work tables may no longer be needed, as after the end of a run.
    pub(crate) async fn sweep_requested(&self) {
        self.sweep_requests.notified().await;
    }

    /// Gives the run's receipt (its status and counts) now and as it changes, until the run has ended.
    pub(crate) fn watch(&self, run: RunId) -> ResultStream<v1::Run> {
        let first = Watcher { handle: self.clone(), run, pause: None };
        let receipts = stream::try_unfold(Some(first), |watcher| async move {
            let Some(mut watcher) = watcher else { return Ok(None) };
            watcher.wait_for_change().await;
            let run = watcher.run.clone();
            let receipt = watcher.handle.with(move |dispatcher| dispatcher.view().receipt(&run)).await?;
            watcher.pause = Some(PAUSE_FOR_ENTRY * receipt.steps.len().try_into().unwrap_or(u32::MAX));
            let next = (receipt.state() == v1::RunState::Running).then_some(watcher);
            Ok(Some((receipt, next)))
        });
        receipts.boxed()
    }

    /// Waits until a run has ended, or can no longer be read.
    pub(crate) async fn wait_for_end(&self, run: RunId) {
        let has_ended = move |dispatcher: &mut Dispatcher| {
            dispatcher.active.get(&run).is_none_or(|active| active.run().outline.state != RunState::Running)
        };
        self.wait_until(self.ends.clone(), has_ended).await;
    }

    /// Waits until a condition holds. It is tested whenever `wake` has changed.
    async fn wait_until(
        &self,
        mut wake: watch::Receiver<()>,
        condition: impl Fn(&mut Dispatcher) -> bool + Clone + Send + 'static,
    ) {
        loop {
            wake.mark_unchanged();
            let condition = condition.clone();
            let holds = self.with(move |dispatcher| Ok(condition(dispatcher))).await;
            if holds != Ok(false) || wake.changed().await.is_err() {
                return;
            }
        }
    }

    /// Stops the job's continuous runs if it has any, and does `work` while none of its runs can start. The work runs
    /// to its end even if the caller hangs up.
    pub(crate) async fn while_holding<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        job: String,
        work: impl FnOnce(Self) -> F + Send + 'static,
    ) -> Result<T> {
        self.while_holding_site(job, None, work).await
    }

    /// Like [`Self::while_holding`], for work that concerns one agent. If that is an independent site, only it is taken
    /// out of the job's runs, and the other sites go on.
    pub(crate) async fn while_holding_site<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        job: String,
        agent: Option<AgentName>,
        work: impl FnOnce(Self) -> F + Send + 'static,
    ) -> Result<T> {
        let handle = self.clone();
        let task = async move {
            let hold = handle.with(move |dispatcher| Ok(holds::add(dispatcher, job, agent))).await?;
            let stopping = hold.clone();
            let result = match handle.with(move |dispatcher| holds::stop_work(dispatcher, &stopping)).await {
                Ok(()) => {
                    let stopping = hold.clone();
                    let has_stopped =
                        move |dispatcher: &mut Dispatcher| holds::has_stopped(dispatcher, &stopping);
                    handle.wait_until(handle.changes(), has_stopped).await;
                    work(handle.clone()).await
                }
                // The hold must be released below even if the runs could not be stopped.
                Err(fault) => Err(fault),
            };
            handle
                .with(move |dispatcher| {
                    holds::release(dispatcher, &hold);
                    result
                })
                .await
        };
        tokio::spawn(task).await.or_fault(Code::Internal, "change the job")?
    }
}
