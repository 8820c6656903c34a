//! The rules for a table that many sites feed, whose rows need not arrive together.
//!
//! A load may take the sites in *rounds*, each of which is a batch of its own. Within a round, the rows of the sites
//! that have the same columns are a *group*, and the groups are written in turn. A key *keeps sites apart* if it has a
//! column with the agents' names, so that no two sites can have the same key.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_connector::sink::{Basis, InputContext, LoadInput, name_agents, starts_anew};
use rowferry_core::{Fault, Result, SiteBlame, fault};
use rowferry_data::{Tags, union};
use rowferry_job::{Drift, Load, LoadType};

use crate::linking;

/// Fails if a round must not create the target, because the sites that follow have a say in it.
pub fn check_round_may_create(input: &LoadInput) -> Result<()> {
    let InputContext { load, awaits_sites, .. } = &input.context;
    if !awaits_sites {
        return Ok(());
    }
    // One site's file may make a column of codes look like numbers, and `ignore` would drop what only later sites have.
    let is_inferred = |group: &LoadInput| !group.schema.fields().iter().any(|field| field.is_declared());
    if load.schema.is_none() && (load.drift == Drift::Ignore || input.groups().iter().any(is_inferred)) {
        return Err(fault!(Refused, "the columns of the new target depend on those of all sites")
            .with_hint("create the target, or give the load a `schema`")
            .blaming_sites(SiteBlame::NeedsAll));
    }
    let key = linking::new_key(load, &input.key);
    let has_agent = |part: &String| input.schema.field_with_name(part).is_ok_and(Tags::holds_agent_names);
    check_round_may_match(&input.context, !load.of_fleet || key.iter().any(has_agent))
}

/// Fails if a new table would get no primary key to match rows by, because the sites' own keys differ. The fault blames
/// the sites that do not have the most usual key.
pub(super) fn check_keys_agree(input: &LoadInput) -> Result<()> {
    let load = &input.context.load;
    if !load.load_type.is_keyed() || !load.key.is_empty() || !input.key.is_empty() {
        return Ok(());
    }
    let mut sites_by_key = BTreeMap::<Vec<String>, Vec<String>>::new();
    for group in input.groups() {
        let mut key = union::key_in(&input.schema, &group.schema, &group.key);
        key.sort_unstable();
        sites_by_key.entry(key).or_default().extend(group.context.provenance.agents.keys().cloned());
    }
    let with_key = sites_by_key.iter().filter(|(key, _)| !key.is_empty());
    let Some((usual, _)) = with_key.max_by_key(|(_, sites)| sites.len()) else { return Ok(()) };
    let mut others = Vec::new();
    for (key, sites) in &sites_by_key {
        if key != usual {
            others.extend_from_slice(sites);
        }
    }
    if others.is_empty() {
        return Ok(());
    }
    let usual = usual.join(", ");
    Err(fault!(SchemaMismatch, "the source's primary key is not ({usual}), as it is at other sites")
        .with_hint("say which columns match rows with `key`, or create the target")
        .within(name_agents(&others))
        .blaming_sites(SiteBlame::Agents(others)))
}

/// Blames a fault on all sites whose rows these are, if they come from a pattern of agents.
pub(super) fn blame_senders(mut fault: Fault, context: &InputContext) -> Fault {
    let agents: Vec<String> = context.provenance.agents.keys().cloned().collect();
    if !context.provenance.of_fleet || agents.is_empty() {
        return fault;
    }
    if context.has_other_groups {
        fault = fault.within(name_agents(&agents));
    }
    fault.blaming_sites(SiteBlame::Agents(agents))
}

/// Fails if a round has all rows of its sites, and could not notice that another site has the same key.
pub(super) fn check_round_may_match(context: &InputContext, keeps_sites_apart: bool) -> Result<()> {
    let InputContext { load, entry, provenance, awaits_sites, .. } = context;
    let overwrites = load.load_type.is_keyed() && load.load_type != LoadType::Delete;
    let has_all_rows = entry.basis == Basis::Whole
        || entry.follows == Some(0)
        || provenance.agents.values().any(|span| span.from_start || span.reloads);
    if *awaits_sites && overwrites && has_all_rows && !keeps_sites_apart {
        return Err(fault!(Refused, "the key lacks `_agent`, so the rows of all sites must be compared")
            .with_hint("add `_agent` to the key")
            .blaming_sites(SiteBlame::NeedsAll));
    }
    Ok(())
}

/// Says how many of a load's `turns` have their earlier rows removed before any of them is written. Usually all do,
/// since a unique value may have passed from one site to another. But the turns of one journal are consecutive batches,
/// and a truncate also removes the rows of those before it.
pub(crate) fn turns_cleared_together(load: &Load, turns: usize) -> usize {
    if load.load_type == LoadType::Apply && !load.of_fleet { 1 } else { turns.max(1) }
}

/// Lists the agents whose rows build on their earlier batches.
pub(super) fn continuing_agents(context: &InputContext) -> Vec<String> {
    let agents = context.provenance.agents.iter().filter(|(_, span)| !starts_anew(&context.load, span));
    agents.map(|(agent, _)| agent.clone()).collect()
}

/// For a target that has lost its rows, adds the agents that now send all theirs again to `restarted`. It returns the
/// agents of the input that have not done so yet.
pub(crate) fn admit_restarting(context: &InputContext, restarted: &mut BTreeSet<String>) -> Vec<String> {
    let mut refused = Vec::new();
    for (agent, span) in &context.provenance.agents {
        if starts_anew(&context.load, span) {
            restarted.insert(agent.clone());
        } else if !restarted.contains(agent) {
            refused.push(agent.clone());
        }
    }
    refused
}

/// Blames a target's loss of earlier rows on the sites that do not send theirs again.
pub(super) fn blame_continuing(fault: Fault, context: &InputContext) -> Fault {
    let agents = continuing_agents(context);
    if context.load.of_fleet && !agents.is_empty() {
        fault.blaming_sites(SiteBlame::Agents(agents))
    } else {
        fault
    }
}
