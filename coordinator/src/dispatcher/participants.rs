//! Chooses who takes part in a new run, and which batches of the backlog it loads.
//!
//! A step with `missing: skip` leaves out the sites that are busy with an earlier run, are being reset, or are backing
//! off after a failure. A continuous run of independent sites has only those that have something to do, so that it
//! costs as much as they are many.

use std::collections::BTreeSet;

use rowferry_core::{AgentName, Fault, Result, fault};
use rowferry_job::{Action, Job, LoadType, Map, Step, StepKind, waits_for};

use super::engine::Dispatcher;
use super::runs::Trigger;
use super::setup::Setup;
use crate::run::{BacklogBatch, BatchKind, Participants, Role, offline_site, stream_name};

/// A continuous run names this many of the sites that are offline or failing, which makes it `partial`.
const MOST_TROUBLED_SITES_NAMED: usize = 20;
/// A site that has been dark catches up on this many batches of a load in one run.
const MOST_BATCHES_FOR_A_SITE: u32 = 200;

/// The participants of a run, and whether other runs look after some sites.
pub(super) struct Choice {
    pub participants: Participants,
    pub has_some_sites: bool,
}

pub(super) fn choose(dispatcher: &Dispatcher, setup: &Setup, trigger: Trigger) -> Result<Choice> {
    let job = &setup.job;
    let flow = dispatcher.flows.get(&job.name);
    let flow = flow.filter(|_| trigger == Trigger::Continuous && setup.roles.are_sites_independent);
    let mut choice = Choice { participants: Participants::default(), has_some_sites: flow.is_some() };
    let participants = &mut choice.participants;

    for (&index, members) in &setup.members {
        let step = &job.steps[index];
        let mut agents = Vec::new();
        match flow {
            Some(flow)
                if setup.roles.of_step[index] == Role::Site && step.action.kind() == StepKind::Transfer =>
            {
                let is_member =
                    |agent: &&AgentName| setup.sites.get(*agent).is_some_and(|steps| steps.contains(&index));
                agents.extend(flow.due.iter().filter(is_member).cloned());
                let troubled = flow.troubled.iter().filter(|agent| !flow.due.contains(*agent));
                for agent in troubled.filter(is_member).take(MOST_TROUBLED_SITES_NAMED) {
                    let fault =
                        dispatcher.back_offs.fault(&job.name, agent).unwrap_or_else(|| offline_site(agent));
                    participants.left_out.insert((index, agent.clone()), fault);
                    agents.push(agent.clone());
                }
            }
            _ => agents.clone_from(members),
        }
        for agent in agents.iter().filter(|_| step.policy.skips_missing) {
            let site = (index, agent.clone());
            if let Some(fault) = setup.stopped.get(&site) {
                participants.stopped.insert(site.clone(), fault.clone());
            }
            let taken = taken_by_another(dispatcher, &job.name, agent);
            choice.has_some_sites |= taken.is_some();
            let reason = taken.or_else(|| backing_off(dispatcher, &job.name, agent, trigger));
            if let Some(fault) = reason.or_else(|| dark_target(dispatcher, step, agent, trigger)) {
                participants.left_out.entry(site).or_insert(fault);
            }
        }
        participants.members.insert(index, agents);
    }
    add_backlog_of_streams(dispatcher, setup, participants)?;

    let sites = match flow {
        Some(flow) => flow.due.iter().cloned().collect(),
        None => dispatcher.store.sites_with_backlog(&job.name)?,
    };
    let is_free = |site: &AgentName| {
        taken_by_another(dispatcher, &job.name, site).is_none()
            && backing_off(dispatcher, &job.name, site, trigger).is_none()
    };
    let mut sites: BTreeSet<AgentName> = sites.into_iter().filter(is_free).collect();
    // Batches in doubt are sent again all together, whatever has become of their sites.
    sites.extend(dispatcher.store.sites_in_doubt(&job.name)?);
    for site in &sites {
        participants.backlog.extend(dispatcher.store.backlog_of_site(&job.name, site)?);
    }
    let is_suspect = |site: &AgentName| dispatcher.back_offs.fault(&job.name, site).is_some();
    let senders = participants.members.values().flatten().cloned().chain(sites);
    participants.suspects = senders.filter(is_suspect).collect();
    Ok(choice)
}

/// Why a site belongs to an earlier run or to a reset, if it does.
pub(super) fn taken_by_another(dispatcher: &Dispatcher, job: &str, agent: &AgentName) -> Option<Fault> {
    if dispatcher.holds.is_site_held(job, agent) {
        return Some(fault!(Conflict, "agent `{agent}` is being reset or retired, so it was left out"));
    }
    let run = dispatcher.active.keeping_busy(job, agent)?;
    if !dispatcher.sessions.is_online(agent) {
        return Some(offline_site(agent));
    }
    Some(fault!(Conflict, "agent `{agent}` is still busy with run {run}, so it was left out"))
}

/// The fault after which a site is backing off. A run that a user starts tries every site.
fn backing_off(dispatcher: &Dispatcher, job: &str, agent: &AgentName, trigger: Trigger) -> Option<Fault> {
    let until = dispatcher.back_offs.until(job, agent)?;
    if trigger == Trigger::User || until <= dispatcher.now() {
        return None;
    }
    dispatcher.back_offs.fault(job, agent)
}

/// Leaves a load's site out at once if the run would not wait for it, so that the run has no tasks for its backlog.
fn dark_target(dispatcher: &Dispatcher, step: &Step, agent: &AgentName, trigger: Trigger) -> Option<Fault> {
    let roster = &dispatcher.sessions.roster;
    let has_waited =
        trigger == Trigger::Continuous || roster.is_dark_from(agent, step.policy.wait) <= dispatcher.now();
    let is_dark = !roster.online.contains(agent) && has_waited;
    (is_dark && !step.cursors.is_empty() && step.action.kind() == StepKind::Load).then(|| offline_site(agent))
}

/// Adds the numbered batches that wait for the job's loads, in the order of the runs that read them.
fn add_backlog_of_streams(
    dispatcher: &Dispatcher,
    setup: &Setup,
    participants: &mut Participants,
) -> Result<()> {
    let job = &setup.job;
    let mut batches = Vec::new();
    for (index, step) in job.steps.iter().enumerate() {
        if step.action.kind() != StepKind::Load || step.cursors.is_empty() {
            continue;
        }
        let Some(members) = setup.members.get(&index) else {
            batches.extend(dispatcher.store.backlog_of_stream(&job.name, &step.name, u32::MAX)?);
            continue;
        };
        let most = if step.policy.skips_missing { MOST_BATCHES_FOR_A_SITE } else { u32::MAX - 1 };
        for agent in members {
            let site = (index, agent.clone());
            if participants.left_out.contains_key(&site) || participants.stopped.contains_key(&site) {
                continue;
            }
            let stream = stream_name(&step.name, Some(agent));
            let mut waiting = dispatcher.store.backlog_of_stream(&job.name, &stream, most + 1)?;
            if waiting.len() > most as usize {
                waiting.pop();
                let fault =
                    fault!(Conflict, "agent `{agent}` is still catching up, and gets this run's rows later");
                participants.left_out.insert(site, fault);
            }
            batches.extend(append_batches(waiting, can_append(dispatcher, job, index, agent)));
        }
    }
    batches.sort_by(|(one, a), (other, b)| (one, &a.appended).cmp(&(other, &b.appended)));
    participants.backlog.extend(batches.into_iter().map(|(_, batch)| batch));
    Ok(())
}

/// Whether a site's load gives the same result for several plain batches at once as for one after the other. Taking them
/// at once lets a slow site keep up with a busy source.
fn can_append(dispatcher: &Dispatcher, job: &Job, load: usize, agent: &AgentName) -> bool {
    let step = &job.steps[load];
    let Action::Load(action) = &step.action else { return false };
    let has_feature = |agent: &AgentName| dispatcher.sessions.has_feature(agent, "input.appended");
    let maps_can = waits_for(&job.steps, load).into_iter().all(|need| match &job.steps[need] {
        Step { action: Action::Map(Map::Sql { .. }), .. } => false,
        map @ Step { action: Action::Map(_), .. } => {
            map.pool.is_none() && map.agent.one().is_some_and(has_feature)
        }
        _ => true,
    });
    let is_from_one_agent = step.cursors.iter().all(|cursor| !job.steps[*cursor].agent.is_pattern());
    step.policy.skips_missing
        && (step.has_changes || action.load_type == LoadType::Insert)
        && !action.require_empty
        && step.policy.reject == 0
        && is_from_one_agent
        && maps_can
        && has_feature(agent)
}

/// Appends each plain batch to the plain one before it, if `may_append` says so. Batches that are in doubt are put
/// together exactly as they were sent.
fn append_batches(waiting: Vec<(i64, BacklogBatch)>, may_append: bool) -> Vec<(i64, BacklogBatch)> {
    let mut batches = Vec::<(i64, BacklogBatch)>::new();
    for (sequence, next) in waiting {
        let belongs_to = |last: &BacklogBatch| {
            if last.in_doubt || next.in_doubt {
                return last.sent_as.is_some() && last.sent_as == next.sent_as;
            }
            may_append
                && last.kind == BatchKind::Plain
                && next.kind == BatchKind::Plain
                && last.params == next.params
        };
        match batches.last_mut() {
            Some((_, last)) if belongs_to(last) => {
                last.appended.push(next.batch.run);
                for (transfer, parts) in next.parts {
                    last.parts.entry(transfer).or_default().extend(parts);
                }
            }
            _ => batches.push((sequence, next)),
        }
    }
    batches
}
