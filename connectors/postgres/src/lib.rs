//! The PostgreSQL connector. It reads and loads tables with binary COPY, and follows changes in the WAL.
//!
//! `connector` is the entry point. A transfer goes through `snapshot` and `read`, a load through `write` and
//! `dialect`, and change data capture through `journal`. All of them work in a `session`.

mod catalog;
mod condition;
mod connector;
mod constraints;
mod decode;
mod dialect;
mod encode;
mod error;
mod facts;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod journal;
mod numeric;
mod query;
mod read;
mod session;
mod snapshot;
mod tables;
mod types;
mod verifier;
mod write;

pub use connector::{PostgresConnector, url_of};
use rowferry_data::special::{MICROS_PER_DAY, POSTGRES_EPOCH_DAYS};
pub(crate) use session::Session;
pub use session::client;

/// The start of a binary COPY stream: signature, flags, and the length of an empty extension.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// The end of a binary COPY stream: a row with -1 fields.
const COPY_TRAILER: &[u8] = b"\xff\xff";
/// The days from 1970, where Arrow starts to count, to 2000, where PostgreSQL does. The conversion wraps around on
/// purpose, so that `infinity` becomes a number that no real date has, and converts back exactly.
const EPOCH_DAYS: i32 = POSTGRES_EPOCH_DAYS;
/// The same distance in microseconds, for timestamps.
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * MICROS_PER_DAY;
