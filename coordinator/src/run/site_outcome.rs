//! Says how a run has gone for each *site*, which is an agent with a transfer, or one of a load's pattern of agents.
//!
//! For an independent site that is known as soon as its own tasks have ended. Any other site's rows arrive only if the
//! whole run succeeds.

use std::collections::BTreeSet;

use rowferry_core::{AgentName, Fault};
use rowferry_job::StepKind;

use super::board::Board;
use super::duty::Duty;
use super::phase::Phase;
use super::state::RunState;
use super::task::Task;
use crate::time::Timestamp;

pub(crate) struct SiteOutcome {
    pub agent: AgentName,
    pub result: SiteResult,
}

pub(crate) enum SiteResult {
    /// All the rows that the source had at this time have been loaded.
    Loaded { read_at: Timestamp },
    /// The site has failed by itself, and the run has gone on without it.
    LeftOut(Fault),
    /// The run as a whole, or a load that all sites share, has failed.
    HeldUp(Fault),
}

/// The agents whose last open task the present event has ended.
pub(super) fn released_agents(board: &Board) -> Vec<AgentName> {
    let mut released = BTreeSet::new();
    for (index, earlier) in &board.before {
        let agent = &board.task(*index).agent;
        if !earlier.has_ended() && board.agents.get(agent).is_some_and(|counts| counts.open == 0) {
            released.insert(agent);
        }
    }
    released.into_iter().cloned().collect()
}

/// The outcomes that have become known: those of the `released` agents that are independent, and at the end of the run
/// those of all others.
pub(super) fn outcomes(board: &Board, released: &[AgentName], has_just_ended: bool) -> Vec<SiteOutcome> {
    let site_tasks = |agent: &AgentName| -> Vec<&Task> {
        let indexes = board.agents.get(agent).into_iter().flat_map(|counts| &counts.tasks);
        indexes.map(|index| board.task(*index)).filter(|task| task.is_site_work()).collect()
    };
    let is_independent = |tasks: &[&Task]| tasks.iter().all(|task| task.is_independent);
    let mut outcomes = Vec::new();
    for agent in released {
        let tasks = site_tasks(agent);
        if is_independent(&tasks) {
            let result = result_of_site(board, &tasks, shared_fault(board, &tasks));
            outcomes.extend(result.map(|result| SiteOutcome { agent: agent.clone(), result }));
        }
    }
    if has_just_ended && board.run.outline.state != RunState::Cancelled {
        let failed = board.run.tasks.iter().filter(|task| task.blocks_later_steps() && !task.is_round());
        let fault = failed.filter(|task| task.duty != Duty::Release).find_map(located_error);
        for agent in board.agents.keys() {
            let tasks = site_tasks(agent);
            if !is_independent(&tasks) {
                let result = result_of_site(board, &tasks, fault.clone());
                outcomes.extend(result.map(|result| SiteOutcome { agent: agent.clone(), result }));
            }
        }
    }
    outcomes
}

fn located_error(task: &Task) -> Option<Fault> {
    Some(task.error.clone()?.within(format_args!("step `{}`", task.name)))
}

/// The fault of the central step for which one of a site's tasks was skipped.
fn shared_fault(board: &Board, tasks: &[&Task]) -> Option<Fault> {
    let skipped = tasks.iter().find(|task| task.phase == Phase::Skipped)?;
    let load = skipped.share.as_ref().map(|share| share.load);
    load.iter().chain(&skipped.needs).find_map(|index| located_error(board.task(*index)))
}

/// Judges a site by its tasks. A site that was only busy, offline or cancelled has no result.
fn result_of_site(board: &Board, tasks: &[&Task], shared_fault: Option<Fault>) -> Option<SiteResult> {
    let has_failed = |task: &&&Task| matches!(task.phase, Phase::Failed | Phase::Unknown);
    if let Some(failed) = tasks.iter().find(has_failed)
        && let Some(fault) = located_error(failed)
    {
        return Some(if failed.is_optional() {
            SiteResult::LeftOut(fault)
        } else {
            SiteResult::HeldUp(fault)
        });
    }
    if tasks.is_empty() || tasks.iter().any(|task| matches!(task.phase, Phase::Missing | Phase::Cancelled)) {
        return None;
    }
    if let Some(fault) = shared_fault {
        return Some(SiteResult::HeldUp(fault));
    }
    if !tasks.iter().all(|task| task.phase == Phase::Succeeded) {
        return None;
    }
    let transfers = tasks.iter().filter(|task| task.kind == StepKind::Transfer);
    let read_at = transfers.filter_map(|task| task.started).min().unwrap_or(board.run.outline.started);
    Some(SiteResult::Loaded { read_at })
}
