//! The states that a task goes through.

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// The tasks that it needs have not all ended.
    Pending,
    /// Its next attempt starts at this time, or later when its agent is online.
    Waiting {
        until: Timestamp,
    },
    Running,
    /// The load has its commit permit, the coordinator's consent to commit. Only in this phase can a target change.
    Committing,
    /// No agent works on this task itself. It is a load that takes rounds, or a share that is in a round.
    Gathering,
    Succeeded,
    Failed,
    Cancelled,
    /// A task that it needs has not succeeded.
    Skipped,
    /// The run goes on without this site, which is offline, is busy, or has failed at an earlier task.
    Missing,
    /// The load may have committed, and no attempt could read the target's ledger of committed loads to find out.
    Unknown,
}

/// Whether a load has started while its input was still being written. Only its first attempt can do that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pipelining {
    /// The step must wait until its input is complete.
    #[default]
    Impossible,
    /// The load may start before its input is complete, and has not done so yet.
    Possible,
    /// The load reads what this attempt of its input is writing.
    Following(u32),
    /// The input has been completed since the load started.
    CaughtUp,
    /// The pipelined attempt was given up, and does not count as an attempt.
    Withdrawn,
}
