//! PostgreSQL's SQL for loads, and the checks that keep its columns from rounding or cutting values. `dialect.sql`
//! shows what it renders.
//!
//! In the statements, `t` is a row of the target and `s` is a staged input row. A *layout* describes what is inside the
//! text of an array, a range or a record.

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::terms::TYPES;
use rowferry_core::{Result, fault, quote_list};
use rowferry_data::{Folding, Limit, SqlType, Tags, TargetType};
use rowferry_job::TableName;
use rowferry_sql_load::dialect::{ExactForm, literal, names, partial_unique_index};
use rowferry_sql_load::{Dialect, TargetColumn, Temporary};

use super::encode::is_binary;
use super::types::{MODIFIER_OFFSET, digits, sql_type, widened};
use crate::facts::ENGINE;

/// The server cuts longer names without an error.
const LONGEST_NAME: usize = 63;

/// Says whether the server could round or cut values inside text that only it can read, such as that of an interval.
fn may_round(column: &TargetColumn, input: &Field) -> bool {
    const LOSSY: [&str; 11] = [
        "interval",
        "timetz",
        "numeric",
        "time",
        "timestamp",
        "timestamptz",
        "date",
        "float4",
        "float8",
        "daterange",
        "tsrange",
    ];
    // The name of an array's type is that of its element, with `_` before it.
    let element = column.base_type.trim_start_matches('_');
    let declared = input.declared(ENGINE);
    let is_nested = column.base_type.starts_with('_') || element.ends_with("range");
    let is_other_nested_type =
        is_nested && declared.is_some_and(|declared| declared.ends_with("[]") || declared.ends_with("range"));
    // The parts of any other input are checked one by one.
    let is_checked = column.layout.is_some() && declared.is_none();
    LOSSY.contains(&element)
        && !is_checked
        && (is_nested || matches!(element, "interval" | "timetz"))
        && !Postgres.is_declared_alike(column, input)
        && (column.modifier >= 0 || is_other_nested_type && element != "numeric")
}

/// Returns the condition that the row `t` differs from the row with the alias `other`. It compares stored bytes, so it
/// also works for types without equality, and tells 1.0 from 1.00.
pub(super) fn differs_from(other: &str, columns: &[String]) -> String {
    format!(
        "(ROW({})::record *<> ROW({})::record)",
        quote_list("t.", columns),
        quote_list(&format!("{other}."), columns)
    )
}

pub(super) struct Postgres;

impl Dialect for Postgres {
    /// Returns the marker for a statement's parameter. Parameters count from 1.
    fn parameter(&self, number: usize) -> String {
        format!("${number}")
    }

    /// Names are always quoted, so two tables may differ only in case.
    fn has_case_sensitive_names(&self) -> bool {
        true
    }

    /// Refuses names that the engine would reject, change or confuse in a new table.
    fn check_names(&self, table: &TableName, columns: &[&str]) -> Result<()> {
        let unusable = |name: &&str| name.is_empty() || name.len() > LONGEST_NAME || name.contains('\0');
        match columns.iter().copied().chain([table.name.as_str()]).find(unusable) {
            Some(name) => Err(fault!(SchemaMismatch, "PostgreSQL names have 1 to {LONGEST_NAME} bytes")
                .with_hint(format!("rename `{name}`"))),
            None => Ok(()),
        }
    }

    /// Whether the input comes from a PostgreSQL column of the same type, underneath any domain.
    fn is_declared_alike(&self, column: &TargetColumn, input: &Field) -> bool {
        input.declared(ENGINE) == Some(column.underlying.as_ref().unwrap_or(&column.type_name))
    }

    /// Turns a value in rowferry's text format into a literal of the type of `column`.
    fn constant(&self, text: &str, column: &TargetColumn) -> Result<String> {
        Ok(format!("CAST({} AS {})", literal(text), column.type_name))
    }

    /// Renders a condition that holds if the target's row `t` and the incoming row `s` differ in any of these columns.
    fn rows_differ(&self, columns: &[&TargetColumn]) -> String {
        differs_from("s", &columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>())
    }

    /// As with COPY, the input's value goes into an identity column.
    fn insert(&self, table: &TableName, columns: &str) -> String {
        format!("INSERT INTO {} ({columns}) OVERRIDING SYSTEM VALUE", table.quoted())
    }

    /// Renders the statement that sends rows to the table, for a plan to show.
    fn append(&self, table: &TableName, columns: &[TargetColumn], schema: &Schema) -> String {
        let list = quote_list("", columns.iter().map(|column| &column.name));
        let format = if is_binary(columns, schema) { "binary" } else { "text" };
        format!("COPY {} ({list}) FROM STDIN (FORMAT {format})", table.quoted())
    }

    /// Joins data-changing statements in one WITH, so that foreign keys are checked only after the last of them.
    fn as_one_statement(&self, changes: &[String]) -> Option<String> {
        let named = |(number, change)| format!("_rowferry_change_{number} AS ({change})");
        let parts: Vec<String> = changes.iter().enumerate().map(named).collect();
        if parts.is_empty() { None } else { Some(format!("WITH {} SELECT", parts.join(", "))) }
    }

    /// Renders the statement that deletes the rows `t` of `table` that meet `condition` with a row `s` of `from`.
    fn delete_joined(&self, table: &str, from: &str, _: &[String], condition: &str) -> String {
        format!("DELETE FROM {table} AS t USING {from} AS s WHERE {condition}")
    }

    /// Returns an expression that tells apart the keys which a `citext` or a nondeterministic collation takes for
    /// equal. `folding` lists the differences that the source ignores too. If those include accents, the column's own
    /// comparison is used.
    fn exact_form(&self, column: &TargetColumn, folding: Folding) -> Option<ExactForm> {
        let is_citext = column.underlying.as_ref().unwrap_or(&column.type_name).ends_with("citext");
        let is_loose = is_citext || column.collation.is_some();
        if !is_loose || folding.accents {
            return None;
        }
        Some(ExactForm::new("(CAST(", " AS text) COLLATE pg_catalog.\"C\")").after_folding(folding))
    }

    /// Renders a partial index on `key`, of the rows that meet `condition`.
    fn index_rows_where(&self, table: &TableName, key: &[String], condition: &str) -> Option<String> {
        Some(format!("CREATE INDEX ON {} ({}) WHERE {condition}", table.quoted(), quote_list("", key)))
    }

    /// Renders the statements that create a table and set its comment.
    fn create_table(&self, table: &TableName, definitions: &str, comment: Option<&str>) -> Vec<String> {
        let mut statements = vec![format!("CREATE TABLE {} ({definitions})", table.quoted())];
        if let Some(comment) = comment {
            statements.push(format!("COMMENT ON TABLE {} IS {}", table.quoted(), literal(comment)));
        }
        statements
    }

    /// Returns `column` with a type that also holds the values of `wanted`, if it needs and has one.
    fn widened(&self, column: &TargetColumn, wanted: &TargetColumn) -> Option<TargetColumn> {
        widened(column, wanted)
    }

    /// Creates the unique index that allows one current version of each key, in a table that also keeps old versions.
    fn index_current_versions(&self, table: &TableName, key: &[&TargetColumn], is_current: &str) -> String {
        // The empty name lets the server name the index.
        partial_unique_index("", table, key, is_current)
    }

    /// Renders the statement that creates a table which lasts until the load commits.
    fn create_temporary(&self, name: &str, content: Temporary<'_>, _: &[&TargetColumn]) -> String {
        match content {
            Temporary::Columns(columns) => {
                format!("CREATE TEMPORARY TABLE {name} ({columns}) ON COMMIT DROP")
            }
            Temporary::Query(query) => format!("CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {query}"),
        }
    }

    /// Gathers statistics on a filled temporary table, so that the planner joins it well on `key`.
    fn prepare_joins(&self, name: &str, key: &[&TargetColumn]) -> Option<String> {
        Some(format!("ANALYZE {name} ({})", names("", key)))
    }

    /// Renders the statement that deletes all rows of a temporary table.
    fn clear_temporary(&self, name: &str) -> String {
        format!("TRUNCATE {name}")
    }

    /// Chooses the Arrow type in which `input` is sent to `column`, and the limits that its values are checked against
    /// first, so that the server never rounds or cuts one. It refuses a column for which no check is enough.
    fn target_type(&self, column: &TargetColumn, input: &Field) -> Result<TargetType> {
        let base = column.base_type.as_str();
        let modifier = column.modifier;
        let mut data_type = sql_type(base, modifier).map_or(DataType::Utf8, SqlType::data_type);
        let mut limits = Vec::new();
        match base {
            // A type without a size has the modifier -1, which converts to no limit.
            "varchar" | "bpchar" => {
                limits.extend(usize::try_from(modifier - MODIFIER_OFFSET).map(Limit::Chars))
            }
            "name" => limits.push(Limit::Bytes(LONGEST_NAME)),
            "char" if !self.is_declared_alike(column, input) => limits.push(Limit::Bytes(1)),
            "uuid" => limits.push(Limit::Uuid),
            "json" | "jsonb" if input.layout().is_some_and(|layout| layout.is_collection()) => {
                limits.push(Limit::Json);
                if base == "jsonb" {
                    limits.push(Limit::UniqueKeys);
                }
            }
            "jsonb" if !self.is_declared_alike(column, input) => limits.push(Limit::UniqueKeys),
            "time" | "timestamp" | "timestamptz" => {
                limits.extend(u32::try_from(modifier).map(Limit::SecondDigits))
            }
            "numeric" if data_type == DataType::Utf8 => match (digits(modifier), input.data_type()) {
                (Some((precision, scale)), _) => limits.push(Limit::Digits(precision, scale)),
                (None, DataType::Decimal128(..)) => data_type = input.data_type().clone(),
                (None, whole) if whole.is_integer() => data_type = DataType::Decimal128(20, 0),
                (None, _) => {}
            },
            _ if may_round(column, input) => {
                return Err(fault!(
                    SchemaMismatch,
                    "column `{}` ({}) would round values of another type",
                    column.name,
                    column.type_name
                )
                .with_hint("declare it as the source does"));
            }
            _ => {}
        }
        if let Some(layout) = &column.layout {
            if input.layout().is_some_and(|source| !layout.has_fields_of(&source)) {
                return Err(fault!(
                    SchemaMismatch,
                    "column `{}` ({}) has other fields than its type at the source, or in another order",
                    column.name,
                    column.type_name
                )
                .with_hint(format!(
                    "declare the type as the source does, or send the column as json with {TYPES}"
                )));
            }
            limits.push(Limit::Layout(layout.clone()));
        }
        if data_type == DataType::Utf8 {
            if base == "numeric" {
                limits.push(Limit::Numeric);
            }
            limits.push(Limit::NoNulCharacter);
        }
        let is_text = data_type == DataType::Utf8 && !matches!(base, "numeric" | "money");
        Ok(TargetType {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            data_type,
            nullable: column.nullable,
            limits,
            takes_special_values: input.declared(ENGINE).is_some(),
            is_text,
        })
    }
}

#[cfg(test)]
mod tests {
    use rowferry_sql_load::golden::{self, SampleTypes};

    use super::Postgres;

    #[test]
    fn the_sql_is_as_in_the_golden_file() {
        let types = SampleTypes {
            integer: "bigint",
            text: "text",
            collation: "ignoring_case",
            timestamp: "timestamp(3) without time zone",
            boolean: "boolean",
        };
        if let Err(fault) =
            golden::check(&Postgres, &types, concat!(env!("CARGO_MANIFEST_DIR"), "/src/dialect.sql"))
        {
            panic!("{fault}");
        }
    }
}
