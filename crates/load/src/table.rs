//! A load into a database table, in one transaction. A failure leaves not even a new table.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use rowferry_connectors::{Database, TargetColumn};
use rowferry_job::TableName;
use rowferry_types::{Result, Rows, fault, find_column, quote};

use crate::ledger::{self, TableLedger};
use crate::{Attempt, Receipt, check_count, linking};

pub(crate) async fn load(
    database: &mut dyn Database,
    table: &TableName,
    attempt: Attempt,
) -> Result<Receipt> {
    if table.name.eq_ignore_ascii_case(ledger::TABLE) {
        return Err(fault!(Denied, "that table is rowferry's ledger; load another"));
    }
    let entry = attempt.entry.clone();
    let ledger = TableLedger { table: table.sibling(ledger::TABLE), entry: &entry };
    ledger.create(database).await?;
    database.begin().await?;
    if let Some(receipt) = ledger.lock(database).await? {
        return Ok(receipt);
    }

    // Plain inserts may overlap. Anything that looks at the table first must not.
    if attempt.replaces() || attempt.load.require_empty || database.columns(table).await?.is_none() {
        database.lock_name(table).await?;
    }
    let columns = match database.columns(table).await? {
        Some(columns) => columns,
        None => create(database, table, &attempt.input.schema, key(&attempt)).await?,
    };
    let any_row = format!("SELECT '' FROM {} LIMIT 1", table.quoted());
    if attempt.minds_present_rows() && database.first_row(&any_row, &[]).await?.is_some() {
        attempt.check_present_rows()?;
    }
    let replaces = attempt.replaces();
    let (columns, rows) = linked(database, columns, attempt.input)?;

    let deleted = if replaces { empty(database, table).await? } else { 0 };
    let receipt = Receipt { inserted: database.append(table, columns, rows).await?, deleted };
    check_count(attempt.rows, receipt.inserted)?;
    ledger.advance(database, receipt).await?;
    attempt.leave.await?;
    database.commit().await?;
    Ok(receipt)
}

fn key(attempt: &Attempt) -> &[String] {
    if attempt.load.key.is_empty() { &attempt.input.key } else { &attempt.load.key }
}

async fn create(
    database: &mut dyn Database,
    table: &TableName,
    input: &Schema,
    key: &[String],
) -> Result<Vec<TargetColumn>> {
    let names: Vec<&str> = input.fields().iter().map(|field| field.name().as_str()).collect();
    database.dialect().check_names(table, &names)?;
    let mut parts = Vec::new();
    for field in input.fields() {
        let not_null = if !field.is_nullable() || key.contains(field.name()) { " NOT NULL" } else { "" };
        parts.push(format!("{} {}{not_null}", quote(field.name()), database.type_for(field).await?));
    }
    if !key.is_empty() {
        let quoted = |column: &String| find_column(column, names.iter().copied()).map(|_| quote(column));
        let key =
            key.iter().map(quoted).collect::<Result<Vec<_>>>().map_err(|fault| fault.within("`key`"))?;
        parts.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    database.execute(&format!("CREATE TABLE {} ({})", table.quoted(), parts.join(", ")), &[]).await?;
    database.columns(table).await?.ok_or_else(|| fault!(Internal, "the new table is not there"))
}

/// The columns that get values, and those values. The others get their defaults.
fn linked(
    database: &dyn Database,
    columns: Vec<TargetColumn>,
    input: Rows,
) -> Result<(Vec<TargetColumn>, Rows)> {
    let all_links =
        linking::link(&input.schema, &columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
    let (mut fed, mut slots, mut links) = (Vec::new(), Vec::new(), Vec::new());
    for (column, link) in columns.into_iter().zip(all_links).filter(|(column, _)| !column.computed) {
        match link {
            Some(index) => {
                slots.push(database.dialect().slot(&column, input.schema.field(index))?);
                links.push(link);
                fed.push(column);
            }
            None if column.nullable || column.has_default => {}
            None => return Err(linking::unfed(&column.name)),
        }
    }
    let fields: Vec<_> =
        slots.iter().map(|slot| Field::new(&slot.name, slot.data_type.clone(), true)).collect();
    Ok((fed, linking::fit(input, Arc::new(Schema::new(fields)), slots, links)?))
}

/// DELETE rather than TRUNCATE or DROP: readers go on seeing the old rows, and views and grants stay.
async fn empty(database: &mut dyn Database, table: &TableName) -> Result<u64> {
    let dependants = database.cascades(table).await?;
    if !dependants.is_empty() {
        return Err(fault!(
            Refused,
            "`replace` would also change rows of {}, through a foreign key's ON DELETE or by inheritance; use another type of load",
            dependants.join(", ")
        ));
    }
    database.execute(&format!("DELETE FROM {}", table.quoted()), &[]).await
}
