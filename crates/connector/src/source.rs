//! The [`Source`] trait, through which a transfer reads rows.
//!
//! A transfer asks its endpoint for one source. It then sends a [`Request`] for each table, and gets a [`Reading`]
//! back, which holds the columns and a stream of batches. To write a source:
//!
//! 1. Implement [`Source::read`]. The request's `transfer.origin` names one table, one query, some files, or a
//!    program's output. Ask [`check_table`](crate::ConnectionSettings::check_table) or `check_file` about each name
//!    before you read it.
//! 2. Pass all column names to [`columns_to_read`], which chooses those to read, and reports an unknown one.
//! 3. Return [`Reading::unfiltered`]. The caller then applies the transfer's `types`, `where`, `columns` and cursor.
//!    Run a blocking driver inside [`rowferry_core::produce`], which also stops it when the stream is dropped.
//! 4. If the system has tables, resolve the patterns of `tables` with [`choose_tables`](crate::choose_tables) when
//!    the source is opened, and return the result from [`Source::tables`].
//!
//! Every source must keep these rules:
//!
//! - The stream ends without an error only if the system said that there are no more rows. A load that replaces its
//!   target would otherwise take half a table for the whole.
//! - A value arrives unchanged, or it is an error. Nothing is rounded, cut, or turned into NULL.
//! - Memory does not grow with the table, so rows are sent in batches as they are read.
//!
//! The rest is optional. A database can read all its tables at one moment with [`crate::snapshot`], skip the rows
//! that a cursor has passed with [`cursor_condition`], support `resume: key` with [`resume_clause`], and let a cursor
//! notice restored backups and late commits with [`Source::history`].

mod conditions;
pub mod file_history;
mod history;
mod reading;
mod request;

use async_trait::async_trait;
pub use conditions::{RangeEnd, comparable_literal, cursor_condition, resume_clause};
pub use file_history::FileHistory;
pub use history::{
    Doubt, History, HistoryRequest, NEWEST_WITNESSES, Sign, Unlisted, Writers, changed_columns,
};
pub use reading::{Reading, converted, types_hint};
pub use request::{Range, Request, Resend, Since, columns_to_read};
use rowferry_core::Result;
use rowferry_job::TableName;

use crate::privacy::Masks;

/// What one transfer reads. The transfer drops the source once its last read has started, so each stream of rows
/// must own whatever it needs, such as its session.
#[async_trait]
pub trait Source: Send + Sync {
    /// The tables that the patterns in the transfer's `tables` have chosen. Each gets a request of its own.
    /// A transfer without `tables` makes one request, and does not look at this list.
    fn tables(&self) -> &[TableName] {
        &[]
    }

    /// How many reads can run at once.
    fn parallel_reads(&self) -> usize {
        1
    }

    /// Starts to read. It returns as soon as the columns are known, and later errors arrive in the stream of rows.
    async fn read(&self, request: &Request) -> Result<Reading>;

    /// Tells a column cursor (an incremental read by a growing column) what has happened to the table since its last
    /// run, and which transactions are open.
    ///
    /// A source that answers must allow several reads of one table, because the cursor reads old rows again to
    /// check the answer. With `None`, the cursor relies on its position alone.
    async fn history(&self, _request: &HistoryRequest) -> Result<Option<History>> {
        Ok(None)
    }

    /// Tells a cursor how the connection masks the columns of this read. A connector keeps this default, since its
    /// rows are masked outside it.
    async fn masks(&self, _request: &Request) -> Result<Masks> {
        Ok(Masks::new())
    }
}
