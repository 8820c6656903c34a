//! A work table as DataFusion sees it.

use std::fmt;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_types::{
    BATCH_ROWS, Flow, Misfit, Number, Result, Rows, SqlType, Tags, convert, describe, fault,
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
}

#[derive(Clone)]
pub(crate) struct Input {
    pub table: Table,
    pub columns: Vec<Column>,
}

impl Input {
    /// Gives text that spells another type that type, if one of the SQL's `words` names its column.
    pub(crate) async fn new(table: Table, words: &[String]) -> Result<Self> {
        let mut columns = Vec::new();
        for (source, field) in table.schema.fields().iter().enumerate() {
            let data_type = match field.meaning().filter(|_| words.contains(field.name())) {
                Some(SqlType::Numeric) => decimal_for(&table, source).await?,
                Some(meaning) => meaning.data_type(),
                None => field.data_type().clone(),
            };
            columns.push(Column { field: Field::new(field.name(), data_type, true), source });
        }
        Ok(Self { table, columns })
    }

    /// The work table's column behind the one that SQL calls `name`.
    pub(crate) fn origin(&self, name: &str) -> Option<&Field> {
        self.columns
            .iter()
            .find(|column| column.field.name() == name)
            .map(|column| self.table.schema.field(column.source))
    }

    fn read(&self, schema: &SchemaRef, batch_rows: usize) -> Result<Flow<arrow::array::RecordBatch>> {
        let mut sources: Vec<usize> = self.columns.iter().map(|column| column.source).collect();
        sources.sort_unstable();
        sources.dedup();
        let batches = (self.table.scan)(sources.clone(), batch_rows)?;
        let (input, rows) = (self.clone(), Rows { schema: Arc::clone(schema), key: Vec::new(), batches });
        let typed = rows.map_batches(Arc::clone(schema), move |batch, before| {
            let typed = |Column { field, source }: &Column| {
                convert(batch.column(sources.partition_point(|other| other < source)), field.data_type())
                    .map_err(|misfit| misfit.at(field.name(), &describe(field.data_type()), before, FIX))
            };
            input.columns.iter().map(typed).collect()
        });
        Ok(typed.batches)
    }
}

/// A decimal type that holds every value of a column with no fixed scale.
async fn decimal_for(table: &Table, source: usize) -> Result<DataType> {
    let name = table.schema.field(source).name();
    let (mut batches, mut before, mut whole, mut scale) = ((table.scan)(vec![source], BATCH_ROWS)?, 0, 0, 0);
    while let Some(batch) = batches.try_next().await? {
        for (row, text) in batch.column(0).as_string::<i32>().iter().enumerate() {
            let Some(text) = text else { continue };
            let misfit = |cause| Misfit::new(row, cause).at(name, "numeric", before, FIX);
            let number =
                Number::parse(text).ok_or_else(|| misfit("a map cannot compute with NaN or infinity"))?;
            (whole, scale) = (whole.max(number.whole_digits()), scale.max(number.scale()));
            if whole + scale > SqlType::MAX_PRECISION.into() {
                return Err(misfit("a map computes with 38 digits, and the column needs more"));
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
