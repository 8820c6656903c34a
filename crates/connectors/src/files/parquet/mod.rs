//! Parquet files.

mod footer;
mod groups;

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Field, Schema, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{Compression, Encoding, GzipLevel, LogicalType, Type, ZstdLevel};
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, RowGroupMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use rowferry_job::Options;
use rowferry_types::{
    BATCH_BYTES, BATCH_ROWS, Fault, Misfit, Result, SqlType, Tags, batch_of, fault, to_plain,
};

use self::groups::{Groups, Pages};
use super::columns::{UUID, plain_field, read_as};
use super::limits::{LARGEST_RECORD, too_large};
use super::{Codec, EachFile, Emit, LEDGER_KEY, Reader, Summary, Version, shared_schema, unreadable};

/// A column with more distinct values gains little from one, and hashing them is slow.
const LARGEST_DICTIONARY: usize = 128 << 10;

type Builder = ParquetRecordBatchReaderBuilder<File>;

pub(super) struct Parquet {
    compression: Option<Compression>,
    repacks: bool,
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    fault!(BadFile, "not a readable Parquet file ({error}); check that it is complete, and its format")
}

fn unwritable(error: parquet::errors::ParquetError) -> Fault {
    fault!(Storage, "cannot write the file: {error}; check the disk")
}

impl Parquet {
    pub(super) fn new(options: &Options) -> Self {
        let compression = options.text("compression").map(|name| match name {
            "null" | "none" => Compression::UNCOMPRESSED,
            "gzip" => Compression::GZIP(GzipLevel::default()),
            "snappy" => Compression::SNAPPY,
            _ => Compression::ZSTD(ZstdLevel::default()),
        });
        Self { compression, repacks: options.parsed("repack").unwrap_or(false) }
    }
}

fn open(file: &File, schema: Option<&Schema>) -> Result<Builder> {
    let options = ArrowReaderOptions::new();
    let options = schema.map_or(options.clone(), |schema| options.with_schema(Arc::new(schema.clone())));
    let metadata =
        footer::read(file).and_then(|footer| ArrowReaderMetadata::try_new(Arc::new(footer), options));
    Ok(Builder::new_with_metadata(file.try_clone().map_err(unreadable)?, metadata.map_err(damaged)?))
}

fn reader(builder: Builder, columns: &[usize]) -> Result<ParquetRecordBatchReader> {
    // A dictionary has a repeated value only once, so its size says little.
    let unpacked = |column: &ColumnChunkMetaData| {
        column.uncompressed_size().max(column.unencoded_byte_array_data_bytes().unwrap_or(0))
    };
    let row_bytes = |group: &RowGroupMetaData| {
        group.columns().iter().map(unpacked).fold(0, i64::saturating_add) / group.num_rows().max(1)
    };
    let row_bytes = builder.metadata().row_groups().iter().map(row_bytes).max();
    if row_bytes.is_some_and(|bytes| bytes.unsigned_abs() > LARGEST_RECORD as u64) {
        return Err(too_large("a row, once it is unpacked,", "split its largest values"));
    }
    let rows = BATCH_BYTES / usize::try_from(row_bytes.unwrap_or(1)).unwrap_or(1).max(1);
    let mask = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
    builder.with_projection(mask).with_batch_size(rows.clamp(1, BATCH_ROWS)).build().map_err(damaged)
}

/// The file's columns. An INT96 timestamp has both the range of microseconds and the precision of
/// nanoseconds, and the reader would silently drop either, so its values decide which it gets.
fn schema_of(file: &File) -> Result<Schema> {
    let builder = open(file, None)?;
    let (found, leaves) = (Arc::clone(builder.schema()), builder.parquet_schema());
    let mut fields: Vec<Field> = found.fields().iter().map(|field| field.as_ref().clone()).collect();
    for (field, stored) in fields.iter_mut().zip(leaves.root_schema().get_fields()) {
        match stored.get_basic_info().logical_type_ref() {
            Some(LogicalType::Json) => *field = field.clone().with_meaning(SqlType::Json),
            Some(LogicalType::Uuid) => drop(field.metadata_mut().insert(UUID.0, UUID.1)),
            _ => {}
        }
    }
    for leaf in (0..leaves.num_columns()).filter(|leaf| leaves.column(*leaf).physical_type() == Type::INT96) {
        let index = leaves.get_column_root_idx(leaf);
        let name = found.field(index).name();
        let unsupported = |why| {
            fault!(
                Unsupported,
                "column `{name}` holds INT96 timestamps {why}; write the file with INT64 timestamps"
            )
        };
        let DataType::Timestamp(_, zone) = found.field(index).data_type() else {
            return Err(unsupported("inside a nested value"));
        };
        let read_in = |unit| {
            let mut fields = fields.clone();
            fields[index].set_data_type(DataType::Timestamp(unit, zone.clone()));
            reader(open(file, Some(&Schema::new(fields)))?, &[index])
        };
        let (mut finer, mut wider) = (false, false);
        for (micros, nanos) in read_in(TimeUnit::Microsecond)?.zip(read_in(TimeUnit::Nanosecond)?) {
            let (micros, nanos) = (micros.map_err(damaged)?, nanos.map_err(damaged)?);
            let micros = micros.column(0).as_primitive::<TimestampMicrosecondType>().iter().flatten();
            for (micros, nanos) in
                micros.zip(nanos.column(0).as_primitive::<TimestampNanosecondType>().iter().flatten())
            {
                finer |= micros.wrapping_mul(1000) != nanos;
                wider |= micros.checked_mul(1000).is_none();
            }
        }
        if finer && wider {
            return Err(unsupported("that need both nanoseconds and years beyond 1677 to 2262"));
        }
        let unit = if finer { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
        fields[index].set_data_type(DataType::Timestamp(unit, zone.clone()));
    }
    Ok(Schema::new(fields))
}

impl Codec for Parquet {
    fn schema(&self, files: EachFile<'_>, _: &Reader<'_>) -> Result<Schema> {
        shared_schema(files, |file| schema_of(&file))
    }

    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        _: &Reader<'_>,
        emit: Emit<'_>,
    ) -> Result<()> {
        // The file's own fields, with the units that were chosen for its timestamps.
        let own = open(&file, None)?;
        let typed = own
            .schema()
            .fields()
            .iter()
            .zip(schema.fields())
            .map(|(own, chosen)| own.as_ref().clone().with_data_type(chosen.data_type().clone()));
        let typed = Schema::new(typed.collect::<Vec<_>>());
        let builder = if typed.fields() == own.schema().fields() { own } else { open(&file, Some(&typed))? };
        reader(builder, columns)?.try_for_each(|batch| emit(batch.map_err(damaged)?))
    }

    fn summary(&self, file: File) -> Result<Summary> {
        let fields =
            schema_of(&file)?.fields().iter().map(|field| plain_field(field)).collect::<Result<Vec<_>>>()?;
        let builder = open(&file, None)?;
        let metadata = builder.metadata().file_metadata();
        let ledger =
            metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == LEDGER_KEY);
        Ok(Summary {
            rows: metadata.num_rows().try_into().map_err(damaged)?,
            ledger: ledger.and_then(|entry| entry.value.clone()),
            schema: Some(Arc::new(Schema::new(fields))),
        })
    }

    fn stored_type(&self, field: &Field) -> Result<DataType> {
        Ok(field.meaning().map_or_else(|| field.data_type().clone(), SqlType::data_type))
    }

    fn write(&self, out: File, version: Version<'_>) -> Result<()> {
        let Version { earlier, appends, schema, ledger, originals, batches, .. } = version;
        let (mut batches, mut copies) = (batches.peekable(), !self.repacks);
        let (mut layout, mut compression, mut notes) =
            (schema.as_ref().clone(), self.compression, Vec::new());
        if let Some(earlier) = &earlier {
            let (own, builder) = (schema_of(earlier)?, open(earlier, None)?);
            layout = Schema::new(
                own.fields()
                    .iter()
                    .chain(schema.fields().iter().skip(own.fields().len()))
                    .cloned()
                    .collect::<Vec<_>>(),
            );
            let mut chunks = builder.metadata().row_groups().iter().flat_map(|group| group.columns());
            compression = compression.or(chunks.clone().next().map(|chunk| chunk.compression()));
            // Whoever reads a file that lacks the segments' encoding may not know it.
            copies &= chunks.any(|chunk| chunk.encodings_mask().is_set(Encoding::DELTA_BINARY_PACKED));
            notes.extend(
                builder.metadata().file_metadata().key_value_metadata().into_iter().flatten().cloned(),
            );
            notes.retain(|note| note.key != LEDGER_KEY && note.key != parquet::arrow::ARROW_SCHEMA_META_KEY);
        }
        // Readers such as pyarrow take the file's metadata from its Arrow schema.
        layout.metadata.extend(notes.iter().filter_map(|note| Some((note.key.clone(), note.value.clone()?))));
        let compression = compression.unwrap_or(Compression::ZSTD(ZstdLevel::default()));
        let first = batches.peek().and_then(|first| originals.of(first.as_ref().ok()?));
        copies &= matches!(compression, Compression::ZSTD(_))
            && first.and_then(|start| Pages::at(start, &layout)).is_some();
        // Copied pages have no indexes, and some readers want them for all row groups or none.
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(if copies { EnabledStatistics::Chunk } else { EnabledStatistics::Page })
            .set_offset_index_disabled(copies)
            .set_key_value_metadata(Some(notes))
            .set_dictionary_page_size_limit(LARGEST_DICTIONARY);
        let (layout, mut before) = (Arc::new(layout), 0);
        let mut groups = Groups::new(out, Arc::clone(&layout), properties.build()).map_err(unwritable)?;
        let mut write = |batch: RecordBatch| {
            let column = |(values, field): (_, &Arc<Field>)| {
                laid_out(values, field.data_type()).map_err(|misfit| {
                    misfit.at(
                        field.name(),
                        &field.data_type().to_string(),
                        before,
                        "correct the value, or load a new file",
                    )
                })
            };
            let columns = batch.columns().iter().zip(layout.fields()).map(column).collect::<Result<_>>()?;
            before += batch.num_rows() as u64;
            let batch = batch_of(&layout, columns, batch.num_rows())?;
            let original = originals.of(&batch).filter(|_| copies);
            groups.write(&batch, original).map_err(unwritable)
        };
        if let Some(earlier) = earlier.filter(|_| appends) {
            read_as(self, &earlier, schema, &mut write)?;
        }
        for batch in batches {
            write(batch?)?;
        }
        groups.close(KeyValue::new(LEDGER_KEY.into(), ledger()?)).map_err(unwritable)
    }
}

/// Plain values in a file's own layout, if they read back the same.
fn laid_out(values: &ArrayRef, layout: &DataType) -> Result<ArrayRef, Misfit> {
    if values.data_type() == layout {
        return Ok(Arc::clone(values));
    }
    let stored = cast_with_options(values, layout, &CastOptions::default())
        .map_err(|_| Misfit::new(0, "rowferry cannot write this type"))?;
    let read = to_plain(&stored)?;
    let rows = if *read == **values { 0 } else { values.len() };
    match (0..rows).find(|row| *read.slice(*row, 1) != *values.slice(*row, 1)) {
        Some(row) => Err(Misfit::new(row, "the file's own type cannot hold the value exactly")),
        None => Ok(stored),
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;
    use parquet::arrow::ArrowWriter;

    use super::*;

    #[test]
    fn a_large_value_that_repeats_makes_no_large_batch() {
        let texts = Arc::new(StringArray::new_repeated("x".repeat(50_000), 400)) as ArrayRef;
        let (batch, file) =
            (RecordBatch::try_from_iter([("t", texts)]).unwrap(), tempfile::tempfile().unwrap());
        let mut writer = ArrowWriter::try_new(&file, batch.schema(), None).unwrap();
        writer.write(&batch).and_then(|()| writer.close()).unwrap();
        let sizes: Vec<_> = reader(open(&file, None).unwrap(), &[0])
            .unwrap()
            .map(|batch| batch.unwrap().num_rows())
            .collect();
        assert_eq!(sizes.iter().sum::<usize>(), 400);
        assert_eq!(sizes[0], BATCH_BYTES / 50_000);
    }
}
