//! Checks and changes agents' labels. Only a client can set one, and never the agent itself.
//!
//! A job can put a label's value into SQL or a path. So a value has no quote, slash or space, and cannot be `..`.

use rowferry_core::{AgentName, Labels, Result, fault, suggest};
use rowferry_proto::v1;

use crate::dispatcher::Dispatcher;

const MOST_LABELS: usize = 32;
/// A key or a value may have this many bytes.
const LONGEST_TEXT: usize = 63;

/// Refuses labels that an agent cannot have.
pub(super) fn check(labels: &Labels) -> Result<()> {
    if labels.len() > MOST_LABELS {
        return Err(
            fault!(BadUsage, "an agent may have up to {MOST_LABELS} labels").with_hint("give it fewer")
        );
    }
    for (key, value) in labels {
        check_key(key)?;
        let has_safe_characters = value.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        if !value.starts_with(char::is_alphanumeric) || !has_safe_characters || value.len() > LONGEST_TEXT {
            return Err(fault!(BadUsage, "label `{key}` has no valid value").with_hint(format!(
                "use up to {LONGEST_TEXT} bytes of letters, digits, `_`, `-` and `.`, starting with a letter or digit"
            )));
        }
    }
    Ok(())
}

fn check_key(key: &str) -> Result<()> {
    if key == "name" {
        return Err(fault!(
            BadUsage,
            "a label cannot be called `name`, since `${{agent.name}}` is the agent's name"
        )
        .with_hint("choose another key"));
    }
    let has_safe_characters = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !key.starts_with(|c: char| c.is_ascii_alphabetic()) || !has_safe_characters || key.len() > LONGEST_TEXT
    {
        return Err(fault!(BadUsage, "not a valid key for a label")
            .with_hint(format!("use up to {LONGEST_TEXT} letters, digits and `_`, starting with a letter")));
    }
    Ok(())
}

/// Removes and sets the labels that the request names, and keeps the agent's others.
pub(super) fn change(dispatcher: &mut Dispatcher, request: v1::LabelAgentRequest) -> Result<Labels> {
    let name: AgentName = request.name.parse()?;
    if name.is_local() {
        return Err(fault!(BadUsage, "`local` is the coordinator's own agent, and has no labels")
            .with_hint("choose it by its name"));
    }
    if !dispatcher.store.has_joined(&name)? {
        return Err(fault!(NotFound, "there is no agent `{name}`").with_hint(
            "see `rowferry agents list`, or give a new agent its labels with `agents invite --label`",
        ));
    }
    let before = dispatcher.store.labels(&name)?;
    let mut labels = before.clone();
    for key in &request.remove {
        check_key(key)?;
        if !before.contains_key(key) {
            return Err(fault!(NotFound, "agent `{name}` has no label `{key}`")
                .with_hint(suggest(key, before.keys())));
        }
        labels.remove(key);
    }
    labels.extend(request.set);
    check(&labels)?;
    if labels != before {
        dispatcher.store.set_labels(&name, &labels)?;
        dispatcher.note_labels_changed(&name)?;
    }
    Ok(labels)
}
