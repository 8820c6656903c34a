//! A coordinator with its agent `local`: the one engine behind the service, `run`, `copy` and `demo`.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use rowferry_agent::{Access, Agent, Leases, Limits, Link};
use rowferry_coordinator::{Coordinator, Settings};
use rowferry_identity::Peer;
use rowferry_job::Connections;
use rowferry_proto::v1;
use rowferry_types::{Fault, Flow, Lease, Meter, Result, fault};
use rowferry_worktable::{WorkStore, WorkTables};
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Host {
    pub wiring: Wiring,
    pub local: Arc<Agent>,
    _tasks: AbortOnDropHandle<()>,
    _claim: File,
}

/// Joins the coordinator to the agent crate, which do not know each other.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub coordinator: Coordinator,
    pub work: WorkStore,
}

impl Host {
    pub(crate) fn open(
        data: &Path,
        connections: Connections,
        settings: &Settings,
        limits: Limits,
    ) -> Result<Self> {
        let claim = claim(data)?;
        let work = WorkStore::in_folder(&data.join("work"))?;
        let coordinator = Coordinator::open(&data.join("state.db"), work.clone(), settings)?;
        let wiring = Wiring { coordinator: coordinator.clone(), work };
        let local = Agent::new(Box::new(wiring.clone()), connections, data, limits)?;
        let agent = Arc::clone(&local);
        let tasks = tokio::spawn(async move {
            let serve = async {
                let fault = agent.serve().await;
                tracing::error!("agent `local` stopped: {fault}");
            };
            tokio::join!(coordinator.keep_house(), serve);
        });
        Ok(Self { wiring, local, _tasks: AbortOnDropHandle::new(tasks), _claim: claim })
    }
}

/// Makes a data folder that only its owner can enter, and keeps other processes out of it.
pub(crate) fn claim(data: &Path) -> Result<File> {
    let failed = |error| Fault::io(format_args!("use the data folder {}", data.display()), &error);
    DirBuilder::new().recursive(true).mode(0o700).create(data).map_err(failed)?;
    let lock = File::create(data.join("lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(fault!(
            Refused,
            "another rowferry process is using {}; wait for it to end, or stop it",
            data.display()
        )),
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

#[async_trait]
impl Link for Wiring {
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<Flow<v1::SessionResponse>> {
        self.coordinator.attach_local(requests.map(Ok).boxed()).await
    }

    fn work_tables(&self, _: &Lease, _: &Meter, _: Option<u64>) -> Arc<dyn WorkTables> {
        Arc::new(self.work.clone())
    }

    fn is_remote(&self) -> bool {
        false
    }
}

#[async_trait]
impl Leases for Wiring {
    async fn permits(&self, caller: Peer, lease: Lease, access: Access) -> Result<bool> {
        let grant = self.coordinator.grant(caller, lease).await?;
        Ok(match access {
            Access::Write(shelf) => grant.writes.contains(&shelf),
            Access::Read(table) => grant.reads.contains(&table),
        })
    }
}
