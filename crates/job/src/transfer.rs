//! A checked transfer, which is the step that reads a source, and the script that a transfer or a load may have. The
//! two share a file because each can hold the other: a script's lookups are read by transfers.
//!
//! A *work table* holds the rows that a step has produced. A transfer's *cursor* says how it tells new rows from old
//! ones, and its *position* how far it has read. A *journal* is a transfer that reads changes from a database's log.

use std::time::Duration;

use indexmap::IndexMap;
use rowferry_data::SqlType;
use serde::{Deserialize, Serialize};

use crate::cursor::{Cursor, Fingerprint, OnGap};
use crate::format::{Format, Options};
use crate::program::{Program, ScriptFacts};

/// Reads rows from a connection into a work table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub connection: String,
    pub origin: Origin,
    /// Whether the connection's `on_connect` is run first.
    pub access_code: bool,
    /// Only these columns are read, or all if the list is empty.
    pub columns: Vec<String>,
    /// This is the SQL of the `where` key.
    pub filter: Option<String>,
    /// These columns are converted to the given types.
    #[serde(serialize_with = "crate::as_text::serialize_values")]
    pub types: IndexMap<String, SqlType>,
    /// The other keys use the source's names for columns. Only the script sees the new ones.
    pub rename: crate::Renames,
    pub cursor: Option<Cursor>,
    /// A diff tells rows apart by these columns. Of several tables, only those without a primary key take them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key: Vec<String>,
    /// The loads that take this diff's changes have `allow_empty`, so it may delete all rows of a table.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_become_empty: bool,
    pub on_gap: OnGap,
    /// A load that does not match rows by key takes this cursor's rows, so a row that is sent twice would be doubled.
    pub feeds_insert: bool,
    /// All the loads that take this cursor's rows have `drift: ignore`.
    pub ignores_new_columns: bool,
    /// The `key` of a load that takes this cursor's rows may be made from these columns, by their names after `rename`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub load_key_columns: Vec<String>,
    /// The key of such a load may also be made from any other column, because the load states none, or a script runs
    /// before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_load_key_unknown: bool,
    pub script: Option<Box<crate::Script>>,
    /// The table is read in the order of its primary key, so that a new attempt continues after the last stored row.
    pub resumes: bool,
    /// Files that were modified less than this long ago are skipped.
    pub min_age: Duration,
    pub format: Option<Format>,
    pub options: Options,
}

/// What a transfer reads from its connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Table(String),
    Query(String),
    Files(String),
    /// All tables that match these patterns. A pattern that starts with `!` excludes tables.
    Tables(Vec<String>),
    /// What the connection's program writes.
    Output,
}

impl Transfer {
    pub fn is_journal(&self) -> bool {
        self.cursor == Some(Cursor::Journal)
    }

    pub fn is_diff(&self) -> bool {
        self.cursor == Some(Cursor::Diff)
    }

    /// Returns whether the transfer's rows are inserts, updates and deletes.
    pub fn sends_changes(&self) -> bool {
        self.is_journal() || self.is_diff()
    }

    /// Makes a transfer that reads all of `origin`, as it is.
    pub fn whole(connection: &str, origin: Origin) -> Self {
        Self {
            connection: connection.into(),
            origin,
            access_code: true,
            columns: Vec::new(),
            filter: None,
            types: IndexMap::new(),
            rename: crate::Renames::default(),
            cursor: None,
            key: Vec::new(),
            may_become_empty: false,
            on_gap: OnGap::Stop,
            feeds_insert: false,
            ignores_new_columns: false,
            load_key_columns: Vec::new(),
            is_load_key_unknown: false,
            script: None,
            resumes: false,
            min_age: Duration::ZERO,
            format: None,
            options: Options::default(),
        }
    }

    /// Returns the keys that the position of the transfer's cursor depends on, or `None` without a cursor. If one of
    /// them changes, the position says nothing about what is new.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        let cursor = match self.cursor.as_ref()? {
            Cursor::Column { name, .. } => ("cursor", name.as_str()),
            Cursor::Files => ("cursor", "files"),
            Cursor::Journal => ("mode", "journal"),
            Cursor::Diff => ("mode", "diff"),
        };
        let origin = match &self.origin {
            Origin::Table(table) => ("table", table.as_str()),
            Origin::Query(query) => ("query", query.as_str()),
            Origin::Files(files) => ("files", files.as_str()),
            // Each table has a position of its own, so the patterns may change.
            Origin::Tables(_) => ("tables", "patterns"),
            Origin::Output => ("from", self.connection.as_str()),
        };
        let parts = [("from", self.connection.as_str()), origin, cursor];
        let parts = parts.into_iter().chain(self.filter.as_deref().map(|filter| ("where", filter)));
        Some(parts.map(|(key, value)| (key.into(), value.trim().into())).collect())
    }
}

/// A Lua program that runs for each record, with the tables that it can look rows up in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub program: Program,
    pub lookups: IndexMap<String, Lookup>,
    /// What the check of the job found. This is not sent to agents, so there it is `None`.
    pub facts: Option<ScriptFacts>,
}

/// A table that is read into memory, in which a script finds rows by the columns in `key`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub transfer: Transfer,
    pub key: Vec<String>,
}

impl Script {
    /// Returns whether the check found that the script uses the buffer X, which is kept between runs.
    pub(crate) fn keeps_x(&self) -> bool {
        self.facts.as_ref().is_some_and(|facts| facts.keeps_x)
    }
}
