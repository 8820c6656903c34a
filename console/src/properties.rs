//! The tab Properties of a step's page. It lists each setting in force, and says whether the job file sets it.
//!
//! A plan is a dry run of the step, which reports the options that its file would be read or written with.

use std::time::Duration;

use maud::{Markup, html};
use rowferry_job::{
    Action, Cursor, Load, LoadType, Lookback, Map, Policy, Scd, Step, TargetSchema, Transfer,
};
use rowferry_proto::v1;

use crate::widgets::{format_bytes, table};

/// The origin of a setting that nobody has changed.
const DEFAULT: &str = "default";

/// One row of the table.
struct Property {
    name: String,
    value: String,
    /// Where the value comes from: [`DEFAULT`], `step`, or for a file's option whatever the plan says.
    origin: String,
}

impl Property {
    /// Makes the row for a key of the job file. A key counts as set if its value is not the default.
    fn new(name: &str, value: impl ToString, default: impl ToString) -> Self {
        let value = value.to_string();
        let origin = if value == default.to_string() { DEFAULT } else { "step" };
        Self { name: name.into(), value, origin: origin.into() }
    }

    /// Makes the row for a key that may be left out. An empty value is shown as the words `when_empty`.
    fn optional(name: &str, value: &str, when_empty: &str) -> Self {
        Self::new(name, if value.is_empty() { when_empty } else { value }, when_empty)
    }

    /// Makes the row for a key that is listed only if the job file sets it.
    fn stated(name: &str, value: impl ToString) -> Self {
        Self::new(name, value, "")
    }
}

/// Makes the table, with the settings that someone has changed first. `options` are those of the step's plan.
pub(crate) fn properties_table(step: &Step, options: &[v1::PlannedOption]) -> Markup {
    let mut properties = match &step.action {
        Action::Transfer(transfer) => transfer_properties(transfer),
        Action::Map(Map::Sql { engine, .. }) => {
            vec![Property::optional("engine", engine.as_deref().unwrap_or_default(), "none")]
        }
        Action::Map(Map::Shape { .. } | Map::Route(_)) => Vec::new(),
        Action::Load(load) => load_properties(load),
    };
    properties.extend(compare_with_defaults(&step.policy, policy_values));
    for option in options {
        properties.push(Property {
            name: format!("options.{}", option.name),
            value: quote_if_invisible(&option.value),
            origin: option.origin.clone(),
        });
    }
    properties.sort_by_key(|property| property.origin == DEFAULT);
    let rows = html! {
        @for Property { name, value, origin } in properties {
            tr.quiet[origin == DEFAULT] { th scope="row" { (name) } td { code { (value) } } td { (origin) } }
        }
    };
    table("Properties", &["Option", "Value", "Origin"], rows)
}

/// Lists a transfer's own settings. The third argument of a row is its default.
fn transfer_properties(transfer: &Transfer) -> Vec<Property> {
    let types: Vec<_> =
        transfer.types.iter().map(|(column, declared)| format!("{column}: {declared}")).collect();
    let mode = match transfer.cursor {
        Some(Cursor::Journal) => "journal",
        Some(Cursor::Diff) => "diff",
        _ => "extract",
    };
    let mut properties = vec![
        Property::new("mode", mode, "extract"),
        Property::optional("cursor", &describe_cursor(transfer.cursor.as_ref()), "none"),
        Property::optional("columns", &transfer.columns.join(", "), "all"),
        Property::optional("types", &types.join(", "), "the source's"),
        Property::new("resume", if transfer.resumes { "key" } else { "none" }, "none"),
        Property::new("access_code", transfer.access_code, true),
    ];
    if transfer.is_diff() {
        properties.push(Property::optional("key", &transfer.key.join(", "), "the source's"));
    }
    if let Some(format) = transfer.format {
        properties.push(Property::stated("format", format.name()));
    }
    if !transfer.min_age.is_zero() {
        properties.push(Property::stated("min_age", as_in_job_file(transfer.min_age)));
    }
    properties
}

/// Describes the key `cursor`. A journal or a diff is shown under `mode` instead.
fn describe_cursor(cursor: Option<&Cursor>) -> String {
    match cursor {
        Some(Cursor::Column { name, lookback }) => match lookback {
            Some(Lookback::Time(time)) => format!("{name}, lookback {}", as_in_job_file(*time)),
            Some(Lookback::Amount(amount)) => format!("{name}, lookback {amount}"),
            None => name.clone(),
        },
        Some(Cursor::Files) => "files".into(),
        Some(Cursor::Journal | Cursor::Diff) | None => String::new(),
    }
}

/// Lists a load's own settings. The third argument of a row is its default.
fn load_properties(load: &Load) -> Vec<Property> {
    let schema = match &load.schema {
        Some(TargetSchema::Avro(_)) => "an Avro record",
        Some(TargetSchema::Columns(_)) => "a list of columns",
        None => "",
    };
    let mut properties = vec![
        Property::stated("type", load.load_type.name()),
        Property::optional("schema", schema, "the input's"),
        Property::optional("key", &load.key.join(", "), "the primary key"),
        Property::optional("latest_by", load.latest_by.as_deref().unwrap_or_default(), "none"),
        Property::new("drift", format!("{:?}", load.drift).to_lowercase(), "fail"),
        Property::new("automap", load.automap, true),
        Property::new("transient", load.transient, false),
        Property::new("allow_empty", load.allow_empty, false),
        Property::new("require_empty", load.require_empty, false),
        Property::new("access_code", load.access_code, true),
    ];
    if let Some(format) = load.format {
        properties.push(Property::stated("format", format.name()));
    }
    if load.load_type == LoadType::Scd {
        properties.extend(compare_with_defaults(&load.scd, scd_values));
    }
    properties
}

/// Makes rows for a group of settings. `list_values` gives their names and values, and is also asked for the defaults.
fn compare_with_defaults<T: Default, const N: usize>(
    settings: &T,
    list_values: fn(&T) -> [(&'static str, String); N],
) -> Vec<Property> {
    let defaults = list_values(&T::default());
    let pairs = list_values(settings).into_iter().zip(defaults);
    pairs.map(|((name, value), (_, default))| Property::new(name, value, default)).collect()
}

/// Lists the settings that every kind of step has.
fn policy_values(policy: &Policy) -> [(&'static str, String); 7] {
    [
        ("retries", policy.retries.to_string()),
        ("timeout", as_in_job_file(policy.timeout)),
        ("wait", as_in_job_file(policy.wait)),
        ("missing", if policy.skips_missing { "skip" } else { "fail" }.into()),
        ("rate", policy.rate.map_or("unlimited".into(), |rate| format!("{}/s", format_bytes(rate)))),
        ("on_error", if policy.reject > 0 { format!("reject: {}", policy.reject) } else { "fail".into() }),
        ("max_backlog", policy.max_backlog.to_string()),
    ]
}

/// Lists the settings of a load that keeps a slowly changing dimension.
fn scd_values(scd: &Scd) -> [(&'static str, String); 9] {
    let or_none = |value: String| if value.is_empty() { "none".into() } else { value };
    let previous: Vec<_> = scd.previous.iter().map(|(column, other)| format!("{column}: {other}")).collect();
    [
        ("scd.overwrite", or_none(scd.overwrite.join(", "))),
        ("scd.previous", or_none(previous.join(", "))),
        ("scd.effective", scd.effective.clone().unwrap_or("the time of the load".into())),
        ("scd.close_missing", scd.close_missing.to_string()),
        ("scd.surrogate_key", or_none(scd.surrogate_key.clone().unwrap_or_default())),
        ("scd.version", or_none(scd.version.clone().unwrap_or_default())),
        ("scd.valid_from", scd.valid_from.clone()),
        ("scd.valid_to", scd.valid_to.clone()),
        ("scd.is_current", scd.is_current.clone()),
    ]
}

/// Writes a duration exactly, as in `1h 30m`.
fn as_in_job_file(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// Quotes a value that could not be seen otherwise, such as a tab for a delimiter.
fn quote_if_invisible(value: &str) -> String {
    let is_plain = !value.is_empty() && value.trim() == value && !value.contains(char::is_control);
    if is_plain { value.into() } else { format!("{value:?}") }
}
