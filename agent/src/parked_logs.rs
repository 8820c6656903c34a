//! A continuous job watches its journal in one attempt, and reads each batch of changes in another. Between them, its
//! open change log is parked here, so that the next attempt need not connect again.
//!
//! An attempt *claims* its journal before it touches the log, and waits until the attempt before it has let go. So a
//! journal never has two readers on one agent. A *journal* is a transfer that reads changes from a database's log.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, watch};
use tokio::time::Instant;

use crate::open_log::OpenLog;

/// A log that nobody has come back for is closed after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// What one journal keeps between attempts.
pub(crate) struct Parked {
    pub log: Option<OpenLog>,
    /// When the journal last had something of its own.
    pub last_news: Instant,
}

struct Entry {
    parked: Arc<AsyncMutex<Parked>>,
    /// Signals each new claim.
    claims: watch::Sender<()>,
}

/// An attempt's sole right to a journal's log. Whatever is in `parked` when this is dropped stays for the next claim.
pub(crate) struct Claim {
    pub parked: OwnedMutexGuard<Parked>,
    /// Wakes when another attempt wants the journal.
    pub later_claims: watch::Receiver<()>,
    _entry: Arc<Entry>,
}

/// The parked logs, each by the name of its journal.
#[derive(Clone, Default)]
pub(crate) struct ParkedLogs(Arc<Mutex<HashMap<String, Arc<Entry>>>>);

impl ParkedLogs {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the attempt that has the journal, if any, that another one wants it, and waits for it.
    pub(crate) async fn claim(&self, name: &str) -> Claim {
        let entry = self.entry(name);
        entry.claims.send_replace(());
        let later_claims = entry.claims.subscribe();
        let parked = Arc::clone(&entry.parked).lock_owned().await;
        Claim { parked, later_claims, _entry: entry }
    }

    /// Closes the logs that no attempt has claimed.
    pub(crate) fn close_all(&self) {
        for entry in self.lock().values() {
            if let Ok(mut parked) = entry.parked.try_lock() {
                parked.log = None;
            }
        }
    }

    fn entry(&self, name: &str) -> Arc<Entry> {
        let mut entries = self.lock();
        let entry = entries.entry(name.into()).or_insert_with(|| {
            let parked = Arc::new(AsyncMutex::new(Parked { log: None, last_news: Instant::now() }));
            let entry = Arc::new(Entry { parked, claims: watch::Sender::default() });
            tokio::spawn(self.clone().remove_when_unused(name.into(), Arc::clone(&entry)));
            entry
        });
        Arc::clone(entry)
    }

    /// Removes the entry, which closes its log, once nobody has had a claim on it for [`LONGEST_WAIT`].
    async fn remove_when_unused(self, name: String, entry: Arc<Entry>) {
        let mut claims = entry.claims.subscribe();
        loop {
            claims.mark_unchanged();
            // The lock is fair, so this waits for the end of all claims so far.
            drop(entry.parked.lock().await);
            if tokio::time::timeout(LONGEST_WAIT, claims.changed()).await.is_ok() {
                continue;
            }
            let mut entries = self.lock();
            // One reference is this task's and one is the map's. Any other belongs to a claim.
            if Arc::strong_count(&entry) == 2 {
                entries.remove(&name);
                return;
            }
        }
    }
}
