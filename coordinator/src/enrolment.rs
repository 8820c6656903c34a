//! The gRPC service that agents call.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rowferry_identity::{Authority, Fingerprint};
use rowferry_proto::v1::agent_service_server::{AgentService, AgentServiceServer};
use rowferry_proto::{caller, from_status, to_status, v1};
use tonic::{Request, Response, Status, Streaming};

use crate::Coordinator;

pub struct AgentApi {
    coordinator: Coordinator,
    authority: Arc<Authority>,
}

impl AgentApi {
    pub fn service(coordinator: Coordinator, authority: Arc<Authority>) -> AgentServiceServer<Self> {
        AgentServiceServer::new(Self { coordinator, authority })
    }
}

#[tonic::async_trait]
impl AgentService for AgentApi {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Result<Response<v1::JoinResponse>, Status> {
        let v1::JoinRequest { secret, certificate_request } = request.into_inner();
        // Before the invite is spent on a request that cannot be signed.
        let key = Authority::requested_key(&certificate_request).map_err(to_status)?;
        let name = self
            .coordinator
            .with(move |dispatcher| dispatcher.enrol(&Fingerprint::of(secret), &key))
            .await
            .map_err(to_status)?;
        let certificate = self.authority.certify_agent(&name, &certificate_request).map_err(to_status)?;
        Ok(Response::new(v1::JoinResponse {
            name: name.to_string(),
            certificate,
            authority: self.authority.certificate().into(),
        }))
    }

    type SessionStream = BoxStream<'static, Result<v1::SessionResponse, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<v1::SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let caller = caller(&request).map_err(to_status)?;
        let orders =
            self.coordinator.attach(Some(caller), request.into_inner().map_err(from_status).boxed()).await;
        Ok(Response::new(orders.map_err(to_status)?.map_err(to_status).boxed()))
    }
}
