//! PostgreSQL, through binary COPY in both directions.

mod condition;
mod decode;
mod encode;
mod error;
mod numeric;
mod read;
mod session;
mod tls;
mod types;
mod write;

pub(crate) use session::Session;

/// The start of a binary COPY stream: signature, flags, and the length of an empty extension.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";
/// PostgreSQL counts from 2000, Arrow from 1970.
const EPOCH_DAYS: i32 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * MICROS_A_DAY;
const MICROS_A_DAY: i64 = 86_400_000_000;
