//! A load into a database table, in one transaction. Where the engine can undo them, a failure leaves
//! not even a new table or column.

mod changes;
mod commit;
pub(crate) mod create;
mod family;
mod fresh;
mod keyed;
mod omitted;
mod plain;
mod repeats;
mod replay;
mod scd;
mod stage;

use arrow::datatypes::Schema;
pub(crate) use commit::{discard, load};
use rowferry_connectors::TargetColumn;
use rowferry_job::{Load, LoadType, TableName};
use rowferry_types::changes::Span;
use rowferry_types::{Result, Rows, Tags, fault, find_column, quote};

use crate::linking::Links;
use crate::session::Session;
use crate::{Filling, PlannedColumn, PlannedTable, Receipt, Terms, check_count, linking};

/// A table that exists and has the columns that the load needs.
pub(crate) struct Target<'a, 'b> {
    session: &'a mut Session<'b>,
    name: &'a TableName,
    terms: &'a Terms,
    load: &'a Load,
    pub columns: Vec<TargetColumn>,
    links: Vec<Link>,
    /// Whether a statement's own count must be checked against the rows that it was to change.
    may_drop_rows: bool,
    /// A table of the same load has a foreign key to it.
    is_parent: bool,
    is_one_of_many: bool,
    /// The column that gets `_agent` unchanged.
    agent: Option<TargetColumn>,
}

/// A target column with the position of its input column.
type Link = (TargetColumn, usize);

/// What a load has found in a table, and removed from it, before it writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cleared {
    had_rows: bool,
    deleted: u64,
}

impl<'a, 'b> Target<'a, 'b> {
    pub(crate) async fn new(
        session: &'a mut Session<'b>,
        name: &'a TableName,
        terms: &'a Terms,
        columns: Vec<TargetColumn>,
        input: &Schema,
    ) -> Result<Self> {
        let (load, may_drop_rows) = (&terms.load, session.database.may_drop_rows(name).await?);
        let mut target = Self {
            session,
            name,
            terms,
            load,
            columns,
            links: Vec::new(),
            may_drop_rows,
            is_parent: false,
            is_one_of_many: false,
            agent: None,
        };
        let Links { sources, .. } = linking::link(load, input, &target.names())?;
        let linked = target.columns.iter().zip(sources).filter(|(column, _)| !column.computed);
        target.links = linked.filter_map(|(column, source)| Some((column.clone(), source?))).collect();
        target.agent = target
            .links
            .iter()
            .find(|(_, source)| input.field(*source).names_agents())
            .map(|(column, _)| column.clone());
        if let Some((column, _)) = target.links.iter().find(|(column, _)| target.is_managed(column)) {
            return Err(create::managed_is_fed(&column.name));
        } else if target.links.is_empty() {
            return Err(fault!(
                SchemaMismatch,
                "no input column is linked to the target; link some with `columns`"
            ));
        } else if !matches!(load.load_type, LoadType::Update | LoadType::Delete) {
            target.check_required()?;
        }
        Ok(target)
    }

    /// `family` are all the tables that the load empties.
    pub(crate) async fn clear(&mut self, family: &[TableName]) -> Result<Cleared> {
        let erased = if self.terms.erases() || self.terms.empties() { self.erased()? } else { None };
        let rows = |condition: Option<&String>| {
            condition
                .map_or(self.name.quoted(), |condition| format!("{} WHERE {condition}", self.name.quoted()))
        };
        let (any_row, rows) = (
            format!("SELECT 1 FROM {} LIMIT 1", rows(erased.as_ref().filter(|_| !self.load.require_empty))),
            rows(erased.as_ref()),
        );
        let had_rows = self.terms.minds_rows() && self.session.first_row(&any_row, &[]).await?.is_some();
        if had_rows {
            self.terms.objection()?;
        }
        Ok(Cleared {
            had_rows,
            deleted: if self.terms.empties() {
                plain::empty(self, family, &rows, erased.as_deref()).await?
            } else {
                0
            },
        })
    }

    pub(crate) async fn write(&mut self, input: Rows, cleared: Cleared) -> Result<Receipt> {
        let schema = input.schema.clone();
        let receipt = match self.load.load_type.is_keyed() {
            true if self.load.of_changes => replay::apply(self, input).await?,
            true => keyed::apply(self, input).await?,
            false => plain::apply(self, input).await?,
        };
        if cleared.had_rows {
            self.terms.objection()?;
        }
        if self.session.rehearses() {
            self.describe(&schema)?;
        }
        Ok(Receipt {
            rejected: self.terms.rejects.count(),
            skipped: receipt.skipped + self.terms.skipped(),
            deleted: receipt.deleted + cleared.deleted,
            ..receipt
        })
    }

    /// The condition for the rows that the input stands for as a whole; `None` for all.
    fn erased(&self) -> Result<Option<String>> {
        let is_whole = |span: &Span| {
            !self.load.of_changes
                || span.reloads
                || span.truncated.is_some() && self.load.load_type == LoadType::Apply
        };
        self.of_agents(
            self.terms
                .provenance
                .agents
                .iter()
                .filter(|(_, span)| is_whole(span))
                .map(|(name, _)| name.as_str()),
        )
    }

    /// The condition for the rows of some agents; `None` if the target does not gather those of several.
    fn of_agents<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<Option<String>> {
        match &self.agent {
            _ if !self.load.of_fleet => Ok(None),
            None => Err(fault!(
                Refused,
                "the load may erase only the rows of agents that sent theirs, so `_agent` must reach the target unchanged; keep it, or use `upsert`"
            )),
            Some(_) if self.terms.provenance.agents.is_empty() => Err(fault!(
                Refused,
                "the input was made from the rows of differing sets of agents, so the load cannot tell whose to erase; give its transfers one pattern, and run again"
            )),
            Some(column) => {
                let names = names
                    .map(|name| self.session.dialect.constant(name, column))
                    .collect::<Result<Vec<_>>>()?;
                Ok(Some(format!("{} IN ({})", quote(&column.name), names.join(", "))))
            }
        }
    }

    fn describe(&mut self, input: &Schema) -> Result<()> {
        let dialect = self.session.dialect;
        let describe = |column: &TargetColumn| {
            let filling = match self.links.iter().find(|(linked, _)| linked.name == column.name) {
                Some((column, source)) => {
                    let field = input.field(*source).clone();
                    let risks = dialect
                        .slot(column, &field)?
                        .risks(&field, dialect.is_declared_alike(column, &field));
                    Filling::Input { field, risks }
                }
                None if self.is_managed(column) => Filling::Load,
                None if column.computed => Filling::Database,
                None => Filling::Unlinked,
            };
            Ok(PlannedColumn { name: column.name.clone(), type_name: column.type_name.clone(), filling })
        };
        let columns = self.columns.iter().map(describe).collect::<Result<_>>()?;
        let (name, creates) = (self.load.destination.name().into(), self.session.created.contains(self.name));
        if let Some(forecast) = &mut self.session.forecast {
            forecast.tables.push(PlannedTable { name, creates, columns });
        }
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        self.columns.iter().map(|column| column.name.as_str()).collect()
    }

    fn column(&self, name: &str) -> Result<&TargetColumn> {
        Ok(&self.columns[find_column(name, self.names().into_iter())?])
    }

    fn is_managed(&self, column: &TargetColumn) -> bool {
        self.load.managed_columns().contains(&column.name.as_str())
    }

    /// A new row needs a value for each NOT NULL column that has no default.
    fn check_required(&self) -> Result<()> {
        let is_filled = |column: &TargetColumn| {
            self.is_managed(column) || self.links.iter().any(|(linked, _)| linked.name == column.name)
        };
        let unfed = self
            .columns
            .iter()
            .find(|column| !(column.nullable || column.has_default || column.computed || is_filled(column)));
        unfed.map_or(Ok(()), |column| Err(linking::unfed(&column.name)))
    }

    /// Runs a statement that is to change as many rows as `FROM {rows}` gives before it.
    async fn change(&mut self, sql: &str, rows: &str) -> Result<u64> {
        let expected = if self.may_drop_rows { Some(self.session.count(rows).await?) } else { None };
        let changed = self.session.run(sql).await?;
        expected.map_or(Ok(()), |expected| check_count(expected, changed)).map(|()| changed)
    }

    /// The input converted for these columns, without the rows that do not fit.
    fn fit(&self, links: &[Link], input: Rows) -> Result<Rows> {
        let slot = |(column, source): &Link| self.session.dialect.slot(column, input.schema.field(*source));
        let slots = links.iter().map(slot).collect::<Result<Vec<_>>>()?;
        linking::fit(
            input,
            slots,
            links.iter().map(|(_, source)| Some(*source)).collect(),
            self.terms.rejects.sieve(),
        )
    }
}

fn columns_of(links: &[Link]) -> Vec<TargetColumn> {
    links.iter().map(|(column, _)| column.clone()).collect()
}

/// Renders each item, with commas between them.
fn list<T>(items: impl IntoIterator<Item = T>, render: impl FnMut(T) -> String) -> String {
    items.into_iter().map(render).collect::<Vec<_>>().join(", ")
}
