//! A load that changes a file's present rows. It *merges* the input into them in a temporary SQLite database, by the
//! same statements as a load of any table, and the result becomes the file's next version.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use rowferry_connector::sink::{LoadInput, PlannedColumn, Receipt};
use rowferry_core::{Result, fault};
use rowferry_data::{Rows, Tags, union};
use rowferry_formats::FileTarget;
use rowferry_job::{LoadType, TableName};
use rowferry_sql_load::for_files::{ExistingRows, FileMerge, Merged, link};

use crate::columns::{column_names, kept_schema, widened_schema};
use crate::scratch::ScratchDatabase;

/// Whether the load matches rows by key or by agent, or adds or widens a column of the old rows. A `replace` from many
/// agents (`of_fleet`) replaces only those agents' rows. Any other load can write its rows as they come.
pub(crate) fn needs_merge(target: &FileTarget, input: &LoadInput) -> Result<bool> {
    let load = &input.context.load;
    let mut changes_columns = false;
    if let Some(kept) = kept_schema(target, load) {
        for group in input.groups() {
            let links =
                link(load, &group.schema, &column_names(kept)).map_err(|fault| group.blame_sites(fault))?;
            if !links.to_add.is_empty() && target.is_folder() {
                let fault = fault!(
                    SchemaMismatch,
                    "the parts of a folder share their columns, so `drift` cannot add one"
                );
                return Err(group.blame_sites(fault.with_hint("use `replace`, or a new folder")));
            }
            changes_columns |= !links.to_add.is_empty();
        }
        changes_columns |= widened_schema(target, kept, input)? != *kept;
    }
    Ok(load.load_type.is_keyed() || changes_columns || load.load_type == LoadType::Replace && load.of_fleet)
}

/// Returns all rows of the file's next version, and what the merge has done.
pub(crate) async fn merge_rows(target: &FileTarget, input: &LoadInput) -> Result<(Rows, Receipt)> {
    let context = &input.context;
    let mut database = ScratchDatabase::open(&context.scratch, target.storing()).await?;
    let mut existing = None;
    if let Some(kept) = kept_schema(target, &context.load) {
        let widened = widened_schema(target, kept, input)?;
        for (old, new) in kept.fields().iter().zip(widened.fields()).filter(|(old, new)| old != new) {
            let change = format!("column `{}` from {} to {}", old.name(), old.type_name(), new.type_name());
            context.meter.note(format!("the load has widened {change}"));
        }
        let sources = (0..kept.fields().len()).map(Some).collect();
        let rows = union::conform(target.present_rows()?, Arc::clone(&widened), sources);
        existing = Some(existing_rows(&widened, rows));
    }
    let table = scratch_table();
    let Merged { receipt, columns } = FileMerge { table: &table, existing, input }.run(&mut database).await?;
    Ok((database.into_rows(&table, &columns)?, receipt))
}

/// Describes the columns that a merge would give the file, without reading the file's rows.
pub(crate) async fn plan_merge(target: &FileTarget, input: &LoadInput) -> Result<Vec<PlannedColumn>> {
    let mut database = ScratchDatabase::open(&input.context.scratch, target.storing()).await?;
    let existing = kept_schema(target, &input.context.load)
        .map(|kept| existing_rows(kept, Rows::from_batches(Arc::clone(kept), Vec::new())));
    FileMerge { table: &scratch_table(), existing, input }.plan(&mut database).await
}

/// Pairs the file's present rows with the columns in which the database will hold them.
fn existing_rows(schema: &SchemaRef, rows: Rows) -> ExistingRows {
    let columns = schema.fields().iter().map(|field| ScratchDatabase::column_storing(field)).collect();
    ExistingRows { columns, rows }
}

fn scratch_table() -> TableName {
    TableName { schema: None, name: "file".into() }
}
