//! Reads job files into a checked plan, without touching a server.
//!
//! `syntax` is a job as it is written, `plan` with `transfer` and `load` is the checked job, and `check` leads from
//! the one to the other. A [`Job`] has no cycles, a step reads only steps that stand before it, and it can be
//! serialised.
//!
//! This crate does not link Lua. Whoever checks a job with scripts passes in a [`ScriptCheck`].
//!
//! Every error in a job file points at its line. Errors in other files never quote the file, because it may hold a
//! secret.

mod agent_values;
mod agents;
mod as_text;
mod check;
mod context;
mod cursor;
mod definition;
mod format;
mod load;
mod params;
mod per_agent;
mod placeholders;
mod plan;
mod program;
mod rate;
mod rename;
mod route;
mod schedule;
pub mod sql;
mod syntax;
mod table_name;
mod tables;
mod transfer;
mod verify_chain;
mod yaml;

pub use agents::{Agents, NamePattern};
pub use cursor::{Cursor, Fingerprint, Lookback, OnGap};
pub use definition::{Definition, ParsedJob};
pub use format::{Format, Options, split_compression};
pub use load::{Destination, Drift, GLOBAL, Load, LoadType, NewColumn, Scd, TargetSchema};
pub use params::Params;
pub use per_agent::{Override, PerAgent};
pub use plan::{Action, DEFAULT_PROJECT, FEATURES, Input, Job, LAST, Map, Policy, Step, StepKind, waits_for};
pub use program::{Output, Program, ScriptCheck, ScriptFacts, Side};
pub use rate::parse_rate;
pub use rename::Renames;
pub use route::{Route, Routing};
pub use schedule::Schedule;
pub use table_name::TableName;
pub use tables::{TablePattern, patterns_match};
pub use transfer::{Lookup, Origin, Script, Transfer};
pub use verify_chain::VerifyChain;
pub use yaml::{JobError, parse_duration, read_settings, read_text};
