//! Change data capture from PostgreSQL's write-ahead log (WAL), through logical decoding.
//!
//! A journal creates two objects on the server, both with its own name. The replication slot makes the server keep its
//! WAL until the journal has stored it. The publication lists the tables whose changes the `pgoutput` plugin sends. A
//! position is an LSN, which is a byte offset in the WAL.
//!
//! This file drives the others. [`stream`] and [`peek`] fetch the plugin's messages, and [`pgoutput`] makes changes of
//! them. The [`evidence`] is stored with each position, and proves that the WAL is the one that was read before.
//! [`rewrites`] finds the tables that have changed without a trace in the WAL.
//!
//! A *peek* reads a range of the WAL with one query, and leaves the slot where it is. A *marker* is a message that the
//! journal writes into the WAL as evidence. A *family* is a table with its partitions. A table's *shape* is its
//! definition as a journal stores it with its position. A *permit* is the coordinator's consent that this attempt may
//! do what cannot be undone.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

mod catalog;
mod evaluate;
mod evidence;
mod family;
mod filter;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod generated;
mod lsn;
mod message;
mod peek;
mod pgoutput;
mod publication;
mod relation;
mod replication;
mod rewrites;
mod server;
mod signs;
mod slot;
mod stream;
mod values;

use std::sync::Arc;

use async_trait::async_trait;
use evidence::Evidence;
use filter::PreparedFilters;
use lsn::{format_lsn, parse_lsn};
use pgoutput::RangeSummary;
use publication::Publication;
use replication::ReplicationConnection;
use rewrites::RewriteDetector;
use rowferry_connector::change_log::LogUsage;
use rowferry_connector::source::Source;
use rowferry_connector::{CommitPermit, ConnectionSettings};
use rowferry_core::{Result, fault, random_hex};
use rowferry_job::{Origin, TableName};
use rowferry_journal::decode::DecodeColumn;
use rowferry_journal::{ChangeBuffer, LogRange, LogReader, LogSnapshot, LoggedTable, history_lost};
use secrecy::SecretString;
use server::ServerInfo;
use signs::TableSigns;
use slot::Slot;
use stream::WalStream;

use crate::{Session, snapshot};

/// The log reader for PostgreSQL.
pub(crate) struct Wal {
    /// An ordinary session, for the catalog and for managing the slot.
    session: Session,
    server: ServerInfo,
    url: SecretString,
    on_connect: Option<SecretString>,
    /// The name of both the slot and the publication. It needs no quotes in SQL.
    name: String,
    is_dry_run: bool,
    has_checked_settings: bool,
    /// Every transaction with a lower id had ended when the end of the WAL was last looked up. The next batch uses this
    /// to recognise rows that have survived since then.
    horizon: Option<u32>,
    /// This is set from a first snapshot until [`LogReader::keep`] makes the journal's own slot from it.
    first_snapshot_slot: Option<TemporarySlot>,
    /// The stream stays open between the batches of a continuous job.
    stream: Option<WalStream>,
    filters: PreparedFilters,
}

/// A slot that the server drops as soon as the connection that made it is closed.
struct TemporarySlot {
    name: String,
    _owner: ReplicationConnection,
}

impl Wal {
    /// Connects to the server. It creates neither the slot nor the publication yet.
    pub(crate) async fn open(
        connection: Arc<ConnectionSettings>,
        url: SecretString,
        on_connect: Option<SecretString>,
        name: &str,
        is_dry_run: bool,
    ) -> Result<Self> {
        let mut session = Session::connect(connection, &url, on_connect.clone()).await?;
        session.autocommit().await?;
        Ok(Self {
            server: ServerInfo::fetch(&session).await?,
            session,
            url,
            on_connect,
            name: name.into(),
            is_dry_run,
            has_checked_settings: false,
            horizon: None,
            first_snapshot_slot: None,
            stream: None,
            filters: PreparedFilters::default(),
        })
    }

    async fn open_session(&self) -> Result<Session> {
        Session::connect(Arc::clone(&self.session.connection), &self.url, self.on_connect.clone()).await
    }

    async fn open_replication(&self) -> Result<ReplicationConnection> {
        ReplicationConnection::connect(&self.session.connection, &self.url, self.on_connect.as_ref()).await
    }

    /// The names and values of the options for `pgoutput`.
    fn plugin_options(&self) -> Vec<(&str, &str)> {
        let mut options = vec![("proto_version", "1"), ("publication_names", self.name.as_str())];
        if self.server.sends_markers() {
            options.push(("messages", "true"));
        }
        options
    }

    /// Returns the LSN at which the WAL ends now, and remembers the horizon of that moment.
    async fn fetch_end(&mut self) -> Result<u64> {
        let end = server::fetch_wal_end(&self.session).await?;
        self.horizon = end.horizon;
        Ok(end.lsn)
    }

    /// Returns the journal's slot, if it still gives every change from `lsn` on. Unless this is a dry run, which
    /// must not disturb a running job, the slot is also freed from any earlier reader.
    async fn claim_slot(&self, lsn: u64, evidence: &Evidence) -> Result<Slot> {
        let slot = if self.is_dry_run {
            slot::fetch(&self.session, &self.name).await?
        } else {
            slot::free(&self.session, &self.name).await?
        };
        slot::check_continues_from(&self.name, slot, lsn, evidence.slot_start)
    }

    /// Opens a stream of the commits from `lsn` on. If the slot stands before `lsn`, it first reads the WAL in
    /// between once more, and checks it against the evidence.
    async fn open_stream(&self, lsn: u64, evidence: &Evidence) -> Result<WalStream> {
        let confirmed = self.claim_slot(lsn, evidence).await?.confirmed_lsn;
        let mut connection = self.open_replication().await?;
        let mut slot = self.name.clone();
        if self.is_dry_run {
            // A stream occupies its slot and moves it, so a dry run reads a temporary copy.
            slot = format!("rowferry_look_{}", random_hex::<8>());
            let copy = format!(
                "SELECT pg_catalog.pg_copy_logical_replication_slot('{}', '{slot}', true)",
                self.name
            );
            connection.query(&copy).await?;
        }
        let start = evidence.first_unproved_lsn(confirmed).min(lsn);
        let mut stream = WalStream::start(connection, &slot, start, &self.plugin_options()).await?;
        if start < lsn {
            // `u64::MAX` sets no limit on the number of changes, and a buffer without tables discards them all.
            let summary = stream.read(confirmed, lsn, u64::MAX, &mut ChangeBuffer::without_tables()).await?;
            evidence.check_last_commit(start, summary.last_commit)?;
        }
        Ok(stream)
    }

    /// Pushes the changes within `range`. Returns the LSN that it has reached, and what else the range has shown.
    async fn read_range(
        &mut self,
        range: &LogRange<'_>,
        evidence: &Evidence,
        changes: &mut ChangeBuffer,
    ) -> Result<(u64, RangeSummary)> {
        let from = parse_lsn(range.from)?;
        let to = parse_lsn(range.to)?;
        check_within_wal(from, to)?;
        // A peek cannot stop early, needs the slot for itself, and always begins where the slot stands.
        let may_peek = range.enough_changes == u64::MAX && !self.is_dry_run && self.stream.is_none();
        if may_peek
            && peek::WORTHWHILE_SIZES.contains(&(to - from))
            && self.claim_slot(from, evidence).await?.confirmed_lsn == from
        {
            let connection = self.open_replication().await?;
            if let Some(summary) =
                peek::read(connection, &self.name, &self.plugin_options(), to, changes).await?
            {
                return Ok((to, summary));
            }
        }
        let mut stream = match self.stream.take().filter(|stream| stream.lsn() == from) {
            Some(stream) => stream,
            None => self.open_stream(from, evidence).await?,
        };
        let summary = stream.read(parse_lsn(range.durable)?, to, range.enough_changes, changes).await?;
        let reached = stream.lsn();
        self.stream = Some(stream);
        Ok((reached, summary))
    }

    /// Drops the slot only if it is still as `expected`, which was looked up before the permit was asked for. So an
    /// attempt that freezes at any moment cannot drop a slot that its successor has made.
    async fn drop_slot(&mut self, expected: &Slot) -> Result<()> {
        self.stream = None;
        slot::free(&self.session, &self.name).await?;
        slot::drop_if_unchanged(&self.session, &self.name, expected).await
    }
}

/// Fails if the position lies beyond the end of the WAL, as it does on a server that was just restored.
fn check_within_wal(position: u64, end: u64) -> Result<()> {
    if position > end {
        let position = format_lsn(position);
        return Err(history_lost(format!(
            "the job's position {position} is past the end of the server's log"
        )));
    }
    Ok(())
}

#[async_trait]
impl LogReader for Wal {
    /// Returns the function that turns this reader's encoded cells into Arrow arrays.
    fn column_decoder(&self) -> DecodeColumn {
        values::decode_column
    }

    /// Returns the position after the log's last transaction, and refuses a server whose settings allow no journal.
    async fn end_position(&mut self) -> Result<String> {
        if !self.has_checked_settings {
            server::check_settings(&self.session).await?;
            self.has_checked_settings = true;
        }
        Ok(format_lsn(self.fetch_end().await?))
    }

    /// Describes the chosen tables, and makes the publication list exactly those. A dry run only describes them.
    async fn prepare_tables(&mut self, origin: &Origin) -> Result<Vec<LoggedTable>> {
        let session = &self.session;
        // `true` is `for_journal`: a wildcard takes only the tables whose changes are in the WAL.
        let names = session.choose_tables(origin, true).await?;
        let families = family::fetch(session, &names, &self.name).await?;
        if self.is_dry_run {
            return catalog::describe(session, &names, &families).await;
        }
        let publication = Publication::fetch(session, &self.name).await?;
        let was_repaired = publication.keep_tables_writable(&families).await?;
        // This refuses an unsafe table before it is published, which could make the source refuse its own updates.
        let tables = catalog::describe(session, &names, &families).await?;
        let was_published = publication.publish(&names, self.server.version).await?;
        if !was_repaired && !was_published {
            return Ok(tables);
        }
        // A table's shape includes its entry in the publication, which has just changed.
        let families = family::fetch(session, &names, &self.name).await?;
        catalog::describe(session, &names, &families).await
    }

    /// Describes the chosen tables, unless the publication would have to be changed for them.
    async fn inspect_tables(&mut self, origin: &Origin) -> Result<Option<Vec<LoggedTable>>> {
        let session = &self.session;
        // An idle stream does not show that the server has ended it. A new one checks that the slot is still there.
        if self.stream.is_some()
            && slot::fetch(session, &self.name).await?.is_none_or(|slot| !slot.is_being_read)
        {
            self.stream = None;
        }
        let names = session.choose_tables(origin, true).await?;
        let families = family::fetch(session, &names, &self.name).await?;
        if !Publication::fetch(session, &self.name).await?.is_right_for(&names, &families) {
            return Ok(None);
        }
        Ok(Some(catalog::describe(session, &names, &families).await?))
    }

    /// Returns a note for the user about each table that a wildcard has skipped because it has no log.
    async fn skipped_table_notes(&mut self, origin: &Origin, followed: &[TableName]) -> Result<Vec<String>> {
        if !matches!(origin, Origin::Tables(_)) {
            return Ok(Vec::new());
        }
        // With `for_journal` false, the wildcards also take the tables that have no WAL.
        let mut skipped = self.session.choose_tables(origin, false).await?;
        skipped.retain(|table| !followed.contains(table));
        let mut notes = Vec::new();
        for name in catalog::names_without_views(&self.session, &skipped).await? {
            notes.push(format!(
                "`{name}` is not followed, since it has no log; read it with a transfer of its own"
            ));
        }
        Ok(notes)
    }

    /// Returns the columns whose values `complete_changes` needs to compute a generated column.
    fn generation_inputs(&self, table: &LoggedTable, column: &str) -> Vec<String> {
        TableSigns::from_shape(&table.shape).and_then(|signs| signs.column(column).inputs).unwrap_or_default()
    }

    /// Opens an ordinary source that is not tied to a log position, for dry runs and for looking up columns.
    async fn open_source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>> {
        let leader = self.open_session().await?;
        // `None` takes a new snapshot, and `alone` reads each table without the tables that inherit from it.
        let start = snapshot::Start::new(leader, tables, None).await?.alone().await?;
        start.share(&self.url, self.on_connect.clone()).await
    }

    /// PostgreSQL ties a snapshot to an LSN only when it makes a slot. So each snapshot creates a temporary slot, and
    /// an ordinary session adopts the snapshot that this exports.
    async fn take_snapshot(&mut self, tables: Vec<TableName>, is_first: bool) -> Result<LogSnapshot> {
        if !is_first && self.server.sends_markers() {
            evidence::write_marker(&self.session).await?;
        }
        let mut connection = self.open_replication().await?;
        let slot = format!("rowferry_snapshot_{}", random_hex::<8>());
        let create = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let answer = connection.query(&create).await?;
        let [_slot, position, snapshot_id, ..] = &answer[..] else {
            return Err(fault!(Internal, "PostgreSQL exported no snapshot"));
        };
        let leader = self.open_session().await?;
        let start = snapshot::Start::new(leader, tables.clone(), Some(snapshot_id)).await?.alone().await?;
        let families = family::fetch(&start.leader, &tables, &self.name).await?;
        family::check_not_rewritten(&families)?;
        let tables = catalog::describe(&start.leader, &tables, &families).await?;
        let source = start.share(&self.url, self.on_connect.clone()).await?;
        self.first_snapshot_slot = is_first.then_some(TemporarySlot { name: slot, _owner: connection });
        Ok(LogSnapshot { position: position.clone(), tables, source })
    }

    /// Checks the stored evidence, pushes the range's changes, and asks for a snapshot of each table that was
    /// rewritten. It then replaces the evidence with that for the position which it returns.
    async fn read_changes(
        &mut self,
        range: LogRange<'_>,
        stored_evidence: &mut String,
        changes: &mut ChangeBuffer,
    ) -> Result<String> {
        let from = parse_lsn(range.from)?;
        let mut evidence = Evidence::parse(stored_evidence, from)?;
        let reached = if self.first_snapshot_slot.is_some() {
            // There is nothing to read yet, and the journal's own slot will start here.
            evidence.slot_start = from;
            from
        } else {
            evidence.check_server(&self.server)?;
            let (reached, summary) = self.read_range(&range, &evidence, changes).await?;
            evidence.last_commit = summary.last_commit.or(evidence.last_commit);
            let detector = RewriteDetector {
                session: &self.session,
                horizon: evidence.horizon,
                truncates: &summary.truncates,
            };
            detector.mark_rewritten_tables(changes).await?;
            reached
        };
        evidence.system_id.clone_from(&self.server.system_id);
        evidence.server_start_time.clone_from(&self.server.start_time);
        evidence.horizon = self.horizon;
        *stored_evidence = evidence.to_json()?;
        Ok(format_lsn(reached))
    }

    /// Has the server compute the generated columns that the WAL lacks, and apply the transfer's `where`.
    async fn complete_changes(&mut self, changes: &mut ChangeBuffer, filter: Option<&str>) -> Result<()> {
        for table in 0..changes.table_count() {
            // `where` may use a generated column, so those come first.
            generated::fill_in(&self.session, changes, table).await?;
            if let Some(filter) = filter {
                self.filters.apply(&self.session, filter, changes, table).await?;
            }
        }
        Ok(())
    }

    /// Drops the slot that an earlier journal of this name has left, before a first snapshot.
    async fn start_anew(&mut self, permit: CommitPermit) -> Result<()> {
        let Some(old_slot) = slot::fetch(&self.session, &self.name).await? else { return Ok(()) };
        permit.await?;
        self.drop_slot(&old_slot).await
    }

    /// Creates the journal's permanent slot at the first snapshot's position, once that snapshot is stored.
    async fn keep(&mut self) -> Result<()> {
        let Some(temporary) = self.first_snapshot_slot.take() else { return Ok(()) };
        slot::create_as_copy(&self.session, &self.name, &temporary.name).await
    }

    /// Advances the slot to `durable`, a position that the coordinator has stored, so that the server may drop older
    /// WAL.
    async fn release(&mut self, durable: &str, stored_evidence: &str) -> Result<()> {
        let lsn = parse_lsn(durable)?;
        if slot::free(&self.session, &self.name).await?.is_none_or(|slot| slot.confirmed_lsn >= lsn) {
            return Ok(());
        }
        // A slot at the position passes for proof, so it must not be moved there on a server that was just restored.
        // Only a restart can have brought a restore, and after one the WAL is checked first.
        let evidence = Evidence::parse(stored_evidence, lsn)?;
        if evidence.server_start_time != self.server.start_time {
            evidence.check_server(&self.server)?;
            check_within_wal(lsn, self.fetch_end().await?)?;
            drop(self.open_stream(lsn, &evidence).await?);
            slot::free(&self.session, &self.name).await?;
        }
        slot::advance(&self.session, &self.name, lsn).await
    }

    /// Drops the slot and the publication, when the job is reset or deleted.
    async fn forget(&mut self, permit: CommitPermit) -> Result<()> {
        let old_slot = slot::fetch(&self.session, &self.name).await?;
        permit.await?;
        if let Some(old_slot) = old_slot {
            self.drop_slot(&old_slot).await?;
        }
        publication::drop_unless_in_use(&self.session, &self.name).await
    }

    /// Measures, in bytes, the WAL that the slot retains and the WAL that follows `position`.
    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage> {
        let slot = slot::fetch(&self.session, &self.name).await?;
        let lsn = position.map(parse_lsn).transpose()?;
        let end = self.fetch_end().await?;
        let retained = slot.as_ref().map_or(0, |slot| end.saturating_sub(slot.restart_lsn));
        // A slot that is being read is not checked. Its stream may have confirmed more since `position` was looked up.
        if let Some(lsn) = lsn
            && slot.as_ref().is_none_or(|slot| !slot.is_being_read)
        {
            // The 0 says that the LSN at which the slot was created is not known here.
            slot::check_continues_from(&self.name, slot, lsn, 0)?;
        }
        Ok(LogUsage { retained, lag: lsn.map(|lsn| end.saturating_sub(lsn)) })
    }
}
