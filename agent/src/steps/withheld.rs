//! Blanks values in a transfer's rejects. A reject is a bad row that `on_error` keeps aside. It holds the row as the
//! source had it, so it would otherwise carry values off the source's host that `columns` leaves out, or that the
//! script masks.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::datatypes::Schema;
use indexmap::IndexMap;
use rowferry_core::{Code, OrFault, Result};
use rowferry_data::{Reject, WITHHELD, changes, record_of};
use rowferry_job::Transfer;

/// The columns that a step's script was given, for each of its tables.
#[derive(Clone, Default)]
pub(super) struct ScriptInputs(Arc<Mutex<BTreeMap<Option<String>, Vec<String>>>>);

impl ScriptInputs {
    pub(super) fn record(&self, table: Option<&str>, schema: &Schema) {
        let names = schema.fields().iter().map(|field| field.name().clone()).collect();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(table.map(Into::into), names);
    }

    /// Returns `None` if the step failed before its script was set up.
    pub(super) fn get(&self, table: Option<&str>) -> Option<Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&table.map(Into::into)).cloned()
    }
}

/// Blanks what the transfer's script writes or drops, and what its `columns` leave out. `table` is the source's, and
/// `script_input` has the names of the columns that the script was given.
pub(super) fn withhold(
    transfer: &Transfer,
    table: Option<&str>,
    script_input: Option<Vec<String>>,
    rejects: &mut [Reject],
) -> Result<()> {
    if transfer.script.is_none() && transfer.columns.is_empty() {
        return Ok(());
    }
    let is_change_column = |name: &str| transfer.sends_changes() && changes::COLUMNS.contains(&name);
    let hidden = match (&transfer.script, &script_input) {
        (Some(script), Some(input)) => rowferry_script::hidden_columns(
            &script.program,
            input.iter().map(String::as_str).filter(|name| !is_change_column(name)),
        ),
        _ => Vec::new(),
    };
    let is_script_unknown = transfer.script.is_some() && script_input.is_none();
    let hides_some = !hidden.is_empty() || !transfer.columns.is_empty();
    for reject in rejects {
        let record: IndexMap<String, Option<String>> =
            serde_json::from_str(&reject.record).or_fault(Code::Internal, "read a rejected row")?;
        // In a row with too few or too many fields, a hidden value may stand under any name.
        // The reject of a JSONL file has all its values in the one text `line`.
        let is_whole_line = record.keys().eq(["line"]);
        let hides_all = is_script_unknown || hides_some && (reject.is_misshapen || is_whole_line);
        // A row that the script has rejected has the new names of `rename`, and any other has the source's.
        let has_only_sent_columns = script_input.as_ref().is_some_and(|input| record.keys().eq(input));
        let is_shown = |name: &String| {
            let is_listed = transfer.columns.is_empty() || transfer.columns.contains(name);
            let is_sent = has_only_sent_columns || is_listed || is_change_column(name);
            let new_name = transfer.rename.new_name(table, name);
            let is_hidden = hidden.iter().any(|hidden| hidden == name || Some(hidden.as_str()) == new_name);
            is_sent && !hides_all && !is_hidden
        };
        let cells = record.iter().map(|(name, value)| {
            (name.as_str(), if is_shown(name) { value.clone() } else { Some(WITHHELD.into()) })
        });
        reject.record = record_of(cells);
    }
    Ok(())
}
