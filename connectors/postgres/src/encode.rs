//! Encodes Arrow batches as the rows of a `COPY FROM`.
//!
//! The binary format is used where possible. A row in it is a 16-bit count of fields, and then each field as a 32-bit
//! length and that many bytes, with a length of -1 for NULL. A table with a type that only the server can parse, such
//! as an array, is loaded in the text format.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, StringArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, Schema, Time64MicrosecondType, TimestampMicrosecondType,
};
use chrono::{Datelike, NaiveDate};
use rowferry_core::Result;
use rowferry_core::terms::Term;
use rowferry_data::{ConversionError, special, to_text, uuid};
use rowferry_sql_load::TargetColumn;

use super::{EPOCH_DAYS, EPOCH_MICROS, MICROS_PER_DAY, numeric};

/// How many rows to encode at a time, so that the output stays in the processor's cache while each column is written.
pub(crate) const ROWS: usize = 1024;
const HINT: Term = Term {
    in_job: "correct the value in a map or at the source",
    in_copy: "correct the value at the source",
};
/// The binary form of `jsonb` is this byte, followed by the text.
const JSONB_VERSION: &[u8] = &[1];

/// Whether rows with this schema can be sent to `columns` in the binary format. Text can be, if the binary form of
/// its target type is easily made from it.
pub(crate) fn is_binary(columns: &[TargetColumn], schema: &Schema) -> bool {
    const TEXT_LIKE: [&str; 8] = ["text", "varchar", "bpchar", "name", "enum", "json", "jsonb", "uuid"];
    columns.iter().zip(schema.fields()).all(|(column, field)| {
        field.data_type() != &DataType::Utf8 || TEXT_LIKE.contains(&column.base_type.as_str())
    })
}

/// Writes one column's field into every row of the binary format. Each call handles a whole column, so that there is
/// no dynamic dispatch for single values.
trait ColumnEncoder {
    /// Adds the size of each row's field to that row's length.
    fn add_lengths(&self, lengths: &mut [usize]);
    /// Writes each row's field at that row's position in `out`, and moves the position past it.
    fn write(&self, out: &mut [u8], positions: &mut [usize]);
}

/// A [`ColumnEncoder`] that deals with NULLs and length prefixes, and has two closures for the values themselves.
struct ValueEncoder<'a, L, W> {
    array: &'a dyn Array,
    /// Returns the size of a row's value.
    length: L,
    /// Writes a row's value into a slice of that size.
    write: W,
}

impl<L: Fn(usize) -> usize, W: Fn(usize, &mut [u8])> ColumnEncoder for ValueEncoder<'_, L, W> {
    /// Adds the size of each row's field to that row's length.
    fn add_lengths(&self, lengths: &mut [usize]) {
        let nulls = self.array.nulls();
        for (row, total) in lengths.iter_mut().enumerate() {
            *total += 4 + if nulls.is_some_and(|nulls| nulls.is_null(row)) { 0 } else { (self.length)(row) };
        }
    }

    /// Writes each row's field at that row's position in the output, and moves the position past it.
    fn write(&self, out: &mut [u8], positions: &mut [usize]) {
        let nulls = self.array.nulls();
        for (row, position) in positions.iter_mut().enumerate() {
            let (header, rest) = out[*position..].split_at_mut(4);
            *position += 4;
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                header.copy_from_slice(&(-1i32).to_be_bytes());
            } else {
                let length = (self.length)(row);
                header.copy_from_slice(&i32::try_from(length).unwrap_or(i32::MAX).to_be_bytes());
                (self.write)(row, &mut rest[..length]);
                *position += length;
            }
        }
    }
}

/// Encodes a batch in the binary format, without the stream's header and trailer. `rows_before` is the number of rows
/// in earlier batches, with which an error names its row.
pub(crate) fn binary(batch: &RecordBatch, columns: &[TargetColumn], rows_before: u64) -> Result<Vec<u8>> {
    let mut arrays = Vec::with_capacity(columns.len());
    for (array, column) in batch.columns().iter().zip(columns) {
        let array = text_to_bytes(array, column)
            .map_err(|error| error.at(column.shown_name(), &column.type_name, rows_before, HINT.text()))?;
        arrays.push(array);
    }
    let encoders: Vec<_> =
        arrays.iter().zip(columns).map(|(array, column)| encoder_for(array, column)).collect();

    // The lengths of all rows are worked out first, so that the output can be filled one column at a time.
    let field_count = i16::try_from(columns.len()).unwrap_or(i16::MAX).to_be_bytes();
    let mut row_lengths = vec![field_count.len(); batch.num_rows()];
    for encoder in &encoders {
        encoder.add_lengths(&mut row_lengths);
    }
    let mut out = vec![0; row_lengths.iter().sum()];
    let mut positions = Vec::with_capacity(row_lengths.len());
    let mut row_start = 0;
    for length in row_lengths {
        let first_field = row_start + field_count.len();
        out[row_start..first_field].copy_from_slice(&field_count);
        positions.push(first_field);
        row_start += length;
    }
    for encoder in &encoders {
        encoder.write(&mut out, &mut positions);
    }
    Ok(out)
}

/// Turns a column of text into the bytes to send, and returns any other column as it is. This is the only part of the
/// binary encoding that can fail.
fn text_to_bytes(array: &ArrayRef, column: &TargetColumn) -> Result<ArrayRef, ConversionError> {
    let Some(texts) = array.as_string_opt::<i32>() else { return Ok(Arc::clone(array)) };
    if column.base_type != "uuid" {
        return Ok(Arc::new(BinaryArray::from(texts.clone())));
    }
    let mut uuids = Vec::with_capacity(texts.len());
    for (row, text) in texts.iter().enumerate() {
        uuids.push(match text {
            Some(text) => {
                Some(uuid(text).ok_or_else(|| ConversionError::new(row, "the value is not a UUID"))?)
            }
            None => None,
        });
    }
    Ok(Arc::new(uuids.into_iter().collect::<BinaryArray>()))
}

/// Chooses the encoder for an array that has passed through [`text_to_bytes`].
fn encoder_for<'a>(array: &'a ArrayRef, column: &TargetColumn) -> Box<dyn ColumnEncoder + 'a> {
    match array.data_type() {
        DataType::Int16 => fixed_width::<Int16Type, _>(array, i16::to_be_bytes),
        DataType::Int32 => fixed_width::<Int32Type, _>(array, i32::to_be_bytes),
        DataType::Int64 => fixed_width::<Int64Type, _>(array, i64::to_be_bytes),
        DataType::Float32 => fixed_width::<Float32Type, _>(array, f32::to_be_bytes),
        DataType::Float64 => fixed_width::<Float64Type, _>(array, f64::to_be_bytes),
        DataType::Date32 => {
            fixed_width::<Date32Type, _>(array, |days| days.wrapping_sub(EPOCH_DAYS).to_be_bytes())
        }
        DataType::Time64(_) => fixed_width::<Time64MicrosecondType, _>(array, i64::to_be_bytes),
        DataType::Timestamp(..) => fixed_width::<TimestampMicrosecondType, _>(array, |micros| {
            micros.wrapping_sub(EPOCH_MICROS).to_be_bytes()
        }),
        DataType::Boolean => {
            let values = array.as_boolean();
            Box::new(ValueEncoder {
                array,
                length: |_| 1,
                write: |row, out: &mut [u8]| out[0] = values.value(row).into(),
            })
        }
        DataType::Decimal128(precision, scale) => {
            let values = array.as_primitive::<Decimal128Type>().values();
            let largest = values.iter().map(|value| value.unsigned_abs()).max().unwrap_or(0);
            let encoder = numeric::Encoder::new(largest, scale.unsigned_abs());
            let nan = special::not_a_number(*precision);
            let write = move |row: usize, out: &mut [u8]| match values[row] {
                value if value == nan => out.copy_from_slice(numeric::NAN),
                value => encoder.encode(value, out),
            };
            let length =
                move |row: usize| if values[row] == nan { numeric::NAN.len() } else { encoder.width() };
            Box::new(ValueEncoder { array, length, write })
        }
        _ => {
            let values = array.as_binary::<i32>();
            let prefix = if column.base_type == "jsonb" { JSONB_VERSION } else { &[] };
            let write = move |row: usize, out: &mut [u8]| {
                if let Some(version) = prefix.first() {
                    out[0] = *version;
                }
                out[prefix.len()..].copy_from_slice(values.value(row));
            };
            Box::new(ValueEncoder { array, length: move |row| prefix.len() + values.value(row).len(), write })
        }
    }
}

/// Makes the encoder for a type whose every value is the `N` bytes that `bytes` returns.
fn fixed_width<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a ArrayRef,
    bytes: impl Fn(T::Native) -> [u8; N] + 'a,
) -> Box<dyn ColumnEncoder + 'a> {
    let values = array.as_primitive::<T>().values();
    Box::new(ValueEncoder {
        array,
        length: |_| N,
        write: move |row: usize, out: &mut [u8]| out.copy_from_slice(&bytes(values[row])),
    })
}

/// Encodes a batch in the text format, which has a line for each row, tabs between the fields, and `\N` for NULL.
pub(crate) fn text(batch: &RecordBatch, columns: &[TargetColumn], rows_before: u64) -> Result<Vec<u8>> {
    let mut texts = Vec::with_capacity(columns.len());
    for (array, column) in batch.columns().iter().zip(columns) {
        let text = format_column(array)
            .map_err(|error| error.at(column.shown_name(), &column.type_name, rows_before, HINT.text()))?;
        texts.push(text);
    }
    let mut out = Vec::new();
    for row in 0..batch.num_rows() {
        for column in &texts {
            if column.is_valid(row) {
                escape(column.value(row), &mut out);
            } else {
                out.extend_from_slice(b"\\N");
            }
            out.push(b'\t');
        }
        // The line break takes the place of the last tab.
        out.pop();
        out.push(b'\n');
    }
    Ok(out)
}

/// Appends a value, with a backslash escape for each character that has a meaning in the text format.
fn escape(value: &str, out: &mut Vec<u8>) {
    for byte in value.bytes() {
        match byte {
            b'\\' => out.extend_from_slice(b"\\\\"),
            b'\t' => out.extend_from_slice(b"\\t"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            other => out.push(other),
        }
    }
}

/// Formats a column as the server itself would, including special values such as `infinity` and NaN.
fn format_column(array: &ArrayRef) -> Result<StringArray, ConversionError> {
    let date = |days: i32| match days.wrapping_sub(EPOCH_DAYS) {
        i32::MAX => "infinity".into(),
        i32::MIN => "-infinity".into(),
        days => format_date(days.into(), ""),
    };
    // The session is in the database's own time zone, so a time in UTC must say that it is.
    let offset = if matches!(array.data_type(), DataType::Timestamp(_, Some(_))) { "+00" } else { "" };
    let timestamp = |micros: i64| match micros.wrapping_sub(EPOCH_MICROS) {
        i64::MAX => "infinity".into(),
        i64::MIN => "-infinity".into(),
        micros => {
            let time = special::clock(micros.rem_euclid(MICROS_PER_DAY));
            format_date(micros.div_euclid(MICROS_PER_DAY), &format!("{time}{offset}"))
        }
    };
    Ok(match array.data_type() {
        DataType::Date32 => array.as_primitive::<Date32Type>().iter().map(|days| days.map(date)).collect(),
        DataType::Timestamp(..) => {
            array.as_primitive::<TimestampMicrosecondType>().iter().map(|at| at.map(timestamp)).collect()
        }
        // The check fails for a column with a special value, such as a decimal NaN, which only `show` can format.
        _ if special::check(array).is_err() => {
            (0..array.len()).map(|row| rowferry_data::show(array, row)).collect()
        }
        _ => to_text(array)?,
    })
}

/// Formats the date that is `days` after the start of 2000, followed by `time`.
///
/// PostgreSQL's years go beyond chrono's, so the date is moved into chrono's range by whole cycles of 400 years, after
/// which the calendar repeats. PostgreSQL has no year zero, and writes 1 BC for it.
fn format_date(days: i64, time: &str) -> String {
    const DAYS_IN_400_YEARS: i64 = 146_097;
    let day = i32::try_from(days.rem_euclid(DAYS_IN_400_YEARS))
        .ok()
        .and_then(|day| NaiveDate::from_epoch_days(day + EPOCH_DAYS));
    let day = day.unwrap_or_default();
    let year = i64::from(day.year()) + days.div_euclid(DAYS_IN_400_YEARS) * 400;
    let era = if year > 0 { "" } else { " BC" };
    let year = if year > 0 { year } else { 1 - year };
    format!("{year:04}-{:02}-{:02} {time}{era}", day.month(), day.day())
}
