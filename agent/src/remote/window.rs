//! Fits the bytes in flight to the link, in one direction. That is the *window*.
//!
//! TCP alone would fill the queue in front of a slow link, and every report and order would wait in it. So the window is
//! what the link has lately delivered in two round trips and half a second. That keeps the link busy, and lets the
//! window more than double with each round trip while the link has room to spare.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until};

use crate::wire::LARGEST_PIECE;

const SMALLEST_PIECE: usize = 4 << 10;
const FIRST_WINDOW: usize = 16 << 10;
const LARGEST_WINDOW: usize = 4 << 20;
/// A window has about this many pieces, so that answers come often.
const PIECES_IN_WINDOW: usize = 8;
/// This covers the time for which either end may be busy.
const SLACK: Duration = Duration::from_millis(500);
/// A gap between two pieces that is shorter than this is not worth a timer.
const SHORTEST_GAP: Duration = Duration::from_millis(5);
/// After a pause of this length, the link may be another than it was.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Window {
    /// The time from which the next piece may leave. Callers hold this lock while they wait, so they keep their order.
    next_departure: Mutex<Instant>,
    estimate: watch::Sender<Estimate>,
}

impl Window {
    /// Starts with a first estimate of the link's round trip.
    pub(super) fn new(round_trip: Duration) -> Arc<Self> {
        let estimate = watch::Sender::new(Estimate::new(round_trip, Instant::now()));
        Arc::new(Self { next_departure: Mutex::new(Instant::now()), estimate })
    }

    /// How large the next piece should be.
    pub(super) fn piece_size(&self) -> usize {
        self.estimate.send_modify(|estimate| estimate.forget_if_stale(Instant::now()));
        self.estimate.borrow().piece_size()
    }

    /// Waits until there is room for one more piece.
    pub(super) async fn admit(self: &Arc<Self>, size: usize) -> InFlight {
        let mut next_departure = self.next_departure.lock().await;
        if *next_departure > Instant::now() + SHORTEST_GAP {
            sleep_until(*next_departure).await;
        }
        drop(self.estimate.subscribe().wait_for(Estimate::has_room).await);
        let now = Instant::now();
        *next_departure = now + self.estimate.borrow().gap_after(size);
        let mut piece = Piece { size, sent_at: now, delivered_before: 0, is_alone: false };
        self.estimate.send_modify(|estimate| piece = estimate.send(size, now));
        InFlight { window: Arc::clone(self), piece }
    }
}

/// A piece on its way. Dropping this frees its room.
pub(super) struct InFlight {
    window: Arc<Window>,
    piece: Piece,
}

impl InFlight {
    pub(super) fn has_arrived(self) {
        self.window.estimate.send_modify(|estimate| estimate.note_arrival(self.piece, Instant::now()));
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.window.estimate.send_modify(|estimate| estimate.in_flight -= self.piece.size);
    }
}

#[derive(Clone, Copy)]
struct Piece {
    size: usize,
    sent_at: Instant,
    /// The bytes that had arrived when this piece was sent.
    delivered_before: u64,
    /// The window had room for this piece only. So any delay that it meets is not of this agent's making.
    is_alone: bool,
}

/// What is known about the link.
struct Estimate {
    window: usize,
    in_flight: usize,
    delivered: u64,
    /// The time until an answer when no other piece is in the way.
    round_trip: Duration,
    last_arrival: Instant,
}

impl Estimate {
    fn new(round_trip: Duration, now: Instant) -> Self {
        Self { window: FIRST_WINDOW, in_flight: 0, delivered: 0, round_trip, last_arrival: now }
    }

    fn has_room(&self) -> bool {
        self.in_flight < self.window
    }

    /// Spreads a window's pieces over half a round trip. Pieces that leave together share a TLS record, and are answered
    /// together. The link would then stand idle between one window and the next.
    fn gap_after(&self, size: usize) -> Duration {
        self.round_trip.mul_f64(size.min(self.window) as f64 / (2 * self.window) as f64)
    }

    fn forget_if_stale(&mut self, now: Instant) {
        if self.in_flight == 0 && now - self.last_arrival > LONGEST_PAUSE {
            self.window = self.window.min(FIRST_WINDOW);
        }
    }

    fn piece_size(&self) -> usize {
        (self.window / PIECES_IN_WINDOW).clamp(SMALLEST_PIECE, LARGEST_PIECE)
    }

    fn send(&mut self, size: usize, now: Instant) -> Piece {
        let is_alone = self.in_flight == 0 && self.window <= SMALLEST_PIECE;
        self.in_flight += size;
        Piece { size, sent_at: now, delivered_before: self.delivered, is_alone }
    }

    /// When others fill the link's queue, the window shrinks until a piece travels alone. Its delay then counts as the
    /// round trip, and the window grows again. So a busy link slows the agent down, but does not starve it.
    fn note_arrival(&mut self, piece: Piece, now: Instant) {
        let delay = (now - piece.sent_at).max(Duration::from_micros(1));
        self.round_trip = if piece.is_alone { delay } else { self.round_trip.min(delay) };
        self.delivered += piece.size as u64;
        self.last_arrival = now;
        let delivered_meanwhile = u128::from(self.delivered - piece.delivered_before);
        let window = delivered_meanwhile * (2 * self.round_trip + SLACK).as_micros() / delay.as_micros();
        self.window = usize::try_from(window).unwrap_or(usize::MAX).clamp(SMALLEST_PIECE, LARGEST_WINDOW);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Sends for two minutes through a queue without a limit. After the first of them, others' traffic adds
    /// `foreign_delay`. Returns the share of the link's rate that the last half minute has used, and its longest wait
    /// in the queue.
    fn simulate(bytes_a_second: u32, round_trip: Duration, foreign_delay: Duration) -> (f64, Duration) {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut estimate = Estimate::new(round_trip, start);
        let mut answers = VecDeque::new();
        let mut now = start;
        let mut link_free_at = start;
        let mut busy = Duration::ZERO;
        let mut longest_wait = Duration::ZERO;
        while now < after(120) {
            while estimate.has_room() {
                let piece = estimate.send(estimate.piece_size(), now);
                let on_wire = Duration::from_secs(piece.size as u64) / bytes_a_second;
                if now > after(90) {
                    busy += on_wire;
                    longest_wait = longest_wait.max(link_free_at - now);
                }
                link_free_at = link_free_at.max(now) + on_wire;
                let further = if now > after(60) { foreign_delay } else { Duration::ZERO };
                answers.push_back((link_free_at + round_trip + further, piece));
            }
            let (at, piece) = answers.pop_front().unwrap();
            now = at;
            estimate.note_arrival(piece, now);
            estimate.in_flight -= piece.size;
        }
        (busy.as_secs_f64() / 30.0, longest_wait)
    }

    #[test]
    fn any_link_is_kept_busy_and_its_queue_short() {
        for (bytes_a_second, milliseconds) in [(8_000, 600), (32_000, 600), (250_000, 600), (12_500_000, 40)]
        {
            let (share, wait) = simulate(bytes_a_second, Duration::from_millis(milliseconds), Duration::ZERO);
            assert!(share > 0.95, "{bytes_a_second}: {share}");
            assert!(wait < Duration::from_millis(2600), "{bytes_a_second}: {wait:?}");
        }
    }

    #[test]
    fn the_traffic_of_others_does_not_starve_the_agent() {
        let (share, _) = simulate(32_000, Duration::from_millis(600), Duration::from_secs(3));
        assert!(share > 0.5, "{share}");
    }
}
