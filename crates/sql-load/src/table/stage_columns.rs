//! The columns that a load adds to its input in the stage, which is the temporary table that holds that input. The
//! conditions here select staged rows by those columns.
//!
//! A journal is a transfer that reads changes from a database's log (CDC). A dimension is a slowly changing dimension,
//! which keeps a row for each version of a key.

use super::sql::comma_list;
use crate::Dialect;

/// The row's number in the input, from 1.
pub(super) const ROW: &str = "_rowferry_row";
/// The value of the load's `latest_by` column, in a type that sorts by value.
pub(super) const LATEST: &str = "_rowferry_latest";
/// Where two sites can have the same key, the name of the agent that has sent the row.
pub(super) const SITE: &str = "_rowferry_site";
/// For a dimension, the time at which the row took effect.
pub(super) const EFFECTIVE: &str = "_rowferry_effective";
/// For a dimension whose versions are dated by a journal's commits, the commit's position. It tells apart commits whose
/// times are equal.
pub(super) const COMMIT: &str = "_rowferry_commit";
/// For `apply`, the change's number among those of all tables.
pub(super) const SEQUENCE: &str = "_rowferry_sequence";
/// For a journal's change, one of the kinds below.
pub(super) const KIND: &str = "_rowferry_kind";
/// For a journal's change, a bit for each column whose value the log has left out, and which is still to be found.
pub(super) const MASK: &str = "_rowferry_mask";
/// Where two rows of the source can share a key, a hash of the row before the change.
pub(super) const BEFORE: &str = "_rowferry_before";
/// The same hash of the row after the change.
pub(super) const AFTER: &str = "_rowferry_after";

// The kinds of change. Their order matters: those from `ADDED` to `MOVED_IN` give their key a row, and the later ones
// end their key. An update of a key is staged as a `MOVED_OUT` that is followed by a `MOVED_IN`.

/// A rejected change, whose row in the target is to stay as it is.
pub(super) const REJECTED: i64 = -2;
/// A row that is new to the source.
pub(super) const ADDED: i64 = -1;
/// An update that keeps the row's key.
pub(super) const PUT: i64 = 0;
/// The row under its new key.
pub(super) const MOVED_IN: i64 = 1;
/// The row under its old key.
pub(super) const MOVED_OUT: i64 = 2;
pub(super) const DELETED: i64 = 3;

/// A list of row numbers in one statement is no longer than this.
const ROWS_PER_LIST: usize = 10_000;

/// Returns the condition for the staged changes, named `alias`, that give their key a row.
pub(super) fn puts_row(alias: &str) -> String {
    format!("{alias}.{KIND} >= {ADDED} AND {alias}.{KIND} < {MOVED_OUT}")
}

/// Returns the condition for the staged changes, named `alias`, that leave their key without a row.
pub(super) fn ends_key(alias: &str) -> String {
    format!("{alias}.{KIND} >= {MOVED_OUT}")
}

/// Returns conditions that together select the staged rows with these numbers. None is too long for a statement.
pub(super) fn rows_among(rows: &[u64]) -> impl Iterator<Item = String> + Send {
    rows.chunks(ROWS_PER_LIST).map(|rows| format!("{ROW} IN ({})", comma_list(rows, u64::to_string)))
}

/// Returns the condition for the staged rows that have none of these numbers.
pub(super) fn rows_except(dialect: &dyn Dialect, rows: &[u64]) -> String {
    if rows.is_empty() {
        return dialect.always().into();
    }
    format!("{ROW} NOT IN ({})", comma_list(rows, u64::to_string))
}
