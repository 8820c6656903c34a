//! Rows in Arrow: column types, the conversions between them, and the rows that are rejected.
//!
//! A conversion gives the same value, or names the first row that it cannot convert. It never rounds, cuts or
//! guesses.
//!
//! Each module uses only those above it in this list:
//!
//! - `text` reads single values from text: numbers, dates, UUIDs and JSON.
//! - `column` has the column types, and the tags that say what an Arrow type cannot.
//! - `conversion` converts whole columns between types, to text and to JSON.
//! - `inference` finds the type of a file's column from its values.
//! - [`literal`] rewrites and checks the text of nested values, such as arrays and ranges.
//! - `target` converts a column for a target, and checks the limits of the target's type.
//! - `rejects` keeps bad rows aside.
//! - `rows` is a table as a stream of batches.
//! - [`union`] makes one table of several whose columns differ.
//! - [`changes`] is the form of the rows that are read from a database's log (CDC).

pub mod changes;
mod column;
mod conversion;
mod inference;
pub mod literal;
mod rejects;
mod rows;
mod target;
mod text;
pub mod union;

pub use column::{ColumnFacts, Folding, SqlType, Tags, TextKind, describe, utc_timestamp};
pub use conversion::{
    ConversionError, JsonObjects, always_converts, convert, convert_column, convertible, mixed, plain_type,
    show, special, to_canonical_text, to_json, to_plain, to_text,
};
pub use inference::{Inference, InferredType, TextReason, TypeSurvey};
pub use rejects::{Reject, RejectHandler, Rejects, WITHHELD, record, record_of};
pub use rows::{BATCH_BYTES, BATCH_ROWS, Rows, batch_bytes, build_batch, check_distinct};
pub use target::{Adapter, Limit, TargetType, fit_batch};
pub use text::datetime::ParsedTimestamp;
pub use text::notation::{Notation, strip_number_format};
pub use text::number::Number;
pub use text::spreadsheet;
pub use text::uuid::{format_uuid, uuid};
