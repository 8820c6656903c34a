//! DataFusion lets integers wrap around. Computing them as decimals and casting back makes an
//! overflow an error.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Projection, binary_expr, cast,
};

/// Holds every 64-bit integer.
const WIDE: DataType = DataType::Decimal128(20, 0);

pub(crate) fn arithmetic(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(plan.transform_up_with_subqueries(rewrite_node)?.data)
}

fn rewrite_node(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (inputs, names, outputs) =
        (merge_schema(&node.inputs()), NamePreserver::new(&node), Arc::clone(node.schema()));
    let mut sums_widened = false;
    let rewritten = node.map_expressions(|expr| {
        let name = names.save(&expr);
        let rewritten = expr.transform_up(|mut expr| {
            let widened = widen_sum(&mut expr, &inputs);
            sums_widened |= widened;
            Ok(if widened { Transformed::yes(expr) } else { check_operator(expr, &inputs) })
        })?;
        Ok(rewritten.update_data(|expr| name.restore(expr)))
    })?;
    if sums_widened {
        rewritten.map_data(|node| cast_back(node.recompute_schema()?, &outputs))
    } else {
        Ok(rewritten)
    }
}

fn check_operator(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    match &expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if let Ok(result) = expr.get_type(schema)
            && result.is_integer()
            && left.get_type(schema).is_ok_and(|left| left.is_integer()) =>
        {
            let widened = |side: &Expr| cast(side.clone(), WIDE);
            Transformed::yes(cast(binary_expr(widened(left), *op, widened(right)), result))
        }
        _ => Transformed::no(expr),
    }
}

fn widen_sum(expr: &mut Expr, schema: &DFSchema) -> bool {
    let arguments = match expr {
        Expr::AggregateFunction(call) if call.func.name() == "sum" => &mut call.params.args,
        Expr::WindowFunction(call) if matches!(&call.fun, WindowFunctionDefinition::AggregateUDF(f) if f.name() == "sum") => {
            &mut call.params.args
        }
        _ => return false,
    };
    match arguments.as_mut_slice() {
        [summed] if matches!(summed.get_type(schema), Ok(DataType::Int64 | DataType::UInt64)) => {
            *summed = cast(summed.clone(), WIDE);
            true
        }
        _ => false,
    }
}

/// Gives the node's columns the types that the nodes above it expect.
fn cast_back(node: LogicalPlan, expected: &DFSchema) -> Result<LogicalPlan> {
    let columns = node.schema().iter().zip(expected.fields()).map(|((table, field), expected)| {
        let column = Expr::Column(Column::from((table, field)));
        if field.data_type() == expected.data_type() {
            column
        } else {
            cast(column, expected.data_type().clone()).alias_qualified(table.cloned(), field.name())
        }
    });
    Ok(LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::new(node))?))
}
