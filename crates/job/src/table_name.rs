//! A table's name as jobs write it: `name` or `schema.name`, in its exact case.

use std::fmt::{self, Display};
use std::str::FromStr;

use rowferry_core::{Fault, Result, fault, quote};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    /// Names another table in the same schema.
    #[must_use]
    pub fn sibling(&self, name: &str) -> Self {
        Self { schema: self.schema.clone(), name: name.to_owned() }
    }

    /// Returns whether two names, as a job would write them, differ in no more than their schemas.
    pub fn are_namesakes(one: &str, other: &str) -> bool {
        matches!((one.parse::<Self>(), other.parse::<Self>()), (Ok(one), Ok(other)) if one.name == other.name)
    }

    /// Returns whether this is one of the tables that rowferry keeps for itself.
    pub fn is_reserved(&self) -> bool {
        self.name.to_ascii_lowercase().starts_with("_rowferry_")
    }

    /// Returns the name as a job would write it, with quotes only if it would not parse back without them.
    pub fn written(&self) -> String {
        if self.to_string().parse().as_ref() == Ok(self) { self.to_string() } else { self.quoted() }
    }

    /// Returns the name for use in standard SQL.
    pub fn quoted(&self) -> String {
        self.schema.iter().chain([&self.name]).map(|part| quote(part)).collect::<Vec<_>>().join(".")
    }
}

impl FromStr for TableName {
    type Err = Fault;

    /// Parses `name` or `schema.name`. Only a part that holds a dot or starts with a quote mark needs SQL's double
    /// quotes.
    fn from_str(text: &str) -> Result<Self> {
        let parts = if text.starts_with('"') || text.contains(".\"") {
            quoted_parts(text).unwrap_or_default()
        } else {
            text.split('.').map(str::to_owned).collect()
        };
        let usable = parts.iter().all(|part| !part.is_empty() && !part.contains('\0'));
        match parts.as_slice() {
            [name] if usable => Ok(Self { schema: None, name: name.clone() }),
            [schema, name] if usable => Ok(Self { schema: Some(schema.clone()), name: name.clone() }),
            _ => Err(fault!(BadJob, "`{text}` is not a table name").with_hint(
                "write `name` or `schema.name`, with double quotes around a part that holds a dot",
            )),
        }
    }
}

/// Splits a name that uses SQL's double quotes at its dots, or returns `None` if it is malformed.
fn quoted_parts(text: &str) -> Option<Vec<String>> {
    let mut parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(text).ok()?;
    let name = parser.parse_object_name(false).ok()?;
    parser.expect_token(&Token::EOF).ok()?;
    name.0.iter().map(|part| Some(part.as_ident()?.value.clone())).collect()
}

impl Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_case_and_stay_names() {
        let quoted = |text: &str| text.parse::<TableName>().map(|name| name.quoted());
        assert_eq!(quoted("Sales.Order Lines").unwrap(), r#""Sales"."Order Lines""#);
        assert_eq!(quoted(r#"s."a.b""#).unwrap(), r#""s"."a.b""#);
        assert_eq!(quoted(r#"x"; drop table y"#).unwrap(), r#""x""; drop table y""#);
        assert!(quoted("a.b.c").is_err() && quoted("").is_err());
    }
}
