//! Keeps track of how each site fares. A *site* is an agent with a transfer, or one of a load's pattern of agents.
//!
//! A site that fails by itself backs off by itself: schedules leave it out for a pause that doubles with each failure.
//! The webhook is told once that it fails, and once that it has recovered.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{AgentName, Fault, Result};

use super::engine::Dispatcher;
use super::{continuous, status};
use crate::run::{RunOutline, SiteOutcome, SiteResult};
use crate::store::SiteUpdate;
use crate::time::{Timestamp, back_off};

struct BackOff {
    /// The site's consecutive failures.
    failures: u32,
    until: Timestamp,
    fault: Fault,
}

/// The sites whose last run has failed, by agent and then by job. After a restart, every site is tried at once.
#[derive(Default)]
pub(super) struct BackOffs(BTreeMap<AgentName, BTreeMap<String, BackOff>>);

impl BackOffs {
    fn get(&self, job: &str, agent: &AgentName) -> Option<&BackOff> {
        self.0.get(agent)?.get(job)
    }

    /// When the site's pause ends, or has ended.
    pub(super) fn until(&self, job: &str, agent: &AgentName) -> Option<Timestamp> {
        self.get(job, agent).map(|back_off| back_off.until)
    }

    pub(super) fn fault(&self, job: &str, agent: &AgentName) -> Option<Fault> {
        self.get(job, agent).map(|back_off| back_off.fault.clone())
    }

    pub(super) fn note(&mut self, job: &str, outcomes: &[SiteOutcome], now: Timestamp) {
        for SiteOutcome { agent, result } in outcomes {
            let of_agent = self.0.entry(agent.clone()).or_default();
            match result {
                SiteResult::Loaded { .. } => drop(of_agent.remove(job)),
                SiteResult::LeftOut(fault) => {
                    let earlier = of_agent.get(job).map_or(0, |back_off| back_off.failures);
                    let until = end_of_pause(now, back_off(earlier));
                    of_agent
                        .insert(job.into(), BackOff { failures: earlier + 1, until, fault: fault.clone() });
                }
                SiteResult::HeldUp(_) => {}
            }
        }
    }

    /// Ends the pauses of a job, of an agent, or of one agent in one job, because something may have been mended.
    pub(super) fn end(&mut self, job: Option<&str>, agent: Option<&AgentName>, now: Timestamp) {
        let end_pauses = |of_agent: &mut BTreeMap<String, BackOff>| {
            for (_, back_off) in of_agent.iter_mut().filter(|(name, _)| job.is_none_or(|job| job == *name)) {
                back_off.until = now;
            }
        };
        match agent {
            Some(agent) => self.0.get_mut(agent).into_iter().for_each(end_pauses),
            None => self.0.values_mut().for_each(end_pauses),
        }
    }

    pub(super) fn forget_job(&mut self, job: &str) {
        for of_agent in self.0.values_mut() {
            of_agent.remove(job);
        }
    }

    pub(super) fn forget_agent(&mut self, agent: &AgentName) {
        self.0.remove(agent);
    }
}

/// Shortens a pause by up to a half, so that the pauses of many sites end together and one run tries them all.
fn end_of_pause(now: Timestamp, pause: Duration) -> Timestamp {
    let end = now + pause;
    let half = (end.0 - now.0) / 2;
    Timestamp(end.0 - end.0.checked_rem(half).unwrap_or(0))
}

/// Makes what is stored about the sites for which a run has an outcome.
pub(super) fn updates(
    dispatcher: &Dispatcher,
    run: &RunOutline,
    outcomes: &[SiteOutcome],
) -> Result<Vec<SiteUpdate>> {
    let now = dispatcher.now();
    let mut updates = Vec::new();
    for SiteOutcome { agent, result } in outcomes {
        let mut health = dispatcher.store.site(&run.job, agent)?;
        let was_failing = health.is_failing;
        match result {
            SiteResult::Loaded { read_at } => {
                health.loaded_at = Some(now);
                health.read_at = Some(*read_at);
                health.error = None;
                health.is_failing = false;
            }
            SiteResult::LeftOut(fault) | SiteResult::HeldUp(fault) => {
                // The site was up to date for as long as its source was watched and had nothing new.
                if health.error.is_none() {
                    health.read_at = health.read_at.max(status::quiet_until(dispatcher, &run.job, agent));
                }
                health.error = Some(fault.clone());
                health.is_failing |= matches!(result, SiteResult::LeftOut(_));
            }
        }
        let mut alert = None;
        if health.is_failing != was_failing {
            alert = dispatcher.alerter.site_alert(run, agent, health.error.as_ref(), now);
        }
        updates.push(SiteUpdate { agent: agent.clone(), health, alert, at: now });
    }
    Ok(updates)
}

/// Lets a job, or one of its sites, run again at once after a reset, and forgets the faults that this was to mend.
pub(super) fn note_reset(dispatcher: &mut Dispatcher, job: &str, agent: Option<&AgentName>) -> Result<()> {
    let now = dispatcher.now();
    let mut updates = Vec::new();
    for (site, mut health) in dispatcher.store.sites(job)? {
        if agent.is_none_or(|agent| *agent == site) && health.error.take().is_some() {
            updates.push(SiteUpdate { agent: site, health, alert: None, at: now });
        }
    }
    dispatcher.store.save_sites(job, &updates)?;
    dispatcher.back_offs.end(Some(job), agent, now);
    dispatcher.scheduler.clear_back_off(job, now);
    continuous::note_reset(dispatcher, job, agent);
    Ok(())
}
