//! Rows of cells as people save them, from delimited text or a worksheet, made into a table.

mod header;
mod read;
mod survey;

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;

pub(super) use header::find_header;
pub(super) use read::{count_rows, read};
use rowferry_job::Options;
use rowferry_types::{Fault, Meter, Notation, Result, counted, fault, record_of};
pub(super) use survey::survey;

/// How many records show where the header is.
pub(super) const SAMPLE: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Cell {
    pub range: Range<usize>,
    /// Its text is meant as it stands, even if it is empty. In a worksheet, it is a number.
    pub quoted: bool,
}

#[derive(Default)]
pub(super) struct Record {
    pub text: String,
    pub cells: Vec<Cell>,
    /// Where it starts, from 1.
    pub line: u64,
    /// A cell that has no value to give, and why.
    pub flaw: Option<(usize, &'static str)>,
}

/// Fills in the next record; false at the end.
pub(super) type Records<'a> = &'a mut dyn FnMut(&mut Record) -> Result<bool>;

/// A format whose files are rows of cells.
pub(super) trait Gridded {
    fn layout(&self) -> &Layout;

    /// Calls `visit` with the file's records, and with whether it separates them as comma countries do.
    fn records(
        &self,
        file: File,
        meter: &Meter,
        visit: &mut dyn FnMut(Records<'_>, bool) -> Result<()>,
    ) -> Result<()>;
}

/// What the job says about the rows. Where it says nothing, the file must leave no doubt.
#[derive(Clone)]
pub(super) struct Layout {
    pub header: bool,
    header_rows: Option<usize>,
    pub skip_rows: Option<u64>,
    skip_last_rows: Option<usize>,
    keeps_empty_rows: bool,
    pub trim: Option<bool>,
    /// Unquoted, this is NULL as the empty field is.
    pub null: String,
    pub notation: Notation,
    /// A worksheet's rows end at their last value, and it has no blank lines.
    pub is_sheet: bool,
}

impl Layout {
    pub(super) fn new(options: &Options, is_sheet: bool) -> Self {
        Self {
            header: options.parsed("header").unwrap_or(true),
            header_rows: options.parsed("header_rows"),
            skip_rows: options.parsed("skip_rows"),
            skip_last_rows: options.parsed("skip_last_rows"),
            keeps_empty_rows: options.text("empty_rows") == Some("keep"),
            trim: options.parsed("trim"),
            null: options.text("null").unwrap_or_default().to_owned(),
            notation: options.notation(),
            is_sheet,
        }
    }

    /// Whether the header may stand below a title.
    pub(super) fn seeks_header(&self) -> bool {
        self.header && self.skip_rows.is_none()
    }

    fn place(&self, line: u64) -> String {
        format!("{} {line}", if self.is_sheet { "row" } else { "line" })
    }

    fn error(&self, line: u64, problem: impl std::fmt::Display) -> Fault {
        fault!(BadFile, "{}: {problem}", self.place(line))
    }
}

impl Record {
    /// Without the spaces around it, unless it is quoted.
    fn word(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", |cell| {
            let text = &self.text[cell.range.clone()];
            if cell.quoted && !text.trim().is_empty() { text } else { text.trim() }
        })
    }

    pub(super) fn words(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.cells.len()).map(|index| self.word(index))
    }

    pub(super) fn is_blank(&self) -> bool {
        self.flaw.is_none() && self.words().all(str::is_empty)
    }

    /// The cells up to the last that has a value.
    pub(super) fn width(&self) -> usize {
        (0..self.cells.len()).rfind(|index| !self.word(*index).is_empty()).map_or(0, |last| last + 1)
    }
}

/// One file's header and rows.
struct Grid<'a> {
    layout: &'a Layout,
    records: Records<'a>,
    /// Empty for a column without one.
    names: Vec<String>,
    header_line: u64,
    has_title: bool,
    /// Records that were read ahead. All but the last `skip_last_rows` that have values are rows.
    ahead: VecDeque<Record>,
    row: Record,
    /// Rows of empty cells that were passed over.
    empty_rows: u64,
}

impl<'a> Grid<'a> {
    fn open(layout: &'a Layout, records: Records<'a>) -> Result<Self> {
        let (mut sample, mut bytes) = (Vec::new(), 0);
        while sample.len() < SAMPLE && (bytes < SAMPLE_BYTES || sample.len() < 2) {
            let mut record = Record::default();
            if !records(&mut record)? {
                break;
            } else if !sample.is_empty() || !record.is_blank() || !(layout.header || layout.is_sheet) {
                bytes += record.text.len();
                sample.push(record);
            }
        }
        let start = if layout.seeks_header() { find_header(&sample) } else { 0 };
        let Some(header) = sample.get(start) else {
            return Err(fault!(
                BadFile,
                "the file is empty, so its columns are unknown; export it with a header"
            ));
        };
        let widths =
            sample.iter().map(|record| record.cells.len()).filter(|width| *width > 1 || layout.is_sheet);
        let names = match layout.header {
            true => header.words().map(Into::into).collect(),
            false => {
                let width = if layout.is_sheet {
                    widths.max()
                } else {
                    sample.iter().find(|record| !record.is_blank()).map(|record| record.cells.len())
                };
                (1..=width.unwrap_or(1)).map(|number| format!("column_{number}")).collect()
            }
        };
        let header_line = header.line;
        let passed = if layout.header { start + layout.header_rows.unwrap_or(1) } else { 0 };
        let ahead = sample.into_iter().skip(passed).collect();
        Ok(Self {
            layout,
            records,
            names,
            header_line,
            has_title: start > 0,
            ahead,
            row: Record::default(),
            empty_rows: 0,
        })
    }

    fn next_record(&mut self) -> Result<bool> {
        let held = self.layout.skip_last_rows.unwrap_or(0);
        if held == 0 && self.ahead.is_empty() {
            return (self.records)(&mut self.row);
        }
        while held > 0 && self.ahead.iter().filter(|record| !record.is_blank()).nth(held).is_none() {
            let mut record = Record::default();
            if !(self.records)(&mut record)? {
                return Ok(false);
            } else if self.is_row(&record) {
                self.ahead.push_back(record);
            }
        }
        Ok(self.ahead.pop_front().map(|record| self.row = record).is_some())
    }

    /// In a text file of one column, a blank line is a NULL. `""` is a value, if only the empty one.
    fn is_row(&mut self, record: &Record) -> bool {
        let has_quotes = || record.cells.iter().any(|cell| cell.quoted);
        if !record.is_blank() || !self.layout.is_sheet && (self.names.len() == 1 || has_quotes()) {
            return true;
        }
        let is_line = record.cells.len() == 1 && !self.layout.is_sheet;
        self.empty_rows += u64::from(!is_line && !self.layout.keeps_empty_rows);
        !is_line && self.layout.keeps_empty_rows
    }

    /// Moves to the next row; false at the end. After a bad row's fault, the next call goes on.
    fn advance(&mut self) -> Result<bool> {
        loop {
            if !self.next_record()? {
                return Ok(false);
            }
            let row = std::mem::take(&mut self.row);
            let is_row = self.is_row(&row);
            self.row = row;
            if is_row {
                return self.check_row().map(|()| true);
            }
        }
    }

    fn check_row(&self) -> Result<()> {
        let (row, width) = (&self.row, self.names.len());
        let named = || self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let (column, cause, fix) = match row.flaw {
            Some((index, cause)) => {
                (self.names.get(index), cause.into(), "correct it, and save the workbook")
            }
            None if row.cells.len() != width
                && (row.width() > width || row.cells.len() < named() && !self.layout.is_sheet) =>
            {
                (
                    None,
                    format!("the record has {} and the first has {width}", counted(row.cells.len(), "field")),
                    "correct it, or check `delimiter`, `skip_rows` for a title, and `skip_last_rows` for a footer",
                )
            }
            None if self.layout.header_rows.is_none()
                && self.layout.header
                && width > 1
                && row.words().eq(&self.names) =>
            {
                (
                    None,
                    "the header stands here again".into(),
                    "remove it, or set `header_rows` to 1 if it is a row",
                )
            }
            None => return Ok(()),
        };
        let named = column.map(|name| format!("column `{name}`: ")).unwrap_or_default();
        let fault = self.layout.error(row.line, format_args!("{named}{cause}; {fix}"));
        Err(fault.of_row(column.map(String::as_str), format!("{}: {cause}", self.layout.place(row.line))))
    }

    /// `None` is NULL.
    #[inline]
    fn value(&self, index: usize) -> Option<&str> {
        let cell = self.row.cells.get(index)?;
        let text = &self.row.text[cell.range.clone()];
        let text = if self.layout.trim == Some(true) && !cell.quoted { text.trim() } else { text };
        (cell.quoted || !(text.is_empty() || !self.layout.null.is_empty() && text == self.layout.null))
            .then_some(text)
    }

    /// The row as a reject keeps it. Fields without a name go by their numbers.
    fn rejected(&self) -> String {
        let name = |index: usize| self.names.get(index).filter(|name| !name.is_empty()).cloned();
        let names: Vec<_> = (0..self.row.cells.len())
            .map(|index| name(index).unwrap_or_else(|| format!("column_{}", index + 1)))
            .collect();
        record_of(
            names.iter().enumerate().map(|(index, name)| (name.as_str(), self.value(index).map(Into::into))),
        )
    }

    /// The position in this file of each of `columns`. Data frames leave their index unnamed.
    fn places<'n>(&self, columns: impl Iterator<Item = &'n String>) -> Option<Vec<usize>> {
        let unnamed = |name: &String| (name == UNNAMED && self.names.first()?.is_empty()).then_some(0);
        columns.map(|name| super::place_of(name, self.names.iter()).or_else(|| unnamed(name))).collect()
    }
}

const UNNAMED: &str = "column_1";
