//! The ledger: a target's own record of the last batch that each stream committed.

use chrono::{SecondsFormat, Utc};
use rowferry_connectors::Database;
use rowferry_job::TableName;
use rowferry_types::{Code, OrFault, Result, RunId, fault};
use serde::{Deserialize, Serialize};

use crate::Receipt;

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
    /// An earlier attempt may have committed it.
    pub in_doubt: bool,
}

/// One stream's row in the ledger.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    stream: String,
    generation: String,
    batch: u64,
    run: String,
    receipt: Receipt,
}

impl Entry {
    /// The receipt, if `last` shows that this batch is committed. A work table of all rows builds on
    /// no earlier batch, so any lower number will do: runs fail, and targets get rebuilt.
    fn committed_as(&self, last: &Record) -> Result<Option<Receipt>> {
        if last.version != VERSION {
            Err(fault!(
                Unsupported,
                "the target's ledger was written by a newer rowferry; upgrade this agent"
            ))
        } else if last.batch < self.batch {
            Ok(None)
        } else if last.batch == self.batch && last.run == self.run.as_str() {
            Ok(Some(last.receipt))
        } else {
            Err(fault!(
                LedgerMismatch,
                "the target's ledger has batch {} of `{}` from run {}, and this run brings batch {}; if the coordinator \
                 was restored from a backup, check what the target holds, then delete that row of {TABLE}, or move the file",
                last.batch,
                self.stream,
                last.run,
                self.batch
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
    pub(crate) async fn create(&self, database: &mut dyn Database) -> Result<()> {
        if database.columns(&self.table).await?.is_some() {
            return Ok(());
        }
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {} (stream TEXT NOT NULL, generation TEXT NOT NULL, version INTEGER NOT NULL, \
             batch BIGINT NOT NULL, run TEXT NOT NULL, receipt TEXT NOT NULL, loaded_at TEXT NOT NULL, \
             PRIMARY KEY (stream, generation))",
            self.table.quoted()
        );
        database.begin().await?;
        database.lock_name(&self.table).await?;
        database
            .execute(&create, &[])
            .await
            .map_err(|fault| fault.within(format_args!("creating the ledger {}", self.table)))?;
        // No rows are at stake yet, so a commit in doubt is only a reason to try again.
        database.commit().await.map_err(|fault| fault!(Unreachable, "{fault}"))
    }

    /// Locks the stream's row, which waits for any other attempt to end, and then reads it.
    pub(crate) async fn lock(&self, database: &mut dyn Database) -> Result<Option<Receipt>> {
        let (table, dialect) = (self.table.quoted(), database.dialect());
        let [stream, generation] = [1, 2].map(|number| dialect.parameter(number));
        let key = [self.entry.stream.as_str(), &self.entry.generation];
        let insert = format!(
            "INSERT INTO {table} (stream, generation, version, batch, run, receipt, loaded_at) \
             VALUES ({stream}, {generation}, {VERSION}, 0, '', '{{}}', '') ON CONFLICT DO NOTHING"
        );
        database.execute(&insert, &key).await?;
        let select = format!(
            "SELECT CAST(version AS TEXT), CAST(batch AS TEXT), run, receipt FROM {table} \
             WHERE stream = {stream} AND generation = {generation}{}",
            dialect.row_lock()
        );
        let record = database.first_row(&select, &key).await?.and_then(|row| {
            let [version, batch, run, receipt] = <[String; 4]>::try_from(row).ok()?;
            let (stream, generation) = (key[0].into(), key[1].into());
            Some(Record {
                version: version.parse().ok()?,
                stream,
                generation,
                batch: batch.parse().ok()?,
                run,
                receipt: serde_json::from_str(&receipt).ok()?,
            })
        });
        self.entry.committed_as(
            &record
                .ok_or_else(|| fault!(Corrupt, "cannot read the row of `{}` in {}", key[0], self.table))?,
        )
    }

    pub(crate) async fn advance(&self, database: &mut dyn Database, receipt: Receipt) -> Result<()> {
        let [run, figures, time, stream, generation] =
            [1, 2, 3, 4, 5].map(|number| database.dialect().parameter(number));
        let update = format!(
            "UPDATE {} SET batch = {}, run = {run}, receipt = {figures}, loaded_at = {time} WHERE stream = {stream} AND generation = {generation}",
            self.table.quoted(),
            self.entry.batch
        );
        let receipt = serde_json::to_string(&receipt).or_fault(Code::Internal, "write a receipt")?;
        let now = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        match database
            .execute(
                &update,
                &[self.entry.run.as_str(), &receipt, &now, &self.entry.stream, &self.entry.generation],
            )
            .await?
        {
            1 => Ok(()),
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

    pub(crate) fn committed(&self) -> Result<Option<Receipt>> {
        self.records
            .iter()
            .find(|record| self.is_ours(record))
            .map_or(Ok(None), |last| self.entry.committed_as(last))
    }

    /// The ledger for the new version of the file.
    pub(crate) fn advanced(&self, receipt: Receipt) -> Result<String> {
        let Entry { stream, generation, batch, run, .. } = self.entry.clone();
        let ours = Record { version: VERSION, stream, generation, batch, run: run.to_string(), receipt };
        let records: Vec<_> =
            self.records.iter().filter(|record| !self.is_ours(record)).chain([&ours]).collect();
        serde_json::to_string(&records[records.len().saturating_sub(STREAMS_IN_A_FILE)..])
            .or_fault(Code::Internal, "write a ledger")
    }
}
