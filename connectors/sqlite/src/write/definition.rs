//! Changes a column's declared type in the text of its table's CREATE statement, since SQLite has no statement for
//! that. SQLite permits this where the stored values keep their form.

use rusqlite::{Connection, OptionalExtension};

/// Returns the table's CREATE statement with the type `new` in place of the column's type `old`. It returns `None` if
/// SQLite does not take that, as in a STRICT table.
pub(super) fn with_type(
    database: &Connection,
    table: &str,
    column: &str,
    (old, new): (&str, &str),
) -> rusqlite::Result<Option<String>> {
    const STATEMENT: &str = "SELECT sql FROM sqlite_schema WHERE type = 'table' AND name = ?1";
    const TYPE: &str = "SELECT type FROM pragma_table_xinfo(?1) WHERE name = ?2";
    let statement: Option<String> = database.query_row(STATEMENT, [table], |row| row.get(0)).optional()?;
    let Some(statement) = statement else { return Ok(None) };
    // The old type's text may stand in many places. An empty database shows which of them is the column's type.
    for (start, _) in statement.to_ascii_uppercase().match_indices(&old.to_ascii_uppercase()) {
        let changed = format!("{}{new}{}", &statement[..start], &statement[start + old.len()..]);
        let trial = Connection::open_in_memory()?;
        let declared = trial
            .execute(&changed, [])
            .and_then(|_| trial.query_row(TYPE, [table, column], |row| row.get::<_, String>(0)));
        if declared.is_ok_and(|declared| declared == new) {
            return Ok(Some(changed));
        }
    }
    Ok(None)
}
