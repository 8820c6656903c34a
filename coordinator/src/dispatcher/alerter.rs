//! Decides when something needs a person, and when it no longer does. An alert is stored as JSON, and is posted to
//! the webhook later. The names in that JSON are public.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use rowferry_core::{AgentName, Fault, Result, random_hex};
use rowferry_job::Job;
use serde_json::{Value, json};

use super::sessions::Sessions;
use crate::run::{Duty, Phase, Run, RunOutline, RunState, Task};
use crate::settings::Settings;
use crate::store::{HealthUpdate, JobOutcome, Store};
use crate::time::Timestamp;

const MOST_ERRORS_LISTED: usize = 20;

pub(crate) struct Alerter {
    /// Without a webhook, outcomes are still stored, but no alerts.
    has_webhook: bool,
    /// How long an agent may be offline before an alert is sent.
    silence: Duration,
    /// When the coordinator started. No agent could be heard before that.
    opened: Timestamp,
}

impl Alerter {
    pub(super) fn new(settings: &Settings) -> Self {
        let now = settings.clock.now();
        Self { has_webhook: settings.webhook.is_some(), silence: settings.silence, opened: now }
    }

    /// Makes the job's outcome, and any alert, to store with a run that has ended. An active or cancelled run says
    /// nothing about its job's health. `has_troubled_sites` says that the job is continuous, and that sites which this
    /// run did not have are offline or failing.
    pub(super) fn health_after(
        &self,
        store: &Store,
        whole_run: &Run,
        has_troubled_sites: bool,
        now: Timestamp,
    ) -> Result<Option<HealthUpdate>> {
        let run = &whole_run.outline;
        if matches!(run.state, RunState::Running | RunState::Cancelled) {
            return Ok(None);
        }
        let before = store.outcomes(Some(&run.job))?.pop();
        // A job without an earlier outcome counts as healthy, so that its first success is not reported as a recovery.
        let state_before = before.as_ref().map_or(RunState::Succeeded.name(), |before| &before.state);
        // A run that has waited long for a slow site knows nothing of what has happened to the others since.
        let is_outdated = store.latest_run(&run.job)?.is_some_and(|latest| latest.id != run.id);
        let knows_all_sites = !has_troubled_sites && !is_outdated;
        if run.state == RunState::Succeeded && !knows_all_sites && state_before == RunState::Partial.name() {
            return Ok(None);
        }
        let state = run.state.name();
        let has_changed = state_before != state;
        // A large fleet is partial on most days, and its sites have alerts of their own. A continuous job that keeps
        // failing is reported only once too.
        let event = match run.state {
            RunState::Succeeded => has_changed.then_some("recovered"),
            RunState::Partial => has_changed.then_some(state),
            _ => (has_changed || !run.continuous).then_some(state),
        };
        let alert = match event {
            Some(event) if self.has_webhook => Some(run_alert(whole_run, event, now)),
            _ => None,
        };
        let ended = run.ended.unwrap_or(run.started);
        let succeeded = if run.state == RunState::Succeeded {
            Some(ended)
        } else {
            before.and_then(|before| before.succeeded)
        };
        let seconds = ended.since(run.started).as_secs_f64();
        let outcome = JobOutcome { job: run.job.clone(), state: state.into(), seconds, succeeded };
        Ok(Some(HealthUpdate { outcome, alert, at: now }))
    }

    /// Records that the schedule cannot start a job, which counts as a failure of that job.
    pub(super) fn report_refusal(
        &self,
        store: &mut Store,
        job: &str,
        fault: &Fault,
        now: Timestamp,
    ) -> Result<()> {
        let error = json!({ "code": fault.code, "message": fault.to_string() });
        let facts = json!({ "job": job, "project": store.project(job)?, "errors": [error] });
        let text = format!("the schedule cannot start job `{job}`: {fault}");
        let alert = self.has_webhook.then(|| alert_json("job_blocked", &text, facts, now));
        let succeeded = store.outcomes(Some(job))?.pop().and_then(|before| before.succeeded);
        let outcome =
            JobOutcome { job: job.into(), state: RunState::Failed.name().into(), seconds: 0.0, succeeded };
        store.save_health(&HealthUpdate { outcome, alert, at: now })
    }

    /// Writes the alert about a site that has begun to fail with `fault`, or without one has recovered.
    pub(super) fn site_alert(
        &self,
        run: &RunOutline,
        agent: &AgentName,
        fault: Option<&Fault>,
        now: Timestamp,
    ) -> Option<String> {
        let RunOutline { id, job, project, .. } = run;
        let errors = Vec::from_iter(
            fault.map(|fault| json!({ "agent": agent, "code": fault.code, "message": fault.to_string() })),
        );
        let facts = json!({ "job": job, "project": project, "agent": agent, "run": id, "errors": errors });
        let (event, text) = match fault {
            Some(fault) => ("site_failed", format!("agent `{agent}` fails in job `{job}`: {fault}")),
            None => ("site_recovered", format!("agent `{agent}` has recovered in job `{job}`")),
        };
        self.has_webhook.then(|| alert_json(event, &text, facts, now))
    }

    /// Writes the alert about a site that has become late, or fresh again.
    pub(super) fn freshness_alert(
        &self,
        job: &Job,
        agent: &AgentName,
        is_late: bool,
        now: Timestamp,
    ) -> String {
        let name = &job.name;
        let facts = json!({ "job": name, "project": job.project, "agent": agent, "errors": [] });
        if !is_late {
            return alert_json(
                "site_fresh",
                &format!("agent `{agent}` is up to date again in job `{name}`"),
                facts,
                now,
            );
        }
        let limit = job.fresh_within.unwrap_or_default().as_secs();
        let text =
            format!("agent `{agent}` is late in job `{name}`: it has not been up to date for {limit}s");
        alert_json("site_late", &text, facts, now)
    }

    /// Stores an alert for each agent that has been offline for too long, or has come back after such an alert. Returns
    /// when the next agent will have been offline for too long.
    pub(super) fn check_agents(
        &self,
        store: &mut Store,
        sessions: &Sessions,
        now: Timestamp,
    ) -> Result<Option<Timestamp>> {
        if !self.has_webhook {
            return Ok(None);
        }
        // An agent that has joined and never connects is found by then.
        let mut next = now + self.silence;
        for agent in store.agents()? {
            let name = &agent.name;
            let is_online = sessions.is_online(name);
            // An idle agent may report seldom, so its silence counts from the end of its session.
            let last_seen = sessions.roster.last_seen.get(name).copied();
            let last_heard = last_seen.max(agent.last_contact).unwrap_or(agent.joined).max(self.opened);
            let facts = json!({ "agent": name });
            let alert = if is_online && agent.is_silent {
                alert_json("agent_back", &format!("agent `{name}` is online again"), facts, now)
            } else if !is_online && !agent.is_silent && now >= last_heard + self.silence {
                let text =
                    format!("agent `{name}` has been offline for {}s", now.since(last_heard).as_secs());
                alert_json("agent_silent", &text, facts, now)
            } else {
                if !is_online && !agent.is_silent {
                    next = next.min(last_heard + self.silence);
                }
                continue;
            };
            store.add_alert(&alert, now)?;
            store.note_silence(name, !agent.is_silent)?;
        }
        Ok(Some(next.max(now + Duration::from_secs(1))))
    }
}

/// Writes the alert about a run that has ended. Its text quotes the first error, and its facts list the first few.
fn run_alert(run: &Run, event: &str, now: Timestamp) -> String {
    let is_shown = |task: &&Task| task.duty != Duty::Release && !task.is_round();
    let unsuccessful = run.tasks.iter().filter(is_shown).filter(|task| task.phase != Phase::Succeeded);
    let mut errors: Vec<(&Task, &Fault)> =
        unsuccessful.filter_map(|task| Some((task, task.error.as_ref()?))).collect();
    // What has failed the run says more than a site's own failure, and that more than a site that was left out.
    errors.sort_by_key(|(task, _)| (task.is_left_out(), task.phase == Phase::Missing));
    let run = &run.outline;

    let verb = if run.state == RunState::Partial { "was partial" } else { event };
    let mut text = format!("job `{}` {verb} in run {}", run.job, run.id);
    if let Some((task, fault)) = errors.first() {
        text += &format!(": step `{}` on `{}`: {fault}", task.name, task.host());
    }
    let mut listed = Vec::new();
    for (task, fault) in errors.into_iter().take(MOST_ERRORS_LISTED) {
        let message = fault.to_string();
        listed
            .push(json!({ "step": task.name, "agent": task.host(), "code": fault.code, "message": message }));
    }
    let facts = json!({ "job": run.job, "project": run.project, "run": run.id, "errors": listed });
    alert_json(&format!("run_{event}"), &text, facts, now)
}

/// Adds the fields that every alert has to `facts`, which is a JSON object.
fn alert_json(event: &str, text: &str, mut facts: Value, now: Timestamp) -> String {
    facts["id"] = random_hex::<12>().into();
    facts["event"] = event.into();
    facts["at"] = DateTime::<Utc>::from(now).to_rfc3339_opts(SecondsFormat::Secs, true).into();
    facts["text"] = escape_for_chat(text).into();
    facts.to_string()
}

/// An alert's text holds names from sources, such as those of files. A chat service must show them as they
/// are, and not turn them into a link or notify a whole channel.
fn escape_for_chat(text: &str) -> String {
    // These three entities are all that Slack decodes, and Markdown decodes them too.
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // Mentions and Markdown links have no escape that every service knows, so a space without width breaks them.
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(")
}
