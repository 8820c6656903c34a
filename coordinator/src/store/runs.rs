//! Stores runs, and gives their loads batch numbers. A run has a row with its outline, and one for each task.
//!
//! A fleeting run is a continuous run that has succeeded, wholly or in part, without rejected rows. There are so many
//! that only a job's last thousand are kept.
//!
//! A *stream* is one load on one agent, whose batches are numbered. The *backlog* is the batches that still wait for a
//! load. A cursor's position names, in `marks_run`, the run that has stored its hashes of rows.

use rowferry_core::{Result, RunId};
use rowferry_job::StepKind;

use super::connection::Store;
use super::database::{from_json, to_json, to_parameters};
use super::health::HealthUpdate;
use super::sites::SiteUpdate;
use crate::run::{Duty, Run, RunOutline, RunState, StateChange};
use crate::time::Timestamp;

/// The condition that no position and no backlog needs a run's work tables.
const IS_UNUSED: &str = "NOT EXISTS (SELECT 1 FROM positions WHERE marks_run = runs.id) \
    AND NOT EXISTS (SELECT 1 FROM backlog WHERE run = runs.id)";

/// All that one event of a run writes.
#[derive(Default)]
pub(crate) struct RunUpdate<'a> {
    pub has_new_outline: bool,
    /// The indexes of the tasks that are new or have changed.
    pub tasks: Vec<usize>,
    pub changes: &'a [StateChange],
    pub health: Option<HealthUpdate>,
    pub sites: &'a [SiteUpdate],
}

impl Store {
    /// Writes a run's outline, within the caller's transaction if there is one.
    pub(crate) fn update_outline(&self, run: &RunOutline) -> Result<()> {
        const UPDATE: &str = "UPDATE runs SET active = ?2, fleeting = ?3, ended_at = ?4, in_doubt = ?5, record = ?6 WHERE id = ?1";
        let is_active = run.state == RunState::Running;
        let is_in_doubt = !is_active && run.totals.is_in_doubt;
        // A run with rejected rows, or with a load that may have committed, gets no `ended_at`, so that it never
        // expires.
        let may_expire = !is_in_doubt && run.totals.rejected == 0;
        let ended_at = if may_expire { run.ended } else { None };
        let is_fleeting =
            may_expire && run.continuous && matches!(run.state, RunState::Succeeded | RunState::Partial);
        self.write(UPDATE, (&run.id, is_active, is_fleeting, ended_at, is_in_doubt, to_json(run)?))
    }

    pub(super) fn save_tasks(&self, run: &Run, indexes: impl IntoIterator<Item = usize>) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO tasks VALUES (?1, ?2, ?3) ON CONFLICT (run, task) DO UPDATE SET record = ?3";
        for index in indexes {
            self.write(SAVE, (&run.outline.id, index, to_json(&run.tasks[index])?))?;
        }
        Ok(())
    }

    /// Stores a new run under its idempotency key, and gives each of its loads the next batch of its stream.
    pub(crate) fn add_run(&mut self, run: &mut Run, key: Option<&str>) -> Result<()> {
        // Only the last few are looked at, since a dark site's backlog can keep any number. `forget_before` finds the rest.
        const HAS_JUST_BECOME_OLD: &str =
            "sequence IN (SELECT sequence FROM runs WHERE job = ?1 AND fleeting = 1
            ORDER BY sequence DESC LIMIT 10 OFFSET 1000)";
        const ADD: &str =
            "INSERT INTO runs (id, job, project, start_key, active, record) VALUES (?1, ?2, ?3, ?4, 1, ?5)";
        let RunOutline { id, job, project, .. } = &run.outline.clone();
        // The two names are failpoints, at which tests can crash the process before and after the commit.
        self.commit(["run.adding", "run.added"], || {
            self.remove_runs(HAS_JUST_BECOME_OLD, job)?;
            for task in
                run.tasks.iter_mut().filter(|task| task.kind == StepKind::Load && task.duty == Duty::Step)
            {
                // Even a site that is left out gets a batch of new rows, for its backlog, unless there are none.
                let may_get_nothing = task.is_optional() && !task.moves_with.is_empty();
                if task.is_excluded && !may_get_nothing {
                    continue;
                }
                let batch = self.next_batch(job, &task.stream(), id)?;
                if !may_get_nothing {
                    self.use_batch_number(job, &task.stream(), batch.number)?;
                }
                task.batch = Some(batch);
            }
            self.write(ADD, (id, job, project, key, to_json(&run.outline)?))?;
            self.save_tasks(run, 0..run.tasks.len())
        })
    }

    /// Stores a run's new state with all that follows from it, so that no crash can separate them. Returns the runs
    /// whose work tables may no longer be needed.
    pub(crate) fn save_run(&mut self, run: &Run, update: &RunUpdate<'_>) -> Result<Vec<RunId>> {
        let job = &run.outline.job;
        // The two names are failpoints, as in `add_run`.
        self.commit(["state.saving", "state.saved"], || {
            if update.has_new_outline {
                self.update_outline(&run.outline)?;
            }
            self.save_tasks(run, update.tasks.iter().copied())?;
            let mut unused = Vec::new();
            for change in update.changes {
                unused.extend(self.apply_change(job, change)?);
            }
            self.write_sites(job, update.sites)?;
            if let Some(health) = &update.health {
                self.write_health(health)?;
            }
            Ok(unused)
        })
    }

    pub(crate) fn outline(&self, id: &RunId) -> Result<Option<RunOutline>> {
        Ok(self.records("SELECT record FROM runs WHERE id = ?1", [id])?.pop())
    }

    pub(crate) fn has_run(&self, id: &RunId) -> Result<bool> {
        self.exists("SELECT 1 FROM runs WHERE id = ?1", [id])
    }

    /// Reads the tasks of a run.
    pub(crate) fn with_tasks(&self, outline: RunOutline) -> Result<Run> {
        let tasks = self.records("SELECT record FROM tasks WHERE run = ?1 ORDER BY task", [&outline.id])?;
        Ok(Run { outline, tasks })
    }

    /// Finds the run that was started with this idempotency key.
    pub(crate) fn run_with_key(&self, job: &str, key: &str) -> Result<Option<RunOutline>> {
        Ok(self.records("SELECT record FROM runs WHERE job = ?1 AND start_key = ?2", [job, key])?.pop())
    }

    /// Removes the runs that meet a condition with one parameter, unless their work tables are still needed.
    fn remove_runs(&self, condition: &str, parameter: impl serde::Serialize) -> Result<()> {
        let remove = format!("DELETE FROM runs WHERE {condition} AND {IS_UNUSED} RETURNING id");
        for id in self.all::<RunId>(&remove, [parameter])? {
            self.write("DELETE FROM tasks WHERE run = ?1", [id])?;
        }
        Ok(())
    }

    /// Removes the runs that ended and the invites that expired before `time`. A job's last run always stays. It also
    /// removes the fleeting runs that were still needed when they became old.
    pub(crate) fn forget_before(&mut self, time: Timestamp) -> Result<()> {
        const HAS_LATER: &str =
            "EXISTS (SELECT 1 FROM runs later WHERE later.job = runs.job AND later.sequence > runs.sequence)";
        const IS_OLD: &str = "job = ?1 AND fleeting = 1 AND sequence <= (SELECT sequence FROM runs
            WHERE job = ?1 AND fleeting = 1 ORDER BY sequence DESC LIMIT 1 OFFSET 1000)";
        self.transaction(|| {
            for job in self.job_names()? {
                self.remove_runs(IS_OLD, job)?;
            }
            self.remove_runs(&format!("ended_at < ?1 AND {HAS_LATER}"), time)
        })?;
        self.write("DELETE FROM invites WHERE expires_at < ?1", [time])
    }

    pub(crate) fn active_runs(&self) -> Result<Vec<RunOutline>> {
        self.records("SELECT record FROM runs WHERE active = 1", ())
    }

    /// Finds an active run of the job, also one that this process has not taken up.
    pub(crate) fn active_run(&self, job: &str) -> Result<Option<RunOutline>> {
        Ok(self.records("SELECT record FROM runs WHERE job = ?1 AND active = 1 LIMIT 1", [job])?.pop())
    }

    /// Finds a run of the job that has ended with a load that may have committed.
    pub(crate) fn run_in_doubt(&self, job: &str) -> Result<Option<RunOutline>> {
        Ok(self.records("SELECT record FROM runs WHERE job = ?1 AND in_doubt = 1 LIMIT 1", [job])?.pop())
    }

    pub(crate) fn latest_run(&self, job: &str) -> Result<Option<RunOutline>> {
        // This asks for one run, of any project and with any sequence number.
        Ok(self.runs(Some(job), &[], i64::MAX, 1)?.pop().map(|(_, run)| run))
    }

    /// Gives the runs whose sequence numbers are below `before`, newest first and each with its number. Empty
    /// `projects` mean all projects.
    pub(crate) fn runs(
        &self,
        job: Option<&str>,
        projects: &[String],
        before: i64,
        limit: u32,
    ) -> Result<Vec<(i64, RunOutline)>> {
        // The first parameter must occur in either case, and PostgreSQL must be able to tell its type.
        let mut conditions =
            String::from(if job.is_some() { "job = ?1" } else { "CAST(?1 AS TEXT) IS NULL" });
        conditions += " AND sequence < ?2";
        if !projects.is_empty() {
            let placeholders: Vec<_> = (0..projects.len()).map(|index| format!("?{}", index + 4)).collect();
            conditions += &format!(" AND project IN ({})", placeholders.join(", "));
        }
        let sql =
            format!("SELECT sequence, record FROM runs WHERE {conditions} ORDER BY sequence DESC LIMIT ?3");
        let parameters = [to_parameters((job, before, limit))?, to_parameters(projects)?].concat();
        let rows: Vec<(i64, String)> = self.all(&sql, parameters)?;
        rows.into_iter().map(|(sequence, record)| Ok((sequence, from_json(&record)?))).collect()
    }
}
