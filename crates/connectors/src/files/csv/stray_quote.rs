//! A quote that opens by mistake and is closed by another one further down. The file is valid CSV, but
//! whole rows have become part of one cell.

use crate::files::grid::{Record, looks_typed};

/// The cell of `record` whose lines are more likely rows.
pub(super) fn swallowing_cell(record: &Record, delimiter: u8) -> Option<usize> {
    let holds_rows = |index: &usize| holds_rows(record, *index, delimiter.into());
    (0..record.cells.len()).find(holds_rows)
}

/// Without the quotes, each line would have just the record's fields, with numbers and dates in the same columns.
fn holds_rows(record: &Record, column: usize, delimiter: char) -> bool {
    let width = record.cells.len();
    let cell = &record.text[record.cells[column].range.clone()];
    let is_break = ['\r', '\n'];
    let (Some((first, _)), Some((before_last, last))) =
        (cell.split_once(is_break), cell.rsplit_once(is_break))
    else {
        return false;
    };
    // Each line stands with the columns that it would fill.
    let between = before_last[first.len()..].split(is_break).filter(|line| !line.is_empty());
    let lines = [(first, column..width), (last, 0..column + 1)]
        .into_iter()
        .chain(between.map(|line| (line, 0..width)));
    if width < 2 || lines.clone().any(|(line, columns)| line.split(delimiter).count() != columns.len()) {
        return false;
    }
    let is_typed: Vec<bool> = record.words().map(looks_typed).collect();
    if !is_typed.contains(&true) {
        // Prose has a space after each comma, and rows have none.
        return !cell.contains(&format!("{delimiter} "));
    }
    let mut fields = lines.flat_map(|(line, columns)| columns.zip(line.split(delimiter)));
    fields.all(|(column, field)| !is_typed[column] || field.trim().is_empty() || looks_typed(field.trim()))
}
