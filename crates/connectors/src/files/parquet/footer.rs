//! A file's metadata, with two habits of some writers that other readers forgive and the library does not.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parquet::errors::Result;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

pub(super) fn read(file: &File) -> Result<ParquetMetaData> {
    let read = ParquetMetaDataReader::new().parse_and_finish(file);
    let mut footer = read
        .or_else(|error| ParquetMetaDataReader::decode_metadata(&mended(file).ok_or(error)?))?
        .into_builder();
    let mut groups = footer.take_row_groups();
    for column in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        // It stands for no dictionary.
        if column.dictionary_page_offset() == Some(0) {
            *column = column.clone().into_builder().set_dictionary_page_offset(None).build()?;
        }
    }
    Ok(footer.set_row_groups(groups).build())
}

/// Dremio keeps a list of its own under the number that the format later gave to the length of a Bloom filter.
/// These are the field numbers from the file's metadata, through row groups and column chunks, to that list.
const PATH: [u8; 4] = [4, 1, 3, 15];
const LIST: u8 = 9;
const STRUCT: u8 = 12;

/// The file's footer, with those lists under a number that means nothing. `None` if it has none.
fn mended(file: &File) -> Option<Vec<u8>> {
    let (end, mut length) = (file.metadata().ok()?.len().checked_sub(8)?, [0; 4]);
    file.read_exact_at(&mut length, end).ok()?;
    let start = end.checked_sub(u32::from_le_bytes(length).into())?;
    let mut footer = vec![0; u32::from_le_bytes(length) as usize];
    file.read_exact_at(&mut footer, start).ok()?;
    let mut walk = Walk { bytes: &mut footer, at: 0, path: Vec::new(), has_mended: false };
    walk.value(STRUCT)?;
    walk.has_mended.then_some(footer)
}

/// Through Thrift's compact encoding.
struct Walk<'a> {
    bytes: &'a mut [u8],
    at: usize,
    path: Vec<u8>,
    has_mended: bool,
}

impl Walk<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.at = self.at.checked_add(1)?;
        self.bytes.get(self.at - 1).copied()
    }

    fn number(&mut self) -> Option<usize> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= usize::from(byte & 0x7f).checked_shl(shift)?;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn value(&mut self, kind: u8) -> Option<()> {
        match kind {
            1..=3 => self.byte().map(drop),
            4..=6 => self.number().map(drop),
            7 => (0..8).try_for_each(|_| self.byte().map(drop)),
            8 => self.number().map(|length| self.at = self.at.saturating_add(length)),
            LIST => {
                let header = self.byte().filter(|header| header & 15 != LIST)?;
                let count = if header >> 4 == 15 { self.number()? } else { usize::from(header >> 4) };
                (0..count).try_for_each(|_| self.value(header & 15))
            }
            STRUCT if self.path.len() < 16 => self.fields(),
            _ => None,
        }
    }

    /// Each starts with a byte that has its type, and how far its number is from the one before.
    fn fields(&mut self) -> Option<()> {
        let mut number = 0u8;
        loop {
            let header = self.byte()?;
            number = match header >> 4 {
                _ if header == 0 => return Some(()),
                0 => u8::try_from(self.number()? >> 1).ok()?,
                step => number.checked_add(step)?,
            };
            self.path.push(number);
            if self.path == PATH && header & 15 == LIST && header > 15 {
                (self.bytes[self.at - 1], self.has_mended) = (0xf0 | LIST, true);
            }
            // A boolean is all in its type.
            if header & 15 > 2 {
                self.value(header & 15)?;
            }
            self.path.pop();
        }
    }
}
