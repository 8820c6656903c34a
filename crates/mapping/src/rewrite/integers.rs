//! DataFusion lets integers wrap around. Computing them as decimals and casting back makes an
//! overflow an error.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, binary_expr, cast};

use super::{aggregated, each_expression, retyped};

/// Holds every 64-bit integer.
const WIDE: DataType = DataType::Decimal128(20, 0);

pub(super) fn check(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (expected, mut sums_widened) = (Arc::clone(node.schema()), false);
    let rewritten = each_expression(node, |mut expr, schema| {
        if let Some(summed) = aggregated(&mut expr, "sum")
            && matches!(summed.get_type(schema), Ok(DataType::Int64 | DataType::UInt64))
        {
            (*summed, sums_widened) = (cast(summed.clone(), WIDE), true);
        }
        Ok(check_operator(expr, schema))
    })?;
    if !sums_widened {
        return Ok(rewritten);
    }
    rewritten.map_data(|node| {
        let node = node.recompute_schema()?;
        let fields = node.schema().fields().iter().zip(expected.fields());
        let back: Vec<_> = fields
            .map(|(now, was)| Some(was.data_type().clone()).filter(|was| was != now.data_type()))
            .collect();
        retyped(node, &back)
    })
}

fn check_operator(expr: Expr, schema: &DFSchema) -> Expr {
    let integer = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
    let widened = |operand: &Expr| cast(operand.clone(), WIDE);
    match &expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if let (Some(result), Some(_)) = (integer(&expr), integer(left)) => {
            cast(binary_expr(widened(left), *op, widened(right)), result)
        }
        Expr::Negative(operand) if let Some(result) = integer(operand) => cast(-widened(operand), result),
        _ => expr,
    }
}
