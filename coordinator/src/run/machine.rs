//! How an event moves a run on. [`Machine::advance`] is the state machine's one entry point.
//!
//! An agent works on an attempt under a *lease*. A load commits only with a *commit permit*, and is *in doubt* if it
//! had one and its outcome was lost. A *pipelined* load *follows* its input while that is still being written, until
//! the input is *sealed*. A load of independent sites commits their rows in *rounds*.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{AgentName, Counts, Lease, Position, Result, fault};
use rowferry_job::StepKind;

use super::board::Board;
use super::duty::Duty;
use super::event::{Effect, Event, World};
use super::pace::Pace;
use super::phase::Phase;
use super::records::BatchKind;
use super::site_outcome::{self, SiteOutcome};
use super::state::{Run, RunOutline, RunState};
use super::state_changes::{StateChange, moved_groups, state_changes};
use super::task::{Round, Task};
use super::{dependencies, pipelining, pool, retry, rounds};
use crate::time::Timestamp;
use crate::timers::Timers;

pub(crate) struct Machine {
    board: Board,
    /// When each task is next to be visited.
    timers: Timers<usize>,
    /// The groups of cursors whose positions have moved, each known by its first stage.
    moved: BTreeSet<usize>,
    /// The sites that are being reset or retired.
    leaving: BTreeSet<AgentName>,
}

/// What an agent reports of an attempt besides its phase. The fields are those of [`Task`].
pub(crate) struct Progress {
    pub counts: Counts,
    pub bytes_left: u64,
    pub tables: BTreeMap<String, Counts>,
    pub notes: Vec<String>,
    pub digest: String,
    pub batch_kind: BatchKind,
    pub has_several_shapes: bool,
}

/// What one event has done. It must be stored before its effects are carried out, or else be rolled back.
pub(crate) struct Transition {
    pub effects: Vec<Effect>,
    /// What follows for the job's positions and backlog.
    pub changes: Vec<StateChange>,
    /// The tasks that have changed, as they were before.
    pub before: BTreeMap<usize, Task>,
    /// The tasks from this index on are new.
    pub first_new: usize,
    pub outline_before: RunOutline,
    /// The event has ended the run.
    pub has_just_ended: bool,
    /// The agents that have nothing more to do in this run.
    pub released: Vec<AgentName>,
    /// How the run has gone for the sites of which that is known now.
    pub sites: Vec<SiteOutcome>,
}

impl Transition {
    /// The indexes of the tasks that must be stored.
    pub(crate) fn changed_tasks(&self, run: &Run) -> impl Iterator<Item = usize> + use<'_> {
        let older = self.before.keys().copied().filter(|index| *index < self.first_new);
        older.chain(self.first_new..run.tasks.len())
    }

    pub(crate) fn changes_anything(&self, run: &Run) -> bool {
        self.changed_tasks(run).next().is_some() || self.outline_before != run.outline
    }
}

impl Machine {
    pub(crate) fn new(run: Run) -> Self {
        let board = Board::new(run);
        Self { moved: moved_groups(&board), board, timers: Timers::default(), leaving: BTreeSet::new() }
    }

    pub(crate) fn run(&self) -> &Run {
        &self.board.run
    }

    pub(crate) fn into_run(self) -> Run {
        self.board.run
    }

    /// When the run next needs an [`Event::Tick`].
    pub(crate) fn next_alarm(&self) -> Option<Timestamp> {
        self.timers.next()
    }

    /// Whether the agent's coming or going matters to this run.
    pub(crate) fn concerns(&self, agent: &AgentName) -> bool {
        self.has_work_for(agent) || !self.board.pooled.is_empty()
    }

    pub(crate) fn has_work_for(&self, agent: &AgentName) -> bool {
        self.board.agents.get(agent).is_some_and(|counts| counts.open > 0)
    }

    pub(crate) fn count_leases(&self, agent: &AgentName) -> usize {
        self.board.agents.get(agent).map_or(0, |counts| counts.leases)
    }

    /// Whether all that the run still waits for is independent sites, so that a later run can serve the others.
    pub(crate) fn waits_only_for_sites(&self) -> bool {
        self.board.open_central == 0 && !self.has_doubt() && !self.board.run.outline.cancelling
    }

    /// Whether a central load has ended without knowing whether it has committed.
    pub(crate) fn has_doubt(&self) -> bool {
        self.board.doubts > 0
    }

    /// The gathering tasks of the loads that have rows for a round. [`Event::StartRound`] starts it.
    pub(crate) fn loads_wanting_round(&self, now: Timestamp) -> Vec<usize> {
        self.board
            .queues
            .keys()
            .copied()
            .filter(|load| rounds::wants_round(&self.board, *load, now))
            .collect()
    }

    /// The task that loads the present round of the load with this name. It may have ended in doubt.
    pub(crate) fn round_of_load(&self, name: &str) -> Option<&Task> {
        let gathering = self.board.queues.keys().map(|load| self.board.task(*load));
        let round = gathering
            .filter(|task| task.name == name)
            .find_map(|task| task.gather.as_ref()?.round.as_ref())?;
        Some(self.board.task(round.tasks.end - 1))
    }

    /// Records that the job was reset while this run was active. The caller stores the outline.
    pub(crate) fn supersede(&mut self) {
        self.board.run.outline.superseded = true;
    }

    /// Records an attempt's progress. That decides nothing, so it is not an event and need not be stored.
    pub(crate) fn note_progress(&mut self, lease: &Lease, progress: Progress, now: Timestamp) {
        if self.board.run.leased(lease).is_none() {
            return;
        }
        let task = &mut self.board.run.tasks[lease.task];
        // A restarted agent that resumes sending its buffered rows counts its bytes anew.
        if progress.counts.wire_bytes < task.counts.wire_bytes {
            task.earlier_wire_bytes += task.counts.wire_bytes;
        }
        let pace = task.pace.take_if(|pace| pace.attempt == lease.attempt);
        let mut pace = pace.unwrap_or_else(|| Pace::new(lease.attempt, progress.counts, now));
        pace.note(progress.counts, progress.bytes_left, now);
        task.pace = Some(pace);
        task.counts = progress.counts;
        task.tables = progress.tables;
        task.notes = progress.notes;
        task.digest = progress.digest;
        task.batch_kind = progress.batch_kind;
        task.has_several_shapes = progress.has_several_shapes;
    }

    /// Applies an event, and then does whatever has become possible or due.
    pub(crate) fn advance(&mut self, event: Event, world: &World<'_>) -> Transition {
        let outline_before = self.board.run.outline.clone();
        let first_new = self.board.run.tasks.len();
        let permit = self.apply(event, world.now);
        let mut settled_rounds = Vec::new();
        let was_running = self.board.run.outline.state == RunState::Running;
        if was_running {
            self.board.to_visit.extend(self.timers.take_due(world.now));
            while let Some(index) = self.board.to_visit.pop_first() {
                settled_rounds.extend(self.visit(index, world));
            }
            self.end_if_done(world.now);
        }
        let changes = state_changes(&self.board, &settled_rounds, &mut self.moved, world.now);
        let released = site_outcome::released_agents(&self.board);
        let has_just_ended = was_running && self.board.run.outline.state != RunState::Running;
        let sites = site_outcome::outcomes(&self.board, &released, has_just_ended);
        let before = std::mem::take(&mut self.board.before);
        let effects = self.effects(&before, permit);
        Transition { effects, changes, before, first_new, outline_before, has_just_ended, released, sites }
    }

    /// Undoes the last event, whose changes could not be stored.
    pub(crate) fn roll_back(&mut self, transition: Transition) {
        let mut tasks = std::mem::take(&mut self.board.run.tasks);
        for (index, task) in transition.before {
            tasks[index] = task;
        }
        tasks.truncate(transition.first_new);
        let leaving = std::mem::take(&mut self.leaving);
        *self = Self { leaving, ..Self::new(Run { outline: transition.outline_before, tasks }) };
    }

    /// The orders that follow from the changes of some tasks.
    fn effects(&self, before: &BTreeMap<usize, Task>, permit: Option<Lease>) -> Vec<Effect> {
        let run = &self.board.run;
        // The lease may have run out in the same moment, and then gets no permit.
        let mut effects =
            Vec::from_iter(permit.filter(|lease| run.leased(lease).is_some()).map(Effect::Commit));
        let mut assignments = Vec::new();
        for (&index, earlier) in before {
            let earlier_lease = Lease { attempt: earlier.attempt, ..run.lease(index) };
            let is_same_lease = earlier.is_leased() && run.leased(&earlier_lease).is_some();
            if earlier.is_leased() && !is_same_lease {
                effects.push(Effect::Release { lease: earlier_lease, agent: earlier.agent.clone() });
            }
            if run.tasks[index].is_leased() && !is_same_lease {
                assignments.push(Effect::Assign(run.lease(index)));
            }
        }
        effects.extend(assignments);
        effects
    }

    /// Records an event. Returns the lease that is to get a commit permit, if there is one.
    fn apply(&mut self, event: Event, now: Timestamp) -> Option<Lease> {
        let board = &mut self.board;
        let state = board.run.outline.state;
        match event {
            Event::Restarted => {
                for index in 0..board.run.tasks.len() {
                    if !board.task(index).has_ended() {
                        board.update(index, |task| task.restart_timeouts(now));
                    }
                }
            }
            Event::Presence(agent) => self.visit_tasks_of(&agent),
            Event::LeaveOut(agent) => {
                self.visit_tasks_of(&agent);
                self.leaving.insert(agent);
            }
            Event::Connected { agent, held, is_same_process } => {
                self.end_lost_attempts(&agent, &held, is_same_process, now);
                self.visit_tasks_of(&agent);
            }
            Event::StartRound { load, batch } => rounds::start_round(board, load, batch, now),
            Event::RefuseRounds { load, fault } if rounds::wants_round(board, load, now) => {
                board.update(load, |task| task.end_as(Phase::Failed, Some(fault)));
            }
            Event::Announced(lease) if board.run.leased(&lease).is_some() => {
                board.update(lease.task, |task| task.announced = lease.attempt);
            }
            Event::Prepared(lease)
                if board.run.leased(&lease).is_some_and(|task| !task.is_following_input()) =>
            {
                // A transfer that reads a change log asks too, before it drops a replication slot, but only to learn
                // that its lease is still current.
                if board.task(lease.task).kind == StepKind::Load && !rounds::pass_trial(board, lease.task) {
                    board.update(lease.task, Task::permit_commit);
                }
                return Some(lease);
            }
            Event::Finished { lease, counts, outcome } if board.run.leased(&lease).is_some() => {
                board.update(lease.task, |task| finish_attempt(task, counts, outcome, now));
            }
            Event::Cancel if state == RunState::Running => {
                board.run.outline.cancelling = true;
                board.to_visit.extend(0..board.run.tasks.len());
            }
            Event::Cancel => {
                let outline = &mut board.run.outline;
                outline.abandoned |= std::mem::take(&mut outline.totals.is_in_doubt);
            }
            Event::Retry if matches!(state, RunState::Failed | RunState::Cancelled) => retry::reopen(board),
            // A tick has nothing to record. The other events here are repeated or late, and count for nothing.
            Event::Tick
            | Event::RefuseRounds { .. }
            | Event::Announced(_)
            | Event::Prepared(_)
            | Event::Finished { .. }
            | Event::Retry => {}
        }
        None
    }

    /// The tasks that this agent has, or could get from a pool.
    fn tasks_of(&self, agent: &AgentName) -> Vec<usize> {
        let own = self.board.agents.get(agent).into_iter().flat_map(|counts| &counts.tasks);
        own.chain(&self.board.pooled).copied().collect()
    }

    fn visit_tasks_of(&mut self, agent: &AgentName) {
        let tasks = self.tasks_of(agent);
        self.board.to_visit.extend(tasks);
    }

    /// Ends each attempt of `agent` whose lease its new session does not hold.
    fn end_lost_attempts(
        &mut self,
        agent: &AgentName,
        held: &[Lease],
        is_same_process: bool,
        now: Timestamp,
    ) {
        for index in self.tasks_of(agent) {
            let task = self.board.task(index);
            if task.agent != *agent || !task.is_leased() || held.contains(&self.board.run.lease(index)) {
                continue;
            }
            if is_same_process && task.phase == Phase::Running {
                self.board.update(index, |task| task.assign_again(now));
            } else {
                let fault = fault!(Interrupted, "agent `{agent}` restarted while it ran the step");
                self.board.update(index, |task| task.fail(fault.with_hint("check its log"), now));
            }
        }
    }

    /// Lets one task start or end, if it can. Returns a round that this has settled.
    fn visit(&mut self, index: usize, world: &World<'_>) -> Option<Round> {
        let board = &mut self.board;
        if board.task(index).has_ended() {
            self.timers.set(index, None);
            return None;
        }
        if board.task(index).duty == Duty::Gather {
            return rounds::visit_gather(board, index, world.now);
        }
        let is_continuous = board.run.outline.continuous;
        let mut task = board.task(index).clone();
        let can_leave = task.is_independent && !matches!(task.phase, Phase::Committing | Phase::Gathering);
        if can_leave && self.leaving.contains(&task.agent) {
            let fault = fault!(Cancelled, "agent `{}` was left out, to be reset or retired", task.agent);
            task.give_up(Phase::Missing, fault, world.now);
        } else if can_leave && board.doubts > 0 && !board.run.outline.cancelling {
            // Only a retry settles the doubt, and no run can start before that. So this one waits for no slow site.
            let fault =
                fault!(Cancelled, "agent `{}` was left out, since a load may have committed", task.agent);
            task.give_up(Phase::Missing, fault, world.now);
        } else if task.duty == Duty::Share {
            rounds::visit_share(&mut task, board, world.now);
        } else {
            if board.run.outline.cancelling {
                task.cancel(world.now);
            }
            pipelining::update(&mut task, board, world);
            dependencies::resolve(&mut task, board, world.now);
            let is_online = pool::choose_agent(&mut task, board, world);
            task.keep_time(world, is_online, is_continuous);
        }
        self.timers.set(index, task.next_alarm(world, is_continuous));
        board.replace(index, task);
        None
    }

    /// Ends the run once all its tasks have ended, with the state that follows from theirs.
    fn end_if_done(&mut self, now: Timestamp) {
        let board = &mut self.board;
        if board.open > 0 {
            return;
        }
        // A log that could not be released does not fail the run, since the next run releases it. A load's gathering
        // task speaks for its rounds.
        let tasks = || board.run.tasks.iter().filter(|task| task.duty != Duty::Release && !task.is_round());
        let has_rows = |task: &&Task| task.duty == Duty::Step || task.is_drain();
        let succeeded = tasks().filter(has_rows).filter(|task| task.phase == Phase::Succeeded);
        let succeeded_steps: BTreeSet<usize> = succeeded.map(|task| task.step).collect();
        let has_failed_everywhere = |task: &Task| {
            let has_failed = has_rows(&task) && matches!(task.phase, Phase::Failed | Phase::Unknown);
            has_failed && !succeeded_steps.contains(&task.step) && !board.run.outline.has_some_sites
        };
        let state = if tasks().all(|task| task.phase == Phase::Succeeded) {
            RunState::Succeeded
        } else if !tasks().any(|task| task.blocks_later_steps() || has_failed_everywhere(task)) {
            RunState::Partial
        } else if board.run.outline.cancelling && !tasks().any(|task| task.phase == Phase::Unknown) {
            RunState::Cancelled
        } else {
            RunState::Failed
        };
        board.run.outline.totals = board.run.totals();
        board.run.outline.state = state;
        board.run.outline.ended = Some(now);
    }
}

/// Records the outcome that an agent has reported for the task's current attempt.
fn finish_attempt(task: &mut Task, counts: Counts, outcome: Result<Option<Position>>, now: Timestamp) {
    task.counts = counts;
    let feeds_a_load = !task.moves_with.is_empty() || !task.site_cursors.is_empty();
    match outcome {
        // A transfer with a cursor must say how far it has read.
        Ok(None) if task.fingerprint.is_some() && feeds_a_load => {
            task.fail(fault!(Internal, "the agent reported no position"), now);
        }
        Err(fault) => task.fail(fault, now),
        // A load cannot have succeeded with rows that are not sealed.
        Ok(_) if task.is_following_input() => task.withdraw(),
        Ok(position) => {
            task.position = position;
            task.succeed(now);
        }
    }
}
