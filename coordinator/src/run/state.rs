//! A run as it is stored: its outline, and its tasks.
//!
//! An agent works on an attempt under a *lease*. A load is *in doubt* if it had the coordinator's consent to commit,
//! and its outcome was lost. A *stage* is the tasks that do the same on all agents of a pattern. A *round* is one
//! commit of a load that takes its sites' rows as they arrive.

use std::collections::BTreeMap;
use std::ops::Range;

use rowferry_core::{AgentName, Lease, RunId};
use rowferry_job::{Job, Params, StepKind};
use serde::{Deserialize, Serialize};

use super::duty::Duty;
use super::phase::Phase;
use super::records::{BacklogKey, SealedPart};
use super::task::{Round, ShareRows, Task, TaskInput};
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub outline: RunOutline,
    pub tasks: Vec<Task>,
}

/// All of a run but its tasks. That is enough for lists and for housekeeping.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunOutline {
    pub id: RunId,
    pub job: String,
    pub project: String,
    pub job_version: u32,
    pub params: Params,
    pub state: RunState,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    /// A continuous schedule has started the run.
    pub continuous: bool,
    /// Other runs look after some of the job's sites, so this one has not failed even if all of its own do.
    #[serde(default)]
    pub has_some_sites: bool,
    /// A user has cancelled the run, which stays active until its commits and removals have ended.
    pub(super) cancelling: bool,
    /// A user has chosen not to find out whether its loads in doubt have committed.
    pub(super) abandoned: bool,
    /// The job was reset or deleted after this run, so a retry may only settle its doubts.
    pub superseded: bool,
    /// These are added up when the run ends.
    #[serde(default)]
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    /// The rows that loads have committed.
    pub written: u64,
    pub rejected: u64,
    /// A load may have committed, so that a new run could load the same rows again.
    pub is_in_doubt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunState {
    Running,
    Succeeded,
    /// The run has succeeded without some sites, which were offline, were busy or have failed.
    Partial,
    Failed,
    Cancelled,
}

impl RunState {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Partial => "partial",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Run {
    /// Makes a running run of these tasks. The caller sets its version and parameters.
    pub(crate) fn new(id: RunId, job: &Job, tasks: Vec<Task>, now: Timestamp) -> Self {
        let outline = RunOutline {
            id,
            job: job.name.clone(),
            project: job.project.clone(),
            job_version: 0,
            params: Params::new(),
            state: RunState::Running,
            started: now,
            ended: None,
            continuous: false,
            has_some_sites: false,
            cancelling: false,
            abandoned: false,
            superseded: false,
            totals: Totals::default(),
        };
        Self { outline, tasks }
    }

    /// The indexes of the tasks, by step and agent, and then in the order in which they run.
    pub(crate) fn in_order(&self) -> impl Iterator<Item = usize> + use<> {
        let mut order = Vec::from_iter(0..self.tasks.len());
        order.sort_by_key(|index| {
            let task = &self.tasks[*index];
            (task.step, task.member(), !task.is_drain())
        });
        order.into_iter()
    }

    /// The indexes of a stage's tasks.
    pub(crate) fn stage(&self, stage: usize) -> Range<usize> {
        stage..stage + self.tasks[stage..].iter().take_while(|task| task.stage == stage).count()
    }

    /// The parts of each work table that a task reads.
    pub(crate) fn inputs(&self, task: &Task) -> Vec<Vec<SealedPart>> {
        let parts = |input: &TaskInput| match input {
            // A pipelined load's input has no count of rows yet.
            TaskInput::Stage(writer) if task.is_following_input() => {
                vec![SealedPart::new(self.lease(*writer), 0, None)]
            }
            TaskInput::Stage(stage) => self.stage(*stage).filter_map(|writer| self.output(writer)).collect(),
            TaskInput::Stored(parts) => parts.clone(),
            TaskInput::Sites(_) | TaskInput::RoundMap(_) => Vec::new(),
        };
        task.inputs.iter().map(parts).collect()
    }

    /// The agents of a pattern that have been left out of a task's input with this index.
    pub(crate) fn absent_agents(&self, task: &Task, input: usize) -> Vec<&AgentName> {
        let Some(TaskInput::Stage(stage)) = task.inputs.get(input) else { return Vec::new() };
        let writers = self.tasks[self.stage(*stage)].iter();
        writers.filter(|writer| writer.is_left_out()).map(|writer| &writer.agent).collect()
    }

    /// What the task at `index` has written, if it has succeeded.
    pub(super) fn output(&self, index: usize) -> Option<SealedPart> {
        let task = &self.tasks[index];
        if task.phase != Phase::Succeeded {
            return None;
        }
        Some(SealedPart::new(self.lease(index), task.counts.written, task.member().cloned()))
    }

    /// What some tasks have written, by the name of their step.
    pub(super) fn outputs(
        &self,
        writers: impl IntoIterator<Item = usize>,
    ) -> BTreeMap<String, Vec<SealedPart>> {
        let mut parts = BTreeMap::<String, Vec<SealedPart>>::new();
        for writer in writers {
            parts.entry(self.tasks[writer].name.clone()).or_default().extend(self.output(writer));
        }
        parts
    }

    /// The round to which a task belongs, while that is under way.
    pub(crate) fn round_of(&self, task: &Task) -> Option<&Round> {
        let Duty::Round { load, .. } = task.duty else { return None };
        self.tasks[load].gather.as_ref()?.round.as_ref()
    }

    /// Where a share's rows are, or will be, in its load's backlog.
    pub(crate) fn backlog_key(&self, share: &Task) -> BacklogKey {
        match share.share.as_ref().map(|share| &share.rows) {
            Some(ShareRows::Waiting(waiting)) => waiting.key(),
            _ => BacklogKey { site: Some(share.agent.clone()), run: self.outline.id.clone() },
        }
    }

    /// The lease of a task's latest attempt. If that has succeeded, the lease names the task's work table.
    pub(crate) fn lease(&self, task: usize) -> Lease {
        Lease { run: self.outline.id.clone(), task, attempt: self.tasks[task].attempt }
    }

    /// The task that is being worked on under `lease`, or `None` if that lease is over.
    pub(crate) fn leased(&self, lease: &Lease) -> Option<&Task> {
        self.tasks
            .get(lease.task)
            .filter(|task| lease.run == self.outline.id && task.attempt == lease.attempt && task.is_leased())
    }

    /// Says for each task whether its counts and its rejects belong to the run's. Those of a round that was tried again
    /// do not. A map that feeds several loads runs once for each, and only the copy that has read the most counts.
    pub(crate) fn counted_tasks(&self) -> Vec<bool> {
        let copy_of = |task: &Task| match task.duty {
            Duty::Round { load, .. } => Some(load),
            _ => None,
        };
        let is_repeatable_map = |task: &Task| task.kind == StepKind::Map && !task.is_drain();
        let mut rows_by_map = BTreeMap::<usize, BTreeMap<Option<usize>, u64>>::new();
        for task in self.tasks.iter().filter(|task| is_repeatable_map(task) && !task.is_void) {
            *rows_by_map.entry(task.step).or_default().entry(copy_of(task)).or_default() += task.counts.read;
        }
        let is_counted = |task: &Task| {
            if task.is_void || !is_repeatable_map(task) {
                return !task.is_void;
            }
            let copies = rows_by_map.get(&task.step).into_iter().flatten();
            copies.rev().max_by_key(|(_, rows)| **rows).is_some_and(|(copy, _)| *copy == copy_of(task))
        };
        self.tasks.iter().map(is_counted).collect()
    }

    /// Adds up the tasks as they are now.
    pub(crate) fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (task, is_counted) in self.tasks.iter().zip(self.counted_tasks()) {
            if is_counted {
                totals.rejected += task.counts.rejected;
            }
            if task.kind == StepKind::Load && task.phase == Phase::Succeeded {
                totals.written += task.counts.written;
            }
            // A site's own load keeps its doubt in its backlog, and holds up no run.
            let may_have_committed = task.in_doubt || task.phase == Phase::Committing;
            totals.is_in_doubt |= may_have_committed && !task.is_optional() && !self.outline.abandoned;
        }
        totals
    }
}
