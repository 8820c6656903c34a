//! Decides which columns a transfer sends from its files, and converts the files' batches into those columns.
//!
//! Besides the columns in the files, a transfer can send path columns, whose values come from each file's path.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use indexmap::IndexMap;
use rowferry_connector::OldColumns;
use rowferry_connector::source::{Request, columns_to_read};
use rowferry_core::Result;
use rowferry_data::{RejectHandler, Rejects, SqlType, build_batch, check_distinct};
use rowferry_job::{Cursor, Format, Transfer, sql};

use super::input::ReadPlan;
use crate::columns::{source_field, typed};
use crate::limits::check_schema;
use crate::names::index_of_name;
use crate::registry::codec;
use crate::{CheckCancelled, Codec, Emit, Reader, layouts};

/// Which part of a file's path a path column holds.
enum PathColumn {
    /// The value in a folder's name such as `year=2024`.
    Partition,
    /// The whole path, for the option `file_column`.
    WholePath,
}

/// Turns files into the rows of one transfer.
pub(super) struct FileDecoder {
    codec: Arc<dyn Codec>,
    /// All columns, as the files have them.
    file_schema: SchemaRef,
    /// The indexes of the files' columns that the transfer needs.
    projection: Vec<usize>,
    /// Those columns, with the names and types in which they are sent.
    converted_schema: SchemaRef,
    path_columns: IndexMap<String, PathColumn>,
    /// The converted columns, followed by the path columns.
    output_schema: SchemaRef,
}

impl FileDecoder {
    /// Takes a first pass over the files to learn their columns. It returns `None` if there is no file to look at.
    pub(super) fn survey(
        plan: &ReadPlan,
        request: &Request,
        old_columns: &dyn OldColumns,
        reject_handler: RejectHandler,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Option<Self>> {
        // `file_for_columns` supplies only the columns, when there are no rows to read and no earlier run knew them.
        if plan.files.is_empty() && plan.file_for_columns.is_none() {
            return Ok(None);
        }
        let codec = codec(plan.format, &plan.options)?;
        let mut reader = Reader {
            alive: check_cancelled,
            reject_handler,
            meter: request.meter.clone(),
            types: request.transfer.types.clone(),
        };
        let file_schema = match &plan.file_for_columns {
            Some((storage, file)) => {
                // The file may still be growing, and none of its rows are sent, so bad ones do not matter.
                reader.reject_handler = Rejects::up_to(u64::MAX).handler();
                let schema = codec.schema(&|visit| visit(storage.open(file, check_cancelled)?), &reader);
                schema.map_err(|fault| fault.within(file.path.display()))?
            }
            None => codec.schema(
                &|visit| plan.files.for_each(check_cancelled, &mut |file, _, _| visit(file)),
                &reader,
            )?,
        };
        check_schema(&file_schema)?;
        Self::new(codec, old_columns.with_column_facts(Arc::new(file_schema))?, plan, request).map(Some)
    }

    /// Chooses the file columns and the path columns that the transfer needs, and the types in which they are sent.
    fn new(
        codec: Arc<dyn Codec>,
        file_schema: SchemaRef,
        plan: &ReadPlan,
        request: &Request,
    ) -> Result<Self> {
        let transfer = &request.transfer;
        let names = column_names(&file_schema, plan, transfer);
        let available = available_path_columns(&names, plan);
        if let Some(rules) = &request.protection {
            for path in plan.paths() {
                rules.check_file(&path.to_string_lossy(), &names)?;
            }
        }

        // The path columns are numbered after those of the files.
        let all_names = names.iter().chain(available.keys()).map(String::as_str);
        let needed = columns_to_read(all_names, request, transfer.filter.as_ref())?;
        let projection: Vec<usize> = needed.iter().copied().filter(|index| *index < names.len()).collect();
        let mut path_columns = IndexMap::new();
        for (offset, (name, column)) in available.into_iter().enumerate() {
            if needed.contains(&(names.len() + offset)) {
                path_columns.insert(name, column);
            }
        }

        let mut fields = Vec::new();
        for index in &projection {
            let name = &names[*index];
            let field = file_schema.field(*index).clone().with_name(name);
            // A masked column stays text, so that a value's hash does not depend on the type that is inferred today.
            let is_masked = request.protection.as_ref().is_some_and(|rules| rules.masks(name));
            let stays_text = is_masked && !field.data_type().is_nested();
            let stated_type = if stays_text { Some(&SqlType::Text) } else { transfer.types.get(name) };
            fields.push(source_field(&field, stated_type, plan.format)?);
        }
        let converted_schema = Arc::new(Schema::new(fields.clone()));
        for (name, column) in &path_columns {
            fields.push(Field::new(name, DataType::Utf8, matches!(column, PathColumn::Partition)));
        }
        let output_schema = Arc::new(Schema::new(fields));
        check_distinct(&output_schema)?;
        Ok(Self { codec, file_schema, projection, converted_schema, path_columns, output_schema })
    }

    /// Returns the columns of the batches that [`Self::convert`] makes.
    pub(super) fn output_schema(&self) -> SchemaRef {
        Arc::clone(&self.output_schema)
    }

    /// Reads the needed columns of one file. The batches still have to pass [`Self::convert`].
    pub(super) fn read(&self, file: File, reader: &Reader<'_>, emit: Emit<'_>) -> Result<()> {
        self.codec.read(file, &self.file_schema, &self.projection, reader, emit)
    }

    /// Converts a batch from the file at `path`, and adds the path columns. `rows_before` counts that file's rows
    /// before the batch, so that an error can name its row.
    pub(super) fn convert(&self, batch: &RecordBatch, path: &str, rows_before: u64) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let mut arrays = typed(batch, &self.converted_schema, rows_before)?.columns().to_vec();
        for (name, column) in &self.path_columns {
            let value = match column {
                PathColumn::Partition => layouts::partition_value(Path::new(path), name),
                PathColumn::WholePath => Some(path.to_owned()),
            };
            arrays.push(match value {
                Some(value) => Arc::new(StringArray::new_repeated(value, rows)) as ArrayRef,
                None => new_null_array(&DataType::Utf8, rows),
            });
        }
        build_batch(&self.output_schema, arrays, rows)
    }
}

/// Returns the names under which the files' columns are sent.
fn column_names(file_schema: &Schema, plan: &ReadPlan, transfer: &Transfer) -> Vec<String> {
    // A folder that rowferry has written has a manifest file, which names the columns of files without a header.
    let is_named_by_manifest = plan.options.text("header") == Some("false")
        && plan.manifest_columns.len() == file_schema.fields().len();
    let mut names = if is_named_by_manifest {
        plan.manifest_columns.clone()
    } else {
        file_schema.fields().iter().map(|field| field.name().clone()).collect()
    };
    // People type headers, whereas programs write the keys of JSONL and the schemas of the other formats.
    if plan.format.is_text() && plan.format != Format::Jsonl {
        adopt_case_of_transfer(&mut names, transfer);
    }
    names
}

/// Where a name differs only in case from one that the transfer uses, this adopts the transfer's spelling.
fn adopt_case_of_transfer(names: &mut [String], transfer: &Transfer) {
    let in_cursor = match &transfer.cursor {
        Some(Cursor::Column { name, .. }) => Some(name),
        _ => None,
    };
    let in_filter = transfer.filter.as_deref().map(sql::column_names).unwrap_or_default();
    let listed = transfer.columns.iter().chain(transfer.types.keys()).chain(&transfer.key);
    for name in listed.chain(in_cursor).chain(&in_filter) {
        if let Some(index) = index_of_name(name, names.iter()) {
            names[index].clone_from(name);
        }
    }
}

/// Returns the path columns that a transfer could send beside the files' own columns, which have these `names`.
fn available_path_columns(names: &[String], plan: &ReadPlan) -> IndexMap<String, PathColumn> {
    let mut columns = IndexMap::new();
    for name in &plan.partition_columns {
        // Some programs write a partition's column into the files as well.
        if index_of_name(name, names.iter()).is_none() {
            columns.insert(name.clone(), PathColumn::Partition);
        }
    }
    if let Some(name) = plan.options.text("file_column") {
        columns.insert(name.to_owned(), PathColumn::WholePath);
    }
    columns
}
