//! The coordinator's state, in one SQLite file. Every method is one durable transaction.

mod access;
mod agents;
mod health;
mod jobs;
mod positions;
mod runs;

use std::path::Path;

pub(crate) use agents::Enrolled;
pub(crate) use health::Outcome;
pub(crate) use positions::{Place, Reset};
use rowferry_types::{Fault, Result, fault};
use rusqlite::Connection;

/// The file's `user_version` says how many of these it has had. Only ever add to the end.
const MIGRATIONS: &[&str] = &[include_str!("001-first.sql")];

pub(crate) struct Store(Connection);

fn failed(error: impl std::fmt::Display) -> Fault {
    fault!(Storage, "cannot use the coordinator's state: {error}; check the disk of its data folder")
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut database = Connection::open(path).map_err(failed)?;
        let version: u32 =
            database.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
        let Some(missing) = MIGRATIONS.get(version as usize..) else {
            return Err(fault!(
                Unsupported,
                "{} was written by a newer rowferry; upgrade this one",
                path.display()
            ));
        };
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").map_err(failed)?;
        for (migration, version) in missing.iter().zip(version + 1..) {
            let transaction = database.transaction().map_err(failed)?;
            transaction.execute_batch(migration).map_err(failed)?;
            transaction.pragma_update(None, "user_version", version).map_err(failed)?;
            transaction.commit().map_err(failed)?;
        }
        Ok(Self(database))
    }

    pub(crate) fn instance(&self) -> Result<String> {
        self.0.query_row("SELECT id FROM instance", (), |row| row.get(0)).map_err(failed)
    }

    fn change(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<usize> {
        self.0.execute(sql, parameters).map_err(failed)
    }

    fn all<T>(
        &self,
        sql: &str,
        parameters: impl rusqlite::Params,
        read: impl FnMut(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.0
            .prepare_cached(sql)
            .and_then(|mut query| query.query_map(parameters, read)?.collect())
            .map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use crate::time::Timestamp;
    use rowferry_job::Definition;
    use rowferry_types::Code;

    use super::*;

    #[test]
    fn a_job_gets_a_version_only_when_it_changes_and_newer_state_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        let saves = ["a", "a", "b"].map(|source| {
            Store::open(&path)
                .unwrap()
                .save_job("j", "default", &Definition::new("", source), Timestamp(0))
                .unwrap()
        });
        assert_eq!(saves, [(1, true), (1, false), (2, true)]);

        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        assert_eq!(Store::open(&path).err().unwrap().code, Code::Unsupported);
    }
}
