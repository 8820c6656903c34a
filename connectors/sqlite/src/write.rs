//! SQLite as a load's target: transactions, the columns in its schema, and bulk inserts. SQLite's calls block, so each
//! runs on a thread that may block.
//!
//! An *incarnation* identifies the table behind a name: a table that is dropped and created again is another one.

mod definition;
mod values;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use arrow::datatypes::Field;
use async_trait::async_trait;
use futures::TryStreamExt;
use rowferry_connector::{ConnectionSettings, Intent};
use rowferry_core::{Code, Fault, Result, blocking, produce, quote};
use rowferry_data::{Rows, Tags};
use rowferry_job::TableName;
use rowferry_sql_load::{ConstraintTiming, Database, Dialect, Incarnation, TargetColumn};
use rusqlite::{OpenFlags, OptionalExtension, params_from_iter};
use secrecy::SecretString;
use tokio::sync::OwnedMutexGuard;

use self::values::{Parameter, cell_reader};
use super::dialect::Sqlite;
use super::types::type_for;
use super::{Interrupter, failed, find, open};

const WRITE: OpenFlags = OpenFlags::SQLITE_OPEN_READ_WRITE.union(OpenFlags::SQLITE_OPEN_CREATE);

/// SQLite has one writer at a time. This process's loads queue here, so that a long load cannot make the others run
/// into SQLite's busy timeout.
static TURNS: LazyLock<Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<()>>>>> = LazyLock::new(Mutex::default);

/// A connection through which one load writes.
pub struct Writer {
    /// The declared connection, which says what may be written. It is `None` for a throwaway database.
    connection: Option<Arc<ConnectionSettings>>,
    _interrupter: Interrupter,
    database: Arc<Mutex<rusqlite::Connection>>,
    /// This load's turn in [`TURNS`], which ends when the writer is dropped.
    _turn: Option<OwnedMutexGuard<()>>,
}

impl Writer {
    /// Opens the file for a load, once it is that load's turn. A dry run (`Intent::Plan`) never waits, and never
    /// creates the file.
    pub(crate) async fn open(
        connection: Arc<ConnectionSettings>,
        path: PathBuf,
        access_code: Option<SecretString>,
        intent: Intent,
    ) -> Result<Self> {
        let turns =
            Arc::clone(TURNS.lock().unwrap_or_else(PoisonError::into_inner).entry(path.clone()).or_default());
        let turn = if intent == Intent::Write { Some(turns.lock_owned().await) } else { None };
        let database = blocking(move || match intent {
            Intent::Write => open(&path, WRITE, access_code),
            Intent::Plan if path.exists() => open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY, access_code),
            Intent::Plan => open(":memory:".as_ref(), WRITE, None),
        });
        Ok(Self { connection: Some(connection), _turn: turn, ..Self::from_connection(database.await?) })
    }

    /// Opens a database whose contents need not survive a crash.
    pub async fn throwaway(path: PathBuf) -> Result<Self> {
        let settings = Some("PRAGMA synchronous = OFF; PRAGMA cache_size = -32768".into());
        blocking(move || open(&path, WRITE, settings)).await.map(Self::from_connection)
    }

    fn from_connection(database: rusqlite::Connection) -> Self {
        let interrupter = Interrupter::of(&database);
        Self {
            connection: None,
            _interrupter: interrupter,
            database: Arc::new(Mutex::new(database)),
            _turn: None,
        }
    }

    /// Locks the connection for direct use. The caller must be on a thread that may block.
    pub fn lock(&self) -> MutexGuard<'_, rusqlite::Connection> {
        self.database.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` with the connection on a thread that may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&rusqlite::Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = Arc::clone(&self.database);
        blocking(move || work(&database.lock().unwrap_or_else(PoisonError::into_inner))).await
    }
}

#[async_trait]
impl Database for Writer {
    /// Returns the renderer of this database's SQL statements.
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    /// Returns the full name under which the table exists or would be created, if the connection permits that table.
    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        let Some(connection) = self.connection.clone() else { return Ok(table.clone()) };
        let table = table.clone();
        self.with(move |database| {
            Ok(TableName { schema: None, name: find(database, &connection, &table)?.0 })
        })
        .await
    }

    /// Starts a transaction, whose constraints are checked when `timing` says.
    async fn begin(&mut self, timing: ConstraintTiming) -> Result<()> {
        let begin = format!(
            "PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = {}",
            timing == ConstraintTiming::AtCommit
        );
        self.with(move |database| database.execute_batch(&begin).map_err(failed)).await
    }

    /// Commits. Only a violated constraint or a busy file proves that the commit did not happen.
    async fn commit(&mut self) -> Result<()> {
        self.with(|database| database.execute_batch("COMMIT").map_err(failed)).await.map_err(|fault| {
            match fault.code {
                Code::BadValue | Code::Conflict => fault,
                _ => fault.with_code(Code::CommitUnknown),
            }
        })
    }

    /// The transaction holds the whole file already.
    async fn lock_name(&mut self, _: &TableName) -> Result<()> {
        Ok(())
    }

    /// Returns the table's columns, or `None` if the table does not exist.
    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        let table = table.name.clone();
        let columns = self.with(move |database| read_columns(database, &table).map_err(failed)).await?;
        Ok(if columns.is_empty() { None } else { Some(columns) })
    }

    /// Returns a value that changes if the table is created again, so that a load can notice a replaced target. It is
    /// the version of the schema, which changes with every statement that defines something, and with VACUUM.
    async fn incarnation(&mut self, table: &TableName) -> Result<Option<Incarnation>> {
        const VERSION: &str = "SELECT schema_version FROM pragma_schema_version, sqlite_schema
            WHERE type = 'table' AND name = ?1";
        let version = self.first_row(VERSION, &[&table.name]).await?;
        Ok(version.map(|version| Incarnation { storage: version.concat(), ..Incarnation::default() }))
    }

    /// Extracts the comment that the dialect has put at the end of the table's CREATE statement.
    async fn table_comment(&mut self, table: &TableName) -> Result<Option<String>> {
        let definition = self
            .first_row("SELECT sql FROM sqlite_schema WHERE type = 'table' AND name = ?1", &[&table.name])
            .await?;
        Ok(definition.and_then(|row| Some(row.first()?.strip_suffix(" */)")?.rsplit_once("/* ")?.1.into())))
    }

    /// Returns the table's CREATE statement, in which `column` has the type of `wider`.
    async fn kept_definition(
        &mut self,
        table: &TableName,
        column: &TargetColumn,
        wider: &TargetColumn,
    ) -> Result<Option<String>> {
        let table = table.name.clone();
        let column = column.clone();
        let new = wider.type_name.clone();
        self.with(move |database| {
            definition::with_type(database, &table, &column.name, (&column.type_name, &new)).map_err(failed)
        })
        .await
    }

    /// Describes a new column that can hold `field`.
    async fn column_for(&mut self, field: &Field, _: usize) -> Result<TargetColumn> {
        Ok(TargetColumn::new(field, type_for(field)))
    }

    /// Runs a statement, and returns the number of rows that it has matched.
    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        let sql = sql.to_owned();
        let parameters: Vec<String> = parameters.iter().map(ToString::to_string).collect();
        self.with(move |database| {
            Ok(database.execute(&sql, params_from_iter(parameters)).map_err(failed)? as u64)
        })
        .await
    }

    /// Returns the first row of a query as texts, or `None` if there are no rows.
    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        let sql = sql.to_owned();
        let parameters: Vec<String> = parameters.iter().map(ToString::to_string).collect();
        let texts = |row: &rusqlite::Row<'_>| {
            (0..row.as_ref().column_count())
                .map(|index| row.get(index).or_else(|_| row.get(index).map(|whole: i64| whole.to_string())))
                .collect()
        };
        self.with(move |database| {
            database.query_row(&sql, params_from_iter(parameters), texts).optional().map_err(failed)
        })
        .await
    }

    /// Inserts the rows one by one with a prepared statement, and returns SQLite's count of them.
    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let insert = Sqlite.append(table, &columns, &rows.schema);
        // A mixed column is text that records each value's SQLite storage class, which the insert restores.
        let are_mixed: Vec<bool> = rows.schema.fields().iter().map(|field| field.is_mixed()).collect();
        let database = Arc::clone(&self.database);
        let mut batches = rows.batches;
        let mut inserted = produce(move |producer| {
            let database = database.lock().unwrap_or_else(PoisonError::into_inner);
            let mut statement = database.prepare(&insert).map_err(failed)?;
            let mut rows = 0;
            let mut inserted = 0;
            while let Some(batch) = producer.pull(&mut batches).transpose()? {
                producer.check()?;
                let values: Vec<_> = batch
                    .columns()
                    .iter()
                    .zip(&columns)
                    .map(|(array, column)| cell_reader(array, column))
                    .collect();
                for row in 0..batch.num_rows() {
                    rows += 1;
                    let cells = values
                        .iter()
                        .zip(&are_mixed)
                        .map(|(value, is_mixed)| Parameter { value: value(row), is_mixed: *is_mixed });
                    let changed = statement.execute(params_from_iter(cells));
                    inserted += changed.map_err(|error| in_row(failed(error), rows))? as u64;
                }
            }
            producer.send(inserted)
        });
        Ok(inserted.try_next().await?.unwrap_or(0))
    }
}

/// Describes a table's columns. A table that does not exist has none.
fn read_columns(database: &rusqlite::Connection, table: &str) -> rusqlite::Result<Vec<TargetColumn>> {
    // A key of one INTEGER column numbers itself when it is left out, and would do the same for a NULL.
    const COLUMNS: &str = "SELECT name, NOT (\"notnull\" OR pk),
                dflt_value IS NOT NULL OR (pk AND upper(type) = 'INTEGER' AND max(pk) OVER () = 1), hidden <> \
                0, pk > 0, type
            FROM pragma_table_xinfo(?1) ORDER BY cid";
    let mut query = database.prepare(COLUMNS)?;
    let mut rows = query.query([table])?;
    let mut columns = Vec::new();
    while let Some(row) = rows.next()? {
        let name: String = row.get(0)?;
        let has_default = row.get(2)?;
        let in_primary_key = row.get(4)?;
        // A view has no such metadata.
        let metadata = database.column_metadata(None, table, name.as_str()).ok();
        let collation = metadata.and_then(|(_, collation, ..)| Some(quote(collation?.to_str().ok()?)));
        columns.push(TargetColumn {
            name,
            nullable: row.get(1)?,
            has_default,
            computed: row.get(3)?,
            in_primary_key,
            replaces_null: in_primary_key && has_default,
            type_name: row.get(5)?,
            collation,
            ..TargetColumn::default()
        });
    }
    Ok(columns)
}

/// Adds the row's number to a fault, and blames a bad value on that row.
fn in_row(fault: Fault, row: u64) -> Fault {
    let cause = fault.problem();
    let located = fault.within(format_args!("row {row}"));
    if located.code == Code::BadValue { located.blaming_row(None, cause) } else { located }
}
