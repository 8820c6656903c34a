//! Encodes rows as the segments of a work table, and decodes them again. A segment is a small Parquet file, which is
//! sent and stored as a whole. The work is done on threads of its own, off the async runtime.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;
use rowferry_core::{Code, Fault, OrFault, Result, ResultStream, fault, produce};
use rowferry_data::{BATCH_BYTES, Rows, batch_bytes, build_batch};

use crate::checkpoint::Checkpoint;
use crate::manifest::SegmentInfo;

/// A load can start only on a whole segment, and large ones cost less to store. So a segment's size is about a thirtieth
/// of all the bytes before it, within these bounds.
const TARGET_BYTES: std::ops::Range<usize> = 1 << 20..4 << 20;
/// A segment also ends when its rows take this much memory, which bounds the memory of its writer and readers.
const TARGET_DECODED_BYTES: usize = 16 << 20;
/// That limit starts here and doubles with each segment, so that a reader can start early.
pub(crate) const FIRST_DECODED_BYTES: usize = 2 << 20;
/// One row never spans two segments, so this also limits a row's compressed size.
pub const LARGEST_SEGMENT: u64 = 512 << 20;

/// A Parquet file whose bytes are known to match its description.
#[derive(Clone, Debug)]
pub struct Segment {
    info: SegmentInfo,
    bytes: Bytes,
    /// Where a later attempt could continue after this segment, with `resume: key`.
    pub checkpoint: Option<Checkpoint>,
}

impl Segment {
    /// Fails unless the bytes have the size and the hash that `info` states.
    pub fn verified(info: SegmentInfo, bytes: Bytes) -> Result<Self> {
        if bytes.len() as u64 == info.bytes && blake3::hash(&bytes) == info.hash {
            return Ok(Self { info, bytes, checkpoint: None });
        }
        Err(fault!(Corrupt, "segment {} does not match its hash", info.index))
    }

    pub fn info(&self) -> SegmentInfo {
        self.info
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

/// Encodes a whole table. A table without rows has no segments.
pub fn encode(rows: Rows) -> ResultStream<Segment> {
    encode_after(rows, &[], None)
}

/// Encodes the segments that follow `earlier` ones. With a `chain`, the rows must be in the order of their key, and
/// each full segment gets a checkpoint with its last key, from which a later attempt can continue. The `chain` is a
/// hash that identifies the source table and its columns.
pub fn encode_after(rows: Rows, earlier: &[SegmentInfo], chain: Option<u64>) -> ResultStream<Segment> {
    let Rows { schema, key, mut batches } = rows;
    let mut index = earlier.last().map_or(0, |last| last.index + 1);
    produce(move |producer| {
        let mut open = None;
        let mut bytes_before = 0;
        while let Some(batch) = producer.pull(&mut batches) {
            for slice in slices(&batch?) {
                let mut writer = match open.take() {
                    Some(writer) => writer,
                    None => OpenSegment::new(&schema)?,
                };
                writer.write(&slice)?;
                if !writer.is_full(index, bytes_before) {
                    open = Some(writer);
                    continue;
                }
                let checkpoint = chain.and_then(|chain| Checkpoint::after(&slice, &key, chain));
                let segment = Segment { checkpoint, ..writer.finish(index)? };
                index += 1;
                bytes_before += segment.bytes.len();
                producer.send(segment)?;
            }
        }
        if let Some(last) = open {
            producer.send(last.finish(index)?)?;
        }
        Ok(())
    })
}

/// Cuts a batch into slices that are no larger than the smallest segment, since an SQL step can make batches of any
/// size.
fn slices(batch: &RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let rows = batch.num_rows();
    let slice_count = batch_bytes(batch).div_ceil(TARGET_BYTES.start).max(1);
    let step = rows.div_ceil(slice_count).max(1);
    (0..rows).step_by(step).map(move |start| batch.slice(start, step.min(rows - start)))
}

/// A segment that is still being written.
struct OpenSegment {
    writer: ArrowWriter<Vec<u8>>,
    rows: usize,
    decoded_bytes: usize,
}

fn unwritable(error: ParquetError) -> Fault {
    fault!(Unsupported, "cannot store these rows in a work table: {error}")
        .with_hint("cast the column to a simpler type")
}

impl OpenSegment {
    fn new(schema: &SchemaRef) -> Result<Self> {
        let writer = ArrowWriter::try_new(Vec::new(), Arc::clone(schema), Some(properties(schema)))
            .map_err(unwritable)?;
        Ok(Self { writer, rows: 0, decoded_bytes: 0 })
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.rows += batch.num_rows();
        self.decoded_bytes += batch_bytes(batch);
        self.writer.write(batch).map_err(unwritable)
    }

    /// Whether the segment should end here. `index` is that of this segment, and `bytes_before` the size of those that
    /// this attempt has written before it.
    fn is_full(&self, index: u32, bytes_before: usize) -> bool {
        let bytes = self.writer.bytes_written() + self.writer.in_progress_size();
        let most_bytes = (bytes_before / 30).clamp(TARGET_BYTES.start, TARGET_BYTES.end);
        let most_decoded_bytes = (FIRST_DECODED_BYTES << index.min(8)).min(TARGET_DECODED_BYTES);
        bytes >= most_bytes || self.decoded_bytes >= most_decoded_bytes
    }

    /// Closes the Parquet file, and hashes it.
    fn finish(self, index: u32) -> Result<Segment> {
        let bytes = Bytes::from(self.writer.into_inner().map_err(unwritable)?);
        if bytes.len() as u64 > LARGEST_SEGMENT {
            return Err(fault!(LimitExceeded, "a row is larger than 512 MiB after compression")
                .with_hint("leave out its largest column"));
        }
        let info = SegmentInfo {
            index,
            rows: self.rows as u64,
            bytes: bytes.len() as u64,
            decoded_bytes: self.decoded_bytes as u64,
            hash: blake3::hash(&bytes).into(),
        };
        Ok(Segment { info, bytes, checkpoint: None })
    }
}

/// The Parquet settings of a segment, which favour fast encoding.
fn properties(schema: &SchemaRef) -> WriterProperties {
    // Segments are always read whole, so statistics and indexes would only cost time.
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_dictionary_page_size_limit(32 << 10);
    for field in schema.fields() {
        let stored_as_integer = match field.data_type() {
            DataType::Decimal128(precision, _) => (2..=18).contains(precision),
            other => other.is_integer() || matches!(other, DataType::Date32 | DataType::Timestamp(..)),
        };
        // Delta encoding packs about as small as a dictionary does, without hashing every value.
        if stored_as_integer {
            let column = ColumnPath::new(vec![field.name().clone()]);
            properties = properties
                .set_column_dictionary_enabled(column.clone(), false)
                .set_column_encoding(column, Encoding::DELTA_BINARY_PACKED);
        }
    }
    properties.build()
}

/// Decodes the columns of `schema` that have these ascending indexes, and checks each segment's row count. A batch has
/// at most `batch_rows` rows, all from one segment.
pub fn decode(
    schema: SchemaRef,
    columns: Vec<usize>,
    batch_rows: usize,
    mut segments: ResultStream<Segment>,
) -> ResultStream<RecordBatch> {
    const DOING: &str = "read a segment";
    produce(move |producer| {
        let width = schema.fields().len();
        let schema = Arc::new(schema.project(&columns).or_fault(Code::Internal, DOING)?);
        while let Some(segment) = producer.pull(&mut segments) {
            let Segment { info, bytes, .. } = segment?;
            let row_bytes = usize::try_from(info.decoded_bytes / info.rows.max(1)).unwrap_or(usize::MAX);
            let builder = ParquetRecordBatchReaderBuilder::try_new(bytes).or_fault(Code::Corrupt, DOING)?;
            if builder.schema().fields().len() != width {
                return Err(fault!(Corrupt, "segment {} has other columns than its manifest", info.index));
            }
            let mask = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
            let reader = builder
                .with_projection(mask)
                .with_batch_size((BATCH_BYTES / row_bytes.max(1)).min(batch_rows).max(1));
            let mut rows = 0;
            for batch in reader.build().or_fault(Code::Corrupt, DOING)? {
                let batch = batch.or_fault(Code::Corrupt, DOING)?;
                rows += batch.num_rows() as u64;
                producer.send(build_batch(&schema, batch.columns().to_vec(), batch.num_rows())?)?;
            }
            if rows != info.rows {
                return Err(fault!(
                    Corrupt,
                    "segment {} holds {rows} rows and its manifest says {}",
                    info.index,
                    info.rows
                ));
            }
        }
        Ok(())
    })
}
