//! Plans and starts one query in a DataFusion session of its own.

use std::sync::Arc;

use datafusion::catalog::MemorySchemaProvider;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use futures::{StreamExt, TryStreamExt};
use rowferry_types::{Rejects, Result, Rows, Sieve};

use crate::input::Input;
use crate::row_by_row::Feeder;
use crate::{Mapper, Table, error, lineage, memory, output, rewrite};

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
    pub(crate) fn new(sql: String, inputs: Vec<Table>) -> Self {
        Self { sql, inputs: inputs.into_iter().map(Input::new).collect(), shape: None }
    }

    /// A first plan shows which columns the query computes with, and that decides their types.
    pub(crate) async fn settle(&mut self, mapper: &Mapper, sifts: bool) -> Result<()> {
        let (drafted, (_, draft)) = (self.inputs.clone(), self.plan(mapper).await.map_err(error::planning)?);
        let examined = lineage::examined(&draft, &drafted).map_err(error::planning)?;
        for input in &mut self.inputs {
            input.settle(&examined, sifts).await?;
        }
        Ok(())
    }

    pub(crate) async fn start(mut self, mapper: &Mapper, rejects: &Rejects) -> Result<Rows> {
        let sifts = self.shape.is_some() && rejects.are_kept();
        self.settle(mapper, sifts).await?;
        let feeder =
            self.inputs.first_mut().filter(|_| sifts).map(|input| Feeder::take_over(&mut input.table));
        let planned = async {
            let (state, logical) = self.plan(mapper).await?;
            let physical = state.create_physical_plan(&rewrite::plan(logical.clone())?).await?;
            Ok((logical, physical, state.task_ctx()))
        };
        let (logical, physical, task) = planned.await.map_err(error::planning)?;
        let schema = output::schema(&self, &logical, &physical.schema())?;
        let output = Arc::clone(&schema);
        let execute = move |sieve| {
            let results =
                execute_stream(Arc::clone(&physical), Arc::clone(&task)).map_err(error::planning)?;
            let rows = Rows {
                schema: results.schema(),
                key: Vec::new(),
                batches: results.map_err(error::running).boxed(),
            };
            Ok(output::store(rows, Arc::clone(&output), sieve).batches)
        };
        let batches = match feeder {
            Some(feeder) => feeder.sift(rejects.sieve(), move || execute(Sieve::default()))?,
            None => execute(rejects.sieve())?,
        };
        Ok(Rows { schema, key: self.shape.map(|shape| shape.key).unwrap_or_default(), batches })
    }

    pub(crate) async fn plan(
        &self,
        mapper: &Mapper,
    ) -> datafusion::error::Result<(SessionState, LogicalPlan)> {
        let state = self.session(mapper)?;
        let plan = state.create_logical_plan(&self.sql).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        Ok((state, plan))
    }

    fn session(&self, mapper: &Mapper) -> datafusion::error::Result<SessionState> {
        let input_bytes = self.inputs.iter().fold(0, |sum: u64, input| sum.saturating_add(input.table.bytes));
        let joined_row_bytes = self
            .inputs
            .iter()
            .map(|input| input.table.bytes / input.table.rows.max(1))
            .fold(0, u64::saturating_add);
        let mut config = SessionConfig::new()
            // No step has this name.
            .with_default_catalog_and_schema("datafusion", "_")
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
        let context =
            SessionContext::new_with_state(state.with_type_planner(Arc::new(rewrite::Types)).build());
        for input in &self.inputs {
            if let Some((step, catalog)) = input.table.within.as_ref().zip(context.catalog("datafusion"))
                && catalog.schema(step).is_none()
            {
                catalog.register_schema(step, Arc::new(MemorySchemaProvider::new()))?;
            }
            context.register_table(input.reference(), Arc::new(input.clone()))?;
        }
        Ok(context.state())
    }
}
