//! Kernels: the functions that rowferry computes itself, because DataFusion's would give another answer than
//! PostgreSQL.
//!
//! A cluster is a remote, unchanged DataFusion, and has no kernels. So a kernel may carry *portable* SQL, which
//! computes the same with DataFusion's own functions. A query that needs a kernel without such SQL is refused on a
//! cluster.
//!
//! A *map* is a job's step that computes a table from other tables with SQL.

use std::fmt;
use std::hash::{Hash, Hasher};

use arrow::array::{Array, ArrayRef};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use rowferry_core::{Fault, Result, fault};

use super::kernel_values::{KernelRow, KernelValue};
use crate::error::to_datafusion_error;

/// The most text that a kernel makes for one batch. That text does not count against the map's memory limit, which
/// covers only sorts, groups and joins.
pub(crate) const MAX_TEXT_BYTES: usize = 512 << 20;

/// Returns the fault for exceeding [`MAX_TEXT_BYTES`].
pub(crate) fn too_much_text() -> Fault {
    fault!(LimitExceeded, "a function makes more than 512 MiB of text for one batch of rows")
        .with_hint("give it shorter lengths")
}

/// Computes a column of results from the columns of the arguments.
type KernelBody = dyn Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync;

/// A scalar function for DataFusion's plans. The optimiser cannot look into it, so it never rewrites it into
/// something inexact.
pub(crate) struct Kernel {
    /// The construct as the user knows it, for messages. DataFusion takes kernels with the same label and result
    /// type for the same function, so they must compute the same.
    pub label: String,
    /// SQL with which an unchanged DataFusion gives the same value or fails. `$1` is the first argument.
    pub portable_sql: Option<String>,
    /// The label and the result type, by which kernels are compared.
    name: String,
    pub result_type: DataType,
    body: Box<KernelBody>,
    signature: Signature,
}

impl Kernel {
    /// Makes a kernel that works on whole columns, which all have one length.
    pub(crate) fn per_column(
        label: impl Into<String>,
        result_type: DataType,
        body: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let label = label.into();
        Self {
            name: format!("{label} as {result_type}"),
            label,
            portable_sql: None,
            result_type,
            body: Box::new(body),
            signature: Signature::variadic_any(Volatility::Immutable),
        }
    }

    /// Makes a kernel that works row by row. It gives NULL where any argument is NULL, without calling `body`.
    pub(crate) fn per_row<T: KernelValue>(
        label: impl Into<String>,
        result_type: DataType,
        body: impl Fn(KernelRow<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self::per_row_nullable(label, result_type, move |row| body(row).map(Some))
    }

    /// Makes a kernel like [`Self::per_row`], whose `body` may give NULL for other rows too.
    pub(crate) fn per_row_nullable<T: KernelValue>(
        label: impl Into<String>,
        result_type: DataType,
        body: impl Fn(KernelRow<'_>) -> Result<Option<T>> + Send + Sync + 'static,
    ) -> Self {
        let data_type = result_type.clone();
        Self::per_column(label, result_type, move |columns| {
            T::into_column(compute_each_row(columns, &body)?, &data_type)
        })
    }

    /// Lets a cluster compute the kernel with this SQL, in which `$1` is the first argument.
    pub(crate) fn with_portable_sql(self, sql: impl Into<String>) -> Self {
        Self { portable_sql: Some(sql.into()), ..self }
    }

    pub(crate) fn compute(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        (self.body)(columns)
    }

    /// Returns the kernel that an expression calls, with its arguments, or `None` for any other expression.
    pub(crate) fn called_by(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let function: &dyn std::any::Any = call.func.inner().as_ref();
        Some((function.downcast_ref()?, &call.args))
    }
}

/// Calls `body` for each row without a NULL, and stops once the results take too much memory.
fn compute_each_row<T: KernelValue>(
    columns: &[ArrayRef],
    body: &dyn Fn(KernelRow<'_>) -> Result<Option<T>>,
) -> Result<Vec<Option<T>>> {
    let mut nulls = None;
    for column in columns {
        nulls = NullBuffer::union(nulls.as_ref(), column.logical_nulls().as_ref());
    }
    let length = columns.first().map_or(0, Array::len);
    let mut values = Vec::with_capacity(length);
    let mut bytes = 0;
    for index in 0..length {
        let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(index));
        let value = if is_null { None } else { body(KernelRow { columns, index })? };
        bytes += value.as_ref().map_or(0, KernelValue::heap_bytes);
        if bytes > MAX_TEXT_BYTES {
            return Err(too_much_text());
        }
        values.push(value);
    }
    Ok(values)
}

/// Writes portable SQL that gives `value`, and fails in any row where `condition` is false.
pub(crate) fn guarded_sql(value: &str, condition: &str) -> String {
    // DataFusion has no function that raises an error, but 999 does not fit into eight bits.
    format!(
        "CASE WHEN abs(arrow_cast(arrow_cast(NOT ({condition}), 'Int32') * 999, 'Int8')) = 0 THEN {value} END"
    )
}

/// Writes portable SQL that tests whether a float is neither infinite nor NaN.
pub(crate) fn is_finite_sql(sql: &str) -> String {
    format!("abs({sql}) < arrow_cast('Infinity', 'Float64')")
}

/// Writes portable SQL that tests whether a date or a timestamp lies in the years where DataFusion and PostgreSQL
/// agree.
pub(crate) fn is_ordinary_year_sql(sql: &str) -> String {
    format!("{} BETWEEN 1 AND 9999", year_sql(sql))
}

/// Writes portable SQL for the year of a date or a timestamp, so that it can be compared with any constant.
pub(crate) fn year_sql(sql: &str) -> String {
    // Ballista's optimiser would compare the timestamp itself with the start of that year, which is NULL if nanoseconds
    // do not reach it. It does not see through a cast to a double.
    format!("arrow_cast(date_part('year', {sql}), 'Float64')")
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.result_type.clone())
    }

    /// Computes the kernel for one batch. If all arguments are scalars, so is the result.
    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let result =
            self.compute(&ColumnarValue::values_to_arrays(&call.args)?).map_err(to_datafusion_error)?;
        if call.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
            return Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?));
        }
        Ok(ColumnarValue::Array(result))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
