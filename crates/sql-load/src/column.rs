//! A column of a load's target, as a connector describes it.

use arrow::datatypes::Field;
use rowferry_data::Tags;
use rowferry_data::literal::Layout;

/// A column of a table that exists, or that a load is about to create.
#[derive(Clone, Debug, Default)]
pub struct TargetColumn {
    pub name: String,
    /// For a column that rowferry adds to a temporary table, the user's column whose values it holds.
    pub copy_of: Option<String>,
    pub nullable: bool,
    /// The database fills it in when a statement leaves it out.
    pub has_default: bool,
    /// The database computes it, and takes no value for it.
    pub computed: bool,
    pub in_primary_key: bool,
    /// The database puts a value of its own in place of a NULL, such as the present time or the next number.
    pub replaces_null: bool,
    /// The database sets it to the present time in every UPDATE that does not assign it.
    pub changes_on_update: bool,
    /// The type as the database prints it.
    pub type_name: String,
    /// The engine's name for the type, underneath any domain.
    pub base_type: String,
    /// The size or precision of `base_type`, in the engine's own encoding.
    pub modifier: i32,
    /// How the database prints `base_type`, if the column has a domain over it.
    pub underlying: Option<String>,
    /// The collation as SQL writes it, if it decides which values are equal.
    pub collation: Option<String>,
    /// The structure of the text of an array, a range, a record or an amount of money.
    pub layout: Option<Layout>,
    /// The column is text with a check that it holds JSON, as MariaDB's JSON is.
    pub is_checked_json: bool,
    /// For a column of a file, the field in which the file holds it.
    pub stored: Option<Field>,
}

impl TargetColumn {
    /// Returns the name by which the user knows the column, for a fault about one of its values.
    pub fn shown_name(&self) -> &str {
        self.copy_of.as_deref().unwrap_or(&self.name)
    }

    /// Returns false for a type that users define, such as an enum or a domain, whose name says little about its
    /// values.
    pub fn is_built_in(&self) -> bool {
        self.underlying.is_none() && !matches!(self.base_type.as_str(), "" | "enum")
    }

    /// Describes a new column for `field`, with the engine's type `type_name`.
    pub fn new(field: &Field, type_name: String) -> Self {
        Self {
            name: field.name().clone(),
            nullable: field.is_nullable(),
            has_default: field.default_text().is_some(),
            type_name,
            ..Self::default()
        }
    }

    /// Returns the COLLATE clause with a space before it, or else an empty text.
    pub fn collate(&self) -> String {
        self.collation.as_ref().map(|collation| format!(" COLLATE {collation}")).unwrap_or_default()
    }
}
