//! Works out what all runs of one version of a job have in common: its agents, and whether it still fits its positions.
//! That costs as much as the fleet is large, so a continuous job keeps the result until the job or the fleet changes.
//!
//! A *position* is how far a transfer has read, and the *backlog* is the rows that still wait for a load. A *site* is an
//! agent with a transfer, or one of a load's pattern of agents.

use std::collections::BTreeMap;
use std::sync::Arc;

use rowferry_core::{AgentName, Result};
use rowferry_job::{Job, Params, StepKind};

use super::advice::{self, BacklogAdvice};
use super::catalog::JobVersion;
use super::position_checks::{self, StoppedSites};
use super::view::StateView;
use super::{loads, placement};
use crate::run::{LoadTargets, Members, Roles, find_load, stream_name};
use crate::steps;

pub(super) struct Setup {
    pub version: JobVersion,
    /// That version with the parameters of its runs.
    pub job: Arc<Job>,
    pub params: Params,
    pub roles: Roles,
    pub members: Members,
    /// The indexes of each site's steps.
    pub sites: BTreeMap<AgentName, Vec<usize>>,
    /// The loads that get the rows of each transfer with a position, by the transfer's index.
    pub loads: BTreeMap<usize, LoadTargets>,
    pub stopped: StoppedSites,
}

impl Setup {
    /// Sets up the job's newest version, or refuses it.
    pub(super) fn new(view: StateView<'_>, name: &str, params: &Params) -> Result<Self> {
        let version = view.newest_job(name)?;
        let job = placement::place(view.settings.placement, version.job.bind(params)?);
        let members = placement::members(view, &job)?;
        let mut stopped = position_checks::check_fingerprints(view, &job)?;
        check_backlog_has_its_loads(view, &job, &members)?;

        // Targets are compared without the values of parameters, which may be meant to change with each run.
        let unbound = placement::place(view.settings.placement, version.job.checked()?.clone());
        stopped.extend(position_checks::check_no_new_loads(view, &unbound)?);
        let placements = placement::placements(view, &unbound)?;
        let mut loads = BTreeMap::new();
        for (index, step) in job.steps.iter().enumerate().filter(|(_, step)| steps::cursor(step).is_some()) {
            let mut fed = loads::fed_by(&unbound, &placements, &step.name);
            // A site that lacks the earlier rows gets none, and must not pass for one that has them all.
            for (load, agent) in stopped.keys() {
                fed.remove(&stream_name(&job.steps[*load].name, Some(agent)));
            }
            loads.insert(index, fed);
        }
        let sites = sites_of_job(&job, &members);
        let roles = Roles::new(&job);
        Ok(Self {
            version,
            job: Arc::new(job),
            params: params.clone(),
            roles,
            members,
            sites,
            loads,
            stopped,
        })
    }
}

/// Lists a job's sites, each with the indexes of its transfers, and of its loads on a pattern of agents.
pub(super) fn sites_of_job(job: &Job, members: &Members) -> BTreeMap<AgentName, Vec<usize>> {
    let mut sites = BTreeMap::<AgentName, Vec<usize>>::new();
    for (index, step) in job.steps.iter().enumerate() {
        // A map without inputs is a source of rows too.
        let is_source = step.action.kind() != StepKind::Load && step.inputs.is_empty();
        let alone = if is_source { step.agent.one() } else { None };
        for agent in members.get(&index).into_iter().flatten().chain(alone) {
            sites.entry(agent.clone()).or_default().push(index);
        }
    }
    sites
}

/// Refuses a job that has lost a load for which rows wait.
fn check_backlog_has_its_loads(view: StateView<'_>, job: &Job, members: &Members) -> Result<()> {
    for batch in view.store.backlog_samples(&job.name)? {
        let Err(fault) = find_load(&job.steps, &batch) else { continue };
        // The backlog of a revoked agent waits for it to join again.
        if batch.agent.as_ref().is_none_or(|agent| members.values().any(|agents| agents.contains(agent))) {
            let whole_job = Default::default();
            return Err(advice::add_reset(
                view,
                job,
                fault,
                "to do that, run",
                whole_job,
                BacklogAdvice::Drop,
            ));
        }
    }
    Ok(())
}
