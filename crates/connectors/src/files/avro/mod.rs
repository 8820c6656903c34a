//! Avro container files.

mod container;
pub(super) mod layout;
mod schema;

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_avro::compression::CompressionCodec;
use arrow_avro::reader::ReaderBuilder;
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::WriterBuilder;
use container::{Blocks, Header};
pub use layout::avro_columns;
use rowferry_job::Options;
use rowferry_types::{BATCH_BYTES, BATCH_ROWS, Code, Fault, OrFault, Result, batch_of, fault};

use super::columns::plain_field;
use super::{
    Codec, EachFile, Emit, LEDGER_KEY, Reader, Summary, Version, shared_schema, unreadable, unwritable,
};

/// More than the digits that a count of rejects can add.
const LEDGER_GROWTH: usize = 32;

type Container = arrow_avro::reader::Reader<BufReader<File>>;

pub(super) struct Avro {
    compression: Option<CompressionCodec>,
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    fault!(BadFile, "not a readable Avro file ({error}); check that it is complete, and its format")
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

fn reader(file: File) -> Result<Container> {
    batched(file, 1)
}

fn batched(mut file: File, rows: usize) -> Result<Container> {
    file.rewind().map_err(unreadable)?;
    ReaderBuilder::new().with_batch_size(rows).build(BufReader::new(file)).map_err(damaged)
}

/// The file's columns under their original names.
fn schema_of(reader: &Container) -> Schema {
    layout::described(&reader.schema(), reader.avro_header().get(SCHEMA_METADATA_KEY).unwrap_or_default())
}

impl Codec for Avro {
    fn schema(&self, files: EachFile<'_>, _: &Reader<'_>) -> Result<Schema> {
        shared_schema(files, |file| Ok(schema_of(&reader(file)?)))
    }

    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        _: &Reader<'_>,
        emit: Emit<'_>,
    ) -> Result<()> {
        // The library takes a file that ends inside a block as complete.
        let (rows, bytes) = container::measure(&file)?;
        let batch_rows = usize::try_from(rows.saturating_mul(BATCH_BYTES as u64) / bytes.max(1))
            .unwrap_or(usize::MAX)
            .clamp(1, BATCH_ROWS);
        for batch in batched(file, batch_rows)? {
            let batch = batch.map_err(damaged)?;
            let column = |index: &usize| {
                (schema.field(*index).name(), layout::as_read(batch.column(*index), schema.field(*index)))
            };
            emit(RecordBatch::try_from_iter(columns.iter().map(column)).map_err(damaged)?)?;
        }
        Ok(())
    }

    fn summary(&self, file: File) -> Result<Summary> {
        let (rows, _) = container::measure(&file)?;
        let reader = reader(file)?;
        let ledger =
            reader.avro_header().get(LEDGER_KEY).map(|ledger| String::from_utf8_lossy(ledger).into_owned());
        let fields =
            schema_of(&reader).fields().iter().map(|field| plain_field(field)).collect::<Result<Vec<_>>>()?;
        Ok(Summary { rows, ledger, schema: Some(Arc::new(Schema::new(fields))) })
    }

    fn stored_type(&self, field: &Field) -> Result<DataType> {
        schema::stored_type(field)
    }

    /// Earlier rows are copied as the blocks that they are, under the file's own schema and codec.
    fn write(&self, out: File, version: Version<'_>) -> Result<()> {
        let Version { earlier, appends, schema, declared, ledger, batches, .. } = version;
        let mut header = match &earlier {
            Some(earlier) => Header::like(&reader(earlier.try_clone().map_err(unreadable)?)?)?,
            None => Header::new(declared.unwrap_or_default().into(), self.compression),
        };
        header.set_schema(schema::extended(&header.schema(), schema)?);
        let layout = Arc::new(layout::for_writing(layout::of(&header.schema())?.as_ref(), schema));

        // The ledger comes first in the file, but is complete only at the end. It keeps room to grow.
        let (mut out, room) = (BufWriter::new(out), ledger()?.len() + LEDGER_GROWTH);
        header.write(&" ".repeat(room), &mut out).map_err(unwritable)?;
        if let Some(mut earlier) = earlier.filter(|_| appends) {
            let start = container::first_block(&earlier)?;
            earlier
                .seek(SeekFrom::Start(start))
                .and_then(|_| std::io::copy(&mut earlier, &mut out))
                .map_err(unwritable)?;
        }
        let builder = WriterBuilder::new(header.attach_to(&layout)).with_compression(header.compression);
        let mut writer = builder
            .build::<_, Blocks>(&mut out)
            .or_fault(Code::Unsupported, "write these columns as Avro")?;
        for batch in batches {
            let batch = batch?;
            let columns = batch.columns().iter().zip(schema.fields()).zip(layout.fields());
            let columns = columns
                .map(|((values, column), laid_out)| layout::lay_out(values, column, laid_out.data_type()));
            if batch.num_rows() > 0 {
                writer
                    .write(&batch_of(&layout, columns.collect::<Result<_>>()?, batch.num_rows())?)
                    .or_fault(Code::Storage, "write the file")?;
            }
        }
        writer.finish().or_fault(Code::Storage, "write the file")?;
        let ledger = ledger()?;
        let padding =
            room.checked_sub(ledger.len()).ok_or_else(|| fault!(Internal, "the ledger outgrew its room"))?;
        out.rewind()
            .and_then(|()| header.write(&(ledger + &" ".repeat(padding)), &mut out))
            .and_then(|()| out.flush())
            .map_err(unwritable)
    }
}
