//! The commands that manage the agents, jobs and runs of a coordinator. All of them use its public API.

use std::path::Path;

use rowferry_core::{AgentName, Result, suggest};
use rowferry_job::Step;
use rowferry_proto::{Client, v1};
use serde_json::json;

use crate::arguments::admin::Admin;
use crate::arguments::{Fleet, Runs};
use crate::output::{self, Exit, Output, note};
use crate::passive_host::PassiveHost;
use crate::remote::Remote;
use crate::{admin, agents, job_file, jobs, progress, receipt, rejects, status};

/// Connects to the coordinator, and runs one of these commands. A run's *receipt* says what each step has done.
pub(crate) async fn run(command: Fleet, remote: Remote, output: Output) -> Result<Exit> {
    // Two commands need no running coordinator, since they can open one in this process.
    let own_host = match &command {
        Fleet::Runs(Runs::Rejects(rejects)) => {
            PassiveHost::with_run(&rejects.run, rejects.data.as_deref()).await?
        }
        Fleet::Admin(Admin::Connections(command)) => admin::host_for_connections(command, &remote).await?,
        _ => None,
    };
    let connect = async || match &own_host {
        Some(host) => Ok(host.client()),
        None => remote.connect().await,
    };

    match command {
        Fleet::Apply { job, move_project } => apply(&job, move_project, &remote, output).await,
        Fleet::Start { name, param, wait, idempotency_key } => {
            let mut client = connect().await?;
            let key = idempotency_key.unwrap_or_default();
            let run = client.start_once(&name, param.into_iter().collect(), &key).await?;
            report_run(&mut client, &run, wait, output).await
        }
        Fleet::Retry { run, wait } => {
            let mut client = connect().await?;
            let run = client.retry(&run).await?;
            report_run(&mut client, &run, wait, output).await
        }
        Fleet::Cancel { run } => {
            receipt::show(&connect().await?.cancel(&run).await?, output);
            Ok(Exit::Success)
        }
        Fleet::Runs(command) => run_runs(&mut connect().await?, command, output).await,
        Fleet::Agents(command) => agents::run(&mut connect().await?, command, output).await,
        Fleet::Status { job, agent } => {
            let sites = connect().await?.sites(&job.unwrap_or_default(), &agent.unwrap_or_default()).await?;
            status::show(sites, output);
            Ok(Exit::Success)
        }
        Fleet::Jobs(command) => jobs::run(&mut connect().await?, command, output).await,
        Fleet::Admin(command) => admin::run(&mut connect().await?, command, output).await,
    }
}

/// With `wait`, follows a run to its end and prints its receipt. Without, only prints its id.
async fn report_run(client: &mut Client, run: &v1::Run, wait: bool, output: Output) -> Result<Exit> {
    if wait {
        let ended = progress::follow_remote(client, &run.run).await?;
        Ok(receipt::conclude(&ended, output))
    } else {
        receipt::show_started(run, output);
        Ok(Exit::Success)
    }
}

/// Stores a job file on the coordinator.
async fn apply(path: &Path, move_project: bool, remote: &Remote, output: Output) -> Result<Exit> {
    // The file is read first, so that a bad one is reported whether or not the coordinator is there.
    let (definition, job) = job_file::read(path)?;
    let mut client = remote.connect().await?;
    warn_of_unknown_agents(&job.steps, &client.agents(usize::MAX).await?);
    let request = v1::ApplyJobRequest { file: Some(definition.into()), move_project };
    let v1::ApplyJobResponse { job, version, changed } = client.apply_job(request).await?;
    let outcome = if changed { "now at" } else { "unchanged, at" };
    output.result(
        &json!({ "job": job, "version": version, "changed": changed }),
        format_args!("job `{job}` is {outcome} version {version}"),
    );
    Ok(Exit::Success)
}

/// Warns of steps that no known agent would run. The agent may join later, but the name is as likely to be a typo.
fn warn_of_unknown_agents(steps: &[Step], agents: &[v1::Agent]) {
    let known: Vec<AgentName> = agents.iter().filter_map(|agent| agent.name.parse().ok()).collect();
    for step in steps {
        let wanted = step.pool.as_ref().unwrap_or(&step.agent);
        if known.iter().any(|name| wanted.may_include(name)) {
            continue;
        }
        let name = &step.name;
        let fix = suggest(&wanted.to_string(), known.iter().map(AgentName::as_str));
        if wanted.is_pattern() {
            note(format_args!(
                "warning: step `{name}`: no agent matches `{wanted}` yet; invite some, or {fix}"
            ));
        } else {
            note(format_args!(
                "warning: step `{name}` will wait for agent `{wanted}`, which has never joined; invite it, or {fix}"
            ));
        }
    }
}

/// Runs a subcommand of `rowferry runs`.
async fn run_runs(client: &mut Client, command: Runs, output: Output) -> Result<Exit> {
    match command {
        Runs::List { job, limit } => list_runs(&client.runs(job.as_deref(), limit).await?, output),
        Runs::Show { run } => receipt::show(&client.run(&run).await?, output),
        Runs::Watch { run } => {
            let run = client.run(&run).await?;
            // `true` waits for the run to end.
            return report_run(client, &run, true, output).await;
        }
        Runs::Rejects(request) => rejects::run(client, request, output).await?,
    }
    Ok(Exit::Success)
}

fn list_runs(runs: &[v1::Run], output: Output) {
    let summaries: Vec<_> = runs.iter().map(receipt::summarize).collect();
    let rows = summaries.iter().map(|run| {
        vec![
            run.run.into(),
            run.job.into(),
            run.state.clone(),
            run.started_at.clone().unwrap_or_default(),
            format!("{:.2}", run.seconds),
        ]
    });
    // The columns from index 4 on are numbers, and are aligned right.
    let table = output::table_with_numbers(&["RUN", "JOB", "STATE", "STARTED", "SECONDS"], 4, rows);
    output.result(&summaries, table);
}
