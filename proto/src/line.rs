//! A link to whichever of a coordinator's addresses answers. Of several coordinators, only the leader listens.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_ok};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rowferry_core::{Fault, Result, fault, root_cause};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::StdError;
use tonic::codegen::http::{Request, Response};
use tonic::transport::{Channel, Endpoint, Uri};
use tower::{Service, ServiceExt};

use crate::liveness::WatchedSocket;
use crate::proxy;
use crate::status::to_status;

/// Opening a TCP connection may take this long, with the way through a proxy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);

/// One of a coordinator's addresses, and how to reach it.
pub(crate) struct Destination {
    pub endpoint: Endpoint,
    pub proxy: Option<Intercept>,
    /// The coordinator is expected to send something this often.
    pub keep_alive: Duration,
}

/// A gRPC transport that follows the leader. After a call has failed in the transport, the next call dials all
/// addresses anew.
#[derive(Clone)]
pub struct Line(Arc<Dialer>);

/// Holds the addresses, and the channel that all clones of a [`Line`] share.
struct Dialer {
    /// Messages quote this, which is the list as the user wrote it.
    addresses: String,
    destinations: Vec<Destination>,
    current: Mutex<Option<Channel>>,
}

impl Line {
    /// Dials at once, so that a wrong address shows before the first call.
    pub(crate) async fn open(addresses: &str, destinations: Vec<Destination>) -> Result<Self> {
        let dialer = Dialer { addresses: addresses.into(), destinations, current: Mutex::default() };
        dialer.channel().await?;
        Ok(Self(Arc::new(dialer)))
    }
}

impl Dialer {
    fn current(&self) -> MutexGuard<'_, Option<Channel>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the current channel, and dials if there is none.
    async fn channel(&self) -> Result<Channel> {
        if let Some(channel) = self.current().clone() {
            return Ok(channel);
        }
        // All addresses are dialled at once, since a frozen host neither answers nor refuses.
        let dials = self.destinations.iter().map(|destination| destination.connect(&self.addresses).boxed());
        let (channel, _) = select_ok(dials.collect::<Vec<_>>()).await?;
        Ok(self.current().get_or_insert(channel).clone())
    }
}

impl Destination {
    /// Dials this address. Messages quote `addresses`.
    async fn connect(&self, addresses: &str) -> Result<Channel> {
        let proxy = self.proxy.clone();
        let keep_alive = self.keep_alive;
        let open_socket = tower::service_fn(move |coordinator: Uri| {
            let connecting = proxy::connect(coordinator, proxy.clone());
            async move {
                let socket = WatchedSocket::new(tokio::time::timeout(CONNECT_TIMEOUT, connecting).await??);
                socket.liveness().expect_bytes_every(keep_alive);
                Ok::<_, StdError>(TokioIo::new(socket))
            }
        });
        let connected = self.endpoint.connect_with_connector(open_socket).await;
        connected.map_err(|error| self.dial_fault(addresses, &error))
    }

    /// Tells a server with the wrong certificate from one that does not answer.
    fn dial_fault(&self, addresses: &str, error: &tonic::transport::Error) -> Fault {
        let cause = root_cause(error);
        // The TLS error arrives wrapped in those of the transport, and is recognised by rustls's own words.
        if cause.contains("invalid peer certificate") {
            return fault!(
                AuthFailed,
                "the server at {addresses} is not the coordinator that these credentials belong to ({cause})"
            )
            .with_hint("check the address and this host's clock");
        }
        match &self.proxy {
            Some(proxy) => fault!(
                Unreachable,
                "cannot reach the coordinator at {addresses} through the proxy {}: {cause}",
                proxy.uri()
            )
            .with_hint(
                "check the proxy's address, user and password in --proxy or HTTPS_PROXY, that it allows CONNECT to \
                 this port, and that the coordinator is running",
            ),
            None => fault!(Unreachable, "cannot reach the coordinator at {addresses}: {cause}")
                .with_hint("start it, or give its address with --coordinator"),
        }
    }
}

impl Service<Request<Body>> for Line {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    /// Sends the request, connecting first if need be. A failure discards the channel, so the next call connects anew.
    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let dialer = Arc::clone(&self.0);
        Box::pin(async move {
            let channel = dialer.channel().await.map_err(to_status)?;
            channel.oneshot(request).await.map_err(|error| {
                dialer.current().take();
                Status::from_error(error.into())
            })
        })
    }
}
