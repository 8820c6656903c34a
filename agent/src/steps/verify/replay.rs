//! Works out, on the source's host, which rows a target should hold. It reads the whole source from one snapshot, and
//! passes the rows through the job's steps from the transfer to the load, without storing anything.

use std::sync::Arc;

use rowferry_connector::source::{Request, Source};
use rowferry_core::{Meter, Result};
use rowferry_data::{Rejects, Rows, SqlType, Tags};
use rowferry_job::{Action, Map, TableName, Transfer};
use rowferry_mapping::{Mapper, Table};
use rowferry_proto::v1;

use super::scratch::write_to_scratch;
use crate::steps::context::{Attempt, TableWork};
use crate::steps::gather;
use crate::steps::load_target::load_for_table;
use crate::steps::route::keep_routed_rows;
use crate::steps::script::StepScript;
use crate::steps::transfer::{read_without_position, request_for, table_names};

#[derive(Clone)]
pub(super) struct Replay {
    source: Arc<dyn Source>,
    transfer: Transfer,
    /// The transfer comes first, then any maps, and the load last.
    steps: Vec<ReplayedStep>,
}

#[derive(Clone)]
struct ReplayedStep {
    /// The verifying attempt, with the replayed step's action and a meter that nobody reads.
    attempt: Attempt,
    script: StepScript,
}

impl Replay {
    /// Reads the scripts' lookups, and opens the source.
    pub(super) async fn open(
        attempt: &Attempt,
        transfer: &Transfer,
        verification: &v1::Verification,
    ) -> Result<Self> {
        let transfer = Transfer { cursor: None, resumes: false, ..transfer.clone() };
        let mut steps = vec![ReplayedStep::prepare(attempt, Action::Transfer(transfer.clone())).await?];
        // The trail is the steps after the transfer: any maps, and then the load.
        for action in &verification.trail {
            steps.push(ReplayedStep::prepare(attempt, Action::try_from(action.clone())?).await?);
        }
        Ok(Self { source: attempt.open_source(&transfer).await?, transfer, steps })
    }

    pub(super) fn table_names(&self) -> Vec<Option<String>> {
        table_names(self.source.as_ref(), &self.transfer)
    }

    /// Whether a user's name `wanted` means the source's `table` or its target. The schema may be left out.
    pub(super) fn is_named(&self, table: &str, wanted: &str) -> bool {
        let load = self.steps.iter().find_map(|step| match &*step.attempt.action {
            Action::Load(load) => load_for_table(load, Some(table)).ok(),
            _ => None,
        });
        let is_wanted =
            |name: &str| name == wanted || name.parse::<TableName>().is_ok_and(|name| name.name == wanted);
        is_wanted(table) || load.is_some_and(|load| is_wanted(load.destination.name()))
    }

    /// Reads one table as it would reach the load's sink. Each call reads it again, from the same snapshot.
    pub(super) async fn rows(
        &self,
        table: &Option<String>,
        columns_only: bool,
        rejects: &Rejects,
    ) -> Result<Rows> {
        let work_in = |attempt: &Attempt| TableWork {
            name: table.clone(),
            meter: attempt.whole.meter.clone(),
            rejects: rejects.clone(),
        };
        let request = Request { columns_only, ..request_for(&self.transfer, table.clone()) };
        let reading = &self.steps[0].attempt;
        let read = read_without_position(reading, &work_in(reading), self.source.as_ref(), request).await?;
        let mut rows = if columns_only { read.rows.first(0) } else { read.rows };
        for ReplayedStep { attempt, script } in &self.steps {
            let mapper = &attempt.host.mapper;
            match &*attempt.action {
                Action::Transfer(_) => {}
                Action::Map(Map::Route(routing)) => rows = keep_routed_rows(rows, routing)?,
                Action::Map(map) => rows = run_map(mapper, rows, map, rejects).await?,
                Action::Load(load) => {
                    let set = load.expressions();
                    if !set.is_empty() {
                        let key = rows.key.clone();
                        rows = Rows {
                            key,
                            ..run_map(mapper, rows, &Map::Shape { set, filter: None }, rejects).await?
                        };
                    }
                }
            }
            rows = script.apply(&work_in(attempt), table.as_deref(), &read.provenance, rows)?;
            if attempt.assignment.is_member && matches!(*attempt.action, Action::Transfer(_)) {
                rows = gather::add_agent_column(rows, attempt.assignment.agent.clone())?;
            }
        }
        Ok(rows)
    }
}

impl ReplayedStep {
    /// Sets up one step's action and script for the replay.
    async fn prepare(verifying: &Attempt, mut action: Action) -> Result<Self> {
        // Only the transfer's connections have been checked against this host's permissions, so a load's lookups
        // must not be read here.
        if let Action::Load(load) = &mut action
            && let Some(script) = &mut load.script
        {
            script.lookups.clear();
        }
        let mut attempt = Attempt { action: Arc::new(action), ..verifying.clone() };
        attempt.whole.meter = Meter::default();
        Ok(Self { script: StepScript::prepare(&attempt).await?, attempt })
    }
}

/// Runs a map over a stream of rows. A map scans a number with no fixed scale twice, first to measure it, so rows with
/// such a column are written to a scratch file.
async fn run_map(mapper: &Mapper, rows: Rows, map: &Map, rejects: &Rejects) -> Result<Rows> {
    let is_scanned_twice = rows.schema.fields().iter().any(|field| field.meaning() == Some(SqlType::Numeric));
    let table = if is_scanned_twice {
        write_to_scratch(rows, &mapper.spill_folder).await?
    } else {
        Table::once(rows)
    };
    mapper.run(map, vec![table], rejects).await
}
