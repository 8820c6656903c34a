//! A checked load, which is the step that writes rows to a table or a file.
//!
//! A *work table* holds the rows that a transfer or a map has produced. A *journal* is a transfer that reads changes
//! from a database's log.

use indexmap::IndexMap;
use rowferry_core::{Fault, fault};
use rowferry_data::SqlType;
use serde::{Deserialize, Serialize};

use crate::format::{Format, Options};

/// Writes a work table to a target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub connection: String,
    pub destination: Destination,
    /// Whether the connection's `on_connect` is run first.
    pub access_code: bool,
    pub load_type: LoadType,
    /// The input is a journal's changes.
    pub of_changes: bool,
    /// The input stems from a pattern of agents, so the load erases only the rows of the agents that sent theirs.
    pub of_fleet: bool,
    pub script: Option<Box<crate::Script>>,
    /// Rows are matched by these target columns. If there are none, the target's primary key is used, or else the
    /// input's.
    pub key: Vec<String>,
    /// These target columns get the value of an SQL expression. `None` keeps a column from being matched by name.
    pub columns: IndexMap<String, Option<String>>,
    /// The other target columns take the input columns of the same names.
    pub automap: bool,
    pub drift: Drift,
    /// Among rows with one key, the one with the greatest value in this input column wins.
    pub latest_by: Option<String>,
    pub scd: Scd,
    /// A new target gets these columns, and otherwise those of the input.
    pub schema: Option<TargetSchema>,
    /// The target is created afresh, and removed when the run ends.
    pub transient: bool,
    /// An input without rows may erase the target's rows.
    pub allow_empty: bool,
    /// The load fails if the target has rows.
    pub require_empty: bool,
    pub format: Option<Format>,
    pub options: Options,
}

/// The columns that a load's `schema` key gives a new target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TargetSchema {
    /// The JSON of an Avro record.
    Avro(String),
    Columns(IndexMap<String, NewColumn>),
}

/// A stored schema with this name in place of a project is shared by all projects.
pub const GLOBAL: &str = "global";

/// Returns whether a load's `schema` names one that the coordinator stores, and not a file.
pub(crate) fn is_stored_schema(name: &str) -> bool {
    !name.contains(['.', '/'])
}

impl TargetSchema {
    /// Accepts the JSON of an Avro record.
    pub(crate) fn avro(text: &str) -> Result<Self, Fault> {
        match serde_json::from_str::<serde_json::Value>(text) {
            Ok(json) if json["type"] == "record" => Ok(Self::Avro(json.to_string())),
            Ok(_) => Err(fault!(BadJob, "not the schema of an Avro record").with_hint("check the file")),
            Err(error) => Err(fault!(BadJob, "not JSON ({error})").with_hint("name an .avsc file")),
        }
    }
}

/// Parses a stored schema, which is an Avro record, or else columns and their types in YAML.
impl std::str::FromStr for TargetSchema {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        if let Ok(schema) = Self::avro(text) {
            return Ok(schema);
        }
        let written = crate::yaml::parse::<IndexMap<String, String>>(text).unwrap_or_default();
        if written.is_empty() {
            return Err(fault!(BadJob, "a schema is an Avro record, or lines like `id: bigint not null`")
                .with_hint("check the file"));
        }
        let mut columns = IndexMap::new();
        for (name, column) in written {
            columns.insert(name, column.parse()?);
        }
        Ok(Self::Columns(columns))
    }
}

/// One column of a [`TargetSchema`]. A job writes it as a type, with or without `not null`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewColumn {
    #[serde(with = "crate::as_text")]
    pub sql_type: SqlType,
    pub nullable: bool,
}

impl std::str::FromStr for NewColumn {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let text = text.trim().to_lowercase();
        let name = text.strip_suffix(" not null");
        Ok(Self { sql_type: name.unwrap_or(&text).parse()?, nullable: name.is_none() })
    }
}

impl std::fmt::Display for NewColumn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.sql_type, if self.nullable { "" } else { " not null" })
    }
}

/// The name of a load's target. For several tables it is a template with `{table}` in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    Table(String),
    File(String),
}

/// What a load does with the rows. `Scd` keeps a slowly changing dimension, and `Apply` replays a journal's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadType {
    Insert,
    Replace,
    Update,
    Upsert,
    Delete,
    Scd,
    Apply,
}

/// What to do with an input column that the target lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drift {
    #[default]
    Fail,
    Add,
    Ignore,
    /// As `Add`, and a column's type is widened where that changes no value.
    Evolve,
}

impl Drift {
    /// Returns whether a column that the target lacks is added to it.
    pub fn adds_columns(self) -> bool {
        matches!(self, Self::Add | Self::Evolve)
    }
}

/// How a slowly changing dimension keeps its history. Columns that it does not name are of type 2: a new value adds a
/// new version of the row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scd {
    /// These columns are of type 1: a new value replaces the old one, without a new version.
    pub overwrite: Vec<String>,
    /// These columns are of type 3. Each is given with the column that keeps its previous value.
    pub previous: IndexMap<String, String>,
    /// A current version is closed if the input lacks its key.
    pub close_missing: bool,
    /// This input column dates a version. Without one, the time of the load does.
    pub effective: Option<String>,
    /// This field and those after it name the target columns that the load fills in by itself.
    pub surrogate_key: Option<String>,
    pub version: Option<String>,
    pub valid_from: String,
    pub valid_to: String,
    pub is_current: String,
}

impl Default for Scd {
    fn default() -> Self {
        Self {
            overwrite: Vec::new(),
            previous: IndexMap::new(),
            close_missing: false,
            effective: None,
            surrogate_key: None,
            version: None,
            valid_from: "valid_from".into(),
            valid_to: "valid_to".into(),
            is_current: "is_current".into(),
        }
    }
}

impl LoadType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Replace => "replace",
            Self::Update => "update",
            Self::Upsert => "upsert",
            Self::Delete => "delete",
            Self::Scd => "scd",
            Self::Apply => "apply",
        }
    }

    /// Returns whether such a load matches input rows with the target's by key.
    pub fn is_keyed(self) -> bool {
        !matches!(self, Self::Insert | Self::Replace)
    }
}

impl Load {
    /// Returns the format of a file target.
    pub fn format(&self) -> Result<Format, Fault> {
        match &self.destination {
            Destination::File(file) => Format::choose(self.format, file),
            Destination::Table(_) => Err(fault!(Internal, "a table has no format")),
        }
    }

    /// Returns the expressions of `columns`, by the names of their target columns.
    pub fn expressions(&self) -> IndexMap<String, String> {
        self.columns.iter().filter_map(|(column, text)| Some((column.clone(), text.clone()?))).collect()
    }

    /// Returns the target columns that the load fills in by itself.
    pub fn managed_columns(&self) -> Vec<&str> {
        if self.load_type != LoadType::Scd {
            return Vec::new();
        }
        let scd = &self.scd;
        let optional = scd.previous.values().chain(&scd.surrogate_key).chain(&scd.version);
        let all = optional.chain([&scd.valid_from, &scd.valid_to, &scd.is_current]);
        all.map(String::as_str).collect()
    }
}
