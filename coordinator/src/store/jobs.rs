//! Stores jobs as text in all their versions, where their schedules stand, and the schemas that they can name.

use std::collections::BTreeSet;

use rowferry_core::Result;
use rowferry_job::Definition;
use rowferry_proto::v1;

use super::connection::Store;
use super::database::{from_json, to_json};
use crate::run::RunOutline;
use crate::time::Timestamp;

/// Where a job's schedule stands.
#[derive(Debug, PartialEq)]
pub(crate) struct StoredSchedule {
    pub is_paused: bool,
    /// When the job is next to start. A continuous or paused job has no such time.
    pub due: Option<Timestamp>,
}

impl Store {
    /// Stores a job unless its newest version is the same. Returns that version, and whether this call has made it.
    pub(crate) fn save_job(
        &mut self,
        name: &str,
        project: &str,
        job: &Definition,
        now: Timestamp,
    ) -> Result<(u32, bool)> {
        let version = match self.job(name, None)? {
            Some((version, stored)) if stored.text == job.text && stored.attachments == job.attachments => {
                return Ok((version, false));
            }
            newest => newest.map_or(1, |(version, _)| version + 1),
        };
        let row = (name, version, project, &job.text, to_json(&job.attachments)?, now);
        self.write("INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6)", row)?;
        Ok((version, true))
    }

    /// Gives one version of a job, or with `None` its newest, together with its number.
    pub(crate) fn job(&self, name: &str, version: Option<u32>) -> Result<Option<(u32, Definition)>> {
        const JOB: &str = "SELECT version, source, attachments FROM jobs
            WHERE name = ?1 AND version = coalesce(?2, version) ORDER BY version DESC LIMIT 1";
        let Some((version, text, attachments)) = self.one::<(_, _, String)>(JOB, (name, version))? else {
            return Ok(None);
        };
        Ok(Some((
            version,
            Definition { file_name: name.into(), text, attachments: from_json(&attachments)? },
        )))
    }

    /// Lists a job's versions, newest first.
    pub(crate) fn versions(&self, job: &str) -> Result<Vec<v1::JobVersion>> {
        let rows: Vec<(u32, Timestamp)> =
            self.all("SELECT version, applied_at FROM jobs WHERE name = ?1 ORDER BY version DESC", [job])?;
        Ok(rows
            .into_iter()
            .map(|(version, at)| v1::JobVersion { version, applied_at: Some(at.into()) })
            .collect())
    }

    /// When the job's first version was stored.
    pub(crate) fn first_applied(&self, job: &str) -> Result<Option<Timestamp>> {
        self.one("SELECT applied_at FROM jobs WHERE name = ?1 AND version = 1", [job])
    }

    pub(crate) fn job_names(&self) -> Result<Vec<String>> {
        self.all("SELECT DISTINCT name FROM jobs ORDER BY name", ())
    }

    /// The project of a job's newest version, or `None` if there is no such job.
    pub(crate) fn project(&self, job: &str) -> Result<Option<String>> {
        self.one("SELECT project FROM jobs WHERE name = ?1 ORDER BY version DESC LIMIT 1", [job])
    }

    pub(crate) fn put_schema(&mut self, v1::Schema { project, name, source }: &v1::Schema) -> Result<()> {
        const PUT: &str =
            "INSERT INTO schemas VALUES (?1, ?2, ?3) ON CONFLICT (project, name) DO UPDATE SET source = ?3";
        self.write(PUT, [project, name, source])
    }

    pub(crate) fn schemas(&self) -> Result<Vec<v1::Schema>> {
        let rows =
            self.all("SELECT project, name, source FROM schemas ORDER BY project || '/' || name", ())?;
        Ok(rows.into_iter().map(|(project, name, source)| v1::Schema { project, name, source }).collect())
    }

    /// Returns false if there is no such schema.
    pub(crate) fn delete_schema(&mut self, project: &str, name: &str) -> Result<bool> {
        Ok(self.change("DELETE FROM schemas WHERE project = ?1 AND name = ?2", [project, name])? > 0)
    }

    /// Gives where a job's schedule stands. A job without a stored row is not paused, and has no due time.
    pub(crate) fn schedule(&self, job: &str) -> Result<StoredSchedule> {
        let (paused, due): (u8, _) =
            self.one("SELECT paused, due FROM schedules WHERE job = ?1", [job])?.unwrap_or_default();
        Ok(StoredSchedule { is_paused: paused == 1, due })
    }

    /// The jobs that have a schedule, and are not paused.
    pub(crate) fn scheduled(&self) -> Result<BTreeSet<String>> {
        Ok(self.all::<String>("SELECT job FROM schedules WHERE paused = 0", ())?.into_iter().collect())
    }

    /// Forgets a job's schedule. A paused job stays paused, in case a later version has a schedule again.
    pub(crate) fn unschedule(&mut self, job: &str) -> Result<()> {
        self.write("DELETE FROM schedules WHERE job = ?1 AND paused = 0", [job])
    }

    pub(crate) fn save_schedule(&mut self, job: &str, paused: bool, due: Option<Timestamp>) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO schedules VALUES (?1, ?2, ?3) ON CONFLICT (job) DO UPDATE SET paused = ?2, due = ?3";
        self.write(SAVE, (job, paused, due))
    }

    /// Deletes all of a job but its runs. `superseded` is its last run, marked as one that cannot be retried.
    pub(crate) fn delete_job(&mut self, job: &str, superseded: Option<&RunOutline>) -> Result<()> {
        // The two names are failpoints, at which tests can crash the process before and after the commit.
        self.commit(["job.deleting", "job.deleted"], || {
            self.write("DELETE FROM jobs WHERE name = ?1", [job])?;
            for table in
                ["schedules", "outcomes", "streams", "positions", "successor_positions", "backlog", "sites"]
            {
                self.write(&format!("DELETE FROM {table} WHERE job = ?1"), [job])?;
            }
            if let Some(run) = superseded {
                self.update_outline(run)?;
            }
            Ok(())
        })
    }
}
