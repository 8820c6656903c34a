//! Compares a table's sorted rows with its kept copy, which has the rows that were last sent. The result is a temporary
//! file of changes, from which both the work table and the next copy are made. All of this blocks.
//!
//! Each record of that file has a key, the row that was sent, and the row that it is now. A row that is not there is
//! empty. The records are in the order of their keys.

use std::collections::HashSet;
use std::path::Path;

use rowferry_core::{Fault, Result, fault};

use super::copy::{CopyReader, CopyWriter};
use super::scratch::{ScratchFile, ScratchWriter};
use super::sort::{CheckCancelled, SortedRows, row_number};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Delete,
    Update,
    Insert,
}

impl Kind {
    /// Changes are sent in this order, so that a row gives up a unique value before another takes it. It also lets a
    /// target that ignores case take `Bob` in place of `bob`.
    pub(super) const IN_ORDER: [Self; 3] = [Self::Delete, Self::Update, Self::Insert];

    pub(super) fn of(old: &[u8], new: &[u8]) -> Self {
        if new.is_empty() {
            Self::Delete
        } else if old.is_empty() {
            Self::Insert
        } else {
            Self::Update
        }
    }

    /// How many rows one such change takes in a work table. An update has its before-image too.
    fn row_count(self) -> u64 {
        if self == Self::Update { 2 } else { 1 }
    }
}

/// The rows of the copy that are not deleted although the source did not give them.
pub(super) enum Spared {
    /// These are the keys of rejected rows.
    Keys(HashSet<Vec<u8>>),
    /// Some rows are missing from the read, and nobody can tell which.
    All,
}

pub(super) struct Changes {
    pub file: ScratchFile,
    /// How many rows the work table gets for each [`Kind`].
    rows: [u64; 3],
    /// How many rows would have been deleted, had they not been [`Spared`].
    pub spared: u64,
}

fn duplicate_key(key: &[String], one: u64, other: u64) -> Fault {
    let (first, second) = (one.min(other), one.max(other));
    fault!(BadValue, "rows {first} and {second} have the same key (`{}`)", key.join("`, `"))
        .with_hint("correct the source, or set a `key` that tells all rows apart")
}

impl Changes {
    /// Walks through the `old` and the `new` rows together. It fails if two new rows have the same `key`.
    pub(super) fn find(
        mut old: CopyReader<'_>,
        mut new: SortedRows,
        key: &[String],
        spared: &Spared,
        folder: &Path,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Self> {
        let mut file = ScratchWriter::create(folder)?;
        let mut rows = [0; 3];
        let mut spared_count = 0;
        let mut record = |key: &[u8], old: &[u8], new: &[u8]| {
            let kind = Kind::of(old, new);
            rows[kind as usize] += kind.row_count();
            file.write([key, old, new])
        };
        let mut last_key = Vec::new();
        let mut last_number = 0;
        loop {
            check_cancelled()?;
            let new_record = new.current();
            if let Some((old_key, old_row)) = old.current()
                && new_record.is_none_or(|[new_key, ..]| old_key < new_key)
            {
                match spared {
                    Spared::Keys(keys) if !keys.contains(old_key) => record(old_key, old_row, &[])?,
                    _ => spared_count += 1,
                }
                old.advance()?;
                continue;
            }
            let Some([new_key, number, new_row]) = new_record else { break };
            if new_key == last_key {
                return Err(duplicate_key(key, last_number, row_number(number)));
            }
            new_key.clone_into(&mut last_key);
            last_number = row_number(number);
            match old.current() {
                Some((old_key, old_row)) if old_key == new_key => {
                    if old_row != new_row {
                        record(new_key, old_row, new_row)?;
                    }
                    old.advance()?;
                }
                _ => record(new_key, &[], new_row)?,
            }
            new.advance()?;
        }
        Ok(Self { file: file.finish()?, rows, spared: spared_count })
    }

    /// How many rows the work table gets for the changes of one kind.
    pub(super) fn rows_of(&self, kind: Kind) -> u64 {
        self.rows[kind as usize]
    }

    pub(super) fn row_count(&self) -> u64 {
        self.rows.iter().sum()
    }

    /// Writes the `old` rows with these changes to the `next` copy. It leaves out each change that was not sent because
    /// of a `rejected` row, so that the next run finds it again. The `lone_updates` were sent although their
    /// before-images were rejected. Rows count from 1, in the order in which they are sent.
    pub(super) fn apply(
        &self,
        mut old: CopyReader<'_>,
        rejected: &HashSet<u64>,
        lone_updates: &HashSet<u64>,
        next: &mut CopyWriter<'_>,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<()> {
        let [deletes, updates, _] = self.rows;
        let mut last_rows = [0, deletes, deletes + updates];
        let mut changes = self.file.read()?;
        loop {
            check_cancelled()?;
            let change = changes.current();
            if let Some((old_key, old_row)) = old.current()
                && change.is_none_or(|[key, ..]| old_key < key)
            {
                next.push(old_row)?;
                old.advance()?;
                continue;
            }
            let Some([_, old_row, new_row]) = change else { return Ok(()) };
            let kind = Kind::of(old_row, new_row);
            last_rows[kind as usize] += kind.row_count();
            let last_row = last_rows[kind as usize];
            let lacks_before_image = kind == Kind::Update && rejected.contains(&(last_row - 1));
            let is_unsent =
                rejected.contains(&last_row) || (lacks_before_image && !lone_updates.contains(&last_row));
            let row = if is_unsent { old_row } else { new_row };
            if !row.is_empty() {
                next.push(row)?;
            }
            if kind != Kind::Insert {
                old.advance()?;
            }
            changes.advance()?;
        }
    }
}
