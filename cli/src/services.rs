//! `rowferry coordinator` and `rowferry agent`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use rowferry_agent::{Agent, RemoteLink, Segments};
use rowferry_coordinator::{AgentApi, ClientApi, Coordinator, Placement, Settings};
use rowferry_identity::{Authority, Profile};
use rowferry_job::Connections;
use rowferry_types::{Code, OrFault, Result, fault};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::server::TcpIncoming;

use crate::host::{Host, claim};
use crate::output::Exit;
use crate::settings::{self, AgentSettings, CoordinatorSettings};

/// A coordinator that has its port and has written `admin.yaml`.
pub(crate) struct Listening {
    pub address: SocketAddr,
    pub admin: Profile,
    pub coordinator: Coordinator,
    /// Answers calls for as long as it is polled.
    pub serving: BoxFuture<'static, Result<()>>,
}

pub(crate) async fn coordinator(settings: CoordinatorSettings) -> Result<Exit> {
    let stop = stop_signal()?;
    let listening = listen(&settings).await?;
    tokio::select! {
        served = listening.serving => served.map(|()| Exit::Failure),
        () = stop => Ok(Exit::Success),
    }
}

pub(crate) async fn listen(settings: &CoordinatorSettings) -> Result<Listening> {
    let (data, wanted) = (settings.data()?, settings.listen.as_deref().unwrap_or("127.0.0.1:7420"));
    let limits = settings::limits(settings.max_steps, settings.map_memory.as_deref(), None)?;
    let engine = Settings {
        placement: Placement::AsWritten,
        takes_up_runs: true,
        keeps_schedules: true,
        retention: settings::retention(settings.retention.as_deref())?,
    };
    let host = Host::open(data, connections(data, settings.connections.as_deref())?, &engine, limits)?;

    let bound = TcpListener::bind(wanted).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = bound.map_err(|error| {
        fault!(BadUsage, "cannot listen on {wanted}: {error}; choose another HOST:PORT with --listen")
    })?;
    let advertised = advertised(settings.advertise.as_deref(), address)?;
    let authority = Arc::new(Authority::open(&data.join("authority.pem"))?);
    let admin = admin_profile(&data.join("admin.yaml"), &authority, address)?;

    let (wiring, coordinator) = (host.wiring.clone(), host.wiring.coordinator.clone());
    let router = rowferry_proto::server(&authority.issue_server()?)?
        .add_service(ClientApi::service(
            wiring.coordinator.clone(),
            Arc::clone(&authority),
            advertised.clone(),
        ))
        .add_service(AgentApi::service(wiring.coordinator.clone(), authority))
        .add_service(Segments::service(wiring.work.clone(), Arc::new(wiring)));
    tracing::info!(
        "listening on {address}; agents dial {advertised}; clients use {}",
        data.join("admin.yaml").display()
    );
    let serving = async move {
        let _host = host;
        router
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
            .await
            .or_fault(Code::Internal, "serve")
    };
    Ok(Listening { address, admin, coordinator, serving: Box::pin(serving) })
}

fn advertised(stated: Option<&str>, bound: SocketAddr) -> Result<String> {
    let Some(stated) = stated else {
        if bound.ip().is_unspecified() {
            tracing::warn!(
                "invites will carry a loopback address; pass --advertise HOST:PORT for agents on other hosts"
            );
        }
        return Ok(own_address(bound));
    };
    let address = stated.strip_prefix("https://").unwrap_or(stated);
    match address.parse::<tonic::codegen::http::uri::Authority>() {
        Ok(parsed) if parsed.port().is_some() && !address.contains('@') => Ok(format!("https://{address}")),
        _ => Err(fault!(BadUsage, "--advertise must be HOST:PORT, such as hub.example.com:7420")),
    }
}

/// How this host reaches its own listener.
fn own_address(mut bound: SocketAddr) -> String {
    if bound.ip().is_unspecified() {
        bound.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("https://{bound}")
}

/// The credentials are made once; the address follows the listener.
fn admin_profile(file: &Path, authority: &Authority, bound: SocketAddr) -> Result<Profile> {
    let stored = file.exists().then(|| Profile::read(file)).transpose()?.map(|profile| profile.credentials);
    let credentials = stored
        .filter(|stored| stored.authority == authority.certificate())
        .map_or_else(|| authority.issue_admin(), Ok)?;
    let profile = Profile { coordinator: own_address(bound), credentials, invite: None };
    profile.write(file).map(|()| profile)
}

pub(crate) async fn agent(settings: AgentSettings) -> Result<Exit> {
    let (data, stop) = (settings.data()?, stop_signal()?);
    let limits = settings::limits(
        settings.max_steps,
        settings.map_memory.as_deref(),
        settings.spool_limit.as_deref(),
    )?;
    // Before the invite is spent.
    let (_claim, connections) = (claim(data)?, connections(data, settings.connections.as_deref())?);
    let serving = async {
        let identity =
            rowferry_agent::identity(data, settings.join.as_deref(), settings.coordinator.as_deref()).await?;
        Err(Agent::new(Box::new(RemoteLink::new(identity)), connections, data, limits)?.serve().await)
    };
    tokio::select! {
        refused = serving => refused,
        () = stop => Ok(Exit::Success),
    }
}

fn connections(data: &Path, stated: Option<&Path>) -> Result<Connections> {
    let connections = stated
        .map_or_else(|| Connections::read_if_present(&data.join("connections.yaml")), Connections::read)?;
    connections.faults().for_each(|fault| tracing::warn!("{fault}"));
    Ok(connections)
}

/// Ends at SIGINT or SIGTERM. From this call on, neither kills the process by itself.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).or_fault(Code::Internal, "listen for signals");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
