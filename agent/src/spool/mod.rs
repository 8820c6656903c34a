//! Segments wait on disk for the link, so that a slow link does not hold a source's snapshot open. Once a step has
//! spooled all its rows, it needs nothing but its folder, and goes on under the same lease after a restart.
//!
//! Nothing here is synced. What a power cut damages fails its hash, and the step starts again.

mod outbox;
mod outcome;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use outbox::Outbox;
pub(crate) use outcome::Outcome;
use rowferry_types::{Code, Fault, Lease, OrFault, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Room is counted in these units, so that terabytes fit a semaphore.
const UNIT: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Spool {
    folder: PathBuf,
    room: Arc<Semaphore>,
    units: u32,
}

fn failed(error: std::io::Error) -> Fault {
    Fault::io("use the spool in the agent's data folder", &error)
}

impl Spool {
    /// Also gives the attempts that can go on, and removes what others have left.
    pub(crate) fn open(folder: PathBuf, limit: u64) -> Result<(Self, Vec<(Lease, Outcome)>)> {
        let mut complete = Vec::new();
        for entry in std::fs::create_dir_all(&folder).and_then(|()| folder.read_dir()).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            let Ok(lease) = entry.file_name().to_string_lossy().parse() else { continue };
            match Outcome::read(&entry.path())? {
                Some(outcome) => complete.push((lease, outcome)),
                None => std::fs::remove_dir_all(entry.path()).map_err(failed)?,
            }
        }
        let units = u32::try_from(limit / UNIT).unwrap_or(u32::MAX).max(1);
        Ok((Self { folder, room: Arc::new(Semaphore::new(units as usize)), units }, complete))
    }

    /// A segment larger than the whole spool has it to itself.
    fn units_for(&self, bytes: u64) -> u32 {
        u32::try_from(bytes.div_ceil(UNIT)).unwrap_or(u32::MAX).min(self.units)
    }

    async fn room_for(&self, bytes: u64) -> Result<OwnedSemaphorePermit> {
        let room = Arc::clone(&self.room).acquire_many_owned(self.units_for(bytes));
        room.await.or_fault(Code::Internal, "wait for the spool")
    }
}
