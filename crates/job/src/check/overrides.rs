//! Checks a transfer's `rename` and `overrides`.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use indexmap::IndexMap;
use rowferry_data::changes;
use serde_saphyr::Spanned;

use super::keys::{column_list, only_if, table_name, value};
use super::transfer::{check_journal_origin, check_key};
use crate::syntax::{Mode, OverrideKeys, StepEntry, Text};
use crate::yaml::{Checked, JobError, at};
use crate::{Agents, Cursor, Override, Renames, sql};

/// Checks a `rename` of the transfer `entry`, or of one of its overrides. Two columns may get one name, since a table
/// may have only one of them.
pub(super) fn check_rename(
    rename: &Option<Spanned<IndexMap<String, Text>>>,
    entry: &StepEntry,
) -> Checked<Renames> {
    let has_changes = value(&entry.mode).and_then(Mode::cursor).is_some();
    let mut renames = Renames::default();
    for (column, name) in rename.iter().flat_map(|rename| &rename.value) {
        let refuse = |cause: &str, hint: &str| Err(JobError::new(name.referenced, cause).with_hint(hint));
        if column.is_empty() || name.value.is_empty() {
            return refuse("a column's name is empty", "write it like `{ town: city }`");
        }
        let without_table = column.rsplit('.').next().unwrap_or(column);
        if has_changes && [without_table, &name.value].iter().any(|name| changes::COLUMNS.contains(name)) {
            return refuse("a journal's change columns keep their names", "use a load's `columns`");
        }
        renames.0.insert(column.clone(), name.value.clone());
    }
    Ok(renames)
}

/// Checks the `overrides` of a step that runs on `agents`.
pub(super) fn check_overrides(entry: &StepEntry, agents: &Agents) -> Checked<Vec<Override>> {
    only_if(
        &entry.overrides,
        agents.is_pattern(),
        "`overrides` are for a pattern of agents, such as `branch-*`",
        "write these keys in the step itself",
    )?;
    let mut overrides = Vec::new();
    for (written, keys) in entry.overrides.iter().flat_map(|overrides| &overrides.value) {
        let chosen: Agents = at(keys, written.parse())?;
        if chosen.one().is_some_and(|name| !agents.may_include(name)) {
            return Err(JobError::new(keys.referenced, format!("the step does not run on agent `{chosen}`"))
                .with_hint("correct the name, or remove the entry"));
        }
        overrides.push(check_override(entry, chosen, &keys.value)?);
    }
    Ok(overrides)
}

fn check_override(entry: &StepEntry, agents: Agents, keys: &OverrideKeys) -> Checked<Override> {
    let cursor = value(&keys.mode).and_then(Mode::cursor);
    only_if(
        &keys.mode,
        cursor.is_some() == value(&entry.mode).and_then(Mode::cursor).is_some(),
        "with this `mode`, later steps would get changes from some agents and rows from others",
        "give these agents a transfer and a load of their own",
    )?;
    if cursor == Some(Cursor::Journal) {
        check_journal_origin(&keys.mode, entry)?;
    }
    let key = match &keys.key {
        Some(_) => Some(check_key(&keys.key, keys.columns.as_ref().map(|list| &list.value), entry)?),
        None => None,
    };
    only_if(
        &keys.table,
        entry.table.is_some(),
        "`table` replaces the step's `table`, and this step has none",
        "give these agents a transfer of their own",
    )?;
    if let Some(filter) = &keys.filter {
        at(filter, sql::expression(&filter.value))?;
    }
    let columns = match &keys.columns {
        Some(list) => Some(column_list(Some((&list.value, list.referenced)))?),
        None => None,
    };
    Ok(Override {
        agents,
        rename: check_rename(&keys.rename, entry)?,
        types: keys.types.clone(),
        table: keys.table.as_ref().map(table_name).transpose()?,
        columns,
        filter: value(&keys.filter),
        cursor,
        key,
    })
}
