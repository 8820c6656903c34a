//! The temporary files of a diff. Each holds records of three byte strings, in blocks that are compressed one by one.
//! So a reader holds only one small block, and many files can be read at once.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;

use rowferry_core::{Fault, Result};
use tempfile::{NamedTempFile, TempPath};
use zstd::bulk::Compressor;

/// A block ends with the record that brings it to this size.
const BLOCK_BYTES: usize = 64 << 10;
/// The fastest level of Zstandard.
pub(super) const COMPRESSION_LEVEL: i32 = 1;
/// Each length in a file takes this many bytes.
const LENGTH_BYTES: usize = size_of::<u32>();

pub(super) type Record<'a> = [&'a [u8]; 3];

fn scratch_fault(error: io::Error) -> Fault {
    Fault::io("use a temporary file in the agent's data folder", &error)
}

fn encode_length(length: usize) -> io::Result<[u8; LENGTH_BYTES]> {
    u32::try_from(length).map(u32::to_le_bytes).map_err(|_| io::Error::other("a row is larger than 4 GiB"))
}

fn read_length(input: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; LENGTH_BYTES];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

pub(super) struct ScratchWriter {
    file: NamedTempFile,
    compressor: Compressor<'static>,
    block: Vec<u8>,
    block_count: u64,
    largest_block: usize,
}

impl ScratchWriter {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let mut compressor = Compressor::new(COMPRESSION_LEVEL).map_err(scratch_fault)?;
        compressor.include_checksum(true).map_err(scratch_fault)?;
        let file = NamedTempFile::new_in(folder).map_err(scratch_fault)?;
        Ok(Self { file, compressor, block: Vec::new(), block_count: 0, largest_block: 0 })
    }

    pub(super) fn write(&mut self, record: Record<'_>) -> Result<()> {
        for field in record {
            self.block.extend_from_slice(&encode_length(field.len()).map_err(scratch_fault)?);
            self.block.extend_from_slice(field);
        }
        if self.block.len() >= BLOCK_BYTES {
            self.end_block().map_err(scratch_fault)?;
        }
        Ok(())
    }

    /// Writes the block's size, its compressed size, and its compressed bytes.
    fn end_block(&mut self) -> io::Result<()> {
        let compressed = self.compressor.compress(&self.block)?;
        self.file
            .write_all(&[encode_length(self.block.len())?, encode_length(compressed.len())?].concat())?;
        self.file.write_all(&compressed)?;
        self.block_count += 1;
        self.largest_block = self.largest_block.max(self.block.len());
        self.block.clear();
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<ScratchFile> {
        if !self.block.is_empty() {
            self.end_block().map_err(scratch_fault)?;
        }
        let Self { file, block_count, largest_block, .. } = self;
        Ok(ScratchFile { path: file.into_temp_path(), block_count, largest_block })
    }
}

/// A complete file, which is removed when this is dropped.
pub(super) struct ScratchFile {
    path: TempPath,
    block_count: u64,
    /// A reader of the file holds this many bytes.
    pub largest_block: usize,
}

impl ScratchFile {
    /// Returns a reader that stands at the first record.
    pub(super) fn read(&self) -> Result<ScratchReader> {
        let file = File::open(&self.path).map_err(scratch_fault)?;
        let mut reader =
            ScratchReader { file, blocks_left: self.block_count, block: Vec::new(), fields: None };
        reader.advance()?;
        Ok(reader)
    }
}

pub(super) struct ScratchReader {
    file: File,
    blocks_left: u64,
    block: Vec<u8>,
    /// Where the fields of the current record lie in `block`.
    fields: Option<[Range<usize>; 3]>,
}

impl ScratchReader {
    /// Returns `None` after the last record.
    pub(super) fn current(&self) -> Option<Record<'_>> {
        let [first, second, third] = self.fields.clone()?;
        Some([&self.block[first], &self.block[second], &self.block[third]])
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        self.find_next_record().map_err(scratch_fault)
    }

    fn find_next_record(&mut self) -> io::Result<()> {
        let mut offset = self.fields.take().map_or(self.block.len(), |[_, _, last]| last.end);
        if offset == self.block.len() {
            if self.blocks_left == 0 {
                return Ok(());
            }
            self.read_block()?;
            offset = 0;
        }
        let mut fields = [0..0, 0..0, 0..0];
        for field in &mut fields {
            let length = read_length(&mut &self.block[offset..])?;
            *field = offset + LENGTH_BYTES..offset + LENGTH_BYTES + length;
            offset = field.end;
        }
        self.fields = Some(fields);
        Ok(())
    }

    fn read_block(&mut self) -> io::Result<()> {
        let size = read_length(&mut self.file)?;
        let mut compressed = vec![0; read_length(&mut self.file)?];
        self.file.read_exact(&mut compressed)?;
        self.block = zstd::bulk::decompress(&compressed, size)?;
        self.blocks_left -= 1;
        Ok(())
    }
}
