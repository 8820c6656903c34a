//! What `verify` has found, as JSON and as text. The JSON's names are public.

use indicatif::HumanCount;
use rowferry_proto::v1::{self, Verdict};
use serde_json::{Value, json};

use crate::output::{self, Exit, Output, given, note};
use crate::receipt::word;

pub(crate) fn show(found: &v1::VerifyJobResponse, has_repaired: bool, output: Output) -> Exit {
    let all = &found.comparisons;
    let json = json!({ "job": found.job, "wire_bytes": found.wire_bytes, "comparisons": all.iter().map(object).collect::<Vec<_>>() });
    output.result(&json, all.iter().map(describe).collect::<Vec<_>>().join("\n"));
    let any = |verdict| all.iter().any(|comparison| comparison.verdict() == verdict);
    if !has_repaired
        && all
            .iter()
            .any(|comparison| comparison.verdict() == Verdict::Different && comparison.reason.is_empty())
    {
        note("--repair makes the target like the source");
    }
    for comparison in all {
        comparison.error.iter().for_each(|error| note(format_args!("error: {}", error.message)));
    }
    if any(Verdict::Different) || all.iter().any(|comparison| comparison.error.is_some()) {
        Exit::Failure
    } else if any(Verdict::Unjudged) || all.is_empty() {
        Exit::Partial
    } else {
        Exit::Success
    }
}

fn known(value: &v1::ComparedValue) -> Option<&str> {
    value.source.as_deref().or(value.target.as_deref())
}

fn object(comparison: &v1::Comparison) -> Value {
    let difference = |difference: &v1::Difference| {
        let both = |value: &v1::ComparedValue| {
            (value.column.clone(), json!({ "source": value.source, "target": value.target }))
        };
        json!({
            "kind": word(difference.kind().as_str_name()),
            "key": difference.key.iter().map(|value| (value.column.clone(), json!(known(value)))).collect::<Value>(),
            "columns": difference.columns.iter().map(both).collect::<Value>(),
        })
    };
    json!({
        "step": comparison.step,
        "table": comparison.table,
        "source_agent": given(&comparison.source_agent),
        "target_agent": comparison.target_agent,
        "verdict": word(comparison.verdict().as_str_name()),
        "reason": given(&comparison.reason),
        "error": comparison.error.as_ref().map(output::error),
        "source_rows": comparison.source_rows,
        "target_rows": comparison.target_rows,
        "missing": comparison.missing,
        "extra": comparison.extra,
        "changed": comparison.changed,
        "key": comparison.key,
        "differences": comparison.differences.iter().map(difference).collect::<Vec<_>>(),
        "source_moved": comparison.source_moved,
        "notes": comparison.notes,
    })
}

fn describe(comparison: &v1::Comparison) -> String {
    let v1::Comparison { step, table, source_agent, target_agent, reason, missing, extra, changed, .. } =
        comparison;
    let [source, target, missing, extra, changed] =
        [comparison.source_rows, comparison.target_rows, *missing, *extra, *changed].map(HumanCount);
    let (total, from) = (
        missing.0 + extra.0 + changed.0,
        if source_agent.is_empty() { String::new() } else { format!(" from `{source_agent}`") },
    );
    let figures = format!(
        "{missing} missing, {extra} extra, {changed} changed (rows: {source} in the source, {target} in the target)"
    );
    let outcome = match comparison.verdict() {
        Verdict::Equal => format!("equal (rows: {source})"),
        Verdict::Different if total == 0 => reason.clone(),
        Verdict::Different => figures,
        Verdict::Repaired => format!("repaired {figures}"),
        _ if reason.is_empty() => "not judged, because of an error".into(),
        _ => format!("cannot be judged: {reason}"),
    };
    let mut lines = vec![format!("load `{step}`{from} into `{table}` on `{target_agent}`: {outcome}")];
    lines.extend(comparison.differences.iter().map(line));
    let unlisted = total.saturating_sub(comparison.differences.len() as u64);
    lines.extend((unlisted > 0).then(|| format!("and {} more", HumanCount(unlisted))));
    lines.extend(comparison.source_moved.map(|has_moved| match has_moved {
        true => "the source has moved since the last run, which may explain this; run the job, and verify again".into(),
        false => "the source has nothing new for the next run".into(),
    }));
    lines.extend((total > 0 && !reason.is_empty()).then(|| format!("cannot be repaired: {reason}")));
    lines.extend(comparison.notes.iter().map(|note| format!("note: {note}")));
    lines.join("\n  ")
}

fn line(difference: &v1::Difference) -> String {
    let key: Vec<_> = difference
        .key
        .iter()
        .map(|value| format!("{} = {}", value.column, output::cell(known(value))))
        .collect();
    let change = |v1::ComparedValue { column, source, target }: &v1::ComparedValue| {
        format!(
            "; {column} is {} in the target, not {}",
            output::cell(target.as_deref()),
            output::cell(source.as_deref())
        )
    };
    format!(
        "{:8}{}{}",
        word(difference.kind().as_str_name()),
        key.join(", "),
        difference.columns.iter().map(change).collect::<String>()
    )
}
