//! An input whose rows come in several shapes, as those of many sites do during an upgrade.
//!
//! The rows of all sites that have the same columns are a *group*. A sink that writes the groups one after the other
//! treats each site as if it were loaded alone: a column that the site lacks gets the target's default, or keeps its
//! value. A sink that takes the input's own rows gets the union of the groups, in which such a column is NULL.

use std::sync::Arc;

use futures::{StreamExt, stream};
use rowferry_core::{Code, Fault, SiteBlame};
use rowferry_data::{Rows, union};

use super::input::{InputContext, LoadInput};

/// A message names at most this many agents.
const NAMED_AGENTS: usize = 10;

impl LoadInput {
    /// Makes one input of a table's `groups`. `context` describes all their rows.
    pub fn of_groups(source_table: Option<String>, context: InputContext, groups: Vec<Self>) -> Self {
        let schemas: Vec<_> = groups.iter().map(|group| Arc::clone(&group.schema)).collect();
        let schema = union::united_schema(&schemas);
        let key =
            union::common_key(groups.iter().map(|group| union::key_in(&schema, &group.schema, &group.key)));
        let united = Arc::clone(&schema);
        let batches = stream::iter(groups.clone()).flat_map(move |group| {
            let sources = union::sources(&group.schema, &united);
            union::conform(group.take_rows(), Arc::clone(&united), sources).batches
        });
        let mut input = Self::new(source_table, context, Rows { schema, key, batches: batches.boxed() });
        input.groups = groups;
        input
    }

    /// Returns the input's groups in the order of their turns. An input of one shape is its own only group. A sink
    /// takes either their rows or the input's.
    pub fn groups(&self) -> &[Self] {
        if self.groups.is_empty() { std::slice::from_ref(self) } else { &self.groups }
    }

    /// Says which sites a fault of these rows concerns. Only a fault of their columns is known to concern all of them.
    pub fn blame_sites(&self, mut fault: Fault) -> Fault {
        if self.sites.is_empty() || fault.sites.is_some() {
            return fault;
        }
        // A lost connection or a full disk has nothing to do with the rows that were being written.
        let may_be_theirs = matches!(
            fault.code,
            Code::BadValue
                | Code::BadSql
                | Code::SchemaMismatch
                | Code::Refused
                | Code::Unsupported
                | Code::LimitExceeded
        );
        if self.context.has_other_groups && may_be_theirs {
            fault = fault.within(name_agents(&self.sites));
        }
        if fault.code != Code::SchemaMismatch {
            return fault;
        }
        fault
            .with_detail(
                "if only some sites differ, `overrides` in the transfer gives them their own `rename`, or their own \
                 `columns` or `types` for the rows that they read after a reset",
            )
            .blaming_sites(SiteBlame::Agents(self.sites.clone()))
    }
}

/// Names agents for a message, such as "agent `a`" or "agents `a`, `b`".
pub fn name_agents(agents: &[String]) -> String {
    format!("{} {}", if agents.len() == 1 { "agent" } else { "agents" }, list_agents(agents))
}

/// Lists the first few agents, and counts the others.
pub fn list_agents(agents: &[String]) -> String {
    let (named, others) = agents.split_at(agents.len().min(NAMED_AGENTS));
    let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    format!("`{}`{more}", named.join("`, `"))
}
