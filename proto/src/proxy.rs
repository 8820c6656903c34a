//! Opens the TCP connection to a coordinator, directly or through an HTTP proxy.
//!
//! The proxy is asked for a tunnel with `CONNECT`. TLS then runs inside the tunnel from end to end, so the proxy can
//! neither read nor change what passes.

use std::net::IpAddr;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rowferry_core::{Result, fault};
use tokio::net::TcpStream;
use tonic::codegen::StdError;
use tonic::transport::Uri;
use tower::ServiceExt;

/// Which proxy a process uses. It cannot be printed, since it may hold a password.
#[derive(Clone)]
pub enum Proxy {
    None,
    /// The user has named this proxy to rowferry, so it is always used.
    Named(Intercept),
    /// The proxy of the whole host. Its URL is checked only if it is needed, since it is meant for other programs too.
    OfEnvironment {
        url: String,
        exceptions: String,
    },
}

impl Proxy {
    /// Takes the proxy of the option `--proxy` if that is given, and else that of `HTTPS_PROXY` and `NO_PROXY`. An empty
    /// URL means none.
    pub fn choose(option: Option<&str>) -> Result<Self> {
        let variable = |name: &str| std::env::var(name).or_else(|_| std::env::var(name.to_lowercase()));
        Ok(match (option, variable("HTTPS_PROXY")) {
            (Some(""), _) => Self::None,
            (Some(url), _) => Self::Named(parse(url).map_err(|fault| fault.within("--proxy"))?),
            (None, Ok(url)) if !url.is_empty() => {
                Self::OfEnvironment { url, exceptions: variable("NO_PROXY").unwrap_or_default() }
            }
            (None, _) => Self::None,
        })
    }

    /// The proxy through which `coordinator` is reached, if any.
    pub(crate) fn on_way_to(&self, coordinator: &Uri) -> Result<Option<Intercept>> {
        let (url, exceptions) = match self {
            Self::None => return Ok(None),
            Self::Named(proxy) => return Ok(Some(proxy.clone())),
            Self::OfEnvironment { url, exceptions } => (url, exceptions),
        };
        let any_proxy = Matcher::builder().https("http://proxy").no(exceptions.as_str()).build();
        if exceptions.trim() == "*" || any_proxy.intercept(coordinator).is_none() {
            return Ok(None);
        }
        let proxy = parse(url).map_err(|fault| fault.within("HTTPS_PROXY"));
        if is_this_host(coordinator) {
            // A proxy on another host would look for the coordinator on that host.
            return Ok(proxy.ok().filter(|proxy| is_this_host(proxy.uri())));
        }
        proxy.map(Some)
    }
}

/// Reads the URL of an HTTP proxy. The message leaves the URL out, since it may hold a password.
fn parse(url: &str) -> Result<Intercept> {
    // With a bare `@`, `/` or `#` in a password, a part of that would be taken for the host, and shown in messages.
    let after_login = url.rsplit_once('@').map(|(_, host)| host.trim_end_matches('/'));
    let is_usable = |proxy: &Intercept| {
        let host = proxy.uri().authority().map(|host| host.as_str());
        let has_bad_port = proxy.uri().port().is_none() && host != proxy.uri().host();
        proxy.uri().scheme_str() == Some("http")
            && !has_bad_port
            && (after_login.is_none() || after_login == host)
    };
    let any_server = Uri::from_static("https://coordinator");
    Matcher::builder().https(url).build().intercept(&any_server).filter(is_usable).ok_or_else(|| {
        fault!(BadConfig, "a proxy must look like http://HOST:PORT").with_hint(
            "if it has a user and a password, write their signs with percent codes, such as %40 and %2F",
        )
    })
}

fn is_this_host(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Connects to `coordinator`, through `proxy` if there is one.
pub(crate) async fn connect(coordinator: Uri, proxy: Option<Intercept>) -> Result<TcpStream, StdError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = proxy else { return Ok(tcp.oneshot(coordinator).await?.into_inner()) };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    Ok(tunnel.oneshot(coordinator).await?.into_inner())
}
