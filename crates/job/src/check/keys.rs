//! Checks the keys that several kinds of step share, and has the small tools that all checks of keys use.
//!
//! A *key* here is a YAML key of the job file.

use std::collections::HashSet;
use std::time::Duration;

use rowferry_core::check_name;
use serde_saphyr::{Location, Spanned};

use crate::syntax::{Shorthand, StepEntry, Text};
use crate::yaml::{Checked, JobError, at, parse_duration};
use crate::{Format, Options, Policy, TableName, parse_rate, sql};

/// Returns the value of an optional key, without its location.
pub(super) fn value<T: Clone>(key: &Option<Spanned<T>>) -> Option<T> {
    key.as_ref().map(|key| key.value.clone())
}

/// Refuses a key that is written where it does not apply.
pub(super) fn only_if<T>(key: &Option<Spanned<T>>, applies: bool, cause: &str, hint: &str) -> Checked<()> {
    match key {
        Some(key) if !applies => Err(JobError::new(key.referenced, cause).with_hint(hint)),
        _ => Ok(()),
    }
}

/// Checks the required key that names a connection, such as `from`. If it is missing, the error points at `step`.
pub(super) fn connection(named: Option<&Text>, key: &str, step: &Text) -> Checked<String> {
    let named = named.ok_or_else(|| {
        JobError::new(step.referenced, format!("this step has no `{key}`"))
            .with_hint("add it with a connection's name")
    })?;
    if named.value.contains("://") {
        return Err(JobError::new(named.referenced, "jobs name connections and hold no URLs")
            .with_hint("declare it in connections.yaml and put its name here"));
    }
    at(named, check_name("connection", &named.value))?;
    Ok(named.value.clone())
}

/// Checks the name of a table, and returns it as it was written.
pub(super) fn table_name(table: &Text) -> Checked<String> {
    let name = at(table, crate::agent_values::with_stand_ins(&table.value))?;
    at(table, name.parse::<TableName>()).map(|_| table.value.clone())
}

/// Checks the syntax of `where`.
pub(super) fn filter(entry: &StepEntry) -> Checked<Option<String>> {
    let Some(filter) = &entry.filter else { return Ok(None) };

    at(filter, sql::expression(&filter.value)).map(|_| Some(filter.value.clone()))
}

/// Checks that a list of columns, if there is one, is not empty and names none twice.
pub(super) fn column_list(list: Option<(&Vec<Text>, Location)>) -> Checked<Vec<String>> {
    let Some((list, location)) = list else { return Ok(Vec::new()) };
    if list.is_empty() {
        return Err(
            JobError::new(location, "the list is empty").with_hint("name a column, or remove the key")
        );
    }
    let mut listed = HashSet::new();
    if let Some(again) = list.iter().find(|column| !listed.insert(&column.value)) {
        return Err(JobError::new(again.referenced, format!("`{}` is listed twice", again.value))
            .with_hint("remove one"));
    }
    Ok(list.iter().map(|column| column.value.clone()).collect())
}

/// Checks `format` and `options`. If the format is not known yet, an option must suit some format.
pub(super) fn file_options(entry: &StepEntry, has_files: bool, format: Option<Format>) -> Checked<Options> {
    only_if(&entry.format, has_files, "`format` applies to files only", "remove it")?;
    only_if(&entry.options, has_files, "`options` apply to files only", "remove them")?;
    let mut options = Options::default();
    for (key, setting) in entry.options.iter().flat_map(|options| &options.value) {
        at(
            setting,
            match format {
                Some(format) => format.check_option(key, &setting.value),
                None => Format::check_any_option(key, &setting.value),
            },
        )?;
        options.0.insert(key.clone(), setting.value.clone());
    }
    Ok(options)
}

/// Reads `rate` as bytes a second.
fn rate(key: &Text) -> Checked<u64> {
    parse_rate(&key.value).ok_or_else(|| {
        JobError::new(key.referenced, "`rate` is bytes a second, at least 1kB/s")
            .with_hint("write it like `5MB/s`")
    })
}

/// Checks the keys that set a step's limits, and fills in their defaults.
pub(super) fn policy(entry: &StepEntry) -> Checked<Policy> {
    let default = Policy::default();
    let timeout = duration_or(&entry.timeout, default.timeout)?;
    let wait = duration_or(&entry.wait, default.wait)?.min(timeout);
    let reject = match entry.on_error.as_ref().map(|key| (&key.value, key.referenced)) {
        Some((Shorthand::Short(word), location)) if word != "fail" => {
            return Err(JobError::new(
                location,
                "`on_error` is `fail`, or `{ reject: N }` to keep up to N bad rows aside",
            ));
        }
        Some((Shorthand::Long(keys), _)) => keys.reject,
        _ => 0,
    };
    let max_backlog = value(&entry.max_backlog).map_or(default.max_backlog, Into::into);
    Ok(Policy {
        retries: value(&entry.retries).unwrap_or(default.retries),
        timeout,
        wait,
        skips_missing: value(&entry.missing) == Some(crate::syntax::Missing::Skip),
        rate: entry.rate.as_ref().map(rate).transpose()?,
        reject,
        max_backlog,
    })
}

/// Reads a key that holds a length of time.
pub(super) fn duration_or(key: &Option<Text>, default: Duration) -> Checked<Duration> {
    match key {
        Some(key) => at(key, parse_duration(&key.value)),
        None => Ok(default),
    }
}
