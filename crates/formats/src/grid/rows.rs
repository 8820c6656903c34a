//! Reads one file of delimited text, or one worksheet, as a header and rows of data. It skips a title, blank rows and
//! the last `skip_last_rows`, and refuses a row that does not fit the header.

use std::collections::VecDeque;

use indexmap::IndexMap;
use rowferry_core::terms::{SKIP_LAST_ROWS, SKIP_ROWS, in_job_or_copy, set_option_to};
use rowferry_core::{Fault, Result, counted, fault};
use rowferry_data::{SqlType, record_of};

use super::format::NextRecord;
use super::header::{self, SAMPLE_RECORDS};
use super::options::GridOptions;
use super::record::{CellFlaw, Record, ValueOrigin};
use crate::names::index_of_name;

/// The sample, the first records in which the header is searched, ends at this size, if it has at least two records.
const SAMPLE_BYTES: usize = 1 << 20;
/// The name for a first column that has none. Data frames write their index in that way.
pub(super) const UNNAMED_FIRST_COLUMN: &str = "column_1";

/// A reader of one file's rows. [`Self::advance`] moves `row` through them.
pub(super) struct GridRows<'a> {
    pub options: &'a GridOptions,
    next_record: NextRecord<'a>,
    /// The columns' names. Each is distinct, or empty for a column without one.
    pub names: Vec<String>,
    /// The header has no cells if the file has none.
    pub header: Record,
    /// Whether something above the header, such as a title, was skipped.
    pub has_title: bool,
    /// Records that were read ahead: at first the rest of the sample, and later those that may be among the last
    /// `skip_last_rows`.
    pub read_ahead: VecDeque<Record>,
    /// The current row.
    pub row: Record,
    /// How many rows of empty cells were skipped.
    pub skipped_empty_rows: u64,
}

impl<'a> GridRows<'a> {
    /// Reads the start of a file, and finds its header there.
    pub(super) fn open(options: &'a GridOptions, next_record: NextRecord<'a>) -> Result<Self> {
        let sample = read_sample(options, next_record)?;
        if sample.is_empty() {
            return Err(fault!(BadFile, "the file is empty, so its columns are unknown")
                .with_hint("export it with a header"));
        }
        let mut rows = Self {
            options,
            next_record,
            names: Vec::new(),
            header: Record::default(),
            has_title: false,
            read_ahead: VecDeque::new(),
            row: Record::default(),
            skipped_empty_rows: 0,
        };
        let mut first_row = 0;
        if options.has_header {
            let index = locate_header(options, &sample)?;
            rows.header = sample[index].clone();
            rows.names = header::column_names(&rows.header);
            rows.has_title = index > 0;
            first_row = index + options.header_rows.unwrap_or(1);
        } else {
            rows.names = (0..width_without_header(options, &sample)).map(numbered_name).collect();
        }
        rows.read_ahead = sample.into_iter().skip(first_row).collect();
        Ok(rows)
    }

    /// Moves to the next row, and returns false at the end. After the fault for a bad row, the next call continues with
    /// the following row.
    pub(super) fn advance(&mut self) -> Result<bool> {
        while self.load_next_record()? {
            match self.classify(&self.row) {
                RecordKind::Row => {
                    self.check_row()?;
                    return Ok(true);
                }
                RecordKind::EmptyRow => self.skipped_empty_rows += 1,
                RecordKind::BlankLine => {}
            }
        }
        Ok(false)
    }

    /// Puts the next record into `row`. It returns false once only the last `skip_last_rows` are left.
    fn load_next_record(&mut self) -> Result<bool> {
        let held_back = self.options.skip_last_rows.unwrap_or(0);
        if held_back == 0 && self.read_ahead.is_empty() {
            return (self.next_record)(&mut self.row);
        }
        // A record is let through only when more than `held_back` with values are waiting.
        while held_back > 0
            && self.read_ahead.iter().filter(|record| !record.is_blank()).nth(held_back).is_none()
        {
            let mut record = Record::default();
            if !(self.next_record)(&mut record)? {
                return Ok(false);
            }
            match self.classify(&record) {
                RecordKind::Row => self.read_ahead.push_back(record),
                RecordKind::EmptyRow => self.skipped_empty_rows += 1,
                RecordKind::BlankLine => {}
            }
        }
        let Some(record) = self.read_ahead.pop_front() else { return Ok(false) };
        self.row = record;
        Ok(true)
    }

    /// Decides whether a record counts as a row.
    fn classify(&self, record: &Record) -> RecordKind {
        if !record.is_blank() {
            return RecordKind::Row;
        }
        if !self.options.is_sheet {
            // In a file of one column, a blank line is a NULL. `""` is a value, if only the empty one.
            if self.names.len() == 1 || record.cells.iter().any(|cell| cell.is_literal) {
                return RecordKind::Row;
            }
            if record.cells.len() == 1 {
                return RecordKind::BlankLine;
            }
        }
        if self.options.keeps_empty_rows { RecordKind::Row } else { RecordKind::EmptyRow }
    }

    /// Fails with the fault for a bad row if the current row cannot be taken as data.
    fn check_row(&self) -> Result<()> {
        if let Some(CellFlaw { column, kind }) = self.row.flaw {
            return Err(self.bad_row(self.names.get(column), kind.cause()).with_hint(kind.hint()));
        }
        if let Some(cause) = self.sign_of_joined_file() {
            return Err(self.bad_row(None, cause).with_hint(format!(
                "remove it or read the files one by one, or {} if it is a row",
                set_option_to("header_rows", 1)
            )));
        }
        if self.options.is_sheet && self.is_caption() {
            let cause =
                "the row has only one value, merged over several columns, as a heading or a footnote has";
            return Err(self
                .bad_row(None, cause)
                .with_hint(format!("unmerge or remove it, or leave out a footnote with {SKIP_LAST_ROWS}")));
        }
        if self.fits_header() {
            return Ok(());
        }
        if self.options.is_sheet {
            let cause = format!("column {} has a value and no name", self.row.used_width());
            return Err(self
                .bad_row(None, &cause)
                .with_hint(format!("name it, or pass over a title with {SKIP_ROWS}")));
        }
        let fields = counted(self.row.cells.len(), "field");
        let cause = format!("the record has {fields} and the first has {}", self.names.len());
        Err(self.bad_row(None, &cause).with_hint(format!(
            "correct it, or check {}, {SKIP_ROWS} for a title, and {SKIP_LAST_ROWS} for a footer",
            in_job_or_copy("`delimiter`", "--option delimiter=CHARACTER")
        )))
    }

    /// The fault for the current row, which `on_error` may keep aside.
    fn bad_row(&self, column: Option<&String>, cause: &str) -> Fault {
        let line = self.row.line;
        let fault = match column {
            Some(name) => self.options.fault_at(line, format_args!("column `{name}`: {cause}")),
            None => self.options.fault_at(line, cause),
        };
        fault
            .blaming_row(column.map(String::as_str), format!("{}: {cause}", self.options.describe_line(line)))
    }

    /// Whether the current row has no value beyond the header and, in text, a field for each named column.
    fn fits_header(&self) -> bool {
        let fields = self.row.cells.len();
        if fields == self.names.len() {
            return true;
        }
        let named_width = || self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        self.row.used_width() <= self.names.len() && (self.options.is_sheet || fields >= named_width())
    }

    /// If the current row looks like the start of another file that was appended to this one, this says why. A job
    /// that states `header_rows` has said that such a row is data.
    fn sign_of_joined_file(&self) -> Option<&'static str> {
        let row = &self.row;
        if self.options.header_rows.is_some() {
            return None;
        }
        if !self.options.is_sheet
            && row.buffer.starts_with('\u{feff}')
            && row.cells.first().is_some_and(|cell| !cell.is_literal)
        {
            return Some("a byte order mark stands here, as where another file's header begins");
        }
        let repeats_header = self.header.cells.len() > 1
            && row.cells.len() == self.header.cells.len()
            && row.texts().zip(self.header.texts()).all(|(text, name)| text.eq_ignore_ascii_case(name));
        repeats_header.then_some("the header stands here again")
    }

    /// Whether the current row has only one value, which is merged over several named columns.
    fn is_caption(&self) -> bool {
        let is_covered =
            |index| self.row.origin(index) == ValueOrigin::Left && !self.header.text(index).is_empty();
        (0..self.row.cells.len()).any(is_covered) && self.row.filled_cells() == 1
    }

    /// Whether a cell is a worksheet's number. Its point is a decimal one, whatever the option `decimal` says.
    pub(super) fn is_stored_number(&self, row: &Record, index: usize) -> bool {
        self.options.is_sheet && row.cells.get(index).is_some_and(|cell| cell.is_literal)
    }

    /// Returns the value of one of this file's cells. `None` is NULL.
    #[inline]
    pub(super) fn value<'r>(&self, row: &'r Record, index: usize) -> Option<&'r str> {
        let cell = row.cells.get(index)?;
        // Where the header is merged in the same way, the cells are one wide column, whose value counts once.
        if cell.origin == ValueOrigin::Left
            && !self.header.cells.is_empty()
            && self.header.text(index).is_empty()
        {
            return None;
        }
        let text = &row.buffer[cell.range.clone()];
        if cell.is_literal {
            return Some(text);
        }
        let text = if self.options.trim == Some(true) { text.trim() } else { text };
        if text.is_empty() || text == self.options.null { None } else { Some(text) }
    }

    /// Returns the current row as the JSON in which `on_error` keeps a bad row aside. A field without a name is named
    /// by its number.
    pub(super) fn row_as_reject(&self) -> String {
        let mut names = Vec::new();
        for index in 0..self.row.cells.len() {
            names.push(match self.names.get(index) {
                Some(name) if !name.is_empty() => name.clone(),
                _ => numbered_name(index),
            });
        }
        let fields = names.iter().enumerate();
        record_of(fields.map(|(index, name)| (name.as_str(), self.value(&self.row, index).map(Into::into))))
    }

    /// Returns the index of a column in this file. The files of one transfer may order their columns differently.
    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        if let Some(index) = index_of_name(name, self.names.iter()) {
            return Some(index);
        }
        (name == UNNAMED_FIRST_COLUMN && self.names.first()?.is_empty()).then_some(0)
    }

    /// Returns, for each column of this file, the type that a transfer's `types` gives it.
    pub(super) fn stated_types(&self, types: &IndexMap<String, SqlType>) -> Vec<Option<SqlType>> {
        let mut stated = vec![None; self.names.len()];
        for (name, sql_type) in types {
            if let Some(index) = self.index_of(name) {
                stated[index] = Some(*sql_type);
            }
        }
        stated
    }
}

/// What a record below the header is.
enum RecordKind {
    Row,
    /// A row of empty cells, such as `,,`, which counts as skipped.
    EmptyRow,
    /// A line of text with nothing on it, which does not count at all.
    BlankLine,
}

/// Whether `types` makes a column a number. Its texts may then have marks around the digits, as `$5` has.
pub(super) fn is_numeric(stated_type: Option<SqlType>) -> bool {
    use SqlType::{BigInt, Decimal, Double, Integer, Numeric, Real, SmallInt};
    matches!(stated_type, Some(SmallInt | Integer | BigInt | Real | Double | Decimal(..) | Numeric))
}

/// Whether `types` gives a column a type that has no empty value. Programs that quote every field write NULL as `""`,
/// and in such a column it can mean nothing else.
pub(super) fn reads_empty_as_null(stated_type: Option<SqlType>) -> bool {
    !matches!(stated_type, None | Some(SqlType::Text | SqlType::Binary))
}

/// Reads a file's first records. Blank ones at the very start are dropped, except in text without a header, where
/// they may be NULLs.
fn read_sample(options: &GridOptions, next_record: NextRecord<'_>) -> Result<Vec<Record>> {
    let drops_leading_blanks = options.has_header || options.is_sheet;
    let mut sample = Vec::new();
    let mut bytes = 0;
    while sample.len() < SAMPLE_RECORDS && (bytes < SAMPLE_BYTES || sample.len() < 2) {
        let mut record = Record::default();
        if !next_record(&mut record)? {
            break;
        }
        if drops_leading_blanks && sample.is_empty() && record.is_blank() {
            continue;
        }
        bytes += record.buffer.len();
        sample.push(record);
    }
    Ok(sample)
}

/// Returns the index of the header in a sample that is not empty. It fails if two records could be the header, or if
/// one of the header's cells has a flaw.
fn locate_header(options: &GridOptions, sample: &[Record]) -> Result<usize> {
    let mut index = 0;
    if options.searches_for_header() {
        index = header::find_header(sample);
        if let Some(rival) = header::find_rival_header(sample, index) {
            let cause = "the row looks like the header, and so does an earlier one";
            return Err(options.fault_at(rival.line, cause).with_hint(format!(
                "{} to start here, or to {} to start at the earlier one",
                set_option_to("skip_rows", rival.line - 1),
                sample[index].line - 1
            )));
        }
    }
    if let Some(CellFlaw { column, kind }) = sample[index].flaw {
        let cause = format!("column {}: {}", column + 1, kind.cause());
        return Err(options.fault_at(sample[index].line, cause).with_hint(kind.hint()));
    }
    Ok(index)
}

/// Counts the columns of a file without a header. A worksheet's rows end at their last value, so there the widest
/// decides. In text, the first record that is not blank does.
fn width_without_header(options: &GridOptions, sample: &[Record]) -> usize {
    let width = if options.is_sheet {
        sample.iter().map(|record| record.cells.len()).max()
    } else {
        sample.iter().find(|record| !record.is_blank()).map(|record| record.cells.len())
    };
    // Text with only blank lines is one column of NULLs.
    width.unwrap_or(1)
}

fn numbered_name(index: usize) -> String {
    format!("column_{}", index + 1)
}
