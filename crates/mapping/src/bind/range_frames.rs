//! Makes a window's RANGE frame with an offset, such as `range 7 preceding`, take the rows that it takes in PostgreSQL.
//!
//! DataFusion computes each bound of the frame in the type of the window's key. If that overflows, it silently extends
//! the frame to the end of the partition, and so takes in the rows whose key is NULL. So a number is given a type in
//! which no bound can overflow, and a date or a timestamp fails if its bound is out of range.

use std::sync::Arc;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{Cast, Expr, Operator, WindowFrameBound, WindowFrameUnits};
use rowferry_core::{Result, fault};

use super::casts::convert;
use super::kernel::{Kernel, guarded_sql, year_sql};
use super::kernel_values::FIRST_YEAR;
use super::time_arithmetic::bind_time_arithmetic;
use super::typed::Typed;
use super::types::{INTERVAL, Kind, WIDE_PRECISION};

/// This type holds any `bigint` plus or minus any offset.
const WIDE_INTEGER: DataType = DataType::Decimal128(21, 0);
/// The most digits that an offset has, since it must fit into 32 bits.
const OFFSET_DIGITS: u8 = 10;

/// Checks the offsets of a window's RANGE frame, and replaces its key. Any other window stays as it is.
pub(super) fn bind_range_frame(window: &mut WindowFunctionParams, schema: &DFSchema) -> Result<()> {
    let frame = &window.window_frame;
    if frame.units != WindowFrameUnits::Range || frame.free_range() {
        return Ok(());
    }
    let Some(sort) = window.order_by.first_mut() else { return Ok(()) };
    let mut key = Typed::from_expr(sort.expr.clone(), schema)?;
    for bound in [&frame.start_bound, &frame.end_bound] {
        let (WindowFrameBound::Preceding(ScalarValue::Utf8(Some(offset)))
        | WindowFrameBound::Following(ScalarValue::Utf8(Some(offset)))) = bound
        else {
            continue;
        };
        check_offset(offset, key.kind())?;
        if !key.kind().is_exact() {
            let is_following = matches!(bound, WindowFrameBound::Following(_));
            let op = if is_following == sort.asc { Operator::Plus } else { Operator::Minus };
            key = with_checked_bound(key, op, offset)?;
        }
    }
    sort.expr = match wider_type(&key) {
        Some(wide) => Expr::Cast(Cast::new(Box::new(key.expr), wide)),
        None => key.expr,
    };
    Ok(())
}

/// Refuses an offset that does not fit the kind of the key. DataFusion would cast the offset to the key's type, even
/// if the cast drops a fraction.
fn check_offset(offset: &str, key: Kind) -> Result<()> {
    let (count, unit) = offset.split_once(' ').unwrap_or((offset, ""));
    let unit = unit.to_lowercase();
    let is_exact = matches!(
        (key, unit.trim_end_matches('s')),
        (Kind::Integer | Kind::Numeric, "")
            | (Kind::Date | Kind::Timestamp | Kind::TimestampTz, "year" | "month" | "week" | "day")
            | (Kind::Timestamp | Kind::TimestampTz, "hour" | "minute" | "second")
    );
    if !is_exact || count.parse::<u32>().is_err() {
        return Err(fault!(
            BadSql,
            "`range` takes a whole number for an exact number, \
             or an interval such as '7 days' for a date or a timestamp"
        )
        .with_hint("cast the key, or use `rows`"));
    }
    Ok(())
}

/// Returns a type that holds the key plus or minus any offset, or `None` if the key needs no other.
fn wider_type(key: &Typed) -> Option<DataType> {
    match key.data_type {
        _ if key.kind() == Kind::Integer => Some(WIDE_INTEGER),
        DataType::Decimal128(precision, scale) if precision + OFFSET_DIGITS < DECIMAL128_MAX_PRECISION => {
            Some(DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale))
        }
        DataType::Decimal128(_, scale) => Some(DataType::Decimal256(WIDE_PRECISION, scale)),
        _ => None,
    }
}

/// Returns an expression that gives the date or timestamp `key`, and fails where `key op offset` is out of range.
fn with_checked_bound(key: Typed, op: Operator, offset: &str) -> Result<Typed> {
    let span = convert(Typed::constant(offset.into()), &INTERVAL)?;
    // The kernel takes the bound only so that it is computed, which fails if it is out of range.
    let bound = bind_time_arithmetic(op, key.clone(), span.clone())?;
    let kernel = Kernel::per_column(format!("range with {op}"), key.data_type.clone(), |columns| {
        Ok(Arc::clone(&columns[0]))
    });
    // A cluster's own arithmetic fails on an overflow, but it knows earlier years than PostgreSQL does.
    let year = year_sql(&format!("$1 {op} $2"));
    let portable_sql = guarded_sql("$1", &format!("{year} > {FIRST_YEAR}"));
    Ok(kernel.with_portable_sql(portable_sql).call([key, span, bound]))
}
