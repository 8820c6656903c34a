//! The map before a load with `route`. It reads the load's input once, and stores it as a work table that is divided
//! into *slices*, one for each value that some agent has. The work store shows each agent only its own.
//!
//! A slice's rows are in Parquet files, called *segments*, of its own. [`router`] decides whose each row is.

mod leftovers;
mod router;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt, stream};
pub(super) use leftovers::check_no_leftovers;
use router::Router;
pub(super) use router::keep_routed_rows;
use rowferry_core::{Result, ResultStream, blocking, fault};
use rowferry_data::{Rows, batch_bytes, changes};
use rowferry_job::Routing;
use rowferry_proto::v1::Purpose;
use rowferry_worktable::{
    Contents, Manifest, Part, SlicePart, Slices, TableId, TableKind, WorkStore, encode_after,
};

use super::by_shape::{self, GroupWork};
use super::context::{Attempt, TableWork};
use super::input_table::{InputTable, scan_all};
use super::shapes::blame_shape;
use super::work_tables::open_sites;
use super::{plan, preview};
use crate::output::StepOutput;

/// This many bytes of rows are divided at a time. Less would give a large fleet many tiny segments.
const WINDOW_BYTES: usize = 64 << 20;
const SLICES_AT_ONCE: usize = 4;

/// Divides each table of the input, and seals the work table. If the input's sites differ in their columns, each shape
/// is divided by itself.
pub(super) async fn run(attempt: &Attempt, routing: &Routing) -> Result<StepOutput> {
    let source = attempt.assignment.inputs.last().ok_or_else(|| fault!(Internal, "a map needs an input"))?;
    let tables = by_shape::divide(attempt, open_sites(attempt, source).await?).await?;
    let has_several_shapes = tables.iter().any(|table| table.has_other_groups);
    let first = &tables.first().ok_or_else(|| fault!(Corrupt, "the work table is empty"))?.input;
    if attempt.purpose() == Purpose::Sample {
        let rows = preview::limit_rows(scan_all(first.table.clone()), attempt.assignment.limit)?;
        return preview::show_rows(rows).await;
    }
    let store = attempt.host.link.work_store();
    let store = store.ok_or_else(|| fault!(Internal, "rows are routed on the coordinator's host"))?;
    let id = TableKind::Rows.of(&attempt.lease);

    let mut values: Vec<&String> = routing.values.values().collect();
    values.sort_unstable();
    values.dedup();
    let mut divided = Slices {
        outline: Manifest { contents: first.contents, parts: Vec::new() },
        readers: Default::default(),
        slices: vec![Vec::new(); values.len()],
    };
    for (agent, value) in &routing.values {
        divided.readers.insert(agent.clone(), values.partition_point(|other| *other < value));
    }

    let mut plans = Vec::new();
    for GroupWork { work, input, has_other_groups } in tables {
        let schema = &input.table.schema;
        let of_changes = input.contents == Contents::Changes;
        let blame = |fault| work.blame(blame_shape(fault, &input.sites, has_other_groups));
        let router = Router::new(schema, &routing.column, &values, of_changes).map_err(blame)?;
        check_rows_cannot_move(routing, &input).map_err(blame)?;
        if attempt.purpose() == Purpose::Plan {
            plans.push(plan::describe_rows(attempt, work.name.as_deref(), schema, &[])?);
        }
        let parts =
            divide_table(store, &id, &input, router, &work).await.map_err(|fault| work.blame(fault))?;
        for (slice, part) in divided.slices.iter_mut().zip(parts) {
            slice.push(part);
        }
        divided.outline.parts.push(Part {
            gaps: input.gaps,
            provenance: input.provenance,
            rows: work.meter.counts().written,
            ..Part::new(input.name, schema, input.table.key.clone())?
        });
    }
    store.seal_slices(&id, divided).await?;
    Ok(StepOutput { plans, has_several_shapes, ..StepOutput::default() })
}

/// Fails if a row could get another value in the route's column, and the load would then keep it at its old site.
fn check_rows_cannot_move(routing: &Routing, input: &InputTable) -> Result<()> {
    let column = &routing.column;
    if !routing.needs_source_key || input.table.key.contains(column) {
        return Ok(());
    }
    Err(fault!(
        SchemaMismatch,
        "the source's primary key lacks `{column}`, so a row whose `{column}` changes would also stay at its old site"
    )
    .with_hint("if it never changes, add it to the load's `key`; rows that move need `type: replace`, a journal or a diff"))
}

/// Stores the segments of one table, and returns what each slice has of it.
async fn divide_table(
    store: &WorkStore,
    id: &TableId,
    input: &InputTable,
    mut router: Router,
    work: &TableWork,
) -> Result<Vec<SlicePart>> {
    let mut rows = scan_all(input.table.clone()).metered(&work.meter);
    if input.contents == Contents::Changes {
        rows = changes::keep_updates_together(rows);
    }
    // The last window ends with the stream, which is then asked once more.
    rows.batches = rows.batches.fuse().boxed();
    let mut parts = vec![SlicePart::default(); router.slice_count()];
    loop {
        let window = next_window(&mut rows.batches).await?;
        if window.is_empty() {
            break;
        }
        let pieces;
        (pieces, router) = blocking(move || Ok((router.divide(&window)?, router))).await?;
        let mut writes = Vec::new();
        for (part, piece) in parts.iter_mut().zip(pieces) {
            if let Some(piece) = piece {
                writes.push(append(store, id, Arc::clone(&rows.schema), piece, part));
            }
        }
        stream::iter(writes).buffer_unordered(SLICES_AT_ONCE).try_collect::<()>().await?;
    }
    for note in router.notes() {
        work.meter.note(note);
    }
    work.meter.update(|counts| {
        counts.skipped = router.unrouted_rows();
        counts.written = counts.read - counts.skipped;
    });
    Ok(parts)
}

/// Reads the next [`WINDOW_BYTES`] of rows. The result is empty only at their end.
async fn next_window(batches: &mut ResultStream<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let mut window = Vec::new();
    let mut bytes = 0;
    while bytes < WINDOW_BYTES
        && let Some(batch) = batches.try_next().await?
    {
        bytes += batch_bytes(&batch);
        window.push(batch);
    }
    Ok(window)
}

/// Stores some rows as the next segments of a slice.
async fn append(
    store: &WorkStore,
    id: &TableId,
    schema: SchemaRef,
    rows: RecordBatch,
    part: &mut SlicePart,
) -> Result<()> {
    part.rows += rows.num_rows() as u64;
    let mut segments = encode_after(Rows::from_batches(schema, vec![rows]), &part.segments, None);
    while let Some(segment) = segments.try_next().await? {
        store.put_in_slice(id, &segment).await?;
        part.segments.push(segment.info());
    }
    Ok(())
}
