//! Keeps a continuous diff from reading its source all the time. A diff can find a change only by reading every row, so
//! a pause follows each read, whether a watch or a run has made it.
//!
//! Another transfer of the same site may start runs much more often. During its pause, a diff sends an empty batch in
//! those, and does not touch its source.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use rowferry_core::Position;
use rowferry_job::Transfer;
use tokio::time::Instant;

/// A pause is this many times as long as the read before it, so an idle diff reads for a tenth of the time at most.
const PAUSE_FACTOR: u32 = 9;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A watch may always read for this long.
const SHORTEST_READ_LIMIT: Duration = Duration::from_mins(1);

/// What a run has sent and left, from which an empty batch can be made.
pub(super) struct LastRun {
    pub transfer: Transfer,
    pub position: Position,
    pub tables: Vec<SentTable>,
}

pub(super) struct SentTable {
    pub name: Option<String>,
    pub schema: SchemaRef,
    pub key: Vec<String>,
}

struct Pause {
    end: Instant,
    read_time: Duration,
    /// This is `None` once a watch has found news, which the next run must read.
    last_run: Option<Arc<LastRun>>,
}

/// The pause of each continuous diff, by its `JOB/STEP`.
#[derive(Default)]
pub(crate) struct DiffPauses(Mutex<HashMap<String, Pause>>);

impl Pause {
    /// The shorter of the last two reads counts, since one may have waited long for a lock.
    fn after(earlier: Option<&Self>, read_time: Duration, last_run: Option<Arc<LastRun>>) -> Self {
        let usual_time = earlier.map_or(read_time, |earlier| earlier.read_time.min(read_time));
        Self { end: Instant::now() + SHORTEST_PAUSE.max(usual_time * PAUSE_FACTOR), read_time, last_run }
    }
}

impl DiffPauses {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Pause>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// When the diff may next read its source.
    pub(super) fn end(&self, name: &str) -> Instant {
        self.lock().get(name).map_or_else(Instant::now, |pause| pause.end)
    }

    /// How long a watch may read before it leaves the source to a run, which has the step's `timeout`.
    pub(super) fn read_limit(&self, name: &str) -> Duration {
        SHORTEST_READ_LIMIT + self.lock().get(name).map_or(Duration::ZERO, |pause| 3 * pause.read_time)
    }

    pub(super) fn note_run(&self, name: &str, read_time: Duration, run: LastRun) {
        let mut pauses = self.lock();
        let pause = Pause::after(pauses.get(name), read_time, Some(Arc::new(run)));
        pauses.insert(name.into(), pause);
    }

    pub(super) fn note_watch(&self, name: &str, read_time: Duration, has_news: bool) {
        let mut pauses = self.lock();
        let earlier = pauses.get(name);
        let last_run = earlier.and_then(|pause| pause.last_run.clone()).filter(|_| !has_news);
        let pause = Pause::after(earlier, read_time, last_run);
        pauses.insert(name.into(), pause);
    }

    /// Returns the last run if the diff still pauses, and has neither news nor another definition or position.
    pub(super) fn while_paused(
        &self,
        name: &str,
        transfer: &Transfer,
        position: &Position,
    ) -> Option<Arc<LastRun>> {
        let pauses = self.lock();
        let pause = pauses.get(name)?;
        let run = pause.last_run.clone()?;
        let is_same = run.transfer == *transfer && run.position == *position;
        (is_same && Instant::now() < pause.end).then_some(run)
    }
}
