//! Text columns to a file that reads back the same.

use std::fs::File;
use std::io::Write;

use arrow::array::{Array, AsArray};
use arrow::datatypes::Schema;
use rowferry_types::Result;

use super::Csv;
use crate::files::{Batches, unwritable};

pub(super) fn write(csv: &Csv, mut file: File, schema: &Schema, batches: Batches<'_>) -> Result<()> {
    let mut out = Vec::new();
    if csv.header {
        record(csv, &mut out, schema.fields().iter().map(|field| Some(field.name().as_str())), |name| {
            // Unquoted, the reader would trim it, or take it for a file with another delimiter.
            name.trim() != name || name.contains([';', '\t', '|', ',', '\u{feff}'])
        });
    }
    for batch in batches {
        let batch = batch?;
        let columns: Vec<_> = batch.columns().iter().map(|column| column.as_string::<i32>()).collect();
        for row in 0..batch.num_rows() {
            let values = columns.iter().map(|column| column.is_valid(row).then(|| column.value(row)));
            record(csv, &mut out, values, |value| value == csv.null);
        }
        file.write_all(&out).map_err(unwritable)?;
        out.clear();
    }
    file.write_all(&out).map_err(unwritable)
}

fn record<'a>(
    csv: &Csv,
    out: &mut Vec<u8>,
    values: impl Iterator<Item = Option<&'a str>>,
    also_quote: impl Fn(&str) -> bool,
) {
    let is_special = |byte: u8| byte == csv.delimiter || byte == csv.quote || byte == b'\n' || byte == b'\r';
    for value in values {
        match value {
            None => out.extend_from_slice(csv.null.as_bytes()),
            Some(text) if text.is_empty() || text.bytes().any(is_special) || also_quote(text) => {
                out.push(csv.quote);
                for byte in text.bytes() {
                    if byte == csv.quote || byte == csv.escape {
                        out.push(csv.escape);
                    }
                    out.push(byte);
                }
                out.push(csv.quote);
            }
            Some(text) => out.extend_from_slice(text.as_bytes()),
        }
        out.push(csv.delimiter);
    }
    out.pop();
    out.push(b'\n');
}
