//! PostgreSQL as a load's target.

use std::pin::pin;

use arrow::datatypes::Field;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use rowferry_job::TableName;
use rowferry_types::{Engine, Result, Rows, SqlType, Tags, produce, quote_list};
use tokio_postgres::Row;
use tokio_postgres::types::{Kind, ToSql};

use super::dialect::{Postgres, differs_from};
use super::error::{committing, copying, failed};
use super::types::type_name;
use super::{COPY_HEADER, COPY_TRAILER, Session, encode};
use crate::{Checks, Database, Dialect, TargetColumn};

/// The ledger needs each statement to see what others have committed, and its commit to be durable.
/// The timeout frees the locks of an agent that froze.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '5min';
    SELECT pg_catalog.set_config('synchronous_commit', 'local', true) WHERE pg_catalog.current_setting('synchronous_commit') = 'off'";

/// Follows domains down to the type underneath.
const COLUMNS: &str = "WITH RECURSIVE layer AS (
        SELECT attnum, atttypid AS type, atttypmod AS modifier FROM pg_catalog.pg_attribute
        WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, t.typbasetype, t.typtypmod FROM layer JOIN pg_catalog.pg_type t ON t.oid = type AND t.typtype = 'd')
    SELECT a.attname::text, NOT a.attnotnull,
        a.atthasdef OR a.attidentity <> '' OR (SELECT typdefault IS NOT NULL FROM pg_catalog.pg_type WHERE oid = a.atttypid),
        a.attgenerated <> '', pg_catalog.format_type(a.atttypid, a.atttypmod),
        CASE WHEN t.typtype = 'e' THEN 'enum' WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN t.typname::text ELSE '' END,
        modifier,
        EXISTS (SELECT FROM pg_catalog.pg_constraint WHERE conrelid = $1 AND contype = 'p' AND a.attnum = ANY (conkey)),
        (SELECT oid::regcollation::text FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic),
        CASE WHEN t.oid <> a.atttypid THEN pg_catalog.format_type(t.oid, modifier) END
    FROM layer JOIN pg_catalog.pg_type t ON t.oid = type AND t.typtype <> 'd'
    JOIN pg_catalog.pg_attribute a ON a.attrelid = $1 AND a.attnum = layer.attnum ORDER BY a.attnum";

/// A delete from a parent also empties its partitions, which are its own, and its heirs, which are not.
const CASCADES: &str = "WITH RECURSIVE family AS (
        SELECT $1::text::regclass::oid AS member UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN family ON inhparent = member)
    , changed AS (SELECT conrelid AS oid FROM pg_catalog.pg_constraint
    WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd')
        AND confrelid IN (SELECT member FROM family) AND conrelid NOT IN (SELECT member FROM family)
    UNION SELECT member FROM family JOIN pg_catalog.pg_class c ON c.oid = member
    WHERE NOT c.relispartition AND member <> $1::text::regclass::oid) SELECT oid FROM changed";

/// Partitions may have foreign keys of their own.
const PARENTS: &str = "SELECT confrelid AS oid FROM pg_catalog.pg_constraint WHERE contype = 'f'
    AND (conrelid = pg_catalog.to_regclass($1) OR conrelid IN (SELECT relid FROM pg_catalog.pg_partition_tree(pg_catalog.to_regclass($1))))";

impl Session {
    /// The tables that a query about `table` selects by their `oid`. A partition stands for its whole table.
    async fn related(&self, query: &str, table: &TableName) -> Result<Vec<TableName>> {
        let names = format!(
            "SELECT DISTINCT nspname::text, relname::text FROM ({query}) AS found
            JOIN pg_catalog.pg_class c ON c.oid = coalesce(pg_catalog.pg_partition_root(found.oid), found.oid)
            JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace ORDER BY 1, 2"
        );
        let name = |row: &Row| Ok(TableName { schema: row.try_get(0)?, name: row.try_get(1)? });
        self.rows(&names, &[&table.quoted()])
            .await?
            .iter()
            .map(name)
            .collect::<Result<_, _>>()
            .map_err(failed)
    }
}

fn bound<'a>(parameters: &'a [&'a str]) -> Vec<&'a (dyn ToSql + Sync)> {
    parameters.iter().map(|parameter| parameter as _).collect()
}

fn target_column(row: &Row) -> Result<TargetColumn, tokio_postgres::Error> {
    Ok(TargetColumn {
        name: row.try_get(0)?,
        nullable: row.try_get(1)?,
        has_default: row.try_get(2)?,
        computed: row.try_get(3)?,
        type_name: row.try_get(4)?,
        base_type: row.try_get(5)?,
        modifier: row.try_get(6)?,
        in_primary_key: row.try_get(7)?,
        collation: row.try_get(8)?,
        underlying: row.try_get(9)?,
        stored: None,
    })
}

#[async_trait]
impl Database for Session {
    fn dialect(&self) -> &'static dyn Dialect {
        &Postgres
    }

    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        Postgres.check_names(table, &[])?;
        Ok(self.find(table).await?.name)
    }

    async fn begin(&mut self, checks: Checks) -> Result<()> {
        let when = if checks == Checks::AtOnce { "IMMEDIATE" } else { "DEFERRED" };
        self.start_transaction(&format!("{BEGIN}; SET CONSTRAINTS ALL {when}")).await
    }

    async fn commit(&mut self) -> Result<()> {
        self.client.batch_execute("COMMIT").await.map_err(committing)
    }

    async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        const LOCK: &str =
            "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('rowferry ' || $1, 0))";
        self.execute(LOCK, &[&table.quoted()]).await.map(drop)
    }

    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        // A query, not `to_regclass`: the catalog cache can miss a table made while this session waited for a lock.
        const OID: &str =
            "SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = $1::text AND c.relname = $2::text";
        let Some(found) = self.rows(OID, &[&table.schema, &table.name]).await?.pop() else { return Ok(None) };
        let oid: u32 = found.try_get(0).map_err(failed)?;
        self.rows(COLUMNS, &[&oid])
            .await?
            .iter()
            .map(target_column)
            .collect::<Result<_, _>>()
            .map(Some)
            .map_err(failed)
    }

    async fn cascades(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        self.related(CASCADES, table).await
    }

    async fn parents(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        self.related(PARENTS, table).await
    }

    async fn note(&mut self, table: &TableName) -> Result<Option<String>> {
        const NOTE: &str = "SELECT coalesce(pg_catalog.obj_description($1::text::regclass, 'pg_class'), '')";
        Ok(self.texts(NOTE, &[&table.quoted()]).await?.pop())
    }

    async fn may_drop_rows(&mut self, table: &TableName) -> Result<bool> {
        const MAY: &str = "SELECT '' FROM pg_catalog.pg_class c WHERE c.oid = pg_catalog.to_regclass($1)
            AND (c.relhassubclass OR c.relhasrules OR c.relrowsecurity
                OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal))";
        Ok(self.first_row(MAY, &[&table.quoted()]).await?.is_some())
    }

    async fn column_for(&mut self, field: &Field, _: usize) -> Result<TargetColumn> {
        const EXISTS: &str =
            "SELECT '' FROM pg_catalog.pg_type WHERE oid = pg_catalog.to_regtype($1) AND typtype <> 'p'";
        // The declared type is used only once this server has read it as a type, and then in its own words.
        let name = match field.declared(Engine::Postgres) {
            Some(declared) if self.first_row(EXISTS, &[declared]).await?.is_some() => declared.to_owned(),
            _ => type_name(field.sql_type().unwrap_or(SqlType::Json)),
        };
        let probe = self.client.prepare(&format!("SELECT NULL::{name}")).await.map_err(failed)?;
        let mut column = TargetColumn::new(field, self.type_names(probe.columns()).await?.concat());
        for found in probe.columns() {
            column.modifier = found.type_modifier();
            column.base_type = match (found.type_().kind(), found.type_().schema()) {
                (Kind::Enum(_), _) => "enum".into(),
                (_, "pg_catalog") => found.type_().name().into(),
                _ => String::new(),
            };
        }
        const DOMAIN: &str = "SELECT pg_catalog.format_type(oid, NULL) FROM pg_catalog.pg_type
            WHERE oid = pg_catalog.to_regtype($1) AND pg_catalog.format_type(typbasetype, typtypmod) = $2 AND NOT typnotnull";
        if let Some(domain) = field.domain()
            && let Some(domain) = self.texts(DOMAIN, &[&domain, &column.type_name]).await?.pop()
        {
            column.underlying = Some(std::mem::replace(&mut column.type_name, domain));
        }
        Ok(column)
    }

    async fn upsert_by_primary_key(
        &mut self,
        table: &TableName,
        key: &[String],
        values: &[String],
    ) -> Result<Option<[String; 2]>> {
        // ON CONFLICT would fire insert triggers for updated rows, and does not see rules, heirs or a deferrable key.
        const IS_ODD: &str = "SELECT '' FROM pg_catalog.pg_class c LEFT JOIN pg_catalog.pg_index i ON i.indrelid = c.oid AND i.indisprimary
            WHERE c.oid = pg_catalog.to_regclass($1) AND (c.relkind <> 'r' OR NOT i.indimmediate)";
        if values.is_empty()
            || self.may_drop_rows(table).await?
            || self.first_row(IS_ODD, &[&table.quoted()]).await?.is_some()
        {
            return Ok(None);
        }
        let (key, set, new) = (quote_list("", key), quote_list("", values), quote_list("excluded.", values));
        // An updated row carries the lock that ON CONFLICT took; a new one has none.
        let start = format!(
            "WITH written AS (INSERT INTO {} AS t ({key}, {set}) OVERRIDING SYSTEM VALUE SELECT {key}, {set} FROM ",
            table.quoted()
        );
        let end = format!(
            " AS s
                ON CONFLICT ({key}) DO UPDATE SET ({set}) = ROW({new}) WHERE {} RETURNING xmax = 0 AS is_new)
            SELECT count(*) FILTER (WHERE is_new), count(*) FILTER (WHERE NOT is_new) FROM written",
            differs_from("excluded", values)
        );
        Ok(Some([start, end]))
    }

    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        self.client.execute(sql, &bound(parameters)).await.map_err(failed)
    }

    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        let texts = |row: &Row| {
            let whole = |index| {
                row.try_get::<_, i64>(index).or_else(|_| row.try_get::<_, i32>(index).map(Into::into))
            };
            (0..row.len())
                .map(|index| {
                    row.try_get(index).or_else(|_| whole(index).map(|n| n.to_string())).map_err(failed)
                })
                .collect()
        };
        self.rows(sql, &bound(parameters)).await?.first().map(texts).transpose()
    }

    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        let (binary, copy) =
            (encode::is_binary(&columns, &rows.schema), Postgres.append(table, &columns, &rows.schema));
        let mut sink = pin!(self.client.copy_in::<_, Bytes>(&copy).await.map_err(failed)?);

        let mut batches = rows.batches;
        let mut chunks = produce(move |outlet| {
            let (encode, header, trailer): (fn(&_, &_, _) -> _, _, _) =
                if binary { (encode::binary, COPY_HEADER, COPY_TRAILER) } else { (encode::text, &[], &[]) };
            outlet.send(Bytes::from_static(header))?;
            let mut before = 0;
            while let Some(batch) = outlet.pull(&mut batches).transpose()? {
                for start in (0..batch.num_rows()).step_by(encode::ROWS) {
                    let slice = batch.slice(start, encode::ROWS.min(batch.num_rows() - start));
                    outlet.send(encode(&slice, columns.as_slice(), before)?.into())?;
                    before += slice.num_rows() as u64;
                }
            }
            outlet.send(Bytes::from_static(trailer))
        });
        while let Some(chunk) = chunks.try_next().await? {
            sink.feed(chunk).await.map_err(failed)?;
        }
        sink.finish().await.map_err(|error| copying(error, &names))
    }
}
