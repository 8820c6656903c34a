//! The leases that this agent holds, and how far the attempt under each has come.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use rowferry_proto::v1::{self, LeasePhase};
use rowferry_types::{Lease, Meter, Result, fault};
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::Agent;
use crate::steps::Findings;

/// The coordinator's own deadline should come first, since its message is the better one.
const GRACE: Duration = Duration::from_secs(5);

struct Attempt {
    phase: LeasePhase,
    outcome: Result<Findings>,
    meter: Meter,
    announced: bool,
    leave: Option<oneshot::Sender<()>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(crate) struct Attempts {
    by_lease: Mutex<BTreeMap<String, Attempt>>,
    changes: watch::Sender<()>,
}

impl Attempts {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Attempt>> {
        self.by_lease.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Has a report sent at once.
    pub(crate) fn announce(&self) {
        self.changes.send_replace(());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    pub(crate) fn report(&self) -> Vec<v1::LeaseReport> {
        let describe = |(lease, attempt): (&String, &Attempt)| {
            let Findings { position, plans, sample, gauge, names } =
                attempt.outcome.clone().unwrap_or_default();
            let tables =
                if attempt.phase == LeasePhase::Succeeded { attempt.meter.tables() } else { Vec::new() };
            v1::LeaseReport {
                lease: lease.clone(),
                phase: attempt.phase.into(),
                counts: Some(attempt.meter.counts().into()),
                error: attempt.outcome.as_ref().err().cloned().map(Into::into),
                position: position.map(Into::into),
                plans,
                tables: tables.into_iter().map(|(name, counts)| (name, counts.into())).collect(),
                notes: attempt.meter.notes(),
                gauge,
                names,
                sample,
                announced: attempt.announced,
            }
        };
        self.lock().iter().map(describe).collect()
    }

    pub(crate) fn note_announced(&self, lease: &Lease) {
        self.lock().entry(lease.to_string()).and_modify(|attempt| attempt.announced = true);
        self.announce();
    }

    pub(crate) fn any_is_prepared(&self) -> bool {
        self.lock().values().any(|attempt| attempt.leave.is_some() && attempt.phase == LeasePhase::Prepared)
    }

    pub(crate) fn give_leave(&self, lease: &str) {
        if let Some(leave) = self.lock().get_mut(lease).and_then(|attempt| attempt.leave.take()) {
            // The attempt may have failed while it waited.
            let _ = leave.send(());
        }
    }

    /// Stops the attempt, which rolls back whatever it has not committed.
    pub(crate) fn release(&self, lease: &str) {
        self.lock().remove(lease);
    }

    fn enter(&self, lease: &str, phase: LeasePhase, outcome: Result<Findings>) {
        if let Some(attempt) = self.lock().get_mut(lease) {
            (attempt.phase, attempt.outcome) = (phase, outcome);
        }
        self.changes.send_replace(());
    }
}

impl Agent {
    pub(crate) fn begin(self: &Arc<Self>, assignment: v1::Assignment) {
        let (lease, meter, (leave, given)) = (assignment.lease.clone(), Meter::default(), oneshot::channel());
        let run = lease.parse::<Lease>().map(|lease| lease.run.to_string()).unwrap_or_default();
        let span = tracing::info_span!("step", job = assignment.job, run, step = assignment.step);
        let attempt = Arc::clone(self).attempt(assignment, meter.clone(), given).instrument(span);
        // The lock is held across the spawn, so that the attempt cannot end before it is listed.
        self.attempts.lock().entry(lease).or_insert_with(|| {
            let task = AbortOnDropHandle::new(tokio::spawn(attempt));
            Attempt {
                phase: LeasePhase::Running,
                outcome: Ok(Findings::default()),
                meter,
                announced: false,
                leave: Some(leave),
                _task: task,
            }
        });
        self.attempts.changes.send_replace(());
    }

    async fn attempt(
        self: Arc<Self>,
        assignment: v1::Assignment,
        meter: Meter,
        given: oneshot::Receiver<()>,
    ) {
        // A continuous job has several attempts a second.
        let (lease, is_quiet) = (assignment.lease.clone(), assignment.patience.is_some());
        let timeout =
            assignment.timeout.and_then(|timeout| Duration::try_from(timeout).ok()).unwrap_or_default()
                + GRACE;
        let (agent, prepared) = (Arc::clone(&self), lease.clone());
        let leave = async move {
            agent.attempts.enter(&prepared, LeasePhase::Prepared, Ok(Findings::default()));
            given.await.map_err(|_| fault!(Cancelled, "the step was stopped"))
        };
        let work = async {
            let _slot = self.slots.acquire().await;
            if !is_quiet {
                tracing::info!("attempt started");
            }
            self.run_step(assignment, meter.clone(), leave.boxed()).await
        };
        let outcome = match tokio::time::timeout(timeout, AssertUnwindSafe(work).catch_unwind()).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(fault!(Internal, "the step crashed; please report this, with the agent's log")),
            Err(_) => Err(fault!(Timeout, "the step's time is up; raise its `timeout`")),
        };
        match &outcome {
            Ok(_) if is_quiet => {}
            Ok(_) => tracing::info!(rows = meter.counts().written, "attempt succeeded"),
            Err(fault) if fault.code == rowferry_types::Code::Cancelled => {
                tracing::info!("attempt stopped: {fault}")
            }
            Err(fault) => tracing::warn!(code = %fault.code, "attempt failed: {fault}"),
        }
        self.attempts.enter(
            &lease,
            if outcome.is_ok() { LeasePhase::Succeeded } else { LeasePhase::Failed },
            outcome,
        );
    }
}
