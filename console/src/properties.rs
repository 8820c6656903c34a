//! Each setting in force for a step, and where it comes from.

use maud::{Markup, html};
use rowferry_job::{Action, Cursor, Format, LoadType, Lookback, Map, Policy, Scd, Step, TargetSchema};
use rowferry_proto::v1;

use crate::widgets::{size, table};

/// A key of the job file, with its value and its default.
type Setting = (&'static str, String, String);

fn of_policy(policy: &Policy) -> [(&'static str, String); 7] {
    let length = |duration| humantime::format_duration(duration).to_string();
    [
        ("retries", policy.retries.to_string()),
        ("timeout", length(policy.timeout)),
        ("wait", length(policy.wait)),
        ("missing", if policy.skips_missing { "skip" } else { "fail" }.into()),
        ("rate", policy.rate.map_or("unlimited".into(), |rate| format!("{}/s", size(rate)))),
        ("on_error", if policy.reject > 0 { format!("reject: {}", policy.reject) } else { "fail".into() }),
        ("max_backlog", policy.max_backlog.to_string()),
    ]
}

fn of_scd(scd: &Scd) -> [(&'static str, String); 9] {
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

fn beside_defaults<T: Default, const N: usize>(
    own: &T,
    of: fn(&T) -> [(&'static str, String); N],
) -> Vec<Setting> {
    of(own)
        .into_iter()
        .zip(of(&T::default()))
        .map(|((name, value), (_, default))| (name, value, default))
        .collect()
}

fn of_action(action: &Action) -> Vec<Setting> {
    let flag = |name, value: bool, default: bool| (name, value.to_string(), default.to_string());
    let or = |name, value: String, default: &str| {
        (name, if value.is_empty() { default.into() } else { value }, default.into())
    };
    let format = |format: Option<Format>| format.map(|format| or("format", format.name().into(), ""));
    match action {
        Action::Transfer(transfer) => {
            let cursor = match &transfer.cursor {
                Some(Cursor::Column { name, lookback: Some(Lookback::Time(time)) }) => {
                    format!("{name}, lookback {}", humantime::format_duration(*time))
                }
                Some(Cursor::Column { name, lookback: Some(Lookback::Amount(amount)) }) => {
                    format!("{name}, lookback {amount}")
                }
                Some(Cursor::Column { name, .. }) => name.clone(),
                Some(Cursor::Files) => "files".into(),
                Some(Cursor::Journal) | None => String::new(),
            };
            let types: Vec<_> =
                transfer.types.iter().map(|(column, declared)| format!("{column}: {declared}")).collect();
            let min_age = Some(transfer.min_age).filter(|age| !age.is_zero());
            let min_age = min_age.map(|age| or("min_age", humantime::format_duration(age).to_string(), ""));
            let always = [
                or("mode", if transfer.is_journal() { "journal" } else { "" }.into(), "extract"),
                or("cursor", cursor, "none"),
                or("columns", transfer.columns.join(", "), "all"),
                or("types", types.join(", "), "the source's"),
                or("resume", if transfer.resumes { "key" } else { "" }.into(), "none"),
                flag("access_code", transfer.access_code, true),
            ];
            always.into_iter().chain(format(transfer.format)).chain(min_age).collect()
        }
        Action::Map(Map::Sql { engine, .. }) => {
            vec![or("engine", engine.clone().unwrap_or_default(), "none")]
        }
        Action::Map(Map::Shape { .. }) => Vec::new(),
        Action::Load(load) => {
            let schema = match &load.schema {
                Some(TargetSchema::Avro(_)) => "an Avro record",
                Some(TargetSchema::Columns(_)) => "a list of columns",
                None => "",
            };
            let scd = (load.load_type == LoadType::Scd).then(|| beside_defaults(&load.scd, of_scd));
            let always = [
                or("type", load.load_type.name().into(), ""),
                or("schema", schema.into(), "the input's"),
                or("key", load.key.join(", "), "the primary key"),
                or("latest_by", load.latest_by.clone().unwrap_or_default(), "none"),
                ("drift", format!("{:?}", load.drift).to_lowercase(), "fail".into()),
                flag("automap", load.automap, true),
                flag("transient", load.transient, false),
                flag("allow_empty", load.allow_empty, false),
                flag("require_empty", load.require_empty, false),
                flag("access_code", load.access_code, true),
            ];
            always.into_iter().chain(format(load.format)).chain(scd.into_iter().flatten()).collect()
        }
    }
}

/// In quotes only if it could not be seen without.
fn visible(value: &str) -> String {
    let is_plain = !value.is_empty() && value.trim() == value && !value.contains(char::is_control);
    if is_plain { value.into() } else { format!("{value:?}") }
}

/// `options` are those of the step's plan. What someone has set comes first.
pub(crate) fn of(step: &Step, options: &[v1::PlannedOption]) -> Markup {
    let own = of_action(&step.action).into_iter().chain(beside_defaults(&step.policy, of_policy)).map(
        |(name, value, default)| {
            let origin = if value == default { "default" } else { "step" };
            (name.to_owned(), value, origin)
        },
    );
    let of_files = options
        .iter()
        .map(|option| (format!("options.{}", option.name), visible(&option.value), option.origin.as_str()));
    let mut all: Vec<_> = own.chain(of_files).collect();
    all.sort_by_key(|(_, _, origin)| *origin == "default");
    let rows = html! { @for (name, value, origin) in all {
        tr.quiet[origin == "default"] { th scope="row" { (name) } td { code { (value) } } td { (origin) } }
    } };
    table("Properties", &["Option", "Value", "Origin"], rows)
}
