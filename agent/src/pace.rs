//! A step's `rate`, shared by all its segments in flight.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct Pace {
    /// Bytes a second.
    rate: Option<u64>,
    /// When the bytes so far will have had their time.
    free_at: Arc<Mutex<Instant>>,
}

impl Pace {
    pub(crate) fn new(rate: Option<u64>) -> Self {
        Self { rate: rate.filter(|rate| *rate > 0), free_at: Arc::new(Mutex::new(Instant::now())) }
    }

    /// The most bytes to send at once: a tenth of a second's.
    pub(crate) fn burst(&self) -> usize {
        self.rate.and_then(|rate| usize::try_from(rate.div_ceil(10)).ok()).unwrap_or(usize::MAX)
    }

    fn book(&self, bytes: usize, now: Instant) -> Option<Instant> {
        let (length, mut free_at) = (
            Duration::from_secs_f64(bytes as f64 / self.rate? as f64),
            self.free_at.lock().unwrap_or_else(PoisonError::into_inner),
        );
        // A timer that was late does not slow it further, and a long pause earns nothing.
        *free_at = now.checked_sub(Duration::from_millis(20)).unwrap_or(now).max(*free_at) + length;
        Some(*free_at)
    }

    pub(crate) async fn admit(&self, bytes: usize) {
        if let Some(time) = self.book(bytes, Instant::now()) {
            tokio::time::sleep_until(time).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_share_the_rate_and_a_pause_earns_nothing() {
        let pace = Pace::new(Some(1000));
        let (start, seconds) = (*pace.free_at.lock().unwrap(), Duration::from_secs);
        assert_eq!(pace.book(1000, start), Some(start + seconds(1)));
        assert_eq!(pace.clone().book(2000, start), Some(start + seconds(3)));
        assert_eq!(pace.book(1020, start + seconds(60)), Some(start + seconds(61)));
        assert_eq!(Pace::new(None).book(1000, start), None);
    }
}
