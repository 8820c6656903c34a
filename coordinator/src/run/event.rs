//! What goes into the run state machine, and what comes out of it.
//!
//! A *lease* is an agent's right to work on one attempt. A *commit permit* is the coordinator's consent that a load may
//! commit.

use rowferry_core::{AgentName, Counts, Fault, Lease, Position, Result};

use super::records::Batch;
use super::roster::Roster;
use crate::time::Timestamp;

/// Everything outside a run on which its decisions depend.
pub(crate) struct World<'a> {
    pub now: Timestamp,
    pub roster: &'a Roster,
    /// Counts the leases that other runs have given to an agent.
    pub other_leases: &'a dyn Fn(&AgentName) -> usize,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "events are few, and are not kept")]
pub(crate) enum Event {
    /// Time has passed.
    Tick,
    /// An agent has gone, or has begun to stop.
    Presence(AgentName),
    /// The coordinator was down. The time that has passed counts against no agent or step.
    Restarted,
    /// An agent has a new session, and holds only these leases.
    Connected {
        agent: AgentName,
        held: Vec<Lease>,
        /// The agent has not restarted, so a lease that it lacks has never reached it.
        is_same_process: bool,
    },
    /// The load whose gathering task has this index may take a round of sites' rows, as this batch.
    StartRound { load: usize, batch: Batch },
    /// That load may take no more rounds.
    RefuseRounds { load: usize, fault: Fault },
    /// A site is about to be reset or retired, so the run is to go on without it.
    LeaveOut(AgentName),
    /// A load can start reading this attempt's rows while they are still being written.
    Announced(Lease),
    /// A load asks for its commit permit.
    Prepared(Lease),
    /// An attempt has ended.
    Finished {
        lease: Lease,
        counts: Counts,
        /// On success, this has the step's new position (how far it has read), if the step keeps one.
        outcome: Result<Option<Position>>,
    },
    /// A user cancels an active run, or chooses not to find out whether the loads of an ended run have committed.
    Cancel,
    /// A user or the schedule retries a run that has failed or was cancelled.
    Retry,
}

/// An order for the agent of a lease. It is sent only after the run's new state has been stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// The agent is to start this attempt.
    Assign(Lease),
    /// The agent gets its commit permit.
    Commit(Lease),
    /// The lease is over. The agent stops the attempt, and stops reporting it.
    Release { lease: Lease, agent: AgentName },
}
