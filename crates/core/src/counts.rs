//! What a step has done so far: its counts of rows and bytes, and its notes for the user. Both end up in the receipt,
//! which is the report of a run that users see.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

/// A receipt shows at most this many notes of a step, and only counts the others.
const MAX_NOTES_SHOWN: usize = 20;
/// A meter drops any further notes, so that its memory does not grow with the input.
const MAX_NOTES_KEPT: usize = 1000;

/// Formats a count with its noun in the singular or the plural, such as "1 row" and "2 rows".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    let ending = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

/// The numbers of a receipt. For a transfer or a load that has succeeded, `read = written + skipped + rejected`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub read: u64,
    pub written: u64,
    /// Rows that were left out on purpose, and are not bad.
    pub skipped: u64,
    /// Bad rows that were kept aside.
    pub rejected: u64,
    /// Rows that a load added to the target.
    pub inserted: u64,
    /// Rows of the target that a load changed.
    pub updated: u64,
    /// Rows of the target that a load removed.
    pub deleted: u64,
    /// Rows of a load's input that the target had already.
    pub unchanged: u64,
    /// Rows of a load's input whose key the target does not have.
    pub unmatched: u64,
    /// Bytes of segments, the Parquet files that hold a step's rows, that crossed the network, repeats included.
    pub wire_bytes: u64,
    /// The part of `wire_bytes` that was needed, without the repeats.
    pub delivered_bytes: u64,
    /// The size in memory of the rows read.
    pub bytes: u64,
    /// How many rows the step expects to read, or 0 if it cannot tell.
    pub expected: u64,
}

impl Counts {
    /// Adds each count to its counterpart. A sum that would overflow stays at the greatest number.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            read: self.read.saturating_add(other.read),
            written: self.written.saturating_add(other.written),
            skipped: self.skipped.saturating_add(other.skipped),
            rejected: self.rejected.saturating_add(other.rejected),
            inserted: self.inserted.saturating_add(other.inserted),
            updated: self.updated.saturating_add(other.updated),
            deleted: self.deleted.saturating_add(other.deleted),
            unchanged: self.unchanged.saturating_add(other.unchanged),
            unmatched: self.unmatched.saturating_add(other.unmatched),
            wire_bytes: self.wire_bytes.saturating_add(other.wire_bytes),
            delivered_bytes: self.delivered_bytes.saturating_add(other.delivered_bytes),
            bytes: self.bytes.saturating_add(other.bytes),
            expected: self.expected.saturating_add(other.expected),
        }
    }
}

/// The counts and notes of a running step. The step's stages update it once for each batch, while the agent reads it
/// for its reports. Clones share the same readings.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Readings>>);

#[derive(Debug, Default)]
struct Readings {
    counts: Counts,
    /// The bytes that are known to have to cross the link, and how many of them have.
    link_bytes_due: u64,
    link_bytes_crossed: u64,
    notes: Vec<String>,
    /// For a step with several tables, the meter of each by its name.
    tables: BTreeMap<String, Meter>,
    /// For a table that is read in several groups, the meter of each. They count as this meter's own.
    groups: Vec<Meter>,
}

impl Meter {
    fn lock(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.lock().counts);
    }

    /// Notes that this many more bytes have to cross the link.
    pub fn expect_on_link(&self, bytes: u64) {
        self.lock().link_bytes_due += bytes;
    }

    /// Notes that this many more of those bytes have crossed it.
    pub fn crossed_link(&self, bytes: u64) {
        self.lock().link_bytes_crossed += bytes;
    }

    pub fn bytes_left_for_link(&self) -> u64 {
        let readings = self.lock();
        readings.link_bytes_due.saturating_sub(readings.link_bytes_crossed)
    }

    /// Returns this meter's counts, without those of its tables.
    pub fn own_counts(&self) -> Counts {
        let readings = self.lock();
        readings.groups.iter().map(Self::own_counts).fold(readings.counts, Counts::plus)
    }

    /// Returns the sum of this meter's counts and those of its tables.
    pub fn counts(&self) -> Counts {
        let own = self.own_counts();
        self.lock().tables.values().map(Self::counts).fold(own, Counts::plus)
    }

    /// Returns the meter for one of a step's several tables, and makes it on first use.
    #[must_use]
    pub fn of_table(&self, name: &str) -> Self {
        self.lock().tables.entry(name.into()).or_default().clone()
    }

    /// Returns a meter for a group of this one's rows.
    #[must_use]
    pub fn new_group(&self) -> Self {
        let group = Self::default();
        self.lock().groups.push(group.clone());
        group
    }

    /// Takes over the counts and notes of the groups, so that [`Self::update`] can correct their sum.
    pub fn join_groups(&self) {
        let groups = std::mem::take(&mut self.lock().groups);
        for group in groups {
            self.update(|counts| *counts = counts.plus(group.own_counts()));
            group.all_notes().into_iter().for_each(|note| self.note(note));
        }
    }

    /// Returns the name and the counts of each table.
    pub fn tables(&self) -> Vec<(String, Counts)> {
        self.lock().tables.iter().map(|(name, meter)| (name.clone(), meter.counts())).collect()
    }

    /// Adds a note, which tells the user what the step made of its input. The same text is kept only once.
    pub fn note(&self, text: String) {
        let notes = &mut self.lock().notes;
        if notes.len() < MAX_NOTES_KEPT && !notes.contains(&text) {
            notes.push(text);
        }
    }

    /// Returns the notes for the receipt, those of the tables included. If there are too many, a last note counts the
    /// rest.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.all_notes();
        if notes.len() > MAX_NOTES_SHOWN {
            let not_shown = notes.split_off(MAX_NOTES_SHOWN);
            notes.push(format!("{} not shown", counted(not_shown.len(), "further note")));
        }
        notes
    }

    /// Returns this meter's notes, and then those of its tables, each after its table's name.
    fn all_notes(&self) -> Vec<String> {
        let readings = self.lock();
        let mut notes = readings.notes.clone();
        notes.extend(readings.groups.iter().flat_map(Self::all_notes));
        for (table, meter) in &readings.tables {
            notes.extend(meter.all_notes().into_iter().map(|note| format!("table `{table}`: {note}")));
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_beyond_the_limit_are_counted() {
        let meter = Meter::default();
        for number in 0..MAX_NOTES_SHOWN + 3 {
            meter.note(number.to_string());
        }
        assert_eq!(meter.notes()[MAX_NOTES_SHOWN - 1..], ["19", "3 further notes not shown"]);
    }
}
