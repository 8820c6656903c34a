//! A query's result as a work table.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::LogicalPlan;
use rowferry_types::{
    Engine, Result, Rows, Sieve, SqlType, Tags, check_distinct, convert, describe, plain_type, to_plain,
};

use crate::lineage;
use crate::session::Query;

pub(crate) fn schema(query: &Query, plan: &LogicalPlan, results: &Schema) -> Result<SchemaRef> {
    let unites = plan.exists(|node| Ok(matches!(node, LogicalPlan::Union(_)))).unwrap_or(true);
    let is_nanos = |data_type: &DataType| {
        matches!(
            data_type,
            DataType::Timestamp(TimeUnit::Nanosecond, _) | DataType::Time64(TimeUnit::Nanosecond)
        )
    };
    let inputs_have_nanos = query
        .inputs
        .iter()
        .flat_map(|input| input.table.schema.fields())
        .any(|field| is_nanos(field.data_type()));

    let describe_column = |(index, result): (usize, &Arc<Field>)| {
        let (name, data_type) = (result.name(), plain_type(result.data_type()));
        if let Some(origin) = lineage::origin(plan, index, &query.inputs)
            && (origin.meaning().is_some() || *origin.data_type() == data_type)
        {
            // An outer join or a rollup can put NULL into any column.
            return origin
                .clone()
                .with_origin(origin.origin().filter(|_| !unites))
                .with_notation(origin.notation().filter(|_| data_type == DataType::Utf8).as_ref())
                .with_name(name)
                .with_nullable(origin.is_nullable() || query.shape.is_none());
        }
        match (result.data_type(), SqlType::holding(&data_type)) {
            (DataType::Duration(_) | DataType::Interval(_), _) => {
                Field::new(name, data_type, true).with_meaning(SqlType::Interval)
            }
            // Nanoseconds are only DataFusion's default here.
            (_, Some(micros)) if is_nanos(&data_type) && !inputs_have_nanos => {
                Field::new(name, micros.data_type(), true)
            }
            _ => Field::new(name, data_type, true),
        }
    };
    let schema =
        Arc::new(Schema::new(results.fields().iter().enumerate().map(describe_column).collect::<Vec<_>>()));
    check_distinct(&schema).map(|()| schema)
}

pub(crate) fn store(results: Rows, schema: SchemaRef, sieve: Sieve) -> Rows {
    results.sift_batches(Arc::clone(&schema), sieve, move |batch, before| {
        let store = |(column, field): (&ArrayRef, &Arc<Field>)| {
            // It was only passed on, with any rare values that it has.
            if field.declared(Engine::Postgres).or(field.declared(Engine::Mysql)).is_some()
                && column.data_type() == field.data_type()
            {
                return Ok(Arc::clone(column));
            }
            to_plain(column).and_then(|plain| convert(&plain, field.data_type())).map_err(|misfit| {
                misfit.at(field.name(), &describe(field.data_type()), before, "cast or round it in the SQL")
            })
        };
        batch.columns().iter().zip(schema.fields()).map(store).collect()
    })
}
