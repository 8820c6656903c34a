//! What an agent's session and all its attempts share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rowferry_connector::Connections;
use rowferry_core::{Lease, Meter};
use rowferry_mapping::Mapper;
use rowferry_worktable::WorkTables;
use tokio::sync::Semaphore;

use crate::attempts::Attempts;
use crate::link::Link;
use crate::parked_logs::ParkedLogs;
use crate::spool::Spool;
use crate::steps::{DiffPauses, KeptCopies, LastRepeats};

pub(crate) struct Host {
    pub link: Box<dyn Link>,
    /// This is random, so that the coordinator can tell a restart from a broken link.
    pub process: String,
    /// A reload puts new connections here, while running attempts keep the old ones.
    pub latest_connections: Mutex<Arc<Connections>>,
    /// The agent is about to stop, and wants no more steps.
    pub is_draining: AtomicBool,
    pub mapper: Mapper,
    /// The folder in which rows wait on disk until the coordinator has them. Only a remote agent has one.
    pub spool: Option<Spool>,
    /// Has a permit for each step that may run at once.
    pub step_slots: Semaphore,
    /// The attempts that are running, or whose results the coordinator has yet to acknowledge.
    pub attempts: Attempts,
    /// The change logs that continuous jobs keep open between two attempts.
    pub parked_logs: ParkedLogs,
    /// The rows that continuous cursors read again in every run.
    pub last_repeats: LastRepeats,
    /// The rows that diffs last sent.
    pub kept_copies: KeptCopies,
    /// When continuous diffs may read their sources again.
    pub diff_pauses: DiffPauses,
    /// The clock by which a step is judged fast enough for a pipelined load. A test can stop it.
    pub clock: fn() -> Instant,
}

impl Host {
    /// The work tables as the holder of `lease` may use them, at up to `rate` bytes a second.
    pub(crate) fn work_tables(&self, lease: &Lease, meter: &Meter, rate: Option<u64>) -> Arc<dyn WorkTables> {
        self.link.work_tables(lease, meter, rate, self.spool.as_ref().map(|spool| &spool.inbox))
    }

    pub(crate) fn connections(&self) -> Arc<Connections> {
        Arc::clone(&self.latest_connections.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
