//! The coordinator and its work store, across a link that this agent dialled.

use crate::pace::Pace;
use rowferry_types::fault;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rowferry_identity::Profile;
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::{LARGEST_MESSAGE, dial, from_status, v1};
use rowferry_types::{Class, Flow, Lease, Meter, Result};
use rowferry_worktable::{Manifest, Segment, SegmentInfo, TableId, WorkTables};
use tokio::sync::OnceCell;
use tonic::transport::Channel;

use crate::back_off::BackOff;
use crate::{Link, wire};

type Client = SegmentServiceClient<Channel>;

#[derive(Clone)]
pub struct RemoteLink {
    /// Where the identity is stored.
    file: PathBuf,
    current: Arc<Mutex<Arc<Dialler>>>,
}

/// Lasts as long as one certificate is the newest.
struct Dialler {
    profile: Profile,
    /// Segments have a connection of their own, so that reports never queue behind them.
    segments: OnceCell<Client>,
}

impl Dialler {
    fn new(profile: Profile) -> Arc<Self> {
        Arc::new(Self { profile, segments: OnceCell::new() })
    }

    async fn dial(&self) -> Result<Channel> {
        dial(&self.profile.coordinator, &self.profile.credentials).await
    }
}

impl RemoteLink {
    /// `data` is the folder with the identity.
    pub fn new(profile: Profile, data: &Path) -> Self {
        Self { file: data.join(crate::join::IDENTITY), current: Arc::new(Mutex::new(Dialler::new(profile))) }
    }

    fn dialler(&self) -> Arc<Dialler> {
        Arc::clone(&self.current.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[async_trait]
impl Link for RemoteLink {
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<Flow<v1::SessionResponse>> {
        let dialler = self.dialler();
        let mut client = AgentServiceClient::new(dialler.dial().await?);
        let call: futures::future::BoxFuture<'_, _> = Box::pin(client.session(Requests(requests)));
        // TLS refuses a client only after the handshake, and the reason may not arrive.
        let refused = |status| match dialler.profile.credentials.has_expired() {
            true => fault!(
                Denied,
                "this agent's certificate has expired; join again with a token from `rowferry agents invite NAME`"
            ),
            false => from_status(status),
        };
        Ok(call.await.map_err(refused)?.into_inner().map_err(from_status).boxed())
    }

    fn work_tables(&self, lease: &Lease, meter: &Meter, rate: Option<u64>) -> Arc<dyn WorkTables> {
        Arc::new(RemoteTables {
            link: self.clone(),
            lease: lease.to_string(),
            meter: meter.clone(),
            pace: Pace::new(rate),
        })
    }

    fn renew(&self, certificate: String) -> Result<()> {
        let mut profile = self.dialler().profile.clone();
        profile.credentials.certificate = certificate;
        *self.current.lock().unwrap_or_else(PoisonError::into_inner) = Dialler::new(profile.clone());
        // An address from the command line is not kept.
        let stored = Profile { credentials: profile.credentials, ..Profile::read(&self.file)? };
        stored.write(&self.file).inspect(|()| tracing::info!("renewed the certificate"))
    }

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

struct RemoteTables {
    link: RemoteLink,
    lease: String,
    meter: Meter,
    pace: Pace,
}

impl RemoteTables {
    /// Repeats a call for as long as the link is at fault. The attempt's release or deadline ends that.
    async fn persist<T, F: Future<Output = Result<T>>>(&self, call: impl Fn(Client) -> F) -> Result<T> {
        let mut back_off = BackOff::new();
        loop {
            let dialler = self.link.dialler();
            let connect = || async {
                Ok(Client::new(dialler.dial().await?).max_decoding_message_size(LARGEST_MESSAGE))
            };
            let outcome = match dialler.segments.get_or_try_init(connect).await {
                Ok(client) => call(client.clone()).await,
                Err(fault) => Err(fault),
            };
            match outcome {
                Err(fault) if fault.class() == Class::Transient => tracing::warn!("{fault} (trying again)"),
                outcome => return outcome,
            }
            back_off.pause().await;
        }
    }

    /// Holds each chunk back until it is its turn, and counts it.
    fn paced(&self, chunks: Flow<bytes::Bytes>) -> Flow<bytes::Bytes> {
        let (meter, pace) = (self.meter.clone(), self.pace.clone());
        let admit = move |chunk: bytes::Bytes| {
            let (meter, pace) = (meter.clone(), pace.clone());
            async move {
                pace.admit(chunk.len()).await;
                meter.update(|counts| counts.wire_bytes += chunk.len() as u64);
                Ok(chunk)
            }
        };
        chunks.and_then(admit).boxed()
    }

    fn upload(&self, table: &TableId, segment: &Segment) -> Requests<v1::PutSegmentRequest> {
        let first = v1::PutSegmentRequest {
            work_table: table.to_string(),
            segment: Some(wire::from_info(segment.info())),
            ..Default::default()
        };
        let chunks = self.paced(stream::iter(wire::chunks(segment, self.pace.burst()).map(Ok)).boxed());
        let rest = chunks
            .map(|chunk| v1::PutSegmentRequest { chunk: chunk.unwrap_or_default(), ..Default::default() });
        Requests(stream::iter([first]).chain(rest).boxed())
    }
}

#[async_trait]
impl WorkTables for RemoteTables {
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        self.persist(|mut client| {
            let upload = self.upload(table, segment);
            async move { client.put_segment(upload).await.map(drop).map_err(from_status) }
        })
        .await
    }

    async fn announce(&self, table: &TableId, outline: &Manifest) -> Result<()> {
        self.persist(|mut client| {
            let request = v1::AnnounceRequest {
                work_table: table.to_string(),
                outline: Some(wire::from_manifest(outline.clone())),
            };
            async move { client.announce(request).await.map(drop).map_err(from_status) }
        })
        .await
    }

    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()> {
        self.persist(|mut client| {
            let request = v1::SealRequest {
                work_table: table.to_string(),
                manifest: Some(wire::from_manifest(manifest.clone())),
            };
            async move { client.seal(request).await.map(drop).map_err(from_status) }
        })
        .await
    }

    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        self.persist(|mut client| {
            let request = v1::GetManifestRequest { lease: self.lease.clone(), work_table: table.to_string() };
            async move {
                wire::to_manifest(
                    client.get_manifest(request).await.map_err(from_status)?.into_inner().manifest,
                )
            }
        })
        .await
    }

    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        self.persist(|mut client| {
            let request = v1::GetSegmentRequest {
                lease: self.lease.clone(),
                work_table: table.to_string(),
                segment: Some(wire::from_info(info)),
            };
            async move {
                let download = client.get_segment(request).await.map_err(from_status)?.into_inner();
                wire::assemble(
                    info,
                    self.paced(download.map_ok(|response| response.chunk).map_err(from_status).boxed()),
                )
                .await
            }
        })
        .await
    }
}
