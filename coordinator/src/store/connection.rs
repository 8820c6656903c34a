//! Opens and migrates the state, and has the transactions and queries on which the store's other files build.

use std::path::PathBuf;

use rowferry_core::{Result, failpoint, fault, random_hex};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Database, from_json, from_row, storage_fault, to_parameters};
use super::postgres::Postgres;
use super::sqlite::Sqlite;
use super::task_rows;
use crate::leadership::Leadership;

/// A state's version is the number of these migrations that it has had. Only ever add to the end.
const MIGRATIONS: &[&str] =
    &[include_str!("001-first.sql"), include_str!("002-agents.sql"), include_str!("003-tasks.sql")];

/// Where the state is kept.
#[derive(Clone)]
pub enum StateStore {
    /// The state is in this SQLite file.
    File(PathBuf),
    /// The state is in a PostgreSQL database, which standby coordinators may share.
    Shared(Leadership),
}

pub(crate) struct Store {
    pub(super) database: Box<dyn Database>,
}

impl Store {
    /// Opens the state, and creates or migrates it if need be.
    pub(crate) fn open(location: &StateStore) -> Result<Self> {
        const IDENTIFY: &str =
            "INSERT INTO instance (id) SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM instance)";
        let store = Self::connect(location)?;
        store.transaction(|| {
            store.migrate()?;
            store.write(IDENTIFY, [random_hex::<16>()])
        })?;
        Ok(store)
    }

    /// Connects to the database, and creates no tables in it.
    pub(super) fn connect(location: &StateStore) -> Result<Self> {
        let database: Box<dyn Database> = match location {
            StateStore::File(path) => Box::new(Sqlite::open(path)?),
            StateStore::Shared(leadership) => Box::new(Postgres::open(leadership)?),
        };
        Ok(Self { database })
    }

    /// Runs the migrations that the state lacks, and refuses a state that a newer release has written.
    pub(super) fn migrate(&self) -> Result<()> {
        let version = self.database.version()?;
        let Some(missing) = MIGRATIONS.get(version..) else {
            return Err(fault!(Unsupported, "{} was written by a newer rowferry", self.database.name())
                .with_hint("upgrade this one"));
        };
        for (migration, version) in missing.iter().zip(version + 1..) {
            self.database.migrate(migration, version)?;
            if version == 3 {
                task_rows::split_runs(self)?;
            }
        }
        Ok(())
    }

    /// The random id of this state, which tells the objects that it creates on sources, such as replication slots, from
    /// those of another coordinator.
    pub(crate) fn instance(&self) -> Result<String> {
        self.one("SELECT id FROM instance", ())?.ok_or_else(|| storage_fault("it has no identity"))
    }

    /// Where the state's work tables are, once it has claimed a work store.
    pub(crate) fn work_store(&self) -> Result<Option<String>> {
        Ok(self.one("SELECT work FROM instance", ())?.flatten())
    }

    pub(crate) fn note_work_store(&mut self, location: &str) -> Result<()> {
        self.write("UPDATE instance SET work = ?1", [location])
    }

    /// Does `work` in one transaction, which is rolled back if anything fails.
    pub(super) fn transaction<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.database.run("BEGIN")?;
        let result = work().and_then(|value| self.database.run("COMMIT").map(|()| value));
        if result.is_err() {
            // The first fault is the one to report.
            let _ = self.database.run("ROLLBACK");
        }
        result
    }

    /// Runs a transaction with a failpoint before its commit and one after it, so that tests can crash at both.
    pub(super) fn commit<T>(
        &self,
        [before, after]: [&str; 2],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let value = self.transaction(|| {
            let value = work()?;
            failpoint(before);
            Ok(value)
        })?;
        failpoint(after);
        Ok(value)
    }

    /// Runs a statement, and returns the number of rows that it changed.
    pub(super) fn change(&self, sql: &str, parameters: impl Serialize) -> Result<u64> {
        self.database.change(sql, &to_parameters(parameters)?)
    }

    /// Runs a statement whose number of rows does not matter.
    pub(super) fn write(&self, sql: &str, parameters: impl Serialize) -> Result<()> {
        self.change(sql, parameters).map(drop)
    }

    /// Gives the rows of a query, each read by [`from_row`].
    pub(super) fn all<T: DeserializeOwned>(&self, sql: &str, parameters: impl Serialize) -> Result<Vec<T>> {
        self.database.rows(sql, &to_parameters(parameters)?)?.into_iter().map(from_row).collect()
    }

    /// Gives the row of a query that has at most one.
    pub(super) fn one<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Option<T>> {
        Ok(self.all(sql, parameters)?.pop())
    }

    /// Whether a query of the form `SELECT 1 ...` has a row.
    pub(super) fn exists(&self, sql: &str, parameters: impl Serialize) -> Result<bool> {
        Ok(self.one::<u8>(sql, parameters)?.is_some())
    }

    /// Gives the rows of a query whose one column holds JSON.
    pub(super) fn records<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Vec<T>> {
        self.all::<String>(sql, parameters)?.iter().map(|record| from_json(record)).collect()
    }
}
