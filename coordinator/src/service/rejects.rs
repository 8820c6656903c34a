//! Sends a run's rejected rows to a client, as the Parquet files that its agents wrote.

use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Code, Lease, Result, ResultStream, RunId, fault, suggest};
use rowferry_proto::v1;
use rowferry_worktable::{Segment, SegmentInfo, TableId, TableKind, WorkStore, WorkTables};

use crate::dispatcher::DispatcherHandle;
use crate::run::Run;

const CHUNK_BYTES: usize = 1 << 20;

/// Gives the files of one step in chunks, or those of all steps if `step` is empty.
pub(crate) async fn download(
    handle: &DispatcherHandle,
    work: &WorkStore,
    id: RunId,
    step: String,
) -> Result<ResultStream<v1::GetRejectsResponse>> {
    let run = handle.with(move |dispatcher| dispatcher.view().run(&id)).await?;
    if !step.is_empty() && run.tasks.iter().all(|task| task.name != step) {
        return Err(fault!(NotFound, "the run has no step `{step}`")
            .with_hint(suggest(&step, run.tasks.iter().map(|task| &task.name))));
    }
    let mut segments = Vec::new();
    let counted = run.counted_tasks();
    for index in run.in_order().filter(|index| counted[*index]) {
        let task = &run.tasks[index];
        if (step.is_empty() || task.name == step) && task.counts.rejected > 0 {
            segments.extend(segments_of_task(work, &run, index).await?);
        }
    }
    let work = work.clone();
    let files = stream::iter(segments).then(move |(table, info)| {
        let work = work.clone();
        async move { work.get(&table, info).await }
    });
    Ok(files.map_ok(|file| stream::iter(chunks(&file)).map(Ok)).try_flatten().boxed())
}

fn chunks(file: &Segment) -> Vec<v1::GetRejectsResponse> {
    let bytes = file.bytes();
    let chunk = |start: usize| v1::GetRejectsResponse {
        starts_file: start == 0,
        chunk: bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)),
    };
    (0..bytes.len()).step_by(CHUNK_BYTES).map(chunk).collect()
}

/// Finds the Parquet files (segments) with a task's rejects. A load's attempt may find that an earlier attempt has
/// committed its rows, and then reports that attempt's rejects, so earlier attempts are searched too.
async fn segments_of_task(work: &WorkStore, run: &Run, index: usize) -> Result<Vec<(TableId, SegmentInfo)>> {
    let last = run.lease(index);
    for attempt in (1..=last.attempt).rev() {
        let table = TableKind::Rejects.of(&Lease { attempt, ..last.clone() });
        match work.manifest(&table).await {
            Ok(manifest) => return Ok(manifest.segments().map(|info| (table.clone(), info)).collect()),
            Err(fault) if fault.code == Code::NotFound => {}
            Err(fault) => return Err(fault),
        }
    }
    Err(match &run.tasks[index].batch {
        Some(batch) if batch.run != run.outline.id => {
            fault!(NotFound, "a batch of run {} had been loaded already", batch.run)
                .with_hint("its rejects are with the run that did so")
        }
        _ => fault!(NotFound, "the run's rejects are not in the work store")
            .with_hint("restore its folder `_rejects`"),
    })
}
