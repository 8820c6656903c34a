//! How jobs have fared, and what the webhook has yet to be told.

use rowferry_types::Result;

use super::Store;
use crate::time::Timestamp;

pub(crate) struct Outcome {
    pub job: String,
    pub state: String,
    pub seconds: f64,
    pub succeeded: Option<Timestamp>,
}

impl Store {
    /// Of one job, or of all.
    pub(crate) fn outcomes(&self, job: Option<&str>) -> Result<Vec<Outcome>> {
        let outcome = |(job, state, seconds, at): (_, _, _, Option<i64>)| Outcome {
            job,
            state,
            seconds,
            succeeded: at.map(Timestamp),
        };
        self.all(
            "SELECT job, state, seconds, succeeded_at FROM outcomes WHERE job = coalesce(?1, job)",
            [job],
            |row| row.try_into().map(outcome),
        )
    }

    pub(crate) fn save_outcome(
        &mut self,
        Outcome { job, state, seconds, succeeded }: &Outcome,
    ) -> Result<()> {
        self.change(
            "INSERT OR REPLACE INTO outcomes VALUES (?1, ?2, ?3, ?4)",
            (job, state, seconds, succeeded.map(|time| time.0)),
        )
        .map(drop)
    }

    /// Each job that has a backlog, with its batches.
    pub(crate) fn backlog_sizes(&self) -> Result<Vec<(String, u32)>> {
        self.all("SELECT job, count(*) FROM backlog GROUP BY job", (), |row| row.try_into())
    }

    pub(crate) fn add_notice(&mut self, body: &str) -> Result<()> {
        self.change("INSERT INTO notices (at, body) VALUES (?1, ?2)", (Timestamp::now().0, body)).map(drop)
    }

    /// The oldest, with its number and its time.
    pub(crate) fn next_notice(&self) -> Result<Option<(i64, i64, String)>> {
        Ok(self
            .all("SELECT sequence, at, body FROM notices ORDER BY sequence LIMIT 1", (), |row| {
                row.try_into()
            })?
            .pop())
    }

    pub(crate) fn remove_notice(&mut self, sequence: i64) -> Result<()> {
        self.change("DELETE FROM notices WHERE sequence = ?1", [sequence]).map(drop)
    }
}
