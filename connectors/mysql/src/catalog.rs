//! Lists the server's tables, columns and foreign keys, for a connection that denies or masks columns.

use rowferry_connector::catalog::{Catalog, RowOrigin};
use rowferry_core::Result;

use crate::session::Session;

/// The end of each query, which leaves out the server's own databases.
const OF_USERS: &str = "table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')";

/// Other engines, such as MERGE and FEDERATED, show the rows of other tables. A view has no engine.
const TABLES: &str = "SELECT table_schema, table_name, table_schema = database(),
    coalesce(upper(engine), '') IN ('INNODB', 'MYISAM', 'ARIA', 'MEMORY', 'ARCHIVE', 'ROCKSDB')
    FROM information_schema.tables WHERE";

const COLUMNS: &str = "SELECT table_schema, table_name, column_name, coalesce(generation_expression, '')
    FROM information_schema.columns WHERE";

const REFERENCES: &str = "SELECT table_schema, table_name, column_name,
    referenced_table_schema, referenced_table_name, referenced_column_name
    FROM information_schema.key_column_usage WHERE referenced_column_name IS NOT NULL AND";

pub(crate) async fn read(session: &mut Session) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    let tables: Vec<(String, String, bool, bool)> =
        session.rows(&format!("{TABLES} {OF_USERS}"), &[]).await?;
    for (schema, name, is_in_default_schema, has_own_rows) in tables {
        let origin = if has_own_rows { RowOrigin::Own } else { RowOrigin::Elsewhere };
        catalog.add_table((schema, name), is_in_default_schema, origin);
    }
    let columns: Vec<(String, String, String, String)> =
        session.rows(&format!("{COLUMNS} {OF_USERS}"), &[]).await?;
    for (schema, table, name, generation) in columns {
        catalog.add_column(&(schema, table), name, (!generation.is_empty()).then_some(generation));
    }
    let references: Vec<(String, String, String, String, String, String)> =
        session.rows(&format!("{REFERENCES} {OF_USERS}"), &[]).await?;
    for (schema, table, column, to_schema, to_table, to_column) in references {
        catalog.add_reference(&(schema, table), &column, ((to_schema, to_table), to_column));
    }
    Ok(catalog)
}
