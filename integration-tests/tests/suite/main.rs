//! Real rowferry processes against a real PostgreSQL, all on loopback. Run them with `scripts/test`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::print_stderr,
    reason = "a test's helpers fail by panicking"
)]

mod commands;
mod cursors;
mod exactly_once;
mod failures;
mod files;
mod lab;
mod load_model;
mod loads;
mod main_job;
mod maps;
mod mysql;
mod permissions;
mod plans;
mod protocol;
mod rejects;
mod targets;
mod tls;
mod values;
