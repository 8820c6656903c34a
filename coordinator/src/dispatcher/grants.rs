//! Decides what an agent may read and write in the work store while it holds a lease.
//!
//! A *lease* is an agent's right to work on one attempt. An attempt can write three kinds of work table: its rows, its
//! rejected rows, and its *marks*, which are the hashes by which a cursor recognises the rows that it has read.

use rowferry_core::{AgentName, Lease, Result, fault};
use rowferry_job::StepKind;
use rowferry_worktable::{TableId, TableKind};

use super::assignment::start_position;
use super::view::StateView;
use crate::run::{Duty, Task};

/// What the holder of a lease may touch in the work store.
pub struct Grant {
    /// The kinds of table that it may write under the lease's own name.
    pub writes: Vec<TableKind>,
    /// The step's inputs, and the marks that its last run has left.
    pub reads: Vec<TableId>,
}

/// Gives the grant of a lease. It is denied unless the lease is current and belongs to `agent`.
pub(crate) fn for_lease(view: StateView<'_>, agent: &AgentName, lease: &Lease) -> Result<Grant> {
    let Some(active) = view.active.with_lease(agent, lease) else {
        return Err(fault!(Denied, "agent `{agent}` does not hold lease {lease}"));
    };
    let run = active.run();
    let task = &run.tasks[lease.task];

    let mut reads: Vec<TableId> =
        run.inputs(task).iter().flatten().map(|part| TableKind::Rows.of(&part.lease)).collect();
    if let Some(writer) = start_position(view.store, run, task)?.and_then(|position| position.marks) {
        reads.push(TableKind::Marks.of(&writer));
    }
    let mut writes = Vec::new();
    if task.duty == Duty::Watch {
        return Ok(Grant { writes, reads });
    }
    if writes_rows(task) {
        writes.push(TableKind::Rows);
    }
    if task.policy.reject > 0 {
        writes.push(TableKind::Rejects);
    }
    // Only a step that keeps a position between runs has a fingerprint.
    if task.fingerprint.is_some() {
        writes.push(TableKind::Marks);
    }
    Ok(Grant { writes, reads })
}

/// Whether the task produces a work table of rows for later tasks.
fn writes_rows(task: &Task) -> bool {
    match task.duty {
        Duty::Verify => true,
        Duty::Step | Duty::Drain { .. } | Duty::Round { .. } | Duty::Plan => task.kind != StepKind::Load,
        _ => false,
    }
}
