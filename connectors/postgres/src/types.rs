//! Maps PostgreSQL's types to rowferry's, and back.

mod layout;
mod modifier;
mod widening;

pub(crate) use layout::{Layouts, may_have_layout};
pub(crate) use modifier::{MODIFIER_OFFSET, digits};
use rowferry_data::SqlType;
pub(crate) use widening::widened;

/// Returns rowferry's type for a built-in type, given its internal name and its type modifier. `None` means that
/// rowferry has no such type, so its values are read as the server's own text.
pub(crate) fn sql_type(name: &str, modifier: i32) -> Option<SqlType> {
    Some(match name {
        "bool" => SqlType::Boolean,
        "int2" => SqlType::SmallInt,
        "int4" => SqlType::Integer,
        "int8" => SqlType::BigInt,
        "float4" => SqlType::Real,
        "float8" => SqlType::Double,
        "numeric" => digits(modifier)
            .and_then(|(precision, scale)| SqlType::decimal(precision, scale))
            .unwrap_or(SqlType::Numeric),
        "text" | "varchar" | "bpchar" | "name" => SqlType::Text,
        "bytea" => SqlType::Binary,
        "date" => SqlType::Date,
        "time" => SqlType::Time,
        "timestamp" => SqlType::Timestamp,
        "timestamptz" => SqlType::TimestampTz,
        "interval" => SqlType::Interval,
        "uuid" => SqlType::Uuid,
        "json" | "jsonb" => SqlType::Json,
        _ => return None,
    })
}

/// Writes one of rowferry's types for a CREATE TABLE or a CAST. Most have the same name in PostgreSQL.
pub(crate) fn type_name(sql_type: SqlType) -> String {
    match sql_type {
        SqlType::Double => "double precision".into(),
        SqlType::Binary => "bytea".into(),
        same => same.to_string(),
    }
}
