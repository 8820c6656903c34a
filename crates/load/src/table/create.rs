//! A missing table or column, made from the input.

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_connectors::Database;
use rowferry_job::{Load, LoadType, TableName};
use rowferry_types::{Fault, Result, SqlType, fault, find_column, quote, quote_list};

use super::stage;
use crate::linking;

pub(super) async fn table(
    database: &mut dyn Database,
    table: &TableName,
    load: &Load,
    input: &Schema,
    input_key: &[String],
) -> Result<()> {
    if matches!(load.load_type, LoadType::Update | LoadType::Delete) {
        return Err(fault!(
            NotFound,
            "the table does not exist, so `{}` has no rows to change; check its name",
            load.load_type.name()
        ));
    }
    let mut fields = linking::new_columns(load, input)?;
    let key = linking::new_key(load, input_key);
    for column in &key {
        let index = find_column(column, fields.iter().map(|field| field.name().as_str()))
            .map_err(|fault| fault.within("`key`"))?;
        fields[index].set_nullable(false);
    }
    // A dimension has many rows for one key.
    let mut primary_key = key.as_slice();
    if load.load_type == LoadType::Scd {
        add_history(load, input, &mut fields)?;
        primary_key = load.scd.surrogate_key.as_slice();
    }

    database
        .dialect()
        .check_names(table, &fields.iter().map(|field| field.name().as_str()).collect::<Vec<_>>())?;
    let mut parts = Vec::new();
    for field in &fields {
        let not_null = if field.is_nullable() { "" } else { " NOT NULL" };
        parts.push(format!("{} {}{not_null}", quote(field.name()), database.type_for(field).await?));
    }
    if !primary_key.is_empty() {
        parts.push(format!("PRIMARY KEY ({})", quote_list("", primary_key)));
    }
    database.execute(&format!("CREATE TABLE {} ({})", table.quoted(), parts.join(", ")), &[]).await?;
    if load.load_type == LoadType::Scd && !key.is_empty() {
        let (index, key) = (database.dialect().index_name(table), quote_list("", &key));
        let is_current = quote(&load.scd.is_current);
        database
            .execute(
                &format!(
                    "CREATE UNIQUE INDEX {index} ON {} ({key}) WHERE {is_current} = TRUE",
                    table.quoted()
                ),
                &[],
            )
            .await?;
    }
    Ok(())
}

fn add_history(load: &Load, input: &Schema, fields: &mut Vec<Field>) -> Result<()> {
    let scd = &load.scd;
    if let Some(field) = fields.iter().find(|field| load.managed_columns().contains(&field.name().as_str())) {
        return Err(managed_is_fed(field.name()));
    }
    for (column, previous) in &scd.previous {
        let index = find_column(column, fields.iter().map(|field| field.name().as_str()))
            .map_err(|fault| fault.within("`previous`"))?;
        fields.push(fields[index].clone().with_name(previous).with_nullable(true));
    }
    let time = match &scd.effective {
        Some(column) => stage::effective(input, column)?.1,
        None => SqlType::TimestampTz.data_type(),
    };
    fields.splice(0..0, scd.surrogate_key.iter().map(|name| Field::new(name, DataType::Int64, false)));
    fields.extend(scd.version.iter().map(|name| Field::new(name, DataType::Int32, false)));
    fields.push(Field::new(&scd.valid_from, time.clone(), false));
    fields.push(Field::new(&scd.valid_to, time, true));
    fields.push(Field::new(&scd.is_current, DataType::Boolean, false));
    Ok(())
}

pub(super) fn managed_is_fed(column: &str) -> Fault {
    fault!(
        SchemaMismatch,
        "the load fills in `{column}` by itself, and the input has it too; unlink it in `columns`, or give it another name in `scd`"
    )
}

/// The rows that are there already get NULL.
pub(super) async fn column(database: &mut dyn Database, table: &TableName, field: &Field) -> Result<()> {
    database.dialect().check_names(table, &[field.name()])?;
    let add = format!(
        "ALTER TABLE {} ADD COLUMN {} {}",
        table.quoted(),
        quote(field.name()),
        database.type_for(field).await?
    );
    database.execute(&add, &[]).await.map(drop)
}
