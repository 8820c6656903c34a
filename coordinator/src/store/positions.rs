//! Stores positions and the streams of loads. They change, with the backlog, in the same transaction as the run that
//! moves them. A stream is one load on one agent, whose batches are numbered.
//!
//! A *position* is how far a step has read. The *backlog* is the batches that were read and still wait for a load. In
//! the table `streams`, the column `step` holds a stream's name.

use rowferry_core::{AgentName, Result, RunId, random_hex};
use serde::Deserialize;

use super::connection::Store;
use super::database::{storage_fault, to_json};
use crate::run::{BacklogBatch, BacklogKey, Batch, RunOutline, StateChange, StoredPosition};

/// How far one load on one agent has come. The fields are in the order of the columns.
#[derive(Deserialize)]
pub(crate) struct LoadStream {
    /// The name is `load`, or `load/agent` for a load on a pattern of agents.
    pub name: String,
    /// The last batch that is known to be in `target`. It is 0 if there is none, and `None` after a reset.
    pub committed: Option<u64>,
    pub target: Option<String>,
}

impl LoadStream {
    pub(crate) fn belongs_to(&self, load: &str) -> bool {
        self.name.split('/').next() == Some(load)
    }

    /// Whether the load has committed a batch since its last reset.
    pub(crate) fn has_committed(&self) -> bool {
        self.committed.is_some_and(|batch| batch > 0)
    }
}

/// What `reset` changes, in one transaction.
#[derive(Default)]
pub(crate) struct ResetChanges {
    /// The positions to remove.
    pub forget: Vec<StoredPosition>,
    /// The positions to add or replace.
    pub set: Vec<StoredPosition>,
    /// The positions that a later agent of the same name starts with.
    pub leave_to_successor: Vec<StoredPosition>,
    /// The batches to take out of the backlog.
    pub drop: Vec<BacklogBatch>,
    /// The batches that lose some of their rows, as they are afterwards.
    pub trim: Vec<BacklogBatch>,
    /// The streams whose next batch builds on no earlier one.
    pub restart: Vec<String>,
}

impl Store {
    pub(crate) fn save_position(&self, job: &str, stored: &StoredPosition) -> Result<()> {
        const SAVE: &str = "INSERT INTO positions VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (job, step, agent) DO UPDATE SET marks_run = ?4, record = ?5";
        let run_with_hashes = stored.position.marks.as_ref().map(|lease| &lease.run);
        self.write(SAVE, (job, &stored.step, &stored.agent, run_with_hashes, to_json(stored)?))
    }

    /// Makes one change within the caller's transaction. Returns the runs whose work tables may no longer be needed.
    pub(super) fn apply_change(&self, job: &str, change: &StateChange) -> Result<Vec<RunId>> {
        const MARKS: &str = "SELECT marks_run FROM positions WHERE job = ?1 AND step = ?2 AND agent = ?3 AND marks_run IS NOT NULL";
        const LOADED: &str = "UPDATE streams SET committed = ?3, target = ?4 WHERE job = ?1 AND step = ?2";
        let mut unused = Vec::new();
        match change {
            StateChange::Move(stored) => {
                unused = self.all(MARKS, (job, &stored.step, &stored.agent))?;
                self.save_position(job, stored)?;
            }
            StateChange::Stop { step, agent, table, cause } => {
                // Without a position there is nothing that a later run could wrongly continue from.
                if let Some(mut stored) = self.position(job, step, agent)? {
                    stored
                        .position
                        .for_table_mut(table.as_deref())
                        .stopped
                        .get_or_insert_with(|| cause.clone());
                    self.save_position(job, &stored)?;
                }
            }
            StateChange::Queue(waiting) => {
                self.add_to_backlog(job, waiting)?;
                self.use_batch_number(job, &waiting.stream(), waiting.batch.number)?;
            }
            StateChange::Doubt { stream, batch, entries } => {
                self.set_doubt(job, stream, entries, Some(batch))?;
                self.use_batch_number(job, stream, batch.number)?;
            }
            StateChange::NoDoubt { stream, entries } => self.set_doubt(job, stream, entries, None)?,
            StateChange::Loaded { stream, batch, target, entries } => {
                for entry in entries {
                    unused
                        .extend(self.take_from_backlog(job, stream, entry)?.map(|waiting| waiting.batch.run));
                }
                self.write(LOADED, (job, stream, batch, target))?;
                self.use_batch_number(job, stream, *batch)?;
            }
        }
        Ok(unused)
    }

    /// Records that some entries of the backlog may have been committed as `sent_as`, or with `None` that they were not.
    fn set_doubt(
        &self,
        job: &str,
        stream: &str,
        entries: &[BacklogKey],
        sent_as: Option<&Batch>,
    ) -> Result<()> {
        for entry in entries {
            if let Some(waiting) = self.take_from_backlog(job, stream, entry)? {
                let in_doubt = sent_as.is_some();
                self.add_to_backlog(job, &BacklogBatch { in_doubt, sent_as: sent_as.cloned(), ..waiting })?;
            }
        }
        Ok(())
    }

    /// Gives the batch with a stream's next number. That number stays free until the batch is queued, is committed or
    /// is in doubt. So failures cannot carry a coordinator that was restored from a backup past the number in the
    /// target's ledger, which would hide that it brings the same rows again.
    pub(crate) fn next_batch(&self, job: &str, stream: &str, run: &RunId) -> Result<Batch> {
        const ADD: &str =
            "INSERT INTO streams VALUES (?1, ?2, ?3, 0, 0, NULL) ON CONFLICT (job, step) DO NOTHING";
        const NEXT: &str = "SELECT generation, batch + 1 FROM streams WHERE job = ?1 AND step = ?2";
        self.write(ADD, (job, stream, random_hex::<16>()))?;
        let (generation, number) =
            self.one(NEXT, (job, stream))?.ok_or_else(|| storage_fault("it gave no batch number"))?;
        Ok(Batch { run: run.clone(), generation, number })
    }

    pub(super) fn use_batch_number(&self, job: &str, stream: &str, number: u64) -> Result<()> {
        const USE: &str = "UPDATE streams SET batch = ?3 WHERE job = ?1 AND step = ?2 AND batch < ?3";
        self.write(USE, (job, stream, number))
    }

    /// Gives a job's positions, by step and agent.
    pub(crate) fn positions(&self, job: &str) -> Result<Vec<StoredPosition>> {
        self.records("SELECT record FROM positions WHERE job = ?1 ORDER BY step, agent", [job])
    }

    pub(crate) fn position(
        &self,
        job: &str,
        step: &str,
        agent: &AgentName,
    ) -> Result<Option<StoredPosition>> {
        const ONE: &str = "SELECT record FROM positions WHERE job = ?1 AND step = ?2 AND agent = ?3";
        Ok(self.records(ONE, (job, step, agent))?.pop())
    }

    pub(crate) fn streams(&self, job: &str) -> Result<Vec<LoadStream>> {
        self.all("SELECT step, committed, target FROM streams WHERE job = ?1", [job])
    }

    /// The last batch that a stream is known to have committed to `target`, or `None` if nothing is expected there.
    pub(crate) fn committed(&self, job: &str, stream: &str, target: &str) -> Result<Option<u64>> {
        const LAST: &str =
            "SELECT committed FROM streams WHERE job = ?1 AND step = ?2 AND coalesce(target, ?3) = ?3";
        Ok(self.one(LAST, (job, stream, target))?.flatten())
    }

    /// The target to which a stream has last committed. A reset keeps it, as it keeps the target's rows.
    pub(crate) fn loaded_target(&self, job: &str, stream: &str) -> Result<Option<String>> {
        Ok(self.one("SELECT target FROM streams WHERE job = ?1 AND step = ?2", (job, stream))?.flatten())
    }

    /// Whether a position still needs the boundary hashes that this run has written, by which a cursor recognises the
    /// rows that it has read.
    pub(crate) fn has_boundary_hashes_from(&self, run: &RunId) -> Result<bool> {
        self.exists("SELECT 1 FROM positions WHERE marks_run = ?1 LIMIT 1", [run])
    }

    /// Makes the changes of a reset. `superseded` is the job's last run, marked as one that cannot be retried.
    pub(crate) fn reset(
        &mut self,
        job: &str,
        changes: &ResetChanges,
        superseded: Option<&RunOutline>,
    ) -> Result<()> {
        const FORGET: &str = "DELETE FROM positions WHERE job = ?1 AND step = ?2 AND agent = ?3";
        const LEAVE: &str = "INSERT INTO successor_positions VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
        const RESTART: &str = "INSERT INTO streams (job, step, generation, batch) VALUES (?1, ?2, ?3, 0)
            ON CONFLICT (job, step) DO UPDATE SET committed = NULL";
        // The two names are failpoints, at which tests can crash the process before and after the commit.
        self.commit(["reset.saving", "reset.saved"], || {
            for stored in &changes.forget {
                self.write(FORGET, (job, &stored.step, &stored.agent))?;
            }
            for stored in &changes.set {
                self.save_position(job, stored)?;
            }
            for stored in &changes.leave_to_successor {
                self.write(LEAVE, (&stored.agent, job, &stored.step, to_json(stored)?))?;
            }
            for waiting in &changes.drop {
                self.take_from_backlog(job, &waiting.stream(), &waiting.key())?;
            }
            for waiting in &changes.trim {
                self.take_from_backlog(job, &waiting.stream(), &waiting.key())?;
                self.add_to_backlog(job, waiting)?;
            }
            for stream in &changes.restart {
                self.write(RESTART, (job, stream, random_hex::<16>()))?;
            }
            if let Some(run) = superseded {
                self.update_outline(run)?;
            }
            Ok(())
        })
    }
}
