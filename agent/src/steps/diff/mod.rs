//! A transfer with `mode: diff`, which finds the changes of a source without a log. It reads all rows, and compares
//! them with the *kept copy*, which has the rows that it last sent. Its result has the form of a journal's changes.
//!
//! - Only the position says which copy counts. So the copy advances exactly when the coordinator stores the changes.
//! - A new copy is durable before the work table is sealed. The old one stays until the new position is stored.
//! - Without a copy that fits, the table is sent whole, as a snapshot that takes the place of the target's rows.
//!
//! [`table`] has the work on one table, which passes through [`source`], [`sort`], [`compare`], [`emit`] and [`copy`].

mod compare;
mod copy;
mod emit;
mod encoding;
mod folder;
mod pauses;
mod rejected;
mod scratch;
mod sort;
mod source;
mod state;
mod table;
mod watch;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use compare::Changes;
use emit::ChangeColumns;
use encoding::RowEncoding;
pub(crate) use folder::KeptCopies;
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
pub(crate) use pauses::DiffPauses;
use pauses::{LastRun, SentTable};
use rejected::LoneUpdates;
use rowferry_core::{Position, Result, compute, failpoint};
use rowferry_data::changes::Span;
use rowferry_data::{Reject, Rows};
use rowferry_job::Transfer;
use rowferry_proto::v1::Purpose;
use rowferry_worktable::{Contents, Gaps};
use source::{Baseline, DiffSource, SourceTable};
use state::TableState;
use table::{Comparison, TableDiff};
pub(super) use watch::watch;

use super::context::{Attempt, TableWork};
use super::deliver::{PendingTable, TableRows, deliver};
use super::last_batch::{self, SourceColumns};
use super::script::StepScript;
use super::{preview, transfer};
use crate::output::StepOutput;

/// Tables are compared one after the other, so that memory does not grow with their number.
const TABLES_AT_ONCE: usize = 1;

/// Names a diff among those of its agent.
fn diff_name(attempt: &Attempt) -> String {
    format!("{}/{}", attempt.assignment.job, attempt.assignment.step)
}

/// Writes the changes since the position to a work table, and reports the position after them.
pub(super) async fn run(attempt: &Attempt, transfer: &Transfer) -> Result<StepOutput> {
    let name = diff_name(attempt);
    let host = &attempt.host;
    let start = attempt.position()?;
    // The coordinator has stored the position, so the copies before it can go.
    if attempt.purpose() == Purpose::Release {
        host.kept_copies.release(&name, &state::replaced_copies(&start)).await?;
        return Ok(StepOutput::default());
    }
    let is_real = !attempt.assignment.trial && attempt.assignment.limit.is_none();
    let has_pauses = is_real && attempt.is_continuous();
    if has_pauses && let Some(last_run) = host.diff_pauses.while_paused(&name, transfer, &start) {
        return send_nothing(attempt, &last_run).await;
    }
    if is_real {
        host.kept_copies.prepare(&name, &state::copies_in_use(&start)).await?;
    }

    let script = StepScript::prepare(attempt).await?;
    let opening = Instant::now();
    let source = DiffSource::open(attempt, transfer).await?;
    let names = preview::choose_tables(attempt, source.table_names(&start)?, Option::as_deref)?;
    let progress = Progress {
        sequence: state::last_sequence(&start),
        read_time: opening.elapsed(),
        ..Progress::default()
    };
    let diff = Arc::new(DiffRun {
        attempt: attempt.clone(),
        script,
        start,
        folder: host.kept_copies.folder(&name)?,
        time: chrono::Utc::now().timestamp_micros(),
        is_real,
        may_become_empty: transfer.may_become_empty,
        progress: Mutex::new(progress),
    });
    let mut tables = Vec::new();
    for table in names {
        let work = attempt.whole.for_table(table.as_deref());
        tables.push(PendingTable {
            rows: Arc::clone(&diff).read_table(source.clone(), work.clone()).boxed(),
            work,
        });
    }
    // The source's snapshot should end as soon as the last table is read, however long the link then takes.
    drop(source);
    let output = deliver(attempt, tables, TABLES_AT_ONCE, Contents::Changes).await?;

    let Progress { sequence, read_time, source_columns, sent, mut position } =
        std::mem::take(&mut *diff.progress());
    transfer::check_named_columns(attempt, transfer, &source_columns)?;
    if !is_real {
        return Ok(StepOutput { position: Some(diff.start.clone()), ..output });
    }
    failpoint("diff.sealed");
    state::store_sequence(&mut position, sequence);
    // `false` says that no rows are read again in each run, as those of a `lookback` are.
    position.last_batch = last_batch::describe(attempt, &source_columns, &output.sent_columns, false)?;
    let position = diff.script.save_states(position);
    if has_pauses {
        let run = LastRun { transfer: transfer.clone(), position: position.clone(), tables: sent };
        host.diff_pauses.note_run(&name, read_time, run);
    }
    Ok(StepOutput { position: Some(position), ..output })
}

/// Writes a work table without rows, with the columns of the last run, and leaves the position as it is.
async fn send_nothing(attempt: &Attempt, last_run: &LastRun) -> Result<StepOutput> {
    let mut tables = Vec::new();
    for SentTable { name, schema, key } in &last_run.tables {
        let table = TableRows {
            rows: Rows { key: key.clone(), ..Rows::from_batches(Arc::clone(schema), Vec::new()) },
            gaps: Gaps::default(),
            provenance: attempt.provenance(name.clone().or_else(|| attempt.action.table()), Span::default()),
            risks: Vec::new(),
            resumption: None,
        };
        let work = attempt.whole.for_table(name.as_deref());
        tables.push(PendingTable { work, rows: std::future::ready(Ok(table)).boxed() });
    }
    let output = deliver(attempt, tables, TABLES_AT_ONCE, Contents::Changes).await?;
    Ok(StepOutput { position: Some(last_run.position.clone()), ..output })
}

/// What the tables of one attempt share.
struct DiffRun {
    attempt: Attempt,
    script: StepScript,
    start: Position,
    /// The folder of the step's kept copies.
    folder: PathBuf,
    /// When the source was opened, in microseconds since 1970.
    time: i64,
    /// The coordinator may store this attempt's position. A plan or a preview leaves the copies alone.
    is_real: bool,
    may_become_empty: bool,
    progress: Mutex<Progress>,
}

/// What the tables so far have left.
#[derive(Default)]
struct Progress {
    /// The `_seq` of the last change.
    sequence: i64,
    /// How long it has taken to read and to compare, without the sending.
    read_time: Duration,
    source_columns: Vec<SourceColumns>,
    sent: Vec<SentTable>,
    /// The next position, which has only the tables that the job still reads.
    position: Position,
}

/// A table whose changes are on their way, and whose next copy is still to be written.
struct ComparedTable {
    diff: TableDiff,
    changes: Arc<Changes>,
    digest: String,
    /// The rows that were rejected while they were read.
    rejects: Vec<Reject>,
    /// The `_seq` before the table's first change.
    sequence: i64,
}

impl DiffRun {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns one table's changes. Their stream ends only when the table's next copy is durable.
    async fn read_table(self: Arc<Self>, source: DiffSource, work: TableWork) -> Result<TableRows> {
        let started = Instant::now();
        let name = work.name.clone();
        let SourceTable { mut sent, shape, key, source_columns } = source.read(&self.attempt, &work).await?;
        drop(source);
        let state = TableState::read(&self.start, name.as_deref());
        let baseline = Baseline::find(&self.folder, state.as_ref(), &shape).await?;
        for span in sent.provenance.agents.values_mut() {
            *span = span_of(&baseline);
        }
        let reason_to_reread = if let Baseline::Unusable(reason) = baseline { Some(reason) } else { None };
        let is_snapshot = baseline.copy().is_none();
        let sequence = self.progress().sequence;
        let change_columns =
            ChangeColumns { sequence, time: self.time, run: self.attempt.lease.run.to_string(), is_snapshot };

        let mut compared = None;
        // A plan needs no rows, and a preview of a snapshot only the first, so neither waits for a comparison.
        if self.attempt.assignment.limit.is_some_and(|limit| limit == 0 || is_snapshot) {
            sent.rows = emit::as_inserts(sent.rows, change_columns);
        } else {
            let diff = TableDiff {
                work: work.clone(),
                encoding: Arc::new(RowEncoding::new(Arc::clone(&shape.schema), &shape.key)?),
                salt: baseline.copy().map_or_else(rand::random, |copy| copy.salt),
                has_withheld_files: sent.gaps.withheld,
                must_have_rows: !self.may_become_empty && state.is_some_and(|state| state.copy.rows > 0),
                scratch: self.attempt.scratch_folder().into(),
                lone_updates: LoneUpdates::default(),
                shape,
                key,
                baseline,
            };
            let table = self.compare(diff, sent.rows, sequence).await?;
            let TableDiff { encoding, shape, .. } = &table.diff;
            sent.rows = emit::as_rows(
                Arc::clone(&table.changes),
                Arc::clone(encoding),
                shape.key.clone(),
                change_columns,
            );
            compared = Some(table);
        }
        if let Some(reason) = reason_to_reread {
            work.meter.note(format!("all rows are sent again, since {reason}"));
        }

        sent.rows = self.script.apply(&work, name.as_deref(), &sent.provenance, sent.rows)?;
        if let Some(table) = compared.filter(|_| self.is_real) {
            let lone_updates = table.diff.lone_updates.clone();
            let sending = sent.rows.batches.map(move |batch| {
                let batch = batch?;
                lone_updates.note(&batch, sequence)?;
                Ok(batch)
            });
            let keeping = Arc::clone(&self).keep(table).map_ok(|()| stream::empty()).try_flatten_stream();
            sent.rows.batches = sending.chain(keeping).boxed();
        }
        let mut progress = self.progress();
        progress.read_time += started.elapsed();
        progress.source_columns.push((name.clone(), source_columns));
        progress.sent.push(SentTable {
            name,
            schema: Arc::clone(&sent.rows.schema),
            key: sent.rows.key.clone(),
        });
        Ok(sent)
    }

    /// Compares a table on a thread of its own, and takes the sequence numbers after `sequence` for its changes.
    async fn compare(&self, diff: TableDiff, rows: Rows, sequence: i64) -> Result<ComparedTable> {
        let comparing = compute(move |producer| Ok((diff.compare(rows.batches, producer)?, diff)));
        let (Comparison { changes, digest, rejects }, diff) = comparing.await?;
        diff.work.meter.update(|counts| counts.expected = changes.row_count());
        self.progress().sequence = sequence + changes.row_count().cast_signed();
        Ok(ComparedTable { diff, changes: Arc::new(changes), digest, rejects, sequence })
    }

    /// Writes a table's next copy, and names it in the next position.
    async fn keep(self: Arc<Self>, table: ComparedTable) -> Result<()> {
        let ComparedTable { diff, changes, digest, rejects, sequence } = table;
        let name = diff.work.name.clone();
        let folder = self.folder.clone();
        let copy =
            compute(move |producer| diff.keep(&changes, &rejects, sequence, &folder, &|| producer.check()))
                .await?;
        let (run, replaced) = match TableState::read(&self.start, name.as_deref()) {
            Some(before) if before.copy == copy => (before.run, None),
            before => (self.attempt.lease.run.to_string(), before.map(|before| before.copy.id)),
        };
        let position = &mut self.progress().position;
        position.for_table_mut(name.as_deref()).x =
            self.start.of(name.as_deref()).and_then(|before| before.x.clone());
        TableState { run, copy, digest, replaced }.store(position, name.as_deref());
        Ok(())
    }
}

/// Tells a load what the changes mean for the rows that it got earlier.
fn span_of(baseline: &Baseline) -> Span {
    let snapshot = Span { reloads: true, from_start: true, ..Span::default() };
    match baseline {
        Baseline::Copy(_) => Span::default(),
        Baseline::Nothing => snapshot,
        Baseline::Unusable(_) => Span { is_reread: true, ..snapshot },
    }
}
