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
use tokio::time::{Instant, sleep_until};

use super::context::Attempt;
use super::transfer::{CursorPoller, Finding};
use super::{journal, last_batch, patience};
use crate::open_log::OpenLog;
use crate::output::StepOutput;
use crate::parked_logs::Parked;

/// A journal that has just had a change looks at its log this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// A cursor is polled this often, and so is a journal that has long had nothing.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// Waits for news for as long as the assignment's `patience`. The output is an empty batch if none has come.
pub(super) async fn run(attempt: &Attempt) -> Result<StepOutput> {
    let deadline = Instant::now() + patience(&attempt.assignment);
    let position = attempt.position()?;
    let outlook = match &*attempt.action {
        _ if position.stopped.is_some() => Outlook::News,
        Action::Transfer(transfer) if transfer.is_journal() => {
            watch_journal(attempt, transfer, &position, deadline).await?
        }
        Action::Transfer(transfer) if transfer.cursor.is_some() => {
            watch_cursor(attempt, transfer, &position, deadline).await?
        }
        _ => Outlook::News,
    };
    Ok(match outlook {
        Outlook::News => StepOutput::default(),
        Outlook::Nothing { passed } => StepOutput {
            batch_kind: BatchKind::Empty,
            position: passed.map(|position| *position),
            ..StepOutput::default()
        },
    })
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
async fn watch_cursor(
    attempt: &Attempt,
    transfer: &Transfer,
    position: &Position,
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
    let poller = CursorPoller::new(attempt, transfer, position).await?;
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
