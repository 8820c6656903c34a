//! The coordinator's metrics for Prometheus. Their names are public.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use rowferry_core::{Code, OrFault, Result};
use rowferry_proto::v1;

use super::engine::Dispatcher;
use super::status;
use super::view::StateView;
use crate::run::{Phase, Run, RunState};
use crate::time::Timestamp;

type Labels = Vec<(&'static str, String)>;

/// Counts the runs that have ended since the coordinator started.
#[derive(Default)]
pub(crate) struct RunCounters {
    runs: Family<Labels, Counter>,
    rows: Family<Labels, Counter>,
    wire_bytes: Family<Labels, Counter>,
}

impl RunCounters {
    pub(super) fn count(&self, run: &Run) {
        let job = || ("job_name", run.outline.job.clone());
        self.runs.get_or_create(&vec![job(), ("state", run.outline.state.name().into())]).inc();
        for (task, is_counted) in run.tasks.iter().zip(run.counted_tasks()) {
            if !is_counted || task.phase != Phase::Succeeded || task.attempt == 0 {
                continue;
            }
            let counts = &task.counts;
            for (fate, rows) in
                [("written", counts.written), ("skipped", counts.skipped), ("rejected", counts.rejected)]
            {
                let labels = vec![job(), ("step", task.name.clone()), ("fate", fate.into())];
                self.rows.get_or_create(&labels).inc_by(rows);
            }
            self.wire_bytes.get_or_create(&vec![job()]).inc_by(counts.wire_bytes);
        }
    }
}

/// Writes all metrics in the OpenMetrics text format.
pub(crate) fn render(dispatcher: &Dispatcher) -> Result<String> {
    let Dispatcher { sessions, counters, .. } = dispatcher;
    let view = dispatcher.view();
    let mut registry = Registry::with_prefix("rowferry");
    registry.register("runs", "Runs that have ended", counters.runs.clone());
    registry.register("rows", "Rows of the steps that have succeeded", counters.rows.clone());
    registry.register("wire_bytes", "Segment bytes that have crossed links", counters.wire_bytes.clone());
    add_agent_gauges(&mut registry, &sessions.list_agents(view.store)?);
    let caught_up = add_site_gauges(&mut registry, dispatcher)?;
    add_job_gauges(&mut registry, view, &caught_up)?;

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .or_fault(Code::Internal, "write the metrics")?;
    Ok(text)
}

fn add_agent_gauges(registry: &mut Registry, agents: &[v1::Agent]) {
    let mut add = |name: &str, help: &str, value: &dyn Fn(&v1::Agent) -> Option<f64>| {
        let values = agents.iter().map(|agent| (&agent.name, value(agent)));
        registry.register(name, help, gauges("agent", values));
    };
    add("agent_online", "Whether the agent has a session", &|agent| Some(agent.online.into()));
    add("agent_last_contact_timestamp_seconds", "When it was last heard from", &|agent| {
        agent.last_contact.map(whole_seconds)
    });
    add("agent_certificate_expiry_timestamp_seconds", "When its certificate expires", &|agent| {
        agent.certificate_expires_at.map(whole_seconds)
    });
}

/// Adds the gauges with a value for each job and site. Returns, for each job whose sites are all in order, the time
/// until which they are all up to date.
fn add_site_gauges(registry: &mut Registry, dispatcher: &Dispatcher) -> Result<BTreeMap<String, Timestamp>> {
    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        family
    };
    let lag = gauge("site_lag_seconds", "How long ago the site was last known to be up to date");
    let loaded = gauge("site_loaded_timestamp_seconds", "When a run last brought it up to date");
    let late = gauge("site_late", "Whether its lag exceeds the job's fresh_within");
    let failing = gauge("site_failing", "Whether its last run has failed");
    let stopped = gauge("site_stopped", "Whether it needs a reset");
    let backlog = gauge("site_backlog_batches", "Its batches that a load has yet to take");

    let mut caught_up = BTreeMap::new();
    for name in dispatcher.store.job_names()? {
        let newest = dispatcher.view().newest_job(&name)?.job;
        let Ok(job) = newest.checked() else { continue };
        let sites = status::sites(dispatcher, job)?;
        for site in &sites {
            let labels = vec![("job_name", name.clone()), ("agent", site.agent.to_string())];
            let values = [
                (&lag, site.lag.map(|lag| lag.as_secs_f64())),
                (&loaded, site.health.loaded_at.map(|time| whole_seconds(time.into()))),
                (&late, Some(site.is_late.into())),
                (&failing, Some(site.health.error.is_some().into())),
                (&stopped, Some((site.state == v1::SiteState::Stopped).into())),
                (&backlog, Some(site.backlog as f64)),
            ];
            for (family, value) in values {
                if let Some(value) = value {
                    family.get_or_create(&labels).set(value);
                }
            }
        }
        let lags: Option<Vec<_>> =
            sites.iter().map(|site| if site.state == v1::SiteState::Ok { site.lag } else { None }).collect();
        if let Some(longest) = lags.into_iter().flatten().max() {
            caught_up.insert(name, dispatcher.now().minus(longest));
        }
    }
    Ok(caught_up)
}

/// A continuous job makes no run while it has nothing to do, so being `caught_up` counts as a success too.
fn add_job_gauges(
    registry: &mut Registry,
    view: StateView<'_>,
    caught_up: &BTreeMap<String, Timestamp>,
) -> Result<()> {
    let outcomes = view.store.outcomes(None)?;
    let jobs = view.store.job_names()?;
    let outcome = |job: &str| outcomes.iter().find(|outcome| outcome.job == job);
    let ended_as =
        |job: &str, state: RunState| outcome(job).map(|outcome| f64::from(outcome.state == state.name()));
    let mut add = |name: &str, help: &str, value: &dyn Fn(&str) -> Option<f64>| {
        registry.register(name, help, gauges("job_name", jobs.iter().map(|job| (job, value(job)))));
    };
    add("job_running", "Whether the job has an active run", &|job| {
        Some(view.active.of_job(job).next().is_some().into())
    });
    add("job_failed", "Whether its last run failed, or it could not start", &|job| {
        ended_as(job, RunState::Failed)
    });
    add("job_partial", "Whether its last run was partial", &|job| ended_as(job, RunState::Partial));
    add("job_last_run_seconds", "How long its last run took", &|job| Some(outcome(job)?.seconds));
    add("job_last_success_timestamp_seconds", "When a run of it last succeeded", &|job| {
        Some(whole_seconds(outcome(job)?.succeeded.max(caught_up.get(job).copied())?.into()))
    });
    add("job_backlog_batches", "Batches that its loads have yet to take", &|job| {
        Some(view.store.count_backlog_batches(job).ok()? as f64)
    });
    Ok(())
}

/// Makes a gauge for each agent or job that has a value, with its name as the `label`.
fn gauges<'a>(
    label: &'static str,
    values: impl Iterator<Item = (&'a String, Option<f64>)>,
) -> Family<Labels, Gauge<f64, AtomicU64>> {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (name, value) in values {
        if let Some(value) = value {
            family.get_or_create(&vec![(label, name.clone())]).set(value);
        }
    }
    family
}

fn whole_seconds(time: prost_types::Timestamp) -> f64 {
    time.seconds as f64
}
