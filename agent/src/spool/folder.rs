//! The spool's folder in the agent's data folder. The spool is where
//! a remote agent's *segments*, which are Parquet files of rows, wait until the coordinator has them.

use std::path::{Path, PathBuf};

use futures::FutureExt;
use rowferry_core::{Lease, Result, random_hex};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::disk::spool_fault;
use super::inbox::Inbox;
use super::outcome::Outcome;
use super::room::Room;

/// The folder of the [`Inbox`].
const INBOX: &str = "_inbox";
/// The name of a folder that is being removed starts with this.
const DISCARDED: &str = "_discarded-";

#[derive(Clone)]
pub(crate) struct Spool {
    folder: PathBuf,
    room: Room,
    pub inbox: Inbox,
}

impl Spool {
    /// Opens a spool of up to `limit` bytes. It also returns the attempts of an earlier process that had spooled all
    /// their rows, and removes the folders of all others.
    pub(crate) fn open(folder: PathBuf, limit: u64) -> Result<(Self, Vec<(Lease, Outcome)>)> {
        std::fs::create_dir_all(&folder).map_err(spool_fault)?;
        let mut complete = Vec::new();
        for entry in folder.read_dir().map_err(spool_fault)? {
            let entry = entry.map_err(spool_fault)?;
            if entry.file_name().to_string_lossy().starts_with(DISCARDED) {
                std::fs::remove_dir_all(entry.path()).map_err(spool_fault)?;
                continue;
            }
            let Ok(lease) = entry.file_name().to_string_lossy().parse() else { continue };
            match Outcome::read(&entry.path())? {
                Some(outcome) => complete.push((lease, outcome)),
                None => std::fs::remove_dir_all(entry.path()).map_err(spool_fault)?,
            }
        }
        let room = Room::new(limit);
        let inbox = Inbox::open(folder.join(INBOX), room.clone())?;
        Ok((Self { folder, room, inbox }, complete))
    }

    pub(super) fn folder_for(&self, lease: &Lease) -> PathBuf {
        self.folder.join(lease.to_string())
    }

    /// Waits for room for a segment, which downloads must give up if need be. Dropping the result frees that room.
    pub(super) async fn reserve(&self, bytes: u64) -> Result<OwnedSemaphorePermit> {
        // The request takes its place in the queue first, so that no new download can take the room that is freed.
        let mut request = std::pin::pin!(tokio::task::unconstrained(self.room.reserve(bytes)));
        loop {
            if let Some(room) = request.as_mut().now_or_never() {
                return room;
            }
            if !self.inbox.give_way().await {
                return request.await;
            }
        }
    }

    /// Takes room for a segment if there is some now.
    pub(super) fn try_reserve(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.room.try_reserve(bytes)
    }
}

/// Removes an attempt's folder. Its name is free at once, and its files are removed off the runtime. Whatever is left
/// of them is removed at the agent's next start.
pub(super) fn discard(folder: &Path) {
    let aside = folder.with_file_name(format!("{DISCARDED}{}", random_hex::<8>()));
    match Handle::try_current() {
        Ok(runtime) if std::fs::rename(folder, &aside).is_ok() => {
            drop(runtime.spawn_blocking(move || std::fs::remove_dir_all(aside)));
        }
        // A full disk may refuse the new name.
        _ => drop(std::fs::remove_dir_all(folder)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spool::room::UNIT;

    fn fill(folder: &Path) {
        std::fs::create_dir(folder).unwrap();
        std::fs::write(folder.join("0.parquet"), "rows").unwrap();
    }

    #[test]
    fn discarding_a_folder_spares_a_later_one_of_its_name() {
        let spool = tempfile::tempdir().unwrap();
        let folder = spool.path().join("run.0.1");
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        runtime.block_on(async {
            // The one thread for removals is busy until the later folder is there.
            let (go, gate) = tokio::sync::oneshot::channel::<()>();
            drop(tokio::task::spawn_blocking(move || gate.blocking_recv()));
            fill(&folder);
            discard(&folder);
            fill(&folder);
            go.send(()).unwrap();
            tokio::task::spawn_blocking(|| ()).await.unwrap();
        });
        assert_eq!(spool.path().read_dir().unwrap().count(), 1);
        assert!(folder.join("0.parquet").exists());
    }

    #[tokio::test]
    async fn a_download_outlasts_its_process_and_gives_way_to_rows_that_wait_to_be_sent() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Spool::open(folder.path().into(), 4 * UNIT).unwrap().0;
        let info = rowferry_worktable::SegmentInfo {
            index: 0,
            rows: 1,
            bytes: 3 * UNIT,
            decoded_bytes: 1,
            hash: [7; 32],
        };
        drop(open().inbox.download("run.0.1", info).await);
        let file = folder.path().join(INBOX).read_dir().unwrap().next().unwrap().unwrap().path();
        std::fs::write(&file, [1; 100]).unwrap();

        let spool = open();
        assert_eq!(spool.inbox.download("run.0.1", info).await.received(), 100);
        assert!(spool.try_reserve(2 * UNIT).is_none());
        let _room = spool.reserve(2 * UNIT).await.unwrap();
        assert!(!file.exists());
        // Without room, a download stays in memory.
        spool.inbox.download("run.0.1", info).await.append(b"rows").await;
        assert!(!file.exists());
    }

    #[test]
    fn a_removal_that_was_cut_off_is_finished_at_the_next_start() {
        let spool = tempfile::tempdir().unwrap();
        fill(&spool.path().join(format!("{DISCARDED}0")));
        assert!(Spool::open(spool.path().into(), UNIT).unwrap().1.is_empty());
        assert_eq!(spool.path().read_dir().unwrap().count(), 0);
    }
}
