//! Converts the input's values for the target's columns, and refuses each value that would not arrive unchanged.
//!
//! An adapter first rewrites structured text, such as an array or an amount of money, for the target's type. A
//! journal's changes are rows read from a database's log (CDC).

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::terms::{CORRECT_THE_VALUE, IN_A_MAP, TYPES};
use rowferry_core::{Result, fault};
use rowferry_data::{
    ConversionError, Limit, RejectHandler, Rows, SqlType, Tags, TargetType, build_batch, changes,
    convertible, describe, fit_batch, to_canonical_text,
};

/// Converts the input to one column for each of `target_types`. `links` has the index of the input column for each, and
/// a column without one gets NULL. Rows that do not fit go to `reject_handler`.
pub fn fit(
    input: Rows,
    target_types: Vec<TargetType>,
    links: Vec<Option<usize>>,
    reject_handler: RejectHandler,
) -> Result<Rows> {
    let source = Arc::clone(&input.schema);
    let mut adapters = Vec::new();
    let mut adapted = Vec::new();
    for (target_type, link) in target_types.iter().zip(&links) {
        let field = link.map(|index| source.field(index));
        let adapter = field.and_then(|field| target_type.adapter(field));
        let from = match &adapter {
            Some(adapter) => adapter.data_type(),
            None => field.map_or(DataType::Null, |field| field.data_type().clone()),
        };
        check_convertible(&from, target_type)?;
        adapted.push(Field::new(&target_type.name, from, true));
        adapters.push(adapter);
    }
    let adapted = Arc::new(Schema::new(adapted));
    let fitted = Schema::new(target_types.iter().map(fitted_field).collect::<Vec<_>>());
    Ok(input.map_batches_with_rejects(Arc::new(fitted), reject_handler, move |batch, before| {
        let mut columns = Vec::new();
        for ((link, target_type), adapter) in links.iter().zip(&target_types).zip(&adapters) {
            let Some(index) = *link else {
                columns.push(new_null_array(&DataType::Null, batch.num_rows()));
                continue;
            };
            let locate = |error: ConversionError| {
                error.at(&target_type.name, &target_type.type_name, before, CORRECT_THE_VALUE.text())
            };
            if target_type.limits.contains(&Limit::NoNull)
                && let Some(row) = first_stated_null(batch, index)?
            {
                return Err(locate(ConversionError::null(row)));
            }
            let values = to_standard_notation(batch.column(index), source.field(index), target_type, before)?;
            columns.push(match adapter {
                Some(adapter) => adapter.apply(&values).map_err(locate)?,
                None => values,
            });
        }
        fit_batch(&target_types, &build_batch(&adapted, columns, batch.num_rows())?, before)
    }))
}

/// Says whether [`fit`] only checks the values of `field` for this type, and changes none. Parquet pages are copied
/// without decoding if this is true, so the function must cover each way in which `fit` can change a value.
pub fn keeps_values(target_type: &TargetType, field: &Field) -> bool {
    let keeps_notation = target_type.is_text || field.notation().is_none();
    *field.data_type() == target_type.data_type && target_type.adapter(field).is_none() && keeps_notation
}

/// Describes a converted column. It is tagged as mixed if the target keeps each value's SQLite storage class.
fn fitted_field(target_type: &TargetType) -> Field {
    Field::new(&target_type.name, target_type.data_type.clone(), true)
        .with_mixed(target_type.limits.contains(&Limit::StorageClasses))
}

/// Fails with advice if no value of the type `from` can be converted for this column.
fn check_convertible(from: &DataType, target_type: &TargetType) -> Result<()> {
    if convertible(from, &target_type.data_type) {
        return Ok(());
    }
    let fix = match (from, &target_type.data_type) {
        (DataType::Timestamp(..) | DataType::Date32, DataType::Timestamp(..) | DataType::Date32) => {
            format!("no time zone is assumed, so state one {IN_A_MAP} with `at time zone` or a cast")
        }
        _ => format!("convert it {IN_A_MAP}"),
    };
    Err(fault!(
        SchemaMismatch,
        "column `{}` is {} in the input and {} in the target",
        target_type.name,
        describe(from),
        target_type.type_name
    )
    .with_hint(fix))
}

/// Rewrites a file's own notation of numbers and dates, such as `1.234,5`, unless the target is text and keeps it.
/// `before` is the number of rows in earlier batches.
fn to_standard_notation(
    values: &ArrayRef,
    field: &Field,
    target_type: &TargetType,
    before: u64,
) -> Result<ArrayRef> {
    if target_type.is_text {
        return Ok(Arc::clone(values));
    }
    let locate =
        |error: ConversionError, fix: &str| error.at(&target_type.name, &target_type.type_name, before, fix);
    if target_type.is_number() && field.sql_type() == Some(SqlType::Text) {
        let fix = format!("make the target's column text, or call it a number with {TYPES} or a cast");
        Limit::NoLeadingZeroOrPlus.check(values).map_err(|error| locate(error, &fix))?;
    }
    to_canonical_text(values, field).map_err(|error| locate(error, "correct the value, or the option"))
}

/// Finds the first row whose value in the column at `index` is NULL. It skips a change that deletes a row, and one in
/// which the log omits the column as unchanged, since neither has a value there at all.
fn first_stated_null(batch: &RecordBatch, index: usize) -> Result<Option<usize>> {
    let Some(nulls) = batch.column(index).logical_nulls() else { return Ok(None) };
    let mut rows = (0..batch.num_rows()).filter(|row| nulls.is_null(*row));
    // Rows that are not a journal's changes lack these two columns.
    let Ok(ops) = changes::texts(batch, changes::OP) else { return Ok(rows.next()) };
    let Ok(omitted) = changes::texts(batch, changes::OMITTED) else { return Ok(rows.next()) };
    let name = batch.schema_ref().field(index).name();
    for row in rows.filter(|row| matches!(ops.value(*row), changes::PUT | changes::AFTER)) {
        let is_omitted = omitted.is_valid(row) && changes::omitted(omitted.value(row))?.contains(name);
        if !is_omitted {
            return Ok(Some(row));
        }
    }
    Ok(None)
}
