//! The first pass over the files: their columns' types, and rows that may be no data.

use arrow::datatypes::Schema;
use rowferry_types::{Doubt, Finding, Inference, Notation, Result, fault};

use super::header::looks_typed;
use super::{Grid, Gridded, Record, UNNAMED};
use crate::files::{EachFile, Reader, other_columns};

const TOTALS: [&str; 12] = [
    "total",
    "totals",
    "grand total",
    "sum",
    "subtotal",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "totaal",
    "totale",
    "total général",
    "合计",
];

/// Reads every file once, so that a value on the last line counts as much as one on the first.
pub(in crate::files) fn survey(
    format: &dyn Gridded,
    files: EachFile<'_>,
    reader: &Reader<'_>,
) -> Result<Schema> {
    let (layout, mut columns) = (format.layout(), Vec::<(String, Finding)>::new());
    files(&mut |file| {
        format.records(file, &reader.meter, &mut |records, suggests_commas| {
            let mut grid = Grid::open(layout, records)?;
            if grid.has_title {
                reader.meter.note(format!(
                    "took {} as the header, and passed over what is above it",
                    layout.place(grid.header_line)
                ));
            }
            let findings = findings(&mut grid, reader)?;
            let named = named(&grid, findings)?;
            check_thousands(&named, suggests_commas && !layout.is_sheet, layout.is_sheet, reader)?;
            if columns.is_empty() {
                columns = named;
                return Ok(());
            }
            let places =
                grid.places(columns.iter().map(|(name, _)| name)).filter(|_| named.len() == columns.len());
            for ((_, finding), place) in columns.iter_mut().zip(places.ok_or_else(other_columns)?) {
                let name =
                    Some(grid.names[place].as_str()).filter(|name| !name.is_empty()).unwrap_or(UNNAMED);
                let (_, more) = named.iter().find(|(other, _)| other == name).ok_or_else(other_columns)?;
                *finding = std::mem::take(finding).and(more.clone());
            }
            Ok(())
        })
    })?;
    for (name, finding) in columns.iter().filter(|(name, _)| reader.asked(name).is_none()) {
        match &finding.notation {
            Some(notation) if notation.decimal == Some(',') && layout.notation.decimal.is_none() => {
                reader.meter.note(format!("took the commas in column `{name}` as decimal ones; if they are not, make it text with `types`"));
            }
            Some(Notation { date: Some(format), .. }) if layout.notation.date.is_none() => {
                reader.meter.note(format!("took the dates in column `{name}` as {format}"))
            }
            _ => {}
        }
        let (problem, option) = match finding.doubt {
            Some(Doubt::DateOrder) => ("day and month could be in either order", "date_format"),
            Some(Doubt::DecimalMark) => {
                ("its marks could be decimal ones or stand between thousands", "decimal")
            }
            None => continue,
        };
        reader.meter.note(format!(
            "column `{name}` stays text, since {problem}; set the option `{option}` to read it"
        ));
    }
    Ok(Schema::new(
        columns.iter().map(|(name, finding)| finding.field(name, &layout.notation)).collect::<Vec<_>>(),
    ))
}

fn findings(grid: &mut Grid<'_>, reader: &Reader<'_>) -> Result<Vec<Finding>> {
    let layout = grid.layout;
    let mut columns = vec![Inference::new(&layout.notation); grid.names.len()];
    // The first row is judged apart, since it may belong to the header.
    let (mut first, mut last_total, mut rows) = (Vec::new(), None, 0u64);
    loop {
        match grid.advance() {
            Ok(false) => break,
            // The second pass finds it again, and knows whether to go on.
            Err(fault) if fault.is_of_row() && reader.sieve.takes(&fault) => continue,
            row => row.and_then(|_| (reader.alive)())?,
        }
        rows += 1;
        for (index, column) in columns.iter_mut().enumerate().filter(|_| layout.is_sheet) {
            if grid.row.cells.get(index).is_some_and(|cell| cell.quoted) && grid.row.word(index).contains('.')
            {
                column.has_decimal_point();
            }
        }
        if rows == 1 {
            first = (0..columns.len()).map(|index| grid.value(index).map(str::to_owned)).collect();
            continue;
        }
        last_total = is_total(&grid.row).then_some(grid.row.line);
        for (index, column) in columns.iter_mut().enumerate() {
            grid.value(index).into_iter().for_each(|value| column.see(value));
        }
    }
    if let Some(line) = last_total.filter(|_| layout.skip_last_rows.is_none()) {
        return Err(layout.error(line, "the last row looks like a total; set the option `skip_last_rows` to 1 to leave it out, or to 0 to keep it"));
    }
    let breaks = |index: &usize| {
        let has_word = first
            .get(*index)
            .is_some_and(|value| value.as_ref().is_some_and(|value| !value.trim().is_empty()));
        has_word && columns[*index].finding().is_typed() && reader.asked(&grid.names[*index]).is_none()
    };
    if layout.header
        && layout.header_rows.is_none()
        && rows > 2
        && !first.iter().flatten().any(|value| looks_typed(value))
        && (0..columns.len()).filter(breaks).count()
            > usize::from(columns.len() < 2 || first.iter().flatten().count() > 1)
    {
        return Err(layout.error(
            grid.header_line + 1,
            "the first row has only words, above columns of numbers or dates; set the option `header_rows` to 2 to leave it out \
             or to 1 to keep it, or `skip_rows` if it is the header",
        ));
    }
    for (column, value) in columns.iter_mut().zip(&first) {
        value.iter().for_each(|value| column.see(value));
    }
    Ok(columns.iter().map(Inference::finding).collect())
}

fn is_total(row: &Record) -> bool {
    let mut words = row.words().filter(|word| !word.is_empty());
    let label = words.next().unwrap_or_default().trim_end_matches(':');
    label.len() < 20
        && label.starts_with(char::is_alphabetic)
        && TOTALS.iter().any(|total| total.eq_ignore_ascii_case(label))
        && words.any(looks_typed)
}

/// A column with neither a name nor a value is what a stray delimiter leaves.
fn named(grid: &Grid<'_>, findings: Vec<Finding>) -> Result<Vec<(String, Finding)>> {
    let mut columns = Vec::new();
    for (index, (name, finding)) in grid.names.iter().zip(findings).enumerate() {
        match (name.is_empty(), finding.has_values()) {
            (false, _) => columns.push((name.clone(), finding)),
            (true, true) if index == 0 => columns.push((UNNAMED.into(), finding)),
            (true, true) => {
                let problem = format_args!(
                    "column {} has no name; name it, or pass over a title with `skip_rows`",
                    index + 1
                );
                return Err(grid.layout.error(grid.header_line, problem));
            }
            (true, false) => {}
        }
    }
    Ok(columns)
}

/// `1.234` is a plain number, except in a file that shows signs of the other convention.
fn check_thousands(
    columns: &[(String, Finding)],
    suggests_commas: bool,
    is_sheet: bool,
    reader: &Reader<'_>,
) -> Result<()> {
    let has_commas =
        |finding: &Finding| finding.notation.as_ref().is_some_and(|notation| notation.decimal == Some(','));
    let is_doubtful = suggests_commas || !is_sheet && columns.iter().any(|(_, finding)| has_commas(finding));
    let is_open = |(name, finding): &&(String, Finding)| {
        finding.may_be_thousands && reader.asked(name) != Some(rowferry_types::SqlType::Text)
    };
    match columns.iter().find(is_open).filter(|_| is_doubtful) {
        Some((name, _)) => Err(fault!(
            BadFile,
            "column `{name}` has three digits after each point, which in this file could stand between thousands; set the option `decimal` to \",\" or \".\""
        )),
        None => Ok(()),
    }
}
