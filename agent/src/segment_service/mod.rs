//! The gRPC service through which remote agents read and write the work store. It runs on the coordinator's host,
//! checks each call against the caller's lease and each segment against its hash, and never decodes a row.
//!
//! A work table is a step's stored output: Parquet files called *segments*, and a *manifest* that lists them. Writing
//! the manifest *seals* the table. A *lease* is an agent's right to work on one attempt.

mod pieces;

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Lease, Result, fault};
use rowferry_identity::Peer;
use rowferry_proto::v1::segment_service_server::{SegmentService, SegmentServiceServer};
use rowferry_proto::{LARGEST_MESSAGE, caller, from_status, to_status, v1};
use rowferry_worktable::{TableId, TableKind, WorkStore, WorkTables};
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status, Streaming};

use crate::wire;

type Answer<T> = Result<Response<T>, Status>;
type Guard = fn(Request<()>) -> Result<Request<()>, Status>;

/// What a caller wants to do with a work table.
pub enum Access {
    /// The caller wants to write one of the lease's own tables.
    Write(TableKind),
    Read(TableId),
}

/// Knows which agent holds which lease. The coordinator does, but this crate does not depend on it.
#[async_trait]
pub trait Leases: Send + Sync {
    /// Fails unless `caller` holds `lease` now; then says whether that gives it `access`.
    async fn permits(&self, caller: Peer, lease: Lease, access: Access) -> Result<bool>;
}

/// The segment service.
#[derive(Clone)]
pub struct Segments {
    store: WorkStore,
    leases: Arc<dyn Leases>,
}

impl Segments {
    /// Makes the service for a server. A caller without a certificate is turned away before any of its message
    /// is read.
    pub fn service(
        store: WorkStore,
        leases: Arc<dyn Leases>,
    ) -> InterceptedService<SegmentServiceServer<Self>, Guard> {
        let service =
            SegmentServiceServer::new(Self { store, leases }).max_decoding_message_size(LARGEST_MESSAGE);
        InterceptedService::new(service, |request| caller(&request).map(|_| request).map_err(to_status))
    }

    /// Parses a work table's id, and checks that the caller may read it under the lease `reader`. Without a `reader`,
    /// the caller must hold the table's own lease, and may write it.
    async fn authorize(&self, caller: Result<Peer>, table: &str, reader: Option<&str>) -> Result<TableId> {
        let table: TableId = table.parse()?;
        let (lease, access) = match reader {
            Some(lease) => (lease.parse()?, Access::Read(table.clone())),
            None => (table.lease.clone(), Access::Write(table.kind)),
        };
        let caller = caller?;
        if !self.leases.permits(caller.clone(), lease, access).await? {
            return Err(fault!(Denied, "the lease does not give this access to work table {table}"));
        }
        Ok(match caller {
            // Of a table that is divided among agents, the store then shows only the caller's slice.
            Peer::Agent { name, .. } => table.read_by(name),
            Peer::Admin => table,
        })
    }
}

/// Turns a handler's result into a gRPC response or status.
async fn answer<T>(work: impl Future<Output = Result<T>>) -> Answer<T> {
    work.await.map(Response::new).map_err(to_status)
}

#[async_trait]
impl SegmentService for Segments {
    type UploadStream = BoxStream<'static, Result<v1::UploadResponse, Status>>;

    /// Stores one segment piece by piece, after the bytes that earlier uploads of it have brought.
    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Answer<Self::UploadStream> {
        let caller = caller(&request).map_err(to_status)?;
        Ok(Response::new(
            pieces::receive(self.clone(), caller, request.into_inner()).map_err(to_status).boxed(),
        ))
    }

    type DownloadStream = BoxStream<'static, Result<v1::DownloadResponse, Status>>;

    /// Sends the pieces of one segment that the caller asks for.
    async fn download(
        &self,
        request: Request<Streaming<v1::DownloadRequest>>,
    ) -> Answer<Self::DownloadStream> {
        let caller = caller(&request).map_err(to_status)?;
        let pieces = pieces::send(self.clone(), caller, request.into_inner()).await.map_err(to_status)?;
        Ok(Response::new(pieces.map_err(to_status).boxed()))
    }

    /// Stores one uploaded segment. The first message describes it, and the others carry its bytes.
    async fn put_segment(
        &self,
        request: Request<Streaming<v1::PutSegmentRequest>>,
    ) -> Answer<v1::PutSegmentResponse> {
        let caller = caller(&request);
        let mut upload = request.into_inner();
        answer(async move {
            let first = upload.message().await.map_err(from_status)?.unwrap_or_default();
            let table = self.authorize(caller, &first.work_table, None).await?;
            let chunks =
                stream::iter([Ok(first.chunk)]).chain(upload.map_ok(|next| next.chunk).map_err(from_status));
            let mut segment = wire::assemble(wire::info_from_proto(first.segment)?, chunks).await?;
            segment.checkpoint = wire::checkpoint_from_proto(first.checkpoint);
            self.store.put(&table, &segment).await?;
            Ok(v1::PutSegmentResponse {})
        })
        .await
    }

    /// Reuses a stored segment with the same hash, if there is one, so that the caller need not upload it.
    async fn adopt_segment(
        &self,
        request: Request<v1::AdoptSegmentRequest>,
    ) -> Answer<v1::AdoptSegmentResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, None).await?;
            let info = wire::info_from_proto(request.segment)?;
            let checkpoint = wire::checkpoint_from_proto(request.checkpoint);
            Ok(v1::AdoptSegmentResponse {
                adopted: self.store.adopt(&table, info, checkpoint.as_ref()).await?,
            })
        })
        .await
    }

    /// Takes over what earlier attempts have stored of a table, and returns those segments and the last row's key.
    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Answer<v1::ResumeResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, None).await?;
            let resumed = self.store.resume(&table, request.chain).await?;
            Ok(v1::ResumeResponse {
                segments: resumed.segments.into_iter().map(wire::info_to_proto).collect(),
                key: resumed.key,
            })
        })
        .await
    }

    /// Publishes a table's columns before its seal, so that a load can read it while it is still being written.
    async fn announce(&self, request: Request<v1::AnnounceRequest>) -> Answer<v1::AnnounceResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, None).await?;
            self.store.announce(&table, &wire::manifest_from_proto(request.outline)?).await?;
            Ok(v1::AnnounceResponse {})
        })
        .await
    }

    /// Stores a work table's manifest, which marks the table as complete.
    async fn seal(&self, request: Request<v1::SealRequest>) -> Answer<v1::SealResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, None).await?;
            self.store.seal(&table, &wire::manifest_from_proto(request.manifest)?).await?;
            Ok(v1::SealResponse {})
        })
        .await
    }

    /// Returns the manifest of a work table that is an input of the caller's lease.
    async fn get_manifest(
        &self,
        request: Request<v1::GetManifestRequest>,
    ) -> Answer<v1::GetManifestResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, Some(&request.lease)).await?;
            Ok(v1::GetManifestResponse {
                manifest: Some(wire::manifest_to_proto(self.store.manifest(&table).await?)),
            })
        })
        .await
    }

    type GetSegmentStream = BoxStream<'static, Result<v1::GetSegmentResponse, Status>>;

    /// Streams one segment of a work table that is an input of the caller's lease.
    async fn get_segment(&self, request: Request<v1::GetSegmentRequest>) -> Answer<Self::GetSegmentStream> {
        let caller = caller(&request);
        let request = request.into_inner();
        answer(async move {
            let table = self.authorize(caller, &request.work_table, Some(&request.lease)).await?;
            let segment = self.store.get(&table, wire::info_from_proto(request.segment)?).await?;
            Ok(stream::iter(wire::chunks(&segment).map(|chunk| Ok(v1::GetSegmentResponse { chunk }))).boxed())
        })
        .await
    }
}
