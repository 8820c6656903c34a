//! The messages of the `pgoutput` plugin, in version 1 with values as text.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use arrow::datatypes::DataType;
use bytes::Bytes;
use rowferry_types::{Fault, Result, changes, fault};

use super::link::Link;
use crate::journal::{Cell, Collected, Stamp};
use crate::postgres::EPOCH_MICROS;

/// How soon a quiet server is asked how far it has read, and how long it may take to answer.
const QUIET: Duration = Duration::from_millis(10);
/// A reader that takes each small message at once doubles the server's work, so it lets this much gather.
const GULP: usize = 64 << 10;
const SILENCE: Duration = Duration::from_mins(5);

pub(super) struct Stream {
    link: Link,
    /// Every commit before this has been read, and no other.
    pub at: u64,
    /// The start of a transaction that belongs to the next batch.
    held: Option<Bytes>,
    decoder: Decoder,
}

#[derive(Default)]
pub(super) struct Decoder {
    relations: HashMap<u32, Relation>,
    stamp: Stamp,
}

struct Relation {
    names: Vec<String>,
    /// Whether each is part of the replica identity.
    identifies: Vec<bool>,
    is_full: bool,
    /// For the present batch; the inner `None` if its changes are not wanted.
    plan: Option<Option<Plan>>,
}

struct Plan {
    table: usize,
    columns: Vec<Column>,
    is_whole: bool,
}

struct Column {
    place: Option<usize>,
    is_binary: bool,
    /// The log shows it as it was, even if it does not show the whole row.
    identifies: bool,
}

pub(super) fn malformed() -> Fault {
    fault!(Corrupt, "the server's replication stream breaks the protocol; check any proxy in between")
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(malformed)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| malformed())
    }

    fn byte(&mut self) -> Result<u8> {
        self.fixed().map(u8::from_be_bytes)
    }

    fn number(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    fn position(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_be_bytes)
    }

    fn name(&mut self) -> Result<String> {
        let bytes = self.bytes(memchr::memchr(0, self.0).ok_or_else(malformed)? + 1)?;
        Ok(String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into())
    }

    fn row(&mut self, width: usize) -> Result<Vec<Cell<'a>>> {
        let mut cells = Vec::with_capacity(width);
        for _ in 0..u16::from_be_bytes(self.fixed()?) {
            cells.push(match self.byte()? {
                b'n' => Cell::Null,
                b'u' => Cell::Omitted,
                b't' => self.number().and_then(|length| self.bytes(length as usize)).map(Cell::Value)?,
                _ => return Err(malformed()),
            });
        }
        if cells.len() == width { Ok(cells) } else { Err(malformed()) }
    }
}

impl Stream {
    pub(super) fn new(link: Link, at: u64) -> Self {
        Self { link, at, held: None, decoder: Decoder::default() }
    }

    pub(super) async fn read(
        &mut self,
        durable: u64,
        to: u64,
        enough: u64,
        changes: &mut Collected,
    ) -> Result<()> {
        self.decoder.relations.values_mut().for_each(|relation| relation.plan = None);
        self.link.confirm(durable).await?;
        let (mut is_open, mut heard) = (false, Instant::now());
        while is_open || self.at < to && changes.count < enough {
            let Some(piece) = self.held.take().map_or_else(|| self.link.streamed(), |held| Ok(Some(held)))?
            else {
                match tokio::time::timeout(QUIET.max(heard.elapsed()), self.link.receive()).await {
                    Ok(received) => {
                        heard = received.map(|()| Instant::now())?;
                        if is_open && self.link.unread() < GULP {
                            tokio::time::sleep(Duration::from_millis(1)).await;
                        }
                    }
                    Err(_) if heard.elapsed() > SILENCE => {
                        return Err(fault!(
                            Unreachable,
                            "PostgreSQL's replication stream fell silent; check the server"
                        ));
                    }
                    Err(_) => self.link.confirm(durable).await?,
                }
                continue;
            };
            let mut reader = Reader(&piece);
            match reader.byte()? {
                b'k' if !is_open => self.at = self.at.max(reader.position()?.min(to)),
                b'w' => match reader.bytes(24).and_then(|_| reader.byte())? {
                    b'B' => match reader.position()? {
                        commit if commit >= to => (self.at, self.held) = (to, Some(piece.clone())),
                        commit => is_open = self.decoder.begin(commit, reader).map(|()| true)?,
                    },
                    b'C' => {
                        (self.at, is_open) = (reader.bytes(9).and_then(|_| reader.position())?.min(to), false)
                    }
                    kind => self.decoder.take(kind, reader, changes)?,
                },
                _ => {}
            }
        }
        Ok(())
    }
}

impl Decoder {
    /// False if it begins a transaction that commits at `to` or later.
    pub(super) fn message(&mut self, message: &[u8], to: u64, changes: &mut Collected) -> Result<bool> {
        let mut reader = Reader(message);
        match reader.byte()? {
            b'B' => match reader.position()? {
                commit if commit >= to => return Ok(false),
                commit => self.begin(commit, reader)?,
            },
            b'C' => {}
            kind => self.take(kind, reader, changes)?,
        }
        Ok(true)
    }

    fn begin(&mut self, commit: u64, mut reader: Reader<'_>) -> Result<()> {
        let time = i64::from_be_bytes(reader.fixed()?).saturating_add(EPOCH_MICROS);
        self.stamp =
            Stamp { time, transaction: reader.number()?.to_string(), position: super::spell(commit) };
        Ok(())
    }

    fn take(&mut self, kind: u8, mut reader: Reader<'_>, changes: &mut Collected) -> Result<()> {
        let table_of = |changes: &Collected, oid: u32| {
            changes.find(|table| table.described.shape.identity.starts_with(&format!("{oid} ")))
        };
        match kind {
            b'R' => {
                let (oid, mut names, mut identifies) = (reader.number()?, Vec::new(), Vec::new());
                let is_full = reader.name().and_then(|_| reader.name()).and_then(|_| reader.byte())? == b'f';
                for _ in 0..u16::from_be_bytes(reader.fixed()?) {
                    identifies.push(reader.byte()? & 1 == 1);
                    names.push(reader.name()?);
                    reader.bytes(8)?;
                }
                // A partition's changes come under its table's name, but with only what its own setting logs.
                if let Some(table) = changes
                    .find(|table| !is_full && table.described.shape.partitions.contains_key(&oid.to_string()))
                {
                    changes.lacks_before(table);
                    self.relations.values_mut().for_each(|relation| relation.plan = None);
                }
                self.relations.insert(oid, Relation { names, identifies, is_full, plan: None });
            }
            b'I' | b'U' | b'D' => {
                let oid = reader.number()?;
                let relation = self.relations.get_mut(&oid).ok_or_else(malformed)?;
                if relation.plan.is_none() {
                    relation.plan =
                        Some(table_of(changes, oid).map(|table| relation.plan(table, changes)).transpose()?);
                }
                if let Some(Some(plan)) = &relation.plan {
                    plan.change(kind, reader, relation.names.len(), &self.stamp, changes)?;
                }
            }
            b'T' => {
                for _ in 0..reader.number().and_then(|count| reader.byte().map(|_options| count))? {
                    table_of(changes, reader.number()?)
                        .map_or(Ok(()), |table| changes.truncate(table, &self.stamp))?;
                }
            }
            // A type's name, or where a transaction came from.
            b'Y' | b'O' => {}
            _ => {
                return Err(fault!(
                    Unsupported,
                    "the log has a message of the unknown kind `{}`; upgrade this agent",
                    kind.escape_ascii()
                ));
            }
        }
        Ok(())
    }
}

impl Relation {
    fn plan(&self, table: usize, changes: &mut Collected) -> Result<Plan> {
        if !self.is_full {
            changes.lacks_before(table);
        }
        let places = changes.places(table, &self.names.iter().map(String::as_str).collect::<Vec<_>>())?;
        let followed = changes.table(table);
        let column = |(field, place): (&arrow::datatypes::FieldRef, Option<usize>)| Column {
            place,
            is_binary: *field.data_type() == DataType::Binary,
            identifies: place.is_some_and(|place| self.identifies[place])
                && followed.described.identity.as_ref().is_none_or(|shown| shown.contains(field.name())),
        };
        Ok(Plan {
            table,
            columns: followed.schema.fields().iter().zip(places).map(column).collect(),
            is_whole: followed.described.identity.is_none(),
        })
    }
}

impl Plan {
    fn change(
        &self,
        kind: u8,
        mut reader: Reader<'_>,
        width: usize,
        stamp: &Stamp,
        changes: &mut Collected,
    ) -> Result<()> {
        let (mut old, mut new) = (None, None);
        while !reader.0.is_empty() {
            let image = if reader.byte()? == b'N' { &mut new } else { &mut old };
            *image = Some(reader.row(width)?);
        }
        if !matches!((kind, &old, &new), (b'I', None, Some(_)) | (b'U', _, Some(_)) | (b'D', Some(_), None)) {
            return Err(malformed());
        }
        let before = |column: &Column| match (&old, column.place) {
            (Some(old), Some(place)) if self.is_whole || column.identifies => old[place],
            (_, None) if self.is_whole => Cell::Null,
            _ => Cell::Omitted,
        };
        if old.is_some() {
            self.push(if kind == b'D' { changes::DELETE } else { changes::BEFORE }, stamp, before, changes)?;
        }
        let Some(new) = &new else { return Ok(()) };
        let after = |column: &Column| match column.place.map(|place| new[place]) {
            Some(Cell::Omitted) => before(column),
            cell => cell.unwrap_or(Cell::Null),
        };
        self.push(if kind == b'I' { changes::PUT } else { changes::AFTER }, stamp, after, changes)
    }

    fn push<'a>(
        &self,
        op: &str,
        stamp: &Stamp,
        cell: impl Fn(&Column) -> Cell<'a>,
        changes: &mut Collected,
    ) -> Result<()> {
        let unhexed = |column: &Column| match cell(column) {
            Cell::Value(text) => {
                text.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok()).ok_or_else(malformed)
            }
            _ => Ok(Vec::new()),
        };
        let binaries =
            self.columns.iter().filter(|column| column.is_binary).map(unhexed).collect::<Result<Vec<_>>>()?;
        let mut binaries = binaries.iter();
        let cells = self.columns.iter().map(|column| {
            match (cell(column), column.is_binary.then(|| binaries.next()).flatten()) {
                (Cell::Value(_), Some(bytes)) => Cell::Value(bytes),
                (cell, _) => cell,
            }
        });
        changes.push(self.table, op, stamp, cells)
    }
}
