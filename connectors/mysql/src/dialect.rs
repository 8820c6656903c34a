//! MySQL's and MariaDB's SQL for loads, and the checks that keep their columns from changing values. `dialect.sql`
//! shows what it renders. It needs a session in the modes that [`super::Session::for_loads`] sets.
//!
//! In the statements, `t` is a row of the target and `s` is a staged input row.

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::terms::{COLUMNS, IN_A_MAP};
use rowferry_core::{Result, fault, quote, quote_list};
use rowferry_data::{Folding, Limit, Number, ParsedTimestamp, SqlType, Tags, TargetType};
use rowferry_job::TableName;
use rowferry_sql_load::dialect::{ExactForm, assignments, keeps_order, literal};
use rowferry_sql_load::{Assignments, Dialect, TargetColumn, Temporary};

use super::types::Declared;
use crate::facts::ENGINE;

const LONGEST_NAME: usize = 64;
/// The most bytes of a key's value. Sorts and groups look at no more than the session's `max_sort_length`.
const LONGEST_KEY: usize = 3072;

/// An index holds 3072 bytes, and a character may take four.
const INDEXED_CHARACTERS: usize = 700;

pub(super) struct Mysql;

/// Parses the column's type. A type that rowferry does not know gives the default, which matches no special case.
fn declared(column: &TargetColumn) -> Declared {
    Declared::parse(&column.type_name).unwrap_or_default()
}

/// Renders an index's columns, with as much of each long value as the index has room for.
fn index_columns(key: &[&TargetColumn]) -> String {
    let room = INDEXED_CHARACTERS / key.len().max(1);
    let part = |column: &&TargetColumn| {
        let declared = declared(column);
        let is_wide = declared.base.starts_with("var")
            && declared.sizes.first().is_some_and(|size| *size as usize > room);
        let prefix = match declared.base {
            "tinytext" | "tinyblob" => Some(room.min(63)),
            _ if declared.is_long() || is_wide => Some(room),
            _ => None,
        };
        format!("{}{}", quote(&column.name), prefix.map(|length| format!("({length})")).unwrap_or_default())
    };
    key.iter().map(part).collect::<Vec<_>>().join(", ")
}

/// Renders the parameter markers for one row of an INSERT. A text is converted explicitly, since MySQL's error names no
/// row if it converts a parameter to a column's character set by itself.
pub(super) fn markers(columns: &[TargetColumn]) -> String {
    let marker = |column: &TargetColumn| match &column.collation {
        Some(collation) if !collation.starts_with("utf8mb4") => "CONVERT(? USING utf8mb4)",
        _ => "?",
    };
    format!("({})", columns.iter().map(marker).collect::<Vec<_>>().join(", "))
}

impl Dialect for Mysql {
    /// MySQL's parameter markers have no numbers, and are bound in their order.
    fn parameter(&self, _: usize) -> String {
        "?".into()
    }

    /// The type of the names in the primary key of the ledger (the record of loaded batches).
    fn name_type(&self) -> &'static str {
        "VARCHAR(190) COLLATE utf8mb4_bin"
    }

    /// The type of the texts of any length in the ledger (the record of loaded batches).
    fn text_type(&self) -> &'static str {
        "LONGTEXT"
    }

    /// With `TEMPORARY`, the statement neither commits the transaction nor can drop an ordinary table.
    fn drop_temporary(&self, name: &str) -> String {
        format!("DROP TEMPORARY TABLE {name}")
    }

    /// Renders the insert of one row of the ledger (the record of loaded batches), which does nothing if its key is
    /// taken.
    fn insert_unless_present(&self, table: &str, columns: &[&str], values: &str) -> String {
        // Assigning a column to itself changes nothing. INSERT IGNORE would hide other errors too.
        let column = columns.first().unwrap_or(&"");
        format!(
            "INSERT INTO {table} ({}) VALUES ({values}) ON DUPLICATE KEY UPDATE {column} = {column}",
            columns.join(", ")
        )
    }

    /// MySQL commits the open transaction when a table is created or altered.
    fn has_transactional_ddl(&self) -> bool {
        false
    }

    /// Refuses names that the engine would reject, change or confuse in a new table.
    fn check_names(&self, table: &TableName, columns: &[&str]) -> Result<()> {
        let unusable = |name: &&str| {
            !(1..=LONGEST_NAME).contains(&name.chars().count())
                || name.ends_with(' ')
                || name.contains(|c| c == '\0' || c > '\u{ffff}')
        };
        if let Some(name) = columns.iter().copied().chain([table.name.as_str()]).find(unusable) {
            return Err(fault!(
                SchemaMismatch,
                "MySQL names have 1 to {LONGEST_NAME} characters, no emoji and no space at the end"
            )
            .with_hint(format!("rename `{name}`")));
        }
        let mut taken = HashSet::new();
        if let Some(name) = columns.iter().find(|name| !taken.insert(name.to_lowercase())) {
            return Err(fault!(
                SchemaMismatch,
                "MySQL ignores case, and cannot tell column `{name}` from another"
            )
            .with_hint(format!("rename one {IN_A_MAP}")));
        }
        Ok(())
    }

    /// Chooses the Arrow type in which `input` is sent to `column`, and the limits that its values are checked against
    /// first, so that the server changes none of them.
    fn target_type(&self, column: &TargetColumn, input: &Field) -> Result<TargetType> {
        let Some(declared) = Declared::parse(&column.type_name) else {
            return Err(fault!(
                Unsupported,
                "column `{}` is {}, which rowferry cannot load",
                column.name,
                column.type_name
            )
            .with_hint(format!("unlink it in {COLUMNS}")));
        };
        let (data_type, mut limits) = declared.target_type();
        if input.facts().padded_to.is_some() {
            // The source pads its column too, so the spaces that fill it are no part of the value.
            limits.retain(|limit| *limit != Limit::NoTrailingSpace);
        }
        if column.in_primary_key && (declared.is_long() || declared.base.starts_with("var")) {
            limits.push(Limit::Bytes(LONGEST_KEY));
        }
        if self.is_declared_alike(column, input) {
            limits.retain(|limit| matches!(limit, Limit::Bytes(_)));
        }
        let is_from_enum = input.declared(ENGINE).is_some_and(|source| source.starts_with("enum("));
        for limit in &mut limits {
            if is_from_enum && let Limit::OneOf(members) = limit {
                // Every ENUM can hold the empty value, which a server that is not strict stores for an invalid one.
                members.push(String::new());
            }
        }
        let is_json = declared.base == "json" || column.is_checked_json;
        if is_json && input.layout().is_some_and(|layout| layout.is_collection()) {
            limits.push(Limit::Json);
        }
        if declared.base == "json" {
            // Even MySQL's own JSON can hold a decimal that its text would bring back as a double.
            limits.extend([Limit::UniqueKeys, Limit::JsonNumbersIn64Bits]);
        }
        if column.replaces_null {
            limits.push(Limit::NoNull);
        }
        // Special values, such as the zero date, are accepted only from another MySQL.
        let takes_special_values =
            input.declared(ENGINE).is_some() && !matches!(data_type, DataType::Decimal128(..));
        Ok(TargetType {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            data_type,
            nullable: column.nullable,
            limits,
            takes_special_values,
            is_text: declared.is_text(),
        })
    }

    /// Whether the input comes from a MySQL column of the same type, apart from its collation.
    fn is_declared_alike(&self, column: &TargetColumn, input: &Field) -> bool {
        let source = input.declared(ENGINE).and_then(Declared::parse);
        source.is_some_and(|source| source.to_string() == declared(column).to_string())
    }

    /// Returns the type with which to create `column`, including its collation.
    fn type_of(&self, column: &TargetColumn) -> String {
        format!("{}{}", declared(column), column.collate())
    }

    /// A server may make a TIMESTAMP column NOT NULL unless it is told otherwise.
    fn staging_type(&self, column: &TargetColumn) -> String {
        let null = if declared(column).base == "timestamp" { " NULL" } else { "" };
        format!("{}{null}", self.type_of(column))
    }

    /// Writes a value in rowferry's text format as a literal for `column`.
    fn constant(&self, text: &str, column: &TargetColumn) -> Result<String> {
        let data_type = declared(column).target_type().0;
        Ok(match (text, &data_type) {
            ("true" | "false", _) if data_type.is_integer() => text.into(),
            (_, _) if data_type.is_numeric() && Number::parse(text).is_some() => text.into(),
            // A literal would be read in the session's time zone.
            (_, DataType::Timestamp(_, Some(_))) if let Some(moment) = ParsedTimestamp::parse(text) => {
                let micros = moment.nanos / 1000;
                format!("FROM_UNIXTIME({}.{:06})", micros.div_euclid(1_000_000), micros.rem_euclid(1_000_000))
            }
            (_, DataType::Timestamp(..)) => format!("TIMESTAMP {}", literal(text.trim_end_matches("+00:00"))),
            (_, DataType::Date32) => format!("DATE {}", literal(text)),
            (_, DataType::Binary) => format!("X{}", literal(text.trim_start_matches("\\x"))),
            // MySQL cannot read these back from a default that it has stored.
            _ if text.contains(['\'', '\\']) => format!("CONVERT(X'{}' USING utf8mb4)", hex::encode(text)),
            _ => literal(text),
        })
    }

    /// Returns the condition that `t` and `s` differ in any of these columns, whatever their collations ignore.
    fn rows_differ(&self, columns: &[&TargetColumn]) -> String {
        let same = |column: &&TargetColumn| match (quote(&column.name), declared(column).is_text()) {
            (name, true) => format!("CAST(t.{name} AS BINARY) <=> CAST(s.{name} AS BINARY)"),
            // MySQL would compare local times, of which an hour comes twice in a year.
            (name, false) if declared(column).base == "timestamp" => {
                format!("t.{name} <=> s.{name} AND UNIX_TIMESTAMP(t.{name}) <=> UNIX_TIMESTAMP(s.{name})")
            }
            (name, false) => format!("t.{name} <=> s.{name}"),
        };
        format!("(NOT ({}))", columns.iter().map(same).collect::<Vec<_>>().join(" AND "))
    }

    /// Returns an expression that sorts as the input's values do, or `None` if the column's type loses their order.
    fn sortable(&self, value: &str, column: &TargetColumn, input: &Field) -> Result<Option<String>> {
        if declared(column).base == "timestamp" {
            return Ok(Some(format!("UNIX_TIMESTAMP({value})")));
        }
        // A number without a fixed scale is kept as text.
        if declared(column).is_text() && input.sql_type() == Some(SqlType::Numeric) {
            return Ok(Some(format!("CAST({value} AS DECIMAL(65, 30))")));
        }
        Ok(keeps_order(&self.target_type(column, input)?, input).then(|| value.into()))
    }

    /// Renders the statement that sends rows to the table, for a plan to show.
    fn append(&self, table: &TableName, columns: &[TargetColumn], _: &Schema) -> String {
        let names = quote_list("", columns.iter().map(|column| &column.name));
        format!("{} VALUES {}", self.insert(table, &names), markers(columns))
    }

    /// Renders the update of the rows `t` of `table` that meet `condition`, joined to the rows `s` of `from` if given.
    fn update(&self, table: &str, set: &Assignments, from: Option<&str>, condition: &str) -> String {
        let from = from.map(|from| format!(", {from} AS s")).unwrap_or_default();
        format!("UPDATE {table} AS t{from} SET {} WHERE {condition}", assignments("t.", set))
    }

    /// Renders the statement that deletes the rows whose `key` is in `from`.
    fn delete(&self, table: &TableName, from: &str, key: &[String]) -> String {
        let same: Vec<_> = key.iter().map(|column| format!("t.{0} = s.{0}", quote(column))).collect();
        format!("DELETE t FROM {} AS t, {from} AS s WHERE {}", table.quoted(), same.join(" AND "))
    }

    /// Renders the statement that deletes the rows `t` of `table` that meet `condition` with a row `s` of `from`.
    fn delete_joined(&self, table: &str, from: &str, _: &[String], condition: &str) -> String {
        format!("DELETE t FROM {table} AS t, {from} AS s WHERE {condition}")
    }

    /// Returns an expression that tells apart the keys which the column's collation takes for equal, or `None` if none
    /// is needed. `folding` lists the differences that the source ignores too.
    fn exact_form(&self, column: &TargetColumn, folding: Folding) -> Option<ExactForm> {
        let collation = column.collation.as_deref()?;
        if collation.ends_with("_nopad_bin") || collation.ends_with("_0900_bin") {
            return None;
        }
        if !folding.accents {
            return Some(ExactForm::new("CAST(", " AS BINARY)").after_folding(folding));
        }
        // The source ignores accents, so the collation must compare. Trailing spaces count once something follows them.
        if folding.trailing_spaces { None } else { Some(ExactForm::new("concat(", ", '.')")) }
    }

    /// Renders the statements that create a table and set its comment.
    fn create_table(&self, table: &TableName, definitions: &str, comment: Option<&str>) -> Vec<String> {
        let comment = comment.map(|comment| format!(" COMMENT {}", literal(comment))).unwrap_or_default();
        vec![format!(
            "CREATE TABLE {} ({definitions}) ENGINE InnoDB CHARACTER SET utf8mb4{comment}",
            table.quoted()
        )]
    }

    /// Returns `column` with a type that also holds the values of `wanted`, if it needs and has one.
    fn widened(&self, column: &TargetColumn, wanted: &TargetColumn) -> Option<TargetColumn> {
        let wider = declared(column).widened(&declared(wanted))?;
        Some(TargetColumn { type_name: wider.to_string(), ..column.clone() })
    }

    /// `kept` is all that follows the type in the column's definition, since MODIFY drops what it does not repeat.
    fn change_type(&self, table: &TableName, column: &TargetColumn, kept: &str) -> Vec<String> {
        vec![format!(
            "ALTER TABLE {} MODIFY {} {}{kept}",
            table.quoted(),
            quote(&column.name),
            declared(column)
        )]
    }

    /// Indexes the key and the flag of the current version, in a table that also keeps old versions. MySQL has no
    /// partial index, so the index is not unique.
    fn index_current_versions(&self, table: &TableName, key: &[&TargetColumn], is_current: &str) -> String {
        format!(
            "CREATE INDEX _rowferry_key ON {} ({}, {})",
            table.quoted(),
            index_columns(key),
            quote(is_current)
        )
    }

    /// The table gets its index at once, since adding one later would end the transaction.
    fn create_temporary(&self, name: &str, content: Temporary<'_>, key: &[&TargetColumn]) -> String {
        let mut parts = Vec::new();
        let mut query = String::new();
        match content {
            Temporary::Columns(columns) => parts.push(columns.to_owned()),
            Temporary::Query(select) => query = format!(" AS {select}"),
        }
        if !key.is_empty() {
            parts.push(format!("KEY ({})", index_columns(key)));
        }
        let parts = if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) };
        format!("CREATE TEMPORARY TABLE {name}{parts} ENGINE InnoDB CHARACTER SET utf8mb4{query}")
    }

    /// A filled temporary table needs no further statement, since `create_temporary` declares its index.
    fn prepare_joins(&self, _: &str, _: &[&TargetColumn]) -> Option<String> {
        None
    }
}

#[cfg(test)]
mod tests {
    use rowferry_sql_load::golden::{self, SampleTypes};

    use super::Mysql;

    #[test]
    fn the_sql_is_as_in_the_golden_file() {
        let types = SampleTypes {
            integer: "bigint",
            text: "varchar(300)",
            collation: "utf8mb4_general_ci",
            timestamp: "timestamp(3)",
            boolean: "tinyint(1)",
        };
        if let Err(fault) =
            golden::check(&Mysql, &types, concat!(env!("CARGO_MANIFEST_DIR"), "/src/dialect.sql"))
        {
            panic!("{fault}");
        }
    }
}
