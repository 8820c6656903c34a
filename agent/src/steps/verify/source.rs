//! The two stages of `verify` that run on the source's host. Both see the source's rows as they would reach the load.
//!
//! Each row belongs to a *bucket* by the hash of its key, and the two hosts compare a sum of hashes for each bucket.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use futures::{StreamExt, TryFutureExt};
use rowferry_core::{Code, OrFault, Result, ResultStream, produce};
use rowferry_data::{Rejects, Rows};
use rowferry_job::Transfer;
use rowferry_proto::v1;

use super::hashing::{NamedAs, RowHasher};
use super::message::{Message, SourceFacts, TargetFacts, encode_message};
use super::moved::has_source_moved;
use super::replay::Replay;
use crate::steps::context::Attempt;
use crate::steps::journal;
use crate::steps::work_tables::{NamedRows, open_only_input};

/// The first stage. It returns each table that is to be compared, with its columns and key but without rows.
pub(super) async fn outline(
    attempt: &Attempt,
    transfer: &Transfer,
    verification: &v1::Verification,
) -> Result<Vec<NamedRows>> {
    let replay = Replay::open(attempt, transfer, verification).await?;
    let journal = attempt.position()?.journal;
    let mut names = replay.table_names();
    names.retain(|name| match name {
        None => true,
        Some(name) if !verification.table.is_empty() => replay.is_named(name, &verification.table),
        // If the transfer reads a change log (a journal), a table that it does not follow yet cannot be in the target.
        Some(name) => journal.as_ref().is_none_or(|journal| journal.tables.contains_key(name)),
    });
    let mut tables = Vec::new();
    for name in names {
        // `true` asks for the columns only.
        let Rows { schema, key, .. } = replay.rows(&name, true, &Rejects::default()).await?;
        let is_compared = |index: &usize| !verification.ignored.contains(schema.field(*index).name());
        let compared: Vec<usize> = (0..schema.fields().len()).filter(is_compared).collect();
        let schema = Arc::new(schema.project(&compared).or_fault(Code::Internal, "pick columns")?);
        tables.push((name, Rows { key, ..Rows::from_batches(schema, Vec::new()) }));
    }
    Ok(tables)
}

/// The third stage. It compares the source's sums with the target's, and returns a message for each table with the
/// buckets that differ and their rows.
pub(super) async fn select(
    attempt: &Attempt,
    transfer: &Transfer,
    verification: &v1::Verification,
) -> Result<Vec<NamedRows>> {
    let replay = Replay::open(attempt, transfer, verification).await?;
    // The input has the target's message about each table, as a pair of tables.
    let digests = open_only_input(attempt).await?;
    let new_rejects = || Rejects::up_to(attempt.assignment.reject);
    let mut tables = Vec::new();
    // These are facts of the whole source, and costly. They are found out once, at the first difference.
    let mut has_probed = false;
    let mut has_moved = None;
    let mut forbids_repair = false;
    for digest in digests.as_chunks().0 {
        let Message::<TargetFacts> { rows: target, numbers: target_sums, facts } =
            Message::read(digest).await?;
        let name = target.name;
        let hasher = RowHasher { schema: target.table.schema, columns: facts.columns };
        let rejects = new_rejects();
        // `false` asks for the rows, and not only for the columns.
        let rows = hasher.project(replay.rows(&name, false, &rejects).await?, NamedAs::LoadInput)?;
        let mut selected = Rows::from_batches(Arc::clone(&rows.schema), Vec::new());
        let (sums, row_count) = hasher.sum_buckets(rows, Some(target_sums.len())).await?;
        let differs: Vec<bool> = sums.iter().zip(&target_sums).map(|(ours, theirs)| ours != theirs).collect();
        let buckets: Vec<u64> =
            (0..differs.len()).filter(|bucket| differs[*bucket]).map(|bucket| bucket as u64).collect();
        if !buckets.is_empty() {
            let reading = read_buckets(replay.clone(), name.clone(), hasher, differs, new_rejects());
            selected.batches = reading.try_flatten_stream().boxed();
            if !has_probed {
                has_probed = true;
                has_moved = has_source_moved(attempt, transfer, verification).await;
                if verification.repair && transfer.is_journal() {
                    forbids_repair =
                        journal::forbids_repair(attempt, transfer, verification.has_backlog).await?;
                }
                // A diff would never undo a repaired row whose source goes back to what the diff last sent.
                forbids_repair |= transfer.is_diff() && has_moved != Some(false);
            }
        }
        let facts = SourceFacts { rows: row_count, rejected: rejects.count(), has_moved, forbids_repair };
        tables.extend(encode_message(&name, selected, buckets, &facts)?);
    }
    Ok(tables)
}

/// Reads a table a second time, and keeps the rows of the buckets for which `is_wanted` is true.
async fn read_buckets(
    replay: Replay,
    table: Option<String>,
    hasher: RowHasher,
    is_wanted: Vec<bool>,
    rejects: Rejects,
) -> Result<ResultStream<RecordBatch>> {
    // `false` asks for the rows, and not only for the columns.
    let mut input = hasher.project(replay.rows(&table, false, &rejects).await?, NamedAs::LoadInput)?.batches;
    Ok(produce(move |producer| {
        while let Some(batch) = producer.pull(&mut input).transpose()? {
            let hashes = hasher.hash_rows(&batch).into_iter();
            let keep: BooleanArray =
                hashes.map(|hash| Some(is_wanted[hash.bucket(is_wanted.len())])).collect();
            producer.send(filter_record_batch(&batch, &keep).or_fault(Code::Internal, "select rows")?)?;
        }
        Ok(())
    }))
}
