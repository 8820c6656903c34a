//! Changes a query's plan wherever DataFusion would, unasked, give a wrong value.

mod integers;
mod operands;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::sqlparser::ast;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, Join, JoinConstraint, JoinType, LogicalPlan, Projection, Union, cast};
use rowferry_types::{SqlType, utc_timestamp};

pub(crate) fn plan(plan: LogicalPlan) -> Result<LogicalPlan> {
    // First what changes types, which every node above must then take up.
    let plan = plan.transform_up_with_subqueries(|node| {
        // The shared column would be the left side's, and so NULL in the rows that only the right has.
        if let LogicalPlan::Join(Join { join_constraint: JoinConstraint::Using, join_type: JoinType::Right | JoinType::Full, .. }) = node {
            return plan_err!("a right or full join needs `on`, with `coalesce` for the shared column, in place of `using` or `natural`");
        }
        let node = each_expression(node, operands::rewrite)?.data;
        Ok(Transformed::yes(if let LogicalPlan::Union(union) = node {
            unite(union)?
        } else {
            node.recompute_schema()?
        }))
    })?;
    Ok(plan.data.transform_up_with_subqueries(integers::check)?.data)
}

/// Rewrites a node's expressions from the leaves up. Their names stay, since other nodes use them.
fn each_expression(
    node: LogicalPlan,
    mut rewrite: impl FnMut(Expr, &DFSchema) -> Result<Expr>,
) -> Result<Transformed<LogicalPlan>> {
    let (inputs, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
    node.map_expressions(|expr| {
        let name = names.save(&expr);
        let rewritten = expr.transform_up(|expr| rewrite(expr, &inputs).map(Transformed::yes))?;
        Ok(rewritten.update_data(|expr| name.restore(expr)))
    })
}

fn unite(union: Union) -> Result<LogicalPlan> {
    let common = |index: usize| {
        let types: Vec<_> =
            union.inputs.iter().map(|part| part.schema().field(index).data_type().clone()).collect();
        types
            .iter()
            .any(DataType::is_floating)
            .then_some(DataType::Float64)
            .filter(|_| types.iter().any(DataType::is_decimal))
    };
    let types: Vec<_> = (0..union.schema.fields().len()).map(common).collect();
    let parts = union.inputs.iter().map(|part| retyped(part.as_ref().clone(), &types).map(Arc::new));
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(parts.collect::<Result<_>>()?)?))
}

/// The node with those of its columns cast for which `types` has a type.
fn retyped(node: LogicalPlan, types: &[Option<DataType>]) -> Result<LogicalPlan> {
    if types.iter().all(Option::is_none) {
        return Ok(node);
    }
    let columns = node.schema().iter().zip(types).map(|((table, field), to)| {
        let column = Expr::Column(Column::from((table, field)));
        match to {
            Some(to) => cast(column, to.clone()).alias_qualified(table.cloned(), field.name()),
            None => column,
        }
    });
    Ok(LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::new(node))?))
}

/// The argument of the aggregate function `name`, also where it is used over a window.
fn aggregated<'a>(expr: &'a mut Expr, name: &str) -> Option<&'a mut Expr> {
    match expr {
        Expr::AggregateFunction(call) if call.func.name() == name => call.params.args.first_mut(),
        Expr::WindowFunction(call) if matches!(&call.fun, WindowFunctionDefinition::AggregateUDF(f) if f.name() == name) => {
            call.params.args.first_mut()
        }
        _ => None,
    }
}

/// Makes `timestamp` mean microseconds. In DataFusion's nanoseconds, time ends in the year 2262.
#[derive(Debug)]
pub(crate) struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let data_type = match sql_type {
            ast::DataType::Timestamp(None, ast::TimezoneInfo::Tz | ast::TimezoneInfo::WithTimeZone) => {
                utc_timestamp(TimeUnit::Microsecond)
            }
            ast::DataType::Timestamp(None, _) => SqlType::Timestamp.data_type(),
            ast::DataType::Uuid => DataType::Utf8,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", data_type, true))))
    }
}
