//! The entry point of the crate: it starts maps, on threads that are kept apart from the rest of the process.
//!
//! A *map* is a step that computes a table from other tables with SQL. *Rejects* are the bad rows that `on_error` sets
//! aside.

use std::path::PathBuf;
use std::sync::LazyLock;

use rowferry_core::{Code, OrFault, Result};
use rowferry_data::{Rejects, Rows};
use rowferry_job::Map;
use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::cluster::Remote;
use crate::query::Query;
use crate::session::Resources;
use crate::table::Table;
use crate::{cluster, local};

/// The threads for maps. DataFusion computes inside its futures, which would starve the network connections of the
/// main runtime. The stacks are large because planning recurses over expressions.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().thread_name("map").thread_stack_size(16 << 20).enable_all().build()
});

/// Runs maps. Each method returns once the result's columns are known, and the rows are computed as they are read.
#[derive(Clone, Debug)]
pub struct Mapper {
    /// The bytes that each map may use for its sorts, groups and joins.
    pub memory: usize,
    /// The folder for the temporary files of a map that needs more than `memory`.
    pub spill_folder: PathBuf,
}

impl Mapper {
    /// Runs a map in this process.
    ///
    /// With `set` and `where`, a row on which the SQL fails goes to `rejects`. With `sql`, an error cannot be traced
    /// to an input row, so only a result that does not fit its column is rejected.
    pub async fn run(&self, map: &Map, inputs: Vec<Table>, rejects: &Rejects) -> Result<Rows> {
        let resources = self.resources();
        let map = map.clone();
        let rejects = rejects.clone();
        on_map_threads(async move {
            let query = match &map {
                Map::Sql { query, .. } => Query::from_sql(query.clone(), inputs),
                Map::Shape { set, filter } => {
                    Query::from_set_and_where(set.iter().collect(), filter.as_deref(), inputs)?
                }
                Map::Route(_) => return Err(rowferry_core::fault!(Internal, "routing is not a query")),
            };
            local::run(query, &resources, &rejects).await
        })
        .await
    }

    /// Runs a query on a cluster, which is a remote DataFusion. Only the planning happens in this process.
    pub async fn run_on(
        &self,
        mut remote: impl Remote + 'static,
        sql: &str,
        inputs: Vec<Table>,
        rejects: &Rejects,
    ) -> Result<Rows> {
        let query = Query::from_sql(sql.into(), inputs);
        let resources = self.resources();
        let rejects = rejects.clone();
        on_map_threads(async move { cluster::run(query, &mut remote, &resources, &rejects).await }).await
    }

    /// Applies a transfer's `where` to the rows of a source that cannot do so itself.
    pub async fn filter(&self, rows: Rows, condition: &str, rejects: &Rejects) -> Result<Rows> {
        let map = Map::Shape { set: Default::default(), filter: Some(condition.to_owned()) };
        self.run(&map, vec![Table::once(rows)], rejects).await
    }

    fn resources(&self) -> Resources {
        Resources { memory: self.memory, spill_folder: self.spill_folder.clone() }
    }
}

/// Runs the start of a map on [`RUNTIME`], and aborts it if the caller stops waiting.
async fn on_map_threads(start: impl Future<Output = Result<Rows>> + Send + 'static) -> Result<Rows> {
    let runtime = RUNTIME.as_ref().or_fault(Code::Internal, "start the threads for maps")?;
    let task = AbortOnDropHandle::new(runtime.spawn(start.in_current_span()));
    task.await.or_fault(Code::Internal, "plan the map")?
}
