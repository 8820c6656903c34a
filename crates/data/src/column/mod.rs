//! Describes a column: its type in rowferry's own names, and the tags that say what its Arrow type cannot.
//!
//! Nothing here looks at a column's values.

mod facts;
mod layout;
mod sql_type;
mod tags;
mod widening;

pub use facts::{ColumnFacts, Folding, TextKind};
pub use layout::{Currency, Layout, Scalar};
pub use sql_type::{SqlType, describe, utc_timestamp};
pub use tags::Tags;
