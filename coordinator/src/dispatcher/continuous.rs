//! Decides when a continuous job has something to do, so that it makes no run while nothing happens.
//!
//! Between runs, each site's agent *watches* its sources, and reports when one has something new. The site is then
//! *due*. So is a site with a backlog, one that has backed off long enough after a failure, and, once a second, one
//! whose source cannot be watched. A *site* is an agent with a transfer, or one of a load's pattern of agents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Result, RunId};
use rowferry_job::{Params, StepKind};

use super::alarms::Alarm;
use super::engine::Dispatcher;
use super::participants::taken_by_another;
use super::scheduler::MINIMUM_INTERVAL;
use super::setup::Setup;
use super::watches;
use crate::run::{Event, Run, RunOutline, RunState, stream_name};
use crate::time::Timestamp;

/// While many agents join, the job's setup is renewed only this often.
const SETUP_INTERVAL: Duration = Duration::from_secs(1);

/// What one continuous job is waiting for.
pub(super) struct Flow {
    pub setup: Arc<Setup>,
    set_up_at: Timestamp,
    /// The fleet has changed since then.
    is_stale: bool,
    /// The sites that the next run is to take.
    pub due: BTreeSet<AgentName>,
    /// The job needs a run even if no site does, as after a failure.
    needs_run: bool,
    /// The sites about which something has changed, so that they may be due or need a watch.
    to_review: BTreeSet<AgentName>,
    /// The sites that may be skipped, and that are offline or failing.
    pub troubled: BTreeSet<AgentName>,
    /// The watches that are under way, by agent and by the index of the transfer.
    pub watches: BTreeMap<AgentName, BTreeMap<usize, RunId>>,
    /// When each watch last found nothing new.
    pub quiet_at: BTreeMap<(AgentName, usize), Timestamp>,
}

impl Flow {
    pub(super) fn has_troubled_sites(&self) -> bool {
        !self.troubled.is_empty()
    }
}

/// Gives the job's setup if it has something to do. Otherwise it makes sure that all its sources are watched. No active
/// run may have central work left, since positions might still move.
pub(super) fn setup_if_due(dispatcher: &mut Dispatcher, job: &str) -> Result<Option<Arc<Setup>>> {
    renew_setup(dispatcher, job)?;
    // A run with a stale setup could read another table from the old position, after a label has changed.
    let Some(flow) = dispatcher.flows.get_mut(job).filter(|flow| !flow.is_stale) else { return Ok(None) };
    let setup = Arc::clone(&flow.setup);
    let due = std::mem::take(&mut flow.due);
    let sites: Vec<AgentName> = due.union(&std::mem::take(&mut flow.to_review)).cloned().collect();
    for (index, agent) in sites.iter().enumerate() {
        if let Err(fault) = review(dispatcher, &setup, agent, due.contains(agent)) {
            // These sites must not be forgotten, and a run of them does no harm.
            for agent in &sites[index..] {
                make_due(dispatcher, job, agent);
            }
            return Err(fault);
        }
    }
    let has_work = dispatcher.flows.get(job).is_some_and(|flow| flow.needs_run || !flow.due.is_empty());
    Ok(has_work.then_some(setup))
}

/// Starts the job's flow with all its sites due, or gives it the agents that the fleet has now.
fn renew_setup(dispatcher: &mut Dispatcher, job: &str) -> Result<()> {
    let now = dispatcher.now();
    match dispatcher.flows.get(job) {
        Some(flow) if !flow.is_stale => return Ok(()),
        Some(flow) if now < flow.set_up_at + SETUP_INTERVAL => {
            dispatcher.alarms.set_at_latest(Alarm::Job(job.into()), flow.set_up_at + SETUP_INTERVAL);
            return Ok(());
        }
        _ => {}
    }
    let setup = Arc::new(Setup::new(dispatcher.view(), job, &Params::new())?);
    let mut sites = BTreeSet::from_iter(dispatcher.store.sites_with_backlog(job)?);
    sites.extend(setup.sites.keys().cloned());
    if let Some(flow) = dispatcher.flows.get_mut(job) {
        flow.due.extend(sites.into_iter().filter(|site| !flow.setup.sites.contains_key(site)));
        flow.troubled.retain(|site| setup.sites.contains_key(site));
        let gone =
            Vec::from_iter(flow.watches.keys().filter(|site| !setup.sites.contains_key(*site)).cloned());
        flow.setup = setup;
        flow.set_up_at = now;
        flow.is_stale = false;
        return gone.iter().try_for_each(|site| stop_watches_of(dispatcher, job, site));
    }
    let flow = Flow {
        setup,
        set_up_at: now,
        is_stale: false,
        due: sites,
        needs_run: false,
        to_review: BTreeSet::new(),
        troubled: BTreeSet::new(),
        watches: BTreeMap::new(),
        quiet_at: BTreeMap::new(),
    };
    dispatcher.flows.insert(job.into(), flow);
    Ok(())
}

/// Makes a site due if it has something to do and is free to do it. Otherwise it arranges to learn when that changes.
fn review(dispatcher: &mut Dispatcher, setup: &Setup, agent: &AgentName, has_news: bool) -> Result<()> {
    let job = &setup.job;
    let now = dispatcher.now();
    let steps = setup.sites.get(agent).map_or(&[][..], Vec::as_slice);
    let is_optional = steps.iter().all(|step| job.steps[*step].policy.skips_missing);
    let is_online = dispatcher.sessions.roster.takes_steps(agent);
    let back_off = dispatcher.back_offs.until(&job.name, agent);
    if let Some(flow) = dispatcher.flows.get_mut(&job.name) {
        if is_optional && !steps.is_empty() && (!is_online || back_off.is_some()) {
            flow.troubled.insert(agent.clone());
        } else {
            flow.troubled.remove(agent);
        }
    }
    // The site is reviewed again when it is released.
    if taken_by_another(dispatcher, &job.name, agent).is_some() {
        return Ok(());
    }
    if let Some(until) = back_off.filter(|until| is_optional && *until > now) {
        dispatcher.alarms.set(Alarm::EndOfBackOff(job.name.clone(), agent.clone()), Some(until));
        return Ok(());
    }
    // The rows that a site has sent are loaded even while it is offline.
    let mut is_due = dispatcher.store.has_backlog_of_site(&job.name, agent)?;
    if !steps.is_empty() && (is_online || !is_optional) {
        let has_failed = back_off.is_some() || dispatcher.store.site(&job.name, agent)?.error.is_some();
        is_due |= has_news || has_failed || !is_online;
        for &step in steps {
            is_due = is_due || review_step(dispatcher, setup, step, agent)?;
        }
    }
    if is_due && let Some(flow) = dispatcher.flows.get_mut(&job.name) {
        flow.due.insert(agent.clone());
    }
    Ok(())
}

/// Says whether one step of a site that is online has something to do now. If not, its source gets watched or polled.
fn review_step(dispatcher: &mut Dispatcher, setup: &Setup, index: usize, agent: &AgentName) -> Result<bool> {
    let job = &setup.job;
    let step = &job.steps[index];
    if step.action.kind() == StepKind::Load {
        let stream = stream_name(&step.name, Some(agent));
        return Ok(!dispatcher.store.backlog_of_stream(&job.name, &stream, 1)?.is_empty());
    }
    if !step.moves_with.is_empty() && dispatcher.sessions.has_feature(agent, "watch") {
        watches::start(dispatcher, setup, index, agent)?;
        return Ok(false);
    }
    // The journal of an older agent waits for changes within its run.
    if step.action.is_journal() {
        return Ok(true);
    }
    let next_poll = dispatcher.now() + MINIMUM_INTERVAL;
    dispatcher.alarms.set_at_latest(Alarm::Poll(job.name.clone(), agent.clone()), next_poll);
    Ok(false)
}

/// Lets the job's next run take this site.
pub(super) fn make_due(dispatcher: &mut Dispatcher, job: &str, agent: &AgentName) {
    if let Some(flow) = dispatcher.flows.get_mut(job) {
        flow.due.insert(agent.clone());
        dispatcher.look_at_job(job);
    }
}

/// Has these agents reviewed, because they have nothing more to do in a run of the job, or in a watch.
pub(super) fn note_released(dispatcher: &mut Dispatcher, job: &str, agents: &[AgentName]) {
    if let Some(flow) = dispatcher.flows.get_mut(job) {
        flow.to_review.extend(agents.iter().cloned());
        dispatcher.look_at_job(job);
    }
}

/// Has an agent reviewed in all its jobs, because it has come or gone.
pub(super) fn review_soon(dispatcher: &mut Dispatcher, agent: &AgentName) {
    let flows = dispatcher.flows.iter().filter(|(_, flow)| flow.setup.sites.contains_key(agent));
    for job in Vec::from_iter(flows.map(|(job, _)| job.clone())) {
        note_released(dispatcher, &job, std::slice::from_ref(agent));
    }
}

pub(super) fn note_fleet_changed(dispatcher: &mut Dispatcher) {
    let now = dispatcher.now();
    for (job, flow) in &mut dispatcher.flows {
        flow.is_stale = true;
        dispatcher.alarms.set_at_latest(Alarm::Job(job.clone()), now);
    }
}

/// Ends an agent's watches, whose sources may be chosen by its old labels. A run then shows how it stands.
pub(super) fn note_labels_changed(dispatcher: &mut Dispatcher, agent: &AgentName) -> Result<()> {
    let flows = dispatcher.flows.iter().filter(|(_, flow)| flow.setup.sites.contains_key(agent));
    for job in Vec::from_iter(flows.map(|(job, _)| job.clone())) {
        make_due(dispatcher, &job, agent);
        stop_watches_of(dispatcher, &job, agent)?;
    }
    Ok(())
}

/// Has the job set up anew before its next run, which then takes `agent`. A job that is held as a whole has no flow.
pub(super) fn note_reset(dispatcher: &mut Dispatcher, job: &str, agent: Option<&AgentName>) {
    if let Some(flow) = dispatcher.flows.get_mut(job) {
        flow.is_stale = true;
        flow.set_up_at = Timestamp(0);
        flow.due.extend(agent.cloned());
    }
}

/// Hands the sites of a run that is about to start over to it.
pub(super) fn note_start(dispatcher: &mut Dispatcher, run: &Run) -> Result<()> {
    let job = &run.outline.job;
    let Some(flow) = dispatcher.flows.get_mut(job) else { return Ok(()) };
    flow.needs_run = false;
    let due = std::mem::take(&mut flow.due);
    flow.to_review.extend(due);
    for task in run.tasks.iter().filter(|task| task.kind == StepKind::Transfer && !task.has_ended()) {
        stop_watches_of(dispatcher, job, &task.agent)?;
    }
    Ok(())
}

/// A run that has failed or was cancelled may have left a backlog, which no watch would notice.
pub(super) fn note_end(dispatcher: &mut Dispatcher, run: &RunOutline) {
    if let Some(flow) = dispatcher.flows.get_mut(&run.job) {
        flow.needs_run |= matches!(run.state, RunState::Failed | RunState::Cancelled);
    }
}

pub(super) fn stop_watches_of(dispatcher: &mut Dispatcher, job: &str, agent: &AgentName) -> Result<()> {
    let watches = dispatcher.flows.get_mut(job).and_then(|flow| flow.watches.remove(agent));
    for id in watches.unwrap_or_default().into_values() {
        dispatcher.advance(&id, Event::Cancel)?;
    }
    Ok(())
}

/// Ends the job's watches, and forgets its flow. If the job is still continuous, it starts anew with all its sites.
pub(super) fn stop(dispatcher: &mut Dispatcher, job: &str) -> Result<()> {
    let Some(flow) = dispatcher.flows.remove(job) else { return Ok(()) };
    for id in flow.watches.into_values().flat_map(BTreeMap::into_values) {
        dispatcher.advance(&id, Event::Cancel)?;
    }
    dispatcher.look_at_job(job);
    Ok(())
}
