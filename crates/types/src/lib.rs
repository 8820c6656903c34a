//! What every other crate shares: identifiers, faults, column types and the conversions between them.
//!
//! - A conversion gives the same value or names the first row that it cannot convert.
//! - A fault is classified once, where it happens, and its message holds no value from users' data.
//! - A [`Flow`] that ends without an error is complete.

pub mod changes;
mod convert;
mod counts;
mod date_pattern;
mod failpoint;
mod fault;
mod flow;
mod ids;
mod inference;
mod json;
pub mod literal;
pub mod mixed;
mod names;
mod notation;
mod number;
mod originals;
mod parse;
mod plain;
mod position;
pub mod rare;
mod rejects;
mod render;
mod slot;
pub mod spreadsheet;
mod sql_type;
mod survey;
mod tags;

pub use convert::{Misfit, always_converts, convert, convertible};
pub use counts::{Counts, Meter, counted};
pub use failpoint::failpoint;
pub use fault::{Class, Code, Fault, OrFault, ResetAdvice, Result, hide_passwords, hide_values, root_cause};
pub use flow::{
    BATCH_BYTES, BATCH_ROWS, Flow, Outlet, Rows, batch_bytes, batch_of, blocking, compute, produce,
};
pub use ids::{AgentName, Lease, RunId, check_name, random_hex};
pub use inference::{Doubt, Finding, Inference};
pub use json::{Objects, to_json};
pub use names::{check_distinct, find_column, quote, quote_list, suggest};
pub use notation::{Notation, bare_number, convert_column, respelled};
pub use number::Number;
pub use originals::{Original, Originals};
pub use parse::{Moment, uuid, uuid_text};
pub use plain::{plain_type, to_plain};
pub use position::{Bookmark, Memory, Position, Shape, fingerprint};
pub use rejects::{Reject, Rejects, Sieve, record, record_of};
pub use render::{show, to_text};
pub use slot::{Limit, Slot, fit_batch};
pub use sql_type::{SqlType, describe, utc_timestamp};
pub use survey::Survey;
pub use tags::{Engine, Tags};
