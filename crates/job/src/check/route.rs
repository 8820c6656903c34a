//! Checks a load's `route`, and makes the map that divides the load's input among its agents.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, check_name};
use rowferry_data::changes;

use super::keys::only_if;
use crate::syntax::{Shorthand, StepEntry};
use crate::yaml::{Checked, at};
use crate::{Action, Agents, Load, LoadType, Map, PerAgent, Policy, Route, Routing, Step};

/// Checks the `route` of a load that runs on `agents`.
pub(super) fn check_route(entry: &StepEntry, agents: &Agents, action: &Action) -> Checked<Option<Route>> {
    let (Some(route), Action::Load(load)) = (&entry.route, action) else { return Ok(None) };
    only_if(
        &entry.route,
        agents.is_pattern(),
        "`route` divides rows among a pattern of agents, such as `branch-*`",
        "choose one agent's rows with a map's `where`",
    )?;
    let (column, label) = match &route.value {
        Shorthand::Short(column) => (column, None),
        Shorthand::Long(keys) => (&keys.column, keys.label.clone()),
    };
    only_if(
        &entry.route,
        !(load.of_changes && changes::COLUMNS.contains(&column.as_str())),
        "a journal's change columns do not say whose a row is",
        "name a column of the table",
    )?;
    only_if(
        &entry.key,
        !would_keep_moved_rows(load, column),
        &format!(
            "the key lacks `{column}`, so a row whose `{column}` changes would also stay at its old site"
        ),
        "add it to `key`, or remove `key` if the source's primary key has it; \
         rows that move need `type: replace`, a journal or a diff",
    )?;
    if let Some(label) = &label {
        at(route, check_name("label", label))?;
    }
    Ok(Some(Route { column: column.clone(), label, agents: agents.clone(), value: None }))
}

/// Whether the load would keep a row that has moved to another site, for all that the job says. A row cannot move if
/// the route's `column` is part of its key, since it is then another row.
fn would_keep_moved_rows(load: &Load, column: &str) -> bool {
    let feeds_key = |part: &String| match load.columns.get(part) {
        Some(expression) => expression.as_deref() == Some(column),
        None => part.eq_ignore_ascii_case(column),
    };
    let is_sender = load.of_fleet && column == "_agent";
    let can_move = !is_sender && !load.key.iter().any(feeds_key);
    let removes_rows = load.of_changes || load.scd.close_missing || load.transient;
    matches!(load.load_type, LoadType::Upsert | LoadType::Scd) && can_move && !removes_rows
}

/// Makes the map that goes before a load, and lets the load read it. The map will be the step with this `index`.
pub(super) fn map_before(load: &mut Step, route: Route, index: usize) -> Step {
    let needs_source_key =
        matches!(&load.action, Action::Load(action) if would_keep_moved_rows(action, &route.column));
    let routing = Routing { column: route.column.clone(), values: BTreeMap::new(), needs_source_key };
    let map = Step {
        name: format!("{}.route", load.name),
        description: format!("Divides the rows of load `{}` among its agents.", load.name),
        agent: Agents::One(AgentName::local()),
        needs: load.inputs.iter().map(|input| input.step).collect(),
        policy: Policy { retries: load.policy.retries, timeout: load.policy.timeout, ..Policy::default() },
        action: Action::Map(Map::Route(routing)),
        per_agent: PerAgent { route: Some(route), ..PerAgent::default() },
        ..load.clone()
    };
    for input in &mut load.inputs {
        input.step = index;
    }
    load.needs.retain(|need| !map.needs.contains(need));
    load.needs.push(index);
    map
}
