//! *Witnesses* are a few of the newest and oldest rows that a cursor has read, kept as hashes. A later run looks for
//! them again. What has become of them, their [`Fate`], shows whether the table is still the one that the position was
//! taken on. A row's *value* is always that of the cursor's column, as an *ordinal*: a whole number that sorts as the
//! values do.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use arrow::array::RecordBatch;
use rowferry_connector::source::NEWEST_WITNESSES;
use rowferry_core::Result;
use serde::{Deserialize, Serialize};

use super::hashing::{CursorLayout, NULL};
use super::ordinal::Ordinal;

/// How many of the oldest rows are kept as witnesses.
const OLDEST: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Witness {
    pub value: Ordinal,
    /// The hash of the row's primary key.
    pub key: u64,
    /// The hash of each of the row's values, by the name of its column.
    pub hashes: BTreeMap<String, u64>,
    /// An earlier run has found that the source no longer has the row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_missing: bool,
}

/// What has become of a witness, from the least likeness to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Missing,
    /// A row stands in its place, and nothing shows that it is the same one.
    Different,
    /// The row has changed, but has kept values that tell it from the other witnesses.
    Updated,
    Same,
}

/// Picks the witnesses at one end of the rows that pass.
pub(super) struct WitnessPicker {
    wants_newest: bool,
    /// The very newest, or the very oldest, comes first.
    pub picked: Vec<Witness>,
}

impl WitnessPicker {
    pub(super) fn newest() -> Self {
        Self { wants_newest: true, picked: Vec::new() }
    }

    pub(super) fn oldest() -> Self {
        Self { wants_newest: false, picked: Vec::new() }
    }

    /// Considers some rows of `batch` as witnesses. Each is given by its index and its value.
    pub(super) fn offer(
        &mut self,
        layout: &CursorLayout,
        batch: &RecordBatch,
        rows: &[(usize, Ordinal)],
    ) -> Result<()> {
        let wants_newest = self.wants_newest;
        let most = if wants_newest { NEWEST_WITNESSES } else { OLDEST };
        // The complement reverses the order, and cannot overflow as a negation can.
        let rank = |value: Ordinal| if wants_newest { !value } else { value };
        let to_beat = self.picked.get(most - 1).map(|last| rank(last.value));
        let mut best = rows.to_vec();
        best.retain(|(_, value)| to_beat.is_none_or(|to_beat| rank(*value) < to_beat));
        if best.is_empty() {
            return Ok(());
        }
        best.sort_by_key(|(_, value)| rank(*value));
        best.truncate(most);
        let hashes = layout.hashes(batch, best.iter().map(|(row, _)| *row))?;
        for (row, (_, value)) in best.into_iter().enumerate() {
            self.picked.push(Witness {
                value,
                key: layout.key_hash(&hashes, row),
                hashes: layout.names.iter().cloned().zip(hashes.row(row)).collect(),
                was_missing: false,
            });
        }
        self.picked.sort_by_key(|witness| rank(witness.value));
        self.picked.truncate(most);
        Ok(())
    }

    /// Returns the next run's newest witnesses. Those of `earlier` that are newer than any picked row have gone from
    /// the source. They stay witnesses, because other rows may appear under their values.
    pub(super) fn with_missing(self, earlier: Vec<Witness>) -> Vec<Witness> {
        let greatest = self.picked.first().map(|witness| witness.value);
        let missing = earlier.into_iter().filter(|witness| Some(witness.value) > greatest);
        let mut all: Vec<Witness> = missing.map(|witness| Witness { was_missing: true, ..witness }).collect();
        all.extend(self.picked);
        all.sort_by_key(|witness| Reverse(witness.value));
        all.truncate(NEWEST_WITNESSES);
        all
    }
}

/// Looks for witnesses among the rows that pass.
pub(super) struct WitnessSearch {
    sought: Vec<Sought>,
}

/// A witness, and what has been found of it so far.
struct Sought {
    value: Ordinal,
    key: u64,
    /// The witness's hash for each of the table's present columns, or `None` if the column is new or has been altered.
    hashes: Vec<Option<u64>>,
    /// The index of each altered column, with the witness's hash in it.
    altered: Vec<(usize, u64)>,
    /// An altered column in which the witness has another value now.
    converted: Option<usize>,
    /// No other row had its value, so that any row with that value stands in its place.
    is_alone: bool,
    fate: Fate,
}

impl Sought {
    /// Whether a row just like the witness has been seen, so that no other row need be compared with it.
    fn is_found(&self) -> bool {
        self.fate == Fate::Same && self.converted.is_none()
    }
}

impl WitnessSearch {
    /// `altered` names the columns in which a change of the table may have given all rows other values.
    pub(super) fn new(witnesses: &[Witness], layout: &CursorLayout, altered: &BTreeSet<String>) -> Self {
        let mut sought = Vec::new();
        for (index, witness) in witnesses.iter().enumerate() {
            // More rows may have shared the last witness's value, for which there was no room.
            let may_have_unpicked_ties = index + 1 == NEWEST_WITNESSES;
            let ties = witnesses.iter().filter(|other| other.value == witness.value).count();
            let mut hashes: Vec<_> =
                layout.names.iter().map(|name| witness.hashes.get(name).copied()).collect();
            let indexes = (0..hashes.len()).filter(|column| altered.contains(&layout.names[*column]));
            let altered = indexes.filter_map(|column| Some((column, hashes[column].take()?))).collect();
            sought.push(Sought {
                value: witness.value,
                key: witness.key,
                hashes,
                altered,
                converted: None,
                is_alone: ties == 1 && !may_have_unpicked_ties,
                fate: Fate::Missing,
            });
        }
        Self { sought }
    }

    /// Compares some rows of `batch` with the witnesses, each of which keeps the fate of its likeliest row. A row is
    /// given by its index and its value.
    pub(super) fn look(
        &mut self,
        layout: &CursorLayout,
        batch: &RecordBatch,
        rows: &[(usize, Ordinal)],
    ) -> Result<()> {
        let open: Vec<Ordinal> =
            self.sought.iter().filter(|sought| !sought.is_found()).map(|sought| sought.value).collect();
        let candidates: Vec<_> = rows.iter().filter(|(_, value)| open.contains(value)).collect();
        if candidates.is_empty() {
            return Ok(());
        }
        let hashes = layout.hashes(batch, candidates.iter().map(|(row, _)| *row))?;
        for (row, (_, value)) in candidates.into_iter().enumerate() {
            let key = layout.key_hash(&hashes, row);
            let row: Vec<u64> = hashes.row(row).collect();
            for index in 0..self.sought.len() {
                let sought = &self.sought[index];
                if sought.value != *value || sought.is_found() {
                    continue;
                }
                let fate = self.likeness(index, key, &row, layout);
                let sought = &mut self.sought[index];
                if fate != Fate::Missing && fate >= sought.fate {
                    let converted = sought.altered.iter().find(|(column, then)| row[*column] != *then);
                    sought.converted = converted.map(|(column, _)| *column);
                    sought.fate = fate;
                }
            }
        }
        Ok(())
    }

    /// Judges the witness at `index` by a row that has its cursor value. `row` has the hashes of that row's values.
    fn likeness(&self, index: usize, key: u64, row: &[u64], layout: &CursorLayout) -> Fate {
        let sought = &self.sought[index];
        if sought.hashes.iter().zip(row).all(|(then, now)| then.is_none_or(|then| then == *now)) {
            return Fate::Same;
        }
        let has_its_key = !layout.key.is_empty() && key == sought.key;
        if !has_its_key && !sought.is_alone {
            return Fate::Missing;
        }
        // The row counts as the updated witness if it has kept values that no other witness has too.
        let is_kept = |column: &usize| {
            !layout.is_cursor_or_key(*column)
                && row[*column] != NULL
                && sought.hashes[*column] == Some(row[*column])
        };
        let kept: Vec<usize> = (0..row.len()).filter(is_kept).collect();
        let has_kept_values =
            |other: &&Sought| kept.iter().all(|column| other.hashes[*column] == Some(row[*column]));
        if !kept.is_empty() && self.sought.iter().filter(has_kept_values).count() == 1 {
            Fate::Updated
        } else {
            Fate::Different
        }
    }

    /// The index of an altered column in which a witness has another value now.
    pub(super) fn converted_column(&self) -> Option<usize> {
        self.sought.iter().find_map(|sought| sought.converted)
    }

    /// Lists the fates in the order of the witnesses. Rows at `resent_from` or above are sent again in any case, so a
    /// different row there proves nothing, and its witness counts as missing.
    pub(super) fn fates(&self, resent_from: Ordinal) -> Vec<Fate> {
        let fate = |sought: &Sought| match sought.fate {
            Fate::Different if sought.value >= resent_from => Fate::Missing,
            fate => fate,
        };
        self.sought.iter().map(fate).collect()
    }
}
