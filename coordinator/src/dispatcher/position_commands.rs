//! Changes positions by hand: `reset`, and `set-x`, which sets the buffer X that a script keeps between runs.
//! Each command has a check that runs first. The change itself is made while no run of the job can start.
//!
//! A *position* is how far a step has read. A *journal* is a transfer that reads a database's change log.

use rowferry_core::{Position, Result, fault, suggest};
use rowferry_job::{Job, Step, StepKind};
use rowferry_proto::v1;

use super::engine::Dispatcher;
use super::view::StateView;
use super::{holds, journals, kept_copies, placement, position_list, reset, sites};
use crate::run::StoredPosition;
use crate::store::ResetChanges;

/// Refuses a reset that makes no sense. Returns the journals that it would make start anew.
pub(crate) fn check_reset(
    view: StateView<'_>,
    job: &Job,
    request: &v1::ResetJobRequest,
) -> Result<Vec<Step>> {
    holds::check_can_hold_site(view, job, request.agent.parse().ok().as_ref())?;
    let plan = reset::plan(view, job, request)?;
    let mut journals = journals::journal_steps(view, job)?;
    journals
        .retain(|journal| journal.agent.one().is_some_and(|agent| plan.starts_anew(&journal.name, agent)));
    Ok(journals)
}

/// Stores the reset, and reports the positions that remain and the waiting rows that were dropped.
pub(crate) fn reset(
    dispatcher: &mut Dispatcher,
    job: &Job,
    request: &v1::ResetJobRequest,
) -> Result<v1::ResetJobResponse> {
    let site = request.agent.parse().ok();
    let superseded = holds::settle_site(dispatcher, &job.name, site.as_ref())?;
    let plan = reset::plan(dispatcher.view(), job, request)?;
    dispatcher.store.reset(&job.name, &plan.changes, superseded.as_ref())?;
    kept_copies::remove_forgotten(dispatcher, &job.name, &plan.changes.forget);
    let v1::ResetJobRequest { step, agent, table, .. } = request;
    tracing::info!(job = job.name, step, agent, table, "positions of job `{}` were reset", job.name);
    sites::note_reset(dispatcher, &job.name, site.as_ref())?;
    dispatcher.sweep_queue.request_all();
    Ok(v1::ResetJobResponse {
        positions: position_list::list(dispatcher.view(), job)?,
        dropped_batches: plan.changes.drop.len() as u64,
        dropped_rows: plan.dropped_rows,
        notes: plan.warnings,
    })
}

/// Stores the request's X, and lists the job's positions.
pub(crate) fn set_buffer(
    dispatcher: &mut Dispatcher,
    job: &Job,
    request: &v1::SetBufferRequest,
) -> Result<Vec<v1::CursorPosition>> {
    let stored = position_with_buffer(dispatcher.view(), job, request)?;
    holds::check_settled(&dispatcher.store, &job.name)?;
    dispatcher.store.reset(
        &job.name,
        &ResetChanges { set: vec![stored], ..ResetChanges::default() },
        None,
    )?;
    tracing::info!(job = job.name, step = request.step, "X was set in job `{}`", job.name);
    position_list::list(dispatcher.view(), job)
}

/// Gives the position as it would be with the request's X, or refuses a request that makes no sense.
pub(crate) fn position_with_buffer(
    view: StateView<'_>,
    job: &Job,
    request: &v1::SetBufferRequest,
) -> Result<StoredPosition> {
    let steps_with_x = || job.steps.iter().filter(|step| step.keeps_x());
    let Some(step) = steps_with_x().find(|step| step.name == request.step) else {
        return Err(fault!(NotFound, "the job has no step `{}` whose script uses X", request.step)
            .with_hint(suggest(&request.step, steps_with_x().map(|step| &step.name))));
    };
    let mut placements = placement::placements(view, job)?;
    placements.retain(|placed| {
        placed.step.name == step.name && (request.agent.is_empty() || request.agent == placed.agent.as_str())
    });
    let [placed] = &placements[..] else {
        return Err(fault!(NotFound, "`{}` runs on `{}`", step.name, step.agent)
            .with_hint("name one such agent with --agent"));
    };
    let now = view.now();
    let mut stored = match view.store.position(&job.name, &step.name, &placed.agent)? {
        Some(stored) => StoredPosition { updated: now, ..stored },
        None => StoredPosition::set_by_hand(&step.name, &placed.agent, Position::default(), now),
    };
    let table = (!request.table.is_empty()).then_some(request.table.as_str());
    check_table(step, &stored.position, table)?;

    let position = stored.position.for_table_mut(table);
    position.x = Some(rowferry_script::x_from_json(&request.x)?);
    // A load keeps its X in the target's ledger of committed loads, and that copy would otherwise take precedence over
    // this X.
    position.overrides = step.action.kind() == StepKind::Load;
    Ok(stored)
}

/// A step with several tables has an X for each. Any name will do until the position knows its tables.
fn check_table(step: &Step, position: &Position, table: Option<&str>) -> Result<()> {
    let name = &step.name;
    match table {
        None if step.has_tables => {
            Err(fault!(BadUsage, "step `{name}` has an X for each table").with_hint("name one with --table"))
        }
        Some(_) if !step.has_tables => {
            Err(fault!(BadUsage, "step `{name}` has only one table").with_hint("leave out --table"))
        }
        Some(table) if !position.tables.is_empty() && !position.tables.contains_key(table) => {
            Err(fault!(NotFound, "the step has no table `{table}`")
                .with_hint(suggest(table, position.tables.keys())))
        }
        _ => Ok(()),
    }
}
