//! A job is held while it is being reset, repaired or deleted, and then none of its runs can start. If that concerns
//! only one independent site, which sends its rows at its own pace, just that site is held, and runs go on without it.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Result, fault};
use rowferry_job::{Job, StepKind};

use super::engine::Dispatcher;
use super::view::StateView;
use super::{continuous, placement};
use crate::run::{Duty, Event, Role, Roles, RunOutline, Task};
use crate::store::Store;

/// What one caller holds: a job, or one site of it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Hold {
    job: String,
    site: Option<AgentName>,
}

#[derive(Default)]
pub(crate) struct Holds {
    /// The number of callers that have each hold.
    callers: BTreeMap<Hold, u32>,
}

impl Holds {
    pub(super) fn is_held(&self, job: &str) -> bool {
        self.callers.contains_key(&Hold { job: job.into(), site: None })
    }

    pub(super) fn is_site_held(&self, job: &str, agent: &AgentName) -> bool {
        self.callers.contains_key(&Hold { job: job.into(), site: Some(agent.clone()) })
    }

    pub(super) fn check_not_held(&self, job: &str) -> Result<()> {
        if self.is_held(job) {
            return Err(being_reset(job));
        }
        Ok(())
    }

    /// Refuses if the job or any of its sites is held.
    pub(super) fn check_nothing_held(&self, job: &str) -> Result<()> {
        if self.callers.keys().any(|hold| hold.job == job) {
            return Err(being_reset(job));
        }
        Ok(())
    }
}

fn being_reset(job: &str) -> rowferry_core::Fault {
    fault!(Conflict, "job `{job}` is being reset or repaired").with_hint("try again when that is done")
}

/// Whether all that the agent does in the job is to send rows at its own pace, also in the runs that are under way.
pub(super) fn can_hold_alone(view: StateView<'_>, job: &Job, agent: &AgentName) -> bool {
    let roles = Roles::new(job);
    let Ok(placements) = placement::placements(view, job) else { return false };
    let is_site_transfer = |name: &str| {
        let mut steps = job.steps.iter().zip(&roles.of_step);
        steps.any(|(step, role)| {
            step.name == name && *role == Role::Site && step.action.kind() == StepKind::Transfer
        })
    };
    let mut own_steps = placements.iter().filter(|placed| placed.agent == *agent);
    let has_doubt = view.active.of_job(&job.name).any(|active| active.machine.has_doubt());
    let only_sends =
        |task: &Task| task.is_independent && (task.kind == StepKind::Transfer || task.duty == Duty::Share);
    let mut runs = view.active.of_job(&job.name);
    // A run that this process has not taken up cannot be told to leave the site out.
    view.settings.takes_up_runs
        && roles.are_sites_independent
        && !has_doubt
        && own_steps.all(|placed| is_site_transfer(&placed.step.name))
        && runs.all(|active| active.run().tasks.iter().all(|task| task.agent != *agent || only_sends(task)))
}

/// Takes the narrowest hold that work on this agent, or on the whole job, needs.
pub(super) fn add(dispatcher: &mut Dispatcher, job: String, agent: Option<AgentName>) -> Hold {
    let view = dispatcher.view();
    let newest = view.newest_job(&job).ok();
    let checked = newest.as_ref().and_then(|version| version.job.checked().ok());
    let site = agent.filter(|agent| checked.is_some_and(|job| can_hold_alone(view, job, agent)));
    let hold = Hold { job, site };
    *dispatcher.holds.callers.entry(hold.clone()).or_default() += 1;
    hold
}

/// Takes a held site out of the active runs, or cancels the continuous runs of a held job.
pub(super) fn stop_work(dispatcher: &mut Dispatcher, hold: &Hold) -> Result<()> {
    let Hold { job, site } = hold;
    match site {
        Some(agent) => {
            continuous::note_reset(dispatcher, job, None);
            continuous::stop_watches_of(dispatcher, job, agent)?;
        }
        None => continuous::stop(dispatcher, job)?,
    }
    for id in dispatcher.active.ids_of_job(job) {
        let is_continuous = dispatcher.active.get(&id).is_some_and(|active| active.run().outline.continuous);
        match site {
            Some(agent) => dispatcher.advance(&id, Event::LeaveOut(agent.clone()))?,
            None if is_continuous => dispatcher.advance(&id, Event::Cancel)?,
            None => {}
        }
    }
    Ok(())
}

/// Whether all that [`stop_work`] has stopped has ended.
pub(super) fn has_stopped(dispatcher: &Dispatcher, hold: &Hold) -> bool {
    match &hold.site {
        Some(agent) => dispatcher.active.keeping_busy(&hold.job, agent).is_none(),
        None => !dispatcher.active.of_job(&hold.job).any(|active| active.run().outline.continuous),
    }
}

pub(super) fn release(dispatcher: &mut Dispatcher, hold: &Hold) {
    if let Some(callers) = dispatcher.holds.callers.get_mut(hold) {
        *callers -= 1;
        if *callers == 0 {
            dispatcher.holds.callers.remove(hold);
        }
    }
    if let Some(agent) = &hold.site {
        continuous::review_soon(dispatcher, agent);
    }
    dispatcher.look_at_job(&hold.job);
}

fn check_no_doubt(store: &Store, job: &str) -> Result<()> {
    store.run_in_doubt(job)?.map_or(Ok(()), |run| Err(not_settled(&run)))
}

fn not_settled(run: &RunOutline) -> rowferry_core::Fault {
    fault!(Refused, "run {} of the job is not settled", run.id).with_hint("finish or cancel it first")
}

/// Refuses a job with a run that is active, or is in doubt because a load may have committed. Otherwise it returns the
/// last run, marked as superseded. A caller that stores the marked run keeps it from being retried.
pub(super) fn check_settled(store: &Store, job: &str) -> Result<Option<RunOutline>> {
    if let Some(run) = store.active_run(job)? {
        return Err(not_settled(&run));
    }
    check_no_doubt(store, job)?;
    superseded_run(store, job)
}

pub(super) fn superseded_run(store: &Store, job: &str) -> Result<Option<RunOutline>> {
    let mut run = store.latest_run(job)?;
    if let Some(run) = &mut run {
        run.superseded = true;
    }
    Ok(run)
}

/// Like [`check_settled`], for a change of one agent's positions and backlog. If that site is held alone, the runs of
/// the others may go on. They are marked as superseded, so that no retry takes up the site's old rows.
pub(super) fn settle_site(
    dispatcher: &mut Dispatcher,
    job: &str,
    agent: Option<&AgentName>,
) -> Result<Option<RunOutline>> {
    if !agent.is_some_and(|agent| dispatcher.holds.is_site_held(job, agent)) {
        return check_settled(&dispatcher.store, job);
    }
    check_no_doubt(&dispatcher.store, job)?;
    for id in dispatcher.active.ids_of_job(job) {
        if let Some(active) = dispatcher.active.get_mut(&id) {
            active.machine.supersede();
            dispatcher.store.update_outline(&active.run().outline)?;
        }
    }
    superseded_run(&dispatcher.store, job)
}

/// Makes the check of [`check_settled`] before the job is held. Continuous runs pass, because the hold will stop them.
pub(super) fn check_can_hold(view: StateView<'_>, job: &str) -> Result<()> {
    if !view.active.of_job(job).any(|active| active.run().outline.continuous) {
        check_settled(view.store, job)?;
    }
    Ok(())
}

/// The same for a change that concerns one agent, if there is one.
pub(super) fn check_can_hold_site(view: StateView<'_>, job: &Job, agent: Option<&AgentName>) -> Result<()> {
    if agent.is_some_and(|agent| can_hold_alone(view, job, agent)) {
        return check_no_doubt(view.store, &job.name);
    }
    check_can_hold(view, &job.name)
}
