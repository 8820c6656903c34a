//! One attempt at a transfer, a map or a load.

mod transfer;

use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use futures::{StreamExt, TryStreamExt};
use rowferry_job::{Action, Load, Map};
use rowferry_load::{Attempt, Entry, Receipt};
use rowferry_mapping::Table;
use rowferry_proto::v1;
use rowferry_types::{BATCH_ROWS, Counts, Lease, Meter, Result, Rows, fault};
use rowferry_worktable::{Manifest, WorkTables, encode, scan};

use crate::Agent;

/// While one segment waits for its acknowledgement, the next keeps the link busy.
const SEGMENTS_IN_FLIGHT: usize = 2;

struct Step<'a> {
    agent: &'a Agent,
    lease: Lease,
    tables: Arc<dyn WorkTables>,
    meter: &'a Meter,
}

impl Agent {
    pub(crate) async fn run_step(
        &self,
        assignment: v1::Assignment,
        meter: &Meter,
        leave: BoxFuture<'static, Result<()>>,
    ) -> Result<()> {
        let lease: Lease = assignment.lease.parse()?;
        let step = Step { agent: self, tables: self.link.work_tables(&lease, meter), lease, meter };
        let action = Action::try_from(assignment.action.unwrap_or_default())?;
        self.connections.check(&action)?;
        let done = match &action {
            Action::Transfer(transfer) => step.transfer(transfer).await,
            Action::Map(map) => step.map(map, &assignment.inputs).await,
            Action::Load(load) => step.load(load, &assignment.inputs, assignment.ledger, leave).await,
        };
        done.map_err(|fault| match (action.connection(), action.table()) {
            (Some(connection), Some(table)) => fault.within(format_args!("`{table}` in `{connection}`")),
            (Some(connection), None) => fault.within(format_args!("query on `{connection}`")),
            (None, _) => fault,
        })
    }
}

impl Step<'_> {
    async fn map(&self, map: &Map, inputs: &[v1::StepInput]) -> Result<()> {
        let tables = try_join_all(inputs.iter().map(|input| self.input(input))).await?;
        let read: u64 = tables.iter().map(|table| table.rows).sum();
        let written = self.store(self.agent.mapper.run(map, tables).await?).await?;
        // A query may scan an input twice or stop early; what it was given is what it read.
        let skipped = if matches!(map, Map::Shape { .. }) { read.saturating_sub(written) } else { 0 };
        self.meter.update(|counts| (counts.read, counts.skipped) = (read, skipped));
        Ok(())
    }

    async fn load(
        &self,
        load: &Load,
        inputs: &[v1::StepInput],
        ledger: Option<v1::LedgerEntry>,
        leave: BoxFuture<'static, Result<()>>,
    ) -> Result<()> {
        let ([input], Some(v1::LedgerEntry { stream, generation, batch, in_doubt })) = (inputs, ledger)
        else {
            return Err(fault!(Internal, "a load needs one input and a ledger entry"));
        };
        let target = rowferry_connectors::target(self.agent.connections.get(&load.connection)?, load).await?;
        let table = self.input(input).await?;
        let rows = table.rows;
        self.meter.update(|counts| counts.expected = rows);
        let input =
            self.computed(table, load).await.map_err(|fault| fault.within("`columns`"))?.metered(self.meter);
        let entry = Entry { stream, generation, batch, run: self.lease.run.clone(), in_doubt };
        let receipt =
            rowferry_load::run(target, Attempt { load: load.clone(), entry, input, rows, leave }).await?;
        self.meter.update(|counts| {
            let Receipt { skipped, inserted, updated, deleted, unchanged, unmatched } = receipt;
            *counts = Counts {
                read: rows,
                written: rows.saturating_sub(skipped),
                skipped,
                inserted,
                updated,
                deleted,
                unchanged,
                unmatched,
                ..*counts
            };
        });
        Ok(())
    }

    /// A load's input, with the expressions of its `columns` as columns of their targets' names.
    async fn computed(&self, table: Table, load: &Load) -> Result<Rows> {
        if load.columns.values().all(Option::is_none) {
            let batches = (table.scan)((0..table.schema.fields().len()).collect(), BATCH_ROWS)?;
            return Ok(Rows { schema: table.schema, key: table.key, batches });
        }
        let set = load
            .columns
            .iter()
            .filter_map(|(column, source)| Some((column.clone(), source.clone()?)))
            .collect();
        Ok(Rows {
            key: table.key.clone(),
            ..self.agent.mapper.run(&Map::Shape { set, filter: None }, vec![table]).await?
        })
    }

    async fn input(&self, input: &v1::StepInput) -> Result<Table> {
        let (tables, lease) = (Arc::clone(&self.tables), input.work_table.parse::<Lease>()?);
        let manifest = tables.manifest(&lease).await?;
        let (schema, key, bytes, rows) =
            (manifest.arrow_schema()?, manifest.key.clone(), manifest.decoded_bytes(), manifest.rows);
        let scan = Arc::new(move |columns, batch_rows| {
            scan(Arc::clone(&tables), lease.clone(), &manifest, columns, batch_rows)
        });
        Ok(Table { name: input.name.clone(), schema, key, rows, bytes, scan })
    }

    /// Writes and seals this attempt's work table, and returns how many rows it has.
    async fn store(&self, rows: Rows) -> Result<u64> {
        if rows.schema.fields().is_empty() {
            return Err(fault!(Unsupported, "the table has no columns; select at least one"));
        }
        let mut manifest = Manifest::full(&rows.schema, rows.key.clone())?;
        let segments = encode(rows.metered(self.meter));
        let segments = match &self.agent.spool {
            Some(spool) => spool.buffer(segments),
            None => segments,
        };
        let put = async |segment: Result<rowferry_worktable::Segment>| {
            let segment = segment?;
            self.tables.put(&self.lease, &segment).await?;
            self.meter.update(|counts| counts.written += segment.info().rows);
            Ok::<_, rowferry_types::Fault>(segment.info())
        };
        manifest.segments = segments.map(put).buffered(SEGMENTS_IN_FLIGHT).try_collect().await?;
        manifest.rows = self.meter.counts().read;
        self.tables.seal(&self.lease, &manifest).await?;
        Ok(manifest.rows)
    }
}
