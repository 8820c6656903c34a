//! Sends rows to MySQL in INSERTs of many rows each, which the server must take unchanged or not at all.

use mysql_async::prelude::Queryable;
use mysql_async::{ServerError, Value};
use rowferry_core::{Result, fault};
use rowferry_job::TableName;
use rowferry_sql_load::TargetColumn;

use crate::Session;
use crate::dialect::markers;
use crate::error::{failed, from_server, inserting};
use crate::types::Declared;

/// Warnings that say nothing about values: about the binlog, and about deprecated syntax.
const HARMLESS: [u16; 3] = [1592, 1287, 1681];
/// The warning "data truncated", which the server also gives for an ENUM's empty value.
const TRUNCATED: u16 = 1265;

/// Only a session that is not strict can store an ENUM's empty value. Each change that it makes to another value
/// leaves a warning.
const LENIENT: &str = "SET sql_mode = replace(@@sql_mode, 'STRICT_ALL_TABLES', '')";
const STRICT: &str = "SET sql_mode = concat(@@sql_mode, ',STRICT_ALL_TABLES')";

/// The INSERTs of one bulk load into one table.
pub(super) struct Insert {
    /// The statement for one row, and what each further row adds to it.
    first_row: String,
    further_row: String,
    columns: Vec<TargetColumn>,
    /// The indexes of the TIMESTAMP columns.
    instants: Vec<usize>,
    /// The indexes of the ENUM columns in which the empty text is no member, and so stands for an invalid value.
    enums: Vec<usize>,
    /// The table is the load's temporary staging table, whose name has no schema.
    is_temporary: bool,
    rows_sent: u64,
}

impl Insert {
    /// `first_row` is the INSERT for a single row of `columns`.
    pub(super) fn new(table: &TableName, columns: &[TargetColumn], first_row: String) -> Self {
        let indexes_where = |test: fn(Declared) -> bool| {
            let passes = |index: &usize| Declared::parse(&columns[*index].type_name).is_some_and(test);
            (0..columns.len()).filter(passes).collect()
        };
        Self {
            first_row,
            further_row: format!(", {}", markers(columns)),
            columns: columns.to_vec(),
            instants: indexes_where(|declared| declared.base == "timestamp"),
            enums: indexes_where(|declared| declared.base == "enum" && !declared.has_member("")),
            is_temporary: table.schema.is_none(),
            rows_sent: 0,
        }
    }

    /// Inserts rows, whose cells are given row after row, and returns the server's count of them.
    ///
    /// A TIMESTAMP is sent in local time. Rows from the hour that comes twice a year are sent under a fixed offset.
    pub(super) async fn send(&mut self, session: &mut Session, values: Vec<Value>) -> Result<u64> {
        let mut inserted = 0;
        let mut has_repeated_hour = false;
        for rows in session.convert_to_local_time(values, self.columns.len(), &self.instants).await? {
            let Some(offset) = rows.offset else {
                inserted += self.send_allowing_empty_enums(session, rows.values).await?;
                continue;
            };
            has_repeated_hour = true;
            session.use_offset(offset).await?;
            let outcome = self.send_allowing_empty_enums(session, rows.values).await;
            let restored = session.use_own_zone().await;
            inserted += outcome?;
            restored?;
        }
        // The statements that follow compare these rows, and MySQL compares their local times. MariaDB does not.
        if has_repeated_hour && self.is_temporary && !session.is_mariadb {
            session.keep_present_offset().await?;
        }
        Ok(inserted)
    }

    /// Inserts the rows, and turns strict mode off meanwhile if an ENUM has the empty value.
    async fn send_allowing_empty_enums(&mut self, session: &mut Session, values: Vec<Value>) -> Result<u64> {
        let is_empty = |value: &Value| matches!(value, Value::Bytes(text) if text.is_empty());
        let enums =
            values.chunks(self.columns.len()).flat_map(|row| self.enums.iter().map(|index| &row[*index]));
        let empty_values = enums.filter(|value| is_empty(value)).count();
        if empty_values == 0 {
            return self.execute(session, values, 0).await;
        }
        session.server.query_drop(LENIENT).await.map_err(failed)?;
        let outcome = self.execute(session, values, empty_values).await;
        let restored = session.server.query_drop(STRICT).await.map_err(failed);
        outcome.and_then(|inserted| restored.map(|()| inserted))
    }

    /// Runs one INSERT, and fails on any warning about a value. `empty_values` counts the empty values in ENUM columns,
    /// each of which causes a warning that is ignored.
    async fn execute(
        &mut self,
        session: &mut Session,
        values: Vec<Value>,
        empty_values: usize,
    ) -> Result<u64> {
        let count = values.len() / self.columns.len();
        let statement = format!("{}{}", self.first_row, self.further_row.repeat(count - 1));
        session.guard.is_busy = true;
        let done = session.server.exec_drop(statement, values).await;
        session.guard.is_busy = false;
        done.map_err(|error| inserting(error, &self.columns, self.rows_sent))?;
        let inserted = session.server.affected_rows();
        let warned = usize::from(session.server.get_warnings());
        if warned > empty_values {
            let is_excused = |warning: &ServerError| {
                let is_named =
                    |index: &usize| warning.message.contains(&format!("'{}'", self.columns[*index].name));
                empty_values > 0 && warning.code == TRUNCATED && self.enums.iter().any(is_named)
            };
            let listed = warnings(session).await?;
            if let Some(warning) = listed.iter().find(|warning| !is_excused(warning)) {
                return Err(from_server(warning, &self.columns, self.rows_sent));
            }
            // The server lists only its first warnings, and the one that matters is not among them.
            if listed.len() < empty_values {
                return Err(fault!(BadValue, "a value does not fit its column")
                    .with_hint("correct it, or change the target's column"));
            }
        }
        self.rows_sent += count as u64;
        Ok(inserted)
    }
}

/// Lists the last statement's warnings about values. Even in strict mode, the server only notes that it has rounded a
/// value.
pub(super) async fn warnings(session: &mut Session) -> Result<Vec<ServerError>> {
    if session.server.get_warnings() == 0 {
        return Ok(Vec::new());
    }
    let all: Vec<(String, u16, String)> = session.server.query("SHOW WARNINGS").await.map_err(failed)?;
    let harmful = all.into_iter().filter(|(_, code, _)| !HARMLESS.contains(code));
    Ok(harmful.map(|(_, code, message)| ServerError { code, message, state: String::new() }).collect())
}
