//! Fills in `${agent.name}` and `${agent.LABEL}`, which have another value on each of a step's agents.
//!
//! A checked job still holds these placeholders. In SQL the check has put each inside a string literal, so filling
//! them in needs no parser.

use rowferry_core::{AgentName, Labels, Result, fault};

use crate::{Action, Destination, Map, Origin};

pub(crate) const OPENING: &str = "${agent.";
/// `${agent.name}` is the agent's own name, even if it has a label of that name.
const NAME: &str = "name";
/// These would lead to another folder, widen a pattern, or quote a name.
const SIGNS_IN_NAMES: [char; 12] = ['/', '\\', ':', '*', '?', '[', ']', '{', '}', ',', '!', '"'];

/// What a text with placeholders is, which decides how a value is kept from changing its meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TextKind {
    Sql,
    Table,
    Path,
}

/// Returns the value of one of an agent's labels.
pub(crate) fn label<'a>(agent: &AgentName, labels: &'a Labels, key: &str) -> Result<&'a str> {
    labels.get(key).map(String::as_str).ok_or_else(|| {
        let hint = if agent.is_local() {
            "run the job on a coordinator, with this step on an agent that has joined it".into()
        } else {
            format!("give it one with `rowferry agents label {agent} {key}=VALUE`")
        };
        fault!(BadConfig, "agent `{agent}` has no label `{key}`").with_hint(hint)
    })
}

/// Replaces the placeholders in all keys of an action that take them.
pub(crate) fn fill(action: &mut Action, agent: &AgentName, labels: &Labels) -> Result<()> {
    for (kind, text) in texts(action) {
        let has_hash_sign = text.contains('#');
        *text = replace(text, |key| {
            let value = if key == NAME { agent.as_str() } else { label(agent, labels, key)? };
            if !is_safe(value, kind, has_hash_sign) {
                return Err(fault!(
                    BadConfig,
                    "`{OPENING}{key}}}` of agent `{agent}` cannot be part of `{text}`"
                )
                .with_hint("use a label whose value has only letters, digits, `_` and `-`"));
            }
            Ok(if kind == TextKind::Sql { value.replace('\'', "''") } else { value.into() })
        })?;
    }
    Ok(())
}

/// Returns a name with a plain word for each placeholder, so that its form can be checked.
pub(crate) fn with_stand_ins(name: &str) -> Result<String> {
    replace(name, |_| Ok("x".into()))
}

/// Returns whether a value stays plain text in a text of this kind.
fn is_safe(value: &str, kind: TextKind, has_hash_sign: bool) -> bool {
    let is_plain_name = !value.is_empty()
        && !value.starts_with('.')
        && !value.contains(SIGNS_IN_NAMES)
        && !value.contains(char::is_control);
    match kind {
        // To MySQL, `#` starts a comment, which a line break would end.
        TextKind::Sql => !(value.contains('\0') || has_hash_sign && value.contains(['\n', '\r'])),
        // A dot would lead to another schema.
        TextKind::Table => is_plain_name && !value.contains('.'),
        TextKind::Path => is_plain_name,
    }
}

/// Replaces each placeholder by what `value_of` gives for its key.
fn replace(text: &str, value_of: impl Fn(&str) -> Result<String>) -> Result<String> {
    let mut parts = text.split(OPENING);
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (key, rest) = part
            .split_once('}')
            .ok_or_else(|| fault!(BadJob, "a `{OPENING}` has no closing `}}`").with_hint("add it"))?;
        filled += &value_of(key)?;
        filled += rest;
    }
    Ok(filled)
}

/// Lists the texts of an action that may hold placeholders.
fn texts(action: &mut Action) -> Vec<(TextKind, &mut String)> {
    let mut names = Vec::new();
    let mut sql = Vec::new();
    match action {
        Action::Transfer(transfer) => {
            match &mut transfer.origin {
                Origin::Table(table) => names.push((TextKind::Table, table)),
                Origin::Tables(patterns) => {
                    names.extend(patterns.iter_mut().map(|pattern| (TextKind::Table, pattern)));
                }
                Origin::Files(files) => names.push((TextKind::Path, files)),
                Origin::Query(query) => sql.push(query),
                Origin::Output => {}
            }
            sql.extend(&mut transfer.filter);
        }
        Action::Map(Map::Sql { query, .. }) => sql.push(query),
        Action::Map(Map::Shape { set, filter }) => sql.extend(set.values_mut().chain(filter)),
        Action::Map(Map::Route(_)) => {}
        Action::Load(load) => {
            names.push(match &mut load.destination {
                Destination::Table(table) => (TextKind::Table, table),
                Destination::File(file) => (TextKind::Path, file),
            });
            sql.extend(load.columns.values_mut().flatten());
        }
    }
    names.extend(sql.into_iter().map(|text| (TextKind::Sql, text)));
    names
}
