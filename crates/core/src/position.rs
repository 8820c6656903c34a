//! A position is the checkpoint of an incremental step: how far it has read, so that the next run continues from there.
//!
//! A transfer with a cursor reads the rows whose value in one column has grown. A journal reads a database's log (CDC).
//! A script keeps its buffer `X` in a position too. The coordinator stores positions as JSON, so the stored names of
//! these fields must stay.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ids::Lease;

/// The checkpoint of one step at one agent, or of one of that step's tables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The greatest value of the cursor so far, or a journal's position in its log, as text. It is absent until
    /// something has been read.
    pub value: Option<String>,
    /// The attempt that stored the boundary hashes, which tell the rows at `value` that have been read from those that
    /// come later with the same value. If this is absent, all rows at `value` have been read.
    pub marks: Option<Lease>,
    /// The columns that the boundary hashes cover.
    pub columns: Vec<String>,
    /// For a transfer of several tables, the position of each by its name. The attempt that the outer position names
    /// has stored the boundary hashes of them all.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, Position>,
    /// What a journal keeps besides `value`. Other steps have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub journal: Option<Box<JournalState>>,
    /// The script's buffer `X`, as JSON. For a load this is only a copy of what the target has committed with the last
    /// batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub x: Option<String>,
    /// A user has set `x`, so it takes precedence over the ledger's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overrides: bool,
    /// If the source no longer continues from this position, as after a restore or a gap in its log, this says why.
    /// Nothing more is read until a reset, or `on_gap: reload`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped: Option<String>,
    /// What proves that a cursor's source is the one that was read, in its connector's own terms.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub evidence: BTreeMap<String, String>,
    /// What the agent has noted about the batch that ended here, such as a hash of its columns. Only agents read it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub last_batch: BTreeMap<String, String>,
}

/// The part of a position that only a journal has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalState {
    /// The identity of the log, which tells it from another log with the same positions. If this is empty, any log
    /// will do.
    pub log: String,
    /// The sequence number (`_seq`) of the last change that was read.
    pub sequence: i64,
    /// The tables that the journal follows, each with its shape at this position. A table without a shape is accepted
    /// in whatever shape the next run finds.
    pub tables: BTreeMap<String, Option<TableShape>>,
}

/// All that decides what a table's changes in the log mean. A journal compares it from run to run, to notice that the
/// table was altered. Each value is in its engine's own terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableShape {
    /// This tells the table from a later one of the same name.
    pub identity: String,
    /// The definition of each column, by its name.
    pub columns: BTreeMap<String, String>,
    /// The file in which the server keeps each partition.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partitions: BTreeMap<String, String>,
    /// Whatever else decides what the rows mean, each under a noun such as "primary key".
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub facts: BTreeMap<String, String>,
    /// Values that may show that the table was rewritten. Only the table's connector compares them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub signs: BTreeMap<String, String>,
}

impl Position {
    /// Returns the position of the named table, if it has one. A step with a single table gives no name, and gets this
    /// position itself.
    pub fn of(&self, table: Option<&str>) -> Option<&Self> {
        match table {
            Some(table) => self.tables.get(table),
            None => Some(self),
        }
    }

    /// Does what [`Self::of`] does, but adds an empty position for a table that has none.
    pub fn for_table_mut(&mut self, table: Option<&str>) -> &mut Self {
        match table {
            Some(table) => self.tables.entry(table.into()).or_default(),
            None => self,
        }
    }

    /// Whether anything has been read, from any table. A position that only keeps a script's `X` has read nothing.
    pub fn has_read(&self) -> bool {
        self.value.is_some() || self.tables.values().any(Self::has_read)
    }
}
