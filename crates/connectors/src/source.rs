//! What every source does.

use async_trait::async_trait;
use rowferry_job::{Transfer, sql};
use rowferry_types::{Result, Rows, find_column};

/// How a source says that a value cannot travel as its column's type.
pub(crate) const SET_TYPES: &str =
    "correct the value, or give the column another type with `types`, such as text";

#[async_trait]
pub(crate) trait Source: Send {
    async fn read(self: Box<Self>, transfer: &Transfer) -> Result<Reading>;
}

pub struct Reading {
    /// At least the transfer's `columns`, in the source's order.
    pub rows: Rows,
    /// Whether the source has applied `where`. If not, the rows also hold the columns that it needs.
    pub filtered: bool,
    /// Roughly how many rows will come, or 0.
    pub expected: u64,
}

/// The positions, ascending, of the columns that a source must read, given the filter that it leaves
/// to its caller.
pub(crate) fn wanted<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    transfer: &Transfer,
    filter: Option<&String>,
) -> Result<Vec<usize>> {
    for column in transfer.columns.iter().chain(transfer.types.keys()) {
        find_column(column, names.clone())?;
    }
    let words = filter.map(|filter| sql::words(filter)).unwrap_or_default();
    let is_wanted =
        |name: &str| transfer.columns.is_empty() || transfer.columns.iter().chain(&words).any(|w| w == name);
    Ok(names.enumerate().filter(|(_, name)| is_wanted(name)).map(|(index, _)| index).collect())
}
