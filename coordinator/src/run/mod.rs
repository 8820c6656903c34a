//! The run state machine. A run, an event and the world go in, and effects come out. It does no I/O.
//!
//! A run is a list of tasks. A task is one step on one agent, and each attempt at it is made under a lease. The tasks
//! that do the same on all agents of a pattern stand together, and form a *stage*. An event costs as much as the tasks
//! that it changes, however many the run has.
//!
//! Tasks are stored as JSON, so the serialised names of these types' fields are part of the state's format.

mod ad_hoc_layout;
mod attempts;
mod board;
mod dependencies;
mod drains;
mod duty;
mod event;
mod layout;
mod machine;
mod pace;
mod phase;
mod pipelining;
mod pool;
mod records;
mod retry;
mod roles;
mod roster;
mod rounds;
#[cfg(test)]
mod simulation;
mod site_outcome;
mod spread;
mod state;
mod state_changes;
mod task;
#[cfg(test)]
mod tests;

pub(crate) use ad_hoc_layout::{
    COMPARISON_TASKS, ComparisonPair, Preview, comparison_tasks, preview_tasks, task_for_each_step,
    watch_task,
};
pub(crate) use attempts::{no_longer_parses, offline_site};
pub(crate) use drains::find_load;
pub(crate) use duty::Duty;
pub(crate) use event::{Effect, Event, World};
pub(crate) use layout::{Participants, job_tasks};
pub(crate) use machine::{Machine, Progress, Transition};
pub(crate) use phase::Phase;
pub(crate) use records::{
    BacklogBatch, BacklogKey, Batch, BatchKind, LoadTargets, SealedPart, StoredPosition, stream_name,
};
pub(crate) use roles::{Role, Roles};
pub(crate) use roster::Roster;
pub(crate) use rounds::may_be_one_sites_fault;
pub(crate) use site_outcome::{SiteOutcome, SiteResult};
pub(crate) use spread::Members;
pub(crate) use state::{Run, RunOutline, RunState};
pub(crate) use state_changes::StateChange;
pub(crate) use task::Task;
