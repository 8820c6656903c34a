//! The driver that makes a change log of a [`LogReader`]. It looks for changes, decides when a snapshot is needed,
//! and puts changes and snapshot together as one batch.
//!
//! A table's *shape* is its definition as a journal stores it with its position. A [`SnapshotNeed`] says which of a
//! table's rows the log cannot give. The reader's *evidence*, in `JournalState::log`, proves that the log is still the
//! one that was read before.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_trait::async_trait;
use rowferry_connector::CommitPermit;
use rowferry_connector::change_log::{ChangeBatch, ChangeLog, LogRequest, LogUsage, OnFirstChange, Outlook};
use rowferry_connector::source::Source;
use rowferry_core::{JournalState, Meter, Position, Result, TableShape, fault};
use rowferry_job::{Origin, TableName, Transfer, patterns_match};

use crate::batch::{DRY_RUN_CHANGES, JournalBatch};
use crate::buffer::ChangeBuffer;
use crate::columns::{SchemaCache, followed_shape};
use crate::reader::{LogRange, LogReader, LogSnapshot};
use crate::snapshot_need::SnapshotNeed;
use crate::table::LoggedTable;

/// A continuous job ends a batch at the first commit after this many changes, so that a backlog arrives in parts.
const CONTINUOUS_BATCH_CHANGES: u64 = 200_000;

/// One transfer's change log.
pub struct Journal {
    reader: Box<dyn LogReader>,
    transfer: Transfer,
    scratch: PathBuf,
    is_dry_run: bool,
    /// A continuous job keeps its journal open, and tells the user only once which tables its wildcards skip.
    has_noted_skipped_tables: bool,
    schemas: SchemaCache,
    /// A first read proves the position, so it is needed even if the log has not grown.
    has_read: bool,
    ahead: Option<ReadAhead>,
}

/// What a continuous job has read beyond its position while it looked for changes.
struct ReadAhead {
    /// The position that the coordinator has stored. The rest is of no use with another one.
    durable: Position,
    /// Between `durable` and this position, only other tables have changed. That part of the log is not read again.
    passed: Position,
    /// The changes that follow `passed`, if some have been found.
    batch: Option<JournalBatch>,
}

/// The part of the log that a batch is to cover.
struct BatchBounds<'a> {
    /// If this has no value, the batch is the first snapshot.
    start: &'a Position,
    /// The position that the coordinator has stored.
    durable: Option<&'a str>,
    /// Where the log ended when the batch began. A snapshot moves the batch's end on to its own position.
    log_end: String,
    /// A batch without a snapshot may end at the first commit after this many changes.
    enough_changes: u64,
}

impl Journal {
    /// `scratch` is a folder for the changes that do not fit in memory.
    pub fn boxed(
        reader: impl LogReader + 'static,
        request: LogRequest,
        scratch: PathBuf,
    ) -> Box<dyn ChangeLog> {
        Box::new(Self {
            reader: Box::new(reader),
            transfer: request.transfer,
            scratch,
            is_dry_run: request.is_dry_run,
            has_noted_skipped_tables: false,
            schemas: SchemaCache::default(),
            has_read: false,
            ahead: None,
        })
    }

    /// Takes what has been read beyond `position`, which may be nothing.
    fn take_ahead(&mut self, position: &Position) -> ReadAhead {
        match self.ahead.take() {
            Some(ahead) if ahead.durable == *position => ahead,
            _ => ReadAhead { durable: position.clone(), passed: position.clone(), batch: None },
        }
    }

    /// Reads one batch from the log alone. It returns `None` if a table has changed, so that a snapshot or a change on
    /// the server may be needed.
    async fn read_plain_batch(
        &mut self,
        bounds: BatchBounds<'_>,
        on_first_change: OnFirstChange,
    ) -> Result<Option<JournalBatch>> {
        let (Some(from), Some(durable), Some(stored)) =
            (&bounds.start.value, bounds.durable, &bounds.start.journal)
        else {
            return Ok(None);
        };
        let Some(tables) = self.reader.inspect_tables(&self.transfer.origin).await? else { return Ok(None) };
        if self.followed_shapes(&tables) != stored.tables {
            return Ok(None);
        }
        let followed = self.schemas.follow(&tables, &self.transfer, self.reader.as_mut(), None).await?;
        let needs = self.find_needs(stored, &tables);
        let mut changes = ChangeBuffer::new(followed, needs, stored.sequence, &self.scratch);
        changes.call_on_first_change(on_first_change);
        let mut state = JournalState::clone(stored);
        let range = LogRange { durable, from, to: &bounds.log_end, enough_changes: bounds.enough_changes };
        let reached = self.reader.read_changes(range, &mut state.log, &mut changes).await?;
        self.has_read = true;
        self.reader.complete_changes(&mut changes, self.transfer.filter.as_deref()).await?;
        if changes.needs().any(SnapshotNeed::needs_snapshot) {
            return Ok(None);
        }
        Ok(Some(JournalBatch::new(changes, self.reader.column_decoder(), None, reached, state)))
    }

    /// Reads one batch. The log itself may show that a table needs a snapshot. A snapshot cannot be taken in the
    /// past, so the loop then takes one now, and reads the log a second time, up to that snapshot.
    async fn read_batch(&mut self, bounds: BatchBounds<'_>, meter: &Meter) -> Result<JournalBatch> {
        let start = bounds.start.value.as_deref();
        let mut end = bounds.log_end;
        let mut tables = self.reader.prepare_tables(&self.transfer.origin).await?;
        let names: Vec<TableName> = tables.iter().map(|table| table.name.clone()).collect();
        let stored = stored_state(bounds.start, &names);
        let mut needs = self.find_needs(&stored, &tables);
        let mut snapshot = None;
        loop {
            if needs.iter().any(SnapshotNeed::needs_snapshot) {
                let taken = if self.is_dry_run {
                    LogSnapshot {
                        position: end,
                        tables,
                        source: self.reader.open_source(names.clone()).await?,
                    }
                } else {
                    // Without a start position, this is the transfer's first snapshot.
                    self.reader.take_snapshot(names.clone(), start.is_none()).await?
                };
                end = taken.position;
                tables = taken.tables;
                snapshot = Some(taken.source);
                // A table may have been altered just before the snapshot began.
                needs = with_earlier_reasons(self.find_needs(&stored, &tables), needs);
            }
            let followed =
                self.schemas.follow(&tables, &self.transfer, self.reader.as_mut(), snapshot.as_ref()).await?;
            let mut changes = ChangeBuffer::new(followed, needs, stored.sequence, &self.scratch);
            let mut state = stored.clone();
            // A dry run without a position has nothing on the source through which it could read the log.
            let reached = if self.is_dry_run && start.is_none() {
                end.clone()
            } else {
                let range = LogRange {
                    durable: bounds.durable.unwrap_or(&end),
                    from: start.unwrap_or(&end),
                    to: &end,
                    enough_changes: if snapshot.is_some() { u64::MAX } else { bounds.enough_changes },
                };
                self.reader.read_changes(range, &mut state.log, &mut changes).await?
            };
            // This comes after the reader has checked its evidence, since a restored source may lack a table too.
            check_no_table_has_gone(&self.transfer.origin, &stored, &names)?;
            self.reader.complete_changes(&mut changes, self.transfer.filter.as_deref()).await?;
            if snapshot.is_none() && changes.needs().any(SnapshotNeed::needs_snapshot) {
                needs = changes.needs().cloned().collect();
                continue;
            }
            self.has_read = true;
            note_snapshots(&changes, meter);
            state.tables = self.followed_shapes(&tables);
            return Ok(JournalBatch::new(changes, self.reader.column_decoder(), snapshot, reached, state));
        }
    }

    fn followed_shape(&self, table: &LoggedTable) -> TableShape {
        followed_shape(table, &self.transfer, self.reader.as_ref())
    }

    /// Returns the tables' shapes as a position stores them.
    fn followed_shapes(&self, tables: &[LoggedTable]) -> BTreeMap<String, Option<TableShape>> {
        tables.iter().map(|table| (table.name.written(), Some(self.followed_shape(table)))).collect()
    }

    /// Finds what each table needs from a snapshot, as far as its shape shows that.
    fn find_needs(&self, stored: &JournalState, tables: &[LoggedTable]) -> Vec<SnapshotNeed> {
        tables
            .iter()
            .map(|table| SnapshotNeed::find(stored, &table.name.written(), &self.followed_shape(table)))
            .collect()
    }

    /// Tells the user, once, which tables the wildcards skip.
    async fn note_skipped_tables(&mut self, followed: &[TableName], meter: &Meter) -> Result<()> {
        if !self.has_noted_skipped_tables {
            self.has_noted_skipped_tables = true;
            for note in self.reader.skipped_table_notes(&self.transfer.origin, followed).await? {
                meter.note(note);
            }
        }
        Ok(())
    }
}

/// Tells the user which tables are read again, and passes on the reader's notes about new ones.
fn note_snapshots(changes: &ChangeBuffer, meter: &Meter) {
    for (table, need) in changes.tables().zip(changes.needs()) {
        if let Some(reason) = &need.reason {
            meter.note(format!("table `{}` is read again, since {reason}", table.logged.name));
        } else if need.reloads {
            for note in &table.logged.notes {
                meter.note(note.clone());
            }
        }
    }
}

/// Returns what the journal has stored with the position. A position that was set with `reset --to` may have no
/// such state. The user has then declared all `tables` to be loaded, in whatever shape they have.
fn stored_state(position: &Position, tables: &[TableName]) -> JournalState {
    if let Some(state) = &position.journal {
        return JournalState::clone(state);
    }
    let mut state = JournalState::default();
    if position.value.is_some() {
        state.tables = tables.iter().map(|name| (name.written(), None)).collect();
    }
    state
}

/// Adds the `earlier` reasons for reading tables again to `needs`. A reason that came from the log would otherwise be
/// lost, since comparing shapes does not find it.
fn with_earlier_reasons(mut needs: Vec<SnapshotNeed>, earlier: Vec<SnapshotNeed>) -> Vec<SnapshotNeed> {
    for (need, earlier) in needs.iter_mut().zip(earlier) {
        if let Some(reason) = earlier.reason {
            need.read_again(reason);
        }
    }
    needs
}

/// Fails if a table that was followed, and that the patterns still take, is not among the `present` ones. Its last
/// changes cannot be read any more, so the user must decide to continue without them.
fn check_no_table_has_gone(origin: &Origin, stored: &JournalState, present: &[TableName]) -> Result<()> {
    let Origin::Tables(patterns) = origin else { return Ok(()) };
    for (name, shape) in &stored.tables {
        if shape.is_none() {
            continue;
        }
        let name: TableName = name.parse()?;
        if !present.contains(&name) && patterns_match(patterns, &name) {
            return Err(fault!(Refused, "table `{name}` has gone, or is no longer permitted")
                .with_hint(format!(
                    "to go on without it, add \"!{name}\" to `tables`, or run `rowferry reset` for that table"
                ))
                .needing_reset(Some(&name.written())));
        }
    }
    Ok(())
}

#[async_trait]
impl ChangeLog for Journal {
    /// Returns the batch that follows `position`.
    async fn next(
        &mut self,
        position: &Position,
        is_continuous: bool,
        meter: &Meter,
    ) -> Result<Box<dyn ChangeBatch>> {
        let enough_changes = if self.is_dry_run {
            DRY_RUN_CHANGES
        } else if is_continuous {
            CONTINUOUS_BATCH_CHANGES
        } else {
            u64::MAX
        };
        let ahead = self.take_ahead(position);
        let batch = match ahead.batch {
            // Any other run promises to read up to where the log ends now.
            Some(batch) if is_continuous => batch,
            _ => {
                self.reader.set_resuming(position.value.is_some());
                let log_end = self.reader.end_position().await?;
                let durable = position.value.as_deref();
                let bounds = BatchBounds { start: &ahead.passed, durable, log_end, enough_changes };
                self.read_batch(bounds, meter).await?
            }
        };
        self.note_skipped_tables(batch.tables(), meter).await?;
        Ok(Box::new(batch))
    }

    /// Reads the log that has come since the last look, and keeps any changes for [`Self::next`].
    async fn look(
        &mut self,
        position: &Position,
        is_thorough: bool,
        on_first_change: OnFirstChange,
    ) -> Result<Outlook> {
        let mut ahead = self.take_ahead(position);
        let mut has_news = ahead.batch.is_some();
        if !has_news {
            self.reader.set_resuming(position.value.is_some());
            let log_end = self.reader.end_position().await?;
            if is_thorough || !self.has_read || ahead.passed.value.as_ref() != Some(&log_end) {
                let bounds = BatchBounds {
                    start: &ahead.passed,
                    durable: position.value.as_deref(),
                    log_end,
                    enough_changes: CONTINUOUS_BATCH_CHANGES,
                };
                match self.read_plain_batch(bounds, on_first_change).await? {
                    Some(batch) if batch.is_empty() => {
                        let move_past_batch = batch.position_mover();
                        move_past_batch(&mut ahead.passed);
                    }
                    found => {
                        has_news = true;
                        ahead.batch = found;
                    }
                }
            }
        }
        let outlook = if has_news {
            Outlook::News
        } else {
            let has_moved = ahead.passed.value != position.value;
            Outlook::Nothing { passed: has_moved.then(|| Box::new(ahead.passed.clone())) }
        };
        self.ahead = Some(ahead);
        Ok(outlook)
    }

    /// Tells the source to retain its log from the first snapshot on, once that batch is stored.
    async fn keep(&mut self) -> Result<()> {
        self.reader.keep().await
    }

    /// Lets the server drop its log before `durable`, which the coordinator has stored.
    async fn release(&mut self, durable: &Position) -> Result<()> {
        let Some(position) = &durable.value else { return Ok(()) };
        let evidence = durable.journal.as_ref().map_or("", |state| &state.log);
        self.reader.release(position, evidence).await
    }

    async fn start_anew(&mut self, permit: CommitPermit) -> Result<()> {
        self.reader.start_anew(permit).await
    }

    async fn forget(&mut self, permit: CommitPermit) -> Result<()> {
        self.reader.forget(permit).await
    }

    /// Measures the log, so that a user can see how far behind the journal is.
    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage> {
        self.reader.usage(position).await
    }
}
