//! A watch waits until a cursor or a journal has something new, so that a continuous job makes no run before then.
//! It stores nothing.
//!
//! A watch says that there is nothing only if it is sure. Whenever it cannot tell, that counts as news, since a run
//! that finds nothing does no harm. A *journal* is a transfer that reads changes from a database's log (CDC), and a
//! *position* is how far a transfer has read.

use std::time::Duration;

use rowferry_connector::change_log::Outlook;
use rowferry_core::{Position, Result};
use rowferry_job::{Action, Origin, Transfer};
use rowferry_proto::v1::BatchKind;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::context::Attempt;
use super::transfer::{CursorPoller, Finding};
use super::{diff, journal, last_batch, patience};
use crate::open_log::OpenLog;
use crate::output::StepOutput;
use crate::parked_logs::Parked;

/// A journal that has just had a change looks at its log this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// A cursor is polled this often, and so is a journal that has long had nothing.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// A journal that has passed over the changes of other tables reports its position after this many of the link's
/// keep-alive intervals, and at the latest after the time below. The source keeps its log until then, but a position
/// can have many kilobytes.
const KEEP_ALIVES_FOR_POSITION: u32 = 30;
const LONGEST_WAIT_FOR_POSITION: Duration = Duration::from_hours(1);
/// A source may take this much longer than the assignment's `patience` to answer.
const LONGEST_OVERRUN: Duration = Duration::from_mins(1);

/// Waits for news, and makes sure after each `patience` of the assignment that there is none. If the watch ends without
/// news, the output is an empty batch.
pub(super) async fn run(attempt: &Attempt) -> Result<StepOutput> {
    let position = attempt.position()?;
    let report_after = attempt.assignment.report_quiet_after.and_then(|after| Duration::try_from(after).ok());
    let keep_alive = attempt.host.link.keep_alive().unwrap_or_default();
    let position_due =
        Instant::now() + (keep_alive * KEEP_ALIVES_FOR_POSITION).min(LONGEST_WAIT_FOR_POSITION);
    let mut poller = None;
    loop {
        let deadline = Instant::now() + patience(&attempt.assignment);
        let outlook = watch_until(attempt, &position, &mut poller, deadline).await?;
        let Outlook::Nothing { passed } = outlook else { return Ok(StepOutput::default()) };
        match report_after {
            Some(after) if passed.is_none() || Instant::now() < position_due => {
                attempt.host.attempts.note_quiet(&attempt.lease, after);
            }
            _ => {
                let position = passed.map(|position| *position);
                return Ok(StepOutput { batch_kind: BatchKind::Empty, position, ..StepOutput::default() });
            }
        }
    }
}

/// Watches the source until the `deadline`. A cursor's `poller` is kept for the next call.
async fn watch_until<'a>(
    attempt: &'a Attempt,
    position: &'a Position,
    poller: &mut Option<CursorPoller<'a>>,
    deadline: Instant,
) -> Result<Outlook> {
    let Action::Transfer(transfer) = &*attempt.action else { return Ok(Outlook::News) };
    if position.stopped.is_some() {
        return Ok(Outlook::News);
    }
    // A diff reads its whole source, and has a time limit of its own for that.
    if transfer.is_diff() {
        return diff::watch(attempt, transfer, position, deadline).await;
    }
    let watching = async {
        if transfer.is_journal() {
            watch_journal(attempt, transfer, position, deadline).await
        } else if transfer.cursor.is_some() {
            watch_cursor(attempt, transfer, position, poller, deadline).await
        } else {
            Ok(Outlook::News)
        }
    };
    timeout_at(deadline + LONGEST_OVERRUN, watching).await.unwrap_or(Ok(Outlook::News))
}

/// Watches a journal until the `deadline`, or until another attempt wants its log.
async fn watch_journal(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    deadline: Instant,
) -> Result<Outlook> {
    if position.value.is_none() {
        return Ok(Outlook::News);
    }
    let mut claim = attempt.host.parked_logs.claim(&attempt.assignment.journal).await;
    tokio::select! {
        outlook = poll_log(attempt, transfer, position, &mut claim.parked, deadline) => outlook,
        _ = claim.later_claims.changed() => Ok(Outlook::News),
    }
}

/// Looks at the log again and again. The log stays in `parked` all the time, so it outlasts a watch that is stopped.
async fn poll_log(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
    parked: &mut Parked,
    deadline: Instant,
) -> Result<Outlook> {
    drop(parked.log.take_if(|log| !log.suits(transfer, &attempt.connections, position)));
    let log = match &mut parked.log {
        Some(log) => log,
        closed => {
            let opened = journal::open_log(attempt, transfer).await?;
            closed.insert(OpenLog::new(opened, transfer, &attempt.connections))
        }
    };
    // The first look may be one that an earlier watch has begun, so it is never the last.
    let mut is_last = false;
    while !attempt.has_old_connections() {
        let outlook = log.look(position, is_last).await?;
        if matches!(outlook, Outlook::News) {
            parked.last_news = Instant::now();
            return Ok(outlook);
        }
        if is_last {
            return Ok(outlook);
        }
        // Every journal reads the catalog and the log whenever any table of its server changes. So idle journals look
        // less often, or they would slow down a busy one.
        let interval = (parked.last_news.elapsed() / 20).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        is_last = pause(interval, deadline).await;
    }
    // The log may be connected with settings that no longer hold.
    parked.log = None;
    Ok(Outlook::News)
}

/// Polls a cursor until the `deadline`.
async fn watch_cursor<'a>(
    attempt: &'a Attempt,
    transfer: &Transfer,
    position: &'a Position,
    poller: &mut Option<CursorPoller<'a>>,
    deadline: Instant,
) -> Result<Outlook> {
    if !last_batch::is_described(position) {
        return Ok(Outlook::News);
    }
    // A program may give its rows only once, so nothing but a run may start it.
    if transfer.origin == Origin::Output {
        pause(LONGEST_INTERVAL, deadline).await;
        return Ok(Outlook::News);
    }
    let poller = match poller {
        Some(poller) => poller,
        none => none.insert(CursorPoller::new(attempt, transfer, position).await?),
    };
    let mut is_last = false;
    while !attempt.has_old_connections() {
        let started = Instant::now();
        match poller.poll().await? {
            Finding::News => break,
            Finding::StalePosition if is_last => break,
            Finding::Nothing if is_last => return Ok(Outlook::Nothing { passed: None }),
            Finding::StalePosition | Finding::Nothing => {}
        }
        // A source that answers slowly gets as long a rest.
        is_last = pause(LONGEST_INTERVAL.max(started.elapsed()), deadline).await;
    }
    Ok(Outlook::News)
}

/// Sleeps for about `interval`, but not beyond the `deadline`, and says whether that has come. The time is partly
/// random, so that watches which began together do not all ask at once.
async fn pause(interval: Duration, deadline: Instant) -> bool {
    let end = Instant::now() + interval.mul_f64(rand::random_range(0.8..1.2));
    sleep_until(end.min(deadline)).await;
    end >= deadline
}
