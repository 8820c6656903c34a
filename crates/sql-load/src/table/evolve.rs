//! With `drift: evolve`, widens the types of a target's columns until they hold those of the input.
//!
//! The input's types decide, and not its values, since a load reads its rows only once. A database may rewrite a table
//! to change a type. The ledger, which is the target's record of committed batches, would take that for a sign of lost
//! rows, so the session remembers it.

use arrow::datatypes::Field;
use rowferry_connector::sink::LoadInput;
use rowferry_core::{Class, Result};
use rowferry_job::{Drift, LoadType, TableName};

use crate::session::Session;
use crate::{TargetColumn, linking};

/// What this load's own ALTER TABLE has done to a table's [storage](crate::Incarnation::storage).
pub(crate) struct Rewrite {
    pub table: TableName,
    pub storage_before: String,
    pub storage_after: String,
}

/// Widens the columns of each table that its input has outgrown, and brings `columns` up to date.
pub(super) async fn widen_tables(
    session: &mut Session<'_>,
    names: &[TableName],
    inputs: &[LoadInput],
    columns: &mut [Vec<TargetColumn>],
) -> Result<()> {
    let mut changes = Vec::new();
    for (table, input) in inputs.iter().enumerate() {
        let load = &input.context.load;
        let is_new = session.created.contains(&names[table]);
        if load.drift == Drift::Evolve && load.load_type != LoadType::Delete && !is_new {
            let wider =
                wider_columns(session, input, &columns[table]).await.map_err(|fault| input.blame(fault))?;
            changes.extend(wider.into_iter().map(|(index, wider)| (table, index, wider)));
        }
    }
    if changes.is_empty() {
        return Ok(());
    }

    // In some engines, a change of one table shows in the storage of all.
    let mut before = Vec::new();
    for name in names {
        before.push(session.database.incarnation(name).await?);
    }
    for (table, index, wider) in changes {
        let column = &mut columns[table][index];
        let meter = &inputs[table].context.meter;
        let change = format!("column `{}` from {} to {}", column.name, column.type_name, wider.type_name);
        match change_type(session, &names[table], column, &wider).await? {
            Ok(()) => {
                meter.note(format!("the load has widened {change}"));
                *column = wider;
            }
            // The values may still fit. One that does not is refused like any other.
            Err(reason) => meter.note(format!("the load cannot widen {change}: {reason}")),
        }
    }
    for (name, before) in names.iter().zip(before) {
        let (Some(before), Some(after)) = (before, session.database.incarnation(name).await?) else {
            continue;
        };
        if !after.is_blank {
            let table = name.clone();
            session.rewrites.push(Rewrite {
                table,
                storage_before: before.storage,
                storage_after: after.storage,
            });
        }
    }
    Ok(())
}

/// Returns the index of each column that is too narrow for some group of the input, and what it should become.
async fn wider_columns(
    session: &mut Session<'_>,
    input: &LoadInput,
    columns: &[TargetColumn],
) -> Result<Vec<(usize, TargetColumn)>> {
    let load = &input.context.load;
    let mut feeds: Vec<(usize, &Field)> = Vec::new();
    for group in input.groups().iter().filter(|group| group.context.rows() > 0 || session.is_planning()) {
        for (index, source) in linking::sources_of(load, &group.schema, columns)?.into_iter().enumerate() {
            let Some(source) = source else { continue };
            // A dimension may keep the column's previous value in another.
            let previous = load.scd.previous.get(&columns[index].name);
            let previous = columns.iter().position(|column| Some(&column.name) == previous);
            feeds
                .extend([index].into_iter().chain(previous).map(|index| (index, group.schema.field(source))));
        }
    }

    // A dimension's key is not its primary key, but has an index too.
    let key = linking::new_key(load, &input.key);
    let is_in_key = |column: &TargetColumn| column.in_primary_key || key.contains(&column.name);
    let key_parts = columns.iter().filter(|column| is_in_key(column)).count();
    let mut widened: Vec<Option<TargetColumn>> = vec![None; columns.len()];
    for (index, field) in feeds {
        let column = widened[index].as_ref().unwrap_or(&columns[index]);
        if column.computed || session.dialect.is_declared_alike(column, field) {
            continue;
        }
        let wanted =
            session.database.column_for(field, if is_in_key(column) { key_parts } else { 0 }).await?;
        if let Some(wider) = session.dialect.widened(column, &wanted) {
            widened[index] = Some(wider);
        }
    }
    Ok(widened.into_iter().enumerate().filter_map(|(index, wider)| Some((index, wider?))).collect())
}

/// Gives `column` the type of `wider`. If the database refuses, as when a view uses the column, nothing has changed,
/// and the inner result says why.
async fn change_type(
    session: &mut Session<'_>,
    table: &TableName,
    column: &TargetColumn,
    wider: &TargetColumn,
) -> Result<Result<(), String>> {
    let Some(kept) = session.database.kept_definition(table, column, wider).await? else {
        return Ok(Err("its definition would not stay as it is".into()));
    };
    let is_in_transaction = session.dialect.has_transactional_ddl();
    if is_in_transaction {
        session.start_savepoint().await?;
    }
    let mut outcome = Ok(());
    for statement in session.dialect.change_type(table, wider, &kept) {
        if let Err(fault) = session.run(&statement).await {
            if fault.class() != Class::Permanent {
                return Err(fault);
            }
            outcome = Err(fault.problem());
            break;
        }
    }
    if is_in_transaction {
        session.end_savepoint(outcome.is_ok()).await?;
    }
    Ok(outcome)
}
