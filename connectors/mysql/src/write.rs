//! MySQL or MariaDB as a load's target: the session's settings, transactions, the columns in the catalog, and bulk
//! inserts.
//!
//! An *incarnation* identifies the table behind a name: a table that is dropped and created again is another one.

mod definition;
mod insert;
mod sequences;

use arrow::datatypes::Field;
use async_trait::async_trait;
use futures::TryStreamExt;
use mysql_async::prelude::Queryable;
use mysql_async::{Error, Row, Value};
use rowferry_core::{Result, fault, produce, quote};
use rowferry_data::{Rows, SqlType, Tags};
use rowferry_job::TableName;
use rowferry_sql_load::dialect::literal;
use rowferry_sql_load::{ConstraintTiming, Database, Dialect, Incarnation, TargetColumn};

use self::insert::Insert;
use super::dialect::Mysql;
use super::error::{committing, failed, from_server};
use super::session::{bound, parts};
use super::types::{Declared, type_name};
use super::{Session, backquote, encode};
use crate::facts::ENGINE;

/// The settings of a session that loads. The server's own modes could cut values, turn a key of 0 into the next number,
/// or refuse the zero dates that another MySQL sends. The idle timeout frees the locks of an agent that froze.
const SETTINGS: &str =
    "SET sql_mode = 'STRICT_ALL_TABLES,ANSI_QUOTES,NO_BACKSLASH_ESCAPES,NO_AUTO_VALUE_ON_ZERO,\
    NO_ENGINE_SUBSTITUTION,ALLOW_INVALID_DATES', sql_notes = 1, sql_safe_updates = 0, foreign_key_checks = 1,
    unique_checks = 1, innodb_lock_wait_timeout = 86400, wait_timeout = 300, max_sort_length = 16384,
    sort_buffer_size = CAST(greatest(@@sort_buffer_size, 8388608) AS UNSIGNED), join_buffer_size = \
    CAST(greatest(@@join_buffer_size, 67108864) AS UNSIGNED);
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
/// Without hash joins, a target without an index would take quadratic time. At levels 3 and 4, MariaDB would also hash
/// a whole table that has an index, and even for one row.
const MARIADB_SETTINGS: &str =
    "SET join_cache_level = 8, join_buffer_space_limit = greatest(@@join_buffer_space_limit, 67108864)";

/// Without this setting, a new TIMESTAMP column may get the present time as its default and on every update. Old
/// versions of MariaDB do not let a session choose.
const PLAIN_TIMESTAMPS: &str = "SET explicit_defaults_for_timestamp = 1";

impl Session {
    /// Gives the session the settings that a load's SQL needs.
    pub(crate) async fn for_loads(mut self) -> Result<Self> {
        self.server.query_drop(SETTINGS).await.map_err(failed)?;
        if self.is_mariadb {
            self.server.query_drop(MARIADB_SETTINGS).await.map_err(failed)?;
        }
        match self.server.query_drop(PLAIN_TIMESTAMPS).await {
            Ok(()) | Err(Error::Server(_)) => {}
            Err(error) => return Err(failed(error)),
        }
        self.enter_zone_for_load().await?;
        Ok(self)
    }

    /// Finds the columns that hold JSON in MariaDB, where that type is LONGTEXT with a check.
    async fn mark_json(&mut self, table: &TableName, columns: &mut [TargetColumn]) -> Result<()> {
        const CHECKS: &str = "SELECT check_clause FROM information_schema.check_constraints
            WHERE constraint_schema = ? AND table_name = ?";
        let may_be_json = |column: &TargetColumn| {
            column.type_name == "longtext" && column.collation.as_deref() == Some("utf8mb4_bin")
        };
        if !self.is_mariadb || !columns.iter().any(may_be_json) {
            return Ok(());
        }
        let checks: Vec<String> = self.rows(CHECKS, &parts(table)).await?;
        for column in columns {
            let names = [quote(&column.name), backquote(&column.name)];
            column.is_checked_json = names.iter().any(|name| checks.contains(&format!("json_valid({name})")));
        }
        Ok(())
    }

    /// Renders the statement that redefines a column, and keeps its comment.
    async fn modify_column_statement(
        &mut self,
        table: &TableName,
        column: &str,
        definition: &str,
    ) -> Result<String> {
        const COMMENT: &str = "SELECT column_comment FROM information_schema.columns
            WHERE table_schema = ? AND table_name = ? AND column_name = ?";
        let [schema, name] = parts(table);
        let comment = self.rows::<String>(COMMENT, &[schema, name, column]).await?.concat();
        let comment = if comment.is_empty() { comment } else { format!(" COMMENT {}", literal(&comment)) };
        Ok(format!(
            "ALTER TABLE {}.{} MODIFY {} {definition}{comment}",
            backquote(schema),
            backquote(name),
            backquote(column)
        ))
    }

    /// Returns the `wanted` collation if the server has it, and otherwise one that compares bytes.
    async fn choose_collation(&mut self, wanted: Option<&str>) -> Result<String> {
        const HAS: &str = "SELECT 1 FROM information_schema.collations WHERE collation_name = ?";
        // Text from elsewhere is compared as it is there: by its bytes, with trailing spaces.
        let exact = if self.is_mariadb { "utf8mb4_nopad_bin" } else { "utf8mb4_0900_bin" };
        for name in wanted.into_iter().chain([exact]) {
            if !self.rows::<Row>(HAS, &[name]).await?.is_empty() {
                return Ok(name.into());
            }
        }
        Ok("utf8mb4_bin".into())
    }
}

#[async_trait]
impl Database for Session {
    /// Returns the renderer of this database's SQL statements.
    fn dialect(&self) -> &'static dyn Dialect {
        &Mysql
    }

    /// Returns the full name under which the table exists or would be created, if the connection permits that table.
    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        // The empty list of columns checks only the table's name.
        Mysql.check_names(table, &[])?;
        Ok(self.find(table).await?.name)
    }

    /// MySQL cannot defer any constraint, so the timing makes no difference.
    async fn begin(&mut self, _: ConstraintTiming) -> Result<()> {
        self.server.query_drop("START TRANSACTION").await.map_err(failed)
    }

    /// Commits, and then releases the named locks, which outlast a transaction.
    async fn commit(&mut self) -> Result<()> {
        self.server.query_drop("COMMIT").await.map_err(committing)?;
        for name in std::mem::take(&mut self.locks) {
            // If this fails, the lock is released when the session ends.
            let _ = self.server.exec_drop("DO release_lock(?)", (name,)).await;
        }
        Ok(())
    }

    /// Takes a named lock for the table, and waits up to a day for it. The table need not exist.
    async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        // A lock's name may have only 64 characters.
        let name =
            format!("rowferry {:.32}", blake3::hash(table.quoted().to_lowercase().as_bytes()).to_hex());
        if self.first_row("SELECT coalesce(get_lock(?, 86400), 0)", &[&name]).await? != Some(vec!["1".into()])
        {
            return Err(fault!(Conflict, "another load keeps the table to itself")
                .with_hint("try again when it is done"));
        }
        self.locks.push(name);
        Ok(())
    }

    /// Describes the table's columns, or returns `None` if it does not exist. It refuses a view, and a table whose
    /// engine has no transactions.
    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        const ENGINE: &str = "SELECT t.engine, e.transactions FROM information_schema.tables t
            LEFT JOIN information_schema.engines e ON e.engine = t.engine WHERE table_schema = ? AND table_name = ?";
        const COLUMNS: &str = "SELECT column_name, is_nullable = 'YES',
                coalesce(column_default <> 'NULL', 0) OR extra LIKE '%auto_increment%',
                coalesce(generation_expression <> '', 0), column_key = 'PRI', column_type, collation_name, lower(extra)
            FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
        match self.rows::<(Option<String>, Option<String>)>(ENGINE, &parts(table)).await?.pop() {
            None => return Ok(None),
            Some((_, Some(transactions))) if transactions == "YES" => {}
            Some((Some(engine), _)) => {
                return Err(fault!(
                    Refused,
                    "{table} has the engine {engine}, which cannot undo a failed load"
                )
                .with_hint("run ALTER TABLE ... ENGINE = InnoDB")
                .blaming_target());
            }
            Some((None, _)) => {
                return Err(fault!(Refused, "{table} is a view")
                    .with_hint("load the table behind it")
                    .blaming_target());
            }
        }
        let mut columns = Vec::new();
        for (name, nullable, has_default, computed, in_primary_key, type_name, collation, extra) in
            self.rows::<(_, bool, _, _, _, String, _, String)>(COLUMNS, &parts(table)).await?
        {
            columns.push(TargetColumn {
                name,
                nullable,
                has_default,
                computed,
                in_primary_key,
                replaces_null: extra.contains("auto_increment")
                    || !nullable && type_name.starts_with("timestamp"),
                changes_on_update: extra.contains("on update"),
                type_name,
                collation,
                ..TargetColumn::default()
            });
        }
        self.mark_json(table, &mut columns).await?;
        Ok(Some(columns))
    }

    /// Returns the table's time of creation, by which a load notices that its target may have been replaced. MySQL has
    /// no table id that survives OPTIMIZE, and TRUNCATE does not change this time.
    async fn incarnation(&mut self, table: &TableName) -> Result<Option<Incarnation>> {
        const CREATED: &str = "SELECT CAST(coalesce(create_time, '') AS CHAR) FROM information_schema.tables
            WHERE table_schema = ? AND table_name = ?";
        let created = self.rows(CREATED, &parts(table)).await?.pop();
        Ok(created.map(|storage| Incarnation { storage, ..Incarnation::default() }))
    }

    /// Lists the tables of this name in all schemas that the catalog shows to this user.
    async fn tables_named(&mut self, name: &str) -> Result<Vec<TableName>> {
        const SCHEMAS: &str = "SELECT table_schema FROM information_schema.tables WHERE table_name = ?";
        let schemas: Vec<String> = self.rows(SCHEMAS, &[name]).await?;
        Ok(schemas.into_iter().map(|schema| TableName { schema: Some(schema), name: name.into() }).collect())
    }

    /// Moves the counters that number these columns past the table's values, and returns notes for the user.
    async fn advance_sequences(&mut self, table: &TableName, columns: &[&str]) -> Result<Vec<String>> {
        sequences::advance(self, table, columns).await
    }

    /// Returns the statement that lets a column without a default hold NULL.
    async fn allow_null_statement(&mut self, table: &TableName, column: &TargetColumn) -> Result<String> {
        let sql_type = match Declared::parse(&column.type_name) {
            Some(_) => Mysql.type_of(column),
            None => column.type_name.clone(),
        };
        self.modify_column_statement(table, &column.name, &format!("{sql_type} NULL")).await
    }

    /// Returns a statement that gives `column` the type of `new`. It is only shown as advice.
    async fn change_type_statement(
        &mut self,
        table: &TableName,
        column: &TargetColumn,
        new: &TargetColumn,
    ) -> Result<Option<String>> {
        // The statement would take a default or AUTO_INCREMENT away.
        if column.has_default || column.changes_on_update {
            return Ok(None);
        }
        let null = if column.nullable { "NULL" } else { "NOT NULL" };
        self.modify_column_statement(table, &column.name, &format!("{} {null}", Mysql.type_of(new)))
            .await
            .map(Some)
    }

    /// Returns all that follows the type in the column's definition.
    async fn kept_definition(
        &mut self,
        table: &TableName,
        column: &TargetColumn,
        _: &TargetColumn,
    ) -> Result<Option<String>> {
        definition::after_type(self, table, column).await
    }

    /// Reads the table's comment, in which a load may have marked a table that it created.
    async fn table_comment(&mut self, table: &TableName) -> Result<Option<String>> {
        const NOTE: &str =
            "SELECT table_comment FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";
        Ok(self.rows(NOTE, &parts(table)).await?.pop())
    }

    /// Describes a new column for `field`. `key_parts` is the number of columns in the key that it belongs to, or 0.
    async fn column_for(&mut self, field: &Field, key_parts: usize) -> Result<TargetColumn> {
        // The source's own type is kept, unless only MariaDB has it or a key cannot hold it.
        let is_usable = |declared: &Declared| {
            (self.is_mariadb || !matches!(declared.base, "uuid" | "inet4" | "inet6"))
                && !(declared.is_long() && key_parts > 0)
        };
        let source = field
            .declared(ENGINE)
            .filter(|text| Declared::parse(text).is_some_and(|declared| is_usable(&declared)));
        let text = source
            .map_or_else(|| type_name(field.sql_type().unwrap_or(SqlType::Json), key_parts), Into::into);
        let declared = Declared::parse(&text).unwrap_or_default();
        let collation = if declared.is_text() && declared.base != "json" {
            Some(self.choose_collation(declared.collation.as_deref()).await?)
        } else {
            None
        };
        let text = match text.rsplit_once(" collate ") {
            Some((bare_type, _)) if declared.collation.is_some() => bare_type,
            _ => &text,
        };
        Ok(TargetColumn { collation, ..TargetColumn::new(field, text.into()) })
    }

    /// Runs a statement, and returns how many rows it has matched. While `is_busy` is set, dropping the session kills
    /// the statement on the server.
    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        self.guard.is_busy = true;
        let done = match parameters {
            [] => self.server.query_drop(sql).await,
            _ => self.server.exec_drop(sql, bound(parameters)).await,
        };
        self.guard.is_busy = false;
        let rows = done.map(|()| self.server.affected_rows()).map_err(failed)?;
        // A warning means that the server has changed a value.
        if (sql.starts_with("INSERT") || sql.starts_with("UPDATE"))
            && let Some(warning) = insert::warnings(self).await?.first()
        {
            // Without columns and earlier rows, the fault names no row.
            return Err(from_server(warning, &[], 0));
        }
        Ok(rows)
    }

    /// Returns the first row of a query as texts, or `None` if there are no rows.
    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        self.guard.is_busy = true;
        let row: Result<Option<Row>, _> = match parameters {
            [] => self.server.query_first(sql).await,
            _ => self.server.exec_first(sql, bound(parameters)).await,
        };
        self.guard.is_busy = false;
        let text = |value| match value {
            Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            // `true` turns backslash escapes off, which makes no difference to a number.
            number => number.as_sql(true),
        };
        Ok(row.map_err(failed)?.map(|row| row.unwrap().into_iter().map(text).collect()))
    }

    /// Inserts the rows with INSERTs of many rows each, while another thread encodes them. Returns the server's count.
    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let mut insert = Insert::new(table, &columns, Mysql.append(table, &columns, &rows.schema));
        let mut batches = rows.batches;
        let mut chunks = produce(move |producer| {
            let mut before = 0;
            while let Some(batch) = producer.pull(&mut batches).transpose()? {
                for chunk in encode::chunks(&batch) {
                    producer.send(encode::values(&chunk, &columns, before)?)?;
                    before += chunk.num_rows() as u64;
                }
            }
            Ok(())
        });
        let mut inserted = 0;
        while let Some(values) = chunks.try_next().await? {
            inserted += insert.send(self, values).await?;
        }
        Ok(inserted)
    }
}
