//! A load into a database table, in one transaction. A failure leaves not even a new table or column.

mod create;
mod keyed;
mod scd;
mod stage;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use rowferry_connectors::{Database, TargetColumn};
use rowferry_job::{Drift, Load, LoadType, TableName};
use rowferry_types::{Result, Rows, fault, find_column};
use stage::Stage;

use crate::ledger::{self, TableLedger};
use crate::linking::Links;
use crate::{Attempt, Receipt, check_count, linking};

/// A table that exists, inside the load's transaction.
struct Target<'a> {
    database: &'a mut dyn Database,
    name: &'a TableName,
    load: &'a Load,
    columns: Vec<TargetColumn>,
}

/// A target column with the position of its input column.
type Link = (TargetColumn, usize);

pub(crate) async fn load(database: &mut dyn Database, name: &TableName, attempt: Attempt) -> Result<Receipt> {
    if name.name.to_ascii_lowercase().starts_with("_rowferry_") {
        return Err(fault!(
            Denied,
            "names that start with `_rowferry_` are rowferry's own; load another table"
        ));
    }
    let (entry, load) = (attempt.entry.clone(), attempt.load.clone());
    let ledger = TableLedger { table: name.sibling(ledger::TABLE), entry: &entry };
    ledger.create(database).await?;
    database.begin().await?;
    if let Some(receipt) = ledger.lock(database).await? {
        return Ok(receipt);
    }

    // Plain inserts may overlap. Anything that looks at the table first must not.
    let is_plain = load.load_type == LoadType::Insert && !load.require_empty && load.drift != Drift::Add;
    let mut columns = if is_plain { database.columns(name).await? } else { None };
    if columns.is_none() {
        database.lock_name(name).await?;
        columns = database.columns(name).await?;
    }
    let columns = match columns {
        Some(columns) => columns,
        None => {
            create::table(database, name, &load, &attempt.input.schema, &attempt.input.key).await?;
            read_columns(database, name).await?
        }
    };
    let any_row = format!("SELECT '' FROM {} LIMIT 1", name.quoted());
    if attempt.minds_present_rows() && database.first_row(&any_row, &[]).await?.is_some() {
        attempt.check_present_rows()?;
    }

    let receipt = Target { database, name, load: &load, columns }.write(attempt.input, attempt.rows).await?;
    ledger.advance(database, receipt).await?;
    attempt.leave.await?;
    database.commit().await?;
    Ok(receipt)
}

impl Target<'_> {
    async fn write(&mut self, input: Rows, rows: u64) -> Result<Receipt> {
        let links = self.link(&input.schema).await?;
        if !matches!(self.load.load_type, LoadType::Update | LoadType::Delete) {
            self.check_required(&links)?;
        }
        if !self.load.load_type.is_keyed() {
            let deleted = if self.load.load_type == LoadType::Replace { self.empty().await? } else { 0 };
            append(self.database, self.name, links, input, rows).await?;
            return Ok(Receipt { inserted: rows, deleted, ..Receipt::default() });
        }
        let stage = Stage::fill(self, links, input, rows).await?;
        let receipt = match self.load.load_type {
            LoadType::Scd => scd::apply(self, &stage).await?,
            LoadType::Delete => keyed::delete(self, &stage).await?,
            _ => keyed::merge(self, &stage).await?,
        };
        Ok(Receipt { skipped: rows - stage.rows, ..receipt })
    }

    /// Adds the columns that `drift` asks for, and returns the ones that get values.
    async fn link(&mut self, input: &Schema) -> Result<Vec<Link>> {
        let Links { mut sources, to_add } = linking::link(self.load, input, &self.names())?;
        if !to_add.is_empty() {
            for index in to_add {
                create::column(self.database, self.name, input.field(index)).await?;
            }
            self.columns = read_columns(self.database, self.name).await?;
            sources = linking::link(self.load, input, &self.names())?.sources;
        }
        let linked = self.columns.iter().zip(sources).filter(|(column, _)| !column.computed);
        let links: Vec<Link> =
            linked.filter_map(|(column, source)| Some((column.clone(), source?))).collect();
        match links.iter().find(|(column, _)| self.load.managed_columns().contains(&column.name.as_str())) {
            Some((column, _)) => Err(create::managed_is_fed(&column.name)),
            None if links.is_empty() => Err(fault!(
                SchemaMismatch,
                "no input column is linked to the target; link some with `columns`"
            )),
            None => Ok(links),
        }
    }

    fn names(&self) -> Vec<&str> {
        self.columns.iter().map(|column| column.name.as_str()).collect()
    }

    fn column(&self, name: &str) -> Result<&TargetColumn> {
        Ok(&self.columns[find_column(name, self.names().into_iter())?])
    }

    /// A new row needs a value for each NOT NULL column that has no default.
    fn check_required(&self, links: &[Link]) -> Result<()> {
        let managed = self.load.managed_columns();
        let is_filled = |column: &TargetColumn| {
            managed.contains(&column.name.as_str())
                || links.iter().any(|(linked, _)| linked.name == column.name)
        };
        let unfed = self
            .columns
            .iter()
            .find(|column| !(column.nullable || column.has_default || column.computed || is_filled(column)));
        unfed.map_or(Ok(()), |column| Err(linking::unfed(&column.name)))
    }

    /// DELETE rather than TRUNCATE or DROP: readers go on seeing the old rows, and views and grants stay.
    async fn empty(&mut self) -> Result<u64> {
        let dependants = self.database.cascades(self.name).await?;
        if !dependants.is_empty() {
            return Err(fault!(
                Refused,
                "`replace` would also change rows of {}, through a foreign key's ON DELETE or by inheritance; use `upsert`",
                dependants.join(", ")
            ));
        }
        self.run(&format!("DELETE FROM {}", self.name.quoted())).await
    }

    async fn run(&mut self, sql: &str) -> Result<u64> {
        self.database.execute(sql, &[]).await
    }

    /// The number of rows that `FROM {rows}` gives.
    async fn count(&mut self, rows: &str) -> Result<u64> {
        let count =
            self.database.first_row(&format!("SELECT CAST(count(*) AS TEXT) FROM {rows}"), &[]).await?;
        count
            .and_then(|row| row.first()?.parse().ok())
            .ok_or_else(|| fault!(Internal, "the database gave no count"))
    }
}

async fn read_columns(database: &mut dyn Database, table: &TableName) -> Result<Vec<TargetColumn>> {
    database.columns(table).await?.ok_or_else(|| fault!(Conflict, "the table was dropped during the load"))
}

/// Converts the input for the linked columns, and adds all its `rows` to `table`.
async fn append(
    database: &mut dyn Database,
    table: &TableName,
    links: Vec<Link>,
    input: Rows,
    rows: u64,
) -> Result<()> {
    let slot = |(column, source): &Link| database.dialect().slot(column, input.schema.field(*source));
    let slots = links.iter().map(slot).collect::<Result<Vec<_>>>()?;
    let schema = Schema::new(
        slots.iter().map(|slot| Field::new(&slot.name, slot.data_type.clone(), true)).collect::<Vec<_>>(),
    );
    let (columns, sources) = links.into_iter().map(|(column, source)| (column, Some(source))).unzip();
    check_count(
        rows,
        database.append(table, columns, linking::fit(input, Arc::new(schema), slots, sources)?).await?,
    )
}

/// Renders each item, with commas between them.
fn list<T>(items: impl IntoIterator<Item = T>, render: impl FnMut(T) -> String) -> String {
    items.into_iter().map(render).collect::<Vec<_>>().join(", ")
}
