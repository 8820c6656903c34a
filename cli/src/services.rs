//! The commands `rowferry coordinator` and `rowferry agent`, which run until a signal or a fault stops them.

use std::sync::Arc;
use std::time::Duration;

use rowferry_agent::{Agent, RemoteLink};
use rowferry_core::Result;
use rowferry_platform::folders::lock_data_folder;
use rowferry_platform::signals::Signals;
use rowferry_platform::{memory, systemd};

use crate::logging;
use crate::output::Exit;
use crate::server::{self, Server};
use crate::settings::{AgentSettings, CoordinatorSettings};
use crate::stores::{self, Stores};
use crate::supervision::{self, Service};

/// How long an agent is idle before it gives its free memory back. The runtime's spare threads end after ten seconds,
/// and free their memory only then.
const IDLE_AFTER: Duration = Duration::from_secs(15);

/// Runs a coordinator. If it shares its state with others, it first waits as a *standby* until it can lead.
pub(crate) async fn run_coordinator(mut settings: CoordinatorSettings) -> Result<Exit> {
    logging::start_for_service("rowferry-coordinator", settings.log_format.unwrap_or_default())?;
    let mut signals = Signals::for_service()?;
    let drain_timeout = settings.drain_timeout()?;
    settings.webhook = settings.webhook.or_else(|| systemd::credential("webhook"));
    let connections_file = settings.connections_file()?;
    let may_stand_by = settings.state.is_some();
    if may_stand_by {
        server::check_settings(&settings).await?;
        connections_file.read()?;
    }

    // A standby counts as started, or systemd would give up on it while it waits to lead.
    let opening = Stores::open(&settings, systemd::notify_ready);
    let Some(stores) = supervision::stand_by(&mut signals, opening).await else {
        return Ok(Exit::Success);
    };
    let Server { coordinator, local, serving, .. } = server::start(&settings, stores?).await?;
    let service = Service { agent: &local, coordinator: Some(&coordinator), connections_file, drain_timeout };
    tokio::select! {
        served = serving => served.map(|()| Exit::Failure),
        stopped = service.supervise(signals) => stopped.map(|()| Exit::Success),
    }
}

/// Runs an agent. At its first start, the agent joins the coordinator with an invite.
pub(crate) async fn run_agent(mut settings: AgentSettings) -> Result<Exit> {
    logging::start_for_service("rowferry-agent", settings.log_format.unwrap_or_default())?;
    settings.proxy = settings.proxy.or_else(|| systemd::credential("proxy"));
    let data = settings.data()?;
    let mut signals = Signals::for_service()?;
    let drain_timeout = settings.drain_timeout()?;
    let limits = settings.limits()?;
    let connections_file = settings.connections_file()?;
    let name = settings.name()?;
    let invite = settings.join.clone().or_else(|| systemd::credential("join"));
    let link = settings.link()?;

    // An invite works only once, so all that can fail comes before the agent joins.
    let _lock = lock_data_folder(data)?;
    let connections = connections_file.read()?;
    let work = match &settings.work {
        Some(url) => Some(stores::open_shared_work_store(url)?),
        None => None,
    };
    let address = settings.coordinator.as_deref();
    let joining = rowferry_agent::identity(data, invite.as_deref(), name.as_ref(), address, &link.proxy);
    let identity = tokio::select! {
        identity = joining => identity?,
        () = signals.wait_for_stop() => return Ok(Exit::Success),
    };

    let agent = Agent::new(Box::new(RemoteLink::new(identity, data, link, work)), connections, data, limits)?;
    let service = Service { agent: &agent, coordinator: None, connections_file, drain_timeout };
    tokio::select! {
        refusal = Arc::clone(&agent).serve() => Err(refusal),
        never = agent.when_idle(IDLE_AFTER, memory::release_free_memory) => match never {},
        stopped = service.supervise(signals) => stopped.map(|()| Exit::Success),
    }
}
