//! Which table stands behind a name in PostgreSQL.

use rowferry_job::TableName;
use rowferry_types::Result;
use tokio_postgres::Row;

use crate::database::Incarnation;
use crate::postgres::Session;
use crate::postgres::error::failed;

/// A table's rows are in the files of its partitions, if it has any. TRUNCATE, VACUUM FULL and CLUSTER all give it
/// new files. A restore gives the table's row type a new `xmin`, whatever OID it gets.
const INCARNATION: &str = "SELECT c.oid::text,
        pg_catalog.concat_ws(' ', pg_catalog.current_database(), c.oid, t.xmin),
        files.storage, files.is_unlogged,
        NOT pg_catalog.has_table_privilege(c.oid, 'SELECT') OR pg_catalog.row_security_active(c.oid),
        files.is_blank, (pg_catalog.txid_current_if_assigned() % 4294967296)::text
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_catalog.pg_type t ON t.oid = c.reltype,
    LATERAL (SELECT coalesce(sum(pg_catalog.hashoidextended(f.relfilenode, 0)), 0)::text AS storage,
            coalesce(bool_or(f.relpersistence = 'u'), false) AS is_unlogged,
            coalesce(bool_and(f.relkind = 'r' AND pg_catalog.pg_relation_size(f.oid) = 0), true) AS is_blank
        FROM pg_catalog.pg_class f WHERE f.relkind <> 'p'
        AND f.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_catalog.pg_partition_tree(c.oid)))) files
    WHERE n.nspname = $1::text AND c.relname = $2::text AND c.relkind IN ('r', 'p')";

pub(super) async fn of(session: &Session, table: &TableName) -> Result<Option<Incarnation>> {
    let rows = session.rows(INCARNATION, &[&table.schema, &table.name]).await?;
    rows.first().map(incarnation).transpose().map_err(failed)
}

fn incarnation(row: &Row) -> Result<Incarnation, tokio_postgres::Error> {
    Ok(Incarnation {
        id: row.try_get(0)?,
        origin: row.try_get(1)?,
        storage: row.try_get(2)?,
        shows_truncation: true,
        is_unlogged: row.try_get(3)?,
        hides_rows: row.try_get(4)?,
        is_blank: row.try_get(5)?,
        transaction: row.try_get(6)?,
    })
}

/// VACUUM FULL and CLUSTER keep each row's `xmin`, and no row outlives a TRUNCATE.
pub(super) async fn has_rows_from(session: &Session, table: &TableName, transaction: &str) -> Result<bool> {
    let older = format!(
        "SELECT '' FROM {} WHERE pg_catalog.age(xmin) >= pg_catalog.age($1::text::xid) LIMIT 1",
        table.quoted()
    );
    Ok(!session.rows(&older, &[&transaction]).await?.is_empty())
}
