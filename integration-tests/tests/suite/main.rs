//! Real rowferry processes against a real PostgreSQL, all on loopback. Run them with `scripts/test`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::print_stderr,
    reason = "a test's helpers fail by panicking"
)]

mod access;
mod api_clients;
mod ballista;
mod binary_files;
mod buckets;
mod commands;
mod console;
mod constraints;
mod corpus;
mod crashes;
mod cursor_proofs;
mod cursors;
mod diffs;
mod enrolment;
mod exact_values;
mod exactly_once;
mod failures;
mod file_storage;
mod files;
mod fleets;
mod folders;
mod independent_sites;
mod journal_model;
mod journal_mysql;
mod journal_postgres;
mod journal_sources;
mod journals;
mod lab;
mod leaks;
mod load_model;
mod loads;
mod main_job;
mod manual;
mod map_answers;
mod maps;
mod masks;
mod methods;
mod mysql;
mod parquet_pages;
mod permissions;
mod pipelining;
mod plans;
mod pools;
mod protocol;
mod rejects;
mod resets;
mod resuming;
mod round_trips;
mod samples;
mod saved_files;
mod schedules;
mod scripts;
mod services;
mod shapes;
mod site_settings;
mod standbys;
mod tables;
mod target_proofs;
mod targets;
mod text_files;
mod thin_lines;
mod tls;
mod values;
mod verify;
mod watches;
mod whole_reads;
