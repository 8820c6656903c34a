//! Gives operands the types in which an operation loses nothing.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, binary_expr, cast};
use rowferry_types::{Number, SqlType, utc_timestamp};

use super::aggregated;

/// The digits after the point of a quotient or an average. DataFusion cuts them four after its operand's.
const QUOTIENT_SCALE: i8 = 12;

pub(super) fn rewrite(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let type_of = |expr: &Expr| expr.get_type(schema).unwrap_or(DataType::Null);
    if let Some(averaged) = aggregated(&mut expr, "avg")
        && let DataType::Decimal128(_, scale) = type_of(averaged)
    {
        convert(averaged, DataType::Decimal128(38, scale.max(QUOTIENT_SCALE - 4)));
    }
    harmonise(peers(&mut expr), schema);
    Ok(match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right })
            if let (Some(above), Some(below)) = (scale(&type_of(&left)), scale(&type_of(&right)))
                && (type_of(&left).is_decimal() || type_of(&right).is_decimal()) =>
        {
            let kept = above.max(QUOTIENT_SCALE);
            let (left, right) =
                (cast(*left, DataType::Decimal256(76, kept)), cast(*right, DataType::Decimal256(76, below)));
            cast(binary_expr(left, Operator::Divide, right), DataType::Decimal128(38, kept))
        }
        // A date would drop the interval's hours.
        Expr::BinaryExpr(mut sum) if matches!(sum.op, Operator::Plus | Operator::Minus) => {
            match (type_of(&sum.left), type_of(&sum.right)) {
                (DataType::Date32, DataType::Interval(_)) => {
                    convert(&mut sum.left, SqlType::Timestamp.data_type())
                }
                (DataType::Interval(_), DataType::Date32) => {
                    convert(&mut sum.right, SqlType::Timestamp.data_type())
                }
                _ => {}
            }
            Expr::BinaryExpr(sum)
        }
        Expr::ScalarFunction(call) => match (call.name(), call.args.as_slice()) {
            ("now", []) => cast(Expr::ScalarFunction(call), utc_timestamp(TimeUnit::Microsecond)),
            // They would go through a float.
            ("floor" | "ceil" | "trunc" | "round", [whole]) if type_of(whole).is_integer() => whole.clone(),
            (
                name @ ("to_char" | "to_date" | "to_timestamp"),
                [_, Expr::Literal(ScalarValue::Utf8(Some(format)), _), ..],
            ) if !format.contains('%') => {
                return plan_err!("the format of `{name}` is written like '%Y-%m-%d %H:%M:%S'");
            }
            _ => Expr::ScalarFunction(call),
        },
        other => other,
    })
}

fn convert(expr: &mut Expr, to: DataType) {
    *expr = cast(std::mem::take(expr), to);
}

/// The scale of an exact number.
fn scale(data_type: &DataType) -> Option<i8> {
    if let DataType::Decimal128(_, scale) = data_type {
        Some(*scale)
    } else {
        data_type.is_integer().then_some(0)
    }
}

/// The operands that DataFusion will bring to one type.
fn peers(expr: &mut Expr) -> Vec<&mut Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if *op != Operator::StringConcat => {
            vec![left, right]
        }
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => list.list.iter_mut().chain([&mut *list.expr]).collect(),
        Expr::Case(case) => case
            .when_then_expr
            .iter_mut()
            .map(|(_, then)| &mut **then)
            .chain(case.else_expr.as_deref_mut())
            .collect(),
        Expr::ScalarFunction(call)
            if matches!(call.name(), "coalesce" | "greatest" | "least" | "nullif" | "nvl") =>
        {
            call.args.iter_mut().collect()
        }
        _ => Vec::new(),
    }
}

/// A quoted number, as every parameter is, would be rounded to its peer's scale.
fn unquote_number(expr: &mut Expr) {
    let number = |text: &str| {
        let number = Number::parse(text.trim())?;
        let SqlType::Decimal(precision, scale) =
            SqlType::decimal((number.whole_digits() + number.scale()).max(1), number.scale())?
        else {
            return None;
        };
        let scaled = number.scaled(scale)?;
        Some(
            i64::try_from(scaled)
                .ok()
                .filter(|_| scale == 0)
                .map_or(ScalarValue::Decimal128(Some(scaled), precision, scale), ScalarValue::from),
        )
    };
    if let Expr::Literal(value, _) = expr
        && let Some(unquoted) = value.try_as_str().flatten().and_then(number)
    {
        *value = unquoted;
    }
}

/// Left alone, DataFusion cuts a float to 15 decimal places beside a decimal, compares a timestamp
/// with text or a date in nanoseconds, and refuses SQLite's `flag = 1`.
fn harmonise(mut peers: Vec<&mut Expr>, schema: &DFSchema) {
    if peers.iter().any(|peer| peer.get_type(schema).is_ok_and(|found| found.is_numeric())) {
        peers.iter_mut().for_each(|peer| unquote_number(peer));
    }
    let types: Vec<_> = peers.iter().map(|peer| peer.get_type(schema).unwrap_or(DataType::Null)).collect();
    let timestamp = types.iter().find(|found| matches!(found, DataType::Timestamp(..)));
    let float = types.iter().filter(|found| found.is_floating()).max();
    for (peer, own) in peers.iter_mut().zip(&types) {
        let to = match (own, &**peer) {
            // The literal 0.1 is to equal the real that prints so.
            (DataType::Decimal128(..), Expr::Literal(..)) => float.cloned(),
            (DataType::Decimal128(..) | DataType::Decimal256(..), _) => float.map(|_| DataType::Float64),
            (DataType::Date32, _) | (DataType::Utf8, Expr::Literal(..)) => timestamp.cloned(),
            (_, Expr::Literal(ScalarValue::Int64(Some(0 | 1)), _)) => {
                types.iter().find(|found| **found == DataType::Boolean).cloned()
            }
            _ => None,
        };
        to.into_iter().for_each(|to| convert(peer, to));
    }
}
