//! The dispatcher feeds events to the active runs, stores what they decide, and only then tells the agents.
//!
//! [`Dispatcher`] owns the parts that have state of their own: the store, the job catalog, the active runs, the agents'
//! sessions, the scheduler, the alarms, the holds, the alerter and the counters. The operations on them are free functions. A
//! function that only reads takes a `StateView`, and a function that can move a run takes the whole dispatcher. All of
//! them block.

pub(crate) mod access;
mod active;
pub(crate) mod ad_hoc;
mod advice;
pub(crate) mod agents;
mod alarms;
mod alerter;
mod assignment;
mod catalog;
pub(crate) mod comparisons;
mod continuous;
mod engine;
pub(crate) mod grants;
mod handle;
pub(crate) mod holds;
pub(crate) mod jobs;
pub(crate) mod journals;
mod kept_copies;
mod loads;
pub(crate) mod log_orders;
pub(crate) mod metrics;
mod overlap;
mod participants;
mod placement;
mod position_checks;
pub(crate) mod position_commands;
pub(crate) mod position_list;
mod regroup;
mod reset;
pub(crate) mod retirement;
mod rounds;
pub(crate) mod runs;
mod scheduler;
pub(crate) mod sessions;
mod setup;
#[cfg(test)]
mod simulation;
mod sites;
pub(crate) mod status;
pub(crate) mod sweep_queue;
pub(crate) mod tick;
mod view;
mod watches;

pub(crate) use active::Reports;
pub(crate) use engine::Dispatcher;
pub(crate) use handle::DispatcherHandle;
