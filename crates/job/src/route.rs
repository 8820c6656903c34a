//! A load's `route`, by which each of its agents gets only its own rows.
//!
//! The check puts a map before such a load, which runs on the coordinator's host. It divides the load's input into
//! *slices*, one for each value of a column, and the work store shows an agent only its own.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use rowferry_core::{AgentName, Labels, Result};
use serde::{Deserialize, Serialize};

use crate::{Agents, agent_values};

/// The key `route` of a load. The map before the load has a copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// This column of the load's input says whose a row is.
    pub column: String,
    /// The column is compared with this label of an agent, or else with its name.
    pub label: Option<String>,
    /// The load runs on these agents.
    pub agents: Agents,
    /// The value of one agent's rows. It is set only in the load as that agent runs it.
    pub value: Option<String>,
}

/// What the map before a load with `route` does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routing {
    pub column: String,
    /// Each agent gets the rows that have this value in the column. The coordinator fills this in for each attempt.
    pub values: BTreeMap<AgentName, String>,
    /// The column must be part of the source's primary key, because the load would keep a row whose value has changed.
    pub needs_source_key: bool,
}

impl Route {
    /// Returns the value that an agent's rows have in the column. It fails if the agent lacks the label.
    pub fn value_for(&self, agent: &AgentName, labels: &Labels) -> Result<String> {
        match &self.label {
            Some(key) => agent_values::label(agent, labels, key).map(Into::into),
            None => Ok(agent.to_string()),
        }
    }
}

/// Says which rows an agent gets. This is part of what identifies a load's target, so its form must stay.
impl Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "{} = {value}", self.column),
            None => write!(f, "{} = ${{agent.{}}}", self.column, self.label.as_deref().unwrap_or("name")),
        }
    }
}
