//! A host is a coordinator together with its built-in agent `local`, in this process.
//!
//! The coordinator service, `run`, `copy` and `demo` all start one, so a job behaves alike under each of them.
//!
//! The *work store* holds the *work tables*, which are the rows that steps have produced. A *lease* is an agent's right
//! to work on one attempt at a step.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use rowferry_agent::{Access, Agent, Leases, Limits, Link};
use rowferry_connector::Connections;
use rowferry_coordinator::{Coordinator, Settings};
use rowferry_core::{Lease, Meter, Result, ResultStream};
use rowferry_identity::Peer;
use rowferry_proto::v1;
use rowferry_worktable::{WorkStore, WorkTables};
use tokio_util::task::AbortOnDropHandle;

use crate::stores::Stores;

/// A running coordinator and its agent. Dropping it stops both, and unlocks the data folder.
pub(crate) struct Host {
    pub wiring: Wiring,
    pub local: Arc<Agent>,
    _tasks: AbortOnDropHandle<()>,
    _stores: Stores,
}

/// Implements the agent crate's traits by calling the coordinator, since neither crate depends on the other.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub coordinator: Coordinator,
    pub work: WorkStore,
}

impl Host {
    /// Opens the coordinator, makes sure that the work store belongs to its state, and starts the agent.
    pub(crate) async fn open(
        data: &Path,
        stores: Stores,
        connections: Connections,
        settings: &Settings,
        limits: Limits,
    ) -> Result<Self> {
        let work = stores.work.clone();
        let coordinator = Coordinator::open(stores.state.clone(), work.clone(), settings).await?;
        // `authority` is the fingerprint of the certificate authority, if the work store has to record its owner.
        match &stores.authority {
            Some(authority) => coordinator.claim_work_store(authority).await?,
            None => coordinator.check_work_store().await?,
        }
        let wiring = Wiring { coordinator: coordinator.clone(), work };
        let local = Agent::new(Box::new(wiring.clone()), connections, data, limits)?;
        let agent = Arc::clone(&local);
        let tasks = tokio::spawn(async move {
            let serve = async {
                let fault = agent.serve().await;
                tracing::error!("agent `local` stopped: {fault}");
            };
            // `keep_house` does the background work: timers, the removal of old work tables, and alerts.
            tokio::join!(coordinator.keep_house(), serve);
        });
        Ok(Self { wiring, local, _tasks: AbortOnDropHandle::new(tasks), _stores: stores })
    }
}

/// The agent `local` talks to its coordinator through plain streams, and uses the work store directly.
#[async_trait]
impl Link for Wiring {
    /// Opens a session with the coordinator, whose first response means that it has accepted the agent.
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>> {
        self.coordinator.attach_local(requests.map(Ok).boxed()).await
    }

    /// Hands the agent's log to the coordinator.
    async fn send_log(&self, pieces: BoxStream<'static, v1::SendLogRequest>) -> Result<()> {
        self.coordinator.relay_local_log(pieces.map(Ok).boxed()).await
    }

    /// Gives direct access to the work tables (the steps' stored outputs), with no lease check or rate limit.
    fn work_tables(
        &self,
        _: &Lease,
        _: &Meter,
        _: Option<u64>,
        _: Option<&rowferry_agent::Inbox>,
    ) -> Arc<dyn WorkTables> {
        Arc::new(self.work.clone())
    }

    /// Returns the store of the steps' outputs, if this agent reaches it directly.
    fn work_store(&self) -> Option<&WorkStore> {
        Some(&self.work)
    }

    /// The coordinator is in this process, so the agent need not buffer its rows on disk.
    fn is_remote(&self) -> bool {
        false
    }
}

/// A remote agent may touch only the work tables that the coordinator grants to its step's lease.
#[async_trait]
impl Leases for Wiring {
    /// Fails unless the caller holds the lease now, and then says whether the lease grants this access.
    async fn permits(&self, caller: Peer, lease: Lease, access: Access) -> Result<bool> {
        let grant = self.coordinator.grant(caller, lease).await?;
        Ok(match access {
            Access::Write(kind) => grant.writes.contains(&kind),
            Access::Read(table) => grant.reads.contains(&table),
        })
    }
}
