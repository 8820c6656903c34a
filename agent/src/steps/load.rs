//! A load, its plan, a look at its target, or the removal of a transient one.

use futures::FutureExt;
use futures::future::BoxFuture;
use rowferry_connectors::{Intent, Request};
use rowferry_job::{Action, Destination, Load, Map, Origin, Transfer};
use rowferry_load::{Attempt, Entry, Receipt, Terms};
use rowferry_mapping::Table;
use rowferry_proto::v1::Purpose;
use rowferry_types::{Counts, Result, Rows, fault};

use super::{Findings, Step, sample, whole};

impl Step {
    pub(super) async fn load(&self, load: &Load, leave: BoxFuture<'static, Result<()>>) -> Result<Findings> {
        let (connection, purpose) =
            (self.agent.connections.get(&load.connection)?, self.assignment.purpose());
        if purpose == Purpose::Sample {
            let rows = rowferry_connectors::read(connection, &Request::new(read_back(load))).await?.rows;
            let sample = sample::of(rows.first(self.assignment.limit.unwrap_or_default())).await?;
            return Ok(Findings { sample: Some(sample), ..Findings::default() });
        }
        let intent = if purpose == Purpose::Plan { Intent::Look } else { Intent::Write };
        let (target, mut entry) =
            (rowferry_connectors::target(connection, load, intent).await?, self.entry()?);
        if purpose == Purpose::Discard {
            return rowferry_load::discard(target, &entry, self.assignment.was_loaded)
                .await
                .map(|()| Findings::default());
        }
        let (mut tables, gaps) = self.inputs().await?;
        let table = tables.pop().ok_or_else(|| fault!(Internal, "a load needs an input"))?;
        if gaps.is_delta && (load.load_type == rowferry_job::LoadType::Replace || load.scd.close_missing) {
            return Err(fault!(
                Refused,
                "the input has only new rows, and the load would erase the others; use `upsert`"
            ));
        }
        entry.follows = entry.follows.filter(|_| gaps.is_delta);
        let rows = table.rows;
        self.meter.update(|counts| counts.expected = rows);
        let input =
            self.computed(table, load).await.map_err(|fault| fault.within("`columns`"))?.metered(&self.meter);
        let (scratch, rejects) = (self.agent.mapper.spill_folder.clone(), self.rejects.clone());
        let terms =
            Terms { load: load.clone(), entry, rows, rejected_upstream: gaps.rejected, rejects, scratch };
        // No row is left out of a commit before it is kept elsewhere.
        let (step, action) = (self.clone(), Action::Load(load.clone()));
        let leave = async move { step.keep_rejects(&action).await.and(Ok(leave))?.await }.boxed();
        let attempt = Attempt { terms, input, leave };
        if purpose == Purpose::Plan {
            let forecast =
                rowferry_load::plan(target, Attempt { leave: async { Ok(()) }.boxed(), ..attempt }).await?;
            return Ok(Findings { plan: Some(self.plan_of_load(load, forecast)?), ..Findings::default() });
        }
        let Receipt { skipped, rejected, inserted, updated, deleted, unchanged, unmatched } =
            rowferry_load::run(target, attempt).await?;
        self.meter.update(|counts| {
            let written = rows.saturating_sub(skipped + rejected);
            *counts = Counts {
                read: rows,
                written,
                skipped,
                rejected,
                inserted,
                updated,
                deleted,
                unchanged,
                unmatched,
                ..*counts
            };
        });
        Ok(Findings::default())
    }

    fn entry(&self) -> Result<Entry> {
        let entry =
            self.assignment.ledger.clone().ok_or_else(|| fault!(Internal, "a load needs a ledger entry"))?;
        Ok(Entry {
            run: entry.run.parse()?,
            stream: entry.stream,
            generation: entry.generation,
            batch: entry.batch,
            in_doubt: entry.in_doubt,
            follows: entry.follows,
        })
    }

    /// A load's input, with the expressions of its `columns` as columns of their targets' names.
    async fn computed(&self, table: Table, load: &Load) -> Result<Rows> {
        if load.columns.values().all(Option::is_none) {
            return whole(table);
        }
        let set = load
            .columns
            .iter()
            .filter_map(|(column, source)| Some((column.clone(), source.clone()?)))
            .collect();
        let (key, map) = (table.key.clone(), Map::Shape { set, filter: None });
        Ok(Rows { key, ..self.agent.mapper.run(&map, vec![table], &self.rejects).await? })
    }
}

fn read_back(load: &Load) -> Transfer {
    let origin = match &load.destination {
        Destination::Table(table) => Origin::Table(table.clone()),
        Destination::File(file) => Origin::Files(file.clone()),
    };
    let mut options = load.options.clone();
    if matches!(origin, Origin::Files(_)) && load.format().is_ok_and(|format| format.is_text()) {
        options.0.insert("skip_rows".into(), "0".into());
    }
    Transfer {
        access_code: load.access_code,
        format: load.format,
        options,
        ..Transfer::whole(&load.connection, origin)
    }
}
