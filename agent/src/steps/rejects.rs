//! Stores the rows that an attempt has rejected as a work table of their own. Users read that table, so its columns
//! must not change.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Code, OrFault, Result};
use rowferry_data::{Reject, Rows, record};
use rowferry_job::{Action, Load};
use rowferry_proto::v1::Purpose;
use rowferry_worktable::TableKind;

use super::context::{Attempt, TableWork};
use super::input_table::scan_all;
use super::load_target::{load_for_table, open_groups};
use super::shapes::ShapeGroup;
use super::{withheld, work_tables};

/// Stores and seals the rejects of all the attempt's tables, if it is a real run and has any.
pub(super) async fn store(attempt: &Attempt) -> Result<()> {
    if attempt.purpose() != Purpose::Run {
        return Ok(());
    }
    let mut tables = Vec::new();
    for work in attempt.whole.with_each_table() {
        if work.rejects.count() > 0 {
            let batch = list_rejects(attempt, &work).await?;
            tables.push((work.name, Rows::from_batches(batch.schema(), vec![batch])));
        }
    }
    if !tables.is_empty() {
        work_tables::store_and_seal(attempt, TableKind::Rejects, tables).await?;
    }
    Ok(())
}

/// Makes the rows of that work table for the rejects of one table. A transfer's rejects are first stripped of the
/// values that must not leave the source's host.
async fn list_rejects(attempt: &Attempt, work: &TableWork) -> Result<RecordBatch> {
    let table = work.name.as_deref();
    let mut rejects = work.rejects.sorted();
    match &*attempt.action {
        Action::Load(load) => restore_records(attempt, load, table, &mut rejects).await?,
        Action::Transfer(transfer) => {
            let source = work.name.clone().or_else(|| attempt.action.table());
            withheld::withhold(transfer, source.as_deref(), attempt.script_inputs.get(table), &mut rejects)?
        }
        Action::Map(_) => {}
    }
    let constant = |text: Option<&str>| Arc::new(StringArray::from(vec![text; rejects.len()])) as ArrayRef;
    let of_each = |text: fn(&Reject) -> Option<&str>| {
        Arc::new(rejects.iter().map(text).collect::<StringArray>()) as ArrayRef
    };
    let row_numbers: Int64Array = rejects.iter().map(|reject| reject.row.cast_signed()).collect();
    // Each entry is a column's name, its values, and whether it may hold NULLs.
    RecordBatch::try_from_iter_with_nullable([
        ("step", constant(Some(&attempt.assignment.step)), false),
        ("agent", constant(Some(&attempt.assignment.agent)), false),
        ("table", constant(work.name.clone().or_else(|| attempt.action.table()).as_deref()), true),
        ("row", Arc::new(row_numbers), false),
        ("column", of_each(|reject| reject.column.as_deref()), true),
        ("reason", of_each(|reject| Some(&reject.reason)), false),
        ("record", of_each(|reject| Some(&reject.record)), false),
    ])
    .or_fault(Code::Internal, "list the rejected rows")
}

/// Fills in each reject's record as the row was in the load's input, which is read again for that. A load finds its
/// bad rows only after it has converted them, or in the database. `rejects` must be sorted by row.
async fn restore_records(
    attempt: &Attempt,
    load: &Load,
    target: Option<&str>,
    rejects: &mut [Reject],
) -> Result<()> {
    let feeds_target = |name: Option<&str>| {
        load_for_table(load, name)
            .is_ok_and(|load| target.is_none_or(|target| target == load.destination.name()))
    };
    let tables = open_groups(attempt, load).await?;
    let is_wanted =
        |groups: &Vec<ShapeGroup>| groups.iter().any(|group| feeds_target(group.input.name.as_deref()));
    let Some(groups) = tables.into_iter().find(is_wanted) else { return Ok(()) };
    let scans: Vec<_> = groups.into_iter().map(|group| scan_all(group.input.table).batches).collect();
    let mut batches = stream::iter(scans).flatten().boxed();
    let mut remaining = rejects.iter_mut().peekable();
    let mut rows_before = 0;
    while remaining.peek().is_some()
        && let Some(batch) = batches.try_next().await?
    {
        // A reject's row counts from 1.
        while let Some(reject) =
            remaining.next_if(|reject| reject.row <= rows_before + batch.num_rows() as u64)
        {
            reject.record = record(&batch, usize::try_from(reject.row - rows_before - 1).unwrap_or_default());
        }
        rows_before += batch.num_rows() as u64;
    }
    Ok(())
}
