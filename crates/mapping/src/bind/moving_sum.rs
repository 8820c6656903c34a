//! The sum of floats over a window whose start moves.
//!
//! DataFusion subtracts each value that leaves the window. After a large value that loses the small ones, and after
//! a NaN or an infinity every later sum is NaN. Here each window is summed anew, as in PostgreSQL.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf};

use crate::error::{out_of_range, wrap};

pub(crate) const NAME: &str = "a moving sum of floats";

pub(crate) fn function() -> Arc<AggregateUDF> {
    // Two calls are the same to DataFusion only if they share their function.
    static FUNCTION: std::sync::LazyLock<Arc<AggregateUDF>> = std::sync::LazyLock::new(|| {
        Arc::new(create_udaf(
            NAME,
            vec![DataType::Float64],
            Arc::new(DataType::Float64),
            Volatility::Immutable,
            Arc::new(|_| Ok(Box::new(Window::default()))),
            Arc::new(Vec::new()),
        ))
    });
    Arc::clone(&FUNCTION)
}

/// The values in the window, without NULLs.
#[derive(Debug, Default)]
struct Window(VecDeque<f64>);

impl Accumulator for Window {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.extend(values[0].as_primitive::<Float64Type>().iter().flatten());
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let count = values[0].len() - values[0].null_count();
        self.0.drain(..count.min(self.0.len()));
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let sum = self.0.iter().copied().reduce(|sum, value| sum + value);
        if sum.is_some_and(|sum| !sum.is_finite()) && self.0.iter().all(|value| value.is_finite()) {
            return Err(wrap(out_of_range()));
        }
        Ok(ScalarValue::Float64(sum.map(|sum| if sum.is_nan() { f64::NAN } else { sum })))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.0.capacity() * size_of::<f64>()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window has no partial results")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window has no partial results")
    }
}
