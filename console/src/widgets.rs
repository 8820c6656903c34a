//! Small pieces that several pages show alike.

use chrono::{DateTime, Utc};
use maud::{Markup, html};
use prost_types::Timestamp;
use rowferry_proto::v1;
pub(crate) use rowferry_proto::word;

use crate::visitor::Visitor;

pub(crate) const PAGE: usize = 50;

pub(crate) fn badge(state: &str) -> Markup {
    html! { span.badge.(state) { (state) } }
}

pub(crate) fn state(run: &v1::Run) -> String {
    word(run.state().as_str_name())
}

pub(crate) fn job_link(job: &str) -> Markup {
    html! { a href={ "/jobs/" (job) } { (job) } }
}

pub(crate) fn deleted_job(job: &str) -> Markup {
    html! { (job) " " span.quiet { "(deleted)" } }
}

pub(crate) fn agent_link(agent: &str) -> Markup {
    html! { a href={ "/agents/" (agent) } { (agent) } }
}

pub(crate) fn run_link(run: &v1::Run) -> Markup {
    html! { a.plain href={ "/runs/" (run.run) } { (badge(&state(run))) " " (when(run.started_at)) } }
}

/// A message of rowferry's, in which backticks stand around names.
pub(crate) fn prose(message: &str) -> Markup {
    let pieces: Vec<&str> = if message.matches('`').count().is_multiple_of(2) {
        message.split('`').collect()
    } else {
        vec![message]
    };
    html! { @for (place, piece) in pieces.iter().enumerate() { @if place % 2 == 1 { code { (piece) } } @else { (piece) } } }
}

pub(crate) fn problem(message: &str) -> Markup {
    html! { p.problem { (prose(message)) } }
}

pub(crate) fn nothing(message: &str) -> Markup {
    html! { p.nothing { (prose(message)) } }
}

pub(crate) fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub(crate) fn length(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.2} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub(crate) fn seconds(time: Timestamp) -> f64 {
    time.seconds as f64 + f64::from(time.nanos) / 1e9
}

fn moment(time: Option<Timestamp>) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(time?.seconds, 0)
}

pub(crate) fn exactly(time: Option<Timestamp>) -> String {
    moment(time).map(|time| time.to_string()).unwrap_or_default()
}

pub(crate) fn when(time: Option<Timestamp>) -> Markup {
    let Some(moment) = moment(time) else { return html! { span.quiet { "never" } } };
    let ago = (Utc::now() - moment).as_seconds_f64();
    let text = match ago {
        ..-10.0 => format!("in {}", length(-ago)),
        ..0.0 => "in a moment".into(),
        ..10.0 => "just now".into(),
        _ => format!("{} ago", length(ago)),
    };
    html! { time datetime=(moment.to_rfc3339()) title=(moment) { (text) } }
}

/// A heading that starts with `#` is that of figures. The keyboard can scroll a table that is too wide.
pub(crate) fn table(label: &str, headings: &[&str], rows: Markup) -> Markup {
    html! {
        .scroll role="region" aria-label=(label) tabindex="0" { table {
            thead { tr { @for heading in headings { th.figure[heading.starts_with('#')] { (heading.trim_start_matches('#')) } } } }
            tbody { (rows) }
        } }
    }
}

/// Those without a value are left out.
pub(crate) fn facts<const N: usize>(facts: [(&str, Markup); N]) -> Markup {
    html! { dl { @for (name, value) in facts { @if !value.0.is_empty() { div { dt { (name) } dd { (value) } } } } } }
}

pub(crate) fn text(text: impl std::fmt::Display) -> Markup {
    html! { (text) }
}

pub(crate) fn heading(path: Markup, title: Markup, actions: Markup) -> Markup {
    html! { .heading { div { p.quiet { (path) } h1 { (title) } } .actions { (actions) } } }
}

pub(crate) fn columns(columns: &[v1::PlannedColumn]) -> Markup {
    let rows = html! { @for column in columns { tr { th scope="row" { (column.name) } td { code { (column.r#type) } } } } };
    table("Columns", &["Column", "Type"], rows)
}

/// How many items come before the visitor's page.
pub(crate) fn skipped(visitor: &Visitor) -> usize {
    visitor.field("skip").parse().unwrap_or(0)
}

pub(crate) fn pager(visitor: &Visitor, first: usize, total: usize) -> Markup {
    let (to, end) = (
        |skip: usize| visitor.here_with(&[("skip", &skip.to_string())]),
        total.min(first.saturating_add(PAGE)),
    );
    html! { @if total > PAGE { nav.pager aria-label="Pages" {
        @if first > 0 { a href=(to(first.saturating_sub(PAGE))) { "Previous" } }
        span.quiet { (count(first as u64 + 1)) "–" (count(end as u64)) " of " (count(total as u64)) }
        @if end < total { a href=(to(end)) { "Next" } }
    } } }
}

/// The visitor's page of `items`, and the links to the others.
pub(crate) fn paged<'a, T>(visitor: &Visitor, items: &'a [T]) -> (&'a [T], Markup) {
    let first = skipped(visitor).min(items.len().saturating_sub(1) / PAGE * PAGE);
    (&items[first..items.len().min(first + PAGE)], pager(visitor, first, items.len()))
}

/// Whether each word of `search` is in one of `texts`, in any case.
pub(crate) fn matches(search: &str, texts: &[&str]) -> bool {
    let all = texts.join("\n").to_lowercase();
    search.to_lowercase().split_whitespace().all(|word| all.contains(word))
}
