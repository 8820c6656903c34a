//! The page of one run, with its errors, its progress and its receipt, and the forms that cancel and retry it.
//!
//! The receipt has each step's counts of rows and bytes. In a table's headings, `#` marks a column of numbers.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};
use rowferry_proto::v1::{self, RunState, StepKind, StepState};
use rowferry_proto::word;

use crate::page::{Answer, Page, Section};
use crate::paging::paginate;
use crate::stored_job;
use crate::visitor::Visitor;
use crate::widgets::{
    agent_link, badge, deleted_job, exact_time, facts, format_bytes, format_count, format_duration, heading,
    job_link, prose, run_state, step_link, table, text, unix_seconds,
};

/// How many errors are shown at the top of the page.
const MAX_ERRORS: usize = 5;

const PROGRESS_HEADINGS: [&str; 5] = ["Step", "Agent", "State", "#Time", "Timeline"];
const RECEIPT_HEADINGS: [&str; 8] =
    ["Step", "Agent", "#Read", "#Written", "#Skipped", "#Rejected", "#On the wire", "In the target"];

/// Says which of the things that a run names still have a page to link to. The default is for a deleted job.
#[derive(Default)]
struct LinkTargets {
    has_job: bool,
    has_version: bool,
    /// The names of the steps in the job's newest version.
    steps: Vec<String>,
}

impl LinkTargets {
    fn new(run: &v1::Run, job: &v1::GetJobResponse) -> Self {
        // A job that is deleted and applied again counts its versions anew, so the number alone is not enough.
        let is_version_of_run = |stored: &v1::JobVersion| {
            stored.version == run.job_version
                && stored.applied_at.map(unix_seconds) <= run.started_at.map(unix_seconds)
        };
        let newest = job.checked_job().unwrap_or_default();
        Self {
            has_job: true,
            has_version: job.versions.iter().any(is_version_of_run),
            steps: newest.steps.into_iter().map(|step| step.name).collect(),
        }
    }
}

/// Shows the run's page, which refreshes itself while the run is in progress.
pub(crate) async fn show(Extension(visitor): Extension<Visitor>, Path(id): Path<String>) -> Answer {
    let run = visitor.client().run(&id).await?;
    let links = match stored_job::find(visitor.client(), &run.job).await? {
        Some(job) => LinkTargets::new(&run, &job),
        None => LinkTargets::default(),
    };
    let job = if links.has_job { job_link(&run.job) } else { deleted_job(&run.job) };
    let breadcrumbs = html! { a href="/runs" { "Runs" } " / " (run.run) };
    let title = html! { (job) " " (badge(&run_state(&run))) };
    let (steps, pager) = paginate(&visitor, &run.steps);
    let body = html! { #run.live {
        (heading(breadcrumbs, title, action_forms(&visitor, &run)))
        (error_list(&run))
        (run_facts(&run, &links))
        h2 { "Progress" }
        (table("Progress", &PROGRESS_HEADINGS, html! { @for step in steps { (progress_row(&run, &links, step)) } }))
        h2 { "Receipt" }
        (table("Receipt", &RECEIPT_HEADINGS, html! { @for step in steps { (receipt_row(&run, &links, step)) } }))
        (pager)
    } };
    let page = Page::new(format!("{}: {}", run.job, run_state(&run)), Section::Runs, body);
    Ok(if run.state() == RunState::Running { page.refreshed_every(1) } else { page })
}

/// Makes the buttons that the run's state and the visitor's role allow.
fn action_forms(visitor: &Visitor, run: &v1::Run) -> Markup {
    let form = |verb: &str, button| visitor.form(&format!("/runs/{}/{verb}", run.run), button);
    html! { @if visitor.may_operate() {
        @if run.rejected > 0 { a.button href={ "/runs/" (run.run) "/rejects" } { "Rejected rows" } }
        @match run.state() {
            RunState::Running => (form("cancel", html! { button.danger { "Cancel" } })),
            RunState::Failed | RunState::Cancelled => (form("retry", html! { button.main { "Retry" } })),
            _ => {}
        }
    } }
}

/// Returns a step's error, unless its state says all that there is to say.
fn notable_error(step: &v1::StepReceipt) -> Option<&v1::Error> {
    match step.state() {
        StepState::Succeeded | StepState::Cancelled => None,
        _ => step.error.as_ref(),
    }
}

/// Shows the first errors in full. Those of skipped steps come last, since they mostly follow from the others.
fn error_list(run: &v1::Run) -> Markup {
    let mut errors: Vec<_> = run.steps.iter().filter_map(|step| Some((step, notable_error(step)?))).collect();
    errors.sort_by_key(|(step, _)| step.state() == StepState::Skipped);
    html! {
        @for (step, error) in errors.iter().take(MAX_ERRORS) {
            p.problem.partial[run.state() != RunState::Failed] {
                strong { "Step " (step.name) " on " (step.agent) } " " span.quiet { (error.code) }
                br;
                (prose(&error.message))
            }
        }
        @if errors.len() > MAX_ERRORS { p { "Further errors, shown with their steps: " (errors.len() - MAX_ERRORS) } }
    }
}

fn run_facts(run: &v1::Run, links: &LinkTargets) -> Markup {
    let version = if links.has_version {
        html! { a href={ "/jobs/" (run.job) "/versions/" (run.job_version) } { (run.job_version) } }
    } else {
        text(run.job_version)
    };
    facts([
        ("Started", text(exact_time(run.started_at))),
        ("Time", text(format_duration(run.seconds))),
        ("Steps", text(count_step_states(run))),
        ("Rows loaded", text(format_count(run.written))),
        ("Rows rejected", text(format_count(run.rejected))),
        ("Version", version),
        ("Parameters", html! { @for (name, value) in &run.params { code { (name) "=" (value) } " " } }),
    ])
}

/// Says how many steps are in each state, since a run on many agents has steps that fill several pages.
fn count_step_states(run: &v1::Run) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for step in &run.steps {
        *counts.entry(step.state()).or_default() += 1;
    }
    let parts: Vec<_> = counts
        .iter()
        .map(|(state, steps)| format!("{} {}", format_count(*steps), word(state.as_str_name())))
        .collect();
    parts.join(", ")
}

/// Makes the two cells with which the rows of both tables start.
fn step_and_agent_cells(run: &v1::Run, links: &LinkTargets, step: &v1::StepReceipt) -> Markup {
    html! {
        td {
            @if links.steps.contains(&step.name) { (step_link(&run.job, &step.name)) } @else { (step.name) }
            @if !step.table.is_empty() && step.table != step.name { br; span.quiet { (step.table) } }
        }
        td { (agent_link(&step.agent)) }
    }
}

/// Makes a step's row in the table Progress, with its state, error, notes and place on the timeline.
fn progress_row(run: &v1::Run, links: &LinkTargets, step: &v1::StepReceipt) -> Markup {
    let state = word(step.state().as_str_name());
    let start = seconds_into_run(run, step);
    html! { tr {
        (step_and_agent_cells(run, links, step))
        td {
            (badge(&state))
            @if step.state() == StepState::Running { (progress_bar(step.counts.unwrap_or_default())) }
            @if step.attempts > 1 { span.quiet { " attempt " (step.attempts) } }
            @if !step.waiting_for.is_empty() { p.quiet { "for " (prose(&step.waiting_for)) } }
            @if let Some(pace) = step.describe_pace() { p.quiet { (pace) } }
            @if let Some(error) = notable_error(step) { details { summary { (error.code) } (prose(&error.message)) } }
            @for note in &step.notes { p.quiet { (prose(note)) } }
        }
        td.figure { @if start.is_some() { (format_duration(step.seconds)) } }
        td.timeline { svg width="100%" height="12" aria-hidden="true" {
            rect.track width="100%" height="12" rx="3" {}
            @if let Some(start) = start { (timeline_bar(&state, start, step.seconds, run.seconds)) }
        } }
    } }
}

/// Returns how long after the run's start the step started, if it has.
fn seconds_into_run(run: &v1::Run, step: &v1::StepReceipt) -> Option<f64> {
    Some(unix_seconds(step.started_at?) - unix_seconds(run.started_at?))
}

/// Shows how many rows a running step has read. The bar has no value if nobody knows how many there will be.
fn progress_bar(counts: v1::Counts) -> Markup {
    let value = (counts.expected > 0).then_some(counts.read);
    html! {
        " " progress aria-label="Rows read" max=(counts.expected.max(counts.read)) value=[value] {}
        " " (format_count(counts.read)) @if counts.read == 1 { " row" } @else { " rows" }
    }
}

/// Draws the part of the run's time that a step took. Even the shortest step gets a hundredth of the width.
fn timeline_bar(state: &str, start: f64, step_seconds: f64, run_seconds: f64) -> Markup {
    let percent = |seconds: f64| (seconds / run_seconds.max(0.001) * 100.0).clamp(0.0, 100.0);
    let left = format!("{:.1}%", percent(start).min(99.0));
    let width = format!("{:.1}%", percent(step_seconds).max(1.0));
    html! { rect.(state) x=(left) width=(width) height="12" rx="3" {} }
}

/// Makes a step's row in the table Receipt.
fn receipt_row(run: &v1::Run, links: &LinkTargets, step: &v1::StepReceipt) -> Markup {
    let counts = step.counts.unwrap_or_default();
    html! { tr {
        (step_and_agent_cells(run, links, step))
        @for rows in [counts.read, counts.written, counts.skipped, counts.rejected] {
            td.figure.quiet[rows == 0] { (format_count(rows)) }
        }
        td.figure {
            @if counts.wire_bytes > 0 { (format_bytes(counts.wire_bytes)) }
            @if step.resent_bytes > 0 { br; span.quiet { (format_bytes(step.resent_bytes)) " again" } }
        }
        td.list { @if step.kind() == StepKind::Load { (describe_load(counts)) } }
    } }
}

/// Says what a load did to its target, as in "5 inserted, 2 updated".
fn describe_load(counts: v1::Counts) -> String {
    let effects = [
        (counts.inserted, "inserted"),
        (counts.updated, "updated"),
        (counts.deleted, "deleted"),
        (counts.unchanged, "unchanged"),
        (counts.unmatched, "unmatched"),
    ];
    let parts: Vec<_> = effects
        .iter()
        .filter(|(rows, _)| *rows > 0)
        .map(|(rows, effect)| format!("{} {effect}", format_count(*rows)))
        .collect();
    parts.join(", ")
}

/// Cancels the run, and redirects to its page.
pub(crate) async fn cancel(
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
) -> Answer<Redirect> {
    let run = visitor.client().cancel(&id).await?;
    Ok(Redirect::to(&format!("/runs/{}", run.run)))
}

/// Runs again the steps that did not succeed, and redirects to the run's page.
pub(crate) async fn retry(
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
) -> Answer<Redirect> {
    let run = visitor.client().retry(&id).await?;
    Ok(Redirect::to(&format!("/runs/{}", run.run)))
}
