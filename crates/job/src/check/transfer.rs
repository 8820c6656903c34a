//! Checks the keys of a transfer, which is the step that reads a source.
//!
//! A transfer reads only new rows if it has a *cursor*, such as a column that only grows, or is a *journal*, which
//! follows the database's change log. Its *position* is how far it has read, and its *backlog* is what its loads have
//! not taken yet.

use std::time::Duration;

use super::keys::{
    column_list, connection, duration_or, file_options, filter, only_if, policy, table_name, value,
};
use super::script::check_script;
use crate::context::CheckContext;
use crate::syntax::{Columns, Shorthand, StepEntry, Text};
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
    if entry.mode.as_ref().is_some_and(|mode| mode.value == crate::syntax::Mode::Journal) {
        // With `false`, the key is refused whenever it is written.
        only_if(&entry.cursor, false, "a journal knows by itself what is new", "remove `cursor`")?;
        only_if(
            &entry.mode,
            entry.table.is_some() || entry.tables.is_some(),
            "a journal follows a `table` or `tables`",
            "name them",
        )?;
        return Ok(Some(Cursor::Journal));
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
