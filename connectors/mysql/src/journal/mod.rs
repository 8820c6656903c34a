//! Change data capture from the binary log (binlog) of MySQL and MariaDB.
//!
//! A position is a file and an offset. The server keeps its binlog by age, so a journal creates no objects on the
//! server.
//!
//! This file drives the others. [`stream`] receives events, and proves that they continue the position's history.
//! [`transactions`] finds the events of committed transactions. [`decoder`] turns them into changes, and has a table
//! read again, from a snapshot, if the binlog cannot show what became of its rows.
//!
//! *Evidence* is stored with each position: the identity of its file and a hash of the last events, which a restored
//! server would not reproduce. A *gap* is a server setting that keeps changes out of the binlog. History is *lost* when
//! the changes since the position can no longer be read.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

mod alter;
mod bytes;
mod cascades;
mod catalog;
mod cells;
mod charsets;
mod decoder;
mod effect;
mod errors;
mod event_types;
mod evidence;
mod foreign_keys;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod jsonb;
mod name;
mod packed;
mod position;
mod query;
mod row_mapping;
mod rows;
mod settings;
mod statement;
mod stream;
mod table_map;
mod tokens;
mod transactions;
mod values;
mod xa;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use cascades::Cascades;
use catalog::DEFINITION_SIGN;
use charsets::Charsets;
use decoder::EventDecoder;
use errors::replication_failed;
use evidence::Evidence;
use mysql_async::Row;
use mysql_async::prelude::Queryable;
use name::{QualifiedName, quoted};
use position::BinlogPosition;
use rowferry_connector::ConnectionSettings;
use rowferry_connector::change_log::LogUsage;
use rowferry_connector::snapshot::Snapshot;
use rowferry_connector::source::Source;
use rowferry_core::{Code, Fault, Result, fault};
use rowferry_job::{Origin, TableName};
use rowferry_journal::decode::DecodeColumn;
use rowferry_journal::{ChangeBuffer, LogRange, LogReader, LogSnapshot, LoggedTable, history_lost};
use secrecy::SecretString;
use settings::{DatabaseFilters, LoggingGap, ServerSettings};
use stream::EventStream;
use transactions::TransactionReader;

use crate::Session;
use crate::error::failed;

/// The log reader for MySQL and MariaDB.
pub(crate) struct Binlog {
    /// An ordinary session, for the catalog and the server's status. The stream has a connection of its own.
    session: Session,
    url: SecretString,
    on_connect: Option<SecretString>,
    settings: ServerSettings,
    /// The server reports these together with the end of its binlog.
    filters: DatabaseFilters,
    /// The job has a position, so a setting that hides changes means that history is lost.
    is_resuming: bool,
    charsets: Charsets,
    /// The stream stays open between the batches of a continuous job.
    transactions: Option<TransactionReader>,
}

impl Binlog {
    pub(crate) async fn open(
        connection: Arc<ConnectionSettings>,
        url: SecretString,
        on_connect: Option<SecretString>,
    ) -> Result<Self> {
        let mut session = Session::connect(connection, &url, on_connect.clone()).await?;
        let settings = ServerSettings::fetch(&mut session).await?;
        Ok(Self {
            session,
            url,
            on_connect,
            settings,
            filters: DatabaseFilters::default(),
            is_resuming: false,
            charsets: Charsets::default(),
            transactions: None,
        })
    }

    async fn open_session(&self) -> Result<Session> {
        Session::connect(Arc::clone(&self.session.connection), &self.url, self.on_connect.clone()).await
    }

    /// Returns the position at which each of the binlog's files ends.
    async fn fetch_file_ends(&mut self) -> Result<Vec<BinlogPosition>> {
        let rows: Vec<Row> = self.session.server.query("SHOW BINARY LOGS").await.map_err(failed)?;
        Ok(rows.iter().filter_map(BinlogPosition::from_row).collect())
    }

    /// Opens a stream of the transactions from `from` on, after checking the binlog before there against `evidence`.
    async fn open_stream(&mut self, from: &BinlogPosition, evidence: &Evidence) -> Result<TransactionReader> {
        check_continues_from(&self.fetch_file_ends().await?, from)?;
        let Session { server, .. } = self.open_session().await?;
        let mut transactions = TransactionReader::new(EventStream::open(server, from, evidence).await?);
        if evidence.first_prepared.is_some() {
            // This gathers the events of the XA transactions that were prepared and are still to commit.
            let mut no_changes = ChangeBuffer::without_tables();
            transactions.read(from, u64::MAX, &mut self.make_decoder(&mut no_changes).await?).await?;
        }
        transactions.stream.check_up_to(from, evidence).await?;
        Ok(transactions)
    }

    async fn make_decoder<'a>(&'a mut self, changes: &'a mut ChangeBuffer) -> Result<EventDecoder<'a>> {
        EventDecoder::new(&mut self.session, &mut self.charsets, self.settings.name_case(), changes).await
    }

    /// Returns a gap if a database filter hides one of the tables, or a table whose changes cascade to one.
    async fn find_filter_gap(&mut self, tables: &[TableName]) -> Result<Option<LoggingGap>> {
        if self.filters.is_empty() {
            return Ok(None);
        }
        let case = self.settings.name_case();
        let mut followed = HashMap::new();
        for (index, table) in tables.iter().enumerate() {
            followed.insert(case.fold(&QualifiedName::from_table(table)), index);
        }
        let cascades = Cascades::fetch(&mut self.session, &followed, case).await?;
        let mut must_be_logged = followed.keys().chain(cascades.ancestors());
        Ok(must_be_logged.find_map(|table| self.filters.find_gap(&table.database, case)))
    }

    /// Begins a snapshot in `reader`, and returns its position. MySQL ties no snapshot to its binlog. So the tables are
    /// locked against writers for the moment that it takes to begin one and to look up the binlog's end.
    async fn begin_mysql_snapshot(&mut self, reader: &mut Session, tables: &[TableName]) -> Result<String> {
        let list: Vec<_> = tables.iter().map(|table| format!("{} READ", quoted(table))).collect();
        let lock = format!("SET lock_wait_timeout = 10; LOCK TABLES {}", list.join(", "));
        self.session.server.query_drop(lock).await.map_err(lock_failed)?;
        let position = match reader.begin_snapshot(tables).await {
            Ok(()) => self.end_position().await,
            Err(fault) => Err(fault),
        };
        // The tables must be unlocked even if the snapshot has failed.
        self.session.server.query_drop("UNLOCK TABLES").await.map_err(failed)?;
        position
    }
}

/// Makes a fault of an error from LOCK TABLES, and explains why a journal needs that lock.
fn lock_failed(error: mysql_async::Error) -> Fault {
    let fault = failed(error);
    match fault.code {
        Code::Denied => fault!(Denied, "a journal's snapshot locks its tables for a moment")
            .with_hint("grant LOCK TABLES to the connection's user"),
        Code::Conflict => fault!(
            Conflict,
            "a journal's snapshot locks its tables for a moment, \
             and a transaction that has written to one is still open"
        )
        .with_hint("try again when it has ended, and see XA RECOVER for prepared ones"),
        _ => fault,
    }
}

/// Begins a snapshot in `reader`, and returns its position, which MariaDB reports without any lock.
async fn begin_mariadb_snapshot(reader: &mut Session, tables: &[TableName]) -> Result<String> {
    reader.begin_snapshot(tables).await?;
    let status: Vec<(String, String)> =
        reader.server.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await.map_err(failed)?;
    let value_of = |wanted: &str| {
        status.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
    };
    Ok(format!("{}:{}", value_of("binlog_snapshot_file"), value_of("binlog_snapshot_position")))
}

/// Asks for a snapshot of each table whose definition in the catalog has changed, unless it is one of the
/// `rebuilt_tables`, for which a logged statement explains that. A dump that is restored with `sql_log_bin = 0` leaves
/// no other trace.
fn read_redefined_tables_again(changes: &mut ChangeBuffer, rebuilt_tables: &BTreeSet<usize>) {
    for table in 0..changes.table_count() {
        let stored = changes.stored_shape(table).and_then(|shape| shape.signs.get(DEFINITION_SIGN));
        let present = changes.table(table).logged.shape.signs.get(DEFINITION_SIGN);
        if stored.is_some() && stored != present && !rebuilt_tables.contains(&table) {
            changes.read_again(table, "it was altered or made anew, and the log does not show how");
        }
    }
}

/// Fails unless the server still has the position's file, and that file reaches the position.
fn check_continues_from(file_ends: &[BinlogPosition], position: &BinlogPosition) -> Result<()> {
    match file_ends.iter().find(|end| end.file == position.file) {
        Some(end) if end >= position => Ok(()),
        None if file_ends.iter().all(|end| end > position) => Err(history_lost(format_args!(
            "the binary log {} has been purged (see `binlog_expire_logs_seconds`)",
            position.file
        ))),
        _ => Err(history_lost(format_args!(
            "the binary log does not reach the job's position {position}: the server was restored, reset or replaced"
        ))),
    }
}

#[async_trait]
impl LogReader for Binlog {
    /// Returns the function that turns this reader's encoded cells into Arrow arrays.
    fn column_decoder(&self) -> DecodeColumn {
        cells::decode_column
    }

    /// Notes whether the transfer has a position already. If so, a setting that keeps changes out of the log has lost
    /// some.
    fn set_resuming(&mut self, is_resuming: bool) {
        self.is_resuming = is_resuming;
    }

    /// Checks the server's settings, and returns the end of the binlog. It also refreshes the database filters.
    async fn end_position(&mut self) -> Result<String> {
        self.settings.check(self.is_resuming)?;
        let has_new_command = !self.session.is_mariadb && self.session.server.server_version() >= (8, 2, 0);
        let show = if has_new_command { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let status: Option<Row> = self.session.server.query_first(show).await.map_err(replication_failed)?;
        self.filters = status.as_ref().map(DatabaseFilters::from_status).unwrap_or_default();
        match status.as_ref().and_then(BinlogPosition::from_row) {
            Some(end) => Ok(end.to_string()),
            None => Err(fault!(Internal, "the server gave no position in its log")),
        }
    }

    /// Describes the chosen tables, and fails if a gap could hide their changes.
    async fn prepare_tables(&mut self, origin: &Origin) -> Result<Vec<LoggedTable>> {
        if let Some(gap) = self.settings.find_replication_gap(&mut self.session).await? {
            return Err(gap.into_fault(self.is_resuming));
        }
        // `true` is `for_journal`: a wildcard takes no views.
        let names = self.session.choose_tables(origin, true).await?;
        if let Some(gap) = self.find_filter_gap(&names).await? {
            return Err(gap.into_fault(self.is_resuming));
        }
        let unlogged = self.settings.fetch_unlogged_transactions(&mut self.session).await?;
        catalog::describe(&mut self.session, &names, &unlogged).await
    }

    /// Opens an ordinary source that is not tied to a log position, for dry runs and for looking up columns.
    async fn open_source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>> {
        let mut reader = self.open_session().await?;
        // The empty list locks no table against being altered.
        reader.begin_snapshot(&[]).await?;
        Ok(Snapshot::of([reader], tables))
    }

    /// Begins a snapshot in a new session, and returns it with its position in the binlog.
    async fn take_snapshot(&mut self, tables: Vec<TableName>, _is_first: bool) -> Result<LogSnapshot> {
        // This comes first, so that whatever is replicated during the snapshot shows as a difference later.
        let unlogged = self.settings.fetch_unlogged_transactions(&mut self.session).await?;
        let mut reader = self.open_session().await?;
        let position = if reader.is_mariadb {
            begin_mariadb_snapshot(&mut reader, &tables).await?
        } else {
            self.begin_mysql_snapshot(&mut reader, &tables).await?
        };
        let mut described = catalog::describe(&mut reader, &tables, &unlogged).await?;
        catalog::note_hidden_columns(&mut reader, &mut described).await?;
        Ok(LogSnapshot { position, tables: described, source: Snapshot::of([reader], tables) })
    }

    /// Pushes the range's changes, from the open stream if that stands at the range's start, and otherwise from a new
    /// one. It replaces the evidence with that for the position which it returns.
    async fn read_changes(
        &mut self,
        range: LogRange<'_>,
        stored_evidence: &mut String,
        changes: &mut ChangeBuffer,
    ) -> Result<String> {
        let from = BinlogPosition::parse(range.from)?;
        let to = BinlogPosition::parse(range.to)?;
        let evidence = Evidence::parse(stored_evidence);
        let hides_values = self.session.connection.protects_columns();
        // A binlog that ends before the position may have been reset, which only a new stream is sure to notice.
        let mut transactions = match self.transactions.take() {
            Some(open)
                if from <= to
                    && *open.stream.position() == from
                    && open.evidence(hides_values) == evidence =>
            {
                open
            }
            _ => self.open_stream(&from, &evidence).await?,
        };
        if to < from {
            // MariaDB's snapshot lacks a transaction that is logged and still waits, as for a replica's answer.
            return Err(fault!(
                Conflict,
                "the server has yet to commit a transaction that is in its log already"
            )
            .with_hint("try again when it has"));
        }
        let mut rebuilt_tables = BTreeSet::new();
        if *transactions.stream.position() < to {
            let mut decoder = self.make_decoder(changes).await?;
            transactions.read(&to, range.enough_changes, &mut decoder).await?;
            rebuilt_tables = decoder.into_rebuilt_tables();
        }
        read_redefined_tables_again(changes, &rebuilt_tables);
        *stored_evidence = transactions.evidence(hides_values).to_string();
        let reached = transactions.stream.position().to_string();
        self.transactions = Some(transactions);
        Ok(reached)
    }

    /// Measures, in bytes, the whole binlog and the part that follows `position`.
    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage> {
        let file_ends = self.fetch_file_ends().await?;
        let mut lag = None;
        if let Some(position) = position {
            let position = BinlogPosition::parse(position)?;
            check_continues_from(&file_ends, &position)?;
            let unfinished_files_size: u64 =
                file_ends.iter().filter(|end| **end >= position).map(|end| end.offset).sum();
            lag = Some(unfinished_files_size - position.offset);
        }
        Ok(LogUsage { retained: file_ends.iter().map(|end| end.offset).sum(), lag })
    }
}
