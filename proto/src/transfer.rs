//! Converts a transfer to and from its protocol message, and also a script, whose lookups are transfers.
//!
//! A *transfer* is the step that reads a source, and a *lookup* is a table in which a script finds rows. `too_new` is
//! the error for a value that only a newer coordinator can have sent.

use rowferry_core::{Fault, Result};
use rowferry_data::SqlType;
use rowferry_job::{Cursor, Lookup, OnGap, Options, Origin, Output, Program, Renames, Script, Transfer};

use crate::decoding::{decode_format, too_new};
use crate::v1;

fn encode_types(types: impl IntoIterator<Item = (String, SqlType)>) -> Vec<v1::ColumnSetting> {
    types.into_iter().map(|(column, to)| v1::ColumnSetting { column, value: to.to_string() }).collect()
}

fn decode_types<T: FromIterator<(String, SqlType)>>(types: Vec<v1::ColumnSetting>) -> Result<T> {
    types.into_iter().map(|to| Ok((to.column, to.value.parse()?))).collect()
}

impl From<Transfer> for v1::Transfer {
    fn from(transfer: Transfer) -> Self {
        Self {
            connection: transfer.connection,
            origin: Some(match transfer.origin {
                Origin::Table(table) => v1::transfer::Origin::Table(table),
                Origin::Query(query) => v1::transfer::Origin::Query(query),
                Origin::Files(files) => v1::transfer::Origin::Files(files),
                Origin::Tables(patterns) => v1::transfer::Origin::Tables(v1::TablePatterns { patterns }),
                Origin::Output => v1::transfer::Origin::Output(true),
            }),
            columns: transfer.columns,
            filter: transfer.filter,
            types: encode_types(transfer.types),
            rename: transfer.rename.0,
            format: transfer.format.map(|format| format.name().into()),
            options: transfer.options.0,
            skip_access_code: !transfer.access_code,
            cursor: transfer.cursor.map(|cursor| match cursor {
                Cursor::Column { name, lookback } => v1::Cursor {
                    column: Some(name),
                    lookback: lookback.map(|lookback| lookback.to_string()),
                    ..Default::default()
                },
                Cursor::Files => v1::Cursor::default(),
                Cursor::Journal => v1::Cursor { journal: true, ..Default::default() },
                Cursor::Diff => v1::Cursor { diff: true, ..Default::default() },
            }),
            key: transfer.key,
            may_become_empty: transfer.may_become_empty,
            min_age: transfer.min_age.try_into().ok(),
            resume_by_key: transfer.resumes,
            feeds_insert: transfer.feeds_insert,
            ignores_new_columns: transfer.ignores_new_columns,
            load_key_columns: transfer.load_key_columns,
            is_load_key_unknown: transfer.is_load_key_unknown,
            reload_on_gap: transfer.on_gap == OnGap::Reload,
            script: transfer.script.map(|script| (*script).into()),
        }
    }
}

impl TryFrom<v1::Transfer> for Transfer {
    type Error = Fault;

    fn try_from(transfer: v1::Transfer) -> Result<Self> {
        Ok(Self {
            connection: transfer.connection,
            origin: match transfer.origin.ok_or_else(too_new)? {
                v1::transfer::Origin::Table(table) => Origin::Table(table),
                v1::transfer::Origin::Query(query) => Origin::Query(query),
                v1::transfer::Origin::Files(files) => Origin::Files(files),
                v1::transfer::Origin::Tables(tables) => Origin::Tables(tables.patterns),
                v1::transfer::Origin::Output(_) => Origin::Output,
            },
            columns: transfer.columns,
            filter: transfer.filter,
            types: decode_types(transfer.types)?,
            rename: Renames(transfer.rename),
            format: decode_format(transfer.format)?,
            options: Options(transfer.options),
            access_code: !transfer.skip_access_code,
            cursor: transfer.cursor.map(decode_cursor).transpose()?,
            key: transfer.key,
            may_become_empty: transfer.may_become_empty,
            min_age: transfer.min_age.and_then(|age| age.try_into().ok()).unwrap_or_default(),
            script: decode_script(transfer.script)?,
            resumes: transfer.resume_by_key,
            feeds_insert: transfer.feeds_insert,
            ignores_new_columns: transfer.ignores_new_columns,
            load_key_columns: transfer.load_key_columns,
            is_load_key_unknown: transfer.is_load_key_unknown,
            on_gap: if transfer.reload_on_gap { OnGap::Reload } else { OnGap::Stop },
        })
    }
}

/// Reads a cursor, which says how a transfer finds new rows: by a column, in the database's log (`journal`), by comparing
/// (`diff`), or, if the message names none of these, in new files.
fn decode_cursor(v1::Cursor { column, lookback, journal, diff }: v1::Cursor) -> Result<Cursor> {
    let lookback = lookback.map(|text| text.parse()).transpose()?;
    Ok(match column {
        Some(name) => Cursor::Column { name, lookback },
        None if journal => Cursor::Journal,
        None if diff => Cursor::Diff,
        None => Cursor::Files,
    })
}

impl From<Script> for v1::Script {
    fn from(Script { program: Program { text, output }, lookups, facts: _ }: Script) -> Self {
        let lookup =
            |(name, Lookup { transfer, key })| v1::Lookup { name, transfer: Some(transfer.into()), key };
        Self {
            text,
            add: encode_types(output.add),
            drop: output.drop,
            only: encode_types(output.only),
            lookups: lookups.into_iter().map(lookup).collect(),
        }
    }
}

/// Reads a step's script. What the check of the job found out about it is not sent, so it has no `facts`.
pub(crate) fn decode_script(script: Option<v1::Script>) -> Result<Option<Box<Script>>> {
    let Some(v1::Script { text, add, drop, only, lookups }) = script else { return Ok(None) };
    let lookup = |v1::Lookup { name, transfer, key }| {
        Ok((name, Lookup { transfer: transfer.unwrap_or_default().try_into()?, key }))
    };
    let program =
        Program { text, output: Output { add: decode_types(add)?, drop, only: decode_types(only)? } };
    Ok(Some(Box::new(Script {
        program,
        lookups: lookups.into_iter().map(lookup).collect::<Result<_>>()?,
        facts: None,
    })))
}
