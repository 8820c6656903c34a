//! The last step of binding, which is the process that gives a query PostgreSQL's types and meaning. This step looks at
//! whole nodes of a plan rather than at expressions. It refuses what DataFusion would group, join or unite by rules of
//! its own, and it makes each sort follow PostgreSQL's order.
//!
//! With `for_cluster`, the query is to be sent as SQL to a remote, unchanged DataFusion.
//!
//! A *map* is a job's step that computes a table from other tables with SQL.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::expr::{NullTreatment, WindowFunctionDefinition};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Distinct, Expr, Join, JoinConstraint, JoinType, LogicalPlan, Union};
use rowferry_core::{Result, fault};

use super::comparison::{check_grouping, order_key, sort_key};
use super::typed::{Typed, type_mismatch};
use super::types::{Kind, types_agree};
use crate::error::{not_portable, planning_fault, to_datafusion_error};

/// Checks each node of the plan and of its subqueries, and gives each sort its keys.
pub(super) fn finish_plan(plan: LogicalPlan, for_cluster: bool) -> Result<LogicalPlan> {
    let finished = plan.transform_up_with_subqueries(|mut node| {
        check_node(&node).map_err(to_datafusion_error)?;
        if for_cluster {
            check_node_for_cluster(&node).map_err(to_datafusion_error)?;
        }
        set_sort_keys(&mut node, for_cluster).map_err(to_datafusion_error)?;
        Ok(Transformed::yes(node))
    });
    Ok(finished.map_err(planning_fault)?.data)
}

/// Refuses one node of a plan if DataFusion would give it another meaning than PostgreSQL does.
fn check_node(node: &LogicalPlan) -> Result<()> {
    if node.inputs().into_iter().any(ends_in_sort) && node.expressions().iter().any(needs_order_of_input) {
        return Err(fault!(BadSql, "the order of a subquery does not reach an aggregate or a window")
            .with_hint("write `string_agg(x, ',' order by y)`, or `over (order by y)`"));
    }
    match node {
        LogicalPlan::Aggregate(aggregate) => {
            check_group_keys(&aggregate.schema, aggregate.group_expr_len().map_err(planning_fault)?)
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            check_group_keys(input.schema(), input.schema().fields().len())
        }
        LogicalPlan::Join(join) => check_join(join),
        LogicalPlan::Union(union) => check_union(union),
        LogicalPlan::RecursiveQuery(query) => check_recursion(&query.recursive_term),
        _ => Ok(()),
    }
}

/// Refuses one node of a plan if Ballista's scheduler cannot pass all of it on to the executors.
fn check_node_for_cluster(node: &LogicalPlan) -> Result<()> {
    match node {
        LogicalPlan::Window(window) => window.window_expr.iter().try_for_each(check_window_for_cluster),
        LogicalPlan::RecursiveQuery(_) => Err(not_portable("with recursive")),
        _ => Ok(()),
    }
}

/// Refuses the clauses of a window function that Ballista's scheduler would silently drop.
fn check_window_for_cluster(call: &Expr) -> Result<()> {
    let Expr::WindowFunction(call) = call.clone().unalias_nested().data else { return Ok(()) };
    if call.params.filter.is_some() {
        return Err(not_portable("filter (where ...) over (...)")
            .with_other_fix("write it like `sum(case when ... then x end) over (...)`"));
    }
    if call.params.null_treatment == Some(NullTreatment::IgnoreNulls) {
        return Err(not_portable("ignore nulls over (...)"));
    }
    Ok(())
}

/// Checks that rows can be grouped by the first `key_count` columns.
fn check_group_keys(schema: &DFSchema, key_count: usize) -> Result<()> {
    schema.fields().iter().take(key_count).try_for_each(|field| check_grouping(field.data_type()))
}

/// Checks a join with `using` or `natural`. Only those have pairs of keys before the plan is optimised, and the binder
/// has not seen them, since the SQL does not write them as expressions.
fn check_join(join: &Join) -> Result<()> {
    // The shared column would be the left side's, and so NULL in the rows that only the right has.
    if join.join_constraint == JoinConstraint::Using
        && matches!(join.join_type, JoinType::Right | JoinType::Full)
    {
        return Err(fault!(
            BadSql,
            "a right or full join needs `on`, with `coalesce` for the shared column, in place of `using` or `natural`"
        ));
    }
    for (left, right) in &join.on {
        let left = Typed::from_expr(left.clone(), join.left.schema())?;
        let right = Typed::from_expr(right.clone(), join.right.schema())?;
        check_grouping(&left.data_type)?;
        if !types_agree(&left.data_type, &right.data_type) {
            return Err(fault!(BadSql, "the columns of `using` or `natural` have different types")
                .with_hint("join with `on`"));
        }
    }
    Ok(())
}

/// Refuses a union whose parts DataFusion would convert. The binder has already unified the types of most unions, so
/// this affects only a form such as `union by name`.
fn check_union(union: &Union) -> Result<()> {
    for part in &union.inputs {
        for (field, united) in part.schema().fields().iter().zip(union.schema.fields()) {
            if !field.data_type().is_null() && !field.data_type().equals_datatype(united.data_type()) {
                return Err(fault!(BadSql, "the sides of this `union` have different types")
                    .with_hint("cast both to one"));
            }
        }
    }
    Ok(())
}

/// Whether the plan ends in a sort, which DataFusion drops if it sees no use for it.
fn ends_in_sort(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            plan.inputs().into_iter().any(ends_in_sort)
        }
        _ => matches!(plan, LogicalPlan::Sort(_)),
    }
}

/// Whether an aggregate or a window function depends on an order, and states none.
fn needs_order_of_input(expr: &Expr) -> bool {
    let depends_on_order =
        |name: &str| matches!(name, "string_agg" | "array_agg" | "first_value" | "last_value");
    match expr {
        Expr::AggregateFunction(call) => {
            call.params.order_by.is_empty() && depends_on_order(call.func.name())
        }
        Expr::WindowFunction(call) => {
            let frame = &call.params.window_frame;
            let is_whole_partition = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
            let is_aggregate = matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_));
            call.params.order_by.is_empty()
                && (!is_whole_partition || !is_aggregate || depends_on_order(call.fun.name()))
        }
        _ => false,
    }
}

/// Refuses a recursive part that DataFusion has cast to the types of the first part in a way that could round.
/// Any plain cast in the plan is DataFusion's, since a map's own casts are calls of functions.
fn check_recursion(term: &LogicalPlan) -> Result<()> {
    let schema = merge_schema(&term.inputs());
    for expr in term.expressions() {
        let Expr::Cast(cast) = expr.unalias() else { continue };
        let value = Typed::from_expr(*cast.expr, &schema)?;
        let first = Typed { expr: Expr::default(), data_type: cast.field.data_type().clone() };
        let keeps_digits = value.kind().is_exact()
            && first.kind() == Kind::Numeric
            && !value.scale_varies()
            && value.scale() == first.scale();
        if !types_agree(&value.data_type, &first.data_type) && !keeps_digits {
            return Err(type_mismatch("union in a recursive query", &[first, value]));
        }
    }
    Ok(())
}

/// Replaces each key of a sort or of `distinct on` by an expression that DataFusion orders as PostgreSQL orders
/// the key. A cluster gets the ORDER BY as it was written, so there a key that would change is refused.
fn set_sort_keys(node: &mut LogicalPlan, for_cluster: bool) -> Result<()> {
    let schema = merge_schema(&node.inputs());
    let set_key = |expr: &mut Expr, is_last: bool| {
        let value = Typed::from_expr(expr.clone(), &schema)?;
        // The place of -0 matters only if a later key is to order it among the zeros.
        let key = if is_last { order_key(value)? } else { sort_key(value)? };
        if for_cluster && key.expr != *expr {
            return Err(not_portable("a sort by an interval, or by a float and then by more"));
        }
        *expr = key.expr;
        Ok(())
    };
    match node {
        LogicalPlan::Sort(sort) => {
            let count = sort.expr.len();
            for (index, key) in sort.expr.iter_mut().enumerate() {
                set_key(&mut key.expr, index + 1 == count)?;
            }
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let sort_keys = distinct.sort_expr.iter_mut().flatten().map(|key| &mut key.expr);
            for key in distinct.on_expr.iter_mut().chain(sort_keys) {
                // `false` treats no key as the last, so -0 equals 0 in all of them.
                set_key(key, false)?;
            }
        }
        _ => {}
    }
    Ok(())
}
