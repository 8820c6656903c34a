//! The limit on the spool's size, which all attempts share.

use std::sync::Arc;

use rowferry_core::{Code, OrFault, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Room is counted in units of this many bytes, so that terabytes fit into a semaphore.
pub(super) const UNIT: u64 = 4096;

#[derive(Clone)]
pub(super) struct Room {
    /// Has a permit for each unit that is free.
    free: Arc<Semaphore>,
    total_units: u32,
}

impl Room {
    pub(super) fn new(limit: u64) -> Self {
        let total_units = u32::try_from(limit / UNIT).unwrap_or(u32::MAX).max(1);
        Self { free: Arc::new(Semaphore::new(total_units as usize)), total_units }
    }

    pub(super) fn could_hold(&self, bytes: u64) -> bool {
        bytes <= u64::from(self.total_units) * UNIT
    }

    /// A segment that is larger than the whole spool takes all of its units, and has it to itself.
    fn units_for(&self, bytes: u64) -> u32 {
        u32::try_from(bytes.div_ceil(UNIT)).unwrap_or(u32::MAX).min(self.total_units)
    }

    /// Waits for room. Dropping the result frees it. While anyone waits here, [`Self::try_reserve`] gets none.
    pub(super) async fn reserve(&self, bytes: u64) -> Result<OwnedSemaphorePermit> {
        let room = Arc::clone(&self.free).acquire_many_owned(self.units_for(bytes));
        room.await.or_fault(Code::Internal, "wait for the spool")
    }

    /// Takes room if there is some now.
    pub(super) fn try_reserve(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.free).try_acquire_many_owned(self.units_for(bytes)).ok()
    }
}
