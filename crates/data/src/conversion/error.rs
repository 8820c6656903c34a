//! The error of a conversion. It knows only a row of one array, and becomes a [`Fault`] once a caller adds the column
//! and the rows that came before.

use arrow::datatypes::DataType;
use rowferry_core::{Fault, Violation, fault};

use crate::column::describe;

/// The cause for a list or a record that has a NULL in a part whose type is not nullable.
pub(super) const NESTED_NULL: &str = "the value holds a NULL where the column's type takes none";

/// The first row of a column that would not arrive unchanged.
#[derive(Debug, PartialEq, Eq)]
pub struct ConversionError {
    /// The index of the row within the array, from 0.
    pub row: usize,
    /// What is wrong with the value. It never quotes the value.
    pub cause: String,
    /// The rule of the target that the value breaks, if a load has advice for that.
    pub violation: Option<Violation>,
    /// A fix that suits this cause better than the caller's general advice.
    pub hint: Option<&'static str>,
}

impl ConversionError {
    pub fn new(row: usize, cause: impl Into<String>) -> Self {
        Self { row, cause: cause.into(), violation: None, hint: None }
    }

    /// The error for a NULL in a column that cannot hold one.
    pub fn null(row: usize) -> Self {
        let cause = "the value is NULL, which a key or a NOT NULL column cannot be".into();
        Self { row, cause, violation: Some(Violation::NotNull), hint: None }
    }

    /// The error for two types between which no value can be converted.
    pub(super) fn between_types(from: &DataType, to: &DataType) -> Self {
        Self::new(0, format!("{} cannot become {}", describe(from), describe(to)))
    }

    /// Makes the fault that users see, for which `on_error` can keep the row aside. Users count rows from 1 and across
    /// all batches, so `rows_before` is the number of rows before this array.
    pub fn at(self, column: &str, type_name: &str, rows_before: u64, hint: &str) -> Fault {
        let row = rows_before + self.row as u64 + 1;
        let fault = fault!(BadValue, "column `{column}` ({type_name}), row {row}: {}", self.cause)
            .with_hint(self.hint.unwrap_or(hint))
            .blaming_row(Some(column), self.cause);
        Fault { violation: self.violation, ..fault }
    }
}
