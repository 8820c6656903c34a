//! What Spark and pandas say about a file's columns, as JSON in the footer's key-value metadata.
//!
//! A reader needs this metadata, which the code calls `notes`, to tell what some values mean. A rewrite must keep it
//! true. A *leaf* is a plain column, or an innermost field of a nested one.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, TimeUnit};
use serde_json::{Value, json};

use crate::calendar::{Notes, SPARK_SCHEMA};
use crate::nested::inner_fields;

const PANDAS: &str = "pandas";

/// What the metadata says that the values of a leaf are, where its Parquet type may not show it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TypeHint {
    Nothing,
    /// Timestamps that have a time zone.
    Instant,
    /// Intervals, as a number of months.
    Months,
    /// Lengths of time, as a count of this unit.
    Duration(TimeUnit),
}

/// A pandas index of evenly spaced numbers. The file has no column for it.
pub(super) struct RangeIndex {
    pub name: String,
    start: i64,
    step: i64,
}

/// The JSON under `key`. It is null if that is missing or damaged, since the file can be read without it.
fn parse_entry(notes: &Notes, key: &str) -> Value {
    notes.get(key).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// For each column that the metadata names, a hint for each of its leaves.
pub(super) fn type_hints(notes: &Notes) -> HashMap<String, Vec<TypeHint>> {
    let mut type_hints = HashMap::new();
    for column in items(&parse_entry(notes, PANDAS)["columns"]) {
        let type_hint = match column["numpy_type"].as_str() {
            Some("timedelta64[s]") => TypeHint::Duration(TimeUnit::Second),
            Some("timedelta64[ms]") => TypeHint::Duration(TimeUnit::Millisecond),
            Some("timedelta64[us]") => TypeHint::Duration(TimeUnit::Microsecond),
            Some("timedelta64[ns]") => TypeHint::Duration(TimeUnit::Nanosecond),
            _ if column["pandas_type"] == "datetimetz" => TypeHint::Instant,
            _ => continue,
        };
        if let Some(name) = column["field_name"].as_str() {
            type_hints.insert(name.to_owned(), vec![type_hint]);
        }
    }
    for column in items(&parse_entry(notes, SPARK_SCHEMA)["fields"]) {
        if let Some(name) = column["name"].as_str() {
            type_hints.insert(name.to_owned(), spark_type_hints(&column["type"]));
        }
    }
    type_hints
}

/// A hint for each leaf of a type in Spark's schema.
fn spark_type_hints(declared: &Value) -> Vec<TypeHint> {
    if let Some(name) = declared.as_str() {
        return vec![spark_type_hint(name)];
    }
    let members = items(&declared["fields"]).iter().map(|field| &field["type"]);
    let others =
        ["elementType", "keyType", "valueType", "sqlType"].iter().filter_map(|key| declared.get(key));
    members.chain(others).flat_map(spark_type_hints).collect()
}

fn spark_type_hint(type_name: &str) -> TypeHint {
    match type_name.strip_prefix("interval ") {
        Some(units) if units.starts_with("year") || units == "month" => TypeHint::Months,
        Some(_) => TypeHint::Duration(TimeUnit::Microsecond),
        None if type_name == "timestamp" => TypeHint::Instant,
        None => TypeHint::Nothing,
    }
}

impl RangeIndex {
    /// Finds the index of a file with this many `rows`. An index without a name only numbers the rows, and one of
    /// another length is left over from other rows, so neither counts.
    pub(super) fn find(notes: &Notes, rows: i64) -> Option<Self> {
        let pandas = parse_entry(notes, PANDAS);
        let [index] = items(&pandas["index_columns"]) else { return None };
        let name = index["name"].as_str()?.to_owned();
        let start = index["start"].as_i64()?;
        let step = index["step"].as_i64().filter(|step| *step != 0)?;
        let span = index["stop"].as_i64()?.checked_sub(start)?;
        let has_these_rows = span.signum() == step.signum()
            && span.unsigned_abs().div_ceil(step.unsigned_abs()) == rows.unsigned_abs();
        if has_these_rows { Some(Self { name, start, step }) } else { None }
    }

    pub(super) fn value(&self, row: u64) -> i64 {
        self.start.wrapping_add(self.step.wrapping_mul(row.cast_signed()))
    }
}

/// Makes the metadata true of the file's next version, which has other rows and the `added` columns.
pub(super) fn update(notes: &mut Notes, added: &[Field]) {
    let mut pandas = parse_entry(notes, PANDAS);
    if let Some(Value::Array(indexes)) = pandas.get_mut("index_columns") {
        // A range with a name has become a column.
        indexes.retain(Value::is_string);
        notes.insert(PANDAS.into(), pandas.to_string());
    }
    // Spark sees only the columns that are listed here.
    let mut spark = parse_entry(notes, SPARK_SCHEMA);
    if let Some(Value::Array(fields)) = spark.get_mut("fields") {
        fields.extend(added.iter().map(spark_field));
        notes.insert(SPARK_SCHEMA.into(), spark.to_string());
    }
}

/// Makes the metadata true of a number column that has got the wider type of `field`.
pub(super) fn change_type(notes: &mut Notes, field: &Field) {
    let name = field.name().as_str();
    let mut pandas = parse_entry(notes, PANDAS);
    if let Some(Value::Array(columns)) = pandas.get_mut("columns") {
        // pandas then goes by the column's type in the file.
        for column in columns.iter_mut().filter(|column| column["field_name"] == name) {
            column["pandas_type"] = "object".into();
            column["numpy_type"] = "object".into();
        }
        notes.insert(PANDAS.into(), pandas.to_string());
    }
    let mut spark = parse_entry(notes, SPARK_SCHEMA);
    if let Some(Value::Array(columns)) = spark.get_mut("fields") {
        for column in columns.iter_mut().filter(|column| column["name"] == name) {
            column["type"] = spark_type(field.data_type());
        }
        notes.insert(SPARK_SCHEMA.into(), spark.to_string());
    }
}

fn spark_field(field: &Field) -> Value {
    json!({ "name": field.name(), "type": spark_type(field.data_type()), "nullable": true, "metadata": {} })
}

/// The type that Spark gives such a column in a file without its metadata.
fn spark_type(data_type: &DataType) -> Value {
    let name = match data_type {
        DataType::Struct(fields) => {
            let fields: Vec<_> = fields.iter().map(|field| spark_field(field)).collect();
            return json!({ "type": "struct", "fields": fields });
        }
        DataType::Map(entries, _) if let [key, value] = inner_fields(entries.data_type())[..] => {
            let key = spark_type(key.data_type());
            let value = spark_type(value.data_type());
            return json!({ "type": "map", "keyType": key, "valueType": value, "valueContainsNull": true });
        }
        list if let [item] = inner_fields(list)[..] => {
            let item = spark_type(item.data_type());
            return json!({ "type": "array", "elementType": item, "containsNull": true });
        }
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            return format!("decimal({precision},{scale})").into();
        }
        DataType::Boolean => "boolean",
        DataType::Int8 => "byte",
        DataType::Int16 | DataType::UInt8 => "short",
        DataType::Int32 | DataType::UInt16 | DataType::Null => "integer",
        DataType::Int64 | DataType::UInt32 | DataType::Timestamp(TimeUnit::Nanosecond, _) => "long",
        DataType::UInt64 => "decimal(20,0)",
        DataType::Float32 => "float",
        DataType::Float64 => "double",
        DataType::Utf8 => "string",
        DataType::Date32 => "date",
        DataType::Time64(_) => "time(6)",
        DataType::Timestamp(_, Some(_)) => "timestamp",
        DataType::Timestamp(_, None) => "timestamp_ntz",
        _ => "binary",
    };
    name.into()
}
