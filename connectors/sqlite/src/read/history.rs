//! Tells a cursor what has happened to its table since the last run, as far as a SQLite file shows that.
//!
//! Each run records [`Facts`], and compares them with those of the run before. A change that could make the cursor miss
//! rows is reported as a [`Sign`]. SQLite has one writer at a time, so no transaction commits late, and none is listed.
//!
//! A *cursor* is an incremental read by a column that only grows. Each sign has a [`Doubt`]. The cursor checks a sign
//! by reading some rows again, and a graver doubt needs less confirmation from them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use rowferry_connector::source::{Doubt, History, HistoryRequest, NEWEST_WITNESSES, Sign, changed_columns};
use rowferry_core::{Result, fingerprint, quote};
use rowferry_job::Origin;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::ENGINE;
use crate::database::query_texts;
use crate::error::failed;

/// What one run records. It is stored as JSON with the cursor's position, so the names of the fields must stay.
#[derive(Serialize, Deserialize)]
struct Facts {
    /// The file as the connection names it.
    path: String,
    /// When the file was made, in nanoseconds since 1970, if the file system knows that.
    created: Option<u128>,
    /// SQLite adds one to this number for each change to the schema.
    schema_version: i64,
    /// A hash of the statement that defines the table, or 0 for a query.
    definition: u128,
    /// The index of each of the table's columns, by its name.
    columns: BTreeMap<String, usize>,
    /// The least of the table's [`NEWEST_WITNESSES`] greatest ids, if it has that many and the cursor is its integer key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recent_id: Option<i64>,
}

/// Records the present facts, and reports what has changed since those in the request. It blocks.
pub(super) fn read(reader: &Reader, request: &HistoryRequest) -> Result<History> {
    let newest_ids = newest_ids(reader, request)?;
    let recent_id = newest_ids.get(NEWEST_WITNESSES - 1).copied();
    let facts = Facts::read(reader, &request.request.transfer.origin, recent_id)?;
    let last_id = last_autoincrement_id(reader, request)?;
    // The list of signs starts empty.
    let mut history = History::new(ENGINE, &facts, Vec::new())?;
    history.is_generated = last_id.is_some();
    if let Some(earlier) = request.earlier_facts::<Facts>() {
        history.altered_columns = facts.altered_columns(&earlier);
        history.signs = facts.signs_since(&earlier);
        if last_id.is_some_and(|last| request.has_passed(i128::from(last) + 1)) {
            history.signs.push(Sign::new(Doubt::Rewound, "the table's AUTOINCREMENT counter has gone back"));
        }
        // Without AUTOINCREMENT, a new row gets the id after the greatest, which is now far behind the position.
        let has_receded = newest_ids.first().is_some_and(|greatest| Some(*greatest) < earlier.recent_id);
        if last_id.is_none() && has_receded {
            let sign = Sign::new(Doubt::Rewound, "the file was restored, or the newest rows deleted");
            // Of equally grave signs the last is reported, and the others say more.
            history.signs.insert(0, sign);
        }
    }
    Ok(history)
}

impl Facts {
    /// Reads the present facts. A query has only those of the file.
    fn read(reader: &Reader, origin: &Origin, recent_id: Option<i64>) -> Result<Self> {
        let Reader { connection, path, database } = reader;
        let schema_version =
            database.query_row("PRAGMA schema_version", [], |row| row.get(0)).map_err(failed)?;
        let mut definition = 0;
        let mut columns = BTreeMap::new();
        if let Origin::Table(table) = origin {
            let table = reader.resolve_table(table)?;
            let statements =
                query_texts(database, "SELECT sql FROM sqlite_schema WHERE name = ?1", [&table])?;
            definition = fingerprint(statements.iter().map(String::as_bytes));
            let names = query_texts(database, "SELECT name FROM pragma_table_xinfo(?1)", [&table])?;
            columns = names.into_iter().zip(0..).collect();
        }
        let created = path.metadata().and_then(|file| file.created()).ok();
        let since_1970 = created.and_then(|created| created.duration_since(SystemTime::UNIX_EPOCH).ok());
        Ok(Self {
            path: path.strip_prefix(&connection.base).unwrap_or(path).display().to_string(),
            created: since_1970.map(|duration| duration.as_nanos()),
            schema_version,
            definition,
            columns,
            recent_id,
        })
    }

    /// The columns that may have been dropped and added again since `earlier`.
    fn altered_columns(&self, earlier: &Self) -> BTreeSet<String> {
        let mut altered = changed_columns(&earlier.columns, &self.columns, PartialEq::ne);
        // The last column would keep its index, so it counts as altered whenever the table's definition has changed.
        if self.definition != earlier.definition
            && let Some((last, _)) = self.columns.iter().max_by_key(|(_, index)| **index)
        {
            altered.insert(last.clone());
        }
        altered
    }

    /// Returns the signs that the file was refilled, restored or replaced since `earlier`.
    fn signs_since(&self, earlier: &Self) -> Vec<Sign> {
        // The file keeps no trace of a DELETE, or of a copy that was written over it, so there is always this doubt.
        let mut signs = vec![Sign::new(Doubt::Slight, "the table was filled anew or the file was restored")];
        let is_new_file = self.created != earlier.created;
        if is_new_file {
            signs.push(Sign::new(Doubt::Serious, "the SQLite file was replaced"));
        }
        // A file that has only been moved keeps its time of creation.
        if self.path != earlier.path && (is_new_file || self.created.is_none()) {
            signs.push(Sign::new(Doubt::Rewound, "the connection leads to another SQLite file"));
        }
        if self.schema_version < earlier.schema_version {
            signs.push(Sign::new(Doubt::Rewound, "the SQLite file is older than the one that was read"));
        }
        signs
    }
}

/// Returns the table's greatest ids in descending order, if the cursor is its `INTEGER PRIMARY KEY`.
fn newest_ids(reader: &Reader, request: &HistoryRequest) -> Result<Vec<i64>> {
    const KEY: &str = "SELECT iif(upper(type) = 'INTEGER', name, '') FROM pragma_table_xinfo(?1) WHERE pk";
    let Origin::Table(table) = &request.request.transfer.origin else { return Ok(Vec::new()) };
    let table = reader.resolve_table(table)?;
    if query_texts(&reader.database, KEY, [&table])? != [request.column.as_str()] {
        return Ok(Vec::new());
    }
    let (table, id) = (quote(&table), quote(&request.column));
    let newest = format!(
        "SELECT CAST({id} AS INTEGER) FROM {table} WHERE {id} NOTNULL ORDER BY {id} DESC LIMIT {NEWEST_WITNESSES}"
    );
    let mut statement = reader.database.prepare(&newest).map_err(failed)?;
    let ids = statement.query_map([], |row| row.get(0)).map_err(failed)?;
    ids.collect::<rusqlite::Result<_>>().map_err(failed)
}

/// Returns the greatest id that the table has ever had, if the cursor is its AUTOINCREMENT column.
fn last_autoincrement_id(reader: &Reader, request: &HistoryRequest) -> Result<Option<i64>> {
    const LAST_ID: &str = "SELECT seq FROM sqlite_sequence
        WHERE name = ?1 AND EXISTS (SELECT 1 FROM pragma_table_xinfo(?1) WHERE pk AND name = ?2)";
    let Origin::Table(table) = &request.request.transfer.origin else { return Ok(None) };
    // SQLite makes this table along with the first AUTOINCREMENT column in the file.
    if !reader.database.table_exists(None, "sqlite_sequence").map_err(failed)? {
        return Ok(None);
    }
    let parameters = [&reader.resolve_table(table)?, &request.column];
    reader.database.query_row(LAST_ID, parameters, |row| row.get(0)).optional().map_err(failed)
}
