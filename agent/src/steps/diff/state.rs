//! What a diff stores in its position. The coordinator keeps that as JSON, so these keys must stay.
//!
//! Each table's `value` is the run that has made its kept copy, and its `evidence` names that copy. The evidence of the
//! whole step has the `_seq` of the last change.

use rowferry_core::Position;

use super::copy::CopyName;

const COPY: &str = "copy";
const HASH: &str = "hash";
/// The id of the copy whose place this one has just taken.
const REPLACED: &str = "replaced";
const ROWS: &str = "rows";
const DIGEST: &str = "digest";
const SEQUENCE: &str = "sequence";

/// Where one table stands.
#[derive(Clone)]
pub(super) struct TableState {
    pub run: String,
    pub copy: CopyName,
    /// A hash of what the last run has read, by which a watch tells whether the source is still the same.
    pub digest: String,
    /// The id of the copy before this one, if the last run has made this one.
    pub replaced: Option<String>,
}

impl TableState {
    /// Returns `None` if the table has never been sent, or has been reset since.
    pub(super) fn read(step: &Position, table: Option<&str>) -> Option<Self> {
        let position = step.of(table)?;
        let text = |key: &str| position.evidence.get(key).cloned().unwrap_or_default();
        let copy =
            CopyName { id: text(COPY), hash: text(HASH), rows: text(ROWS).parse().unwrap_or_default() };
        Some(Self {
            run: position.value.clone()?,
            copy,
            digest: text(DIGEST),
            replaced: position.evidence.get(REPLACED).cloned(),
        })
    }

    pub(super) fn store(self, step: &mut Position, table: Option<&str>) {
        let position = step.for_table_mut(table);
        let CopyName { id, hash, rows } = self.copy;
        position.value = Some(self.run);
        for (key, text) in [(COPY, id), (HASH, hash), (ROWS, rows.to_string()), (DIGEST, self.digest)] {
            position.evidence.insert(key.into(), text);
        }
        position.evidence.extend(self.replaced.map(|id| (REPLACED.into(), id)));
    }
}

fn ids(step: &Position, key: &str) -> Vec<String> {
    let positions = std::iter::once(step).chain(step.tables.values());
    positions.filter_map(|position| position.evidence.get(key)).cloned().collect()
}

/// Lists the ids of the copies that count for a step's position.
pub(super) fn copies_in_use(step: &Position) -> Vec<String> {
    ids(step, COPY)
}

/// Lists the ids of the copies that counted just before a step's position.
pub(super) fn replaced_copies(step: &Position) -> Vec<String> {
    ids(step, REPLACED)
}

pub(super) fn last_sequence(step: &Position) -> i64 {
    step.evidence.get(SEQUENCE).and_then(|text| text.parse().ok()).unwrap_or_default()
}

pub(super) fn store_sequence(step: &mut Position, sequence: i64) {
    step.evidence.insert(SEQUENCE.into(), sequence.to_string());
}
