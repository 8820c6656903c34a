//! Chooses the agent for an attempt at a step that names a pool. A *pool* is a pattern of agents, any one of which may
//! run the step.

use rowferry_core::AgentName;
use rowferry_job::Agents;

use super::board::Board;
use super::event::World;
use super::phase::Phase;
use super::task::Task;

/// Gives a copy of one of the board's tasks the least busy agent of its pool, if it has a pool and an attempt is due.
/// Returns whether the task counts as having an agent online. A pool's task that is still pausing between attempts
/// does, since it needs no agent yet.
pub(super) fn choose_agent(task: &mut Task, board: &Board, world: &World<'_>) -> bool {
    let roster = world.roster;
    let (Some(pool), Phase::Waiting { until }) = (&task.pool, task.phase) else {
        return roster.online.contains(&task.agent);
    };
    if world.now < until {
        return true;
    }
    let members = pool.parse::<Agents>().map(|pool| pool.among(&roster.online)).unwrap_or_default();
    let available = members.into_iter().filter(|agent| roster.takes_steps(agent));
    let leases = |agent: &AgentName| {
        board.agents.get(agent).map_or(0, |counts| counts.leases) + (world.other_leases)(agent)
    };
    // Among equally busy agents, the one that has just failed comes last.
    let Some(chosen) = available.min_by_key(|agent| (leases(agent), *agent == task.agent)) else {
        return false;
    };
    task.agent = chosen;
    true
}
