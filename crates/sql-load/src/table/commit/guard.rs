//! Keeps a load of new rows from continuing in a table that has lost its earlier rows, as by a TRUNCATE.
//!
//! The ledger has a [`Proof`] of each table's identity and rows. It is checked before the load writes, and renewed
//! afterwards. Streams that share a table warn each other through [`notices`].
//!
//! The ledger is the target's own record of the last batch that each stream has committed, and a stream is one load
//! step of one job. An input's [`Basis`] says whether it has all rows (`Whole`), all rows so far (`FromStart`) or only
//! new rows (`Continued`), or merely repairs or deletes rows (`Unrelated`).
//!
//! A table's `incarnation` is what the catalog says of its identity and storage, which shows whether the table was
//! created again or, in some engines, truncated.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_connector::sink::{Basis, LoadInput, Receipt, name_agents};
use rowferry_core::{Fault, Result, SiteBlame, fault, random_hex};
use rowferry_job::{LoadType, TableName};

use crate::TargetColumn;
use crate::ledger::notices;
use crate::ledger::proof::{Deletion, EMPTIED, ObservedTable, Proof};
use crate::ledger::record::CommittedBatch;
use crate::ledger::table::TableLedger;
use crate::session::Session;
use crate::table::sites::{admit_restarting, blame_continuing};

/// The proofs of one load, between their check and their renewal.
pub(super) struct ProofGuard<'a> {
    ledger: TableLedger<'a>,
    /// The proofs of the last batch. A table that this batch lacks keeps its proof.
    proofs: BTreeMap<String, Proof>,
    checked: Vec<CheckedTable>,
    /// The tables from which this load deletes rows that other streams have loaded.
    deleting: Vec<ObservedTable>,
    /// This and `other_proofs` are read when they are first needed.
    ledger_facts: Option<LedgerFacts>,
    other_proofs: Option<Vec<Proof>>,
}

/// What is known of the ledger table itself.
#[derive(Clone)]
struct LedgerFacts {
    /// A value that differs in every restored copy of the ledger table, and so reveals a restore from a backup.
    origin: Option<String>,
    has_notices: bool,
}

/// A table that may be written, and whose proof is to be renewed.
struct CheckedTable {
    /// The name under which the ledger keeps the table's proof.
    source: String,
    table: ObservedTable,
    /// The last batch's proof, if it holds.
    proof: Option<Proof>,
    /// If a table that many agents feed has lost its rows, the agents that have sent theirs again since.
    restarted: Option<BTreeSet<String>>,
    /// The input has nothing for the table.
    is_idle: bool,
}

impl<'a> ProofGuard<'a> {
    pub(super) fn new(ledger: TableLedger<'a>, last: &CommittedBatch) -> Self {
        // `entry.follows` is the batch that the target must have already. Without one, as after a reset or with another
        // target, nothing is expected of the tables.
        let proofs = if ledger.entry.follows.is_some() { last.proofs.clone() } else { BTreeMap::new() };
        Self {
            ledger,
            proofs,
            checked: Vec::new(),
            deleting: Vec::new(),
            ledger_facts: None,
            other_proofs: None,
        }
    }

    /// Checks one table before the load writes to it. Fails if the input builds on rows that the table has lost, or
    /// that a crash would lose because the table is unlogged. It also tells the table's other streams if it finds their
    /// rows lost, and notes what [`Self::renew`] will need.
    pub(super) async fn check(
        &mut self,
        session: &mut Session<'_>,
        name: &TableName,
        input: &LoadInput,
        columns: &[TargetColumn],
    ) -> Result<()> {
        let context = &input.context;
        let source = input.source_table.clone().unwrap_or_default();
        let mut proof = self.proofs.remove(&source);
        // If nothing but this load's own ALTER TABLE has rewritten the table, the proof holds for the new storage.
        if let Some(proof) = &mut proof
            && let Some(rewrite) = session.rewrites.iter().find(|rewrite| rewrite.table == *name)
            && rewrite.storage_before == proof.storage
        {
            proof.storage.clone_from(&rewrite.storage_after);
        }
        // With `require_empty`, someone is meant to take the rows away after each batch.
        if context.load.require_empty {
            return Ok(());
        }
        let Some(mut table) = ObservedTable::find(session, name, columns).await? else { return Ok(()) };
        if table.incarnation.is_unlogged && matches!(context.entry.basis, Basis::FromStart | Basis::Continued)
        {
            return Err(fault!(
                Refused,
                "the load brings only new rows, and a crash of the server would empty the unlogged target"
            )
            .with_hint(format!(
                "run `ALTER TABLE {} SET LOGGED`, or the same for each of its partitions",
                name.quoted()
            ))
            .blaming_target());
        } else if session.is_planning() {
            return Ok(());
        }
        if context.entry.basis != Basis::Whole && self.ledger_facts(session).await?.has_notices {
            table.deletion = notices::last_deletion(&self.ledger, session, name).await?;
        }
        if context.entry.basis == Basis::Unrelated {
            if context.load.load_type == LoadType::Delete && context.rows() > 0 {
                self.check_before_deleting(session, table).await?;
            }
            return Ok(());
        }
        let mut restarted = proof.as_ref().and_then(|proof| proof.restarted.clone());
        if context.entry.basis != Basis::Whole
            && let Some(earlier) = &proof
            && let Some(cause) = self.find_loss(session, &table, earlier).await?
        {
            if context.entry.basis == Basis::Continued {
                return Err(blame_continuing(lost_rows_fault(input, cause), context));
            }
            // `of_fleet` says that many agents feed the table. Each of them must then send all its rows again.
            restarted = if context.load.of_fleet { Some(BTreeSet::new()) } else { None };
            proof = None;
        }
        if let Some(restarted) = &mut restarted {
            admit_agents(input, restarted)?;
        }
        if context.rows() > 0 && (proof.is_none() || context.entry.basis == Basis::Whole) {
            self.tell_others_if_empty(session, &table).await?;
        }
        if context.entry.basis != Basis::Whole {
            let is_idle = context.rows() == 0 && !context.concerns_existing_rows();
            self.checked.push(CheckedTable { source, table, proof, restarted, is_idle });
        }
        Ok(())
    }

    /// Reads the ledger table's origin, which differs in every restored copy, and whether it has notices. The result is
    /// cached.
    async fn ledger_facts(&mut self, session: &mut Session<'_>) -> Result<LedgerFacts> {
        if let Some(facts) = &self.ledger_facts {
            return Ok(facts.clone());
        }
        let origin = session.database.incarnation(&self.ledger.table).await?.and_then(|ledger| ledger.origin);
        let facts = LedgerFacts { origin, has_notices: notices::has_notices(&self.ledger, session).await? };
        Ok(self.ledger_facts.insert(facts).clone())
    }

    /// Says what has happened to the table, if it no longer has the rows that `proof` stands for.
    async fn find_loss(
        &mut self,
        session: &mut Session<'_>,
        table: &ObservedTable,
        proof: &Proof,
    ) -> Result<Option<&'static str>> {
        let facts = self.ledger_facts(session).await?;
        // A table that was empty already has lost nothing more.
        if proof.contents.as_ref().is_some_and(|contents| contents.rows == 0) {
            return Ok(None);
        } else if facts.has_notices && notices::is_reported_lost(&self.ledger, session, proof).await? {
            return Ok(Some(EMPTIED));
        }
        table.find_loss(session, proof, facts.origin.as_deref()).await
    }

    /// Returns the proofs that other streams have of this table.
    async fn other_proofs(&mut self, session: &mut Session<'_>, table: &ObservedTable) -> Result<Vec<Proof>> {
        if self.other_proofs.is_none() {
            self.other_proofs = Some(notices::other_proofs(&self.ledger, session).await?);
        }
        let name = table.name.quoted();
        Ok(self.other_proofs.iter().flatten().filter(|proof| proof.table == name).cloned().collect())
    }

    /// Tells the table's other streams that their rows are lost, before this load's rows hide that from them.
    async fn tell_others_if_empty(&mut self, session: &mut Session<'_>, table: &ObservedTable) -> Result<()> {
        if !table.is_empty(session).await? {
            return Ok(());
        }
        for proof in self.other_proofs(session, table).await? {
            // The other stream may have committed its first rows since the first look.
            if table.is_empty(session).await? {
                notices::report_lost(&self.ledger, session, &proof).await?;
            }
        }
        Ok(())
    }

    /// Prepares for a `delete` load in an engine where only the rows show a truncation, since other streams must not
    /// mistake this load's deletes for a truncation. A stream whose rows are lost already is told so now, since the
    /// report of the deletion would hide that.
    async fn check_before_deleting(&mut self, session: &mut Session<'_>, table: ObservedTable) -> Result<()> {
        if table.incarnation.shows_truncation {
            return Ok(());
        }
        let proofs = self.other_proofs(session, &table).await?;
        for proof in &proofs {
            if self.find_loss(session, &table, proof).await?.is_some() {
                notices::report_lost(&self.ledger, session, proof).await?;
            }
        }
        if !proofs.is_empty() {
            self.deleting.push(table);
        }
        Ok(())
    }

    /// Returns the proofs to store with this batch. `total` is what the batch has done to all its tables.
    pub(super) async fn renew(
        mut self,
        session: &mut Session<'_>,
        total: &Receipt,
    ) -> Result<BTreeMap<String, Proof>> {
        for table in &self.deleting {
            let deletion = Deletion { id: random_hex::<8>(), contents: table.contents(session).await? };
            notices::report_deletion(&self.ledger, session, &table.name, &deletion).await?;
        }
        for CheckedTable { source, table, proof, restarted, is_idle } in std::mem::take(&mut self.checked) {
            let ledger_origin = self.ledger_facts(session).await?.origin;
            let deletion = table.deletion.as_ref().map(|deletion| deletion.id.clone());
            // A delete in another table may cascade to this one.
            if let Some(proof) = &proof
                && is_idle
                && total.deleted == 0
                && proof.deletion == deletion
                && !table.is_rewritten(proof, ledger_origin.as_deref())
            {
                self.proofs.insert(source, Proof { restarted, ..proof.clone() });
                continue;
            }
            let contents = table.contents(session).await?;
            let has_rows = match &contents {
                Some(contents) => contents.rows > 0,
                // The user may not read the table, so it is assumed to have rows if it had some or gets some now.
                None => proof.is_some() || !is_idle,
            };
            let mut newest_partition = None;
            if table.incarnation.is_partitioned && !table.incarnation.hides_rows {
                newest_partition = session.database.newest_partition(&table.name).await?;
            }
            check_not_rewritten(session, &table).await?;
            if has_rows || restarted.is_some() {
                let renewed = Proof {
                    id: proof.map_or_else(random_hex::<8>, |proof| proof.id),
                    table: table.name.quoted(),
                    table_id: table.incarnation.id,
                    ledger_origin,
                    storage: table.incarnation.storage,
                    transaction: table.incarnation.transaction,
                    newest_partition,
                    contents,
                    deletion,
                    restarted,
                };
                self.proofs.insert(source, renewed);
            }
        }
        Ok(self.proofs)
    }
}

/// Fails if the table has been truncated since its check. The catalog is read without a lock on the table, so that can
/// happen until the first write.
async fn check_not_rewritten(session: &mut Session<'_>, table: &ObservedTable) -> Result<()> {
    if !table.incarnation.shows_truncation {
        return Ok(());
    }
    match session.database.incarnation(&table.name).await? {
        Some(now) if now.id == table.incarnation.id && now.storage == table.incarnation.storage => Ok(()),
        _ => {
            Err(fault!(Conflict, "{} was rewritten just as the load began", table.name)
                .with_hint("try again"))
        }
    }
}

/// Fails unless each agent of the input has sent all its rows again since the table lost them, even an agent that was
/// offline at the time. An agent that does so in this batch is added to `restarted`.
fn admit_agents(input: &LoadInput, restarted: &mut BTreeSet<String>) -> Result<()> {
    let refused = admit_restarting(&input.context, restarted);
    if refused.is_empty() {
        return Ok(());
    }
    Err(lost_rows_fault(input, EMPTIED)
        .within(name_agents(&refused))
        .blaming_sites(SiteBlame::Agents(refused)))
}

/// The fault for a target that has lost earlier rows. `cause` says what has happened to it.
fn lost_rows_fault(input: &LoadInput, cause: &str) -> Fault {
    let first = match input.context.load.load_type {
        LoadType::Insert => "empty the target table of this load's rows, so that none comes twice, and ",
        _ => "",
    };
    fault!(
        LedgerMismatch,
        "the load brings only new rows, and its target {cause} since the last batch, so it lacks earlier rows"
    )
    .with_hint(format!("{first}read them again with `rowferry reset`"))
    .needing_reset(input.source_table.as_deref())
}
