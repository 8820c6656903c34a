//! A run's receipt, as JSON and as a table. The JSON's names are public.

use bytesize::ByteSize;
use indicatif::HumanCount;
use rowferry_job::Params;
use rowferry_proto::v1;
pub(crate) use rowferry_proto::word;
use serde::Serialize;

use crate::output::{self, Exit, Output, given};

/// A run without its steps.
#[derive(Serialize)]
pub(crate) struct Outline<'a> {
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
    outline: Outline<'a>,
    steps: Vec<Step<'a>>,
}

#[derive(Serialize)]
struct Step<'a> {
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
    notes: &'a [String],
    error: Option<serde_json::Value>,
}

#[derive(Serialize)]
struct LoadCounts {
    inserted: u64,
    updated: u64,
    deleted: u64,
    unchanged: u64,
    unmatched: u64,
    backlog_batches: u64,
}

pub(crate) fn outline(run: &v1::Run) -> Outline<'_> {
    let (state, started_at) = (word(run.state().as_str_name()), output::time(run.started_at));
    Outline {
        run: &run.run,
        job: &run.job,
        project: &run.project,
        job_version: run.job_version,
        params: &run.params,
        state,
        started_at,
        seconds: run.seconds,
    }
}

fn step(step: &v1::StepReceipt) -> Step<'_> {
    let v1::Counts {
        read,
        written,
        skipped,
        rejected,
        inserted,
        updated,
        deleted,
        unchanged,
        unmatched,
        wire_bytes,
        ..
    } = step.counts.unwrap_or_default();
    Step {
        name: &step.name,
        kind: word(step.kind().as_str_name()),
        agent: &step.agent,
        table: given(&step.table),
        state: word(step.state().as_str_name()),
        read,
        written,
        skipped,
        rejected,
        load: (step.kind() == v1::StepKind::Load).then_some(LoadCounts {
            inserted,
            updated,
            deleted,
            unchanged,
            unmatched,
            backlog_batches: step.backlog_batches,
        }),
        wire_bytes,
        resent_bytes: step.resent_bytes,
        seconds: step.seconds,
        attempts: step.attempts,
        waiting_for: given(&step.waiting_for),
        notes: &step.notes,
        error: step.error.as_ref().map(output::error),
    }
}

/// Prints the receipt, with what went wrong and what is awaited below it.
pub(crate) fn show(run: &v1::Run, output: Output) {
    let notes = run.steps.iter().flat_map(|step| {
        let awaited = Some(format!("step `{}` waits for {}", step.name, step.waiting_for))
            .filter(|_| !step.waiting_for.is_empty());
        [problem(step), awaited]
    });
    print(run, &notes.flatten().flat_map(|note| ["\n".into(), note]).collect::<String>(), output);
}

/// Prints the receipt of a run that the command waited for. Its errors are the command's own.
pub(crate) fn conclude(run: &v1::Run, output: Output) -> Exit {
    conclude_with(run, "", output)
}

/// `flags` are what another command needs to find the run.
pub(crate) fn conclude_with(run: &v1::Run, flags: &str, output: Output) -> Exit {
    print(run, "", output);
    if run.steps.iter().any(|step| step.counts.is_some_and(|counts| counts.rejected > 0)) {
        output::note(format_args!(
            "some rows were rejected; see them with `rowferry runs rejects {}{flags}`",
            run.run
        ));
    }
    for (step, note) in run.steps.iter().flat_map(|step| step.notes.iter().map(move |note| (step, note))) {
        output::note(format_args!("note: step `{}`: {note}", step.name));
    }
    for (step, problem) in run.steps.iter().filter_map(|step| Some((step, problem(step)?))) {
        let is_left_out = step.state() == v1::StepState::Skipped && run.state() == v1::RunState::Partial;
        output::note(format_args!("{}: {problem}", if is_left_out { "warning" } else { "error" }));
    }
    match run.state() {
        v1::RunState::Succeeded => Exit::Success,
        v1::RunState::Partial => Exit::Partial,
        _ => Exit::Failure,
    }
}

/// Prints the id of a run that goes on without the command.
pub(crate) fn started(run: &v1::Run, output: Output) -> Exit {
    output.result(&receipt(run), &run.run);
    output::note(format_args!("follow it with `rowferry runs watch {}`", run.run));
    Exit::Success
}

fn receipt(run: &v1::Run) -> Receipt<'_> {
    Receipt { outline: outline(run), steps: run.steps.iter().map(step).collect() }
}

fn problem(step: &v1::StepReceipt) -> Option<String> {
    let error = step.error.as_ref().filter(|_| step.state() != v1::StepState::Cancelled)?;
    Some(format!("step `{}` on `{}`: {}", step.name, step.agent, error.message))
}

fn print(run: &v1::Run, notes: &str, output: Output) {
    const HEADER: [&str; 11] = [
        "STEP", "KIND", "AGENT", "TABLE", "STATE", "READ", "WRITTEN", "SKIPPED", "REJECTED", "WIRE",
        "SECONDS",
    ];
    let receipt = receipt(run);
    let count = |count| HumanCount(count).to_string();
    let row = |step: &Step<'_>| {
        vec![
            step.name.into(),
            step.kind.clone(),
            step.agent.into(),
            step.table.unwrap_or("-").into(),
            step.state.clone(),
            count(step.read),
            count(step.written),
            count(step.skipped),
            count(step.rejected),
            if step.wire_bytes == 0 { "-".into() } else { ByteSize(step.wire_bytes).to_string() },
            format!("{:.2}", step.seconds),
        ]
    };
    let (table, Outline { run, job, state, seconds, .. }) =
        (output::table(&HEADER, 5, receipt.steps.iter().map(row)), &receipt.outline);
    let resent = |step: &Step<'_>| {
        (step.resent_bytes > 0).then(|| {
            format!("\nstep `{}` on `{}` sent {} again", step.name, step.agent, ByteSize(step.resent_bytes))
        })
    };
    let changes: String =
        receipt.steps.iter().flat_map(|step| [resent(step), changes(step)]).flatten().collect();
    output.result(
        &receipt,
        format_args!("run {run} of job `{job}`: {state} after {seconds:.2}s\n{table}{changes}{notes}"),
    );
}

/// A line that says what a load did to its target.
fn changes(step: &Step<'_>) -> Option<String> {
    let LoadCounts { inserted, updated, deleted, unchanged, unmatched, backlog_batches } =
        *step.load.as_ref()?;
    let counts = [
        (inserted, "inserted"),
        (updated, "updated"),
        (deleted, "deleted"),
        (unchanged, "unchanged"),
        (unmatched, "unmatched"),
        (
            backlog_batches,
            if backlog_batches == 1 { "batch from the backlog" } else { "batches from the backlog" },
        ),
    ];
    let done: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{} {what}", HumanCount(*count)))
        .collect();
    (!done.is_empty()).then(|| {
        format!(
            "\nload `{}`, into {}: {}",
            step.name,
            output::printable(step.table.unwrap_or_default()),
            done.join(", ")
        )
    })
}
