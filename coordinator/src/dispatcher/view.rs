//! A read-only view of the dispatcher, for the functions that check or describe something and change nothing.

use rowferry_core::{Result, RunId, fault};
use rowferry_proto::v1;

use super::active::ActiveRuns;
use super::catalog::{Catalog, JobVersion};
use crate::receipt;
use crate::run::{Run, RunOutline};
use crate::settings::Settings;
use crate::store::Store;
use crate::time::Timestamp;

#[derive(Clone, Copy)]
pub(crate) struct StateView<'a> {
    pub store: &'a Store,
    pub catalog: &'a Catalog,
    pub active: &'a ActiveRuns,
    pub settings: &'a Settings,
}

impl StateView<'_> {
    pub(crate) fn now(self) -> Timestamp {
        self.settings.clock.now()
    }

    /// Gives a run without its tasks.
    pub(crate) fn outline(self, id: &RunId) -> Result<RunOutline> {
        if let Some(active) = self.active.get(id) {
            return Ok(active.run().outline.clone());
        }
        let missing = || fault!(NotFound, "there is no run {id}").with_hint("see `rowferry runs list`");
        self.store.outline(id)?.ok_or_else(missing)
    }

    /// Gives a run by its id. An active one comes from memory, since its progress is not stored.
    pub(crate) fn run(self, id: &RunId) -> Result<Run> {
        match self.active.get(id) {
            Some(active) => Ok(active.run().clone()),
            None => self.store.with_tasks(self.outline(id)?),
        }
    }

    /// Gives a run as clients see it, with the status and counts of each step.
    pub(crate) fn receipt(self, id: &RunId) -> Result<v1::Run> {
        Ok(match self.active.get(id) {
            Some(active) => receipt::with_steps(active.run(), self.now()),
            None => receipt::with_steps(&self.run(id)?, self.now()),
        })
    }

    /// Gives a run as lists show it, without its steps.
    pub(crate) fn listed(self, outline: &RunOutline) -> v1::Run {
        match self.active.get(&outline.id) {
            Some(active) => receipt::of_run(active.run(), self.now()),
            None => receipt::of_outline(outline, self.now()),
        }
    }

    /// Gives the newest version of a stored job.
    pub(super) fn newest_job(self, name: &str) -> Result<JobVersion> {
        self.catalog.stored(self.store, name, None)
    }

    /// Gives the version of its job that a run has started with.
    pub(super) fn job_of_run(self, run: &RunOutline) -> Result<JobVersion> {
        self.catalog.stored(self.store, &run.job, Some(run.job_version))
    }
}
