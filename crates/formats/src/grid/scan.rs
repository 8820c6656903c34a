//! Reads all rows of one file to infer its columns' types, and refuses rows that may not be data: a total at the end, a
//! second row of the header, or a header that is really the first row.

use rowferry_core::terms::{SKIP_ROWS, TYPES, set_option_to};
use rowferry_core::{Fault, Meter, Result};
use rowferry_data::{Inference, InferredType, SqlType, strip_number_format};

use super::header::{self, looks_typed};
use super::options::GridOptions;
use super::record::{Record, ValueOrigin};
use super::rows::{GridRows, is_numeric, reads_empty_as_null};
use super::totals::{LAST_ROWS, TotalFinder, TotalRow};
use crate::Reader;

/// The first bad row that will fail the step.
struct FailingRow {
    line: u64,
    fault: Fault,
}

/// Reads the rest of `rows`, and returns what the values show about each column. `stated_types` has each column's
/// entry in `types`.
pub(super) fn infer_columns(
    rows: &mut GridRows<'_>,
    stated_types: &[Option<SqlType>],
    reader: &Reader<'_>,
) -> Result<Vec<InferredType>> {
    let options = rows.options;
    let mut columns = Vec::new();
    for stated_type in stated_types {
        columns.push(if is_numeric(*stated_type) {
            Inference::expecting_numbers(&options.notation)
        } else {
            Inference::new(&options.notation)
        });
    }
    // An empty text says nothing about the header, so it is shown to its column only after that has been checked.
    let mut has_empty_text = vec![false; columns.len()];
    // This needs the rows that were read ahead, which the loop below consumes.
    let has_value_as_name = header::has_value_as_name(&rows.header, rows.read_ahead.iter());
    // With `skip_last_rows: 0`, the job has said that the last rows are data.
    let mut total_finder =
        (options.skip_last_rows != Some(0)).then(|| TotalFinder::new(columns.len(), &options.null));
    // The first row is held back, since it may belong to the header and would then spoil the types.
    let mut first_row = Record::default();
    let mut row_count = 0u64;
    // A bad row may be a footnote below a total, and the total should be reported first. So a few more rows are read.
    let mut failing_row: Option<FailingRow> = None;
    let mut rows_since_failing = 0;
    while rows_since_failing <= LAST_ROWS {
        match rows.advance() {
            Ok(false) => break,
            Ok(true) => {
                row_count += 1;
                if row_count == 1 {
                    first_row = rows.row.clone();
                } else {
                    observe_row(rows, &rows.row, stated_types, &mut columns, &mut has_empty_text);
                }
            }
            // The second pass, which delivers the rows, meets this row again, and keeps it aside.
            Err(fault) if fault.blames_a_row() && reader.reject_handler.takes(&fault) => {}
            Err(fault) if fault.blames_a_row() => {
                failing_row.get_or_insert(FailingRow { line: rows.row.line, fault });
            }
            Err(fault) => return Err(failing_row.map_or(fault, |earlier| earlier.fault)),
        }
        if failing_row.is_some() {
            rows_since_failing += 1;
        }
        if let Some(finder) = &mut total_finder {
            finder.push(&mut rows.row);
        }
    }

    let has_reached_end = rows_since_failing <= LAST_ROWS;
    if let Some(total) = total_finder.and_then(TotalFinder::finish)
        && has_reached_end
        && failing_row.as_ref().is_none_or(|failing| total.line <= failing.line)
    {
        report_total(options, &total, &reader.meter)?;
    }
    if let Some(failing) = failing_row {
        return Err(failing.fault);
    }
    check_first_row(rows, &first_row, row_count, stated_types, &columns)?;
    observe_row(rows, &first_row, stated_types, &mut columns, &mut has_empty_text);
    if !options.header_is_stated
        && header::looks_like_data(&rows.header, &first_row, &columns, has_value_as_name)
    {
        return Err(options.fault_at(rows.header.line, "the header looks like a row of values").with_hint(
            format!(
                "{} if the file has none, or to true if these are the names",
                set_option_to("header", false)
            ),
        ));
    }
    // Only a typed column can confirm that its first text is a name.
    if !options.header_is_stated && !columns.iter().any(|column| column.finding().is_typed()) {
        reader.meter.note(format!(
            "took {} as the header of a file with only text; {} if it is a row, or to true if these are the names",
            options.describe_line(rows.header.line),
            set_option_to("header", false)
        ));
    }
    for (index, column) in columns.iter_mut().enumerate() {
        if !has_empty_text[index] || reads_empty_as_null(stated_types[index]) {
            continue;
        }
        if stated_types[index].is_none() && column.finding().is_typed() {
            reader.meter.note(format!(
                "column `{}` stays text, since it has \"\", the empty text; give it a type with {TYPES} to read that as NULL",
                rows.names[index]
            ));
        }
        column.see("");
    }
    Ok(columns.iter().map(Inference::finding).collect())
}

/// Shows each value of `row` to the inference for its column. An empty text is only marked in `has_empty_text`.
fn observe_row(
    rows: &GridRows<'_>,
    row: &Record,
    stated_types: &[Option<SqlType>],
    columns: &mut [Inference],
    has_empty_text: &mut [bool],
) {
    for (index, column) in columns.iter_mut().enumerate() {
        match rows.value(row, index) {
            Some("") => has_empty_text[index] = true,
            Some(number) if rows.is_stored_number(row, index) => column.see_stored_number(number),
            Some(text) if is_numeric(stated_types[index]) => column.see(&strip_number_format(text)),
            Some(text) => column.see(text),
            None => {}
        }
    }
}

/// Refuses a row that looks like a total. If the job states `skip_last_rows`, the row is read, and the user only gets a
/// note.
fn report_total(options: &GridOptions, total: &TotalRow, meter: &Meter) -> Result<()> {
    if let Some(skipped) = options.skip_last_rows {
        let with_others = if total.rows_below > 0 { ", and all rows below it too" } else { "" };
        meter.note(format!(
            "{} looks like a total, and was read; {} to leave it out{with_others}",
            options.describe_line(total.line),
            set_option_to("skip_last_rows", skipped + total.rows_below + 1)
        ));
        return Ok(());
    }
    let choices = match total.rows_below {
        0 => "to leave it out, or to 0 to keep it".to_owned(),
        below => format!(
            "to leave out it and what follows, to {below} to leave out only what follows, or to 0 to keep all"
        ),
    };
    Err(options
        .fault_at(total.line, "the row looks like a total")
        .with_hint(format!("{} {choices}", set_option_to("skip_last_rows", total.rows_below + 1))))
}

/// Refuses a first row that is more likely a second row of the header, such as one of units. `columns` have seen all
/// the other rows.
fn check_first_row(
    rows: &GridRows<'_>,
    first_row: &Record,
    row_count: u64,
    stated_types: &[Option<SqlType>],
    columns: &[Inference],
) -> Result<()> {
    if !rows.options.has_header || rows.options.header_rows.is_some() {
        return Ok(());
    }
    let values: Vec<(usize, &str)> =
        (0..columns.len()).filter_map(|index| Some((index, rows.value(first_row, index)?))).collect();
    let is_above_typed_column = |(index, value): &&(usize, &str)| {
        !value.trim().is_empty() && columns[*index].finding().is_typed() && stated_types[*index].is_none()
    };
    // One word among other values is as likely a mistake in the data.
    let tolerated = usize::from(columns.len() < 2 || values.len() > 1);
    let has_only_words = row_count > 2
        && !values.iter().any(|(_, value)| looks_typed(value))
        && values.iter().filter(is_above_typed_column).count() > tolerated;
    let is_merged_with_header = first_row.line == rows.header.line + 1
        && first_row.cells.iter().any(|cell| cell.origin == ValueOrigin::Above);
    let cause = if has_only_words {
        "the first row has only words, above columns of numbers or dates"
    } else if is_merged_with_header {
        "the first row has a cell that is merged with the header"
    } else {
        return Ok(());
    };
    Err(rows.options.fault_at(first_row.line, cause).with_hint(format!(
        "{} to leave it out or to 1 to keep it, or {SKIP_ROWS} if it is the header",
        set_option_to("header_rows", 2)
    )))
}
