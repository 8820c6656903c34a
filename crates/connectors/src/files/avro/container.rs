//! The frame of an Avro file: its header, which holds the ledger, and the bounds of its blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};

use arrow::datatypes::Schema;
use arrow_avro::compression::CompressionCodec;
use arrow_avro::errors::AvroError;
use arrow_avro::reader::{Reader, read_header_info};
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::format::AvroFormat;
use rowferry_types::Result;

use super::damaged;
use crate::files::limits::{LARGEST_RECORD, too_large};
use crate::files::{LEDGER_KEY, unreadable};

/// Carries the sync marker to [`Blocks`], which the library builds without arguments.
const SYNC_KEY: &str = "rowferry.sync";

pub(super) struct Header {
    metadata: BTreeMap<Vec<u8>, Vec<u8>>,
    sync: [u8; 16],
    pub compression: Option<CompressionCodec>,
}

impl Header {
    pub(super) fn new(schema: String, compression: Option<CompressionCodec>) -> Self {
        let codec = match compression {
            None => "null",
            Some(CompressionCodec::Snappy) => "snappy",
            Some(CompressionCodec::ZStandard) => "zstandard",
            Some(_) => "deflate",
        };
        let metadata =
            [(SCHEMA_METADATA_KEY.into(), schema.into()), ("avro.codec".into(), codec.into())].into();
        Self { metadata, sync: rand::random(), compression }
    }

    pub(super) fn like(old: &Reader<impl BufRead>) -> Result<Self> {
        let old = old.avro_header();
        let metadata = old.metadata().map(|(key, value)| (key.to_vec(), value.to_vec())).collect();
        Ok(Self { metadata, sync: old.sync(), compression: old.compression().map_err(damaged)? })
    }

    pub(super) fn schema(&self) -> String {
        self.metadata
            .get(SCHEMA_METADATA_KEY.as_bytes())
            .map(|json| String::from_utf8_lossy(json).into())
            .unwrap_or_default()
    }

    pub(super) fn set_schema(&mut self, json: String) {
        self.metadata.insert(SCHEMA_METADATA_KEY.into(), json.into());
    }

    pub(super) fn write(&self, ledger: &str, out: &mut impl Write) -> io::Result<()> {
        let mut metadata = self.metadata.clone();
        metadata.insert(LEDGER_KEY.into(), ledger.into());
        out.write_all(b"Obj\x01")?;
        write_count(metadata.len(), out)?;
        for bytes in metadata.iter().flat_map(|(key, value)| [key, value]) {
            write_count(bytes.len(), out)?;
            out.write_all(bytes)?;
        }
        write_count(0, out)?;
        out.write_all(&self.sync)
    }

    /// `schema` with what the library needs to write blocks that belong under this header.
    pub(super) fn attach_to(&self, schema: &Schema) -> Schema {
        let mut schema = schema.clone();
        schema.metadata.insert(SCHEMA_METADATA_KEY, self.schema());
        schema.metadata.insert(SYNC_KEY, hex::encode(self.sync));
        schema
    }
}

/// A container's blocks without its header.
#[derive(Debug, Default)]
pub(super) struct Blocks([u8; 16]);

impl AvroFormat for Blocks {
    const NEEDS_PREFIX: bool = false;

    fn start_stream<W: Write>(
        &mut self,
        _: &mut W,
        schema: &Schema,
        _: Option<CompressionCodec>,
    ) -> Result<(), AvroError> {
        let sync = schema.metadata.get(SYNC_KEY).map_or("", String::as_str);
        hex::decode_to_slice(sync, &mut self.0).map_err(|error| AvroError::InvalidArgument(error.to_string()))
    }

    fn sync_marker(&self) -> Option<&[u8; 16]> {
        Some(&self.0)
    }
}

pub(super) fn first_block(mut file: &File) -> Result<u64> {
    file.rewind().map_err(unreadable)?;
    Ok(read_header_info(BufReader::new(file)).map_err(damaged)?.header_len())
}

/// The rows, and about how many bytes they take. It walks from block to block, which also proves that the last
/// one is whole, and that none unpacks to more than the limit: the library would take any size into memory.
pub(super) fn measure(mut file: &File) -> Result<(u64, u64)> {
    file.rewind().map_err(unreadable)?;
    let header = read_header_info(BufReader::new(file)).map_err(damaged)?;
    let (codec, limit) = (header.compression().map_err(damaged)?, LARGEST_RECORD as u64);
    let walk = || {
        let (mut input, mut rows, mut bytes, mut marker) = (BufReader::new(file), 0u64, 0u64, [0; 16]);
        let mut growth = None;
        input.seek(io::SeekFrom::Start(header.header_len()))?;
        while !input.fill_buf()?.is_empty() {
            rows = rows.saturating_add(read_count(&mut input)?.unsigned_abs());
            let mut block = read_count(&mut input).map(|size| input.by_ref().take(size.unsigned_abs()))?;
            let size = block.limit();
            let unpacked = match growth {
                // Neither of these shrinks anything to less than a thousandth.
                Some(growth)
                    if matches!(codec, Some(CompressionCodec::Deflate | CompressionCodec::Snappy))
                        && size < limit >> 11 =>
                {
                    size * growth
                }
                _ => unpacked_size(&mut block, codec, limit)?,
            };
            if unpacked.max(size) > limit {
                return Ok(None);
            }
            growth = growth.or(Some(unpacked.div_ceil(size.max(1))));
            bytes += unpacked;
            let rest = block.limit().cast_signed();
            input.seek_relative(rest)?;
            input.read_exact(&mut marker)?;
            if marker != header.sync() {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        Ok::<_, io::Error>(Some((rows, bytes)))
    };
    let measured = walk().map_err(|_| damaged("a block is cut short or damaged"))?;
    measured.ok_or_else(|| {
        too_large("a block of records, once it is unpacked,", "write the file with smaller blocks")
    })
}

/// Stops soon after `limit`.
fn unpacked_size(
    block: &mut io::Take<impl BufRead>,
    codec: Option<CompressionCodec>,
    limit: u64,
) -> io::Result<u64> {
    let unpacked: Box<dyn Read + '_> = match codec {
        None => return Ok(block.limit()),
        // It starts with its size, seven bits at a time.
        Some(CompressionCodec::Snappy) => return read_varint(block),
        Some(CompressionCodec::Deflate) => Box::new(flate2::bufread::DeflateDecoder::new(block)),
        Some(CompressionCodec::ZStandard) => Box::new(zstd::Decoder::with_buffer(block)?),
        Some(CompressionCodec::Bzip2) => Box::new(bzip2::bufread::BzDecoder::new(block)),
        Some(CompressionCodec::Xz) => Box::new(liblzma::bufread::XzDecoder::new(block)),
    };
    io::copy(&mut unpacked.take(limit + 1), &mut io::sink())
}

/// Avro's integers are zigzag varints: a count is doubled, and written seven bits at a time.
fn write_count(count: usize, out: &mut impl Write) -> io::Result<()> {
    let mut rest = count << 1;
    while rest >= 0x80 {
        out.write_all(&[rest.to_le_bytes()[0] | 0x80])?;
        rest >>= 7;
    }
    out.write_all(&rest.to_le_bytes()[..1])
}

fn read_count(input: &mut impl Read) -> io::Result<i64> {
    let doubled = read_varint(input)?;
    if doubled & 1 == 0 { Ok((doubled >> 1).cast_signed()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn read_varint(input: &mut impl Read) -> io::Result<u64> {
    let mut number = 0;
    for shift in (0..63).step_by(7) {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(number);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
