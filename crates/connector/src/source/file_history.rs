//! What `cursor: files` remembers of the files that it has read. It is stored as JSON with the *position*, the
//! transfer's record of how far it has read.
//!
//! A fingerprint is a hash of a file's path, size and time of change. It recognises an untouched file without opening
//! it. A record has more, so that a file is also recognised after it has grown, moved or been compressed.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use rowferry_core::{Code, Fault, OrFault, Result, fault};
use serde::{Deserialize, Serialize};

/// The version of the stored form.
const VERSION: u32 = 1;
/// Once a file has been missing for this long, its record is dropped, and only its fingerprint stays.
const KEPT_AFTER_GONE: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileHistory {
    pub records: Vec<FileRecord>,
    /// The files that were read whole and have no record. Rowferry's first release kept nothing else.
    #[serde(rename = "marks")]
    pub fingerprints: BTreeSet<u128>,
    /// If the position began in the first release, this is when its last run there started to read.
    pub first_release_run: Option<SystemTime>,
    /// A connection that denies or masks columns stores the whole history here, and leaves the other fields empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) encrypted: Option<EncryptedHistory>,
}

/// A history that only the connection's `mask_key` opens.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EncryptedHistory {
    /// How many files it knows.
    pub count: usize,
    pub digits: String,
}

/// The fault for an encrypted history that the connection can no longer open.
pub(crate) fn undecryptable() -> Fault {
    fault!(
        Refused,
        "the list of files in the position was encrypted with a `mask_key` that is no longer in use"
    )
    .with_hint("restore the connection's rules and key, or empty the target and run `rowferry reset`")
    .needing_reset(None)
}

/// One file as it was when it was last read.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    pub path: String,
    #[serde(rename = "mark")]
    pub fingerprint: u128,
    /// A hash of the inode and its ctime, which shows a rewrite that has kept the fingerprint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stamp: Option<u128>,
    /// The time of change, which a rename, `gzip` and `cp -p` keep. An object in a bucket has none.
    pub modified: Option<SystemTime>,
    /// A hash of the inode and its time of creation, which stays the same under any name and with any contents.
    pub identity: Option<u128>,
    pub size: u64,
    #[serde(rename = "bytes")]
    pub bytes_hash: u128,
    /// This is `None` if the file could not be read in all its columns.
    pub rows: Option<RowHashes>,
    /// Whether the file has left its path, and its rows have been found under another name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_moved: bool,
    /// Whether a later record has the same path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
    /// When a run first found the file missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gone_since: Option<SystemTime>,
}

/// Hashes of a file's rows, which do not depend on its compression and encoding.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowHashes {
    /// How many rows were hashed. Rows that could not be read do not count.
    pub count: u64,
    /// The hash of all rows in their order.
    pub digest: u128,
    /// The hashes of a few rows, by which they are recognised in a file that has been edited.
    pub samples: Vec<u64>,
    /// The hashes of those rows' first values, if these differ and so are likely a key.
    #[serde(default)]
    pub keys: Vec<u64>,
    /// The hash of the columns' names.
    #[serde(default)]
    pub columns: u64,
}

/// The stored form, which wraps a history or a reference to one.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    history: T,
}

impl FileRecord {
    /// Returns the hashes of the sampled rows, or none if the rows could not be read.
    pub fn samples(&self) -> &[u64] {
        self.rows.as_ref().map_or(&[], |rows| rows.samples.as_slice())
    }
}

impl FileHistory {
    /// Converts a position of the first release, which is only a list of fingerprints. `last_run` is when the run
    /// that stored it started to read.
    pub fn from_first_release(fingerprints: &[u128], last_run: Option<SystemTime>) -> Self {
        Self {
            records: Vec::new(),
            fingerprints: fingerprints.iter().copied().collect(),
            first_release_run: last_run,
            encrypted: None,
        }
    }

    /// Reads what [`Self::encode`] has written. It refuses any other version.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match serde_json::from_slice::<Versioned<Self>>(bytes) {
            Ok(Versioned { version: VERSION, history }) => Ok(history),
            _ => Err(fault!(Unsupported, "cannot read the list of files in the position")
                .with_hint("upgrade this agent if a newer one wrote it")),
        }
    }

    /// Returns the JSON to store with the position.
    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { version: VERSION, history: self })
            .or_fault(Code::Internal, "write a position")
    }

    /// Returns how many files the history knows.
    pub fn count(&self) -> usize {
        match &self.encrypted {
            Some(encrypted) => encrypted.count,
            None => self.records.len() + self.fingerprints.len(),
        }
    }

    /// Fails if the history is still encrypted, in which case every file would seem new.
    pub fn check_is_readable(&self) -> Result<()> {
        if self.encrypted.is_some() { Err(undecryptable()) } else { Ok(()) }
    }

    /// Notes which files have vanished or been replaced. Of those that did so long ago, only the fingerprints are kept.
    /// `is_present` says whether this run has found a file at a path.
    pub fn track_gone_files(&mut self, is_present: impl Fn(&str) -> bool, now: SystemTime) {
        self.records.retain_mut(|record| {
            if !record.is_replaced && is_present(&record.path) {
                record.gone_since = None;
                return true;
            }
            let gone_since = *record.gone_since.get_or_insert(now);
            if now.duration_since(gone_since).unwrap_or_default() <= KEPT_AFTER_GONE {
                return true;
            }
            self.fingerprints.insert(record.fingerprint);
            false
        });
    }
}
