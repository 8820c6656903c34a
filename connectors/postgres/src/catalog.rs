//! Lists the database's tables, columns, foreign keys and partitions, for a connection that denies or masks columns.

use rowferry_connector::catalog::{Catalog, RowOrigin, TableId};
use rowferry_core::Result;
use tokio_postgres::Row;
use tokio_postgres::types::FromSqlOwned;

use crate::error::failed;
use crate::session::Session;

/// The start of each query. It defines `listed`, which has all tables and views except those of the system.
const WITH_LISTED: &str = "WITH listed AS (
    SELECT c.oid, nspname::text AS space, relname::text AS name, relkind
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname <> 'information_schema' AND nspname !~ '^pg_')";

const TABLES: &str = "SELECT space, name, coalesce(pg_catalog.pg_table_is_visible(oid), false),
    relkind IN ('r', 'p') FROM listed";

const COLUMNS: &str = "SELECT space, name, attname::text,
    CASE WHEN attgenerated <> '' THEN pg_catalog.pg_get_expr(adbin, adrelid) END
    FROM listed JOIN pg_catalog.pg_attribute ON attrelid = listed.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_catalog.pg_attrdef ON adrelid = attrelid AND adnum = attnum";

const REFERENCES: &str =
    "SELECT child.space, child.name, a.attname::text, parent.space, parent.name, b.attname::text
    FROM pg_catalog.pg_constraint
    JOIN listed child ON child.oid = conrelid JOIN listed parent ON parent.oid = confrelid
    CROSS JOIN ROWS FROM (pg_catalog.unnest(conkey), pg_catalog.unnest(confkey)) AS k (own, referenced)
    JOIN pg_catalog.pg_attribute a ON a.attrelid = conrelid AND a.attnum = k.own
    JOIN pg_catalog.pg_attribute b ON b.attrelid = confrelid AND b.attnum = k.referenced
    WHERE contype = 'f'";

const INHERITANCE: &str =
    "SELECT child.space, child.name, parent.space, parent.name FROM pg_catalog.pg_inherits
    JOIN listed child ON child.oid = inhrelid JOIN listed parent ON parent.oid = inhparent";

pub(crate) async fn read(session: &Session) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    for row in rows(session, TABLES).await? {
        let origin = if value(&row, 3)? { RowOrigin::Own } else { RowOrigin::Elsewhere };
        catalog.add_table(table_at(&row, 0)?, value(&row, 2)?, origin);
    }
    for row in rows(session, COLUMNS).await? {
        catalog.add_column(&table_at(&row, 0)?, value(&row, 2)?, value(&row, 3)?);
    }
    for row in rows(session, REFERENCES).await? {
        let column: String = value(&row, 2)?;
        catalog.add_reference(&table_at(&row, 0)?, &column, (table_at(&row, 3)?, value(&row, 5)?));
    }
    for row in rows(session, INHERITANCE).await? {
        catalog.add_inheritance(table_at(&row, 0)?, table_at(&row, 2)?);
    }
    Ok(catalog)
}

async fn rows(session: &Session, query: &str) -> Result<Vec<Row>> {
    session.rows(&format!("{WITH_LISTED} {query}"), &[]).await
}

fn value<T: FromSqlOwned>(row: &Row, index: usize) -> Result<T> {
    row.try_get(index).map_err(failed)
}

/// Takes a schema from the column at `index`, and a table's name from the next.
fn table_at(row: &Row, index: usize) -> Result<TableId> {
    Ok((value(row, index)?, value(row, index + 1)?))
}
