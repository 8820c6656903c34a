//! Turns a parsed job file into a plan, or into an error that points at a line.
//!
//! This file links the steps: their names, their inputs and their order. The modules check the keys of single steps,
//! and then the rules for steps that get only new rows.
//!
//! A *work table* holds the rows that a transfer or a map has produced. A transfer gets only new rows if it has a
//! *cursor*, such as a column that only grows, or is a *journal*, which reads changes from a database's log.

mod agents;
mod aggregates;
mod cursors;
mod keys;
mod load;
mod overrides;
mod route;
mod schedule;
mod script;
mod transfer;

use std::collections::HashSet;

use indexmap::IndexMap;
use rowferry_core::{check_name, suggest};
use rowferry_data::changes;
use serde_saphyr::Location;

use self::keys::{connection, filter, only_if, policy, value};
use crate::context::CheckContext;
use crate::params::Binder;
use crate::syntax::{JobFile, StepEntry, Text};
use crate::yaml::{Checked, JobError, at, parse_duration};
use crate::{
    Action, Destination, Drift, Input, Job, LAST, Load, LoadType, Map, PerAgent, Step, StepKind, sql,
};

/// Checks a job that has been parsed, and fills in its `${param.NAME}` placeholders from `binder`.
pub(crate) fn plan(mut file: JobFile, context: &CheckContext<'_>, binder: &mut Binder<'_>) -> Checked<Job> {
    let mut have_placeholders = Vec::new();
    for entry in &mut file.steps {
        have_placeholders.push(binder.fill(entry)?);
    }
    at(&file.name, check_name("job", &file.name.value))?;
    if file.steps.is_empty() {
        return Err(JobError::new(file.name.referenced, "the job has no steps").with_hint("add a `transfer`"));
    }
    let mut planner = Planner { context, steps: Vec::new(), last: None };
    let mut locations = Vec::new();
    for (entry, has_placeholders) in file.steps.iter().zip(have_placeholders) {
        planner.add(&entry.value, entry.referenced, has_placeholders)?;
        // A load with `route` becomes two steps.
        locations.resize(planner.steps.len(), entry.referenced);
    }
    cursors::group_cursors(&mut planner.steps, &locations)?;
    cursors::describe_loads(&mut planner.steps);
    aggregates::check(&planner.steps, &locations)?;
    let schedule = file.schedule.as_ref().map(schedule::check_schedule).transpose()?;
    only_if(
        &file.schedule,
        binder.names().is_empty(),
        "nobody gives a scheduled run its parameters",
        "remove them, or the schedule",
    )?;
    let fresh_within =
        file.fresh_within.as_ref().map(|key| at(key, parse_duration(&key.value))).transpose()?;
    only_if(
        &file.fresh_within,
        fresh_within.is_none_or(|limit| !limit.is_zero()),
        "with a `fresh_within` of zero, every site is always late",
        "give it a length of time, such as `15m`",
    )?;
    let project = match file.project {
        None => crate::DEFAULT_PROJECT.into(),
        Some(name) if name.value == crate::GLOBAL => {
            return Err(JobError::new(name.referenced, "`global` holds only shared schemas")
                .with_hint("name another project"));
        }
        Some(name) => {
            at(&name, check_name("project", &name.value))?;
            name.value
        }
    };
    Ok(Job {
        name: file.name.value,
        project,
        description: file.description.unwrap_or_default(),
        owner: file.owner.unwrap_or_default(),
        administrator: file.administrator.unwrap_or_default(),
        schedule,
        fresh_within,
        params: binder.names(),
        steps: planner.steps,
    })
}

/// Checks the steps one by one, each against those above it.
struct Planner<'a> {
    context: &'a CheckContext<'a>,
    steps: Vec<Step>,
    /// This step is the default input: the latest transfer or map that does not say `set_last: false`.
    last: Option<usize>,
}

impl Planner<'_> {
    /// Checks one step, and appends it to the plan. `has_placeholders` says that it uses `${agent.NAME}`.
    fn add(&mut self, entry: &StepEntry, location: Location, has_placeholders: bool) -> Checked<()> {
        let (kind, name) = check_kind(entry, location)?;
        self.check_step_name(name)?;
        let (action, inputs) = match kind {
            StepKind::Transfer => {
                (Action::Transfer(transfer::check_transfer(entry, name, self.context)?), Vec::new())
            }
            StepKind::Map => self.plan_map(entry, name)?,
            StepKind::Load => {
                let input = self.default_input(entry, name)?;
                (Action::Load(self.plan_load(entry, name, input.step)?), vec![input])
            }
        };
        let has_tables = entry.tables.is_some()
            || entry.sql.is_none() && inputs.iter().any(|input| self.steps[input.step].has_tables);
        let has_changes = action.sends_changes()
            || entry.sql.is_none() && inputs.iter().any(|input| self.steps[input.step].has_changes);
        let sets_change_column = entry
            .set
            .iter()
            .flat_map(|set| set.value.keys())
            .any(|name| changes::COLUMNS.contains(&name.as_str()));
        only_if(
            &entry.set,
            !(has_changes && sets_change_column),
            "a journal's change columns cannot be set",
            "use another name",
        )?;
        let mut needs: Vec<usize> = inputs.iter().map(|input| input.step).collect();
        for earlier in entry.after.iter().flat_map(|after| &after.value) {
            needs.push(self.earlier_step(earlier)?);
        }
        needs.sort_unstable();
        needs.dedup();
        let (agent, pool) = agents::check_agents(entry, kind, self.context)?;
        only_if(
            &entry.pool,
            !has_placeholders,
            "with `${agent...}`, the step would do something else on each agent of the pool",
            "name an `agent`, or write the value itself",
        )?;
        let per_agent = PerAgent {
            overrides: overrides::check_overrides(entry, &agent)?,
            has_placeholders,
            route: route::check_route(entry, &agent, &action)?,
        };
        if kind != StepKind::Load && value(&entry.set_last).unwrap_or(true) {
            self.last = Some(self.steps.len());
        }
        let mut cursors: Vec<usize> =
            inputs.iter().flat_map(|input| self.steps[input.step].cursors.clone()).collect();
        if entry.cursor.is_some() || action.sends_changes() {
            cursors.push(self.steps.len());
        }
        cursors.sort_unstable();
        cursors.dedup();
        only_if(
            &entry.per_batch,
            !cursors.is_empty(),
            "`per_batch` is for a map that gets only the new rows of a `cursor` or a journal",
            "remove it",
        )?;
        let policy = policy(entry)?;
        let mut step = Step {
            name: name.value.clone(),
            description: value(&entry.description).unwrap_or_default(),
            owner: value(&entry.owner).unwrap_or_default(),
            administrator: value(&entry.administrator).unwrap_or_default(),
            agent,
            pool,
            inputs,
            needs,
            cursors,
            moves_with: Vec::new(),
            has_tables,
            has_changes,
            per_batch: value(&entry.per_batch).unwrap_or(false),
            policy,
            action,
            per_agent,
        };
        cursors::check_incremental_load(
            &step,
            &self.steps,
            entry.load_type.as_ref().map_or(location, |key| key.referenced),
        )?;
        if let Some(route) = step.per_agent.route.clone() {
            let map = route::map_before(&mut step, route, self.steps.len());
            self.check_name_is_free(&map.name, name.referenced)?;
            self.steps.push(map);
        }
        self.steps.push(step);
        Ok(())
    }

    /// Checks a load, and adapts it if its rows come from a fleet, which is a pattern of agents. Such a load must
    /// keep the rows of any agent that sent none.
    fn plan_load(&self, entry: &StepEntry, name: &Text, input: usize) -> Checked<Load> {
        let load = load::check_load(entry, name, self.context, &self.steps[input])?;
        let fleets = self.fleet_steps(input);
        let is_replaced_whole = load.transient
            || load.format().is_ok_and(|format| format.is_text() || load.destination.name().ends_with('/'));
        only_if(
            &entry.load_type,
            !(is_replaced_whole
                && !load.transient
                && load.load_type == LoadType::Replace
                && fleets.iter().any(|step| step.policy.skips_missing)),
            "this would erase the rows of an agent that is skipped",
            "load a table, or a single Avro or Parquet file",
        )?;
        let of_fleet = !fleets.is_empty() && !is_replaced_whole;
        // `replace` gives a file the input's columns, although here it keeps the rows of other agents. So new columns
        // are added by default.
        let replaces_file =
            load.load_type == LoadType::Replace && matches!(load.destination, Destination::File(_));
        let drift = if of_fleet && replaces_file && entry.drift.is_none() { Drift::Add } else { load.drift };
        Ok(Load { of_fleet, drift, ..load })
    }

    /// Returns the steps that run on a pattern of agents, among step `last` and all whose rows reach it.
    fn fleet_steps(&self, last: usize) -> Vec<&Step> {
        let mut fleets = Vec::new();
        let mut unvisited = vec![last];
        let mut reached = HashSet::new();
        while let Some(index) = unvisited.pop() {
            let step = &self.steps[index];
            unvisited
                .extend(step.inputs.iter().map(|input| input.step).filter(|index| reached.insert(*index)));
            if step.agent.is_pattern() {
                fleets.push(step);
            }
        }
        fleets
    }

    /// Refuses a step's name if it is malformed, or if another step has it.
    fn check_step_name(&self, name: &Text) -> Checked<()> {
        at(name, check_name("step", &name.value))?;
        self.check_name_is_free(&name.value, name.referenced)
    }

    fn check_name_is_free(&self, name: &str, location: Location) -> Checked<()> {
        if self.steps.iter().any(|step| step.name == name) {
            return Err(JobError::new(location, format!("two steps are named `{name}`"))
                .with_hint("rename one (a load's `table` keeps its target's name)"));
        }
        Ok(())
    }

    /// Returns the index of the step that an entry of `after` names.
    fn earlier_step(&self, name: &Text) -> Checked<usize> {
        self.steps.iter().position(|step| step.name == name.value).ok_or_else(|| {
            let fix = suggest(&name.value, self.steps.iter().map(|step| &step.name));
            JobError::new(name.referenced, format!("no step above this one is named `{}`", name.value))
                .with_hint(fix)
        })
    }

    /// Returns the index of the transfer or map with this name. Only those make a table that a step can read.
    fn work_table(&self, name: &str, location: Location) -> Checked<usize> {
        // The map before a load with `route` makes a table for that load alone.
        let is_readable =
            |step: &Step| step.action.kind() != StepKind::Load && step.per_agent.route.is_none();
        let tables = self.steps.iter().enumerate().filter(|(_, step)| is_readable(step));
        tables.clone().find(|(_, step)| step.name == name).map(|(index, _)| index).ok_or_else(|| {
            let fix = suggest(name, tables.map(|(_, step)| &step.name));
            JobError::new(location, format!("no transfer or map above this step is named `{name}`"))
                .with_hint(fix)
        })
    }

    /// Returns the step that `input` names, or else the last work table.
    fn default_input(&self, entry: &StepEntry, name: &Text) -> Checked<Input> {
        let step = match &entry.input {
            Some(input) if input.value != LAST => self.work_table(&input.value, input.referenced)?,
            _ => self.last.ok_or_else(|| {
                JobError::new(name.referenced, "this step has no input")
                    .with_hint("put a transfer above it, or set `input`")
            })?,
        };
        Ok(Input { name: LAST.into(), step })
    }

    /// Resolves a table that the query at `location` names. A step of several tables is read as `step.table`.
    fn query_input(
        &self,
        entry: &StepEntry,
        name: &Text,
        read: sql::TableRead,
        location: Location,
    ) -> Checked<Input> {
        let input = match read.step.as_str() {
            LAST => self.default_input(entry, name)?,
            step => Input { step: self.work_table(step, location)?, name: step.into() },
        };
        let step = &input.name;
        let refusal = |cause: String| JobError::new(location, cause);
        match (self.steps[input.step].has_tables, read.table) {
            (true, None) => Err(refusal(format!("`{step}` holds several tables"))
                .with_hint(format!("name one, like `{step}.orders`"))),
            (false, Some(table)) => {
                Err(refusal(format!("`{step}` is one table"))
                    .with_hint(format!("write it without `.{table}`")))
            }
            _ => Ok(input),
        }
    }

    /// Checks a map, and returns it with the work tables that it reads.
    fn plan_map(&self, entry: &StepEntry, name: &Text) -> Checked<(Action, Vec<Input>)> {
        let shapes = entry.set.is_some() || entry.filter.is_some();
        match &entry.sql {
            Some(query) if !shapes => {
                // A wrong `input` is an error even if the query does not read it.
                if entry.input.is_some() {
                    self.default_input(entry, name)?;
                }
                let mut inputs = Vec::new();
                for read in at(query, sql::tables_read(&query.value))? {
                    let input = self.query_input(entry, name, read, query.referenced)?;
                    if !inputs.contains(&input) {
                        inputs.push(input);
                    }
                }
                let engine = match &entry.engine {
                    Some(engine) => Some(connection(Some(engine), "engine", name)?),
                    None => None,
                };
                Ok((Action::Map(Map::Sql { query: query.value.clone(), engine }), inputs))
            }
            None if shapes => {
                let mut set = IndexMap::new();
                for (column, expression) in entry.set.iter().flat_map(|set| &set.value) {
                    at(expression, sql::expression(&expression.value))?;
                    set.insert(column.clone(), expression.value.clone());
                }
                let map = Map::Shape { set, filter: filter(entry)? };
                Ok((Action::Map(map), vec![self.default_input(entry, name)?]))
            }
            _ => Err(JobError::new(name.referenced, "a map has either `sql`, or `set` and `where`")
                .with_hint("give it one of the two")),
        }
    }
}

/// Returns a step's kind and name, and refuses any key that this kind does not take.
fn check_kind(entry: &StepEntry, location: Location) -> Checked<(StepKind, &Text)> {
    let (kind, name) = match (&entry.transfer, &entry.map, &entry.load) {
        (Some(name), None, None) => (StepKind::Transfer, name),
        (None, Some(name), None) => (StepKind::Map, name),
        (None, None, Some(name)) => (StepKind::Load, name),
        _ => {
            return Err(JobError::new(location, "a step has exactly one of `transfer`, `map` and `load`")
                .with_hint("start each step with `- `"));
        }
    };
    if let Some((key, location)) = entry.foreign_key(kind) {
        return Err(JobError::new(location, format!("a {} does not take `{key}`", kind.name()))
            .with_hint("remove it"));
    }
    Ok((kind, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "name: j\nsteps:\n  - transfer: a\n    from: shop\n    table: t\n";

    #[test]
    fn inputs_follow_the_last_table_unless_a_step_says_otherwise() {
        let job = Job::parse(&format!(
            "{START}  - {{ transfer: b, from: shop, table: u, set_last: false }}
  - {{ map: c, sql: 'with x as (select * from b) select * from x, _last_' }}
  - {{ load: d, to: w, type: insert }}
  - {{ load: e, to: w, type: insert, after: [d] }}
  - {{ map: f, input: b, where: id > 0 }}"
        ))
        .unwrap();
        let needs: Vec<_> = job.steps.iter().map(|step| step.needs.clone()).collect();
        assert_eq!(needs, [vec![], vec![], vec![0, 1], vec![2], vec![2, 3], vec![1]]);
    }

    #[test]
    fn errors_point_at_the_line_and_say_what_to_do() {
        for (rest, line, words) in [
            ("    colums: [a]", 6, "did you mean `columns`?"),
            ("    columns: a", 6, "a list like"),
            ("    after: a", 6, "must be a list"),
            (
                "  - load: l\n    to: w\n    type: scd\n    scd: { overwite: [a] }",
                9,
                "did you mean `overwrite`?",
            ),
            (
                "  - load: l\n    to: w\n    type: scd\n    key: [a]\n    scd: { overwrite: [a] }",
                10,
                "two roles",
            ),
            ("  - load: l\n    to: w\n    type: insert\n    columns:\n      a: b +", 10, "cannot parse"),
            ("  - load: l\n    to: w\n    type: insert\n    latest_by: a", 9, "match rows by key"),
            ("  - { load: l, to: w, type: insert, agent: a, pool: 'b*' }", 6, "either `agent` or `pool`"),
            ("  - { map: m, where: x, engine: big }", 6, "runs a map's `sql`"),
            ("    to: w", 6, "a transfer does not take `to`"),
            ("    where: id >", 6, "cannot parse"),
            ("    where: id in (select 1 from secret)", 6, "subquery"),
            ("    timeout: soon", 6, "like `30s`"),
            ("    types: { a: biggint }", 6, "did you mean `bigint`?"),
            ("  - map: a\n    where: x", 6, "two steps are named `a`"),
            ("  - map: m\n    sql: select * from b", 7, "above this step is named `b`"),
            ("  - map: m\n    sql: copy a to '/tmp/x'", 7, "one SELECT"),
            ("  - load: l\n    to: w", 6, "no `type`"),
            ("  - load: l\n    to: w\n    type: replce", 8, "did you mean `replace`?"),
            ("  - load: l\n    to: w\n    type: insert\n    after: [later]", 9, "no step above"),
            ("  - load: l\n    to: w\n    type: insert\n    file: x.doc", 9, "set `format`"),
            (
                "  - load: l\n    to: w\n    file: x.csv\n    options: { delimeter: ';' }\n    type: insert",
                9,
                "`delimiter`?",
            ),
            ("    on_error: skip", 6, "{ reject: N }"),
            ("    on_error: { rejects: 5 }", 6, "did you mean `reject`?"),
            ("    cursor: { column: id, lookback: soon }", 6, "like `30s`"),
            (
                "    cursor: id\n  - map: m\n    where: x\n  - load: l\n    to: w\n    type: replace",
                11,
                "only new rows",
            ),
            (
                "    cursor: id\n  - { load: l, to: w, type: scd, scd: { close_missing: true } }",
                7,
                "close the others",
            ),
            (
                "    cursor: { column: id, lookback: 5 }\n  - { load: l, to: w, type: insert }",
                7,
                "would double",
            ),
            (
                "    cursor: id\n  - { load: l, to: w, type: insert }
  - { transfer: b, from: s, table: u, cursor: id, after: [l] }
  - { map: m, sql: 'select * from a, b' }\n  - { load: n, to: w, type: insert }",
                7,
                "moves together",
            ),
            ("  - { load: l, to: w, type: insert, schema: { a: bigint nut null } }", 6, "unknown type"),
            ("  - { load: l, to: w, type: delete, transient: true }", 6, "starts empty"),
            ("  - { transfer: b, from: s, tables: ['!x'] }", 6, "takes some in"),
            (
                "  - { transfer: b, from: s, tables: '*' }\n  - { load: l, to: w, type: insert, table: one }",
                7,
                "{table}",
            ),
            (
                "  - { transfer: b, from: s, tables: '*' }\n  - { map: m, sql: select * from b }",
                7,
                "several tables",
            ),
            ("  - { load: l, to: w, type: insert, file: '{table}.csv' }", 6, "`tables`"),
            ("  - { load: l, to: w, type: upsert, file: out/, format: avro }", 6, "a folder takes"),
            ("  - { load: l, to: w, type: insert, file: a.xlsx }", 6, "only reads"),
            ("version: 2\nnovelty: 1", 6, "upgrade rowferry"),
        ] {
            let error = Job::parse(&format!("{START}{rest}\n")).unwrap_err();
            assert!(error.to_string().contains(words) && error.line == line, "{rest}: {error:?}");
        }
    }

    #[test]
    fn a_url_in_a_job_is_refused_without_showing_its_password() {
        let text = START.replace("shop", "postgres://me:hunter2@db/shop");
        let message = Job::parse(&text).unwrap_err().in_file("job.yaml").render(&text).to_string();
        assert!(message.starts_with("job.yaml:4:") && message.contains("me:***@db"), "{message}");
    }
}
