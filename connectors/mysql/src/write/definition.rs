//! Reads what a column's definition says besides its type. MODIFY drops all that it does not repeat, such as the
//! default, the comment and the collation.

use mysql_async::prelude::Queryable;
use rowferry_core::{Result, quote};
use rowferry_job::TableName;
use rowferry_sql_load::TargetColumn;
use rowferry_sql_load::dialect::literal;

use crate::Session;
use crate::error::failed;
use crate::types::unquote;

/// Returns what follows the type in the column's definition, or `None` if that cannot be repeated exactly.
pub(super) async fn after_type(
    session: &mut Session,
    table: &TableName,
    column: &TargetColumn,
) -> Result<Option<String>> {
    let shown: Option<(String, Vec<u8>)> =
        session.server.query_first(format!("SHOW CREATE TABLE {}", table.quoted())).await.map_err(failed)?;
    let Some(Ok(statement)) = shown.map(|(_, bytes)| String::from_utf8(bytes)) else { return Ok(None) };
    let start = format!("  {} {}", quote(&column.name), column.type_name);
    let Some(rest) = statement.lines().find_map(|line| line.strip_prefix(&start)) else { return Ok(None) };
    // Some servers show a question mark for a character of a default that their catalog cannot hold.
    if column.has_default && rest.split(" COMMENT '").next().is_some_and(|default| default.contains('?')) {
        return Ok(None);
    }
    Ok(without_escapes(rest.strip_suffix(',').unwrap_or(rest)))
}

/// Rewrites the string literals in `sql`. The server shows them with backslash escapes, which a load's session does not
/// read as such.
fn without_escapes(mut sql: &str) -> Option<String> {
    let mut rewritten = String::new();
    while let Some((before, quoted)) = sql.split_once('\'') {
        let (text, after) = unquote(quoted)?;
        rewritten += before;
        rewritten += &literal(&text);
        sql = after;
    }
    Some(rewritten + sql)
}
