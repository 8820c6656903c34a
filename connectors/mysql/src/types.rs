//! Parses MySQL's declared types, and chooses the type for a new column.
//!
//! The text of a declared type may come from another host, and ends up in a CREATE TABLE. So it is never pasted. It is
//! parsed into [`Declared`], and rebuilt from that.

mod widening;

use std::fmt::{self, Display};

use arrow::datatypes::DataType;
use rowferry_data::{Limit, SqlType};
use rowferry_sql_load::dialect::literal;

/// The names of the types that can be parsed, with spaces between them.
const BASE_TYPES: &str = "tinyint smallint mediumint int bigint decimal float double bit \
    year date time datetime timestamp \
    char varchar tinytext text mediumtext longtext enum set json binary varbinary tinyblob blob mediumblob longblob \
    uuid inet4 inet6 geometry point linestring polygon multipoint multilinestring multipolygon geometrycollection \
    geomcollection";

/// A column's type, such as `decimal(9,2) unsigned`. It is displayed as SQL, without the collation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Declared {
    /// The type's name without sizes or attributes, such as `decimal`.
    pub base: &'static str,
    /// The numbers in its parentheses: a length, or a precision and a scale.
    pub sizes: Vec<u32>,
    /// The values that an ENUM or a SET permits.
    members: Vec<String>,
    pub unsigned: bool,
    zerofill: bool,
    pub collation: Option<String>,
}

impl Declared {
    /// Parses a type as `information_schema` shows it, with ` collate NAME` after it if it has a collation.
    /// It returns `None` for a type that is unknown or malformed.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, mut rest) = text.split_at(text.find(['(', ' ']).unwrap_or(text.len()));
        let base = BASE_TYPES.split(' ').find(|known| *known == name)?;
        let mut members = Vec::new();
        let mut sizes = Vec::new();
        if matches!(name, "enum" | "set") {
            while let Some(quoted) = rest.strip_prefix("('").or_else(|| rest.strip_prefix(",'")) {
                let (member, after) = unquote(quoted)?;
                members.push(member);
                rest = after;
            }
        } else if let Some((list, after)) = rest.strip_prefix('(').and_then(|rest| rest.split_once(')')) {
            for size in list.split(',') {
                sizes.push(size.parse().ok()?);
            }
            rest = after;
        }
        let is_plain_name =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let collation = match rest.split_once(" collate ") {
            Some((_, name)) if is_plain_name(name) => Some(name.to_owned()),
            _ => None,
        };
        Some(Self {
            base,
            sizes,
            members,
            unsigned: rest.contains(" unsigned"),
            zerofill: rest.contains(" zerofill"),
            collation,
        })
    }

    /// Whether its values are characters, which have a character set and a collation.
    pub(crate) fn is_text(&self) -> bool {
        self.base.ends_with("char")
            || self.base.ends_with("text")
            || matches!(self.base, "enum" | "set" | "json")
    }

    /// Whether an ENUM or a SET has exactly this member.
    pub(crate) fn has_member(&self, text: &str) -> bool {
        self.members.iter().any(|member| member == text)
    }

    /// Whether it is a TEXT or a BLOB of any size, of whose values an index can hold only the start.
    pub(crate) fn is_long(&self) -> bool {
        self.base.ends_with("text") || self.base.ends_with("blob")
    }

    /// Returns the Arrow type in which a load sends values to such a column, and the limits that it must check first.
    /// The server would change a value beyond those limits without an error, even in strict mode.
    pub(crate) fn target_type(&self) -> (DataType, Vec<Limit>) {
        if self.base == "bit" || (self.base == "bigint" && self.unsigned) {
            return (DataType::UInt64, Vec::new());
        }
        let size = |index: usize| self.sizes.get(index).copied().unwrap_or(0);
        let length = size(0) as usize;
        let fraction = Limit::SecondDigits(size(0));
        let digits = Limit::Digits(size(0).into(), size(1).into());
        let (sql_type, limits) = match self.base {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => (SqlType::BigInt, Vec::new()),
            "year" => (SqlType::BigInt, vec![Limit::Years(1901, 2155)]),
            "decimal" => match SqlType::decimal(size(0).into(), size(1).into()) {
                Some(decimal) => (decimal, Vec::new()),
                None => (SqlType::Numeric, vec![digits]),
            },
            "float" | "double" => {
                let mut limits = vec![Limit::Finite];
                // A type such as `float(7,2)` rounds its values.
                if self.sizes.len() == 2 {
                    limits.push(digits);
                }
                (if self.base == "float" { SqlType::Real } else { SqlType::Double }, limits)
            }
            "date" => (SqlType::Date, vec![Limit::Years(0, 9999)]),
            "time" => (SqlType::Time, vec![fraction]),
            "datetime" => (SqlType::Timestamp, vec![fraction, Limit::Years(0, 9999)]),
            "timestamp" => (SqlType::TimestampTz, vec![fraction, Limit::Years(1970, 2106)]),
            "char" => (SqlType::Text, vec![Limit::Chars(length), Limit::NoTrailingSpace]),
            "varchar" => (SqlType::Text, vec![Limit::Chars(length)]),
            "enum" => (SqlType::Text, vec![Limit::OneOf(self.members.clone())]),
            "set" => (SqlType::Text, vec![Limit::SubsetOf(self.members.clone())]),
            "binary" => (SqlType::Binary, vec![Limit::ExactBytes(length)]),
            "uuid" | "inet4" | "inet6" => (SqlType::Text, Vec::new()),
            _ if self.is_text() => (SqlType::Text, Vec::new()),
            _ => (SqlType::Binary, Vec::new()),
        };
        (sql_type.data_type(), limits)
    }
}

/// Reads a string as the catalog shows it, such as a member of an ENUM, from just after its opening quote. It returns
/// the string, and what follows its closing quote.
pub(crate) fn unquote(text: &str) -> Option<(String, &str)> {
    let mut member = String::new();
    let mut rest = text.chars();
    loop {
        member.push(match rest.next()? {
            '\'' if rest.as_str().starts_with('\'') => rest.next()?,
            '\'' => return Some((member, rest.as_str())),
            '\\' => match rest.next()? {
                'n' => '\n',
                'r' => '\r',
                '0' => '\0',
                'Z' => '\u{1a}',
                other => other,
            },
            other => other,
        });
    }
}

impl Display for Declared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.base)?;
        let sizes = self.sizes.iter().map(u32::to_string);
        let arguments: Vec<String> = sizes.chain(self.members.iter().map(|member| literal(member))).collect();
        if !arguments.is_empty() {
            write!(f, "({})", arguments.join(","))?;
        }
        if self.unsigned {
            f.write_str(" unsigned")?;
        }
        if self.zerofill {
            f.write_str(" zerofill")?;
        }
        Ok(())
    }
}

/// Returns the type for a new column. If the column is in the table's key, `key_parts` is the number of columns in
/// that key, and otherwise it is 0.
pub(crate) fn type_name(sql_type: SqlType, key_parts: usize) -> String {
    // An index entry holds 3072 bytes, which is a little over 760 characters. The key's columns must share them.
    let fit_for_key = |base| format!("{base}({})", (760 / key_parts.max(1)).min(255));
    match sql_type {
        SqlType::Boolean => "tinyint(1)".into(),
        SqlType::Integer => "int".into(),
        SqlType::Real => "float".into(),
        SqlType::Decimal(precision, scale) if scale <= 30 => format!("decimal({precision},{scale})"),
        SqlType::Time => "time(6)".into(),
        SqlType::Timestamp => "datetime(6)".into(),
        SqlType::TimestampTz => "timestamp(6)".into(),
        SqlType::SmallInt | SqlType::BigInt | SqlType::Double | SqlType::Date => sql_type.to_string(),
        SqlType::Binary if key_parts > 0 => fit_for_key("varbinary"),
        SqlType::Binary => "longblob".into(),
        SqlType::Uuid => "char(36)".into(),
        _ if key_parts > 0 => fit_for_key("varchar"),
        _ => "longtext".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_declared_type_is_written_anew_and_brings_no_sql_along() {
        let anew = |text| Declared::parse(text).map(|declared| (declared.to_string(), declared.collation));
        assert_eq!(anew("int(10) unsigned zerofill"), Some(("int(10) unsigned zerofill".into(), None)));
        assert_eq!(
            anew(r"enum('a''b','c\\','x) unsigned') collate latin1_bin"),
            Some((r"enum('a''b','c\','x) unsigned')".into(), Some("latin1_bin".into())))
        );
        assert_eq!(anew("int, x int); drop table t collate a;b"), None);
        assert_eq!(anew("text ); drop table t; -- collate a;b"), Some(("text".into(), None)));
    }
}
