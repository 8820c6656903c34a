//! Text columns to a file that reads back the same.

use arrow::array::{Array, AsArray, StringArray};
use arrow::datatypes::{Field, Schema};
use rowferry_types::{Misfit, Notation, Result, SqlType, Tags};

use super::Csv;
use crate::files::Batches;

pub(super) fn write(
    csv: &Csv,
    schema: &Schema,
    batches: Batches<'_>,
    put: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    let (mut out, mut before) = (String::new(), 0);
    if csv.layout.header {
        let names = schema.fields().iter().map(|field| Some(field.name().as_str()));
        csv.text.check("the header", names.clone(), 0)?;
        // Unquoted, a reader would trim it, or take it for a file with another delimiter.
        record(csv, &mut out, names, |name| {
            name.trim() != name
                || name.contains([';', '\t', '|', ',', '\u{feff}'])
                || name.starts_with("sep=")
        });
    }
    for batch in batches {
        let batch = batch?;
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(schema.fields()) {
            let texts = in_notation(column.as_string(), field, &csv.layout.notation).map_err(|misfit| {
                misfit.at(field.name(), "date", before, "change the option `date_format`")
            })?;
            csv.text.check(field.name(), &texts, before)?;
            columns.push(texts);
        }
        for row in 0..batch.num_rows() {
            let values = columns.iter().map(|column| column.is_valid(row).then(|| column.value(row)));
            record(csv, &mut out, values, |value| value == csv.layout.null || value.trim().is_empty());
        }
        put(&out)?;
        out.clear();
        before += batch.num_rows() as u64;
    }
    put(&out)
}

fn in_notation(texts: &StringArray, field: &Field, notation: &Notation) -> Result<StringArray, Misfit> {
    use SqlType::{Date, Decimal, Double, Numeric, Real, Timestamp, TimestampTz};
    match field.meaning() {
        Some(Real | Double | Decimal(..) | Numeric) if notation.decimal == Some(',') => {
            Ok(texts.iter().map(|text| Some(text?.replace('.', ","))).collect())
        }
        Some(Date | Timestamp | TimestampTz) if notation.date.is_some() => {
            let spell = |(row, text): (usize, Option<&str>)| {
                text.map(|text| {
                    notation
                        .write_date(text)
                        .ok_or_else(|| Misfit::new(row, "the format would lose part of the value"))
                })
                .transpose()
            };
            texts.iter().enumerate().map(spell).collect()
        }
        _ => Ok(texts.clone()),
    }
}

fn record<'a>(
    csv: &Csv,
    out: &mut String,
    values: impl Iterator<Item = Option<&'a str>>,
    also_quote: impl Fn(&str) -> bool,
) {
    let marks = csv.marks;
    let [delimiter, quote, escape] = [marks.delimiter, marks.quote, marks.escape].map(char::from);
    let is_special =
        |byte: u8| byte == marks.delimiter || byte == marks.quote || byte == b'\n' || byte == b'\r';
    for value in values {
        match value {
            None => out.push_str(&csv.layout.null),
            Some(text) if text.is_empty() || text.bytes().any(is_special) || also_quote(text) => {
                out.push(quote);
                for character in text.chars() {
                    out.extend((character == quote || character == escape).then_some(escape));
                    out.push(character);
                }
                out.push(quote);
            }
            Some(text) => out.push_str(text),
        }
        out.push(delimiter);
    }
    out.pop();
    out.push('\n');
}
