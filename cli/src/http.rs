//! What the coordinator answers on `--http`: the console, and `/healthz` and `/metrics`, which need no
//! credentials.

use std::net::SocketAddr;
use std::path::Path;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use rowferry_console::Console;
use rowferry_coordinator::Coordinator;
use rowferry_core::{Fault, Result, fault};
use rowferry_proto::{Client, WatchedSocket};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

use crate::addresses;
use crate::settings::CoordinatorSettings;

const NO_CONSOLE: &str = "the console is off, because tokens would cross the network in the clear; \
    pass --http-certificate and --http-key, or --http-behind-proxy if a proxy provides TLS";

/// An HTTP server that has its port.
pub(crate) struct HttpServer {
    /// The server's URL, without a final slash.
    pub url: String,
    pub console: Console,
    /// This future answers requests for as long as it is polled.
    pub serving: BoxFuture<'static, std::io::Result<()>>,
}

/// Listens on the address `wanted`. With `connect`, the console makes a client of the coordinator from a token.
pub(crate) async fn listen(
    wanted: &str,
    settings: &CoordinatorSettings,
    coordinator: Coordinator,
    connect: impl Fn(&str) -> Result<Client> + Send + Sync + 'static,
) -> Result<HttpServer> {
    let tls = tls_config(settings)?;
    let (address, listener) = addresses::bind(wanted, "--http").await?;
    let is_secure = tls.is_some() || settings.http_behind_proxy == Some(true);
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{address}");
    let console = Console::new(connect, is_secure);
    tracing::info!("serving {url}");

    let public_routes =
        Router::new().route("/healthz", get(health)).route("/metrics", get(metrics)).with_state(coordinator);
    let routes = if may_serve_console(address, is_secure) {
        public_routes.merge(console.routes())
    } else {
        tracing::warn!("{NO_CONSOLE}");
        public_routes.fallback(async || (StatusCode::FORBIDDEN, NO_CONSOLE))
    };
    let serving = match tls {
        Some(tls) => {
            let handshakes = rowferry_proto::handshakes(listener, tls).boxed();
            axum::serve(TlsListener { handshakes, address }, routes).into_future().boxed()
        }
        None => axum::serve(listener, routes).into_future().boxed(),
    };
    Ok(HttpServer { url, console, serving })
}

/// Whether the web console may be served. It takes tokens, which must not cross a network without TLS.
fn may_serve_console(address: SocketAddr, is_secure: bool) -> bool {
    is_secure || address.ip().to_canonical().is_loopback()
}

/// Reads the certificate and the key that the settings name for `--http`, if they name any.
pub(crate) fn tls_config(settings: &CoordinatorSettings) -> Result<Option<rustls::ServerConfig>> {
    match (&settings.http_certificate, &settings.http_key) {
        (Some(chain), Some(key)) => read_tls(chain, key).map(Some),
        (None, None) => Ok(None),
        _ => Err(fault!(BadUsage, "--http-certificate and --http-key go together").with_hint("pass both")),
    }
}

/// Makes a server's TLS settings from two PEM files: a certificate chain and its private key.
fn read_tls(chain: &Path, key: &Path) -> Result<rustls::ServerConfig> {
    // The parser's own message is left out, because it may quote the key.
    let unreadable = |path: &Path, what| {
        fault!(BadConfig, "cannot read {what} from {}", path.display())
            .with_hint("name a PEM file that this user may read")
    };
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = match certificates {
        Ok(certificates) if !certificates.is_empty() => certificates,
        _ => return Err(unreadable(chain, "a certificate")),
    };
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|_| unreadable(key, "a key"))?;
    let provider = std::sync::Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(certificates, secret))
        .map_err(|error| {
            fault!(BadConfig, "cannot use {} with {}: {error}", key.display(), chain.display())
                .with_hint("name the certificate's own key")
        })
}

/// Gives axum the connections whose TLS handshake has succeeded.
struct TlsListener {
    handshakes: BoxStream<'static, std::io::Result<TlsStream<WatchedSocket>>>,
    address: SocketAddr,
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<WatchedSocket>;
    type Addr = SocketAddr;

    /// Returns the next connection whose TLS handshake has succeeded.
    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            if let Some(Ok(stream)) = self.handshakes.next().await
                && let Ok(peer) = stream.get_ref().0.peer_addr()
            {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        Ok(self.address)
    }
}

/// Logs the fault and gives the caller only a status, since these routes are open to anyone.
fn unavailable(fault: Fault) -> StatusCode {
    tracing::error!("{fault}");
    StatusCode::SERVICE_UNAVAILABLE
}

/// Answers `ok` if the coordinator passes its health check, and 503 otherwise.
async fn health(State(coordinator): State<Coordinator>) -> impl IntoResponse {
    coordinator.check_health().await.map(|()| "ok\n").map_err(unavailable)
}

/// Serves the coordinator's metrics in the OpenMetrics text format.
async fn metrics(State(coordinator): State<Coordinator>) -> impl IntoResponse {
    let content_type = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    coordinator.metrics().await.map(|text| (content_type, text)).map_err(unavailable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_tls_the_console_is_only_on_loopback() {
        for (address, is_loopback) in [
            ("127.0.0.1:1", true),
            ("[::1]:1", true),
            ("0.0.0.0:1", false),
            ("[::]:1", false),
            ("192.0.2.1:1", false),
        ] {
            let address = address.parse().unwrap();
            assert_eq!(may_serve_console(address, false), is_loopback, "{address}");
            assert!(may_serve_console(address, true), "{address}");
        }
    }
}
