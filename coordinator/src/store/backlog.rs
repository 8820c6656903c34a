//! Stores the *backlog*, which is the batches that were read and still wait for a load.
//!
//! A *stream* is one load on one agent, and its name is in the column `step`. A batch either has its number in that
//! stream, or belongs to one *site*, and gets a number only when the load takes it together with other sites' batches.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Result, RunId};

use super::connection::Store;
use super::database::{from_json, to_json};
use crate::run::{BacklogBatch, BacklogKey, RunOutline};

/// The condition for one batch. Its parameters are the job, the site, the stream and the run.
const IS_BATCH: &str =
    "job = ?1 AND site = ?2 AND step = ?3 AND sequence = (SELECT sequence FROM runs WHERE id = ?4)";

fn site_column(site: Option<&AgentName>) -> &str {
    site.map_or("", AgentName::as_str)
}

impl Store {
    pub(super) fn add_to_backlog(&self, job: &str, waiting: &BacklogBatch) -> Result<()> {
        const ADD: &str = "INSERT INTO backlog
            VALUES (?1, ?2, ?3, (SELECT sequence FROM runs WHERE id = ?4), ?4, ?5, ?6)";
        let site = site_column(waiting.site.as_ref());
        let is_site_in_doubt = waiting.in_doubt && waiting.site.is_some();
        self.write(
            ADD,
            (job, waiting.stream(), site, &waiting.batch.run, is_site_in_doubt, to_json(waiting)?),
        )
    }

    /// Removes a batch, and returns it if it was there.
    pub(super) fn take_from_backlog(
        &self,
        job: &str,
        stream: &str,
        key: &BacklogKey,
    ) -> Result<Option<BacklogBatch>> {
        let take = format!("DELETE FROM backlog WHERE {IS_BATCH} RETURNING record");
        Ok(self.records(&take, (job, site_column(key.site.as_ref()), stream, &key.run))?.pop())
    }

    /// Gives a job's whole backlog, in the order of the runs that read its rows.
    pub(crate) fn backlog(&self, job: &str) -> Result<Vec<BacklogBatch>> {
        self.records("SELECT record FROM backlog WHERE job = ?1 ORDER BY sequence, step, site", [job])
    }

    /// Gives the oldest numbered batches of one stream, each with the number of the run that read it.
    pub(crate) fn backlog_of_stream(
        &self,
        job: &str,
        stream: &str,
        limit: u32,
    ) -> Result<Vec<(i64, BacklogBatch)>> {
        const OLDEST: &str = "SELECT sequence, record FROM backlog WHERE job = ?1 AND site = '' AND step = ?2
            ORDER BY sequence LIMIT ?3";
        let rows: Vec<(i64, String)> = self.all(OLDEST, (job, stream, limit))?;
        rows.into_iter().map(|(sequence, record)| Ok((sequence, from_json(&record)?))).collect()
    }

    /// Gives one site's own batches for all loads, oldest first.
    pub(crate) fn backlog_of_site(&self, job: &str, site: &AgentName) -> Result<Vec<BacklogBatch>> {
        self.records("SELECT record FROM backlog WHERE job = ?1 AND site = ?2 ORDER BY sequence", (job, site))
    }

    pub(crate) fn has_backlog_of_site(&self, job: &str, site: &AgentName) -> Result<bool> {
        self.exists("SELECT 1 FROM backlog WHERE job = ?1 AND site = ?2 LIMIT 1", (job, site))
    }

    /// Whether a stream has batches of single sites.
    pub(crate) fn has_batches_of_sites(&self, job: &str, stream: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM backlog WHERE job = ?1 AND site > '' AND step = ?2 LIMIT 1", [job, stream])
    }

    pub(crate) fn sites_with_backlog(&self, job: &str) -> Result<Vec<AgentName>> {
        self.all("SELECT DISTINCT site FROM backlog WHERE job = ?1 AND site > ''", [job])
    }

    /// The sites with a batch that may have been committed.
    pub(crate) fn sites_in_doubt(&self, job: &str) -> Result<Vec<AgentName>> {
        self.all("SELECT site FROM backlog WHERE job = ?1 AND in_doubt = 1", [job])
    }

    /// Gives any one batch of each stream that has a backlog.
    pub(crate) fn backlog_samples(&self, job: &str) -> Result<Vec<BacklogBatch>> {
        self.records("SELECT min(record) FROM backlog WHERE job = ?1 GROUP BY step", [job])
    }

    pub(crate) fn count_backlog_batches(&self, job: &str) -> Result<u64> {
        Ok(self.one("SELECT count(*) FROM backlog WHERE job = ?1", [job])?.unwrap_or_default())
    }

    /// Counts the batches by their site, which is empty for numbered ones, and by their stream.
    pub(crate) fn count_backlog_by_site(&self, job: &str) -> Result<BTreeMap<(String, String), u64>> {
        const COUNT: &str = "SELECT site, step, count(*) FROM backlog WHERE job = ?1 GROUP BY site, step";
        let rows: Vec<(String, String, u64)> = self.all(COUNT, [job])?;
        Ok(rows.into_iter().map(|(site, stream, batches)| ((site, stream), batches)).collect())
    }

    /// Whether rows that this run has read still wait for a load.
    pub(crate) fn has_backlog_from(&self, run: &RunId) -> Result<bool> {
        self.exists("SELECT 1 FROM backlog WHERE run = ?1 LIMIT 1", [run])
    }

    /// Puts the same rows into other batches of one stream, whose last number is then `last_batch`. `superseded` is the
    /// job's last run, marked so that no retry loads the old batches.
    pub(crate) fn regroup_backlog(
        &mut self,
        old: &[BacklogBatch],
        new: &[BacklogBatch],
        last_batch: u64,
        superseded: &RunOutline,
    ) -> Result<()> {
        let job = &superseded.job;
        let Some(stream) = old.first().map(BacklogBatch::stream) else { return Ok(()) };
        self.transaction(|| {
            for waiting in old {
                self.take_from_backlog(job, &stream, &waiting.key())?;
            }
            for waiting in new {
                self.add_to_backlog(job, waiting)?;
            }
            self.write(
                "UPDATE streams SET batch = ?3 WHERE job = ?1 AND step = ?2",
                (job, &stream, last_batch),
            )?;
            self.update_outline(superseded)
        })
    }
}
