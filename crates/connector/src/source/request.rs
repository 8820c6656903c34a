//! What a transfer asks of a source in one read.
//!
//! A *cursor* reads incrementally by a growing column, and a *journal* by following the database's log.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use rowferry_core::{Meter, Result, find_column};
use rowferry_data::Rejects;
use rowferry_job::{Transfer, sql};

use super::file_history::FileHistory;
use crate::privacy::TableRules;

/// The request for one table, one query, one set of files, or a program's output.
///
/// A simple source needs only `transfer`. The other fields save work, or serve one feature each.
#[derive(Clone)]
pub struct Request {
    /// The step from the job. If that has `tables`, its `origin` is replaced here by the one table to read.
    pub transfer: Transfer,
    /// The values that a column cursor wants. A source may skip the rows that are certainly outside them. It need
    /// not, since the cursor looks at each row again.
    pub since: Option<Since>,
    /// With `resume: key`, the primary key of the last row that an earlier attempt stored, with one text for each
    /// column. The source must send only the rows after it, in key order. It is empty on the first attempt.
    pub after: Vec<String>,
    /// If this is set, only these rows are needed. A journal relies on that, whereas a cursor accepts others too.
    pub resend: Option<Resend>,
    /// With `cursor: files`, the files that earlier runs have read.
    pub known_files: Option<Arc<FileHistory>>,
    /// The columns of the last run, which a source of files returns when it finds no file to read.
    pub last_columns: Option<SchemaRef>,
    /// A row that is missing would count as deleted, so a source of files waits until their writers seem to be done.
    pub needs_finished_files: bool,
    /// The transfer reads several tables, so its `types` may name columns that this table lacks.
    pub is_one_of_many: bool,
    /// A source counts here the rows that it skips, and adds its notes for the user.
    pub meter: Meter,
    /// The caller needs only the columns and the key, so the source may return no rows.
    pub columns_only: bool,
    /// A source hands a bad row to a handler from here, which keeps it aside or fails, as `on_error` says.
    pub rejects: Rejects,
    /// Which columns the connection denies or masks. The caller does that, so a source need not.
    pub protection: Option<Arc<TableRules>>,
}

/// Rows that must be read again, because they gained data without a change that a log or a cursor would show.
#[derive(Clone, Default)]
pub struct Resend {
    /// These columns were added to the table. Each row with a value in one of them is needed.
    pub columns: Vec<String>,
    /// Each row of these partitions is needed too. They are named as the connector's change log names them.
    pub partitions: Vec<String>,
}

/// The rows that a cursor wants: those whose value in `column` lies in one of the `ranges`.
#[derive(Clone)]
pub struct Since {
    pub column: String,
    pub ranges: Vec<Range>,
}

/// A range that includes both ends. Each end is a number, date or timestamp as rowferry formats it, or `None` if the
/// range is open on that side.
#[derive(Clone)]
pub struct Range {
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Request {
    /// A request for all rows, in which a bad row is an error.
    pub fn new(transfer: Transfer) -> Self {
        Self {
            transfer,
            since: None,
            after: Vec::new(),
            resend: None,
            known_files: None,
            last_columns: None,
            needs_finished_files: false,
            is_one_of_many: false,
            meter: Meter::default(),
            columns_only: false,
            rejects: Rejects::default(),
            protection: None,
        }
    }

    /// Asks only for the rows that have a value in one of these columns.
    #[must_use]
    pub fn with_a_value_in(self, columns: Vec<String>) -> Self {
        Self { resend: Some(Resend { columns, ..Default::default() }), ..self }
    }
}

/// Returns the indexes in `names` of the columns that a source must read, in ascending order. It fails if the
/// transfer's `columns` or `types` name a column that is not there.
///
/// `filter` is the transfer's `where`, unless the source applies that itself. The caller needs its columns too.
pub fn columns_to_read<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    request: &Request,
    filter: Option<&String>,
) -> Result<Vec<usize>> {
    let transfer = &request.transfer;
    for column in &transfer.columns {
        find_column(column, names.clone())?;
    }
    if !request.is_one_of_many {
        for column in transfer.types.keys() {
            find_column(column, names.clone())?;
        }
    }
    let filter_words = filter.map(|filter| sql::words(filter)).unwrap_or_default();
    let mut indexes = Vec::new();
    for (index, name) in names.enumerate() {
        let is_named = transfer.columns.iter().chain(&filter_words).any(|word| word == name);
        let is_denied = request.protection.as_ref().is_some_and(|rules| rules.denies(name));
        if (is_named || transfer.columns.is_empty()) && !is_denied {
            indexes.push(index);
        }
    }
    Ok(indexes)
}
