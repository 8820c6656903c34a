//! Loads that take each site's rows as they arrive, so that no site waits for another.
//!
//! Such a load has a *gathering* task, and a *share* for each batch of each site. A *round* takes the shares that are
//! ready, at most one of a site, runs the maps and the load on them, and commits them as one batch. A load has one
//! round at a time.
//!
//! If a round fails because of its rows, the sites that the fault blames are left out. If it blames none, the shares
//! are split into two groups, which get a round each, until the sites at fault stand alone. A load that must
//! get all sites at once makes those rounds as *trials*, which are rolled back, and then loads the sites that passed.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{Code, Fault, SiteBlame};
use rowferry_job::StepKind;

use super::board::Board;
use super::dependencies;
use super::duty::Duty;
use super::phase::Phase;
use super::records::{BacklogBatch, Batch, SealedPart};
use super::task::{Gather, Round, ShareRows, Task, TaskInput};
use crate::time::Timestamp;

/// The shares whose commit is in doubt. They are sent again first, exactly as they were.
pub(super) const IN_DOUBT: u32 = 0;
pub(super) const HEALTHY: u32 = 1;
/// The shares of sites that have failed in an earlier run, which would probably spoil the others' round.
pub(super) const SUSPECT: u32 = 2;

/// While other sites are still sending, a share waits this long for them, so that one commit takes many.
const WAIT_FOR_COMPANY: Duration = Duration::from_millis(250);
/// This bounds the size of an assignment, and the work that a failure repeats.
const MOST_SHARES: usize = 500;

/// Whether a load's fault can come from the rows of one site. The others, such as a target that is down, concern all.
pub(crate) fn may_be_one_sites_fault(fault: &Fault) -> bool {
    if fault.sites.as_deref() == Some(&SiteBlame::Target) {
        return false;
    }
    matches!(
        fault.code,
        Code::BadValue
            | Code::BadSql
            | Code::SchemaMismatch
            | Code::Refused
            | Code::Unsupported
            | Code::LimitExceeded
            | Code::Corrupt
    )
}

/// Lets a copy of a share become ready for a round, or ends it if its site or its load cannot go on.
pub(super) fn visit_share(task: &mut Task, board: &Board, now: Timestamp) {
    let Some(share) = &task.share else { return };
    if task.has_ended() || task.phase == Phase::Gathering {
        return;
    }
    if board.run.outline.cancelling {
        return task.end_as(Phase::Cancelled, None);
    }
    if board.task(share.load).has_ended() {
        return task.end_as(Phase::Skipped, None);
    }
    if task.phase != Phase::Pending {
        return;
    }
    task.phase = match (dependencies::next_phase(task, board, now), &share.rows) {
        (Some(Phase::Waiting { .. }), ShareRows::Read(_)) => Phase::Waiting { until: now + WAIT_FOR_COMPANY },
        (Some(phase), _) => phase,
        (None, _) => Phase::Pending,
    };
}

/// Whether the load with this gathering task has no round under way, and has shares for one.
pub(super) fn wants_round(board: &Board, load: usize, now: Timestamp) -> bool {
    let task = board.task(load);
    let (Some(gather), Some(queue)) = (&task.gather, board.queues.get(&load)) else { return false };
    let Some(&(_, until, _)) = queue.ready.first() else { return false };
    if task.phase != Phase::Gathering || gather.round.is_some() {
        false
    } else if gather.waits_for_all {
        queue.awaited_sites == 0
    } else {
        until <= now || board.open_site_transfers == 0
    }
}

fn waiting_batch(share: &Task) -> Option<&BacklogBatch> {
    match &share.share.as_ref()?.rows {
        ShareRows::Waiting(waiting) => Some(waiting),
        ShareRows::Read(_) => None,
    }
}

/// Adds the tasks of a round, which is to commit as `batch` unless it repeats one that is in doubt.
pub(super) fn start_round(board: &mut Board, load: usize, batch: Batch, now: Timestamp) {
    if !wants_round(board, load, now) {
        return;
    }
    let (Some(gather), Some(queue)) = (board.task(load).gather.clone(), board.queues.get(&load)) else {
        return;
    };
    let to_try = queue.ready.last().filter(|(group, ..)| gather.waits_for_all && *group > SUSPECT);
    let is_trial = to_try.is_some();
    let Some(&(group, _, first)) = to_try.or(queue.ready.first()) else { return };
    let params_of = |share: usize| {
        waiting_batch(board.task(share)).map_or(&board.run.outline.params, |waiting| &waiting.params)
    };
    let params = params_of(first).clone();
    let takes_all = gather.waits_for_all && !is_trial && group != IN_DOUBT;
    let most = if takes_all || group == IN_DOUBT { usize::MAX } else { MOST_SHARES };
    let from = (if takes_all { IN_DOUBT } else { group }, Timestamp(i64::MIN), 0);
    let candidates = queue.ready.range(from..).take_while(|(other, ..)| takes_all || *other == group);
    let mut shares: Vec<usize> = candidates
        .map(|(.., share)| *share)
        .filter(|share| *params_of(*share) == params)
        .take(most)
        .collect();
    shares.sort_unstable();
    let awaits_sites = !gather.waits_for_all
        && group != IN_DOUBT
        && (queue.awaited_sites > 0 || queue.ready.len() > shares.len());
    let doubted = waiting_batch(board.task(first)).and_then(|waiting| waiting.sent_as.clone());
    let doubted = if group == IN_DOUBT { doubted } else { None };

    let parts = parts_of_shares(board, &shares);
    let start = board.run.tasks.len();
    for mut task in gather.steps {
        task.duty = Duty::Round { params: params.clone(), load };
        task.stage = board.run.tasks.len();
        for input in &mut task.inputs {
            match input {
                TaskInput::Sites(transfer) => {
                    *input = TaskInput::Stored(parts.get(transfer).cloned().unwrap_or_default());
                }
                TaskInput::RoundMap(map) => *input = TaskInput::Stage(start + *map),
                TaskInput::Stage(_) | TaskInput::Stored(_) => {}
            }
        }
        task.needs = task.needs.iter().map(|map| start + map).collect();
        if task.kind == StepKind::Load {
            task.in_doubt = doubted.is_some();
            task.batch = Some(doubted.clone().unwrap_or_else(|| batch.clone()));
        }
        board.push(task);
    }
    for &share in &shares {
        board.update(share, |share| share.phase = Phase::Gathering);
    }
    let round = Round { tasks: start..board.run.tasks.len(), shares, awaits_sites, is_trial };
    update_gather(board, load, |gather| gather.round = Some(round));
}

/// The work tables of some shares, by the name of the transfer that wrote them.
fn parts_of_shares(board: &Board, shares: &[usize]) -> BTreeMap<String, Vec<SealedPart>> {
    let mut all = BTreeMap::<String, Vec<SealedPart>>::new();
    for share in shares.iter().filter_map(|share| board.task(*share).share.as_ref()) {
        let parts = match &share.rows {
            ShareRows::Read(transfers) => board.run.outputs(transfers.iter().copied()),
            ShareRows::Waiting(waiting) => waiting.parts.clone(),
        };
        for (transfer, parts) in parts {
            all.entry(transfer).or_default().extend(parts);
        }
    }
    all
}

fn update_gather(board: &mut Board, load: usize, change: impl FnOnce(&mut Gather)) {
    board.update(load, |task| {
        if let Some(gather) = &mut task.gather {
            change(gather);
        }
    });
}

/// Moves a gathering task on: it begins, learns how its round has ended, or ends itself. Returns a round that has just
/// been settled, since the store needs to know which batches that had.
pub(super) fn visit_gather(board: &mut Board, load: usize, now: Timestamp) -> Option<Round> {
    let task = board.task(load);
    let gather = task.gather.as_ref()?;
    if task.has_ended() {
        return None;
    }
    if let Some(round) = gather.round.clone() {
        if !board.task(round.tasks.end - 1).has_ended() {
            return None;
        }
        settle_round(board, load, &round, now);
        return Some(round);
    }
    let shares = gather.shares.map(|stage| board.counts(stage)).unwrap_or_default();
    let is_cancelled = board.run.outline.cancelling;
    if is_cancelled && (shares.open > 0 || shares.blocking > 0) {
        board.update(load, |task| task.cancel(now));
    } else if task.phase == Phase::Pending {
        match dependencies::next_phase(task, board, now) {
            Some(Phase::Waiting { .. }) => board.update(load, |task| task.phase = Phase::Gathering),
            Some(phase) => board.update(load, |task| task.phase = phase),
            None => {}
        }
    } else if shares.open == 0 && shares.blocking > 0 {
        board.update(load, |task| task.end_as(Phase::Skipped, None));
    } else if shares.open == 0 && (shares.succeeded > 0 || board.run.outline.has_some_sites) {
        board.update(load, |task| task.succeed(now));
    } else if shares.open == 0 {
        // No site's rows have arrived. If the load has refused them all, it is probably the load that needs mending.
        let tasks = gather.shares.map_or(0..0, |stage| board.run.stage(stage));
        let refusal = board.run.tasks[tasks].iter().find(|share| share.phase == Phase::Failed);
        let error = refusal.and_then(|share| share.error.clone());
        let phase = if error.is_some() { Phase::Failed } else { Phase::Skipped };
        board.update(load, |task| task.end_as(phase, error));
    }
    None
}

/// Decides what becomes of the shares of a round that has ended.
fn settle_round(board: &mut Board, load: usize, round: &Round, now: Timestamp) {
    let last = board.task(round.tasks.end - 1);
    let phase = last.phase;
    let is_in_doubt = last.in_doubt;
    let failed = board.run.tasks[round.tasks.clone()].iter().find(|task| task.phase == Phase::Failed);
    let fault = failed.unwrap_or(last).error.clone();
    let has_passed_trial = last.is_void;
    let Some(Gather { waits_for_all, has_made_trials, .. }) = board.task(load).gather.as_deref().cloned()
    else {
        return;
    };
    // A round in doubt stays, so that a retry sends the same batch.
    if !is_in_doubt {
        update_gather(board, load, |gather| gather.round = None);
    }
    let is_about_rows = !is_in_doubt && failed_for_good(phase) && !board.run.outline.cancelling;
    let blame = fault.as_ref().and_then(|fault| fault.sites.as_deref());
    let blamed: Vec<usize> = match blame {
        Some(SiteBlame::Agents(agents)) => {
            let is_blamed =
                |share: &usize| agents.iter().any(|agent| agent == board.task(*share).agent.as_str());
            round.shares.iter().copied().filter(is_blamed).collect()
        }
        _ => Vec::new(),
    };
    let may_be_one_site = fault.as_ref().is_some_and(may_be_one_sites_fault);

    if phase == Phase::Succeeded {
        for &share in &round.shares {
            board.update(share, |share| share.succeed(now));
        }
        update_gather(board, load, |gather| {
            gather.waits_for_all = false;
            gather.has_made_trials = false;
        });
    } else if has_passed_trial {
        try_again(board, round, &round.shares, HEALTHY, now);
    } else if is_about_rows && blame == Some(&SiteBlame::NeedsAll) && !waits_for_all {
        update_gather(board, load, |gather| gather.waits_for_all = true);
        try_again(board, round, &round.shares, HEALTHY, now);
    } else if is_about_rows && !blamed.is_empty() {
        let others: Vec<usize> =
            round.shares.iter().copied().filter(|share| !blamed.contains(share)).collect();
        for share in blamed {
            board.update(share, |share| share.end_as(Phase::Failed, fault.clone()));
        }
        let group = if round.is_trial { new_group(board, load) } else { HEALTHY };
        try_again(board, round, &others, group, now);
    } else if is_about_rows && may_be_one_site && round.shares.len() == 1 {
        board.update(round.shares[0], |share| share.end_as(Phase::Failed, fault));
    } else if is_about_rows && may_be_one_site && (round.is_trial || !has_made_trials) {
        // If all sites fail together after each has passed its trial, the fault lies between them.
        update_gather(board, load, |gather| gather.has_made_trials = waits_for_all);
        let (first_half, second_half) = round.shares.split_at(round.shares.len() / 2);
        for half in [first_half, second_half] {
            let group = new_group(board, load);
            try_again(board, round, half, group, now);
        }
    } else {
        // The load as a whole cannot go on. Its sites keep their batches.
        let of_shares = if phase == Phase::Cancelled { Phase::Cancelled } else { Phase::Skipped };
        for &share in &round.shares {
            board.update(share, |share| share.end_as(of_shares, None));
        }
        let phase = if phase == Phase::Skipped { Phase::Failed } else { phase };
        board.update(load, |task| task.end_as(phase, fault));
    }
}

fn new_group(board: &mut Board, load: usize) -> u32 {
    let mut group = SUSPECT;
    update_gather(board, load, |gather| {
        gather.last_group += 1;
        group = gather.last_group;
    });
    group
}

/// Ends the attempt of a load that has asked for its commit permit, if its round is a trial. Returns whether it was.
pub(super) fn pass_trial(board: &mut Board, index: usize) -> bool {
    let is_trial = board.run.round_of(board.task(index)).is_some_and(|round| round.is_trial);
    if is_trial {
        board.update(index, |task| {
            task.end_as(Phase::Cancelled, None);
            task.is_void = true;
        });
    }
    is_trial
}

/// Whether a round's load has ended in this phase because it or one of its maps has failed.
fn failed_for_good(phase: Phase) -> bool {
    matches!(phase, Phase::Failed | Phase::Skipped)
}

/// Puts some shares of a failed round back into the queue, in this group.
fn try_again(board: &mut Board, round: &Round, shares: &[usize], group: u32, now: Timestamp) {
    if shares.is_empty() {
        return;
    }
    for index in round.tasks.clone() {
        board.update(index, |task| task.is_void = true);
    }
    for &index in shares {
        board.update(index, |task| {
            task.phase = Phase::Waiting { until: now };
            if let Some(share) = &mut task.share {
                share.group = group;
            }
        });
    }
}
