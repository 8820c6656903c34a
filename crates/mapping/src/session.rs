//! Plans and starts one query in a DataFusion session of its own.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::TableReference;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use futures::{StreamExt, TryStreamExt};
use rowferry_job::sql;
use rowferry_types::{Flow, Result, Rows};

use crate::input::Input;
use crate::{Mapper, Table, checked, error, memory, output};

/// A hash join cannot spill, so it is used only if the memory limit is this many times the input.
const HASH_JOIN_GROWTH: u64 = 8;
/// DataFusion plans the kind of join that spills only for two partitions or more.
const PARTITIONS: usize = 2;

pub(crate) struct Query {
    pub sql: String,
    pub inputs: Vec<Input>,
    pub shape: Option<Shape>,
}

/// Marks a query that keeps its input's rows apart and in order, and with them its key and NOT NULLs.
pub(crate) struct Shape {
    pub key: Vec<String>,
}

impl Query {
    pub(crate) async fn over(text: &str, tables: Vec<Table>) -> Result<Self> {
        let (words, mut inputs) = (sql::words(text), Vec::new());
        for table in tables {
            inputs.push(Input::new(table, &words).await?);
        }
        Ok(Self { sql: text.to_owned(), inputs, shape: None })
    }

    pub(crate) async fn start(self, mapper: &Mapper) -> Result<Rows> {
        let state = self.session(mapper).map_err(error::planning)?;
        let plan = async {
            let logical = state.create_logical_plan(&self.sql).await?;
            SQLOptions::new()
                .with_allow_ddl(false)
                .with_allow_dml(false)
                .with_allow_statements(false)
                .verify_plan(&logical)?;
            let physical = state.create_physical_plan(&checked::arithmetic(logical.clone())?).await?;
            Ok((logical, execute_stream(physical, state.task_ctx())?))
        };
        let (logical, results) = plan.await.map_err(error::planning)?;
        let schema = results.schema();
        let batches: Flow<RecordBatch> = results.map_err(error::running).boxed();
        output::finish(&self, &logical, Rows { schema, key: Vec::new(), batches })
    }

    fn session(&self, mapper: &Mapper) -> datafusion::error::Result<SessionState> {
        let input_bytes = self.inputs.iter().fold(0, |sum: u64, input| sum.saturating_add(input.table.bytes));
        let joined_row_bytes = self
            .inputs
            .iter()
            .map(|input| input.table.bytes / input.table.rows.max(1))
            .fold(0, u64::saturating_add);
        let mut config = SessionConfig::new()
            .with_target_partitions(if self.shape.is_some() { 1 } else { PARTITIONS })
            // Keeps the order of rows where the query does nothing to change it.
            .with_round_robin_repartition(false)
            .with_batch_size(memory::batch_rows(mapper.memory, joined_row_bytes))
            .with_sort_spill_reservation_bytes(0);
        let options = config.options_mut();
        options.sql_parser.enable_ident_normalization = false;
        options.sql_parser.parse_float_as_decimal = true;
        options.sql_parser.map_string_types_to_utf8view = false;
        options.optimizer.prefer_hash_join =
            input_bytes.saturating_mul(HASH_JOIN_GROWTH) <= mapper.memory as u64;
        options.set("datafusion.execution.time_zone", "UTC")?;

        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(memory::Pool::new(mapper.memory)))
            .with_temp_file_path(&mapper.spill_folder)
            .with_max_temp_directory_size(u64::MAX)
            .build_arc()?;
        let state =
            SessionStateBuilder::new().with_config(config).with_runtime_env(runtime).with_default_features();
        let context = SessionContext::new_with_state(state.build());
        for input in &self.inputs {
            context
                .register_table(TableReference::bare(input.table.name.as_str()), Arc::new(input.clone()))?;
        }
        let mut state = context.state();
        // `now()` must fit the microseconds that targets keep.
        let started = &mut state.execution_props_mut().query_execution_start_time;
        *started = started
            .and_then(|now| arrow::temporal_conversions::timestamp_us_to_datetime(now.timestamp_micros()))
            .map(|now| now.and_utc());
        Ok(state)
    }
}
