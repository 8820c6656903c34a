//! Writes rows as delimited text that reads back the same. The values have been converted to text already.

use std::fmt::Display;

use arrow::array::{Array, AsArray, StringArray};
use arrow::datatypes::{Field, Schema};
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Meter, Result};
use rowferry_data::spreadsheet::{guarded, has_formula};
use rowferry_data::{ConversionError, Notation, SqlType, Tags};

use super::options::CsvOptions;
use crate::Batches;
use crate::arrays::convert_each;
use crate::text::WriteText;

/// Writes the header, if the options ask for one, and then all rows.
pub(super) fn write_table(
    options: &CsvOptions,
    schema: &Schema,
    batches: Batches<'_>,
    meter: &Meter,
    write_text: WriteText<'_>,
) -> Result<()> {
    let mut out = String::new();
    let mut formulas = FormulaGuard { options, meter, has_warned: false };
    if options.grid.has_header {
        let names = StringArray::from_iter_values(schema.fields().iter().map(|field| field.name()));
        let names = formulas.apply(names, "the header");
        options.encoding.check_encodable("the header", &names, 0)?;
        push_record(options, &mut out, names.iter(), name_needs_quotes);
    }
    // Without quotes, a reader would take such a value for NULL, for a blank line, or for a byte order mark.
    let value_needs_quotes =
        |value: &str| value == options.grid.null || value.trim().is_empty() || value.starts_with('\u{feff}');
    let mut rows_before = 0;
    for batch in batches {
        let batch = batch?;
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(schema.fields()) {
            let mut texts =
                apply_notation(column.as_string(), field, &options.grid.notation).map_err(|error| {
                    error.at(
                        field.name(),
                        "date",
                        rows_before,
                        in_job_or_copy(
                            "change the option `date_format`",
                            "change --to-option date_format=FORMAT",
                        ),
                    )
                })?;
            if may_hold_formulas(field) {
                texts = formulas.apply(texts, format_args!("column `{}`", field.name()));
            }
            options.encoding.check_encodable(field.name(), &texts, rows_before)?;
            columns.push(texts);
        }
        for row in 0..batch.num_rows() {
            let values = columns.iter().map(|column| column.is_valid(row).then(|| column.value(row)));
            push_record(options, &mut out, values, value_needs_quotes);
        }
        write_text(&out)?;
        out.clear();
        rows_before += batch.num_rows() as u64;
    }
    // If there were no batches, the header is still waiting.
    write_text(&out)
}

/// Whether a reader would trim this name if it had no quotes, or would detect another delimiter or encoding from it.
fn name_needs_quotes(name: &str) -> bool {
    name.trim() != name || name.contains([';', '\t', '|', ',', '\u{feff}']) || name.starts_with("sep=")
}

/// Deals with text that a spreadsheet would compute as a formula, such as `=1+1`.
struct FormulaGuard<'a> {
    options: &'a CsvOptions,
    meter: &'a Meter,
    has_warned: bool,
}

impl FormulaGuard<'_> {
    /// With the option `for_spreadsheet`, this returns `texts` with their formulas made harmless. Without it they stay
    /// as they are, and the first formula gets a note, which names its `location`.
    fn apply(&mut self, texts: StringArray, location: impl Display) -> StringArray {
        let delimiter = self.options.dialect.delimiter;
        if self.has_warned || !texts.iter().flatten().any(|text| has_formula(text, delimiter)) {
            return texts;
        }
        if self.options.for_spreadsheet {
            return texts.iter().map(|text| Some(guarded(text?, delimiter))).collect();
        }
        self.has_warned = true;
        self.meter.note(format!(
            "{location} has text that a spreadsheet would compute as a formula; \
             the target's option `for_spreadsheet` guards it"
        ));
        texts
    }
}

/// Whether a column needs the [`FormulaGuard`]. A negative number starts like a formula too, but a spreadsheet reads
/// it as the number that it is.
fn may_hold_formulas(field: &Field) -> bool {
    use SqlType::{Interval, Json, Text, Time};
    matches!(field.meaning(), None | Some(Text | Json | Interval | Time))
}

/// Rewrites a column's numbers or dates as the options `decimal` and `date_format` ask.
fn apply_notation(
    texts: &StringArray,
    field: &Field,
    notation: &Notation,
) -> Result<StringArray, ConversionError> {
    use SqlType::{Date, Decimal, Double, Numeric, Real, Timestamp, TimestampTz};
    match field.meaning() {
        Some(Real | Double | Decimal(..) | Numeric) if notation.decimal == Some(',') => {
            Ok(texts.iter().map(|text| Some(text?.replace('.', ","))).collect())
        }
        Some(Date | Timestamp | TimestampTz) if notation.date.is_some() => {
            let cause = "the format would lose part of the value";
            Ok(convert_each(texts, cause, |text| notation.write_date(text))?.into_iter().collect())
        }
        _ => Ok(texts.clone()),
    }
}

/// Appends one line to `out`. A value is quoted if it is empty, has a delimiter, a quote or a line break, or if
/// `needs_quotes` says so.
fn push_record<'a>(
    options: &CsvOptions,
    out: &mut String,
    values: impl Iterator<Item = Option<&'a str>>,
    needs_quotes: impl Fn(&str) -> bool,
) {
    let dialect = options.dialect;
    let quote = char::from(dialect.quote);
    let escape = char::from(dialect.escape);
    let is_special =
        |byte: u8| byte == dialect.delimiter || byte == dialect.quote || byte == b'\n' || byte == b'\r';
    for value in values {
        match value {
            None => out.push_str(&options.grid.null),
            Some(text) if text.is_empty() || text.bytes().any(is_special) || needs_quotes(text) => {
                out.push(quote);
                for character in text.chars() {
                    if character == quote || character == escape {
                        out.push(escape);
                    }
                    out.push(character);
                }
                out.push(quote);
            }
            Some(text) => out.push_str(text),
        }
        out.push(char::from(dialect.delimiter));
    }
    // The line break takes the place of the last delimiter.
    out.pop();
    out.push('\n');
}
