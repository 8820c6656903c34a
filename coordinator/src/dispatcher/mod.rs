//! Feeds events to the active runs, stores what they decide, and only then tells the agents.

mod agents;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use agents::Session;
pub(crate) use agents::SessionId;
use rowferry_job::{Job, Params, StepKind};
use rowferry_proto::v1::{self, session_response::Message};
use rowferry_types::{AgentName, Counts, Lease, Result, RunId, fault, suggest};
use tokio::sync::{Notify, watch};

use crate::run::{Effect, Event, Phase, Run, State, World};
use crate::store::Store;
use crate::time::Timestamp;
use crate::{assignment, receipt};

/// Where steps run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    AsWritten,
    AllLocal,
}

/// What the holder of a lease may touch in the work store.
pub struct Grant {
    /// Whether it may write the lease's own work table.
    pub writes: bool,
    pub reads: Vec<Lease>,
}

struct Active {
    run: Run,
    /// The version that the run started with.
    job: Job,
}

pub(crate) struct Dispatcher {
    pub store: Store,
    placement: Placement,
    active: BTreeMap<RunId, Active>,
    sessions: BTreeMap<AgentName, Session>,
    sessions_opened: u64,
    changes: watch::Sender<()>,
    run_ended: Arc<Notify>,
}

impl Dispatcher {
    pub(crate) fn open(store: Store, placement: Placement) -> Result<Self> {
        let (active, sessions, changes) = (BTreeMap::new(), BTreeMap::new(), watch::Sender::new(()));
        let mut dispatcher = Self {
            store,
            placement,
            active,
            sessions,
            sessions_opened: 0,
            changes,
            run_ended: Arc::default(),
        };
        for run in dispatcher.store.active_runs()? {
            dispatcher.take_up(run, Event::Restarted)?;
        }
        Ok(dispatcher)
    }

    /// What fires when any run changes, and what fires when one ends.
    pub(crate) fn signals(&self) -> (watch::Receiver<()>, Arc<Notify>) {
        (self.changes.subscribe(), Arc::clone(&self.run_ended))
    }

    pub(crate) fn start(&mut self, name: &str, params: &Params) -> Result<v1::Run> {
        if let Some(Active { run, .. }) = self.active.values().find(|active| active.run.job == name) {
            return Err(fault!(
                Refused,
                "job `{name}` is running already; wait for it, or stop it with `rowferry cancel {}`",
                run.id
            ));
        }
        if let Some(Run { id, .. }) = self.store.latest_run(name)?.filter(Run::is_in_doubt) {
            return Err(fault!(
                Refused,
                "a load of run {id} may have committed; settle that with `rowferry retry {id}`, or give it up with `rowferry cancel {id}`"
            ));
        }
        let (version, job) = self.job(name, None, params)?;
        let mut run =
            Run::new(RunId::new(chrono::Utc::now()), &job, version, params.clone(), Timestamp::now());
        self.store.add_run(&mut run)?;
        let id = run.id.clone();
        tracing::info!(job = name, run = %id, version, "run started");
        self.active.insert(id.clone(), Active { run, job });
        self.advance(&id, Event::Tick)?;
        self.receipt(&id)
    }

    pub(crate) fn resume(&mut self, name: &str, params: &Params) -> Result<Option<v1::Run>> {
        let Some(last) = self.store.latest_run(name)? else { return Ok(None) };
        let is_current = self
            .store
            .job(name, None)?
            .is_some_and(|(version, _)| version == last.job_version && last.params == *params);
        match last.state {
            State::Running if is_current || last.is_in_doubt() => self.receipt(&last.id).map(Some),
            State::Running => self.cancel(&last.id).map(|_| None),
            _ if last.is_in_doubt() => self.retry(&last.id).map(Some),
            _ => Ok(None),
        }
    }

    pub(crate) fn cancel(&mut self, id: &RunId) -> Result<v1::Run> {
        let run = self.run(id)?;
        match run.state {
            State::Running => self.advance(id, Event::Cancel)?,
            _ if run.is_in_doubt() => self.take_up(run, Event::Cancel)?,
            _ => return Err(fault!(Refused, "run {id} has ended already; see `rowferry runs show {id}`")),
        }
        self.receipt(id)
    }

    pub(crate) fn retry(&mut self, id: &RunId) -> Result<v1::Run> {
        let run = self.run(id)?;
        if let Some(later) = self.store.latest_run(&run.job)?.filter(|latest| latest.id != *id) {
            return Err(fault!(
                Refused,
                "run {} has superseded run {id}; retry that one, or start a new run",
                later.id
            ));
        }
        match run.state {
            State::Running => {
                Err(fault!(Refused, "run {id} is still running; follow it with `rowferry runs watch {id}`"))
            }
            State::Succeeded => {
                Err(fault!(Refused, "run {id} succeeded; start a new run with `rowferry start {}`", run.job))
            }
            State::Failed | State::Cancelled => {
                self.take_up(run, Event::Retry).and_then(|()| self.receipt(id))
            }
        }
    }

    pub(crate) fn tick(&mut self) -> Result<()> {
        self.tell_all(&Event::Tick)
    }

    pub(crate) fn receipt(&self, id: &RunId) -> Result<v1::Run> {
        Ok(receipt::of(&self.run(id)?, Timestamp::now()))
    }

    pub(crate) fn grant(&self, agent: &AgentName, lease: &Lease) -> Result<Grant> {
        let Some(Active { run, job }) = self.holding(agent, lease) else {
            return Err(fault!(Denied, "agent `{agent}` does not hold lease {lease}"));
        };
        let task = &run.tasks[lease.task];
        let reads = job.steps[task.step].inputs.iter().map(|input| run.lease(input.step)).collect();
        Ok(Grant { writes: task.kind != StepKind::Load, reads })
    }

    fn holding(&self, agent: &AgentName, lease: &Lease) -> Option<&Active> {
        self.active
            .get(&lease.run)
            .filter(|active| active.run.leased(lease).is_some_and(|task| task.agent == *agent))
    }

    fn run(&self, id: &RunId) -> Result<Run> {
        match self.active.get(id) {
            Some(active) => Ok(active.run.clone()),
            None => self
                .store
                .run(id)?
                .ok_or_else(|| fault!(NotFound, "there is no run {id}; see `rowferry runs list`")),
        }
    }

    fn job(&self, name: &str, version: Option<u32>, params: &Params) -> Result<(u32, Job)> {
        let Some((version, source)) = self.store.job(name, version)? else {
            let known = suggest(name, self.store.job_names()?);
            return Err(fault!(
                NotFound,
                "there is no job `{name}`; store it with `rowferry apply FILE` (of the stored jobs, {known})"
            ));
        };
        let mut job = Job::bind(name, &source, params)?;
        if self.placement == Placement::AllLocal {
            job.steps.iter_mut().for_each(|step| step.agent = AgentName::local());
        }
        Ok((version, job))
    }

    fn take_up(&mut self, run: Run, event: Event) -> Result<()> {
        let (id, job) = (run.id.clone(), self.job(&run.job, Some(run.job_version), &run.params)?.1);
        self.active.insert(id.clone(), Active { run, job });
        self.advance(&id, event)
            .inspect_err(|_| self.active.retain(|_, active| active.run.state == State::Running))
    }

    fn tell_all(&mut self, event: &Event) -> Result<()> {
        let ids: Vec<RunId> = self.active.keys().cloned().collect();
        ids.iter().try_for_each(|id| self.advance(id, event.clone()))
    }

    /// If the new state cannot be stored, nothing has happened: agents repeat their reports, and ticks recur.
    fn advance(&mut self, id: &RunId, event: Event) -> Result<()> {
        let online: BTreeSet<AgentName> = self.sessions.keys().cloned().collect();
        let Some(active) = self.active.get_mut(id) else { return Ok(()) };
        let mut run = active.run.clone();
        let effects = run.advance(event, &World { now: Timestamp::now(), online: &online });
        if run != active.run {
            self.store.save_run(&run)?;
            log_changes(&active.run, &run);
            active.run = run;
            self.changes.send_replace(());
        }
        let refused: Vec<Event> =
            effects.into_iter().filter_map(|effect| self.carry_out(id, effect)).collect();
        if self.active.get(id).is_some_and(|active| active.run.state != State::Running) {
            self.active.remove(id);
            self.run_ended.notify_one();
        }
        refused.into_iter().try_for_each(|event| self.advance(id, event))
    }

    /// Returns the end of an attempt that its agent cannot be given.
    fn carry_out(&mut self, id: &RunId, effect: Effect) -> Option<Event> {
        let Active { run, job } = self.active.get(id)?;
        let (Effect::Assign(lease) | Effect::Commit(lease) | Effect::Release(lease)) = &effect;
        let task = &run.tasks[lease.task];
        let order = match &effect {
            Effect::Commit(_) => Message::Commit(lease.to_string()),
            Effect::Release(_) => Message::Release(lease.to_string()),
            Effect::Assign(_) => {
                let (step, able) = (&job.steps[task.step], &self.sessions.get(&task.agent)?.features);
                if let Some(feature) =
                    step.action.features().into_iter().find(|feature| !able.contains(feature))
                {
                    let fault = fault!(
                        Unsupported,
                        "agent `{}` lacks the feature `{feature}`; upgrade it",
                        task.agent
                    );
                    return Some(Event::Finished {
                        lease: lease.clone(),
                        counts: Counts::default(),
                        fault: Some(fault),
                    });
                }
                Message::Assign(assignment::of(run, step, lease, Timestamp::now()))
            }
        };
        self.send(&task.agent.clone(), order);
        None
    }
}

fn log_changes(before: &Run, after: &Run) {
    let _run = tracing::info_span!("run", job = after.job, run = %after.id).entered();
    for (_, task) in
        before.tasks.iter().zip(&after.tasks).filter(|(before, after)| before.phase != after.phase)
    {
        let (step, agent) = (&task.name, &task.agent);
        match (task.phase, &task.error) {
            (Phase::Succeeded, _) => {
                tracing::info!(step, %agent, rows = task.counts.written, "step succeeded")
            }
            (Phase::Waiting { .. }, Some(fault)) => {
                tracing::warn!(step, %agent, code = %fault.code, "step will be tried again: {fault}")
            }
            (Phase::Failed | Phase::Unknown, Some(fault)) => {
                tracing::error!(step, %agent, code = %fault.code, "step failed: {fault}")
            }
            _ => {}
        }
    }
    if before.state != after.state {
        tracing::info!("run is now {}", format!("{:?}", after.state).to_lowercase());
    }
}
