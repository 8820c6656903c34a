//! How fast a running attempt gets on, as its reports show. None of this is stored.

use std::time::Duration;

use rowferry_core::Counts;

use crate::time::Timestamp;

/// The rate is an average over about this long.
const AVERAGED_OVER: Duration = Duration::from_secs(10);
/// A rate is given only after this long, since the first bytes leave faster than they arrive.
const SHORTEST_SAMPLE: Duration = Duration::from_secs(2);
/// An attempt counts as stalled when none of its counts has moved for this long.
const STALLED_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pace {
    pub(super) attempt: u32,
    counts: Counts,
    /// When any count last changed.
    moved_at: Timestamp,
    /// When bytes last crossed the link, or when there last were none to cross it.
    crossed_at: Timestamp,
    /// The time that `bytes_per_second` is an average over.
    sampled: Duration,
    bytes_per_second: u64,
    bytes_left: u64,
}

impl Pace {
    pub(super) fn new(attempt: u32, counts: Counts, now: Timestamp) -> Self {
        Self {
            attempt,
            counts,
            moved_at: now,
            crossed_at: now,
            sampled: Duration::ZERO,
            bytes_per_second: 0,
            bytes_left: 0,
        }
    }

    /// Takes in a report, which says that `bytes_left` are known to have the link still before them.
    pub(super) fn note(&mut self, counts: Counts, bytes_left: u64, now: Timestamp) {
        let crossed = counts.wire_bytes.saturating_sub(self.counts.wire_bytes);
        if self.bytes_left == 0 && self.sampled.is_zero() {
            self.crossed_at = now;
        } else if crossed > 0 {
            let span = self.sampled + now.since(self.crossed_at);
            let earlier = u128::from(self.bytes_per_second) * self.sampled.as_millis();
            let rate = (earlier + u128::from(crossed) * 1000) / span.as_millis().max(1);
            self.bytes_per_second = rate.try_into().unwrap_or(u64::MAX);
            self.sampled = span.clamp(Duration::from_millis(1), AVERAGED_OVER);
            self.crossed_at = now;
        }
        if counts != self.counts {
            self.moved_at = now;
        }
        self.counts = counts;
        self.bytes_left = bytes_left;
    }

    /// The link's rate, while bytes are crossing it.
    pub(crate) fn bytes_per_second(&self, now: Timestamp) -> Option<u64> {
        let is_crossing = self.bytes_left > 0 && now.since(self.crossed_at) < STALLED_AFTER;
        (is_crossing && self.sampled >= SHORTEST_SAMPLE).then_some(self.bytes_per_second)
    }

    /// How long the link will take for the rest. If the step `sends_rows`, those that it has yet to read count too.
    pub(crate) fn seconds_left(&self, sends_rows: bool, now: Timestamp) -> Option<u64> {
        let Counts { read, expected, delivered_bytes, .. } = self.counts;
        let mut bytes = u128::from(self.bytes_left);
        if sends_rows && read > 0 {
            let bytes_so_far = bytes + u128::from(delivered_bytes);
            bytes += bytes_so_far.saturating_mul(expected.saturating_sub(read).into()) / u128::from(read);
        }
        bytes.div_ceil(self.bytes_per_second(now)?.max(1).into()).try_into().ok()
    }

    pub(crate) fn stalled_for(&self, now: Timestamp) -> Option<Duration> {
        Some(now.since(self.moved_at)).filter(|time| *time >= STALLED_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_link_shows_its_rate_and_the_time_left_until_it_stalls() {
        let at = |seconds: i64| Timestamp(seconds * 1000);
        let sent = |wire_bytes| Counts { read: 100, expected: 200, wire_bytes, ..Counts::default() };
        // Reading the source takes the first minute, which says nothing about the link.
        let mut pace = Pace::new(1, sent(0), at(0));
        pace.note(sent(0), 100_000, at(60));
        assert_eq!(pace.bytes_per_second(at(60)), None);
        pace.note(sent(16_000), 84_000, at(62));
        pace.note(sent(20_000), 80_000, at(62));
        pace.note(sent(32_000), 68_000, at(64));
        assert_eq!(pace.bytes_per_second(at(65)), Some(8000));
        assert_eq!([false, true].map(|sends| pace.seconds_left(sends, at(65))), [Some(9), Some(17)]);
        assert_eq!(pace.stalled_for(at(65)), None);

        pace.note(sent(32_000), 68_000, at(84));
        assert_eq!(pace.stalled_for(at(90)), Some(Duration::from_secs(26)));
        assert_eq!(pace.seconds_left(false, at(90)), None);
    }
}
