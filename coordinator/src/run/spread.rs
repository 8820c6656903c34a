//! Turns stages into tasks. A *stage* starts as one model task, whose references are the indexes of other stages. For a
//! step on a pattern of agents it becomes a task for each agent, and is then known by the index of the first of them.

use std::collections::BTreeMap;

use rowferry_core::AgentName;
use rowferry_job::StepKind;

use super::task::{Task, TaskInput};

/// The agents of each step that has a pattern, by the step's index.
pub(crate) type Members = BTreeMap<usize, Vec<AgentName>>;

/// Makes a copy of a stage's model for each agent of its step.
pub(super) fn copies_for_members(model: &Task, members: &Members) -> Vec<Task> {
    let agents = members.get(&model.step).map_or(std::slice::from_ref(&model.agent), Vec::as_slice);
    agents.iter().map(|agent| Task { agent: agent.clone(), ..model.clone() }).collect()
}

/// Puts the tasks of all stages into one list, and renumbers their references to stages. A reference to a stage without
/// tasks is dropped. Also returns the new number of each stage.
pub(super) fn join_stages(stages: Vec<Vec<Task>>) -> (Vec<Task>, Vec<Option<usize>>) {
    let mut tasks = Vec::new();
    let mut numbers = Vec::new();
    for stage in stages {
        let first = tasks.len();
        numbers.push((!stage.is_empty()).then_some(first));
        tasks.extend(stage.into_iter().map(|task| Task { stage: first, ..task }));
    }
    let renumber = |stages: &[usize]| stages.iter().filter_map(|stage| numbers[*stage]).collect::<Vec<_>>();
    let renumber_inputs = |task: &mut Task| {
        for input in &mut task.inputs {
            if let TaskInput::Stage(stage) = *input {
                *input = numbers[stage].map_or(TaskInput::Stored(Vec::new()), TaskInput::Stage);
            }
        }
    };
    for task in &mut tasks {
        task.needs = renumber(&task.needs);
        task.moves_with = renumber(&task.moves_with);
        task.cursors = if task.kind == StepKind::Load { renumber(&task.cursors) } else { Vec::new() };
        renumber_inputs(task);
        for step in task.gather.iter_mut().flat_map(|gather| &mut gather.steps) {
            renumber_inputs(step);
        }
    }
    (tasks, numbers)
}

/// Makes the tasks of an ad-hoc run, in which each stage simply runs on all its agents.
pub(super) fn spread_over_agents(models: &[Task], members: &Members) -> Vec<Task> {
    join_stages(models.iter().map(|model| copies_for_members(model, members)).collect()).0
}
