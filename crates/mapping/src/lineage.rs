//! Which result columns are an input's column unchanged, and so keep its declared type.

use arrow::datatypes::Field;
use datafusion::common::Column;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use crate::input::Input;

/// The input column that column `index` of `plan` passes on, if there is one.
pub(crate) fn origin<'a>(plan: &LogicalPlan, index: usize, inputs: &'a [Input]) -> Option<&'a Field> {
    let through = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::Column(column) => below(plan, &column, inputs),
        _ => None,
    };
    match plan {
        LogicalPlan::TableScan(scan) => {
            let input = inputs.iter().find(|input| input.table.name == scan.table_name.table())?;
            input.origin(scan.projected_schema.field(index).name())
        }
        LogicalPlan::Projection(projection) => through(projection.expr.get(index)?),
        LogicalPlan::Distinct(Distinct::On(distinct)) => through(distinct.select_expr.get(index)?),
        LogicalPlan::SubqueryAlias(alias) => origin(&alias.input, index, inputs),
        LogicalPlan::Union(union) => {
            let mut origins = union.inputs.iter().map(|part| origin(part, index, inputs));
            let first = origins.next()??;
            let alike = |other: &Field| {
                other.data_type() == first.data_type() && other.metadata() == first.metadata()
            };
            origins.all(|other| other.is_some_and(alike)).then_some(first)
        }
        LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Join(_)
        | LogicalPlan::Aggregate(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Distinct(_) => {
            below(plan, &Column::from(plan.schema().qualified_field(index)), inputs)
        }
        _ => None,
    }
}

fn below<'a>(plan: &LogicalPlan, column: &Column, inputs: &'a [Input]) -> Option<&'a Field> {
    let (child, index) = plan
        .inputs()
        .into_iter()
        .find_map(|child| Some((child, child.schema().maybe_index_of_column(column)?)))?;
    origin(child, index, inputs)
}
