//! Binds aggregates and window functions, so that they give PostgreSQL's answers. Most are composed of
//! DataFusion's own, on types in which those are exact.
//!
//! To *bind* an operation is to check its operands' types by PostgreSQL's rules, and to build the expression that
//! computes it. In the signatures passed to `coerce_arguments`, `t` is a parameter of type text and `i` an integer.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, lit};
use rowferry_core::{Result, fault};

use super::aggregate_call::{AggregateCall, aggregate_name_and_arguments};
use super::casts::convert;
use super::coercion::{Purpose, coerce_argument, coerce_arguments, coerce_condition, unify_pair};
use super::comparison::{check_grouping, from_orderable, to_orderable};
use super::range_frames::bind_range_frame;
use super::statistics::{bind_exact_variance, bind_float_statistic, bind_percentile};
use super::sums::{bind_average, bind_sum};
use super::typed::{Typed, prefer_input_column, type_mismatch};
use super::types::Kind;

/// Checks a call as DataFusion has planned it, and returns the expression that takes its place.
pub(super) fn bind_aggregate(call: Expr, schema: &DFSchema) -> Result<Typed> {
    let mut call = AggregateCall::new(call);
    if let Expr::WindowFunction(window) = &mut call.expr {
        bind_range_frame(&mut window.params, schema)?;
    }
    let (name, written) = aggregate_name_and_arguments(&call.expr)
        .ok_or_else(|| fault!(BadSql, "only an aggregate takes `over`").with_hint("remove it"))?;
    let values: Vec<Typed> = written
        .iter()
        .map(|value| Typed::from_operand(prefer_input_column(value.clone(), schema), schema))
        .collect::<Result<_>>()?;
    if call.is_distinct() {
        values.iter().try_for_each(|value| check_grouping(&value.data_type))?;
    }
    match (name, &values[..]) {
        ("bit_and" | "bit_or" | "bit_xor" | "string_agg", _) if call.has_moving_start() => {
            Err(fault!(BadSql, "`{name}` cannot take a window whose start moves")
                .with_hint("join the rows of each window, and group them"))
        }
        ("count", _) => Ok(call.with_arguments(values, &DataType::Int64)),
        ("row_number" | "rank" | "dense_rank", []) => Ok(call.with_arguments(values, &DataType::Int64)),
        ("ntile", [count]) => {
            Ok(call.with_arguments(vec![constant_count(name, count, 1)?], &DataType::Int32))
        }
        ("first_value" | "last_value" | "any_value", [value]) => {
            Ok(call.with_arguments(values.clone(), &literal_as_text(value)?.data_type))
        }
        ("nth_value", [value, position]) => Ok(call.with_arguments(
            vec![value.clone(), constant_count(name, position, 1)?],
            &literal_as_text(value)?.data_type,
        )),
        ("lag" | "lead", [value, rest @ ..]) => bind_lag_or_lead(name, &call, value, rest),
        ("sum", [value]) => bind_sum(&call, value.clone()),
        ("avg", [value]) => bind_average(&call, value.clone()),
        ("min" | "max", [value]) => {
            let value = to_orderable(literal_as_text(value)?)?;
            Ok(from_orderable(call.with_arguments(vec![value.clone()], &value.data_type)))
        }
        ("bool_and" | "bool_or", [value]) => {
            // These are computed as the least and the greatest of 0 and 1.
            let extreme = if name == "bool_and" { "min" } else { "max" };
            let flag = coerce_condition(name, value.clone())?.ensure_type(&DataType::Int32);
            Ok(call.with_function(extreme, flag, &DataType::Int32).ensure_type(&DataType::Boolean))
        }
        ("bit_and" | "bit_or" | "bit_xor", [value]) if value.kind() == Kind::Integer => {
            Ok(call.with_arguments(values.clone(), &value.data_type))
        }
        ("string_agg", _) => Ok(call.with_arguments(coerce_arguments(name, values, "tt")?, &DataType::Utf8)),
        ("var" | "var_pop" | "stddev" | "stddev_pop", [value])
            if value.kind().is_exact() && !call.is_distinct() =>
        {
            bind_exact_variance(name, &call, value)
        }
        ("percentile_cont", [value, fraction]) => bind_percentile(&call, value, fraction),
        _ if ["var", "stddev", "corr", "covar", "regr_"].iter().any(|family| name.starts_with(family)) => {
            bind_float_statistic(name, &call, values)
        }
        ("bit_and" | "bit_or" | "bit_xor", _) => Err(type_mismatch(name, &values)),
        ("grouping", _) => Typed::from_expr(call.expr.clone(), schema),
        // Any other function is computed by DataFusion as it is.
        _ => {
            let arguments = values.into_iter().map(Typed::into_native_argument).collect();
            Ok(Typed::from_expr(call.rewrite(None, arguments), schema)?.adopt_native_result())
        }
    }
}

/// Gives a quoted literal or NULL the type text, as PostgreSQL does where nothing asks for another type.
fn literal_as_text(value: &Typed) -> Result<Typed> {
    if value.kind() == Kind::Unknown { convert(value.clone(), &DataType::Utf8) } else { Ok(value.clone()) }
}

/// Checks an argument that DataFusion reads once and not in each row, such as the offset of `lag`. It must be a
/// constant integer of at least `minimum`.
fn constant_count(name: &str, value: &Typed, minimum: i64) -> Result<Typed> {
    let number = coerce_argument(name, value.clone(), "i")?
        .constant_integer()
        .filter(|number| (minimum..=i32::MAX.into()).contains(number));
    let number =
        number.ok_or_else(|| fault!(BadSql, "the count in `{name}` must be a constant, such as 2"))?;
    Ok(Typed { expr: lit(number), data_type: DataType::Int64 })
}

/// Binds `lag` or `lead`. `rest` holds the offset and the default, if they are given.
fn bind_lag_or_lead(name: &str, call: &AggregateCall, value: &Typed, rest: &[Typed]) -> Result<Typed> {
    let mut values = vec![literal_as_text(value)?];
    match rest {
        [] => {}
        [offset] => values.push(constant_count(name, offset, -i64::from(i32::MAX))?),
        [offset, default] if default.constant_value().is_some() => {
            let [value, default] = unify_pair(name, value.clone(), default.clone(), Purpose::Choose)?;
            values = vec![value, constant_count(name, offset, -i64::from(i32::MAX))?, default];
        }
        _ => {
            let hint = format!(
                "write `coalesce({name}(x) over (...), y)`, or if x can be NULL, \
                 `case when {name}(1) over (...) is null then y else {name}(x) over (...) end`"
            );
            return Err(fault!(BadSql, "the default of `{name}` must be a constant").with_hint(hint));
        }
    }
    let result = values[0].data_type.clone();
    Ok(call.with_arguments(values, &result))
}
