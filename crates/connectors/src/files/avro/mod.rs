//! Avro container files.

mod container;
mod schema;

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow_avro::compression::CompressionCodec;
use arrow_avro::reader::{Reader, ReaderBuilder};
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::WriterBuilder;
use container::{Blocks, Header};
use rowferry_job::Options;
use rowferry_types::{Code, Fault, OrFault, Result, batch_of, fault};

use super::{Batches, Codec, EachFile, Emit, LEDGER_KEY, Summary, shared_schema, unreadable, unwritable};

pub(super) struct Avro {
    compression: Option<CompressionCodec>,
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    fault!(
        BadFile,
        "not a readable Avro file ({error}); check that it is complete, with the codec null, deflate, snappy or zstd"
    )
}

impl Avro {
    pub(super) fn new(options: &Options) -> Self {
        let compression = match options.text("compression") {
            Some("null" | "none") => None,
            Some("snappy") => Some(CompressionCodec::Snappy),
            Some("zstd") => Some(CompressionCodec::ZStandard),
            // The one codec that every Avro library must have.
            _ => Some(CompressionCodec::Deflate),
        };
        Self { compression }
    }
}

fn reader(mut file: File) -> Result<Reader<BufReader<File>>> {
    file.rewind().map_err(unreadable)?;
    ReaderBuilder::new().build(BufReader::new(file)).map_err(damaged)
}

/// The file's columns under their original names.
fn schema_of(reader: &Reader<BufReader<File>>) -> Schema {
    schema::restore_names(&reader.schema(), reader.avro_header().get(SCHEMA_METADATA_KEY).unwrap_or_default())
}

impl Codec for Avro {
    fn schema(&self, files: EachFile<'_>, _: &dyn Fn() -> Result<()>) -> Result<Schema> {
        shared_schema(files, |file| Ok(schema_of(&reader(file)?)))
    }

    fn read(&self, file: File, _: &Schema, columns: &[usize], emit: Emit<'_>) -> Result<()> {
        // The library takes a file that ends inside a block as complete.
        container::count_rows(&file)?;
        reader(file)?
            .try_for_each(|batch| emit(batch.and_then(|batch| batch.project(columns)).map_err(damaged)?))
    }

    fn summary(&self, file: File) -> Result<Summary> {
        let rows = container::count_rows(&file)?;
        let reader = reader(file)?;
        let ledger =
            reader.avro_header().get(LEDGER_KEY).map(|ledger| String::from_utf8_lossy(ledger).into_owned());
        Ok(Summary { rows, ledger, schema: Some(Arc::new(schema_of(&reader))) })
    }

    fn stored_type(&self, field: &Field) -> Result<DataType> {
        schema::stored_type(field)
    }

    /// Earlier rows are copied as the blocks that they are, under the file's own schema and codec.
    fn write(
        &self,
        out: File,
        earlier: Option<File>,
        schema: &SchemaRef,
        ledger: &str,
        batches: Batches<'_>,
    ) -> Result<()> {
        let mut out = BufWriter::new(out);
        let (header, encoded) = match earlier {
            Some(mut earlier) => {
                let start = container::first_block(&earlier)?;
                let old = reader(earlier.try_clone().map_err(unreadable)?)?;
                let header = Header::like(&old)?;
                header.write(ledger, &mut out).map_err(unwritable)?;
                earlier.seek(SeekFrom::Start(start)).map_err(unreadable)?;
                std::io::copy(&mut earlier, &mut out).map_err(unwritable)?;
                (header, old.schema())
            }
            None => {
                let (json, renamed) = schema::for_new_file(schema)?;
                let header = Header::new(json, self.compression);
                header.write(ledger, &mut out).map_err(unwritable)?;
                (header, Arc::new(renamed))
            }
        };
        let builder = WriterBuilder::new(header.attach_to(&encoded)).with_compression(header.compression);
        let mut writer = builder
            .build::<_, Blocks>(&mut out)
            .or_fault(Code::Unsupported, "write these columns as Avro")?;
        for batch in batches {
            let batch = batch?;
            if batch.num_rows() > 0 {
                writer
                    .write(&batch_of(&encoded, batch.columns().to_vec(), batch.num_rows())?)
                    .or_fault(Code::Storage, "write the file")?;
            }
        }
        writer.finish().or_fault(Code::Storage, "write the file")?;
        out.flush().map_err(unwritable)
    }
}
