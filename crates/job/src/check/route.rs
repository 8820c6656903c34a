//! Checks a load's `route`, and makes the map that divides the load's input among its agents.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, check_name};
use rowferry_data::changes;

use super::keys::only_if;
use crate::syntax::{Shorthand, StepEntry};
use crate::yaml::{Checked, at};
use crate::{Action, Agents, Map, PerAgent, Policy, Route, Routing, Step};

/// Checks the `route` of a load that runs on `agents`. `has_changes` says that its rows come from a database's log.
pub(super) fn check_route(entry: &StepEntry, agents: &Agents, has_changes: bool) -> Checked<Option<Route>> {
    let Some(route) = &entry.route else { return Ok(None) };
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
        !(has_changes && changes::COLUMNS.contains(&column.as_str())),
        "a journal's change columns do not say whose a row is",
        "name a column of the table",
    )?;
    if let Some(label) = &label {
        at(route, check_name("label", label))?;
    }
    Ok(Some(Route { column: column.clone(), label, agents: agents.clone(), value: None }))
}

/// Makes the map that goes before a load, and lets the load read it. The map will be the step with this `index`.
pub(super) fn map_before(load: &mut Step, route: Route, index: usize) -> Step {
    let routing = Routing { column: route.column.clone(), values: BTreeMap::new() };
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
