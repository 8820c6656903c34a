//! The dispatcher itself, and its one loop: an event goes to a run, the new state is stored, and orders go out.
//!
//! A run answers an event with *effects*, which are orders for agents: to start an attempt, to commit, or to stop. An
//! *ad-hoc* run, such as a preview, is never stored.

use std::sync::Arc;

use rowferry_core::{Counts, Result, RunId};
use rowferry_proto::v1::session_response::Message;
use tokio::sync::{Notify, watch};

use super::active::{ActiveRun, ActiveRuns, RunKind};
use super::alerter::Alerter;
use super::catalog::{Catalog, job_without_steps};
use super::holds::Holds;
use super::metrics::RunCounters;
use super::scheduler::Scheduler;
use super::sessions::Sessions;
use super::view::StateView;
use super::{advice, assignment, placement};
use crate::run::{Duty, Effect, Event, Phase, Run, RunState, World, state_changes};
use crate::settings::Settings;
use crate::store::Store;
use crate::time::Timestamp;

pub(crate) struct Dispatcher {
    pub store: Store,
    pub(super) settings: Arc<Settings>,
    pub(super) catalog: Catalog,
    pub active: ActiveRuns,
    pub sessions: Sessions,
    pub scheduler: Scheduler,
    /// The jobs that may start no run, because they are being reset, repaired or deleted.
    pub(super) holds: Holds,
    pub(super) alerter: Alerter,
    pub counters: RunCounters,
    /// The process is about to stop, so no run starts any more.
    pub is_draining: bool,
    /// This wakes the watchers whenever a run has changed or an agent has come online.
    pub(super) changes: watch::Sender<()>,
    /// This is notified when some work tables may no longer be needed.
    pub(super) sweep_requests: Arc<Notify>,
}

impl Dispatcher {
    pub(super) fn new(store: Store, settings: Arc<Settings>) -> Self {
        Self {
            store,
            catalog: Catalog::default(),
            active: ActiveRuns::default(),
            sessions: Sessions::default(),
            scheduler: Scheduler::default(),
            holds: Holds::default(),
            alerter: Alerter::new(&settings),
            counters: RunCounters::default(),
            is_draining: false,
            changes: watch::Sender::new(()),
            sweep_requests: Arc::default(),
            settings,
        }
    }

    pub(crate) fn view(&self) -> StateView<'_> {
        StateView {
            store: &self.store,
            catalog: &self.catalog,
            active: &self.active,
            settings: &self.settings,
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.settings.clock.now()
    }

    /// Must be called when an agent has joined or been removed, or its labels have changed.
    pub(crate) fn note_fleet_changed(&mut self) {
        self.changes.send_replace(());
    }

    /// Makes a stored run active again, and gives it `event`.
    pub(super) fn reactivate(&mut self, run: Run, event: Event) -> Result<()> {
        let id = run.id.clone();
        let source = self.view().job_of_run(&run)?.job;
        let job = match source.bind(&run.params) {
            Ok(job) => placement::place(self.settings.placement, job),
            Err(fault) if matches!(event, Event::Retry) => return Err(fault),
            // Without its steps, the attempts that are under way can still end, and the run can be cancelled.
            Err(fault) => {
                tracing::error!(
                    job = run.job,
                    run = %id,
                    "run {id} can start no more steps, since its job no longer parses: {fault}"
                );
                job_without_steps(&self.store, &run.job)?
            }
        };
        self.active.insert(ActiveRun { run, job, kind: RunKind::Stored(source) });
        let advanced = self.advance(&id, event);
        if advanced.is_err() {
            // A run that had ended must not count as active only because its event could not be stored.
            self.active.remove_finished();
        }
        advanced
    }

    /// Gives an event to every active run.
    pub(super) fn advance_all(&mut self, event: &Event) -> Result<()> {
        for id in self.active.ids() {
            self.advance(&id, event.clone())?;
        }
        Ok(())
    }

    /// Gives an event to one run, if that is active. If its new state cannot be stored, nothing has happened, and
    /// nothing is lost either: agents repeat their reports, and ticks recur.
    pub(super) fn advance(&mut self, id: &RunId, event: Event) -> Result<()> {
        let Some(active) = self.active.get(id) else { return Ok(()) };
        // A user may cancel an ended run whose load may have committed, to stop asking whether it did. That must not
        // count as a second end.
        let had_ended = active.run.state != RunState::Running && !matches!(event, Event::Retry);
        let now = self.now();
        let world = World {
            now,
            online: &self.sessions.online(),
            draining: &self.sessions.draining(),
            busy: &self.active.agents_busy_beside(&active.run),
        };
        let mut run = active.run.clone();
        let effects = run.advance(event, &world);

        if run != active.run {
            if !active.is_ad_hoc() {
                let changes = state_changes(&active.run, &run, now);
                let health =
                    if had_ended { None } else { self.alerter.health_after(&self.store, &run, now)? };
                self.store.save_run(&run, &changes, health.as_ref())?;
                log_changes(&active.run, &run);
            }
            if let Some(active) = self.active.get_mut(id) {
                active.run = run;
            }
            self.changes.send_replace(());
        }
        let mut failed_assignments = Vec::new();
        for effect in effects {
            failed_assignments.extend(self.send_order(id, effect));
        }
        self.retire_if_finished(id, had_ended);
        for event in failed_assignments {
            self.advance(id, event)?;
        }
        Ok(())
    }

    /// Sends an effect to its agent. If an attempt cannot be assigned, this returns the event that fails it.
    fn send_order(&mut self, id: &RunId, effect: Effect) -> Option<Event> {
        let active = self.active.get(id)?;
        let (Effect::Assign(lease) | Effect::Commit(lease) | Effect::Release(lease)) = &effect;
        let agent = active.run.tasks[lease.task].agent.clone();
        let order = match &effect {
            Effect::Commit(_) => Message::Commit(lease.to_string()),
            Effect::Release(_) => Message::Release(lease.to_string()),
            Effect::Assign(_) => {
                let features = &self.sessions.status(&agent)?.features;
                match assignment::build(self.view(), active, lease, features) {
                    Ok(assignment) => Message::Assign(assignment),
                    Err(fault) => {
                        let outcome = Err(advice::for_attempt(self.view(), lease, fault));
                        return Some(Event::Finished {
                            lease: lease.clone(),
                            counts: Counts::default(),
                            outcome,
                        });
                    }
                }
            }
        };
        self.sessions.send(&agent, order);
        None
    }

    /// Takes a run that has ended out of the active ones. `had_ended` says that its end has been counted before.
    fn retire_if_finished(&mut self, id: &RunId, had_ended: bool) {
        if !self.active.get(id).is_some_and(ActiveRun::is_finished) {
            return;
        }
        if let Some(ActiveRun { run, .. }) = self.active.remove(id)
            && !had_ended
        {
            self.scheduler.note_end(&run, self.settings.clock.now());
            self.counters.count(&run);
        }
        self.sweep_requests.notify_one();
    }
}

/// Logs the tasks that have ended or will be tried again, and the end of the run. The successes of a continuous run are
/// left out, since they would flood the log.
fn log_changes(before: &Run, after: &Run) {
    let _run = tracing::info_span!("run", job = after.job, run = %after.id).entered();
    for (earlier, task) in before.tasks.iter().zip(&after.tasks) {
        if earlier.phase == task.phase {
            continue;
        }
        let step = &task.name;
        let agent = &task.agent;
        let subject = format!("step `{step}` of job `{}` on `{agent}`", after.job);
        match (task.phase, &task.error) {
            (Phase::Succeeded, _) if after.continuous || task.duty == Duty::Release => {}
            (Phase::Succeeded, _) => {
                tracing::info!(step, %agent, rows = task.counts.written, "{subject} succeeded");
            }
            (Phase::Waiting { .. }, Some(fault)) => {
                tracing::warn!(step, %agent, code = %fault.code, "{subject} will be tried again: {fault}");
            }
            (Phase::Failed | Phase::Unknown, Some(fault)) => {
                tracing::error!(step, %agent, code = %fault.code, "{subject} failed: {fault}");
            }
            _ => {}
        }
    }
    let is_routine = after.continuous && matches!(after.state, RunState::Succeeded | RunState::Partial);
    if before.state != after.state && !is_routine {
        tracing::info!("run {} of job `{}` is now {}", after.id, after.job, after.state.name());
    }
}
