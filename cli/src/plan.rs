//! A job's plan, as JSON and as text. The JSON's names are public.

use rowferry_proto::v1::{self, Filling};
use serde_json::{Value, json};

use crate::output::{self, Exit, Output, given, note};
use crate::receipt::word;

pub(crate) fn show(plan: &v1::PlanJobResponse, output: Output) -> Exit {
    let text: Vec<_> = plan.steps.iter().map(describe).collect();
    output.result(
        &json!({ "job": plan.job, "steps": plan.steps.iter().map(step).collect::<Vec<_>>() }),
        text.join("\n\n"),
    );
    let mut exit = Exit::Success;
    for (step, error) in plan.steps.iter().filter_map(|step| Some((step, step.error.as_ref()?))) {
        note(format_args!("error: step `{}` on `{}`: {}", step.name, step.agent, error.message));
        exit = Exit::Failure;
    }
    exit
}

fn step(step: &v1::StepPlan) -> Value {
    let column = |column: &v1::PlannedColumn| {
        json!({
            "name": column.name,
            "type": column.r#type,
            "filling": word(column.filling().as_str_name()),
            "from_step": given(&column.from_step),
            "from_column": given(&column.from_column),
            "expression": given(&column.expression),
            "risks": column.risks,
        })
    };
    let option = |option: &v1::PlannedOption| json!({ "name": option.name, "value": option.value, "origin": option.origin });
    json!({
        "name": step.name,
        "kind": word(step.kind().as_str_name()),
        "agent": step.agent,
        "connection": given(&step.connection),
        "table": given(&step.table),
        "inputs": step.inputs,
        "work_table": Some(&step.name).filter(|_| step.kind() != v1::StepKind::Load),
        "contents": if step.changes { "changes" } else if step.delta { "delta" } else { "full" },
        "creates_target": step.creates_target,
        "columns": step.columns.iter().map(column).collect::<Vec<_>>(),
        "options": step.options.iter().map(option).collect::<Vec<_>>(),
        "sql": step.statements,
        "notes": step.notes,
        "error": step.error.as_ref().map(output::error),
    })
}

fn describe(step: &v1::StepPlan) -> String {
    let v1::StepPlan { name, agent, connection, .. } = step;
    let place = given(&step.table)
        .map_or(format!("rows from `{connection}`"), |table| format!("`{table}` in `{connection}`"));
    let inputs = step.inputs.iter().map(|input| format!("`{input}`")).collect::<Vec<_>>().join(", ");
    let rows = if step.changes {
        "changes"
    } else if step.delta {
        "new rows"
    } else {
        "all rows"
    };
    let does = match step.kind() {
        v1::StepKind::Load => format!(
            "{inputs} ({rows}) into {place}{}",
            if step.creates_target { ", which it creates" } else { "" }
        ),
        v1::StepKind::Map => format!("{inputs} into work table `{name}` ({rows})"),
        _ => format!("{place} into work table `{name}` ({rows})"),
    };
    let mut lines = vec![format!("{} `{name}` on `{agent}`: {does}", word(step.kind().as_str_name()))];
    if let Some(error) = &step.error {
        lines.push(format!("cannot be planned: {}", error.message));
        return lines.join("\n  ");
    }
    let row = |column: &v1::PlannedColumn| {
        vec![column.name.clone(), column.r#type.clone(), source(column, name), column.risks.join("; ")]
    };
    lines.extend(
        output::table(&["COLUMN", "TYPE", "FROM", "FAILS IF"], 4, step.columns.iter().map(row))
            .lines()
            .map(Into::into),
    );
    lines.extend(
        step.options
            .iter()
            .map(|option| format!("option {}: {} ({})", option.name, json!(option.value), option.origin)),
    );
    lines.extend(step.notes.iter().map(|note| format!("note: {note}")));
    lines.extend(step.statements.iter().map(|statement| format!("{statement};")));
    lines.join("\n  ")
}

fn source(column: &v1::PlannedColumn, step: &str) -> String {
    match column.filling() {
        Filling::Load => "the load's history".into(),
        Filling::Database => "the database".into(),
        Filling::Unlinked => "unlinked".into(),
        _ if !column.expression.is_empty() => format!("{step}: {}", column.expression),
        _ => format!("{}.{}", column.from_step, column.from_column),
    }
}
