//! The load step, which writes a work table to a target. This file prepares the rows and reports the counts; the
//! connector's sink writes and commits them. It also plans and previews a load, and removes a transient target.
//!
//! The target's *ledger* records the last batch that each load has committed there, where a batch is the rows of one
//! run. A commit needs the coordinator's consent, the *commit permit*. A *transient* target exists only during a run.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{FutureExt, StreamExt, TryFutureExt};
use rowferry_connector::Intent;
use rowferry_connector::sink::{InputContext, LoadInput, PendingLedgerEntry, Receipt, run_load};
use rowferry_core::{Code, Counts, Meter, Result, fault};
use rowferry_data::{Rejects, Rows};
use rowferry_job::{Load, LoadType, Map};
use rowferry_mapping::Table;
use rowferry_proto::v1::Purpose;
use rowferry_worktable::Contents;

use super::columns::read_side_table;
use super::context::{Attempt, TableWork};
use super::input_table::{InputTable, combined_digest, scan_all};
use super::load_target::{
    check_may_load_in_rounds, ledger_entry, load_for_table, open_groups, transfer_from_target,
};
use super::script::StepScript;
use super::shapes::{self, ShapeGroup, blame_shape};
use super::work_tables::open_only_input;
use super::{changes, plan, preview, rejects, route};
use crate::output::StepOutput;

/// Loads the step's input, or does whatever else the attempt's purpose names.
pub(super) async fn run(attempt: &Attempt, load: &Load) -> Result<StepOutput> {
    let connection = attempt.connections.get(&load.connection)?;
    let purpose = attempt.purpose();
    if purpose == Purpose::Sample && attempt.assignment.trace {
        return trace_script(attempt, load).await;
    }
    if purpose == Purpose::Sample {
        return preview_target(attempt, load).await;
    }
    check_may_load_in_rounds(attempt, load)?;
    let intent = if purpose == Purpose::Plan { Intent::Plan } else { Intent::Write };
    let sink = connection.sink(load, intent, attempt.scratch_folder()).await?;
    if purpose == Purpose::Discard {
        let entry = ledger_entry(attempt)?;
        sink.discard(load, &entry, attempt.assignment.was_loaded, attempt.commit_permit()).await?;
        return Ok(StepOutput::default());
    }

    let script = StepScript::prepare(attempt).await?;
    let inputs = prepare_inputs(attempt, load, &script).await?;
    if purpose == Purpose::Plan {
        let plans = plan::describe_load(attempt, load, sink.plan(inputs).await?)?;
        return Ok(StepOutput { plans, ..StepOutput::default() });
    }
    route::check_no_leftovers(attempt, &inputs).await?;
    // No row may be left out of a commit before it is stored as a reject.
    let committing = attempt.clone();
    let permit = async move {
        rejects::store(&committing).await?;
        committing.commit_permit().await
    };
    let counters: Vec<_> =
        inputs.iter().map(|input| (input.context.meter.clone(), input.context.row_count.clone())).collect();
    let receipts = run_load(sink, inputs, permit.boxed()).await?;
    for ((meter, row_count), receipt) in counters.into_iter().zip(receipts) {
        count_receipt(&meter, row_count.load(Ordering::Relaxed), receipt);
    }
    let position = if script.keeps_state { Some(script.save_states(attempt.position()?)) } else { None };
    Ok(StepOutput { position, ..StepOutput::default() })
}

/// Replaces the running counts of one table by the final ones, which the sink's receipt has.
fn count_receipt(meter: &Meter, read: u64, receipt: Receipt) {
    let Receipt { skipped, rejected, inserted, updated, deleted, unchanged, unmatched } = receipt;
    meter.join_groups();
    let written = read.saturating_sub(skipped + rejected);
    meter.update(|counts| {
        *counts = Counts {
            read,
            written,
            skipped,
            rejected,
            inserted,
            updated,
            deleted,
            unchanged,
            unmatched,
            ..*counts
        };
    });
}

/// Makes what the sink takes for each table of the load's input.
async fn prepare_inputs(attempt: &Attempt, load: &Load, script: &StepScript) -> Result<Vec<LoadInput>> {
    let groups = open_groups(attempt, load).await?;
    let tables = groups.iter().map(|groups| shapes::unite(groups)).collect::<Result<Vec<_>>>()?;
    let mut entry = ledger_entry(attempt)?;
    if builds_on_no_batch(load, &entry, &tables) {
        entry.follows = None;
    }
    entry.digest = combined_digest(&tables);
    let mut inputs = Vec::new();
    for (table, groups) in tables.into_iter().zip(groups) {
        let has_namesakes = table.provenance.of_fleet && !load.destination.has_source_schema();
        let state_name = match &table.name {
            Some(name) if has_namesakes => Some(script.namesake(name)),
            name => name.clone(),
        };
        let load = load_for_table(load, table.name.as_deref())?;
        // The counts of several tables are reported under their targets' names.
        let work = attempt.whole.for_table(table.name.is_some().then(|| load.destination.name()));
        let table_load = TableLoad {
            attempt,
            load,
            entry: &entry,
            script,
            state_name,
            has_several_groups: groups.len() > 1,
        };
        let mut input = table_load.prepare(&work, table, groups).await.map_err(|fault| work.blame(fault))?;
        input.has_namesakes = has_namesakes;
        inputs.push(input);
    }
    Ok(inputs)
}

/// Whether the input has all rows of all its tables, so that the ledger may be at any earlier batch.
fn builds_on_no_batch(load: &Load, entry: &PendingLedgerEntry, tables: &[InputTable]) -> bool {
    let has_all_rows = |table: &InputTable| {
        if entry.follows == Some(0) {
            // The load has committed nothing yet. A first batch of new rows must not come twice, so only one that
            // replaces the target's rows may pass.
            let reloads = table.provenance.agents.values().all(|span| span.reloads);
            return load.of_changes && load.load_type.is_keyed() && reloads;
        }
        // Some agents of a pattern may be offline, and their rows are in the earlier batches. `false` says that the
        // input has only new rows.
        !load.of_fleet && entry.for_input(load, &table.provenance, false).is_from_start()
    };
    tables.iter().all(|table| table.contents == Contents::Full || has_all_rows(table))
}

/// The load of one table. Its rows come in a *group* for each shape that they have at their sites.
struct TableLoad<'a> {
    attempt: &'a Attempt,
    /// The job's step, with the name of this table's target filled in.
    load: Load,
    entry: &'a PendingLedgerEntry,
    script: &'a StepScript,
    /// The table's name in the script's stored state.
    state_name: Option<String>,
    has_several_groups: bool,
}

impl TableLoad<'_> {
    /// Makes what the sink takes for the `whole` table. It refuses to erase a target's rows if the input has only new
    /// ones.
    async fn prepare(
        &self,
        work: &TableWork,
        whole: InputTable,
        mut groups: Vec<ShapeGroup>,
    ) -> Result<LoadInput> {
        let erases = self.load.load_type == LoadType::Replace || self.load.scd.close_missing;
        if erases && whole.contents != Contents::Full {
            return Err(fault!(Refused, "the input has only new rows, and the load would erase the others")
                .with_hint("use `upsert`"));
        }
        // A pipelined load (`head_start`) begins while its input is still being written, and does not know yet how many
        // rows will come.
        let expected = if self.attempt.assignment.head_start { 0 } else { whole.table.rows };
        work.meter.update(|counts| counts.expected = expected);
        if !self.has_several_groups
            && let Some(only) = groups.pop()
        {
            return self.prepare_group(work, only).await;
        }
        let mut inputs = Vec::new();
        let mut rows_before = 0;
        for group in groups {
            let work = work.for_group(rows_before);
            rows_before += group.input.table.rows;
            inputs.push(self.prepare_group(&work, group).await?);
        }
        let context = InputContext { has_other_groups: false, ..self.context(work, &whole)? };
        Ok(LoadInput::of_groups(whole.name, context, inputs))
    }

    /// Makes what the sink takes for one group: its rows after the load's `columns` and script, and the facts about them.
    async fn prepare_group(
        &self,
        work: &TableWork,
        ShapeGroup { turn, input }: ShapeGroup,
    ) -> Result<LoadInput> {
        let context = self.context(work, &input)?;
        let InputTable { name, table, provenance, sites, segments, .. } = input;
        let blame = |fault| blame_shape(fault, &sites, self.has_several_groups);
        let is_one_of_many = work.name.is_some() || self.has_several_groups;
        let rows = compute_columns(self.attempt, work, table, &self.load, is_one_of_many).await;
        let rows = rows.map_err(|fault| blame(fault.within("`columns`")))?.metered(&work.meter);
        let rows = self.script.apply(work, self.state_name.as_deref(), &provenance, rows).map_err(blame)?;
        let mut input = LoadInput::new(name, context, rows);
        input.sites = sites;
        input.turn = turn;
        // The sink may copy one of the input's Parquet files (a segment) in place of its rows, so it is offered none if
        // a script or a map comes between.
        if self.load.script.is_none() && self.load.expressions().is_empty() {
            input.segments = segments;
        }
        Ok(input)
    }

    /// Describes the rows of `input` for the sink.
    fn context(&self, work: &TableWork, input: &InputTable) -> Result<InputContext> {
        let state_name = self.state_name.as_deref();
        Ok(InputContext {
            load: self.load.clone(),
            entry: self.entry.for_input(&self.load, &input.provenance, input.contents == Contents::Full),
            row_count: Arc::clone(&input.row_count),
            rejected_upstream: input.gaps.rejected,
            files_withheld: input.gaps.withheld,
            rejects: work.rejects.clone(),
            provenance: input.provenance.clone(),
            meter: work.meter.clone(),
            script_state: self.script.keeps_state.then(|| self.script.state(state_name)),
            overrides_script_state: self
                .attempt
                .position()?
                .of(state_name)
                .is_some_and(|position| position.overrides),
            awaits_sites: self.attempt.assignment.awaits_sites,
            has_other_groups: self.has_several_groups,
            scratch: self.attempt.scratch_folder().into(),
        })
    }
}

/// Reads a load's input, and adds a column for each expression in its `columns`, named after its target column.
/// `is_one_of_many` says that the load has other tables or groups.
async fn compute_columns(
    attempt: &Attempt,
    work: &TableWork,
    table: Table,
    load: &Load,
    is_one_of_many: bool,
) -> Result<Rows> {
    let set = load.expressions();
    if set.is_empty() {
        return Ok(scan_all(table));
    }
    let key = table.key.clone();
    let mapper = attempt.host.mapper.clone();
    let of_changes = load.of_changes;
    let start_map = async move |table, rejects: Rejects| {
        if of_changes {
            changes::map_changes(&mapper, table, set.clone(), None, &rejects).await
        } else {
            mapper.run(&Map::Shape { set: set.clone(), filter: None }, vec![table], &rejects).await
        }
    };
    if !is_one_of_many {
        return Ok(Rows { key, ..start_map(table, work.rejects.clone()).await? });
    }
    // The maps of many tables must not all run at once. So this one is started only to learn its columns, and
    // again when the sink asks for its rows.
    let schema = start_map(table.clone(), Rejects::up_to(attempt.assignment.reject)).await?.schema;
    let rejects = work.rejects.reserve();
    let batches = async move { Ok(start_map(table, rejects).await?.batches) }.try_flatten_stream().boxed();
    Ok(Rows { schema, key, batches })
}

/// Shows what the load's script does to the first rows of its input, without opening the target.
async fn trace_script(attempt: &Attempt, load: &Load) -> Result<StepOutput> {
    let tables =
        preview::choose_tables(attempt, open_only_input(attempt).await?, |input| input.name.as_deref())?;
    let InputTable { name, table, provenance, .. } =
        tables.into_iter().next().ok_or_else(|| fault!(Internal, "a load needs an input"))?;
    let script = StepScript::prepare(attempt).await?;
    let rows = compute_columns(attempt, &attempt.whole, table, load, false).await?;
    let rows = script.apply(&attempt.whole, name.as_deref(), &provenance, rows)?;
    preview::show_rows(preview::limit_rows(rows, attempt.assignment.limit)?).await
}

/// Shows the first rows that the target holds now.
async fn preview_target(attempt: &Attempt, load: &Load) -> Result<StepOutput> {
    let table = attempt.assignment.only.as_deref();
    // An empty name means that the load has several tables, and the user has chosen none.
    if table == Some("") {
        return Err(fault!(BadUsage, "the load has several tables")
            .with_hint("say whose target to show with --table"));
    }
    let transfer = transfer_from_target(&load_for_table(load, table)?);
    let rows = match read_side_table(attempt, &transfer).await {
        Err(fault) if fault.code == Code::NotFound => {
            return Err(fault!(NotFound, "the target does not exist yet")
                .with_hint("preview the load's input, or see its `plan`"));
        }
        rows => rows?,
    };
    preview::show_rows(rows.first(attempt.assignment.limit.unwrap_or_default())).await
}
