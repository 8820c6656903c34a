//! The agent does the work: it keeps a session with the coordinator and runs the steps that it is given.
//!
//! Each try at a step is an *attempt*, and the coordinator's grant for it is a *lease*.
//!
//! - The agent dials out and opens no port, and touches only the connections that its own host declares.
//! - An attempt lives until the coordinator releases its lease or its time is up; a broken link does not end it.
//! - The only state that an agent needs is its identity. Its spool just saves reading a source again, and the
//!   copies that diffs keep save sending a table again.

mod agent;
mod attempts;
mod back_off;
mod direct;
mod host;
mod join;
mod link;
mod open_log;
mod output;
mod parked_logs;
mod rate_limiter;
mod recent_log;
mod remote;
mod reports;
mod runner;
mod segment_service;
mod session;
mod spool;
mod steps;
mod wire;

pub use agent::{Agent, Limits};
pub use join::identity;
pub use link::Link;
pub use recent_log::share_log_line;
pub use remote::{LinkSettings, RemoteLink};
pub use segment_service::{Access, Leases, Segments};
pub use spool::Inbox;
