//! The session in which a transfer reads a SQLite file, and the lookup of its tables. Everything here blocks.

use std::path::PathBuf;
use std::sync::Arc;

use rowferry_connector::{ConnectionSettings, Listed};
use rowferry_core::{Result, fault, suggest};
use rowferry_job::TableName;
use rusqlite::OpenFlags;
use secrecy::SecretString;

use crate::database::{find, open, query_texts};
use crate::error::failed;

/// A file that is open for reading, in one transaction, so that all its tables are seen at the same moment.
pub(super) struct Reader {
    /// The declared connection, which says what may be read.
    pub connection: Arc<ConnectionSettings>,
    pub path: PathBuf,
    pub database: rusqlite::Connection,
}

impl Reader {
    pub(super) fn open(
        connection: Arc<ConnectionSettings>,
        path: PathBuf,
        on_connect: Option<SecretString>,
    ) -> Result<Self> {
        let database = open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY, on_connect)?;
        database.execute_batch("BEGIN").map_err(failed)?;
        Ok(Self { connection, path, database })
    }

    /// Lists the tables and views, except SQLite's own and the shadow tables in which virtual tables keep their data.
    pub(super) fn list_tables(&self) -> Result<Vec<Listed>> {
        const ALL: &str = "SELECT name FROM pragma_table_list
            WHERE schema = 'main' AND type <> 'shadow' AND name NOT GLOB 'sqlite_*'";
        let mut listed = Vec::new();
        for name in query_texts(&self.database, ALL, [])? {
            let name = TableName { schema: None, name };
            listed.push(Listed { name, in_default_schema: true, needs_exact_name: false });
        }
        Ok(listed)
    }

    /// Returns the name under which the database has a job's table. If there is none, the error suggests another.
    pub(super) fn resolve_table(&self, table: &str) -> Result<String> {
        const NAMES: &str = "SELECT name FROM sqlite_schema
            WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite%' ORDER BY 1";
        let table = table.parse()?;
        let (name, exists) = find(&self.database, &self.connection, &table)?;
        if exists {
            return Ok(name);
        }
        let mut others = query_texts(&self.database, NAMES, [])?;
        // Only permitted tables are suggested. `true` says that they are in the default schema.
        others.retain(|other| self.connection.check_table(&table.sibling(other), true).is_ok());
        Err(fault!(NotFound, "there is no table `{name}`").with_hint(suggest(&name, others)))
    }
}
