//! The coordinator's end of a segment (a Parquet file of a step's rows) that crosses the link in pieces. The agent sets
//! the pace, and each of its requests gets one answer.

use std::time::Duration;

use futures::{StreamExt, stream};
use rowferry_core::{Fault, Result, ResultStream, fault};
use rowferry_identity::Peer;
use rowferry_proto::{from_status, v1};
use rowferry_worktable::{PartialSegment, Segment, WorkTables};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use super::Segments;
use crate::wire;

/// Bytes wait in memory for this long, which is what a crash of the coordinator costs an upload. On a fast link the
/// segment is whole before then, and is written only once.
const SAVE_AFTER: Duration = Duration::from_secs(2);

fn cut_off() -> Fault {
    fault!(Unreachable, "the segment was cut off on the way")
}

/// Takes in an upload, and returns its answers.
pub(super) fn receive(
    service: Segments,
    caller: Peer,
    requests: Streaming<v1::UploadRequest>,
) -> ResultStream<v1::UploadResponse> {
    let (answers, mut to_agent) = mpsc::channel(16);
    // The upload has a task of its own, so that it can still save its bytes when the call is gone.
    tokio::spawn(async move {
        let mut upload = Upload { service, caller, requests, answers };
        let last_answer = upload.store().await;
        let _ = upload.answers.send(last_answer).await;
    });
    stream::poll_fn(move |context| to_agent.poll_recv(context)).boxed()
}

struct Upload {
    service: Segments,
    caller: Peer,
    requests: Streaming<v1::UploadRequest>,
    answers: mpsc::Sender<Result<v1::UploadResponse>>,
}

impl Upload {
    /// Stores the segment, and returns the last answer.
    async fn store(&mut self) -> Result<v1::UploadResponse> {
        let first = self.requests.message().await.map_err(from_status)?.ok_or_else(cut_off)?;
        let header = first.header.unwrap_or_default();
        let table = self.service.authorize(Ok(self.caller.clone()), &header.work_table, None).await?;
        let info = wire::info_from_proto(header.segment)?;
        let checkpoint = wire::checkpoint_from_proto(header.checkpoint);
        let store = self.service.store.clone();

        let mut partial = store.partial(&table, info).await?;
        // An earlier attempt, or an earlier try whose answer was lost, may have stored all of it.
        if !store.adopt(&table, info, checkpoint.as_ref()).await? {
            self.acknowledge(&partial).await;
            while !partial.is_complete() {
                let link = self.take_pieces(&mut partial).await;
                // Nothing is stored for a lease that has ended meanwhile, whose run may have been removed.
                self.service.authorize(Ok(self.caller.clone()), &header.work_table, None).await?;
                if !partial.is_complete() {
                    partial.save().await?;
                    link?;
                }
            }
            let mut segment = partial.assemble().await?;
            segment.checkpoint = checkpoint;
            store.put(&table, &segment).await?;
        }
        partial.remove().await?;
        Ok(v1::UploadResponse { received: info.bytes, stored: true })
    }

    /// Waits for a piece, and then takes more until the segment is whole or it is time to save them.
    async fn take_pieces(&mut self, partial: &mut PartialSegment) -> Result<()> {
        let mut request = self.requests.message().await;
        let save_at = Instant::now() + SAVE_AFTER;
        loop {
            partial.append(&request.map_err(from_status)?.ok_or_else(cut_off)?.piece);
            self.acknowledge(partial).await;
            if partial.is_complete() || Instant::now() >= save_at {
                return Ok(());
            }
            match timeout_at(save_at, self.requests.message()).await {
                Ok(next) => request = next,
                Err(_) => return Ok(()),
            }
        }
    }

    async fn acknowledge(&mut self, partial: &PartialSegment) {
        // If the call is gone, the next request fails.
        let _ =
            self.answers.send(Ok(v1::UploadResponse { received: partial.received(), stored: false })).await;
    }
}

/// Answers each request of a download with its piece.
pub(super) async fn send(
    service: Segments,
    caller: Peer,
    mut requests: Streaming<v1::DownloadRequest>,
) -> Result<ResultStream<v1::DownloadResponse>> {
    let first = requests.message().await.map_err(from_status)?.ok_or_else(cut_off)?;
    let header = first.header.unwrap_or_default();
    let table = service.authorize(Ok(caller), &header.work_table, Some(&header.lease)).await?;
    let info = wire::info_from_proto(header.segment)?;
    // An agent opens several downloads ahead of their turn, so a segment is read only when its first piece is wanted.
    let first_piece = requests.message().await.map_err(from_status)?.ok_or_else(cut_off)?;
    let segment = service.store.get(&table, info).await?;
    let wanted = stream::iter([Ok(first_piece)]).chain(requests);
    Ok(wanted.map(move |request| piece_of(&segment, &request.map_err(from_status)?)).boxed())
}

fn piece_of(segment: &Segment, request: &v1::DownloadRequest) -> Result<v1::DownloadResponse> {
    let start = usize::try_from(request.offset).unwrap_or(usize::MAX);
    let length = usize::try_from(request.length).unwrap_or(usize::MAX);
    if length > wire::LARGEST_PIECE || start.saturating_add(length) > segment.bytes().len() {
        return Err(fault!(BadUsage, "a piece must lie within its segment, and may have up to 256 KiB"));
    }
    Ok(v1::DownloadResponse { piece: segment.bytes().slice(start..start + length) })
}
