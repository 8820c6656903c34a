//! Decides what a reset changes, from what is stored. It does no I/O.
//!
//! A plain reset forgets the positions of some sites, where a site is one transfer on one agent. With `--table` it
//! forgets one table, with `--to` it sets a value, and with `--keep-position` it only accepts the job's new loads.
//!
//! A *position* is how far a site has read. The *backlog* is the rows that were read and still wait for a load, and a
//! *stream* is one load on one agent. A *journal* is a transfer that reads a database's change log. `X` is the buffer
//! that a script keeps between runs.

use std::collections::BTreeSet;

use rowferry_connector::Registry;
use rowferry_core::{AgentName, JournalState, Position, Result, fault, suggest};
use rowferry_job::{Action, Cursor, Job, Origin, Step, StepKind};
use rowferry_proto::v1;

use super::backlog::{self, GivenUp, Selection, Site, TableRows};
use crate::dispatcher::loads;
use crate::dispatcher::placement::PlacedStep;
use crate::run::{BacklogBatch, StoredPosition};
use crate::steps::cursor;
use crate::store::{LoadStream, ResetChanges};
use crate::table_names;
use crate::time::Timestamp;

/// A job, and all that is stored about its positions.
pub(super) struct Planner<'a> {
    pub job: &'a Job,
    pub placements: Vec<PlacedStep<'a>>,
    pub positions: Vec<StoredPosition>,
    pub streams: Vec<LoadStream>,
    pub backlog: Vec<BacklogBatch>,
    pub table_rows: TableRows,
    pub registry: Registry,
    pub now: Timestamp,
}

#[derive(Default)]
pub(in crate::dispatcher) struct ResetPlan {
    pub changes: ResetChanges,
    /// What will be read again from its start.
    selection: Selection,
    /// The rows that are taken out of the backlog.
    pub dropped_rows: u64,
    /// There is a warning for each load that would insert rows a second time.
    pub warnings: Vec<String>,
}

impl ResetPlan {
    /// Whether a transfer on this agent loses its whole position.
    pub(in crate::dispatcher) fn starts_anew(&self, step: &str, agent: &AgentName) -> bool {
        let keeps_position =
            self.changes.set.iter().any(|stored| stored.step == step && stored.agent == *agent);
        self.selection.contains_key(&Site::new(step, agent)) && !keeps_position
    }
}

impl Planner<'_> {
    /// Works out the changes that the request asks for, or refuses it.
    pub(super) fn plan(&self, request: &v1::ResetJobRequest) -> Result<ResetPlan> {
        let flags = [request.to.is_some(), !request.table.is_empty(), request.keep_position];
        if flags.into_iter().filter(|is_passed| *is_passed).count() > 1 {
            return Err(fault!(BadUsage, "--to, --table and --keep-position exclude each other")
                .with_hint("pass one of them"));
        }
        let sites = self.requested_sites(request)?;
        if let Some(value) = &request.to {
            return self.move_to(&sites, value);
        }
        if request.keep_position {
            return Ok(self.accept_loads(&sites));
        }
        let mut plan = ResetPlan::default();
        if request.table.is_empty() {
            for site in &sites {
                self.forget_site(site, &mut plan);
            }
        } else {
            self.forget_table(&sites, &request.table, &mut plan)?;
        }
        if !request.keep_backlog {
            self.trim_backlog(&mut plan)?;
        }
        plan.changes.restart = self.streams_that_begin_anew(&plan);
        plan.warnings = self.warn_of_doubled_rows(&plan.selection);
        Ok(plan)
    }

    fn step(&self, name: &str) -> Option<&Step> {
        self.job.steps.iter().find(|step| step.name == name)
    }

    fn position(&self, site: &Site) -> Option<&StoredPosition> {
        self.positions.iter().find(|stored| stored.step == site.step && stored.agent == site.agent)
    }

    /// Every site that can be reset, whether the job still has it or it only has a position.
    fn all_sites(&self) -> BTreeSet<Site> {
        let in_job = self.placements.iter().filter(|placed| cursor(placed.step).is_some());
        let mut sites: BTreeSet<Site> =
            in_job.map(|placed| Site::new(&placed.step.name, &placed.agent)).collect();
        for stored in &self.positions {
            // A load's X belongs to its target's rows, and stays.
            let is_load = self.step(&stored.step).is_some_and(|step| step.action.kind() == StepKind::Load);
            if !is_load || stored.position.has_read() {
                sites.insert(Site::new(&stored.step, &stored.agent));
            }
        }
        sites
    }

    /// The sites that the request names. It is refused if there are none.
    fn requested_sites(&self, request: &v1::ResetJobRequest) -> Result<BTreeSet<Site>> {
        let all = self.all_sites();
        if all.is_empty() {
            let job = &self.job.name;
            return Err(fault!(
                NotFound,
                "job `{job}` has no `cursor` or journal, so there is nothing to reset"
            ));
        }
        let of_step = || all.iter().filter(|site| request.step.is_empty() || request.step == site.step);
        let Some(example) = of_step().next() else {
            return Err(fault!(NotFound, "step `{}` has no position", request.step)
                .with_hint(suggest(&request.step, all.iter().map(|site| &site.step))));
        };
        let sites: BTreeSet<Site> = of_step()
            .filter(|site| request.agent.is_empty() || request.agent == site.agent.as_str())
            .cloned()
            .collect();
        if sites.is_empty() {
            return Err(fault!(NotFound, "agent `{}` has no position", request.agent)
                .with_hint(format!("`{}` runs on `{}`", example.step, example.agent)));
        }
        Ok(sites)
    }

    fn forget_site(&self, site: &Site, plan: &mut ResetPlan) {
        plan.changes.forget.extend(self.position(site).cloned());
        plan.selection.insert(site.clone(), GivenUp::Everything);
    }

    /// Forgets the table that the user calls `wanted`, at each of the sites that has it.
    fn forget_table(&self, sites: &BTreeSet<Site>, wanted: &str, plan: &mut ResetPlan) -> Result<()> {
        let mut all_tables = BTreeSet::new();
        for site in sites {
            let Some(stored) = self.position(site) else { continue };
            let tables = self.tables_of(stored);
            if let Some(table) = table_names::find(wanted, &tables)? {
                self.forget_table_at(stored, table, plan)?;
            }
            all_tables.extend(tables);
        }
        if plan.selection.is_empty() {
            return Err(fault!(NotFound, "no position has a table `{wanted}`")
                .with_hint(suggest(wanted, &all_tables)));
        }
        Ok(())
    }

    /// Takes one table out of one site's position, or forgets the whole position if that is all that it covers.
    fn forget_table_at(&self, stored: &StoredPosition, table: &str, plan: &mut ResetPlan) -> Result<()> {
        let StoredPosition { step, agent, .. } = stored;
        let site = Site::new(step, agent);
        let mut position = stored.position.clone();
        let has_several =
            self.step(step).map_or(stored.fingerprint.contains_key("tables"), |step| step.has_tables);
        // The only table is all that the site has. But a journal that has not stopped keeps its position in the log.
        if !has_several && (position.journal.is_none() || position.stopped.is_some()) {
            self.forget_site(&site, plan);
            return Ok(());
        }
        if position.stopped.is_some() {
            return Err(fault!(Refused, "step `{step}` on `{agent}` is stopped for all its tables")
                .with_hint("leave out --table"));
        }
        if position.journal.is_none() && position.value.is_some() {
            return Err(fault!(Refused, "--to has set one position for all tables of step `{step}`")
                .with_hint("run the job first, or leave out --table"));
        }
        if let Some(journal) = &mut position.journal {
            journal.tables.remove(table);
        }
        position.tables.remove(table);
        if !has_several {
            position.x = None;
        }
        plan.changes.set.push(StoredPosition { position, ..stored.clone() });
        plan.selection
            .insert(site, if has_several { GivenUp::Table(table.into()) } else { GivenUp::Everything });
        Ok(())
    }

    /// The tables that a position knows, and those whose rows still wait although it no longer reads them.
    fn tables_of(&self, stored: &StoredPosition) -> BTreeSet<String> {
        let position = &stored.position;
        let followed = position.journal.iter().flat_map(|journal| journal.tables.keys());
        let mut tables: BTreeSet<String> = position.tables.keys().chain(followed).cloned().collect();
        let parts = self.backlog.iter().filter_map(|batch| batch.parts.get(&stored.step)).flatten();
        for part in parts.filter(|part| part.is_from(&stored.agent)) {
            tables.extend(backlog::tables_in(&self.table_rows, &part.lease).cloned());
        }
        if tables.is_empty()
            && let Some(Step { action: Action::Transfer(transfer), .. }) = self.step(&stored.step)
            && let Origin::Table(table) = &transfer.origin
        {
            // The position has the name with the values of its parameters.
            tables.insert(stored.fingerprint.get("table").unwrap_or(table).clone());
        }
        tables
    }

    /// Takes the rows that will be read again out of the backlog.
    fn trim_backlog(&self, plan: &mut ResetPlan) -> Result<()> {
        for batch in &self.backlog {
            let remaining = backlog::trim(self.job, batch, &plan.selection, &self.table_rows)?;
            plan.dropped_rows += batch.rows() - remaining.as_ref().map_or(0, BacklogBatch::rows);
            match remaining {
                None => plan.changes.drop.push(batch.clone()),
                Some(remaining) if remaining != *batch => plan.changes.trim.push(remaining),
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// The loads that will get all their rows again. Only their targets need not prove that they still have the
    /// earlier batches.
    fn streams_that_begin_anew(&self, plan: &ResetPlan) -> Vec<String> {
        let keeps_a_position = |transfer: &str| {
            self.positions.iter().any(|stored| {
                stored.step == transfer && !plan.changes.forget.contains(stored) && stored.position.has_read()
            })
        };
        let mut reset = BTreeSet::new();
        let mut continued = BTreeSet::new();
        for transfer in self.job.steps.iter().filter(|step| cursor(step).is_some()) {
            let streams = loads::fed_by(self.job, &self.placements, &transfer.name).into_keys();
            if keeps_a_position(&transfer.name) {
                continued.extend(streams);
            } else if plan.selection.keys().any(|site| site.step == transfer.name) {
                reset.extend(streams);
            }
        }
        reset.difference(&continued).cloned().collect()
    }

    /// Gives a warning for each load that would insert the rows of the selected sites a second time.
    fn warn_of_doubled_rows(&self, selection: &Selection) -> Vec<String> {
        let mut warnings = Vec::new();
        for load in self.job.steps.iter().filter(|step| loads::doubles_rows(step)) {
            let feeds_load = |transfer: &str| {
                loads::feeds(self.job, transfer, load)
                    && self.positions.iter().any(|stored| stored.step == transfer)
            };
            let reset: BTreeSet<&AgentName> =
                selection.keys().filter(|site| feeds_load(&site.step)).map(|site| &site.agent).collect();
            let has_loaded =
                self.streams.iter().any(|stream| stream.belongs_to(&load.name) && stream.target.is_some());
            let Some(first) = reset.first().filter(|_| has_loaded) else { continue };
            let is_other_site =
                |stored: &StoredPosition| !reset.contains(&stored.agent) && feeds_load(&stored.step);
            // A plan for advice has the position of only one site, so the job's keys must tell of the others.
            let reads_many = load.cursors.iter().any(|cursor| self.job.steps[*cursor].agent.is_pattern());
            let has_other_sites = reads_many || self.positions.iter().any(is_other_site);
            let name = &load.name;
            // Emptying the target would lose the rows of the sites that are not read again.
            warnings.push(if reset.len() == 1 && has_other_sites {
                format!(
                    "load `{name}` would insert all earlier rows of `{first}` twice, so remove that agent's \
                     rows from the target before the next run, and keep those of the other agents"
                )
            } else {
                format!(
                    "load `{name}` would insert those rows twice, so remove them or empty the target table \
                     before the next run"
                )
            });
        }
        warnings
    }

    /// Plans `--keep-position`: the job's present loads count as having had all rows, and continue from the position.
    fn accept_loads(&self, sites: &BTreeSet<Site>) -> ResetPlan {
        let mut plan = ResetPlan::default();
        for stored in sites.iter().filter_map(|site| self.position(site)) {
            let current = loads::fed_by(self.job, &self.placements, &stored.step);
            let new_loads = loads::lacking_earlier_rows(self.job, stored, &current, &self.streams);
            plan.changes.restart.extend(new_loads.into_iter().cloned());
            plan.changes.set.push(StoredPosition { loads: Some(current), ..stored.clone() });
        }
        plan
    }

    /// Plans `--to`: one site continues from `value`.
    fn move_to(&self, sites: &BTreeSet<Site>, value: &str) -> Result<ResetPlan> {
        let is_chosen = |placed: &&PlacedStep<'_>| {
            cursor(placed.step).is_some() && sites.contains(&Site::new(&placed.step.name, &placed.agent))
        };
        let chosen: Vec<_> = self.placements.iter().filter(is_chosen).collect();
        let [PlacedStep { step, agent, .. }] = chosen[..] else {
            return Err(fault!(BadUsage, "--to sets one position")
                .with_hint("name a step that has a `cursor`, and with --agent one of several agents"));
        };
        if cursor(step) == Some(&Cursor::Files) {
            return Err(fault!(BadUsage, "`cursor: files` has no value to go on from")
                .with_hint("reset it without --to"));
        }
        if step.cursor_on(agent) == Some(&Cursor::Diff) {
            return Err(
                fault!(BadUsage, "a diff has no value to go on from").with_hint("reset it without --to")
            );
        }
        if step.cursor_on(agent) == Some(&Cursor::Journal) {
            self.registry.check_log_position(value)?;
        }
        let before = self.position(&Site::new(&step.name, agent)).map(|stored| stored.position.clone());
        let position = position_at(value, before.unwrap_or_default());
        let changes = ResetChanges {
            forget: sites.iter().filter_map(|site| self.position(site)).cloned().collect(),
            set: vec![StoredPosition::set_by_hand(&step.name, agent, position, self.now)],
            restart: loads::fed_by(self.job, &self.placements, &step.name).into_keys().collect(),
            ..ResetChanges::default()
        };
        Ok(ResetPlan { changes, ..ResetPlan::default() })
    }
}

/// Makes a position at `value` that keeps the buffers X and the count of changes from `before`. A journal forgets
/// the shapes of its tables, and takes them as it finds them.
fn position_at(value: &str, before: Position) -> Position {
    let mut position = Position { value: Some(value.into()), x: before.x, ..Position::default() };
    if let Some(journal) = before.journal {
        let tables = journal.tables.into_keys().map(|name| (name, None)).collect();
        position.journal =
            Some(Box::new(JournalState { sequence: journal.sequence, tables, ..JournalState::default() }));
    }
    for (name, of_table) in before.tables {
        if of_table.x.is_some() {
            position.tables.insert(name, Position { x: of_table.x, ..Position::default() });
        }
    }
    position
}
