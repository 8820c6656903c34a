//! Decides what becomes of a pending task, once the stages that it needs and the tasks that it follows have ended.
//!
//! The *backlog* is the rows that earlier runs have read and not loaded, and a *drain* is a task that processes them. A
//! task is `Missing` if the run goes on without its site.

use rowferry_core::{Fault, fault};
use rowferry_job::StepKind;

use super::board::Board;
use super::duty::Duty;
use super::phase::Phase;
use super::records::BatchKind;
use super::task::{ShareRows, Task};
use crate::time::Timestamp;

/// Lets a copy of one of the board's tasks start, or ends it without an attempt, if it is pending and the others have
/// decided that.
pub(super) fn resolve(task: &mut Task, board: &Board, now: Timestamp) {
    if task.phase != Phase::Pending {
        return;
    }
    // The site was stopped when the run began, and the task has had its error since then.
    if task.is_excluded {
        task.phase = Phase::Failed;
        return;
    }
    let Some(phase) = next_phase(task, board, now) else { return };
    task.phase = phase;
    if !task.has_ended() {
        task.deadline = Some(now + task.policy.timeout);
    } else if is_held_by_backlog(task, board) {
        task.error = Some(backlog_is_full(task));
    }
}

/// The fault of a transfer that may read no more.
pub(super) fn backlog_is_full(transfer: &Task) -> Fault {
    let limit = transfer.policy.max_backlog;
    fault!(LimitExceeded, "a load's backlog is at its limit of {limit}, so no more is read")
        .with_hint("mend that load, or raise `max_backlog`")
}

/// The phase that follows `Pending`, or `None` while the task must still wait.
pub(super) fn next_phase(task: &Task, board: &Board, now: Timestamp) -> Option<Phase> {
    if task.duty == Duty::Discard {
        return next_phase_of_discard(task, board, now);
    }
    let without_site = if task.is_optional() { Phase::Missing } else { Phase::Skipped };
    let followed = || task.follows.iter().map(|index| board.task(*index));
    if followed().any(Task::blocks_later_steps) || task.needs.iter().any(|need| board.is_blocked(*need)) {
        return Some(Phase::Skipped);
    }
    if followed().any(Task::is_left_out) {
        return Some(without_site);
    }
    if !board.have_succeeded(&task.needs) || !followed().all(Task::has_ended) {
        return None;
    }
    if task.needs_own_site && board.agents.get(&task.agent).is_some_and(|agent| agent.left_out > 0) {
        return Some(without_site);
    }
    // A continuous job does not wake a whole fleet to load nothing.
    if board.run.outline.continuous && has_nothing_to_load(task, board) {
        return Some(Phase::Succeeded);
    }
    Some(Phase::Waiting { until: now })
}

/// Whether the task is a site's load, or its share of one, and the cursors have found nothing for it.
pub(super) fn has_nothing_to_load(task: &Task, board: &Board) -> bool {
    let is_empty = |index: usize| {
        let cursor = board.task(index);
        cursor.batch_kind == BatchKind::Empty || cursor.is_left_out()
    };
    match task.share.as_ref().map(|share| &share.rows) {
        Some(ShareRows::Read(transfers)) => transfers.iter().all(|transfer| is_empty(*transfer)),
        Some(ShareRows::Waiting(_)) => false,
        None => {
            let is_site_load = task.kind == StepKind::Load && task.is_optional() && task.duty == Duty::Step;
            is_site_load
                && !task.cursors.is_empty()
                && task.cursors.iter().all(|stage| board.run.stage(*stage).all(is_empty))
        }
    }
}

/// A transfer waits for a task that loads the backlog only when that backlog is at its limit.
fn is_held_by_backlog(task: &Task, board: &Board) -> bool {
    let has_failed_share = |index: &usize| {
        let followed = board.task(*index);
        let is_backlog =
            followed.share.as_ref().is_some_and(|share| matches!(share.rows, ShareRows::Waiting(_)));
        is_backlog && followed.has_ended() && followed.phase != Phase::Succeeded
    };
    let has_failed_drain = |stage: &usize| board.task(*stage).is_drain() && board.is_blocked(*stage);
    task.kind == StepKind::Transfer
        && (task.follows.iter().any(has_failed_share) || task.needs.iter().any(has_failed_drain))
}

/// A transient target, which exists only during the run, is removed after everything else, and only if its load has
/// ever started.
fn next_phase_of_discard(task: &Task, board: &Board, now: Timestamp) -> Option<Phase> {
    if board.open > board.open_discards {
        return None;
    }
    let has_started = task.discarded_load(&board.run.tasks).is_some_and(|load| load.attempt > 0);
    Some(if has_started { Phase::Waiting { until: now } } else { Phase::Succeeded })
}
