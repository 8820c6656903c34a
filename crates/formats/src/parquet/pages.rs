//! Checks the headers of a row group's pages before the `parquet` library reads them. They must add up to what the
//! footer states, and they show how much memory reading will take before any of it is taken.
//!
//! A row group has a *chunk* of pages for each *leaf*, which is a plain column or an innermost field of a nested one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use parquet::basic::{Compression, Type};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use rowferry_core::terms::COLUMNS;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::{BATCH_BYTES, BATCH_ROWS};

use super::errors::{damaged, row_too_large};
use super::prefixes::borrowed_bytes;
use super::thrift::{self, FieldValue};
use crate::limits::LARGEST_RECORD;
use crate::{CheckCancelled, unreadable};

/// A page is unpacked whole. It may hold many large cells, so its limit is higher than a cell's.
const LARGEST_PAGE: u64 = 512 << 20;
/// The library holds one page and the dictionary of every column that is read. This limits their sum.
const LARGEST_PAGES_AT_ONCE: u64 = 2 << 30;

/// The format's own numbers for kinds of page, and for an encoding.
const INDEX_PAGE: u64 = 1;
const DICTIONARY_PAGE: u64 = 2;
const DELTA_BYTE_ARRAY: u64 = 7;

/// What reading some columns of a row group takes, in bytes of memory.
#[derive(Default)]
pub(super) struct MemoryNeeds {
    /// The bytes for each page, by the position of its data in the file.
    pub pages: HashMap<u64, u64>,
    /// The bytes for the largest page and the dictionary of each column, added up.
    pub bytes_at_once: u64,
    /// The bytes that any row takes, even one of NULLs.
    least_row_bytes: u64,
    /// The most bytes that a row can have in texts that are stored as their difference from the one before. Each such
    /// text can be as long as its page.
    worst_delta_bytes: u64,
}

#[derive(Default)]
struct PageHeader {
    kind: u64,
    uncompressed_bytes: u64,
    compressed_bytes: u64,
    values: u64,
    encoding: u64,
    /// Only pages of the format's second version state the last three fields.
    rows: Option<u64>,
    /// The size of the repetition and definition levels, which come first and are never compressed.
    level_bytes: u64,
    is_uncompressed: bool,
}

impl MemoryNeeds {
    /// Checks the pages of these `leaves`, and fails if reading them would exceed a limit.
    pub(super) fn measure(
        file: &File,
        group: &RowGroupMetaData,
        leaves: &[usize],
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Self> {
        let rows = group.num_rows().unsigned_abs();
        let mut needs = Self::default();
        for leaf in leaves {
            let chunk = group.columns().get(*leaf).ok_or_else(|| damaged("a row group lacks a column"))?;
            needs.add_chunk(file, chunk, rows, check_cancelled)?;
        }
        if needs.row_bytes(rows) > LARGEST_RECORD as u64 {
            return Err(row_too_large());
        }
        if needs.bytes_at_once > LARGEST_PAGES_AT_ONCE {
            return Err(fault!(LimitExceeded, "one page of each column makes more than 2 GiB")
                .with_hint(format!("choose fewer with {COLUMNS}, or write smaller pages")));
        }
        Ok(needs)
    }

    /// How many of the group's `rows` to decode together, if they are of about one size.
    pub(super) fn batch_rows(&self, rows: u64) -> usize {
        let by_average = BATCH_BYTES as u64 / self.row_bytes(rows).max(1);
        let by_worst_case = LARGEST_PAGE / self.worst_delta_bytes.max(1);
        usize::try_from(by_average.min(by_worst_case)).unwrap_or(BATCH_ROWS).clamp(1, BATCH_ROWS)
    }

    /// The memory that an average row takes.
    fn row_bytes(&self, rows: u64) -> u64 {
        self.least_row_bytes.max(self.pages.values().sum::<u64>() / rows.max(1))
    }

    /// Checks the pages of one leaf in a row group with this many `rows`, and adds what they need.
    fn add_chunk(
        &mut self,
        file: &File,
        chunk: &ColumnChunkMetaData,
        rows: u64,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<()> {
        let name = chunk.column_path().parts().first().map_or("", String::as_str);
        let is_repeated = chunk.column_descr().max_rep_level() > 0;
        let width = value_width(chunk);
        let mut values: u64 = 0;
        let mut stated_rows = Some(0);
        let mut largest_page = 0;
        let mut longest_delta = 0;
        let headers = read_headers(file, chunk, check_cancelled)?;
        for (start, header) in &headers {
            let is_dictionary = header.kind == DICTIONARY_PAGE;
            if is_dictionary && header.values > header.uncompressed_bytes.saturating_mul(8) {
                return Err(damaged(format_args!(
                    "the dictionary of column `{name}` is shorter than it states"
                )));
            }
            // A few bytes can stand for any number of values. A batch bounds those only if each row has one.
            let decoded = if is_dictionary || is_repeated { header.values.saturating_mul(width) } else { 0 };
            let bytes = header.uncompressed_bytes.max(header.compressed_bytes).max(decoded);
            if bytes > LARGEST_PAGE {
                return Err(page_too_large(name));
            }
            if unpacks_to_more(file, *start, header, chunk.compression()).map_err(unreadable)? {
                return Err(damaged(format_args!("a page of column `{name}` is larger than it states")));
            }
            self.pages.insert(*start, bytes);
            if is_dictionary {
                self.bytes_at_once += bytes;
                continue;
            }
            values += header.values;
            stated_rows = stated_rows.zip(header.rows).map(|(sum, more)| sum + more);
            largest_page = largest_page.max(bytes);
            if header.encoding == DELTA_BYTE_ARRAY {
                longest_delta = longest_delta.max(header.uncompressed_bytes);
            }
        }
        // Earlier versions of Arrow stated a page's values as its rows.
        let pages_agree = stated_rows.is_none_or(|sum| sum == rows || sum == values);
        let chunk_agrees = Ok(values) == u64::try_from(chunk.num_values());
        if !pages_agree || !chunk_agrees || !is_repeated && values != rows {
            return Err(damaged(format_args!(
                "the pages of column `{name}` and the footer state different counts"
            )));
        }
        // One row of a list can have all the texts of a page, so the prefixes that they borrow from each other count in
        // full.
        if is_repeated && longest_delta > 0 {
            for ((start, _), borrowed) in headers.iter().zip(borrowed_bytes(file, chunk, check_cancelled)?) {
                let bytes = self.pages.entry(*start).or_default();
                *bytes = bytes.saturating_add(borrowed);
                if *bytes > LARGEST_PAGE {
                    return Err(page_too_large(name));
                }
                largest_page = largest_page.max(*bytes);
            }
        }
        self.bytes_at_once += largest_page;
        self.least_row_bytes += width;
        self.worst_delta_bytes += longest_delta;
        Ok(())
    }
}

fn page_too_large(column: &str) -> Fault {
    fault!(LimitExceeded, "a page of column `{column}` is larger than 512 MiB once it is unpacked")
        .with_hint("split any value of over 256 MiB, or write smaller pages")
}

/// The memory that one decoded value takes. A text is a view into its page, and a value in a list also has a repetition
/// and a definition level.
fn value_width(chunk: &ColumnChunkMetaData) -> u64 {
    let column = chunk.column_descr();
    let levels = if column.max_rep_level() > 0 { 4 } else { 0 };
    let value = match column.physical_type() {
        Type::BOOLEAN => 1,
        Type::INT32 | Type::FLOAT => 4,
        Type::INT64 | Type::DOUBLE => 8,
        Type::INT96 | Type::BYTE_ARRAY => 16,
        Type::FIXED_LEN_BYTE_ARRAY => u64::from(column.type_length().unsigned_abs()),
    };
    levels + value
}

/// Reads the header of each page of a chunk, and returns it with the position of the page's data.
fn read_headers(
    file: &File,
    chunk: &ColumnChunkMetaData,
    check_cancelled: CheckCancelled<'_>,
) -> Result<Vec<(u64, PageHeader)>> {
    let bad_page = || damaged("a page is cut short or damaged");
    let first = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
    let mut position = u64::try_from(first).map_err(|_| bad_page())?;
    let end = position + u64::try_from(chunk.compressed_size()).map_err(|_| bad_page())?;
    if end > file.metadata().map_err(unreadable)?.len() {
        return Err(bad_page());
    }
    let mut input = BufReader::with_capacity(512, file);
    let mut headers = Vec::new();
    while position < end {
        check_cancelled()?;
        input.seek(SeekFrom::Start(position)).map_err(unreadable)?;
        let mut header = PageHeader::default();
        let length = thrift::walk(&mut input, end - position, |path, value| header.set_field(path, &value));
        let start = position + length.map_err(|_| bad_page())?;
        position = start + header.compressed_bytes;
        if header.kind != INDEX_PAGE {
            headers.push((start, header));
        }
    }
    if position == end { Ok(headers) } else { Err(bad_page()) }
}

impl PageHeader {
    /// Takes one Thrift field of the header. Fields 5, 7 and 8 hold the details of a data page, of a dictionary, and of
    /// a data page of the second version.
    fn set_field(&mut self, path: &[i64], value: &FieldValue) {
        let FieldValue::Number(number) = value else { return };
        // All these numbers have 32 bits. A negative one becomes `u32::MAX`, which the later checks refuse.
        let number = u64::from(u32::try_from(*number).unwrap_or(u32::MAX));
        match path {
            [1] => self.kind = number,
            [2] => self.uncompressed_bytes = number,
            [3] => self.compressed_bytes = number,
            [5 | 7 | 8, 1] => self.values = number,
            [5, 2] | [8, 4] => self.encoding = number,
            [8, 3] => self.rows = Some(number),
            [8, 5 | 6] => self.level_bytes += number,
            [8, 7] => self.is_uncompressed = number == 0,
            _ => {}
        }
    }
}

/// Whether a page is larger than its header states, once it is decompressed. With gzip, LZ4 and Brotli, the library
/// would decompress all there is before it compares the sizes.
fn unpacks_to_more(mut file: &File, start: u64, header: &PageHeader, codec: Compression) -> io::Result<bool> {
    let packed = file.take(header.compressed_bytes.saturating_sub(header.level_bytes));
    // Neither gzip nor LZ4 shrinks anything to much less than a thousandth.
    let is_small = header.compressed_bytes < LARGEST_PAGE >> 11;
    let unpacked: Box<dyn Read + '_> = match codec {
        _ if header.is_uncompressed => return Ok(false),
        Compression::GZIP(_) if !is_small => Box::new(flate2::read::MultiGzDecoder::new(packed)),
        Compression::LZ4 if !is_small => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
        Compression::BROTLI(_) => Box::new(brotli::Decompressor::new(packed, 8192)),
        _ => return Ok(false),
    };
    file.seek(SeekFrom::Start(start + header.level_bytes))?;
    // Any other damage is for the library to report.
    let size = io::copy(&mut unpacked.take(header.uncompressed_bytes + 1), &mut io::sink());
    Ok(size.is_ok_and(|size| size > header.uncompressed_bytes))
}
