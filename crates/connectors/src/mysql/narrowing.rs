//! The parts of a `where` that the server can apply first, with its indexes. MySQL compares text
//! without regard to case and divides in its own way, so the agent still decides on every row.

use arrow::datatypes::Field;
use rowferry_job::sql;
use rowferry_types::{SqlType, Tags};
use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};

use super::backquote;
use crate::dialect::literal;
use crate::source::comparable;

/// Conditions that every row meets which meets `condition`.
pub(super) fn implied(condition: &str, fields: &[Field]) -> Vec<String> {
    let (mut open, mut found) = (Vec::from_iter(sql::expression(condition).ok()), Vec::new());
    while let Some(part) = open.pop() {
        match part {
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => open.extend([*right, *left]),
            Expr::Nested(inner) => open.push(*inner),
            other => found.extend(simple(&other, fields)),
        }
    }
    found
}

fn simple(part: &Expr, fields: &[Field]) -> Option<String> {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq};
    let column = |expr: &Expr| match expr {
        Expr::Identifier(name) => fields.iter().find(|field| *field.name() == name.value),
        _ => None,
    };
    let (field, test) = match part {
        Expr::IsNotNull(tested) => (column(tested)?, "IS NOT NULL".into()),
        Expr::BinaryOp { left, op: op @ (Eq | Gt | GtEq | Lt | LtEq), right } => {
            (column(left)?, format!("{op} {}", value(right, column(left)?, *op == Eq)?))
        }
        Expr::Between { expr, negated: false, low, high } => {
            let field = column(expr)?;
            (field, format!("BETWEEN {} AND {}", value(low, field, false)?, value(high, field, false)?))
        }
        Expr::InList { expr, list, negated: false } => {
            let values =
                list.iter().map(|item| value(item, column(expr)?, true)).collect::<Option<Vec<_>>>()?;
            (column(expr)?, format!("IN ({})", values.join(", ")))
        }
        _ => return None,
    };
    Some(format!("{} {test}", backquote(field.name())))
}

/// Texts that are equal for the agent are so in any collation, and every character set has ASCII.
fn value(expr: &Expr, field: &Field, is_equality: bool) -> Option<String> {
    let text = match expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => return comparable(field, &format!("-{expr}")),
        Expr::Value(value) => &value.value,
        Expr::TypedString(typed) if field.data_type().is_temporal() => &typed.value.value,
        _ => return None,
    };
    match text {
        Value::SingleQuotedString(text) if field.sql_type() == Some(SqlType::Text) => {
            (is_equality && text.is_ascii()).then(|| literal(text))
        }
        Value::SingleQuotedString(text) | Value::Number(text, _) => without_zone(comparable(field, text)),
        _ => None,
    }
}

/// The session is in UTC, and MariaDB reads no offsets.
pub(super) fn without_zone(literal: Option<String>) -> Option<String> {
    Some(literal?.replace("+00:00", ""))
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;

    use super::*;

    #[test]
    fn only_what_the_server_judges_alike_is_sent() {
        let fields = [("n", DataType::Int32), ("s", DataType::Utf8), ("d", DataType::Date32)]
            .map(|(name, kind)| Field::new(name, kind, true));
        let condition = "n >= -5 and (s = 'it''s' and s > 'a') and (n = 1 or n = 2) and d between '2025-01-01' and date '2025-02-01'
            and n / 2 = 1 and s = 1 and n < '1 or 1' and not n = 3";
        assert_eq!(
            implied(condition, &fields),
            ["`n` >= -5", "`s` = 'it''s'", "`d` BETWEEN '2025-01-01' AND '2025-02-01'"]
        );
    }
}
