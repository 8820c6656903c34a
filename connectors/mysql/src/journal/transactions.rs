//! Groups the stream's events into transactions, and hands the events of those that commit to the decoder.
//!
//! The server logs an ordinary transaction only when it commits, so its events are handed on as they come. If it is
//! undone after all, the decoder is told so. An XA transaction commits in two phases, and is logged in the first, so
//! its events are held back until it commits. Each transaction starts with an event that has its GTID (global
//! transaction id).

use mysql_async::binlog::events::{AnonymousGtidEvent, Event, GtidEvent};
use rowferry_core::Result;
use rowferry_data::format_uuid;
use rowferry_journal::SourceTransaction;

use super::bytes::take_number;
use super::decoder::EventDecoder;
use super::errors::{damaged_event, position_inside_transaction};
use super::event_types;
use super::evidence::Evidence;
use super::position::BinlogPosition;
use super::query::{QueryEvent, TransactionControl};
use super::stream::{EventStream, StreamItem};
use super::xa::{HeldEvents, PrepareEvent, PreparedTransactions};

/// Reads a stream one transaction at a time.
pub(super) struct TransactionReader {
    pub stream: EventStream,
    state: TransactionState,
    /// Where the current transaction begins.
    start: BinlogPosition,
    prepared: PreparedTransactions,
}

/// Where the stream is, with regard to transactions.
enum TransactionState {
    /// No transaction is open, so a batch may end here.
    Between,
    /// A transaction has got its id. It consists of the next statement, unless that statement opens it.
    AfterGtid,
    /// The transaction continues until its commit.
    Open,
    /// The events of an XA transaction are logged when it is prepared, and count only once it commits.
    Xa(HeldEvents),
}

impl TransactionReader {
    pub(super) fn new(stream: EventStream) -> Self {
        let start = stream.position().clone();
        Self { stream, state: TransactionState::Between, start, prepared: PreparedTransactions::default() }
    }

    /// Returns the evidence to store with the position that has been reached. It lets the next run prove that the
    /// binlog before there is unchanged. With `hides_values`, it does not depend on the values in any row.
    pub(super) fn evidence(&self, hides_values: bool) -> Evidence {
        self.stream.evidence(self.prepared.first_offset_in(&self.stream.position().file), hides_values)
    }

    /// Reads whole transactions until it has reached `to`, or until the decoder has `enough_changes`.
    pub(super) async fn read(
        &mut self,
        to: &BinlogPosition,
        enough_changes: u64,
        decoder: &mut EventDecoder<'_>,
    ) -> Result<()> {
        loop {
            let may_end = matches!(self.state, TransactionState::Between) && self.stream.is_between_events();
            if may_end && (self.stream.position() >= to || decoder.change_count() >= enough_changes) {
                return Ok(());
            }
            let start = self.stream.position().offset;
            match self.stream.next().await? {
                StreamItem::Event(event) => self.handle_event(event, start, decoder).await?,
                // A file that ends inside a transaction was cut off by a crash, and recovery undid the transaction.
                StreamItem::EndOfFile if !matches!(self.state, TransactionState::Between) => {
                    decoder.roll_back();
                    self.state = TransactionState::Between;
                }
                StreamItem::EndOfFile | StreamItem::Nothing => {}
            }
        }
    }

    /// Handles one event, which begins at the offset `start`.
    async fn handle_event(&mut self, event: Event, start: u64, decoder: &mut EventDecoder<'_>) -> Result<()> {
        let event_type = event.header().event_type_raw();
        if event_types::begins_transaction(event_type) {
            self.start = BinlogPosition::new(self.stream.position().file.clone(), start);
            decoder.begin_transaction(self.handle_gtid(&event).ok_or_else(damaged_event)?);
            return Ok(());
        }
        match event_type {
            event_types::XID => self.state = TransactionState::Between,
            event_types::XA_PREPARE => self.handle_prepare(&event, decoder).await?,
            event_types::QUERY | event_types::COMPRESSED_QUERY => self.handle_query(event, decoder).await?,
            event_types::TABLE_MAP if matches!(self.state, TransactionState::Between) => {
                return Err(position_inside_transaction());
            }
            _ => self.decode_or_hold(event, decoder).await?,
        }
        Ok(())
    }

    /// Begins a transaction at its GTID event, and returns what its changes are to say about it. Returns `None` if the
    /// event is damaged.
    fn handle_gtid(&mut self, event: &Event) -> Option<SourceTransaction> {
        if event.header().event_type_raw() == event_types::MARIADB_GTID {
            self.handle_mariadb_gtid(event)
        } else {
            self.handle_mysql_gtid(event)
        }
    }

    /// MariaDB logs no BEGIN. Flags in the GTID event say what kind of transaction follows.
    fn handle_mariadb_gtid(&mut self, event: &Event) -> Option<SourceTransaction> {
        const STANDALONE: u64 = 0x01;
        const PREPARED_XA: u64 = 0x40;
        let mut rest = event.data();
        let number = take_number(&mut rest, 8)?;
        let domain = take_number(&mut rest, 4)?;
        let flags = take_number(&mut rest, 1)?;
        self.state = if flags & PREPARED_XA != 0 {
            TransactionState::Xa(HeldEvents::default())
        } else if flags & STANDALONE != 0 {
            TransactionState::AfterGtid
        } else {
            TransactionState::Open
        };
        Some(SourceTransaction {
            commit_time: header_time(event),
            id: format!("{domain}-{}-{number}", event.header().server_id()),
            position: self.start.to_string(),
        })
    }

    /// Where GTIDs are turned off, MySQL's transactions are anonymous, and their position serves as their id.
    fn handle_mysql_gtid(&mut self, event: &Event) -> Option<SourceTransaction> {
        let is_anonymous = event.header().event_type_raw() == event_types::ANONYMOUS_GTID;
        let gtid: GtidEvent = if is_anonymous {
            event.read_event::<AnonymousGtidEvent>().ok()?.0
        } else {
            event.read_event().ok()?
        };
        self.state = TransactionState::AfterGtid;
        let commit_time = match gtid.original_commit_timestamp() {
            0 => header_time(event),
            micros => micros.cast_signed(),
        };
        let position = self.start.to_string();
        let id = if is_anonymous {
            position.clone()
        } else {
            format!("{}:{}", format_uuid(&gtid.sid()), gtid.gno())
        };
        Some(SourceTransaction { commit_time, id, position })
    }

    /// Handles a statement, which may begin or end a transaction.
    async fn handle_query(&mut self, event: Event, decoder: &mut EventDecoder<'_>) -> Result<()> {
        match QueryEvent::parse(&event).ok_or_else(damaged_event)?.transaction_control() {
            Some(TransactionControl::Begin) => self.state = TransactionState::Open,
            Some(TransactionControl::Commit) => self.state = TransactionState::Between,
            Some(TransactionControl::Rollback) => {
                decoder.roll_back();
                self.state = TransactionState::Between;
            }
            Some(TransactionControl::XaStart) => self.state = TransactionState::Xa(HeldEvents::default()),
            Some(TransactionControl::XaEnd) => {}
            Some(TransactionControl::XaCommit(id)) => {
                commit_xa(self.prepared.remove(&id), decoder).await?;
                self.state = TransactionState::Between;
            }
            Some(TransactionControl::XaRollback(id)) => {
                self.prepared.remove(&id);
                self.state = TransactionState::Between;
            }
            None => {
                self.decode_or_hold(event, decoder).await?;
                if matches!(self.state, TransactionState::AfterGtid) {
                    self.state = TransactionState::Between;
                }
            }
        }
        Ok(())
    }

    /// Handles the event that ends the logged part of an XA transaction.
    async fn handle_prepare(&mut self, event: &Event, decoder: &mut EventDecoder<'_>) -> Result<()> {
        let prepare = PrepareEvent::parse(event.data()).ok_or_else(damaged_event)?;
        match std::mem::replace(&mut self.state, TransactionState::Between) {
            TransactionState::Xa(held) if prepare.commits_at_once => {
                commit_xa(held.into_events(), decoder).await?
            }
            TransactionState::Xa(held) => self.prepared.insert(prepare.id, self.start.clone(), held),
            // The transaction's start was not seen, so any changes that were decoded have not committed.
            _ => decoder.roll_back(),
        }
        Ok(())
    }

    /// Hands an event to the decoder, unless it belongs to an XA transaction that may never commit.
    async fn decode_or_hold(&mut self, event: Event, decoder: &mut EventDecoder<'_>) -> Result<()> {
        if let TransactionState::Xa(held) = &mut self.state {
            held.push(event);
            return Ok(());
        }
        decoder.decode(&event).await
    }
}

/// Returns the time in an event's header, in microseconds since 1970. The header has only whole seconds.
fn header_time(event: &Event) -> i64 {
    i64::from(event.header().timestamp()) * 1_000_000
}

/// Decodes the held events of an XA transaction that has committed. They are missing if it was prepared before the
/// first snapshot or in a file before the position's, or if it was too large to hold. Every table then gets a new
/// snapshot.
async fn commit_xa(events: Option<Vec<Event>>, decoder: &mut EventDecoder<'_>) -> Result<()> {
    let Some(events) = events else {
        decoder.read_all_again("an XA transaction that may have changed it has committed");
        return Ok(());
    };
    for event in &events {
        decoder.decode(event).await?;
    }
    Ok(())
}
