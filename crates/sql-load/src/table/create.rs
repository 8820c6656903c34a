//! Makes a target table follow its input: creates a missing table, adds missing columns, and lets a column that the
//! source has dropped be NULL.
//!
//! A journal is a transfer that reads changes from a database's log (CDC). A dimension is a slowly changing dimension,
//! which keeps a row for each version of a key. The setting `drift` says what to do when the input's columns differ
//! from the target's.

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_connector::sink::{InputContext, LoadInput};
use rowferry_core::terms::KEY;
use rowferry_core::{Code, Fault, Result, Violation, fault, find_column, quote_list};
use rowferry_data::{SqlType, Tags};
use rowferry_job::{Drift, Load, LoadType, TableName};

use super::ordering::effective_column;
use crate::session::Session;
use crate::{TargetColumn, linking};

/// Creates the table that a load needs for this input, and returns its columns.
pub(crate) async fn create_target(
    session: &mut Session<'_>,
    table: &TableName,
    load: &Load,
    input: &Schema,
    input_key: &[String],
    comment: Option<&str>,
) -> Result<Vec<TargetColumn>> {
    if matches!(load.load_type, LoadType::Update | LoadType::Delete) {
        return Err(fault!(
            NotFound,
            "the target does not exist, so `{}` has no rows to change",
            load.load_type.name()
        )
        .with_hint("check its name"));
    }
    let mut fields = linking::new_columns(load, input)?;
    let mut key = linking::new_key(load, input_key);
    if load.key.is_empty() && !key.iter().all(|part| fields.iter().any(|field| field.name() == part)) {
        key.clear();
    }
    for column in &key {
        let index = find_column(column, fields.iter().map(|field| field.name().as_str()))
            .map_err(|fault| fault.within(KEY))?;
        fields[index].set_nullable(false);
    }
    // A dimension has many rows for one key.
    let mut primary_key = key.as_slice();
    if load.load_type == LoadType::Scd {
        add_history_columns(load, input, &mut fields)?;
        primary_key = load.scd.surrogate_key.as_slice();
    }
    let mut columns = Vec::new();
    for field in &fields {
        let key_parts = if key.contains(field.name()) { key.len() } else { 0 };
        let mut column = new_column(session, load, field, key_parts).await?;
        column.in_primary_key = primary_key.contains(field.name());
        columns.push(column);
    }
    // Some engines cannot roll back CREATE TABLE, so the input's columns are checked against the new ones first.
    linking::link(load, input, &fields.iter().map(|field| field.name().as_str()).collect::<Vec<_>>())?;
    let defaults: Vec<_> = fields.iter().map(Tags::default_text).collect();
    create_table(session, table, &columns, &defaults, primary_key, comment).await?;
    if load.load_type == LoadType::Scd && !key.is_empty() {
        let key: Vec<_> =
            key.iter().flat_map(|part| columns.iter().find(|column| column.name == *part)).collect();
        session.run(&session.dialect.index_current_versions(table, &key, &load.scd.is_current)).await?;
    }
    session.created.push(table.clone());
    Ok(columns)
}

/// Describes a new column for `field`. If many sites feed it, it gets no length and no coarse time, since other sites
/// need not have the same. `key_parts` is the number of columns in the key that it is part of, or else 0.
async fn new_column(
    session: &mut Session<'_>,
    load: &Load,
    field: &Field,
    key_parts: usize,
) -> Result<TargetColumn> {
    use SqlType::{Binary, Text, Time, Timestamp, TimestampTz};
    let column = session.database.column_for(field, key_parts).await?;
    match field.sql_type() {
        Some(plain @ (Text | Binary | Time | Timestamp | TimestampTz))
            if load.of_fleet && field.is_declared() =>
        {
            let unlimited = Field::new(field.name(), plain.data_type(), true);
            let unlimited = session.database.column_for(&unlimited, key_parts).await?;
            Ok(session.dialect.widened(&column, &unlimited).unwrap_or(column))
        }
        _ => Ok(column),
    }
}

/// Fails unless the table has or may get each column of each of the input's groups. The fault names the sites.
pub(super) fn check_groups_link(input: &LoadInput, columns: &[TargetColumn]) -> Result<()> {
    for group in input.groups() {
        linking::sources_of(&group.context.load, &group.schema, columns)
            .map_err(|fault| group.blame_sites(fault))?;
    }
    Ok(())
}

/// Creates a table with just these columns. `defaults` has the text of each column's default.
pub(crate) async fn create_table(
    session: &mut Session<'_>,
    table: &TableName,
    columns: &[TargetColumn],
    defaults: &[Option<&str>],
    primary_key: &[String],
    comment: Option<&str>,
) -> Result<()> {
    let dialect = session.dialect;
    dialect.check_names(table, &columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
    let mut parts = Vec::new();
    for (column, default) in columns.iter().zip(defaults) {
        let default = match default {
            Some(text) => Some(dialect.constant(text, column)?),
            None => None,
        };
        parts.push(dialect.column_definition(column, default.as_deref()));
    }
    if !primary_key.is_empty() {
        parts.push(format!("PRIMARY KEY ({})", quote_list("", primary_key)));
    }
    for statement in dialect.create_table(table, &parts.join(", "), comment) {
        session.run(&statement).await?;
    }
    Ok(())
}

/// Adds the columns that `drift` asks for. The rows that are there already get NULL.
pub(crate) async fn add_missing_columns(
    session: &mut Session<'_>,
    table: &TableName,
    load: &Load,
    input: &Schema,
    mut columns: Vec<TargetColumn>,
) -> Result<Vec<TargetColumn>> {
    let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
    for index in linking::link(load, input, &names)?.to_add {
        let field = linking::without_default(input.field(index)).with_nullable(true);
        let column = new_column(session, load, &field, 0).await?;
        session.dialect.check_names(table, &[&column.name])?;
        session.run(&session.dialect.add_column(table, &column)).await?;
        columns.push(column);
    }
    Ok(columns)
}

/// Deals with the NOT NULL columns that earlier batches of a journal have filled, and that its source has since dropped
/// or renamed. With `drift`, such a column may be NULL from now on. It is not dropped, since users' views may need it.
pub(super) async fn relax_dropped_columns(
    session: &mut Session<'_>,
    table: &TableName,
    InputContext { load, meter, .. }: &InputContext,
    input: &Schema,
    mut columns: Vec<TargetColumn>,
) -> Result<Vec<TargetColumn>> {
    if !load.of_changes {
        return Ok(columns);
    }
    let sources = linking::sources_of(load, input, &columns)?;
    let mut unfed = Vec::new();
    for (column, source) in columns.iter_mut().zip(sources) {
        let is_optional = column.nullable || column.has_default || column.computed;
        if source.is_none() && !is_optional && !load.managed_columns().contains(&column.name.as_str()) {
            unfed.push(column);
        }
    }
    if let Some(column) = unfed.iter().find(|column| column.in_primary_key) {
        return Err(fault!(
            SchemaMismatch,
            "the target's primary key has the column `{}`, and no input column is linked to it any more",
            column.name
        )
        .with_hint("give it one with `columns`, or drop the target table, which the load then makes anew"));
    }
    for column in unfed {
        let statement = session.database.allow_null_statement(table, column).await?;
        if load.drift == Drift::Fail {
            return Err(fault!(
                SchemaMismatch,
                "the target's column `{}` needs a value, and no input column is linked to it any more",
                column.name
            )
            .with_hint(format!("give it one with `columns`, or run {statement}")));
        }
        session.run(&statement).await?;
        column.nullable = true;
        meter.note(format!(
            "the input no longer has `{}`, so that column of the target may now be NULL",
            column.name
        ));
    }
    Ok(columns)
}

/// Adds the advice to drop the target table to a fault about columns, if a journal has just read the whole table again.
/// The source's columns may then have changed, and the target holds nothing that the input lacks.
pub(super) fn advise_dropping_target(mut fault: Fault, context: &InputContext) -> Fault {
    let is_read_again = context.entry.is_from_start()
        && !context.load.of_fleet
        && context.provenance.agents.values().all(|span| span.is_reread);
    let is_of_type =
        fault.code == Code::SchemaMismatch || fault.code == Code::BadValue && fault.blames_a_row();
    let has_this_advice = fault.violation == Some(Violation::UnfedPrimaryKey);
    if is_of_type && is_read_again && !has_this_advice {
        fault = fault
            .with_other_fix("drop the target table, which the load then makes with the source's new columns");
    }
    fault
}

/// Adds the columns in which a slowly changing dimension keeps its history, unless `schema` has declared them.
fn add_history_columns(load: &Load, input: &Schema, fields: &mut Vec<Field>) -> Result<()> {
    let scd = &load.scd;
    let is_managed = |field: &&Field| load.managed_columns().contains(&field.name().as_str());
    if load.schema.is_none()
        && let Some(field) = fields.iter().find(is_managed)
    {
        return Err(linking::managed_is_fed(field.name()));
    }
    let mut added = Vec::new();
    for (column, previous) in &scd.previous {
        let index = find_column(column, fields.iter().map(|field| field.name().as_str()))
            .map_err(|fault| fault.within("`previous`"))?;
        added.push(linking::without_default(&fields[index]).with_name(previous).with_nullable(true));
    }
    let time = match &scd.effective {
        Some(column) => effective_column(input, column)?.1,
        None => SqlType::TimestampTz.data_type(),
    };
    added.extend(scd.version.iter().map(|name| Field::new(name, DataType::Int32, false)));
    added.push(Field::new(&scd.valid_from, time.clone(), false));
    added.push(Field::new(&scd.valid_to, time, true));
    added.push(Field::new(&scd.is_current, DataType::Boolean, false));
    let is_new = |added: &Field| fields.iter().all(|field| field.name() != added.name());
    let surrogate =
        scd.surrogate_key.as_ref().map(|name| Field::new(name, DataType::Int64, false)).filter(is_new);
    added.retain(is_new);
    fields.splice(0..0, surrogate);
    fields.extend(added);
    Ok(())
}
