//! The work tables in the coordinator's store, as one attempt reaches them through the segment service.
//!
//! A work table is a step's stored output: Parquet files called *segments*, and a *manifest* that lists them. Writing
//! the manifest *seals* the table. *Announcing* it earlier lets a load read it while it is still being written. Every
//! call is repeated for as long as the link is at fault.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Class, Code, Lease, Meter, OrFault, Result};
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::{Line, from_status, v1};
use rowferry_worktable::{Manifest, Resumed, Segment, SegmentInfo, TableId, TableKind, WorkTables};
use tokio_util::task::AbortOnDropHandle;

use super::pieces::{Carrier, Headway};
use super::{Requests, SessionConnection};
use crate::back_off::{BackOff, retry_transient};
use crate::rate_limiter::RateLimiter;
use crate::spool::{Download, Inbox};
use crate::wire;

type Client = SegmentServiceClient<Line>;

/// A segment of up to this size crosses in one go. Asking how much of it has arrived would cost more than it saves.
const SMALL_SEGMENT: u64 = 8 << 10;
const DOWNLOADS_AT_ONCE: usize = 3;

#[derive(Clone)]
pub(super) struct RemoteTables {
    connection: SessionConnection,
    lease: String,
    meter: Meter,
    carrier: Carrier,
    inbox: Option<Inbox>,
}

/// Runs `work` in a task of its own, which ends when this future is dropped. A segment on its way holds room on the
/// link, so it must go on even while its caller is busy with something else.
async fn in_own_task<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    AbortOnDropHandle::new(tokio::spawn(work)).await.or_fault(Code::Internal, "move a segment")?
}

/// Returns the result of a try, or `None` after a pause if it is to be repeated. Only tries that gained nothing make the
/// pauses longer.
async fn final_result<T>(result: Result<T>, has_gained: bool, back_off: &mut BackOff) -> Option<Result<T>> {
    match result {
        Err(fault) if fault.class() == Class::Transient => tracing::warn!("{fault} (trying again)"),
        result => return Some(result),
    }
    if has_gained {
        *back_off = BackOff::new();
    }
    back_off.pause().await;
    None
}

impl RemoteTables {
    pub(super) fn new(
        connection: SessionConnection,
        lease: &Lease,
        meter: &Meter,
        limiter: RateLimiter,
        inbox: Option<Inbox>,
    ) -> Self {
        let carrier = Carrier { meter: meter.clone(), limiter, turn: Arc::default() };
        Self { connection, lease: lease.to_string(), meter: meter.clone(), carrier, inbox }
    }

    /// Makes a call, and repeats it for as long as the link is at fault.
    async fn call_with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Client) -> F,
    ) -> Result<T> {
        retry_transient(|| self.connection.call(|connection| call(connection.segment_service()))).await
    }

    async fn put_small(&self, table: &TableId, segment: &Segment) -> Result<()> {
        let request = &v1::PutSegmentRequest {
            work_table: table.to_string(),
            segment: Some(wire::info_to_proto(segment.info())),
            checkpoint: wire::checkpoint_to_proto(segment),
            chunk: segment.bytes().clone(),
        };
        self.call_with_retries(|mut client| async move {
            self.carrier.admit_whole(segment.bytes().len()).await;
            client.put_segment(Requests(stream::iter([request.clone()]).boxed())).await.map_err(from_status)
        })
        .await?;
        self.meter.crossed_link(segment.info().bytes);
        Ok(())
    }

    async fn get_small(&self, request: &v1::GetSegmentRequest, info: SegmentInfo) -> Result<Segment> {
        let get = |mut client: Client| async move {
            let download = client.get_segment(request.clone()).await.map_err(from_status)?.into_inner();
            let chunks = download.map_ok(|response| response.chunk).map_err(from_status);
            wire::assemble(info, chunks).await
        };
        let segment = self.call_with_retries(get).await?;
        self.carrier.admit_whole(segment.bytes().len()).await;
        self.meter.crossed_link(info.bytes);
        Ok(segment)
    }

    /// Uploads a segment. Each try goes on where the coordinator says that the last has ended.
    async fn upload(self, table: TableId, segment: Segment) -> Result<()> {
        let mut headway = Headway::new(&self.meter);
        let mut back_off = BackOff::new();
        loop {
            let before = headway.bytes();
            let result = self
                .connection
                .call(|connection| self.carrier.upload(connection, &table, &segment, &mut headway))
                .await;
            if let Some(result) = final_result(result, headway.bytes() > before, &mut back_off).await {
                return result;
            }
        }
    }

    /// Downloads a segment. It goes on after the bytes that earlier tries, attempts and processes have fetched.
    async fn download(
        self,
        request: v1::GetSegmentRequest,
        kind: TableKind,
        info: SegmentInfo,
    ) -> Result<Segment> {
        let mut download = match &self.inbox {
            // Only a step's inputs are worth keeping. The other tables are read once, at an attempt's start.
            Some(inbox) if kind == TableKind::Rows => inbox.download(&request.work_table, info).await,
            _ => Download::in_memory(info),
        };
        let mut headway = Headway::new(&self.meter);
        let mut back_off = BackOff::new();
        loop {
            headway.reach(download.received());
            let before = download.received();
            let mut fetched = Ok(());
            if !download.is_complete() {
                fetched = self
                    .connection
                    .call(|connection| {
                        self.carrier.download(connection, &request, &mut download, &mut headway)
                    })
                    .await;
            }
            let has_gained = download.received() > before;
            let result = match fetched {
                Ok(()) => download.finish().await,
                Err(fault) => Err(fault),
            };
            if let Some(result) = final_result(result, has_gained, &mut back_off).await {
                return result;
            }
        }
    }

    /// Counts a segment as having arrived. Unlike `wire_bytes`, this count leaves out failed tries.
    fn count_delivered(&self, info: SegmentInfo) {
        self.meter.update(|counts| counts.delivered_bytes += info.bytes);
    }
}

#[async_trait]
impl WorkTables for RemoteTables {
    /// Stores a segment (one file of a table's rows), and returns once it is durable.
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        if segment.info().bytes <= SMALL_SEGMENT {
            self.put_small(table, segment).await?;
        } else {
            in_own_task(self.clone().upload(table.clone(), segment.clone())).await?;
        }
        self.count_delivered(segment.info());
        Ok(())
    }

    /// Takes over the segments that earlier attempts have stored. `chain` is a hash of the source table and its
    /// columns, which those segments must share.
    async fn resume(&self, table: &TableId, chain: u64) -> Result<Resumed> {
        let ask = |mut client: Client| async move {
            client
                .resume(v1::ResumeRequest { work_table: table.to_string(), chain })
                .await
                .map_err(from_status)
        };
        let v1::ResumeResponse { segments, key } = self.call_with_retries(ask).await?.into_inner();
        let segments =
            segments.into_iter().map(Some).map(wire::info_from_proto).collect::<Result<Vec<_>>>()?;
        for info in &segments {
            self.count_delivered(*info);
        }
        Ok(Resumed { segments, key })
    }

    /// Lets readers start before the table is complete, and returns false if they cannot.
    async fn announce(&self, table: &TableId, outline: &Manifest) -> Result<bool> {
        self.call_with_retries(|mut client| {
            let request = v1::AnnounceRequest {
                work_table: table.to_string(),
                outline: Some(wire::manifest_to_proto(outline.clone())),
            };
            async move { client.announce(request).await.map_err(from_status) }
        })
        .await?;
        Ok(true)
    }

    /// Completes the table by storing its manifest, after which it never changes.
    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()> {
        self.call_with_retries(|mut client| {
            let request = v1::SealRequest {
                work_table: table.to_string(),
                manifest: Some(wire::manifest_to_proto(manifest.clone())),
            };
            async move { client.seal(request).await.map_err(from_status) }
        })
        .await?;
        Ok(())
    }

    /// Reads the manifest of a complete table, which lists its segments.
    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        let ask = |mut client: Client| {
            let request = v1::GetManifestRequest { lease: self.lease.clone(), work_table: table.to_string() };
            async move { client.get_manifest(request).await.map_err(from_status) }
        };
        let manifest = wire::manifest_from_proto(self.call_with_retries(ask).await?.into_inner().manifest)?;
        self.meter.expect_on_link(manifest.segments().map(|segment| segment.bytes).sum());
        Ok(manifest)
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        let request = v1::GetSegmentRequest {
            lease: self.lease.clone(),
            work_table: table.to_string(),
            segment: Some(wire::info_to_proto(info)),
        };
        let segment = if info.bytes <= SMALL_SEGMENT {
            self.get_small(&request, info).await?
        } else {
            in_own_task(self.clone().download(request, table.kind, info)).await?
        };
        self.count_delivered(info);
        Ok(segment)
    }

    fn reads_at_once(&self) -> usize {
        DOWNLOADS_AT_ONCE
    }
}
