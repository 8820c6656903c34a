//! Encodes Arrow batches as the parameters of a prepared INSERT with many rows.
//!
//! A *special value* is a number that rowferry reserves for what an Arrow type cannot express, such as the date
//! 0000-00-00.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType, UInt64Type,
};
use chrono::{Datelike, NaiveDate};
use mysql_async::Value;
use rowferry_core::Result;
use rowferry_data::special::{InvalidDate, MICROS_PER_DAY};
use rowferry_data::{ConversionError, batch_bytes, to_text};
use rowferry_sql_load::TargetColumn;

/// The protocol counts a statement's parameters in 16 bits.
const MAX_PARAMETERS: usize = u16::MAX as usize;
const MAX_ROWS: usize = 1024;
/// This is well under the smallest usual `max_allowed_packet`.
const MAX_BYTES: usize = 1 << 20;

/// Splits a batch into the chunks that one INSERT each can take. The number of rows in a chunk is always a power of
/// two, so that few different statements have to be prepared.
pub(crate) fn chunks(batch: &RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let max_rows = (MAX_PARAMETERS / batch.num_columns().max(1)).clamp(1, MAX_ROWS);
    let mut start = 0;
    std::iter::from_fn(move || {
        let remaining = batch.num_rows() - start;
        if remaining == 0 {
            return None;
        }
        let mut rows = 1 << remaining.min(max_rows).ilog2();
        while rows > 1 && batch_bytes(&batch.slice(start, rows)) > MAX_BYTES {
            rows /= 2;
        }
        let chunk = batch.slice(start, rows);
        start += rows;
        Some(chunk)
    })
}

/// Returns the parameters for a chunk, row after row. `rows_before` is the number of rows in earlier chunks, with which
/// an error names its row.
pub(crate) fn values(batch: &RecordBatch, columns: &[TargetColumn], rows_before: u64) -> Result<Vec<Value>> {
    let width = batch.num_columns();
    let mut values = vec![Value::NULL; width * batch.num_rows()];
    for (index, (array, column)) in batch.columns().iter().zip(columns).enumerate() {
        let cells = values.iter_mut().skip(index).step_by(width);
        fill_column(cells, array).map_err(|error| {
            error.at(column.shown_name(), &column.type_name, rows_before, "correct the value")
        })?;
    }
    Ok(values)
}

/// Writes the values of one column into `cells`, which are that column's parameters in each row.
fn fill_column<'a>(
    cells: impl Iterator<Item = &'a mut Value>,
    array: &ArrayRef,
) -> Result<(), ConversionError> {
    let bytes = |bytes: &[u8]| Some(Value::Bytes(bytes.to_vec()));
    match array.data_type() {
        DataType::Int64 => fill_primitive::<Int64Type>(cells, array, |value| Some(Value::Int(value))),
        DataType::UInt64 => fill_primitive::<UInt64Type>(cells, array, |value| Some(Value::UInt(value))),
        DataType::Float32 => fill_primitive::<Float32Type>(cells, array, |value| Some(Value::Float(value))),
        DataType::Float64 => fill_primitive::<Float64Type>(cells, array, |value| Some(Value::Double(value))),
        DataType::Date32 => fill_primitive::<Date32Type>(cells, array, date_value),
        DataType::Timestamp(..) => fill_primitive::<TimestampMicrosecondType>(cells, array, timestamp_value),
        DataType::Time64(_) => fill_primitive::<Time64MicrosecondType>(cells, array, time_value),
        DataType::Binary => fill_cells(cells, array.as_binary::<i32>().iter(), bytes),
        _ => fill_cells(cells, to_text(array)?.iter(), |text| bytes(text.as_bytes())),
    }
}

/// Does what [`fill_cells`] does, for an array of numbers, dates or times.
fn fill_primitive<'a, T: ArrowPrimitiveType>(
    cells: impl Iterator<Item = &'a mut Value>,
    array: &dyn Array,
    to_value: impl Fn(T::Native) -> Option<Value>,
) -> Result<(), ConversionError> {
    fill_cells(cells, array.as_primitive::<T>().iter(), to_value)
}

/// Converts each input into its cell, which stays NULL for a NULL. `to_value` returns `None` for an input that the
/// protocol cannot carry.
fn fill_cells<'a, T>(
    cells: impl Iterator<Item = &'a mut Value>,
    inputs: impl Iterator<Item = Option<T>>,
    to_value: impl Fn(T) -> Option<Value>,
) -> Result<(), ConversionError> {
    for (row, (cell, input)) in cells.zip(inputs).enumerate() {
        if let Some(input) = input {
            *cell = to_value(input)
                .ok_or_else(|| ConversionError::new(row, "the value is out of the type's range"))?;
        }
    }
    Ok(())
}

/// Converts days since 1970, or the special value for a date that no calendar has, such as 0000-00-00.
fn date_value(days: i32) -> Option<Value> {
    let date = InvalidDate::from_days(days).or_else(|| calendar_date(days.into()))?;
    date_and_time_value(date, 0)
}

/// Converts microseconds since 1970, or the special value for a time on a date that no calendar has.
fn timestamp_value(micros: i64) -> Option<Value> {
    match InvalidDate::from_micros(micros) {
        Some((date, time)) => date_and_time_value(date, time),
        None => date_and_time_value(
            calendar_date(micros.div_euclid(MICROS_PER_DAY))?,
            micros.rem_euclid(MICROS_PER_DAY),
        ),
    }
}

/// Converts a TIME, which in MySQL may be negative or longer than a day.
fn time_value(micros: i64) -> Option<Value> {
    let magnitude = micros.checked_abs()?;
    let days = (magnitude / MICROS_PER_DAY).try_into().ok()?;
    let TimeOfDay { hour, minute, second, fraction } = TimeOfDay::from_micros(magnitude % MICROS_PER_DAY)?;
    Some(Value::Time(micros < 0, days, hour, minute, second, fraction))
}

fn date_and_time_value(
    InvalidDate { year, month, day }: InvalidDate,
    micros_since_midnight: i64,
) -> Option<Value> {
    let TimeOfDay { hour, minute, second, fraction } = TimeOfDay::from_micros(micros_since_midnight)?;
    Some(Value::Date(year, month, day, hour, minute, second, fraction))
}

/// Returns the year, month and day of a real date. [`InvalidDate`] serves here only to hold those three numbers.
fn calendar_date(days_since_1970: i64) -> Option<InvalidDate> {
    let date = NaiveDate::from_epoch_days(days_since_1970.try_into().ok()?)?;
    Some(InvalidDate {
        year: date.year().try_into().ok()?,
        month: date.month().try_into().ok()?,
        day: date.day().try_into().ok()?,
    })
}

struct TimeOfDay {
    hour: u8,
    minute: u8,
    second: u8,
    /// The microseconds within the second.
    fraction: u32,
}

impl TimeOfDay {
    fn from_micros(micros: i64) -> Option<Self> {
        let seconds = micros / 1_000_000;
        Some(Self {
            hour: (seconds / 3600 % 24).try_into().ok()?,
            minute: (seconds / 60 % 60).try_into().ok()?,
            second: (seconds % 60).try_into().ok()?,
            fraction: (micros % 1_000_000).try_into().ok()?,
        })
    }
}
