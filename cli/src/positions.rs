//! Positions as the terminal and JSON show them.

use indicatif::{HumanBytes, HumanCount};
use rowferry_proto::v1;
use serde_json::{Value, json};

use crate::output::{self, Output, given, note};

pub(crate) fn show(positions: &[v1::CursorPosition], output: Output) {
    output.result(&positions.iter().map(position).collect::<Vec<_>>(), table(positions));
    let mut faults: Vec<_> = positions
        .iter()
        .filter_map(|position| Some((&position.step, &position.error.as_ref()?.message)))
        .collect();
    faults.dedup();
    faults.iter().for_each(|(step, message)| note(format_args!("warning: step `{step}`: {message}")));
}

fn position(position: &v1::CursorPosition) -> Value {
    let backlog =
        |load: &v1::Backlog| json!({ "load": load.load, "batches": load.batches, "rows": load.rows });
    json!({
        "step": position.step,
        "agent": position.agent,
        "table": given(&position.table),
        "cursor": given(&position.cursor),
        "position": position.value,
        "stopped": position.stopped,
        "updated_at": output::time(position.updated_at),
        "backlog": position.backlog.iter().map(backlog).collect::<Vec<_>>(),
        "x": position.x.as_deref().and_then(|x| serde_json::from_str::<Value>(x).ok()),
        "journal": given(&position.journal),
        "retained_bytes": position.log.map(|log| log.retained_bytes),
        "lag_bytes": position.log.and_then(|log| log.lag_bytes),
        "error": position.error.as_ref().map(output::error),
    })
}

fn table(positions: &[v1::CursorPosition]) -> String {
    let backlog = |load: &v1::Backlog| {
        format!("{} (rows: {}, batches: {})", load.load, HumanCount(load.rows), load.batches)
    };
    let has_log = positions.iter().any(|position| position.log.is_some());
    let has_x = positions.iter().any(|position| position.x.is_some());
    let has_stop = positions.iter().any(|position| position.stopped.is_some());
    let row = |position: &v1::CursorPosition| {
        let backlog = position.backlog.iter().map(backlog).collect::<Vec<_>>().join("; ");
        let bytes = |count: Option<u64>| count.map_or("-".into(), |count| HumanBytes(count).to_string());
        let mut cells = vec![
            if position.table.is_empty() {
                position.step.clone()
            } else {
                format!("{}: {}", position.step, position.table)
            },
            position.agent.clone(),
            if position.cursor.is_empty() { "-".into() } else { position.cursor.clone() },
            position.value.as_deref().map_or("-".into(), |value| output::cell(Some(value))),
            output::time(position.updated_at).unwrap_or_else(|| "never".into()),
            if backlog.is_empty() { "none".into() } else { backlog },
        ];
        if has_log {
            cells.extend(
                [position.log.and_then(|log| log.lag_bytes), position.log.map(|log| log.retained_bytes)]
                    .map(bytes),
            );
        }
        cells.extend(has_x.then(|| output::cell(position.x.as_deref().or(Some("-")))));
        if has_stop {
            cells.push(if position.stopped.is_some() { "stopped" } else { "ok" }.into());
        }
        cells
    };
    let mut header = vec!["STEP", "AGENT", "CURSOR", "POSITION", "UPDATED", "BACKLOG"];
    header.extend(["LAG", "RETAINED"].into_iter().filter(|_| has_log).chain(has_x.then_some("X")));
    header.extend(has_stop.then_some("STATE"));
    output::table(&header, header.len(), positions.iter().map(row))
}

pub(crate) fn show_reset(reset: &v1::ResetJobResponse, output: Output) {
    let v1::ResetJobResponse { positions, dropped_batches, dropped_rows, notes } = reset;
    notes.iter().for_each(|text| note(format_args!("warning: {text}")));
    let listed: Vec<_> = positions.iter().map(position).collect();
    output.result(
        &json!({ "positions": listed, "dropped_batches": dropped_batches, "dropped_rows": dropped_rows, "notes": notes }),
        table(positions),
    );
    if *dropped_batches > 0 || *dropped_rows > 0 {
        note(format_args!(
            "dropped {} from the backlog; the next run reads those that the source still has",
            output::counted(*dropped_rows, "row")
        ));
    }
}
