//! Tags say what a column's Arrow type cannot: how its source declared it, what its text stands for, and what role
//! it has.
//!
//! Each tag is an entry in the metadata of the Arrow field, so it travels with the rows. Work tables and files store
//! the entries, so their keys must stay.

use arrow::datatypes::{DataType, Field};

use super::facts::ColumnFacts;
use super::layout::Layout;
use super::sql_type::{SqlType, describe};
use crate::text::notation::Notation;

const ENGINE: &str = "rowferry.engine";
const DECLARED: &str = "rowferry.declared";
const FACTS: &str = "rowferry.facts";
const DOMAIN: &str = "rowferry.domain";
const MEANING: &str = "rowferry.meaning";
const DECIMAL: &str = "rowferry.decimal";
const DATE_FORMAT: &str = "rowferry.date_format";
const LAYOUT: &str = "rowferry.layout";
const MIXED: &str = "rowferry.mixed";
const NO_BEFORE: &str = "rowferry.no_before";
const AGENT: &str = "rowferry.agent";
const DEFAULT: &str = "rowferry.default";
const BRANCH: &str = "rowferry.branch";
const ORIGIN: &str = "rowferry.origin";

/// Sets and reads the tags of a [`Field`]. A setter that is given `None` or `false` removes its tag.
pub trait Tags: Sized {
    // How the source declared the column.

    /// Records the source's own name for the type, so that the same engine can create it again. This drops the facts,
    /// which followed from the earlier name.
    #[must_use]
    fn with_declared(self, engine: &str, declared: &str) -> Self;

    /// Returns the declared type, if `engine` declared it. The text comes from another host: never paste it into SQL.
    fn declared(&self, engine: &str) -> Option<&str>;

    /// Whether any engine has declared the type. The type of a CSV file's column, or of a computed one, is not declared.
    fn is_declared(&self) -> bool;

    /// Keeps the engine, and drops its name for the type and all facts that followed from that name.
    #[must_use]
    fn without_declared_type(self) -> Self;

    /// Records the facts, which say what the source's declared type means, such as that values are padded with spaces.
    #[must_use]
    fn with_facts(self, facts: ColumnFacts) -> Self;

    /// Returns the recorded facts, or the default ones if there are none.
    fn facts(&self) -> ColumnFacts;

    /// Returns the engine that declared the column, if no facts came along. That is so for a column from the first
    /// release, whose facts that engine's connector then has to supply.
    fn engine_without_facts(&self) -> Option<&str>;

    /// Keeps only the tags that `other` has too, for one column that is read from several files.
    #[must_use]
    fn with_tags_shared_with(self, other: &Field) -> Self;

    /// Records the name of the source's domain, which is a user's own type on top of the declared one.
    #[must_use]
    fn with_domain(self, domain: Option<&str>) -> Self;

    /// Returns the name of the source's domain, if the column has one.
    fn domain(&self) -> Option<&str>;

    // What the values of a text column stand for.

    /// Records that the texts are values of another type, such as UUIDs. On a column that is not text, and for the
    /// type `text` itself, this removes the tag.
    #[must_use]
    fn with_meaning(self, meaning: SqlType) -> Self;

    /// Returns the type that a text column's values stand for, if that is not `text`.
    fn meaning(&self) -> Option<SqlType>;

    /// Returns the type of the values, whether or not they travel as text. Nested data has none.
    fn sql_type(&self) -> Option<SqlType>;

    /// Returns the name of the column's type, as messages and plans show it.
    fn type_name(&self) -> String;

    /// Records how the texts write numbers and dates.
    #[must_use]
    fn with_notation(self, notation: Option<&Notation>) -> Self;

    /// Returns how the texts write numbers and dates, if that is recorded.
    fn notation(&self) -> Option<Notation>;

    /// Records the structure of the texts, if they are arrays, ranges, records or money.
    #[must_use]
    fn with_layout(self, layout: Option<&Layout>) -> Self;

    /// Returns the structure of the texts, if they are arrays, ranges, records or money.
    fn layout(&self) -> Option<Layout>;

    /// Records that the texts encode SQLite values of [several storage classes](crate::mixed).
    #[must_use]
    fn with_mixed(self, is_mixed: bool) -> Self;

    /// Whether the texts encode SQLite values of several storage classes.
    fn is_mixed(&self) -> bool;

    // What role the column has.

    /// Records that the source's change log does not show the value that the column had before a change.
    #[must_use]
    fn with_missing_before_image(self, lacks_before_image: bool) -> Self;

    /// Whether the source's change log omits the value that the column had before a change.
    fn lacks_before_image(&self) -> bool;

    /// Records that rowferry has filled the column with the name of the agent that read each row.
    #[must_use]
    fn with_agent_names(self, holds_agent_names: bool) -> Self;

    /// Whether the column holds the name of the agent that read each row.
    fn holds_agent_names(&self) -> bool;

    /// Records, as text, the value that a target's column gets when no column of the input is linked to it.
    #[must_use]
    fn with_default(self, text: Option<&str>) -> Self;

    /// Returns the value that [`Self::with_default`] has recorded, if any.
    fn default_text(&self) -> Option<&str>;

    /// Records which branch of an Avro union a record's member stands for. A union travels as a record with a member
    /// for each branch, of which only one has a value.
    #[must_use]
    fn with_branch(self, branch: &str) -> Self;

    /// Returns the branch of an Avro union that this member of a record stands for, if any.
    fn branch(&self) -> Option<&str>;

    /// Records the step that set the column, and the column's name in that step. Only the planning of a job sets this
    /// tag.
    #[must_use]
    fn with_origin(self, step_and_column: Option<(&str, &str)>) -> Self;

    /// Returns the step that set the column, and the column's name in that step.
    fn origin(&self) -> Option<(&str, &str)>;
}

impl Tags for Field {
    fn with_declared(mut self, engine: &str, declared: &str) -> Self {
        self.metadata_mut().insert(ENGINE, engine);
        self.metadata_mut().insert(DECLARED, declared);
        with_tag(self, FACTS, None)
    }

    fn declared(&self, engine: &str) -> Option<&str> {
        if tag(self, ENGINE)? == engine { tag(self, DECLARED) } else { None }
    }

    fn is_declared(&self) -> bool {
        tag(self, ENGINE).is_some()
    }

    fn without_declared_type(self) -> Self {
        let ColumnFacts { is_strictly_typed, may_hold_special_values, .. } = self.facts();
        let facts = ColumnFacts { is_strictly_typed, may_hold_special_values, ..ColumnFacts::default() };
        with_tag(self, DECLARED, Some(String::new())).with_facts(facts)
    }

    fn with_facts(self, facts: ColumnFacts) -> Self {
        let json = if facts == ColumnFacts::default() { None } else { serde_json::to_string(&facts).ok() };
        with_tag(self, FACTS, json)
    }

    fn facts(&self) -> ColumnFacts {
        tag(self, FACTS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    fn engine_without_facts(&self) -> Option<&str> {
        if tag(self, FACTS).is_none() { tag(self, ENGINE) } else { None }
    }

    fn with_tags_shared_with(mut self, other: &Field) -> Self {
        // The facts follow from the declared type, so they are dropped when the declared types differ.
        if tag(&self, DECLARED) != tag(other, DECLARED) {
            self = with_tag(self, FACTS, None);
        }
        self.metadata_mut().retain(|key, value| other.metadata().get(key) == Some(&*value));
        self
    }

    fn with_domain(self, domain: Option<&str>) -> Self {
        with_tag(self, DOMAIN, domain.map(Into::into))
    }

    fn domain(&self) -> Option<&str> {
        tag(self, DOMAIN)
    }

    fn with_meaning(self, meaning: SqlType) -> Self {
        let needs_tag = self.data_type() == &DataType::Utf8 && meaning != SqlType::Text;
        with_tag(self, MEANING, needs_tag.then(|| meaning.to_string()))
    }

    fn meaning(&self) -> Option<SqlType> {
        tag_of_text_column(self, MEANING)?.parse().ok()
    }

    fn sql_type(&self) -> Option<SqlType> {
        self.meaning().or_else(|| SqlType::holding(self.data_type()))
    }

    fn type_name(&self) -> String {
        match self.meaning() {
            Some(meaning) => meaning.to_string(),
            None => describe(self.data_type()),
        }
    }

    fn with_notation(self, notation: Option<&Notation>) -> Self {
        let Notation { decimal, date } = notation.cloned().unwrap_or_default();
        let field = with_tag(self, DECIMAL, decimal.map(Into::into));
        with_tag(field, DATE_FORMAT, date)
    }

    fn notation(&self) -> Option<Notation> {
        let decimal = tag(self, DECIMAL);
        let date = tag(self, DATE_FORMAT);
        if decimal.is_none() && date.is_none() {
            return None;
        }
        Some(Notation { decimal: decimal.and_then(|mark| mark.parse().ok()), date: date.map(Into::into) })
    }

    fn with_layout(self, layout: Option<&Layout>) -> Self {
        with_tag(self, LAYOUT, layout.and_then(|layout| serde_json::to_string(layout).ok()))
    }

    fn layout(&self) -> Option<Layout> {
        serde_json::from_str(tag_of_text_column(self, LAYOUT)?).ok()
    }

    fn with_mixed(self, is_mixed: bool) -> Self {
        with_flag(self, MIXED, is_mixed)
    }

    fn is_mixed(&self) -> bool {
        tag_of_text_column(self, MIXED).is_some()
    }

    fn with_missing_before_image(self, lacks_before_image: bool) -> Self {
        with_flag(self, NO_BEFORE, lacks_before_image)
    }

    fn lacks_before_image(&self) -> bool {
        tag(self, NO_BEFORE).is_some()
    }

    fn with_agent_names(self, holds_agent_names: bool) -> Self {
        with_flag(self, AGENT, holds_agent_names)
    }

    fn holds_agent_names(&self) -> bool {
        tag(self, AGENT).is_some()
    }

    fn with_default(self, text: Option<&str>) -> Self {
        with_tag(self, DEFAULT, text.map(Into::into))
    }

    fn default_text(&self) -> Option<&str> {
        tag(self, DEFAULT)
    }

    fn with_branch(self, branch: &str) -> Self {
        with_tag(self, BRANCH, Some(branch.into()))
    }

    fn branch(&self) -> Option<&str> {
        tag(self, BRANCH)
    }

    fn with_origin(self, step_and_column: Option<(&str, &str)>) -> Self {
        // A step's name cannot hold a slash.
        with_tag(self, ORIGIN, step_and_column.map(|(step, column)| format!("{step}/{column}")))
    }

    fn origin(&self) -> Option<(&str, &str)> {
        tag(self, ORIGIN)?.split_once('/')
    }
}

fn tag<'a>(field: &'a Field, key: &str) -> Option<&'a str> {
    field.metadata().get(key).map(String::as_str)
}

/// Reads a tag that describes texts. A column that was converted to another type may still carry it, to no effect.
fn tag_of_text_column<'a>(field: &'a Field, key: &str) -> Option<&'a str> {
    if field.data_type() == &DataType::Utf8 { tag(field, key) } else { None }
}

/// Sets a tag, or removes it if there is no value.
fn with_tag(mut field: Field, key: &str, value: Option<String>) -> Field {
    if let Some(value) = value {
        field.metadata_mut().insert(key, value);
    } else {
        field.metadata_mut().remove(key);
    }
    field
}

/// Sets or removes a tag whose presence is its only information.
fn with_flag(field: Field, key: &str, is_set: bool) -> Field {
    with_tag(field, key, is_set.then(|| "true".into()))
}
