//! The watch of a diff, which waits until a run would have something to do. It reads the source as a run does, but only
//! hashes the rows, and compares that digest with the one in the position. It stores nothing and sends nothing.
//!
//! A watch starts from a stored position, so it also removes the copies that this position has replaced.

use std::path::Path;

use rowferry_connector::change_log::Outlook;
use rowferry_core::{Meter, Position, Result, compute};
use rowferry_data::Rejects;
use rowferry_job::Transfer;
use tokio::time::{Instant, sleep_until, timeout};

use super::diff_name;
use super::encoding::RowEncoding;
use super::source::{Baseline, DiffSource, Digest, SourceTable};
use super::state::{TableState, replaced_copies};
use crate::steps::context::{Attempt, TableWork};

/// Reads the source after each pause, until it has changed or the next read would come after the `deadline`. It says
/// that there is nothing only after a read, so a long pause takes it past the deadline.
pub(in crate::steps) async fn watch(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    deadline: Instant,
) -> Result<Outlook> {
    let name = diff_name(attempt);
    let folder = attempt.host.kept_copies.folder(&name)?;
    attempt.host.kept_copies.release(&name, &replaced_copies(position)).await?;
    let pauses = &attempt.host.diff_pauses;
    loop {
        sleep_until(pauses.end(&name)).await;
        let started = Instant::now();
        let reading = has_news(attempt, transfer, position, &folder);
        let finding = timeout(pauses.read_limit(&name), reading).await.unwrap_or(Ok(true));
        pauses.note_watch(&name, started.elapsed(), finding != Ok(false));
        if finding? {
            return Ok(Outlook::News);
        }
        if pauses.end(&name) >= deadline {
            return Ok(Outlook::Nothing { passed: None });
        }
    }
}

async fn has_news(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    folder: &Path,
) -> Result<bool> {
    if attempt.has_old_connections() || !position.has_read() {
        return Ok(true);
    }
    let source = DiffSource::open(attempt, transfer).await?;
    let whole = TableWork::unnamed(Meter::default(), Rejects::up_to(attempt.assignment.reject));
    for name in source.table_names(position)? {
        let Some(state) = TableState::read(position, name.as_deref()) else { return Ok(true) };
        let work = whole.for_table(name.as_deref());
        let SourceTable { sent, shape, .. } = source.read(attempt, &work).await?;
        let Baseline::Copy(copy) = Baseline::find(folder, Some(&state), &shape).await? else {
            return Ok(true);
        };
        let encoding = RowEncoding::new(shape.schema, &shape.key)?;
        let mut digest = Digest::new(copy.salt);
        let mut batches = sent.rows.batches;
        let has_withheld_files = sent.gaps.withheld;
        let digest = compute(move |producer| {
            while let Some(batch) = producer.pull(&mut batches).transpose()? {
                digest.add_rows(&encoding.encode(&batch)?);
            }
            Ok(digest.finish(&work.rejects.sorted(), has_withheld_files))
        });
        if digest.await? != state.digest {
            return Ok(true);
        }
    }
    Ok(false)
}
