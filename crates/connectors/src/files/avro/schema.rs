//! Columns as an Avro record: logical types, and names that Avro allows.

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use rowferry_types::{Result, SqlType, Tags};
use serde_json::{Value, json};

use crate::database::nested_is_unsupported;

/// The attribute of a field that keeps a name which had to be changed.
const ORIGINAL_NAME: &str = "rowferry.name";

pub(super) fn stored_type(field: &Field) -> Result<DataType> {
    Ok(match (field.data_type(), field.sql_type()) {
        (kept @ (DataType::Timestamp(..) | DataType::Decimal256(..)), _) => kept.clone(),
        (_, Some(SqlType::SmallInt)) => DataType::Int32,
        (_, Some(other)) => other.data_type(),
        (_, None) => return Err(nested_is_unsupported(field, "an Avro file")),
    })
}

/// The Avro schema as JSON, and the columns under the names that it gives them.
pub(super) fn for_new_file(schema: &Schema) -> Result<(String, Schema)> {
    let (mut fields, mut renamed) = (Vec::new(), Vec::new());
    for (field, name) in schema.fields().iter().zip(valid_names(schema)) {
        let mut entry = match field.is_nullable() {
            true => json!({ "name": name, "type": ["null", avro_type(field)?], "default": null }),
            false => json!({ "name": name, "type": avro_type(field)? }),
        };
        if name != *field.name() {
            entry[ORIGINAL_NAME] = field.name().as_str().into();
        }
        fields.push(entry);
        renamed.push(Field::new(name, field.data_type().clone(), field.is_nullable()));
    }
    Ok((json!({ "type": "record", "name": "Row", "fields": fields }).to_string(), Schema::new(renamed)))
}

fn avro_type(field: &Field) -> Result<Value> {
    let logical = |base: &str, name: &str| json!({ "type": base, "logicalType": name });
    Ok(match field.data_type() {
        DataType::Boolean => "boolean".into(),
        DataType::Int32 => "int".into(),
        DataType::Int64 => "long".into(),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Utf8 => "string".into(),
        DataType::Binary => "bytes".into(),
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
        }
        DataType::Date32 => logical("int", "date"),
        DataType::Time64(_) => logical("long", "time-micros"),
        DataType::Timestamp(unit, zone) => {
            let (local, unit) = (
                if zone.is_some() { "" } else { "local-" },
                if *unit == TimeUnit::Nanosecond { "nanos" } else { "micros" },
            );
            logical("long", &format!("{local}timestamp-{unit}"))
        }
        _ => return Err(nested_is_unsupported(field, "an Avro file")),
    })
}

/// A name that is valid already never changes.
fn valid_names(schema: &Schema) -> Vec<String> {
    let clean = |name: &str| {
        let lead = if name.starts_with(|c: char| !c.is_ascii_digit()) { "" } else { "_" };
        lead.chars()
            .chain(name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }))
            .collect::<String>()
    };
    let names = schema.fields().iter().map(|field| field.name());
    let mut taken: HashSet<String> = names.clone().filter(|name| clean(name) == **name).cloned().collect();
    let choose = |name: &String| {
        let base = clean(name);
        let (mut chosen, mut number) = (base.clone(), 1);
        while base != *name && !taken.insert(chosen.clone()) {
            number += 1;
            chosen = format!("{base}_{number}");
        }
        chosen
    };
    names.map(choose).collect()
}

pub(super) fn restore_names(schema: &Schema, json: &[u8]) -> Schema {
    let record: Value = serde_json::from_slice(json).unwrap_or_default();
    let restore = |(index, field): (usize, &std::sync::Arc<Field>)| {
        let name = record["fields"][index][ORIGINAL_NAME].as_str().unwrap_or(field.name());
        Field::new(name, field.data_type().clone(), field.is_nullable())
    };
    Schema::new(schema.fields().iter().enumerate().map(restore).collect::<Vec<_>>())
}
