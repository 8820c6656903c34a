//! What a ledger stores for one stream, in a table or in a file, and the rule that says whether a batch is committed.
//!
//! The ledger is the target's own record of the last batch that each stream has committed, and a stream is one load
//! step of one job. Its generation is a random id that tells it from another coordinator's stream of the same name. An
//! entry names the batch that an attempt brings. A receipt has the counts of what a batch did.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_connector::sink::{InputContext, LoadInput, PendingLedgerEntry, Receipt};
use rowferry_core::{Result, ScriptState, fault};
use rowferry_job::TableName;
use serde::{Deserialize, Serialize};

use super::proof::Proof;

/// The name of the ledger in a database.
pub(crate) const LEDGER_TABLE: &str = "_rowferry_loads";
pub(super) const LEDGER_VERSION: u32 = 1;

/// What a batch has done, and what it leaves for the next one. The ledger stores this as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CommittedBatch {
    #[serde(flatten)]
    pub total: Receipt,
    /// The receipt of each source table, if the load has several.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tables: BTreeMap<String, Receipt>,
    /// The script's state, which it knows as `X`, for each source table or else under the empty name.
    #[serde(rename = "x", default, skip_serializing_if = "BTreeMap::is_empty")]
    script_states: BTreeMap<String, String>,
    /// A hash of the batch's rows, which tells a repeated attempt from a batch that only has the same number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    digest: Option<String>,
    /// For a load of new rows, the proof of each table that has rows, by which the next batch notices that they are
    /// lost. The keys are as in `script_states`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) proofs: BTreeMap<String, Proof>,
    /// For a load of many sites' tables into files, all the files that the batch went to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) files: BTreeSet<String>,
    /// If a file that many agents feed was lost, these agents have sent their rows again since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) restarted: Option<BTreeSet<String>>,
}

impl CommittedBatch {
    /// Describes the batch after this one. Each of `inputs` has its source table if the load has several, the state
    /// of its script, and its receipt.
    pub(crate) fn next<'a>(
        &self,
        entry: &PendingLedgerEntry,
        inputs: impl IntoIterator<Item = (Option<&'a String>, Option<&'a ScriptState>, Receipt)>,
    ) -> Self {
        let mut next = Self {
            script_states: self.script_states.clone(),
            digest: Some(entry.digest()),
            ..Self::default()
        };
        for (source, script_state, receipt) in inputs {
            next.total += receipt;
            if let Some(source) = source {
                next.tables.insert(source.clone(), receipt);
            }
            if let Some(state) = script_state.and_then(ScriptState::get) {
                next.script_states.insert(source.cloned().unwrap_or_default(), state);
            }
        }
        next
    }

    /// Returns this batch with the names that `inputs` have for its tables. What one site calls `public.sales`, another
    /// may call `shop.sales`, and a batch has the name of the first site that took part in it.
    pub(crate) fn with_names_of(mut self, inputs: &[LoadInput]) -> Self {
        for input in inputs.iter().filter(|input| input.has_namesakes) {
            let Some(name) = &input.source_table else { continue };
            rename_namesake(&mut self.tables, name);
            rename_namesake(&mut self.script_states, name);
            rename_namesake(&mut self.proofs, name);
        }
        self
    }

    /// Whether this batch had the table `source` of several, or else the load's only table.
    pub(crate) fn includes(&self, source: Option<&String>) -> bool {
        source.is_none_or(|source| self.tables.contains_key(source) || self.proofs.contains_key(source))
    }

    pub(super) fn has_proof_of(&self, table: &TableName) -> bool {
        self.proofs.values().any(|proof| proof.table == table.quoted())
    }

    /// Gives a script the state that was committed with this batch. A run may bring a state of its own, which wins
    /// unless the run's batch `is_committed` already.
    pub(crate) fn restore_script_state(
        &self,
        source: Option<&String>,
        context: &InputContext,
        is_committed: bool,
    ) {
        if context.overrides_script_state && !is_committed {
            return;
        }
        if let Some(script_state) = &context.script_state
            && let Some(stored) = self.script_states.get(source.map_or("", String::as_str))
        {
            script_state.set(stored.clone());
        }
    }

    /// Returns the receipt of the table `source` of several, or else of the load's only table.
    pub(crate) fn receipt_of(&self, source: Option<&String>) -> Receipt {
        match source {
            Some(source) => self.tables.get(source).copied().unwrap_or_default(),
            None => self.total,
        }
    }
}

/// Gives `name` the entry of a table that differs from it only in its schema, unless it has one of its own.
fn rename_namesake<T>(entries: &mut BTreeMap<String, T>, name: &str) {
    if entries.contains_key(name) {
        return;
    }
    let namesake = entries.keys().find(|other| TableName::are_namesakes(other, name)).cloned();
    if let Some(entry) = namesake.and_then(|namesake| entries.remove(&namesake)) {
        entries.insert(name.into(), entry);
    }
}

/// One stream's record in the ledger.
#[derive(Serialize, Deserialize)]
pub(super) struct LedgerRecord {
    pub version: u32,
    pub stream: String,
    pub generation: String,
    pub batch: u64,
    pub run: String,
    pub receipt: CommittedBatch,
    /// The file that holds this record is removed when the run ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transient: bool,
}

/// Says whether `last` shows that the batch of `entry` is committed. It fails if the ledger is ahead of the entry or
/// too far behind it, as after one side was restored from a backup.
pub(super) fn is_committed(entry: &PendingLedgerEntry, last: &LedgerRecord) -> Result<bool> {
    let is_this_run = last.batch == entry.batch && last.run == entry.run.as_str();
    // `in_doubt` means that an earlier attempt may have committed without reporting it. The rows are then the same,
    // though a map that ran again may have encoded them otherwise.
    let has_these_rows =
        entry.in_doubt || last.receipt.digest.as_ref().is_none_or(|digest| *digest == entry.digest());
    check_version(last.version)?;
    if last.batch < entry.batch {
        entry.check_follows(last.batch)?;
        Ok(false)
    } else if is_this_run && has_these_rows {
        Ok(true)
    } else {
        let brought = if is_this_run { "other rows".into() } else { format!("batch {}", entry.batch) };
        Err(fault!(
            LedgerMismatch,
            "the target's ledger has batch {} of `{}` from run {}, and this run brings {brought}",
            last.batch,
            entry.stream,
            last.run
        )
        .with_hint(format!(
            "if the coordinator was restored from a backup, check what the target holds, then delete that row of \
             {LEDGER_TABLE}, or move the file"
        )))
    }
}

/// Fails unless this release can read a record of this format version.
pub(super) fn check_version(version: u32) -> Result<()> {
    match version {
        LEDGER_VERSION => Ok(()),
        _ => Err(fault!(Unsupported, "the target's ledger was written by a newer rowferry")
            .with_hint("upgrade this agent")),
    }
}
