//! Works out on which agents a job's steps run, and what each of those agents is to do.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Labels, Result, fault};
use rowferry_job::{Action, Job, Map, Route, Step, StepKind};
use rowferry_proto::v1;

use super::view::StateView;
use crate::run::{Duty, Members, Task};
use crate::settings::Placement;
use crate::steps;

/// One step on one of its agents.
pub(super) struct PlacedStep<'a> {
    pub step: &'a Step,
    pub agent: AgentName,
    /// A load's target for this agent, as `agent/connection/table`.
    pub target: String,
}

impl<'a> PlacedStep<'a> {
    pub(super) fn new(step: &'a Step, agent: AgentName, labels: &Labels) -> Self {
        // An agent that lacks a label has no target of its own, and its load says so.
        let varies = step.varies_by_agent() && step.action.kind() == StepKind::Load;
        let finished = if varies { step.clone().on_agent(&agent, labels).ok() } else { None };
        Self { target: steps::placed_target(finished.as_ref().unwrap_or(step), &agent), step, agent }
    }
}

/// Moves the job's steps to the agent `local`, if this coordinator runs everything there.
pub(super) fn place(placement: Placement, mut job: Job) -> Job {
    if placement == Placement::AllLocal {
        for step in &mut job.steps {
            step.make_local();
        }
    }
    job
}

/// Gives a step as one of its agents runs it, with its overrides and its `${agent...}` filled in. It fails if the agent
/// lacks a label that the step needs.
pub(super) fn step_on(view: StateView<'_>, mut step: Step, agent: &AgentName) -> Result<Step> {
    if !step.varies_by_agent() {
        return Ok(step);
    }
    if let Action::Map(Map::Route(routing)) = &mut step.action
        && let Some(route) = &step.per_agent.route
    {
        routing.values = route_values(view, route)?;
    }
    step.on_agent(agent, &view.store.labels(agent)?)
}

/// Gives a task of a new run the table, the target and the keys of its position that its own agent has. If the agent
/// lacks a label, the task fails when it is assigned.
pub(super) fn finish_task(view: StateView<'_>, job: &Job, task: &mut Task) {
    let step = &job.steps[task.step];
    if step.varies_by_agent()
        && task.kind != StepKind::Map
        && matches!(task.duty, Duty::Step | Duty::Drain { .. } | Duty::Discard)
        && let Ok(finished) = step_on(view, step.clone(), &task.agent)
    {
        task.table = finished.action.table();
        task.target = steps::target(&finished);
        task.fingerprint = steps::fingerprint(&finished);
    }
}

/// Refuses a task whose agent has got other labels since [`finish_task`]. Its rows would count as those of the old ones.
pub(super) fn check_labels_unchanged(view: StateView<'_>, job: &Job, task: &Task) -> Result<()> {
    if !job.steps.get(task.step).is_some_and(Step::varies_by_agent) {
        return Ok(());
    }
    let mut now = task.clone();
    finish_task(view, job, &mut now);
    if now.target != task.target || now.fingerprint != task.fingerprint {
        return Err(fault!(Refused, "the labels of agent `{}` have changed during the run", task.agent)
            .with_hint("start a new run"));
    }
    Ok(())
}

/// Gives the value of each agent's rows. An agent that lacks the label is left out, and its own load says so.
fn route_values(view: StateView<'_>, route: &Route) -> Result<BTreeMap<AgentName, String>> {
    let enrolled: BTreeMap<AgentName, Labels> =
        view.store.agents()?.into_iter().map(|agent| (agent.name, agent.labels)).collect();
    let agents = match view.settings.placement {
        Placement::AllLocal => vec![AgentName::local()],
        Placement::AsWritten => route.agents.among_labelled(&enrolled),
    };
    let mut values = BTreeMap::new();
    for agent in agents {
        if let Ok(value) = route.value_for(&agent, enrolled.get(&agent).unwrap_or(&Labels::new())) {
            values.insert(agent, value);
        }
    }
    Ok(values)
}

/// Tells the reader of a transfer's work tables which `rename` the transfer has now. So an entry that was added after
/// the rows were read applies to them too.
pub(super) fn with_renames(
    job: &Job,
    step: &Step,
    task: &Task,
    mut inputs: Vec<v1::StepInput>,
) -> Vec<v1::StepInput> {
    // A comparison reads messages and not rows, and a cluster reads the stored files as they are.
    let is_comparison = matches!(task.duty, Duty::Verify | Duty::Judge);
    if is_comparison || matches!(step.action, Action::Map(Map::Sql { engine: Some(_), .. })) {
        return inputs;
    }
    for (input, writer) in inputs.iter_mut().zip(&step.inputs) {
        let writer = &job.steps[writer.step];
        // A script comes after `rename`, and may have given an old name to a column of its own.
        if writer.action.script().is_some() {
            continue;
        }
        for part in &mut input.parts {
            let agent = part.agent.as_deref().and_then(|agent| agent.parse().ok());
            // Only an agent of a pattern is named, and only such an agent can have overrides.
            part.rename = writer.renames_on(&agent.unwrap_or_else(AgentName::local)).0;
        }
    }
    inputs
}

/// Lists each step with each of its agents, whether they are online or not.
pub(super) fn placements<'a>(view: StateView<'_>, job: &'a Job) -> Result<Vec<PlacedStep<'a>>> {
    let needs_agents = job.steps.iter().any(|step| step.agent.is_pattern() || step.varies_by_agent());
    let enrolled = if needs_agents { view.store.agents()? } else { Vec::new() };
    let labels: BTreeMap<AgentName, Labels> =
        enrolled.into_iter().map(|agent| (agent.name, agent.labels)).collect();
    let no_labels = Labels::new();
    let mut placements = Vec::new();
    for step in &job.steps {
        let agents = match view.settings.placement {
            Placement::AllLocal => vec![AgentName::local()],
            Placement::AsWritten => step.agent.among_labelled(&labels),
        };
        for agent in agents {
            let labels = labels.get(&agent).unwrap_or(&no_labels);
            placements.push(PlacedStep::new(step, agent, labels));
        }
    }
    Ok(placements)
}

/// Gives the agents of each step that has a pattern, and refuses a pattern that matches none.
pub(super) fn members(view: StateView<'_>, job: &Job) -> Result<Members> {
    let placements = placements(view, job)?;
    let mut members = Members::new();
    for (index, step) in job.steps.iter().enumerate().filter(|(_, step)| step.agent.is_pattern()) {
        let of_step = placements.iter().filter(|placed| placed.step.name == step.name);
        let agents: Vec<AgentName> = of_step.map(|placed| placed.agent.clone()).collect();
        if agents.is_empty() {
            return Err(fault!(NotFound, "step `{}`: no agent matches `{}`", step.name, step.agent)
                .with_hint("see `rowferry agents list`"));
        }
        members.insert(index, agents);
    }
    Ok(members)
}
