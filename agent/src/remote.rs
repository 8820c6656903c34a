//! The coordinator and its work store, across a link that this agent dialled.

use std::sync::Arc;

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
    profile: Arc<Profile>,
    /// Segments have a connection of their own, so that reports never queue behind them.
    segments: Arc<OnceCell<Client>>,
}

impl RemoteLink {
    pub fn new(profile: Profile) -> Self {
        Self { profile: Arc::new(profile), segments: Arc::default() }
    }

    async fn dial(&self) -> Result<Channel> {
        dial(&self.profile.coordinator, &self.profile.credentials).await
    }
}

#[async_trait]
impl Link for RemoteLink {
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<Flow<v1::SessionResponse>> {
        let mut client = AgentServiceClient::new(self.dial().await?);
        let call: futures::future::BoxFuture<'_, _> = Box::pin(client.session(Requests(requests)));
        Ok(call.await.map_err(from_status)?.into_inner().map_err(from_status).boxed())
    }

    fn work_tables(&self, lease: &Lease, meter: &Meter) -> Arc<dyn WorkTables> {
        Arc::new(RemoteTables { link: self.clone(), lease: lease.to_string(), meter: meter.clone() })
    }

    fn is_remote(&self) -> bool {
        true
    }
}

/// Hides the trait object, about whose lifetime the compiler cannot reason inside tonic's future.
struct Requests(BoxStream<'static, v1::SessionRequest>);

impl futures::Stream for Requests {
    type Item = v1::SessionRequest;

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
}

impl RemoteTables {
    /// Repeats a call for as long as the link is at fault. The attempt's release or deadline ends that.
    async fn persist<T, F: Future<Output = Result<T>>>(&self, call: impl Fn(Client) -> F) -> Result<T> {
        let connect =
            || async { Ok(Client::new(self.link.dial().await?).max_decoding_message_size(LARGEST_MESSAGE)) };
        let mut back_off = BackOff::new();
        loop {
            let outcome = match self.link.segments.get_or_try_init(connect).await {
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

    fn counter(&self) -> impl Fn(&bytes::Bytes) + use<> {
        let meter = self.meter.clone();
        move |chunk| meter.update(|counts| counts.wire_bytes += chunk.len() as u64)
    }
}

#[async_trait]
impl WorkTables for RemoteTables {
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        self.persist(|mut client| {
            let first = v1::PutSegmentRequest {
                work_table: table.to_string(),
                segment: Some(wire::from_info(segment.info())),
                ..Default::default()
            };
            let rest = wire::chunks(segment)
                .inspect(self.counter())
                .map(|chunk| v1::PutSegmentRequest { chunk, ..Default::default() });
            let upload = stream::iter([first].into_iter().chain(rest));
            async move { client.put_segment(upload).await.map(drop).map_err(from_status) }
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
            let count = self.counter();
            async move {
                let download = client.get_segment(request).await.map_err(from_status)?.into_inner();
                wire::assemble(
                    info,
                    download.map_ok(|response| response.chunk).inspect_ok(count).map_err(from_status),
                )
                .await
            }
        })
        .await
    }
}
