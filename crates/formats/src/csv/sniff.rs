//! Detects a file's delimiter from its first records, where the job does not state it.
//!
//! The start of the file is parsed once with each usual delimiter. The right one gives a header of several columns,
//! and rows that are as wide as the header.

use rowferry_core::terms::{set_option, set_option_to};
use rowferry_core::{Result, fault};

use super::options::CsvOptions;
use super::parser::{Dialect, Parser};
use crate::grid::{Record, SAMPLE_RECORDS, find_header};
use crate::text::Lines;

const USUAL_DELIMITERS: [u8; 4] = *b",;\t|";

/// How the start of a file reads with one delimiter.
struct Guess {
    delimiter: u8,
    header_line: u64,
    header_width: usize,
    /// How many rows stand below the header.
    rows: usize,
    /// How many of those rows are as wide as the header.
    matching_rows: usize,
    /// Whether a space follows every delimiter.
    is_spaced: bool,
    /// Whether the delimiter is a comma that the job has not stated, while the job says that numbers have decimal
    /// commas.
    may_be_decimal_mark: bool,
}

impl Guess {
    /// Whether the header has several columns, and at least half of the rows are as wide.
    fn is_plausible(&self) -> bool {
        self.header_width > 1 && 2 * self.matching_rows >= self.rows
    }

    /// The lowest rank is the best: an early header counts most, and then few rows of another width.
    fn rank(&self) -> (u64, usize, bool) {
        (self.header_line, self.rows - self.matching_rows, self.may_be_decimal_mark)
    }
}

/// Returns the dialect in which to read the rest of `lines`. It consumes only a first line such as `sep=;`.
pub(super) fn detect_dialect(options: &CsvOptions, lines: &mut Lines<'_>) -> Result<Dialect> {
    let stated = options.dialect;
    let (start, is_whole_file) = lines.peek()?;
    if let Some(delimiter) = declared_delimiter(&start, stated)? {
        lines.read(&mut Vec::new())?;
        return Ok(Dialect { delimiter, ..stated });
    }
    // In UTF-16 without a byte order mark, every other byte of ASCII text is zero.
    if matches!(start[..], [1..=255, 0, 1..=255, 0, ..] | [0, 1..=255, 0, 1..=255, ..]) {
        return Err(fault!(BadFile, "the file looks like UTF-16")
            .with_hint(format!("{} or utf-16be", set_option_to("encoding", "utf-16le"))));
    }

    let mut guesses = vec![try_delimiter(options, stated.delimiter, &start, is_whole_file)];
    if !options.delimiter_is_stated {
        for delimiter in USUAL_DELIMITERS.into_iter().filter(|other| *other != stated.delimiter) {
            guesses.push(try_delimiter(options, delimiter, &start, is_whole_file));
        }
    }
    let Some(best) = choose(&guesses, options.grid.has_header)? else {
        // The file has one column. If that holds numbers like `1,5`, it needs a delimiter that splits no row.
        if guesses.iter().any(|guess| guess.may_be_decimal_mark)
            && let Some(guess) = guesses.iter().find(|guess| guess.matching_rows == guess.rows)
        {
            return Ok(Dialect { delimiter: guess.delimiter, ..stated });
        }
        return Ok(stated);
    };
    let has_only_numbers = || start.iter().all(|byte| b"0123456789,.-\r\n".contains(byte));
    if best.may_be_decimal_mark && best.header_width == 2 && has_only_numbers() {
        return Err(fault!(BadFile, "the commas could be decimal ones or separate two columns").with_hint(
            format!("{} for one column, or to \",\" for two", set_option_to("delimiter", "\";\"")),
        ));
    }
    Ok(Dialect {
        delimiter: best.delimiter,
        skips_spaces: options.grid.trim.unwrap_or(best.is_spaced),
        ..stated
    })
}

/// Returns the delimiter that a first line such as `sep=;` names. That line is Excel's convention.
fn declared_delimiter(start: &[u8], stated: Dialect) -> Result<Option<u8>> {
    let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = *start else { return Ok(None) };
    if matches!(delimiter, b'\r' | b'\n') {
        return Ok(None);
    }
    if !delimiter.is_ascii() || delimiter == stated.quote || delimiter == stated.escape {
        return Err(fault!(
            BadFile,
            "the line `sep={}` names a delimiter that is the quote, the escape or not ASCII",
            delimiter.escape_ascii()
        )
        .with_hint("correct that line"));
    }
    Ok(Some(delimiter))
}

/// Returns the best guess, or `None` if no delimiter gives several columns. In a file with a header, a tie is an
/// error. Without a header the earlier guess wins, and the first is the format's own delimiter.
fn choose(guesses: &[Guess], has_header: bool) -> Result<Option<&Guess>> {
    let mut plausible = guesses.iter().filter(|guess| guess.is_plausible());
    let best = plausible.clone().min_by_key(|guess| guess.rank());
    if !has_header {
        return Ok(best);
    }
    let Some(best) = best else {
        // The rows will be refused. Their errors make most sense with the delimiter that splits the header most.
        let splitting = guesses.iter().rev().filter(|guess| guess.header_width > 1);
        return Ok(splitting.max_by_key(|guess| guess.header_width));
    };
    if let Some(rival) =
        plausible.find(|other| other.rank() == best.rank() && other.delimiter != best.delimiter)
    {
        return Err(fault!(
            BadFile,
            "the columns could be separated by `{}` or by `{}`",
            best.delimiter.escape_ascii(),
            rival.delimiter.escape_ascii()
        )
        .with_hint(set_option("delimiter")));
    }
    Ok(Some(best))
}

/// Parses the `start` of a file with one delimiter, up to the first error, and measures how well that fits.
fn try_delimiter(options: &CsvOptions, delimiter: u8, start: &[u8], is_whole_file: bool) -> Guess {
    let text = String::from_utf8_lossy(start).into_owned();
    let dialect = Dialect { delimiter, skips_spaces: true, ..options.dialect };
    let mut parser = Parser::new(dialect, Lines::in_memory(std::io::Cursor::new(text)));
    let mut sample = Vec::new();
    let mut spacing = Vec::new();
    while sample.len() < SAMPLE_RECORDS {
        let mut record = Record::default();
        // A wrong delimiter can cause a parse error, which only ends the sample.
        if !parser.advance(&mut record).unwrap_or(false) {
            break;
        }
        sample.push(record);
        spacing.push(parser.is_spaced);
    }
    // The end of `start` may have cut the last record short.
    if !is_whole_file && (2..SAMPLE_RECORDS).contains(&sample.len()) {
        sample.pop();
    }

    let header_index = if options.grid.searches_for_header() {
        find_header(&sample)
    } else {
        sample.iter().position(|record| !record.is_blank()).unwrap_or(0)
    };
    let header = sample.get(header_index);
    let header_width = header.map_or(0, |header| header.cells.len());
    let named_width = header.map_or(0, Record::used_width);
    let rows = sample.iter().skip(header_index + 1).filter(|row| !row.is_blank());
    Guess {
        delimiter,
        header_line: header.map_or(0, |header| header.line),
        header_width,
        rows: rows.clone().count(),
        matching_rows: rows
            .filter(|row| row.cells.len() >= named_width && row.used_width() <= header_width)
            .count(),
        is_spaced: spacing.get(header_index) == Some(&Some(true))
            && !spacing[header_index..sample.len()].contains(&Some(false)),
        may_be_decimal_mark: delimiter == b','
            && options.grid.notation.decimal == Some(',')
            && !options.delimiter_is_stated,
    }
}
