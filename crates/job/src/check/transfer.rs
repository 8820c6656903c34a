//! Checks the keys of a transfer, which is the step that reads a source.
//!
//! A transfer reads only new rows if it has a *cursor*, such as a column that only grows, or is a *journal*, which
//! follows the database's change log. Its *position* is how far it has read, and its *backlog* is what its loads have
//! not taken yet.

use std::time::Duration;

use serde_saphyr::Spanned;

use super::keys::{
    column_list, connection, duration_or, file_options, filter, only_if, policy, table_name, value,
};
use super::script::check_script;
use crate::context::CheckContext;
use crate::syntax::{Columns, Mode, Shorthand, StepEntry, Text};
use crate::tables::check_patterns;
use crate::yaml::{Checked, JobError, at};
use crate::{Cursor, Format, Origin, Transfer};

/// Makes the plan of a transfer. What depends on its loads is filled in once all steps are known.
pub(super) fn check_transfer(
    entry: &StepEntry,
    name: &Text,
    context: &CheckContext<'_>,
) -> Checked<Transfer> {
    let origin = check_origin(entry, name)?;
    let columns = match entry.columns.as_ref().map(|columns| (&columns.value, columns.referenced)) {
        Some((Columns::List(list), location)) => Some((list, location)),
        Some((Columns::Mapping(_), location)) => {
            return Err(JobError::new(location, "a transfer's `columns` must be a list")
                .with_hint("write it like `[a, b]`"));
        }
        None => None,
    };
    // A program's connection, or the files in a folder, may give the format.
    let format = match &entry.files {
        Some(files) if !files.value.ends_with('/') => {
            Some(at(files, Format::choose(value(&entry.format), &files.value))?)
        }
        _ => value(&entry.format),
    };
    let options = file_options(entry, matches!(origin, Origin::Files(_) | Origin::Output), format)?;
    only_if(&entry.min_age, entry.files.is_some(), "`min_age` applies to `files` only", "remove it")?;
    let cursor = check_cursor(entry)?;
    only_if(
        &entry.max_backlog,
        cursor.is_some(),
        "only a transfer with a `cursor` or a journal has a backlog",
        "remove this key",
    )?;
    only_if(
        &entry.on_gap,
        cursor.is_some(),
        "only a transfer with a `cursor` or a journal can lose its source's history",
        "remove this key",
    )?;
    only_if(
        &entry.on_gap,
        cursor != Some(Cursor::Diff) || has_mode(entry, Mode::Journal),
        "a diff needs no history, and sends a table whole by itself if it has lost its copy",
        "remove this key",
    )?;
    check_resume(entry, &origin, cursor.is_some())?;
    Ok(Transfer {
        resumes: entry.resume.is_some(),
        connection: connection(entry.from.as_ref(), "from", name)?,
        origin,
        access_code: value(&entry.access_code).unwrap_or(true),
        columns: column_list(columns)?,
        filter: filter(entry)?,
        types: value(&entry.types).unwrap_or_default(),
        rename: super::overrides::check_rename(&entry.rename, entry)?,
        cursor,
        key: check_key(&entry.key, columns.map(|(list, _)| list), entry)?,
        may_become_empty: false,
        on_gap: value(&entry.on_gap).unwrap_or_default(),
        feeds_insert: false,
        ignores_new_columns: false,
        load_key_columns: Vec::new(),
        is_load_key_unknown: false,
        script: check_script(entry, context, crate::Side::Source)?,
        min_age: duration_or(&entry.min_age, Duration::ZERO)?,
        format: value(&entry.format),
        options,
    })
}

/// Checks `mode` and `cursor`, which say how the transfer finds new rows. `None` means that it reads all each time.
fn check_cursor(entry: &StepEntry) -> Checked<Option<Cursor>> {
    if value(&entry.mode) == Some(Mode::Journal) {
        // With `false`, the key is refused whenever it is written.
        only_if(&entry.cursor, false, "a journal knows by itself what is new", "remove `cursor`")?;
        check_journal_origin(&entry.mode, entry)?;
        return Ok(Some(Cursor::Journal));
    }
    if value(&entry.mode) == Some(Mode::Diff) {
        only_if(&entry.cursor, false, "a diff finds out by itself what is new", "remove `cursor`")?;
        only_if(
            &entry.mode,
            entry.key.is_some() || entry.table.is_some() || entry.tables.is_some(),
            "a diff needs a `key`, since a query, a file or a program has none",
            "name the columns that tell its rows apart, like `key: [id]`",
        )?;
        return Ok(Some(Cursor::Diff));
    }
    let Some(cursor) = &entry.cursor else { return Ok(None) };
    Ok(Some(match &cursor.value {
        Shorthand::Short(name) if name == "files" && entry.files.is_some() => Cursor::Files,
        Shorthand::Short(name) => Cursor::Column { name: name.clone(), lookback: None },
        Shorthand::Long(keys) => Cursor::Column {
            name: keys.column.clone(),
            lookback: keys.lookback.as_ref().map(|text| at(text, text.value.parse())).transpose()?,
        },
    }))
}

/// Refuses a `mode: journal`, of the transfer `entry` or of one of its overrides, unless it has tables to follow.
pub(super) fn check_journal_origin(mode: &Option<Spanned<Mode>>, entry: &StepEntry) -> Checked<()> {
    let has_tables = entry.table.is_some() || entry.tables.is_some();
    only_if(mode, has_tables, "a journal follows a `table` or `tables`", "name them")
}

/// Returns whether the transfer or one of its overrides has this mode.
fn has_mode(entry: &StepEntry, mode: Mode) -> bool {
    let mut overrides = entry.overrides.iter().flat_map(|overrides| overrides.value.values());
    value(&entry.mode) == Some(mode) || overrides.any(|keys| value(&keys.value.mode) == Some(mode))
}

/// Checks a `key` of the transfer `entry` or of one of its overrides, with the `columns` that stand beside it.
pub(super) fn check_key(
    key: &Option<Spanned<Vec<Text>>>,
    columns: Option<&Vec<Text>>,
    entry: &StepEntry,
) -> Checked<Vec<String>> {
    only_if(
        key,
        has_mode(entry, Mode::Diff),
        "a transfer takes `key` only with `mode: diff`",
        "move it to the load",
    )?;
    let names = column_list(key.as_ref().map(|key| (&key.value, key.referenced)))?;
    let is_sent = |name: &String| columns.is_none_or(|list| list.iter().any(|column| column.value == *name));
    only_if(key, names.iter().all(is_sent), "`columns` leaves out a column of the `key`", "add it there")?;
    Ok(names)
}

/// Finds out what the transfer reads. Without any of the four keys, that is the output of the connection's program.
fn check_origin(entry: &StepEntry, name: &Text) -> Checked<Origin> {
    let origin = match (&entry.table, &entry.query, &entry.files, &entry.tables) {
        (Some(table), None, None, None) => Origin::Table(table_name(table)?),
        (None, Some(query), None, None) => Origin::Query(query.value.clone()),
        (None, None, Some(files), None) => Origin::Files(files.value.clone()),
        (None, None, None, Some(tables)) => {
            let patterns = match &tables.value {
                Shorthand::Short(pattern) => vec![pattern.clone()],
                Shorthand::Long(patterns) => patterns.clone(),
            };
            at(tables, check_patterns(&patterns))?;
            Origin::Tables(patterns)
        }
        (None, None, None, None) => Origin::Output,
        _ => {
            return Err(JobError::new(
                name.referenced,
                "a transfer reads only one of `table`, `tables`, `query` and `files`",
            )
            .with_hint("remove the others"));
        }
    };
    Ok(origin)
}

/// Refuses `resume: key` where a second attempt could not continue after the last key of the first.
fn check_resume(entry: &StepEntry, origin: &Origin, has_cursor: bool) -> Checked<()> {
    only_if(
        &entry.resume,
        matches!(origin, Origin::Table(_) | Origin::Tables(_)),
        "`resume: key` needs a `table` or `tables`, and an unchanged file resumes by itself",
        "remove it",
    )?;
    only_if(
        &entry.resume,
        !has_cursor,
        "a position stands for one moment, and rows that `resume: key` reads are of several",
        "remove it",
    )?;
    only_if(
        &entry.resume,
        entry.script.is_none() && policy(entry)?.reject == 0,
        "`resume: key` cannot carry over a script's buffers or rejected rows",
        "move `script` and `on_error` to the load",
    )
}
