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

/// Walks from block to block, which also proves that the last one is whole.
pub(super) fn count_rows(file: &File) -> Result<u64> {
    let start = first_block(file)?;
    let walk = || {
        let (mut input, mut rows) = (BufReader::new(file), 0u64);
        let (mut sync, mut marker) = ([0; 16], [0; 16]);
        input.seek(io::SeekFrom::Start(start - 16))?;
        input.read_exact(&mut sync)?;
        while !input.fill_buf()?.is_empty() {
            rows = rows.saturating_add(read_count(&mut input)?.unsigned_abs());
            let size = read_count(&mut input)?;
            input.seek_relative(size)?;
            input.read_exact(&mut marker)?;
            if marker != sync {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        Ok::<_, io::Error>(rows)
    };
    walk().map_err(|_| damaged("a block is cut short or damaged"))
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
    let mut doubled = 0i64;
    for shift in (0..63).step_by(7) {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        doubled |= i64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 && doubled & 1 == 0 {
            return Ok(doubled >> 1);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
