//! Lays out the tasks of ad-hoc runs: plans, previews, comparisons and questions to agents. Such a run is never stored,
//! and does not change how far any transfer has read.
//!
//! A task's *duty* is what it does with its step. `members` has the agents of each step that runs on a pattern of
//! agents.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{AgentName, RunId};
use rowferry_job::{Action, Job, Map, StepKind, VerifyChain};

use super::duty::Duty;
use super::records::Batch;
use super::spread::{Members, spread_over_agents};
use super::task::{Task, TaskInput};
use crate::time::Timestamp;

/// A comparison has this many tasks, which take turns between the source's agent and the target's.
pub(crate) const COMPARISON_TASKS: usize = 4;

/// One source and one target that `verify` compares.
pub(crate) struct ComparisonPair {
    /// The index of the load in the job.
    pub load: usize,
    /// The way from the transfer to that load.
    pub trail: VerifyChain,
    pub source: AgentName,
    pub target: AgentName,
}

/// What a preview shows.
pub(crate) struct Preview<'a> {
    /// The index of the step in the job.
    pub step: usize,
    /// Which of the step's several tables it shows. An empty name means the first.
    pub table: &'a str,
    pub rows: u64,
    /// This is `Sample` or `Trace`.
    pub duty: Duty,
}

/// Tasks that do the same for every step of the job, without rows.
pub(crate) fn task_for_each_step(job: &Job, members: &Members, duty: &Duty, run: &RunId) -> Vec<Task> {
    let tasks = (0..job.steps.len()).map(|step| ad_hoc_task(job, step, run, duty.clone(), Some(0)));
    spread_over_agents(&Vec::from_iter(tasks), members)
}

/// The task with which an agent watches the source of one transfer, for up to `length`.
pub(crate) fn watch_task(job: &Job, step: usize, agent: &AgentName, length: Duration) -> Task {
    let mut task = Task::new_best_effort(step, &job.steps[step]);
    task.agent = agent.clone();
    task.duty = Duty::Watch;
    task.stage = 0;
    task.needs.clear();
    task.cursors.clear();
    task.policy.wait = Duration::ZERO;
    task.policy.timeout = length + Duration::from_mins(1);
    task
}

/// Tasks that give the first rows of one step. That step's task is the last.
pub(crate) fn preview_tasks(job: &Job, members: &Members, preview: &Preview<'_>, run: &RunId) -> Vec<Task> {
    let limits = row_limits(job, preview);
    let task_of_step = |step: usize| limits.keys().position(|other| *other == step);
    let mut tasks = Vec::new();
    for (&step, &limit) in &limits {
        let needs: Vec<usize> =
            job.steps[step].inputs.iter().filter_map(|input| task_of_step(input.step)).collect();
        let duty = if step == preview.step { preview.duty.clone() } else { Duty::Step };
        tasks.push(Task {
            inputs: needs.iter().map(|need| TaskInput::Stage(*need)).collect(),
            needs,
            only: job.steps[preview.step].has_tables.then(|| preview.table.into()),
            ..ad_hoc_task(job, step, run, duty, limit)
        });
    }
    spread_over_agents(&tasks, members)
}

/// The steps that a preview must run, each with the number of rows that it must give, or `None` for all.
fn row_limits(job: &Job, preview: &Preview<'_>) -> BTreeMap<usize, Option<u64>> {
    let mut limits = BTreeMap::from([(preview.step, Some(preview.rows))]);
    for index in (0..=preview.step).rev() {
        let step = &job.steps[index];
        // The sample of a load shows its target's rows, and needs no input.
        if step.action.kind() == StepKind::Load && preview.duty != Duty::Trace {
            continue;
        }
        let Some(&limit) = limits.get(&index) else { continue };
        // A step that gives one row for each input row needs no more rows than it gives.
        let keeps_every_row = step.policy.reject == 0
            && matches!(step.action, Action::Map(Map::Shape { filter: None, .. }) | Action::Load(_));
        let needed = if keeps_every_row { limit } else { None };
        for input in &step.inputs {
            // A work table that two steps read is made whole.
            limits.entry(input.step).and_modify(|limit| *limit = None).or_insert(needed);
        }
    }
    limits
}

/// The tasks that compare each pair's target with its source. Within a pair, each task reads the two before it.
pub(crate) fn comparison_tasks(
    job: &Job,
    pairs: &[ComparisonPair],
    run: &RunId,
    now: Timestamp,
) -> Vec<Task> {
    let mut tasks = Vec::new();
    for pair in pairs {
        let first = tasks.len();
        for stage in 0..COMPARISON_TASKS {
            let is_at_source = stage % 2 == 0;
            let step = if is_at_source { pair.trail.transfer } else { pair.load };
            let duty = if stage == COMPARISON_TASKS - 1 { Duty::Judge } else { Duty::Verify };
            let mut task = ad_hoc_task(job, step, run, duty, None);
            task.agent = if is_at_source { pair.source.clone() } else { pair.target.clone() };
            task.stage = tasks.len();
            task.needs = Vec::from_iter(first + stage.saturating_sub(2)..first + stage);
            task.inputs = task.needs.iter().map(|need| TaskInput::Stage(*need)).collect();
            task.policy.reject = if pair.trail.rejects { u64::MAX } else { 0 };
            if let Some(batch) = &mut task.batch {
                // Repairs have their own entry in the target's ledger of committed loads. Its batch numbers only need
                // to grow, so the time serves.
                batch.number = now.0.unsigned_abs();
            }
            tasks.push(task);
        }
    }
    tasks
}

/// A task that waits only for the step's inputs, and not for its `after`. A load gets a made-up batch.
fn ad_hoc_task(job: &Job, step: usize, run: &RunId, duty: Duty, limit: Option<u64>) -> Task {
    let mut task = Task::new_best_effort(step, &job.steps[step]);
    if task.kind == StepKind::Load {
        task.batch = Some(Batch { run: run.clone(), generation: String::new(), number: 1 });
    }
    let needs = job.steps[step].inputs.iter().map(|input| input.step).collect();
    Task { duty, limit, needs, cursors: Vec::new(), ..task }
}
