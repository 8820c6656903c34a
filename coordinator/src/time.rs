//! Wall-clock time as the state stores it, the clock that tells it, and the pause between attempts.

use std::ops::Add;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);

/// The pause after a failure. It starts at one second, and doubles with each earlier failure.
pub(crate) fn back_off(earlier_failures: u32) -> Duration {
    Duration::from_secs(2u64.saturating_pow(earlier_failures)).min(LONGEST_BACK_OFF)
}

/// Tells the coordinator the time for its schedules, deadlines and expiries. The default is the system's clock.
#[derive(Clone, Default)]
pub struct Clock {
    /// The time that a test has set, which all clones share.
    manual: Option<Arc<AtomicI64>>,
}

impl Clock {
    pub(crate) fn now(&self) -> Timestamp {
        match &self.manual {
            Some(time) => Timestamp(time.load(Ordering::SeqCst)),
            None => Timestamp(chrono::Utc::now().timestamp_millis()),
        }
    }

    /// Makes a clock that stands still until it is [advanced](Self::advance).
    #[cfg(test)]
    pub(crate) fn stopped_at(time: Timestamp) -> Self {
        Self { manual: Some(Arc::new(AtomicI64::new(time.0))) }
    }

    #[cfg(test)]
    pub(crate) fn set_back(&self, length: Duration) {
        self.manual.as_ref().unwrap().store(self.now().minus(length).0, Ordering::SeqCst);
    }

    #[cfg(test)]
    pub(crate) fn advance(&self, length: Duration) {
        self.manual.as_ref().unwrap().store((self.now() + length).0, Ordering::SeqCst);
    }
}

/// A time, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Timestamp(pub i64);

impl Timestamp {
    pub(crate) fn minus(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(length.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    /// The time that has passed since `earlier`, or zero if that is in fact later.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self(self.0.saturating_add(length.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl From<Timestamp> for prost_types::Timestamp {
    fn from(time: Timestamp) -> Self {
        Self {
            seconds: time.0.div_euclid(1000),
            nanos: (time.0.rem_euclid(1000) * 1_000_000).try_into().unwrap_or(0),
        }
    }
}

impl From<Timestamp> for chrono::DateTime<chrono::Utc> {
    fn from(time: Timestamp) -> Self {
        Self::from_timestamp_millis(time.0).unwrap_or_default()
    }
}

impl From<std::time::SystemTime> for Timestamp {
    fn from(time: std::time::SystemTime) -> Self {
        Self(chrono::DateTime::<chrono::Utc>::from(time).timestamp_millis())
    }
}
