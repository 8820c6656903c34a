//! The stream of binlog events that the server sends, as it would to a replica.
//!
//! The stream keeps track of its position and of the evidence for that position. It begins a little before the job's
//! position, so that it can check that the events there are still the ones that were read before.
//!
//! The *evidence* is the identity of the position's file and a hash of its last events. If it does not match, history
//! is *lost*: the job stops until it is reset.

use std::time::Duration;

use futures::StreamExt;
use mysql_async::binlog::events::{Event, RotateEvent, TransactionPayloadEvent};
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn};
use rowferry_core::{Fault, Result, fault};
use rowferry_journal::history_lost;
use tokio::time::{Instant, timeout_at};

use super::errors::{damaged_event, replication_failed};
use super::event_types;
use super::evidence::{Evidence, FILE_START, RunningHash};
use super::position::BinlogPosition;

/// The stream is only asked for events that the server is known to have, so a longer silence is a fault.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// This asks MariaDB for its own kinds of events, and both servers for a heartbeat every five seconds. Heartbeats make
/// the server notice a reader that has gone.
const REPLICA_SETTINGS: &str = "SET @mariadb_slave_capability = 4, \
    @master_heartbeat_period = 5000000000, @source_heartbeat_period = 5000000000";

pub(super) struct EventStream {
    events: BinlogStream,
    /// Where the last event ended.
    position: BinlogPosition,
    /// The server's id and the time in the current file's header. This is `None` until that header has arrived.
    file_identity: Option<String>,
    hash: RunningHash,
    /// The bytes of a compressed transaction that the driver has yet to hand out as events of their own.
    unread_payload: u64,
}

/// What the stream has made of one event from the server.
pub(super) enum StreamItem {
    Event(Event),
    /// The next events come from another file.
    EndOfFile,
    /// The event served only the stream itself.
    Nothing,
}

/// The fault for a binlog that does not match the evidence.
fn different_history(position: &BinlogPosition) -> Fault {
    history_lost(format_args!(
        "the binary log before {position} is not the one that the job has read: \
         the server was restored, reset or replaced"
    ))
}

impl EventStream {
    /// Turns a connection into a stream that begins before `position`, where `evidence` says, and checks the file's
    /// header. The caller must then call [`Self::check_up_to`].
    pub(super) async fn open(
        mut server: Conn,
        position: &BinlogPosition,
        evidence: &Evidence,
    ) -> Result<Self> {
        let start = evidence.stream_start();
        server.query_drop(REPLICA_SETTINGS).await.map_err(replication_failed)?;
        // The id is random, because the server ends an earlier stream with the same id, with an error that looks like
        // lost history.
        let replica_id = 1 << 31 | rand::random::<u32>();
        let request =
            BinlogStreamRequest::new(replica_id).with_filename(position.file.as_bytes()).with_pos(start);
        let mut stream = Self {
            events: server.get_binlog_stream(request).await.map_err(replication_failed)?,
            position: BinlogPosition::new(position.file.clone(), start),
            file_identity: None,
            hash: RunningHash::starting_at(start),
            unread_payload: 0,
        };
        while stream.file_identity.is_none() {
            stream.next().await?;
        }
        if evidence.file_identity.is_some() && evidence.file_identity != stream.file_identity {
            return Err(different_history(position));
        }
        Ok(stream)
    }

    /// Reads what is left of the events before `position`, and checks them against `evidence`.
    pub(super) async fn check_up_to(&mut self, position: &BinlogPosition, evidence: &Evidence) -> Result<()> {
        while self.position < *position || !self.is_between_events() {
            self.next().await?;
        }
        let is_at_position = self.position == *position;
        match &evidence.last_events {
            Some(stored) if !is_at_position || !self.hash.matches(stored) => Err(different_history(position)),
            // A user has set the position. A position at a file's start lies before the header, which has been read
            // already.
            None if !is_at_position && position.offset > FILE_START => Err(history_lost(format_args!(
                "no event of the binary log starts at the job's position {position}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn position(&self) -> &BinlogPosition {
        &self.position
    }

    /// Whether a batch may end here. Another stream could not continue from inside a compressed transaction, and there
    /// is no evidence before a file's header.
    pub(super) fn is_between_events(&self) -> bool {
        self.file_identity.is_some() && self.unread_payload == 0
    }

    /// Returns the evidence for the stream's position. `first_prepared` is the offset of the file's first XA
    /// transaction that has yet to end. With `hides_values`, the evidence does not depend on the values in any row.
    pub(super) fn evidence(&self, first_prepared: Option<u64>, hides_values: bool) -> Evidence {
        let last_events = Some(self.hash.last_events(hides_values));
        Evidence { file_identity: self.file_identity.clone(), last_events, first_prepared }
    }

    /// Waits for the next event, and moves the position and the evidence past it.
    pub(super) async fn next(&mut self) -> Result<StreamItem> {
        let event = self.receive().await?;
        let header = event.header();
        if self.unread_payload > 0 {
            self.unread_payload = self.unread_payload.saturating_sub(header.event_size().into());
            return Ok(StreamItem::Event(event));
        }
        match header.event_type_raw() {
            // Before a file's header, the server only repeats where the stream is.
            event_types::ROTATE if self.file_identity.is_none() => Ok(StreamItem::Nothing),
            event_types::ROTATE => {
                let rotate: RotateEvent<'_> = event.read_event().map_err(|_| damaged_event())?;
                self.position = BinlogPosition::new(rotate.name().into(), rotate.position());
                self.file_identity = None;
                self.hash = RunningHash::starting_at(FILE_START);
                Ok(StreamItem::EndOfFile)
            }
            // These two are not hashed, because the server sends them, with changes, wherever a stream starts.
            event_types::FORMAT_DESCRIPTION => {
                self.file_identity = Some(format!("{} {}", header.server_id(), header.timestamp()));
                self.advance(header.log_pos());
                Ok(StreamItem::Nothing)
            }
            event_types::START_ENCRYPTION => {
                self.advance(header.log_pos());
                Ok(StreamItem::Nothing)
            }
            event_type => {
                let end = self.advance(header.log_pos());
                self.hash.add(&event, end);
                if event_type != event_types::TRANSACTION_PAYLOAD {
                    return Ok(StreamItem::Event(event));
                }
                let payload: TransactionPayloadEvent<'_> = event.read_event().map_err(|_| damaged_event())?;
                self.unread_payload = payload.uncompressed_size();
                Ok(StreamItem::Nothing)
            }
        }
    }

    /// Waits for an event that is not a heartbeat. Heartbeats do not count as an answer, because a server whose log was
    /// reset may send nothing else.
    async fn receive(&mut self) -> Result<Event> {
        let deadline = Instant::now() + MAX_SILENCE;
        loop {
            let Ok(Some(event)) = timeout_at(deadline, self.events.next()).await else {
                return Err(
                    fault!(Unreachable, "the server stopped sending its binary log").with_hint("check it")
                );
            };
            let event = event.map_err(replication_failed)?;
            if !event_types::HEARTBEATS.contains(&event.header().event_type_raw()) {
                return Ok(event);
            }
        }
    }

    /// Moves to the end that an event's header gives, if it gives one, and returns that offset.
    fn advance(&mut self, end: u32) -> Option<u64> {
        if end == 0 {
            return None;
        }
        // A header has only the low 32 bits of the offset, and one transaction can take a file past those.
        let mut offset = self.position.offset >> 32 << 32 | u64::from(end);
        if offset + (1 << 31) < self.position.offset {
            offset += 1 << 32;
        }
        self.position.offset = self.position.offset.max(offset);
        Some(offset)
    }
}
