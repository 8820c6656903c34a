//! Lists a file's tables, columns and foreign keys, for a connection that denies or masks columns. It blocks.

use rowferry_connector::catalog::{Catalog, RowOrigin, TableId};
use rowferry_job::sql;

/// The type tells an ordinary table from a view, a virtual table, and the shadow tables that hold a virtual one's data.
const TABLES: &str = "SELECT list.name, list.type = 'table', coalesce(sql, '') FROM pragma_table_list AS list
    JOIN sqlite_schema ON sqlite_schema.name = list.name AND sqlite_schema.type IN ('table', 'view')
    WHERE schema = 'main' AND list.name NOT GLOB 'sqlite_*'";

/// `hidden` is 2 or 3 for a generated column.
const COLUMNS: &str = "SELECT name, hidden IN (2, 3) FROM pragma_table_xinfo(?1) ORDER BY cid";

/// A foreign key may write its names in any case, and refers to the primary key if it names no column.
const REFERENCES: &str = r#"SELECT k."from", parent.name, c.name FROM pragma_foreign_key_list(?1) AS k
    JOIN sqlite_schema AS parent ON parent.type = 'table' AND parent.name = k."table" COLLATE NOCASE
    JOIN pragma_table_xinfo(parent.name) AS c
    WHERE c.name = k."to" COLLATE NOCASE OR k."to" IS NULL AND c.pk = k.seq + 1"#;

pub(crate) fn read(database: &rusqlite::Connection) -> rusqlite::Result<Catalog> {
    let mut catalog = Catalog::default();
    let tables: Vec<(String, bool, String)> =
        database.prepare(TABLES)?.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    for (name, is_ordinary, definition) in tables {
        let id = table_id(&name);
        let origin = if is_ordinary { RowOrigin::Own } else { RowOrigin::Elsewhere };
        catalog.add_table(id.clone(), true, origin);
        let columns = match columns_of(database, &name) {
            // A view of a table that has gone has no columns, and must not keep the other tables from being read.
            Err(_) if !is_ordinary => continue,
            columns => columns?,
        };
        for (index, (column, is_generated)) in columns.into_iter().enumerate() {
            // If the column's own definition cannot be found, any column of the table counts as its input.
            let generation = is_generated
                .then(|| column_definition(&definition, index).unwrap_or_else(|| definition.clone()));
            catalog.add_column(&id, column, generation);
        }
        for reference in database.prepare(REFERENCES)?.query_map([&name], |row| row.try_into())? {
            let (column, parent, parent_column): (String, String, String) = reference?;
            catalog.add_reference(&id, &column, (table_id(&parent), parent_column));
        }
    }
    Ok(catalog)
}

fn table_id(name: &str) -> TableId {
    ("main".into(), name.into())
}

/// Returns the name of each column, and whether it is generated.
fn columns_of(database: &rusqlite::Connection, table: &str) -> rusqlite::Result<Vec<(String, bool)>> {
    database.prepare(COLUMNS)?.query_map([table], |row| row.try_into())?.collect()
}

/// Cuts the definition of the column at `index` out of a CREATE TABLE. SQLite has a generated column's expression
/// nowhere else.
fn column_definition(create_table: &str, index: usize) -> Option<String> {
    let mut depth = 0;
    let mut commas = 0;
    let mut definition = String::new();
    for token in sql::tokens(create_table).ok()? {
        let text = token.token.to_string();
        match text.as_str() {
            "(" | "[" => depth += 1,
            ")" | "]" => depth -= 1,
            "," if depth == 1 => commas += 1,
            _ => {}
        }
        if depth > 0 && commas == index {
            definition.push_str(&text);
        }
    }
    (depth == 0 && !definition.is_empty()).then_some(definition)
}
