//! Prints a run's receipt, which says what each step has done, as JSON or as a table.
//!
//! The structs here are the JSON, so the names of their fields are public.

use bytesize::ByteSize;
use indicatif::HumanCount;
use rowferry_job::Params;
use rowferry_proto::{v1, word};
use serde::Serialize;

use crate::output::{self, Exit, Output, error_json, format_time, non_empty, note};
use crate::progress::describe_step;
use crate::step_summary::{StepEntries, by_step, describe_missing_agents};

/// A run without its steps, as lists show it.
#[derive(Serialize)]
pub(crate) struct RunSummary<'a> {
    pub run: &'a str,
    pub job: &'a str,
    pub project: &'a str,
    pub job_version: u32,
    pub params: &'a Params,
    pub state: String,
    pub started_at: Option<String>,
    pub seconds: f64,
}

#[derive(Serialize)]
struct Receipt<'a> {
    #[serde(flatten)]
    summary: RunSummary<'a>,
    steps: Vec<StepEntry<'a>>,
}

#[derive(Serialize)]
struct StepEntry<'a> {
    name: &'a str,
    kind: String,
    agent: &'a str,
    table: Option<&'a str>,
    state: String,
    read: u64,
    written: u64,
    skipped: u64,
    rejected: u64,
    #[serde(flatten)]
    load: Option<LoadCounts>,
    wire_bytes: u64,
    resent_bytes: u64,
    seconds: f64,
    attempts: u32,
    waiting_for: Option<&'a str>,
    bytes_per_second: Option<u64>,
    seconds_left: Option<u64>,
    stalled_seconds: Option<u64>,
    notes: &'a [String],
    error: Option<serde_json::Value>,
}

/// What a load has done to its target. Other kinds of step lack these fields.
#[derive(Serialize)]
struct LoadCounts {
    inserted: u64,
    updated: u64,
    deleted: u64,
    unchanged: u64,
    unmatched: u64,
    /// How many batches of earlier runs, which had been waiting for this load, it has taken.
    backlog_batches: u64,
}

pub(crate) fn summarize(run: &v1::Run) -> RunSummary<'_> {
    RunSummary {
        run: &run.run,
        job: &run.job,
        project: &run.project,
        job_version: run.job_version,
        params: &run.params,
        state: word(run.state().as_str_name()),
        started_at: format_time(run.started_at),
        seconds: run.seconds,
    }
}

impl<'a> Receipt<'a> {
    fn new(run: &'a v1::Run) -> Self {
        Self { summary: summarize(run), steps: run.steps.iter().map(StepEntry::new).collect() }
    }
}

impl<'a> StepEntry<'a> {
    fn new(step: &'a v1::StepReceipt) -> Self {
        let counts = step.counts.unwrap_or_default();
        let load_counts = LoadCounts {
            inserted: counts.inserted,
            updated: counts.updated,
            deleted: counts.deleted,
            unchanged: counts.unchanged,
            unmatched: counts.unmatched,
            backlog_batches: step.backlog_batches,
        };
        Self {
            name: &step.name,
            kind: word(step.kind().as_str_name()),
            agent: &step.agent,
            table: non_empty(&step.table),
            state: word(step.state().as_str_name()),
            read: counts.read,
            written: counts.written,
            skipped: counts.skipped,
            rejected: counts.rejected,
            load: (step.kind() == v1::StepKind::Load).then_some(load_counts),
            wire_bytes: counts.wire_bytes,
            resent_bytes: step.resent_bytes,
            seconds: step.seconds,
            attempts: step.attempts,
            waiting_for: non_empty(&step.waiting_for),
            bytes_per_second: step.bytes_per_second,
            seconds_left: step.seconds_left,
            stalled_seconds: step.stalled_seconds,
            notes: &step.notes,
            error: step.error.as_ref().map(error_json),
        }
    }

    /// Returns the cells under [`HEADER`].
    fn table_row(&self) -> Vec<String> {
        let count = |count| HumanCount(count).to_string();
        vec![
            self.name.into(),
            self.kind.clone(),
            self.agent.into(),
            self.table.unwrap_or("-").into(),
            self.state.clone(),
            count(self.read),
            count(self.written),
            count(self.skipped),
            count(self.rejected),
            if self.wire_bytes == 0 { "-".into() } else { ByteSize(self.wire_bytes).to_string() },
            format!("{:.2}", self.seconds),
        ]
    }

    /// Returns a line that says what a load did to its target, if the step is a load and did anything.
    fn describe_load(&self) -> Option<String> {
        let load = self.load.as_ref()?;
        let batches =
            if load.backlog_batches == 1 { "batch from the backlog" } else { "batches from the backlog" };
        let counts = [
            (load.inserted, "inserted"),
            (load.updated, "updated"),
            (load.deleted, "deleted"),
            (load.unchanged, "unchanged"),
            (load.unmatched, "unmatched"),
            (load.backlog_batches, batches),
        ];
        let effects: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, effect)| format!("{} {effect}", HumanCount(*count)))
            .collect();
        if effects.is_empty() {
            return None;
        }
        let table = output::printable(self.table.unwrap_or_default());
        Some(format!("load `{}`, into {table}: {}", self.name, effects.join(", ")))
    }
}

/// Prints the receipt as it stands. Notes, errors and waits are part of the result, below the table.
pub(crate) fn show(run: &v1::Run, output: Output) {
    let mut footer = Vec::new();
    for step in by_step(run) {
        footer.extend(step.notes().into_iter().map(|text| format!("note: {text}")));
        footer.extend(step.errors().into_iter().map(|(_, error)| error));
        for entry in step.shown() {
            if !entry.waiting_for.is_empty() {
                footer.push(format!("step `{}` waits for {}", step.name, entry.waiting_for));
            }
            footer.extend(entry.describe_pace().map(|pace| describe_step(&entry, &pace)));
        }
    }
    print(run, footer, output);
}

/// Prints the receipt of a run that the command has waited for. The run's errors are then the command's own, so they
/// go to stderr and decide the exit status.
pub(crate) fn conclude(run: &v1::Run, output: Output) -> Exit {
    conclude_with_flags(run, "", output)
}

/// Prints the receipt, then its notes and errors on stderr, and returns the exit status. `flags` are what `rowferry
/// runs rejects` needs to find the run, each after a space.
pub(crate) fn conclude_with_flags(run: &v1::Run, flags: &str, output: Output) -> Exit {
    print(run, Vec::new(), output);
    if run.steps.iter().any(|step| step.counts.is_some_and(|counts| counts.rejected > 0)) {
        note(format_args!(
            "some rows were rejected; see them with `rowferry runs rejects {}{flags}`",
            run.run
        ));
    }
    let steps = by_step(run);
    for text in steps.iter().flat_map(StepEntries::notes) {
        note(format_args!("note: {text}"));
    }
    for (state, error) in steps.iter().flat_map(StepEntries::errors) {
        let is_left_out = state == v1::StepState::Skipped && run.state() == v1::RunState::Partial;
        let severity = if is_left_out { "warning" } else { "error" };
        note(format_args!("{severity}: {error}"));
    }
    match run.state() {
        v1::RunState::Succeeded => Exit::Success,
        v1::RunState::Partial => Exit::Partial,
        _ => Exit::Failure,
    }
}

/// Prints the id of a run that continues after the command has exited.
pub(crate) fn show_started(run: &v1::Run, output: Output) {
    output.result(&Receipt::new(run), &run.run);
    note(format_args!("follow it with `rowferry runs watch {}`", run.run));
}

const HEADER: [&str; 11] =
    ["STEP", "KIND", "AGENT", "TABLE", "STATE", "READ", "WRITTEN", "SKIPPED", "REJECTED", "WIRE", "SECONDS"];

/// Prints the receipt as the command's result. The lines of `footer` end the text, and are left out of the JSON.
fn print(run: &v1::Run, footer: Vec<String>, output: Output) {
    let receipt = Receipt::new(run);
    let RunSummary { job, state, seconds, .. } = &receipt.summary;
    let mut lines = vec![format!("run {} of job `{job}`: {state} after {seconds:.2}s", run.run)];
    if run.state() == v1::RunState::Partial {
        lines.extend(describe_missing_agents(run));
    }
    let shown: Vec<v1::StepReceipt> = by_step(run).iter().flat_map(StepEntries::shown).collect();
    let entries: Vec<StepEntry<'_>> = shown.iter().map(StepEntry::new).collect();
    // The columns from index 5 on are numbers, and are aligned right.
    lines.push(output::table_with_numbers(&HEADER, 5, entries.iter().map(StepEntry::table_row)));
    for step in &entries {
        if step.resent_bytes > 0 {
            let bytes = ByteSize(step.resent_bytes);
            lines.push(format!("step `{}` on `{}` sent {bytes} again", step.name, step.agent));
        }
        lines.extend(step.describe_load());
    }
    lines.extend(footer);
    output.result(&receipt, lines.join("\n"));
}
