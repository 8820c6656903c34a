//! Chooses a wider type for a target's column, in which each of its values stays the same.

use rowferry_data::SqlType;
use rowferry_sql_load::TargetColumn;

use super::{MODIFIER_OFFSET, sql_type, type_name};

/// Returns `column` with a type that also holds the values of `wanted`, or `None` if it needs or has no such type.
pub(crate) fn widened(column: &TargetColumn, wanted: &TargetColumn) -> Option<TargetColumn> {
    // A domain has rules of its own, which another type would lose.
    if column.underlying.is_some() {
        return None;
    }
    // The modifier -1 stands for no limit.
    let is_longer = column.modifier >= 0 && (wanted.modifier < 0 || wanted.modifier > column.modifier);
    let length = wanted.modifier - MODIFIER_OFFSET;
    let (base_type, modifier, type_name) = match (column.base_type.as_str(), wanted.base_type.as_str()) {
        ("varchar" | "bpchar", "varchar" | "bpchar" | "text") if !is_longer => return None,
        ("varchar", "varchar" | "bpchar" | "text") if wanted.modifier < 0 => ("text", -1, "text".into()),
        ("varchar", "varchar" | "bpchar") => {
            ("varchar", wanted.modifier, format!("character varying({length})"))
        }
        // Only this type goes on ignoring the spaces with which the stored values are padded.
        ("bpchar", "varchar" | "bpchar" | "text") if wanted.modifier < 0 => ("bpchar", -1, "bpchar".into()),
        ("bpchar", "varchar" | "bpchar") => ("bpchar", wanted.modifier, format!("character({length})")),
        (time @ ("time" | "timestamp" | "timestamptz"), other)
            if time == other && is_longer && column.modifier < 6 =>
        {
            (time, wanted.modifier, wanted.underlying.as_ref().unwrap_or(&wanted.type_name).clone())
        }
        _ => wider_number(column, wanted)?,
    };
    Some(TargetColumn { base_type: base_type.into(), modifier, type_name, ..column.clone() })
}

/// Returns the internal name, the modifier and the SQL of a wider number type.
fn wider_number(column: &TargetColumn, wanted: &TargetColumn) -> Option<(&'static str, i32, String)> {
    let own = sql_type(&column.base_type, column.modifier)?;
    let wider =
        own.widened_for(sql_type(&wanted.base_type, wanted.modifier)?).filter(|wider| *wider != own)?;
    let (base_type, modifier) = match wider {
        SqlType::Integer => ("int4", -1),
        SqlType::BigInt => ("int8", -1),
        SqlType::Numeric => ("numeric", -1),
        SqlType::Decimal(precision, scale) => {
            ("numeric", (i32::from(precision) << 16) + i32::from(scale) + MODIFIER_OFFSET)
        }
        _ => return None,
    };
    Some((base_type, modifier, type_name(wider)))
}
