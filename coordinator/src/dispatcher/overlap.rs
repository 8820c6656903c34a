//! Decides when a job may start a run while earlier ones are still active.
//!
//! It may if its sites are independent, and those runs only wait for some of them. The new run leaves those sites out,
//! so a site belongs to one run at a time. A slow site then delays nobody, and its own rows stay in order.

use std::time::Duration;

use rowferry_core::{Result, RunId};
use rowferry_job::{Job, StepKind};

use super::active::{ActiveRun, RunKind};
use super::engine::Dispatcher;
use super::setup::Setup;
use crate::run::Role;
use crate::time::Timestamp;

/// While its sites keep finishing, a run is not slow, and a schedule lets it end. It counts as waiting for slow sites
/// when none has finished for this long.
const LULL: Duration = Duration::from_secs(1);

/// The time from which a schedule may try to start a run. It is `None` while an active run has central work to do.
pub(super) fn earliest_start(dispatcher: &Dispatcher, job: &str, is_continuous: bool) -> Option<Timestamp> {
    let mut earliest = Timestamp(0);
    for active in dispatcher.active.of_job(job) {
        let state = active.stored()?;
        if !state.roles.are_sites_independent || !active.machine.waits_only_for_sites() {
            return None;
        }
        // A continuous run takes only the sites that have news, but it sends its rows to all sites of a load.
        if !is_continuous || has_site_loads(&active.job, &state.roles.of_step) {
            earliest = earliest.max(state.last_finish + LULL);
        }
    }
    Some(earliest)
}

/// Keeps a schedule from trying again after each event of the run that is in its way, since a try costs as much as the
/// fleet is large.
pub(super) fn look_again_later(dispatcher: &mut Dispatcher, run: &RunId) {
    let now = dispatcher.now();
    if let Some(ActiveRun { kind: RunKind::Stored(state), .. }) = dispatcher.active.get_mut(run) {
        state.last_finish = now;
    }
}

fn has_site_loads(job: &Job, roles: &[Role]) -> bool {
    job.steps
        .iter()
        .zip(roles)
        .any(|(step, role)| *role == Role::Site && step.action.kind() == StepKind::Load)
}

/// Finds an active run beside which a run with this setup may not start.
pub(super) fn run_in_the_way<'a>(dispatcher: &'a Dispatcher, setup: &Setup) -> Result<Option<&'a ActiveRun>> {
    let job = &setup.job;
    let mut runs = dispatcher.active.of_job(&job.name);
    let Some(first) = runs.clone().next() else { return Ok(None) };
    // A newer version of the job may differ in anything but its steps and how they depend on sites.
    let has_same_steps = |active: &ActiveRun| {
        let names = active.job.steps.iter().map(|step| &step.name);
        active.stored().is_some_and(|state| state.roles == setup.roles)
            && names.eq(job.steps.iter().map(|step| &step.name))
    };
    if let Some(active) =
        runs.find(|active| !active.machine.waits_only_for_sites() || !has_same_steps(active))
    {
        return Ok(Some(active));
    }
    let is_free = |agent| {
        dispatcher.sessions.is_online(agent) && dispatcher.active.keeping_busy(&job.name, agent).is_none()
    };
    // Batches in doubt go first, and all in one run.
    let may_overlap = setup.roles.are_sites_independent
        && setup.members.values().flatten().any(is_free)
        && dispatcher.store.sites_in_doubt(&job.name)?.is_empty();
    Ok(if may_overlap { None } else { Some(first) })
}
