//! Works out what a change in a run means for its job's positions and backlog. The store makes these changes in the
//! same transaction that saves the run.
//!
//! A *position* is how far a step has read, and its *fingerprint* has the keys of the job that it depends on. The
//! *backlog* is the rows that still wait for a load. A *stream* is one load on one agent, and a *batch* is what one run
//! brings to it.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::collections::BTreeSet;

use rowferry_core::AgentName;
use rowferry_job::StepKind;

use super::board::Board;
use super::dependencies::has_nothing_to_load;
use super::duty::Duty;
use super::phase::Phase;
use super::records::{BacklogBatch, BacklogKey, Batch, BatchKind, StoredPosition};
use super::task::{Round, ShareRows, Task};
use crate::time::Timestamp;

#[derive(Debug, PartialEq)]
pub(crate) enum StateChange {
    /// A step has a new position.
    Move(StoredPosition),
    /// The source's history is lost, as after a restore from a backup, for one of several tables or for all. The step
    /// stays stopped until a reset.
    Stop { step: String, agent: AgentName, table: Option<String>, cause: String },
    /// New rows join a load's backlog.
    Queue(BacklogBatch),
    /// These entries of the backlog may be in the target already, as this batch.
    Doubt { stream: String, batch: Batch, entries: Vec<BacklogKey> },
    /// The ledger has shown that they are not.
    NoDoubt { stream: String, entries: Vec<BacklogKey> },
    /// A batch is in this target, and its entries are taken out of the backlog.
    Loaded { stream: String, batch: u64, target: String, entries: Vec<BacklogKey> },
}

/// The groups of cursors that have moved their positions in this run, each known by its first stage.
pub(super) fn moved_groups(board: &Board) -> BTreeSet<usize> {
    let groups = board.run.tasks.iter().map(|task| &task.moves_with);
    groups.filter(|group| board.have_succeeded(group)).filter_map(|group| group.first().copied()).collect()
}

/// The changes that follow from the tasks that one event has changed. Positions that move together do so at once, and
/// in the same moment their rows join the backlog of every load that they feed.
pub(super) fn state_changes(
    board: &Board,
    settled_rounds: &[Round],
    moved: &mut BTreeSet<usize>,
    now: Timestamp,
) -> Vec<StateChange> {
    let mut changes = Vec::new();
    for (&index, earlier) in &board.before {
        let task = board.task(index);
        let has_just_succeeded = task.phase == Phase::Succeeded && earlier.phase != Phase::Succeeded;
        // A step with an empty fingerprint only keeps its script's buffer X, which waits for no other step.
        if has_just_succeeded && task.fingerprint.as_ref().is_some_and(|keys| keys.is_empty()) {
            changes.extend(new_position(task, now));
        }
        if has_just_succeeded && !task.site_cursors.is_empty() {
            changes.extend(move_site(board, task, now));
        }
        if let Some(group) = task.moves_with.first()
            && board.have_succeeded(&task.moves_with)
            && moved.insert(*group)
        {
            changes.extend(move_group(board, &task.moves_with, now));
        }
        if task.error != earlier.error {
            changes.extend(stop_for_lost_history(task));
        }
        let is_load = task.kind == StepKind::Load && task.attempt > 0;
        if is_load && (has_just_succeeded || task.in_doubt != earlier.in_doubt) {
            let settled = settled_rounds.iter().find(|round| round.tasks.contains(&index));
            changes.extend(change_of_load(board, task, settled.or(board.run.round_of(task))));
        }
    }
    changes
}

fn new_position(task: &Task, now: Timestamp) -> Option<StateChange> {
    if task.phase != Phase::Succeeded {
        return None;
    }
    Some(StateChange::Move(StoredPosition {
        step: task.name.clone(),
        agent: task.position_agent(),
        fingerprint: task.fingerprint.clone()?,
        position: task.position.clone()?,
        updated: now,
        loads: task.loads.clone(),
    }))
}

/// Moves the positions of an independent site once all its cursors have succeeded, of which `cursor` is one.
fn move_site(board: &Board, cursor: &Task, now: Timestamp) -> Vec<StateChange> {
    let cursors = &cursor.site_cursors;
    if !cursors.iter().all(|index| board.task(*index).phase == Phase::Succeeded) {
        return Vec::new();
    }
    let mut changes =
        Vec::from_iter(cursors.iter().filter_map(|index| new_position(board.task(*index), now)));
    // A share follows all the cursors that move together, so those of any one will do.
    for share in board.followers(cursors[0]).iter().map(|index| board.task(*index)) {
        if let Some(ShareRows::Read(transfers)) = share.share.as_ref().map(|share| &share.rows)
            && transfers.iter().all(|transfer| cursors.contains(transfer))
            && !has_nothing_to_load(share, board)
        {
            let batch = Batch::unnumbered(board.run.outline.id.clone());
            let waiting = backlog_batch(board, share, batch, transfers.clone());
            changes.push(StateChange::Queue(BacklogBatch {
                agent: None,
                site: waiting.agent.clone(),
                ..waiting
            }));
        }
    }
    changes
}

/// Moves the positions of all tasks in these stages, and gives each of their loads a batch.
fn move_group(board: &Board, group: &[usize], now: Timestamp) -> Vec<StateChange> {
    let mut changes = Vec::new();
    for task in board.run.tasks.iter().filter(|task| task.moves_with == group) {
        if task.kind == StepKind::Transfer {
            changes.extend(new_position(task, now));
        }
        // The backlog of a dark site does not grow while there is nothing new.
        let is_passed_over =
            (task.has_ended() || board.run.outline.continuous) && has_nothing_to_load(task, board);
        if let Some(batch) = &task.batch
            && task.duty == Duty::Step
            && !is_passed_over
        {
            let writers = task.cursors.iter().flat_map(|stage| board.run.stage(*stage)).collect();
            changes.push(StateChange::Queue(backlog_batch(board, task, batch.clone(), writers)));
        }
    }
    changes
}

/// Describes the rows that some cursors have read for `load`, as an entry of its backlog.
fn backlog_batch(board: &Board, load: &Task, batch: Batch, writers: Vec<usize>) -> BacklogBatch {
    let kind = if let [only] = writers[..] { board.task(only).batch_kind } else { BatchKind::Any };
    BacklogBatch {
        load: load.name.clone(),
        agent: load.member().cloned(),
        site: None,
        batch,
        params: board.run.outline.params.clone(),
        in_doubt: false,
        sent_as: None,
        kind,
        appended: Vec::new(),
        parts: board.run.outputs(writers),
    }
}

/// What to store for a load that has just succeeded, or whose doubt has just begun or ended.
fn change_of_load(board: &Board, task: &Task, round: Option<&Round>) -> Option<StateChange> {
    let batch = task.batch.clone()?;
    let stream = task.stream();
    let entries = match round {
        Some(round) => round.shares.iter().map(|share| board.run.backlog_key(board.task(*share))).collect(),
        None => {
            let runs = std::iter::once(&batch.run).chain(&task.appended);
            runs.map(|run| BacklogKey { site: None, run: run.clone() }).collect()
        }
    };
    Some(if task.phase == Phase::Succeeded {
        StateChange::Loaded { stream, batch: batch.number, target: task.placed_target(), entries }
    } else if task.in_doubt {
        StateChange::Doubt { stream, batch, entries }
    } else {
        StateChange::NoDoubt { stream, entries }
    })
}

/// The stop to store for a transfer whose error says that its source's history is lost.
fn stop_for_lost_history(task: &Task) -> Option<StateChange> {
    if task.kind != StepKind::Transfer {
        return None;
    }
    let has_tables = task.fingerprint.as_ref()?.contains_key("tables");
    let advice = task.error.as_ref()?.reset.as_ref()?;
    Some(StateChange::Stop {
        step: task.name.clone(),
        agent: task.position_agent(),
        table: if has_tables { advice.table.clone() } else { None },
        cause: advice.lost_history.clone()?,
    })
}
