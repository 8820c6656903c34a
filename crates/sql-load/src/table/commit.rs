//! The transaction of a load, which writes all its tables together with its row in the ledger.
//!
//! The ledger is the target's own record of the last batch that each stream has committed, and a stream is one load
//! step of one job. A transient table lasts only for its run. A failpoint is a named place at which a test can crash
//! the process. The permit is the coordinator's consent to commit.

mod guard;
pub(crate) mod transient;

use std::collections::HashMap;

use async_trait::async_trait;
use rowferry_connector::sink::{
    GrantedPermit, InputContext, LoadInput, LoadPlan, Prepared, Receipt, Transaction, Written,
    same_target_fault,
};
use rowferry_core::{Result, fault};
use rowferry_job::{LoadType, TableName};

use self::guard::ProofGuard;
use super::{create, evolve, sites, table_set};
use crate::ledger::locate::locate_ledger;
use crate::ledger::record::CommittedBatch;
use crate::ledger::table::{LockedRow, TableLedger};
use crate::session::Session;
use crate::{ConstraintTiming, TargetColumn, linking};

/// The database transaction of one attempt at a load. Dropping its session rolls it back.
pub(crate) struct SqlTransaction<'a> {
    session: Session<'a>,
    inputs: &'a [LoadInput],
    /// The full name of each input's table.
    names: Vec<TableName>,
    /// A transient table has no ledger. It starts anew, so a second attempt cannot add to the first.
    ledger: Option<TableLedger<'a>>,
    /// The stream's last batch, as it was before the ledger's row was locked.
    earlier: Option<CommittedBatch>,
    /// The stream's last batch, as it is under the lock.
    last: CommittedBatch,
    /// Whether `last` is the batch that this attempt brings.
    is_committed: bool,
    /// The columns of each table, if the tables had to be defined before the transaction began.
    defined_columns: Option<Vec<Vec<TargetColumn>>>,
    /// Checks that the tables still have the rows of earlier batches, and stores proofs of that for the next batch.
    /// `write` sets this and `numbered_columns`, and `prepare` uses them.
    guard: Option<ProofGuard<'a>>,
    /// For each table, the columns that its input feeds, and that a sequence might number otherwise.
    numbered_columns: Vec<Vec<String>>,
}

impl<'a> SqlTransaction<'a> {
    /// Opens the transaction and locks the stream's row in the ledger, which waits for any other attempt to end.
    pub(crate) async fn begin(mut session: Session<'a>, inputs: &'a [LoadInput]) -> Result<Self> {
        let names = locate_tables(&mut session, inputs).await?;
        let Some(LoadInput { context, .. }) = inputs.first() else {
            return Err(fault!(Internal, "a load needs an input"));
        };
        let mut ledger = None;
        let mut earlier = None;
        if !context.load.transient {
            let (located, last) = locate_ledger(&mut session, &context.entry, &names).await?;
            rowferry_core::failpoint("ledger.creating");
            if last.is_none() {
                located.create(&mut session).await?;
            }
            rowferry_core::failpoint("ledger.created");
            ledger = Some(located);
            earlier = last.map(|last| last.with_names_of(inputs));
        }
        let mut defined_columns = None;
        if !session.dialect.has_transactional_ddl() {
            defined_columns = Some(define_all(&mut session, &names, inputs, earlier.as_ref()).await?);
        }
        session
            .begin(if context.rejects.are_kept() {
                ConstraintTiming::AtOnce
            } else {
                ConstraintTiming::AtCommit
            })
            .await?;
        let LockedRow { last, is_committed } = match &ledger {
            Some(ledger) => ledger.lock(&mut session).await?,
            None => LockedRow::default(),
        };
        let last = last.with_names_of(inputs);
        for input in inputs {
            last.restore_script_state(input.source_table.as_ref(), &input.context, is_committed);
        }
        Ok(Self {
            session,
            inputs,
            names,
            ledger,
            earlier,
            last,
            is_committed,
            defined_columns,
            guard: None,
            numbered_columns: Vec::new(),
        })
    }

    /// Returns the ledger's receipt for each input, if an earlier attempt has committed this batch.
    pub(crate) fn stored_receipts(&self) -> Option<Vec<Receipt>> {
        if !self.is_committed {
            return None;
        }
        Some(self.inputs.iter().map(|input| self.last.receipt_of(input.source_table.as_ref())).collect())
    }

    /// Runs the rest of the load in a session that only records its statements, and so needs no permit.
    pub(crate) async fn into_plan(mut self) -> Result<LoadPlan> {
        let receipts: Vec<Receipt> = self.write().await?.iter().map(|written| written.receipt).collect();
        self.prepare(&receipts).await?;
        self.session.commit().await?;
        Ok(self.session.plan.unwrap_or_default())
    }

    /// Moves the tables' sequences past the loaded values. A sequence is outside the transaction, so it moves before
    /// the commit: a gap does no harm.
    async fn advance_sequences(&mut self, receipts: &[Receipt]) -> Result<()> {
        for (index, receipt) in receipts.iter().enumerate() {
            let columns: Vec<&str> = self.numbered_columns[index].iter().map(String::as_str).collect();
            if columns.is_empty() || receipt.inserted + receipt.updated == 0 || self.session.is_planning() {
                continue;
            }
            for note in self.session.database.advance_sequences(&self.names[index], &columns).await? {
                self.inputs[index].context.meter.note(note);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for SqlTransaction<'_> {
    fn has_locked_ledger(&self) -> bool {
        self.ledger.is_some()
    }

    /// Writes the rows of the inputs without committing them, and returns a result for each input.
    async fn write(&mut self) -> Result<Vec<Written>> {
        let session = &mut self.session;
        let columns = match self.defined_columns.take() {
            Some(columns) => columns,
            None => define_all(session, &self.names, self.inputs, self.earlier.as_ref()).await?,
        };
        self.guard = self.ledger.clone().map(|ledger| ProofGuard::new(ledger, &self.last));
        for ((name, input), columns) in self.names.iter().zip(self.inputs).zip(&columns) {
            if let Some(guard) = &mut self.guard {
                guard.check(session, name, input, columns).await.map_err(|fault| input.blame(fault))?;
            }
            self.numbered_columns.push(numbered_columns(input, columns)?);
        }

        let receipts = table_set::write_tables(session, &self.names, self.inputs, &columns).await?;
        let mut written = Vec::new();
        for (input, receipt) in self.inputs.iter().zip(receipts) {
            // A load that matches rows by key has checked each statement's count, so it leaves no total to check.
            let is_keyed = input.context.load.load_type.is_keyed();
            written
                .push(Written { receipt, rows_taken: if is_keyed { None } else { Some(receipt.inserted) } });
        }
        Ok(written)
    }

    /// Records the batch in the ledger, and does the other slow work that must precede the commit.
    async fn prepare(&mut self, receipts: &[Receipt]) -> Result<Prepared> {
        self.advance_sequences(receipts).await?;
        if let Some(ledger) = &self.ledger
            && let Some(guard) = self.guard.take()
        {
            let mut tables = Vec::new();
            for (input, receipt) in self.inputs.iter().zip(receipts) {
                tables.push((input.source_table.as_ref(), input.context.script_state.as_ref(), *receipt));
            }
            let mut committed = self.last.next(ledger.entry, tables);
            committed.proofs = guard.renew(&mut self.session, &committed.total).await?;
            ledger.advance(&mut self.session, &committed).await?;
        }
        rowferry_core::failpoint("load.written");
        Ok(Prepared::ReadyToCommit)
    }

    async fn commit(mut self: Box<Self>, _permit: GrantedPermit) -> Result<()> {
        rowferry_core::failpoint("load.permitted");
        self.session.commit().await?;
        rowferry_core::failpoint("load.committed");
        Ok(())
    }
}

/// Lists the columns that the input feeds, and that a sequence might number otherwise.
fn numbered_columns(input: &LoadInput, columns: &[TargetColumn]) -> Result<Vec<String>> {
    let sources = linking::sources_of(&input.context.load, &input.schema, columns)?;
    let mut numbered = Vec::new();
    for (column, source) in columns.iter().zip(sources) {
        if source.is_some() && column.has_default && !column.computed {
            numbered.push(column.name.clone());
        }
    }
    Ok(numbered)
}

/// Returns the full name of each input's table. It fails if two inputs have the same one.
async fn locate_tables(session: &mut Session<'_>, inputs: &[LoadInput]) -> Result<Vec<TableName>> {
    let mut names = Vec::new();
    let mut taken = HashMap::new();
    for input in inputs {
        let name = session
            .database
            .locate(&input.target_name().parse()?)
            .await
            .map_err(|fault| input.blame(fault))?;
        if name.is_reserved() {
            return Err(fault!(Denied, "names that start with `_rowferry_` are rowferry's own")
                .with_hint("load another table"));
        }
        let comparable = if session.dialect.has_case_sensitive_names() {
            name.quoted()
        } else {
            name.quoted().to_lowercase()
        };
        if let Some(other) = taken.insert(comparable, input) {
            return Err(same_target_fault(other, input));
        }
        names.push(name);
    }
    Ok(names)
}

/// Creates or alters each table, and returns their columns. `earlier` is the stream's last batch.
async fn define_all(
    session: &mut Session<'_>,
    names: &[TableName],
    inputs: &[LoadInput],
    earlier: Option<&CommittedBatch>,
) -> Result<Vec<Vec<TargetColumn>>> {
    let mut all = Vec::new();
    for (name, input) in names.iter().zip(inputs) {
        all.push(define(session, name, input, earlier).await.map_err(|fault| input.blame(fault))?);
    }
    evolve::widen_tables(session, names, inputs, &mut all).await?;
    Ok(all)
}

/// Creates the table or adapts it to the input as need be, and returns its columns.
async fn define(
    session: &mut Session<'_>,
    name: &TableName,
    input: &LoadInput,
    earlier: Option<&CommittedBatch>,
) -> Result<Vec<TargetColumn>> {
    let InputContext { load, entry, .. } = &input.context;
    // Plain inserts may run concurrently. Any load that looks at the table first must lock its name.
    let is_plain = load.load_type == LoadType::Insert
        && !(load.require_empty || load.transient)
        && !load.drift.adds_columns();
    let mut columns = if is_plain { session.database.columns(name).await? } else { None };
    if columns.is_none() {
        session.lock_name(name).await?;
        columns = session.database.columns(name).await?;
    }
    if load.transient && columns.take().is_some() {
        transient::drop_for_load(session, name, entry).await?;
    }
    let was_loaded = earlier.is_some_and(|earlier| earlier.includes(input.source_table.as_ref()));
    let columns = match columns {
        Some(mut columns) if was_loaded => {
            for group in input.groups() {
                let relaxed =
                    create::relax_dropped_columns(session, name, &group.context, &group.schema, columns);
                columns = relaxed.await.map_err(|fault| group.blame_sites(fault))?;
            }
            columns
        }
        Some(columns) => columns,
        None => {
            // A missing table is an error if the input builds on earlier batches, unless the table is new among the
            // load's several tables.
            if was_loaded || input.source_table.is_none() {
                entry.check_may_be_new().map_err(|fault| {
                    sites::blame_continuing(fault, &input.context)
                        .needing_reset(input.source_table.as_deref())
                })?;
            }
            sites::check_keys_agree(input)?;
            sites::check_round_may_create(input)?;
            let comment = if load.transient { Some(transient::owner_comment(entry)) } else { None };
            create::create_target(session, name, load, &input.schema, &input.key, comment.as_deref()).await?
        }
    };
    create::check_groups_link(input, &columns)?;
    create::add_missing_columns(session, name, load, &input.schema, columns).await
}
