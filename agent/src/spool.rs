//! Segments wait on disk for the link, so that a slow link does not hold a source's snapshot open.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use rowferry_types::{Code, Fault, Flow, OrFault, Result, blocking};
use rowferry_worktable::{Segment, SegmentInfo};
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// Room is counted in these units, so that terabytes fit a semaphore.
const UNIT: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Spool {
    folder: PathBuf,
    room: Arc<Semaphore>,
    units: u32,
}

/// Dropping it deletes the file and frees its room.
struct Spooled {
    info: SegmentInfo,
    file: TempPath,
    _room: OwnedSemaphorePermit,
}

fn failed(error: std::io::Error) -> Fault {
    Fault::io("use the spool in the agent's data folder", &error)
}

impl Spool {
    pub(crate) fn new(folder: PathBuf, limit: u64) -> Self {
        let units = u32::try_from(limit / UNIT).unwrap_or(u32::MAX).max(1);
        Self { folder, room: Arc::new(Semaphore::new(units as usize)), units }
    }

    /// The same segments, drawn from `segments` as fast as the spool has room for them.
    pub(crate) fn buffer(&self, mut segments: Flow<(usize, Segment)>) -> Flow<(usize, Segment)> {
        let (spool, (queue, mut waiting)) = (self.clone(), mpsc::channel(self.units as usize));
        let fill = async move {
            while let Some((table, segment)) = segments.try_next().await? {
                queue
                    .send((table, spool.keep(segment).await?))
                    .await
                    .or_fault(Code::Cancelled, "queue a segment")?;
            }
            Ok::<_, Fault>(())
        };
        let filling = AbortOnDropHandle::new(tokio::spawn(fill.in_current_span()));
        // A failed source ends the flow at once, without sending what has been spooled.
        let ending = stream::once(filling).filter_map(async |ending| {
            ending.or_fault(Code::Internal, "fill the spool").flatten().err().map(Err)
        });
        let spooled = stream::poll_fn(move |context| waiting.poll_recv(context))
            .then(|(table, spooled)| blocking(move || Ok((table, spooled.take()?))));
        stream::select(ending, spooled).boxed()
    }

    async fn keep(&self, segment: Segment) -> Result<Spooled> {
        // A segment larger than the whole spool has it to itself.
        let units = u32::try_from(segment.info().bytes.div_ceil(UNIT)).unwrap_or(u32::MAX).min(self.units);
        let room = Arc::clone(&self.room)
            .acquire_many_owned(units)
            .await
            .or_fault(Code::Internal, "wait for the spool")?;
        let folder = self.folder.clone();
        blocking(move || {
            let mut file = NamedTempFile::new_in(folder).map_err(failed)?;
            file.write_all(segment.bytes()).map_err(failed)?;
            Ok(Spooled { info: segment.info(), file: file.into_temp_path(), _room: room })
        })
        .await
    }
}

impl Spooled {
    fn take(self) -> Result<Segment> {
        Segment::verified(self.info, std::fs::read(&self.file).map_err(failed)?.into())
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use rowferry_types::Rows;

    use super::*;

    async fn segment() -> Segment {
        let batch =
            RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from(vec![1])) as ArrayRef)]).unwrap();
        let rows = Rows { schema: batch.schema(), key: vec![], batches: stream::iter([Ok(batch)]).boxed() };
        rowferry_worktable::encode(rows).try_next().await.unwrap().unwrap()
    }

    #[tokio::test]
    async fn reading_runs_ahead_of_the_link_up_to_the_limit_and_no_further() {
        let (folder, segment) = (tempfile::tempdir().unwrap(), segment().await);
        let (count, mut counted) = tokio::sync::watch::channel(0);
        let source = stream::repeat(Ok((0, segment)))
            .take(10)
            .inspect(move |_| count.send_modify(|count| *count += 1));
        let spool = Spool::new(folder.path().into(), 3 * UNIT);
        let buffered = spool.buffer(source.boxed());

        counted.wait_for(|count| *count >= 4).await.unwrap();
        assert_eq!((spool.room.available_permits(), folder.path().read_dir().unwrap().count()), (0, 3));

        assert_eq!(buffered.try_collect::<Vec<_>>().await.unwrap().len(), 10);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
