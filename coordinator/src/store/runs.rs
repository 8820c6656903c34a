//! Runs, and the batch numbers of their loads.

use rowferry_job::StepKind;
use rowferry_types::{Result, RunId, random_hex};

use super::{Store, failed};
use crate::run::{Batch, Booking, Duty, Run, State};

pub(super) fn write(database: &rusqlite::Connection, run: &Run) -> Result<()> {
    let may_go = !run.is_in_doubt() && run.tasks.iter().all(|task| task.counts.rejected == 0);
    let is_fleeting = may_go && run.continuous && matches!(run.state, State::Succeeded | State::Partial);
    let ended = run.ended.filter(|_| may_go).map(|ended| ended.0);
    let row = (
        run.id.as_str(),
        run.state == State::Running,
        is_fleeting,
        ended,
        serde_json::to_string(run).map_err(failed)?,
    );
    database
        .execute("UPDATE runs SET active = ?2, fleeting = ?3, ended_at = ?4, record = ?5 WHERE id = ?1", row)
        .map(drop)
        .map_err(failed)
}

/// No position or backlog needs the run.
const IS_FREE: &str = "id NOT IN (SELECT marks_run FROM positions WHERE marks_run IS NOT NULL) AND id NOT IN (SELECT run FROM backlog)";

impl Store {
    /// Stores a new run, and gives each of its loads the next batch of its stream.
    pub(crate) fn add_run(&mut self, run: &mut Run, key: Option<&str>) -> Result<()> {
        const NEXT: &str = "INSERT INTO streams VALUES (?1, ?2, ?3, 1, 0, NULL) ON CONFLICT DO UPDATE SET batch = batch + 1 RETURNING generation, batch";
        const IS_OLD: &str = "sequence <= (SELECT sequence FROM runs WHERE job = ?1 AND fleeting ORDER BY sequence DESC LIMIT 1 OFFSET 1000)";
        let transaction = self.0.transaction().map_err(failed)?;
        transaction
            .execute(
                &format!("DELETE FROM runs WHERE job = ?1 AND fleeting AND {IS_OLD} AND {IS_FREE}"),
                [&run.job],
            )
            .map_err(failed)?;
        for task in run.tasks.iter_mut().filter(|task| task.kind == StepKind::Load && task.duty == Duty::Step)
        {
            let next = transaction
                .query_row(NEXT, (&run.job, task.stream(), random_hex::<16>()), |row| row.try_into());
            let (generation, number): (String, i64) = next.map_err(failed)?;
            task.batch = Some(Batch { run: run.id.clone(), generation, number: number.unsigned_abs() });
        }
        let row = (run.id.as_str(), &run.job, &run.project, key, serde_json::to_string(run).map_err(failed)?);
        transaction
            .execute("INSERT INTO runs (id, job, project, start_key, active, record) VALUES (?1, ?2, ?3, ?4, 1, ?5)", row)
            .map_err(failed)?;
        transaction.commit().map_err(failed)
    }

    pub(crate) fn save_run(&mut self, run: &Run, bookings: &[Booking]) -> Result<()> {
        let transaction = self.0.transaction().map_err(failed)?;
        write(&transaction, run)?;
        bookings.iter().try_for_each(|booking| super::positions::book(&transaction, &run.job, booking))?;
        transaction.commit().map_err(failed)
    }

    pub(crate) fn run(&self, id: &RunId) -> Result<Option<Run>> {
        Ok(self
            .select("SELECT sequence, record FROM runs WHERE id = ?1", [id.as_str()])?
            .pop()
            .map(|(_, run)| run))
    }

    pub(crate) fn run_with_key(&self, job: &str, key: &str) -> Result<Option<Run>> {
        Ok(self
            .select("SELECT sequence, record FROM runs WHERE job = ?1 AND start_key = ?2", [job, key])?
            .pop()
            .map(|(_, run)| run))
    }

    /// Removes the runs that ended before then, but not a job's last, and invites that have long expired.
    pub(crate) fn forget_before(&mut self, time: crate::time::Timestamp) -> Result<()> {
        const HAS_LATER: &str =
            "EXISTS (SELECT 1 FROM runs later WHERE later.job = runs.job AND later.sequence > runs.sequence)";
        self.change(
            &format!("DELETE FROM runs WHERE ended_at < ?1 AND {HAS_LATER} AND {IS_FREE}"),
            [time.0],
        )?;
        self.change("DELETE FROM invites WHERE expires_at < ?1", [time.0]).map(drop)
    }

    pub(crate) fn active_runs(&self) -> Result<Vec<Run>> {
        Ok(self
            .select("SELECT sequence, record FROM runs WHERE active", ())?
            .into_iter()
            .map(|(_, run)| run)
            .collect())
    }

    pub(crate) fn latest_run(&self, job: &str) -> Result<Option<Run>> {
        Ok(self.runs(Some(job), &[], i64::MAX, 1)?.pop().map(|(_, run)| run))
    }

    /// Runs with sequence numbers below `before`, newest first. Without `projects`, those of all.
    pub(crate) fn runs(
        &self,
        job: Option<&str>,
        projects: &[String],
        before: i64,
        limit: u32,
    ) -> Result<Vec<(i64, Run)>> {
        let of_job = if job.is_some() { "job = ?1" } else { "?1 IS NULL" };
        let sql = format!(
            "SELECT sequence, record FROM runs WHERE {of_job} AND sequence < ?2 AND (?4 = '[]' OR project IN (SELECT value FROM json_each(?4))) ORDER BY sequence DESC LIMIT ?3"
        );
        self.select(&sql, (job, before, limit, serde_json::to_string(projects).map_err(failed)?))
    }

    fn select(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<(i64, Run)>> {
        let rows: Vec<(i64, String)> = self.all(sql, parameters, |row| row.try_into())?;
        rows.into_iter()
            .map(|(sequence, record)| Ok((sequence, serde_json::from_str(&record).map_err(failed)?)))
            .collect()
    }
}
