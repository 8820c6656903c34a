//! The link of an agent on another host. It dials the coordinator over gRPC with mutual TLS.
//!
//! One connection carries the session and all *segments*, which are the Parquet files of a step's rows. Only as many of
//! their bytes are in flight as the link can deliver soon, so reports and orders never wait long behind them.

mod pieces;
mod tables;
mod window;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Lease, Meter, Result, ResultStream, blocking, fault};
use rowferry_identity::{Credentials, Profile};
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::{
    LARGEST_MESSAGE, Line, Proxy, Route, dial_for_session, from_status, v1, with_heartbeats,
};
use rowferry_worktable::{WorkStore, WorkTables};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::tables::RemoteTables;
use self::window::Window;
use crate::direct::{DirectTables, check_owner};
use crate::link::Link;
use crate::rate_limiter::RateLimiter;
use crate::spool::Inbox;

/// How an agent uses its line.
pub struct LinkSettings {
    pub proxy: Proxy,
    /// Each side sends a heartbeat when it has said nothing for this long.
    pub keep_alive: Duration,
    /// The most bytes of segments a second, for all steps together.
    pub rate: Option<u64>,
}

pub struct RemoteLink {
    /// Where the identity is stored.
    file: PathBuf,
    route: Route,
    /// A renewal replaces these, for the sessions that follow.
    credentials: Mutex<Credentials>,
    keep_alive: Duration,
    limiter: RateLimiter,
    connection: SessionConnection,
    /// A shared work store, which the agent then uses without the coordinator in between.
    store: Option<WorkStore>,
}

/// The connection of the present session. There is none between two sessions.
#[derive(Clone, Default)]
struct SessionConnection(watch::Sender<Option<Connection>>);

#[derive(Clone)]
struct Connection {
    line: Line,
    uploads: Arc<Window>,
    downloads: Arc<Window>,
}

impl Connection {
    fn segment_service(&self) -> SegmentServiceClient<Line> {
        SegmentServiceClient::new(self.line.clone()).max_decoding_message_size(LARGEST_MESSAGE)
    }
}

impl SessionConnection {
    /// Offers `line` to all calls, until the result is dropped.
    fn offer(&self, line: Line, round_trip: Duration) -> Offer {
        self.0.send_replace(Some(Connection {
            line,
            uploads: Window::new(round_trip),
            downloads: Window::new(round_trip),
        }));
        Offer(self.clone())
    }

    /// Waits until there is a connection, and makes a call on it. The call fails when that session ends.
    async fn call<T, F: Future<Output = Result<T>>>(&self, call: impl FnOnce(Connection) -> F) -> Result<T> {
        let lost = || fault!(Unreachable, "lost the link to the coordinator");
        let mut changes = self.0.subscribe();
        let connection = changes.wait_for(Option::is_some).await.ok().and_then(|present| present.clone());
        let connection = connection.ok_or_else(lost)?;
        tokio::select! {
            result = call(connection) => result,
            _ = changes.changed() => Err(lost()),
        }
    }
}

/// Takes a session's connection away when it is dropped.
struct Offer(SessionConnection);

impl Drop for Offer {
    fn drop(&mut self) {
        self.0.0.send_replace(None);
    }
}

impl RemoteLink {
    /// `data` is the folder with the identity. With a `store`, no rows cross this link.
    pub fn new(profile: Profile, data: &Path, settings: LinkSettings, store: Option<WorkStore>) -> Self {
        Self {
            file: data.join(crate::join::IDENTITY_FILE),
            route: Route { addresses: profile.coordinator, proxy: settings.proxy },
            credentials: Mutex::new(profile.credentials),
            keep_alive: settings.keep_alive,
            limiter: RateLimiter::new(settings.rate),
            connection: SessionConnection::default(),
            store,
        }
    }

    fn credentials(&self) -> MutexGuard<'_, Credentials> {
        self.credentials.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Link for RemoteLink {
    /// Opens a session with the coordinator, whose first response means that it has accepted the agent.
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>> {
        let credentials = self.credentials().clone();
        if let Some(store) = &self.store {
            check_owner(store, &credentials).await?;
        }
        let started = Instant::now();
        let line = dial_for_session(&self.route, &credentials, self.keep_alive).await?;
        // Dialling takes one round trip for TCP, and one for TLS.
        let offer = self.connection.offer(line.clone(), started.elapsed() / 2);
        let requests = with_heartbeats(requests, self.keep_alive, v1::SessionRequest::default()).boxed();
        let mut client = AgentServiceClient::new(line);
        let call: futures::future::BoxFuture<'_, _> = Box::pin(client.session(Requests(requests)));
        // TLS refuses a client only after the handshake, and the reason may not arrive.
        let refused = |status| {
            if credentials.has_expired() {
                fault!(Denied, "this agent's certificate has expired")
                    .with_hint("join again with an invite from `rowferry agents invite NAME`")
            } else {
                from_status(status)
            }
        };
        let responses = call.await.map_err(refused)?.into_inner().map_err(from_status);
        let is_order = move |response: &v1::SessionResponse| {
            // The offer lasts for as long as the caller keeps this stream.
            let _ = &offer;
            std::future::ready(!matches!(response.message, Some(v1::session_response::Message::Heartbeat(_))))
        };
        Ok(responses.try_filter(is_order).boxed())
    }

    async fn send_log(&self, pieces: BoxStream<'static, v1::SendLogRequest>) -> Result<()> {
        // The transport may hold on to the pieces for as long as it waits for the next one.
        let call_over = CancellationToken::new();
        let _ends_the_pieces = call_over.drop_guard_ref();
        let pieces = pieces.take_until(call_over.clone().cancelled_owned()).boxed();
        let send = |connection: Connection| async move {
            let mut client = AgentServiceClient::new(connection.line);
            let call: futures::future::BoxFuture<'_, _> = Box::pin(client.send_log(Requests(pieces)));
            call.await.map(drop).map_err(from_status)
        };
        self.connection.call(send).await
    }

    /// Returns the work tables (the steps' stored outputs) as the holder of `lease` may use them.
    fn work_tables(
        &self,
        lease: &Lease,
        meter: &Meter,
        rate: Option<u64>,
        inbox: Option<&Inbox>,
    ) -> Arc<dyn WorkTables> {
        let limiter = self.limiter.and(rate);
        if let Some(store) = &self.store {
            return Arc::new(DirectTables { store: store.unfollowed(), meter: meter.clone(), limiter });
        }
        Arc::new(RemoteTables::new(self.connection.clone(), lease, meter, limiter, inbox.cloned()))
    }

    /// Returns the store of the steps' outputs, if this agent reaches it directly.
    fn work_store(&self) -> Option<&WorkStore> {
        self.store.as_ref()
    }

    /// Uses the new certificate for later sessions, and stores it in the identity file.
    async fn renew(&self, certificate: String) -> Result<()> {
        self.credentials().certificate = certificate;
        let credentials = self.credentials().clone();
        let file = self.file.clone();
        // An address from the command line is not kept.
        blocking(move || Profile { credentials, ..Profile::read(&file)? }.write(&file)).await?;
        tracing::info!("renewed the certificate");
        Ok(())
    }

    fn keep_alive(&self) -> Option<Duration> {
        Some(self.keep_alive)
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
