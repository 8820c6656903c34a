//! A job file as it is written. A value is `Spanned`, and so keeps its location in the file, wherever a later check
//! may have to point at it.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use indexmap::IndexMap;
use rowferry_core::Labels;
use rowferry_data::SqlType;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Location, Spanned};

use crate::{Drift, Format, LoadType, OnGap, Options, Scd, StepKind};

/// A string with its location in the file.
pub(crate) type Text = Spanned<String>;

/// The keys at the top of a job file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobFile {
    #[serde(rename = "version")]
    _version: Option<u32>,
    pub name: Text,
    pub project: Option<Text>,
    pub description: Option<String>,
    pub owner: Option<String>,
    pub administrator: Option<String>,
    pub schedule: Option<Spanned<Shorthand<ScheduleKeys>>>,
    pub fresh_within: Option<Text>,
    pub steps: Vec<Spanned<StepEntry>>,
}

/// Only the `version` key. It is read before the rest, since a newer file may have keys that this build does not
/// know.
#[derive(Deserialize)]
pub(crate) struct Versioned {
    pub version: Option<Spanned<u32>>,
}

/// The `columns` key. A transfer lists its columns, and a load gives each an expression.
#[derive(Clone)]
pub(crate) enum Columns {
    List(Vec<Text>),
    Mapping(IndexMap<String, Text>),
}

/// This is written by hand, because an untagged enum would lose the locations of the entries.
impl<'de> Deserialize<'de> for Columns {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Columns;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a list like `[a, b]` in a transfer, or pairs like `{ target: input }` in a load")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Columns, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Columns::List)
            }

            fn visit_map<A: MapAccess<'de>>(self, pairs: A) -> Result<Columns, A::Error> {
                IndexMap::deserialize(MapAccessDeserializer::new(pairs)).map(Columns::Mapping)
            }
        }

        input.deserialize_any(Either)
    }
}

/// A key that takes a word, or else a list or keys of its own.
#[derive(Clone)]
pub(crate) enum Shorthand<T> {
    Short(String),
    Long(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shorthand<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Either<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = Shorthand<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("one name, a list like `[a, b]`, or pairs like `{ key: value }`")
            }

            fn visit_str<E>(self, word: &str) -> Result<Self::Value, E> {
                Ok(Shorthand::Short(word.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                T::deserialize(SeqAccessDeserializer::new(list)).map(Shorthand::Long)
            }

            fn visit_map<A: MapAccess<'de>>(self, pairs: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(pairs)).map(Shorthand::Long)
            }
        }

        input.deserialize_any(Either(std::marker::PhantomData))
    }
}

/// The `agent` key, or one entry of its list.
#[derive(Clone)]
pub(crate) enum AgentChoice {
    Word(String),
    /// A name that YAML takes for a number or a boolean, such as `007`. Only the file's text has its spelling.
    OtherScalar,
    Labels(LabelKeys),
    List(Vec<Spanned<AgentChoice>>),
}

/// The form of `agent` that chooses by labels.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LabelKeys {
    pub labels: Labels,
}

impl<'de> Deserialize<'de> for AgentChoice {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct AnyForm;

        impl<'de> Visitor<'de> for AnyForm {
            type Value = AgentChoice;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a name, a pattern, `{ labels: { key: value } }`, or a list of those")
            }

            fn visit_str<E>(self, word: &str) -> Result<AgentChoice, E> {
                Ok(AgentChoice::Word(word.into()))
            }

            fn visit_bool<E>(self, _: bool) -> Result<AgentChoice, E> {
                Ok(AgentChoice::OtherScalar)
            }

            fn visit_i64<E>(self, _: i64) -> Result<AgentChoice, E> {
                Ok(AgentChoice::OtherScalar)
            }

            fn visit_u64<E>(self, _: u64) -> Result<AgentChoice, E> {
                Ok(AgentChoice::OtherScalar)
            }

            fn visit_f64<E>(self, _: f64) -> Result<AgentChoice, E> {
                Ok(AgentChoice::OtherScalar)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<AgentChoice, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(AgentChoice::List)
            }

            fn visit_map<A: MapAccess<'de>>(self, pairs: A) -> Result<AgentChoice, A::Error> {
                LabelKeys::deserialize(MapAccessDeserializer::new(pairs)).map(AgentChoice::Labels)
            }
        }

        input.deserialize_any(AnyForm)
    }
}

/// One entry of `overrides`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OverrideKeys {
    pub rename: Option<Spanned<IndexMap<String, Text>>>,
    pub table: Option<Text>,
    pub columns: Option<Spanned<Vec<Text>>>,
    #[serde(default)]
    pub types: IndexMap<String, SqlType>,
    #[serde(rename = "where")]
    pub filter: Option<Text>,
    pub mode: Option<Spanned<Mode>>,
    pub key: Option<Spanned<Vec<Text>>>,
}

/// The long form of `route`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RouteKeys {
    pub column: String,
    pub label: Option<String>,
}

/// The long form of `cursor`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CursorKeys {
    pub column: String,
    pub lookback: Option<Text>,
}

/// The long form of `on_error`, with the number of bad rows that may be kept aside.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OnError {
    pub reject: u64,
}

/// Whether a transfer reads a table's rows, or its changes, which it finds in the database's log or by comparing.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Extract,
    Journal,
    Diff,
}

impl Mode {
    /// Returns how a transfer of this mode finds changes, or `None` if it reads rows.
    pub(crate) fn cursor(self) -> Option<crate::Cursor> {
        match self {
            Self::Extract => None,
            Self::Journal => Some(crate::Cursor::Journal),
            Self::Diff => Some(crate::Cursor::Diff),
        }
    }
}

/// What a run does about an agent of a pattern that stays offline.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Missing {
    Fail,
    Skip,
}

/// The only value of `resume`: a new attempt continues after the last primary key that was stored.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Resume {
    Key,
}

/// The long form of `script`, which names a file in place of the script's text.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScriptFile {
    pub file: String,
}

/// One entry of `lookups`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LookupKeys {
    pub from: Text,
    pub table: Option<Text>,
    pub query: Option<String>,
    pub files: Option<Text>,
    pub key: Vec<String>,
    #[serde(default)]
    pub columns: Vec<String>,
    #[serde(default)]
    pub types: IndexMap<String, SqlType>,
    pub format: Option<Format>,
    #[serde(default)]
    pub options: Options,
}

/// The long form of `schedule`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScheduleKeys {
    pub cron: Option<Text>,
    pub timezone: Option<Text>,
    pub every: Option<Text>,
}

/// Defines `StepEntry` from a table that has each key of a step once, with the kinds of step that take it.
macro_rules! step_keys {
    ($($field:ident $key:literal: $type:ty, [$($kind:ident)+];)+) => {
        #[derive(Clone, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct StepEntry {
            $(#[serde(rename = $key)] pub $field: Option<Spanned<$type>>,)+
        }

        impl StepEntry {
            /// Returns the first key that is written although a step of this kind does not take it.
            pub(crate) fn foreign_key(&self, kind: StepKind) -> Option<(&'static str, Location)> {
                $(if let Some(value) = &self.$field && ![$(StepKind::$kind),+].contains(&kind) {
                    return Some(($key, value.referenced));
                })+
                None
            }
        }
    };
}

step_keys! {
    transfer "transfer": String, [Transfer];
    map "map": String, [Map];
    load "load": String, [Load];
    description "description": String, [Transfer Map Load];
    owner "owner": String, [Transfer Map Load];
    administrator "administrator": String, [Transfer Map Load];
    agent "agent": AgentChoice, [Transfer Map Load];
    pool "pool": String, [Map Load];
    after "after": Vec<Text>, [Transfer Map Load];
    retries "retries": u32, [Transfer Map Load];
    timeout "timeout": String, [Transfer Map Load];
    wait "wait": String, [Transfer Map Load];
    missing "missing": Missing, [Transfer Load];
    rate "rate": String, [Transfer Map Load];
    on_error "on_error": Shorthand<OnError>, [Transfer Map Load];
    set_last "set_last": bool, [Transfer Map];
    input "input": String, [Map Load];
    access_code "access_code": bool, [Transfer Load];
    from "from": String, [Transfer];
    table "table": String, [Transfer Load];
    tables "tables": Shorthand<Vec<String>>, [Transfer];
    query "query": String, [Transfer];
    files "files": String, [Transfer];
    columns "columns": Columns, [Transfer Load];
    types "types": IndexMap<String, SqlType>, [Transfer];
    rename "rename": IndexMap<String, Text>, [Transfer];
    overrides "overrides": IndexMap<String, Spanned<OverrideKeys>>, [Transfer];
    cursor "cursor": Shorthand<CursorKeys>, [Transfer];
    mode "mode": Mode, [Transfer];
    on_gap "on_gap": OnGap, [Transfer];
    script "script": Shorthand<ScriptFile>, [Transfer Load];
    output "output": crate::Output, [Transfer Load];
    lookups "lookups": IndexMap<String, LookupKeys>, [Transfer Load];
    max_backlog "max_backlog": std::num::NonZeroU32, [Transfer];
    resume "resume": Resume, [Transfer];
    min_age "min_age": String, [Transfer];
    filter "where": String, [Transfer Map];
    format "format": Format, [Transfer Load];
    options "options": IndexMap<String, Text>, [Transfer Load];
    sql "sql": String, [Map];
    engine "engine": String, [Map];
    per_batch "per_batch": bool, [Map];
    set "set": IndexMap<String, Text>, [Map];
    to "to": String, [Load];
    file "file": String, [Load];
    load_type "type": LoadType, [Load];
    key "key": Vec<Text>, [Transfer Load];
    route "route": Shorthand<RouteKeys>, [Load];
    automap "automap": bool, [Load];
    drift "drift": Drift, [Load];
    latest_by "latest_by": String, [Load];
    scd "scd": Scd, [Load];
    schema "schema": Shorthand<IndexMap<String, Text>>, [Load];
    transient "transient": bool, [Load];
    allow_empty "allow_empty": bool, [Load];
    require_empty "require_empty": bool, [Load];
}
