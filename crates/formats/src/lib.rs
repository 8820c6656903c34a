//! Reads and writes data files. A [`storage::FileStore`] says where the files are, such as in a folder or a bucket.
//! A [`Codec`] knows one format, such as CSV or Parquet. Any codec works with any storage.
//!
//! [`FileSource`] reads files for a transfer, and [`FileTarget`] writes them for a load. This file holds the types
//! that they share with the codecs. All file access blocks, so it runs on threads of its own.

mod arrays;
mod avro;
mod calendar;
mod columns;
mod csv;
mod cursor;
mod errors;
mod grid;
mod intervals;
mod jsonl;
mod layouts;
mod limits;
mod names;
mod nested;
mod parquet;
mod parts;
mod registry;
mod selection;
mod source;
pub mod storage;
mod target;
mod text;
mod unfinished;
mod varint;
mod xlsx;

use std::fs::File;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
pub use avro::avro_columns;
#[cfg(any(fuzzing, test))]
pub use csv::fuzz;
pub use errors::unwritable;
use errors::{different_columns, read_only_format, unreadable};
use indexmap::IndexMap;
use names::index_of_name;
use registry::codec;
use rowferry_connector::sink::SegmentCursor;
use rowferry_core::{Meter, Result};
use rowferry_data::{RejectHandler, SqlType, Tags};
pub use source::{FileOrigin, FileSource};
pub use target::{Draft, FileTarget, FileTargets, Keep, StoredFieldFn};

/// The entry of their own metadata in which Avro and Parquet files keep their *ledger*, the record of the last batch
/// that each load has committed.
const LEDGER_KEY: &str = "rowferry.ledger";

/// The rows that a codec is to write.
type Batches<'a> = &'a mut dyn Iterator<Item = Result<RecordBatch>>;
/// Receives each batch that a codec has read.
type Emit<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;
/// Opens a transfer's files in turn, and calls its argument with each.
type EachFile<'a> = &'a dyn Fn(&mut dyn FnMut(File) -> Result<()>) -> Result<()>;
/// Fails once the step has been cancelled. Blocking work calls it regularly, since nothing else can stop a thread.
pub type CheckCancelled<'a> = &'a dyn Fn() -> Result<()>;

/// What a codec needs from the step for which it reads files.
struct Reader<'a> {
    alive: CheckCancelled<'a>,
    /// Takes the records that cannot be read, if the step keeps bad rows aside.
    reject_handler: RejectHandler,
    /// Takes counts and notes for the user.
    meter: Meter,
    /// The transfer's `types`, by the name of the column.
    types: IndexMap<String, SqlType>,
}

impl<'a> Reader<'a> {
    /// Reads without a transfer's settings, as a target reads its own file: the first bad row is an error, and
    /// notes go nowhere.
    fn plain(check_cancelled: CheckCancelled<'a>) -> Self {
        Self {
            alive: check_cancelled,
            reject_handler: RejectHandler::default(),
            meter: Meter::default(),
            types: IndexMap::new(),
        }
    }
}

/// What a load needs to know about the file that it is about to replace.
#[derive(Default)]
struct Summary {
    rows: u64,
    /// The ledger that the last load left in the file, as JSON.
    ledger: Option<String>,
    /// The columns that added rows must have. It is `None` if rows cannot be added to a file of this format.
    schema: Option<SchemaRef>,
}

/// Reads and writes one file format. A format that is only read implements just the first two methods.
trait Codec: Send + Sync {
    /// Finds the columns that all the files share. A text format reads every row to infer their types.
    fn schema(&self, files: EachFile<'_>, reader: &Reader<'_>) -> Result<Schema>;

    /// Reads one file's rows. `columns` are ascending indexes into `schema`, which [`Self::schema`] has returned.
    /// The values may be in another type, such as text, and the caller converts them to the types of `schema`.
    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        reader: &Reader<'_>,
        emit: Emit<'_>,
    ) -> Result<()>;

    /// Returns the row count, the ledger and the columns of a load's existing target.
    fn summary(&self, _file: File, _check_cancelled: CheckCancelled<'_>) -> Result<Summary> {
        Err(read_only_format())
    }

    /// Returns the type in which a new file stores `field`.
    fn stored_type(&self, _field: &Field) -> Result<DataType> {
        Err(read_only_format())
    }

    /// Writes a whole version of a file to `out`, which is empty.
    fn write(&self, _out: File, _version: Version<'_>) -> Result<()> {
        Err(read_only_format())
    }
}

/// A file's next version.
struct Version<'a> {
    /// The present version, if the next one builds on it.
    earlier: Option<File>,
    /// Whether the rows of `earlier` come first. If not, only its column types, compression and metadata are kept.
    appends: bool,
    schema: &'a SchemaRef,
    /// The job's own Avro schema, for a new file.
    declared: Option<&'a str>,
    /// Returns the ledger to store. The result is final only once `batches` has ended.
    ledger: &'a dyn Fn() -> Result<String>,
    /// Says where each batch is stored in the input's Parquet files (segments), if its pages may be copied from there.
    segments: Option<&'a mut SegmentCursor>,
    batches: Batches<'a>,
    /// Takes notes for the user.
    meter: &'a Meter,
    alive: CheckCancelled<'a>,
}

/// Implements [`Codec::schema`] for a format whose files state their own schema, which `read_schema` returns.
/// Every file must have the same names and types, in the same order.
fn shared_schema(files: EachFile<'_>, read_schema: impl Fn(File) -> Result<Schema>) -> Result<Schema> {
    let mut shared: Option<Schema> = None;
    files(&mut |file| {
        let schema = read_schema(file)?;
        shared = Some(match &shared {
            Some(earlier) => merge_schemas(earlier, &schema)?,
            None => schema,
        });
        Ok(())
    })?;
    Ok(shared.unwrap_or_else(Schema::empty))
}

/// Returns the schema that is true of two files: a column keeps its metadata tags and its NOT NULL only if both have
/// them.
fn merge_schemas(first: &Schema, second: &Schema) -> Result<Schema> {
    if first.fields().len() != second.fields().len() {
        return Err(different_columns());
    }
    let mut fields = Vec::new();
    for (one, other) in first.fields().iter().zip(second.fields()) {
        if one.name() != other.name() || one.data_type() != other.data_type() {
            return Err(different_columns());
        }
        let nullable = one.is_nullable() || other.is_nullable();
        fields.push(one.as_ref().clone().with_nullable(nullable).with_tags_shared_with(other));
    }
    Ok(Schema::new(fields))
}
