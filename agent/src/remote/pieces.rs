//! Carries one segment (a Parquet file of a step's rows) across the link in pieces, from the byte at which the receiver
//! stands. The agent sets the pace in both directions: it sends a piece, or asks for one, when the window has room, and
//! each answer frees that room.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, stream};
use rowferry_core::{Fault, Meter, Result, fault};
use rowferry_proto::{from_status, v1};
use rowferry_worktable::{Segment, TableId};
use tokio::sync::{Mutex, mpsc};
use tonic::Streaming;

use super::window::{InFlight, Window};
use super::{Connection, Requests};
use crate::rate_limiter::RateLimiter;
use crate::spool::Download;
use crate::wire;

/// One segment has at most this many pieces on their way, which is far more than a window usually has.
const MOST_UNANSWERED: usize = 256;

/// What the segments of one attempt share.
#[derive(Clone)]
pub(super) struct Carrier {
    pub meter: Meter,
    pub limiter: RateLimiter,
    /// A segment holds this lock until its last piece is on its way, so that segments arrive one after the other.
    pub turn: Arc<Mutex<()>>,
}

/// The furthest that one segment has come in all its tries, which the step's meter is told.
pub(super) struct Headway {
    meter: Meter,
    bytes: u64,
}

impl Headway {
    pub(super) fn new(meter: &Meter) -> Self {
        Self { meter: meter.clone(), bytes: 0 }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn reach(&mut self, bytes: u64) {
        self.meter.crossed_link(bytes.saturating_sub(self.bytes));
        self.bytes = self.bytes.max(bytes);
    }
}

/// Starts a call's requests with `header`. The others come through the returned sender.
fn requests_after<T: Send + 'static>(header: T) -> (mpsc::Sender<T>, Requests<T>) {
    let (sender, mut receiver) = mpsc::channel(16);
    let rest = stream::poll_fn(move |context| receiver.poll_recv(context));
    (sender, Requests(stream::iter([header]).chain(rest).boxed()))
}

fn cut_off() -> Fault {
    fault!(Unreachable, "a segment was cut off on the way")
}

async fn next_answer<T>(answers: &mut Streaming<T>) -> Result<T> {
    answers.message().await.map_err(from_status)?.ok_or_else(cut_off)
}

/// A segment is at most 512 MiB, so any place in it fits.
fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

impl Carrier {
    /// Waits until the rate allows a segment that crosses in one go, and counts it.
    pub(super) async fn admit_whole(&self, bytes: usize) {
        self.limiter.admit(bytes).await;
        self.count(bytes);
    }

    fn count(&self, bytes: usize) {
        self.meter.update(|counts| counts.wire_bytes += bytes as u64);
    }

    /// Sends one request for each piece of `bytes`, as the rate and the window allow, and lists each piece in
    /// `in_flight`. It never ends, since only the answers tell how the call has gone.
    async fn request_pieces<T>(
        &self,
        mut bytes: Range<usize>,
        window: &Arc<Window>,
        requests: &mpsc::Sender<T>,
        in_flight: &mpsc::Sender<InFlight>,
        request_for: impl Fn(Range<usize>) -> T,
    ) -> Infallible {
        let turn = self.turn.lock().await;
        while !bytes.is_empty() {
            let size = window.piece_size().min(self.limiter.burst()).min(bytes.len());
            self.limiter.admit(size).await;
            let is_listed = in_flight.send(window.admit(size).await).await.is_ok();
            if !is_listed || requests.send(request_for(bytes.start..bytes.start + size)).await.is_err() {
                break;
            }
            bytes.start += size;
        }
        drop(turn);
        std::future::pending().await
    }

    /// Makes one try at an upload, and returns once the segment is durable.
    pub(super) async fn upload(
        &self,
        connection: Connection,
        table: &TableId,
        segment: &Segment,
        headway: &mut Headway,
    ) -> Result<()> {
        let header = v1::AdoptSegmentRequest {
            work_table: table.to_string(),
            segment: Some(wire::info_to_proto(segment.info())),
            checkpoint: wire::checkpoint_to_proto(segment),
        };
        let (requests, call) =
            requests_after(v1::UploadRequest { header: Some(header), ..Default::default() });
        let mut answers = connection.segment_service().upload(call).await.map_err(from_status)?.into_inner();
        let first = next_answer(&mut answers).await?;
        headway.reach(first.received);
        if first.stored {
            return Ok(());
        }

        let (in_flight, mut unanswered) = mpsc::channel::<InFlight>(MOST_UNANSWERED);
        let missing = index(first.received)..segment.bytes().len();
        let with_piece = |piece: Range<usize>| {
            self.count(piece.len());
            v1::UploadRequest { header: None, piece: segment.bytes().slice(piece) }
        };
        let take_answers = async {
            loop {
                let answer = next_answer(&mut answers).await?;
                if answer.stored {
                    return Ok(());
                }
                unanswered.try_recv().map_err(|_| cut_off())?.has_arrived();
                headway.reach(answer.received);
            }
        };
        tokio::select! {
            stored = take_answers => stored,
            never = self.request_pieces(missing, &connection.uploads, &requests, &in_flight, with_piece) => match never {},
        }
    }

    /// Makes one try at fetching the bytes that `download` lacks.
    pub(super) async fn download(
        &self,
        connection: Connection,
        header: &v1::GetSegmentRequest,
        download: &mut Download,
        headway: &mut Headway,
    ) -> Result<()> {
        let (requests, call) =
            requests_after(v1::DownloadRequest { header: Some(header.clone()), ..Default::default() });
        let (in_flight, mut unanswered) = mpsc::channel::<InFlight>(MOST_UNANSWERED);
        let missing = index(download.received())..index(download.size());
        let ask_for = |piece: Range<usize>| v1::DownloadRequest {
            header: None,
            offset: piece.start as u64,
            length: piece.len() as u64,
        };
        let take_answers = async {
            let mut answers =
                connection.segment_service().download(call).await.map_err(from_status)?.into_inner();
            while !download.is_complete() {
                let piece = next_answer(&mut answers).await?.piece;
                unanswered.try_recv().map_err(|_| cut_off())?.has_arrived();
                self.count(piece.len());
                download.append(&piece).await;
                headway.reach(download.received());
            }
            Ok(())
        };
        tokio::select! {
            fetched = take_answers => fetched,
            never = self.request_pieces(missing, &connection.downloads, &requests, &in_flight, ask_for) => match never {},
        }
    }
}
