//! Converts a step's position and its counts of rows to and from their protocol messages.
//!
//! A *position* is how far an incremental transfer has read. Its `marks` name the attempt that stored the hashes of the
//! last rows read, `x` is the table that a script keeps between runs, and `evidence` proves that the source is still
//! the same. `journal`, the state of a reader of a database's log, is sent as JSON.

use rowferry_core::{Counts, Fault, Position, fault};

use crate::v1;

impl From<Position> for v1::Position {
    fn from(
        Position { value, marks, columns, tables, journal, x, overrides, stopped, evidence, last_batch }: Position,
    ) -> Self {
        Self {
            value,
            journal: journal.and_then(|bookmark| serde_json::to_string(&bookmark).ok()),
            x,
            overrides,
            stopped,
            evidence,
            last_batch,
            marks: marks.map(Into::into),
            columns,
            tables: tables.into_iter().map(|(name, position)| (name, position.into())).collect(),
        }
    }
}

impl TryFrom<v1::Position> for Position {
    type Error = Fault;

    fn try_from(
        v1::Position { value, marks, columns, tables, journal, x, overrides, stopped, evidence, last_batch }: v1::Position,
    ) -> Result<Self, Fault> {
        let journal = journal
            .map(|json| serde_json::from_str(&json))
            .transpose()
            .map_err(|_| fault!(Corrupt, "cannot read the journal's position"))?;
        let tables = tables
            .into_iter()
            .map(|(name, position)| Ok((name, position.try_into()?)))
            .collect::<Result<_, Fault>>()?;
        Ok(Self {
            value,
            marks: marks.map(TryInto::try_into).transpose()?,
            columns,
            tables,
            journal,
            x,
            overrides,
            stopped,
            evidence,
            last_batch,
        })
    }
}

/// Converts [`Counts`] both ways. The listed fields have the same names and types on both sides.
macro_rules! same_fields {
    ($($field:ident)+) => {
        impl From<Counts> for v1::Counts {
            fn from(counts: Counts) -> Self {
                Self { $($field: counts.$field),+ }
            }
        }

        impl From<v1::Counts> for Counts {
            fn from(counts: v1::Counts) -> Self {
                Self { $($field: counts.$field),+ }
            }
        }
    };
}

same_fields!(
    read written skipped rejected inserted updated deleted unchanged unmatched wire_bytes bytes expected
    delivered_bytes
);
