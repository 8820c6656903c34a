//! Applies a transfer's settings `types` and `columns` to the rows that its source gives.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, FieldRef, Schema};
use futures::StreamExt;
use rowferry_connector::source::Request;
use rowferry_core::terms::{IN_A_MAP, TYPES};
use rowferry_core::{Code, OrFault, Result, fault, find_column};
use rowferry_data::{
    ConversionError, Limit, RejectHandler, Rows, SqlType, Tags, always_converts, convert, convertible,
    describe, literal, to_canonical_text,
};
use rowferry_job::Transfer;

use super::context::Attempt;
use super::plan::ConversionRisk;

/// Reads rows that are not the step's own, such as a script's lookup. They are not counted, and a bad one is an error.
pub(super) async fn read_side_table(attempt: &Attempt, transfer: &Transfer) -> Result<Rows> {
    let source = attempt.open_source(transfer).await?;
    let rows = source.read(&Request::new(transfer.clone())).await?.rows;
    select_columns(apply_types(rows, transfer, RejectHandler::default())?, &transfer.columns)
}

/// Lists the conversions of `types` that can fail on some values, for a plan.
pub(super) fn conversion_risks(schema: &Schema, transfer: &Transfer) -> Vec<ConversionRisk> {
    let mut risks = Vec::new();
    for field in schema.fields() {
        if let Some(to) = transfer.types.get(field.name())
            && !always_converts(field.data_type(), &to.data_type())
        {
            let description = format!("the {} value does not fit {to}", describe(field.data_type()));
            risks.push(ConversionRisk { column: field.name().clone(), description });
        }
    }
    risks
}

/// Converts the columns that `types` names. A row with a value that does not convert goes to `reject_handler`.
pub(super) fn apply_types(rows: Rows, transfer: &Transfer, reject_handler: RejectHandler) -> Result<Rows> {
    if !rows.schema.fields().iter().any(|field| transfer.types.contains_key(field.name())) {
        return Ok(rows);
    }
    let mut fields = Vec::new();
    for field in rows.schema.fields() {
        fields.push(match transfer.types.get(field.name()) {
            Some(to) => convert_field(field, *to)?,
            None => field.as_ref().clone(),
        });
    }
    let input = Arc::clone(&rows.schema);
    let types = transfer.types.clone();
    Ok(rows.map_batches_with_rejects(
        Arc::new(Schema::new(fields)),
        reject_handler,
        move |batch, rows_before| {
            let convert_if_asked = |(column, field): (&ArrayRef, &FieldRef)| {
                let Some(to) = types.get(field.name()) else { return Ok(Arc::clone(column)) };
                convert_values(column, field, *to).map_err(|error| {
                    error.at(
                        field.name(),
                        &to.to_string(),
                        rows_before,
                        &format!("correct the value, or {TYPES}"),
                    )
                })
            };
            batch.columns().iter().zip(input.fields()).map(convert_if_asked).collect()
        },
    ))
}

/// Describes the column as it is after conversion, or fails if its type can never become `to`.
fn convert_field(field: &Field, to: SqlType) -> Result<Field> {
    if !convertible(field.data_type(), &to.data_type()) {
        let from = describe(field.data_type());
        return Err(fault!(SchemaMismatch, "column `{}` is {from}, which cannot become {to}", field.name())
            .with_hint(format!("convert it {IN_A_MAP}"))
            .within(TYPES));
    }
    let converted = Field::new(field.name(), to.data_type(), field.is_nullable());
    Ok(converted.with_meaning(to).with_missing_before_image(field.lacks_before_image()))
}

/// Converts one column's values, and checks that they are within the limits of `to`.
fn convert_values(column: &ArrayRef, field: &Field, to: SqlType) -> Result<ArrayRef, ConversionError> {
    // Text keeps the source's own notation, such as a decimal comma. Other types are parsed from the canonical one.
    let values = if to == SqlType::Text { Arc::clone(column) } else { to_canonical_text(column, field)? };
    let values = literal::rewrite_for_type(&values, field, to)?;
    let values = convert(&values, &to.data_type())?;
    if let Some(limit) = Limit::for_meaning(to) {
        limit.check(&values)?;
    }
    Ok(values)
}

/// Keeps only `columns`, in their order, or all if none is named. A key that loses a column is no longer a key.
pub(super) fn select_columns(rows: Rows, columns: &[String]) -> Result<Rows> {
    if columns.is_empty() {
        return Ok(rows);
    }
    let names = rows.schema.fields().iter().map(|field| field.name().as_str());
    let indexes =
        columns.iter().map(|column| find_column(column, names.clone())).collect::<Result<Vec<_>>>()?;
    let schema = Arc::new(rows.schema.project(&indexes).or_fault(Code::Internal, "pick columns")?);
    let key = if rows.key.iter().all(|part| columns.contains(part)) { rows.key } else { Vec::new() };
    let batches =
        rows.batches.map(move |batch| batch?.project(&indexes).or_fault(Code::Internal, "pick columns"));
    Ok(Rows { schema, key, batches: batches.boxed() })
}
