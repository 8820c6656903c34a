//! The keys that make one step differ from agent to agent, and the *finished* step that one agent runs.
//!
//! Agents get only finished steps, so they need to know nothing of overrides and labels.

use indexmap::IndexMap;
use rowferry_core::{AgentName, Labels, Result};
use rowferry_data::SqlType;
use serde::{Deserialize, Serialize};

use crate::{Action, Agents, Cursor, Origin, Renames, Route, Step, Transfer, agent_values};

/// What makes a step differ between its agents.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerAgent {
    /// All entries that match an agent apply, in this order.
    pub overrides: Vec<Override>,
    /// The step or one of its overrides uses `${agent.name}` or `${agent.LABEL}`.
    pub has_placeholders: bool,
    /// This is set in a load with `route`, and in the map that divides its input.
    pub route: Option<Route>,
}

/// One entry of a transfer's `overrides`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// This is a name or a pattern.
    pub agents: Agents,
    /// The entries of `rename` and `types` are added to the transfer's. The other keys replace the transfer's.
    pub rename: Renames,
    #[serde(serialize_with = "crate::as_text::serialize_values")]
    pub types: IndexMap<String, SqlType>,
    pub table: Option<String>,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
    /// This is the entry's `mode`, if that is `journal` or `diff`.
    #[serde(default)]
    pub cursor: Option<Cursor>,
    #[serde(default)]
    pub key: Option<Vec<String>>,
}

impl Override {
    fn apply(&self, transfer: &mut Transfer) {
        transfer.rename.0.extend(self.rename.0.clone());
        transfer.types.extend(self.types.clone());
        if let Some(table) = &self.table {
            transfer.origin = Origin::Table(table.clone());
        }
        if let Some(columns) = &self.columns {
            transfer.columns.clone_from(columns);
        }
        if self.filter.is_some() {
            transfer.filter.clone_from(&self.filter);
        }
        if self.cursor.is_some() {
            transfer.cursor.clone_from(&self.cursor);
        }
        if let Some(key) = &self.key {
            transfer.key.clone_from(key);
        }
    }
}

impl Step {
    /// Returns whether the step has to be finished for each of its agents.
    pub fn varies_by_agent(&self) -> bool {
        let PerAgent { overrides, has_placeholders, route } = &self.per_agent;
        !overrides.is_empty() || *has_placeholders || route.is_some()
    }

    /// Returns the step as one agent runs it. It fails if the agent lacks a label that the step needs.
    pub fn on_agent(mut self, agent: &AgentName, labels: &Labels) -> Result<Self> {
        let overrides: Vec<Override> = self.overrides_for(agent).cloned().collect();
        self.per_agent.overrides.clear();
        if let Action::Transfer(transfer) = &mut self.action {
            for entry in &overrides {
                entry.apply(transfer);
            }
            // The step's `key` is for its diffs, and a journal's is that of its table.
            if transfer.is_journal() {
                transfer.key.clear();
            }
        }
        if self.per_agent.has_placeholders {
            agent_values::fill(&mut self.action, agent, labels)?;
            self.per_agent.has_placeholders = false;
        }
        if let Some(route) = &mut self.per_agent.route
            && matches!(self.action, Action::Load(_))
        {
            route.value = Some(route.value_for(agent, labels)?);
        }
        Ok(self)
    }

    /// Returns the entries of `overrides` that apply to an agent, in order.
    pub fn overrides_for(&self, agent: &AgentName) -> impl Iterator<Item = &Override> {
        self.per_agent.overrides.iter().filter(move |entry| entry.agents.may_include(agent))
    }

    /// Returns how a transfer finds new rows on one agent, whose overrides may give it another `mode`.
    pub fn cursor_on(&self, agent: &AgentName) -> Option<&Cursor> {
        let Action::Transfer(transfer) = &self.action else { return None };
        let overridden = self.overrides_for(agent).filter_map(|entry| entry.cursor.as_ref()).last();
        overridden.or(transfer.cursor.as_ref())
    }

    /// Returns whether the step is a transfer with this cursor on any agent, by its own `mode` or that of an override.
    pub fn may_have_cursor(&self, cursor: &Cursor) -> bool {
        let Action::Transfer(transfer) = &self.action else { return false };
        transfer.cursor.as_ref() == Some(cursor)
            || self.per_agent.overrides.iter().any(|entry| entry.cursor.as_ref() == Some(cursor))
    }

    /// Returns a transfer's `rename` on one agent, with that of its overrides.
    pub fn renames_on(&self, agent: &AgentName) -> Renames {
        let Action::Transfer(transfer) = &self.action else { return Renames::default() };
        let mut renames = transfer.rename.clone();
        for entry in self.overrides_for(agent) {
            renames.0.extend(entry.rename.0.clone());
        }
        renames
    }

    /// Returns each `where` that a transfer has on any of its agents.
    pub(crate) fn source_filters(&self) -> impl Iterator<Item = &str> {
        let own =
            if let Action::Transfer(transfer) = &self.action { transfer.filter.as_deref() } else { None };
        own.into_iter().chain(self.per_agent.overrides.iter().filter_map(|entry| entry.filter.as_deref()))
    }
}
