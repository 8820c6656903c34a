//! How a map's memory is shared out. DataFusion's fair pool alone lets one operator starve another
//! of the few batches that it needs even to spill, and the query then fails.

use std::fmt;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use rowferry_types::{BATCH_BYTES, BATCH_ROWS};

/// Enough to merge two spilled runs.
const GUARANTEED_BATCHES: usize = 16;
const BATCHES_IN_THE_LIMIT: usize = 512;

fn batch_bytes(limit: usize) -> usize {
    (limit / BATCHES_IN_THE_LIMIT).min(BATCH_BYTES)
}

/// The rows of a batch, if one takes `row_bytes`.
pub(crate) fn batch_rows(limit: usize, row_bytes: u64) -> usize {
    (batch_bytes(limit) / usize::try_from(row_bytes).unwrap_or(usize::MAX).max(1)).clamp(1, BATCH_ROWS)
}

/// Half of the limit is shared fairly. The other half guarantees each operator a few batches.
#[derive(Debug)]
pub(crate) struct Pool {
    fair: FairSpillPool,
    limit: usize,
}

impl Pool {
    pub(crate) fn new(limit: usize) -> Self {
        Self { fair: FairSpillPool::new(limit / 2), limit }
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", self.reserved(), self.limit)
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "rowferry"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.fair.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.fair.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.fair.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.fair.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        // An operator's first request is one batch, however large a single row makes it.
        let is_needed = reservation.size() == 0
            || reservation.size() + additional <= GUARANTEED_BATCHES * batch_bytes(self.limit);
        if is_needed && self.reserved() + additional <= self.limit {
            self.grow(reservation, additional);
            return Ok(());
        }
        self.fair.try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.fair.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}
