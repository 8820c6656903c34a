//! What the coordinator derives from a step of a checked job.

use std::time::Duration;

use rowferry_core::AgentName;
use rowferry_job::{Action, Agents, Cursor, Fingerprint, Policy, Step, Transfer};

/// In the name of a target, this stands between the table and the route.
const BEFORE_ROUTE: &str = " where ";

/// How a transfer that reads only new rows finds them: by a column, by file names, or in a change log.
pub(crate) fn cursor(step: &Step) -> Option<&Cursor> {
    match &step.action {
        Action::Transfer(transfer) => transfer.cursor.as_ref(),
        Action::Map(_) | Action::Load(_) => None,
    }
}

/// The keys of the job on which a step's position (how far it has read) depends, or `None` if the step has no position.
/// They are empty for a step that only keeps its script's buffer X.
pub(crate) fn fingerprint(step: &Step) -> Option<Fingerprint> {
    if let Action::Transfer(transfer) = &step.action
        && let Some(mut keys) = transfer.fingerprint()
    {
        keys.insert("agent".into(), step.agent.one().map_or("a pattern", |name| name.as_str()).into());
        return Some(keys);
    }
    step.keeps_x().then(Fingerprint::new)
}

/// Identifies a load's target among those of one agent, as `connection/table`. With `route`, a target that is to hold
/// other rows counts as another target.
pub(crate) fn target(step: &Step) -> String {
    let connection = step.action.connection().unwrap_or_default();
    let table = step.action.table().unwrap_or_default();
    match &step.per_agent.route {
        Some(route) => format!("{connection}/{table}{BEFORE_ROUTE}{route}"),
        None => format!("{connection}/{table}"),
    }
}

/// Identifies a load's target among those of all agents, as `agent/connection/table`.
pub(crate) fn placed_target(step: &Step, agent: &AgentName) -> String {
    format!("{agent}/{}", target(step))
}

/// Splits the name of a target into its table, and its route if it has one.
pub(crate) fn split_route(target: &str) -> (&str, Option<&str>) {
    match target.rsplit_once(BEFORE_ROUTE) {
        Some((table, route)) => (table, Some(route)),
        None => (target, None),
    }
}

/// Whether two targets are the same table, which is to hold other rows.
pub(crate) fn differ_in_route(one: &str, other: &str) -> bool {
    one != other && split_route(one).0 == split_route(other).0
}

/// Makes a step that is in no job, so that an agent can be asked to do something with a connection.
pub(crate) fn ad_hoc_step(name: &str, agent: &AgentName, transfer: Transfer) -> Step {
    Step {
        name: name.into(),
        description: String::new(),
        owner: String::new(),
        administrator: String::new(),
        agent: Agents::One(agent.clone()),
        pool: None,
        inputs: Vec::new(),
        needs: Vec::new(),
        cursors: Vec::new(),
        moves_with: Vec::new(),
        has_tables: false,
        has_changes: false,
        per_batch: false,
        policy: Policy { timeout: Duration::from_secs(30), ..Policy::default() },
        action: Action::Transfer(transfer),
        per_agent: Default::default(),
    }
}
