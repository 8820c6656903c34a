//! What a database can tell a column cursor about a table's past, and about transactions that are still open.
//!
//! A cursor reads only the rows beyond its *position*, the highest value of its column that it has seen. It would miss
//! rows if the table were restored from a backup or filled anew, or if a transaction committed a smaller value late. So
//! on each run the source records *facts*, such as the server's start time, and compares them with those of the last
//! run. A difference that could mean missed rows is a [`Sign`]. The cursor then reads some old rows again, to confirm
//! or dismiss it.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{Code, OrFault, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::request::Request;

/// A cursor remembers this many of the newest rows that it has read, and notices by itself if one of them is replaced.
pub const NEWEST_WITNESSES: usize = 16;

/// A cursor's question about one table or query.
#[derive(Clone)]
pub struct HistoryRequest {
    /// The read that the cursor is about to make.
    pub request: Request,
    /// The name of the cursor's column.
    pub column: String,
    /// The value that the cursor has reached, unless this is its first run.
    pub position: Option<String>,
    /// The [`History::facts`] of the run that reached the position.
    pub facts: Option<String>,
}

/// A source's answer to a [`HistoryRequest`].
pub struct History {
    /// The name of the engine that recorded the facts, such as `postgres`.
    pub engine: &'static str,
    /// What the server shows now, as JSON that only this connector reads. The next run gets it back.
    pub facts: String,
    /// The events since the earlier facts that could make the cursor miss rows.
    pub signs: Vec<Sign>,
    pub writers: Writers,
    /// The database numbers the cursor's column itself, with a sequence or a counter.
    pub is_generated: bool,
    /// The columns whose definition has changed since the earlier facts, which may have converted their values.
    pub altered_columns: BTreeSet<String>,
    /// The altered columns that got a new type in a way that may have changed any of their values.
    pub retyped_columns: BTreeSet<String>,
    /// The columns whose name now stands for other values in the same rows, as after a drop and a new column.
    pub replaced_columns: BTreeSet<String>,
}

/// An event that could mean that the table is no longer the one on which the cursor took its position.
pub struct Sign {
    pub doubt: Doubt,
    /// What has happened, as the start of a message, such as "the table was truncated".
    pub cause: &'static str,
}

/// How grave a sign is, in ascending order.
///
/// Most signs can also have a harmless cause, so the rows that the cursor reads again must confirm them. A graver
/// doubt needs less evidence from those rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// If the newest rows have changed, ordinary updates could explain that just as well.
    Slight,
    /// Updates could explain a change, but the server was also stopped, and may have been given older files.
    /// A row whose cursor value has gone back confirms this doubt, and every graver one.
    Restarted,
    /// Nothing shows that any row was updated, so a different row in place of the newest one confirms this doubt.
    Serious,
    /// All the table's rows were removed. It may have been given the same ones again, or only newer ones.
    Emptied,
    /// The source is older than it was, or it is another one. Only an unchanged newest row dismisses this doubt.
    Rewound,
    /// The table was emptied and its numbers start again, so any row at or behind the position is a new one.
    Renumbered,
    /// The name now leads to another table, whatever its rows are.
    Replaced,
}

/// The transactions that could still commit rows which the snapshot does not show.
///
/// The source chooses their names. The cursor only compares the names between runs, to learn when a writer has ended.
#[derive(Clone, Debug, Default)]
pub struct Writers {
    /// The running statements, which may not have begun their transactions yet. A statement may be listed under
    /// several names, and keeps at least one of them until it ends.
    pub running: BTreeSet<String>,
    /// The open transactions. Each keeps its name until it ends or is prepared.
    pub open: BTreeSet<String>,
    /// The transactions that wait for the second phase of a two-phase commit.
    pub prepared: BTreeSet<String>,
    pub unlisted: Unlisted,
    /// A transaction may appear in these lists only some time after it has begun.
    pub may_lag: bool,
}

/// Which transactions may be missing from [`Writers`], from the fewest to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unlisted {
    /// The lists are complete.
    #[default]
    None,
    /// A transaction may be missing if it ended, or had only just begun, while the lists were made.
    Brief,
    /// Any may be missing, because the server does not list them, or they run on another server.
    Any,
}

impl Sign {
    pub fn new(doubt: Doubt, cause: &'static str) -> Self {
        Self { doubt, cause }
    }
}

impl HistoryRequest {
    /// Parses the facts of the earlier run. It returns `None` if there are none, or if they are another engine's.
    pub fn earlier_facts<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.facts.as_ref()?).ok()
    }

    /// Whether the cursor has already reached `number`, so that it would skip a new row that gets this number.
    pub fn has_passed(&self, number: i128) -> bool {
        let Some(position) = &self.position else { return false };
        position.parse::<i128>().is_ok_and(|position| number <= position)
    }
}

impl History {
    /// A history without writers or changed columns. A source that knows of some sets those fields afterwards.
    pub fn new(engine: &'static str, facts: &impl Serialize, signs: Vec<Sign>) -> Result<Self> {
        let facts = serde_json::to_string(facts).or_fault(Code::Internal, "keep the facts about a source")?;
        Ok(Self {
            engine,
            facts,
            signs,
            writers: Writers::default(),
            is_generated: false,
            altered_columns: BTreeSet::new(),
            retyped_columns: BTreeSet::new(),
            replaced_columns: BTreeSet::new(),
        })
    }
}

/// Compares a table's column definitions at two times. It returns the names that are in both maps, and for which
/// `differ(old, new)` holds.
pub fn changed_columns<T>(
    before: &BTreeMap<String, T>,
    now: &BTreeMap<String, T>,
    differ: impl Fn(&T, &T) -> bool,
) -> BTreeSet<String> {
    let mut changed = BTreeSet::new();
    for (name, new) in now {
        if before.get(name).is_some_and(|old| differ(old, new)) {
            changed.insert(name.clone());
        }
    }
    changed
}
