//! Evidence is what a journal stores with its position, to prove that the binlog before it is still the one that was
//! read.
//!
//! A restored, reset or replaced server can have a file of the same name that has grown past the position. But that
//! file does not have the same header and the same last events, because those hold times and transaction numbers.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::fmt;

use mysql_async::binlog::events::Event;

use super::event_types;

/// The offset of a file's first event.
pub(super) const FILE_START: u64 = 4;

/// Each run reads the hashed events once more, so only the end of a large transaction is hashed.
const MAX_HASHED_BYTES: u64 = 1 << 20;

/// The evidence for one position. It is stored as the text `FILE_IDENTITY/START/HASH/FIRST_PREPARED`, whose last parts
/// may be missing.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Evidence {
    /// The id of the server that began the position's file, and the time at which it did. A position that a user has
    /// set lacks it.
    pub file_identity: Option<String>,
    /// This is missing too if a user has set the position, or if rowferry's first release stored it.
    pub last_events: Option<LastEvents>,
    /// The offset of the file's first two-phase (XA) transaction that is prepared and has not ended at the position.
    pub first_prepared: Option<u64>,
}

/// A hash of the events between the offset `start` and the position.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct LastEvents {
    start: u64,
    hash: String,
}

impl Evidence {
    /// Reads the stored text. Whatever it lacks is left out of the proof.
    pub(super) fn parse(text: &str) -> Self {
        let mut parts = text.split('/');
        let file_identity = parts.next().filter(|identity| !identity.is_empty()).map(Into::into);
        let start = parts.next().and_then(|start| start.parse().ok());
        let last_events = match (start, parts.next()) {
            (Some(start), Some(hash)) => Some(LastEvents { start, hash: hash.into() }),
            _ => None,
        };
        let first_prepared = parts.next().and_then(|offset| offset.parse().ok());
        Self { file_identity, last_events, first_prepared }
    }

    /// Returns the offset at which a stream must begin, in order to see the hashed events and any prepared XA
    /// transaction again. Without a hash, the offset is the start of the file, because nothing else says where an
    /// earlier event begins.
    pub(super) fn stream_start(&self) -> u64 {
        match self.first_prepared.or(self.last_events.as_ref().map(|events| events.start)) {
            // A request has only 32 bits for its offset.
            Some(start) if u32::try_from(start).is_ok() => start,
            _ => FILE_START,
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.file_identity.as_deref().unwrap_or_default())?;
        if let Some(LastEvents { start, hash }) = &self.last_events {
            write!(f, "/{start}/{hash}")?;
        }
        if let Some(offset) = self.first_prepared {
            write!(f, "/{offset}")?;
        }
        Ok(())
    }
}

/// Hashes the latest events of one file. A reader that begins at its `start` arrives at the same hash.
pub(super) struct RunningHash {
    start: u64,
    hasher: blake3::Hasher,
    /// This leaves out the content of statements and rows. A connection that denies or masks columns stores it, because
    /// a protected value could be guessed from a hash of the rest.
    outline_hasher: blake3::Hasher,
}

impl RunningHash {
    pub(super) fn starting_at(start: u64) -> Self {
        Self { start, hasher: blake3::Hasher::new(), outline_hasher: blake3::Hasher::new() }
    }

    /// Adds an event to the hash. The hash restarts with each transaction, and whenever it covers too many bytes. `end`
    /// is the offset after the event, which MariaDB 11.4 does not give inside a transaction.
    pub(super) fn add(&mut self, event: &Event, end: Option<u64>) {
        let header = event.header();
        let event_type = header.event_type_raw();
        if let Some(end) = end
            && (event_types::begins_transaction(event_type)
                || end.saturating_sub(self.start) > MAX_HASHED_BYTES)
        {
            *self = Self::starting_at(end.saturating_sub(header.event_size().into()));
        }
        for hasher in [&mut self.hasher, &mut self.outline_hasher] {
            hasher.update(&[event_type]);
            hasher.update(&header.timestamp().to_le_bytes());
            hasher.update(&header.server_id().to_le_bytes());
        }
        self.hasher.update(event.data());
        if event_types::begins_transaction(event_type) || event_type == event_types::XID {
            self.outline_hasher.update(event.data());
        }
    }

    /// Returns the hash of the events so far. With `hides_values`, it does not depend on the values in any row.
    pub(super) fn last_events(&self, hides_values: bool) -> LastEvents {
        let hasher = if hides_values { &self.outline_hasher } else { &self.hasher };
        LastEvents { start: self.start, hash: hex::encode(&hasher.finalize().as_bytes()[..16]) }
    }

    /// Whether `stored` is either hash of the events so far. The connection's rules may have changed since.
    pub(super) fn matches(&self, stored: &LastEvents) -> bool {
        *stored == self.last_events(false) || *stored == self.last_events(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_of_the_first_release_has_only_its_files_identity() {
        let expected = Evidence { file_identity: Some("1 1700000000".into()), ..Evidence::default() };
        assert_eq!(Evidence::parse("1 1700000000"), expected);
        assert_eq!(Evidence::parse(""), Evidence::default());
    }
}
