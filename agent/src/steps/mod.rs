//! One attempt at a transfer, a map or a load.

mod cursor;
mod load;
mod plan;
mod rejects;
mod sample;
mod transfer;

use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use futures::{StreamExt, TryStreamExt};
use rowferry_job::{Action, Map};
use rowferry_mapping::Table;
use rowferry_proto::v1::{self, Purpose};
use rowferry_types::{BATCH_ROWS, Lease, Meter, Position, Rejects, Result, Rows, fault};
use rowferry_worktable::{Contents, Manifest, Shelf, TableId, WorkTables, encode, scan};

use crate::Agent;

/// While one segment waits for its acknowledgement, the next keeps the link busy.
const SEGMENTS_IN_FLIGHT: usize = 2;

#[derive(Clone)]
struct Step {
    agent: Arc<Agent>,
    assignment: Arc<v1::Assignment>,
    lease: Lease,
    tables: Arc<dyn WorkTables>,
    meter: Meter,
    rejects: Rejects,
}

/// What an attempt reports beside its counts.
#[derive(Clone, Default)]
pub(crate) struct Findings {
    pub position: Option<Position>,
    pub plan: Option<v1::StepPlan>,
    pub sample: Option<v1::Sample>,
}

/// How a table falls short of being all of its sources' rows.
#[derive(Clone, Copy, Default)]
struct Gaps {
    is_delta: bool,
    rejected: u64,
}

impl Agent {
    pub(crate) async fn run_step(
        self: &Arc<Self>,
        assignment: v1::Assignment,
        meter: Meter,
        leave: BoxFuture<'static, Result<()>>,
    ) -> Result<Findings> {
        let lease: Lease = assignment.lease.parse()?;
        let action = Action::try_from(assignment.action.clone().unwrap_or_default())?;
        if assignment.purpose() == Purpose::Unspecified {
            return Err(fault!(Unsupported, "this agent does not understand the step; upgrade it"));
        }
        self.connections.check(&action)?;
        let (tables, rejects) = (self.link.work_tables(&lease, &meter), Rejects::up_to(assignment.reject));
        let step =
            Step { agent: Arc::clone(self), assignment: Arc::new(assignment), lease, tables, meter, rejects };
        let done = match &action {
            Action::Transfer(transfer) => step.transfer(transfer).await,
            Action::Map(map) => step.map(map).await,
            Action::Load(load) => step.load(load, leave).await,
        };
        // They show why a step failed, too. Its own fault comes first.
        if done.is_err() && step.keep_rejects(&action).await.is_ok() {
            step.meter.update(|counts| counts.rejected = step.rejects.count());
        }
        done.map_err(|fault| match (action.connection(), action.table()) {
            (Some(connection), Some(table)) => fault.within(format_args!("`{table}` in `{connection}`")),
            (Some(connection), None) => fault.within(format_args!("query on `{connection}`")),
            (None, _) => fault,
        })
    }
}

impl Step {
    async fn map(&self, map: &Map) -> Result<Findings> {
        let (tables, gaps) = self.inputs().await?;
        let read: u64 = tables.iter().map(|table| table.rows).sum();
        let rows = self.agent.mapper.run(map, tables, &self.rejects).await?;
        let findings = self.deliver(rows, gaps, &Action::Map(map.clone()), Vec::new()).await?;
        // A query may scan an input twice or stop early; what it was given is what it read.
        self.meter.update(|counts| {
            let dropped = read.saturating_sub(counts.written + counts.rejected);
            (counts.read, counts.skipped) =
                (read, if matches!(map, Map::Shape { .. }) { dropped } else { 0 });
        });
        Ok(findings)
    }

    /// Does with the rows of a transfer or a map what they were asked for. `risks` are for a plan.
    async fn deliver(
        &self,
        rows: Rows,
        gaps: Gaps,
        action: &Action,
        risks: Vec<(String, String)>,
    ) -> Result<Findings> {
        if rows.schema.fields().is_empty() {
            return Err(fault!(Unsupported, "the table has no columns; select at least one"));
        }
        let mut rows = match self.assignment.limit {
            Some(limit) => rows.first(limit),
            None => rows,
        };
        let mut findings = Findings::default();
        match self.assignment.purpose() {
            Purpose::Sample => return Ok(Findings { sample: Some(sample::of(rows).await?), ..findings }),
            Purpose::Plan => {
                rows.schema = plan::with_origins(&rows.schema, &self.assignment.step);
                findings.plan = Some(self.plan_of_rows(&rows.schema, action, risks)?);
            }
            _ => {}
        }
        let (rows, table) = (rows.metered(&self.meter), Shelf::Rows.of(&self.lease));
        let manifest =
            self.put(&table, rows, |rows| self.meter.update(|counts| counts.written += rows)).await?;
        let (rejected, contents) =
            (self.rejects.count(), if gaps.is_delta { Contents::Delta } else { Contents::Full });
        self.keep_rejects(action).await?;
        let rows = self.meter.counts().read;
        self.tables
            .seal(&table, &Manifest { rows, contents, rejected: gaps.rejected + rejected, ..manifest })
            .await?;
        self.meter.update(|counts| (counts.read, counts.rejected) = (rows + rejected, rejected));
        Ok(findings)
    }

    async fn inputs(&self) -> Result<(Vec<Table>, Gaps)> {
        let input = async |input: &v1::StepInput| self.table(&input.name, input.work_table.parse()?).await;
        let (tables, gaps): (Vec<_>, Vec<_>) =
            try_join_all(self.assignment.inputs.iter().map(input)).await?.into_iter().unzip();
        let is_delta = gaps.iter().any(|gaps| gaps.is_delta);
        Ok((
            tables,
            Gaps { is_delta, rejected: gaps.iter().fold(0, |sum, gaps| sum.saturating_add(gaps.rejected)) },
        ))
    }

    async fn table(&self, name: &str, id: TableId) -> Result<(Table, Gaps)> {
        let (manifest, tables) = (self.tables.manifest(&id).await?, Arc::clone(&self.tables));
        let (schema, key, bytes, rows) =
            (manifest.arrow_schema()?, manifest.key.clone(), manifest.decoded_bytes(), manifest.rows);
        let gaps = Gaps { is_delta: manifest.contents != Contents::Full, rejected: manifest.rejected };
        let scan = Arc::new(move |columns, batch_rows| {
            scan(Arc::clone(&tables), id.clone(), &manifest, columns, batch_rows)
        });
        Ok((Table { name: name.into(), schema, key, rows, bytes, scan }, gaps))
    }

    /// Stores the segments of a table, telling `stored` the rows of each. The manifest is not sealed yet.
    async fn put(&self, table: &TableId, rows: Rows, stored: impl Fn(u64)) -> Result<Manifest> {
        let manifest = Manifest::full(&rows.schema, rows.key.clone())?;
        let segments = match &self.agent.spool {
            Some(spool) => spool.buffer(encode(rows)),
            None => encode(rows),
        };
        let put = async |segment: Result<rowferry_worktable::Segment>| {
            let segment = segment?;
            self.tables.put(table, &segment).await?;
            stored(segment.info().rows);
            Ok::<_, rowferry_types::Fault>(segment.info())
        };
        Ok(Manifest {
            segments: segments.map(put).buffered(SEGMENTS_IN_FLIGHT).try_collect().await?,
            ..manifest
        })
    }

    /// Stores and seals a table of `count` rows that is not the step's result.
    async fn shelve(&self, shelf: Shelf, rows: Rows, count: usize) -> Result<()> {
        let table = shelf.of(&self.lease);
        let manifest = self.put(&table, rows, drop).await?;
        self.tables.seal(&table, &Manifest { rows: count as u64, ..manifest }).await
    }
}

fn whole(table: Table) -> Result<Rows> {
    let batches = (table.scan)((0..table.schema.fields().len()).collect(), BATCH_ROWS)?;
    Ok(Rows { schema: table.schema, key: table.key, batches })
}
