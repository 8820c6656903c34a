//! The constraints and triggers of a PostgreSQL target.

use async_trait::async_trait;
use rowferry_job::TableName;
use rowferry_types::{Result, quote_list};
use tokio_postgres::Row;

use super::Session;
use super::dialect::differs_from;
use super::error::failed;
use crate::{Constraints, Database};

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

#[async_trait]
impl Constraints for Session {
    async fn cascades(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        self.related(CASCADES, table).await
    }

    async fn parents(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        self.related(PARENTS, table).await
    }

    async fn may_drop_rows(&mut self, table: &TableName) -> Result<bool> {
        const MAY: &str = "SELECT '' FROM pg_catalog.pg_class c WHERE c.oid = pg_catalog.to_regclass($1)
            AND (c.relhassubclass OR c.relhasrules OR c.relrowsecurity
                OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal))";
        Ok(self.first_row(MAY, &[&table.quoted()]).await?.is_some())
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
}
