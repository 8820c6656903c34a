//! Keeps a step to its `rate`, and an agent to its `--rate`. A step sends or fetches several Parquet files (segments) at
//! once, and all of them share one limiter.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// A sender may make up for this much lost time, so that a late timer does not slow it further. A long pause earns it
/// no more than that.
const CATCH_UP: Duration = Duration::from_millis(20);

/// Holds a sender to all of its limits, of which it may have none.
#[derive(Clone)]
pub(crate) struct RateLimiter(Vec<Arc<Limit>>);

struct Limit {
    bytes_a_second: u64,
    /// The time by which all bytes so far may have been sent.
    free_at: Mutex<Instant>,
}

impl Limit {
    /// Reserves the time that `bytes` take, and returns when they may be sent.
    fn reserve(&self, bytes: usize, now: Instant) -> Instant {
        let duration = Duration::from_secs_f64(bytes as f64 / self.bytes_a_second as f64);
        let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        *free_at = now.checked_sub(CATCH_UP).unwrap_or(now).max(*free_at) + duration;
        *free_at
    }
}

impl RateLimiter {
    pub(crate) fn new(rate: Option<u64>) -> Self {
        Self(Vec::new()).and(rate)
    }

    /// Returns a limiter that shares this one's limits, and has `rate` as a further one of its own.
    pub(crate) fn and(&self, rate: Option<u64>) -> Self {
        let mut limits = self.0.clone();
        if let Some(bytes_a_second) = rate.filter(|rate| *rate > 0) {
            limits.push(Arc::new(Limit { bytes_a_second, free_at: Mutex::new(Instant::now()) }));
        }
        Self(limits)
    }

    /// The most bytes to send at once, which is what the rate allows in half a second.
    pub(crate) fn burst(&self) -> usize {
        let rate = self.0.iter().map(|limit| limit.bytes_a_second).min();
        rate.and_then(|rate| usize::try_from(rate.div_ceil(2)).ok()).unwrap_or(usize::MAX)
    }

    /// Reserves the time that `bytes` take, and returns when they may be sent. Without a limit, it returns `None`.
    fn reserve(&self, bytes: usize, now: Instant) -> Option<Instant> {
        self.0.iter().map(|limit| limit.reserve(bytes, now)).max()
    }

    /// Waits until `bytes` more may be sent.
    pub(crate) async fn admit(&self, bytes: usize) {
        let now = Instant::now();
        if let Some(time) = self.reserve(bytes, now).filter(|time| *time > now) {
            tokio::time::sleep_until(time).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_share_the_rate_and_a_pause_earns_nothing() {
        let limiter = RateLimiter::new(Some(1000));
        let start = *limiter.0[0].free_at.lock().unwrap();
        let seconds = Duration::from_secs;
        assert_eq!(limiter.reserve(1000, start), Some(start + seconds(1)));
        assert_eq!(limiter.clone().reserve(2000, start), Some(start + seconds(3)));
        assert_eq!(limiter.reserve(1020, start + seconds(60)), Some(start + seconds(61)));
        assert_eq!(RateLimiter::new(None).reserve(1000, start), None);
    }

    #[test]
    fn steps_share_the_rate_of_their_agent_and_keep_their_own() {
        let agent = RateLimiter::new(Some(1000));
        let slow_step = agent.and(Some(100));
        let start = Instant::now() + Duration::from_secs(1);
        let wait = |step: &RateLimiter| (step.reserve(1000, start).unwrap() + CATCH_UP - start).as_secs();
        assert_eq!([wait(&slow_step), wait(&agent.and(None)), wait(&agent.and(Some(5000)))], [10, 2, 3]);
    }
}
