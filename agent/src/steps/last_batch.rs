//! What a cursor or a journal notes in its position about the batch that it has just read. The next run tells from it
//! whether its own batch has the same columns, and a watch whether the source has changed.
//!
//! A *position* is how far a transfer has read, and a *watch* is an attempt that waits until there is something new.

use std::collections::BTreeMap;

use arrow::datatypes::SchemaRef;
use rowferry_core::{Position, Result, fingerprint};
use rowferry_data::changes::Span;
use rowferry_proto::v1::{BatchKind, Purpose};
use rowferry_worktable::{Contents, Gaps, Manifest, Part};

use super::context::Attempt;

/// The keys in [`Position::last_batch`] for the hash of the source's columns, and for that of the work table's.
const SOURCE_COLUMNS: &str = "source_columns";
const SENT_COLUMNS: &str = "sent_columns";
/// The key for the lease of the attempt that read the batch. It is there only if the agent remembers more of that.
const LEASE: &str = "lease";

/// A table's name if the step has several, and its columns as the source gave them.
pub(super) type SourceColumns = (Option<String>, SchemaRef);

/// Hashes the names, the columns and the keys of these tables, in whatever order they are.
pub(super) fn hash_columns(parts: &[Part]) -> String {
    let hash_part = |part: &Part| {
        let names = part.name.iter().chain(&part.key).map(String::as_bytes);
        fingerprint(names.chain([&part.schema[..]]))
    };
    format!("{:032x}", parts.iter().map(hash_part).fold(0, u128::wrapping_add))
}

fn hash_source_columns(tables: &[SourceColumns]) -> Result<String> {
    let mut parts = Vec::new();
    for (name, schema) in tables {
        parts.push(Part::new(name.clone(), schema, Vec::new())?);
    }
    Ok(hash_columns(&parts))
}

/// Says what kind of batch a work table holds, as far as its manifest shows that.
pub(super) fn kind_of(attempt: &Attempt, manifest: &Manifest) -> BatchKind {
    let position = attempt.assignment.position.as_ref();
    let last_columns = position.and_then(|position| position.last_batch.get(SENT_COLUMNS));
    let only_adds = |part: &Part| {
        part.gaps == Gaps::default() && part.provenance.agents.values().all(|span| *span == Span::default())
    };
    let is_plain = attempt.purpose() == Purpose::Run
        && manifest.contents != Contents::Full
        && last_columns == Some(&hash_columns(&manifest.parts))
        && manifest.parts.iter().all(only_adds);
    if !is_plain {
        BatchKind::Unspecified
    } else if manifest.rows() == 0 {
        BatchKind::Empty
    } else {
        BatchKind::Plain
    }
}

/// Makes the notes for the position after a batch. `is_remembered` says that the agent keeps its repeated rows in mind.
pub(super) fn describe(
    attempt: &Attempt,
    source_columns: &[SourceColumns],
    sent_columns: &str,
    is_remembered: bool,
) -> Result<BTreeMap<String, String>> {
    let mut notes = BTreeMap::from([
        (SOURCE_COLUMNS.into(), hash_source_columns(source_columns)?),
        (SENT_COLUMNS.into(), sent_columns.into()),
    ]);
    if is_remembered {
        notes.insert(LEASE.into(), attempt.lease.to_string());
    }
    Ok(notes)
}

/// Whether a run has described its batch in this position. None has after a reset, or if an older agent has taken it.
pub(super) fn is_described(position: &Position) -> bool {
    position.last_batch.contains_key(SOURCE_COLUMNS)
}

/// Whether the source had just these tables and columns when the position was taken.
pub(super) fn had_columns(position: &Position, tables: &[SourceColumns]) -> Result<bool> {
    Ok(position.last_batch.get(SOURCE_COLUMNS) == Some(&hash_source_columns(tables)?))
}

/// The lease under which the agent has remembered the repeated rows of the position's batch, if it had any.
pub(super) fn remembered_lease(position: &Position) -> Option<&String> {
    position.last_batch.get(LEASE)
}
