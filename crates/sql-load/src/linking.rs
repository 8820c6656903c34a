//! Decides which input column feeds which target column, by their names and by a load's `columns`, `automap` and
//! `drift`. Such a pair is called a link. Drift is an input column that the target lacks.

pub(crate) mod fit;

use arrow::datatypes::{Field, Schema};
use rowferry_core::terms::{IN_A_MAP, in_job_or_copy};
use rowferry_core::{Fault, Result, fault, find_column, suggest};
use rowferry_data::{Rows, Tags, changes};
use rowferry_formats::avro_columns;
use rowferry_job::{Drift, Load, LoadType, NewColumn, TargetSchema, sql};

use crate::TargetColumn;

/// What a load's settings make of one input column, from the strongest claim to the weakest. The expressions of
/// `columns` have been computed by now, each into an input column with its target's name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// `columns` links the column.
    Stated,
    /// The column is linked by name, and is drift if the target lacks it.
    Automatic,
    /// The column is linked by name. An expression or an ordering uses it, so the target may lack it.
    Used,
    /// As `Used`, but a new target has the column only under the name that `columns` gives it.
    Renamed,
    Unlinked,
}

/// Decides whether the input column `name` is linked, and how strong its claim to a target column is.
fn role(load: &Load, name: &str) -> Role {
    let mut expressions = load.columns.values().flatten();
    let orders_rows =
        [&load.latest_by, &load.scd.effective].into_iter().flatten().any(|column| column == name);
    match load.columns.get(name) {
        Some(Some(_)) => Role::Stated,
        Some(None) => Role::Unlinked,
        None if !load.automap => Role::Unlinked,
        // These are the columns, such as `_op`, that describe a change read from a database's log.
        None if load.of_changes && changes::COLUMNS.contains(&name) => match load.load_type {
            LoadType::Insert if new_name(load, name).is_none() => Role::Used,
            LoadType::Scd => Role::Unlinked,
            _ => Role::Renamed,
        },
        None if new_name(load, name).is_some() => Role::Renamed,
        None if orders_rows || expressions.any(|text| sql::words(text).iter().any(|word| word == name)) => {
            Role::Used
        }
        None => Role::Automatic,
    }
}

/// Finds the target column that `columns` fills with this input column as it is.
pub(crate) fn new_name<'a>(load: &'a Load, name: &str) -> Option<&'a String> {
    let is_source = |text: &String| sql::column_name(text).is_some_and(|column| column == name);
    load.columns.iter().find(|(_, text)| text.as_ref().is_some_and(is_source)).map(|(target, _)| target)
}

/// Returns the input's key under the target's names. It is empty if one of its columns does not reach the target.
pub(crate) fn input_key(load: &Load, key: &[String]) -> Vec<String> {
    let mut names = Vec::new();
    for part in key {
        match new_name(load, part) {
            Some(name) => names.push(name.clone()),
            None if matches!(role(load, part), Role::Automatic | Role::Used) => names.push(part.clone()),
            None => return Vec::new(),
        }
    }
    names
}

/// Chooses the key of a new target, where `input` is the input's key. `key` may name a column as the input does.
pub(crate) fn new_key(load: &Load, input: &[String]) -> Vec<String> {
    let renamed = |part: &String| match new_name(load, part) {
        Some(name) if !load.columns.contains_key(part) => name.clone(),
        _ => part.clone(),
    };
    // Inserting a log's changes makes an audit log, which has many rows for one of the source's keys.
    let is_audit_log = load.of_changes && load.load_type == LoadType::Insert;
    if load.key.is_empty() && !is_audit_log {
        input_key(load, input)
    } else {
        load.key.iter().map(renamed).collect()
    }
}

/// Lists the columns that a new target gets: those of the load's `schema`, or else of the input.
pub fn new_columns(load: &Load, input: &Schema) -> Result<Vec<Field>> {
    let declare = |(name, column): (&String, &NewColumn)| {
        Field::new(name, column.sql_type.data_type(), column.nullable).with_meaning(column.sql_type)
    };
    match &load.schema {
        Some(TargetSchema::Columns(columns)) => return Ok(columns.iter().map(declare).collect()),
        Some(TargetSchema::Avro(json)) => {
            let columns = avro_columns(json).map_err(|fault| fault.within("`schema`"))?;
            return Ok(columns.fields().iter().map(|field| field.as_ref().clone()).collect());
        }
        None => {}
    }
    let names = input.fields().iter().map(|field| field.name().as_str());
    for column in load.columns.keys() {
        find_column(column, names.clone()).map_err(|fault| fault.within("`columns`"))?;
    }
    let fields = input.fields().iter().filter(|field| role(load, field.name()) <= Role::Used);
    // A site that comes later may lack a column, or have NULL in it. A folder gathers sites without being `of_fleet`.
    let is_folder = load.destination.name().ends_with('/');
    let gathers_sites =
        load.of_fleet || is_folder && input.fields().iter().any(|field| field.holds_agent_names());
    let for_target = |field: &Field| {
        let is_nullable = field.is_nullable() || gathers_sites && !field.holds_agent_names();
        without_default(field).with_nullable(is_nullable)
    };
    Ok(fields.map(|field| for_target(field)).collect())
}

/// Removes the default that a column has brought from a file, since it does not apply to the target.
pub(crate) fn without_default(field: &Field) -> Field {
    field.clone().with_default(None)
}

/// The result of [`link`]. Input columns are given by their indexes.
pub struct Links {
    /// For each target column, the input column that feeds it.
    pub sources: Vec<Option<usize>>,
    /// The input columns that `drift: add` wants added to the target.
    pub to_add: Vec<usize>,
}

/// Links the input to the columns named `targets`, and fails on drift that the load does not allow.
pub fn link(load: &Load, input: &Schema, targets: &[&str]) -> Result<Links> {
    let known = targets.iter().copied().chain(input.fields().iter().map(|field| field.name().as_str()));
    for column in load.columns.keys() {
        find_column(column, known.clone()).map_err(|fault| fault.within("`columns`"))?;
    }
    let mut inputs: Vec<_> = input
        .fields()
        .iter()
        .enumerate()
        .map(|(index, field)| (index, field.name().as_str(), role(load, field.name())))
        .collect();
    inputs.retain(|(.., role)| *role != Role::Unlinked);
    // The stronger claim to a target column comes first.
    inputs.sort_by_key(|(_, name, role)| (*role != Role::Stated, !targets.contains(name), *role));

    let mut links = Links { sources: vec![None; targets.len()], to_add: Vec::new() };
    let mut is_stated = vec![false; targets.len()];
    for (index, name, role) in inputs {
        match find_target(targets, name) {
            Some(target) if is_stated[target] || load.columns.get(targets[target]) == Some(&None) => {}
            Some(target) if links.sources[target].is_none() => {
                links.sources[target] = Some(index);
                is_stated[target] = role == Role::Stated;
            }
            _ if role > Role::Automatic || role == Role::Automatic && ignores_drift(load) => {}
            _ if load.drift.adds_columns() => links.to_add.push(index),
            _ => {
                let fix = suggest(name, targets);
                let drift = if role == Role::Stated { "add" } else { "add or ignore" };
                return Err(fault!(SchemaMismatch, "the target has no column for `{name}`").with_hint(
                    in_job_or_copy(
                        format!("link it with `columns` ({fix}), or set `drift` to {drift}"),
                        format!("add it to the target, or rename it or leave it out {IN_A_MAP} ({fix})"),
                    ),
                ));
            }
        }
    }
    links.to_add.sort_unstable();
    Ok(links)
}

/// Finds the target column with this name, or else the only one that differs from it in case.
fn find_target(targets: &[&str], name: &str) -> Option<usize> {
    if let Some(exact) = targets.iter().position(|target| *target == name) {
        return Some(exact);
    }
    let alike: Vec<_> =
        (0..targets.len()).filter(|index| targets[*index].to_lowercase() == name.to_lowercase()).collect();
    if let [only] = alike[..] { Some(only) } else { None }
}

/// Says how a comparison of the input with an existing target pairs their columns. It returns the index of each linked
/// target column with that of its input column, and then the target columns by which rows are matched.
pub fn matched(load: &Load, input: &Rows, target: &Rows) -> Result<(Vec<[usize; 2]>, Vec<usize>)> {
    let names: Vec<&str> = target.schema.fields().iter().map(|field| field.name().as_str()).collect();
    let sources = link(&Load { drift: Drift::Ignore, ..load.clone() }, &input.schema, &names)?.sources;
    let links: Vec<(usize, usize)> =
        sources.into_iter().enumerate().filter_map(|(column, source)| Some((column, source?))).collect();
    let find = |part: &String| {
        let by_input = || links.iter().find(|(_, source)| input.schema.field(*source).name() == part);
        Some(links.iter().find(|(column, _)| names[*column] == part).or_else(by_input)?.0)
    };
    let target_key =
        target.key.iter().filter(|part| !load.managed_columns().contains(&part.as_str())).cloned().collect();
    // The candidates, in order: the job's `key` alone, the target's primary key, and the input's.
    let keys: [Vec<String>; 3] = [new_key(load, &[]), target_key, input_key(load, &input.key)];
    let key = keys.iter().filter(|key| !key.is_empty()).find_map(|key| key.iter().map(find).collect());
    Ok((links.into_iter().map(Into::into).collect(), key.unwrap_or_default()))
}

/// Says whether the target may lack input columns. A delete needs nothing but keys.
fn ignores_drift(load: &Load) -> bool {
    load.drift == Drift::Ignore || load.load_type == LoadType::Delete
}

/// The fault for a target column that needs a value and gets none.
pub fn unfed(column: &str) -> Fault {
    fault!(
        SchemaMismatch,
        "the target's column `{column}` needs a value, and no input column is linked to it"
    )
    .with_hint(in_job_or_copy(
        "give it one with `columns`",
        "give it a default in the target, or a value with --query or in a job file's `columns`",
    ))
}

/// The fault for an input column that is linked to one which the load fills in by itself, such as `valid_from`.
pub(crate) fn managed_is_fed(column: &str) -> Fault {
    fault!(SchemaMismatch, "the load fills in `{column}` by itself, and the input has it too").with_hint(
        in_job_or_copy(
            "unlink it in `columns`, or give it another name in `scd`",
            "leave it out with --query, or give it another name in a job file's `scd`",
        ),
    )
}

/// Links the input to a table's columns, and returns the index of the input column that feeds each.
pub(crate) fn sources_of(
    load: &Load,
    input: &Schema,
    columns: &[TargetColumn],
) -> Result<Vec<Option<usize>>> {
    let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
    Ok(link(load, input, &names)?.sources)
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;
    use rowferry_job::{Action, Job};

    use super::*;

    /// For each target column the input column that feeds it or `-`, then the columns to add.
    fn links(keys: &str, inputs: &str, targets: &str) -> Option<String> {
        let job = format!(
            "name: j\nsteps:\n- {{ transfer: a, from: s, table: t }}\n- {{ load: l, to: t, type: insert, {keys} }}"
        );
        let Action::Load(load) = Job::parse(&job).unwrap().steps.remove(1).action else { panic!() };
        let schema = Schema::new(
            inputs.split(' ').map(|name| Field::new(name, DataType::Utf8, true)).collect::<Vec<_>>(),
        );
        let Links { sources, to_add } = link(&load, &schema, &targets.split(' ').collect::<Vec<_>>()).ok()?;
        let names = sources
            .into_iter()
            .chain(to_add.into_iter().map(Some))
            .map(|index| index.map_or("-", |index| schema.field(index).name()));
        Some(names.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn columns_link_as_the_keys_say_and_ignore_case_only_where_that_is_unambiguous() {
        for (keys, inputs, targets, expected) in [
            ("", "Name id", "id extra name", Some("id - Name")),
            ("", "KEY key", "key KEY", Some("key KEY")),
            ("", "KEY key", "key", None),
            ("", "Key", "key KEY", None),
            ("", "KEY Key", "key", None),
            ("", "a b", "a", None),
            ("drift: ignore", "a b", "a", Some("a")),
            ("drift: add", "a b", "a", Some("a b")),
            ("columns: { c: b + 1 }", "a b c", "a c", Some("a c")),
            ("columns: { c: b }", "a b c", "a b c", Some("a b c")),
            ("columns: { c: b }, automap: false", "a b c", "a b c", Some("- - c")),
            ("columns: { c: b }, drift: ignore", "a b c", "a", None),
            ("columns: { B: null }", "a b", "a B", Some("a -")),
            ("columns: { b: null }", "a b", "a", Some("a")),
            ("columns: { typo: null }", "a b", "a b", None),
            ("columns: { A: b }", "a b A", "A", Some("A")),
        ] {
            assert_eq!(links(keys, inputs, targets).as_deref(), expected, "{keys}: {inputs} into {targets}");
        }
    }
}
