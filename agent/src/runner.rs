//! Runs each attempt in a task of its own. This adds what every kind of step needs: a limit on how many run at once,
//! the timeout, the log lines, and the record of how the attempt has ended.
//!
//! A *lease* is the coordinator's grant for one attempt. A *commit permit* is its consent that the attempt may do what
//! cannot be undone. A *watch* is an attempt that only waits until a cursor or a journal has something new. Waiting
//! takes none of the agent's *step slots*, which limit how many steps run at once.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Code, Lease, Meter, Result, fault};
use rowferry_proto::v1::{self, LeasePhase, Purpose};
use tokio::sync::oneshot;
use tracing::Instrument;

use crate::host::Host;
use crate::output::StepOutput;
use crate::spool::{Outbox, Outcome};
use crate::{recent_log, steps};

/// This is added to a step's timeout. The coordinator's own deadline should come first, since its message is better.
const GRACE: Duration = Duration::from_secs(5);

/// Starts the attempt that the coordinator has assigned, unless the agent holds its lease already.
pub(crate) fn start(host: &Arc<Host>, assignment: v1::Assignment) {
    let lease = assignment.lease.clone();
    if assignment.purpose() == Purpose::Watch {
        if !host.is_draining.load(Ordering::Relaxed) {
            host.attempts.spawn_watch(lease, run_watch(Arc::clone(host), assignment));
        }
        return;
    }
    let meter = Meter::default();
    let (permit_sender, permit_receiver) = oneshot::channel();
    let run = lease.parse::<Lease>().map(|lease| lease.run.to_string()).unwrap_or_default();
    let span = tracing::info_span!("step", job = assignment.job, run, step = assignment.step);
    let task = run_attempt(Arc::clone(host), assignment, meter.clone(), permit_receiver).instrument(span);
    host.attempts.spawn(lease, meter, Some(permit_sender), task);
}

/// Resumes sending the rows that an earlier process has left on disk, in the spool. The coordinator releases the lease
/// if it no longer wants them.
pub(crate) fn resume_from_spool(host: &Arc<Host>, lease: Lease, outcome: Outcome) {
    let Some(spool) = &host.spool else { return };
    let meter = Meter::default();
    let store = host.work_tables(&lease, &meter, outcome.rate);
    let outbox = Outbox::new(spool, &lease, &meter, store, outcome.rate);
    let output = outbox.restore(outcome);
    tracing::info!(run = %lease.run, "going on with the rows in the spool");
    let task_host = Arc::clone(host);
    host.attempts.spawn(lease.to_string(), meter, None, async move {
        task_host.attempts.attach_outbox(&lease, &outbox);
        let result = match outbox.send().await {
            Ok(table_bytes) => Ok(StepOutput { table_bytes, ..output }),
            // Whatever has gone wrong, a new attempt can read the source again.
            Err(fault) => Err(fault
                .with_code(Code::Interrupted)
                .within("the agent restarted, and could not send its spool")),
        };
        task_host.attempts.end(&lease.to_string(), result);
    });
}

/// Runs a watch, and records its result. It logs nothing, since a failed watch leads to a run, which fails likewise.
async fn run_watch(host: Arc<Host>, assignment: v1::Assignment) {
    let lease = assignment.lease.clone();
    let result = supervise(time_limit(&assignment), steps::watch(&host, assignment)).await;
    host.attempts.end(&lease, result);
}

fn time_limit(assignment: &v1::Assignment) -> Duration {
    assignment.timeout.and_then(|timeout| Duration::try_from(timeout).ok()).unwrap_or_default() + GRACE
}

/// Runs an attempt's work. A timeout or a panic becomes its fault.
async fn supervise(timeout: Duration, work: impl Future<Output = Result<StepOutput>>) -> Result<StepOutput> {
    match tokio::time::timeout(timeout, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => {
            Err(fault!(Internal, "the step crashed").with_hint("please report this, with the agent's log"))
        }
        Err(_) => Err(fault!(Timeout, "the step's time is up")
            .with_hint(in_job_or_copy("raise its `timeout`", "run it as a job with a longer `timeout`"))),
    }
}

/// Waits for a free slot, runs the step, and records its result.
async fn run_attempt(
    host: Arc<Host>,
    assignment: v1::Assignment,
    meter: Meter,
    permit: oneshot::Receiver<()>,
) {
    let lease = assignment.lease.clone();
    // Only a continuous job sets `patience`. It has several attempts a second, which would flood the log.
    let is_quiet = assignment.patience.is_some();
    let subject = format!("attempt at step `{}` of job `{}`", assignment.step, assignment.job);
    let timeout = time_limit(&assignment);
    let kind = assignment.action.as_ref().and_then(|action| action.kind.as_ref());
    let is_load = matches!(kind, Some(v1::action::Kind::Load(_)));
    let permit = ask_for_permit(Arc::clone(&host), lease.clone(), is_load, permit).boxed();
    let parts = assignment.inputs.iter().flat_map(|input| &input.parts);
    let inputs = Vec::from_iter(parts.map(|part| part.work_table.clone()));
    let work = async {
        steps::await_changes(&host, &assignment).await?;
        let _slot = host.step_slots.acquire().await;
        if !is_quiet {
            tracing::info!("{subject} started");
            recent_log::note_attempt(&lease, &subject, "started");
        }
        steps::run(&host, assignment, meter.clone(), permit).await
    };
    let result = supervise(timeout, work).await;
    if let (Ok(_), Some(spool)) = (&result, &host.spool) {
        spool.inbox.forget(&inputs).await;
    }
    match &result {
        Ok(_) if is_quiet => {}
        Ok(_) => tracing::info!(rows = meter.counts().written, "{subject} succeeded"),
        Err(fault) if fault.code == Code::Cancelled => tracing::info!("{subject} stopped: {fault}"),
        Err(fault) => tracing::warn!(code = %fault.code, "{subject} failed: {fault}"),
    }
    match &result {
        Ok(_) if is_quiet => {}
        Ok(_) => recent_log::note_attempt(&lease, &subject, "succeeded"),
        Err(fault) => recent_log::note_failure(&lease, &subject, fault),
    }
    host.attempts.end(&lease, result);
}

/// Asks for the commit permit by reporting the attempt as prepared, and waits for the coordinator's answer.
async fn ask_for_permit(
    host: Arc<Host>,
    lease: String,
    is_load: bool,
    permit: oneshot::Receiver<()>,
) -> Result<()> {
    host.attempts.enter_phase(&lease, LeasePhase::Prepared);
    permit.await.map_err(|_| fault!(Cancelled, "the step was stopped"))?;
    if !is_load {
        // A transfer that reads a change log asks before it drops its replication slot, and has its rows still to read.
        host.attempts.enter_phase(&lease, LeasePhase::Running);
    }
    Ok(())
}
