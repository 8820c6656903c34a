//! A table or a query, out of one read-only snapshot.

mod columns;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use async_trait::async_trait;
use futures::{TryStreamExt, stream};
use mysql_async::prelude::Queryable;
use mysql_async::{Row, Value};
use rowferry_job::{Listed, Origin, TableName, choose_tables};
use rowferry_types::{
    BATCH_BYTES, Engine, Result, Rows, SqlType, Tags, check_distinct, fault, produce, suggest,
};
use tokio::sync::OwnedMutexGuard;

use self::columns::{Selection, spelled};
use super::error::failed;
use super::narrowing::{implied, without_zone};
use super::session::{Located, parts};
use super::{Session, backquote, decode};
use crate::snapshot::{Lane, Snapshot};
use crate::source::{Reading, Request, Source};

/// The driver's rows take much more memory than their values do.
const ROWS: usize = 2048;
const BEGIN: &str =
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";

/// What a SELECT reads from, and what the catalog knows about it.
#[derive(Default)]
struct Relation {
    sql: String,
    /// All its columns, which `*` would not give if some are invisible.
    list: String,
    key: Vec<String>,
    /// Each column's type, and whether it can be NULL.
    declared: HashMap<String, (String, bool)>,
    expected: u64,
}

#[async_trait]
impl Lane for Session {
    /// Leaves `where` to the caller.
    async fn read(mut lane: OwnedMutexGuard<Self>, request: &Request) -> Result<Reading> {
        let transfer = &request.transfer;
        let relation = match &transfer.origin {
            Origin::Table(table) => lane.table(table).await?,
            Origin::Query(query) => lane.query(query).await?,
            _ => return Err(fault!(Internal, "the request names no one table")),
        };
        let whole = format!("SELECT {} FROM {}", relation.list, relation.sql);
        let columns = lane.server.prep(whole).await.map_err(failed)?.columns().to_vec();
        let selection = Selection::new(&relation, &columns, request)?;
        let fields = selection.fields.clone();
        let mut select = select(&selection.list(), &relation.sql, &fields, request);
        if let Some(range) = request.key_range(&relation.key, fields.iter(), backquote, key_literal)? {
            select = format!("{select} AND {range}");
        }
        let schema = Arc::new(Schema::new(fields));
        check_distinct(&schema)?;

        if request.columns_only {
            return Ok(Reading::unfiltered(spelled(
                Rows { key: relation.key, ..Rows::of(schema, Vec::new()) },
                transfer,
            )));
        }
        let (output, places) = (Arc::clone(&schema), Vec::from_iter(0..schema.fields().len()));
        let batches = produce(move |outlet| {
            lane.guard.is_busy = true;
            {
                let started = stream::once(lane.server.exec_stream::<Row, _, _>(select, ()));
                let mut rows = pin!(started.try_flatten().map_err(failed));
                let (mut waiting, mut bytes, mut before) = (Vec::new(), 0, 0);
                loop {
                    let row = outlet.pull(&mut rows).transpose()?;
                    let is_last = row.is_none();
                    bytes += row.as_ref().map_or(0, size);
                    waiting.extend(row);
                    if is_last || waiting.len() >= ROWS || bytes >= BATCH_BYTES {
                        outlet.send(decode::batch(&output, &places, &waiting, before)?)?;
                        (before, bytes) = (before + waiting.drain(..).len() as u64, 0);
                    }
                    if is_last {
                        break;
                    }
                }
            }
            lane.guard.is_busy = false;
            Ok(())
        });
        let expected =
            if transfer.filter.is_some() || request.since.is_some() { 0 } else { relation.expected };
        let rows = spelled(Rows { schema, key: relation.key, batches }, transfer);
        Ok(Reading { expected, ..Reading::unfiltered(rows) })
    }
}

fn size(row: &Row) -> usize {
    (0..row.len())
        .map(|index| if let Some(Value::Bytes(bytes)) = row.as_ref(index) { bytes.len() } else { 8 })
        .sum()
}

fn select(list: &str, from: &str, fields: &[Field], request: &Request) -> String {
    let as_they_are: Vec<Field> =
        fields.iter().filter(|field| !request.transfer.types.contains_key(field.name())).cloned().collect();
    let mut conditions =
        request.transfer.filter.as_ref().map_or_else(Vec::new, |filter| implied(filter, &as_they_are));
    if let Some((field, bound)) = request.lower_bound(fields) {
        let name = backquote(field.name());
        let or_null = if field.is_nullable() { format!(" OR {name} IS NULL") } else { String::new() };
        conditions.extend(without_zone(Some(bound)).map(|bound| format!("({name} >= {bound}{or_null})")));
    }
    if let Some(resend) = &request.resend {
        conditions.push(
            resend
                .columns
                .iter()
                .map(|name| format!("{} IS NOT NULL", backquote(name)))
                .collect::<Vec<_>>()
                .join(" OR "),
        );
    }
    conditions.push("TRUE".into());
    format!("SELECT {list} FROM {from} WHERE {}", conditions.join(" AND "))
}

/// An enum or a set sorts by its numbers, and is compared by its texts.
fn key_literal(field: &Field, value: Option<&str>) -> Option<String> {
    let (declared, text) = (field.declared(Engine::Mysql)?, value.unwrap_or_default());
    match field.sql_type()? {
        SqlType::Text if declared.starts_with("char") || declared.starts_with("varchar") => {
            Some(format!("_utf8mb4 X'{}'", hex::encode(text)))
        }
        SqlType::Binary => {
            Some(format!("X'{}'", hex::encode(hex::decode(text.trim_start_matches("\\x")).ok()?)))
        }
        _ => {
            let sample = if field.data_type().is_temporal() { "2000-01-01" } else { "0" };
            without_zone(crate::source::comparable(field, value.unwrap_or(sample)))
        }
    }
}

impl Session {
    /// MySQL cannot share a snapshot between sessions without stopping its writers.
    pub(crate) async fn snapshot(mut self, origin: &Origin) -> Result<Arc<dyn Source>> {
        self.hold(&[]).await?;
        let tables =
            if matches!(origin, Origin::Tables(_)) { self.chosen(origin, false).await? } else { Vec::new() };
        Ok(Snapshot::of([self], tables))
    }

    /// Begins a snapshot, and keeps `tables` from being altered while it lasts.
    pub(super) async fn hold(&mut self, tables: &[TableName]) -> Result<()> {
        self.server.query_drop(BEGIN).await.map_err(failed)?;
        for table in tables {
            self.server
                .query_drop(format!("SELECT 1 FROM {} LIMIT 1", parts(table).map(backquote).join(".")))
                .await
                .map_err(failed)?;
        }
        Ok(())
    }

    /// With `logged`, a wildcard takes no views.
    pub(crate) async fn chosen(&mut self, origin: &Origin, logged: bool) -> Result<Vec<TableName>> {
        const ALL: &str = "SELECT table_schema, table_name, table_schema = database(), table_type = 'VIEW' FROM information_schema.tables
            WHERE table_type IN ('BASE TABLE', 'VIEW', 'SYSTEM VERSIONED')
            AND (table_schema = database() OR table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema'))";
        let listed = |(schema, name, in_default_schema, is_view): (_, _, _, bool)| Listed {
            name: TableName { schema: Some(schema), name },
            in_default_schema,
            needs_naming: logged && is_view,
        };
        match origin {
            Origin::Tables(patterns) => choose_tables(
                patterns,
                self.rows(ALL, &[]).await?.into_iter().map(listed).collect(),
                &self.connection,
            ),
            Origin::Table(table) => Ok(vec![self.find(&table.parse()?).await?.name]),
            _ => Ok(Vec::new()),
        }
    }

    async fn table(&mut self, table: &str) -> Result<Relation> {
        const KEY: &str = "SELECT column_name FROM information_schema.statistics
            WHERE table_schema = ? AND table_name = ? AND index_name = 'PRIMARY' ORDER BY seq_in_index";
        const COLUMNS: &str = "SELECT column_name, concat(column_type, coalesce(concat(' collate ', collation_name), '')), is_nullable = 'YES'
            FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
        const NEIGHBOURS: &str =
            "SELECT table_name FROM information_schema.tables WHERE table_schema = ? ORDER BY 1";
        let Located { name, in_default_schema, rows } = self.find(&table.parse()?).await?;
        let Some(expected) = rows else {
            let mut others: Vec<String> = self.rows(NEIGHBOURS, &parts(&name)[..1]).await?;
            others
                .retain(|other| self.connection.check_table(&name.sibling(other), in_default_schema).is_ok());
            return Err(fault!(NotFound, "there is no table `{name}`; {}", suggest(&name.name, others)));
        };
        let columns: Vec<(String, String, bool)> = self.rows(COLUMNS, &parts(&name)).await?;
        Ok(Relation {
            sql: parts(&name).map(backquote).join("."),
            list: columns.iter().map(|(name, ..)| backquote(name)).collect::<Vec<_>>().join(", "),
            key: self.rows(KEY, &parts(&name)).await?,
            declared: columns
                .into_iter()
                .map(|(name, declared, nullable)| (name, (declared, nullable)))
                .collect(),
            expected,
        })
    }

    async fn query(&mut self, query: &str) -> Result<Relation> {
        let query = query.trim_end_matches(|c: char| c == ';' || c.is_whitespace());
        // Text that the server takes as one whole statement cannot close the parenthesis around it.
        if self.server.prep(query).await.map_err(failed)?.columns().is_empty() {
            return Err(fault!(BadSql, "the `query` returns no columns; write one SELECT"));
        }
        Ok(Relation { sql: format!("(\n{query}\n) AS query"), list: "*".into(), ..Relation::default() })
    }
}
