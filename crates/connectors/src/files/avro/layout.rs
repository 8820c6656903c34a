//! An Avro schema's fields as plain columns, and plain columns in the layouts that the library writes.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, AsArray, DictionaryArray, Int32Array, StringArray, make_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::util::display::FormatOptions;
use arrow_avro::reader::ReaderBuilder;
use rowferry_types::{
    Code, Engine, Limit, OrFault, Result, SqlType, Tags, fault, plain_type, show, uuid_text,
};
use serde_json::Value;

use super::container::Header;
use super::schema::{ORIGINAL_NAME, declared_type, is_in_millis};
use crate::files::columns::{UUID, plain_field};

const STRICT: CastOptions<'static> = CastOptions { safe: false, format_options: FormatOptions::new() };

/// The columns of a file with this schema, as the library lays them out.
pub(super) fn of(json: &str) -> Result<SchemaRef> {
    let mut empty = Vec::new();
    Header::new(json.into(), None).write("", &mut empty).or_fault(Code::Internal, "write a header")?;
    let reader = ReaderBuilder::new().build(empty.as_slice());
    Ok(reader.map_err(|error| fault!(BadJob, "not a valid Avro schema ({error}); correct it"))?.schema())
}

/// The columns that an `.avsc` file declares.
pub fn avro_columns(json: &str) -> Result<Schema> {
    let columns = described(of(json)?.as_ref(), json.as_bytes());
    let plain = columns.fields().iter().map(|field| plain_field(field));
    Ok(Schema::new(plain.collect::<Result<Vec<_>>>()?))
}

/// The library's columns with their original names, their declared types and their defaults.
pub(super) fn described(layout: &Schema, json: &[u8]) -> Schema {
    let record: Value = serde_json::from_slice(json).unwrap_or_default();
    let describe = |(index, field): (usize, &Arc<Field>)| {
        let entry = &record["fields"][index];
        let declared = not_null(&entry["type"]);
        let name = entry[ORIGINAL_NAME].as_str().unwrap_or(field.name());
        let column = match is_uuid_text(declared) {
            true => Field::new(name, DataType::Utf8, field.is_nullable()).with_meaning(SqlType::Uuid),
            false
                if declared["logicalType"] == "uuid"
                    && *field.data_type() == DataType::FixedSizeBinary(16) =>
            {
                Field::new(name, field.data_type().clone(), field.is_nullable()).with_metadata([UUID])
            }
            false if declared["sqlType"] == "JSON" => {
                Field::new(name, field.data_type().clone(), field.is_nullable()).with_meaning(SqlType::Json)
            }
            false => Field::new(name, restored(field.data_type(), declared), field.is_nullable()),
        };
        let column = match field.metadata().get(arrow_avro::schema::AVRO_ENUM_SYMBOLS_METADATA_KEY) {
            // The field may only name an enum that another has defined.
            Some(symbols) => {
                column.with_declared(Engine::Avro, &format!(r#"{{"type":"enum","symbols":{symbols}}}"#))
            }
            None if declared["logicalType"].is_string() => {
                column.with_declared(Engine::Avro, &declared.to_string())
            }
            None => column,
        };
        let default = default_text(&entry["default"], column.data_type());
        column.with_default(default.as_deref())
    };
    Schema::new(layout.fields().iter().enumerate().map(describe).collect::<Vec<_>>())
}

fn not_null(declared: &Value) -> &Value {
    declared
        .as_array()
        .and_then(|branches| branches.iter().find(|branch| *branch != "null"))
        .unwrap_or(declared)
}

/// With the original names of the fields inside it.
fn restored(data_type: &DataType, declared: &Value) -> DataType {
    let inner = |field: &Field, declared: &Value| {
        field.clone().with_data_type(restored(field.data_type(), not_null(declared)))
    };
    match data_type {
        DataType::List(item) => DataType::List(Arc::new(inner(item, &declared["items"]))),
        DataType::Map(entries, sorted) => DataType::Map(
            Arc::new(inner(
                entries,
                &serde_json::json!({ "fields": [null, { "type": declared["values"] }] }),
            )),
            *sorted,
        ),
        DataType::Struct(fields) => {
            let member = |(field, entry): (&Arc<Field>, &Value)| {
                inner(field, &entry["type"]).with_name(entry[ORIGINAL_NAME].as_str().unwrap_or(field.name()))
            };
            DataType::Struct(
                fields.iter().zip((0..).map(|index| &declared["fields"][index])).map(member).collect(),
            )
        }
        other => other.clone(),
    }
}

/// The same values as a type that differs only in its names.
fn renamed(values: ArrayData, to: &DataType) -> Option<ArrayData> {
    if values.data_type() == to {
        return Some(values);
    }
    let inner = values
        .child_data()
        .iter()
        .zip(crate::files::limits::inner_types(to))
        .map(|(values, to)| renamed(values.clone(), to));
    let inner = inner.collect::<Option<_>>()?;
    values.into_builder().data_type(to.clone()).child_data(inner).build().ok()
}

fn is_uuid_text(declared: &Value) -> bool {
    declared["logicalType"] == "uuid" && declared["type"] == "string"
}

/// A schema gives a date as a number, and bytes as text with one character for each.
fn default_text(default: &Value, data_type: &DataType) -> Option<String> {
    let cast = |values: &dyn arrow::array::Array, to: &DataType| cast_with_options(values, to, &STRICT);
    let bytes = || default.as_str()?.chars().map(|c| u8::try_from(c).ok()).collect::<Option<Vec<u8>>>();
    match (default, data_type) {
        (Value::Null, _) => None,
        (_, DataType::Binary | DataType::FixedSizeBinary(_)) => Some(format!("\\x{}", hex::encode(bytes()?))),
        (_, DataType::Decimal128(_, scale)) => {
            let bytes = bytes().filter(|bytes| bytes.len() <= 16)?;
            let sign = if bytes.first().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
            let scaled = bytes.iter().fold(sign, |sum: i128, byte| sum << 8 | i128::from(*byte));
            show(
                &arrow::array::Decimal128Array::from(vec![scaled])
                    .with_precision_and_scale(38, *scale)
                    .ok()?,
                0,
            )
        }
        (Value::Number(count), _) if data_type.is_temporal() => {
            let counted =
                if data_type.primitive_width() == Some(4) { DataType::Int32 } else { DataType::Int64 };
            let count = cast(&arrow::array::Int64Array::from(vec![count.as_i64()?]), &counted).ok()?;
            show(&cast(&cast(&count, data_type).ok()?, &plain_type(data_type)).ok()?, 0)
        }
        (Value::String(text), _) => Some(text.clone()),
        (other, _) => Some(other.to_string()),
    }
}

fn symbols(declared: &Value) -> Option<Vec<String>> {
    serde_json::from_value(declared["symbols"].clone()).ok()
}

/// What a column's declared type allows less of than its plain type does.
pub(in crate::files) fn limits(field: &Field) -> Vec<Limit> {
    let declared = declared_type(field);
    let limits = [
        symbols(&declared).map(Limit::OneOf),
        is_in_millis(&declared).then_some(Limit::SecondDigits(3)),
        is_uuid_text(&declared).then_some(Limit::Uuid),
    ];
    limits.into_iter().flatten().collect()
}

/// The library's layout, except that a UUID stays the text that it is in the file.
pub(super) fn for_writing(layout: &Schema, columns: &Schema) -> Schema {
    let choose = |(laid_out, column): (&Arc<Field>, &Arc<Field>)| match laid_out.data_type() {
        DataType::FixedSizeBinary(_) if column.data_type() == &DataType::Utf8 => {
            Arc::new(Field::new(laid_out.name(), DataType::Utf8, laid_out.is_nullable()))
        }
        _ => Arc::clone(laid_out),
    };
    Schema::new(layout.fields().iter().zip(columns.fields()).map(choose).collect::<Vec<_>>())
}

/// Values that have passed the [`limits`] of their `column`, in `layout`.
pub(super) fn lay_out(values: &ArrayRef, column: &Field, layout: &DataType) -> Result<ArrayRef> {
    const DOING: &str = "write these columns as Avro";
    match (symbols(&declared_type(column)), values.as_string_opt::<i32>()) {
        (Some(symbols), Some(texts)) if matches!(layout, DataType::Dictionary(..)) => {
            let place = |text| i32::try_from(symbols.iter().position(|symbol| symbol == text)?).ok();
            let keys: Int32Array = texts.iter().map(|text| place(text?)).collect();
            Ok(Arc::new(
                DictionaryArray::try_new(keys, Arc::new(StringArray::from(symbols)))
                    .or_fault(Code::Internal, DOING)?,
            ))
        }
        _ => cast_with_options(values, layout, &STRICT).map_err(|_| {
            fault!(Unsupported, "cannot write column `{}` in the file's type; unlink it", column.name())
        }),
    }
}

/// The library reads the text of a UUID as its bytes.
pub(super) fn as_read(values: &ArrayRef, column: &Field) -> ArrayRef {
    match values.as_fixed_size_binary_opt() {
        Some(ids) if ids.value_length() == 16 && column.data_type() == &DataType::Utf8 => {
            Arc::new(ids.iter().map(|id| Some(uuid_text(id?.try_into().ok()?))).collect::<StringArray>())
        }
        _ if column.data_type().is_nested() => {
            renamed(values.to_data(), column.data_type()).map_or_else(|| Arc::clone(values), make_array)
        }
        _ => Arc::clone(values),
    }
}
