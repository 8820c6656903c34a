//! The link of an agent on another host. It dials the coordinator over gRPC with mutual TLS, for its session and for
//! the work tables in the coordinator's store.
//!
//! A work table is a step's stored output: Parquet files called *segments*, and a *manifest* that lists them. Writing
//! the manifest *seals* the table. *Announcing* it earlier lets a load read it while it is still being written.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Lease, Meter, Result, ResultStream, blocking, fault};
use rowferry_identity::Profile;
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::{LARGEST_MESSAGE, Line, dial, from_status, v1};
use rowferry_worktable::{Manifest, Resumed, Segment, SegmentInfo, TableId, WorkStore, WorkTables};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::back_off::retry_transient;
use crate::direct::{DirectTables, check_owner};
use crate::link::Link;
use crate::rate_limiter::RateLimiter;
use crate::wire;

type Client = SegmentServiceClient<Line>;

#[derive(Clone)]
pub struct RemoteLink {
    /// Where the identity is stored.
    file: PathBuf,
    current: Arc<Mutex<Arc<Dialler>>>,
    /// A shared work store, which the agent then uses without the coordinator in between.
    store: Option<WorkStore>,
}

/// Dials with one certificate. A renewal replaces the whole dialler, so that new calls use the new certificate.
struct Dialler {
    profile: Profile,
    /// Segments have a connection of their own, so that reports never queue behind them.
    segments: OnceCell<Client>,
}

impl Dialler {
    fn new(profile: Profile) -> Arc<Self> {
        Arc::new(Self { profile, segments: OnceCell::new() })
    }

    async fn dial(&self) -> Result<Line> {
        dial(&self.profile.coordinator, &self.profile.credentials).await
    }
}

impl RemoteLink {
    /// `data` is the folder with the identity. With a `store`, no rows cross this link.
    pub fn new(profile: Profile, data: &Path, store: Option<WorkStore>) -> Self {
        Self {
            file: data.join(crate::join::IDENTITY_FILE),
            current: Arc::new(Mutex::new(Dialler::new(profile))),
            store,
        }
    }

    fn dialler(&self) -> Arc<Dialler> {
        Arc::clone(&self.current.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[async_trait]
impl Link for RemoteLink {
    /// Opens a session with the coordinator, whose first response means that it has accepted the agent.
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>> {
        let dialler = self.dialler();
        if let Some(store) = &self.store {
            check_owner(store, &dialler.profile.credentials).await?;
        }
        let mut client = AgentServiceClient::new(dialler.dial().await?);
        let call: futures::future::BoxFuture<'_, _> = Box::pin(client.session(Requests(requests)));
        // TLS refuses a client only after the handshake, and the reason may not arrive.
        let refused = |status| {
            if dialler.profile.credentials.has_expired() {
                fault!(Denied, "this agent's certificate has expired")
                    .with_hint("join again with an invite from `rowferry agents invite NAME`")
            } else {
                from_status(status)
            }
        };
        Ok(call.await.map_err(refused)?.into_inner().map_err(from_status).boxed())
    }

    /// Sends the log over a connection of its own, which ends with the call.
    async fn send_log(&self, pieces: BoxStream<'static, v1::SendLogRequest>) -> Result<()> {
        let mut client = AgentServiceClient::new(self.dialler().dial().await?);
        // The transport may hold on to the pieces for as long as it waits for the next one.
        let call_over = CancellationToken::new();
        let _ends_the_pieces = call_over.drop_guard_ref();
        let pieces = pieces.take_until(call_over.clone().cancelled_owned()).boxed();
        let call: futures::future::BoxFuture<'_, _> = Box::pin(client.send_log(Requests(pieces)));
        call.await.map(drop).map_err(from_status)
    }

    /// Returns the work tables (the steps' stored outputs) as the holder of `lease` may use them.
    fn work_tables(&self, lease: &Lease, meter: &Meter, rate: Option<u64>) -> Arc<dyn WorkTables> {
        if let Some(store) = &self.store {
            return Arc::new(DirectTables {
                store: store.unfollowed(),
                meter: meter.clone(),
                limiter: RateLimiter::new(rate),
            });
        }
        Arc::new(RemoteTables {
            link: self.clone(),
            lease: lease.to_string(),
            meter: meter.clone(),
            limiter: RateLimiter::new(rate),
            turn: Arc::default(),
        })
    }

    /// Returns the store of the steps' outputs, if this agent reaches it directly.
    fn work_store(&self) -> Option<&WorkStore> {
        self.store.as_ref()
    }

    /// Uses the new certificate for later calls, and stores it in the identity file.
    async fn renew(&self, certificate: String) -> Result<()> {
        let mut profile = self.dialler().profile.clone();
        profile.credentials.certificate = certificate;
        *self.current.lock().unwrap_or_else(PoisonError::into_inner) = Dialler::new(profile.clone());
        let file = self.file.clone();
        blocking(move || {
            // An address from the command line is not kept.
            let stored = Profile { credentials: profile.credentials, ..Profile::read(&file)? };
            stored.write(&file)
        })
        .await?;
        tracing::info!("renewed the certificate");
        Ok(())
    }

    /// The coordinator is across a network, so the agent buffers its rows on disk.
    fn is_remote(&self) -> bool {
        true
    }
}

/// Hides the trait object, about whose lifetime the compiler cannot reason inside tonic's future.
struct Requests<T>(BoxStream<'static, T>);

impl<T> futures::Stream for Requests<T> {
    type Item = T;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

/// The work tables in the coordinator's store, as one attempt reaches them through the segment service.
struct RemoteTables {
    link: RemoteLink,
    lease: String,
    meter: Meter,
    limiter: RateLimiter,
    /// An upload holds this lock while it sends its chunks, so that a broken link cuts off only one segment.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl RemoteTables {
    /// Makes a call, and repeats it for as long as the link is at fault.
    async fn call_with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Client) -> F,
    ) -> Result<T> {
        retry_transient(|| async {
            let dialler = self.link.dialler();
            let connect = || async {
                dialler.dial().await.map(|line| Client::new(line).max_decoding_message_size(LARGEST_MESSAGE))
            };
            let client = dialler.segments.get_or_try_init(connect).await?.clone();
            call(client).await
        })
        .await
    }

    /// Holds each chunk back until the rate allows it, and counts it.
    fn throttle(&self, chunks: ResultStream<bytes::Bytes>) -> ResultStream<bytes::Bytes> {
        let meter = self.meter.clone();
        let limiter = self.limiter.clone();
        let admit = move |chunk: bytes::Bytes| {
            let meter = meter.clone();
            let limiter = limiter.clone();
            async move {
                limiter.admit(chunk.len()).await;
                meter.update(|counts| counts.wire_bytes += chunk.len() as u64);
                Ok(chunk)
            }
        };
        chunks.and_then(admit).boxed()
    }

    /// Waits for this segment's turn, and makes the messages that carry it: a header, and then its chunks.
    async fn upload(&self, table: &TableId, segment: &Segment) -> Requests<v1::PutSegmentRequest> {
        let first = v1::PutSegmentRequest {
            work_table: table.to_string(),
            segment: Some(wire::info_to_proto(segment.info())),
            checkpoint: wire::checkpoint_to_proto(segment),
            ..Default::default()
        };
        let chunks = self.throttle(stream::iter(wire::chunks(segment, self.limiter.burst()).map(Ok)).boxed());
        let rest = chunks
            .map(|chunk| v1::PutSegmentRequest { chunk: chunk.unwrap_or_default(), ..Default::default() });
        // The stream holds the lock until its last chunk is out, so the next upload need not wait for the answer.
        let end_of_turn =
            stream::iter([Arc::clone(&self.turn).lock_owned().await]).filter_map(async |_| None);
        Requests(stream::iter([first]).chain(rest).chain(end_of_turn).boxed())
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
        // An earlier attempt, or an earlier try whose answer was lost, may have stored the segment. The store is then
        // first asked to adopt it, which means to reuse the file with that hash, so that no upload is needed.
        let may_be_there = &AtomicBool::new(table.lease.attempt > 1);
        self.call_with_retries(|mut client| async move {
            let request = v1::AdoptSegmentRequest {
                work_table: table.to_string(),
                segment: Some(wire::info_to_proto(segment.info())),
                checkpoint: wire::checkpoint_to_proto(segment),
            };
            if may_be_there.swap(true, Ordering::Relaxed)
                && client.adopt_segment(request).await.map_err(from_status)?.get_ref().adopted
            {
                return Ok(());
            }
            client.put_segment(self.upload(table, segment).await).await.map_err(from_status)?;
            Ok(())
        })
        .await?;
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
        self.call_with_retries(|mut client| {
            let request = v1::GetManifestRequest { lease: self.lease.clone(), work_table: table.to_string() };
            async move {
                wire::manifest_from_proto(
                    client.get_manifest(request).await.map_err(from_status)?.into_inner().manifest,
                )
            }
        })
        .await
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        self.call_with_retries(|mut client| {
            let request = v1::GetSegmentRequest {
                lease: self.lease.clone(),
                work_table: table.to_string(),
                segment: Some(wire::info_to_proto(info)),
            };
            async move {
                let download = client.get_segment(request).await.map_err(from_status)?.into_inner();
                wire::assemble(
                    info,
                    self.throttle(download.map_ok(|response| response.chunk).map_err(from_status).boxed()),
                )
                .await
            }
        })
        .await
        .inspect(|_| self.count_delivered(info))
    }
}
