//! MySQL as a load's target.

use arrow::datatypes::Field;
use async_trait::async_trait;
use futures::TryStreamExt;
use mysql_async::prelude::Queryable;
use mysql_async::{Row, ServerError, Value};
use rowferry_job::TableName;
use rowferry_types::{Engine, Result, Rows, SqlType, Tags, fault, produce};

use super::dialect::{Mysql, markers};
use super::error::{committing, failed, from_server, inserting};
use super::session::{bound, parts};
use super::types::{Declared, type_name};
use super::{Session, encode};
use crate::{Checks, Database, Dialect, TargetColumn};

/// The server's own modes could cut values, turn a key of 0 into the next number, or refuse the zero
/// dates that another MySQL sends. The idle timeout frees the locks of an agent that froze.
const SETTINGS: &str = "SET sql_mode = 'STRICT_ALL_TABLES,ANSI_QUOTES,NO_BACKSLASH_ESCAPES,NO_AUTO_VALUE_ON_ZERO,\
    NO_ENGINE_SUBSTITUTION,ALLOW_INVALID_DATES', sql_notes = 1, sql_safe_updates = 0, foreign_key_checks = 1,
    unique_checks = 1, innodb_lock_wait_timeout = 86400, wait_timeout = 300, max_sort_length = 16384,
    sort_buffer_size = CAST(greatest(@@sort_buffer_size, 8388608) AS UNSIGNED), join_buffer_size = CAST(greatest(@@join_buffer_size, 67108864) AS UNSIGNED);
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
/// Without hash joins, a target without an index would take time by the square.
const MARIADB_SETTINGS: &str =
    "SET join_cache_level = 4, join_buffer_space_limit = greatest(@@join_buffer_space_limit, 67108864)";

/// Warnings that say nothing about values: about the binary log, and about a deprecated spelling.
const HARMLESS: [u16; 3] = [1592, 1287, 1681];

impl Session {
    pub(crate) async fn for_loads(mut self) -> Result<Self> {
        self.server.query_drop(SETTINGS).await.map_err(failed)?;
        if self.is_mariadb {
            self.server.query_drop(MARIADB_SETTINGS).await.map_err(failed)?;
        }
        Ok(self)
    }

    /// Even in strict mode, the server only notes that it has rounded a value.
    async fn check_warnings(&mut self, columns: &[String], rows_before: u64) -> Result<()> {
        if self.server.get_warnings() == 0 {
            return Ok(());
        }
        let warnings: Vec<(String, u16, String)> =
            self.server.query("SHOW WARNINGS").await.map_err(failed)?;
        match warnings.into_iter().find(|(_, code, _)| !HARMLESS.contains(code)) {
            Some((_, code, message)) => {
                Err(from_server(&ServerError { code, message, state: String::new() }, columns, rows_before))
            }
            None => Ok(()),
        }
    }

    /// The first of these collations that the server has.
    async fn collation(&mut self, wanted: Option<&str>) -> Result<String> {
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
    fn dialect(&self) -> &'static dyn Dialect {
        &Mysql
    }

    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        Mysql.check_names(table, &[])?;
        Ok(self.find(table).await?.name)
    }

    /// No constraint can wait here.
    async fn begin(&mut self, _: Checks) -> Result<()> {
        self.server.query_drop("START TRANSACTION").await.map_err(failed)
    }

    async fn commit(&mut self) -> Result<()> {
        self.server.query_drop("COMMIT").await.map_err(committing)?;
        for name in std::mem::take(&mut self.locks) {
            // If this fails, the lock goes with the session.
            let _ = self.server.exec_drop("DO release_lock(?)", (name,)).await;
        }
        Ok(())
    }

    async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        let name =
            format!("rowferry {:.32}", blake3::hash(table.quoted().to_lowercase().as_bytes()).to_hex());
        if self.first_row("SELECT coalesce(get_lock(?, 86400), 0)", &[&name]).await? != Some(vec!["1".into()])
        {
            return Err(fault!(
                Conflict,
                "another load keeps the table to itself; try again when it is done"
            ));
        }
        self.locks.push(name);
        Ok(())
    }

    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        const ENGINE: &str = "SELECT t.engine, e.transactions FROM information_schema.tables t
            LEFT JOIN information_schema.engines e ON e.engine = t.engine WHERE table_schema = ? AND table_name = ?";
        const COLUMNS: &str = "SELECT column_name, is_nullable = 'YES',
                coalesce(column_default <> 'NULL', 0) OR extra LIKE '%auto_increment%',
                coalesce(generation_expression <> '', 0), column_key = 'PRI', column_type, collation_name
            FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
        match self.rows::<(Option<String>, Option<String>)>(ENGINE, &parts(table)).await?.pop() {
            None => return Ok(None),
            Some((_, Some(transactions))) if transactions == "YES" => {}
            Some((Some(engine), _)) => {
                return Err(fault!(
                    Refused,
                    "{table} has the engine {engine}, which cannot undo a failed load; run ALTER TABLE ... ENGINE = InnoDB"
                ));
            }
            Some((None, _)) => return Err(fault!(Refused, "{table} is a view; load the table behind it")),
        }
        let column =
            |(name, nullable, has_default, computed, in_primary_key, type_name, collation)| TargetColumn {
                name,
                nullable,
                has_default,
                computed,
                in_primary_key,
                type_name,
                collation,
                ..TargetColumn::default()
            };
        Ok(Some(self.rows(COLUMNS, &parts(table)).await?.into_iter().map(column).collect()))
    }

    async fn note(&mut self, table: &TableName) -> Result<Option<String>> {
        const NOTE: &str =
            "SELECT table_comment FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";
        Ok(self.rows(NOTE, &parts(table)).await?.pop())
    }

    async fn column_for(&mut self, field: &Field, key_parts: usize) -> Result<TargetColumn> {
        let is_here = |declared: &Declared| {
            (self.is_mariadb || !matches!(declared.base, "uuid" | "inet4" | "inet6"))
                && !(declared.is_long() && key_parts > 0)
        };
        let source = field
            .declared(Engine::Mysql)
            .filter(|text| Declared::parse(text).is_some_and(|found| is_here(&found)));
        let text = source
            .map_or_else(|| type_name(field.sql_type().unwrap_or(SqlType::Json), key_parts), Into::into);
        let declared = Declared::parse(&text).unwrap_or_default();
        let collation = match declared.is_text() && declared.base != "json" {
            true => Some(self.collation(declared.collation.as_deref()).await?),
            false => None,
        };
        let text = text
            .rsplit_once(" collate ")
            .filter(|_| declared.collation.is_some())
            .map_or(&*text, |(text, _)| text);
        Ok(TargetColumn { collation, ..TargetColumn::new(field, text.into()) })
    }

    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        self.guard.is_busy = true;
        let done = match parameters {
            [] => self.server.query_drop(sql).await,
            _ => self.server.exec_drop(sql, bound(parameters)).await,
        };
        self.guard.is_busy = false;
        let rows = done.map(|()| self.server.affected_rows()).map_err(failed)?;
        if sql.starts_with("INSERT") || sql.starts_with("UPDATE") {
            self.check_warnings(&[], 0).await?;
        }
        Ok(rows)
    }

    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        self.guard.is_busy = true;
        let row: Result<Option<Row>, _> = match parameters {
            [] => self.server.query_first(sql).await,
            _ => self.server.exec_first(sql, bound(parameters)).await,
        };
        self.guard.is_busy = false;
        let text = |value| match value {
            Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            number => number.as_sql(true),
        };
        Ok(row.map_err(failed)?.map(|row| row.unwrap().into_iter().map(text).collect()))
    }

    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        let one_row = Mysql.append(table, &columns, &rows.schema);
        let another = format!(", {}", markers(&columns));
        let mut batches = rows.batches;
        let mut chunks = produce(move |outlet| {
            let mut before = 0;
            while let Some(batch) = outlet.pull(&mut batches).transpose()? {
                for chunk in encode::chunks(&batch) {
                    outlet.send(encode::values(&chunk, &columns, before)?)?;
                    before += chunk.num_rows() as u64;
                }
            }
            Ok(())
        });
        let (mut sent, mut inserted) = (0, 0);
        while let Some(values) = chunks.try_next().await? {
            let count = values.len() / names.len();
            self.guard.is_busy = true;
            let done = self.server.exec_drop(format!("{one_row}{}", another.repeat(count - 1)), values).await;
            self.guard.is_busy = false;
            done.map_err(|error| inserting(error, &names, sent))?;
            inserted += self.server.affected_rows();
            self.check_warnings(&names, sent).await?;
            sent += count as u64;
        }
        Ok(inserted)
    }
}
