//! Plans, previews and browsing. The agents answer these in an ad-hoc run, which is never stored, changes no target,
//! and moves no cursor.

use rowferry_core::{AgentName, Result, fault, suggest};
use rowferry_job::{Action, Cursor, Job, OnGap, Origin, Step, Transfer};
use rowferry_proto::v1;
use rowferry_proto::v1::browse_connection_request::Described;

use super::ad_hoc;
use crate::dispatcher::DispatcherHandle;
use crate::dispatcher::ad_hoc::{AdHocRequest, AdHocResult};
use crate::receipt;
use crate::run::{Duty, Phase, Run, Task};
use crate::steps::ad_hoc_step;

const MOST_PREVIEW_ROWS: u32 = 10_000;

/// Says what each step would do, with an entry for each of its agents and tables.
pub(crate) async fn plan(
    handle: &DispatcherHandle,
    request: v1::PlanJobRequest,
) -> Result<v1::PlanJobResponse> {
    let AdHocResult { run, job, mut reports } = ad_hoc::run(handle, AdHocRequest::Plan(request)).await?;
    let mut steps = Vec::new();
    for (index, task) in run.tasks.iter().enumerate() {
        let plans = match reports.remove(&index) {
            Some(report) => report.plans,
            // A task that has not succeeded still gets an entry, which shows why.
            None => vec![v1::StepPlan::default()],
        };
        steps.extend(plans.into_iter().map(|plan| complete_plan(plan, &job, task)));
    }
    let fresh_within = job.fresh_within.and_then(|limit| limit.try_into().ok());
    Ok(v1::PlanJobResponse { job: run.outline.job, steps, fresh_within })
}

/// Adds what only the coordinator knows to the plan that an agent has reported.
fn complete_plan(mut plan: v1::StepPlan, job: &Job, task: &Task) -> v1::StepPlan {
    let step = &job.steps[task.step];
    let mut notes = task.notes.clone();
    let error = match (task.phase, &task.error) {
        (Phase::Missing, Some(_)) => {
            notes.push("the agent is offline".into());
            None
        }
        (Phase::Skipped, None) => {
            Some(fault!(Refused, "its input could not be planned").with_hint("see above"))
        }
        (_, error) => error.clone(),
    };
    if plan.table.is_empty() {
        plan.table = task.table.clone().unwrap_or_default();
    }
    // A diff has no history to lose, and so no `on_gap`.
    if step.cursor_on(&task.agent) != Some(&Cursor::Diff) {
        plan.options.extend(safety_option(step));
    }
    plan.options.extend(site_option(step, &task.agent));
    v1::StepPlan {
        name: task.name.clone(),
        kind: receipt::step_kind(task.kind).into(),
        agent: task.host(),
        connection: step.action.connection().unwrap_or_default().into(),
        notes,
        changes: step.has_changes,
        inputs: step.inputs.iter().map(|input| job.steps[input.step].name.clone()).collect(),
        delta: !step.cursors.is_empty(),
        error: error.map(Into::into),
        ..plan
    }
}

/// Describes a step's `on_gap` or `per_batch`. They decide whether its result stays correct, so a plan shows them
/// beside the file options.
fn safety_option(step: &Step) -> Option<v1::PlannedOption> {
    let option = |name: &str, value: &str, origin: &str| {
        Some(v1::PlannedOption { name: name.into(), value: value.into(), origin: origin.into() })
    };
    match &step.action {
        Action::Transfer(transfer) if transfer.on_gap == OnGap::Reload => option("on_gap", "reload", "step"),
        Action::Transfer(transfer) if transfer.cursor.is_some() => option("on_gap", "stop", "default"),
        Action::Map(_) if step.per_batch => option("per_batch", "true", "step"),
        _ => None,
    }
}

/// Describes a load's `route`, or names the entries of a transfer's `overrides` that apply to the agent.
fn site_option(step: &Step, agent: &AgentName) -> Option<v1::PlannedOption> {
    let overrides: Vec<_> = step.overrides_for(agent).map(|entry| entry.agents.to_string()).collect();
    let (name, value) = match &step.per_agent.route {
        Some(route) => ("route", route.to_string()),
        None if overrides.is_empty() => return None,
        None => ("overrides", overrides.join(", ")),
    };
    Some(v1::PlannedOption { name: name.into(), value, origin: "step".into() })
}

/// Gives a step's first rows. With `withholds`, a trace leaves out what a transfer's script overwrites or drops.
pub(crate) async fn preview(
    handle: &DispatcherHandle,
    request: v1::PreviewStepRequest,
    withholds: bool,
) -> Result<v1::PreviewStepResponse> {
    if request.rows > MOST_PREVIEW_ROWS {
        return Err(fault!(BadUsage, "a preview has up to {MOST_PREVIEW_ROWS} rows")
            .with_hint("load a file for more"));
    }
    let AdHocResult { run, mut reports, .. } =
        ad_hoc::run(handle, AdHocRequest::Preview { request, withholds }).await?;
    check_last_task_succeeded(&run)?;
    Ok(v1::PreviewStepResponse {
        notes: run.tasks.iter().flat_map(|task| task.notes.clone()).collect(),
        sample: reports.pop_last().and_then(|(_, report)| report.sample),
    })
}

/// Fails with the first fault that has kept the last task from succeeding. An agent that was left out is blamed only if
/// nothing else has failed.
fn check_last_task_succeeded(run: &Run) -> Result<()> {
    if run.tasks.last().is_none_or(|last| last.phase == Phase::Succeeded) {
        return Ok(());
    }
    let errors = run.tasks.iter().filter_map(|task| Some((task, task.error.as_ref()?)));
    match errors.min_by_key(|(task, _)| task.phase == Phase::Missing) {
        Some((task, fault)) => Err(task.locate(fault.clone())),
        None => Ok(()),
    }
}

/// Lists the tables or files of a connection on an agent, or the columns of one of them.
pub(crate) async fn browse(
    handle: &DispatcherHandle,
    request: v1::BrowseConnectionRequest,
) -> Result<v1::BrowseConnectionResponse> {
    let agent = if request.agent.is_empty() { AgentName::local() } else { request.agent.parse()? };
    check_agent_exists(handle, &agent).await?;
    let (duty, origin) = match request.described {
        None if request.try_write => (Duty::Probe, Origin::Tables(Vec::new())),
        None => (Duty::Browse, Origin::Tables(Vec::new())),
        Some(Described::Table(table)) => (Duty::Plan, Origin::Table(table)),
        Some(Described::File(file)) => (Duty::Plan, Origin::Files(file)),
    };
    let step = ad_hoc_step("browse", &agent, Transfer::whole(&request.connection, origin));
    let job = Job { project: request.project, steps: vec![step], ..Job::default() };
    let AdHocResult { run, mut reports, .. } =
        ad_hoc::run(handle, AdHocRequest::EachStep { duty, job }).await?;
    if let Some(fault) = run.tasks.into_iter().find_map(|task| task.error) {
        return Err(fault);
    }
    let v1::LeaseReport { names, mut plans, .. } = reports.remove(&0).unwrap_or_default();
    let name_and_type = |column: v1::PlannedColumn| v1::PlannedColumn {
        name: column.name,
        r#type: column.r#type,
        ..Default::default()
    };
    let columns = plans.pop().unwrap_or_default().columns.into_iter().map(name_and_type).collect();
    Ok(v1::BrowseConnectionResponse { names, columns })
}

async fn check_agent_exists(handle: &DispatcherHandle, agent: &AgentName) -> Result<()> {
    let agents = handle.with(|dispatcher| dispatcher.sessions.list_agents(&dispatcher.store)).await?;
    if agents.iter().any(|known| known.name == agent.as_str()) {
        return Ok(());
    }
    Err(fault!(NotFound, "there is no agent `{agent}`")
        .with_hint(suggest(agent.as_str(), agents.iter().map(|known| &known.name))))
}
