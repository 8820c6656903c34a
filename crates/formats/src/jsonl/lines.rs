//! Reads the lines of a JSONL file, and splits each into the members of its object. Both passes over a file use this,
//! so they agree on which lines are bad.

use rowferry_core::{Fault, Result, fault};

use super::json::{Member, nesting_depth, parse_object};
use crate::limits::{DEEPEST_JSON, MOST_COLUMNS, too_wide};
use crate::text::Lines;

/// Reads the next line that is not blank into `buffer`, and returns it trimmed.
pub(super) fn next_line<'a>(lines: &mut Lines<'_>, buffer: &'a mut Vec<u8>) -> Result<Option<&'a str>> {
    buffer.clear();
    while trim_line(buffer).is_empty() {
        buffer.clear();
        if lines.read(buffer)?.is_none() {
            return Ok(None);
        }
    }
    match str::from_utf8(trim_line(buffer)) {
        Ok(text) => Ok(Some(text)),
        Err(_) => Err(lines.wrong_encoding(lines.count)),
    }
}

/// Removes spaces and a byte order mark. Where files were joined, that mark starts a later line too.
fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// Splits the text of the line with the number `line` into its members. Any text but one whole object is a bad row.
pub(super) fn parse_line(text: &str, line: u64) -> Result<Vec<Member<'_>>> {
    // Each level takes two brackets, so a short line need not be measured.
    if text.len() > 2 * DEEPEST_JSON && nesting_depth(text) > DEEPEST_JSON {
        return Err(fault!(LimitExceeded, "line {line} is nested more than {DEEPEST_JSON} levels deep")
            .with_hint("check the file"));
    }
    let cause = match parse_object(text) {
        Ok(members) if members.len() > MOST_COLUMNS => return Err(too_wide()),
        Ok(members) => return Ok(members),
        Err(_) if text.starts_with('[') => "this is a JSON array".into(),
        Err(_) if !text.starts_with('{') => "this is not a JSON object".into(),
        Err(error) if has_special_float_at(text, error.column()) => {
            return Err(bad_row(line, None, "NaN and Infinity are not numbers in JSON")
                .with_hint("write null instead, or a string such as \"NaN\""));
        }
        Err(error) if error.is_eof() => "the object does not end on its line".into(),
        Err(error) => format!("this is not valid JSON from character {} on", error.column()),
    };
    Err(bad_row(line, None, &cause).with_hint("write one whole object on each line"))
}

/// Whether the byte at `column`, from 1, starts one of the bare words that Python writes for such floats.
fn has_special_float_at(text: &str, column: usize) -> bool {
    let rest = text.get(column.saturating_sub(1)..).unwrap_or_default();
    rest.starts_with("NaN") || rest.starts_with("Infinity")
}

/// The fault for one line, which `on_error` may keep aside.
pub(super) fn bad_row(line: u64, column: Option<&str>, cause: &str) -> Fault {
    let fault = match column {
        Some(name) => fault!(BadFile, "line {line}: column `{name}`: {cause}"),
        None => fault!(BadFile, "line {line}: {cause}"),
    };
    fault.blaming_row(column, format!("line {line}: {cause}"))
}
