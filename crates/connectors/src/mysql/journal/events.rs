//! The binary log's events. One that may change a followed table, and is not understood, stops the stream.

use std::collections::HashMap;
use std::time::Duration;

use futures::StreamExt;
use mysql_async::binlog::events::{
    AnonymousGtidEvent, Event, EventData, GtidEvent, QueryEvent, RotateEvent, TableMapEvent,
};
use mysql_async::{BinlogStream, Error};
use rowferry_types::{Fault, Result, fault, uuid_text};

use super::Place;
use super::statement::{self, Meaning};
use super::values::{IMAGES, Layout, little};
use crate::journal::{Collected, Stamp, lost};
use crate::mysql::session::parts;

/// The server sends a heartbeat every few seconds.
const SILENCE: Duration = Duration::from_secs(60);

const QUERY: u8 = 2;
const ROTATE: u8 = 4;
const FORMAT: u8 = 15;
const XID: u8 = 16;
const LOAD_QUERY: u8 = 18;
const TABLE_MAP: u8 = 19;
/// Rows events come in threes: insert, update and delete.
const INSERT_V1: u8 = 23;
const DELETE_V1: u8 = 25;
const INCIDENT: u8 = 26;
const HEARTBEATS: [u8; 2] = [27, 41];
const INSERT_V2: u8 = 30;
const DELETE_V2: u8 = 32;
const GTID: u8 = 33;
const ANONYMOUS_GTID: u8 = 34;
const XA_PREPARE: u8 = 38;
const PARTIAL_UPDATE: u8 = 39;
const TAGGED_GTID: u8 = 42;
const MARIADB_GTID: u8 = 162;
const MARIADB_COMPRESSED_QUERY: u8 = 165;
const FIRST_COMPRESSED_ROWS: u8 = 166;
const LAST_COMPRESSED_ROWS: u8 = 171;
/// Stop, a statement's context, comments, lists of transactions, and the wrapper of compressed events.
const HARMLESS: [u8; 17] = [3, 5, 9, 11, 13, 14, 17, 28, 29, 35, 36, 37, 40, 160, 161, 163, 164];
const IGNORABLE_FLAG: u16 = 0x80;

pub(super) struct Stream {
    events: BinlogStream,
    /// Where the last event ended.
    pub at: Place,
    ignores_case: bool,
    has_format: bool,
    state: State,
    stamp: Stamp,
    /// How many changes there were before this transaction.
    earlier: u64,
    /// By the server's number for a table: the event that described it, and its layout if it is followed.
    tables: HashMap<u64, (Vec<u8>, Option<Layout>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Between,
    /// A transaction has its id. It is one statement, unless that is BEGIN.
    Named,
    Open,
}

pub(super) fn failed(error: Error) -> Fault {
    match &error {
        Error::Server(server) if server.code == 1236 => {
            lost("the server cannot send its binary log from the job's position")
        }
        Error::Server(server) if matches!(server.code, 1045 | 1227) => {
            fault!(
                Denied,
                "the user may not read the binary log; run GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* for it"
            )
        }
        _ => crate::mysql::error::failed(error),
    }
}

fn damaged(_: std::io::Error) -> Fault {
    fault!(
        Corrupt,
        "an event in the binary log cannot be read; check the server's disk, and the job's position"
    )
}

impl Stream {
    pub(super) fn new(events: BinlogStream, at: Place, ignores_case: bool) -> Self {
        Self {
            events,
            at,
            ignores_case,
            has_format: false,
            state: State::Between,
            stamp: Stamp::default(),
            earlier: 0,
            tables: HashMap::new(),
        }
    }

    pub(super) async fn read(
        &mut self,
        to: &Place,
        enough: u64,
        log: &mut String,
        changes: &mut Collected,
    ) -> Result<()> {
        self.tables.clear();
        while !self.has_format || self.state != State::Between || self.at < *to && changes.count < enough {
            let event = tokio::time::timeout(SILENCE, self.events.next()).await.ok().flatten();
            let event = event
                .ok_or_else(|| fault!(Unreachable, "the server stopped sending its binary log; check it"))?
                .map_err(failed)?;
            let (kind, end) = (event.header().event_type_raw(), u64::from(event.header().log_pos()));
            match kind {
                _ if HEARTBEATS.contains(&kind) => continue,
                // The first only repeats where the stream starts.
                ROTATE if !self.has_format => continue,
                ROTATE => {
                    let rotate: RotateEvent<'_> = event.read_event().map_err(damaged)?;
                    (self.at, self.has_format) = (Place::new(rotate.name().into(), rotate.position()), false);
                    log.clear();
                    continue;
                }
                FORMAT => {
                    let found = format!("{} {}", event.header().server_id(), event.header().timestamp());
                    if !log.is_empty() && *log != found {
                        return Err(lost(format_args!(
                            "{} is not the file that the job has read, but another server's or a newer one",
                            self.at.file
                        )));
                    }
                    (*log, self.has_format) = (found, true);
                    self.tables.clear();
                }
                _ => self
                    .take(kind, &event, changes)
                    .map_err(|fault| fault.within(format_args!("at {}", self.at)))?,
            }
            if end > 0 {
                // Offsets have 32 bits, and one transaction can take a file past that.
                let offset = self.at.offset >> 32 << 32 | end;
                self.at.offset = if offset + (1 << 31) < self.at.offset {
                    offset + (1 << 32)
                } else {
                    offset.max(self.at.offset)
                };
            }
        }
        Ok(())
    }

    fn take(&mut self, kind: u8, event: &Event, changes: &mut Collected) -> Result<()> {
        let table_id = || event.data().get(..6).map_or(0, little);
        let is_followed = |tables: &HashMap<u64, (_, Option<_>)>| {
            tables.get(&table_id()).is_none_or(|(_, layout)| layout.is_some())
        };
        let unreadable = |what: &str, setting: &str| {
            Err(lost(format_args!(
                "a writer had {what} logged, which rowferry cannot read (turn off `{setting}`)"
            )))
        };
        match kind {
            GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIADB_GTID => self.begin(kind, event, changes.count)?,
            QUERY => {
                let query: QueryEvent<'_> = event.read_event().map_err(damaged)?;
                self.statement(&query.query(), &query.schema(), changes)?;
            }
            LOAD_QUERY
                if let Some(EventData::ExecuteLoadQueryEvent(load)) =
                    event.read_data().map_err(damaged)? =>
            {
                self.statement(&load.query(), &load.schema(), changes)?;
            }
            XA_PREPARE if changes.count > self.earlier => {
                return Err(lost("an XA transaction changed a followed table, and may yet be undone"));
            }
            XID | XA_PREPARE => self.state = State::Between,
            TABLE_MAP if self.tables.get(&table_id()).is_some_and(|(known, _)| known == event.data()) => {}
            TABLE_MAP => {
                let map: TableMapEvent<'_> = event.read_event().map_err(damaged)?;
                let table = changes.find(|table| {
                    parts(&table.described.name) == [&*map.database_name(), &*map.table_name()]
                });
                self.tables.insert(
                    table_id(),
                    (event.data().into(), table.map(|table| Layout::new(&map, table, changes)).transpose()?),
                );
            }
            INSERT_V1..=DELETE_V1
            | INSERT_V2..=DELETE_V2
            | PARTIAL_UPDATE
            | FIRST_COMPRESSED_ROWS..=LAST_COMPRESSED_ROWS
                if !is_followed(&self.tables) => {}
            INSERT_V1..=DELETE_V1 | INSERT_V2..=DELETE_V2 => {
                let layout = self
                    .tables
                    .get_mut(&table_id())
                    .and_then(|(_, layout)| layout.as_mut())
                    .filter(|_| self.state == State::Open);
                let layout =
                    layout.ok_or_else(|| lost("the job's position is not at the start of a transaction"))?;
                let has_extras = kind >= INSERT_V2;
                let ops = IMAGES[usize::from(kind - if has_extras { INSERT_V2 } else { INSERT_V1 })];
                layout.rows(event.data(), has_extras, ops, &self.stamp, changes)?;
            }
            PARTIAL_UPDATE => return unreadable("a part of a JSON value", "binlog_row_value_options"),
            MARIADB_COMPRESSED_QUERY..=LAST_COMPRESSED_ROWS => {
                return unreadable("a compressed event", "log_bin_compress");
            }
            INCIDENT => return Err(lost("the server could not log some changes")),
            _ if HARMLESS.contains(&kind) || event.header().flags_raw() & IGNORABLE_FLAG != 0 => {}
            _ => {
                return Err(fault!(
                    Unsupported,
                    "the log has an event of the unknown type {kind}; upgrade this agent, or reload with `rowferry reset`"
                ));
            }
        }
        Ok(())
    }

    fn begin(&mut self, kind: u8, event: &Event, earlier: u64) -> Result<()> {
        let (mut time, position) = (i64::from(event.header().timestamp()) * 1_000_000, self.at.to_string());
        let transaction = match event
            .data()
            .split_first_chunk()
            .and_then(|(number, rest)| Some((number, rest.split_first_chunk()?)))
        {
            Some((number, (domain, [flags, ..]))) if kind == MARIADB_GTID => {
                self.state = if flags & 1 == 1 { State::Named } else { State::Open };
                format!(
                    "{}-{}-{}",
                    u32::from_le_bytes(*domain),
                    event.header().server_id(),
                    u64::from_le_bytes(*number)
                )
            }
            _ => {
                let id: GtidEvent = if kind == ANONYMOUS_GTID {
                    event.read_event::<AnonymousGtidEvent>().map(|id| id.0)
                } else {
                    event.read_event()
                }
                .map_err(damaged)?;
                self.state = State::Named;
                time = Some(id.original_commit_timestamp().cast_signed())
                    .filter(|exact| *exact > 0)
                    .unwrap_or(time);
                if kind == ANONYMOUS_GTID {
                    position.clone()
                } else {
                    format!("{}:{}", uuid_text(&id.sid()), id.gno())
                }
            }
        };
        (self.stamp, self.earlier) = (Stamp { time, transaction, position }, earlier);
        Ok(())
    }

    fn statement(&mut self, sql: &str, database: &str, changes: &mut Collected) -> Result<()> {
        let meaning = if sql == "BEGIN" {
            Meaning::Begin
        } else {
            statement::meaning(sql, database, self.ignores_case, changes)
        };
        match meaning {
            Meaning::Undo { .. } if changes.count > self.earlier => {
                return Err(lost("a transaction was logged, and then undone in part"));
            }
            Meaning::Unfollowable(table, what) => {
                return Err(lost(format_args!("table `{}` {what}", changes.table(table).described.name)));
            }
            Meaning::Truncate(table) => changes.truncate(table, &self.stamp)?,
            _ => {}
        }
        self.state = match (meaning, self.state) {
            (Meaning::Begin, _) => State::Open,
            (Meaning::Commit | Meaning::Undo { ends: true }, _) | (_, State::Named) => State::Between,
            (_, state) => state,
        };
        Ok(())
    }
}
