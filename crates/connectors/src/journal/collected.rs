//! The changes of one batch, sorted by table. Beyond a few MiB they wait on disk, so a transaction may have any size.
//!
//! A row is its `_seq` and its `_time`, and then cells: `_op`, `_transaction`, `_position`, and each column. A cell is a
//! length and that many bytes: binary data as it is, and anything else as text.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rowferry_types::{BATCH_BYTES, BATCH_ROWS, Fault, Result, changes};

use super::{Due, Followed};

const MOST_IN_MEMORY: usize = 8 << 20;
pub(super) const NULL: u32 = u32::MAX;
pub(super) const OMITTED: u32 = u32::MAX - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cell<'a> {
    Null,
    Omitted,
    Value(&'a [u8]),
}

/// A source's transaction.
#[derive(Default)]
pub(crate) struct Stamp {
    /// Of its commit, in microseconds since 1970.
    pub time: i64,
    pub transaction: String,
    /// From here, the log has this transaction first.
    pub position: String,
}

/// Rows, back to back.
#[derive(Default)]
pub(super) struct Chunk {
    pub bytes: Vec<u8>,
    pub rows: usize,
}

struct Table {
    followed: Followed,
    due: Due,
    /// Where each of its compressed chunks lies in the file, its size, and its rows.
    spilled: Vec<(u64, usize, usize)>,
    open: Chunk,
    truncated: Option<i64>,
}

pub(crate) struct Collected {
    tables: Vec<Table>,
    scratch: PathBuf,
    file: Option<(File, u64)>,
    in_memory: usize,
    /// That of the last change.
    pub sequence: i64,
    pub count: u64,
}

fn failed(error: std::io::Error) -> Fault {
    Fault::io("keep the changes in the agent's data folder", &error)
}

impl Collected {
    pub(super) fn new(tables: Vec<Followed>, dues: &[Due], sequence: i64, scratch: &Path) -> Self {
        let table = |(followed, due): (Followed, &Due)| Table {
            followed,
            due: due.clone(),
            spilled: Vec::new(),
            open: Chunk::default(),
            truncated: None,
        };
        Self {
            tables: tables.into_iter().zip(dues).map(table).collect(),
            scratch: scratch.into(),
            file: None,
            in_memory: 0,
            sequence,
            count: 0,
        }
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Followed> {
        self.tables.iter().map(|table| &table.followed)
    }

    pub(crate) fn table(&self, index: usize) -> &Followed {
        &self.tables[index].followed
    }

    /// The first table that `is_it` and whose changes are wanted.
    pub(crate) fn find(&self, is_it: impl Fn(&Followed) -> bool) -> Option<usize> {
        self.tables.iter().position(|table| !table.due.is_new && is_it(&table.followed))
    }

    pub(crate) fn is_added(&self, table: usize, column: &str) -> bool {
        self.tables[table].due.is_added(column)
    }

    /// For each of a table's columns, its place among the `names` that the log has at this point.
    pub(crate) fn places(&self, table: usize, names: &[&str]) -> Result<Vec<Option<usize>>> {
        let Followed { schema, described, .. } = self.table(table);
        let place = |name: &String| match names.iter().position(|other| other == name) {
            None if !self.is_added(table, name) => Err(super::lost(format_args!(
                "the log has changes of `{}` without its column `{name}`",
                described.name
            ))),
            place => Ok(place),
        };
        schema.fields().iter().map(|field| place(field.name())).collect()
    }

    /// The log has shown less of an earlier row than the table's settings now say.
    pub(crate) fn lacks_before(&mut self, table: usize) {
        let Followed { schema, key, described } = &mut self.tables[table].followed;
        if described.identity.is_none() {
            described.identity = Some(key.clone());
            let field = |field: &arrow::datatypes::FieldRef| {
                rowferry_types::Tags::lacking_before(field.as_ref().clone(), !key.contains(field.name()))
            };
            *schema =
                arrow::datatypes::Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()).into();
        }
    }

    pub(super) fn truncated(&self, table: usize) -> Option<i64> {
        self.tables[table].truncated
    }

    /// `cells` has one for each of the table's columns.
    pub(crate) fn push<'a>(
        &mut self,
        table: usize,
        op: &str,
        stamp: &Stamp,
        cells: impl Iterator<Item = Cell<'a>>,
    ) -> Result<()> {
        (self.sequence, self.count) = (self.sequence + 1, self.count + 1);
        let open = &mut self.tables[table].open;
        let start = open.bytes.len();
        open.bytes.extend_from_slice([self.sequence, stamp.time].map(i64::to_le_bytes).as_flattened());
        let mut put = |cell: Cell<'_>| {
            let (length, bytes) = match cell {
                Cell::Null => (NULL, &[][..]),
                Cell::Omitted => (OMITTED, &[][..]),
                // No server sends a value of 4 GiB.
                Cell::Value(bytes) => (u32::try_from(bytes.len()).unwrap_or(0), bytes),
            };
            open.bytes.extend_from_slice(&length.to_le_bytes());
            open.bytes.extend_from_slice(bytes);
        };
        [op, &stamp.transaction, &stamp.position]
            .into_iter()
            .for_each(|text| put(Cell::Value(text.as_bytes())));
        cells.for_each(put);
        open.rows += 1;
        self.in_memory += open.bytes.len() - start;
        if open.rows >= BATCH_ROWS || open.bytes.len() >= BATCH_BYTES {
            self.spill(table)?;
        } else if self.in_memory > MOST_IN_MEMORY {
            (0..self.tables.len()).try_for_each(|table| self.spill(table))?;
        }
        Ok(())
    }

    pub(crate) fn truncate(&mut self, table: usize, stamp: &Stamp) -> Result<()> {
        let width = self.table(table).schema.fields().len();
        self.push(table, changes::TRUNCATE, stamp, std::iter::repeat_n(Cell::Null, width))?;
        self.tables[table].truncated = Some(self.sequence);
        Ok(())
    }

    fn spill(&mut self, table: usize) -> Result<()> {
        let Chunk { bytes, rows } = std::mem::take(&mut self.tables[table].open);
        self.in_memory -= bytes.len();
        let mut write = || {
            let (file, size) = match &mut self.file {
                Some(open) => open,
                none => none.insert((tempfile::tempfile_in(&self.scratch)?, 0)),
            };
            let packed = zstd::bulk::compress(&bytes, -3)?;
            file.write_all(&packed)?;
            self.tables[table].spilled.push((*size, packed.len(), rows));
            *size += packed.len() as u64;
            Ok(())
        };
        if rows == 0 { Ok(()) } else { tokio::task::block_in_place(&mut write).map_err(failed) }
    }

    /// It blocks.
    pub(super) fn chunks(&self, table: usize) -> impl Iterator<Item = Result<Chunk>> {
        let Table { spilled, open, .. } = &self.tables[table];
        let read = |&(start, size, rows): &(u64, usize, usize)| {
            let mut packed = vec![0; size];
            self.file
                .iter()
                .try_for_each(|(file, _)| file.read_exact_at(&mut packed, start))
                .map_err(failed)?;
            Ok(Chunk { bytes: zstd::decode_all(&packed[..]).map_err(failed)?, rows })
        };
        spilled
            .iter()
            .map(read)
            .chain((open.rows > 0).then(|| Ok(Chunk { bytes: open.bytes.clone(), rows: open.rows })))
    }
}
