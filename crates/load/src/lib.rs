//! Loads: a sealed work table into a target, exactly once.
//!
//! - A load is one transaction, or one rename, that also moves the target's ledger.
//! - It commits only with the coordinator's leave, and only after its counts agree.
//! - An attempt that finds its batch in the ledger changes nothing, and gives the first one's receipt.

mod file;
mod ledger;
mod linking;
mod table;

use futures::future::BoxFuture;
pub use ledger::Entry;
use rowferry_connectors::Target;
use rowferry_job::{Load, LoadType};
use rowferry_types::{Result, Rows, fault};
use serde::{Deserialize, Serialize};

/// One attempt at a load.
pub struct Attempt {
    pub load: Load,
    pub entry: Entry,
    /// With the expressions of `columns` computed, each under its target's name, and the source's own key.
    pub input: Rows,
    /// How many rows the input's manifest lists.
    pub rows: u64,
    /// Asks for leave to commit when it is first polled, and waits for it.
    pub leave: BoxFuture<'static, Result<()>>,
}

/// What a committed load did. The ledger keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Receipt {
    /// Input rows that lost to a later one with the same key.
    pub skipped: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub unchanged: u64,
    pub unmatched: u64,
}

pub async fn run(target: Target, attempt: Attempt) -> Result<Receipt> {
    match target {
        Target::Table(mut database, name) => table::load(database.as_mut(), &name, attempt).await,
        Target::File(file) => file::load(file, attempt).await,
    }
}

impl Attempt {
    fn replaces(&self) -> bool {
        self.load.load_type == LoadType::Replace
    }

    /// Whether it matters to [`Self::check_present_rows`] that the target has rows.
    fn minds_present_rows(&self) -> bool {
        let erases = self.replaces() || self.load.scd.close_missing;
        self.load.require_empty || erases && self.rows == 0 && !self.load.allow_empty
    }

    /// Called when the target has rows.
    fn check_present_rows(&self) -> Result<()> {
        if self.load.require_empty {
            Err(fault!(
                Refused,
                "the target already has rows; choose the type `insert` to add to them, or `replace`"
            ))
        } else if self.minds_present_rows() {
            Err(fault!(
                Refused,
                "the input has no rows, so the load would empty the target; set `allow_empty` if that is meant"
            ))
        } else {
            Ok(())
        }
    }
}

fn check_count(expected: u64, written: u64) -> Result<()> {
    if written == expected {
        return Ok(());
    }
    Err(fault!(
        Refused,
        "the target took {written} of {expected} rows, so nothing was committed; look for a trigger or rule that drops rows"
    ))
}
