//! Records to a table: the header, NULLs, and the types of the columns.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use arrow::array::{ArrayBuilder, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_types::{BATCH_BYTES, BATCH_ROWS, Result, Sieve, Survey, batch_of, fault, record_of};

use super::Csv;
use super::parser::{Cell, Parser};
use crate::files::{EachFile, Emit, other_columns};

struct Table<'a> {
    csv: &'a Csv,
    parser: Parser<'a, BufReader<File>>,
    names: Vec<String>,
    /// Without a header, the record that showed the number of columns is also the first row.
    row_is_waiting: bool,
}

impl<'a> Table<'a> {
    fn open(csv: &'a Csv, file: File) -> Result<Self> {
        let mut parser = Parser::new(csv, BufReader::with_capacity(1 << 16, file))?;
        loop {
            if !parser.advance()? {
                return Err(fault!(
                    BadFile,
                    "the file is empty, so its columns are unknown; export it with a header"
                ));
            }
            if !csv.header || !is_blank(&parser) {
                break;
            }
        }
        let text = parser.text()?;
        if let ([Cell { quoted: false, .. }], false) = (parser.cells(), csv.delimiter_is_stated)
            && let Some(other) = text.chars().find(|c| matches!(c, ';' | '\t' | '|' | ','))
        {
            let other = other.escape_default();
            return Err(parser.error(format_args!(
                "the columns seem to be separated by `{other}`; set the option `delimiter`"
            )));
        }
        let name = |(index, cell): (usize, &Cell)| {
            let written = &text[cell.range.clone()];
            match if cell.quoted { written } else { written.trim() } {
                name if csv.header && !name.is_empty() => Ok(name.to_owned()),
                // Data frames leave their index unnamed. Any other gap is how a spreadsheet saves a title.
                _ if csv.header && index > 0 => Err(parser.error(format_args!(
                    "column {} has no name; name it, remove a trailing delimiter, or pass over a title with `skip_rows`",
                    index + 1
                ))),
                _ => Ok(format!("column_{}", index + 1)),
            }
        };
        let names = parser.cells().iter().enumerate().map(name).collect::<Result<_>>()?;
        Ok(Self { csv, parser, names, row_is_waiting: !csv.header })
    }

    /// Gives each value of the next row to `take`, and returns the row's size; `None` at the end.
    fn next_row(&mut self, mut take: impl FnMut(usize, Option<&str>)) -> Result<Option<usize>> {
        // In a table of one column, a blank line is a NULL.
        while !std::mem::take(&mut self.row_is_waiting) {
            if !self.parser.advance()? {
                return Ok(None);
            }
            self.row_is_waiting = self.names.len() == 1 || !is_blank(&self.parser);
        }
        let (text, cells) = (self.parser.text()?, self.parser.cells());
        if cells.len() != self.names.len() {
            let cause =
                format!("the record has {} fields and the first has {}", cells.len(), self.names.len());
            let fault = self.parser.error(format_args!(
                "{cause}; correct it, or check `delimiter`, and `skip_rows` for a title above the header"
            ));
            return Err(fault.of_row(None, format!("line {}: {cause}", self.parser.line)));
        }
        for (index, cell) in cells.iter().enumerate() {
            let value = &text[cell.range.clone()];
            take(index, (cell.quoted || !(value.is_empty() || value == self.csv.null)).then_some(value));
        }
        Ok(Some(text.len()))
    }

    /// The last record as a reject keeps it. Fields beyond the header go by their numbers.
    fn record(&self) -> String {
        let (text, cells) = (self.parser.text().unwrap_or_default(), self.parser.cells());
        let name =
            |index: usize| self.names.get(index).cloned().unwrap_or_else(|| format!("column_{}", index + 1));
        let names: Vec<_> = (0..cells.len()).map(name).collect();
        record_of(
            names
                .iter()
                .map(String::as_str)
                .zip(cells.iter().map(|cell| text.get(cell.range.clone()).map(Into::into))),
        )
    }
}

fn is_blank(parser: &Parser<'_, BufReader<File>>) -> bool {
    matches!(parser.cells(), [Cell { quoted: false, .. }])
        && parser.text().is_ok_and(|text| text.trim().is_empty())
}

/// Reads every file once, so that a value on the last line counts as much as one on the first.
pub(super) fn survey(csv: &Csv, files: EachFile<'_>, alive: &dyn Fn() -> Result<()>) -> Result<Schema> {
    let (mut names, mut surveys) = (Vec::new(), Vec::new());
    files(&mut |file| {
        let mut table = Table::open(csv, file)?;
        if names.is_empty() {
            names.clone_from(&table.names);
            surveys.resize(names.len(), Survey::default());
        } else if names != table.names {
            return Err(other_columns());
        }
        loop {
            match table.next_row(|index, value| value.into_iter().for_each(|value| surveys[index].see(value)))
            {
                Ok(None) => break,
                // The second pass finds it again, and knows whether to go on.
                Err(fault) if fault.is_of_row() => {}
                row => row.and_then(|_| alive())?,
            }
        }
        Ok(())
    })?;
    Ok(Schema::new(names.iter().zip(&surveys).map(|(name, survey)| survey.field(name)).collect::<Vec<_>>()))
}

pub(super) fn text_batches(
    csv: &Csv,
    file: File,
    columns: &[usize],
    sieve: &Sieve,
    emit: Emit<'_>,
) -> Result<()> {
    let mut table = Table::open(csv, file)?;
    let mut builders: Vec<_> =
        (0..table.names.len()).map(|index| columns.contains(&index).then(StringBuilder::new)).collect();
    let schema =
        Arc::new(Schema::new(vec![Field::new("", DataType::Utf8, true); builders.iter().flatten().count()]));
    loop {
        let (mut rows, mut bytes) = (0, 0);
        while rows < BATCH_ROWS && bytes < BATCH_BYTES {
            match table.next_row(|index, value| {
                builders[index].iter_mut().for_each(|cells| cells.append_option(value))
            }) {
                Ok(Some(size)) => (rows, bytes) = (rows + 1, bytes + size),
                Ok(None) => break,
                Err(fault) => sieve.reject_after(rows as u64, fault, || table.record())?,
            }
        }
        sieve.pass(rows as u64);
        if rows == 0 {
            return Ok(());
        }
        emit(batch_of(&schema, builders.iter_mut().flatten().map(ArrayBuilder::finish).collect(), rows)?)?;
    }
}

pub(super) fn count_rows(csv: &Csv, file: File) -> Result<u64> {
    let (mut table, mut rows) = (Table::open(csv, file)?, 0);
    while table.next_row(|_, _| ())?.is_some() {
        rows += 1;
    }
    Ok(rows)
}
