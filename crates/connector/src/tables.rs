//! Resolves the patterns in a transfer's `tables` against the tables that a database has.
//!
//! A pattern is an exact name, a wildcard such as `sales_*`, or either of those after `!`, which excludes tables.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use rowferry_core::{Result, fault, suggest};
use rowferry_job::{TableName, TablePattern};

use crate::ConnectionSettings;

/// A table or view as a connector lists it.
#[derive(Clone, Debug)]
pub struct Listed {
    pub name: TableName,
    /// A pattern without a schema matches only the tables for which this is set.
    pub in_default_schema: bool,
    /// Only its exact name chooses it, and no wildcard does. This is for a partition, whose rows are also those of its
    /// parent, and for a table whose changes a transfer with `mode: journal` cannot follow.
    pub needs_exact_name: bool,
}

/// Returns the tables among `listed` that `patterns` choose, sorted by name. Without patterns, it returns all that
/// the connection permits. rowferry's own tables are never chosen.
///
/// A wildcard skips a table that the connection does not permit, whereas naming such a table exactly is an error.
pub fn choose_tables(
    patterns: &[String],
    mut listed: Vec<Listed>,
    connection: &ConnectionSettings,
) -> Result<Vec<TableName>> {
    listed.retain(|table| !table.name.is_reserved());
    listed.sort_by(|a, b| (&a.name.schema, &a.name.name).cmp(&(&b.name.schema, &b.name.name)));
    if patterns.is_empty() {
        return Ok(permitted_names(&listed, connection).cloned().collect());
    }

    let mut is_included = vec![false; listed.len()];
    for pattern in patterns.iter().filter(|pattern| !pattern.starts_with('!')) {
        for index in find_matches(pattern, &listed, connection)? {
            is_included[index] = true;
        }
    }
    let mut exclusions = Vec::new();
    for pattern in patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')) {
        exclusions.push(TablePattern::new(pattern)?);
    }

    let mut chosen = Vec::new();
    for (table, is_included) in listed.into_iter().zip(is_included) {
        if is_included
            && !exclusions.iter().any(|pattern| pattern.matches(&table.name, table.in_default_schema))
        {
            chosen.push(table.name);
        }
    }
    if chosen.is_empty() {
        return Err(fault!(NotFound, "the patterns with `!` leave no table").with_hint("correct them"));
    }
    Ok(chosen)
}

/// Returns the indexes of the tables that one pattern includes. It fails if there are none, since the pattern
/// probably has a typing mistake.
fn find_matches(text: &str, listed: &[Listed], connection: &ConnectionSettings) -> Result<Vec<usize>> {
    let pattern = TablePattern::new(text)?;
    let is_exact_name = !text.contains(['*', '?', '[']);
    let mut indexes = Vec::new();
    for (index, table) in listed.iter().enumerate() {
        if !pattern.matches(&table.name, table.in_default_schema) {
            continue;
        }
        let permission = connection.check_table(&table.name, table.in_default_schema);
        if is_exact_name {
            permission?;
        } else if table.needs_exact_name || permission.is_err() {
            continue;
        }
        indexes.push(index);
    }
    if indexes.is_empty() {
        let suggestion = suggest(text, permitted_names(listed, connection).map(ToString::to_string));
        return Err(fault!(NotFound, "no table that the connection permits matches `{text}`")
            .with_hint(format!("{suggestion}; if it exists, grant SELECT on it")));
    }
    Ok(indexes)
}

fn permitted_names<'a>(
    listed: &'a [Listed],
    connection: &ConnectionSettings,
) -> impl Iterator<Item = &'a TableName> {
    listed
        .iter()
        .filter(|table| connection.check_table(&table.name, table.in_default_schema).is_ok())
        .map(|table| &table.name)
}
