//! The leases that this agent holds, and how far the attempt under each has come. A *lease* is the coordinator's grant
//! for one attempt at a step. A *commit permit* is its consent that the attempt may do what cannot be undone.
//!
//! An attempt stays listed after it has ended, and is reported again until the coordinator releases its lease. So a
//! lost report costs nothing. A *watch* is an attempt that only waits for something new, and does not count as work.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rowferry_core::{Lease, Meter, Result};
use rowferry_proto::v1::{self, LeasePhase};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::output::StepOutput;
use crate::spool::Outbox;

struct HeldLease {
    is_watch: bool,
    /// When the watch was last sure that there is nothing new.
    quiet_at: Option<Instant>,
    /// How soon the coordinator wants to hear of that.
    report_quiet_after: Option<Duration>,
    started: Instant,
    phase: LeasePhase,
    /// This is an empty output until the attempt has ended.
    result: Result<StepOutput>,
    meter: Meter,
    /// The attempt's work table has been announced, so that a pipelined load can read it while it is still being
    /// written.
    is_announced: bool,
    outbox: Option<Arc<Outbox>>,
    /// Hands the commit permit to the attempt. It is `None` once that has happened.
    permit: Option<oneshot::Sender<()>>,
    /// Dropping this stops the attempt.
    _task: AbortOnDropHandle<()>,
}

/// A lease's report, with what decides how soon it is sent.
pub(crate) struct LeaseStatus {
    pub report: v1::LeaseReport,
    pub is_watch: bool,
    pub report_quiet_after: Option<Duration>,
    pub started: Instant,
    pub awaits_permit: bool,
}

#[derive(Default)]
pub(crate) struct Attempts {
    by_lease: Mutex<BTreeMap<String, HeldLease>>,
    /// Signals that a report should be sent now.
    changes: watch::Sender<()>,
    /// The number of leases that are not watches. It has a channel of its own, because a release changes it and calls
    /// for no report.
    count: watch::Sender<usize>,
}

impl Attempts {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, HeldLease>> {
        self.by_lease.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a receiver that wakes whenever a report should be sent.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn request_report(&self) {
        self.changes.send_replace(());
    }

    /// Whether the agent holds no lease other than watches.
    pub(crate) fn is_empty(&self) -> bool {
        *self.count.borrow() == 0
    }

    /// The leases are counted under the channel's lock, so that an older count cannot overwrite a newer one.
    fn update_count(&self) {
        self.count.send_if_modified(|count| {
            let present = self.lock().values().filter(|held| !held.is_watch).count();
            std::mem::replace(count, present) != present
        });
    }

    pub(crate) async fn until_empty(&self) {
        let mut count = self.count.subscribe();
        drop(count.wait_for(|count| *count == 0).await);
    }

    /// Calls `rest` when there has been no lease for `quiet`, and now and then while that lasts.
    pub(crate) async fn when_idle(&self, quiet: Duration, rest: impl Fn()) -> Infallible {
        let mut count = self.count.subscribe();
        loop {
            drop(count.wait_for(|count| *count == 0).await);
            if tokio::time::timeout(quiet, count.changed()).await.is_err() {
                rest();
                // Watching, dialling again and renewing a certificate are work too, but do not change the count.
                let _ = tokio::time::timeout(quiet * 20, count.changed()).await;
            }
        }
    }

    pub(crate) fn leases(&self) -> Vec<String> {
        self.lock().keys().cloned().collect()
    }

    /// Describes every held lease for the next report to the coordinator.
    pub(crate) fn statuses(&self) -> Vec<LeaseStatus> {
        let status = |(lease, held): (&String, &HeldLease)| LeaseStatus {
            report: held.report(lease),
            is_watch: held.is_watch,
            report_quiet_after: held.report_quiet_after,
            started: held.started,
            awaits_permit: held.awaits_permit(),
        };
        self.lock().iter().map(status).collect()
    }

    pub(crate) fn note_announced(&self, lease: &Lease) {
        if let Some(held) = self.lock().get_mut(&lease.to_string()) {
            held.is_announced = true;
        }
        self.request_report();
    }

    /// Notes that a watch is sure that there is nothing new. That is reported by itself once the last report is older
    /// than `report_after`.
    pub(crate) fn note_quiet(&self, lease: &Lease, report_after: Duration) {
        if let Some(held) = self.lock().get_mut(&lease.to_string()) {
            held.quiet_at = Some(Instant::now());
            held.report_quiet_after = Some(report_after);
        }
        self.request_report();
    }

    /// Keeps an attempt's outbox, which is its folder of unsent rows on disk, until the lease is released.
    pub(crate) fn attach_outbox(&self, lease: &Lease, outbox: &Arc<Outbox>) {
        if let Some(held) = self.lock().get_mut(&lease.to_string()) {
            held.outbox = Some(Arc::clone(outbox));
        }
    }

    /// Whether some attempt has asked for its commit permit, and has not been given it yet.
    pub(crate) fn any_awaits_permit(&self) -> bool {
        self.lock().values().any(HeldLease::awaits_permit)
    }

    pub(crate) fn grant_permit(&self, lease: &str) {
        if let Some(permit) = self.lock().get_mut(lease).and_then(|held| held.permit.take()) {
            // The attempt may have failed while it waited.
            let _ = permit.send(());
        }
    }

    /// Forgets a lease and stops its attempt, which rolls back whatever it has not committed.
    pub(crate) fn release(&self, lease: &str) {
        let held = self.lock().remove(lease);
        if let Some(outbox) = held.and_then(|held| held.outbox) {
            outbox.release();
        }
        self.update_count();
    }

    /// Lists a lease and starts `work` for it. Nothing is started if the lease is listed already.
    pub(crate) fn spawn(
        &self,
        lease: String,
        meter: Meter,
        permit: Option<oneshot::Sender<()>>,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        // The lock is held across the spawn, so that the attempt cannot end before it is listed.
        self.lock().entry(lease).or_insert_with(|| HeldLease { meter, permit, ..HeldLease::spawn(work) });
        self.update_count();
        self.request_report();
    }

    /// Does what [`Self::spawn`] does for a watch, whose start calls for no report.
    pub(crate) fn spawn_watch(&self, lease: String, work: impl Future<Output = ()> + Send + 'static) {
        self.lock().entry(lease).or_insert_with(|| HeldLease { is_watch: true, ..HeldLease::spawn(work) });
    }

    /// Stops all watches, and forgets their leases.
    pub(crate) fn forget_watches(&self) {
        self.lock().retain(|_, held| !held.is_watch);
    }

    /// Reports that an attempt which is still under way has come to another phase.
    pub(crate) fn enter_phase(&self, lease: &str, phase: LeasePhase) {
        self.set_state(lease, phase, Ok(StepOutput::default()));
    }

    pub(crate) fn end(&self, lease: &str, result: Result<StepOutput>) {
        let phase = if result.is_ok() { LeasePhase::Succeeded } else { LeasePhase::Failed };
        self.set_state(lease, phase, result);
    }

    fn set_state(&self, lease: &str, phase: LeasePhase, result: Result<StepOutput>) {
        if let Some(held) = self.lock().get_mut(lease) {
            held.phase = phase;
            held.result = result;
        }
        self.request_report();
    }
}

impl HeldLease {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self {
            is_watch: false,
            quiet_at: None,
            report_quiet_after: None,
            started: Instant::now(),
            phase: LeasePhase::Running,
            result: Ok(StepOutput::default()),
            meter: Meter::default(),
            is_announced: false,
            outbox: None,
            permit: None,
            _task: AbortOnDropHandle::new(tokio::spawn(work)),
        }
    }

    fn awaits_permit(&self) -> bool {
        self.permit.is_some() && self.phase == LeasePhase::Prepared
    }

    /// Describes this attempt. The counts of single tables are included only once it has succeeded.
    fn report(&self, lease: &str) -> v1::LeaseReport {
        let StepOutput {
            position,
            plans,
            sample,
            gauge,
            names,
            digest,
            table_bytes,
            comparisons,
            batch_kind,
            has_several_shapes,
            ..
        } = self.result.clone().unwrap_or_default();
        let mut tables = if self.phase == LeasePhase::Succeeded { self.meter.tables() } else { Vec::new() };
        // The link counts its bytes for the whole step, so each table takes its share from that count.
        let mut bytes_left = self.meter.counts().wire_bytes;
        for (name, counts) in &mut tables {
            counts.wire_bytes = table_bytes.get(name).copied().unwrap_or(0).min(bytes_left);
            bytes_left -= counts.wire_bytes;
        }
        v1::LeaseReport {
            lease: lease.into(),
            phase: self.phase.into(),
            counts: Some(self.meter.counts().into()),
            error: self.result.as_ref().err().cloned().map(Into::into),
            position: position.map(Into::into),
            plans,
            tables: tables.into_iter().map(|(name, counts)| (name, counts.into())).collect(),
            notes: self.meter.notes(),
            gauge,
            names,
            sample,
            announced: self.is_announced,
            digest,
            comparisons,
            batch_kind: batch_kind.into(),
            has_several_shapes,
            quiet_ago: self.quiet_at.and_then(|time| time.elapsed().try_into().ok()),
            bytes_left: self.meter.bytes_left_for_link(),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::pending;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test]
    async fn the_last_release_ends_a_wait_at_once_and_calls_for_no_report() {
        let attempts = Attempts::default();
        for lease in ["first", "second"] {
            attempts.spawn(lease.into(), Meter::default(), None, pending());
        }
        let changes = attempts.changes();
        let mut wait = Box::pin(attempts.until_empty());
        attempts.release("first");
        assert!(wait.as_mut().now_or_never().is_none());
        attempts.release("second");
        assert!(wait.now_or_never().is_some());
        assert!(!changes.has_changed().unwrap());
    }

    #[tokio::test]
    async fn an_agent_rests_only_after_a_quiet_time_without_steps() {
        const QUIET: Duration = Duration::from_millis(15);
        let attempts = Attempts::default();
        let (rests, mut last_rest) = watch::channel(Instant::now());
        let rest = || {
            assert!(attempts.is_empty());
            rests.send_replace(Instant::now());
        };
        let story = async {
            // This step comes while the first quiet time runs.
            sleep(QUIET / 3).await;
            attempts.spawn("lease".into(), Meter::default(), None, pending());
            sleep(QUIET * 4).await;
            let released = Instant::now();
            attempts.release("lease");
            last_rest.mark_unchanged();
            for _ in 0..2 {
                last_rest.changed().await.unwrap();
                assert!(*last_rest.borrow() >= released + QUIET);
            }
        };
        tokio::select! {
            never = attempts.when_idle(QUIET, rest) => match never {},
            () = story => {}
        }
    }
}
