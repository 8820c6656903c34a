//! Interprets the declared type of a SQLite column, and chooses the declaration for a new one.
//!
//! SQLite accepts any text as a type, and takes only an [`Affinity`] from it. rowferry also reads a meaning from the
//! usual names, such as DATE, so that a column keeps its type on the way through SQLite.

use arrow::datatypes::Field;
use rowferry_data::{SqlType, Tags};

use crate::ENGINE;

/// The type for decimals that SQLite's own numbers cannot hold. The word TEXT in it makes SQLite keep them as text.
const DECIMAL_TEXT: &str = "DECIMAL_TEXT";

/// What a column converts values to when they are stored, if it can do so without loss.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Affinity {
    Integer,
    Text,
    /// Such a column converts nothing.
    Blob,
    Real,
    /// Such a column converts text that looks like a number to an integer or a real.
    Numeric,
}

/// What a declared type says about a column.
pub(crate) struct Declared {
    pub affinity: Affinity,
    /// The type that its name stands for, if that is one which SQLite lacks, such as a date or a decimal.
    pub meaning: Option<SqlType>,
}

impl Declared {
    /// Interprets a declaration, which is empty for a column without a type. The affinity follows SQLite's own rules.
    pub(crate) fn parse(declared: &str) -> Self {
        let declared = declared.to_uppercase();
        let contains_any = |words: &[&str]| words.iter().any(|word| declared.contains(word));
        let affinity = if contains_any(&["INT"]) {
            Affinity::Integer
        } else if contains_any(&["CHAR", "CLOB", "TEXT"]) {
            Affinity::Text
        } else if contains_any(&["BLOB"]) || matches!(declared.as_str(), "" | "ANY") {
            Affinity::Blob
        } else if contains_any(&["REAL", "FLOA", "DOUB"]) {
            Affinity::Real
        } else {
            Affinity::Numeric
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

    /// Returns the declaration of a number type that also holds the values of `wanted`, if this one needs and has one.
    /// Its affinity stores values just as this one's does.
    pub(crate) fn widened(&self, wanted: &Self) -> Option<String> {
        let own = self.number_type()?;
        let name = if self.affinity == Affinity::Text { DECIMAL_TEXT } else { "NUMERIC" };
        match own.widened_for(wanted.number_type()?).filter(|wider| *wider != own)? {
            SqlType::Decimal(precision, scale) => Some(format!("{name}({precision},{scale})")),
            SqlType::Numeric => Some(name.into()),
            _ => None,
        }
    }

    /// Returns the type of the column's values, if they are numbers.
    fn number_type(&self) -> Option<SqlType> {
        match (self.meaning, self.affinity) {
            (Some(SqlType::Decimal(..) | SqlType::Numeric), _) => self.meaning,
            (None, Affinity::Integer) => Some(SqlType::BigInt),
            (None, Affinity::Real) => Some(SqlType::Double),
            _ => None,
        }
    }

    /// Whether text that is loaded into the column is stored as a number.
    pub(crate) fn holds_numbers(&self) -> bool {
        self.affinity == Affinity::Numeric
            && matches!(self.meaning, Some(SqlType::Decimal(..) | SqlType::Numeric))
    }
}

/// Returns the declared type for a new column. A column that came from SQLite keeps the one that it had.
pub(crate) fn type_for(field: &Field) -> String {
    if let Some(declared) = field.declared(ENGINE) {
        // Outside a STRICT table, ANY would turn text into numbers. A column without a type keeps every value.
        return if declared.eq_ignore_ascii_case("ANY") { String::new() } else { declared.into() };
    }
    match field.sql_type().unwrap_or(SqlType::Json) {
        SqlType::Boolean => "BOOLEAN".into(),
        SqlType::SmallInt | SqlType::Integer | SqlType::BigInt => "INTEGER".into(),
        SqlType::Real | SqlType::Double => "REAL".into(),
        // More than 18 digits do not fit into SQLite's numbers. Only a precision that a database has declared is
        // trusted, since that of a computed decimal is usually far more than its values need.
        SqlType::Decimal(precision, scale) if precision > 18 && field.facts().is_strictly_typed => {
            format!("{DECIMAL_TEXT}({precision},{scale})")
        }
        SqlType::Decimal(precision, scale) => format!("NUMERIC({precision},{scale})"),
        SqlType::Numeric => DECIMAL_TEXT.into(),
        SqlType::Binary => "BLOB".into(),
        SqlType::Date => "DATE".into(),
        SqlType::Timestamp => "TIMESTAMP".into(),
        SqlType::TimestampTz => "TIMESTAMPTZ".into(),
        SqlType::Text | SqlType::Time | SqlType::Interval | SqlType::Uuid | SqlType::Json => "TEXT".into(),
    }
}
