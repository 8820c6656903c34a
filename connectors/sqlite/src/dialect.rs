//! SQLite's SQL for loads, and the checks that keep a column's affinity from converting values. `dialect.sql` shows
//! what it renders.
//!
//! An *affinity* is the storage class (integer, real, text or blob) to which a column converts values when it can. A
//! *mixed* input has values of several classes. In the statements, `t` is a row of the target, and `s` is a row of the
//! *stage*, the temporary table that holds the input.

mod formats;

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field};
use rowferry_core::terms::IN_A_MAP;
use rowferry_core::{Result, fault, quote, quote_list};
use rowferry_data::{Folding, Limit, SqlType, Tags, TargetType, mixed};
use rowferry_job::TableName;
use rowferry_sql_load::dialect::{ExactForm, literal, names, partial_unique_index, standard_update};
use rowferry_sql_load::{Assignments, Dialect, TargetColumn, Temporary};

use super::types::{Affinity, Declared};
use crate::ENGINE;

pub struct Sqlite;

impl Dialect for Sqlite {
    /// Returns the marker for a statement's parameter. Parameters count from 1.
    fn parameter(&self, number: usize) -> String {
        format!("?{number}")
    }

    /// A transaction that writes has locked the whole file already.
    fn select_for_update(&self, columns: &str, table: &str, condition: &str) -> String {
        format!("SELECT {columns} FROM {table} WHERE {condition}")
    }

    /// Refuses names that the engine would reject, change or confuse in a new table.
    fn check_names(&self, _: &TableName, columns: &[&str]) -> Result<()> {
        let mut taken = HashSet::new();
        match columns.iter().find(|name| !taken.insert(name.to_ascii_lowercase()) || name.contains('\0')) {
            Some(name) => Err(fault!(
                SchemaMismatch,
                "SQLite ignores case, and cannot tell column `{name}` from another"
            )
            .with_hint(format!("rename one {IN_A_MAP}"))),
            None => Ok(()),
        }
    }

    /// Whether `input` comes from a SQLite column with the same declared type as `column`.
    fn is_declared_alike(&self, column: &TargetColumn, input: &Field) -> bool {
        input.declared(ENGINE) == Some(&column.type_name)
    }

    /// Returns the column's declared type, which is quoted unless it is a plain name with an optional size.
    fn type_of(&self, column: &TargetColumn) -> String {
        let declared = &column.type_name;
        let (name, size) = declared.split_at(declared.find('(').unwrap_or(declared.len()));
        let plain_size = size.strip_prefix('(').and_then(|size| size.strip_suffix(')'));
        let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && (size.is_empty()
                || plain_size.is_some_and(|size| size.bytes().all(|b| b.is_ascii_digit() || b == b',')));
        // SQLite takes a quoted type as the same type.
        if plain { declared.clone() } else { quote(declared) }
    }

    /// Returns the type for a column of the stage, which must store and compare values as `column` does.
    fn staging_type(&self, column: &TargetColumn) -> String {
        // Outside a STRICT table, ANY would convert text to numbers.
        let converts_nothing = Declared::parse(&column.type_name).affinity == Affinity::Blob;
        format!("{}{}", if converts_nothing { "BLOB".into() } else { self.type_of(column) }, column.collate())
    }

    /// Writes a value in rowferry's text format as a literal for `column`.
    fn constant(&self, text: &str, column: &TargetColumn) -> Result<String> {
        Ok(match (Declared::parse(&column.type_name).affinity, text.strip_prefix("\\x")) {
            (Affinity::Text, _) => literal(text),
            (Affinity::Blob, Some(hex)) => format!("X{}", literal(hex)),
            _ if text.parse::<i64>().is_ok() || text.parse::<bool>().is_ok() => text.into(),
            _ => literal(text),
        })
    }

    /// Renders an expression that sorts as the values of `input` do. `value` holds one in the type of `column`.
    fn sortable(&self, value: &str, column: &TargetColumn, input: &Field) -> Result<Option<String>> {
        Ok(Some(formats::sortable(value, column, input)))
    }

    /// Returns the condition that `t` and `s` differ in any of these columns, whatever their collations ignore.
    fn rows_differ(&self, columns: &[&TargetColumn]) -> String {
        let row = |alias| {
            let cell = |column: &&TargetColumn| {
                let name = format!("{alias}.{}", quote(&column.name));
                // 1 equals 1.0, and only a column without an affinity can hold both.
                if Declared::parse(&column.type_name).affinity == Affinity::Blob {
                    format!("{name} COLLATE BINARY, typeof({name})")
                } else {
                    format!("{name} COLLATE BINARY")
                }
            };
            columns.iter().map(cell).collect::<Vec<_>>().join(", ")
        };
        format!("(({}) IS NOT ({}))", row("t"), row("s"))
    }

    /// ABORT overrules a table's own ON CONFLICT clauses, which would drop or replace rows unseen.
    fn insert(&self, table: &TableName, columns: &str) -> String {
        format!("INSERT OR ABORT INTO {} ({columns})", table.quoted())
    }

    /// Renders the update of the rows `t` of `table` that meet `condition`, joined to the rows `s` of `from` if given.
    fn update(&self, table: &str, set: &Assignments, from: Option<&str>, condition: &str) -> String {
        standard_update("UPDATE OR ABORT", table, set, from, condition)
    }

    /// Returns an expression that tells apart the keys which the column's collation takes for equal. `folding` lists
    /// the differences that the source ignores too. If those include accents, the collation's own comparison is used.
    fn exact_form(&self, column: &TargetColumn, folding: Folding) -> Option<ExactForm> {
        let is_loose = !column.collation.as_deref()?.eq_ignore_ascii_case("\"BINARY\"");
        if !is_loose || folding.accents {
            return None;
        }
        Some(ExactForm::new("(", " COLLATE BINARY)").after_folding(folding))
    }

    /// SQLite can store one value in several formats. This statement gives the incoming keys in `stage` the format that
    /// `table` already has for them.
    fn adopt_stored_formats(
        &self,
        table: &TableName,
        stage: &str,
        row: &str,
        key: &[(&TargetColumn, &Field)],
    ) -> Option<String> {
        formats::adoption_statement(table, stage, row, key)
    }

    /// Renders a partial index on `key`, of the rows that meet `condition`.
    fn index_rows_where(&self, table: &TableName, key: &[String], condition: &str) -> Option<String> {
        let name = quote(&format!("_rowferry_history_of_{}", table.name));
        let key = quote_list("", key);
        Some(format!("CREATE INDEX IF NOT EXISTS {name} ON {} ({key}) WHERE {condition}", table.quoted()))
    }

    /// SQLite keeps a table's statement as it was written, so the comment goes into that.
    fn create_table(&self, table: &TableName, definitions: &str, comment: Option<&str>) -> Vec<String> {
        let comment = comment.map(|comment| format!(" /* {comment} */")).unwrap_or_default();
        vec![format!("CREATE TABLE {} ({definitions}{comment})", table.quoted())]
    }

    /// Returns `column` with a type that also holds the values of `wanted`, if it needs and has one.
    fn widened(&self, column: &TargetColumn, wanted: &TargetColumn) -> Option<TargetColumn> {
        // A key of one INTEGER column is the row's own number, and is not stored as other columns are.
        if column.replaces_null {
            return None;
        }
        let type_name = Declared::parse(&column.type_name).widened(&Declared::parse(&wanted.type_name))?;
        Some(TargetColumn { type_name, ..column.clone() })
    }

    /// `kept` is the table's whole new CREATE statement, which takes the place of the stored one. Creating and dropping
    /// a table makes other connections read the schema again.
    fn change_type(&self, table: &TableName, _: &TargetColumn, kept: &str) -> Vec<String> {
        let name = literal(&table.name);
        vec![
            "CREATE TABLE _rowferry_changing (one)".into(),
            "PRAGMA writable_schema = ON".into(),
            format!(
                "UPDATE sqlite_schema SET sql = {} WHERE type = 'table' AND name = {name}",
                literal(kept)
            ),
            "PRAGMA writable_schema = RESET".into(),
            "DROP TABLE _rowferry_changing".into(),
        ]
    }

    /// Creates the unique index that allows one current version of each key, in a table that also keeps old versions.
    fn index_current_versions(&self, table: &TableName, key: &[&TargetColumn], is_current: &str) -> String {
        partial_unique_index(
            &format!("{} ", quote(&format!("_rowferry_key_of_{}", table.name))),
            table,
            key,
            is_current,
        )
    }

    /// The table lasts until the connection closes, which is after this one load.
    fn create_temporary(&self, name: &str, content: Temporary<'_>, _: &[&TargetColumn]) -> String {
        match content {
            Temporary::Columns(columns) => format!("CREATE TEMPORARY TABLE {name} ({columns})"),
            Temporary::Query(query) => format!("CREATE TEMPORARY TABLE {name} AS {query}"),
        }
    }

    /// Renders the index that makes a filled temporary table quick to join on `key`.
    fn prepare_joins(&self, name: &str, key: &[&TargetColumn]) -> Option<String> {
        Some(format!("CREATE INDEX IF NOT EXISTS {name}_key ON {name} ({})", names("", key)))
    }

    /// Chooses the Arrow type in which `input` is sent to `column`, and the limits that its values are checked against
    /// first, so that the column's affinity changes none of them.
    fn target_type(&self, column: &TargetColumn, input: &Field) -> Result<TargetType> {
        let declared = Declared::parse(&column.type_name);
        // This is the storage class that the input's values have by themselves.
        let natural = match SqlType::holding(mixed::plain_field(input).data_type()) {
            Some(SqlType::Boolean | SqlType::SmallInt | SqlType::Integer | SqlType::BigInt) => {
                DataType::Int64
            }
            Some(SqlType::Real | SqlType::Double) => DataType::Float64,
            Some(SqlType::Binary) => DataType::Binary,
            _ => DataType::Utf8,
        };
        let digits = match declared.meaning {
            Some(SqlType::Decimal(precision, scale)) => Some(Limit::Digits(precision.into(), scale.into())),
            _ => None,
        };
        let (data_type, limit) = match declared.affinity {
            Affinity::Blob if input.is_mixed() => (DataType::Utf8, Some(Limit::StorageClasses)),
            Affinity::Integer => (DataType::Int64, None),
            Affinity::Real => (DataType::Float64, None),
            Affinity::Text if natural != DataType::Binary => (DataType::Utf8, None),
            Affinity::Text | Affinity::Blob => (natural, None),
            Affinity::Numeric if declared.holds_numbers() => (DataType::Utf8, Some(Limit::NumberIn64Bits)),
            Affinity::Numeric if declared.meaning == Some(SqlType::Boolean) => (DataType::Boolean, None),
            // SQLite turns only text into a number, and the text of a date or a time never looks like one.
            Affinity::Numeric if natural != DataType::Utf8 || input.data_type().is_temporal() => {
                (natural, None)
            }
            Affinity::Numeric => (natural, Some(Limit::StaysText)),
        };
        let mut limits: Vec<Limit> = digits.into_iter().chain(limit).collect();
        if column.replaces_null {
            limits.push(Limit::NoNull);
        }
        limits.push(Limit::NoNan);
        Ok(TargetType {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            data_type,
            nullable: column.nullable,
            limits,
            takes_special_values: false,
            is_text: declared.meaning.is_none()
                && declared.affinity != Affinity::Integer
                && declared.affinity != Affinity::Real,
        })
    }
}

#[cfg(test)]
mod tests {
    use rowferry_sql_load::golden::{self, SampleTypes};

    use super::Sqlite;

    #[test]
    fn the_sql_is_as_in_the_golden_file() {
        let types = SampleTypes {
            integer: "INTEGER",
            text: "TEXT",
            collation: "NOCASE",
            timestamp: "TIMESTAMP",
            boolean: "BOOLEAN",
        };
        if let Err(fault) =
            golden::check(&Sqlite, &types, concat!(env!("CARGO_MANIFEST_DIR"), "/src/dialect.sql"))
        {
            panic!("{fault}");
        }
    }
}
