//! A column as a cursor, for incremental transfers: which rows are new, and where the position then stands. A source
//! only narrows what it sends. The decision is made here, in one way for all sources.
//!
//! The *position* is the greatest value of the column that has been read. Rows that have just that value are *ties*.
//!
//! - A file is read once. The [`tracker`] lets the new rows through, and knows old ties by their boundary hashes.
//! - A database can be asked more. [`follow`] first proves that it is still the same source, with the help of a few
//!   remembered rows (the [`witnesses`]). It also finds rows that have committed behind the position, by comparing
//!   with those that it has read there (the [`overlap`]). The [`gate`] then lets the unsent rows through.

mod column;
mod errors;
mod follow;
mod gate;
mod hashing;
mod holds;
mod late;
mod masks;
mod order;
mod ordinal;
mod overlap;
mod proof;
mod records;
mod repeats;
mod reshaping;
mod review;
mod state;
mod tracker;
mod witnesses;

pub(super) use column::ColumnCursor;
pub(super) use follow::{GatedRead, NextState, ProvenPosition, prove};
pub(super) use masks::{remasked_columns, store_columns_read, store_masks};
pub(super) use records::{CursorRecord, CursorRecords};
pub(crate) use repeats::LastRepeats;
pub(super) use repeats::{Repeats, RowSums};
pub(super) use tracker::{Tracker, TrackerTask, track};
