//! Tells agents which of their kept copies are of no more use. A *kept copy* has the rows that a diff last sent, and
//! lies on its agent's disk.
//!
//! No command waits for these orders. An agent that misses one lists its copies when it connects, and each run of a
//! diff removes the copies that its position does not name.

use rowferry_core::{AgentName, Result};
use rowferry_job::{Cursor, Step};
use rowferry_proto::v1::session_response::Message;

use super::engine::Dispatcher;
use super::jobs;
use super::view::StateView;
use crate::run::StoredPosition;

/// Has the agents remove the copies that belong to positions which have just been forgotten.
pub(super) fn remove_forgotten(dispatcher: &mut Dispatcher, job: &str, forgotten: &[StoredPosition]) {
    for stored in forgotten.iter().filter(|stored| is_of_diff(stored)) {
        order_removal(dispatcher, &stored.agent, format!("{job}/{}", stored.step));
    }
}

/// Lists the agents that are online and may keep copies for a job, also of a run that has left no position.
pub(super) fn holders(dispatcher: &Dispatcher, job: &str) -> Result<Vec<AgentName>> {
    let steps = jobs::for_deletion(dispatcher.view(), job)?.steps;
    let online = dispatcher.sessions.roster.online.iter();
    let mut holders: Vec<AgentName> =
        online.filter(|agent| steps.iter().any(|step| is_diff_on(step, agent))).cloned().collect();
    for stored in dispatcher.store.positions(job)? {
        if is_of_diff(&stored) && !holders.contains(&stored.agent) {
            holders.push(stored.agent);
        }
    }
    Ok(holders)
}

/// Has an agent that has just connected remove those of its copies, each named `job/step`, whose diff is gone.
pub(super) fn remove_unused(dispatcher: &mut Dispatcher, agent: &AgentName, held: Vec<String>) {
    for name in held {
        let Some((job, step)) = name.split_once('/') else { continue };
        // A copy stays if the state cannot be read, since losing it would cost a whole table on the link.
        if is_in_use(dispatcher.view(), job, step, agent) == Ok(false) {
            order_removal(dispatcher, agent, name);
        }
    }
}

/// Sends the order for `job/step` or for a whole `job`, if the agent is online and knows of copies.
pub(super) fn order_removal(dispatcher: &mut Dispatcher, agent: &AgentName, name: String) {
    if dispatcher.sessions.has_feature(agent, "diff") {
        dispatcher.sessions.send(agent, Message::RemoveCopies(name));
    }
}

/// Whether a diff has a position on this agent, or may be about to get its first.
fn is_in_use(view: StateView<'_>, job: &str, step: &str, agent: &AgentName) -> Result<bool> {
    let has_position = view.store.position(job, step, agent)?.as_ref().is_some_and(is_of_diff);
    Ok(has_position || view.store.active_run(job)?.is_some())
}

fn is_diff_on(step: &Step, agent: &AgentName) -> bool {
    // `rowferry run` takes a step with a pattern of agents to `local`.
    let may_run_there = step.agent.may_include(agent) || agent.is_local() && step.agent.is_pattern();
    may_run_there && step.cursor_on(agent) == Some(&Cursor::Diff)
}

pub(super) fn is_of_diff(stored: &StoredPosition) -> bool {
    stored.fingerprint.get("mode").is_some_and(|mode| mode == "diff")
}
