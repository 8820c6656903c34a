//! Finds out which rows a diff's rejects stand for. A *reject* is a bad row that `on_error` keeps aside, with its values
//! as text.
//!
//! A row that is rejected while it is read is missing from the comparison, and must not pass for a deleted one. A change
//! that the script rejects has not been sent, and must stay out of the kept copy.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::Field;
use rowferry_core::{Result, fault};
use rowferry_data::{Reject, SqlType, Tags, WITHHELD, changes, convert, show};

use super::compare::Spared;
use super::encoding::RowEncoding;

/// One column of the key, as it is sent and by the name that it has at the source.
pub(super) struct KeyColumn {
    pub field: Field,
    pub source_name: String,
}

fn values_of(reject: &Reject) -> Option<HashMap<String, Option<String>>> {
    serde_json::from_str(&reject.record).ok()
}

/// Returns the keys of rows that were rejected while they were read. If one key is in doubt, all rows are spared.
pub(super) fn spared_by(rejects: &[Reject], key: &[KeyColumn], encoding: &RowEncoding) -> Result<Spared> {
    let mut keys = HashSet::new();
    for reject in rejects {
        let Some(values) = key_of(reject, key) else { return Ok(Spared::All) };
        keys.insert(encoding.encode_key(&values)?);
    }
    Ok(Spared::Keys(keys))
}

fn key_of(reject: &Reject, key: &[KeyColumn]) -> Option<Vec<ArrayRef>> {
    let is_blamed = |column: &KeyColumn| {
        reject.column.as_ref().is_some_and(|name| *name == column.source_name || name == column.field.name())
    };
    if reject.is_misshapen || key.iter().any(is_blamed) {
        return None;
    }
    let values = values_of(reject)?;
    key.iter().map(|column| key_value(values.get(&column.source_name)?.as_deref()?, &column.field)).collect()
}

/// Converts a key's text only if the row, had it been good, would certainly have got the same value. The text is from
/// before any trimming or conversion, so it must already be in the one form in which its value is written.
fn key_value(text: &str, field: &Field) -> Option<ArrayRef> {
    let is_final = match field.meaning() {
        None => !field.is_mixed(),
        Some(SqlType::Uuid) => text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase()),
        Some(_) => false,
    };
    // An apostrophe may only guard the text after it.
    if !is_final || text == WITHHELD || text != text.trim() || text.starts_with('\'') {
        return None;
    }
    let texts: ArrayRef = Arc::new(StringArray::from(vec![text]));
    let value = convert(&texts, field.data_type()).ok()?;
    // With a decimal comma, `1.000` is a thousand.
    let may_be_grouped = field.data_type().is_numeric() && text.contains('.');
    (!may_be_grouped && show(&value, 0).as_deref() == Some(text)).then_some(value)
}

/// Returns the changes that the script has rejected, by their numbers among the table's changes. `all` has the table's
/// rejects, and `earlier` those from before the script. `sequence` is the `_seq` before the table's first change.
pub(super) fn rejected_changes(all: &[Reject], earlier: &[Reject], sequence: i64) -> Result<HashSet<u64>> {
    let earlier: HashSet<&String> = earlier.iter().map(|reject| &reject.record).collect();
    let mut numbers = HashSet::new();
    for reject in all.iter().filter(|reject| !earlier.contains(&reject.record)) {
        let text = values_of(reject).and_then(|mut values| values.remove(changes::SEQ)).flatten();
        let Some(own_sequence) = text.and_then(|text| text.parse::<i64>().ok()) else {
            return Err(fault!(Internal, "a rejected change has no `{}`", changes::SEQ));
        };
        numbers.insert(own_sequence.abs_diff(sequence));
    }
    Ok(numbers)
}

/// The updates whose new row the script has passed on without its before-image, each by the number of that row among the
/// table's changes. Only a rejected before-image causes that, so there are few.
#[derive(Clone, Default)]
pub(super) struct LoneUpdates(Arc<Mutex<HashSet<u64>>>);

impl LoneUpdates {
    /// Looks at a batch that has passed the script. `sequence` is the `_seq` before the table's first change.
    pub(super) fn note(&self, batch: &RecordBatch, sequence: i64) -> Result<()> {
        let operations = changes::texts(batch, changes::OP)?;
        let sequences = changes::sequence(batch)?;
        let mut numbers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (row, is_paired) in changes::paired_after_images(batch)?.into_iter().enumerate() {
            if !is_paired && operations.value(row) == changes::AFTER {
                numbers.insert(sequences[row].abs_diff(sequence));
            }
        }
        Ok(())
    }

    pub(super) fn take(&self) -> HashSet<u64> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
