//! Converts a job's text and a step's action to and from their protocol messages. The coordinator sends an action to
//! the agent that is to run it.
//!
//! An *action* is what a step does: a transfer, a map or a load. `too_new` is the error for a value that only a newer
//! coordinator can have sent.

use rowferry_core::{Code, Fault, OrFault, Result};
use rowferry_job::{
    Action, Definition, Destination, Drift, Job, Load, LoadType, Map, Options, Routing, Scd, TargetSchema,
};

use crate::decoding::{decode_format, too_new};
use crate::v1;

impl From<Action> for v1::Action {
    fn from(action: Action) -> Self {
        let kind = match action {
            Action::Transfer(transfer) => v1::action::Kind::Transfer(transfer.into()),
            Action::Map(Map::Sql { query, engine }) => {
                v1::action::Kind::Map(v1::Map { sql: Some(query), engine, ..v1::Map::default() })
            }
            Action::Map(Map::Shape { set, filter }) => {
                let set = set.into_iter().map(|(column, expression)| setting(column, expression)).collect();
                v1::action::Kind::Map(v1::Map { sql: None, set, filter, engine: None })
            }
            Action::Map(Map::Route(Routing { column, values, needs_source_key })) => {
                let values = values.into_iter().map(|(agent, value)| (agent.to_string(), value)).collect();
                v1::action::Kind::Routing(v1::Routing { column, values, needs_source_key })
            }
            Action::Load(load) => v1::action::Kind::Load(load.into()),
        };
        Self { kind: Some(kind) }
    }
}

fn setting(column: String, value: String) -> v1::ColumnSetting {
    v1::ColumnSetting { column, value }
}

impl From<Load> for v1::Load {
    fn from(load: Load) -> Self {
        Self {
            connection: load.connection,
            destination: Some(match load.destination {
                Destination::Table(table) => v1::load::Destination::Table(table),
                Destination::File(file) => v1::load::Destination::File(file),
            }),
            r#type: v1::LoadType::from(load.load_type).into(),
            key: load.key,
            allow_empty: load.allow_empty,
            require_empty: load.require_empty,
            format: load.format.map(|format| format.name().into()),
            options: load.options.0,
            skip_access_code: !load.access_code,
            columns: load
                .columns
                .into_iter()
                .map(|(column, source)| setting(column, source.unwrap_or_default()))
                .collect(),
            automap: load.automap,
            drift: v1::Drift::from(load.drift).into(),
            schema: match &load.schema {
                Some(TargetSchema::Columns(columns)) => {
                    columns.iter().map(|(name, column)| setting(name.clone(), column.to_string())).collect()
                }
                _ => Vec::new(),
            },
            avro_schema: if let Some(TargetSchema::Avro(json)) = load.schema { Some(json) } else { None },
            transient: load.transient,
            latest_by: load.latest_by,
            of_changes: load.of_changes,
            of_fleet: load.of_fleet,
            script: load.script.map(|script| (*script).into()),
            scd: (load.load_type == LoadType::Scd).then(|| load.scd.into()),
        }
    }
}

/// Converts both ways between an enum of a job and the protocol's enum of the same name and variants.
macro_rules! same_variants {
    ($name:ident: $($variant:ident),+) => {
        impl From<$name> for v1::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant,)+ }
            }
        }

        impl TryFrom<v1::$name> for $name {
            type Error = Fault;

            fn try_from(value: v1::$name) -> Result<Self> {
                match value {
                    $(v1::$name::$variant => Ok(Self::$variant),)+
                    v1::$name::Unspecified => Err(too_new()),
                }
            }
        }
    };
}

same_variants!(LoadType: Insert, Replace, Update, Upsert, Delete, Scd, Apply);
same_variants!(Drift: Fail, Add, Ignore, Evolve);

/// Converts the keys of `scd`, the settings of a slowly changing dimension, both ways. The fields that are listed have
/// the same type on both sides.
macro_rules! scd_keys {
    ($($field:ident),+) => {
        impl From<Scd> for v1::Scd {
            fn from(scd: Scd) -> Self {
                let previous = scd.previous.into_iter().map(|(column, value)| v1::ColumnSetting { column, value });
                Self { previous: previous.collect(), $($field: scd.$field),+ }
            }
        }

        impl From<v1::Scd> for Scd {
            fn from(scd: v1::Scd) -> Self {
                let previous = scd.previous.into_iter().map(|pair| (pair.column, pair.value));
                Self { previous: previous.collect(), $($field: scd.$field),+ }
            }
        }
    };
}

scd_keys!(overwrite, close_missing, effective, surrogate_key, version, valid_from, valid_to, is_current);

impl v1::GetJobResponse {
    /// Returns the checked job that was asked for with `with_checked_json`, or the fault of a job that no longer
    /// parses.
    pub fn checked_job(&self) -> Result<Job> {
        if self.checked_json.is_empty()
            && let Some(error) = self.job.as_ref().and_then(|job| job.error.clone())
        {
            return Err(error.into());
        }
        serde_json::from_str(&self.checked_json).or_fault(Code::Internal, "read the checked job")
    }
}

/// Reads a load's `schema`, which the message has in one of two fields.
fn decode_schema(avro: Option<String>, columns: Vec<v1::ColumnSetting>) -> Result<Option<TargetSchema>> {
    if columns.is_empty() {
        return Ok(avro.map(TargetSchema::Avro));
    }
    let columns = columns.into_iter().map(|column| Ok((column.column, column.value.parse()?)));
    Ok(Some(TargetSchema::Columns(columns.collect::<Result<_>>()?)))
}

impl From<Definition> for v1::JobFile {
    fn from(Definition { file_name, text, attachments }: Definition) -> Self {
        Self { source: text, file_name, attachments }
    }
}

impl From<v1::JobFile> for Definition {
    fn from(v1::JobFile { source, file_name, attachments }: v1::JobFile) -> Self {
        Self { file_name, text: source, attachments }
    }
}

impl TryFrom<v1::Action> for Action {
    type Error = Fault;

    fn try_from(action: v1::Action) -> Result<Self> {
        Ok(match action.kind.ok_or_else(too_new)? {
            v1::action::Kind::Transfer(transfer) => Self::Transfer(transfer.try_into()?),
            v1::action::Kind::Map(v1::Map { sql: Some(query), engine, .. }) => {
                Self::Map(Map::Sql { query, engine })
            }
            v1::action::Kind::Map(v1::Map { sql: None, set, filter, .. }) => Self::Map(Map::Shape {
                set: set.into_iter().map(|set| (set.column, set.value)).collect(),
                filter,
            }),
            v1::action::Kind::Routing(v1::Routing { column, values, needs_source_key }) => {
                let values = values.into_iter().map(|(agent, value)| Ok((agent.parse()?, value)));
                Self::Map(Map::Route(Routing {
                    column,
                    values: values.collect::<Result<_>>()?,
                    needs_source_key,
                }))
            }
            v1::action::Kind::Load(load) => Self::Load(load.try_into()?),
        })
    }
}

impl TryFrom<v1::Load> for Load {
    type Error = Fault;

    fn try_from(load: v1::Load) -> Result<Self> {
        Ok(Self {
            load_type: load.r#type().try_into()?,
            drift: load.drift().try_into()?,
            columns: load
                .columns
                .into_iter()
                .map(|link| (link.column, Some(link.value).filter(|source| !source.is_empty())))
                .collect(),
            automap: load.automap,
            latest_by: load.latest_by,
            scd: load.scd.map(Into::into).unwrap_or_default(),
            schema: decode_schema(load.avro_schema, load.schema)?,
            transient: load.transient,
            connection: load.connection,
            destination: match load.destination.ok_or_else(too_new)? {
                v1::load::Destination::Table(table) => Destination::Table(table),
                v1::load::Destination::File(file) => Destination::File(file),
            },
            key: load.key,
            allow_empty: load.allow_empty,
            require_empty: load.require_empty,
            format: decode_format(load.format)?,
            options: Options(load.options),
            access_code: !load.skip_access_code,
            of_changes: load.of_changes,
            of_fleet: load.of_fleet,
            script: crate::transfer::decode_script(load.script)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_a_step_crosses_the_wire() {
        let job = Job::parse(
            "name: j
steps:
  - { transfer: a, from: f, files: x.txt, format: csv, options: { header: false }, columns: [b, a], where: a > 1,
      types: { a: 'numeric(5,2)' } }
  - { transfer: b, from: d, query: select 1, access_code: false, rename: { a: b } }
  - { transfer: b0, from: d, tables: [a.*, '!a.b'] }
  - { transfer: b1, from: p }
  - { transfer: b2, from: d, table: t, cursor: { column: at, lookback: 90m } }
  - { transfer: b3, from: f, files: x.csv, cursor: files, on_gap: reload, min_age: 5s }
  - { transfer: b5, from: f, files: x.csv, mode: diff, key: [a] }
  - { load: b6, to: d, type: apply, allow_empty: true }
  - { load: b4, input: b, to: d, type: insert, transient: true, schema: { a: bigint not null, b: text } }
  - { map: c, input: b, set: { z: a, y: b }, where: b < 2 }
  - { map: d, sql: select * from a }
  - { load: e, to: f, file: x, format: avro, type: replace, allow_empty: true, options: { compression: null } }
  - { load: f, to: d, type: insert, key: [a], require_empty: true, access_code: false, agent: 's*', route: a }
  - { load: f1, input: b2, to: d, type: upsert, agent: 's*', route: a }
  - { load: g, to: d, type: scd, columns: { a: b, c: null }, automap: false, drift: add, latest_by: b,
      scd: { overwrite: [o], previous: { p: q }, close_missing: true, effective: e,
             surrogate_key: s, version: v, valid_to: t } }",
        )
        .unwrap();
        for step in job.steps {
            assert_eq!(Action::try_from(v1::Action::from(step.action.clone())), Ok(step.action));
        }
    }
}
