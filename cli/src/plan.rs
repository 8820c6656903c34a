//! Prints the result of `rowferry plan`, as JSON or as text. The JSON's names are public.
//!
//! A *work table* holds the rows that a transfer or a map produces. A step's rows are `changes` if they come from a
//! database's log, and a `delta` if they are only those that are new since the last run.

use rowferry_proto::v1::{self, Filling, StepKind};
use rowferry_proto::word;
use serde_json::{Value, json};

use crate::output::{self, Exit, Output, error_json, non_empty, note};

/// Prints the plan. The command fails if any step could not be planned.
pub(crate) fn show(plan: &v1::PlanJobResponse, output: Output) -> Exit {
    let objects: Vec<_> = plan.steps.iter().map(step_json).collect();
    let mut paragraphs: Vec<_> = plan.steps.iter().map(describe_step).collect();
    let fresh_within = plan.fresh_within.and_then(|limit| std::time::Duration::try_from(limit).ok());
    if let Some(limit) = fresh_within {
        let limit = limit.as_secs_f64();
        paragraphs
            .push(format!("a site is late when its loaded rows are older than {limit} s (`fresh_within`)"));
    }
    let seconds = fresh_within.map(|limit| limit.as_secs_f64());
    let whole = json!({ "job": plan.job, "fresh_within_seconds": seconds, "steps": objects });
    output.result(&whole, paragraphs.join("\n\n"));
    let mut exit = Exit::Success;
    for step in &plan.steps {
        if let Some(error) = &step.error {
            note(format_args!("error: step `{}` on `{}`: {}", step.name, step.agent, error.message));
            exit = Exit::Failure;
        }
    }
    exit
}

fn step_json(step: &v1::StepPlan) -> Value {
    // A work table is named after the step that fills it, and a load fills none.
    let work_table = if step.kind() == StepKind::Load { None } else { Some(&step.name) };
    json!({
        "name": step.name,
        "kind": word(step.kind().as_str_name()),
        "agent": step.agent,
        "connection": non_empty(&step.connection),
        "table": non_empty(&step.table),
        "inputs": step.inputs,
        "work_table": work_table,
        "contents": if step.changes { "changes" } else if step.delta { "delta" } else { "full" },
        "creates_target": step.creates_target,
        "columns": step.columns.iter().map(column_json).collect::<Vec<_>>(),
        "options": step.options.iter().map(option_json).collect::<Vec<_>>(),
        "sql": step.statements,
        "notes": step.notes,
        "error": step.error.as_ref().map(error_json),
    })
}

fn column_json(column: &v1::PlannedColumn) -> Value {
    json!({
        "name": column.name,
        "type": column.r#type,
        "filling": word(column.filling().as_str_name()),
        "from_step": non_empty(&column.from_step),
        "from_column": non_empty(&column.from_column),
        "expression": non_empty(&column.expression),
        "risks": column.risks,
    })
}

fn option_json(option: &v1::PlannedOption) -> Value {
    json!({ "name": option.name, "value": option.value, "origin": option.origin })
}

/// Returns a headline for the step, and indented below it the columns, options, notes and SQL.
fn describe_step(step: &v1::StepPlan) -> String {
    let kind = word(step.kind().as_str_name());
    let mut lines = vec![format!("{kind} `{}` on `{}`: {}", step.name, step.agent, describe_flow(step))];
    if let Some(error) = &step.error {
        lines.push(format!("cannot be planned: {}", error.message));
        return lines.join("\n  ");
    }
    let rows = step.columns.iter().map(|column| {
        let origin = describe_origin(column, &step.name);
        vec![column.name.clone(), column.r#type.clone(), origin, column.risks.join("; ")]
    });
    let table = output::table(&["COLUMN", "TYPE", "FROM", "FAILS IF"], rows);
    lines.extend(table.lines().map(Into::into));
    for option in &step.options {
        // The value is written as JSON, so that a tab or a space can be seen.
        lines.push(format!("option {}: {} ({})", option.name, json!(option.value), option.origin));
    }
    lines.extend(step.notes.iter().map(|note| format!("note: {note}")));
    lines.extend(step.statements.iter().map(|statement| format!("{statement};")));
    lines.join("\n  ")
}

/// Says which rows the step takes from where, and where it puts them.
fn describe_flow(step: &v1::StepPlan) -> String {
    let v1::StepPlan { name, connection, .. } = step;
    let location = match non_empty(&step.table) {
        Some(table) => format!("`{table}` in `{connection}`"),
        None => format!("rows from `{connection}`"),
    };
    let inputs = step.inputs.iter().map(|input| format!("`{input}`")).collect::<Vec<_>>().join(", ");
    let rows = if step.changes {
        "changes"
    } else if step.delta {
        "new rows"
    } else {
        "all rows"
    };
    match step.kind() {
        StepKind::Load if step.creates_target => {
            format!("{inputs} ({rows}) into {location}, which it creates")
        }
        StepKind::Load => format!("{inputs} ({rows}) into {location}"),
        StepKind::Map => format!("{inputs} into work table `{name}` ({rows})"),
        _ => format!("{location} into work table `{name}` ({rows})"),
    }
}

/// Says where the values of a column of `step` come from.
fn describe_origin(column: &v1::PlannedColumn, step: &str) -> String {
    match column.filling() {
        // The load itself fills the columns that keep a slowly changing dimension's history, such as `valid_from`.
        Filling::Load => "the load's history".into(),
        Filling::Database => "the database".into(),
        // No input fills this column, so a new row gets its default or NULL.
        Filling::Unlinked => "unlinked".into(),
        _ if !column.expression.is_empty() => format!("{step}: {}", column.expression),
        _ => format!("{}.{}", column.from_step, column.from_column),
    }
}
