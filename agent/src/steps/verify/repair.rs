//! Repairs a target after `verify` has found differences. The differences become upserts and deletes like those from a
//! database's change log, and one load applies them.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use futures::FutureExt;
use rowferry_connector::Intent;
use rowferry_connector::sink::{InputContext, LoadInput, PendingLedgerEntry, run_load};
use rowferry_core::{Code, OrFault, Result, fault};
use rowferry_data::{Tags, build_batch, changes, convert};
use rowferry_job::{Drift, Load, LoadType};
use rowferry_mapping::Table;
use rowferry_proto::v1;

use super::hashing::{Role, RowHasher};
use crate::steps::context::Attempt;
use crate::steps::input_table::scan_all;
use crate::steps::load_target::ledger_entry;

/// The changes that would make one table of the target equal to its source.
pub(super) struct TableRepair {
    /// The table's name at the source, if it is one of several.
    pub source_table: Option<String>,
    pub load: Load,
    pub changes: Table,
}

/// Says why the differences in `comparison` cannot be repaired safely, if they cannot. `journal_forbids` says that the
/// source's journal or diff has changes still to be loaded that need the target as it is.
pub(super) fn objection<'a>(
    verification: &'a v1::Verification,
    comparison: &v1::Comparison,
    target_repeats_a_key: bool,
    journal_forbids: bool,
) -> Option<&'a str> {
    let objection = if !verification.objection.is_empty() {
        verification.objection.as_str()
    } else if comparison.extra > 0 && comparison.key.is_empty() {
        "without a key, no row of the target can be singled out; \
         give the load a `key`, or load it anew with `type: replace`"
    } else if target_repeats_a_key {
        "the target has several rows for one key; remove the ones that it should not have"
    } else if comparison.extra > 0 && verification.keeps_extra {
        "each run adds to this target, so its extra rows may be those of earlier runs; \
         remove them yourself if they are not"
    } else if verification.adds_new_rows && comparison.source_moved != Some(false) {
        "the next run would add the source's new rows once more; run the job first"
    } else if journal_forbids {
        "the transfer has changes to come that need the target's rows as they are; run the job first"
    } else {
        return None;
    };
    Some(objection)
}

/// The columns of a repair's changes: those of the compared `rows`, and then those that describe a change.
pub(super) fn change_schema(rows: &Schema) -> SchemaRef {
    // No column keeps the tag that marks it as holding agents' names.
    let fields = rows.fields().iter().map(|field| field.as_ref().clone().with_agent_names(false));
    Arc::new(Schema::new(fields.chain(changes::fields()).collect::<Vec<_>>()))
}

/// Makes the change `operation` for each `chosen` row of `batch`, with sequence numbers that continue from
/// `changes_before`. A row to delete comes from the target, so its key is converted to the source's types, and its
/// other values are left out.
pub(super) fn make_changes(
    schema: &SchemaRef,
    hasher: &RowHasher,
    batch: &RecordBatch,
    chosen: Vec<bool>,
    operation: &str,
    changes_before: u64,
) -> Result<RecordBatch> {
    let batch = filter_record_batch(batch, &chosen.into()).or_fault(Code::Internal, "select rows")?;
    let count = batch.num_rows();
    let mut columns = Vec::<ArrayRef>::new();
    for ((values, field), column) in batch.columns().iter().zip(schema.fields()).zip(&hasher.columns) {
        columns.push(match (operation, column.role) {
            (changes::DELETE, Role::Key) => convert(values, field.data_type()).map_err(|error| {
                let name = field.name();
                fault!(
                    BadValue,
                    "an extra row's `{name}` is nothing that the source could hold ({})",
                    error.cause
                )
                .with_hint("remove that row yourself")
            })?,
            (changes::DELETE, _) => new_null_array(field.data_type(), count),
            _ => Arc::clone(values),
        });
    }
    // These columns are in the order of `changes::fields`.
    let constant = |text| Arc::new(StringArray::new_repeated(text, count)) as ArrayRef;
    let sequence = Int64Array::from_iter_values((changes_before.cast_signed() + 1..).take(count));
    let time = TimestampMicrosecondArray::from_value(chrono::Utc::now().timestamp_micros(), count)
        .with_timezone("UTC");
    let nulls = new_null_array(&DataType::Utf8, count);
    columns.extend([
        constant(operation),
        Arc::new(sequence),
        Arc::new(time),
        Arc::clone(&nulls),
        constant(""),
        nulls,
    ]);
    build_batch(schema, columns, count)
}

/// Applies all repairs in one transaction, under a name of their own in the target's ledger of committed loads. This
/// needs no consent from the coordinator (no commit permit), because no run of the job is under way, and doing it twice
/// changes nothing.
pub(super) async fn apply(attempt: &Attempt, repairs: Vec<TableRepair>, source_agent: &str) -> Result<()> {
    let entry = ledger_entry(attempt)?;
    let entry = PendingLedgerEntry {
        stream: format!("{}#repair/{source_agent}", entry.stream),
        follows: None,
        ..entry
    };
    let scratch = attempt.scratch_folder();
    let to_input = |TableRepair { source_table, load, changes }| {
        // The changes have been through the load's `columns` and script already. Without a key, they only add rows.
        let has_key = !changes.key.is_empty();
        let load = Load {
            load_type: if has_key { LoadType::Apply } else { LoadType::Insert },
            of_changes: has_key,
            of_fleet: false,
            script: None,
            key: changes.key.clone(),
            columns: Default::default(),
            automap: true,
            drift: Drift::Ignore,
            latest_by: None,
            require_empty: false,
            ..load
        };
        let context = InputContext {
            load,
            entry: entry.clone(),
            row_count: Arc::new(changes.rows.into()),
            rejected_upstream: 0,
            files_withheld: false,
            rejects: Default::default(),
            provenance: Default::default(),
            meter: Default::default(),
            script_state: None,
            overrides_script_state: false,
            awaits_sites: false,
            has_other_groups: false,
            scratch: scratch.into(),
        };
        LoadInput::new(source_table, context, scan_all(changes))
    };
    let inputs: Vec<LoadInput> = repairs.into_iter().map(to_input).collect();
    let Some(load) = inputs.first().map(|input| input.context.load.clone()) else { return Ok(()) };
    let sink = attempt.connections.get(&load.connection)?.sink(&load, Intent::Write, scratch).await?;
    run_load(sink, inputs, async { Ok(()) }.boxed()).await?;
    Ok(())
}
