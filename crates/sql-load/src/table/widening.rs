//! Advice for when a source's column has grown beyond the target's. Without `drift: evolve`, a load never changes a
//! type by itself, but says how to.

use rowferry_connector::sink::LoadInput;
use rowferry_core::{Fault, Result, Violation};
use rowferry_data::Tags;
use rowferry_job::TableName;

use crate::session::Session;
use crate::{TargetColumn, linking};

/// Adds the statement to `fault` that makes room for the value which the table has refused, if there is one.
pub(super) async fn advise(
    session: &mut Session<'_>,
    name: &TableName,
    input: &LoadInput,
    columns: &[TargetColumn],
    mut fault: Fault,
) -> Fault {
    // The fault itself matters more than any that comes up in the search for advice.
    if let Ok(Some(statement)) = widening_statement(session, name, input, columns, &fault).await {
        fault = fault.with_detail(format!("to make the target's column as the source's is, run {statement}"));
    }
    fault
}

/// Returns the statement that makes the refusing column like the source's, unless it is so already.
async fn widening_statement(
    session: &mut Session<'_>,
    name: &TableName,
    input: &LoadInput,
    columns: &[TargetColumn],
    fault: &Fault,
) -> Result<Option<String>> {
    let Some((refusing, _)) = fault.bad_value() else { return Ok(None) };
    // This value also goes into a dimension's validity columns, and the fault does not say which column refused it.
    if input.context.load.scd.effective.as_deref() == Some(refusing) {
        return Ok(None);
    }
    let sources = linking::sources_of(&input.context.load, &input.schema, columns)?;
    let link = columns.iter().zip(sources).find(|(column, _)| column.name == refusing);
    let Some((column, Some(source))) = link else { return Ok(None) };
    let field = input.schema.field(source);
    // The type of a file's or a computed column is only inferred.
    if !field.facts().is_strictly_typed {
        return Ok(None);
    }

    session.database.recover().await?;
    if fault.violation == Some(Violation::NotNull) {
        if column.nullable || column.in_primary_key || column.has_default {
            return Ok(None);
        }
        return session.database.allow_null_statement(name, column).await.map(Some);
    }
    let primary_key = columns.iter().filter(|column| column.in_primary_key);
    let key_parts = if column.in_primary_key { primary_key.count() } else { 0 };
    let new = session.database.column_for(field, key_parts).await?;
    if session.dialect.type_of(&new) == session.dialect.type_of(column) {
        return Ok(None);
    }
    session.database.change_type_statement(name, column, &new).await
}
