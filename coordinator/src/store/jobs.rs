//! Jobs in all their versions, where their schedules stand, and the schemas that they can name.

use rowferry_job::Definition;
use rowferry_proto::v1;
use rowferry_types::Result;
use rusqlite::OptionalExtension;

use super::{Store, failed};
use crate::run::Run;
use crate::time::Timestamp;

impl Store {
    /// Returns the job's newest version, and whether this call made it.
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
        let row = (
            name,
            version,
            project,
            &job.text,
            serde_json::to_string(&job.attachments).map_err(failed)?,
            now.0,
        );
        self.0.execute("INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6)", row).map_err(failed)?;
        Ok((version, true))
    }

    /// One version of a job, or else its newest.
    pub(crate) fn job(&self, name: &str, version: Option<u32>) -> Result<Option<(u32, Definition)>> {
        const JOB: &str = "SELECT version, source, attachments FROM jobs WHERE name = ?1 AND version = coalesce(?2, version) ORDER BY version DESC";
        let found: Option<(u32, String, String)> =
            self.0.query_row(JOB, (name, version), |row| row.try_into()).optional().map_err(failed)?;
        let Some((version, text, attachments)) = found else { return Ok(None) };
        let attachments = serde_json::from_str(&attachments).map_err(failed)?;
        Ok(Some((version, Definition { file_name: name.into(), text, attachments })))
    }

    pub(crate) fn job_names(&self) -> Result<Vec<String>> {
        self.all("SELECT DISTINCT name FROM jobs ORDER BY name", (), |row| row.get(0))
    }

    pub(crate) fn project(&self, job: &str) -> Result<Option<String>> {
        Ok(self
            .all("SELECT project FROM jobs WHERE name = ?1 ORDER BY version DESC LIMIT 1", [job], |row| {
                row.get(0)
            })?
            .pop())
    }

    pub(crate) fn put_schema(&mut self, v1::Schema { project, name, source }: &v1::Schema) -> Result<()> {
        self.change("INSERT OR REPLACE INTO schemas VALUES (?1, ?2, ?3)", [project, name, source]).map(drop)
    }

    pub(crate) fn schemas(&self) -> Result<Vec<v1::Schema>> {
        self.all("SELECT project, name, source FROM schemas ORDER BY project || '/' || name", (), |row| {
            row.try_into().map(|(project, name, source)| v1::Schema { project, name, source })
        })
    }

    /// False if there is none.
    pub(crate) fn delete_schema(&mut self, project: &str, name: &str) -> Result<bool> {
        Ok(self.change("DELETE FROM schemas WHERE project = ?1 AND name = ?2", [project, name])? > 0)
    }

    /// Whether the job is paused, and when it is due.
    pub(crate) fn schedule(&self, job: &str) -> Result<(bool, Option<Timestamp>)> {
        let found =
            self.all("SELECT paused, due FROM schedules WHERE job = ?1", [job], |row| row.try_into())?.pop();
        Ok(found.map_or((false, None), |(paused, due): (bool, Option<i64>)| (paused, due.map(Timestamp))))
    }

    pub(crate) fn save_schedule(&mut self, job: &str, paused: bool, due: Option<Timestamp>) -> Result<()> {
        self.0
            .execute(
                "INSERT OR REPLACE INTO schedules VALUES (?1, ?2, ?3)",
                (job, paused, due.map(|due| due.0)),
            )
            .map(drop)
            .map_err(failed)
    }

    /// `latest` is its last run, marked as one that cannot be retried.
    pub(crate) fn delete_job(&mut self, job: &str, latest: Option<&Run>) -> Result<()> {
        let transaction = self.0.transaction().map_err(failed)?;
        for rows in [
            "jobs WHERE name",
            "schedules WHERE job",
            "outcomes WHERE job",
            "streams WHERE job",
            "positions WHERE job",
            "backlog WHERE job",
        ] {
            transaction.execute(&format!("DELETE FROM {rows} = ?1"), [job]).map_err(failed)?;
        }
        latest.map_or(Ok(()), |run| super::runs::write(&transaction, run))?;
        transaction.commit().map_err(failed)
    }
}
