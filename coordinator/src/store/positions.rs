//! Positions and backlogs. They change in the same transaction as the run that moves them.

use rowferry_job::Fingerprint;
use rowferry_types::{AgentName, Position, Result, RunId};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use super::{Store, failed};
use crate::run::{Booking, Queued};
use crate::time::Timestamp;

/// Where one cursor stands. It is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub step: String,
    pub agent: AgentName,
    /// Empty after `reset --to`, when any will do.
    pub fingerprint: Fingerprint,
    pub position: Position,
    pub updated: Timestamp,
}

/// What `reset` changes, in one transaction.
#[derive(Default)]
pub(crate) struct Reset {
    pub forget: Vec<Place>,
    pub set: Vec<Place>,
    pub drop: Vec<Queued>,
    /// The streams whose next batch builds on nothing.
    pub restart: Vec<String>,
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(failed)
}

fn save_place(database: &Connection, job: &str, place: &Place) -> Result<()> {
    let marks = place.position.marks.as_ref().map(|lease| lease.run.as_str());
    let row = (job, &place.step, place.agent.as_str(), marks, json(place)?);
    database
        .execute("INSERT OR REPLACE INTO positions VALUES (?1, ?2, ?3, ?4, ?5)", row)
        .map(drop)
        .map_err(failed)
}

fn unqueue(database: &Connection, job: &str, load: &str, batch: u64) -> Result<()> {
    const UNQUEUE: &str = "DELETE FROM backlog WHERE job = ?1 AND step = ?2 AND batch = ?3";
    database.execute(UNQUEUE, (job, load, batch.cast_signed())).map(drop).map_err(failed)
}

pub(super) fn book(database: &Connection, job: &str, booking: &Booking) -> Result<()> {
    const QUEUE: &str = "INSERT INTO backlog (job, step, batch, run, record) VALUES (?1, ?2, ?3, ?4, ?5)";
    const DOUBT: &str = "UPDATE backlog SET record = json_set(record, '$.in_doubt', json('true')) WHERE job = ?1 AND step = ?2 AND batch = ?3";
    const LOADED: &str = "UPDATE streams SET committed = ?3, target = ?4 WHERE job = ?1 AND step = ?2";
    let done = match booking {
        Booking::Move(place) => return save_place(database, job, place),
        Booking::Queue(queued) => database.execute(
            QUEUE,
            (
                job,
                queued.stream(),
                queued.batch.number.cast_signed(),
                queued.batch.run.as_str(),
                json(queued)?,
            ),
        ),
        Booking::Doubt { load, batch } => database.execute(DOUBT, (job, load, batch.cast_signed())),
        Booking::Loaded { load, batch, target } => {
            unqueue(database, job, load, *batch)?;
            database.execute(LOADED, (job, load, batch.cast_signed(), target))
        }
    };
    done.map(drop).map_err(failed)
}

impl Store {
    pub(crate) fn places(&self, job: &str) -> Result<Vec<Place>> {
        self.records("SELECT record FROM positions WHERE job = ?1 ORDER BY step, agent", job)
    }

    pub(crate) fn place(&self, job: &str, step: &str, agent: &AgentName) -> Result<Option<Place>> {
        const PLACE: &str = "SELECT record FROM positions WHERE job = ?1 AND step = ?2 AND agent = ?3";
        let record: Option<String> = self.all(PLACE, [job, step, agent.as_str()], |row| row.get(0))?.pop();
        record.map(|record| serde_json::from_str(&record).map_err(failed)).transpose()
    }

    /// In the order of its runs.
    pub(crate) fn backlog(&self, job: &str) -> Result<Vec<Queued>> {
        self.records("SELECT b.record FROM backlog b JOIN runs r ON r.id = b.run WHERE b.job = ?1 ORDER BY r.sequence, b.step", job)
    }

    fn records<T: serde::de::DeserializeOwned>(&self, sql: &str, job: &str) -> Result<Vec<T>> {
        let records: Vec<String> = self.all(sql, [job], |row| row.get(0))?;
        records.iter().map(|record| serde_json::from_str(record).map_err(failed)).collect()
    }

    /// The last batch that a load is known to have committed to `target`; `None` if nothing is expected there.
    pub(crate) fn committed(&self, job: &str, load: &str, target: &str) -> Result<Option<u64>> {
        const LAST: &str =
            "SELECT committed FROM streams WHERE job = ?1 AND step = ?2 AND coalesce(target, ?3) = ?3";
        let last: Option<Option<i64>> =
            self.0.query_row(LAST, (job, load, target), |row| row.get(0)).optional().map_err(failed)?;
        Ok(last.flatten().map(i64::unsigned_abs))
    }

    pub(crate) fn has_backlog_from(&self, run: &RunId) -> Result<bool> {
        Ok(!self.all("SELECT 1 FROM backlog WHERE run = ?1 LIMIT 1", [run.as_str()], |_| Ok(()))?.is_empty())
    }

    pub(crate) fn has_marks_from(&self, run: &RunId) -> Result<bool> {
        Ok(!self
            .all("SELECT 1 FROM positions WHERE marks_run = ?1 LIMIT 1", [run.as_str()], |_| Ok(()))?
            .is_empty())
    }

    /// `latest` is the job's last run, marked as one that cannot be retried.
    pub(crate) fn reset(&mut self, job: &str, reset: &Reset, latest: Option<&crate::run::Run>) -> Result<()> {
        const RESTART: &str = "INSERT INTO streams (job, step, generation, batch) VALUES (?1, ?2, ?3, 0) ON CONFLICT DO UPDATE SET committed = NULL";
        let transaction = self.0.transaction().map_err(failed)?;
        for place in &reset.forget {
            let key = (job, &place.step, place.agent.as_str());
            transaction
                .execute("DELETE FROM positions WHERE job = ?1 AND step = ?2 AND agent = ?3", key)
                .map_err(failed)?;
        }
        reset.set.iter().try_for_each(|place| save_place(&transaction, job, place))?;
        reset
            .drop
            .iter()
            .try_for_each(|queued| unqueue(&transaction, job, &queued.stream(), queued.batch.number))?;
        for load in &reset.restart {
            transaction.execute(RESTART, (job, load, rowferry_types::random_hex::<16>())).map_err(failed)?;
        }
        latest.map_or(Ok(()), |run| super::runs::write(&transaction, run))?;
        transaction.commit().map_err(failed)
    }
}
