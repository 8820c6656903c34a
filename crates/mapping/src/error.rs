//! Faults into DataFusion and out again, with their class.

use datafusion::common::{DataFusionError, SchemaError};
use rowferry_types::{Fault, fault, hide_values, suggest};

pub(crate) fn wrap(fault: Fault) -> DataFusionError {
    DataFusionError::External(Box::new(fault))
}

/// An error before any row was read. It can quote only the job's own SQL.
pub(crate) fn planning(error: DataFusionError) -> Fault {
    match error.find_root() {
        DataFusionError::SchemaError(problem, _) => match problem.as_ref() {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let known =
                    valid_fields.iter().map(|column| column.name()).filter(|name| !name.starts_with('\0'));
                fault!(BadSql, "there is no column `{}`; {}", field.flat_name(), suggest(field.name(), known))
            }
            other => fault!(BadSql, "{other}; correct the SQL"),
        },
        other => {
            let message = other.message();
            // What follows the first line is a list of every signature that a function has.
            let cause: Vec<_> =
                message.lines().take_while(|line| !line.contains("Candidate functions")).collect();
            fault!(BadSql, "{}; correct the SQL", cause.join(" ").trim_end_matches(['.', ' ']))
        }
    }
}

/// An error over rows. The engine's message may quote one of their values.
pub(crate) fn running(error: DataFusionError) -> Fault {
    match error.find_root() {
        DataFusionError::External(inner) if let Some(fault) = inner.downcast_ref::<Fault>() => fault.clone(),
        DataFusionError::ResourcesExhausted(detail) => {
            tracing::debug!("{detail}");
            fault!(
                LimitExceeded,
                "the map needs more memory than its limit, even with spilling; raise --map-memory"
            )
        }
        DataFusionError::IoError(error) => Fault::io("spill to the data folder", error),
        other => {
            let cause: String = hide_values(&other.message())
                .split(' ')
                .map(|word| {
                    if word.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit()) {
                        "(value)"
                    } else {
                        word
                    }
                })
                .collect::<Vec<_>>()
                .join(" ");
            fault!(
                BadValue,
                "the SQL failed on a value: {cause}; guard it with `case` or `try_cast`, or cast to a wider type"
            )
        }
    }
}
