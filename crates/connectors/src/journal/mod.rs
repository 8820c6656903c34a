//! Following a database's log, written once over a [`Log`].
//!
//! A batch is every transaction between two positions. Rows that the log cannot give, such as those of a new
//! table, come from a snapshot at exactly the second one.

mod batch;
mod cells;
mod collected;
mod due;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
pub use batch::Batch;
pub(crate) use collected::{Cell, Collected, Stamp};
use due::Due;
pub use due::Resend;
use rowferry_job::{Connection, Origin, Place, TableName, Transfer, patterns_take, sql};
use rowferry_types::{Bookmark, Fault, Meter, Position, Result, Shape, Tags, changes, fault};

use crate::{Request, Source, mysql, postgres};

/// How often an idle log is looked at.
const POLL: Duration = Duration::from_millis(100);
/// A continuous journal ends a batch at the first commit after this many changes.
const SMALL_BATCH: u64 = 200_000;

/// A table as the catalog has it.
#[derive(Clone, PartialEq)]
pub(crate) struct Described {
    pub name: TableName,
    /// With all the columns that the log has.
    pub shape: Shape,
    /// The columns that the log shows of a row before a change, unless it shows all.
    pub identity: Option<Vec<String>>,
    pub notes: Vec<String>,
}

/// A table as it is followed.
#[derive(Clone)]
pub(crate) struct Followed {
    pub described: Described,
    /// The wanted columns.
    pub schema: SchemaRef,
    pub key: Vec<String>,
}

/// The database at one position of its log.
pub(crate) struct Moment {
    pub position: String,
    pub tables: Vec<Described>,
    pub source: Arc<dyn Source>,
}

/// A stretch of the log.
pub(crate) struct Stretch<'a> {
    /// The coordinator has stored everything before it.
    pub durable: &'a str,
    pub from: &'a str,
    pub to: &'a str,
    /// It may end earlier, at a commit, with at least this many changes.
    pub enough: u64,
}

/// In bytes of the log.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    /// What the source keeps.
    pub retained: u64,
    /// What follows the position.
    pub lag: Option<u64>,
}

#[async_trait]
pub(crate) trait Log: Send {
    /// Where the log ends now. The first call also checks the server's settings.
    async fn end(&mut self) -> Result<String>;

    /// Chooses the tables, and has the log show them.
    async fn tables(&mut self, origin: &Origin) -> Result<Vec<Described>>;

    async fn source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>>;

    /// `is_first` says that the log will be read from there.
    async fn snapshot(&mut self, tables: Vec<TableName>, is_first: bool) -> Result<Moment>;

    /// Returns where it ended. `log` is what tells this log from another, and is brought up to date.
    async fn read(
        &mut self,
        stretch: Stretch<'_>,
        log: &mut String,
        changes: &mut Collected,
    ) -> Result<String>;

    /// Has the source keep its log from the first snapshot on.
    async fn keep(&mut self) -> Result<()> {
        Ok(())
    }

    async fn release(&mut self, _durable: &str) -> Result<()> {
        Ok(())
    }

    /// Removes what it has made on the source.
    async fn forget(&mut self) -> Result<()> {
        Ok(())
    }

    async fn gauge(&mut self, position: Option<&str>) -> Result<Gauge>;
}

pub struct Journal {
    log: Box<dyn Log>,
    transfer: Transfer,
    scratch: PathBuf,
    only_looks: bool,
    /// By their names as jobs write them.
    followed: HashMap<String, Followed>,
}

/// The message for a log that no longer leads on from the position.
pub(crate) fn lost(cause: impl std::fmt::Display) -> Fault {
    fault!(
        Refused,
        "{cause}, so changes may be missing; run `rowferry reset`, and the next run reloads the tables"
    )
}

impl Journal {
    /// `name` is what it calls the things that it makes on the source. If it `only_looks`, it leaves nothing there.
    pub async fn open(
        connection: Arc<Connection>,
        transfer: &Transfer,
        name: &str,
        scratch: &Path,
        only_looks: bool,
    ) -> Result<Self> {
        connection.check_journal()?;
        if !name.starts_with("rowferry_")
            || !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        {
            return Err(fault!(Internal, "the journal has no valid name"));
        }
        let (code, shared) = (connection.access_code(transfer.access_code)?, Arc::clone(&connection));
        let log: Box<dyn Log> = match &connection.place {
            Place::Postgres(url) => {
                Box::new(postgres::Wal::open(shared, url.clone(), code, name, only_looks).await?)
            }
            Place::Mysql(url) => {
                Box::new(mysql::Binlog::open(shared, url.clone(), code, name, only_looks).await?)
            }
            _ => return Err(fault!(Internal, "the connection has no log")),
        };
        Ok(Self {
            log,
            transfer: transfer.clone(),
            scratch: scratch.into(),
            only_looks,
            followed: HashMap::new(),
        })
    }

    pub fn is_for(&self, transfer: &Transfer) -> bool {
        self.transfer == *transfer
    }

    /// What follows `position`. With `patience`, it waits so long for a change, and keeps the batch small.
    pub async fn next(
        &mut self,
        position: &Position,
        patience: Option<Duration>,
        meter: &Meter,
    ) -> Result<Batch> {
        let (started, mut at) = (Instant::now(), position.clone());
        loop {
            let is_late = patience.is_none_or(|patience| started.elapsed() >= patience);
            let end = self.log.end().await?;
            if is_late || at.value.as_ref() != Some(&end) {
                let enough =
                    if self.only_looks { 10_000 } else { patience.map_or(u64::MAX, |_| SMALL_BATCH) };
                let batch = self.batch(&at, position.value.as_deref(), end, enough, meter).await?;
                if is_late || !batch.is_empty() {
                    return Ok(batch);
                }
                batch.move_on(&mut at);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn batch(
        &mut self,
        at: &Position,
        durable: Option<&str>,
        mut end: String,
        enough: u64,
        meter: &Meter,
    ) -> Result<Batch> {
        let (mut tables, mut snapshot) = (self.log.tables(&self.transfer.origin).await?, None);
        let names: Vec<TableName> = tables.iter().map(|table| table.name.clone()).collect();
        // After `reset --to` without an earlier position, every table is taken as loaded.
        let adopted = || Bookmark {
            tables: names.iter().filter(|_| at.value.is_some()).map(|name| (name.written(), None)).collect(),
            ..Bookmark::default()
        };
        let mut bookmark = at.journal.as_deref().cloned().unwrap_or_else(adopted);
        self.check_none_has_gone(&bookmark, &names)?;
        let mut dues = self.dues(&bookmark, &tables, at)?;
        if dues.iter().any(Due::needs_snapshot) {
            let moment = match self.only_looks {
                true => Moment { position: end, tables, source: self.log.source(names).await? },
                false => self.log.snapshot(names, at.value.is_none()).await?,
            };
            (end, tables, snapshot) = (moment.position, moment.tables, Some(moment.source));
            dues = self.dues(&bookmark, &tables, at)?;
        }
        let followed = self.follow(tables, snapshot.as_ref()).await?;
        for (table, _) in followed.iter().zip(&dues).filter(|(_, due)| due.is_new) {
            table.described.notes.iter().for_each(|note| meter.note(note.clone()));
        }

        let mut changes = Collected::new(followed, &dues, bookmark.sequence, &self.scratch);
        if !(self.only_looks && at.value.is_none()) {
            let (to, enough) = (end.clone(), if snapshot.is_some() { u64::MAX } else { enough });
            let stretch = Stretch {
                durable: durable.unwrap_or(&to),
                from: at.value.as_ref().unwrap_or(&to),
                to: &to,
                enough,
            };
            end = self.log.read(stretch, &mut bookmark.log, &mut changes).await?;
        }
        for (index, due) in dues.iter().enumerate() {
            due.check_partitions(
                &changes.table(index).described.name,
                changes.truncated(index).is_some(),
                at,
            )?;
        }
        let shape = |table: &Followed| {
            (table.described.name.written(), Some(wanted(&table.described.shape, &self.transfer)))
        };
        bookmark.tables = changes.tables().map(shape).collect();
        Ok(Batch::new(changes, dues, snapshot, end, bookmark))
    }

    fn dues(&self, bookmark: &Bookmark, tables: &[Described], at: &Position) -> Result<Vec<Due>> {
        let due = |table: &Described| {
            Due::of(
                &table.name,
                bookmark.tables.get(&table.name.written()),
                &wanted(&table.shape, &self.transfer),
                at,
            )
        };
        tables.iter().map(due).collect()
    }

    /// Its last changes could not be read any more.
    fn check_none_has_gone(&self, bookmark: &Bookmark, present: &[TableName]) -> Result<()> {
        let Origin::Tables(patterns) = &self.transfer.origin else { return Ok(()) };
        for name in bookmark
            .tables
            .iter()
            .filter(|(_, shape)| shape.is_some())
            .map(|(name, _)| name.parse::<TableName>())
        {
            if let Some(name) =
                Some(name?).filter(|name| !present.contains(name) && patterns_take(patterns, name))
            {
                return Err(fault!(
                    Refused,
                    "table `{name}` has gone, or is no longer permitted; to go on without it, add \"!{name}\" to `tables`"
                ));
            }
        }
        Ok(())
    }

    /// Finds each table's columns as a transfer reads them, unless it is as it was.
    async fn follow(
        &mut self,
        tables: Vec<Described>,
        snapshot: Option<&Arc<dyn Source>>,
    ) -> Result<Vec<Followed>> {
        let is_known = |table: &Described| {
            self.followed.get(&table.name.written()).is_some_and(|known| known.described == *table)
        };
        let unknown: Vec<Described> = tables.iter().filter(|table| !is_known(table)).cloned().collect();
        let mut source = snapshot.cloned();
        if source.is_none() && !unknown.is_empty() {
            source = Some(
                self.log.source(unknown.iter().take(1).map(|table| table.name.clone()).collect()).await?,
            );
        }
        for (described, source) in unknown.into_iter().zip(source.iter().cycle()) {
            let (name, columns) =
                (described.name.written(), wanted(&described.shape, &self.transfer).columns);
            if let Some(taken) = changes::COLUMNS.into_iter().find(|name| columns.contains_key(*name)) {
                return Err(fault!(
                    SchemaMismatch,
                    "table `{name}` has a column `{taken}`, as a journal's changes do; leave it out with `columns`"
                ));
            }
            let mut request =
                Request::new(Transfer::whole(&self.transfer.connection, Origin::Table(name.clone())));
            (request.columns_only, request.transfer.columns) = (true, columns.into_keys().collect());
            let rows = source.read(&request).await?.rows;
            let lacks = |field: &Field| {
                described.identity.as_ref().is_some_and(|shown| !shown.contains(field.name()))
            };
            let fields = rows
                .schema
                .fields()
                .iter()
                .map(|field| field.as_ref().clone().with_nullable(true).lacking_before(lacks(field)));
            let key = described.identity.clone().filter(|identity| {
                !rows.key.iter().all(|part| identity.contains(part)) || rows.key.is_empty()
            });
            let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
            self.followed.insert(name, Followed { described, schema, key: key.unwrap_or(rows.key) });
        }
        Ok(tables.iter().filter_map(|table| self.followed.get(&table.name.written()).cloned()).collect())
    }

    /// For when a batch is durable. Until then, a failed first snapshot leaves the source's log alone.
    pub async fn keep(&mut self) -> Result<()> {
        self.log.keep().await
    }

    /// Lets the source drop its log up to a position that the coordinator has stored.
    pub async fn release(&mut self, durable: &str) -> Result<()> {
        self.log.release(durable).await
    }

    pub async fn forget(&mut self) -> Result<()> {
        self.log.forget().await
    }

    pub async fn gauge(&mut self, position: Option<&str>) -> Result<Gauge> {
        self.log.gauge(position).await
    }
}

/// With only the columns that the transfer reads.
fn wanted(shape: &Shape, transfer: &Transfer) -> Shape {
    let (mut shape, words) = (shape.clone(), transfer.filter.as_deref().map(sql::words).unwrap_or_default());
    shape.columns.retain(|name, _| {
        transfer.columns.is_empty() || transfer.columns.contains(name) || words.contains(name)
    });
    shape
}
