//! Sorts a table's rows by key in bounded memory, with an external merge sort. The rows that fill the memory are
//! sorted and written to a temporary file, called a *chunk*, and the chunks are merged as they are read.
//!
//! Each record of a chunk has a row's key, its number among the rows that were read, and the row.

use std::cmp::Ordering;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::path::{Path, PathBuf};

use rowferry_core::Result;

use super::encoding::EncodedBatch;
use super::scratch::{Record, ScratchFile, ScratchReader, ScratchWriter};

/// A sort holds this many bytes of rows while it collects them, and as many while it merges.
pub(super) const SORT_MEMORY: usize = 16 << 20;
/// A merge keeps at most this many files open.
const MOST_CHUNKS: usize = 200;

/// A row's key, its number and the row, while a chunk is sorted.
type Entry<'a> = (&'a [u8], u64, &'a [u8]);

/// Long work calls this now and then. It fails once nobody waits for the result.
pub(super) type CheckCancelled<'a> = &'a dyn Fn() -> Result<()>;

pub(super) struct Sorter {
    folder: PathBuf,
    memory: usize,
    batches: Vec<EncodedBatch>,
    /// What `batches` take, with the entries that sorting them will need.
    held_bytes: usize,
    rows_in_chunks: u64,
    chunks: VecDeque<ScratchFile>,
}

impl Sorter {
    pub(super) fn new(folder: &Path, memory: usize) -> Self {
        let chunks = VecDeque::new();
        Self { folder: folder.into(), memory, batches: Vec::new(), held_bytes: 0, rows_in_chunks: 0, chunks }
    }

    pub(super) fn add(&mut self, batch: EncodedBatch) -> Result<()> {
        self.held_bytes += batch.memory_size() + batch.row_count() * size_of::<Entry<'_>>();
        self.batches.push(batch);
        if self.held_bytes >= self.memory { self.write_chunk() } else { Ok(()) }
    }

    fn write_chunk(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.batches);
        let mut entries: Vec<Entry<'_>> =
            Vec::with_capacity(batches.iter().map(EncodedBatch::row_count).sum());
        for batch in &batches {
            for index in 0..batch.row_count() {
                self.rows_in_chunks += 1;
                entries.push((batch.key(index), self.rows_in_chunks, batch.row(index)));
            }
        }
        entries.sort_unstable_by_key(|(key, ..)| *key);
        let mut chunk = ScratchWriter::create(&self.folder)?;
        for (key, number, row) in entries {
            chunk.write([key, &number.to_be_bytes(), row])?;
        }
        self.chunks.push_back(chunk.finish()?);
        self.held_bytes = 0;
        Ok(())
    }

    /// Returns all rows in the order of their keys. If there are too many chunks to read at once, it first merges some.
    pub(super) fn finish(mut self, check_cancelled: CheckCancelled<'_>) -> Result<SortedRows> {
        self.write_chunk()?;
        loop {
            let count = self.chunks_that_fit();
            let mut sorted = SortedRows::merge(self.chunks.drain(..count).collect())?;
            if self.chunks.is_empty() {
                return Ok(sorted);
            }
            let mut merged = ScratchWriter::create(&self.folder)?;
            while let Some(record) = sorted.current() {
                check_cancelled()?;
                merged.write(record)?;
                sorted.advance()?;
            }
            self.chunks.push_back(merged.finish()?);
        }
    }

    /// Counts the first chunks whose blocks fit into memory together. Two always count, so that each merge gets on.
    fn chunks_that_fit(&self) -> usize {
        let mut bytes = 0;
        let fitting = self.chunks.iter().take(MOST_CHUNKS).take_while(|chunk| {
            bytes += chunk.largest_block;
            bytes <= self.memory
        });
        fitting.count().max(2).min(self.chunks.len())
    }
}

/// A chunk that has rows left. The one whose next key is the least is the greatest, and so the top of a heap.
struct OpenChunk {
    reader: ScratchReader,
    _file: ScratchFile,
}

impl OpenChunk {
    fn key(&self) -> Option<&[u8]> {
        self.reader.current().map(|[key, ..]| key)
    }
}

impl Ord for OpenChunk {
    fn cmp(&self, other: &Self) -> Ordering {
        other.key().cmp(&self.key())
    }
}

impl PartialOrd for OpenChunk {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for OpenChunk {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for OpenChunk {}

/// Reads several chunks as one.
pub(super) struct SortedRows(BinaryHeap<Box<OpenChunk>>);

impl SortedRows {
    fn merge(chunks: Vec<ScratchFile>) -> Result<Self> {
        let mut heap = BinaryHeap::new();
        for file in chunks {
            let reader = file.read()?;
            if reader.current().is_some() {
                heap.push(Box::new(OpenChunk { reader, _file: file }));
            }
        }
        Ok(Self(heap))
    }

    /// Returns the key, the number and the bytes of the row with the least key, or `None` after the last row.
    pub(super) fn current(&self) -> Option<Record<'_>> {
        self.0.peek()?.reader.current()
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        let Some(mut least) = self.0.peek_mut() else { return Ok(()) };
        least.reader.advance()?;
        if least.key().is_none() {
            PeekMut::pop(least);
        }
        Ok(())
    }
}

/// Decodes the second field of a chunk's record.
pub(super) fn row_number(field: &[u8]) -> u64 {
    field.try_into().map_or(0, u64::from_be_bytes)
}
