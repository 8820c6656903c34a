//! A work table as DataFusion sees it.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_types::{
    BATCH_ROWS, Engine, Flow, Misfit, Number, Result, Rows, SqlType, Tags, convert_column, describe, fault,
    mixed, rare, respelled,
};

use crate::{Table, error};

const FIX: &str = "to treat the column as text, set `types` on its transfer";

/// One column that SQL can name.
#[derive(Clone)]
pub(crate) struct Column {
    /// Without tags: DataFusion would copy them to columns that they no longer describe.
    pub field: Field,
    /// Its position in the work table.
    pub source: usize,
    /// The field, with its tags, of a result that passes it on.
    pub origin: FieldRef,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// In the type of `field`.
    Value,
    /// The same, and the query looks at it, so that a rare value would pass for an ordinary one.
    Examined,
    /// Without the spaces that fill a `char(n)`, which are no part of its value.
    Unpadded,
    /// A copy that only ever passes through.
    Untouched,
}

#[derive(Clone)]
pub(crate) struct Input {
    pub table: Table,
    pub columns: Vec<Column>,
}

impl Input {
    /// Text that spells another type has that type here, until [`Self::settle`] knows how it is used.
    pub(crate) fn new(table: Table) -> Self {
        let column = |(source, field): (usize, &Arc<Field>)| {
            let data_type = match field.meaning() {
                Some(SqlType::Numeric) => DataType::Decimal128(SqlType::MAX_PRECISION, 0),
                Some(SqlType::Interval) => DataType::Interval(IntervalUnit::MonthDayNano),
                Some(meaning) => meaning.data_type(),
                None => field.data_type().clone(),
            };
            Column {
                field: Field::new(field.name(), data_type, true),
                source,
                origin: Arc::clone(field),
                form: Form::Value,
            }
        };
        Self { columns: table.schema.fields().iter().enumerate().map(column).collect(), table }
    }

    /// Leaves the columns as they are spelled, except for those that the query has `examined`.
    /// If it `sifts`, a value that fits no type is left to fail in its own row.
    pub(crate) async fn settle(&mut self, examined: &[&Field], sifts: bool) -> Result<()> {
        for column in self.columns.iter_mut().filter(|column| column.form != Form::Untouched) {
            let field = self.table.schema.field(column.source);
            match field.meaning() {
                _ if !examined.iter().any(|other| std::ptr::eq(*other, field)) => {
                    column.field.set_data_type(field.data_type().clone())
                }
                Some(SqlType::Numeric) => {
                    column.field.set_data_type(decimal_for(&self.table, column.source, sifts).await?)
                }
                // Arrow orders intervals by their parts, so that 100 hours is less than a day.
                Some(SqlType::Interval) => {
                    let name = field.name();
                    return Err(fault!(
                        Unsupported,
                        "a map can only pass on the interval column `{name}`; read its seconds with a `query`, or, {FIX}"
                    ));
                }
                _ if field.declared(Engine::Postgres).is_some_and(|name| name.starts_with("character(")) => {
                    column.form = Form::Unpadded
                }
                _ if field.is_mixed() => {
                    column.form = Form::Examined;
                    column.origin = Arc::new(field.clone().with_mixed(false));
                }
                _ => column.form = Form::Examined,
            }
        }
        Ok(())
    }

    pub(crate) fn reference(&self) -> TableReference {
        let name = self.table.name.as_str();
        self.table
            .within
            .as_deref()
            .map_or_else(|| TableReference::bare(name), |step| TableReference::partial(step, name))
    }

    /// The work table's column behind the one that SQL calls `name`.
    pub(crate) fn origin(&self, name: &str) -> Option<&Field> {
        self.columns.iter().find(|column| column.field.name() == name).map(|column| column.origin.as_ref())
    }

    fn read(&self, schema: &SchemaRef, batch_rows: usize) -> Result<Flow<arrow::array::RecordBatch>> {
        let mut sources: Vec<usize> = self.columns.iter().map(|column| column.source).collect();
        sources.sort_unstable();
        sources.dedup();
        let batches = (self.table.scan)(sources.clone(), batch_rows)?;
        let (input, rows) = (self.clone(), Rows { schema: Arc::clone(schema), key: Vec::new(), batches });
        let typed = rows.map_batches(Arc::clone(schema), move |batch, before| {
            let typed = |Column { field, source, form, .. }: &Column| {
                let stored = batch.column(sources.partition_point(|other| other < source));
                if let (Form::Unpadded, Some(text)) = (form, stored.as_string_opt::<i32>()) {
                    return Ok(Arc::new(
                        text.iter().map(|text| Some(text?.trim_end_matches(' '))).collect::<StringArray>(),
                    ) as ArrayRef);
                }
                let stored_as = input.table.schema.field(*source);
                let values = match form {
                    Form::Examined => rare::check(stored).map(|()| mixed::plain_values(stored, stored_as)),
                    _ => Ok(Arc::clone(stored)),
                };
                values
                    .and_then(|values| convert_column(&values, stored_as, field.data_type()))
                    .map_err(|misfit| misfit.at(field.name(), &describe(field.data_type()), before, FIX))
            };
            input.columns.iter().map(typed).collect()
        });
        Ok(typed.batches)
    }
}

/// A decimal type that holds every value of a column with no fixed scale.
async fn decimal_for(table: &Table, source: usize, sifts: bool) -> Result<DataType> {
    let name = table.schema.field(source).name();
    let (mut batches, mut before, mut whole, mut scale) = ((table.scan)(vec![source], BATCH_ROWS)?, 0, 0, 0);
    while let Some(batch) = batches.try_next().await? {
        let texts = respelled(batch.column(0), table.schema.field(source))
            .map_err(|misfit| misfit.at(name, "numeric", before, FIX))?;
        for (row, text) in texts.as_string::<i32>().iter().enumerate() {
            let Some(text) = text else { continue };
            let misfit = |cause| Misfit::new(row, cause).at(name, "numeric", before, FIX);
            match Number::parse(text)
                .map(|number| (whole.max(number.whole_digits()), scale.max(number.scale())))
            {
                Some(needed) if needed.0 + needed.1 <= SqlType::MAX_PRECISION.into() => {
                    (whole, scale) = needed
                }
                _ if sifts => {}
                Some(_) => return Err(misfit("a map computes with 38 digits, and the column needs more")),
                None => return Err(misfit("a map cannot compute with NaN or infinity")),
            }
        }
        before += batch.num_rows() as u64;
    }
    let decimal = SqlType::decimal(SqlType::MAX_PRECISION.into(), scale);
    decimal.map(SqlType::data_type).ok_or_else(|| fault!(Internal, "no decimal type has scale {scale}"))
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table.name)
    }
}

#[async_trait]
impl TableProvider for Input {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.columns.iter().map(|column| column.field.clone()).collect::<Vec<_>>()))
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let mut input = self.clone();
        if let Some(projection) = projection {
            input.columns = projection.iter().map(|index| self.columns[*index].clone()).collect();
        }
        let schema = input.schema();
        let partition = Arc::new(Partition { schema: Arc::clone(&schema), input });
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![partition], None, [], false, limit)?))
    }
}

#[derive(Debug)]
struct Partition {
    schema: SchemaRef,
    input: Input,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (input, schema) = (self.input.clone(), Arc::clone(&self.schema));
        // Reading starts at the first poll, not while the other side of a join is still being built.
        let batches = stream::once(async move { input.read(&schema, task.session_config().batch_size()) })
            .try_flatten();
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            batches.map_err(error::wrap).boxed(),
        ))
    }
}
