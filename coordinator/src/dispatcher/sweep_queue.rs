//! The runs whose work tables may no longer be needed. The sweep that follows a run looks only at these, so its cost
//! does not grow with the history.

use std::collections::BTreeSet;
use std::sync::Arc;

use rowferry_core::RunId;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct SweepQueue {
    runs: BTreeSet<RunId>,
    /// The ad-hoc runs that have ended, such as previews. They were never stored.
    ended_ad_hoc: BTreeSet<RunId>,
    /// Any run may be concerned, as after a reset.
    wants_all: bool,
    pub(super) requests: Arc<Notify>,
}

/// What a sweep is to look at.
pub(crate) struct SweepRequest {
    pub runs: BTreeSet<RunId>,
    pub ended_ad_hoc: BTreeSet<RunId>,
    pub wants_all: bool,
}

impl SweepQueue {
    /// Lists runs for the next sweep.
    pub(super) fn add(&mut self, runs: impl IntoIterator<Item = RunId>) {
        self.runs.extend(runs);
    }

    /// Asks for a sweep, because this run has ended.
    pub(super) fn request(&mut self, run: RunId) {
        self.runs.insert(run);
        self.requests.notify_one();
    }

    pub(super) fn request_ad_hoc(&mut self, run: RunId) {
        self.ended_ad_hoc.insert(run.clone());
        self.request(run);
    }

    pub(super) fn request_all(&mut self) {
        self.wants_all = true;
        self.requests.notify_one();
    }

    pub(crate) fn take(&mut self) -> SweepRequest {
        SweepRequest {
            runs: std::mem::take(&mut self.runs),
            ended_ad_hoc: std::mem::take(&mut self.ended_ad_hoc),
            wants_all: std::mem::take(&mut self.wants_all),
        }
    }
}
