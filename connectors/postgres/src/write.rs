//! PostgreSQL as a load's target: its transactions, the columns in its catalog, and bulk inserts through COPY.
//!
//! The *ledger* is the table in which a target records the last batch that each load has committed. An *incarnation*
//! identifies the table behind a name, so that a load notices when its target was truncated or replaced.

mod incarnation;
mod parameters;
mod sequences;

use std::pin::pin;

use arrow::datatypes::Field;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use rowferry_core::{Result, produce, quote};
use rowferry_data::{Rows, SqlType, Tags};
use rowferry_job::TableName;
use rowferry_sql_load::{ConstraintTiming, Database, Dialect, Incarnation, TargetColumn};
use tokio_postgres::Row;
use tokio_postgres::types::Kind;

use self::parameters::as_parameters;
use super::dialect::Postgres;
use super::error::{committing, copying, failed};
use super::types::{Layouts, may_have_layout, type_name};
use super::{COPY_HEADER, COPY_TRAILER, Session, encode};
use crate::facts::ENGINE;

/// The ledger needs each statement to see what others have committed, and its commit to be durable.
/// The timeout frees the locks of an agent that froze.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '5min';
    SELECT pg_catalog.set_config('synchronous_commit', 'local', true) WHERE \
    pg_catalog.current_setting('synchronous_commit') = 'off'";

/// Describes the columns of the table whose OID is `$1`. It follows domains down to the type underneath.
const COLUMNS: &str = "WITH RECURSIVE layer AS (
        SELECT attnum, atttypid AS type, atttypmod AS modifier FROM pg_catalog.pg_attribute
        WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, t.typbasetype, t.typtypmod FROM layer JOIN pg_catalog.pg_type t ON t.oid = type AND \
        t.typtype = 'd')
    SELECT a.attname::text, NOT a.attnotnull,
        a.atthasdef OR a.attidentity <> '' OR (SELECT typdefault IS NOT NULL FROM pg_catalog.pg_type WHERE oid \
        = a.atttypid),
        a.attgenerated <> '', pg_catalog.format_type(a.atttypid, a.atttypmod),
        CASE WHEN t.typtype = 'e' THEN 'enum' WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN \
        t.typname::text ELSE '' END,
        modifier,
        EXISTS (SELECT FROM pg_catalog.pg_constraint WHERE conrelid = $1 AND contype = 'p' AND a.attnum = ANY (conkey)),
        (SELECT oid::regcollation::text FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND NOT \
        collisdeterministic),
        CASE WHEN t.oid <> a.atttypid THEN pg_catalog.format_type(t.oid, modifier) END, t.oid
    FROM layer JOIN pg_catalog.pg_type t ON t.oid = type AND t.typtype <> 'd'
    JOIN pg_catalog.pg_attribute a ON a.attrelid = $1 AND a.attnum = layer.attnum ORDER BY a.attnum";

/// Parses a row of [`COLUMNS`], except the type's OID at its end.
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
        ..TargetColumn::default()
    })
}

/// Reads a cell that is a text, a `bigint` or an `integer`.
fn cell_as_text(row: &Row, index: usize) -> Result<String, tokio_postgres::Error> {
    row.try_get(index)
        .or_else(|_| row.try_get(index).map(|number: i64| number.to_string()))
        .or_else(|_| row.try_get(index).map(|number: i32| number.to_string()))
}

impl Session {
    /// Reads the structure of each array, range or record among `columns`. `types` has the OIDs of their types,
    /// underneath any domain.
    async fn add_layouts(&self, columns: &mut [TargetColumn], types: &[u32]) -> Result<()> {
        let nested = columns.iter().zip(types).filter(|(column, _)| may_have_layout(&column.base_type));
        let layouts = Layouts::read(self, &nested.map(|(_, oid)| *oid).collect::<Vec<_>>()).await?;
        for (column, oid) in columns.iter_mut().zip(types) {
            column.layout = layouts.of(*oid, column.modifier);
        }
        Ok(())
    }
}

#[async_trait]
impl Database for Session {
    /// Returns the renderer of this database's SQL statements.
    fn dialect(&self) -> &'static dyn Dialect {
        &Postgres
    }

    /// Returns the full name under which the table exists or would be created, if the connection permits that table.
    async fn locate(&mut self, table: &TableName) -> Result<TableName> {
        // The empty list of columns checks only the table's name.
        Postgres.check_names(table, &[])?;
        Ok(self.find(table).await?.name)
    }

    /// Starts a transaction, whose constraints are checked when `timing` says.
    async fn begin(&mut self, timing: ConstraintTiming) -> Result<()> {
        let when = if timing == ConstraintTiming::AtOnce { "IMMEDIATE" } else { "DEFERRED" };
        self.start_transaction(&format!("{BEGIN}; SET CONSTRAINTS ALL {when}")).await
    }

    async fn commit(&mut self) -> Result<()> {
        // A commit that fails would end the transaction, so what can fail is checked before it.
        // A session that is pinned to its server connection behind a pooler must stay in a transaction.
        let commit = if self.is_pinned { "SET CONSTRAINTS ALL IMMEDIATE; COMMIT; BEGIN" } else { "COMMIT" };
        self.client.batch_execute(commit).await.map_err(committing)
    }

    /// Takes an advisory lock on the name until the transaction ends. The table need not exist.
    async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        const LOCK: &str =
            "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('rowferry ' || $1, 0))";
        self.execute(LOCK, &[&table.quoted()]).await.map(drop)
    }

    /// Returns the table's columns, or `None` if the table does not exist.
    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>> {
        // A query, not `to_regclass`: the catalog cache can miss a table made while this session waited for a lock.
        const OID: &str =
            "SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = $1::text AND c.relname = $2::text";
        let Some(row) = self.rows(OID, &[&table.schema, &table.name]).await?.pop() else { return Ok(None) };
        let oid: u32 = row.try_get(0).map_err(failed)?;
        let mut columns = Vec::new();
        let mut types = Vec::new();
        for row in self.rows(COLUMNS, &[&oid]).await? {
            columns.push(target_column(&row).map_err(failed)?);
            types.push(row.try_get(10).map_err(failed)?);
        }
        self.add_layouts(&mut columns, &types).await?;
        Ok(Some(columns))
    }

    /// Reads the catalog's facts that tell this table from an earlier one of the same name.
    async fn incarnation(&mut self, table: &TableName) -> Result<Option<Incarnation>> {
        incarnation::read(self, table).await
    }

    /// Whether the table is known to have a row that was written in or before `transaction`.
    async fn has_rows_from(&mut self, table: &TableName, transaction: &str) -> Result<bool> {
        incarnation::has_rows_from(self, table, transaction).await
    }

    /// Names the partition that has the table's newest rows, so that a later run can notice its truncation.
    async fn newest_partition(&mut self, table: &TableName) -> Result<Option<String>> {
        incarnation::newest_partition(self, table).await
    }

    /// Whether the partition has been truncated since `newest_partition` named it, and is still empty.
    async fn is_truncated(&mut self, partition: &str) -> Result<bool> {
        incarnation::is_truncated(self, partition).await
    }

    /// Whether a row-level security policy applies to this user although the connection does not set `row_security`.
    /// For a view, a policy behind it gives an error instead.
    async fn has_unexpected_row_policy(&mut self, table: &TableName) -> Result<bool> {
        const ACTIVE: &str =
            "SELECT '' FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = $1::text AND c.relname = $2::text AND pg_catalog.row_security_active(c.oid)";
        const READABLE_VIEW: &str =
            "SELECT '' FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = $1::text AND c.relname = $2::text AND c.relkind = 'v'
            AND pg_catalog.has_any_column_privilege(c.oid, 'SELECT')";
        if self.connection.row_security {
            return Ok(false);
        }
        if !self.rows(READABLE_VIEW, &[&table.schema, &table.name]).await?.is_empty() {
            // With row security off, the server refuses a query that a policy behind the view would affect.
            let probe = format!(
                "SET LOCAL row_security = off; SELECT FROM {} LIMIT 0; SET LOCAL row_security TO DEFAULT",
                table.quoted()
            );
            self.client.batch_execute(&probe).await.map_err(super::read::refused)?;
        }
        Ok(!self.rows(ACTIVE, &[&table.schema, &table.name]).await?.is_empty())
    }

    /// Lists the readable tables of this name in all schemas. A load finds its ledger with this.
    async fn tables_named(&mut self, name: &str) -> Result<Vec<TableName>> {
        const SCHEMAS: &str = "SELECT nspname::text FROM pg_catalog.pg_class c
            JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE relname = $1::text AND relkind = 'r'
            AND pg_catalog.has_schema_privilege(n.oid, 'USAGE') AND pg_catalog.has_table_privilege(c.oid, 'SELECT')";
        let schemas = self.texts(SCHEMAS, &[&name]).await?;
        Ok(schemas.into_iter().map(|schema| TableName { schema: Some(schema), name: name.into() }).collect())
    }

    /// Moves the counters that number these columns past the table's values, and returns notes for the user.
    async fn advance_sequences(&mut self, table: &TableName, columns: &[&str]) -> Result<Vec<String>> {
        sequences::advance(self, table, columns).await
    }

    /// Returns a statement that gives `column` the type of `new`. It is only shown as advice.
    async fn change_type_statement(
        &mut self,
        table: &TableName,
        column: &TargetColumn,
        new: &TargetColumn,
    ) -> Result<Option<String>> {
        Ok(Some(format!(
            "ALTER TABLE {} ALTER COLUMN {} TYPE {}",
            table.quoted(),
            quote(&column.name),
            new.type_name
        )))
    }

    /// Returns the column's COLLATE clause, which is all that a change of its type would lose.
    async fn kept_definition(
        &mut self,
        table: &TableName,
        column: &TargetColumn,
        _: &TargetColumn,
    ) -> Result<Option<String>> {
        const COLLATE: &str =
            "SELECT ' COLLATE ' || attcollation::regcollation::text FROM pg_catalog.pg_attribute
            WHERE attrelid = $1::text::regclass AND attname = $2::text AND attcollation <> 0";
        Ok(Some(self.texts(COLLATE, &[&table.quoted(), &column.name]).await?.concat()))
    }

    /// Rolls back after a failed statement, and begins a new transaction. That keeps a pooler from taking the server
    /// connection away.
    async fn recover(&mut self) -> Result<()> {
        self.client.batch_execute("ROLLBACK AND CHAIN").await.map_err(failed)
    }

    /// Reads the table's comment, in which a load may have marked a table that it created.
    async fn table_comment(&mut self, table: &TableName) -> Result<Option<String>> {
        const NOTE: &str = "SELECT coalesce(pg_catalog.obj_description($1::text::regclass, 'pg_class'), '')";
        Ok(self.texts(NOTE, &[&table.quoted()]).await?.pop())
    }

    /// Describes a new column for `field`. It keeps the source's PostgreSQL type if this server has that type too. A
    /// field without a SQL type becomes JSON.
    async fn column_for(&mut self, field: &Field, _: usize) -> Result<TargetColumn> {
        const EXISTS: &str =
            "SELECT '' FROM pg_catalog.pg_type WHERE oid = pg_catalog.to_regtype($1) AND typtype <> 'p'";
        // The declared type is used only once this server has read it as a type, and then in its own words.
        let name = match field.declared(ENGINE) {
            Some(declared) if self.first_row(EXISTS, &[declared]).await?.is_some() => declared.to_owned(),
            _ => type_name(field.sql_type().unwrap_or(SqlType::Json)),
        };
        let probe = self.client.prepare(&format!("SELECT NULL::{name}")).await.map_err(failed)?;
        let mut column = TargetColumn::new(field, self.type_names(probe.columns()).await?.concat());
        for probed in probe.columns() {
            column.modifier = probed.type_modifier();
            column.base_type = match (probed.type_().kind(), probed.type_().schema()) {
                (Kind::Enum(_), _) => "enum".into(),
                (_, "pg_catalog") => probed.type_().name().into(),
                _ => String::new(),
            };
            self.add_layouts(std::slice::from_mut(&mut column), &[probed.type_().oid()]).await?;
        }
        // The source's domain is used too if this server has one of that name over the same type.
        const DOMAIN: &str = "SELECT pg_catalog.format_type(oid, NULL) FROM pg_catalog.pg_type
            WHERE oid = pg_catalog.to_regtype($1) AND pg_catalog.format_type(typbasetype, typtypmod) = $2 AND \
            NOT typnotnull";
        if let Some(domain) = field.domain()
            && let Some(domain) = self.texts(DOMAIN, &[&domain, &column.type_name]).await?.pop()
        {
            column.underlying = Some(std::mem::replace(&mut column.type_name, domain));
        }
        Ok(column)
    }

    /// Runs a statement, and returns the number of rows that it has matched.
    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        self.client.execute(sql, &as_parameters(parameters)).await.map_err(failed)
    }

    /// Returns the first row of a query as texts, or `None` if there are no rows.
    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        let rows = self.rows(sql, &as_parameters(parameters)).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let texts = (0..row.len()).map(|index| cell_as_text(row, index).map_err(failed));
        Ok(Some(texts.collect::<Result<_>>()?))
    }

    /// Sends the rows with one COPY, while another thread encodes them. Returns the server's count of rows.
    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64> {
        let copied_columns = columns.clone();
        let is_binary = encode::is_binary(&columns, &rows.schema);
        let copy = Postgres.append(table, &columns, &rows.schema);
        let mut sink = pin!(self.client.copy_in::<_, Bytes>(&copy).await.map_err(failed)?);

        let mut batches = rows.batches;
        let mut chunks = produce(move |producer| {
            if is_binary {
                producer.send(Bytes::from_static(COPY_HEADER))?;
            }
            let mut before = 0;
            while let Some(batch) = producer.pull(&mut batches).transpose()? {
                for start in (0..batch.num_rows()).step_by(encode::ROWS) {
                    let slice = batch.slice(start, encode::ROWS.min(batch.num_rows() - start));
                    let encoded = if is_binary {
                        encode::binary(&slice, &columns, before)?
                    } else {
                        encode::text(&slice, &columns, before)?
                    };
                    producer.send(encoded.into())?;
                    before += slice.num_rows() as u64;
                }
            }
            if is_binary {
                producer.send(Bytes::from_static(COPY_TRAILER))?;
            }
            Ok(())
        });
        while let Some(chunk) = chunks.try_next().await? {
            sink.feed(chunk).await.map_err(failed)?;
        }
        sink.finish().await.map_err(|error| copying(error, &copied_columns))
    }
}
