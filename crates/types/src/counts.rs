//! What a step has done so far: the numbers of a receipt.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub read: u64,
    pub written: u64,
    pub skipped: u64,
    pub rejected: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub unchanged: u64,
    pub unmatched: u64,
    /// Segment bytes that crossed the link, repeats included.
    pub wire_bytes: u64,
    /// The size in memory of the rows read.
    pub bytes: u64,
    /// How many rows the step expects to read, or 0 if it cannot tell.
    pub expected: u64,
}

impl Counts {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        macro_rules! sums {
            ($($field:ident)+) => { Self { $($field: self.$field.saturating_add(other.$field)),+ } };
        }
        sums!(read written skipped rejected inserted updated deleted unchanged unmatched wire_bytes bytes expected)
    }
}

/// Counts that the stages of a step update, once per batch, while the agent reports them.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Counts>>);

impl Meter {
    pub fn update(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn counts(&self) -> Counts {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
