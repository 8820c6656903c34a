//! Many tables in one step: the patterns that choose them, and the names that they get in a target.

use globset::{GlobBuilder, GlobMatcher};
use rowferry_core::{Result, fault};

use crate::{Destination, TableName};

/// In the name of a target, this stands for the name of each source table.
pub(crate) const TABLE: &str = "{table}";
const SCHEMA: &str = "{schema}";

/// A glob over `schema.name`, or over the names in the default schema. `*` does not cross the dot.
#[derive(Clone, Debug)]
pub struct TablePattern(GlobMatcher);

impl TablePattern {
    pub fn new(text: &str) -> Result<Self> {
        let glob = GlobBuilder::new(&text.replacen('.', "/", 1)).literal_separator(true).build();
        match glob {
            Ok(_) if text.is_empty() => {
                Err(fault!(BadJob, "a pattern is empty").with_hint("put one that starts with `!` in quotes"))
            }
            Ok(glob) => Ok(Self(glob.compile_matcher())),
            Err(error) => {
                Err(fault!(BadJob, "`{text}` is not a pattern ({})", error.kind()).with_hint("correct it"))
            }
        }
    }

    /// Tests a table. A pattern without a dot matches only if the table is `in_default_schema`.
    pub fn matches(&self, table: &TableName, in_default_schema: bool) -> bool {
        // The glob has a slash for the dot, so a slash within a name is replaced. A table without a schema counts as
        // being in `main`, as SQLite calls its schema.
        let schema = table.schema.as_deref().unwrap_or("main").replace('/', "\0");
        let name = table.name.replace('/', "\0");
        self.0.is_match(format!("{schema}/{name}")) || in_default_schema && self.0.is_match(&name)
    }
}

/// Refuses a `tables` key with a malformed pattern, or with nothing but exclusions.
pub(crate) fn check_patterns(patterns: &[String]) -> Result<()> {
    for text in patterns {
        TablePattern::new(text.trim_start_matches('!'))?;
    }
    if patterns.iter().all(|text| text.starts_with('!')) {
        return Err(
            fault!(BadJob, "`tables` needs a pattern that takes some in").with_hint("add one, such as \"*\"")
        );
    }
    Ok(())
}

/// Returns whether `patterns` would choose the table, if it were there.
pub fn patterns_match(patterns: &[String], table: &TableName) -> bool {
    // `true` assumes that the table is in the default schema, so that a pattern without a dot can match.
    let matches = |text: &str| TablePattern::new(text).is_ok_and(|pattern| pattern.matches(table, true));
    patterns.iter().any(|text| matches(text))
        && !patterns.iter().filter_map(|text| text.strip_prefix('!')).any(matches)
}

impl Destination {
    pub fn name(&self) -> &str {
        let (Self::Table(name) | Self::File(name)) = self;
        name
    }

    /// Returns whether source tables of one name in different schemas get different targets.
    pub fn has_source_schema(&self) -> bool {
        self.name().contains(SCHEMA)
    }

    /// Returns the target for one source table, with `{table}` and `{schema}` filled in. A source without a schema
    /// gives `main`. Whatever the source's name holds, it stays one name, and cannot lead to another schema or folder.
    pub fn of(&self, source: &TableName) -> Result<Self> {
        let schema = source.schema.as_deref().unwrap_or("main");
        let fill = |text: &str| {
            text.split(TABLE)
                .map(|piece| piece.replace(SCHEMA, schema))
                .collect::<Vec<_>>()
                .join(&source.name)
        };
        match self {
            Self::Table(template) => {
                let TableName { schema, name } = template.parse()?;
                Ok(Self::Table(
                    TableName { schema: schema.as_deref().map(fill), name: fill(&name) }.written(),
                ))
            }
            Self::File(template) => {
                let is_unsafe = |name: &str| name.starts_with('.') || name.contains(['/', '\\']);
                if is_unsafe(&source.name) || template.contains(SCHEMA) && is_unsafe(schema) {
                    return Err(fault!(Refused, "the name of table `{source}` cannot be part of a file's")
                        .with_hint("leave it out with `!`, and give it steps of its own"));
                }
                Ok(Self::File(fill(template)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tables_name_stays_one_name() {
        let source = |name: &str| TableName { schema: Some("s".into()), name: name.into() };
        for name in ["a.b", "\"x\"; --", "{schema}", "a\".\"b"] {
            let filled = Destination::Table("{schema}.raw_{table}".into()).of(&source(name)).unwrap();
            assert_eq!(filled.name().parse(), Ok(source(&format!("raw_{name}"))));
        }
        for name in ["..", "a/b", ".hidden"] {
            assert!(Destination::File("{table}/".into()).of(&source(name)).is_err(), "{name}");
        }
    }
}
