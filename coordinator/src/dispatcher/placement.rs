//! Works out on which agents a job's steps run.

use rowferry_core::{AgentName, Result, fault};
use rowferry_job::{Job, Step};

use super::view::StateView;
use crate::run::Members;
use crate::settings::Placement;

/// One step on one of its agents.
pub(super) struct PlacedStep<'a> {
    pub step: &'a Step,
    pub agent: AgentName,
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

/// Gives a step as one of its agents runs it.
pub(super) fn step_on(view: StateView<'_>, step: Step, agent: &AgentName) -> Result<Step> {
    view.store.labels(agent)?;
    Ok(step)
}

/// Lists each step with each of its agents, whether they are online or not.
pub(super) fn placements<'a>(view: StateView<'_>, job: &'a Job) -> Result<Vec<PlacedStep<'a>>> {
    let has_pattern = job.steps.iter().any(|step| step.agent.is_pattern());
    let enrolled = if has_pattern { view.store.agents()? } else { Vec::new() };
    let mut placements = Vec::new();
    for step in &job.steps {
        let agents = match view.settings.placement {
            Placement::AllLocal => vec![AgentName::local()],
            Placement::AsWritten => step.agent.among(enrolled.iter().map(|agent| &agent.name)),
        };
        placements.extend(agents.into_iter().map(|agent| PlacedStep { step, agent }));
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
