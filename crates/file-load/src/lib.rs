//! The sink of every file store, such as a folder or a bucket.
//!
//! A file is never changed in place. A load writes its whole next version as a *draft* that no reader sees, and commits
//! by putting the draft in the file's place. Avro and Parquet files, and folders to which each load adds a file, carry
//! their own *ledger*: the last batch that each load has committed, with its *receipt* of row counts.

mod columns;
mod drafting;
mod merge;
mod plan;
mod scratch;
mod transaction;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use async_trait::async_trait;
use futures::FutureExt;
use rowferry_connector::sink::{
    Begun, LoadInput, LoadPlan, PendingLedgerEntry, Receipt, Sink, same_target_fault,
};
use rowferry_connector::{CommitPermit, ConnectionSettings};
use rowferry_core::{Result, compute};
use rowferry_formats::storage::FileStore;
use rowferry_formats::{CheckCancelled, FileTarget, FileTargets};
use rowferry_job::Load;
use rowferry_sql_load::for_files::FileLedger;

use crate::transaction::{FileLoad, FileTransaction, may_skip_batches};

/// Loads rows into files. That work is blocking, so each method runs it on a separate thread.
pub struct FileSink(Arc<FileTargets>);

impl FileSink {
    pub fn boxed(connection: Arc<ConnectionSettings>, store: Arc<dyn FileStore>) -> Box<dyn Sink> {
        Box::new(Self(Arc::new(FileTargets { connection, store })))
    }
}

#[async_trait]
impl Sink for FileSink {
    /// Opens each input's file and reads its ledger. The batch counts as committed only if every file has it.
    async fn begin<'a>(&'a mut self, inputs: &'a [LoadInput]) -> Result<Begun<'a>> {
        let files = Arc::clone(&self.0);
        let inputs = inputs.to_vec();
        let loads = compute(move |producer| {
            let targets = open_targets(&files, &inputs, &|| producer.check())?;
            let excused = find_excused(&targets, &inputs);
            let mut loads = Vec::new();
            for ((target, mut input), is_excused) in targets.into_iter().zip(inputs).zip(excused) {
                if is_excused {
                    input.context.entry.follows = None;
                }
                let stored_receipt = read_ledger(&target, &input).map_err(|fault| input.blame(fault))?;
                loads.push(FileLoad { target, input, stored_receipt });
            }
            Ok(loads)
        })
        .await?;

        let stored_receipts: Option<Vec<Receipt>> = loads.iter().map(|load| load.stored_receipt).collect();
        Ok(match stored_receipts {
            Some(receipts) => Begun::Committed(receipts),
            None => Begun::Open(Box::new(FileTransaction::start(loads))),
        })
    }

    /// Describes what a load of these inputs would do, without changing anything.
    async fn plan(self: Box<Self>, inputs: Vec<LoadInput>) -> Result<LoadPlan> {
        compute(move |producer| {
            let targets = open_targets(&self.0, &inputs, &|| producer.check())?;
            let mut tables = Vec::new();
            for (target, input) in targets.iter().zip(&inputs) {
                let planned = producer.wait(plan::plan_file(target, input));
                tables.push(planned.map_err(|fault| input.blame(fault))?);
            }
            // A keyed load runs SQL too, but only in its scratch database, which does not concern the user.
            Ok(LoadPlan { tables, statements: Vec::new() })
        })
        .await
    }

    /// Deletes the file of a `transient` load at the end of its run, if this run has created it.
    async fn discard(
        self: Box<Self>,
        load: &Load,
        entry: &PendingLedgerEntry,
        was_loaded: bool,
        permit: CommitPermit,
    ) -> Result<()> {
        let load = load.clone();
        let entry = entry.clone();
        compute(move |producer| {
            let permit = permit.shared();
            let check_cancelled = || producer.check();
            let target = self.0.open(&load, &Schema::empty(), &check_cancelled)?;
            // A text file has no ledger to say which run has made it. There, only the coordinator's permit shows that
            // no later run has begun.
            let is_ours = match target.schema() {
                Some(_) => FileLedger::read(target.ledger(), &entry)?.is_transient_of_this_run(),
                None => was_loaded,
            };
            if is_ours {
                target.remove(&check_cancelled, &|| producer.wait(permit.clone()))?;
            }
            Ok(())
        })
        .await
    }
}

/// Opens the target of each input. Names that differ only in case count as one, since some stores ignore case.
fn open_targets(
    files: &FileTargets,
    inputs: &[LoadInput],
    check_cancelled: CheckCancelled<'_>,
) -> Result<Vec<FileTarget>> {
    let mut inputs_by_target = HashMap::new();
    let mut targets = Vec::new();
    for input in inputs {
        if let Some(other) = inputs_by_target.insert(input.target_name().to_lowercase(), input) {
            return Err(same_target_fault(other, input));
        }
        let target = files.open(&input.context.load, &input.schema, check_cancelled);
        targets.push(target.map_err(|fault| input.blame(fault))?.with_meter(&input.context.meter));
    }
    Ok(targets)
}

/// Says for each input whether its file need not have the batch before this one, as the other files' ledgers show.
fn find_excused(targets: &[FileTarget], inputs: &[LoadInput]) -> Vec<bool> {
    let mut ledgers = Vec::new();
    for (target, input) in targets.iter().zip(inputs).filter(|(_, input)| may_skip_batches(input)) {
        // A ledger that cannot be read is reported when its own file's turn comes.
        ledgers.extend(FileLedger::read(target.ledger(), &input.context.entry));
    }
    inputs.iter().map(|input| ledgers.iter().any(|ledger| ledger.excuses(input.target_name()))).collect()
}

/// Returns the stored receipt if the file has this batch already, and gives the load's script its stored state.
fn read_ledger(target: &FileTarget, input: &LoadInput) -> Result<Option<Receipt>> {
    let context = &input.context;
    if context.load.transient {
        return Ok(None);
    }
    // A load that matches new rows by key needs a file with the earlier rows. A load of several tables is exempt, since
    // a table may have just been added to it.
    let must_exist =
        context.load.load_type.is_keyed() && input.source_table.is_none() && !context.entry.is_from_start();
    let ledger = FileLedger::read(target.ledger(), &context.entry)?;
    ledger.admit_agents(context)?;
    let stored_receipt = ledger.committed(must_exist)?;
    ledger.restore_script_state(context, stored_receipt.is_some());
    Ok(stored_receipt)
}
