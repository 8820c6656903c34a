//! A target's column as a load sees it: the Arrow type to convert to, and the limits that the target would otherwise
//! enforce by quietly changing the value.
//!
//! A special value is one that its Arrow type cannot express, such as an infinite date. A mixed column holds SQLite
//! values of several storage classes. A layout is the structure of PostgreSQL's text for an array, a range, a record or
//! money.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field};
use rowferry_core::terms::{CORRECT_THE_VALUE, TYPES};
use rowferry_core::{Fault, Result};

use super::adapter::Adapter;
use super::limit::Limit;
use crate::column::{SqlType, Tags, describe};
use crate::conversion::{ConversionError, always_converts, convert, special};

/// What one column of a target takes. The target's connector fills this in.
#[derive(Clone, Debug)]
pub struct TargetType {
    /// The name of the column.
    pub name: String,
    /// The target's own name for the type, for messages.
    pub type_name: String,
    /// The type in which the connector wants the values.
    pub data_type: DataType,
    pub nullable: bool,
    pub limits: Vec<Limit>,
    /// Whether the column holds its input's [special values](crate::special), as one of the same engine does.
    pub takes_special_values: bool,
    /// Whether the column holds text as such, and not a number or a date that is sent as text.
    pub is_text: bool,
}

impl TargetType {
    /// Whether the column holds numbers, even if they are sent as text.
    pub fn is_number(&self) -> bool {
        let is_for_numbers =
            |limit: &Limit| matches!(limit, Limit::Numeric | Limit::NumberIn64Bits | Limit::Digits(..));
        self.data_type.is_numeric() || self.limits.iter().any(is_for_numbers)
    }

    /// Lists the ways in which a value of `input` may be refused, for a plan to show. If the source has declared the
    /// same type, only a NULL can be.
    pub fn risks(&self, input: &Field, is_declared_alike: bool) -> Vec<String> {
        let mut risks = Vec::new();
        if input.is_nullable() && !self.nullable {
            risks.push("the value is NULL".into());
        }
        if is_declared_alike {
            return risks;
        }
        if !always_converts(input.data_type(), &self.data_type) {
            risks.push(format!("the {} value does not fit {}", describe(input.data_type()), self.type_name));
        }
        for limit in &self.limits {
            let is_risk = match limit {
                Limit::NoNan | Limit::Finite => self.data_type.is_floating(),
                Limit::NoNull | Limit::StorageClasses => false,
                Limit::NoNulCharacter => input.data_type() == &DataType::Utf8,
                _ => true,
            };
            if is_risk {
                risks.push(limit.cause());
            }
        }
        risks
    }

    /// Chooses how the values of `input` are rewritten before they are converted for this column. Returns `None` if
    /// they need only the conversion.
    pub fn adapter(&self, input: &Field) -> Option<Adapter> {
        if input.is_mixed() && !self.limits.contains(&Limit::StorageClasses) {
            let is_binary = self.data_type == DataType::Binary;
            return Some(if is_binary { Adapter::MixedToBinary } else { Adapter::MixedToText });
        }
        let source = input.layout();
        for limit in &self.limits {
            if let Limit::Layout(target) = limit {
                if target.takes_unchanged(source.as_ref()) {
                    return None;
                }
                return Some(Adapter::ToLayout { target: target.clone(), source });
            }
        }
        let is_nested = matches!(self.data_type, DataType::List(_) | DataType::Struct(_));
        let to_nested = |source| Some(Adapter::ToNested { target: self.data_type.clone(), source });
        match source {
            Some(source) if source.is_collection() && is_nested => to_nested(Some(source)),
            Some(source) if source.is_collection() && self.limits.contains(&Limit::Json) => {
                Some(Adapter::ToJson(source))
            }
            Some(source) if source.is_money() && self.is_number() => Some(Adapter::MoneyToNumber),
            None if is_nested && input.meaning() == Some(SqlType::Json) => to_nested(None),
            _ => None,
        }
    }

    /// Converts values for this column, and checks that the column keeps them unchanged.
    fn fit(&self, values: &ArrayRef) -> Result<ArrayRef, ConversionError> {
        if !self.nullable
            && let Some(nulls) = values.logical_nulls()
            && let Some(row) = nulls.iter().position(|is_valid| !is_valid)
        {
            return Err(ConversionError::null(row));
        }
        if !self.takes_special_values {
            special::check(values)?;
        }
        let converted = convert(values, &self.data_type)?;
        for limit in &self.limits {
            limit.check(&converted)?;
        }
        Ok(converted)
    }

    /// Makes the user's fault for an error that [`Self::fit`] gave for `values`.
    fn explain(&self, error: ConversionError, values: &ArrayRef, rows_before: u64) -> Fault {
        // A map refuses a special value too, so it cannot be the advice for one.
        let is_special_value = special::check(values).is_err_and(|special| special == error);
        let hint = if is_special_value {
            format!("correct the value, or have the transfer send the column as text with {TYPES}")
        } else {
            CORRECT_THE_VALUE.to_string()
        };
        error.at(&self.name, &self.type_name, rows_before, &hint)
    }
}

/// Converts and checks each column of `batch` for the target's column at the same index. `rows_before` is the number
/// of rows in earlier batches, so that a fault can name its row.
pub fn fit_batch(targets: &[TargetType], batch: &RecordBatch, rows_before: u64) -> Result<Vec<ArrayRef>> {
    let mut columns = Vec::with_capacity(targets.len());
    for (target, values) in targets.iter().zip(batch.columns()) {
        columns.push(target.fit(values).map_err(|error| target.explain(error, values, rows_before))?);
    }
    Ok(columns)
}
