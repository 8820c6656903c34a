//! `plan`, `preview`, `positions` and `reset`, for a job file in this process or a stored job.

use std::path::Path;

use indicatif::HumanCount;
use rowferry_job::Connections;
use rowferry_proto::v1::{self, job_choice::Job};
use rowferry_types::{Result, fault};
use serde_json::{Value, json};

use crate::arguments::{Inspect, JobChoice};
use crate::fleet::Remote;
use crate::local::{self, Quiet};
use crate::output::{self, Exit, Output, note};
use crate::plan;

pub(crate) async fn run(command: Inspect, remote: Remote, output: Output) -> Result<Exit> {
    let (Inspect::Plan { job, .. }
    | Inspect::Preview { job, .. }
    | Inspect::Positions { job }
    | Inspect::Reset { job, .. }) = &command;
    let (_host, mut client, job) = if job.job.ends_with(".yaml") || job.job.ends_with(".yml") {
        let (host, definition) = open(job, &command).await?;
        let client = host.client();
        (Some(host), client, Job::File(definition.into()))
    } else if job.data.is_some() || job.connections.is_some() {
        return Err(fault!(
            BadUsage,
            "--data and --connections go with a job file; name one that ends in .yaml"
        ));
    } else {
        (None, remote.connect().await?, Job::Name(job.job.clone()))
    };
    let job = v1::JobChoice { job: Some(job) };
    match command {
        Inspect::Plan { param, .. } => {
            let request = v1::PlanJobRequest { job: Some(job), params: param.into_iter().collect() };
            return Ok(plan::show(&client.plan(request).await?, output));
        }
        Inspect::Preview { step, table, rows, param, .. } => {
            let request = v1::PreviewStepRequest {
                job: Some(job),
                params: param.into_iter().collect(),
                step,
                table: table.unwrap_or_default(),
                rows,
            };
            let preview = client.preview(request).await?;
            show_sample(&preview.sample.unwrap_or_default(), output);
            preview.notes.iter().for_each(|text| note(format_args!("note: {text}")));
        }
        Inspect::Positions { .. } => {
            let positions = client.positions(job).await?;
            output.result(&positions.iter().map(position).collect::<Vec<_>>(), table(&positions));
        }
        Inspect::Reset { step, agent, to, keep_backlog, .. } => {
            let (step, agent) = (step.unwrap_or_default(), agent.unwrap_or_default());
            show_reset(
                &client.reset(v1::ResetJobRequest { job: Some(job), step, agent, to, keep_backlog }).await?,
                output,
            );
        }
    }
    Ok(Exit::Success)
}

async fn open(choice: &JobChoice, command: &Inspect) -> Result<(Quiet, rowferry_job::Definition)> {
    let path = Path::new(&choice.job);
    let (definition, job) = local::read_job(path)?;
    let connections = match command {
        Inspect::Plan { .. } | Inspect::Preview { .. } => {
            local::connections(path, choice.connections.as_deref())?
        }
        Inspect::Positions { .. } | Inspect::Reset { .. } => Connections::default(),
    };
    let data = local::data_folder(path, choice.data.as_deref(), &job.name);
    let is_kept = data.exists() || matches!(command, Inspect::Reset { .. });
    Ok((Quiet::open(Some(data.as_path()).filter(|_| is_kept), connections).await?, definition))
}

fn show_sample(sample: &v1::Sample, output: Output) {
    let names: Vec<&str> = sample.columns.iter().map(|column| column.name.as_str()).collect();
    let object = |row: &v1::SampleRow| {
        names
            .iter()
            .zip(&row.cells)
            .map(|(name, cell)| ((*name).to_owned(), json!(cell.text)))
            .collect::<Value>()
    };
    let json = json!({
        "columns": sample.columns.iter().map(|column| json!({ "name": column.name, "type": column.r#type })).collect::<Vec<_>>(),
        "rows": sample.rows.iter().map(object).collect::<Vec<_>>(),
        "cut": sample.cut,
    });
    let cells =
        |row: &v1::SampleRow| row.cells.iter().map(|cell| output::cell(cell.text.as_deref())).collect();
    output.result(&json, output::table(&names, names.len(), sample.rows.iter().map(cells)));
    if sample.cut {
        note("warning: values over 16 KiB, or rows beyond 2 MiB, were cut; load a file to see everything");
    }
}

fn position(position: &v1::CursorPosition) -> Value {
    let backlog =
        |load: &v1::Backlog| json!({ "load": load.load, "batches": load.batches, "rows": load.rows });
    json!({
        "step": position.step,
        "agent": position.agent,
        "table": Some(&position.table).filter(|table| !table.is_empty()),
        "cursor": position.cursor,
        "position": position.value,
        "updated_at": output::time(position.updated_at),
        "backlog": position.backlog.iter().map(backlog).collect::<Vec<_>>(),
    })
}

fn table(positions: &[v1::CursorPosition]) -> String {
    let backlog = |load: &v1::Backlog| {
        format!("{} (rows: {}, batches: {})", load.load, HumanCount(load.rows), load.batches)
    };
    let row = |position: &v1::CursorPosition| {
        let backlog = position.backlog.iter().map(backlog).collect::<Vec<_>>().join("; ");
        vec![
            if position.table.is_empty() {
                position.step.clone()
            } else {
                format!("{}: {}", position.step, position.table)
            },
            position.agent.clone(),
            position.cursor.clone(),
            position.value.as_deref().map_or("-".into(), |value| output::cell(Some(value))),
            output::time(position.updated_at).unwrap_or_else(|| "never".into()),
            if backlog.is_empty() { "none".into() } else { backlog },
        ]
    };
    output::table(
        &["STEP", "AGENT", "CURSOR", "POSITION", "UPDATED", "BACKLOG"],
        6,
        positions.iter().map(row),
    )
}

fn show_reset(reset: &v1::ResetJobResponse, output: Output) {
    let v1::ResetJobResponse { positions, dropped_batches, dropped_rows } = reset;
    let listed: Vec<_> = positions.iter().map(position).collect();
    output.result(
        &json!({ "positions": listed, "dropped_batches": dropped_batches, "dropped_rows": dropped_rows }),
        table(positions),
    );
    if *dropped_batches > 0 {
        note(format_args!(
            "dropped {} rows from the backlog; the next run reads the source from its start",
            HumanCount(*dropped_rows)
        ));
    }
}
