//! A transfer with `cursor: journal`, which reads changes from a database's log (CDC). This file also looks after
//! what the journal keeps on its source, such as a replication slot.
//!
//! The *position* is how far the log has been read. The source's *history is lost*, which is also called a *gap*, if
//! its log no longer continues from there. Dropping a slot cannot be undone, so it needs the coordinator's *commit
//! permit*.

use std::sync::Arc;

use rowferry_connector::change_log::{ChangeBatch, ChangeLog, LogRequest, LogUsage};
use rowferry_core::{Fault, JournalState, Meter, Position, Result, failpoint};
use rowferry_job::{OnGap, Transfer};
use rowferry_proto::v1::{self, BatchKind, Purpose};

use super::context::Attempt;
use super::script::StepScript;
use super::transfer::read_tables;
use crate::open_log::OpenLog;
use crate::output::StepOutput;
use crate::parked_logs::Claim;

/// An open change log, and the batch of changes that it has just given.
type LogWithBatch = (Box<dyn ChangeLog>, Box<dyn ChangeBatch>);

/// Reads the next batch of changes, or does the housekeeping on the source that the attempt's purpose names.
pub(super) async fn run(attempt: &Attempt, transfer: &Transfer) -> Result<StepOutput> {
    let position = attempt.position()?;
    match attempt.purpose() {
        // The journal is being reset or removed, so the source need keep nothing for it.
        Purpose::Forget => {
            let (_claim, parked) = claim_journal(attempt).await;
            drop(parked);
            open_log(attempt, transfer).await?.forget(attempt.commit_permit()).await?;
            Ok(StepOutput::default())
        }
        // The coordinator has stored the position, so the source may drop its log up to there.
        Purpose::Release => {
            let (_claim, parked) = claim_journal(attempt).await;
            drop(parked);
            let mut log = open_log(attempt, transfer).await?;
            failpoint("journal.releasing");
            log.release(&position).await?;
            failpoint("journal.released");
            Ok(StepOutput::default())
        }
        // Measuring does not read the log, so it leaves a continuous job's reader alone.
        Purpose::Gauge => {
            let mut log = open_log(attempt, transfer).await?;
            let LogUsage { retained, lag } = log.usage(position.value.as_deref()).await?;
            let gauge = v1::LogGauge { retained_bytes: retained, lag_bytes: lag };
            Ok(StepOutput { gauge: Some(gauge), ..StepOutput::default() })
        }
        _ => read_changes(attempt, transfer, &position).await,
    }
}

/// Whether the changes that are still to be loaded would spoil a target that `verify` has repaired. They can if a row
/// changes its key and the log omits one of its large values, which a load must then copy from the target's old row.
/// `has_backlog` says that changes which were read earlier still wait for the load.
pub(super) async fn forbids_repair(
    attempt: &Attempt,
    transfer: &Transfer,
    has_backlog: bool,
) -> Result<bool> {
    let position = attempt.position()?;
    // The next run that succeeds will take a snapshot.
    if position.value.is_none() || position.stopped.is_some() {
        return Ok(false);
    }
    match open_log(attempt, transfer).await?.next(&position, false, &Meter::default()).await {
        Ok(batch) => Ok(batch.may_move_omitted_values(has_backlog)),
        Err(fault) if fault.is_history_lost() => Ok(false),
        Err(fault) => Err(fault),
    }
}

/// Whether the attempt must leave the source as it is. Forgetting a journal changes the source, and a watch reads the
/// journal's own log, even if the assignment is marked as a dry run.
fn is_dry_run(attempt: &Attempt) -> bool {
    attempt.assignment.trial && !matches!(attempt.purpose(), Purpose::Forget | Purpose::Watch)
}

/// Makes this attempt the journal's only reader on this agent, and takes out the log that a continuous job has left
/// open. Dropping that log closes it. A dry run disturbs no other reader, and gets neither.
async fn claim_journal(attempt: &Attempt) -> (Option<Claim>, Option<OpenLog>) {
    if is_dry_run(attempt) {
        return (None, None);
    }
    let mut claim = attempt.host.parked_logs.claim(&attempt.assignment.journal).await;
    let parked = claim.parked.log.take();
    (Some(claim), parked)
}

/// Connects to the source's log.
pub(super) async fn open_log(attempt: &Attempt, transfer: &Transfer) -> Result<Box<dyn ChangeLog>> {
    let name = &attempt.assignment.journal;
    let is_dry_run = is_dry_run(attempt);
    let connection = attempt.connections.get(&transfer.connection)?;
    let request = LogRequest { transfer: transfer.clone(), name: name.clone(), is_dry_run };
    connection.change_log(request, attempt.scratch_folder()).await
}

/// Writes the next batch of changes to a work table, and reports the position after it.
async fn read_changes(attempt: &Attempt, transfer: &Transfer, position: &Position) -> Result<StepOutput> {
    let script = StepScript::prepare(attempt).await?;
    let (claim, parked) = claim_journal(attempt).await;
    let (mut log, batch) = match next_batch(attempt, transfer, position, parked).await {
        Err(gap) if gap.is_history_lost() && transfer.on_gap == OnGap::Reload => {
            reload_after_gap(attempt, transfer, position, &gap).await?
        }
        result => result?,
    };
    let move_past_batch = batch.position_mover();
    let has_snapshot = batch.has_snapshot();
    let mut output = read_tables(attempt, Arc::<dyn ChangeBatch>::from(batch), transfer, script).await?;
    if has_snapshot {
        output.batch_kind = BatchKind::Unspecified;
    }
    if let Some(position) = &mut output.position
        && !is_dry_run(attempt)
    {
        move_past_batch(position);
        position.stopped = None;
        failpoint("journal.keeping");
        // The batch is stored, so the source must now keep its log from the first snapshot on.
        log.keep().await?;
        failpoint("journal.kept");
    }
    // After a reload of the connections, the log may be connected with settings that no longer hold.
    if let Some(mut claim) = claim
        && attempt.is_continuous()
        && !attempt.has_old_connections()
    {
        claim.parked.log = Some(OpenLog::new(log, transfer, &attempt.connections));
    }
    Ok(output)
}

/// Reads the batch after `position`, from the `parked` log if that suits. Without a position, it first removes what an
/// earlier journal of this name has left. It fails if the position is stopped by a lost history.
async fn next_batch(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    parked: Option<OpenLog>,
) -> Result<LogWithBatch> {
    if let Some(cause) = &position.stopped {
        return Err(Fault::history_lost(cause, None));
    }
    let suits = |log: &OpenLog| {
        attempt.purpose() == Purpose::Run && log.suits(transfer, &attempt.connections, position)
    };
    let kept_open = match parked.filter(suits) {
        Some(parked) => parked.into_log().await?,
        None => None,
    };
    let mut log = match kept_open {
        Some(log) => log,
        None => open_log(attempt, transfer).await?,
    };
    if position.value.is_none() && !is_dry_run(attempt) {
        log.start_anew(attempt.commit_permit()).await?;
    }
    let batch = log.next(position, attempt.is_continuous(), &attempt.whole.meter).await?;
    Ok((log, batch))
}

/// Takes a first snapshot again, after a `gap` in the source's history. The changes' sequence numbers continue from the
/// old position.
async fn reload_after_gap(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    gap: &Fault,
) -> Result<LogWithBatch> {
    let meter = &attempt.whole.meter;
    let cause = gap.reset.as_ref().and_then(|advice| advice.lost_history.as_deref()).unwrap_or_default();
    meter.note(format!("{cause}, so every table is read again, as `on_gap: reload` asks"));
    let mut log = open_log(attempt, transfer).await?;
    if !is_dry_run(attempt) {
        log.forget(attempt.commit_permit()).await?;
    }
    let sequence = position.journal.as_ref().map_or(0, |state| state.sequence);
    let state = JournalState { sequence, ..JournalState::default() };
    let start = Position { journal: Some(Box::new(state)), ..Position::default() };
    let batch = log.next(&start, false, meter).await?;
    Ok((log, batch))
}
