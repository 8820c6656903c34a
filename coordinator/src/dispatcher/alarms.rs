//! The things that the dispatcher has to do at some time. It sleeps until the next is due, and polls nothing.

use rowferry_core::{AgentName, RunId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    /// A task of this run has a deadline, or has paused long enough.
    Run(RunId),
    /// The job may be able to start a run, or one of its loads a round.
    Job(String),
    /// A site of a continuous job has backed off for long enough.
    EndOfBackOff(String, AgentName),
    /// It is time to read a source that cannot be watched, for a continuous job.
    Poll(String, AgentName),
    /// A site of this job may have become late, or fresh again.
    Freshness(String),
    /// An agent may have been offline for too long, or be back.
    Silence,
}
