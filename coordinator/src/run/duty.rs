//! What a task does with its step. A *journal* is a transfer that reads a database's change log.

use rowferry_job::Params;
use serde::{Deserialize, Serialize};

/// The duties up to `Release` occur in the stored runs of a job. The others belong to ad-hoc runs, such as a preview.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Duty {
    /// The task runs the step.
    Step,
    /// The task runs the step for rows from the backlog, which an earlier run has read with these parameters and not
    /// loaded.
    Drain { params: Params },
    /// The task stands for a load that takes its sites' rows in rounds, as they arrive.
    Gather,
    /// The task stands for one batch of one site, on its way into such a load.
    Share,
    /// The task runs a map or the load for one round. `load` is the index of the gathering task.
    Round { params: Params, load: usize },
    /// The task removes the target of a load with `transient`, whether or not the run has succeeded.
    Discard,
    /// The task lets a journal's source drop the log that has been read. If that fails, the next run does it.
    Release,
    /// The task waits until a cursor or a journal of a continuous job has something new.
    Watch,
    /// The task finds out what the step would do, without rows.
    Plan,
    /// The task gives the step's first rows.
    Sample,
    /// The task shows what the step's script does with its first rows.
    Trace,
    /// The task lists a connection's tables.
    Browse,
    /// The task lists a connection's tables, and tries whether the connection can be written.
    Probe,
    /// The task measures how much log a journal's source holds.
    Gauge,
    /// The task connects to a journal's source, and changes nothing there.
    Reach,
    /// The task removes what a journal has created on its source, such as a replication slot.
    Forget,
    /// The task is a stage of `verify` that writes a work table for the next stage.
    Verify,
    /// The task is the last stage of `verify`, which gives the verdict.
    Judge,
}
