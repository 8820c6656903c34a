//! Makes a run that has failed or was cancelled active again, with the tasks that have not succeeded pending.
//!
//! A load is *in doubt* if it may have committed. A *round* is one commit of a load that takes its sites' rows as they
//! arrive, and a *share* is one site's batch in it. A *transient* target exists only during the run.

use std::collections::BTreeSet;

use rowferry_job::StepKind;

use super::board::Board;
use super::duty::Duty;
use super::phase::Phase;
use super::state::{RunState, Totals};
use super::task::Task;

pub(super) fn reopen(board: &mut Board) {
    let outline = &mut board.run.outline;
    outline.state = RunState::Running;
    outline.ended = None;
    outline.cancelling = false;
    outline.abandoned = false;
    outline.totals = Totals::default();

    // A round that is still listed is in doubt, and is sent again exactly as it was.
    let mut in_doubt = BTreeSet::new();
    let mut shares_in_doubt = BTreeSet::new();
    for (index, task) in board.run.tasks.iter().enumerate() {
        if let Some(round) = task.gather.as_ref().and_then(|gather| gather.round.as_ref()) {
            in_doubt.extend(round.tasks.clone().filter(|task| board.task(*task).phase != Phase::Succeeded));
            shares_in_doubt.extend(round.shares.iter().copied().chain([index]));
        } else if task.in_doubt {
            in_doubt.insert(index);
        }
    }
    // After a reset, the rest of the run's rows may have been given up.
    let others = if board.run.outline.superseded { BTreeSet::new() } else { unfinished_tasks(board) };
    for &index in in_doubt.union(&others) {
        board.update(index, Task::reopen);
    }
    for index in shares_in_doubt {
        board.update(index, |task| task.end_as(Phase::Gathering, None));
    }
}

/// The tasks that a retry takes up.
fn unfinished_tasks(board: &Board) -> BTreeSet<usize> {
    let tasks = &board.run.tasks;
    let has_work = tasks.iter().any(|task| {
        !matches!(task.duty, Duty::Discard | Duty::Release)
            && !task.is_round()
            && task.phase != Phase::Succeeded
    });
    let transient_steps: BTreeSet<usize> =
        tasks.iter().filter(|task| task.duty == Duty::Discard).map(|task| task.step).collect();
    // A transient target was removed when the run ended, so it is loaded again for whatever is still to run.
    let must_load_again = |task: &Task| has_work && transient_steps.contains(&task.step);
    // A site that was left out of a transfer stays out, since later steps may have gone on without it. New rounds take
    // the place of those that have failed.
    let stays_out = |task: &Task| {
        let others_went_on = match &task.share {
            Some(share) => board.task(share.load).phase == Phase::Succeeded,
            None => task.kind == StepKind::Transfer && !board.is_blocked(task.stage),
        };
        task.is_excluded || task.is_round() || (task.is_left_out() && others_went_on)
    };
    let runs_again =
        |task: &Task| !stays_out(task) && (task.phase != Phase::Succeeded || must_load_again(task));
    (0..tasks.len()).filter(|index| runs_again(&tasks[*index])).collect()
}
