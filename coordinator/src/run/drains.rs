//! Lays out the stages that load the *backlog*, which is the rows that earlier runs have read and not loaded.
//!
//! The backlog has a *batch* for each run and load. To *drain* it is to load them, in order. The maps between a cursor
//! and a load run again for each earlier run's rows.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{Fault, Result, fault};
use rowferry_job::{Input, Job, Step, StepKind, waits_for};

use super::duty::Duty;
use super::records::BacklogBatch;
use super::roles::{Role, Roles};
use super::task::{Task, TaskInput};

/// The batches that each stage of a load takes, one for each of its agents, by the stage's index.
pub(super) type DrainedBatches<'a> = BTreeMap<usize, Vec<&'a BacklogBatch>>;

/// Adds the stages that drain `backlog`, which is in the order of its runs. `stages` has one for each step of the job.
pub(super) fn add_drains<'a>(
    job: &Job,
    roles: &Roles,
    backlog: &[&'a BacklogBatch],
    stages: &mut Vec<Task>,
) -> Result<DrainedBatches<'a>> {
    let mut drained = DrainedBatches::new();
    let mut drains_by_load: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for same_rows in backlog.chunk_by(|a, b| a.batch.run == b.batch.run && a.appended == b.appended) {
        let mut loads = BTreeMap::<usize, Vec<&BacklogBatch>>::new();
        for batch in same_rows {
            loads.entry(find_load(&job.steps, batch)?).or_default().push(batch);
        }
        let new_stages = add_stages(job, roles, same_rows, &loads.keys().copied().collect(), stages);
        for (load, batches) in loads {
            let Some(&stage) = new_stages.get(&load) else { continue };
            drains_by_load.entry(load).or_default().push(stage);
            drained.insert(stage, batches);
        }
    }
    // A transfer reads more only when the backlog has shrunk below its `max_backlog`. A site that may be skipped holds
    // up nobody, so its backlog has no limit.
    for (load, drains) in
        drains_by_load.into_iter().filter(|(load, _)| !job.steps[*load].policy.skips_missing)
    {
        for &transfer in &job.steps[load].moves_with {
            if let Some(excess) = drains.len().checked_sub(job.steps[transfer].policy.max_backlog as usize) {
                stages[transfer].needs.push(drains[excess]);
            }
        }
    }
    Ok(drained)
}

/// Adds some loads for the rows of one earlier run, with the steps between those rows and them. A step that does not
/// depend on any cursor runs only once, for all. Returns the index of each new stage, by the index of its step.
fn add_stages(
    job: &Job,
    roles: &Roles,
    batches: &[&BacklogBatch],
    loads: &BTreeSet<usize>,
    stages: &mut Vec<Task>,
) -> BTreeMap<usize, usize> {
    let steps = &job.steps;
    let stored_rows = |step: usize| batches.iter().find_map(|batch| batch.parts.get(&steps[step].name));
    // These stages wait neither for the cursors themselves, nor for steps that have no rows from that run.
    let runs_again = |step: usize| {
        let cursors = &steps[step].cursors;
        match steps[step].action.kind() {
            StepKind::Load => loads.contains(&step),
            _ => !cursors.contains(&step) && cursors.iter().all(|cursor| stored_rows(*cursor).is_some()),
        }
    };
    let mut repeated = BTreeSet::new();
    let mut to_visit = Vec::from_iter(loads.iter().copied());
    while let Some(step) = to_visit.pop() {
        if depends_on_cursor(steps, step) && runs_again(step) && repeated.insert(step) {
            to_visit.extend(&steps[step].needs);
        }
    }

    let new_stages: BTreeMap<usize, usize> = repeated.iter().copied().zip(stages.len()..).collect();
    let stage_of_step = |step: usize| {
        if depends_on_cursor(steps, step) { new_stages.get(&step).copied() } else { Some(step) }
    };
    let task_input = |input: &Input| match stored_rows(input.step) {
        Some(parts) => TaskInput::Stored(parts.clone()),
        None => TaskInput::Stage(stage_of_step(input.step).unwrap_or(input.step)),
    };
    let params = batches.first().map(|batch| batch.params.clone()).unwrap_or_default();
    for step in repeated {
        // What a site's load needs only at its own site is added when the stage has become tasks.
        let is_of_own_site =
            |need: &usize| roles.of_step[step] == Role::Site && roles.needs_only_own_site(steps, step, *need);
        let needs = steps[step].needs.iter().copied().filter(|need| !is_of_own_site(need));
        stages.push(Task {
            duty: Duty::Drain { params: params.clone() },
            needs: needs.filter_map(stage_of_step).collect(),
            inputs: steps[step].inputs.iter().map(task_input).collect(),
            cursors: Vec::new(),
            moves_with: Vec::new(),
            ..Task::new(step, &steps[step])
        });
    }
    new_stages
}

/// Whether the step, or any step that it waits for, gets the rows of a cursor.
fn depends_on_cursor(steps: &[Step], step: usize) -> bool {
    waits_for(steps, step).into_iter().chain([step]).any(|need| !steps[need].cursors.is_empty())
}

/// Finds the load for which a batch waits. The same transfers must still feed it.
pub(crate) fn find_load(steps: &[Step], batch: &BacklogBatch) -> Result<usize> {
    let transfers: BTreeSet<&String> = batch.parts.keys().collect();
    let index = steps.iter().position(|step| {
        step.name == batch.load
            && step.action.kind() == StepKind::Load
            && step.agent.is_pattern() == batch.agent.is_some()
            && step.cursors.iter().map(|cursor| &steps[*cursor].name).collect::<BTreeSet<_>>() == transfers
    });
    index.ok_or_else(|| load_is_gone(batch))
}

fn load_is_gone(batch: &BacklogBatch) -> Fault {
    let transfers: Vec<_> = batch.parts.keys().map(|step| format!("`{step}`")).collect();
    fault!(
        Refused,
        "rows from {} wait for load `{}`, which the job no longer has with just these cursors",
        transfers.join(" and "),
        batch.load
    )
    .with_hint("put it back, or give them up with a reset")
}
