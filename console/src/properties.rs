//! Each setting in force for a step, and where it comes from.

use maud::{Markup, html};
use rowferry_job::{Action, Cursor, Lookback, Policy, Step};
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

fn of_action(action: &Action) -> Vec<Setting> {
    let flag = |name, value: bool, default: bool| (name, value.to_string(), default.to_string());
    let or = |name, value: String, default: &str| {
        (name, if value.is_empty() { default.into() } else { value }, default.into())
    };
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
            vec![
                or("mode", if transfer.is_journal() { "journal" } else { "" }.into(), "extract"),
                or("cursor", cursor, "none"),
                or("columns", transfer.columns.join(", "), "all"),
                or("types", types.join(", "), "the source's"),
                or("resume", if transfer.resumes { "key" } else { "" }.into(), "none"),
                flag("access_code", transfer.access_code, true),
            ]
        }
        Action::Map(_) => Vec::new(),
        Action::Load(load) => vec![
            or("key", load.key.join(", "), "the primary key"),
            or("latest_by", load.latest_by.clone().unwrap_or_default(), "none"),
            ("drift", format!("{:?}", load.drift).to_lowercase(), "fail".into()),
            flag("automap", load.automap, true),
            flag("transient", load.transient, false),
            flag("allow_empty", load.allow_empty, false),
            flag("require_empty", load.require_empty, false),
            flag("access_code", load.access_code, true),
        ],
    }
}

/// `options` are those of the step's plan.
pub(crate) fn of(step: &Step, options: &[v1::PlannedOption]) -> Markup {
    let policy = of_policy(&step.policy)
        .into_iter()
        .zip(of_policy(&Policy::default()))
        .map(|((name, value), (_, default))| (name, value, default));
    let row = |name: &str, value: &str, origin: &str| {
        html! {
            tr { th scope="row" { (name) } td { code { (value) } } td.quiet[origin == "default"] { (origin) } }
        }
    };
    let rows = html! {
        @for option in options { (row(&format!("options.{}", option.name), &format!("{:?}", option.value), &option.origin)) }
        @for (name, value, default) in of_action(&step.action).into_iter().chain(policy) {
            (row(name, &value, if value == default { "default" } else { "step" }))
        }
    };
    table("Properties", &["Option", "Value", "Origin"], rows)
}
