//! Runs a step's Lua script over its rows.
//!
//! Each of the step's tables gets its own instance of the script. All instances share the *lookups*, which are tables
//! read into memory beforehand. A script may keep values between runs in its buffer `X`, which the coordinator stores
//! with the step's position (how far it has read), and which is called the script's state here.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use indexmap::IndexMap;
use rowferry_core::{Position, Result, ScriptState};
use rowferry_data::Rows;
use rowferry_data::changes::Provenance;
use rowferry_job::{Action, Lookup, Side, TableName};
use rowferry_script::ScriptContext;

use super::columns::read_side_table;
use super::context::{Attempt, TableWork};

/// A step's script, ready to run. For a step without one, it passes rows on unchanged.
#[derive(Clone)]
pub(super) struct StepScript {
    attempt: Attempt,
    lookups: Arc<IndexMap<String, rowferry_script::Lookup>>,
    /// The position that the last run has left, with the states to start from.
    start: Arc<Position>,
    /// The state of each table's instance, by the table's name at the source.
    states: Arc<Mutex<BTreeMap<Option<String>, ScriptState>>>,
    /// Whether the script uses `X`, so that its state must be stored.
    pub keeps_state: bool,
}

impl StepScript {
    /// Reads the script's lookups.
    pub(super) async fn prepare(attempt: &Attempt) -> Result<Self> {
        let mut lookups = IndexMap::new();
        let mut keeps_state = false;
        if let Some(script) = attempt.action.script() {
            for (name, Lookup { transfer, key }) in &script.lookups {
                let read = async {
                    rowferry_script::Lookup::read(read_side_table(attempt, transfer).await?, key.clone())
                        .await
                };
                let lookup = read.await.map_err(|fault| fault.within(format_args!("lookup `{name}`")))?;
                lookups.insert(name.clone(), lookup);
            }
            // An assignment does not carry what the check of the job found, so the program is examined again.
            keeps_state = rowferry_script::keeps_x(&script.program);
        }
        Ok(Self {
            attempt: attempt.clone(),
            lookups: Arc::new(lookups),
            start: Arc::new(attempt.position()?),
            states: Arc::default(),
            keeps_state,
        })
    }

    /// Returns the name under which the last run kept the state of `table`, which another site may have called by
    /// another schema.
    pub(super) fn namesake(&self, table: &str) -> String {
        let mut known = self.start.tables.keys();
        match known.find(|other| TableName::are_namesakes(other, table)) {
            Some(other) if !self.start.tables.contains_key(table) => other.clone(),
            _ => table.into(),
        }
    }

    /// A handle on the state of one table's instance, which changes as the script runs.
    pub(super) fn state(&self, table: Option<&str>) -> ScriptState {
        let from_last_run = || ScriptState::new(self.start.of(table).and_then(|position| position.x.clone()));
        let mut states = self.states.lock().unwrap_or_else(PoisonError::into_inner);
        states.entry(table.map(Into::into)).or_insert_with(from_last_run).clone()
    }

    /// Passes rows through the script. `table` is their table's name at the source, if there are several. In a load,
    /// that is not the name in `work`, which is the target's.
    pub(super) fn apply(
        &self,
        work: &TableWork,
        table: Option<&str>,
        provenance: &Provenance,
        rows: Rows,
    ) -> Result<Rows> {
        let Attempt { action, assignment, script_inputs, .. } = &self.attempt;
        let Some(script) = action.script() else { return Ok(rows) };
        let (side, of_changes) = match &**action {
            Action::Load(load) => (Side::Target, load.of_changes),
            action => (Side::Source, action.sends_changes()),
        };
        script_inputs.record(table, &rows.schema);
        let agent = if provenance.of_fleet { None } else { provenance.agents.keys().next().cloned() };
        let facts = vec![
            ("mode", Some(if of_changes { "journal" } else { "extract" }.into())),
            ("job", Some(assignment.job.clone())),
            ("run", Some(provenance.run.clone())),
            ("agent", agent),
            ("table", provenance.table.clone()),
        ];
        let setting = ScriptContext {
            side,
            of_changes,
            facts,
            lookups: Arc::clone(&self.lookups),
            memory: self.state(table),
            meter: work.meter.clone(),
            reject_handler: work.rejects.handler(),
            traces: assignment.trace,
            withholds: assignment.withhold,
        };
        rowferry_script::run(&script.program, rows, setting)
    }

    /// Puts each table's present state into `position`, for the next run.
    pub(super) fn save_states(&self, mut position: Position) -> Position {
        if !self.keeps_state {
            return position;
        }
        for (table, state) in self.states.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let table_position = position.for_table_mut(table.as_deref());
            table_position.x = state.get();
            // The script has run, so an `X` that a user set by hand no longer takes precedence over the target's.
            table_position.overrides = false;
        }
        position
    }
}
