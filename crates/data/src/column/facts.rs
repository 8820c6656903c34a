//! What a source knows about a column beyond its type.
//!
//! Only a connector understands its engine's declared types. It says here what they mean, so that no other code has to
//! ask which engine a column came from. The names of the fields are stored with a step's output, so they must not
//! change.

use serde::{Deserialize, Serialize};

/// The facts of one column. The default describes a column of a file, or a computed one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnFacts {
    /// A database has declared the type and enforces it. Otherwise the type was inferred from the values.
    #[serde(skip_serializing_if = "is_default")]
    pub is_strictly_typed: bool,
    /// The column may hold [special values](crate::special), such as an infinite date.
    #[serde(skip_serializing_if = "is_default")]
    pub may_hold_special_values: bool,
    /// The type is a `char(n)`, in which trailing spaces are no part of a value. This describes what a target
    /// column keeps, whether or not the engine pads the values that it returns.
    #[serde(skip_serializing_if = "is_default")]
    pub is_fixed_width: bool,
    /// The source returns the values filled with spaces up to this many characters, as PostgreSQL does for `char(n)`.
    #[serde(skip_serializing_if = "is_default")]
    pub padded_to: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub text_kind: TextKind,
    #[serde(skip_serializing_if = "is_default")]
    pub folding: Folding,
    /// The source can defer its primary key, so two rows may share a key in the middle of a transaction.
    #[serde(skip_serializing_if = "is_default")]
    pub key_may_be_deferred: bool,
    /// The column may be a part of the key, but two rows that the source tells apart may have equal values in it, as
    /// after a script has changed them.
    #[serde(skip_serializing_if = "is_default")]
    pub key_may_repeat: bool,
    /// The values are known to be valid for the declared type, since they come unchanged from a column of that type.
    /// A target of the same engine and type takes them unchecked. So whatever changes them must
    /// [erase the declared type](crate::Tags::without_declared_type).
    #[serde(skip_serializing_if = "is_default")]
    pub type_vouches_for_values: bool,
}

/// What a column's text stands for, where the source has a type that Arrow lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextKind {
    #[default]
    Ordinary,
    /// Trailing spaces do not count when two values are compared. This is only about comparing: the width to which
    /// values are filled is in `padded_to`.
    Padded,
    /// Equal texts are equal values, but their order is not that of the texts. An enum is like this.
    Label,
    /// Different texts can be equal values, as in an array or a range.
    Opaque,
    /// The text is an IP address, which leaves out the netmask of a single host. It counts as opaque too.
    IpAddress,
}

/// The differences between two texts that a column's collation ignores. By default it ignores none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Folding {
    pub case: bool,
    pub accents: bool,
    pub trailing_spaces: bool,
}

impl Folding {
    /// This stands for a collation that treats some different texts as equal, and whose name does not say which. The
    /// target's own equality then decides.
    pub const UNKNOWN: Self = Self { case: true, accents: true, trailing_spaces: false };
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
