//! Reads one table or query with a prepared statement, in a session whose transaction has begun already.
//!
//! MySQL compares text and divides numbers in its own ways, so the transfer's `where` is applied by the caller. The
//! server gets only those parts of it that are safe to apply early.
//!
//! A cursor, which is an incremental read, also asks for the *history*: what has happened to its table since the last
//! run.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

mod columns;
mod history;
mod pushdown;
mod relation;
mod zone_choice;

use std::pin::pin;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use futures::{TryStreamExt, stream};
use mysql_async::prelude::Queryable;
use mysql_async::{Column, Conn, Row, Value};
use rowferry_connector::snapshot::SnapshotSession;
use rowferry_connector::source::{History, HistoryRequest, Reading, Request, resume_clause};
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Code, Producer, Result, fault, produce};
use rowferry_data::{BATCH_BYTES, Rows, SqlType, Tags, check_distinct};
use rowferry_job::Origin;
use tokio::sync::OwnedMutexGuard;

use self::columns::{choose_fields, format_dates_as_text, select_statement};
use self::pushdown::{Pushdown, literal_without_offset};
use self::relation::Relation;
use self::zone_choice::ZoneChoice;
use crate::decode;
use crate::error::failed;
use crate::facts::ENGINE;
use crate::names::backquote;
use crate::session::Session;

/// A batch has few rows, because the driver's rows take much more memory than their values do.
const ROWS_PER_BATCH: usize = 2048;

#[async_trait]
impl SnapshotSession for Session {
    /// Reports the open transactions, and events such as a truncate that could make an incremental read miss rows.
    async fn history(mut session: OwnedMutexGuard<Self>, request: &HistoryRequest) -> Result<History> {
        history::read(&mut session, request).await
    }

    /// Builds the SELECT for one request, and returns its rows as a stream that holds the session.
    async fn read(mut session: OwnedMutexGuard<Self>, request: &Request) -> Result<Reading> {
        let transfer = &request.transfer;
        let relation = Relation::look_up(&mut session, &transfer.origin).await?;
        if matches!(transfer.origin, Origin::Table(_)) && transfer.columns.is_empty() {
            check_all_columns_are_readable(&mut session.server, &relation.sql).await?;
        }
        let select_all = format!("SELECT {} FROM {}", relation.all_columns, relation.sql);
        let columns = session.server.prep(select_all).await.map_err(failed)?.columns().to_vec();
        let zone = ZoneChoice::for_read(&mut session, transfer).await?;
        let fields = choose_fields(&relation, &columns, request)?;
        let condition = where_clause(request, &relation.key, &fields, &columns, zone)?;
        let select = select_statement(&fields, zone, &format!("{} WHERE {condition}", relation.sql));
        let schema = Arc::new(Schema::new(fields));
        check_distinct(&schema)?;

        if request.columns_only {
            let rows = Rows { key: relation.key, ..Rows::from_batches(schema, Vec::new()) };
            return Ok(Reading::unfiltered(format_dates_as_text(rows, transfer)));
        }
        zone.apply(&mut session).await?;
        let batch_schema = Arc::clone(&schema);
        let batches = produce(move |producer| {
            // After an early return the flag stays set, so that dropping the session stops the statement.
            session.guard.is_busy = true;
            send_batches(&mut session.server, select, &batch_schema, producer)?;
            session.guard.is_busy = false;
            producer.wait(check_warnings(&mut session.server))
        });

        let is_partial = transfer.filter.is_some() || request.since.is_some();
        let expected = if is_partial { 0 } else { relation.estimated_rows };
        let rows = format_dates_as_text(Rows { schema, key: relation.key, batches }, transfer);
        Ok(Reading { expected, ..Reading::unfiltered(rows) })
    }
}

/// Fails if the user may read only some of a table's columns. The catalog lists only those, so a transfer of the whole
/// table would drop the others in silence. `*` asks for them all.
async fn check_all_columns_are_readable(server: &mut Conn, table: &str) -> Result<()> {
    match server.prep(format!("SELECT * FROM {table}")).await.map_err(failed) {
        Ok(_) => Ok(()),
        Err(fault) if fault.code == Code::Denied => {
            Err(fault!(Refused, "the connection's user may not read all the columns of {table}").with_hint(
                in_job_or_copy(
                    "grant it SELECT on the table, or name the columns that are meant in `columns`",
                    "grant it SELECT on the table, or name the columns that are meant in --query",
                ),
            ))
        }
        Err(fault) => Err(fault),
    }
}

/// Writes all that follows `WHERE`, which for `resume: key` includes an ORDER BY. `fields` are the columns that are
/// read, and `columns` is the server's description of all the relation's columns.
fn where_clause(
    request: &Request,
    key: &[String],
    fields: &[Field],
    columns: &[Column],
    zone: ZoneChoice,
) -> Result<String> {
    let mut conditions = Pushdown::new(fields, columns, zone == ZoneChoice::Utc).conditions(request);
    // After a column was added, a journal asks again for the rows that have a value in it.
    if let Some(resend) = &request.resend {
        let alternatives: Vec<String> =
            resend.columns.iter().map(|name| format!("{} IS NOT NULL", backquote(name))).collect();
        conditions.push(format!("({})", alternatives.join(" OR ")));
    }
    let resume = resume_clause(request, key, fields.iter(), backquote, key_literal)?;
    conditions.push(resume.unwrap_or_else(|| "TRUE".into()));
    Ok(conditions.join(" AND "))
}

/// Writes a value of a key's column for `resume: key`, if the server compares that column in the order in which it
/// sorts. An ENUM or a SET is unsuitable, since it sorts by its numbers and is compared by its texts.
///
/// Without a value, a sample stands in, since the caller then only asks whether the column is suitable.
fn key_literal(field: &Field, value: Option<&str>) -> Option<String> {
    let declared = field.declared(ENGINE)?;
    let text = value.unwrap_or_default();
    match field.sql_type()? {
        SqlType::Text if declared.starts_with("char") || declared.starts_with("varchar") => {
            Some(format!("_utf8mb4 X'{}'", hex::encode(text)))
        }
        SqlType::Binary => {
            // Decoding proves that the text has only hexadecimal digits.
            let bytes = hex::decode(text.trim_start_matches("\\x")).ok()?;
            Some(format!("X'{}'", hex::encode(bytes)))
        }
        _ => {
            let sample = if field.data_type().is_temporal() { "2000-01-01" } else { "0" };
            literal_without_offset(field, value.unwrap_or(sample))
        }
    }
}

/// Runs the SELECT, and sends its rows in batches. It blocks, so it runs on the producer's thread.
fn send_batches(
    server: &mut Conn,
    select: String,
    schema: &SchemaRef,
    producer: &Producer<RecordBatch>,
) -> Result<()> {
    let execution = stream::once(server.exec_stream::<Row, _, _>(select, ()));
    let mut rows = pin!(execution.try_flatten().map_err(failed));
    let mut waiting = Vec::new();
    let mut waiting_bytes = 0;
    let mut rows_before = 0;
    while let Some(row) = producer.pull(&mut rows) {
        let row = row?;
        waiting_bytes += size_in_bytes(&row);
        waiting.push(row);
        if waiting.len() >= ROWS_PER_BATCH || waiting_bytes >= BATCH_BYTES {
            producer.send(decode::to_batch(schema, &waiting, rows_before)?)?;
            rows_before += waiting.len() as u64;
            waiting.clear();
            waiting_bytes = 0;
        }
    }
    producer.send(decode::to_batch(schema, &waiting, rows_before)?)
}

/// Roughly how large a row's values are.
fn size_in_bytes(row: &Row) -> usize {
    (0..row.len())
        .map(|index| if let Some(Value::Bytes(bytes)) = row.as_ref(index) { bytes.len() } else { 8 })
        .sum()
}

/// Fails if the last statement gave a warning, which is how the server says that it has cut or replaced a value.
async fn check_warnings(server: &mut Conn) -> Result<()> {
    const CUT_BY_GROUP_CONCAT: u16 = 1260;
    /// These warnings are about deprecated syntax, an optimizer hint, or a plan that could not use an index.
    const HARMLESS: [u16; 7] = [1287, 1681, 1739, 3126, 3128, 3170, 3719];
    if server.get_warnings() == 0 {
        return Ok(());
    }
    let warnings: Vec<(String, u16, Vec<u8>)> = server.query("SHOW WARNINGS").await.map_err(failed)?;
    // The warning's text is not passed on, because it quotes the value.
    match warnings.iter().find(|(level, code, _)| level != "Note" && !HARMLESS.contains(code)) {
        Some((_, CUT_BY_GROUP_CONCAT, _)) => {
            Err(fault!(LimitExceeded, "the server cut a value of group_concat()")
                .with_hint("raise `group_concat_max_len` in the connection's `on_connect`"))
        }
        Some((_, code, _)) => {
            Err(fault!(BadSql, "the server changed a value while it read, with warning {code}").with_hint(
                "run the query or view in its own client, where SHOW WARNINGS says which, and correct it",
            ))
        }
        None if warnings.is_empty() => {
            Err(fault!(BadSql, "the server gave a warning while it read, and did not keep it")
                .with_hint("set `max_error_count` above 0"))
        }
        None => Ok(()),
    }
}
