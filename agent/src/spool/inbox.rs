//! Keeps what an agent has downloaded of a step's input, so that a later attempt or process fetches only the rest.
//!
//! A file holds the start of one *segment* (a Parquet file of the input), or all of it. It only saves time: nothing is
//! synced, the segment's hash covers the whole, and a download goes on in memory if there is no room. The files count
//! against the spool's limit, and give way to rows that wait to be sent.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{File, OpenOptions};
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use rowferry_core::{Code, Result, blocking, fault};
use rowferry_worktable::{Segment, SegmentInfo};
use tokio::io::AsyncWriteExt;
use tokio::sync::OwnedSemaphorePermit;

use super::disk::spool_fault;
use super::room::Room;

/// The files of a step that has not succeeded wait this long for its next attempt.
const LIFETIME: Duration = Duration::from_hours(24);

#[derive(Clone)]
pub struct Inbox {
    folder: PathBuf,
    room: Room,
    files: Arc<Mutex<BTreeMap<String, KeptFile>>>,
}

struct KeptFile {
    last_use: SystemTime,
    _room: OwnedSemaphorePermit,
}

/// A time that lies far ahead counts too, since the clock may have been set back.
fn is_expired(last_use: SystemTime) -> bool {
    last_use.elapsed().unwrap_or_else(|ahead| ahead.duration()) > LIFETIME
}

impl Inbox {
    /// Takes over the files of an earlier process, as far as there is room. The folder is made when it is needed.
    pub(super) fn open(folder: PathBuf, room: Room) -> Result<Self> {
        let inbox = Self { folder, room, files: Arc::default() };
        let Ok(entries) = inbox.folder.read_dir() else { return Ok(inbox) };
        for entry in entries {
            let entry = entry.map_err(spool_fault)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let size = name.rsplit('-').next().and_then(|size| size.parse().ok());
            let last_use = entry.metadata().and_then(|file| file.modified()).map_err(spool_fault)?;
            if is_expired(last_use) || !size.is_some_and(|size| inbox.list(&name, size, last_use)) {
                std::fs::remove_file(entry.path()).map_err(spool_fault)?;
            }
        }
        Ok(inbox)
    }

    fn files(&self) -> MutexGuard<'_, BTreeMap<String, KeptFile>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lists a file that may grow to `size`, and returns false if there is no room for that.
    fn list(&self, name: &str, size: u64, last_use: SystemTime) -> bool {
        let mut files = self.files();
        if let Some(kept) = files.get_mut(name) {
            kept.last_use = last_use;
            return true;
        }
        let Some(room) = self.room.try_reserve(size).filter(|_| self.room.could_hold(size)) else {
            return false;
        };
        files.insert(name.into(), KeptFile { last_use, _room: room });
        true
    }

    /// Starts or continues the download of a segment of the work table with this name.
    pub(crate) async fn download(&self, table: &str, info: SegmentInfo) -> Download {
        let name = format!("{table}-{}-{}", blake3::Hash::from(info.hash), info.bytes);
        let inbox = self.clone();
        let opened = blocking(move || inbox.open_file(&name, info.bytes).map_err(spool_fault)).await;
        match opened {
            Ok(Some((file, bytes))) => {
                Download { has_old_bytes: !bytes.is_empty(), bytes, file: Some(file.into()), info }
            }
            Ok(None) | Err(_) => Download::in_memory(info),
        }
    }

    /// Opens a segment's file at its end, and returns it with the bytes that it has. Two steps may write one file at
    /// once, which does no harm, since both put the same bytes at the same places.
    fn open_file(&self, name: &str, size: u64) -> std::io::Result<Option<(File, Vec<u8>)>> {
        if !self.list(name, size, SystemTime::now()) {
            return Ok(None);
        }
        std::fs::create_dir_all(&self.folder)?;
        let mut options = OpenOptions::new();
        let mut file =
            options.read(true).write(true).create(true).truncate(false).open(self.folder.join(name))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Some((file, bytes)))
    }

    /// Removes the files that `is_unwanted` chooses.
    async fn remove(&self, is_unwanted: impl Fn(&String, &KeptFile) -> bool) {
        let removed = Vec::from_iter(self.files().extract_if(.., |name, kept| is_unwanted(name, kept)));
        if removed.is_empty() {
            return;
        }
        let folder = self.folder.clone();
        // Each file keeps its room until it is gone. One that cannot be removed is found again at the next start.
        let removal = blocking(move || {
            for (name, _kept) in removed {
                drop(std::fs::remove_file(folder.join(name)));
            }
            // This succeeds only when the folder is empty.
            drop(std::fs::remove_dir(folder));
            Ok(())
        });
        drop(removal.await);
    }

    /// Removes the files of these work tables, which a step has finished with.
    pub(crate) async fn forget(&self, tables: &[String]) {
        let is_of_table =
            |name: &str, table: &str| name.strip_prefix(table).is_some_and(|rest| rest.starts_with('-'));
        self.remove(|name, _| tables.iter().any(|table| is_of_table(name, table))).await;
    }

    /// Removes the file that has gone unused for longest, and returns false if there is none.
    pub(super) async fn give_way(&self) -> bool {
        let oldest = self.files().iter().min_by_key(|(_, kept)| kept.last_use).map(|(name, _)| name.clone());
        self.remove(|name, _| Some(name) == oldest.as_ref()).await;
        oldest.is_some()
    }

    /// Removes the files that no attempt has come back for.
    pub(crate) async fn keep_tidy(&self) -> Infallible {
        loop {
            tokio::time::sleep(LIFETIME / 24).await;
            self.remove(|_, kept| is_expired(kept.last_use)).await;
        }
    }
}

/// The bytes of one segment that have arrived so far.
pub(crate) struct Download {
    info: SegmentInfo,
    bytes: Vec<u8>,
    file: Option<tokio::fs::File>,
    /// Some of the bytes were read from the disk, where they may have been damaged.
    has_old_bytes: bool,
}

impl Download {
    pub(crate) fn in_memory(info: SegmentInfo) -> Self {
        Self { info, bytes: Vec::new(), file: None, has_old_bytes: false }
    }

    pub(crate) fn size(&self) -> u64 {
        self.info.bytes
    }

    pub(crate) fn received(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.received() >= self.size()
    }

    pub(crate) async fn append(&mut self, piece: &[u8]) {
        self.bytes.extend_from_slice(piece);
        // A write that fails or is cancelled leaves the file short, so no later piece may be added to it.
        let Some(mut file) = self.file.take() else { return };
        if file.write_all(piece).await.is_ok() {
            self.file = Some(file);
        }
    }

    /// Checks the segment against its hash. If the disk may be to blame for a failure, the download is set back to its
    /// start, and the fault says to try again.
    pub(crate) async fn finish(&mut self) -> Result<Segment> {
        let info = self.info;
        let bytes = std::mem::take(&mut self.bytes);
        match blocking(move || Segment::verified(info, bytes.into())).await {
            Err(fault) if fault.code == Code::Corrupt && self.has_old_bytes => {
                self.has_old_bytes = false;
                if let Some(file) = self.file.take() {
                    drop(file.set_len(0).await);
                }
                Err(fault!(Interrupted, "the kept start of segment {} is damaged", info.index))
            }
            segment => segment,
        }
    }
}
