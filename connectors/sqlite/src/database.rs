//! Opens a SQLite file, and runs small queries on it. Everything here blocks, so it must run off the async runtime.

use std::path::Path;
use std::time::Duration;

use rowferry_connector::{ConnectionSettings, in_access_code, try_write};
use rowferry_core::{Fault, Result, fault};
use rowferry_job::TableName;
use rusqlite::limits::Limit;
use rusqlite::{InterruptHandle, OpenFlags, OptionalExtension};
use secrecy::{ExposeSecret, SecretString};

use crate::error::failed;

/// How long a statement waits for another program's lock on the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

/// Interrupts the database's running statement when it is dropped. A step holds one, so that cancelling the step stops
/// the thread that is working for it.
pub(crate) struct Interrupter(Option<InterruptHandle>);

impl Interrupter {
    pub(crate) fn of(database: &rusqlite::Connection) -> Self {
        Self(Some(database.get_interrupt_handle()))
    }

    /// Makes dropping this value do nothing.
    pub(crate) fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        if let Some(handle) = &self.0 {
            handle.interrupt();
        }
    }
}

/// Opens the file, and runs the SQL in `on_connect`.
pub(crate) fn open(
    path: &Path,
    flags: OpenFlags,
    on_connect: Option<SecretString>,
) -> Result<rusqlite::Connection> {
    let database = open_with_settings(path, flags)
        .map_err(|error| explain_failure_to_open(path, flags).unwrap_or_else(|| failed(error)))?;
    if let Some(sql) = on_connect
        && database.execute_batch(sql.expose_secret()).is_err()
    {
        // SQLite's message is dropped, because it may repeat any word of the statement, which may hold a secret.
        return Err(in_access_code(
            fault!(BadSql, "SQLite refused it").with_hint("try it in the sqlite3 shell"),
        ));
    }
    Ok(database)
}

/// Opens the file with the busy timeout, and with ATTACH forbidden.
fn open_with_settings(path: &Path, flags: OpenFlags) -> rusqlite::Result<rusqlite::Connection> {
    let database = rusqlite::Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    // This forbids ATTACH, so that no SQL can reach another file.
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    Ok(database)
}

/// Asks the file system why a file could not be opened or made, since SQLite does not say.
fn explain_failure_to_open(path: &Path, flags: OpenFlags) -> Option<Fault> {
    let error = path.metadata().err()?;
    if error.kind() == std::io::ErrorKind::NotFound && flags.contains(OpenFlags::SQLITE_OPEN_CREATE) {
        return try_write(path.parent()?).err();
    }
    Some(Fault::io(format_args!("open {}", path.display()), &error))
}

/// Fails unless a load could write both to the file and to its folder, where SQLite keeps its rollback journal.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if let Some(folder) = real_path.parent() {
        try_write(folder)?;
    }
    // Only SQLite may open the file, because closing any other handle would drop this process's locks on it.
    let database = open(path, OpenFlags::SQLITE_OPEN_READ_WRITE, None)?;
    if database.is_readonly(rusqlite::MAIN_DB).map_err(failed)? {
        return Err(fault!(Denied, "{} is read-only", path.display())
            .with_hint("let the user that runs rowferry write to it"));
    }
    Ok(())
}

/// Looks a table or view up, and returns its name and whether it exists. It fails unless the connection permits it.
///
/// SQLite ignores the case of names, so an existing table's name is returned, and checked, as the database has it.
pub(crate) fn find(
    database: &rusqlite::Connection,
    connection: &ConnectionSettings,
    table: &TableName,
) -> Result<(String, bool)> {
    const FIND: &str =
        "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view') AND name = ?1 COLLATE NOCASE";
    if let Some(schema) = &table.schema
        && schema != "main"
    {
        return Err(fault!(BadJob, "SQLite has no schema `{schema}`")
            .with_hint(format!("name the table alone, as `{}`", table.name)));
    }
    let stored_name: Option<String> =
        database.query_row(FIND, [&table.name], |row| row.get(0)).optional().map_err(failed)?;
    let name = stored_name.as_ref().unwrap_or(&table.name);
    // `true` says that the table is in the default schema, which is the only one here.
    connection.check_table(&table.sibling(name), true)?;
    Ok((name.clone(), stored_name.is_some()))
}

/// Runs a query, and returns its first column, which must be text.
pub(crate) fn query_texts(
    database: &rusqlite::Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
) -> Result<Vec<String>> {
    database
        .prepare(sql)
        .and_then(|mut query| query.query_map(parameters, |row| row.get(0))?.collect())
        .map_err(failed)
}
