//! The ledger: a target's own record of the last batch that each stream committed.

mod notices;
mod place;
pub(crate) mod proof;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use chrono::{SecondsFormat, Utc};
use rowferry_connectors::Checks;
use rowferry_job::{Load, LoadType, TableName};
use rowferry_types::changes::{Provenance, Span};
use rowferry_types::{Code, Memory, OrFault, Result, RunId, fault};
use serde::{Deserialize, Serialize};

use self::proof::Proof;
use crate::session::Session;
use crate::{Receipt, Terms};

pub(crate) const TABLE: &str = "_rowferry_loads";
const VERSION: u32 = 1;
/// A file's ledger forgets its oldest streams beyond this many.
const STREAMS_IN_A_FILE: usize = 100;

/// What an attempt is to commit.
#[derive(Clone, Debug)]
pub struct Entry {
    pub stream: String,
    pub generation: String,
    pub batch: u64,
    pub run: RunId,
    /// It counts the run's attempts at this load.
    pub attempt: u32,
    /// An earlier attempt may have committed it.
    pub in_doubt: bool,
    /// For an input of new rows only: the batch that the target must have already, or 0 if this is
    /// the first. An input of all rows builds on none: runs fail, and targets get rebuilt.
    pub follows: Option<u64>,
    /// Stands for the input's rows, with a head start only once they have been read. A coordinator that was
    /// restored in the middle of a run reads its sources again, and brings other rows as the same batch.
    pub digest: Arc<AtomicU64>,
    pub basis: Basis,
}

/// What one table's input builds on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Basis {
    /// It repairs or deletes rows, and so stands for none of the table's own.
    #[default]
    Unrelated,
    /// It has all the source's rows, as every batch does.
    Whole,
    /// It has all the rows so far, and later batches will build on it.
    FromStart,
    /// It builds on the rows of earlier batches.
    Continued,
}

/// Whether an agent's rows make the load's earlier batches of them needless. A table that is only read again does not
/// bring back a dimension's history or an audit trail.
pub(crate) fn starts_anew(load: &Load, span: &Span) -> bool {
    let has_all_rows = span.from_start || span.reloads && load.load_type.is_keyed();
    has_all_rows && (!span.is_reread || load.load_type == LoadType::Apply)
}

/// A batch's receipt, with that of each table if it had several.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Booked {
    #[serde(flatten)]
    pub total: Receipt,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tables: BTreeMap<String, Receipt>,
    /// The script's X for each table, or under the empty name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    x: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    digest: Option<String>,
    /// For a load of new rows, the proof of each table that has rows, under the same names as `x`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub proofs: BTreeMap<String, Proof>,
}

impl Booked {
    /// The booking after this one, from each input's source, X and receipt.
    pub(crate) fn next<'a>(
        &self,
        entry: &Entry,
        inputs: impl IntoIterator<Item = (Option<&'a String>, Option<&'a Memory>, Receipt)>,
    ) -> Self {
        let mut booked = Self { x: self.x.clone(), digest: Some(entry.digest()), ..Self::default() };
        for (source, memory, receipt) in inputs {
            booked.total += receipt;
            booked.tables.extend(source.map(|name| (name.clone(), receipt)));
            booked.x.extend(memory.and_then(Memory::get).map(|x| (source.cloned().unwrap_or_default(), x)));
        }
        booked
    }

    /// Whether this batch had the table `source` of several, or else the load's only table.
    pub(crate) fn includes(&self, source: Option<&String>) -> bool {
        source.is_none_or(|source| self.tables.contains_key(source) || self.proofs.contains_key(source))
    }

    fn has_proof_of(&self, table: &TableName) -> bool {
        self.proofs.values().any(|proof| proof.table == table.quoted())
    }

    /// Gives a script the X that was committed with this batch.
    pub(crate) fn remind(&self, source: Option<&String>, terms: &Terms, is_committed: bool) {
        let x = self.x.get(source.map_or("", String::as_str)).filter(|_| is_committed || !terms.overrides);
        if let Some((memory, x)) = terms.memory.as_ref().zip(x) {
            memory.set(x.clone());
        }
    }

    pub(crate) fn split(&self, sources: &[Option<String>]) -> Vec<Receipt> {
        sources
            .iter()
            .map(|source| {
                source.as_ref().map_or(self.total, |name| self.tables.get(name).copied().unwrap_or_default())
            })
            .collect()
    }
}

/// One stream's row in the ledger.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    stream: String,
    generation: String,
    batch: u64,
    run: String,
    receipt: Booked,
    /// The file goes when the run ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    transient: bool,
}

fn check_version(version: u32) -> Result<()> {
    match version {
        VERSION => Ok(()),
        _ => Err(fault!(
            Unsupported,
            "the target's ledger was written by a newer rowferry; upgrade this agent"
        )),
    }
}

impl Entry {
    fn digest(&self) -> String {
        format!("{:016x}", self.digest.load(Ordering::Relaxed))
    }

    /// The entry for one table's input, which `is_whole` unless it has only new rows.
    #[must_use]
    pub fn for_input(&self, load: &Load, provenance: &Provenance, is_whole: bool) -> Self {
        let spans = &provenance.agents;
        let basis = if load.load_type == LoadType::Delete {
            Basis::Unrelated
        } else if is_whole {
            Basis::Whole
        } else if !spans.is_empty() && spans.values().all(|span| starts_anew(load, span)) {
            Basis::FromStart
        } else {
            Basis::Continued
        };
        Self { basis, ..self.clone() }
    }

    pub fn is_from_start(&self) -> bool {
        self.basis == Basis::FromStart
    }

    /// Whether the input's table may be missing.
    pub(crate) fn check_may_be_new(&self) -> Result<()> {
        if matches!(self.basis, Basis::Whole | Basis::FromStart) { Ok(()) } else { self.check_follows(0) }
    }

    fn check_follows(&self, last: u64) -> Result<()> {
        match self.follows {
            Some(batch) if last < batch => Err(fault!(
                LedgerMismatch,
                "the load brings only new rows, and the target lacks batch {batch}, which it had; \
                 if it was dropped or restored from a backup, read everything again with `rowferry reset`"
            )
            .needing_reset(None)),
            _ => Ok(()),
        }
    }

    fn foreign(&self) -> rowferry_types::Fault {
        fault!(
            LedgerMismatch,
            "the target has rows from a `{}` whose position is not here, and they would come twice; if its state is lost, \
             say where to go on with `rowferry reset`, or else give this job another name",
            self.stream
        )
    }

    /// Whether `last` shows that this batch is committed.
    fn is_committed(&self, last: &Record) -> Result<bool> {
        let is_this_run = last.batch == self.batch && last.run == self.run.as_str();
        // After a doubt the rows are the same, though a map that was repeated may spell them otherwise.
        let has_these_rows =
            self.in_doubt || last.receipt.digest.as_ref().is_none_or(|digest| *digest == self.digest());
        check_version(last.version)?;
        if last.batch < self.batch {
            self.check_follows(last.batch).map(|()| false)
        } else if is_this_run && has_these_rows {
            Ok(true)
        } else {
            let brought = if is_this_run { "other rows".into() } else { format!("batch {}", self.batch) };
            Err(fault!(
                LedgerMismatch,
                "the target's ledger has batch {} of `{}` from run {}, and this run brings {brought}; if the coordinator \
                 was restored from a backup, check what the target holds, then delete that row of {TABLE}, or move the file",
                last.batch,
                self.stream,
                last.run
            ))
        }
    }
}

/// The ledger table beside a target table.
pub(crate) struct TableLedger<'a> {
    pub table: TableName,
    pub entry: &'a Entry,
}

impl TableLedger<'_> {
    /// In a transaction of its own, so that loads side by side do not wait for each other's end.
    pub(crate) async fn create(&self, session: &mut Session<'_>) -> Result<()> {
        if session.database.columns(&self.table).await?.is_some() {
            return Ok(());
        }
        session.begin(Checks::AtCommit).await?;
        session.lock_name(&self.table).await?;
        if session.database.columns(&self.table).await?.is_none() {
            let columns = format!(
                "stream {0} NOT NULL, generation {0} NOT NULL, version INTEGER NOT NULL, batch BIGINT NOT NULL, \
                 run TEXT NOT NULL, receipt {1} NOT NULL, loaded_at TEXT NOT NULL, PRIMARY KEY (stream, generation)",
                session.dialect.name_type(),
                session.dialect.text_type()
            );
            for create in session.dialect.create_table(&self.table, &columns, None) {
                session
                    .run(&create)
                    .await
                    .map_err(|fault| fault.within(format_args!("creating the ledger {}", self.table)))?;
            }
        }
        session.commit_repeatable().await
    }

    /// Locks the stream's row, which waits for any other attempt to end, and then reads it: the last batch,
    /// and whether that is this one.
    pub(crate) async fn lock(&self, session: &mut Session<'_>) -> Result<(Booked, bool)> {
        let (table, dialect) = (self.table.quoted(), session.dialect);
        let [stream, generation] = [1, 2].map(|number| dialect.parameter(number));
        let key = [self.entry.stream.as_str(), &self.entry.generation];
        let insert = format!(
            "INSERT INTO {table} (stream, generation, version, batch, run, receipt, loaded_at) \
             VALUES ({stream}, {generation}, {VERSION}, 0, '', '{{}}', '') {}",
            dialect.unless_present("stream")
        );
        session.execute(&insert, &key).await?;
        let select = format!(
            "SELECT version, batch, run, receipt FROM {table} \
             WHERE stream = {stream} AND generation = {generation}{}",
            dialect.row_lock()
        );
        let row = session.first_row(&select, &key).await?;
        if session.rehearses() {
            return Ok((Booked::default(), false));
        }
        // A newer version may give the other columns another shape.
        row.as_ref().and_then(|row| row.first()?.parse::<u32>().ok()).map_or(Ok(()), check_version)?;
        let record = row.and_then(|row| {
            let [version, batch, run, receipt] = <[String; 4]>::try_from(row).ok()?;
            let (stream, generation) = (key[0].into(), key[1].into());
            Some(Record {
                version: version.parse().ok()?,
                stream,
                generation,
                batch: batch.parse().ok()?,
                run,
                receipt: serde_json::from_str(&receipt).ok()?,
                transient: false,
            })
        });
        let record =
            record.ok_or_else(|| fault!(Corrupt, "cannot read the row of `{}` in {}", key[0], self.table))?;
        if self.entry.follows == Some(0) && record.batch == 0 {
            let others = format!(
                "SELECT 1 FROM {table} WHERE stream = {stream} AND generation <> {generation} AND batch > 0"
            );
            if session.first_row(&others, &key).await?.is_some() {
                return Err(self.entry.foreign());
            }
        }
        self.entry.is_committed(&record).map(|is_committed| (record.receipt, is_committed))
    }

    pub(crate) async fn advance(&self, session: &mut Session<'_>, receipt: &Booked) -> Result<()> {
        let [run, figures, time, stream, generation] =
            [1, 2, 3, 4, 5].map(|number| session.dialect.parameter(number));
        let update = format!(
            "UPDATE {} SET batch = {}, run = {run}, receipt = {figures}, loaded_at = {time} WHERE stream = {stream} AND generation = {generation}",
            self.table.quoted(),
            self.entry.batch
        );
        let receipt = serde_json::to_string(receipt).or_fault(Code::Internal, "write a receipt")?;
        let now = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        match session
            .execute(
                &update,
                &[self.entry.run.as_str(), &receipt, &now, &self.entry.stream, &self.entry.generation],
            )
            .await?
        {
            1 => Ok(()),
            _ if session.rehearses() => Ok(()),
            _ => Err(fault!(
                LedgerMismatch,
                "the row in {} did not move; look for a trigger or policy on it",
                self.table
            )),
        }
    }
}

/// The ledger inside an Avro or Parquet file: a JSON list, oldest first.
pub(crate) struct FileLedger<'a> {
    records: Vec<Record>,
    entry: &'a Entry,
}

impl<'a> FileLedger<'a> {
    pub(crate) fn read(json: Option<&str>, entry: &'a Entry) -> Result<Self> {
        let records = json.map(serde_json::from_str).transpose().map_err(|_| {
            fault!(
                Unsupported,
                "cannot read the ledger inside the file; upgrade this agent, or move the file"
            )
        })?;
        Ok(Self { records: records.unwrap_or_default(), entry })
    }

    fn is_ours(&self, record: &Record) -> bool {
        record.stream == self.entry.stream && record.generation == self.entry.generation
    }

    pub(crate) fn is_transient(&self) -> bool {
        self.records.last().is_some_and(|record| record.transient && record.stream == self.entry.stream)
    }

    /// A later run may have made the file anew since an attempt to remove it was handed out.
    pub(crate) fn is_transient_of_this_run(&self) -> bool {
        let is_no_later = |record: &Record| self.is_ours(record) && record.batch <= self.entry.batch;
        self.is_transient() && self.records.last().is_some_and(is_no_later)
    }

    pub(crate) fn last(&self) -> Booked {
        self.records
            .iter()
            .find(|record| self.is_ours(record))
            .map(|record| record.receipt.clone())
            .unwrap_or_default()
    }

    /// New rows may start a new file, since whoever reads it may have taken the last one away.
    pub(crate) fn committed(&self, must_exist: bool) -> Result<Option<Receipt>> {
        match self.records.iter().find(|record| self.is_ours(record)) {
            Some(last) => Ok(self.entry.is_committed(last)?.then_some(last.receipt.total)),
            None if self.entry.follows == Some(0)
                && self.records.iter().any(|record| record.stream == self.entry.stream) =>
            {
                Err(self.entry.foreign())
            }
            None if must_exist => self.entry.check_follows(0).map(|()| None),
            None => Ok(None),
        }
    }

    /// The ledger for the new version of the file.
    pub(crate) fn advanced(&self, receipt: Receipt, terms: &Terms) -> Result<String> {
        let Entry { stream, generation, batch, run, .. } = self.entry.clone();
        let ours = Record {
            version: VERSION,
            stream,
            generation,
            batch,
            run: run.to_string(),
            receipt: self.last().next(self.entry, [(None, terms.memory.as_ref(), receipt)]),
            transient: terms.load.transient,
        };
        let records: Vec<_> =
            self.records.iter().filter(|record| !self.is_ours(record)).chain([&ours]).collect();
        serde_json::to_string(&records[records.len().saturating_sub(STREAMS_IN_A_FILE)..])
            .or_fault(Code::Internal, "write a ledger")
    }
}
