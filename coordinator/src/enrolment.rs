//! The gRPC service that agents call. An agent joins once with an invite and gets a certificate. With that it opens
//! its sessions, in which the certificate is renewed, and sends its log when it is asked to.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{AgentName, Result, ResultStream, fault};
use rowferry_identity::{Authority, Fingerprint, Peer};
use rowferry_proto::v1::agent_service_server::{AgentService, AgentServiceServer};
use rowferry_proto::v1::session_response::Message;
use rowferry_proto::{
    DEFAULT_KEEP_ALIVE, LONGEST_KEEP_ALIVE, SHORTEST_KEEP_ALIVE, caller, caller_address, from_status,
    liveness_of, to_status, v1, with_heartbeats,
};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::coordinator::Coordinator;
use crate::dispatcher::{DispatcherHandle, agents};
use crate::service::session;

/// An address from which this many joins have failed within a minute is turned away for the rest of that minute, unless
/// it has a real invite. Many sites may share one address, and one of them must not lock the others out.
const FAILURES_A_MINUTE: u32 = 10;
/// This many joins are worked on at once. The others wait, so that a fleet that joins together holds up no run.
const JOINS_AT_ONCE: usize = 4;

pub struct AgentApi {
    coordinator: Coordinator,
    authority: Arc<Authority>,
    failed_joins: Mutex<HashMap<Option<IpAddr>, FailedJoins>>,
    join_slots: Semaphore,
}

/// The recent failed joins from one address.
struct FailedJoins {
    since: Instant,
    count: u32,
}

impl AgentApi {
    pub fn service(coordinator: Coordinator, authority: Arc<Authority>) -> AgentServiceServer<Self> {
        AgentServiceServer::new(Self {
            coordinator,
            authority,
            failed_joins: Mutex::default(),
            join_slots: Semaphore::new(JOINS_AT_ONCE),
        })
    }

    /// Adds `more` to an address's recent failures, and returns their number.
    fn count_failures(&self, address: Option<IpAddr>, more: u32) -> u32 {
        let mut by_address = self.failed_joins.lock().unwrap_or_else(PoisonError::into_inner);
        by_address.retain(|_, failed| failed.count > 0 && failed.since.elapsed() < Duration::from_mins(1));
        let failed = by_address.entry(address).or_insert(FailedJoins { since: Instant::now(), count: 0 });
        failed.count += more;
        failed.count
    }

    async fn has_invite(&self, secret: &str) -> Result<bool> {
        let invite = Fingerprint::of(secret);
        self.coordinator.dispatcher.with(move |dispatcher| dispatcher.store.has_invite(&invite)).await
    }

    /// Uses up the request's invite, and signs the agent's certificate.
    async fn enrol(&self, request: v1::JoinRequest) -> Result<v1::JoinResponse> {
        let v1::JoinRequest { secret, certificate_request, name } = request;
        let wanted: Option<AgentName> = if name.is_empty() { None } else { Some(name.parse()?) };
        // The key is read first, so that no invite is spent on a request that cannot be signed.
        let key = Authority::requested_key(&certificate_request)?;
        let invite = Fingerprint::of(secret);
        let name = self
            .coordinator
            .dispatcher
            .with(move |dispatcher| agents::enrol(dispatcher, &invite, wanted.as_ref(), &key))
            .await?;
        let certificate = self.authority.certify_agent(&name, &certificate_request)?;
        Ok(v1::JoinResponse {
            name: name.to_string(),
            certificate,
            authority: self.authority.certificate().into(),
        })
    }
}

/// Passes a session's orders on to its agent. Once the session is accepted, this also sends a new certificate
/// whenever one is due.
async fn relay_with_renewals(
    handle: DispatcherHandle,
    authority: Arc<Authority>,
    caller: Peer,
    mut orders: ResultStream<v1::SessionResponse>,
    to_agent: mpsc::Sender<Result<v1::SessionResponse>>,
) {
    let mut next_order = orders.next().await;
    let Peer::Agent { name, public_key, mut expires, .. } = caller else {
        // Anyone else is refused, and gets only that answer.
        if let Some(refusal) = next_order {
            let _ = to_agent.send(refusal).await;
        }
        return;
    };
    let mut is_expiry_stored = false;
    while let Some(order) = next_order {
        let is_refusal = order.is_err();
        if to_agent.send(order).await.is_err() || is_refusal {
            return;
        }
        if !is_expiry_stored {
            is_expiry_stored = true;
            let name = name.clone();
            // The stored expiry is only shown to users, so a failure to store it does not end the session.
            let _ =
                handle.with(move |dispatcher| dispatcher.store.note_certificate(&name, expires.into())).await;
        }
        next_order = tokio::select! {
            order = orders.next() => order,
            () = to_agent.closed() => None,
            () = tokio::time::sleep(authority.time_to_renew(expires)) => {
                expires = SystemTime::now() + authority.lifetime;
                is_expiry_stored = false;
                let renewed = authority.renew_agent(&name, &public_key);
                Some(renewed.map(|pem| v1::SessionResponse { message: Some(Message::Certificate(pem)) }))
            }
        };
    }
}

#[tonic::async_trait]
impl AgentService for AgentApi {
    /// Exchanges an agent's invite for a certificate.
    async fn join(&self, request: Request<v1::JoinRequest>) -> Result<Response<v1::JoinResponse>, Status> {
        let address = caller_address(&request);
        let request = request.into_inner();
        let _slot = self.join_slots.acquire().await;
        // Adding no failure only reads the count.
        let is_suspect = self.count_failures(address, 0) >= FAILURES_A_MINUTE;
        if is_suspect && !self.has_invite(&request.secret).await.map_err(to_status)? {
            let fault = fault!(LimitExceeded, "too many joins from this address have failed");
            return Err(to_status(fault.with_hint("wait a minute")));
        }
        match self.enrol(request).await {
            Ok(joined) => Ok(Response::new(joined)),
            Err(fault) => {
                let failures = self.count_failures(address, 1);
                let from = address.map(|address| format!(" from {address}")).unwrap_or_default();
                tracing::warn!(failures, "a join{from} failed: {fault}");
                Err(to_status(fault))
            }
        }
    }

    /// Takes the log that the agent was ordered to send.
    async fn send_log(
        &self,
        request: Request<Streaming<v1::SendLogRequest>>,
    ) -> Result<Response<v1::SendLogResponse>, Status> {
        let caller = caller(&request).map_err(to_status)?;
        let Coordinator { dispatcher, log_readers, .. } = &self.coordinator;
        let agent = dispatcher.with(move |dispatcher| agents::authenticate(&dispatcher.store, &caller));
        let agent = agent.await.map_err(to_status)?;
        let pieces = request.into_inner().map_err(from_status).boxed();
        log_readers.relay(&agent, pieces).await.map_err(to_status)?;
        Ok(Response::new(v1::SendLogResponse {}))
    }

    type SessionStream = BoxStream<'static, Result<v1::SessionResponse, Status>>;

    /// Opens an agent's standing stream, on which it sends reports and receives orders and renewed certificates.
    async fn session(
        &self,
        request: Request<Streaming<v1::SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let caller = caller(&request).map_err(to_status)?;
        let liveness = liveness_of(&request);
        let mut requests = request.into_inner().map_err(from_status).boxed();
        let hello = session::hello(&mut requests).await.map_err(to_status)?;
        let wanted = hello.keep_alive.and_then(|interval| Duration::try_from(interval).ok());
        let keep_alive = wanted.map(|interval| interval.clamp(SHORTEST_KEEP_ALIVE, LONGEST_KEEP_ALIVE));
        // An agent without heartbeats sends pings at the default interval.
        liveness.expect_bytes_every(keep_alive.unwrap_or(DEFAULT_KEEP_ALIVE));

        let Coordinator { dispatcher, work, .. } = &self.coordinator;
        let orders = session::attach(dispatcher, work, Some(caller.clone()), hello, requests);
        let (to_agent, relayed) = mpsc::channel(1);
        tokio::spawn(relay_with_renewals(
            dispatcher.clone(),
            Arc::clone(&self.authority),
            caller,
            orders,
            to_agent,
        ));
        let mut responses = ReceiverStream::new(relayed).boxed();
        if let Some(keep_alive) = keep_alive {
            let heartbeat = v1::SessionResponse { message: Some(Message::Heartbeat(v1::Heartbeat {})) };
            responses = with_heartbeats(responses, keep_alive, Ok(heartbeat)).boxed();
        }
        Ok(Response::new(responses.map_err(to_status).boxed()))
    }
}
