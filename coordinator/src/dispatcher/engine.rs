//! The dispatcher itself, and its one loop: an event goes to a run, the new state is stored, and orders go out.
//!
//! A run answers an event with *effects*, which are orders for agents: to start an attempt, to commit, or to stop. An
//! *ad-hoc* run, such as a preview, is never stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Counts, Result, RunId};
use rowferry_proto::v1::session_response::Message;
use tokio::sync::watch;

use super::active::{ActiveRun, ActiveRuns, RunKind};
use super::alarms::Alarm;
use super::alerter::Alerter;
use super::catalog::{Catalog, job_without_steps};
use super::continuous::Flow;
use super::holds::Holds;
use super::metrics::RunCounters;
use super::scheduler::Scheduler;
use super::sessions::Sessions;
use super::sites::BackOffs;
use super::sweep_queue::SweepQueue;
use super::view::StateView;
use super::{advice, assignment, continuous, jobs, placement, sites, watches};
use crate::run::{Duty, Effect, Event, Phase, Run, RunState, Transition, World};
use crate::settings::Settings;
use crate::store::{RunUpdate, Store};
use crate::time::Timestamp;
use crate::timers::Timers;

/// What could not be stored is tried again after this long.
pub(super) const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(5);

pub(crate) struct Dispatcher {
    pub store: Store,
    pub(super) settings: Arc<Settings>,
    pub(super) catalog: Catalog,
    pub active: ActiveRuns,
    pub sessions: Sessions,
    pub scheduler: Scheduler,
    pub(super) alarms: Timers<Alarm>,
    /// What each continuous job that is not paused is waiting for.
    pub(super) flows: BTreeMap<String, Flow>,
    pub(super) back_offs: BackOffs,
    /// The jobs and sites that may start no run, because they are being reset, repaired or deleted.
    pub(super) holds: Holds,
    pub(super) alerter: Alerter,
    pub counters: RunCounters,
    pub sweep_queue: SweepQueue,
    /// The process is about to stop, so no run starts any more.
    pub is_draining: bool,
    /// This wakes the clients that follow runs, whenever a run has changed or an agent has come online.
    pub(super) changes: watch::Sender<()>,
    /// This wakes them only when a run has ended.
    pub(super) ends: watch::Sender<()>,
}

impl Dispatcher {
    /// Resumes the runs that were active in `store`, and sets the schedules.
    pub(super) fn open(store: Store, settings: Arc<Settings>) -> Result<Self> {
        let mut dispatcher = Self {
            sessions: Sessions::new(&store, settings.clock.now())?,
            store,
            catalog: Catalog::default(),
            active: ActiveRuns::default(),
            scheduler: Scheduler::default(),
            alarms: Timers::default(),
            flows: BTreeMap::new(),
            back_offs: BackOffs::default(),
            holds: Holds::default(),
            alerter: Alerter::new(&settings),
            counters: RunCounters::default(),
            sweep_queue: SweepQueue::default(),
            is_draining: false,
            changes: watch::Sender::new(()),
            ends: watch::Sender::new(()),
            settings,
        };
        if dispatcher.settings.takes_up_runs {
            for outline in dispatcher.store.active_runs()? {
                dispatcher.reactivate(dispatcher.store.with_tasks(outline)?, Event::Restarted)?;
            }
        }
        jobs::schedule_all(&mut dispatcher)?;
        dispatcher.alarms.set(Alarm::Silence, Some(dispatcher.now()));
        Ok(dispatcher)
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

    /// Has the dispatcher look soon whether the job can start a run or a round.
    pub(super) fn look_at_job(&mut self, job: &str) {
        let now = self.now();
        self.alarms.set_at_latest(Alarm::Job(job.into()), now);
    }

    /// Must be called when an agent's labels have changed.
    pub(crate) fn note_labels_changed(&mut self, agent: &AgentName) -> Result<()> {
        self.note_fleet_changed();
        continuous::note_labels_changed(self, agent)
    }

    /// Must be called when an agent has joined or been removed.
    pub(crate) fn note_fleet_changed(&mut self) {
        continuous::note_fleet_changed(self);
        self.changes.send_replace(());
    }

    /// Makes a stored run active again, and gives it `event`.
    pub(super) fn reactivate(&mut self, run: Run, event: Event) -> Result<()> {
        let id = run.outline.id.clone();
        let source = self.view().job_of_run(&run.outline)?.job;
        let job = match source.bind(&run.outline.params) {
            Ok(job) => placement::place(self.settings.placement, job),
            Err(fault) if matches!(event, Event::Retry) => return Err(fault),
            // Without its steps, the attempts that are under way can still end, and the run can be cancelled.
            Err(fault) => {
                tracing::error!(
                    job = run.outline.job,
                    run = %id,
                    "run {id} can start no more steps, since its job no longer parses: {fault}"
                );
                job_without_steps(&self.store, &run.outline.job)?
            }
        };
        self.active.insert(ActiveRun::of_job(run, Arc::new(job), source, self.now()));
        let advanced = self.advance(&id, event);
        // A run that had ended must not count as active only because its event could not be stored.
        if advanced.is_err() && self.active.get(&id).is_some_and(ActiveRun::is_finished) {
            self.active.remove(&id);
        }
        advanced
    }

    /// Gives an event about an agent to every run that it concerns.
    pub(super) fn advance_for_agent(&mut self, agent: &AgentName, event: &Event) -> Result<()> {
        // A run that cannot store the event visits all its tasks again later, but it must have been told.
        let mut result = Ok(());
        for id in self.active.concerning(agent) {
            result = result.and(self.advance(&id, event.clone()));
        }
        continuous::review_soon(self, agent);
        result
    }

    /// Gives an event to one run, if that is active. If its new state cannot be stored, nothing has happened, and
    /// nothing is lost either: agents repeat their reports, and the run gets another tick.
    pub(super) fn advance(&mut self, id: &RunId, event: Event) -> Result<()> {
        let Some(mut active) = self.active.remove(id) else { return Ok(()) };
        let now = self.now();
        let other_leases = |agent: &AgentName| self.active.count_leases(agent);
        let world = World { now, roster: &self.sessions.roster, other_leases: &other_leases };
        let transition = active.machine.advance(event, &world);

        if let Err(fault) = self.save(&active, &transition) {
            active.machine.roll_back(transition);
            self.active.insert(active);
            self.alarms.set(Alarm::Run(id.clone()), Some(now + PAUSE_AFTER_FAULT));
            return Err(fault);
        }
        self.alarms.set(Alarm::Run(id.clone()), active.machine.next_alarm());
        if transition.changes_anything(active.run()) && !active.is_watch() {
            self.changes.send_replace(());
        }
        if let RunKind::Stored(state) = &mut active.kind {
            let job = &active.job.name;
            if !transition.released.is_empty() {
                state.last_finish = now;
            }
            self.back_offs.note(job, &transition.sites, now);
            continuous::note_released(self, job, &transition.released);
            self.look_at_job(job);
        }
        self.active.insert(active);

        let mut failed_assignments = Vec::new();
        for effect in transition.effects {
            failed_assignments.extend(self.send_order(id, effect));
        }
        self.retire_if_finished(id, transition.has_just_ended)?;
        for event in failed_assignments {
            self.advance(id, event)?;
        }
        Ok(())
    }

    /// Stores what an event has done to a run of a stored job.
    fn save(&mut self, active: &ActiveRun, transition: &Transition) -> Result<()> {
        let run = active.run();
        if active.stored().is_none() || !transition.changes_anything(run) {
            return Ok(());
        }
        let now = self.now();
        let mut health = None;
        if transition.has_just_ended {
            let has_troubled_sites = self.flows.get(&run.outline.job).is_some_and(Flow::has_troubled_sites);
            health = self.alerter.health_after(&self.store, run, has_troubled_sites, now)?;
        }
        let update = RunUpdate {
            has_new_outline: transition.outline_before != run.outline,
            tasks: transition.changed_tasks(run).collect(),
            changes: &transition.changes,
            health,
            sites: &sites::updates(self, &run.outline, &transition.sites)?,
        };
        let unused = self.store.save_run(run, &update)?;
        self.sweep_queue.add(unused);
        log_changes(run, transition);
        Ok(())
    }

    /// Sends an effect to its agent. If an attempt cannot be assigned, this returns the event that fails it.
    fn send_order(&mut self, id: &RunId, effect: Effect) -> Option<Event> {
        let active = self.active.get(id)?;
        let tasks = &active.run().tasks;
        let (agent, order) = match effect {
            Effect::Commit(lease) => (tasks[lease.task].agent.clone(), Message::Commit(lease.to_string())),
            Effect::Release { lease, agent } => (agent, Message::Release(lease.to_string())),
            Effect::Assign(lease) => {
                let agent = tasks[lease.task].agent.clone();
                let features = &self.sessions.status(&agent)?.features;
                match assignment::build(self.view(), active, &lease, features) {
                    Ok(assignment) => (agent, Message::Assign(assignment)),
                    Err(fault) => {
                        let outcome = Err(advice::for_attempt(self.view(), &lease, fault));
                        return Some(Event::Finished { lease, counts: Counts::default(), outcome });
                    }
                }
            }
        };
        self.sessions.send(&agent, order);
        None
    }

    /// Takes a run that has ended out of the active ones. A user may cancel a run that had ended before, to stop asking
    /// whether its load has committed, and that does not count as a second end.
    fn retire_if_finished(&mut self, id: &RunId, has_just_ended: bool) -> Result<()> {
        let Some(active) = self.active.get(id) else { return Ok(()) };
        if has_just_ended && !active.is_watch() {
            self.ends.send_replace(());
        }
        if !active.is_finished() {
            return Ok(());
        }
        let Some(active) = self.active.remove(id) else { return Ok(()) };
        if active.is_watch() {
            return watches::note_end(self, active.run());
        }
        let run = active.run();
        if has_just_ended {
            self.scheduler.note_end(&run.outline, self.settings.clock.now());
            self.counters.count(run);
        }
        continuous::note_end(self, &run.outline);
        self.sweep_queue.request(id.clone());
        Ok(())
    }
}

/// Logs the tasks that have ended or will be tried again, and the end of the run. The successes of a continuous run are
/// left out, since they would flood the log.
fn log_changes(run: &Run, transition: &Transition) {
    let after = &run.outline;
    let _run = tracing::info_span!("run", job = after.job, run = %after.id).entered();
    for (index, earlier) in &transition.before {
        let task = &run.tasks[*index];
        // A round's fault is logged with the site or the load that it turns out to concern.
        if earlier.phase == task.phase || (task.is_round() && task.phase == Phase::Failed) {
            continue;
        }
        let step = &task.name;
        let agent = &task.agent;
        let subject = format!("step `{step}` of job `{}` on `{agent}`", after.job);
        let is_quiet = after.continuous || matches!(task.duty, Duty::Release | Duty::Share | Duty::Gather);
        match (task.phase, &task.error) {
            (Phase::Succeeded, _) if is_quiet => {}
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
    if transition.outline_before.state != after.state && !is_routine {
        tracing::info!("run {} of job `{}` is now {}", after.id, after.job, after.state.name());
    }
}
