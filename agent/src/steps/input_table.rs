//! A table that an earlier step has written to the work store, as a map or a load reads it.
//!
//! A *pipelined* load starts while its input is still being written. The input's row count and digest then grow as
//! the segments are read, which is why they are shared atomics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use rowferry_connector::sink::SegmentOffer;
use rowferry_core::{Result, fault, suggest};
use rowferry_data::changes::Provenance;
use rowferry_data::{BATCH_ROWS, Rows};
use rowferry_job::TableName;
use rowferry_mapping::Table;
use rowferry_worktable::{Contents, Gaps};

#[derive(Clone)]
pub(super) struct InputTable {
    /// The table's name, if it is one of several in its work table.
    pub name: Option<String>,
    pub table: Table,
    /// The rows and files that earlier steps have left out.
    pub gaps: Gaps,
    pub contents: Contents,
    pub provenance: Provenance,
    /// The agents whose columns these are, if the rows come from a pattern of agents.
    pub sites: Vec<String>,
    /// Whether a scan gives other columns or types than the table's files have.
    pub is_converted: bool,
    pub row_count: Arc<AtomicU64>,
    /// A hash of the table's segments (its Parquet files), by which a target's ledger of committed loads recognises the
    /// same rows again.
    pub digest: Arc<AtomicU64>,
    /// Gets each segment that a scan of `table` reads, so that a Parquet target can copy it without encoding it again.
    /// It is `None` if the scan adds anything to the segments' rows.
    pub segments: Option<SegmentOffer>,
}

/// Adds up the digests of several tables. A load is pipelined only if its input has a single table. That table's own
/// atomic is then returned, so the digest keeps growing. Several tables are complete already, so their sum is final.
pub(super) fn combined_digest<'a>(tables: impl IntoIterator<Item = &'a InputTable>) -> Arc<AtomicU64> {
    let sum = |one: Arc<AtomicU64>, other: Arc<AtomicU64>| {
        Arc::new(one.load(Ordering::Relaxed).wrapping_add(other.load(Ordering::Relaxed)).into())
    };
    tables.into_iter().map(|input| Arc::clone(&input.digest)).reduce(sum).unwrap_or_default()
}

/// Reads all rows and columns of a table. Nothing is fetched before the first poll.
pub(super) fn scan_all(table: Table) -> Rows {
    let Table { schema, key, scan, .. } = table;
    let columns = (0..schema.fields().len()).collect();
    let batches = stream::once(async move { scan(columns, BATCH_ROWS) }).try_flatten().boxed();
    Rows { schema, key, batches }
}

/// Finds the index of the table that a user has named. The schema may be left out if only one has such a table.
pub(super) fn find_table<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Result<usize> {
    let names: Vec<TableName> = names.map(str::parse).collect::<Result<_>>()?;
    if let Some(index) = names.iter().position(|name| name.to_string() == wanted) {
        return Ok(index);
    }
    let in_any_schema: Vec<usize> = (0..names.len()).filter(|index| names[*index].name == wanted).collect();
    match in_any_schema[..] {
        [index] => Ok(index),
        [] => Err(fault!(NotFound, "there is no table `{wanted}`")
            .with_hint(suggest(wanted, names.iter().map(|name| &name.name)))),
        [first, ..] => Err(fault!(BadSql, "several schemas have a table `{wanted}`")
            .with_hint(format!("write it like \"{}\"", names[first]))),
    }
}
