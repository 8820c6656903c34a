//! Arrow into a COPY stream: binary, or text for a table with a type that only the server can parse.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, StringArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, Time64MicrosecondType, TimestampMicrosecondType,
};
use rowferry_types::{Misfit, Result, to_text};

use super::{EPOCH_DAYS, EPOCH_MICROS, numeric};
use crate::TargetColumn;

/// Rows to encode at a time, so that the output stays in the processor's cache while each column is written.
pub(super) const ROWS: usize = 1024;
const FIX: &str = "correct the value in a map or at the source";
const JSONB_VERSION: &[u8] = &[1];

/// Whether values of `data_type` have a binary form for this column.
pub(super) fn has_binary_form(column: &TargetColumn, data_type: &DataType) -> bool {
    const TEXT_LIKE: [&str; 8] = ["text", "varchar", "bpchar", "name", "enum", "json", "jsonb", "uuid"];
    data_type != &DataType::Utf8 || TEXT_LIKE.contains(&column.base_type.as_str())
}

/// One column's share of each row: how long its value is, and how to write it.
trait Cells {
    fn add_lengths(&self, lengths: &mut [usize]);
    /// Writes each row's field at that row's position, and moves the position past it.
    fn write(&self, out: &mut [u8], positions: &mut [usize]);
}

struct Column<'a, L, W> {
    array: &'a dyn Array,
    length: L,
    write: W,
}

impl<L: Fn(usize) -> usize, W: Fn(usize, &mut [u8])> Cells for Column<'_, L, W> {
    fn add_lengths(&self, lengths: &mut [usize]) {
        let nulls = self.array.nulls();
        for (row, total) in lengths.iter_mut().enumerate() {
            *total += 4 + if nulls.is_some_and(|nulls| nulls.is_null(row)) { 0 } else { (self.length)(row) };
        }
    }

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

pub(super) fn binary(batch: &RecordBatch, columns: &[TargetColumn], rows_before: u64) -> Result<Vec<u8>> {
    let prepare = |(array, column): (&ArrayRef, &TargetColumn)| {
        prepared(array, column).map_err(|misfit| misfit.at(&column.name, &column.type_name, rows_before, FIX))
    };
    let arrays = batch.columns().iter().zip(columns).map(prepare).collect::<Result<Vec<_>>>()?;
    let cells: Vec<_> = arrays.iter().zip(columns).map(|(array, column)| cells(array, column)).collect();

    let mut positions = vec![2; batch.num_rows()];
    cells.iter().for_each(|column| column.add_lengths(&mut positions));
    let mut out = vec![0; positions.iter().sum()];
    let (count, mut start) = (i16::try_from(columns.len()).unwrap_or(i16::MAX).to_be_bytes(), 0);
    for position in &mut positions {
        out[start..start + 2].copy_from_slice(&count);
        (*position, start) = (start + 2, start + *position);
    }
    cells.iter().for_each(|column| column.write(&mut out, &mut positions));
    Ok(out)
}

/// Does the part of a column's encoding that can fail, and leaves text as plain bytes.
fn prepared(array: &ArrayRef, column: &TargetColumn) -> Result<ArrayRef, Misfit> {
    // Anything earlier would wrap around, or land on the value that stands for minus infinity.
    let too_early = match array.data_type() {
        DataType::Date32 => array
            .as_primitive::<Date32Type>()
            .iter()
            .position(|v| v.is_some_and(|v| v <= i32::MIN + EPOCH_DAYS)),
        DataType::Timestamp(..) => array
            .as_primitive::<TimestampMicrosecondType>()
            .iter()
            .position(|v| v.is_some_and(|v| v <= i64::MIN + EPOCH_MICROS)),
        DataType::Utf8 if column.base_type == "uuid" => {
            return Ok(std::sync::Arc::new(uuids(array.as_string())?));
        }
        DataType::Utf8 => {
            return Ok(std::sync::Arc::new(BinaryArray::from(array.as_string::<i32>().clone())));
        }
        _ => None,
    };
    too_early.map_or_else(|| Ok(array.clone()), |row| Err(Misfit::new(row, "the date is out of range")))
}

fn uuids(text: &StringArray) -> Result<BinaryArray, Misfit> {
    let parse = |text: &str| {
        let mut digits = text.trim_matches(['{', '}']).chars().filter(|c| *c != '-');
        let value = (0..32)
            .try_fold(0u128, |value, _| Some(value << 4 | u128::from(digits.next()?.to_digit(16)?)))?;
        digits.next().is_none().then_some(value.to_be_bytes())
    };
    let cell = |(row, text): (usize, Option<&str>)| {
        text.map(|text| parse(text).ok_or_else(|| Misfit::new(row, "the value is not a UUID"))).transpose()
    };
    Ok(text.iter().enumerate().map(cell).collect::<Result<Vec<_>, _>>()?.into_iter().collect())
}

fn cells<'a>(array: &'a ArrayRef, column: &TargetColumn) -> Box<dyn Cells + 'a> {
    match array.data_type() {
        DataType::Int16 => fixed::<Int16Type, _>(array, i16::to_be_bytes),
        DataType::Int32 => fixed::<Int32Type, _>(array, i32::to_be_bytes),
        DataType::Int64 => fixed::<Int64Type, _>(array, i64::to_be_bytes),
        DataType::Float32 => fixed::<Float32Type, _>(array, f32::to_be_bytes),
        DataType::Float64 => fixed::<Float64Type, _>(array, f64::to_be_bytes),
        DataType::Date32 => fixed::<Date32Type, _>(array, |days| (days - EPOCH_DAYS).to_be_bytes()),
        DataType::Time64(_) => fixed::<Time64MicrosecondType, _>(array, i64::to_be_bytes),
        DataType::Timestamp(..) => {
            fixed::<TimestampMicrosecondType, _>(array, |micros| (micros - EPOCH_MICROS).to_be_bytes())
        }
        DataType::Boolean => {
            let values = array.as_boolean();
            Box::new(Column {
                array,
                length: |_| 1,
                write: |row, out: &mut [u8]| out[0] = values.value(row).into(),
            })
        }
        DataType::Decimal128(_, scale) => {
            let values = array.as_primitive::<Decimal128Type>().values();
            let largest = values.iter().map(|value| value.unsigned_abs()).max().unwrap_or(0);
            let encoder = numeric::Encoder::new(largest, scale.unsigned_abs());
            let write = move |row: usize, out: &mut [u8]| encoder.encode(values[row], out);
            Box::new(Column { array, length: move |_| encoder.width(), write })
        }
        _ => {
            let (values, prefix) =
                (array.as_binary::<i32>(), if column.base_type == "jsonb" { JSONB_VERSION } else { &[] });
            let write = move |row: usize, out: &mut [u8]| {
                if let Some(version) = prefix.first() {
                    out[0] = *version;
                }
                out[prefix.len()..].copy_from_slice(values.value(row));
            };
            Box::new(Column { array, length: move |row| prefix.len() + values.value(row).len(), write })
        }
    }
}

fn fixed<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a ArrayRef,
    bytes: impl Fn(T::Native) -> [u8; N] + 'a,
) -> Box<dyn Cells + 'a> {
    let values = array.as_primitive::<T>().values();
    Box::new(Column {
        array,
        length: |_| N,
        write: move |row: usize, out: &mut [u8]| out.copy_from_slice(&bytes(values[row])),
    })
}

pub(super) fn text(batch: &RecordBatch, columns: &[TargetColumn], rows_before: u64) -> Result<Vec<u8>> {
    let spell = |(array, column): (&ArrayRef, &TargetColumn)| {
        let text =
            to_text(array).map_err(|misfit| misfit.at(&column.name, &column.type_name, rows_before, FIX))?;
        Ok((text, matches!(array.data_type(), DataType::Date32 | DataType::Timestamp(..))))
    };
    let texts = batch.columns().iter().zip(columns).map(spell).collect::<Result<Vec<_>>>()?;
    let mut out = Vec::new();
    for row in 0..batch.num_rows() {
        for (column, is_date) in &texts {
            match column.is_valid(row).then(|| column.value(row)) {
                None => out.extend_from_slice(b"\\N"),
                Some(date) if *is_date => out.extend_from_slice(with_era(date).as_bytes()),
                Some(value) => escape(value, &mut out),
            }
            out.push(b'\t');
        }
        out.pop();
        out.push(b'\n');
    }
    Ok(out)
}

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

/// ISO 8601 counts years through zero and gives them a sign; PostgreSQL writes BC.
fn with_era(date: &str) -> Cow<'_, str> {
    let unsigned = date.trim_start_matches(['+', '-']);
    match unsigned.split_once('-').map(|(year, rest)| (year.parse::<u32>(), rest)) {
        Some((Ok(year), rest)) if year == 0 || date.starts_with('-') => {
            format!("{:04}-{rest} BC", year + 1).into()
        }
        _ => unsigned.into(),
    }
}
