//! The coordinator's state, in SQLite or PostgreSQL. Its SQL is written once for both, and each file here has the
//! statements for a few tables. Every method of [`Store`] blocks, and what it has written is durable when it returns.

mod access;
mod agents;
mod backlog;
mod connection;
mod database;
mod health;
mod invites;
mod jobs;
mod moving;
mod positions;
mod postgres;
mod runs;
mod sites;
mod sqlite;
mod task_rows;
#[cfg(test)]
mod tests;

pub use connection::StateStore;
pub(crate) use connection::Store;
pub(crate) use health::{HealthUpdate, JobOutcome};
pub(crate) use invites::{Invitee, NewInvite};
pub use moving::move_state;
pub(crate) use positions::{LoadStream, ResetChanges};
pub(crate) use runs::RunUpdate;
pub(crate) use sites::{SiteHealth, SiteUpdate};
