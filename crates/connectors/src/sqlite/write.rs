//! SQLite as a load's target.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, Float64Type, Int64Type};
use async_trait::async_trait;
use futures::TryStreamExt;
use rowferry_job::{Connection, TableName};
use rowferry_types::{Code, Number, Result, Rows, blocking, fault, produce, quote, quote_list};
use rusqlite::types::ValueRef;
use rusqlite::{OpenFlags, OptionalExtension, params_from_iter};
use secrecy::SecretString;
use tokio::sync::OwnedMutexGuard;

use super::types::{Declared, Sqlite, type_for};
use super::{Interrupter, failed, find, open, texts};
use crate::{Database, Dialect, TargetColumn};

/// SQLite has one writer at a time. This process's loads queue here, where a long one cannot time the others out.
static TURNS: LazyLock<Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<()>>>>> = LazyLock::new(Mutex::default);

pub(crate) struct Writer {
    connection: Arc<Connection>,
    _interrupter: Interrupter,
    database: Arc<Mutex<rusqlite::Connection>>,
    _turn: OwnedMutexGuard<()>,
}

impl Writer {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        path: PathBuf,
        access_code: Option<SecretString>,
    ) -> Result<Self> {
        let turns =
            Arc::clone(TURNS.lock().unwrap_or_else(PoisonError::into_inner).entry(path.clone()).or_default());
        let turn = turns.lock_owned().await;
        let database = blocking(move || {
            open(&path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE, access_code)
        })
        .await?;
        let interrupter = Interrupter(database.get_interrupt_handle());
        Ok(Self {
            connection,
            _interrupter: interrupter,
            database: Arc::new(Mutex::new(database)),
            _turn: turn,
        })
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&rusqlite::Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = Arc::clone(&self.database);
        blocking(move || work(&database.lock().unwrap_or_else(PoisonError::into_inner))).await
    }
}

fn owned(sql: &str, parameters: &[&str]) -> (String, Vec<String>) {
    (sql.to_owned(), parameters.iter().map(|parameter| (*parameter).to_owned()).collect())
}

#[async_trait]
impl Database for Writer {
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        let (connection, table) = (Arc::clone(&self.connection), table.clone());
        self.with(move |database| {
            Ok(TableName { schema: None, name: find(database, &connection, &table)?.0 })
        })
        .await
    }

    async fn begin(&mut self) -> Result<()> {
        const BEGIN: &str = "PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON";
        self.with(|database| database.execute_batch(BEGIN).map_err(failed)).await
    }

    async fn commit(&mut self) -> Result<()> {
        self.with(|database| database.execute_batch("COMMIT").map_err(failed)).await.map_err(|fault| {
            match fault.code {
                Code::BadValue | Code::Conflict => fault,
                _ => fault!(CommitUnknown, "{fault}"),
            }
        })
    }

    /// The transaction holds the whole file already.
    async fn lock_name(&mut self, _: &TableName) -> Result<()> {
        Ok(())
    }

    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        // A key of one INTEGER column numbers itself when it is left out, and would do the same for a NULL.
        const COLUMNS: &str = "SELECT name, NOT (\"notnull\" OR pk),
                dflt_value IS NOT NULL OR (pk AND upper(type) = 'INTEGER' AND max(pk) OVER () = 1), hidden <> 0, pk > 0, type
            FROM pragma_table_xinfo(?1) ORDER BY cid";
        let table = table.name.clone();
        let read = move |database: &rusqlite::Connection| {
            let column = |row: &rusqlite::Row<'_>| {
                let (name, nullable, has_default, computed, in_primary_key, type_name): (
                    String,
                    _,
                    _,
                    _,
                    _,
                    _,
                ) = row.try_into()?;
                // A view has no such metadata.
                let metadata = database.column_metadata(None, table.as_str(), name.as_str()).ok();
                let collation =
                    metadata.and_then(|(_, collation, ..)| Some(quote(collation?.to_str().ok()?)));
                Ok(TargetColumn {
                    name,
                    nullable,
                    has_default,
                    computed,
                    in_primary_key,
                    type_name,
                    base_type: String::new(),
                    modifier: -1,
                    collation,
                })
            };
            database
                .prepare(COLUMNS)
                .and_then(|mut query| query.query_map([&table], column)?.collect())
                .map_err(failed)
        };
        let columns: Vec<_> = self.with(read).await?;
        Ok(Some(columns).filter(|columns| !columns.is_empty()))
    }

    async fn cascades(&mut self, table: &TableName) -> Result<Vec<String>> {
        const CASCADES: &str =
            "SELECT DISTINCT t.name FROM sqlite_schema t, pragma_foreign_key_list(t.name) k
            WHERE t.type = 'table' AND t.name <> ?1 AND k.\"table\" = ?1 COLLATE NOCASE
                AND k.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT') ORDER BY 1";
        let name = table.name.clone();
        self.with(move |database| texts(database, CASCADES, [name])).await
    }

    async fn type_for(&mut self, field: &Field) -> Result<String> {
        type_for(field)
    }

    /// It lasts until the connection closes, which is after this one load.
    async fn create_temporary(&mut self, name: &str, definition: &str) -> Result<TableName> {
        self.execute(&format!("CREATE TEMPORARY TABLE {} {definition}", quote(name)), &[]).await?;
        Ok(TableName { schema: None, name: name.to_owned() })
    }

    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        let (sql, parameters) = owned(sql, parameters);
        self.with(move |database| {
            Ok(database.execute(&sql, params_from_iter(parameters)).map_err(failed)? as u64)
        })
        .await
    }

    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        let (sql, parameters) = owned(sql, parameters);
        let texts =
            |row: &rusqlite::Row<'_>| (0..row.as_ref().column_count()).map(|index| row.get(index)).collect();
        self.with(move |database| {
            database.query_row(&sql, params_from_iter(parameters), texts).optional().map_err(failed)
        })
        .await
    }

    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let names = quote_list("", columns.iter().map(|column| &column.name));
        let insert =
            format!("{} VALUES ({})", Sqlite.insert(table, &names), vec!["?"; columns.len()].join(", "));
        let (database, mut batches) = (Arc::clone(&self.database), rows.batches);
        let mut inserted = produce(move |outlet| {
            let database = database.lock().unwrap_or_else(PoisonError::into_inner);
            let mut statement = database.prepare(&insert).map_err(failed)?;
            let (mut rows, mut inserted) = (0, 0);
            while let Some(batch) = outlet.pull(&mut batches).transpose()? {
                outlet.check()?;
                let values: Vec<_> = batch
                    .columns()
                    .iter()
                    .zip(&columns)
                    .map(|(array, column)| values(array, column))
                    .collect();
                for row in 0..batch.num_rows() {
                    rows += 1;
                    let cells = values.iter().map(|value| value(row));
                    let changed = statement.execute(params_from_iter(cells));
                    inserted +=
                        changed.map_err(|error| failed(error).within(format_args!("row {rows}")))? as u64;
                }
            }
            outlet.send(inserted)
        });
        Ok(inserted.try_next().await?.unwrap_or(0))
    }
}

type Values<'a> = Box<dyn Fn(usize) -> ValueRef<'a> + 'a>;

fn values<'a>(array: &'a ArrayRef, column: &TargetColumn) -> Values<'a> {
    fn or_null<'a>(array: &'a dyn Array, value: impl Fn(usize) -> ValueRef<'a> + 'a) -> Values<'a> {
        let nulls = array.nulls();
        Box::new(
            move |row| {
                if nulls.is_some_and(|nulls| nulls.is_null(row)) { ValueRef::Null } else { value(row) }
            },
        )
    }
    match array.data_type() {
        DataType::Boolean => {
            let cells = array.as_boolean();
            or_null(array, |row| ValueRef::Integer(cells.value(row).into()))
        }
        DataType::Int64 => {
            let cells = array.as_primitive::<Int64Type>();
            or_null(array, |row| ValueRef::Integer(cells.value(row)))
        }
        DataType::Float64 => {
            let cells = array.as_primitive::<Float64Type>();
            or_null(array, |row| ValueRef::Real(cells.value(row)))
        }
        DataType::Binary => {
            let cells = array.as_binary::<i32>();
            or_null(array, |row| ValueRef::Blob(cells.value(row)))
        }
        _ if Declared::parse(&column.type_name).holds_numbers() => {
            let cells = array.as_string::<i32>();
            or_null(array, |row| number(cells.value(row).trim_ascii()))
        }
        _ => {
            let cells = array.as_string::<i32>();
            or_null(array, |row| ValueRef::Text(cells.value(row).as_bytes()))
        }
    }
}

/// Parsed here and not by SQLite, so that the number stored is the one that the slot checked.
fn number(text: &str) -> ValueRef<'_> {
    let whole = Number::parse(text).and_then(|number| number.scaled(0)?.try_into().ok());
    whole
        .map(ValueRef::Integer)
        .or_else(|| text.parse().ok().map(ValueRef::Real))
        .unwrap_or(ValueRef::Text(text.as_bytes()))
}
