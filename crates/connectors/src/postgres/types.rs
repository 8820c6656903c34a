//! PostgreSQL's types and rowferry's, in both directions.

use arrow::datatypes::{DataType, Field};
use rowferry_job::TableName;
use rowferry_types::{Engine, Limit, Result, Slot, SqlType, Tags, fault, quote_list};

use crate::{Dialect, TargetColumn};

/// Longer names are cut without an error.
const LONGEST_NAME: usize = 63;
/// Sizes in a type modifier are stored with this added.
const MODIFIER_OFFSET: i32 = 4;

/// The type that holds values of a built-in type; `None` for one that travels as the server's own text.
pub(super) fn sql_type(name: &str, modifier: i32) -> Option<SqlType> {
    Some(match name {
        "bool" => SqlType::Boolean,
        "int2" => SqlType::SmallInt,
        "int4" => SqlType::Integer,
        "int8" => SqlType::BigInt,
        "float4" => SqlType::Real,
        "float8" => SqlType::Double,
        "numeric" => digits(modifier).and_then(|(p, s)| SqlType::decimal(p, s)).unwrap_or(SqlType::Numeric),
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

/// The precision and scale in a numeric's modifier. The scale has 11 bits and a sign.
fn digits(modifier: i32) -> Option<(i64, i64)> {
    let packed = i64::from(modifier.checked_sub(MODIFIER_OFFSET).filter(|packed| *packed >= 0)?);
    Some((packed >> 16, ((packed & 0x7ff) ^ 0x400) - 0x400))
}

pub(super) fn type_name(sql_type: SqlType) -> String {
    match sql_type {
        SqlType::Double => "double precision".into(),
        SqlType::Binary => "bytea".into(),
        same => same.to_string(),
    }
}

/// Whether the server could round or cut values inside text that only it can read.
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
    let (element, declared) = (column.base_type.trim_start_matches('_'), input.declared(Engine::Postgres));
    let is_nested = column.base_type.starts_with('_') || element.ends_with("range");
    let is_other_nested_type =
        is_nested && declared.is_some_and(|declared| declared.ends_with("[]") || declared.ends_with("range"));
    LOSSY.contains(&element)
        && (is_nested || matches!(element, "interval" | "timetz"))
        && declared != Some(&column.type_name)
        && (column.modifier >= 0 || is_other_nested_type && element != "numeric")
}

/// True if `t` differs from `other`. It compares stored bytes, so it also works for types without
/// equality, and tells 1.0 from 1.00.
pub(super) fn differs_from(other: &str, columns: &[String]) -> String {
    format!(
        "(ROW({})::record *<> ROW({})::record)",
        quote_list("t.", columns),
        quote_list(&format!("{other}."), columns)
    )
}

pub(super) struct Postgres;

impl Dialect for Postgres {
    fn parameter(&self, number: usize) -> String {
        format!("${number}")
    }

    fn row_lock(&self) -> &'static str {
        " FOR UPDATE"
    }

    fn check_names(&self, table: &TableName, columns: &[&str]) -> Result<()> {
        let unusable = |name: &&str| name.is_empty() || name.len() > LONGEST_NAME || name.contains('\0');
        match columns.iter().copied().chain([table.name.as_str()]).find(unusable) {
            Some(name) => Err(fault!(
                SchemaMismatch,
                "PostgreSQL names have 1 to {LONGEST_NAME} bytes; rename `{name}`"
            )),
            None => Ok(()),
        }
    }

    fn same_type(&self, column: &TargetColumn) -> String {
        format!("{}{}", column.type_name, column.collate())
    }

    fn constant(&self, text: &str, column: &TargetColumn) -> String {
        format!("CAST('{text}' AS {})", column.type_name)
    }

    fn differ(&self, columns: &[String]) -> String {
        differs_from("s", columns)
    }

    /// As with COPY, the input's value goes into an identity column.
    fn insert(&self, table: &TableName, columns: &str) -> String {
        format!("INSERT INTO {} ({columns}) OVERRIDING SYSTEM VALUE", table.quoted())
    }

    fn update(&self, table: &TableName) -> String {
        format!("UPDATE {}", table.quoted())
    }

    fn prepare_joins(&self, table: &TableName, columns: &str) -> String {
        format!("ANALYZE {} ({columns})", table.quoted())
    }

    fn index_name(&self, _: &TableName) -> String {
        String::new()
    }

    fn slot(&self, column: &TargetColumn, input: &Field) -> Result<Slot> {
        let (base, modifier) = (column.base_type.as_str(), column.modifier);
        let mut data_type = sql_type(base, modifier).map_or(DataType::Utf8, SqlType::data_type);
        let mut limits = Vec::new();
        match base {
            "varchar" | "bpchar" => {
                limits.extend(usize::try_from(modifier - MODIFIER_OFFSET).map(Limit::Chars))
            }
            "name" => limits.push(Limit::Bytes(LONGEST_NAME)),
            "char" => limits.push(Limit::Bytes(1)),
            "money" => limits.push(Limit::Digits(19, 2)),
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
                    "column `{}` ({}) would round values of another type; declare it as the source does",
                    column.name,
                    column.type_name
                ));
            }
            _ => {}
        }
        if data_type == DataType::Utf8 {
            limits.push(Limit::NoNul);
        }
        Ok(Slot {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            data_type,
            nullable: column.nullable,
            limits,
        })
    }
}
