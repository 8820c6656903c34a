//! Checks the keys of a load, which is the step that writes a table or a file.

use std::collections::HashSet;

use indexmap::IndexMap;
use rowferry_core::terms::in_job_or_copy;

use super::keys::{column_list, connection, file_options, only_if, table_name, value};
use super::script::check_script;
use crate::context::CheckContext;
use crate::load::is_stored_schema;
use crate::syntax::{Columns, Shorthand, StepEntry, Text};
use crate::tables::TABLE;
use crate::yaml::{Checked, JobError, at};
use crate::{Destination, Format, Load, LoadType, TargetSchema, sql};

/// Makes the plan of a load that takes the rows of the step `input`.
pub(super) fn check_load(
    entry: &StepEntry,
    name: &Text,
    context: &CheckContext<'_>,
    input: &crate::Step,
) -> Checked<Load> {
    let has_tables = input.has_tables;
    let load_type = entry.load_type.as_ref().ok_or_else(|| {
        JobError::new(name.referenced, "this load has no `type`")
            .with_hint("add one of insert, replace, update, upsert, delete, scd and apply")
    })?;
    let (destination, format) = check_destination(entry, name, load_type, has_tables)?;
    only_if(&entry.transient, !has_tables, "a load of `tables` cannot be transient", "remove this key")?;
    only_if(
        &entry.schema,
        !has_tables,
        "`schema` describes one table, and this load has several",
        "remove it",
    )?;
    only_if(&entry.scd, load_type.value == LoadType::Scd, "`scd` applies to `type: scd` only", "remove it")?;
    only_if(
        &entry.latest_by,
        load_type.value.is_keyed(),
        "`latest_by` applies to loads that match rows by key",
        "remove it",
    )?;
    let options = file_options(entry, format.is_some(), format)?;
    // `of_fleet` is set by the caller. `access_code` says to run the connection's `on_connect`, as is the default.
    let load = Load {
        connection: connection(entry.to.as_ref(), "to", name)?,
        destination,
        access_code: value(&entry.access_code).unwrap_or(true),
        load_type: load_type.value,
        of_changes: input.has_changes,
        of_fleet: false,
        script: check_script(entry, context, crate::Side::Target)?,
        key: column_list(entry.key.as_ref().map(|key| (&key.value, key.referenced)))?,
        columns: check_mapping(entry)?,
        automap: value(&entry.automap).unwrap_or(true),
        drift: value(&entry.drift).unwrap_or_default(),
        latest_by: value(&entry.latest_by),
        scd: value(&entry.scd).unwrap_or_default(),
        schema: check_schema(entry, context)?,
        transient: value(&entry.transient).unwrap_or(false),
        allow_empty: value(&entry.allow_empty).unwrap_or(false),
        require_empty: value(&entry.require_empty).unwrap_or(false),
        format: value(&entry.format),
        options,
    };
    let needs_rows = load.transient && matches!(load.load_type, LoadType::Update | LoadType::Delete);
    only_if(
        &entry.transient,
        !needs_rows,
        "a transient target starts empty, so this `type` would do nothing",
        "use `insert`",
    )?;
    let is_one_text_file = format.is_some_and(Format::is_text)
        && matches!(&load.destination, Destination::File(file) if !file.ends_with('/'));
    // A ledger is the target's own record of what each load has committed. It also stores X, the table that a script
    // keeps between runs.
    let has_ledger = !load.transient && !is_one_text_file;
    let keeps_x = load.script.as_ref().is_some_and(|script| script.keeps_x());
    only_if(
        &entry.script,
        has_ledger || !keeps_x,
        "this target has no ledger to keep X in",
        "use V, or move the script to the transfer",
    )?;
    let links_something = load.automap || load.columns.values().any(Option::is_some);
    only_if(&entry.automap, links_something, "with `automap: false` nothing is linked", "add `columns`")?;
    if let Some(column) = column_with_two_roles(&load) {
        let location = entry.scd.as_ref().map_or(load_type.referenced, |scd| scd.referenced);
        return Err(JobError::new(location, format!("column `{column}` has two roles in `key` and `scd`"))
            .with_hint("give it one"));
    }
    Ok(load)
}

/// Finds a column that `key` and `scd` name more than once between them.
fn column_with_two_roles(load: &Load) -> Option<&str> {
    let from_input = load.key.iter().chain(&load.scd.overwrite).chain(load.scd.previous.keys());
    let mut named = HashSet::new();
    from_input.map(String::as_str).chain(load.managed_columns()).find(|column| !named.insert(*column))
}

/// Checks `table` and `file`, and returns the target, with its format if it is a file. Without either key, the target
/// is the table with the step's name, or for several tables each one's own name.
fn check_destination(
    entry: &StepEntry,
    name: &Text,
    load_type: &serde_saphyr::Spanned<LoadType>,
    has_tables: bool,
) -> Checked<(Destination, Option<Format>)> {
    let written = entry.file.as_ref().or(entry.table.as_ref()).unwrap_or(name);
    let refuse = |cause: &str, hint: &str| Err(JobError::new(written.referenced, cause).with_hint(hint));
    match (has_tables, written.value.contains(TABLE)) {
        (true, false) if entry.file.is_none() && entry.table.is_none() => {
            return Ok((Destination::Table(TABLE.into()), None));
        }
        (true, false) => {
            return refuse(
                "the input has several tables",
                "put {table} into this name, in quotes, as in 'copy_of_{table}'",
            );
        }
        (false, true) => {
            return refuse(
                "{table} stands for each of a transfer's `tables`, and the input is one table",
                "write its name",
            );
        }
        _ => {}
    }
    let Some(file) = &entry.file else { return Ok((Destination::Table(table_name(written)?), None)) };
    let format = at(file, Format::choose(value(&entry.format), &file.value))?;
    let not_keyed = |what: &str| {
        Err(JobError::new(load_type.referenced, format!("{what} takes `insert` and `replace`"))
            .with_hint("use one, or load a single Avro or Parquet file"))
    };
    match format {
        _ if entry.table.is_some() => refuse("a load writes `table` or `file`, not both", "remove one"),
        Format::Xlsx => refuse("rowferry only reads xlsx", "write a .csv file, which spreadsheets open"),
        _ if !format.is_text() && crate::split_compression(&file.value).1.is_some() => refuse(
            "Avro and Parquet files are compressed inside",
            in_job_or_copy(
                "drop the last ending, and set the option `compression`",
                "drop the last ending, and set --to-option compression=CODEC",
            ),
        ),
        _ if load_type.value.is_keyed() && file.value.ends_with('/') => not_keyed("a folder"),
        _ if load_type.value.is_keyed() && format.is_text() => not_keyed("a text file"),
        _ => Ok((Destination::File(file.value.clone()), Some(format))),
    }
}

/// Checks `schema`, which lists columns, or names an Avro file or a stored schema.
fn check_schema(entry: &StepEntry, context: &CheckContext<'_>) -> Checked<Option<TargetSchema>> {
    let Some(schema) = &entry.schema else { return Ok(None) };
    let problem = |cause: String| JobError::new(schema.referenced, cause);
    match &schema.value {
        Shorthand::Short(name) => match context.attachments.get(name) {
            Some(text) if is_stored_schema(name) => at(schema, text.parse().map(Some)),
            Some(text) => at(
                schema,
                TargetSchema::avro(text).map(Some).map_err(|fault| fault.within(format_args!("`{name}`"))),
            ),
            // The coordinator attaches a stored schema later, so only its name can be checked now.
            None if is_stored_schema(name) => {
                at(schema, rowferry_core::check_name("schema", name)).map(|()| None)
            }
            None => {
                Err(problem(format!("the file `{name}` did not come with the job"))
                    .with_hint("send it along"))
            }
        },
        Shorthand::Long(columns) if columns.is_empty() => {
            Err(problem("the schema is empty".into()).with_hint("add a column"))
        }
        Shorthand::Long(columns) => {
            let mut parsed = IndexMap::new();
            for (name, written) in columns {
                parsed.insert(name.clone(), at(written, written.value.parse())?);
            }
            Ok(Some(TargetSchema::Columns(parsed)))
        }
    }
}

/// Checks `columns`, which gives each listed target column an expression, or `null` to leave it unfilled.
fn check_mapping(entry: &StepEntry) -> Checked<IndexMap<String, Option<String>>> {
    let Some(columns) = &entry.columns else { return Ok(IndexMap::new()) };
    let Columns::Mapping(mapping) = &columns.value else {
        return Err(JobError::new(
            columns.referenced,
            "a load's `columns` gives each target column an expression",
        )
        .with_hint("write it like `{ target: input }`"));
    };
    let link = |(column, source): (&String, &Text)| match source.value.as_str() {
        "" | "~" | "null" | "Null" | "NULL" => Ok((column.clone(), None)),
        expression => {
            at(source, sql::expression(expression)).map(|_| (column.clone(), Some(expression.to_owned())))
        }
    };
    mapping.iter().map(link).collect()
}
