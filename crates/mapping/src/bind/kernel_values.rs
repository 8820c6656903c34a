//! Reads single values out of Arrow columns, and collects results into a column again. This serves the kernels
//! that work row by row, which are functions that rowferry computes itself.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryArray, BooleanArray, Date32Array, Decimal256Array, Float32Array, Float64Array,
    Int64Array, IntervalMonthDayNanoArray, ListBuilder, StringArray, StringBuilder,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType, Time64NanosecondType,
    TimeUnit, TimestampMicrosecondType, TimestampNanosecondType, i256,
};
use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime};
use rowferry_core::Result;

use crate::error::{arrow_fault, bad_value, out_of_range};

/// PostgreSQL's calendar starts late in this year, which is 4714 BC.
pub(super) const FIRST_YEAR: i32 = -4713;

/// Applies Arrow's cast. It rounds decimals half away from zero, drops the fraction for an integer, and fails on
/// overflow.
pub(crate) fn arrow_cast(column: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() }).map_err(arrow_fault)
}

/// One row of a kernel's arguments, none of which is NULL. Each method reads the argument at an index, and panics if
/// that has another type. Whoever builds the kernel's call must therefore convert each argument to the type that the
/// kernel reads.
#[derive(Clone, Copy)]
pub(crate) struct KernelRow<'a> {
    pub columns: &'a [ArrayRef],
    pub index: usize,
}

impl<'a> KernelRow<'a> {
    pub(crate) fn text(self, argument: usize) -> &'a str {
        self.columns[argument].as_string::<i32>().value(self.index)
    }

    pub(crate) fn bytes(self, argument: usize) -> &'a [u8] {
        self.columns[argument].as_binary::<i32>().value(self.index)
    }

    pub(crate) fn integer(self, argument: usize) -> i64 {
        let column = &self.columns[argument];
        match column.data_type() {
            DataType::Int16 => column.as_primitive::<Int16Type>().value(self.index).into(),
            DataType::Int32 => column.as_primitive::<Int32Type>().value(self.index).into(),
            _ => column.as_primitive::<Int64Type>().value(self.index),
        }
    }

    pub(crate) fn float(self, argument: usize) -> f64 {
        let column = &self.columns[argument];
        match column.data_type() {
            DataType::Float32 => column.as_primitive::<Float32Type>().value(self.index).into(),
            _ => column.as_primitive::<Float64Type>().value(self.index),
        }
    }

    /// Reads a decimal or an integer.
    pub(crate) fn decimal(self, argument: usize) -> BigDecimal {
        let column = &self.columns[argument];
        match column.data_type() {
            DataType::Decimal128(_, scale) => BigDecimal::new(
                column.as_primitive::<Decimal128Type>().value(self.index).into(),
                (*scale).into(),
            ),
            DataType::Decimal256(_, scale) => {
                let bytes = column.as_primitive::<Decimal256Type>().value(self.index).to_le_bytes();
                BigDecimal::new(BigInt::from_signed_bytes_le(&bytes), (*scale).into())
            }
            _ => self.integer(argument).into(),
        }
    }

    pub(crate) fn interval(self, argument: usize) -> IntervalMonthDayNano {
        self.columns[argument].as_primitive::<IntervalMonthDayNanoType>().value(self.index)
    }

    /// Reads a date as its midnight, a timestamp, a `timestamptz` in UTC, or a time of day on the first day of
    /// 1970.
    pub(crate) fn moment(self, argument: usize) -> Result<NaiveDateTime> {
        let column = &self.columns[argument];
        let instant = match column.data_type() {
            DataType::Date32 => {
                let days = column.as_primitive::<Date32Type>().value(self.index);
                DateTime::from_timestamp(i64::from(days) * 86_400, 0)
            }
            DataType::Timestamp(TimeUnit::Nanosecond, _) => Some(DateTime::from_timestamp_nanos(
                column.as_primitive::<TimestampNanosecondType>().value(self.index),
            )),
            DataType::Time64(TimeUnit::Nanosecond) => Some(DateTime::from_timestamp_nanos(
                column.as_primitive::<Time64NanosecondType>().value(self.index),
            )),
            DataType::Time64(_) => DateTime::from_timestamp_micros(
                column.as_primitive::<Time64MicrosecondType>().value(self.index),
            ),
            _ => DateTime::from_timestamp_micros(
                column.as_primitive::<TimestampMicrosecondType>().value(self.index),
            ),
        };
        Ok(instant.ok_or_else(out_of_range)?.naive_utc())
    }
}

/// A type in which a kernel can give its result for one row.
pub(crate) trait KernelValue: Sized {
    /// Returns the memory that the value takes beyond its fixed size.
    fn heap_bytes(&self) -> usize {
        0
    }

    /// Builds a column of the type `to`, and fails if a value does not fit that.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef>;
}

fn cast_column(column: impl arrow::array::Array + 'static, to: &DataType) -> Result<ArrayRef> {
    arrow_cast(&(Arc::new(column) as ArrayRef), to)
}

/// Converts each value that is not NULL, and stops at the first error.
fn try_map_values<A, B>(values: Vec<Option<A>>, convert: impl Fn(A) -> Result<B>) -> Result<Vec<Option<B>>> {
    values.into_iter().map(|value| value.map(&convert).transpose()).collect()
}

impl KernelValue for bool {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        cast_column(BooleanArray::from(values), to)
    }
}

impl KernelValue for i64 {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        cast_column(Int64Array::from(values), to)
    }
}

impl KernelValue for String {
    /// The memory that the value takes beyond its fixed size.
    fn heap_bytes(&self) -> usize {
        self.len()
    }

    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        cast_column(StringArray::from(values), to)
    }
}

impl KernelValue for Vec<u8> {
    /// The memory that the value takes beyond its fixed size.
    fn heap_bytes(&self) -> usize {
        self.len()
    }

    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        cast_column(values.into_iter().collect::<BinaryArray>(), to)
    }
}

impl KernelValue for IntervalMonthDayNano {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        cast_column(IntervalMonthDayNanoArray::from(values), to)
    }
}

impl KernelValue for f64 {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        // Arrow sorts a NaN with its sign bit below all numbers. PostgreSQL sorts every NaN above them.
        let unsign_nan = |value: f64| if value.is_nan() { f64::NAN } else { value };
        if *to == DataType::Float64 {
            return Ok(Arc::new(
                values.into_iter().map(|value| value.map(unsign_nan)).collect::<Float64Array>(),
            ));
        }
        let to_real = |value: f64| {
            let real = unsign_nan(value).to_f32().ok_or_else(out_of_range)?;
            // As in PostgreSQL, a value must not overflow to infinity or underflow to zero.
            let is_lost = real.is_infinite() != value.is_infinite() || (real == 0.0) != (value == 0.0);
            if is_lost { Err(out_of_range()) } else { Ok(real) }
        };
        Ok(Arc::new(Float32Array::from(try_map_values(values, to_real)?)))
    }
}

impl KernelValue for BigDecimal {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        let (precision, scale) = match *to {
            DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
                (precision, scale)
            }
            // Any other type is an integer, which the last cast checks for overflow.
            _ => (19, 0),
        };
        let to_scaled_integer = |number: BigDecimal| {
            let kept = number.with_scale(scale.into());
            if kept != number {
                return Err(bad_value(
                    "a number has more than 38 digits after the point",
                    "cast it to `numeric(p,s)`",
                ));
            }
            let (digits, _) = kept.into_bigint_and_exponent();
            match digits.to_i128() {
                Some(small) => Ok(i256::from_i128(small)),
                None => i256::from_string(&digits.to_string()).ok_or_else(out_of_range),
            }
        };
        let column = Decimal256Array::from(try_map_values(values, to_scaled_integer)?);
        let column = column.with_precision_and_scale(precision, scale).map_err(arrow_fault)?;
        column.validate_decimal_precision(precision).map_err(|_| out_of_range())?;
        cast_column(column, to)
    }
}

impl KernelValue for NaiveDateTime {
    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, to: &DataType) -> Result<ArrayRef> {
        if values.iter().flatten().any(|moment| moment.year() <= FIRST_YEAR) {
            return Err(out_of_range());
        }
        if *to == DataType::Date32 {
            let days = values.into_iter().map(|value| Some(value?.date().to_epoch_days()));
            return Ok(Arc::new(days.collect::<Date32Array>()));
        }
        let to_ticks = |moment: NaiveDateTime| {
            let instant = match to {
                DataType::Time64(_) => NaiveDate::default().and_time(moment.time()).and_utc(),
                _ => moment.and_utc(),
            };
            match to {
                DataType::Timestamp(TimeUnit::Nanosecond, _) | DataType::Time64(TimeUnit::Nanosecond) => {
                    instant.timestamp_nanos_opt().ok_or_else(out_of_range)
                }
                _ => Ok(instant.timestamp_micros()),
            }
        };
        cast_column(Int64Array::from(try_map_values(values, to_ticks)?), to)
    }
}

impl KernelValue for Vec<Option<String>> {
    /// The memory that the value takes beyond its fixed size.
    fn heap_bytes(&self) -> usize {
        self.iter().flatten().map(String::len).sum()
    }

    /// Builds an Arrow column of the requested type from values of this kind.
    fn into_column(values: Vec<Option<Self>>, _: &DataType) -> Result<ArrayRef> {
        let mut lists = ListBuilder::new(StringBuilder::new());
        lists.extend(values);
        Ok(Arc::new(lists.finish()))
    }
}
