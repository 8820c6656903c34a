//! Loads into targets that have keys, cascades and other constraints.

mod cascades;
mod dimensions;
mod keys;
mod model;
mod refusals;
mod sites;

use crate::lab::{DATABASES, Kind, Ran, Targets};

/// A journal of all tables at `from`, and a load with these keys into each of `kinds`.
fn journal(from: &str, kinds: &[Kind], keys: &str) -> String {
    let load = |kind: &Kind| format!("\n- {{ load: {}, to: {}, {keys} }}", kind.name(), kind.connection());
    let loads: String = kinds.iter().map(load).collect();
    format!("- {{ transfer: read, from: {from}, tables: ['*'], mode: journal }}{loads}")
}

/// Creates the tables at the source and in all target databases.
fn create_everywhere(targets: &Targets, tables: &str) {
    targets.lab.source.sql(tables);
    DATABASES.iter().for_each(|kind| targets.execute(*kind, tables));
}

/// Each of `tables` is a name with its columns. They must hold the rows of the PostgreSQL source.
#[track_caller]
fn assert_as_source(targets: &Targets, kinds: &[Kind], tables: &[(&str, &str)], after: &str) {
    for (table, columns) in tables {
        let cells: Vec<_> =
            columns.split(' ').map(|column| format!("coalesce({column}::text, '-')")).collect();
        let rows = targets.lab.source.sql(&format!("SELECT {} FROM {table}", cells.join(", ")));
        let mut expected: Vec<&str> = rows.lines().collect();
        expected.sort_unstable();
        for kind in kinds {
            assert_eq!(targets.rows(*kind, table, columns), expected, "{table} in {kind:?} after {after}");
        }
    }
}

/// The notes of all entries of a step, as JSON.
fn notes(ran: &Ran, step: &str) -> String {
    let steps = ran.json()["steps"].as_array().unwrap().clone();
    steps.iter().filter(|entry| entry["name"] == step).map(|entry| entry["notes"].to_string()).collect()
}
