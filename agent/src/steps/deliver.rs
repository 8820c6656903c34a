//! Delivers the rows that a transfer or a map produces: it encodes them into segments, stores those, and seals the
//! work table. For a preview, it shows the rows instead.
//!
//! A *work table* is a step's stored output. Its *segments* are Parquet files, and its *manifest* lists them in one
//! *part* for each table. Storing the manifest *seals* the work table.

use std::sync::{Arc, Mutex, PoisonError};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use rowferry_core::{Result, ResultStream, fingerprint};
use rowferry_data::Rows;
use rowferry_data::changes::Provenance;
use rowferry_proto::v1::{Purpose, StepPlan};
use rowferry_worktable::{
    Contents, Gaps, Manifest, Part, Segment, SegmentInfo, TableKind, encode_after, is_worth_following,
};

use super::context::{Attempt, TableWork};
use super::plan::{self, ConversionRisk};
use super::{gather, last_batch, preview, rejects, work_tables};
use crate::output::StepOutput;

/// The rows that a transfer or a map produces for one table, and what the manifest and a plan say about them.
pub(super) struct TableRows {
    pub rows: Rows,
    /// The rows and files that were left out before these rows were made.
    pub gaps: Gaps,
    pub provenance: Provenance,
    pub risks: Vec<ConversionRisk>,
    /// This is set with `resume: key`.
    pub resumption: Option<Resumption>,
}

/// What an earlier attempt has stored of a table, which this attempt continues from.
pub(super) struct Resumption {
    /// A hash of the table's name, columns and key. An attempt takes over only segments that were stored with the same.
    pub chain: u64,
    /// The segments that earlier attempts have stored. They come before the new rows.
    pub segments: Vec<SegmentInfo>,
}

/// A table that is still to be read. Nothing happens until `rows` is polled.
pub(super) struct PendingTable {
    pub work: TableWork,
    pub rows: BoxFuture<'static, Result<TableRows>>,
}

/// What is known of a table once its reading has begun.
#[derive(Clone)]
struct StartedTable {
    part: Part,
    plan: Option<StepPlan>,
}

/// Has a slot for each table, which the table's stream of segments fills when it starts.
#[derive(Clone)]
struct StartedTables(Arc<Mutex<Vec<Option<StartedTable>>>>);

impl StartedTables {
    fn set(&self, index: usize, table: StartedTable) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some(table);
    }

    fn parts_and_plans(&self) -> (Vec<Part>, Vec<Option<StepPlan>>) {
        let tables = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tables.iter().flatten().cloned().map(|table| (table.part, table.plan)).unzip()
    }
}

/// Reads the tables, `at_once` at a time, into one sealed work table.
pub(super) async fn deliver(
    attempt: &Attempt,
    mut tables: Vec<PendingTable>,
    at_once: usize,
    contents: Contents,
) -> Result<StepOutput> {
    if attempt.purpose() == Purpose::Sample
        && let Some(table) = tables.pop()
    {
        return show_table(attempt, table).await;
    }
    let works: Vec<TableWork> = tables.iter().map(|table| table.work.clone()).collect();
    let started = StartedTables(Arc::new(Mutex::new(vec![None; works.len()])));
    let mut streams = Vec::new();
    for (index, table) in tables.into_iter().enumerate() {
        streams.push(encode_table(attempt, index, table, &started));
    }
    let segments = stream::iter(streams).flatten_unordered(at_once).boxed();
    let stored = store_segments(attempt, segments, &works, &started, contents).await?;
    rejects::store(attempt).await?;

    let (mut parts, plans) = started.parts_and_plans();
    // So far the parts list only the segments of earlier attempts, which were read from another snapshot.
    let is_one_snapshot = contents == Contents::Full && parts.iter().all(|part| part.segments.is_empty());
    for (index, info) in stored {
        parts[index].segments.push(info);
    }
    for (part, work) in parts.iter_mut().zip(&works) {
        part.rows = work.meter.counts().read;
        part.gaps.rejected += work.rejects.count();
    }
    let manifest = Manifest { contents, parts };
    attempt.work_tables.seal(&TableKind::Rows.of(&attempt.lease), &manifest).await?;

    // Until now `read` has counted only the rows that arrived here. The receipt counts the dropped ones too.
    for work in works {
        let rejected = work.rejects.count();
        work.meter.update(|counts| {
            counts.read += counts.skipped + rejected;
            counts.rejected = rejected;
        });
    }
    let hashes = manifest.parts.iter().flat_map(|part| &part.segments).map(|segment| &segment.hash[..]);
    let digest = if is_one_snapshot { format!("{:032x}", fingerprint(hashes)) } else { String::new() };
    Ok(StepOutput {
        plans: plans.into_iter().flatten().collect(),
        digest,
        batch_kind: last_batch::kind_of(attempt, &manifest),
        sent_columns: last_batch::hash_columns(&manifest.parts),
        ..StepOutput::default()
    })
}

/// Returns a table's first rows for a preview. If the step runs on a pattern of agents, they get the column `_agent`.
async fn show_table(attempt: &Attempt, table: PendingTable) -> Result<StepOutput> {
    let assignment = &attempt.assignment;
    let mut rows = preview::limit_rows(table.rows.await?.rows, assignment.limit)?;
    if assignment.is_member && !assignment.trace {
        attempt.whole.meter.note(format!("these are the rows of agent `{}`", assignment.agent));
        rows = gather::add_agent_column(rows, assignment.agent.clone())?;
    }
    preview::show_rows(rows).await
}

/// Stores the segments, and returns each with the index of its table. On the way, it announces the work table if that
/// is growing fast enough for a pipelined load, which reads it before it is sealed.
async fn store_segments(
    attempt: &Attempt,
    segments: ResultStream<(usize, Segment)>,
    works: &[TableWork],
    started: &StartedTables,
    contents: Contents,
) -> Result<Vec<(usize, SegmentInfo)>> {
    let id = TableKind::Rows.of(&attempt.lease);
    let now = attempt.host.clock;
    let start_time = now();
    // A load must know of rejects before it begins, and it can follow only one table of one agent.
    let mut may_announce = attempt.purpose() == Purpose::Run
        && attempt.assignment.reject == 0
        && !attempt.assignment.is_member
        && matches!(works, [only] if only.name.is_none());
    let mut stored = Vec::new();
    let mut bytes = 0;
    let mut storing = work_tables::put_segments(&attempt.work_tables, &id, segments);
    while let Some((index, info)) = storing.try_next().await? {
        works[index].meter.update(|counts| counts.written += info.rows);
        stored.push((index, info));
        bytes += info.decoded_bytes;
        if may_announce && is_worth_following(bytes, now() - start_time) {
            may_announce = false;
            let (parts, _) = started.parts_and_plans();
            if attempt.work_tables.announce(&id, &Manifest { contents, parts }).await? {
                attempt.host.attempts.note_announced(&attempt.lease);
            }
        }
    }
    Ok(stored)
}

/// Turns one table into a stream of segments, each with the table's `index`. The table is recorded in `started`
/// when the stream is first polled.
fn encode_table(
    attempt: &Attempt,
    index: usize,
    table: PendingTable,
    started: &StartedTables,
) -> ResultStream<(usize, Segment)> {
    let attempt = attempt.clone();
    let started = started.clone();
    let work = table.work.clone();
    let segments = table.rows.map(move |opened| {
        let TableRows { rows, gaps, provenance, risks, resumption } = opened?;
        let mut rows = preview::limit_rows(rows, attempt.assignment.limit)?;
        let mut plan = None;
        if attempt.purpose() == Purpose::Plan {
            rows.schema = plan::with_origins(&rows.schema, &attempt.assignment.step);
            plan = Some(plan::describe_rows(&attempt, work.name.as_deref(), &rows.schema, &risks)?);
        }
        let chain = resumption.as_ref().map(|resumption| resumption.chain);
        let segments = resumption.map(|resumption| resumption.segments).unwrap_or_default();
        let earlier_rows: u64 = segments.iter().map(|segment| segment.rows).sum();
        work.meter.update(|counts| {
            counts.read += earlier_rows;
            counts.written += earlier_rows;
        });
        let part = Part {
            gaps,
            provenance,
            segments,
            ..Part::new(work.name.clone(), &rows.schema, rows.key.clone())?
        };
        let encoded = encode_after(rows.metered(&work.meter), &part.segments, chain);
        started.set(index, StartedTable { part, plan });
        Ok(encoded)
    });
    let work = table.work;
    segments
        .try_flatten_stream()
        .map_ok(move |segment| (index, segment))
        .map_err(move |fault| work.blame(fault))
        .boxed()
}
