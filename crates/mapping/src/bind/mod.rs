//! Gives each expression the type and the value that it has in PostgreSQL, or refuses it. This is called *binding*.
//!
//! [`crate::syntax`] has turned every operator, cast and function into a call of one marker function. DataFusion
//! plans the query, and hands each such call to the [`binder::Binder`] with its operands already planned. So DataFusion
//! never gets to coerce an operand by its own rules.
//!
//! - A [`typed::Typed`] is an expression with its type. Binding an operation makes one from those of its operands.
//! - A [`kernel::Kernel`] is a function that rowferry computes itself, because DataFusion's gives another answer.
//! - *Portable* SQL computes the same as a kernel with DataFusion's own functions, for a cluster that has no kernels.
//! - A *native* function is one of DataFusion's own.

pub(crate) mod aggregate_call;
mod aggregates;
mod arithmetic;
pub(crate) mod binder;
pub(crate) mod cast_target;
mod casts;
mod choices;
mod coercion;
mod comparison;
pub(crate) mod functions;
mod intervals;
pub(crate) mod kernel;
pub(crate) mod kernel_values;
mod letter_case;
mod lists;
mod math;
pub(crate) mod moving_sum;
pub(crate) mod native;
pub(crate) mod operation;
mod parse;
mod patterns;
mod plan_checks;
mod print;
mod range_frames;
mod regex;
mod relations;
mod statistics;
mod sums;
mod text;
mod time_arithmetic;
mod time_fields;
mod times;
pub(crate) mod typed;
pub(crate) mod types;
mod zones;
