//! Makes one table of several whose columns differ, as those of many sites do during an upgrade.
//!
//! The united table has every column that any of them has, in a type that holds all their values. A column that one of
//! them lacks is NULL in its rows. Where no type holds all values, the first table's is taken, and a value that it
//! cannot hold exactly is refused.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use futures::{StreamExt, TryStreamExt};

use crate::column::{ColumnFacts, SqlType, Tags};
use crate::conversion::{ConversionError, convert, mixed, to_canonical_text};
use crate::rows::{Rows, build_batch};

/// Returns the columns of the united table.
pub fn united_schema(schemas: &[SchemaRef]) -> SchemaRef {
    if let [first, others @ ..] = schemas
        && others.iter().all(|other| other.fields() == first.fields())
    {
        return Arc::clone(first);
    }
    let names = united_names(schemas);
    let mut versions = vec![Vec::new(); names.len()];
    for schema in schemas {
        for (of_column, source) in versions.iter_mut().zip(find_names(schema, &names)) {
            of_column.extend(source.map(|index| schema.field(index)));
        }
    }
    let mut fields = Vec::new();
    for (name, versions) in names.into_iter().zip(versions) {
        let Some(first) = versions.first() else { continue };
        let is_nullable = versions.len() < schemas.len() || versions.iter().any(|field| field.is_nullable());
        let field = common_field(first, &versions)
            .with_name(name)
            .with_nullable(is_nullable)
            .with_origin(first.origin())
            .with_agent_names(versions.iter().all(|field| field.holds_agent_names()))
            .with_missing_before_image(versions.iter().any(|field| field.lacks_before_image()));
        fields.push(field);
    }
    Arc::new(Schema::new(fields))
}

/// For each column of `united`, returns the index of the column of `own` that has its values.
pub fn sources(own: &Schema, united: &Schema) -> Vec<Option<usize>> {
    find_names(own, &united.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>())
}

/// Returns the `key` of a table with the columns `own`, under the names that they have in `united`.
pub fn key_in(united: &Schema, own: &Schema, key: &[String]) -> Vec<String> {
    let sources = sources(own, united);
    let mut names = Vec::new();
    for part in key {
        let index = own.index_of(part).ok();
        match sources.iter().position(|source| source.is_some() && *source == index) {
            Some(column) => names.push(united.field(column).name().clone()),
            None => names.push(part.clone()),
        }
    }
    names
}

/// Returns the first of `keys` if all have the same columns, in whatever order, and otherwise no key.
pub fn common_key(mut keys: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let first = keys.next().unwrap_or_default();
    let is_common = keys.all(|key| key.len() == first.len() && key.iter().all(|part| first.contains(part)));
    if is_common { first } else { Vec::new() }
}

/// Whether the values of `own` differ in any way from those that they become in the column `united`.
pub fn needs_conversion(own: &Field, united: &Field) -> bool {
    own.data_type() != united.data_type()
        || own.is_mixed() != united.is_mixed()
        || own.notation() != united.notation()
}

/// Gives `rows` the columns of `united`. `sources` has the index of the column that feeds each.
pub fn conform(rows: Rows, united: SchemaRef, sources: Vec<Option<usize>>) -> Rows {
    let own = Arc::clone(&rows.schema);
    let converts = united
        .fields()
        .iter()
        .zip(&sources)
        .any(|(field, source)| source.is_some_and(|index| needs_conversion(own.field(index), field)));
    let output = Arc::clone(&united);
    let columns_of = move |batch: &RecordBatch, rows_before: u64| {
        let mut columns = Vec::new();
        for (field, source) in output.fields().iter().zip(&sources) {
            let Some(index) = *source else {
                columns.push(new_null_array(field.data_type(), batch.num_rows()));
                continue;
            };
            let hint = "give the column one type at all sites with `types`";
            let converted = convert_values(batch.column(index), own.field(index), field);
            columns.push(
                converted.map_err(|error| error.at(field.name(), &field.type_name(), rows_before, hint))?,
            );
        }
        Ok(columns)
    };
    if converts {
        return rows.map_batches(united, columns_of);
    }
    // Picking columns is quick and cannot fail, so it needs neither a thread nor the rows' numbers.
    let schema = Arc::clone(&united);
    let batches = rows.batches.and_then(move |batch| {
        let columns = columns_of(&batch, 0);
        std::future::ready(columns.and_then(|columns| build_batch(&united, columns, batch.num_rows())))
    });
    Rows { schema, key: rows.key, batches: batches.boxed() }
}

/// Lists the names of all columns. One that the first table lacks follows the column before it in its own table.
fn united_names(schemas: &[SchemaRef]) -> Vec<&str> {
    let mut names: Vec<&str> = Vec::new();
    for schema in schemas {
        let mut sources = find_names(schema, &names);
        let mut next = 0;
        for (index, field) in schema.fields().iter().enumerate() {
            match sources.iter().position(|source| *source == Some(index)) {
                Some(known) => next = known + 1,
                None => {
                    names.insert(next, field.name());
                    sources.insert(next, Some(index));
                    next += 1;
                }
            }
        }
    }
    names
}

/// Finds the column of `schema` for each name. As in a load, case is ignored where that is not ambiguous.
fn find_names(schema: &Schema, names: &[&str]) -> Vec<Option<usize>> {
    let exact = |name: &&str| schema.fields().iter().position(|field| field.name() == name);
    let mut sources: Vec<Option<usize>> = names.iter().map(exact).collect();
    for (index, field) in schema.fields().iter().enumerate() {
        if sources.contains(&Some(index)) {
            continue;
        }
        let lower_case = field.name().to_lowercase();
        let mut alike = (0..names.len()).filter(|other| names[*other].to_lowercase() == lower_case);
        if let (Some(only), None) = (alike.next(), alike.next())
            && sources[only].is_none()
        {
            sources[only] = Some(index);
        }
    }
    sources
}

/// Returns a column for the values of all `versions`, which start with `first`. It promises only what holds for all.
fn common_field(first: &Field, versions: &[&Field]) -> Field {
    let tags = |field: &Field| field.clone().with_missing_before_image(false).metadata().clone();
    let has_first_form = |field: &&Field| {
        !needs_conversion(field, first)
            && field.meaning() == first.meaning()
            && field.layout() == first.layout()
    };
    if versions.iter().all(|field| has_first_form(field) && tags(field) == tags(first)) {
        return first.clone();
    }
    let mut facts = ColumnFacts {
        is_strictly_typed: versions.iter().all(|field| field.facts().is_strictly_typed),
        may_hold_special_values: versions.iter().any(|field| field.facts().may_hold_special_values),
        key_may_repeat: versions.iter().any(|field| field.facts().key_may_repeat),
        ..ColumnFacts::default()
    };
    if !versions.iter().all(has_first_form) {
        return converted_field(first, versions).with_facts(facts);
    }
    if versions.iter().all(|field| field.facts() == first.facts()) {
        // The new column has no declared type that could vouch for its values.
        facts = ColumnFacts { type_vouches_for_values: false, ..first.facts() };
    }
    Field::new(first.name(), first.data_type().clone(), true)
        .with_meaning(first.meaning().unwrap_or(SqlType::Text))
        .with_notation(first.notation().as_ref())
        .with_layout(first.layout().as_ref())
        .with_mixed(first.is_mixed())
        .with_facts(facts)
}

/// Returns a column for `versions` that differ in their types or notations.
fn converted_field(first: &Field, versions: &[&Field]) -> Field {
    let is_inferred = versions.iter().any(|field| !field.is_declared());
    let plain: Vec<Field> = versions
        .iter()
        .filter(|field| *field.data_type() != DataType::Null)
        .map(|field| mixed::plain_field(field))
        .collect();
    let Some(usual) = plain.first() else { return first.clone() };
    let types: Vec<SqlType> = plain.iter().filter_map(Tags::sql_type).collect();
    let has_text = plain.iter().any(|field| *field.data_type() == DataType::Utf8);
    let common = if types.len() == plain.len() { common_type(&types, is_inferred, has_text) } else { None };
    let Some(common) = common else {
        return Field::new(first.name(), usual.data_type().clone(), true)
            .with_meaning(usual.meaning().unwrap_or(SqlType::Text));
    };

    // A typed column would turn a file's `2.5` into `2.50`, or give its dates a time of day.
    let would_pad = is_inferred && types.iter().any(|own| *own != common) && !common.data_type().is_integer();
    let has_nanoseconds = |field: &&Field| {
        use DataType::{Time64, Timestamp};
        matches!(field.data_type(), Timestamp(TimeUnit::Nanosecond, _) | Time64(TimeUnit::Nanosecond))
    };
    let data_type = match plain.iter().find(has_nanoseconds) {
        _ if common != SqlType::Binary && (has_text || would_pad) => DataType::Utf8,
        Some(finest) if common != SqlType::Text => finest.data_type().clone(),
        _ => common.data_type(),
    };
    let notation =
        usual.notation().filter(|_| plain.iter().all(|field| field.notation() == usual.notation()));
    Field::new(first.name(), data_type, true).with_meaning(common).with_notation(notation.as_ref())
}

/// Returns the type that holds all of `types`. Types that were only inferred from text have at least text in common.
/// `has_text` says that some values travel as text, so that `true` cannot become a number on the way.
fn common_type(types: &[SqlType], is_inferred: bool, has_text: bool) -> Option<SqlType> {
    let (first, others) = types.split_first()?;
    let common = others.iter().try_fold(*first, |common, other| common.common_with(*other));
    let changes_words = types.contains(&SqlType::Boolean) && common != Some(SqlType::Boolean);
    match common {
        Some(_) if changes_words && (is_inferred || has_text) => Some(SqlType::Text),
        None if is_inferred && !types.contains(&SqlType::Binary) => Some(SqlType::Text),
        common => common,
    }
}

/// Converts the values of the column `own` for the column `united`. Text stays as it was written.
fn convert_values(values: &ArrayRef, own: &Field, united: &Field) -> Result<ArrayRef, ConversionError> {
    let mut values = if united.is_mixed() { Arc::clone(values) } else { mixed::plain_values(values, own) };
    if own.notation() != united.notation() && united.sql_type() != Some(SqlType::Text) {
        values = to_canonical_text(&values, own)?;
    }
    convert(&values, united.data_type())
}
