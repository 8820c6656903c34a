//! SQLite's declared types, and how values get into columns that would convert them.

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field};
use rowferry_job::TableName;
use rowferry_types::{Engine, Limit, Result, Slot, SqlType, Tags, fault, quote};

use crate::database::nested_is_unsupported;
use crate::{Dialect, TargetColumn};

/// For decimals that SQLite's own numbers cannot hold. The word TEXT makes the column keep text as it is.
const DECIMAL_TEXT: &str = "DECIMAL_TEXT";

/// What a column turns values into, by SQLite's own rules for its declared type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Affinity {
    Integer,
    Text,
    /// Converts nothing.
    Blob,
    Real,
    Numeric,
}

pub(super) struct Declared {
    pub affinity: Affinity,
    /// What the name says beyond the affinity.
    pub meaning: Option<SqlType>,
}

impl Declared {
    pub(super) fn parse(declared: &str) -> Self {
        let declared = declared.to_uppercase();
        let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
        let affinity = match () {
            () if has(&["INT"]) => Affinity::Integer,
            () if has(&["CHAR", "CLOB", "TEXT"]) => Affinity::Text,
            () if has(&["BLOB"]) || matches!(declared.as_str(), "" | "ANY") => Affinity::Blob,
            () if has(&["REAL", "FLOA", "DOUB"]) => Affinity::Real,
            () => Affinity::Numeric,
        };
        let (name, size) = declared.split_at(declared.find('(').unwrap_or(declared.len()));
        let meaning = match name.trim() {
            "NUMERIC" | "DECIMAL" | "NUMBER" | DECIMAL_TEXT => {
                Some(format!("numeric{size}").parse().unwrap_or(SqlType::Numeric))
            }
            "BOOLEAN" | "BOOL" => Some(SqlType::Boolean),
            "DATE" => Some(SqlType::Date),
            "DATETIME" | "TIMESTAMP" => Some(SqlType::Timestamp),
            "TIMESTAMPTZ" => Some(SqlType::TimestampTz),
            _ => None,
        };
        Self { affinity, meaning }
    }

    /// Whether text that is loaded into the column is stored as a number.
    pub(super) fn holds_numbers(&self) -> bool {
        self.affinity == Affinity::Numeric
            && matches!(self.meaning, Some(SqlType::Decimal(..) | SqlType::Numeric))
    }
}

/// The declared type for a new column.
pub(super) fn type_for(field: &Field) -> Result<String> {
    if let Some(declared) = field.declared(Engine::Sqlite) {
        let (name, size) = declared.split_at(declared.find('(').unwrap_or(declared.len()));
        let plain_size = size.strip_prefix('(').and_then(|size| size.strip_suffix(')'));
        let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && (size.is_empty()
                || plain_size.is_some_and(|size| size.bytes().all(|b| b.is_ascii_digit() || b == b',')));
        // SQLite takes a quoted type as the same type.
        return Ok(if plain { declared.to_owned() } else { quote(declared) });
    }
    Ok(match field.sql_type().ok_or_else(|| nested_is_unsupported(field, "a database"))? {
        SqlType::Boolean => "BOOLEAN".into(),
        SqlType::SmallInt | SqlType::Integer | SqlType::BigInt => "INTEGER".into(),
        SqlType::Real | SqlType::Double => "REAL".into(),
        // A computed decimal is wide in case it is needed; a source declares one wide because it is.
        SqlType::Decimal(precision, scale)
            if precision > 18 && field.declared(Engine::Postgres).is_some() =>
        {
            format!("{DECIMAL_TEXT}({precision},{scale})")
        }
        SqlType::Decimal(precision, scale) => format!("NUMERIC({precision},{scale})"),
        SqlType::Numeric => DECIMAL_TEXT.into(),
        SqlType::Binary => "BLOB".into(),
        SqlType::Date => "DATE".into(),
        SqlType::Timestamp => "TIMESTAMP".into(),
        SqlType::TimestampTz => "TIMESTAMPTZ".into(),
        SqlType::Text | SqlType::Time | SqlType::Interval | SqlType::Uuid | SqlType::Json => "TEXT".into(),
    })
}

pub(super) struct Sqlite;

impl Dialect for Sqlite {
    fn parameter(&self, number: usize) -> String {
        format!("?{number}")
    }

    /// A writing transaction locks the whole file.
    fn row_lock(&self) -> &'static str {
        ""
    }

    fn check_names(&self, _: &TableName, columns: &[&str]) -> Result<()> {
        let mut seen = HashSet::new();
        match columns.iter().find(|name| !seen.insert(name.to_ascii_lowercase()) || name.contains('\0')) {
            Some(name) => Err(fault!(
                SchemaMismatch,
                "SQLite ignores case, and cannot tell column `{name}` from another; rename one in a map"
            )),
            None => Ok(()),
        }
    }

    fn same_type(&self, column: &TargetColumn) -> String {
        // Outside a STRICT table, ANY would convert text to numbers.
        let converts_nothing = Declared::parse(&column.type_name).affinity == Affinity::Blob;
        format!(
            "{}{}",
            if converts_nothing { "BLOB".into() } else { quote(&column.type_name) },
            column.collate()
        )
    }

    fn constant(&self, text: &str, _: &TargetColumn) -> String {
        if text.parse::<i64>().is_ok() { text.to_owned() } else { format!("'{text}'") }
    }

    fn differ(&self, columns: &[String]) -> String {
        let row = |alias| {
            columns
                .iter()
                .map(|column| format!("{alias}.{} COLLATE BINARY", quote(column)))
                .collect::<Vec<_>>()
                .join(", ")
        };
        format!("(({}) IS NOT ({}))", row("t"), row("s"))
    }

    /// ABORT overrules a table's own ON CONFLICT clauses, which would drop or replace rows unseen.
    fn insert(&self, table: &TableName, columns: &str) -> String {
        format!("INSERT OR ABORT INTO {} ({columns})", table.quoted())
    }

    fn update(&self, table: &TableName) -> String {
        format!("UPDATE OR ABORT {}", table.quoted())
    }

    fn prepare_joins(&self, table: &TableName, columns: &str) -> String {
        format!("CREATE INDEX {} ON {} ({columns})", self.index_name(table), table.quoted())
    }

    fn index_name(&self, table: &TableName) -> String {
        quote(&format!("_rowferry_key_of_{}", table.name))
    }

    fn slot(&self, column: &TargetColumn, input: &Field) -> Result<Slot> {
        let declared = Declared::parse(&column.type_name);
        let natural = match SqlType::holding(input.data_type()) {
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
            Affinity::Integer => (DataType::Int64, None),
            Affinity::Real => (DataType::Float64, None),
            Affinity::Text if natural != DataType::Binary => (DataType::Utf8, None),
            Affinity::Text | Affinity::Blob => (natural, None),
            Affinity::Numeric if declared.holds_numbers() => (DataType::Utf8, Some(Limit::MachineNumber)),
            Affinity::Numeric if declared.meaning == Some(SqlType::Boolean) => (DataType::Boolean, None),
            Affinity::Numeric => (natural, Some(Limit::StaysText)),
        };
        let limits = digits.into_iter().chain(limit).chain([Limit::NoNan]).collect();
        Ok(Slot {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            data_type,
            nullable: column.nullable,
            limits,
        })
    }
}
