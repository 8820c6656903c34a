//! The runs that are under way, with what the dispatcher needs to give out their steps.
//!
//! An *ad-hoc* run is a plan, a preview or the like, which is never stored. A *lease* is an agent's right to work on
//! one attempt at a task. A *watch* is a run of one task, which waits until the source of a continuous job has something
//! new. A large fleet has thousands of those, so nothing here goes through them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Lease, RunId};
use rowferry_job::Job;
use rowferry_proto::v1;

use super::catalog::LoadedJob;
use crate::run::{Machine, Roles, Run, RunState};
use crate::time::Timestamp;

/// The final report of each task of an ad-hoc run that has succeeded, by the task's index.
pub(crate) type Reports = BTreeMap<usize, v1::LeaseReport>;

pub(crate) struct ActiveRun {
    pub machine: Machine,
    /// The version of the job that the run started with, with its parameters. It has no steps if it no longer parses.
    pub job: Arc<Job>,
    pub kind: RunKind,
}

pub(crate) enum RunKind {
    /// A run of a stored job.
    Stored(StoredState),
    /// A plan, a preview or the like, which is never stored.
    AdHoc(AdHocState),
    /// A watch, which makes sure this often that there is nothing new. It is never stored either.
    Watch(Duration),
}

pub(crate) struct StoredState {
    /// The parsed job is kept, because rows that an earlier run has left for a load (its backlog) need the job with
    /// that run's parameters.
    pub source: Arc<LoadedJob>,
    pub roles: Roles,
    /// When the run began, or when one of its agents last finished.
    pub last_finish: Timestamp,
    /// When one of its loads last began a round.
    pub last_round: Option<Timestamp>,
}

#[derive(Default)]
pub(crate) struct AdHocState {
    pub reports: Reports,
    /// If the run is a `verify`, this has the instructions for each of its tasks.
    pub verifications: Vec<v1::Verification>,
    /// The run is a trace whose caller may not see what the script overwrites or drops.
    pub withholds: bool,
}

impl ActiveRun {
    /// Makes a run of a stored job active. `job` is `source` with the run's parameters.
    pub(super) fn of_job(run: Run, job: Arc<Job>, source: Arc<LoadedJob>, now: Timestamp) -> Self {
        let state = StoredState { source, roles: Roles::new(&job), last_finish: now, last_round: None };
        Self { machine: Machine::new(run), job, kind: RunKind::Stored(state) }
    }

    pub(crate) fn run(&self) -> &Run {
        self.machine.run()
    }

    pub(super) fn id(&self) -> &RunId {
        &self.run().outline.id
    }

    pub(super) fn stored(&self) -> Option<&StoredState> {
        if let RunKind::Stored(state) = &self.kind { Some(state) } else { None }
    }

    pub(super) fn ad_hoc(&self) -> Option<&AdHocState> {
        if let RunKind::AdHoc(state) = &self.kind { Some(state) } else { None }
    }

    pub(super) fn is_ad_hoc(&self) -> bool {
        self.ad_hoc().is_some()
    }

    pub(super) fn is_watch(&self) -> bool {
        matches!(self.kind, RunKind::Watch(_))
    }

    /// Whether the run is no longer needed here. An ad-hoc run stays until its caller has collected the reports.
    pub(super) fn is_finished(&self) -> bool {
        self.run().outline.state != RunState::Running && !self.is_ad_hoc()
    }
}

#[derive(Default)]
pub(crate) struct ActiveRuns {
    runs: BTreeMap<RunId, ActiveRun>,
    /// All runs but the watches.
    working: BTreeSet<RunId>,
    /// The runs of each stored job.
    by_job: BTreeMap<String, BTreeSet<RunId>>,
    watches_by_agent: BTreeMap<AgentName, BTreeSet<RunId>>,
}

impl ActiveRuns {
    pub(super) fn insert(&mut self, active: ActiveRun) {
        let id = active.id().clone();
        if let Some(index) = self.index_of(&active) {
            index.insert(id.clone());
        }
        if !active.is_watch() {
            self.working.insert(id.clone());
        }
        self.runs.insert(id, active);
    }

    pub(super) fn remove(&mut self, id: &RunId) -> Option<ActiveRun> {
        let active = self.runs.remove(id)?;
        self.working.remove(id);
        if let Some(index) = self.index_of(&active) {
            index.remove(id);
        }
        Some(active)
    }

    /// The set in which a run is listed by its job, or a watch by its agent.
    fn index_of(&mut self, active: &ActiveRun) -> Option<&mut BTreeSet<RunId>> {
        let run = active.run();
        match active.kind {
            RunKind::Stored(_) => Some(self.by_job.entry(run.outline.job.clone()).or_default()),
            RunKind::Watch(_) => {
                Some(self.watches_by_agent.entry(run.tasks.first()?.agent.clone()).or_default())
            }
            RunKind::AdHoc(_) => None,
        }
    }

    pub(super) fn get(&self, id: &RunId) -> Option<&ActiveRun> {
        self.runs.get(id)
    }

    pub(super) fn get_mut(&mut self, id: &RunId) -> Option<&mut ActiveRun> {
        self.runs.get_mut(id)
    }

    pub(crate) fn contains(&self, id: &RunId) -> bool {
        self.runs.contains_key(id)
    }

    /// A stored job's active runs. It has several only if some of its sites are slow.
    pub(super) fn of_job(&self, job: &str) -> impl Iterator<Item = &ActiveRun> + Clone + use<'_> {
        self.by_job.get(job).into_iter().flatten().filter_map(|id| self.runs.get(id))
    }

    pub(super) fn ids_of_job(&self, job: &str) -> Vec<RunId> {
        self.of_job(job).map(|active| active.id().clone()).collect()
    }

    /// The run of this job in which the agent still has something to do.
    pub(super) fn keeping_busy(&self, job: &str, agent: &AgentName) -> Option<&RunId> {
        self.of_job(job).find(|active| active.machine.has_work_for(agent)).map(ActiveRun::id)
    }

    /// The runs and the watches to which the agent's coming or going matters.
    pub(super) fn concerning(&self, agent: &AgentName) -> Vec<RunId> {
        let candidates = self.working.iter().chain(self.watches_by_agent.get(agent).into_iter().flatten());
        let concerns = |id: &&RunId| self.runs.get(*id).is_some_and(|active| active.machine.concerns(agent));
        candidates.filter(concerns).cloned().collect()
    }

    /// The run of `lease`, if that lease is current and belongs to `agent`.
    pub(super) fn with_lease(&self, agent: &AgentName, lease: &Lease) -> Option<&ActiveRun> {
        let active = self.runs.get(&lease.run)?;
        let task = active.run().leased(lease)?;
        (task.agent == *agent).then_some(active)
    }

    /// Counts an agent's leases, to choose the least busy of a pool. A watch is no work.
    pub(super) fn count_leases(&self, agent: &AgentName) -> usize {
        self.working
            .iter()
            .filter_map(|id| self.runs.get(id))
            .map(|active| active.machine.count_leases(agent))
            .sum()
    }
}
