//! Columns whose values are of several types.
