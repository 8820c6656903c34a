//! The agent as the program that hosts it sees it: starting, serving, reloading and stopping.
//!
//! A remote agent keeps a step's rows in its *spool*, a folder on disk, until the coordinator has them. The rows are in
//! *segments*, which are Parquet files.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rowferry_connector::Connections;
use rowferry_core::{Fault, Result, random_hex};
use rowferry_mapping::Mapper;
use tokio::sync::Semaphore;

use crate::attempts::Attempts;
use crate::host::Host;
use crate::link::Link;
use crate::parked_logs::ParkedLogs;
use crate::spool::Spool;
use crate::steps::{DiffPauses, KeptCopies, LastRepeats};
use crate::{runner, session};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// This many steps run at once, and others wait.
    pub steps: usize,
    /// Each map may use this many bytes for its sorts, groups and joins.
    pub map_memory: usize,
    /// This many bytes of segments may wait for the link, over all steps.
    pub spool: u64,
}

pub struct Agent {
    host: Arc<Host>,
}

impl Agent {
    /// Sets up an agent in `data`, a folder that no other process uses. It at once resumes any attempts whose rows an
    /// earlier process has left in the spool.
    pub fn new(
        link: Box<dyn Link>,
        connections: Connections,
        data: &Path,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let (spool, spooled_attempts) = if link.is_remote() {
            let (spool, attempts) = Spool::open(data.join("spool"), limits.spool)?;
            (Some(spool), attempts)
        } else {
            (None, Vec::new())
        };
        // What a killed process has left in the scratch folder belongs to attempts that are lost.
        let spill_folder = data.join("spill");
        create_empty_folder(&spill_folder)
            .map_err(|error| Fault::io(format_args!("prepare {}", spill_folder.display()), &error))?;
        let host = Arc::new(Host {
            link,
            process: random_hex::<16>(),
            latest_connections: Mutex::new(Arc::new(connections)),
            is_draining: AtomicBool::new(false),
            mapper: Mapper { memory: limits.map_memory, spill_folder },
            spool,
            step_slots: Semaphore::new(limits.steps),
            attempts: Attempts::default(),
            parked_logs: ParkedLogs::default(),
            last_repeats: LastRepeats::default(),
            kept_copies: KeptCopies::open(data.join("diff")),
            diff_pauses: DiffPauses::default(),
            clock: Instant::now,
        });
        for (lease, outcome) in spooled_attempts {
            runner::resume_from_spool(&host, lease, outcome);
        }
        Ok(Arc::new(Self { host }))
    }

    /// Serves the coordinator until it refuses this agent for good, and returns why.
    pub async fn serve(self: Arc<Self>) -> Fault {
        let Some(spool) = &self.host.spool else { return session::serve(&self.host).await };
        tokio::select! {
            refusal = session::serve(&self.host) => refusal,
            never = spool.inbox.keep_tidy() => match never {},
        }
    }

    /// Replaces the connections for the attempts that begin from now on.
    pub fn reload(&self, connections: Connections) {
        *self.host.latest_connections.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(connections);
        self.host.parked_logs.close_all();
        self.host.attempts.request_report();
    }

    /// Calls `rest` when the agent has held no step for `quiet`, and now and then while it stays so. A watch is no step.
    pub async fn when_idle(&self, quiet: Duration, rest: impl Fn()) -> Infallible {
        self.host.attempts.when_idle(quiet, rest).await
    }

    /// Asks for no more steps, and ends when the coordinator has the results of all that the agent holds. Watches
    /// end at once and without a result, since either result would give the agent more to do.
    pub async fn drain(&self) {
        self.host.is_draining.store(true, Ordering::Relaxed);
        self.host.attempts.forget_watches();
        self.host.attempts.request_report();
        self.host.attempts.until_empty().await;
    }
}

/// Creates the folder, and first deletes it with its contents if it exists.
fn create_empty_folder(folder: &Path) -> std::io::Result<()> {
    if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    std::fs::create_dir(folder)
}

#[cfg(test)]
mod tests;
