//! The rows just behind a cursor's position that it has read, by which it tells them from rows that commit late.

use serde::{Deserialize, Serialize};

use super::ordinal::{ONE, Ordinal};

/// An overlap takes 32 bytes for each entry. At this many it gives up its older half.
pub(super) const MOST_ENTRIES: usize = 1_000_000;
/// How many of the newest rows stay in an overlap where the server does not list its transactions.
const SPARE_ROWS: usize = 1000;
/// How many of the newest gaps between ids stay in an overlap. Each is one range in a query.
const SPARE_GAPS: usize = 200;
const ENTRY_BYTES: usize = 32;

/// One row that has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark {
    pub value: Ordinal,
    pub key: u64,
    /// From [`Mark::content_of`], or [`Mark::ANY`]. Its lowest bit says that the source no longer has the row.
    pub content: u64,
}

impl Mark {
    /// Stands for whatever content the row has.
    pub(super) const ANY: u64 = 0;
    const GONE: u64 = 1;

    /// The content of a row with this hash.
    pub(super) fn content_of(hash: u64) -> u64 {
        (hash | 2) & !Self::GONE
    }

    pub(super) fn is_gone(self) -> bool {
        self.content & Self::GONE != 0
    }

    pub(super) fn gone(self) -> Self {
        Self { content: self.content | Self::GONE, ..self }
    }

    pub(super) fn present(self) -> Self {
        Self { content: self.content & !Self::GONE, ..self }
    }
}

/// Ids without a gap, which have all been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Run {
    first: Ordinal,
    last: Ordinal,
}

/// Values that a transaction could still commit a row at, but whose rows were too many to remember.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Forgotten {
    pub from: Option<Ordinal>,
    /// The least value that is not among them.
    pub to: Ordinal,
    /// How many rows were read there.
    pub rows: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Overlap {
    /// Every row that has been read at this value or above it is here. Without one, every row is.
    pub floor: Option<Ordinal>,
    /// It holds `runs`, and no `marks`. A table of any size has few gaps between its ids.
    pub has_ids: bool,
    pub forgotten: Option<Forgotten>,
    #[serde(skip)]
    pub marks: Vec<Mark>,
    #[serde(skip)]
    runs: Vec<Run>,
}

impl Overlap {
    pub(super) fn new(floor: Option<Ordinal>, has_ids: bool) -> Self {
        Self { floor, has_ids, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.marks.len() + self.runs.len()
    }

    pub(super) fn covers(&self, value: Ordinal) -> bool {
        self.floor <= Some(value)
    }

    pub(super) fn add_id(&mut self, id: Ordinal) {
        match self.runs.last_mut() {
            Some(run) if run.last + ONE == id => run.last = id,
            _ => self.runs.push(Run { first: id, last: id }),
        }
    }

    /// The overlap must be sorted.
    pub(super) fn has_id(&self, id: Ordinal) -> bool {
        let place = self.runs.partition_point(|run| run.last < id);
        self.runs.get(place).is_some_and(|run| run.first <= id)
    }

    /// Sorts the entries, and joins runs that touch.
    pub(super) fn sort(&mut self) {
        self.marks.sort_unstable();
        self.runs.sort_unstable();
        self.runs.dedup_by(|next, run| {
            let touches = next.first <= run.last + ONE;
            if touches {
                run.last = run.last.max(next.last);
            }
            touches
        });
    }

    /// The stretches, with both their ends, in which a late row can be. The overlap must be sorted.
    pub(super) fn stretches(&self, position: Ordinal) -> Vec<(Option<Ordinal>, Ordinal)> {
        let mut stretches = Vec::new();
        let mut from = self.floor;
        // The gaps before these runs make one stretch, so that the query stays short.
        let older = self.runs.len().saturating_sub(SPARE_GAPS);
        for run in self.runs[older..].iter().take_while(|run| run.first <= position) {
            if from < Some(run.first) {
                stretches.push((from, run.first - ONE));
            }
            from = Some(run.last + ONE);
        }
        if from <= Some(position) {
            stretches.push((from, position));
        }
        stretches
    }

    /// The floor that keeps the newest entries, which cost little. The overlap must be sorted.
    pub(super) fn spare_floor(&self) -> Option<Ordinal> {
        if self.has_ids {
            self.runs.iter().rev().nth(SPARE_GAPS).map(|run| run.last)
        } else {
            self.marks.iter().rev().nth(SPARE_ROWS).map(|mark| mark.value.saturating_add(1))
        }
    }

    /// The value of the entry in the middle. The overlap must be sorted.
    pub(super) fn median(&self) -> Option<Ordinal> {
        let middle = self.len() / 2;
        if self.has_ids {
            self.runs.get(middle).map(|run| run.first)
        } else {
            self.marks.get(middle).map(|mark| mark.value)
        }
    }

    /// Drops the entries below `floor`, and returns how many rows they stood for.
    pub(super) fn raise_floor(&mut self, floor: Ordinal) -> u64 {
        if self.floor >= Some(floor) {
            return 0;
        }
        self.floor = Some(floor);
        let mut rows = self.marks.iter().filter(|mark| mark.value < floor && !mark.is_gone()).count() as u64;
        self.marks.retain(|mark| mark.value >= floor);
        for run in self.runs.iter_mut().filter(|run| run.first < floor) {
            let dropped = floor.min(run.last + ONE) - run.first;
            rows += u64::try_from(dropped / ONE).unwrap_or_default();
            run.first += dropped;
        }
        self.runs.retain(|run| run.first <= run.last);
        rows
    }

    pub(super) fn write_entries(&self, bytes: &mut Vec<u8>) {
        for mark in &self.marks {
            let hashes = u128::from(mark.key) << 64 | u128::from(mark.content);
            bytes.extend_from_slice(&mark.value.to_be_bytes());
            bytes.extend_from_slice(&hashes.to_be_bytes());
        }
        for run in &self.runs {
            bytes.extend_from_slice(&run.first.to_be_bytes());
            bytes.extend_from_slice(&run.last.to_be_bytes());
        }
    }

    pub(super) fn read_entries(&mut self, bytes: &[u8]) -> Option<()> {
        for entry in bytes.chunks(ENTRY_BYTES) {
            let (first, rest) = entry.split_first_chunk()?;
            let first = Ordinal::from_be_bytes(*first);
            if self.has_ids {
                self.runs.push(Run { first, last: Ordinal::from_be_bytes(rest.try_into().ok()?) });
            } else {
                let key = u64::from_be_bytes(*rest.first_chunk()?);
                let content = u64::from_be_bytes(*rest.last_chunk()?);
                self.marks.push(Mark { value: first, key, content });
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_gaps_between_ids_are_read_again() {
        let mut overlap = Overlap::new(None, true);
        for id in [7, 2, 3, 8, 4, 11] {
            overlap.add_id(id * ONE);
        }
        overlap.sort();
        assert_eq!(
            overlap.stretches(11 * ONE),
            [(None, ONE), (Some(5 * ONE), 6 * ONE), (Some(9 * ONE), 10 * ONE)]
        );
        assert_eq!(overlap.raise_floor(8 * ONE), 4);
        assert_eq!(overlap.stretches(11 * ONE), [(Some(9 * ONE), 10 * ONE)]);
        assert!(overlap.has_id(8 * ONE) && !overlap.has_id(9 * ONE));
    }
}
