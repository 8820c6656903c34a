//! The transitions of one task: how its attempts start, fail, are repeated and time out.
//!
//! A load is in doubt when an attempt had its *commit permit*, the coordinator's consent to commit, and its outcome was
//! lost. Only another attempt can settle that, by reading the target's *ledger* of committed loads.
//!
//! A *pipelined* load starts early, and *follows* its input while that is still being written. The input is *sealed*
//! once it is complete.

use rowferry_core::terms::Term;
use rowferry_core::{AgentName, Class, Code, Counts, Fault, fault};

use super::duty::Duty;
use super::event::World;
use super::phase::{Phase, Pipelining};
use super::task::Task;
use crate::time::{Timestamp, back_off};

/// The attempts that a load in doubt gets beyond its `retries`, to learn from the ledger whether it committed.
const LEDGER_ATTEMPTS: u32 = 5;

const SETTLE_DOUBT: Term = Term {
    in_job: "retry this run before you start another: that reads the ledger, and never loads twice",
    in_copy: "look at the target before you copy again",
};

/// The fault of a task that can start no attempt, now or in a retry, as after an upgrade with stricter rules.
pub(crate) fn no_longer_parses() -> Fault {
    fault!(BadJob, "the run's version of the job no longer parses")
        .with_hint("apply a corrected file, and start a new run")
}

/// The fault for a site that a run goes on without, because it is offline.
pub(crate) fn offline_site(agent: &AgentName) -> Fault {
    fault!(AgentOffline, "agent `{agent}` is offline, so it was left out")
}

impl Task {
    /// Starts an attempt that is due, and ends a task whose agent or whose work has taken too long.
    pub(super) fn keep_time(&mut self, world: &World<'_>, is_online: bool, is_continuous: bool) {
        let now = world.now;
        if self.has_ended() || self.phase == Phase::Pending {
            return;
        }
        self.offline_since = if is_online { None } else { self.offline_since.or(Some(now)) };
        let has_waited_enough = self.end_of_wait(world, is_continuous).is_some_and(|end| now >= end);
        let is_late = self.deadline.is_some_and(|deadline| now >= deadline);
        let may_be_skipped = self.is_optional() && self.phase != Phase::Committing;
        let is_due = matches!(self.phase, Phase::Waiting { until } if until <= now);

        if may_be_skipped && (has_waited_enough || is_late && !is_online) {
            self.give_up(Phase::Missing, offline_site(&self.agent), now);
        } else if has_waited_enough {
            self.fail(self.offline_fault(), now);
        } else if is_late {
            let fault = fault!(Timeout, "the step took longer than {}s", self.policy.timeout.as_secs());
            self.fail(fault.with_hint("raise its `timeout`"), now);
        } else if is_due && is_online && !world.roster.draining.contains(&self.agent) {
            self.start_attempt(now);
        }
    }

    /// When the task stops waiting for its agent, if that is offline.
    fn end_of_wait(&self, world: &World<'_>, is_continuous: bool) -> Option<Timestamp> {
        let since = self.offline_since?;
        if !self.is_optional() || self.attempt > 0 {
            return Some(since + self.policy.wait);
        }
        // A continuous job takes the site up as soon as it is back. Any other run counts the time for which the site
        // has been dark already.
        if is_continuous {
            return Some(since);
        }
        Some(world.roster.is_dark_from(&self.agent, self.policy.wait).min(since + self.policy.wait))
    }

    /// The next time at which the task may change without any other event.
    pub(super) fn next_alarm(&self, world: &World<'_>, is_continuous: bool) -> Option<Timestamp> {
        if self.has_ended() || self.phase == Phase::Pending {
            return None;
        }
        let next_attempt = if let Phase::Waiting { until } = self.phase { Some(until) } else { None };
        let times = [next_attempt, self.deadline, self.end_of_wait(world, is_continuous)];
        times.into_iter().flatten().filter(|time| *time > world.now).min()
    }

    /// Takes back an attempt whose assignment was lost on a dead link. The next one starts at once, and this one
    /// costs no retry.
    pub(super) fn assign_again(&mut self, now: Timestamp) {
        if self.is_following_input() {
            return self.withdraw();
        }
        self.lost_assignments += 1;
        self.phase = Phase::Waiting { until: now };
    }

    /// Ends a task that has made no attempt, or that no agent works on.
    pub(super) fn end_as(&mut self, phase: Phase, error: Option<Fault>) {
        self.phase = phase;
        self.error = error;
    }

    /// The fault for an agent that has stayed offline. It allows a retry if another agent of a pool could make the next
    /// attempt.
    fn offline_fault(&self) -> Fault {
        let cause =
            format!("{} was offline for {}s", self.describe_awaited_agent(), self.policy.wait.as_secs());
        if self.pool.is_some() && self.is_leased() {
            Fault::new(Code::Interrupted, cause).with_hint("start it, or add agents to the pool")
        } else {
            Fault::new(Code::AgentOffline, cause)
                .with_hint("start it, check its name with `rowferry agents list`, or raise `wait`")
        }
    }

    fn start_attempt(&mut self, now: Timestamp) {
        self.earlier_wire_bytes += self.counts.wire_bytes;
        self.counts = Counts::default();
        self.phase = Phase::Running;
        self.attempt += 1;
        // A cancelled run may have left the task following its input, which is sealed by now.
        if self.is_following_input() {
            self.pipelining = Pipelining::CaughtUp;
        }
        self.started.get_or_insert(now);
    }

    /// Records that a load gets its commit permit. The attempt holds the ledger's lock and has not found its batch
    /// there, so no earlier attempt has committed.
    pub(super) fn permit_commit(&mut self) {
        self.phase = Phase::Committing;
        self.in_doubt = false;
    }

    pub(super) fn succeed(&mut self, now: Timestamp) {
        self.phase = Phase::Succeeded;
        self.ended = Some(now);
        self.error = None;
        self.in_doubt = false;
    }

    /// Ends the current attempt, and the task too unless another attempt may help.
    pub(super) fn fail(&mut self, fault: Fault, now: Timestamp) {
        if self.is_failure_of_pipelining(&fault) {
            return self.withdraw();
        }
        // With these codes the agent did not hear the target refuse the commit. It only stopped listening.
        let is_outcome_lost = matches!(
            fault.code,
            Code::CommitUnknown
                | Code::Interrupted
                | Code::AgentOffline
                | Code::Timeout
                | Code::Cancelled
                | Code::Internal
        );
        self.in_doubt &= !fault.is_batch_absent;
        self.in_doubt |= self.phase == Phase::Committing && is_outcome_lost;
        self.failures += 1;
        let allowed = self.policy.retries.saturating_add(if self.in_doubt { LEDGER_ATTEMPTS } else { 0 });
        if fault.class() != Class::Permanent && self.failures <= allowed {
            self.phase = Phase::Waiting { until: now + back_off(self.failures - 1) };
            self.error = Some(fault);
        } else {
            self.give_up(Phase::Failed, fault, now);
        }
    }

    /// Whether a pipelined attempt has failed before its input was sealed, or had just then stopped waiting for it.
    fn is_failure_of_pipelining(&self, fault: &Fault) -> bool {
        let stopped_waiting =
            self.pipelining == Pipelining::CaughtUp && self.attempt == 1 && fault.code == Code::Cancelled;
        self.phase == Phase::Running && (self.is_following_input() || stopped_waiting)
    }

    /// Ends a pipelined attempt as if it had never started. The load then waits for its input as usual.
    pub(super) fn withdraw(&mut self) {
        self.phase = Phase::Pending;
        self.pipelining = Pipelining::Withdrawn;
        self.counts = Counts::default();
        self.started = None;
        self.deadline = None;
        self.offline_since = None;
        self.notes.clear();
    }

    /// Cancels the task. A load with a commit permit keeps running until it reports its outcome, and a transient
    /// target, which exists only during the run, is still removed.
    pub(super) fn cancel(&mut self, now: Timestamp) {
        if !self.has_ended() && self.phase != Phase::Committing && self.duty != Duty::Discard {
            self.give_up(Phase::Cancelled, fault!(Cancelled, "the run was cancelled"), now);
        }
    }

    /// Ends the task in `phase`. A load in doubt ends as unknown instead, since it may have committed.
    pub(super) fn give_up(&mut self, phase: Phase, fault: Fault, now: Timestamp) {
        self.ended = Some(now);
        if !self.in_doubt {
            self.phase = phase;
            self.error = Some(fault);
            return;
        }
        self.phase = Phase::Unknown;
        self.error = Some(if self.is_optional() {
            let hint = if self.is_drain() || !self.cursors.is_empty() {
                "the site's next load reads its ledger, and never loads twice"
            } else {
                "look at the site's target before the next run, which loads all rows again"
            };
            fault!(CommitUnknown, "the load may have committed ({fault})").with_hint(hint)
        } else if fault == no_longer_parses() {
            fault!(CommitUnknown, "the load may have committed, and {}", fault.problem())
                .with_hint("look at the target, and cancel this run")
        } else {
            fault!(CommitUnknown, "the load may have committed ({fault})").with_hint(SETTLE_DOUBT)
        });
    }

    /// Gives the task its whole `wait` and `timeout` again, after the coordinator was down or its clock was set back.
    pub(super) fn restart_timeouts(&mut self, now: Timestamp) {
        if let Phase::Waiting { until } = &mut self.phase {
            *until = (*until).min(now + back_off(self.failures));
        }
        self.offline_since = None;
        if self.deadline.is_some() {
            self.deadline = Some(now + self.policy.timeout);
        }
    }

    /// Makes the task pending again for a retry of its run. It keeps its batch, its doubt and its count of attempts.
    pub(super) fn reopen(&mut self) {
        self.earlier_wire_bytes += self.counts.wire_bytes;
        self.counts = Counts::default();
        self.tables.clear();
        self.phase = Phase::Pending;
        self.failures = 0;
        self.error = None;
        self.deadline = None;
        self.offline_since = None;
        self.started = None;
        self.ended = None;
    }
}
