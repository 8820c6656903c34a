//! Drops, hashes and redacts the protected columns in a source's rows and rejects.
//!
//! A value is hashed by its *canonical text*, which is the same whichever engine or type has held it. Targets store
//! the hashes, so those texts must never change.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::{DataType, Field, Schema};
use futures::{StreamExt, TryStreamExt};
use indexmap::IndexMap;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::{
    ColumnFacts, ConversionError, Rejects, Rows, SqlType, Tags, WITHHELD, changes, mixed, record_of, special,
    to_text,
};

use super::guard::altered_meanwhile;
use super::key::MaskKey;
use super::rules::Treatment;
use super::table_rules::{Columns, TableRules};

const CORRECT_AT_SOURCE: &str = "correct the value at the source";

/// How a column of the output is made from its column of the input.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rewrite {
    Keep,
    Hash,
    Redact,
    /// The column is a journal's `_omitted`, which must not list a column whose values are never sent.
    OmittedList,
}

/// Returns the rows as they may leave the host. `of_changes` says that they come from a change log.
pub(super) fn protect(mut rows: Rows, table: &Arc<TableRules>, of_changes: bool) -> Result<Rows> {
    let mut fields = Vec::new();
    let mut rewrites = Vec::new();
    let mut has_protected_column = false;
    for (index, field) in rows.schema.fields().iter().enumerate() {
        let name = field.name();
        if of_changes && changes::COLUMNS.contains(&name.as_str()) {
            fields.push(field.as_ref().clone());
            rewrites
                .push((index, if name == changes::OMITTED { Rewrite::OmittedList } else { Rewrite::Keep }));
            continue;
        }
        if matches!(&table.columns, Columns::OfTable(known) if !known.contains_key(name)) {
            return Err(altered_meanwhile());
        }
        let treatment = table.treatment(name);
        has_protected_column |= treatment.is_some();
        let (field, rewrite) = match treatment {
            None => (field.as_ref().clone(), Rewrite::Keep),
            Some(Treatment::Hash) => (hashed_field(field), Rewrite::Hash),
            Some(Treatment::Redact) => (redacted_field(field), Rewrite::Redact),
            Some(Treatment::Deny) => continue,
        };
        fields.push(field);
        rewrites.push((index, rewrite));
    }
    if rows.key.iter().any(|column| is_never_sent(table, column)) {
        rows.key.clear();
    }
    if !has_protected_column {
        return Ok(rows);
    }

    let for_faults = Arc::clone(table);
    rows.batches = rows.batches.map_err(move |fault| with_working_hint(fault, &for_faults)).boxed();
    let input = Arc::clone(&rows.schema);
    let table = Arc::clone(table);
    Ok(rows.map_batches(Arc::new(Schema::new(fields)), move |batch, rows_before| {
        let mut columns = Vec::new();
        for (index, rewrite) in &rewrites {
            let values = batch.column(*index);
            columns.push(match rewrite {
                Rewrite::Keep => Arc::clone(values),
                Rewrite::Hash => hash_column(values, input.field(*index), &table, rows_before)?,
                Rewrite::Redact => new_null_array(values.data_type(), values.len()),
                Rewrite::OmittedList => omitted_lists(batch, &table)?,
            });
        }
        Ok(columns)
    }))
}

/// Whether the column is denied or redacted, so that it can tell no rows apart.
pub(super) fn is_never_sent(table: &TableRules, column: &str) -> bool {
    table.treatment(column) >= Some(Treatment::Redact)
}

/// A hash is plain text, whatever type the column has at the source.
fn hashed_field(field: &Field) -> Field {
    let ColumnFacts { is_strictly_typed, key_may_be_deferred, .. } = field.facts();
    Field::new(field.name(), DataType::Utf8, field.is_nullable())
        .with_facts(ColumnFacts { is_strictly_typed, key_may_be_deferred, ..ColumnFacts::default() })
        .with_missing_before_image(field.lacks_before_image())
}

/// A redacted column keeps its type, but not a domain, which may forbid NULL.
fn redacted_field(field: &Field) -> Field {
    field.clone().with_nullable(true).with_domain(None).with_missing_before_image(false)
}

/// A source advises `types` for a value that it cannot read, which a protected column does not take.
fn with_working_hint(fault: Fault, table: &TableRules) -> Fault {
    let is_protected = fault.bad_value().is_some_and(|(column, _)| table.treatment(column).is_some());
    if is_protected { fault.with_hint(CORRECT_AT_SOURCE) } else { fault }
}

fn omitted_lists(batch: &RecordBatch, table: &TableRules) -> Result<ArrayRef> {
    let mut lists = Vec::new();
    for list in changes::texts(batch, changes::OMITTED)? {
        let mut names = list.map(changes::omitted).transpose()?.unwrap_or_default();
        names.retain(|name| !is_never_sent(table, name));
        lists.push(changes::format_omitted(&names));
    }
    Ok(Arc::new(StringArray::from(lists)))
}

fn hash_column(values: &ArrayRef, field: &Field, table: &TableRules, rows_before: u64) -> Result<ArrayRef> {
    let key: &MaskKey = table.rules.key.as_ref().ok_or_else(|| fault!(Internal, "there is no `mask_key`"))?;
    let texts = texts_of(values.as_ref())
        .map_err(|error| error.at(field.name(), &field.type_name(), rows_before, CORRECT_AT_SOURCE))?;
    let canonical = canonical_form(field);
    Ok(Arc::new(texts.iter().map(|text| Some(key.hash(canonical(text?)))).collect::<StringArray>()))
}

/// Formats the values. A special one, such as an infinite date, gets the text that its engine gives it.
fn texts_of(values: &dyn Array) -> Result<StringArray, ConversionError> {
    if let Ok(texts) = to_text(values) {
        return Ok(texts);
    }
    let mut texts = Vec::new();
    for row in 0..values.len() {
        texts.push(match to_text(&values.slice(row, 1)) {
            Ok(text) => text.iter().next().flatten().map(str::to_owned),
            Err(error) => Some(special::format(values, row).ok_or(ConversionError { row, ..error })?),
        });
    }
    Ok(texts.into())
}

/// Chooses the function that removes from a column's texts what only their type has added.
fn canonical_form(field: &Field) -> fn(&str) -> &str {
    let facts = field.facts();
    if field.is_mixed() {
        |text| match mixed::Value::read(text) {
            mixed::Value::Text(inner) => inner,
            mixed::Value::Real(_) => without_trailing_zeros(text),
            mixed::Value::Integer(_) | mixed::Value::Blob(_) => text,
        }
    } else if field.data_type().is_numeric() || field.meaning() == Some(SqlType::Numeric) {
        without_trailing_zeros
    } else if *field.data_type() == DataType::Boolean {
        // Some engines have no booleans, and store these numbers.
        |text| if text == "true" { "1" } else { "0" }
    } else if facts.is_fixed_width || facts.padded_to.is_some() {
        |text| text.trim_end_matches(' ')
    } else {
        |text| text
    }
}

/// Shortens `1.50` to `1.5`, and `2.0` to `2`.
fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') && !number.contains(['e', 'E']) {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    }
}

/// Returns the rejects for a source, which sees the real values of the rows that it cannot read. Any part of a file's
/// bad line may be a protected value, so none of its values is kept.
pub(super) fn withholding(rejects: &Rejects, table: &Arc<TableRules>) -> Rejects {
    let table = Arc::clone(table);
    rejects.rewriting_records(move |record| {
        let cells: IndexMap<String, Option<String>> = serde_json::from_str(record).unwrap_or_default();
        let is_shown =
            |name: &str| matches!(&table.columns, Columns::OfTable(known) if known.get(name) == Some(&None));
        record_of(cells.iter().map(|(name, value)| {
            (name.as_str(), if is_shown(name) { value.clone() } else { Some(WITHHELD.into()) })
        }))
    })
}
