//! Turns columns into an Avro schema, for writing. It chooses each column's Avro type, and a name that Avro allows.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use rowferry_core::terms::TYPES;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::{SqlType, Tags};
use serde_json::{Value, json};

use super::names::NamedTypes;
use super::unions;
use crate::columns::is_widened;

/// A column's metadata records its original type, and the system ("engine") that declared it. For a column from an Avro
/// file, this is that system's name, and the type is stored as JSON.
pub(super) const ENGINE: &str = "avro";
/// The attribute of a field that keeps a name which had to be changed.
pub(super) const ORIGINAL_NAME: &str = "rowferry.name";

/// Returns the type that an Avro source gave the column, or JSON's null for any other column.
pub(super) fn declared_type(field: &Field) -> Value {
    field.declared(ENGINE).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// Whether an Avro type is a time or a timestamp that counts milliseconds.
pub(super) fn is_in_millis(declared: &Value) -> bool {
    declared["logicalType"].as_str().is_some_and(|name| name.ends_with("-millis"))
}

/// Returns the type in which a new Avro file stores `field`.
pub(super) fn stored_type(field: &Field) -> DataType {
    match (field.data_type(), field.sql_type()) {
        // The SQL type would lose the unit, the width or the length of these.
        (kept @ (DataType::Timestamp(..) | DataType::Decimal256(..) | DataType::FixedSizeBinary(_)), _)
        | (kept, None) => kept.clone(),
        // Avro has no smaller integer.
        (_, Some(SqlType::SmallInt)) => DataType::Int32,
        (_, Some(other)) => other.data_type(),
    }
}

/// Returns the schema `json`, with a field for each of `columns` that it lacks. The fields that it has stay as they
/// are declared. For a new file, `json` is empty.
pub(super) fn add_missing_columns(json: &str, columns: &Schema) -> Result<String> {
    let mut record: Value = serde_json::from_str(json)
        // A new file has no schema yet, and starts from an empty record.
        .unwrap_or_else(|_| json!({ "type": "record", "name": "Row", "fields": [] }));
    let fields = match record["fields"].as_array_mut() {
        Some(fields) if fields.len() < columns.fields().len() => fields,
        _ => return Ok(json.into()),
    };
    // A new field must not define a named type that the schema has already.
    let mut named_types = NamedTypes::default();
    if !json.is_empty() {
        named_types.expand(json)?;
    }
    let mut existing_by_column = HashMap::new();
    for field in fields.drain(..) {
        let name = field[ORIGINAL_NAME].as_str().or(field["name"].as_str());
        if let Some(index) = columns.fields().iter().position(|column| Some(column.name().as_str()) == name) {
            existing_by_column.insert(index, field);
        }
    }
    *fields = record_fields(columns.fields(), "Row")?;
    for (index, field) in fields.iter_mut().enumerate() {
        match existing_by_column.remove(&index) {
            Some(existing) => *field = existing,
            None => named_types.refer_to_known_types(&mut field["type"])?,
        }
    }
    Ok(record.to_string())
}

/// Returns the schema `json`, whose own columns are `earlier`, with the wider number types that `columns` has for them.
/// A field keeps all else, such as its default and its description.
pub(super) fn widen_columns(json: &str, earlier: &Schema, columns: &Schema) -> Result<String> {
    let mut record: Value = serde_json::from_str(json).unwrap_or_default();
    let mut is_changed = false;
    for (index, (old, new)) in earlier.fields().iter().zip(columns.fields()).enumerate() {
        let declared = record.pointer_mut(&format!("/fields/{index}/type"));
        let Some(declared) = declared.filter(|_| is_widened(old, new)) else { continue };
        let wider = value_type(new, &format!("Row_{index}_wider"))?;
        match declared {
            Value::Array(branches) => {
                branches
                    .iter_mut()
                    .filter(|branch| **branch != "null")
                    .for_each(|branch| *branch = wider.clone());
            }
            _ => *declared = wider,
        }
        is_changed = true;
    }
    Ok(if is_changed { record.to_string() } else { json.into() })
}

/// Returns the JSON for each of a record's fields. Named types inside them are named after `record_name` and the
/// field's index, which keeps all names in a schema distinct.
fn record_fields(fields: &Fields, record_name: &str) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for (index, (field, name)) in fields.iter().zip(valid_names(fields)).enumerate() {
        let declared = nullable_type(field, &format!("{record_name}_{index}"))
            .map_err(|fault| fault.within(format_args!("`{}`", field.name())))?;
        let mut entry = json!({ "name": name, "type": declared });
        // A default must be of the first type of its union.
        if entry["type"] == "null" || entry["type"][0] == "null" {
            entry["default"] = Value::Null;
        }
        if name != *field.name() {
            entry[ORIGINAL_NAME] = field.name().as_str().into();
        }
        entries.push(entry);
    }
    Ok(entries)
}

/// Returns a field's Avro type, as a union with `null` if the field is nullable. If the type needs a name, it gets
/// `type_name`.
fn nullable_type(field: &Field, type_name: &str) -> Result<Value> {
    if let Some(union) = unions::declared_union(field) {
        return Ok(union);
    }
    let declared = value_type(field, type_name)?;
    Ok(if field.is_nullable() && declared != "null" { json!(["null", declared]) } else { declared })
}

/// Returns the Avro type of a field's values that are not NULL.
fn value_type(field: &Field, type_name: &str) -> Result<Value> {
    let logical = |base: &str, name: &str| json!({ "type": base, "logicalType": name });
    let in_source = declared_type(field);
    Ok(match field.data_type() {
        DataType::Utf8 if in_source["type"] == "enum" => {
            json!({ "type": "enum", "name": type_name, "symbols": in_source["symbols"] })
        }
        DataType::Utf8 if field.meaning() == Some(SqlType::Uuid) => logical("string", "uuid"),
        // Avro has no type for JSON, so it is marked as BigQuery marks it.
        DataType::Utf8 if field.meaning() == Some(SqlType::Json) => {
            json!({ "type": "string", "sqlType": "JSON" })
        }
        DataType::Time64(_) if is_in_millis(&in_source) => logical("int", "time-millis"),
        DataType::Null => "null".into(),
        DataType::FixedSizeBinary(size) => json!({ "type": "fixed", "name": type_name, "size": size }),
        DataType::Struct(fields) => {
            json!({ "type": "record", "name": type_name, "fields": record_fields(fields, type_name)? })
        }
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            json!({ "type": "array", "items": nullable_type(item, type_name)? })
        }
        DataType::Map(entry, _)
            if let DataType::Struct(parts) = entry.data_type()
                && let [key, value] = &parts[..]
                && key.data_type().is_string() =>
        {
            json!({ "type": "map", "values": nullable_type(value, type_name)? })
        }
        DataType::Dictionary(_, values) if values.is_string() => "string".into(),
        DataType::Boolean => "boolean".into(),
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::UInt8 | DataType::UInt16 => {
            "int".into()
        }
        DataType::Int64 | DataType::UInt32 => "long".into(),
        DataType::UInt64 => json!({ "type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 0 }),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Utf8 => "string".into(),
        DataType::Binary => "bytes".into(),
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
        }
        DataType::Date32 => logical("int", "date"),
        DataType::Time32(_) | DataType::Time64(TimeUnit::Microsecond) => logical("long", "time-micros"),
        DataType::Timestamp(unit, zone) => {
            let local = if zone.is_some() { "" } else { "local-" };
            let unit = match unit {
                TimeUnit::Nanosecond => "nanos",
                _ if is_in_millis(&in_source) => "millis",
                _ => "micros",
            };
            logical("long", &format!("{local}timestamp-{unit}"))
        }
        DataType::Map(..) => return Err(no_avro_type("Avro's maps take only text keys")),
        other => return Err(no_avro_type(&format!("Avro has no type for {other}"))),
    })
}

/// The fault for a column that Avro cannot store.
fn no_avro_type(cause: &str) -> Fault {
    fault!(Unsupported, "{cause}").with_hint(format!("send the column as json with {TYPES}"))
}

/// Returns, for each field, a distinct name that Avro allows. A name that is valid already never changes, and the
/// others get a number where they would collide.
fn valid_names(fields: &Fields) -> Vec<String> {
    let names = fields.iter().map(|field| field.name());
    let mut taken: HashSet<String> = names.clone().filter(|name| sanitise(name) == **name).cloned().collect();
    let mut valid = Vec::new();
    for name in names {
        let base = sanitise(name);
        let mut chosen = base.clone();
        let mut number = 1;
        while base != *name && !taken.insert(chosen.clone()) {
            number += 1;
            chosen = format!("{base}_{number}");
        }
        valid.push(chosen);
    }
    valid
}

/// Makes a name valid: it has only ASCII letters, digits and `_`, is not empty, and does not start with a digit.
fn sanitise(name: &str) -> String {
    let prefix = if name.starts_with(|c: char| !c.is_ascii_digit()) { "" } else { "_" };
    prefix.chars().chain(name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })).collect()
}
