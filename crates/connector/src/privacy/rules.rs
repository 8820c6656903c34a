//! Reads the entries of a connection's `deny_columns` and `mask`, each of which is a *rule*, and matches them against
//! names. Case never counts, so that no spelling escapes a rule.

use globset::{GlobBuilder, GlobMatcher};
use indexmap::IndexMap;
use rowferry_core::{Code, OrFault, Result, fault};
use secrecy::SecretString;
use serde::Deserialize;

use super::key::MaskKey;
use crate::Holds;

/// A value of the key `mask`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mask {
    Hash,
    Redact,
}

/// What becomes of a protected column, from the most revealing to the least. Of several, the last one holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Treatment {
    Hash,
    Redact,
    Deny,
}

/// All rules of one connection.
pub(crate) struct ColumnRules {
    pub(super) connection: String,
    pub(super) rules: Vec<Rule>,
    pub(super) key: Option<MaskKey>,
}

pub(super) struct Rule {
    /// The rule as the connections file has it.
    pub text: String,
    /// The parts before the column: a table, a schema and a table, or the pieces of a file's name between its dots.
    owner: Vec<NamePattern>,
    pub column: NamePattern,
    pub treatment: Treatment,
}

/// One part of a rule, in lower case.
pub(super) struct NamePattern {
    /// The part without its quotes.
    pub text: String,
    has_wildcards: bool,
    glob: GlobMatcher,
}

impl ColumnRules {
    /// Returns `None` if the connection protects no column.
    pub(crate) fn new(
        connection: &str,
        holds: Holds,
        denied: &[String],
        masked: &IndexMap<String, Mask>,
        key: Option<&SecretString>,
    ) -> Result<Option<Self>> {
        let mut rules = Vec::new();
        for text in denied {
            rules.push(Rule::parse(text, Treatment::Deny, holds)?);
        }
        for (text, mask) in masked {
            let treatment = match mask {
                Mask::Hash => Treatment::Hash,
                Mask::Redact => Treatment::Redact,
            };
            rules.push(Rule::parse(text, treatment, holds)?);
        }
        if key.is_none() && rules.iter().any(|rule| rule.treatment == Treatment::Hash) {
            return Err(fault!(
                BadConfig,
                "`hash` needs a `mask_key`, since anyone could try values without one"
            )
            .with_hint("set it to a long random secret, such as ${credential:mask}"));
        }
        let key = key.map(MaskKey::derive).transpose()?;
        Ok((!rules.is_empty()).then(|| Self { connection: connection.into(), rules, key }))
    }

    /// Returns the strictest treatment that a rule for which `applies` holds has for this column.
    pub(super) fn treatment(&self, column: &str, applies: impl Fn(&Rule) -> bool) -> Option<Treatment> {
        let matching = self.rules.iter().filter(|rule| rule.column.matches(column) && applies(rule));
        matching.map(|rule| rule.treatment).max()
    }

    /// Returns a text that changes whenever the values that this treatment gives would. It reveals no key.
    pub(super) fn stamp(&self, treatment: Treatment) -> String {
        match treatment {
            Treatment::Hash => format!("hash {}", self.key.as_ref().map_or("", MaskKey::id)),
            Treatment::Redact => "redact".into(),
            Treatment::Deny => "deny".into(),
        }
    }
}

impl Rule {
    fn parse(text: &str, treatment: Treatment, holds: Holds) -> Result<Self> {
        let malformed = || {
            fault!(BadConfig, "`{text}` in `deny_columns` or `mask` does not name a column").with_hint(
                "write `table.column`, `schema.table.column` or `*.column`, \
                 with double quotes around a part that holds a dot",
            )
        };
        let mut owner = split_at_dots(text)?.ok_or_else(malformed)?;
        let column = owner.pop().ok_or_else(malformed)?;
        if owner.is_empty() || holds == Holds::Tables && owner.len() > 2 {
            return Err(malformed());
        }
        Ok(Self { text: text.into(), owner, column, treatment })
    }

    /// Whether the rule is for this table. A rule without a schema holds in every schema, and a table whose schema is
    /// not known may be in any.
    pub(super) fn matches_table(&self, schema: Option<&str>, name: &str) -> bool {
        match &self.owner[..] {
            [table] => table.matches(name),
            [in_schema, table] => {
                table.matches(name) && schema.is_none_or(|schema| in_schema.matches(schema))
            }
            _ => false,
        }
    }

    /// Whether the rule names its table or file without a wildcard.
    pub(super) fn has_exact_owner(&self) -> bool {
        self.owner.iter().all(|part| !part.has_wildcards)
    }

    /// Whether the rule has the name of this file, with or without its endings, or that of a folder above it.
    pub(super) fn names_file(&self, path: &str) -> bool {
        let parts: Vec<&str> = self.owner.iter().map(|part| part.text.as_str()).collect();
        let name = parts.join(".");
        let path = format!("/{}/", path.to_lowercase());
        self.has_exact_owner() && (path.contains(&format!("/{name}/")) || path.contains(&format!("/{name}.")))
    }
}

impl NamePattern {
    fn new(text: String, glob: &str, has_wildcards: bool) -> Result<Self> {
        let built = GlobBuilder::new(glob)
            .backslash_escape(false)
            .build()
            .or_fault(Code::BadConfig, "read `deny_columns` or `mask`")?;
        Ok(Self { text, has_wildcards, glob: built.compile_matcher() })
    }

    /// Undoes [`Self::as_glob`].
    pub(super) fn from_glob(glob: &str) -> Result<Self> {
        Self::new(glob.into(), glob, true)
    }

    /// Returns the part as a glob, in which whatever was quoted is escaped.
    pub(super) fn as_glob(&self) -> &str {
        self.glob.glob().glob()
    }

    /// Spaces around a name do not count, since a file's header may have them.
    pub(super) fn matches(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.glob.is_match(&name) || self.glob.is_match(name.trim())
    }
}

/// Splits a rule into its parts, or returns `None` if one is empty or a quote is left open. Between double quotes,
/// every character stands for itself, and two quote marks stand for one.
fn split_at_dots(rule: &str) -> Result<Option<Vec<NamePattern>>> {
    let rule = rule.to_lowercase();
    let mut characters = rule.chars().chain(['.']).peekable();
    let mut parts = Vec::new();
    let mut text = String::new();
    let mut glob = String::new();
    let mut has_wildcards = false;
    let mut is_quoted = false;
    while let Some(character) = characters.next() {
        if character == '"' && !(is_quoted && characters.next_if_eq(&'"').is_some()) {
            is_quoted = !is_quoted;
        } else if is_quoted {
            text.push(character);
            glob.push_str(&globset::escape(&character.to_string()));
        } else if character != '.' {
            text.push(character);
            glob.push(character);
            has_wildcards |= "*?[{".contains(character);
        } else if text.is_empty() {
            return Ok(None);
        } else {
            parts.push(NamePattern::new(std::mem::take(&mut text), &glob, has_wildcards)?);
            glob.clear();
            has_wildcards = false;
        }
    }
    Ok(if is_quoted { None } else { Some(parts) })
}
