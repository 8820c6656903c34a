//! The ledger inside an Avro or Parquet file, which is a JSON list in the file's metadata.
//!
//! The ledger has a record of the last batch that each stream has committed. A stream is one load step of one job. Its
//! generation is a random id that tells it from another coordinator's stream of the same name. An entry names the batch
//! that an attempt brings. A transient file is removed when its run ends.

use std::collections::BTreeSet;

use rowferry_connector::sink::{InputContext, PendingLedgerEntry, Receipt, name_agents};
use rowferry_core::{Code, OrFault, Result, SiteBlame, fault};

use super::record::{CommittedBatch, LEDGER_VERSION, LedgerRecord, is_committed};
use crate::table::sites;

/// A file's ledger forgets its oldest streams beyond this many.
const STREAMS_IN_A_FILE: usize = 100;

/// The records of a file, oldest first, with the entry that a load is to add.
pub struct FileLedger<'a> {
    records: Vec<LedgerRecord>,
    entry: &'a PendingLedgerEntry,
}

impl<'a> FileLedger<'a> {
    /// Parses the ledger. `json` is `None` for a new file, or one without a ledger.
    pub fn read(json: Option<&str>, entry: &'a PendingLedgerEntry) -> Result<Self> {
        let records = json.map(serde_json::from_str).transpose().map_err(|_| {
            fault!(Unsupported, "cannot read the ledger inside the file")
                .with_hint("upgrade this agent, or move the file")
        })?;
        Ok(Self { records: records.unwrap_or_default(), entry })
    }

    /// Says whether the record is that of the entry's stream and generation.
    fn is_ours(&self, record: &LedgerRecord) -> bool {
        record.stream == self.entry.stream && record.generation == self.entry.generation
    }

    /// Says whether the entry's stream has written the file last, and as a transient target.
    pub fn is_transient(&self) -> bool {
        self.records.last().is_some_and(|record| record.transient && record.stream == self.entry.stream)
    }

    /// Says whether the file is transient and may be removed now. It must stay if a later run has written it again
    /// since this removal was assigned.
    pub fn is_transient_of_this_run(&self) -> bool {
        let is_no_later = |record: &LedgerRecord| self.is_ours(record) && record.batch <= self.entry.batch;
        self.is_transient() && self.records.last().is_some_and(is_no_later)
    }

    /// Returns what the entry's stream has committed last, or an empty batch if it has no record here.
    fn last_batch(&self) -> CommittedBatch {
        self.records
            .iter()
            .find(|record| self.is_ours(record))
            .map(|record| record.receipt.clone())
            .unwrap_or_default()
    }

    /// Gives the load's script the buffer `X`, its state between runs, that was committed with the stream's last batch.
    pub fn restore_script_state(&self, context: &InputContext, is_committed: bool) {
        // A file has one source table, which therefore needs no name.
        self.last_batch().restore_script_state(None, context, is_committed);
    }

    /// Returns the stored receipt if the entry's batch is committed already. Unless earlier batches `must_exist`, a
    /// stream may start again in a new file, since the file's consumer may have removed the previous file.
    pub fn committed(&self, must_exist: bool) -> Result<Option<Receipt>> {
        match self.records.iter().find(|record| self.is_ours(record)) {
            Some(last) => Ok(is_committed(self.entry, last)?.then_some(last.receipt.total)),
            // This is a first batch of new rows, but another generation of the stream has loaded the file already.
            None if self.entry.follows == Some(0)
                && self.records.iter().any(|record| record.stream == self.entry.stream) =>
            {
                Err(self.entry.other_generation_fault())
            }
            None if must_exist => self.entry.check_follows(0).map(|()| None),
            None => Ok(None),
        }
    }

    /// Fails if a keyed load's file was lost and made anew, and an agent continues without having sent its earlier rows
    /// again. It returns the agents that have, unless no file was lost.
    pub fn admit_agents(&self, context: &InputContext) -> Result<Option<BTreeSet<String>>> {
        let InputContext { load, provenance, .. } = context;
        // One of several tables may be new to the load, and so have no file yet.
        let must_exist = load.of_fleet && load.load_type.is_keyed() && provenance.table.is_none();
        let builds_on_earlier = self.entry.follows.is_some_and(|batch| batch > 0);
        if !must_exist || !builds_on_earlier {
            return Ok(None);
        }
        let mut restarted = match self.records.iter().find(|record| self.is_ours(record)) {
            Some(last) => last.receipt.restarted.clone(),
            None => Some(BTreeSet::new()),
        };
        if let Some(restarted) = &mut restarted {
            let refused = sites::admit_restarting(context, restarted);
            if !refused.is_empty() {
                return Err(fault!(
                    LedgerMismatch,
                    "the load brings only new rows, and the file has lost the earlier ones"
                )
                .with_hint("read them again with `rowferry reset`")
                .needing_reset(None)
                .within(name_agents(&refused))
                .blaming_sites(SiteBlame::Agents(refused)));
            }
        }
        Ok(restarted)
    }

    /// Says whether this ledger shows that another `file` of the load need not have the batch that the entry follows.
    /// That batch did not go to the file, as when its sites lacked that table. Or else an earlier attempt at the
    /// entry's own batch has checked it.
    pub fn excuses(&self, file: &str) -> bool {
        let Some(last) = self.records.iter().find(|record| self.is_ours(record)) else { return false };
        let files = &last.receipt.files;
        let is_this_batch = last.batch == self.entry.batch && last.run == self.entry.run.as_str();
        let is_followed = self.entry.follows.is_some_and(|follows| last.batch >= follows);
        !files.is_empty() && (is_this_batch || is_followed && !files.contains(file))
    }

    /// Returns the JSON of the ledger for the file's next version, in which the entry's batch is committed. `files` has
    /// all files of the batch, if those may differ from batch to batch.
    pub fn advanced(&self, receipt: Receipt, context: &InputContext, files: &[String]) -> Result<String> {
        let mut receipt =
            self.last_batch().next(self.entry, [(None, context.script_state.as_ref(), receipt)]);
        receipt.files = files.iter().cloned().collect();
        receipt.restarted = self.admit_agents(context)?;
        let PendingLedgerEntry { stream, generation, batch, run, .. } = self.entry.clone();
        let ours = LedgerRecord {
            version: LEDGER_VERSION,
            stream,
            generation,
            batch,
            run: run.to_string(),
            receipt,
            transient: context.load.transient,
        };
        let records: Vec<_> =
            self.records.iter().filter(|record| !self.is_ours(record)).chain([&ours]).collect();
        serde_json::to_string(&records[records.len().saturating_sub(STREAMS_IN_A_FILE)..])
            .or_fault(Code::Internal, "write a ledger")
    }
}
