//! Applies a transfer's `rename`. The key follows the new names, and so does a journal's list of omitted columns.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC). The *backlog* is the rows that were read
//! and still wait for a load.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::StreamExt;
use rowferry_core::{Code, Meter, OrFault, Result, ResultStream, fault, suggest};
use rowferry_data::{Rows, build_batch, changes};
use rowferry_job::{Renames, Transfer};
use rowferry_worktable::Contents;

use super::input_table::InputTable;

/// The new names of some columns of one table, by their old ones.
#[derive(Clone)]
pub(super) struct NewNames {
    by_old_name: HashMap<String, String>,
    /// The rows are a journal's changes.
    of_changes: bool,
}

impl NewNames {
    /// Finds the columns of a source's table that the transfer renames.
    pub(super) fn at_source(transfer: &Transfer, table: Option<&str>, schema: &Schema) -> Self {
        Self::find(&transfer.rename, table, schema, transfer.is_journal())
    }

    fn find(renames: &Renames, table: Option<&str>, schema: &Schema, of_changes: bool) -> Self {
        let mut by_old_name = HashMap::new();
        if !renames.is_empty() {
            for field in schema.fields() {
                if let Some(name) = renames.new_name(table, field.name()) {
                    by_old_name.insert(field.name().clone(), name.to_owned());
                }
            }
        }
        Self { by_old_name, of_changes }
    }

    /// Returns the name that a column has afterwards.
    pub(super) fn of(&self, column: &str) -> String {
        self.by_old_name.get(column).map_or(column, String::as_str).to_owned()
    }

    pub(super) fn apply(&self, rows: Rows) -> Result<Rows> {
        if self.by_old_name.is_empty() {
            return Ok(rows);
        }
        let schema = self.rename_schema(&rows.schema)?;
        let batches = self.rename_batches(rows.batches, Arc::clone(&schema));
        Ok(Rows { schema, key: self.rename_all(&rows.key), batches })
    }

    fn rename_all(&self, columns: &[String]) -> Vec<String> {
        columns.iter().map(|column| self.of(column)).collect()
    }

    /// Fails if two columns would have one name.
    fn rename_schema(&self, schema: &Schema) -> Result<SchemaRef> {
        let mut old_names = HashMap::new();
        let mut fields = Vec::new();
        for field in schema.fields() {
            let name = self.of(field.name());
            if let Some(other) = old_names.insert(name.clone(), field.name()) {
                return Err(fault!(
                    SchemaMismatch,
                    "after `rename`, the columns `{other}` and `{}` would both be named `{name}`",
                    field.name()
                )
                .with_hint("rename the other one too, or leave it out with `columns`"));
            }
            fields.push(Field::clone(field).with_name(name));
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    /// Gives each batch the `schema`, which has the new names.
    fn rename_batches(
        &self,
        batches: ResultStream<RecordBatch>,
        schema: SchemaRef,
    ) -> ResultStream<RecordBatch> {
        let names = self.clone();
        let rename = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            names.rename_omitted(build_batch(&schema, batch.columns().to_vec(), batch.num_rows())?)
        };
        batches.map(rename).boxed()
    }

    /// Puts the new names into each change's list of the columns whose values the log has left out.
    fn rename_omitted(&self, batch: RecordBatch) -> Result<RecordBatch> {
        if !self.of_changes || batch.column_by_name(changes::OMITTED).is_none() {
            return Ok(batch);
        }
        let lists = changes::texts(&batch, changes::OMITTED)?;
        // Most rows have the same few lists, so each is worked out only once.
        let mut new_lists = HashMap::new();
        for list in lists.iter().flatten() {
            if !new_lists.contains_key(list) {
                new_lists.insert(list, changes::format_omitted(&self.rename_all(&changes::omitted(list)?)));
            }
        }
        let renamed = lists.iter().map(|list| new_lists.get(list?)?.as_deref()).collect();
        changes::with_text_column(&batch, changes::OMITTED, renamed)
    }
}

/// Applies a transfer's present `rename` to a table that it has stored earlier. So an entry that is added after a
/// source has renamed a column also mends the backlog.
///
/// The table may have been renamed already. So only a column that no entry can have produced gets its new name here,
/// and only if that name is free.
pub(super) fn catch_up(input: &mut InputTable, renames: &Renames) -> Result<()> {
    let table = &mut input.table;
    let of_changes = input.contents == Contents::Changes;
    let mut names = NewNames::find(renames, input.provenance.table.as_deref(), &table.schema, of_changes);
    names.by_old_name.retain(|old, new| !renames.gives(old) && table.schema.index_of(new).is_err());
    if names.by_old_name.is_empty() {
        return Ok(());
    }
    table.schema = names.rename_schema(&table.schema)?;
    table.key = names.rename_all(&table.key);
    let schema = Arc::clone(&table.schema);
    let scan = Arc::clone(&table.scan);
    table.scan = Arc::new(move |columns: Vec<usize>, batch_rows| {
        let wanted = Arc::new(schema.project(&columns).or_fault(Code::Internal, "pick columns")?);
        Ok(names.rename_batches(scan(columns, batch_rows)?, wanted))
    });
    // The stored files have the old names, so no target may copy them.
    input.segments = None;
    Ok(())
}

/// Leaves a note for each entry of `rename` that finds no column, as after a typo. A source that ends up with the new
/// name anyway gets none. `tables` has each table's name with the columns that the source gave.
pub(super) fn note_unused(transfer: &Transfer, tables: &[(Option<String>, SchemaRef)], meter: &Meter) {
    let mut columns = BTreeSet::new();
    // These have every way to name a column, before the renaming and after it.
    let mut keys_before = BTreeSet::new();
    let mut keys_after = BTreeSet::new();
    for (table, schema) in tables {
        for column in schema.fields().iter().map(|field| field.name()) {
            if transfer.columns.is_empty() || transfer.columns.contains(column) {
                columns.insert(column);
                keys_before.extend(Renames::keys_for(table.as_deref(), column));
                let new_name = transfer.rename.new_name(table.as_deref(), column).unwrap_or(column);
                keys_after.extend(Renames::keys_for(table.as_deref(), new_name));
            }
        }
    }
    for (key, new_name) in &transfer.rename.0 {
        let key_with_new_name = match key.rsplit_once('.') {
            Some((table, _)) => format!("{table}.{new_name}"),
            None => new_name.clone(),
        };
        if !keys_before.contains(key) && !keys_after.contains(&key_with_new_name) {
            meter.note(format!("`rename` finds no column `{key}`; {}", suggest(key, &columns)));
        }
    }
}
