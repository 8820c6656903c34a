//! Works out the [`ColumnFacts`] of a PostgreSQL column from its declared type. They tell later steps how its values
//! compare, so that no other code has to know PostgreSQL's types.

use arrow::datatypes::Field;
use rowferry_data::literal::Layout;
use rowferry_data::{ColumnFacts, Folding, Tags, TextKind};

/// The name under which columns record that PostgreSQL declared their type.
pub(crate) const ENGINE: &str = "postgres";

/// In these types, two different texts can be equal values. The same is true of arrays, ranges and records.
const OPAQUE_TYPES: [&str; 16] = [
    "citext", "cidr", "macaddr", "macaddr8", "money", "bit", "xml", "tsvector", "tsquery", "point", "line",
    "lseg", "box", "path", "polygon", "circle",
];
/// The types that rowferry has too, by the first word of their names. If such a column arrives as text, for
/// example because the transfer's `types` option asks for that, then it is meant to be compared as text.
const ORDINARY_TYPES: [&str; 18] = [
    "text",
    "character",
    "name",
    "smallint",
    "integer",
    "bigint",
    "numeric",
    "real",
    "double",
    "boolean",
    "date",
    "time",
    "timestamp",
    "interval",
    "uuid",
    "json",
    "jsonb",
    "bytea",
];

/// Returns the facts for a field that has been tagged with its declared type and its layout, which is the structure of
/// an array, a range or a record. A nondeterministic collation is one that takes some different texts for equal.
pub(crate) fn column_facts(field: &Field, has_nondeterministic_collation: bool) -> ColumnFacts {
    let declared = field.declared(ENGINE).unwrap_or_default();
    let padded_to = char_width(declared);
    let folding = if has_nondeterministic_collation {
        Folding::UNKNOWN
    } else {
        Folding { case: declared.ends_with("citext"), ..Folding::default() }
    };
    ColumnFacts {
        key_may_repeat: false,
        is_strictly_typed: true,
        // A special value is one that the column's Arrow type cannot express, such as an infinite date.
        may_hold_special_values: true,
        is_fixed_width: padded_to.is_some(),
        padded_to,
        text_kind: if has_nondeterministic_collation { TextKind::Opaque } else { text_kind(field, declared) },
        folding,
        key_may_be_deferred: true,
        type_vouches_for_values: false,
    }
}

/// Returns the `n` of a `character(n)`.
fn char_width(declared: &str) -> Option<usize> {
    declared.strip_prefix("character(")?.strip_suffix(')')?.parse().ok()
}

/// Says how the column compares if it arrives as text. A type that is not known here is taken for an enum.
fn text_kind(field: &Field, declared: &str) -> TextKind {
    let without_schema = declared.rsplit('.').next().unwrap_or_default();
    let name = without_schema.split(['(', ' ']).next().unwrap_or_default();
    let has_parts = field.layout().is_some_and(|layout| !matches!(layout, Layout::Scalar(_)));
    let is_zoned_time = name == "time" && declared.ends_with(" with time zone");
    if declared.ends_with("[]") || has_parts || is_zoned_time || OPAQUE_TYPES.contains(&name) {
        TextKind::Opaque
    } else if name == "inet" {
        TextKind::IpAddress
    } else if char_width(declared).is_some() || name == "bpchar" {
        TextKind::Padded
    } else if ORDINARY_TYPES.contains(&name) {
        TextKind::Ordinary
    } else {
        TextKind::Label
    }
}
