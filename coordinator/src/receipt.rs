//! Turns a run into its receipt, which is how clients see it.
//!
//! A step can have several tasks on one agent: its own, those that *drain its backlog* by processing rows that earlier
//! runs have left, and one that removes a *transient* target, which exists only during the run. They add up to one
//! entry of the receipt. So do the *rounds* of a load that takes its sites' rows as they arrive, and such a load has a
//! further entry for each site whose *share* it could not take.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{Counts, Fault};
use rowferry_job::StepKind;
use rowferry_proto::v1;

use crate::run::{Duty, Phase, Run, RunOutline, RunState, Task};
use crate::time::Timestamp;

/// An entry shows at most this many of the notes of its rounds.
const MOST_NOTES: usize = 20;

/// The whole receipt, with an entry for each step, agent and table.
pub(crate) fn with_steps(run: &Run, now: Timestamp) -> v1::Run {
    let counted = run.counted_tasks();
    // A task that only lets a source drop the log that has been read is not shown.
    let is_shown = |index: &usize| counted[*index] && run.tasks[*index].duty != Duty::Release;
    let mut tasks: Vec<&Task> = run.in_order().filter(is_shown).map(|index| &run.tasks[index]).collect();
    let maps_without_round = maps_without_round(run);
    tasks.extend(&maps_without_round);
    tasks.sort_by_key(|task| task.step);

    let mut steps = Vec::new();
    for tasks in tasks.chunk_by(|a, b| a.step == b.step && a.member() == b.member()) {
        let tasks = match tasks {
            [first, ..] if first.duty == Duty::Share => {
                Vec::from_iter(tasks.iter().copied().find(|share| share.phase == Phase::Failed))
            }
            _ => tasks.to_vec(),
        };
        if let Some(entry) = step_entry(run, &tasks, now) {
            steps.extend(split_by_table(entry, &tasks));
        }
    }
    v1::Run { steps, ..of_run(run, now) }
}

/// Makes a stand-in for each map that runs only in rounds, and has had none. It has the state of its load.
fn maps_without_round(run: &Run) -> Vec<Task> {
    let mut maps = Vec::<Task>::new();
    for load in &run.tasks {
        for map in load.gather.iter().flat_map(|gather| &gather.steps) {
            if !run.tasks.iter().chain(&maps).any(|task| task.step == map.step && !task.is_void) {
                let mut map = map.clone();
                map.needs.clear();
                map.phase = match load.phase {
                    Phase::Gathering => Phase::Pending,
                    Phase::Failed | Phase::Unknown => Phase::Skipped,
                    phase => phase,
                };
                maps.push(map);
            }
        }
    }
    maps
}

/// The receipt of a run without its steps, with the counts that its tasks have now.
pub(crate) fn of_run(run: &Run, now: Timestamp) -> v1::Run {
    let totals = run.totals();
    v1::Run { written: totals.written, rejected: totals.rejected, ..of_outline(&run.outline, now) }
}

/// The same for a run that has ended, whose outline has those counts.
pub(crate) fn of_outline(run: &RunOutline, now: Timestamp) -> v1::Run {
    let state = match run.state {
        RunState::Running => v1::RunState::Running,
        RunState::Succeeded => v1::RunState::Succeeded,
        RunState::Partial => v1::RunState::Partial,
        RunState::Failed => v1::RunState::Failed,
        RunState::Cancelled => v1::RunState::Cancelled,
    };
    v1::Run {
        written: run.totals.written,
        rejected: run.totals.rejected,
        run: run.id.to_string(),
        job: run.job.clone(),
        project: run.project.clone(),
        job_version: run.job_version,
        params: run.params.clone(),
        state: state.into(),
        started_at: Some(run.started.into()),
        seconds: run.ended.unwrap_or(now).since(run.started).as_secs_f64(),
        steps: Vec::new(),
    }
}

pub(crate) fn step_kind(kind: StepKind) -> v1::StepKind {
    match kind {
        StepKind::Transfer => v1::StepKind::Transfer,
        StepKind::Map => v1::StepKind::Map,
        StepKind::Load => v1::StepKind::Load,
    }
}

fn step_state(phase: Phase) -> v1::StepState {
    match phase {
        Phase::Pending => v1::StepState::Pending,
        Phase::Waiting { .. } => v1::StepState::Waiting,
        Phase::Running | Phase::Committing | Phase::Gathering => v1::StepState::Running,
        Phase::Succeeded => v1::StepState::Succeeded,
        Phase::Failed => v1::StepState::Failed,
        Phase::Cancelled => v1::StepState::Cancelled,
        Phase::Skipped | Phase::Missing => v1::StepState::Skipped,
        Phase::Unknown => v1::StepState::Unknown,
    }
}

/// Chooses the task that gives an entry its state, which is the first that has not succeeded.
fn task_to_show<'a>(run: &'a Run, tasks: &[&'a Task]) -> Option<&'a Task> {
    let first_open = tasks.iter().find(|task| match task.duty {
        // The removal of a transient target does not show before it has begun.
        Duty::Discard => !matches!(task.phase, Phase::Succeeded | Phase::Pending),
        // A round that has failed matters only if its load has failed too. Otherwise a site's entry has the fault.
        Duty::Round { load, .. } => {
            task.phase != Phase::Succeeded && (!task.has_ended() || run.tasks[load].phase != Phase::Succeeded)
        }
        Duty::Gather => false,
        _ => task.phase != Phase::Succeeded,
    });
    let gathering = tasks.iter().find(|task| task.duty == Duty::Gather && task.phase != Phase::Succeeded);
    let has_rows = |task: &&&Task| task.duty != Duty::Discard && task.phase == Phase::Succeeded;
    let shown = match (first_open, gathering) {
        (Some(round), Some(gathering)) if round.is_round() && round.has_ended() => {
            // A map of the round has failed, and has the fault.
            let is_skipped = round.phase == Phase::Skipped && gathering.has_ended();
            Some(if is_skipped { round } else { gathering })
        }
        _ => first_open.or(gathering).or(tasks.iter().rfind(has_rows)).or(tasks.last()),
    };
    shown.copied()
}

/// Adds up the tasks of one step on one agent.
fn step_entry(run: &Run, tasks: &[&Task], now: Timestamp) -> Option<v1::StepReceipt> {
    let shown = task_to_show(run, tasks)?;
    // The counts of a step that has succeeded leave out the rounds of sites that could not be loaded.
    let has_succeeded = shown.phase == Phase::Succeeded;
    let is_failed_round = |task: &Task| task.is_round() && task.has_ended() && task.phase != Phase::Succeeded;
    let with_rows: Vec<&Task> = tasks.iter().copied().filter(|task| task.duty != Duty::Discard).collect();

    let mut counts = Counts::default();
    let mut seconds = 0.0;
    let mut backlog_batches = 0;
    let mut notes = shown.notes.clone();
    for task in &with_rows {
        if has_succeeded && is_failed_round(task) {
            continue;
        }
        for note in task.notes.iter().filter(|_| task.is_round()) {
            if notes.len() < MOST_NOTES && !notes.contains(note) {
                notes.push(note.clone());
            }
        }
        counts = counts
            .plus(Counts { wire_bytes: task.counts.wire_bytes + task.earlier_wire_bytes, ..task.counts });
        if let Some(started) = task.started {
            seconds += task.ended.unwrap_or(now).since(started).as_secs_f64();
        }
        if task.is_drain() && task.phase == Phase::Succeeded {
            backlog_batches += 1 + task.appended.len() as u64;
        }
        if task.duty == Duty::Gather {
            backlog_batches += count_earlier_runs(run, task);
        }
    }
    let pace = shown.pace.as_ref().filter(|_| shown.phase == Phase::Running && shown.offline_since.is_none());
    Some(v1::StepReceipt {
        bytes_per_second: pace.and_then(|pace| pace.bytes_per_second(now)),
        seconds_left: pace.and_then(|pace| pace.seconds_left(shown.kind != StepKind::Load, now)),
        stalled_seconds: pace.and_then(|pace| pace.stalled_for(now)).map(|time| time.as_secs()),
        resent_bytes: if has_succeeded {
            counts.wire_bytes.saturating_sub(counts.delivered_bytes)
        } else {
            0
        },
        name: shown.name.clone(),
        kind: step_kind(shown.kind).into(),
        agent: shown.host(),
        table: shown.table.clone().unwrap_or_default(),
        state: step_state(shown.phase).into(),
        counts: Some(counts.into()),
        seconds,
        started_at: with_rows.iter().filter_map(|task| task.started).min().map(Into::into),
        attempts: shown.counted_attempts(),
        error: error_with_context(shown).map(Into::into),
        waiting_for: waiting_for(run, shown),
        notes,
        backlog_batches,
    })
}

/// Counts the earlier runs from which a load that takes rounds has loaded some site's rows.
fn count_earlier_runs(run: &Run, load: &Task) -> u64 {
    let is_loaded =
        |task: &&Task| task.step == load.step && task.duty == Duty::Share && task.phase == Phase::Succeeded;
    let mut runs: BTreeSet<_> =
        run.tasks.iter().filter(is_loaded).map(|share| run.backlog_key(share).run).collect();
    runs.remove(&run.outline.id);
    runs.len() as u64
}

/// A task's error, which also says what the task was doing if that was not the step's usual work.
fn error_with_context(task: &Task) -> Option<Fault> {
    let fault = task.error.clone()?;
    Some(match (&task.duty, &task.batch) {
        (Duty::Discard, _) => fault.within("removing the transient target"),
        (Duty::Drain { .. }, Some(batch)) => fault.within(format_args!("the backlog from run {}", batch.run)),
        (Duty::Drain { .. }, None) => fault.within("the backlog"),
        _ => fault,
    })
}

/// Gives a step with several tables an entry for each, once it has succeeded. The bytes and notes that belong to no
/// table go with the first.
fn split_by_table(step: v1::StepReceipt, tasks: &[&Task]) -> Vec<v1::StepReceipt> {
    let mut tables = BTreeMap::<&String, Counts>::new();
    for (name, counts) in tasks.iter().flat_map(|task| &task.tables) {
        let sum = tables.entry(name).or_default();
        *sum = sum.plus(*counts);
    }
    if tables.is_empty() || step.state() != v1::StepState::Succeeded {
        return vec![step];
    }
    let bytes_of_tables = tables.values().map(|counts| counts.wire_bytes).sum();
    let other_bytes = step.counts.unwrap_or_default().wire_bytes.saturating_sub(bytes_of_tables);
    let mut entries = Vec::new();
    for (name, mut counts) in tables {
        let mut entry = v1::StepReceipt { table: name.clone(), ..step.clone() };
        if entries.is_empty() {
            counts.wire_bytes += other_bytes;
        } else {
            entry.resent_bytes = 0;
            entry.notes.clear();
        }
        entry.counts = Some(counts.into());
        entries.push(entry);
    }
    entries
}

/// Says in words what keeps a task from running. It is empty if nothing does.
fn waiting_for(run: &Run, task: &Task) -> String {
    match task.phase {
        _ if task.has_ended() => String::new(),
        Phase::Pending => {
            let of_stages = task
                .needs
                .iter()
                .flat_map(|stage| run.stage(*stage).find(|need| !run.tasks[*need].has_ended()));
            let open = of_stages.chain(task.follows.iter().copied()).map(|need| &run.tasks[need]);
            let mut steps: Vec<_> =
                open.filter(|need| !need.has_ended()).map(|need| format!("step `{}`", need.name)).collect();
            steps.dedup();
            steps.join(", ")
        }
        Phase::Gathering => "the rows of its sites".into(),
        _ if task.offline_since.is_some() => format!("{}, which is offline", task.describe_awaited_agent()),
        Phase::Waiting { .. } => "its next attempt".into(),
        _ => String::new(),
    }
}
