//! What a change in a run means for its job's positions and backlog.

use rowferry_job::{Fingerprint, Step, StepKind};

use super::layout::{Queued, QueuedTable};
use super::{Phase, Run, Task};
use crate::store::Place;
use crate::time::Timestamp;

#[derive(Debug, PartialEq)]
pub(crate) enum Booking {
    Move(Place),
    Queue(Queued),
    /// The batch may be in the target already.
    Doubt {
        load: String,
        batch: u64,
    },
    Loaded {
        load: String,
        batch: u64,
        target: String,
    },
}

/// What the position of a step depends on; `None` if it has no cursor.
pub(crate) fn fingerprint(step: &Step) -> Option<Fingerprint> {
    let rowferry_job::Action::Transfer(transfer) = &step.action else { return None };
    Some(transfer.fingerprint()?.into_iter().chain([("agent".into(), step.agent.to_string())]).collect())
}

impl Run {
    /// Positions move, and their rows join the backlog of every load that they feed, all at once.
    pub(crate) fn bookings(&self, before: &Self, now: Timestamp) -> Vec<Booking> {
        let has_read = |run: &Self, task: &Task| {
            task.moves_with.iter().all(|cursor| run.tasks[*cursor].phase == Phase::Succeeded)
        };
        let mut bookings = Vec::new();
        for (task, earlier) in self.tasks.iter().zip(&before.tasks) {
            let moves = has_read(self, task) && !has_read(before, task);
            if let (true, Some(fingerprint), Some(position)) =
                (moves, task.fingerprint.clone(), task.position.clone())
            {
                let (step, agent) = (task.name.clone(), task.agent.clone());
                bookings.push(Booking::Move(Place { step, agent, fingerprint, position, updated: now }));
            }
            let Some(batch) = task.batch.clone().filter(|_| task.kind == StepKind::Load) else { continue };
            let load = task.name.clone();
            if moves {
                let table = |cursor: &usize| {
                    let transfer = &self.tasks[*cursor];
                    (
                        transfer.name.clone(),
                        QueuedTable { lease: self.lease(*cursor), rows: transfer.counts.written },
                    )
                };
                let tables = task.cursors.iter().map(table).collect();
                bookings.push(Booking::Queue(Queued {
                    load,
                    batch,
                    params: self.params.clone(),
                    in_doubt: false,
                    tables,
                }));
            } else if task.phase == Phase::Succeeded && earlier.phase != Phase::Succeeded {
                bookings.push(Booking::Loaded { load, batch: batch.number, target: task.target.clone() });
            } else if task.in_doubt && !earlier.in_doubt {
                bookings.push(Booking::Doubt { load, batch: batch.number });
            }
        }
        bookings
    }
}
