//! An active run, with the indexes that let an event touch only the tasks that it concerns.
//!
//! Every change of a task goes through [`Board::replace`]. That keeps the indexes right, remembers the task as it was,
//! and lists the tasks that must be *visited* because they may be able to go on. Nothing here is stored, since it all
//! follows from the tasks.
//!
//! A *stage* is the tasks that do the same on all agents of a pattern. A *share* is one site's batch for a load that
//! takes its sites' rows in rounds. A task is *open* until it has ended.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::AgentName;
use rowferry_job::StepKind;

use super::duty::Duty;
use super::phase::Phase;
use super::state::Run;
use super::task::Task;
use crate::time::Timestamp;

/// How a stage's tasks stand.
#[derive(Clone, Copy, Default)]
pub(super) struct StageCounts {
    pub size: usize,
    pub open: usize,
    pub succeeded: usize,
    /// The tasks that have ended so that later steps cannot run.
    pub blocking: usize,
}

/// The shares of one load.
#[derive(Default)]
pub(super) struct ShareQueue {
    /// Those that can go into a round, each as its group, the time until which it waits for company, and its index.
    pub ready: BTreeSet<(u32, Timestamp, usize)>,
    /// The sites whose first batch is not ready yet.
    pub awaited_sites: usize,
}

#[derive(Default)]
pub(super) struct AgentCounts {
    pub tasks: Vec<usize>,
    pub open: usize,
    pub leases: usize,
    pub left_out: usize,
}

pub(super) struct Board {
    pub run: Run,
    stages: BTreeMap<usize, StageCounts>,
    /// The tasks that need each stage.
    waiters: BTreeMap<usize, Vec<usize>>,
    /// The tasks that follow each task.
    followers: BTreeMap<usize, Vec<usize>>,
    /// The queue of each load that takes rounds, by the index of its gathering task.
    pub queues: BTreeMap<usize, ShareQueue>,
    /// A task of a pool counts only with its lease, and a gathering task not at all.
    pub agents: BTreeMap<AgentName, AgentCounts>,
    /// The open tasks that run in a pool.
    pub pooled: BTreeSet<usize>,
    discards: Vec<usize>,
    pub open: usize,
    pub open_discards: usize,
    /// The open tasks for which a later run of the job has to wait.
    pub open_central: usize,
    pub open_site_transfers: usize,
    /// The central loads that have ended without knowing whether they have committed.
    pub doubts: usize,
    pub to_visit: BTreeSet<usize>,
    /// The tasks that the present event has changed, as they were before it.
    pub before: BTreeMap<usize, Task>,
}

/// Adds one to a count, or takes one away, if the condition holds.
fn count(number: &mut usize, condition: bool, is_added: bool) {
    if condition && is_added {
        *number += 1;
    } else if condition {
        *number -= 1;
    }
}

impl Board {
    /// Indexes a run. All its tasks are to be visited.
    pub(super) fn new(mut run: Run) -> Self {
        let tasks = std::mem::take(&mut run.tasks);
        let mut board = Self {
            run,
            stages: BTreeMap::new(),
            waiters: BTreeMap::new(),
            followers: BTreeMap::new(),
            queues: BTreeMap::new(),
            agents: BTreeMap::new(),
            pooled: BTreeSet::new(),
            discards: Vec::new(),
            open: 0,
            open_discards: 0,
            open_central: 0,
            open_site_transfers: 0,
            doubts: 0,
            to_visit: BTreeSet::new(),
            before: BTreeMap::new(),
        };
        for task in tasks {
            board.push(task);
        }
        board
    }

    /// Adds a task at the end.
    pub(super) fn push(&mut self, task: Task) {
        let index = self.run.tasks.len();
        self.stages.entry(task.stage).or_default().size += 1;
        for need in &task.needs {
            self.waiters.entry(*need).or_default().push(index);
        }
        for followed in &task.follows {
            self.followers.entry(*followed).or_default().push(index);
        }
        if task.duty == Duty::Gather {
            self.queues.entry(index).or_default();
        } else if task.pool.is_none() {
            self.agents.entry(task.agent.clone()).or_default().tasks.push(index);
        }
        if task.duty == Duty::Discard {
            self.discards.push(index);
        }
        self.run.tasks.push(task);
        self.tally(index, true);
        self.to_visit.insert(index);
    }

    pub(super) fn task(&self, index: usize) -> &Task {
        &self.run.tasks[index]
    }

    pub(super) fn counts(&self, stage: usize) -> StageCounts {
        self.stages.get(&stage).copied().unwrap_or_default()
    }

    pub(super) fn followers(&self, index: usize) -> &[usize] {
        self.followers.get(&index).map_or(&[], Vec::as_slice)
    }

    /// Whether the steps that need this stage cannot run. They can without some sites, but not without all.
    pub(super) fn is_blocked(&self, stage: usize) -> bool {
        let counts = self.counts(stage);
        // Only the sites that are behind have a task for an earlier run's rows.
        let may_lose_all = self.task(stage).is_drain();
        counts.blocking > 0 || (counts.open == 0 && counts.succeeded == 0 && !may_lose_all)
    }

    /// Whether all of these stages have ended so that the steps after them can run.
    pub(super) fn have_succeeded(&self, stages: &[usize]) -> bool {
        stages.iter().all(|stage| self.counts(*stage).open == 0 && !self.is_blocked(*stage))
    }

    /// Changes one task.
    pub(super) fn update(&mut self, index: usize, change: impl FnOnce(&mut Task)) {
        let mut task = self.task(index).clone();
        change(&mut task);
        self.replace(index, task);
    }

    pub(super) fn replace(&mut self, index: usize, task: Task) {
        if task == *self.task(index) {
            return;
        }
        let stage = task.stage;
        let was_blocked = self.is_blocked(stage);
        self.tally(index, false);
        let earlier = std::mem::replace(&mut self.run.tasks[index], task);
        self.tally(index, true);
        let has_just_ended = self.task(index).has_ended() && !earlier.has_ended();
        self.before.entry(index).or_insert(earlier);

        self.to_visit.insert(index);
        let counts = self.counts(stage);
        // A pipelined load follows every change of its one input.
        if counts.size == 1 || counts.open == 0 || self.is_blocked(stage) != was_blocked {
            self.to_visit.extend(self.waiters.get(&stage).into_iter().flatten());
        }
        if has_just_ended {
            self.visit_what_follows(index);
        }
    }

    fn visit_what_follows(&mut self, index: usize) {
        self.to_visit.extend(self.followers.get(&index).into_iter().flatten());
        if self.open == self.open_discards && self.task(index).duty != Duty::Discard {
            self.to_visit.extend(&self.discards);
        }
        let task = &self.run.tasks[index];
        if task.phase == Phase::Unknown && !task.is_optional() {
            self.to_visit.extend(0..self.run.tasks.len());
        }
        if let Duty::Round { load, .. } = task.duty {
            self.to_visit.insert(load);
        }
        if let Some(share) = &task.share
            && self.counts(task.stage).open == 0
        {
            self.to_visit.insert(share.load);
        }
        if let Some(shares) = task.gather.as_ref().and_then(|gather| gather.shares) {
            self.to_visit.extend(self.run.stage(shares));
        }
    }

    /// Adds a task's present state to the indexes, or takes it out of them.
    fn tally(&mut self, index: usize, is_added: bool) {
        let task = &self.run.tasks[index];
        let is_open = !task.has_ended();
        let stage = self.stages.entry(task.stage).or_default();
        count(&mut stage.open, is_open, is_added);
        count(&mut stage.succeeded, task.phase == Phase::Succeeded, is_added);
        count(&mut stage.blocking, task.blocks_later_steps(), is_added);

        count(&mut self.open, is_open, is_added);
        count(&mut self.open_discards, is_open && task.duty == Duty::Discard, is_added);
        count(&mut self.doubts, task.phase == Phase::Unknown && !task.is_optional(), is_added);
        let waits_for_sites = task.is_independent || task.phase == Phase::Gathering;
        count(&mut self.open_central, is_open && !waits_for_sites, is_added);
        let is_site_transfer = task.is_optional() && task.kind == StepKind::Transfer;
        count(
            &mut self.open_site_transfers,
            is_open && is_site_transfer && task.duty == Duty::Step,
            is_added,
        );

        if task.duty != Duty::Gather {
            let agent = self.agents.entry(task.agent.clone()).or_default();
            count(&mut agent.open, is_open && task.pool.is_none(), is_added);
            count(&mut agent.leases, task.is_leased(), is_added);
            count(&mut agent.left_out, task.is_left_out() && task.duty != Duty::Release, is_added);
            if is_added && is_open && task.pool.is_some() {
                self.pooled.insert(index);
            } else {
                self.pooled.remove(&index);
            }
        }
        if let Some(share) = &task.share {
            let queue = self.queues.entry(share.load).or_default();
            count(&mut queue.awaited_sites, share.is_first && task.phase == Phase::Pending, is_added);
            if let Phase::Waiting { until } = task.phase {
                let place = (share.group, until, index);
                if is_added {
                    queue.ready.insert(place);
                } else {
                    queue.ready.remove(&place);
                }
            }
        }
    }
}
