//! A task is one step on one agent within a run. This file has its data, and `attempts.rs` has its transitions.
//! Tasks refer to each other by their index in the run. A *stage* is the tasks that do the same on all agents of a
//! pattern, and is known by the index of its first task. Any other task is a stage by itself.
//!
//! A *position* is how far a step has read, and `X` is the buffer that its script keeps between runs. A *pipelined*
//! load reads its input while that is still being written, before it is *sealed*. A *commit permit* is the
//! coordinator's consent that a load may commit.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{AgentName, Counts, Fault, Position, RunId};
use rowferry_job::{Action, Fingerprint, Params, Policy, Step, StepKind};
use serde::{Deserialize, Serialize};

use super::duty::Duty;
use super::pace::Pace;
use super::phase::{Phase, Pipelining};
use super::records::{BacklogBatch, Batch, BatchKind, LoadTargets, SealedPart, stream_name};
use crate::steps;
use crate::time::Timestamp;

/// A run of a large fleet stores thousands of tasks, so a field that has its default is left out.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Task {
    /// The index of the step in the job.
    pub step: usize,
    /// The name of the step.
    pub name: String,
    pub kind: StepKind,
    pub agent: AgentName,
    /// The pattern of agents from which one is chosen for each attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pool: Option<String>,
    /// The step runs on every agent of a pattern, and this task is for one of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_member: bool,
    /// The task concerns its own site alone, so later runs need not wait for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_independent: bool,
    /// The task was left out when the run started, and a retry does not take it up.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_excluded: bool,
    /// The table or file that the receipt shows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub table: Option<String>,
    /// What the task does with its step, such as running or planning it.
    pub duty: Duty,
    pub stage: usize,
    /// The stages that must end before this task starts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs: Vec<usize>,
    /// The single tasks that must succeed before it starts, such as the load of its site's batch before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub follows: Vec<usize>,
    /// The step is `after` one that goes on without some sites, so it must not run at a site that was left out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_own_site: bool,
    /// Where the rows for each of the step's inputs come from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inputs: Vec<TaskInput>,
    /// For a load, these are the stages with a cursor whose rows reach it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cursors: Vec<usize>,
    /// The stages with a cursor whose positions move together, and whose rows reach this task or its loads.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moves_with: Vec<usize>,
    /// Another cursor of the same site moves with this one and with all other sites'. If this one failed and were left
    /// out, a join would lose that other cursor's rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub must_not_fail: bool,
    /// For the cursor of an independent site, these tasks of that site move together instead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub site_cursors: Vec<usize>,
    /// The keys of the job on which the step's position depends. Only a step with a cursor or with X has them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: Option<Fingerprint>,
    /// Where the step stands after this task's rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub position: Option<Position>,
    /// What a cursor has found.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch_kind: BatchKind,
    /// A map has written one table in several parts, because the columns of its sites differ.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_several_shapes: bool,
    /// For a step with a cursor, these are the loads that get its rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub loads: Option<LoadTargets>,
    /// A load's target, as `connection/table`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: String,
    /// The most rows that a plan or a preview needs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limit: Option<u64>,
    /// Which of a step's several tables a preview shows. An empty name means the first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only: Option<String>,
    pub policy: Policy,
    /// What a load commits. It never changes, which is why a retry cannot load twice.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch: Option<Batch>,
    /// The later runs whose waiting rows are loaded as part of `batch`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub appended: Vec<RunId>,
    /// This is set for the duty `Gather`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gather: Option<Box<Gather>>,
    /// This is set for the duty `Share`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub share: Option<Box<Share>>,
    /// The task belongs to a round that has failed, and whose rows were tried again in other rounds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_void: bool,
    pub phase: Phase,
    /// The number of the latest attempt, from 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The attempts that have failed since the run was started or retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) failures: u32,
    /// The attempts that never reached their agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) lost_assignments: u32,
    /// The latest attempt that has announced its work table to a pipelined load, or 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub announced: u32,
    #[serde(rename = "head_start")]
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) pipelining: Pipelining,
    /// An attempt had its commit permit, and nobody knows yet whether it committed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_doubt: bool,
    /// When the step's time is up. The time starts when its inputs are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deadline: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offline_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub started: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub counts: Counts,
    /// How fast the latest attempt gets on, once it has reported.
    #[serde(skip)]
    pub pace: Option<Pace>,
    /// The bytes that earlier attempts, and earlier processes of this attempt, have sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_wire_bytes: u64,
    /// A hash of all the rows that a transfer has read, by which `verify` sees whether the source has changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub digest: String,
    /// The counts of each table, once a step with several has succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tables: BTreeMap<String, Counts>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<Fault>,
}

/// Where one of a task's input work tables comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TaskInput {
    /// Each task of this stage writes a part of it.
    Stage(usize),
    /// These parts have been written already.
    Stored(Vec<SealedPart>),
    /// Only in [`Gather::steps`]: what the round's sites have sent with the transfer of this name.
    Sites(String),
    /// Only there: the output of the round's map that has this index among them.
    RoundMap(usize),
}

/// A load that takes its sites' rows in *rounds*. A round is one commit of the batches that some sites have ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gather {
    /// The maps and then the load, which are copied for each round.
    pub steps: Vec<Task>,
    /// The stage of the load's shares, unless it has none.
    pub shares: Option<usize>,
    pub round: Option<Round>,
    /// The load has said that it must get all sites' rows at once.
    pub waits_for_all: bool,
    /// Such a round of all sites has failed, and its halves have been tried without a commit.
    pub has_made_trials: bool,
    /// The greatest [`Share::group`] so far.
    pub last_group: u32,
}

/// The round that is under way, or whose commit is in doubt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Round {
    /// The indexes of its tasks. The last is the load's.
    pub tasks: std::ops::Range<usize>,
    pub shares: Vec<usize>,
    /// Other sites' rows follow in another round.
    pub awaits_sites: bool,
    /// The round only finds out whether the load would take these shares, and gets no commit permit.
    pub is_trial: bool,
}

/// One batch of one site, for a load that takes rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    /// The index of the load's gathering task.
    pub load: usize,
    pub rows: ShareRows,
    /// It is the site's first batch for this load in this run.
    pub is_first: bool,
    /// Only shares of one group go into a round together, and lower groups go first.
    pub group: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ShareRows {
    /// These tasks of the same run read the rows.
    Read(Vec<usize>),
    /// An earlier run has read them.
    Waiting(Box<BacklogBatch>),
}

impl Task {
    /// Makes the task that runs the step with this index. Its references to stages start as indexes of steps.
    pub(super) fn new(index: usize, step: &Step) -> Self {
        Self {
            step: index,
            name: step.name.clone(),
            kind: step.action.kind(),
            agent: step.agent.one().cloned().unwrap_or_else(AgentName::local),
            pool: step.pool.as_ref().map(ToString::to_string),
            is_member: step.agent.is_pattern(),
            is_independent: false,
            is_excluded: false,
            table: step.action.table(),
            duty: Duty::Step,
            stage: index,
            needs: step.needs.clone(),
            follows: Vec::new(),
            needs_own_site: false,
            inputs: step.inputs.iter().map(|input| TaskInput::Stage(input.step)).collect(),
            cursors: step.cursors.clone(),
            moves_with: step.moves_with.clone(),
            must_not_fail: false,
            site_cursors: Vec::new(),
            fingerprint: steps::fingerprint(step),
            position: None,
            batch_kind: BatchKind::Any,
            has_several_shapes: false,
            loads: None,
            target: steps::target(step),
            limit: None,
            only: None,
            policy: step.policy,
            batch: None,
            appended: Vec::new(),
            gather: None,
            share: None,
            is_void: false,
            phase: Phase::Pending,
            attempt: 0,
            failures: 0,
            lost_assignments: 0,
            announced: 0,
            pipelining: if can_be_pipelined(step) { Pipelining::Possible } else { Pipelining::Impossible },
            in_doubt: false,
            deadline: None,
            offline_since: None,
            started: None,
            ended: None,
            counts: Counts::default(),
            pace: None,
            earlier_wire_bytes: 0,
            digest: String::new(),
            tables: BTreeMap::new(),
            notes: Vec::new(),
            error: None,
        }
    }

    /// Makes a task that is tried once, waits only briefly for its agent, and moves no position. That suits a task for
    /// which a user is waiting, or on which nothing depends.
    pub(super) fn new_best_effort(index: usize, step: &Step) -> Self {
        let mut task = Self::new(index, step);
        task.policy.retries = 0;
        task.policy.wait = task.policy.wait.min(Duration::from_secs(5));
        task.moves_with.clear();
        task.pipelining = Pipelining::Impossible;
        task
    }

    /// The task's agent, if the step runs on a pattern of agents.
    pub(crate) fn member(&self) -> Option<&AgentName> {
        self.is_member.then_some(&self.agent)
    }

    /// The name under which a load's batches are counted.
    pub(crate) fn stream(&self) -> String {
        stream_name(&self.name, self.member())
    }

    /// The agent under whose name the position is stored. A pool's agent changes, so `local` stands in for it.
    pub(crate) fn position_agent(&self) -> AgentName {
        if self.pool.is_some() { AgentName::local() } else { self.agent.clone() }
    }

    /// A load's target, as `agent/connection/table`.
    pub(crate) fn placed_target(&self) -> String {
        format!("{}/{}", self.position_agent(), self.target)
    }

    /// What users are shown as the task's agent. That is its pool until the first attempt has started.
    pub(crate) fn host(&self) -> String {
        match &self.pool {
            Some(pool) if self.attempt == 0 => pool.clone(),
            _ => self.agent.to_string(),
        }
    }

    /// Says in which step and on which agent a fault happened.
    pub(crate) fn locate(&self, fault: Fault) -> Fault {
        fault.within(format_args!("step `{}` on `{}`", self.name, self.host()))
    }

    /// Names the agent, or the agents, that would have to be online for the task to continue.
    pub(crate) fn describe_awaited_agent(&self) -> String {
        match &self.pool {
            Some(pool) if !self.is_leased() => format!("every agent of pool `{pool}`"),
            _ => format!("agent `{}`", self.agent),
        }
    }

    /// For a task that removes a transient target (one that exists only during the run), this finds the task that loads
    /// it.
    pub(crate) fn discarded_load<'a>(&self, tasks: &'a [Self]) -> Option<&'a Self> {
        if self.duty != Duty::Discard {
            return None;
        }
        tasks.get(*self.follows.first()?)
    }

    /// The parameters with which the task's rows were read, if they may differ from those of its run.
    pub(crate) fn earlier_params(&self) -> Option<&Params> {
        match &self.duty {
            Duty::Drain { params } | Duty::Round { params, .. } => Some(params),
            _ => None,
        }
    }

    pub(crate) fn is_round(&self) -> bool {
        matches!(self.duty, Duty::Round { .. })
    }

    /// Whether the task is a site's own part of the run: its transfer, its load, or its share of a central load.
    pub(crate) fn is_site_work(&self) -> bool {
        let does_work = matches!(self.duty, Duty::Step | Duty::Drain { .. } | Duty::Share);
        does_work && (self.is_member || self.kind == StepKind::Transfer)
    }

    /// Whether the run can go on without this task, because its step has `missing: skip`.
    pub(crate) fn is_optional(&self) -> bool {
        self.is_member && self.policy.skips_missing && self.duty != Duty::Discard
    }

    /// Whether the run has gone on without this task.
    pub(crate) fn is_left_out(&self) -> bool {
        let has_failed = matches!(self.phase, Phase::Failed | Phase::Unknown);
        self.is_optional() && (self.phase == Phase::Missing || (has_failed && !self.must_not_fail))
    }

    /// Whether the task processes rows that an earlier run has read and not loaded.
    pub(crate) fn is_drain(&self) -> bool {
        matches!(self.duty, Duty::Drain { .. })
    }

    /// Whether an agent is making an attempt at the task.
    pub(crate) fn is_leased(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Committing)
    }

    pub(crate) fn has_ended(&self) -> bool {
        !self.is_leased() && !matches!(self.phase, Phase::Pending | Phase::Waiting { .. } | Phase::Gathering)
    }

    /// Whether the task has ended so that later steps cannot run.
    pub(super) fn blocks_later_steps(&self) -> bool {
        self.has_ended() && self.phase != Phase::Succeeded && !self.is_left_out()
    }

    /// Whether the task is a pipelined load that is running while its input is not sealed yet.
    pub(crate) fn is_following_input(&self) -> bool {
        matches!(self.pipelining, Pipelining::Following(_)) && self.is_leased()
    }

    /// The number of attempts that users are shown. A pipelined attempt that was withdrawn is not among them, nor is one
    /// that never reached its agent.
    pub(crate) fn counted_attempts(&self) -> u32 {
        self.attempt - self.lost_assignments - u32::from(self.pipelining == Pipelining::Withdrawn)
    }
}

/// Only the agent `local` can read a work table before its seal.
fn can_be_pipelined(step: &Step) -> bool {
    let is_local = step.pool.is_none() && step.agent.one().is_some_and(|agent| agent.is_local());
    is_local && matches!(&step.action, Action::Load(load) if !load.transient)
}
