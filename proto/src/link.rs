//! Sets up both ends of a link to the coordinator: TLS, keep-alives and HTTP/2 flow control.

use std::net::IpAddr;
use std::time::Duration;

use futures::{Stream, StreamExt};
use rowferry_core::{Result, fault, root_cause};
use rowferry_identity::{Credentials, Fingerprint, Peer, SERVER_NAME, pinned_verifier};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::Request;
use tonic::transport::server::{TcpIncoming, TlsConnectInfo};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server};

use crate::line::{Destination, Line};
use crate::liveness::{DEFAULT_KEEP_ALIVE, Liveness, SocketInfo, WatchedSocket};
use crate::proxy::Proxy;

/// HTTP/2 lets this many bytes of one call be in flight. Agents keep far fewer in flight on a slow link.
const STREAM_WINDOW: u32 = 4 << 20;
/// The window of a whole connection is larger, so that a session's messages never wait for the window of its data.
const CONNECTION_WINDOW: u32 = 2 * STREAM_WINDOW;
/// The most bytes in one message. That is enough to list the stored files of a table of several terabytes.
pub const LARGEST_MESSAGE: usize = 64 << 20;
/// A handshake takes several round trips, and each may wait in a full queue.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// An HTTP/2 frame may have this many bytes.
const FRAME: u32 = 256 << 10;
/// The kernel probes an accepted connection that has no heartbeats, and has been idle for this long. That keeps routers
/// from forgetting it, and ends it if the caller has vanished.
const IDLE_BEFORE_PROBE: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const UNANSWERED_PROBES: u32 = 3;
/// A ping only makes the coordinator send something. Whether a link is dead is decided by its silence, never by this.
const PING_TIMEOUT: Duration = Duration::from_hours(24);

/// The way to a coordinator.
#[derive(Clone)]
pub struct Route {
    /// `https://HOST:PORT`, or several of those with commas between.
    pub addresses: String,
    pub proxy: Proxy,
}

impl Route {
    /// The way without a proxy.
    pub fn direct(addresses: &str) -> Self {
        Self { addresses: addresses.into(), proxy: Proxy::None }
    }
}

/// Connects to the coordinator as a client, which pings it to learn that the link is alive.
pub async fn dial(route: &Route, credentials: &Credentials) -> Result<Line> {
    let tls = mutual_tls(credentials);
    open(route, DEFAULT_KEEP_ALIVE, |endpoint| with_pings(endpoint).tls_config(tls.clone())).await
}

/// Connects for an agent's session, in which the coordinator sends a heartbeat after each `keep_alive` without orders.
pub async fn dial_for_session(
    route: &Route,
    credentials: &Credentials,
    keep_alive: Duration,
) -> Result<Line> {
    let tls = mutual_tls(credentials);
    open(route, keep_alive, |endpoint| endpoint.tls_config(tls.clone())).await
}

/// Connects without a client certificate, to a coordinator whose certificate authority has this fingerprint.
pub async fn dial_to_join(route: &Route, authority: &Fingerprint) -> Result<Line> {
    let secure =
        |endpoint| with_pings(endpoint).tls_config_with_verifier(client_tls(), pinned_verifier(authority));
    open(route, DEFAULT_KEEP_ALIVE, secure).await
}

/// Dials the addresses, after `secure` has given each endpoint its TLS settings.
async fn open(
    route: &Route,
    keep_alive: Duration,
    secure: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>,
) -> Result<Line> {
    let unusable = |error| fault!(BadConfig, "cannot use the credentials: {}", root_cause(&error));
    let mut destinations = Vec::new();
    for address in route.addresses.split(',') {
        let endpoint = secure(endpoint(address.trim())?).map_err(unusable)?;
        let proxy = route.proxy.on_way_to(endpoint.uri())?;
        destinations.push(Destination { endpoint, proxy, keep_alive });
    }
    Line::open(&route.addresses, destinations).await
}

fn with_pings(endpoint: Endpoint) -> Endpoint {
    endpoint
        .http2_keep_alive_interval(DEFAULT_KEEP_ALIVE)
        .keep_alive_while_idle(true)
        .keep_alive_timeout(PING_TIMEOUT)
}

fn mutual_tls(credentials: &Credentials) -> ClientTlsConfig {
    client_tls()
        .ca_certificate(Certificate::from_pem(&credentials.authority))
        .identity(Identity::from_pem(&credentials.certificate, credentials.key_pem()))
}

fn client_tls() -> ClientTlsConfig {
    ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(HANDSHAKE_TIMEOUT)
}

/// Checks one address, and applies the settings that all links have.
fn endpoint(address: &str) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(address.to_owned())
        .ok()
        .filter(|endpoint| endpoint.uri().scheme_str() == Some("https") && !address.contains('@'))
        .ok_or_else(|| {
            fault!(BadUsage, "the coordinator's address must look like https://HOST:PORT")
                .with_hint("there is no plaintext mode")
        })?;
    Ok(endpoint
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME))
}

/// Accepts connections, and yields those that complete a TLS handshake. Many handshakes run at once, so that a slow
/// one holds up no other. Some callers have no certificate, so each method must ask who they are.
pub fn handshakes(
    listener: TcpListener,
    tls: rustls::ServerConfig,
) -> impl Stream<Item = std::io::Result<TlsStream<WatchedSocket>>> {
    let acceptor = TlsAcceptor::from(std::sync::Arc::new(tls));
    let greet = move |socket: std::io::Result<TcpStream>| {
        let acceptor = acceptor.clone();
        async move {
            let Ok(socket) = socket else {
                // Accepting can fail for lack of file descriptors. The pause keeps that from becoming a busy loop.
                tokio::time::sleep(Duration::from_secs(1)).await;
                return None;
            };
            // A task of its own keeps the handshake's arithmetic out of the loop that accepts connections.
            let handshake =
                tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(WatchedSocket::new(socket)));
            tokio::spawn(handshake).await.ok()?.ok()?.ok().map(Ok)
        }
    };
    TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(IDLE_BEFORE_PROBE))
        .with_keepalive_interval(Some(PROBE_INTERVAL))
        .with_keepalive_retries(Some(UNANSWERED_PROBES))
        .map(greet)
        .buffer_unordered(4096)
        .filter_map(std::future::ready)
}

/// Makes a server for the connections from [`handshakes`], with the same settings as the dialling end.
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME)
}

/// Returns who made a call, by the certificate that TLS has verified.
pub fn caller<T>(request: &Request<T>) -> Result<Peer> {
    let chain = connection_of(request).and_then(TlsConnectInfo::peer_certs).unwrap_or_default();
    let leaf = chain.first().ok_or_else(|| {
        fault!(AuthFailed, "this method needs a client certificate").with_hint("use a profile")
    })?;
    Peer::from_certificate(leaf)
}

/// Returns the address from which a call came.
pub fn caller_address<T>(request: &Request<T>) -> Option<IpAddr> {
    Some(connection_of(request)?.get_ref().address?.ip())
}

/// Returns what decides when the connection of a call counts as dead.
pub fn liveness_of<T>(request: &Request<T>) -> Liveness {
    connection_of(request).map(|connection| connection.get_ref().liveness.clone()).unwrap_or_default()
}

fn connection_of<T>(request: &Request<T>) -> Option<&TlsConnectInfo<SocketInfo>> {
    request.extensions().get()
}
