//! Splits the lines of delimited text into records. A record is one line, unless a quoted field holds line breaks.

use memchr::memchr2;
use rowferry_core::terms::Term;
use rowferry_core::{Result, fault};

use crate::grid::{GridCell, Record, ValueOrigin};
use crate::limits::{MOST_COLUMNS, too_wide};
use crate::text::Lines;

/// The options that may explain a quote in the wrong place.
const OPTIONS: Term = Term {
    in_job: "`delimiter` and `escape`",
    in_copy: "--option delimiter=CHARACTER and --option escape=CHARACTER",
};

/// The characters that give a file its structure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Dialect {
    pub delimiter: u8,
    pub quote: u8,
    /// Inside quotes, this makes the next quote or escape an ordinary character. It is usually the quote itself.
    pub escape: u8,
    /// Whether spaces after a delimiter, or after a closing quote, belong to no field.
    pub skips_spaces: bool,
}

pub(super) struct Parser<'a> {
    dialect: Dialect,
    lines: Lines<'a>,
    /// Whether the last record had spaces after all its delimiters, as in `a, b, c`. An empty or quoted field may lack
    /// them. It is `None` if the record has no field that would tell. Delimiter detection uses this to decide whether
    /// to skip such spaces.
    pub is_spaced: Option<bool>,
}

/// Where a field ends, as indexes into its record's bytes.
struct FieldEnd {
    value: usize,
    /// The index after the whole field, with its closing quote if it has one.
    field: usize,
}

impl<'a> Parser<'a> {
    pub(super) fn new(mut dialect: Dialect, lines: Lines<'a>) -> Self {
        if dialect.delimiter == b' ' {
            dialect.skips_spaces = false;
        }
        Self { dialect, lines, is_spaced: None }
    }

    /// Returns the number of the line on which the last record ended.
    pub(super) fn last_line(&self) -> u64 {
        self.lines.count
    }

    /// Reads the next record into `record`, whose memory it reuses. It returns false at the end of the file.
    pub(super) fn advance(&mut self, record: &mut Record) -> Result<bool> {
        let Dialect { delimiter, quote, skips_spaces, .. } = self.dialect;
        let line = self.lines.count + 1;
        let mut bytes = std::mem::take(&mut record.buffer).into_bytes();
        bytes.clear();
        record.cells.clear();
        record.line = line;
        self.is_spaced = None;
        let Some(mut line_end) = self.lines.read(&mut bytes)? else { return Ok(false) };
        let spaces_to_skip = |bytes: &[u8]| {
            if skips_spaces { bytes.iter().take_while(|byte| **byte == b' ').count() } else { 0 }
        };
        let mut at = 0;
        loop {
            let start = at;
            let is_quoted = at < line_end && bytes[at] == quote;
            let value_end = if is_quoted {
                let end = self.unquote(&mut bytes, start, &mut line_end, line)?;
                at = end.field + spaces_to_skip(&bytes[end.field.min(line_end)..line_end]);
                end.value
            } else {
                // Most fields are too short for a SIMD search to be faster.
                let length = bytes[at..line_end].iter().position(|byte| *byte == delimiter);
                at = length.map_or(line_end, |length| at + length);
                at
            };
            record.cells.push(GridCell {
                range: start..value_end,
                is_literal: is_quoted,
                origin: ValueOrigin::Own,
            });
            if at >= line_end {
                break;
            }
            if bytes[at] != delimiter {
                return Err(fault!(BadFile, "line {line}: text follows a closing quote")
                    .with_hint(format!("double the quotes inside a field, or check {OPTIONS}")));
            }
            if record.cells.len() >= MOST_COLUMNS {
                return Err(too_wide().within(format_args!("line {line}")));
            }
            let skipped = spaces_to_skip(&bytes[at + 1..line_end]);
            at += 1 + skipped;
            if skipped > 0 {
                self.is_spaced.get_or_insert(true);
            } else if at < line_end && bytes[at] != delimiter && bytes[at] != quote {
                self.is_spaced = Some(false);
            }
        }
        record.buffer = String::from_utf8(bytes).map_err(|_| self.lines.wrong_encoding(line))?;
        Ok(true)
    }

    /// Unescapes the quoted field at `start` in place, so that its value starts there.
    ///
    /// If the field holds line breaks, further lines are appended to `bytes`, and `line_end` moves to where the text
    /// of the last one ends. `line` is the record's first line, for the message.
    fn unquote(
        &mut self,
        bytes: &mut Vec<u8>,
        start: usize,
        line_end: &mut usize,
        line: u64,
    ) -> Result<FieldEnd> {
        let Dialect { quote, escape, .. } = self.dialect;
        let mut write_at = start;
        let mut read_at = start + 1;
        loop {
            let special = memchr2(quote, escape, &bytes[read_at..]).map(|length| read_at + length);
            let plain_end = special.unwrap_or(bytes.len());
            bytes.copy_within(read_at..plain_end, write_at);
            write_at += plain_end - read_at;
            read_at = plain_end;
            if special.is_none() {
                *line_end = self.lines.read(bytes)?.ok_or_else(|| {
                    fault!(BadFile, "line {line}: a quote opens here and never closes")
                        .with_hint("check that the file is complete")
                })?;
                continue;
            }
            let current = bytes[read_at];
            match bytes.get(read_at + 1).copied() {
                Some(next) if current == escape && (next == quote || next == escape) => {
                    bytes[write_at] = next;
                    read_at += 2;
                }
                _ if current == quote => {
                    // What the move left behind could be half a character, and the whole buffer must be UTF-8.
                    bytes[write_at..read_at].fill(b' ');
                    return Ok(FieldEnd { value: write_at, field: read_at + 1 });
                }
                // An escape before any other character stands for itself.
                _ => {
                    bytes[write_at] = current;
                    read_at += 1;
                }
            }
            write_at += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    /// Returns each record's fields, joined by `|`, with quoted ones in brackets. A tiny buffer puts a boundary between
    /// two reads everywhere.
    fn parse(text: &'static str, escape: u8) -> Result<Vec<String>> {
        let dialect = Dialect { delimiter: b',', quote: b'"', escape, skips_spaces: false };
        let mut parser = Parser::new(dialect, Lines::in_memory(BufReader::with_capacity(3, text.as_bytes())));
        let mut record = Record::default();
        let mut records = Vec::new();
        while parser.advance(&mut record)? {
            let show = |cell: &GridCell| {
                let text = &record.buffer[cell.range.clone()];
                if cell.is_literal { format!("[{text}]") } else { text.into() }
            };
            records.push(record.cells.iter().map(show).collect::<Vec<_>>().join("|"));
        }
        Ok(records)
    }

    #[test]
    fn quoting_and_line_ends_are_read_exactly() {
        let text = "a,\"\",\r\n\"C:\\tmp\\\",\"say \"\"hé\"\" é\",5\" pipe\r\"x\r\ny\n\",\"é\"";
        assert_eq!(
            parse(text, b'"').unwrap(),
            ["a|[]|", "[C:\\tmp\\]|[say \"hé\" é]|5\" pipe", "[x\r\ny\n]|[é]"]
        );
        assert_eq!(parse("\"a\\\"b\\\\\\n\",c\n", b'\\').unwrap(), ["[a\"b\\\\n]|c"]);
    }

    #[test]
    fn broken_quoting_is_refused_with_its_line() {
        assert!(
            parse("a\n\"b\nc\"\n\"cut\noff", b'"')
                .unwrap_err()
                .to_string()
                .starts_with("line 4: a quote opens")
        );
        assert!(parse("a\n\"b\"c\n", b'"').unwrap_err().to_string().starts_with("line 2: text follows"));
    }
}
