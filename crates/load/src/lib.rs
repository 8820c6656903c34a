//! Loads: a sealed work table into a target, exactly once.
//!
//! - A load is one transaction, or one rename, that also moves the target's ledger.
//! - It commits only with the coordinator's leave, and only after its counts agree.
//! - An attempt that finds its batch in the ledger changes nothing, and gives the first one's receipt.
//! - A plan runs the same code, and records the statements in place of sending them.

mod file;
mod forecast;
mod ledger;
mod linking;
mod session;
mod table;

use std::path::PathBuf;

pub use forecast::{Filling, Forecast, PlannedColumn};
use futures::future::BoxFuture;
pub use ledger::Entry;
use rowferry_connectors::Target;
use rowferry_job::{Load, LoadType};
use rowferry_types::{Rejects, Result, Rows, fault};
use serde::{Deserialize, Serialize};
use session::Session;

/// One attempt at a load.
pub struct Attempt {
    pub terms: Terms,
    /// With the expressions of `columns` computed, each under its target's name, and the source's own key.
    pub input: Rows,
    /// Asks for leave to commit when it is first polled, and waits for it.
    pub leave: BoxFuture<'static, Result<()>>,
}

/// What an attempt is to do with its input.
#[derive(Clone)]
pub struct Terms {
    pub load: Load,
    pub entry: Entry,
    /// How many rows the input's manifest lists.
    pub rows: u64,
    /// Bad rows that earlier steps kept out of the input.
    pub rejected_upstream: u64,
    pub rejects: Rejects,
    /// A folder for files that go when the attempt ends.
    pub scratch: PathBuf,
}

/// What a committed load did. The ledger keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Receipt {
    /// Input rows that lost to a later one with the same key.
    pub skipped: u64,
    pub rejected: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub unchanged: u64,
    pub unmatched: u64,
}

pub async fn run(target: Target, attempt: Attempt) -> Result<Receipt> {
    match target {
        Target::Table(mut database, name) => {
            table::load(&mut Session::new(database.as_mut()), &name, attempt).await
        }
        Target::File(file) => file::load(file, attempt).await,
    }
}

/// What [`run`] would do. It changes nothing, and takes no lock.
pub async fn plan(target: Target, attempt: Attempt) -> Result<Forecast> {
    match target {
        Target::Table(mut database, name) => {
            let mut session = Session::rehearsal(database.as_mut());
            table::load(&mut session, &name, attempt).await?;
            Ok(session.forecast.unwrap_or_default())
        }
        Target::File(file) => file::plan(file, attempt).await,
    }
}

/// Removes the target of a transient load, if that load made it. `was_loaded` says that it has in this run.
pub async fn discard(target: Target, entry: &Entry, was_loaded: bool) -> Result<()> {
    match target {
        Target::Table(mut database, name) => {
            table::discard(&mut Session::new(database.as_mut()), &name, entry).await
        }
        Target::File(file) => file::discard(file, entry.clone(), was_loaded).await,
    }
}

impl std::ops::AddAssign for Receipt {
    fn add_assign(&mut self, part: Self) {
        self.inserted += part.inserted;
        self.updated += part.updated;
        self.deleted += part.deleted;
        self.unchanged += part.unchanged;
        self.unmatched += part.unmatched;
    }
}

impl Terms {
    fn replaces(&self) -> bool {
        self.load.load_type == LoadType::Replace
    }

    /// Whether the load removes or closes the target's rows for not being in the input.
    fn erases(&self) -> bool {
        self.replaces() || self.load.scd.close_missing
    }

    /// The input's rows, less those that have been rejected so far.
    fn good_rows(&self) -> u64 {
        self.rows.saturating_sub(self.rejects.count())
    }

    /// Why the load may not go on if the target has rows. Rejects can add a reason as it runs.
    fn objection(&self) -> Result<()> {
        if self.load.require_empty {
            Err(fault!(
                Refused,
                "the target already has rows; choose the type `insert` to add to them, or `replace`"
            ))
        } else if self.erases() && self.rejected_upstream > 0
            || self.load.scd.close_missing && self.rejects.count() > 0
        {
            Err(fault!(
                Refused,
                "rows of the input were rejected, and the load would erase their good versions in the target; \
                 correct them (see `rowferry runs rejects`), or use `upsert`"
            ))
        } else if self.erases() && self.good_rows() == 0 && !self.load.allow_empty {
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

fn transient_exists() -> rowferry_types::Fault {
    fault!(
        Refused,
        "the target exists and is not this step's own, and `transient` would remove it; use another name, or remove it"
    )
}
