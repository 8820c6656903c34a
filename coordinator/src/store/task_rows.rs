//! The part of the third migration that SQL cannot do. Before it, a run was one JSON value with all its tasks, and each
//! task listed every single task that it needed. After it, each task is a row and refers to *stages*, which are the
//! tasks that do the same on all agents of a pattern.

use rowferry_core::Result;
use rowferry_job::StepKind;
use serde_json::{Value, json};

use super::connection::Store;
use super::database::{from_json, storage_fault};
use crate::run::{Phase, Run, RunOutline, Task};

/// Rewrites the runs one by one, since a single run of a large fleet has megabytes.
pub(super) fn split_runs(store: &Store) -> Result<()> {
    const NEXT: &str = "SELECT sequence, record FROM runs WHERE sequence > ?1 ORDER BY sequence LIMIT 1";
    let mut last = 0;
    while let Some((sequence, record)) = store.one::<(i64, String)>(NEXT, [last])? {
        let run = convert(from_json(&record)?)?;
        store.update_outline(&run.outline)?;
        store.save_tasks(&run, 0..run.tasks.len())?;
        last = sequence;
    }
    Ok(())
}

fn convert(mut record: Value) -> Result<Run> {
    let old_tasks: Vec<Value> = serde_json::from_value(record["tasks"].take()).map_err(storage_fault)?;
    let stages = stages_of_tasks(&old_tasks);
    let mut tasks = Vec::new();
    for index in 0..old_tasks.len() {
        let task = convert_task(&old_tasks, index, &stages);
        tasks.push(serde_json::from_value::<Task>(task).map_err(storage_fault)?);
    }
    let outline: RunOutline = serde_json::from_value(record).map_err(storage_fault)?;
    let mut run = Run { outline, tasks };
    // A site's failure used to keep all positions from moving. A retry would now take them for moved, and load the other
    // sites' rows without moving them.
    let has_held_positions =
        |task: &Task| task.phase == Phase::Failed && task.is_optional() && !task.moves_with.is_empty();
    run.outline.superseded |=
        run.tasks.iter().any(|task| task.kind == StepKind::Transfer && has_held_positions(task));
    if run.outline.ended.is_some() {
        run.outline.totals = run.totals();
    }
    Ok(run)
}

/// For each task, the index of the first task of its stage. The copies of one task for a pattern stand together.
fn stages_of_tasks(tasks: &[Value]) -> Vec<usize> {
    let mut stages: Vec<usize> = Vec::new();
    for (index, task) in tasks.iter().enumerate() {
        let is_copy = |first: &usize| {
            let first = &tasks[*first];
            task["is_member"] == true
                && ["step", "duty", "inputs"].iter().all(|field| task[field] == first[field])
                && task["batch"]["run"] == first["batch"]["run"]
        };
        stages.push(stages.last().copied().filter(is_copy).unwrap_or(index));
    }
    stages
}

fn indexes(list: &Value) -> Vec<usize> {
    serde_json::from_value(list.clone()).unwrap_or_default()
}

fn convert_task(tasks: &[Value], index: usize, stages: &[usize]) -> Value {
    let as_stages = |indexes: &[usize]| {
        let mut of_tasks: Vec<usize> =
            indexes.iter().filter_map(|index| stages.get(*index).copied()).collect();
        of_tasks.dedup();
        of_tasks
    };
    let mut task = tasks[index].clone();
    let is_own_load = |other: &Value| other["step"] == tasks[index]["step"] && other["kind"] == "load";
    // A load needed the one task that loads its own agent's batch before.
    let (mut follows, needs): (Vec<usize>, Vec<usize>) =
        indexes(&task["needs"]).into_iter().partition(|need| tasks.get(*need).is_some_and(is_own_load));
    if task["duty"] == "discard" {
        let is_loader = |other: &Value| {
            let is_same_agent = other["is_member"] == false || other["agent"] == task["agent"];
            is_own_load(other) && other["duty"] == "step" && is_same_agent
        };
        follows.extend(tasks.iter().position(is_loader));
    }
    task["stage"] = json!(stages[index]);
    task["follows"] = json!(follows);
    task["needs"] = json!(as_stages(&needs));
    for field in ["cursors", "moves_with"] {
        task[field] = json!(as_stages(&indexes(&task[field])));
    }
    for input in task["inputs"].as_array_mut().into_iter().flatten() {
        if let Some(stage) = as_stages(&indexes(&input["tasks"])).first() {
            *input = json!({ "stage": stage });
        }
    }
    task
}
