//! Collations can take different texts for equal. A key must match rows as it does at its source.

use arrow::datatypes::Field;
use rowferry_types::{Engine, Tags};

/// The differences between two texts that a source's column ignores. By default it ignores none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Folding {
    pub case: bool,
    pub accents: bool,
    pub trailing_spaces: bool,
}

/// An SQL expression around a value. Two keys are the same only if this expression is equal for both.
#[derive(Clone, Debug)]
pub struct Spelling {
    before: String,
    after: String,
}

impl Folding {
    pub fn of(field: &Field) -> Self {
        let mysql = field.declared(Engine::Mysql).and_then(|declared| declared.rsplit_once(" collate "));
        if let Some((_, collation)) = mysql {
            let case = collation.ends_with("_ci");
            return Self {
                case,
                accents: collation.contains("_ai_") || case && !collation.contains("_as_"),
                trailing_spaces: !collation.contains("_nopad_") && !collation.contains("_0900_"),
            };
        }
        let is_citext = field.declared(Engine::Postgres).is_some_and(|name| name.ends_with("citext"));
        match field.loose_collation() {
            None => Self { case: is_citext, ..Self::default() },
            Some("NOCASE") => Self { case: true, ..Self::default() },
            Some("RTRIM") => Self { trailing_spaces: true, ..Self::default() },
            // The name of any other does not say what it ignores, so the target's own equality decides.
            Some(_) => Self { case: true, accents: true, trailing_spaces: false },
        }
    }
}

impl Spelling {
    pub(crate) fn new(before: &str, after: &str) -> Self {
        Self { before: before.into(), after: after.into() }
    }

    /// Removes the case and the trailing spaces that `folding` ignores, before this spelling applies.
    pub(crate) fn after_folding(mut self, folding: Folding) -> Self {
        for (applies, function) in [(folding.case, "lower("), (folding.trailing_spaces, "rtrim(")] {
            if applies {
                self.before.push_str(function);
                self.after.insert(0, ')');
            }
        }
        self
    }

    pub fn of(&self, value: &str) -> String {
        format!("{}{value}{}", self.before, self.after)
    }
}
