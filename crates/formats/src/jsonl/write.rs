//! Writes rows as JSONL: one object on each line, with a key for each column.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{Field, Schema};
use rowferry_core::Result;
use rowferry_core::terms::in_job_or_copy;
use rowferry_data::{ConversionError, JsonObjects, Number, SqlType, Tags, describe, to_json};
use serde_json::value::RawValue;

use super::Jsonl;
use crate::Batches;
use crate::text::WriteText;

/// Writes all rows. It refuses a key or a value with a character that the encoding lacks.
pub(super) fn write_rows(
    format: &Jsonl,
    schema: &Schema,
    batches: Batches<'_>,
    write_text: WriteText<'_>,
) -> Result<()> {
    let encoding = &format.encoding;
    encoding.check_encodable("a key", schema.fields().iter().map(|field| Some(field.name().as_str())), 0)?;
    let mut out = String::new();
    let mut rows_before = 0;
    for batch in batches {
        let batch = batch?;
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(schema.fields()) {
            let values = format_column(column, field).map_err(|error| {
                error.at(field.name(), &describe(field.data_type()), rows_before, "correct the value")
            })?;
            if !format.merges_nulls && field.meaning() == Some(SqlType::Json) {
                refuse_json_null(&values, field, rows_before)?;
            }
            encoding.check_encodable(field.name(), &values, rows_before)?;
            columns.push(values);
        }
        let objects = JsonObjects::new(schema.fields(), columns);
        for row in 0..batch.num_rows() {
            objects.write(row, &mut out);
            out.push('\n');
        }
        write_text(&out)?;
        out.clear();
        rows_before += batch.num_rows() as u64;
    }
    Ok(())
}

/// Returns the JSON for each value. A text column that stands for numbers or for JSON is written without quotes.
fn format_column(column: &ArrayRef, field: &Field) -> Result<StringArray, ConversionError> {
    let format_text = match field.meaning() {
        Some(SqlType::Json) => json_on_one_line,
        Some(SqlType::BigInt | SqlType::Decimal(..) | SqlType::Numeric) => number_as_json,
        _ => return to_json(column),
    };
    Ok(column.as_string::<i32>().iter().map(|text| text.map(format_text)).collect())
}

/// Fails if one of a JSON column's values is `null`, since a line has that word for SQL's NULL too.
fn refuse_json_null(values: &StringArray, field: &Field, rows_before: u64) -> Result<()> {
    let Some(row) = values.iter().position(|json| json.is_some_and(|json| json.trim_ascii() == "null"))
    else {
        return Ok(());
    };
    let hint = in_job_or_copy(
        "set the load's option `merge_nulls` to true if both mean the same, or make the column text with `types`",
        "set --to-option merge_nulls=true if both mean the same, or make the column text with --types",
    );
    let error =
        ConversionError::new(row, "the value is JSON's null, which JSONL cannot tell from SQL's NULL");
    Err(error.at(field.name(), "json", rows_before, hint))
}

/// Replaces line breaks by spaces. In JSON a line break is only ever space between values, so the meaning stays.
fn json_on_one_line(json: &str) -> Cow<'_, str> {
    if json.contains(['\r', '\n']) { json.replace(['\r', '\n'], " ").into() } else { json.into() }
}

/// Returns a number as it is if JSON allows that, and otherwise as a string, such as `"NaN"`.
fn number_as_json(text: &str) -> Cow<'_, str> {
    let is_json_number = Number::parse(text).is_some() && serde_json::from_str::<&RawValue>(text).is_ok();
    if is_json_number { text.into() } else { serde_json::Value::from(text).to_string().into() }
}
