//! The coordinator decides and remembers: jobs, runs, agents and ledger positions.
//!
//! - Runs are decided by a state machine without I/O. Its new state is stored before any effect.
//! - It never decodes a row and never sees a connection's URL.
//! - A load commits only after the coordinator has stored that it may.
//!
//! Each layer uses only those before it: `run` is the state machine, `store` keeps the state, `dispatcher` joins
//! the two and talks to agents, `service` has the work that waits for agents or for the work store, and `api` and
//! `enrolment` are the gRPC services.

mod api;
mod backup;
mod coordinator;
mod dispatcher;
mod enrolment;
mod leadership;
mod receipt;
mod run;
mod service;
mod settings;
mod steps;
mod store;
mod table_names;
#[cfg(test)]
mod tests;
mod time;
mod timers;
mod webhook;

pub use api::ClientApi;
pub use backup::Snapshot;
pub use coordinator::Coordinator;
pub use dispatcher::grants::Grant;
pub use enrolment::AgentApi;
pub use leadership::{Candidate, Leadership};
pub use settings::{JobFileArguments, Placement, Settings};
pub use store::{StateStore, move_state};
pub use time::Clock;
pub use webhook::Webhook;
