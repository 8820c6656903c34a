//! Reads a table for a diff, in the same way for a run and for a watch. The rows have passed the connection's masks and
//! the transfer's `types`, `where`, `columns` and `rename`, and each has a key.

use std::path::Path;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::{Field, Schema, SchemaRef};
use rowferry_connector::source::{Request, Source};
use rowferry_core::{Position, Result, blocking, fault};
use rowferry_data::{ColumnFacts, Reject, RejectHandler, Rows, Tags, changes, check_distinct};
use rowferry_job::{Origin, TableName, Transfer, patterns_match};

use super::copy::{KeptCopy, Salt, Shape};
use super::encoding::EncodedBatch;
use super::rejected::KeyColumn;
use super::state::TableState;
use crate::steps::context::{Attempt, TableWork};
use crate::steps::deliver::TableRows;
use crate::steps::transfer::{WholeTable, read_whole, request_for, table_names};

/// The source of a diff, which to its connector is that of a transfer that reads all rows.
#[derive(Clone)]
pub(super) struct DiffSource {
    source: Arc<dyn Source>,
    transfer: Transfer,
}

/// A table whose reading has begun.
pub(super) struct SourceTable {
    pub sent: TableRows,
    pub shape: Shape,
    pub key: Vec<KeyColumn>,
    /// The columns as the source gave them.
    pub source_columns: SchemaRef,
}

impl DiffSource {
    pub(super) async fn open(attempt: &Attempt, transfer: &Transfer) -> Result<Self> {
        let transfer = Transfer { cursor: None, ..transfer.clone() };
        Ok(Self { source: attempt.open_source(&transfer).await?, transfer })
    }

    /// Lists the source's tables. It fails if one that was sent before is missing, and the job has not left it out.
    pub(super) fn table_names(&self, position: &Position) -> Result<Vec<Option<String>>> {
        let names = table_names(self.source.as_ref(), &self.transfer);
        let Origin::Tables(patterns) = &self.transfer.origin else { return Ok(names) };
        for (written, _) in position.tables.iter().filter(|(_, of_table)| of_table.has_read()) {
            let name: TableName = written.parse()?;
            if !self.source.tables().contains(&name) && patterns_match(patterns, &name) {
                return Err(fault!(Refused, "table `{name}` has gone, or is no longer permitted")
                    .with_hint(format!(
                        "to go on without it, add \"!{name}\" to `tables`, or run `rowferry reset` for that table"
                    ))
                    .needing_reset(Some(written)));
            }
        }
        Ok(names)
    }

    pub(super) async fn read(&self, attempt: &Attempt, work: &TableWork) -> Result<SourceTable> {
        let columns_only = attempt.assignment.limit == Some(0);
        let request = Request {
            columns_only,
            needs_finished_files: !columns_only,
            ..request_for(&self.transfer, work.name.clone())
        };
        let WholeTable { mut sent, source_columns, masks } =
            read_whole(attempt, work, self.source.as_ref(), request).await?;
        check_columns(&sent.rows)?;
        sent.rows = with_complete_keys(sent.rows, work.rejects.handler());
        let shape = Shape { schema: Arc::clone(&sent.rows.schema), key: sent.rows.key.clone(), masks };
        let key = self.key_columns(&shape, &source_columns, sent.provenance.table.as_deref());
        Ok(SourceTable { sent, shape, key, source_columns })
    }

    /// Finds the name that each column of the key had before `rename`.
    fn key_columns(&self, shape: &Shape, source_columns: &Schema, table: Option<&str>) -> Vec<KeyColumn> {
        let Transfer { columns, rename, .. } = &self.transfer;
        let mut key = Vec::new();
        for field in shape.key.iter().filter_map(|name| shape.schema.field_with_name(name).ok()) {
            let is_its_source = |name: &&String| {
                let is_sent = columns.is_empty() || columns.contains(name);
                is_sent && rename.new_name(table, name).unwrap_or(name) == field.name()
            };
            let source_name = source_columns.fields().iter().map(|field| field.name()).find(is_its_source);
            key.push(KeyColumn {
                field: field.clone(),
                source_name: source_name.unwrap_or(field.name()).clone(),
            });
        }
        key
    }
}

fn check_columns(rows: &Rows) -> Result<()> {
    check_distinct(&rows.schema)?;
    if rows.key.is_empty() {
        return Err(fault!(
            Refused,
            "a diff needs a key, and the table has none among the columns that are sent"
        )
        .with_hint("name the columns that tell its rows apart, like `key: [id]`"));
    }
    match changes::COLUMNS.iter().find(|name| rows.schema.index_of(name).is_ok()) {
        Some(taken) => {
            Err(fault!(SchemaMismatch, "the table has a column `{taken}`, as a diff's changes do")
                .with_hint("leave it out with `columns`"))
        }
        None => Ok(()),
    }
}

/// Treats a row with a NULL in its key as a bad one. As in a journal's changes, every column is then nullable.
fn with_complete_keys(rows: Rows, reject_handler: RejectHandler) -> Rows {
    let as_sent = |field: &Arc<Field>| {
        // A diff tells `1.0` from `1.00` and `0.0` from `-0.0`, which are one key to a target.
        let has_several_forms = field.meaning().is_some() || field.data_type().is_floating();
        let key_may_repeat = has_several_forms && rows.key.contains(field.name());
        Field::clone(field).with_nullable(true).with_facts(ColumnFacts { key_may_repeat, ..field.facts() })
    };
    let fields = rows.schema.fields().iter().map(as_sent);
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let key = rows.key.clone();
    rows.map_batches_with_rejects(schema, reject_handler, move |batch, rows_before| {
        for name in &key {
            let nulls = batch.column_by_name(name).and_then(|column| column.logical_nulls());
            if let Some(index) = nulls.and_then(|nulls| nulls.iter().position(|is_valid| !is_valid)) {
                let row = rows_before + index as u64 + 1;
                return Err(fault!(BadValue, "column `{name}`, row {row}: a key cannot be NULL")
                    .with_hint("correct the row, leave it out with `where`, or choose another `key`")
                    .blaming_row(Some(name), "a key cannot be NULL"));
            }
        }
        Ok(batch.columns().to_vec())
    })
}

/// What a table's rows are compared with.
pub(super) enum Baseline {
    /// The table has never been sent, or has been reset.
    Nothing,
    Copy(KeptCopy),
    /// The table has been sent before, and must be sent whole again for this reason.
    Unusable(&'static str),
}

impl Baseline {
    /// Opens the copy in `folder` that `state` names, for a table that now has this `shape`.
    pub(super) async fn find(folder: &Path, state: Option<&TableState>, shape: &Shape) -> Result<Self> {
        let Some(name) = state.map(|state| state.copy.clone()) else { return Ok(Self::Nothing) };
        let folder = folder.to_owned();
        Ok(match blocking(move || KeptCopy::open(&folder, &name)).await? {
            None => Self::Unusable("the agent's copy of what it last sent is lost or damaged"),
            Some(copy) if copy.shape.masks != shape.masks => Self::Unusable("the masks have changed"),
            Some(copy) if copy.shape.schema != shape.schema => Self::Unusable("the columns have changed"),
            Some(copy) if copy.shape.key != shape.key => Self::Unusable("the key has changed"),
            Some(copy) => Self::Copy(copy),
        })
    }

    pub(super) fn copy(&self) -> Option<&KeptCopy> {
        if let Self::Copy(copy) = self { Some(copy) } else { None }
    }
}

/// A hash of all that one read of a table has given, in whatever order. It needs neither sorting nor the disk.
pub(super) struct Digest {
    salt: Salt,
    sum: u128,
}

impl Digest {
    pub(super) fn new(salt: Salt) -> Self {
        Self { salt, sum: 0 }
    }

    fn add(&mut self, bytes: &[u8]) {
        let hash = blake3::keyed_hash(&self.salt, bytes);
        self.sum =
            self.sum.wrapping_add(hash.as_bytes().first_chunk().copied().map_or(0, u128::from_le_bytes));
    }

    pub(super) fn add_rows(&mut self, batch: &EncodedBatch) {
        for index in 0..batch.row_count() {
            self.add(batch.row(index));
        }
    }

    /// Adds the rows that were rejected, and whether some files were too young to be read.
    pub(super) fn finish(mut self, rejects: &[Reject], has_withheld_files: bool) -> String {
        for reject in rejects {
            self.add(reject.record.as_bytes());
        }
        self.add(&[u8::from(has_withheld_files)]);
        format!("{:032x}", self.sum)
    }
}
