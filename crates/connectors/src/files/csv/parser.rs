//! Bytes to records. Lines end in LF, CRLF or CR.

use std::io::BufRead;
use std::ops::Range;

use memchr::{memchr, memchr2};
use rowferry_types::{Fault, Result, fault};

use super::Csv;
use crate::files::unreadable;

/// Also how far an unclosed quote is followed.
const LARGEST_RECORD: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct Cell {
    pub range: Range<usize>,
    pub quoted: bool,
}

pub(super) struct Parser<'a, R> {
    csv: &'a Csv,
    input: R,
    /// The record's lines. Quoted fields are unescaped in place.
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    lines_read: u64,
    /// The line on which the record starts.
    pub line: u64,
}

impl<'a, R: BufRead> Parser<'a, R> {
    pub(super) fn new(csv: &'a Csv, mut input: R) -> Result<Self> {
        match input.fill_buf().map_err(unreadable)? {
            [0xef, 0xbb, 0xbf, ..] => input.consume(3),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(fault!(BadFile, "the file is UTF-16; save it as UTF-8"));
            }
            _ => {}
        }
        let mut parser = Self { csv, input, bytes: Vec::new(), cells: Vec::new(), lines_read: 0, line: 1 };
        while parser.lines_read < csv.skip_rows && parser.read_line()?.is_some() {
            parser.bytes.clear();
        }
        Ok(parser)
    }

    pub(super) fn error(&self, problem: impl std::fmt::Display) -> Fault {
        fault!(BadFile, "line {}: {problem}", self.line)
    }

    /// Reads the next record; false at the end of the file.
    pub(super) fn advance(&mut self) -> Result<bool> {
        self.bytes.clear();
        self.cells.clear();
        self.line = self.lines_read + 1;
        let Some(mut end) = self.read_line()? else { return Ok(false) };
        let mut at = 0;
        loop {
            let (start, quoted) = (at, at < end && self.bytes[at] == self.csv.quote);
            let value_end;
            if quoted {
                (value_end, at) = self.unquote(start, &mut end)?;
            } else {
                at = memchr(self.csv.delimiter, &self.bytes[at..end]).map_or(end, |length| at + length);
                value_end = at;
            }
            self.cells.push(Cell { range: start..value_end, quoted });
            if at >= end {
                return Ok(true);
            }
            if self.bytes[at] != self.csv.delimiter {
                return Err(self.error("text follows a closing quote; double the quotes inside a field, or check `delimiter` and `escape`"));
            }
            at += 1;
        }
    }

    pub(super) fn cells(&self) -> &[Cell] {
        &self.cells
    }

    pub(super) fn text(&self) -> Result<&str> {
        str::from_utf8(&self.bytes).map_err(|_| self.error("the text is not UTF-8; save the file as UTF-8"))
    }

    /// Moves a quoted field's value to `start`. Returns where the value ends and where the field did.
    /// `end` is where the current line's text ends, and moves on if the field holds line breaks.
    fn unquote(&mut self, start: usize, end: &mut usize) -> Result<(usize, usize)> {
        let (quote, escape) = (self.csv.quote, self.csv.escape);
        let (mut written, mut at) = (start, start + 1);
        loop {
            let mark = memchr2(quote, escape, &self.bytes[at..]).map(|length| at + length);
            let plain_end = mark.unwrap_or(self.bytes.len());
            self.bytes.copy_within(at..plain_end, written);
            (written, at) = (written + plain_end - at, plain_end);
            if mark.is_none() {
                let unclosed = "a quote opens here and never closes; check that the file is complete";
                *end = self.read_line()?.ok_or_else(|| self.error(unclosed))?;
                continue;
            }
            let (this, next) = (self.bytes[at], self.bytes.get(at + 1).copied());
            let escaped = next.filter(|next| this == escape && (*next == quote || *next == escape));
            if escaped.is_none() && this == quote {
                // What the move left behind could be half a character.
                self.bytes[written..at].fill(b' ');
                return Ok((written, at + 1));
            }
            self.bytes[written] = escaped.unwrap_or(this);
            (written, at) = (written + 1, at + 1 + usize::from(escaped.is_some()));
        }
    }

    /// Adds a line with its line break, and returns where the break starts.
    fn read_line(&mut self) -> Result<Option<usize>> {
        let start = self.bytes.len();
        let end = loop {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            let found = memchr2(b'\n', b'\r', buffer);
            let taken = found.map_or(buffer.len(), |at| at + 1);
            self.bytes.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            match found {
                _ if self.bytes.len() > LARGEST_RECORD => {
                    let fault =
                        self.error("the record is longer than 256 MiB; check for a quote that never closes");
                    return Err(fault!(LimitExceeded, "{fault}"));
                }
                Some(_) => break self.bytes.len() - 1,
                None if taken > 0 => {}
                None if self.bytes.len() == start => return Ok(None),
                None => break self.bytes.len(),
            }
        };
        if self.bytes.get(end) == Some(&b'\r')
            && self.input.fill_buf().map_err(unreadable)?.first() == Some(&b'\n')
        {
            self.bytes.push(b'\n');
            self.input.consume(1);
        }
        self.lines_read += 1;
        Ok(Some(end))
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use rowferry_job::Options;

    use super::*;

    /// Quoted fields are shown in brackets. A tiny buffer puts a boundary everywhere.
    fn parse(text: &str, options: &[(&str, &str)]) -> Result<Vec<String>> {
        let csv =
            Csv::new(&Options(options.iter().map(|(k, v)| ((*k).into(), (*v).into())).collect()), b',')?;
        let (mut parser, mut records) =
            (Parser::new(&csv, BufReader::with_capacity(3, text.as_bytes()))?, Vec::new());
        while parser.advance()? {
            let text = parser.text()?;
            let show = |cell: &Cell| {
                if cell.quoted {
                    format!("[{}]", &text[cell.range.clone()])
                } else {
                    text[cell.range.clone()].into()
                }
            };
            records.push(parser.cells().iter().map(show).collect::<Vec<_>>().join("|"));
        }
        Ok(records)
    }

    #[test]
    fn quoting_and_line_ends_are_read_exactly() {
        let text = "\u{feff}a,\"\",\r\n\"C:\\tmp\\\",\"say \"\"hé\"\" é\",5\" pipe\r\"x\r\ny\n\",\"é\"";
        assert_eq!(
            parse(text, &[]).unwrap(),
            ["a|[]|", "[C:\\tmp\\]|[say \"hé\" é]|5\" pipe", "[x\r\ny\n]|[é]"]
        );
        let options = [("escape", "\\"), ("delimiter", ";"), ("skip_rows", "1")];
        assert_eq!(parse("a \"title\n\"a\\\"b\\\\\\n\";c\n", &options).unwrap(), ["[a\"b\\\\n]|c"]);
    }

    #[test]
    fn broken_quoting_is_refused_with_its_line() {
        assert!(
            parse("a\n\"b\nc\"\n\"cut\noff", &[]).unwrap_err().message.starts_with("line 4: a quote opens")
        );
        assert!(parse("a\n\"b\"c\n", &[]).unwrap_err().message.starts_with("line 2: text follows"));
    }
}
