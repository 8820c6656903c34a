//! How commands print: one result on stdout, as text or as JSON, notes and errors on stderr, and an exit status.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::HumanCount;
use rowferry_core::{Code, Fault, hide_passwords};
use rowferry_proto::v1;
use serde::Serialize;
use serde_json::{Value, json};

use crate::logging;

/// The exit status of the process. Scripts rely on these numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Success = 0,
    Failure = 1,
    BadUsage = 2,
    /// A run went on without some agents that were offline or failed, or `verify` could not judge everything.
    Partial = 3,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Writes a number with its noun, as in "1 row" and "1,000 rows".
pub(crate) fn counted(count: u64, noun: &str) -> String {
    rowferry_core::counted(HumanCount(count), noun)
}

/// Prints results in the form that the user has chosen.
#[derive(Clone, Copy)]
pub(crate) struct Output {
    /// Whether `--json` was given.
    pub json: bool,
}

impl Output {
    /// Prints a command's one result, for which the caller gives both forms.
    pub(crate) fn result(self, json: &impl Serialize, text: impl Display) {
        let shown =
            if self.json { serde_json::to_string_pretty(json).unwrap_or_default() } else { printable(text) };
        // A reader that has gone away, as `head` does, is not a failure of the command.
        let _ = writeln!(std::io::stdout(), "{shown}");
    }

    /// Prints a result that is a list: JSON objects with these keys, or a table with the keys as its header.
    pub(crate) fn list<const N: usize>(self, keys: [&str; N], rows: impl Iterator<Item = [Value; N]>) {
        let mut objects: Vec<Value> = Vec::new();
        let mut lines = Vec::new();
        for row in rows {
            lines.push(row.iter().map(list_cell).collect());
            objects.push(keys.into_iter().zip(row).collect());
        }
        let header = keys.map(|key| key.replace('_', " ").to_uppercase());
        self.result(&objects, table(&header.each_ref().map(String::as_str), lines));
    }

    /// Prints the fault that has ended the command, and returns the exit status for it.
    pub(crate) fn report_fault(self, fault: &Fault) -> Exit {
        // Messages quote paths and names, and a URL may have been given for either.
        let message = hide_passwords(&fault.to_string());
        if self.json {
            let error = v1::Error { message: message.clone(), ..fault.clone().into() };
            self.result(&json!({ "error": error_json(&error) }), "");
        }
        if logging::is_for_machines() {
            tracing::error!(code = %fault.code, "{message}");
        } else {
            note(format_args!("error: {message}"));
        }
        match fault.code {
            Code::BadUsage | Code::BadJob | Code::BadConfig => Exit::BadUsage,
            _ => Exit::Failure,
        }
    }
}

/// Formats a text or a list of texts for the table of [`Output::list`]. Anything else is shown as a dash.
fn list_cell(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(list_cell).collect::<Vec<_>>().join(", ")
        }
        _ => "-".into(),
    }
}

/// Tells the user something that is not the result, on stderr.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

/// Replaces control characters. Names come from other hosts' tables and files, and must not steer the terminal.
pub(crate) fn printable(text: impl Display) -> String {
    text.to_string()
        .chars()
        .map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// Formats a value from a user's data for one line of a table. A long value is cut, and a value that could be misread,
/// such as the text "NULL" or one with spaces around it, is quoted.
pub(crate) fn cell(value: Option<&str>) -> String {
    const MAX_CHARS: usize = 200;
    let Some(value) = value else { return "NULL".into() };
    let start: String = value.chars().take(MAX_CHARS).collect();
    let needs_quotes =
        start.is_empty() || start == "NULL" || start.trim() != start || start.contains(char::is_control);
    let shown = if needs_quotes { format!("{start:?}") } else { start };
    if value.chars().nth(MAX_CHARS).is_some() { shown + "..." } else { shown }
}

/// Formats a table whose columns are all aligned left.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    table_with_numbers(header, header.len(), rows)
}

/// Formats a table whose columns from the index `first_number` on are aligned right.
pub(crate) fn table_with_numbers(
    header: &[&str],
    first_number: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        let alignment = if index >= first_number { CellAlignment::Right } else { CellAlignment::Left };
        column.set_padding((0, 2));
        column.set_cell_alignment(alignment);
    }
    table.trim_fmt()
}

/// Formats a time as RFC 3339 does, in UTC and to the second.
pub(crate) fn format_time(time: Option<prost_types::Timestamp>) -> Option<String> {
    let time = chrono::DateTime::from_timestamp(time?.seconds, 0)?;
    Some(time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true))
}

/// Turns an empty text, with which the protocol says "none", into `None`, which JSON shows as null.
pub(crate) fn non_empty(text: &str) -> Option<&str> {
    if text.is_empty() { None } else { Some(text) }
}

/// Returns an error as `--json` shows it. The field names are public.
pub(crate) fn error_json(error: &v1::Error) -> Value {
    let mut json = json!({ "code": error.code, "message": error.message });
    if let Some(command) = error.reset.as_ref().and_then(|advice| advice.command.as_deref()) {
        json["command"] = command.into();
    }
    json
}
