//! Says how each site of each job stands, for `rowferry status`, the metrics and the alerts about late sites.
//!
//! A *site* is an agent with a transfer, or one of a load's pattern of agents. Its *lag* is the time since the last
//! moment of which all its rows are known to be loaded. It is *late* if that exceeds the job's `fresh_within`.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{AgentName, Code, Fault, Result, fault};
use rowferry_job::{Job, StepKind};
use rowferry_proto::v1::{self, SiteState};

use super::alarms::Alarm;
use super::engine::Dispatcher;
use super::placement;
use super::setup::sites_of_job;
use crate::run::{Members, stream_name};
use crate::store::{SiteHealth, SiteUpdate};
use crate::time::Timestamp;

pub(super) struct Site {
    pub agent: AgentName,
    pub state: SiteState,
    pub health: SiteHealth,
    pub lag: Option<Duration>,
    /// It is late, whatever else is the matter with it.
    pub is_late: bool,
    /// The batches of this site that wait for a load.
    pub backlog: u64,
}

/// Lists the sites of one job or of all, and of one agent or of all. Empty `projects` mean all projects.
pub(crate) fn list(
    dispatcher: &Dispatcher,
    job: Option<&str>,
    agent: Option<&str>,
    projects: &[String],
) -> Result<Vec<v1::SiteStatus>> {
    let names = match job {
        Some(name) => vec![name.to_owned()],
        None => dispatcher.store.job_names()?,
    };
    let mut all = Vec::new();
    for name in names {
        let newest = dispatcher.view().newest_job(&name)?.job;
        // A job that no longer parses has no sites, and `jobs list` shows its error.
        let Ok(job) = newest.checked() else { continue };
        if !projects.is_empty() && !projects.contains(&job.project) {
            continue;
        }
        for site in sites(dispatcher, job)? {
            if agent.is_none_or(|agent| agent == site.agent.as_str()) {
                all.push((name.clone(), site));
            }
        }
    }
    if let Some(agent) = agent
        && all.is_empty()
        && !dispatcher.sessions.list_agents(&dispatcher.store)?.iter().any(|known| known.name == agent)
    {
        return Err(fault!(NotFound, "there is no agent `{agent}`").with_hint("see `rowferry agents list`"));
    }
    let describe = |(job, site): (String, Site)| v1::SiteStatus {
        job,
        agent: site.agent.to_string(),
        state: site.state.into(),
        loaded_at: site.health.loaded_at.map(Into::into),
        lag_seconds: site.lag.map(|lag| lag.as_secs_f64()),
        backlog: site.backlog,
        error: site.health.error.map(Into::into),
    };
    Ok(all.into_iter().map(describe).collect())
}

/// Describes each site of a job.
pub(super) fn sites(dispatcher: &Dispatcher, job: &Job) -> Result<Vec<Site>> {
    let view = dispatcher.view();
    let now = view.now();
    let job = &placement::place(view.settings.placement, job.clone());
    let mut members = Members::new();
    for placed in
        placement::placements(view, job)?.into_iter().filter(|placed| placed.step.agent.is_pattern())
    {
        if let Some(index) = job.steps.iter().position(|step| step.name == placed.step.name) {
            members.entry(index).or_default().push(placed.agent);
        }
    }
    let mut healths = view.store.sites(&job.name)?;
    let backlogs = view.store.count_backlog_by_site(&job.name)?;
    let applied = view.store.first_applied(&job.name)?.unwrap_or(now);
    let joined: BTreeMap<_, _> =
        view.store.agents()?.into_iter().map(|agent| (agent.name, agent.joined)).collect();

    let mut sites = Vec::new();
    for (agent, steps) in sites_of_job(job, &members) {
        let mut health = healths.remove(&agent).unwrap_or_default();
        let backlog = count_backlog(job, &agent, &steps, &backlogs);
        let mut fresh_at = health.read_at;
        if health.error.is_none() && backlog == 0 {
            fresh_at = fresh_at.max(quiet_until(dispatcher, &job.name, &agent));
        }
        // A site that has never been loaded is late once it has had the time for that.
        let since =
            fresh_at.unwrap_or_else(|| joined.get(&agent).map_or(applied, |joined| applied.max(*joined)));
        let is_late = job.fresh_within.is_some_and(|limit| now.since(since) > limit);
        if let Some(refusal) = dispatcher.scheduler.refusal(&job.name) {
            health.error = Some(refusal.clone());
        }
        let state = match &health.error {
            Some(fault) if needs_reset(fault) => SiteState::Stopped,
            _ if !dispatcher.sessions.is_online(&agent) => SiteState::Offline,
            Some(_) => SiteState::Failing,
            None if is_late => SiteState::Late,
            None => SiteState::Ok,
        };
        let lag = fresh_at.map(|time| now.since(time));
        sites.push(Site { agent, state, health, lag, is_late, backlog });
    }
    Ok(sites)
}

/// Whether a site stays stopped after this fault until someone resets it.
fn needs_reset(fault: &Fault) -> bool {
    fault.reset.is_some() && matches!(fault.code, Code::Refused | Code::LedgerMismatch)
}

/// Counts the batches that wait with a site's rows, or for its loads. `backlogs` has the counts by site and stream.
fn count_backlog(
    job: &Job,
    agent: &AgentName,
    steps: &[usize],
    backlogs: &BTreeMap<(String, String), u64>,
) -> u64 {
    let count = |site: &str, stream: String| backlogs.get(&(site.to_owned(), stream)).copied().unwrap_or(0);
    let mut batches = 0;
    for (index, load) in job.steps.iter().enumerate().filter(|(_, step)| step.action.kind() == StepKind::Load)
    {
        if steps.contains(&index) {
            batches += count("", stream_name(&load.name, Some(agent)));
        } else if load.cursors.iter().any(|cursor| steps.contains(cursor)) {
            batches += count(agent.as_str(), load.name.clone()) + count("", load.name.clone());
        }
    }
    batches
}

/// The time until which the watches of a continuous job have seen nothing new for a site, in all of its sources.
pub(super) fn quiet_until(dispatcher: &Dispatcher, job: &str, agent: &AgentName) -> Option<Timestamp> {
    let flow = dispatcher.flows.get(job)?;
    let steps = &flow.setup.job.steps;
    let mut times = Vec::new();
    for &index in flow.setup.sites.get(agent)? {
        if steps[index].action.kind() != StepKind::Load {
            times.push(*flow.quiet_at.get(&(agent.clone(), index))?);
            continue;
        }
        for &cursor in &steps[index].cursors {
            times.push(*flow.quiet_at.get(&(steps[cursor].agent.one()?.clone(), cursor))?);
        }
    }
    times.into_iter().min()
}

/// Tells the webhook of the job's sites that have become late or fresh again, and sets the time of the next look.
pub(super) fn check_freshness(dispatcher: &mut Dispatcher, name: &str) -> Result<()> {
    let now = dispatcher.now();
    let Some(newest) = dispatcher.catalog.find(&dispatcher.store, name, None)? else { return Ok(()) };
    let Ok(job) = newest.job.checked() else { return Ok(()) };
    let Some(limit) = job.fresh_within.filter(|_| dispatcher.settings.webhook.is_some()) else {
        return Ok(());
    };
    let mut updates = Vec::new();
    for site in sites(dispatcher, job)?.into_iter().filter(|site| site.is_late != site.health.is_late) {
        let alert = Some(dispatcher.alerter.freshness_alert(job, &site.agent, site.is_late, now));
        let health = SiteHealth { is_late: site.is_late, ..dispatcher.store.site(name, &site.agent)? };
        updates.push(SiteUpdate { agent: site.agent, health, alert, at: now });
    }
    dispatcher.store.save_sites(name, &updates)?;
    let interval = (limit / 20).clamp(Duration::from_secs(1), Duration::from_mins(1));
    dispatcher.alarms.set(Alarm::Freshness(name.into()), Some(now + interval));
    Ok(())
}
