//! Files in a folder, in any format that implements [`Codec`].

mod avro;
mod csv;
mod folder;
mod parquet;
mod read;
mod target;

use std::fs::File;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
pub use avro::avro_columns;
pub(crate) use folder::Folder;
use rowferry_job::{Format, Options};
use rowferry_types::{Fault, Result, Sieve};
pub(crate) use target::Storing;
pub use target::{Draft, FileTarget};

/// Where Avro and Parquet files keep their ledger, in their own metadata.
const LEDGER_KEY: &str = "rowferry.ledger";

type Batches<'a> = &'a mut dyn Iterator<Item = Result<RecordBatch>>;
type Emit<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;
/// Calls its argument with each file in turn.
type EachFile<'a> = &'a dyn Fn(&mut dyn FnMut(File) -> Result<()>) -> Result<()>;

/// What a load needs to know about the file that it is about to replace.
#[derive(Default)]
struct Summary {
    rows: u64,
    ledger: Option<String>,
    /// The columns that added rows must have; `None` if the format takes no more rows.
    schema: Option<SchemaRef>,
}

trait Codec: Send + Sync {
    /// The columns that all the files share. `alive` fails once nobody waits for the answer.
    fn schema(&self, files: EachFile<'_>, alive: &dyn Fn() -> Result<()>) -> Result<Schema>;

    /// Reads `columns`, ascending, of a file. The caller converts them to the types of `schema`.
    /// A record that cannot be read goes to `sieve`.
    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        sieve: &Sieve,
        emit: Emit<'_>,
    ) -> Result<()>;

    fn summary(&self, file: File) -> Result<Summary>;

    /// The type in which a new file stores `field`.
    fn stored_type(&self, field: &Field) -> Result<DataType>;

    fn write(&self, out: File, version: Version<'_>) -> Result<()>;
}

/// A file's next version.
struct Version<'a> {
    /// The present version, if the next one builds on it.
    earlier: Option<File>,
    /// Whether its rows come first, or only its form is kept.
    appends: bool,
    schema: &'a SchemaRef,
    /// The job's own Avro schema, for a new file.
    declared: Option<&'a str>,
    /// Its answer is final only once `batches` has ended.
    ledger: &'a dyn Fn() -> Result<String>,
    batches: Batches<'a>,
}

fn codec(format: Format, options: Options) -> Result<Arc<dyn Codec>> {
    Ok(match format {
        Format::Avro => Arc::new(avro::Avro::new(&options)),
        Format::Parquet => Arc::new(parquet::Parquet::new(&options)),
        Format::Csv => Arc::new(csv::Csv::new(&options, b',')?),
        Format::Tsv => Arc::new(csv::Csv::new(&options, b'\t')?),
    })
}

/// The schema of the first file, if every other has the same names and types.
fn shared_schema(files: EachFile<'_>, schema_of: impl Fn(File) -> Result<Schema>) -> Result<Schema> {
    let mut shared: Option<Schema> = None;
    files(&mut |file| {
        let schema = schema_of(file)?;
        let Some(first) = &shared else {
            shared = Some(schema);
            return Ok(());
        };
        let outline = |schema: &Schema| {
            schema.fields().iter().map(|f| (f.name().clone(), f.data_type().clone())).collect::<Vec<_>>()
        };
        if outline(first) != outline(&schema) {
            return Err(other_columns());
        }
        // Tags and NOT NULL hold only if every file has them.
        let agreed = first.fields().iter().zip(schema.fields()).map(|(first, this)| match first == this {
            true => first.as_ref().clone(),
            false => Field::new(first.name(), first.data_type().clone(), true),
        });
        shared = Some(Schema::new(agreed.collect::<Vec<_>>()));
        Ok(())
    })?;
    Ok(shared.unwrap_or_else(Schema::empty))
}

fn other_columns() -> Fault {
    rowferry_types::fault!(
        SchemaMismatch,
        "its columns differ from those of the first file; read it in a transfer of its own"
    )
}

fn unreadable(error: std::io::Error) -> Fault {
    Fault::io("read the file", &error)
}

fn unwritable(error: std::io::Error) -> Fault {
    Fault::io("write the file", &error)
}
