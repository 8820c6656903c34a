//! Checks the keys that say where a step runs.

use rowferry_core::{AgentName, check_name};
use serde_saphyr::Spanned;

use super::keys::only_if;
use crate::context::CheckContext;
use crate::syntax::{AgentChoice, StepEntry};
use crate::yaml::{Checked, JobError, at};
use crate::{Agents, StepKind};

/// Returns a step's agents and its pool.
pub(super) fn check_agents(
    entry: &StepEntry,
    kind: StepKind,
    context: &CheckContext<'_>,
) -> Checked<(Agents, Option<Agents>)> {
    let agent = match &entry.agent {
        Some(choice) => check_choice(choice, context)?,
        None => Agents::One(AgentName::local()),
    };
    only_if(
        &entry.agent,
        kind != StepKind::Map || !agent.is_pattern(),
        "a map runs on one agent",
        "name it, or have one chosen with `pool`",
    )?;
    only_if(&entry.pool, entry.agent.is_none(), "a step has either `agent` or `pool`", "remove one")?;
    only_if(
        &entry.engine,
        entry.sql.is_some(),
        "`engine` runs a map's `sql`",
        "write the map as a query, or remove this key",
    )?;
    let pool = entry.pool.as_ref().map(|pool| at(pool, pool.value.parse())).transpose()?;
    only_if(
        &entry.missing,
        agent.is_pattern(),
        "`missing` is for a pattern of agents, such as `branch-*`",
        "remove it",
    )?;
    Ok((agent, pool))
}

/// Checks the value of `agent`, or one entry of its list.
fn check_choice(choice: &Spanned<AgentChoice>, context: &CheckContext<'_>) -> Checked<Agents> {
    let refuse = |cause: &str, hint: &str| Err(JobError::new(choice.referenced, cause).with_hint(hint));
    match &choice.value {
        AgentChoice::Word(word) => at(choice, word.parse()),
        AgentChoice::OtherScalar => at(choice, context.text_at(choice.defined).parse()),
        AgentChoice::Labels(keys) if keys.labels.is_empty() => {
            refuse("`labels` is empty", "name a label, or write \"*\" for all agents")
        }
        AgentChoice::Labels(keys) => {
            for key in keys.labels.keys() {
                at(choice, check_name("label", key))?;
            }
            Ok(Agents::Labelled(keys.labels.clone()))
        }
        AgentChoice::List(entries) if entries.is_empty() => refuse("the list is empty", "name an agent"),
        AgentChoice::List(entries) => {
            let mut choices = Vec::new();
            for entry in entries {
                match check_choice(entry, context)? {
                    Agents::List(nested) => choices.extend(nested),
                    choice => choices.push(choice),
                }
            }
            Ok(Agents::List(choices))
        }
    }
}
