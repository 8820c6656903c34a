//! Plans a reset, which forgets how far transfers have read, and may drop the *backlog* of rows that still wait for a
//! load. This file reads what is stored, and its children decide from that without I/O, so a refusal changes nothing.

mod backlog;
mod planner;

use rowferry_core::{AgentName, Labels, Result};
use rowferry_job::{Job, StepKind};
use rowferry_proto::v1;

use self::backlog::TableRows;
use self::planner::{Planner, ResetPlan};
use super::placement::{self, PlacedStep};
use super::view::StateView;
use crate::run::BacklogBatch;

/// Works out what a reset would change, or why it is refused.
pub(super) fn plan(view: StateView<'_>, job: &Job, request: &v1::ResetJobRequest) -> Result<ResetPlan> {
    let backlog = view.store.backlog(&job.name)?;
    let planner = Planner {
        job,
        registry: view.settings.registry,
        placements: placement::placements(view, job)?,
        positions: view.store.positions(&job.name)?,
        streams: view.store.streams(&job.name)?,
        table_rows: if request.table.is_empty() { TableRows::new() } else { table_rows(view, &backlog)? },
        backlog,
        now: view.now(),
    };
    planner.plan(request)
}

/// Like [`plan`], but only good for telling whether the reset would be accepted, and what it would drop or double. For
/// one agent of a pattern it reads only what concerns that agent, since a whole fleet may be failing at once.
pub(super) fn plan_for_advice(
    view: StateView<'_>,
    job: &Job,
    request: &v1::ResetJobRequest,
) -> Result<ResetPlan> {
    let step = job.steps.iter().find(|step| step.name == request.step && step.policy.skips_missing);
    let (Some(step), Ok(agent)) = (step, request.agent.parse::<AgentName>()) else {
        return plan(view, job, request);
    };
    let mut backlog = view.store.backlog_of_site(&job.name, &agent)?;
    for load in job.steps.iter().filter(|load| load.action.kind() == StepKind::Load) {
        if load.agent.is_pattern() {
            return plan(view, job, request);
        }
        let numbered = view.store.backlog_of_stream(&job.name, &load.name, u32::MAX)?;
        backlog.extend(numbered.into_iter().map(|(_, batch)| batch));
    }
    let planner = Planner {
        job,
        registry: view.settings.registry,
        positions: Vec::from_iter(view.store.position(&job.name, &step.name, &agent)?),
        placements: vec![PlacedStep::new(step, agent, &Labels::new())],
        streams: view.store.streams(&job.name)?,
        table_rows: if request.table.is_empty() { TableRows::new() } else { table_rows(view, &backlog)? },
        backlog,
        now: view.now(),
    };
    planner.plan(request)
}

/// Counts the backlog's rows by table. The runs that have read them know that, and are kept while their rows wait.
fn table_rows(view: StateView<'_>, backlog: &[BacklogBatch]) -> Result<TableRows> {
    let mut rows = TableRows::new();
    for batches in backlog.chunk_by(|one, other| one.batch.run == other.batch.run) {
        let run = view.run(&batches[0].batch.run)?;
        for (index, task) in run.tasks.iter().enumerate() {
            if task.kind == StepKind::Transfer {
                let tables = task.tables.iter().map(|(name, counts)| (name.clone(), counts.written));
                rows.insert(run.lease(index).to_string(), tables.collect());
            }
        }
    }
    Ok(rows)
}
