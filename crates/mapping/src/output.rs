//! Turns a query's result into a work table, the stored rows of a step: it chooses the type in which each column is
//! stored, and converts to it.
//!
//! A column has up to three types. It is *computed* in the type that PostgreSQL's rules give it, its *native* type is
//! the one that DataFusion by itself would have given it, and it is *stored* in a type that a work table can have.
//!
//! A column is *passed on* if it is an input's column, unchanged. A field's *tags* are rowferry's metadata on it. A
//! *special value* is one that its Arrow type cannot express, such as an infinite date.
//!
//! The module `bind` gives a query's operations PostgreSQL's types and meaning.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Float64Type, Schema, SchemaRef};
use datafusion::logical_expr::LogicalPlan;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Result, ResultStream};
use rowferry_data::{
    ConversionError, RejectHandler, Rows, SqlType, Tags, check_distinct, convert, describe, plain_type,
    to_plain, to_text,
};

use crate::bind::cast_target::char_width;
use crate::bind::kernel_values::arrow_cast;
use crate::bind::types::{
    CHAR, Kind, UNKNOWN_SCALE, VARYING_PRECISION, WIDE_PRECISION, has_nanos, is_source_type,
};
use crate::lineage;
use crate::query::Query;

/// A double holds every whole number below this one, which is 2 to the 53rd.
const EXACT_DOUBLE_LIMIT: f64 = 9_007_199_254_740_992.0;

/// The columns of a query's result.
pub(crate) struct Output {
    columns: Vec<OutputColumn>,
}

#[derive(Clone)]
struct OutputColumn {
    computed: DataType,
    stored: Field,
    /// The `n` of a `char(n)`, which is computed without its padding and gets that back when it is stored.
    padded_to: Option<usize>,
    /// Whether this is an input's column, unchanged, with any special values that it has.
    is_passed_on: bool,
}

impl Output {
    /// Chooses the stored columns. `plan` must not be optimised yet, so that its columns can be traced to the inputs.
    pub(crate) fn new(
        query: &Query,
        plan: &LogicalPlan,
        computed_columns: &Schema,
        native_columns: Option<&Schema>,
    ) -> Result<Self> {
        let has_union = lineage::has_union(plan);
        let mut input_fields = query.inputs.iter().flat_map(|input| input.table.schema.fields());
        let inputs_have_nanos = input_fields.any(|field| has_nanos(field.data_type()));
        let native_columns = match native_columns {
            Some(native) if native.fields().len() == computed_columns.fields().len() => native,
            _ => computed_columns,
        };

        let mut columns = Vec::new();
        for (index, result) in computed_columns.fields().iter().enumerate() {
            let native = native_columns.field(index);
            let computed = result.data_type();
            let plain = if is_source_type(computed) { DataType::Utf8 } else { plain_type(computed) };
            // An input's field describes the result only as long as no union or the like has changed its type.
            let origin = lineage::origin(plan, index, &query.inputs)
                .filter(|origin| origin.meaning().is_some() || *origin.data_type() == plain);
            let stored = match origin {
                Some(origin) => passed_on_field(origin, &plain, has_union, query.is_row_wise()),
                None => computed_field(computed, plain, native.data_type(), inputs_have_nanos),
            };
            let padded_to = match origin {
                _ if *computed != CHAR => None,
                Some(origin) => origin.facts().padded_to,
                None => lineage::kernel_label(plan, index).and_then(char_width),
            };
            columns.push(OutputColumn {
                computed: computed.clone(),
                stored: stored.with_name(native.name()),
                padded_to,
                is_passed_on: origin.is_some(),
            });
        }
        let output = Self { columns };
        check_distinct(&output.schema())?;
        Ok(output)
    }

    /// Returns the columns as they are stored.
    pub(crate) fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.columns.iter().map(|column| column.stored.clone()).collect::<Vec<_>>()))
    }

    /// Converts computed batches to the stored types. A row that does not fit them goes to the reject handler.
    pub(crate) fn convert(&self, batches: ResultStream<RecordBatch>, reject_handler: RejectHandler) -> Rows {
        let columns = self.columns.clone();
        let results = Rows { schema: self.schema(), key: Vec::new(), batches };
        results.map_batches_with_rejects(self.schema(), reject_handler, move |batch, rows_before| {
            let convert_or_locate = |(values, column): (&ArrayRef, &OutputColumn)| {
                column.convert(values).map_err(|error| {
                    let type_name = describe(column.stored.data_type());
                    error.at(column.stored.name(), &type_name, rows_before, "cast or round it in the SQL")
                })
            };
            batch.columns().iter().zip(&columns).map(convert_or_locate).collect()
        })
    }

    /// Converts computed batches to the stored types, after looking at the first batch. A computed decimal that is too
    /// large there for its chosen type is stored as a `numeric` of any length. Types must be known before the first row
    /// is stored, so such a value in a later batch is an error.
    pub(crate) async fn widen_and_convert(
        mut self,
        mut batches: ResultStream<RecordBatch>,
        reject_handler: RejectHandler,
    ) -> Result<Rows> {
        let may_overflow = self.columns.iter().any(OutputColumn::may_overflow);
        let first = if may_overflow { batches.try_next().await? } else { None };
        if let Some(first) = &first {
            for (column, values) in self.columns.iter_mut().zip(first.columns()) {
                // An integer is not widened: its overflow is an error.
                let can_widen = column.may_overflow() && !column.stored.data_type().is_integer();
                if can_widen && column.convert(values).is_err() {
                    column.stored = unlimited_numeric_field().with_name(column.stored.name());
                }
            }
        }
        Ok(self.convert(stream::iter(first.map(Ok)).chain(batches).boxed(), reject_handler))
    }
}

/// Returns the field of a result that is an input's column, without the tags that may no longer be true.
fn passed_on_field(origin: &Field, plain: &DataType, has_union: bool, is_row_wise: bool) -> Field {
    // The parts of a union may come from different source columns.
    let source_column = if has_union { None } else { origin.origin() };
    // A notation says how text is written, so it is dropped once the text has been converted.
    let notation = if *plain == DataType::Utf8 { origin.notation() } else { None };
    // An outer join or a rollup can put NULL into any column.
    let is_nullable = origin.is_nullable() || !is_row_wise;
    origin.clone().with_origin(source_column).with_notation(notation.as_ref()).with_nullable(is_nullable)
}

/// Returns a nameless field for a `numeric` of any length, which a work table holds as text.
fn unlimited_numeric_field() -> Field {
    Field::new("", DataType::Utf8, true).with_meaning(SqlType::Numeric)
}

/// Returns the nameless field in which a computed column is stored. `plain` is the work table's type that is
/// nearest to `computed`.
///
/// PostgreSQL computes some things as `numeric` that are more useful as integers or doubles, such as a year. The
/// native type tells which those are.
fn computed_field(computed: &DataType, plain: DataType, native: &DataType, inputs_have_nanos: bool) -> Field {
    let data_type = match (computed, Kind::from_type(native)) {
        (DataType::Duration(_) | DataType::Interval(_), _) => {
            return Field::new("", plain, true).with_meaning(SqlType::Interval);
        }
        (DataType::Decimal256(VARYING_PRECISION, UNKNOWN_SCALE..), _) => return unlimited_numeric_field(),
        (DataType::Decimal128(_, 0) | DataType::Decimal256(_, 0), _) if native.is_signed_integer() => {
            native.clone().max(DataType::Int32)
        }
        (DataType::Decimal128(..=19, 0), Kind::Real | Kind::Double) => DataType::Int64,
        (DataType::Int16 | DataType::Int32, _) if native.is_signed_integer() => native.clone().max(plain),
        (DataType::Decimal128(..) | DataType::Decimal256(..), Kind::Double) => DataType::Float64,
        (DataType::Decimal256(WIDE_PRECISION.., scale @ ..UNKNOWN_SCALE), _) => {
            DataType::Decimal128(38, *scale)
        }
        // Only `date_trunc` of a date has a zone in PostgreSQL and none in DataFusion. Its zone is UTC.
        (DataType::Timestamp(unit, Some(_)), Kind::Timestamp) if !has_nanos(computed) => {
            DataType::Timestamp(*unit, None)
        }
        // No input has nanoseconds, so they are only DataFusion's default here.
        _ if has_nanos(&plain) && !inputs_have_nanos => {
            SqlType::holding(&plain).map_or(plain, SqlType::data_type)
        }
        _ => plain,
    };
    Field::new("", data_type, true)
}

impl OutputColumn {
    /// Whether this is a computed decimal that is stored in another type, which may be too small for it.
    fn may_overflow(&self) -> bool {
        !self.is_passed_on && self.computed.is_decimal() && self.computed != *self.stored.data_type()
    }

    /// Converts computed values to the stored type.
    fn convert(&self, values: &ArrayRef) -> Result<ArrayRef, ConversionError> {
        let to = self.stored.data_type();
        // The conversions below would refuse the special values that an unchanged column may have.
        if self.is_passed_on
            && values.data_type() == to
            && self.padded_to.is_none()
            && self.stored.facts().may_hold_special_values
        {
            return Ok(Arc::clone(values));
        }
        // A cluster may answer in another layout.
        let values = &cast_in_range(values, &self.computed)?;
        match (&self.computed, to) {
            (&CHAR, _) if let Some(width) = self.padded_to => {
                let pad =
                    |text: &str| format!("{text}{}", " ".repeat(width.saturating_sub(text.chars().count())));
                Ok(map_texts(cast_in_range(values, to)?.as_string(), pad))
            }
            (computed, _) if is_source_type(computed) => cast_in_range(values, to),
            (DataType::Timestamp(_, Some(_)), DataType::Timestamp(_, None)) => cast_in_range(values, to),
            (DataType::Decimal256(VARYING_PRECISION, 1..), DataType::Utf8) => {
                let trim_zeros = |text: &str| text.trim_end_matches('0').trim_end_matches('.').to_owned();
                Ok(map_texts(&to_text(values)?, trim_zeros))
            }
            (computed, DataType::Float64) if computed.is_decimal() => decimals_to_doubles(values),
            (computed, _) if computed.is_decimal() && to.is_integer() => convert(values, to)
                .map_err(|error| ConversionError::new(error.row, "the result needs a wider type")),
            // The scale is the same, so the fast cast changes no value.
            (DataType::Decimal256(..), DataType::Decimal128(..)) => cast_in_range(values, to),
            _ => convert(&to_plain(values)?, to),
        }
    }
}

/// Applies Arrow's cast. Its error does not say which row is out of range, so the rows are then tried one by one.
fn cast_in_range(values: &ArrayRef, to: &DataType) -> Result<ArrayRef, ConversionError> {
    arrow_cast(values, to).map_err(|_| {
        let row = (0..values.len()).find(|row| arrow_cast(&values.slice(*row, 1), to).is_err());
        ConversionError::new(row.unwrap_or(0), "the value is out of range")
    })
}

fn map_texts(texts: &StringArray, change: impl Fn(&str) -> String) -> ArrayRef {
    Arc::new(texts.iter().map(|text| text.map(&change)).collect::<StringArray>())
}

/// Converts by way of text, which rounds only once. It refuses a number that would lose digits before the point.
fn decimals_to_doubles(decimals: &ArrayRef) -> Result<ArrayRef, ConversionError> {
    let texts: ArrayRef = Arc::new(to_text(decimals)?);
    let doubles = cast_in_range(&texts, &DataType::Float64)?;
    let is_too_large = |value: Option<f64>| value.is_some_and(|value| value.abs() >= EXACT_DOUBLE_LIMIT);
    match doubles.as_primitive::<Float64Type>().iter().position(is_too_large) {
        Some(row) => {
            Err(ConversionError::new(row, "the number has more digits than a floating-point type keeps"))
        }
        None => Ok(doubles),
    }
}
