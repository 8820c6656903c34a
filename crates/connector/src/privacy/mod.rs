//! Enforces a connection's `deny_columns` and `mask`, which say what never leaves its host.
//!
//! A *denied* column is left out. A *masked* one is hashed or redacted. Both kinds are *protected*.
//!
//! [`Connection`](crate::Connection) wraps each source, change log and sink that it opens in the types of this module.
//! So the rest of the agent never sees a protected value, and a connector cannot forget to hide one.
//!
//! - A job may not name a protected column in anything that the source would evaluate on its real values.
//! - What cannot be shown to be safe is refused.

mod change_log;
mod files;
mod guard;
mod key;
mod rows;
mod rules;
mod sink;
mod source;
mod table_rules;

pub(crate) use change_log::ProtectedLog;
pub(crate) use guard::Guard;
pub(crate) use rules::{ColumnRules, Mask};
pub(crate) use sink::ProtectedSink;
pub(crate) use source::ProtectedSource;
pub use table_rules::{Masks, TableRules, masks_any_file_column};
