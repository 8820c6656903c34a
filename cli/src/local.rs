//! `rowferry run` and `rowferry check`: a job file, in this process.

use std::path::{Path, PathBuf};

use rowferry_agent::Limits;
use rowferry_coordinator::{Placement, Settings};
use rowferry_job::{Connections, Job, Params, read_text};
use rowferry_proto::v1;
use rowferry_types::{Result, RunId, fault};

use crate::arguments::{Check, Run};
use crate::host::Host;
use crate::output::{Exit, Output, note};
use crate::progress::Progress;
use crate::{receipt, services, settings};

/// A job file's text and plan.
pub(crate) fn read_job(path: &Path) -> Result<(String, Job)> {
    let text = read_text(path)?;
    let job = Job::parse(&text).map_err(|error| error.in_file(&path.display().to_string(), &text))?;
    Ok((text, job))
}

fn beside(job: &Path, name: &str) -> PathBuf {
    job.parent().unwrap_or(Path::new("")).join(name)
}

impl Check {
    fn connections(&self) -> Result<Connections> {
        Connections::read(&self.connections.clone().unwrap_or_else(|| beside(&self.job, "connections.yaml")))
    }
}

pub(crate) fn check(files: &Check, output: Output) -> Result<Exit> {
    let (_, job) = read_job(&files.job)?;
    // A file that merely lies beside the job may not be the one that the job will run with.
    let is_binding = files.connections.is_some();
    let mut warnings = Vec::new();
    if is_binding || beside(&files.job, "connections.yaml").exists() {
        let connections = files.connections()?;
        let local = job.steps.iter().filter(|step| step.agent.is_local());
        warnings.extend(local.filter_map(|step| {
            connections.check(&step.action).err().map(|fault| format!("step `{}`: {fault}", step.name))
        }));
    }
    if is_binding && !warnings.is_empty() {
        return Err(fault!(BadJob, "{}", warnings.join("\n")));
    }
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let (name, steps) = (&job.name, job.steps.len());
    let json = serde_json::json!({ "job": name, "steps": steps, "warnings": warnings });
    output.result(
        &json,
        format_args!("job `{name}` is valid ({steps} {})", if steps == 1 { "step" } else { "steps" }),
    );
    Ok(Exit::Success)
}

pub(crate) async fn run(run: Run, output: Output) -> Result<Exit> {
    let (text, job) = read_job(&run.files.job)?;
    let params = run.param.into_iter().collect();
    Job::bind(&run.files.job.display().to_string(), &text, &params)?;
    let limits = settings::limits(run.limits.max_steps, run.limits.map_memory.as_deref(), None)?;
    // A folder for each job, so that different jobs can run at once.
    let data = run.data.unwrap_or_else(|| beside(&run.files.job, ".rowferry")).join("jobs").join(&job.name);
    Ok(receipt::conclude(&execute(&data, run.files.connections()?, limits, text, params).await?, output))
}

/// Runs a job to its end on an engine of its own. An interrupt cancels the run.
pub(crate) async fn execute(
    data: &Path,
    connections: Connections,
    limits: Limits,
    job: String,
    params: Params,
) -> Result<v1::Run> {
    let stop = services::stop_signal()?;
    let engine = Settings { placement: Placement::AllLocal, retention: settings::retention(None)? };
    let host = Host::open(data, connections, &engine, limits)?;
    let coordinator = &host.wiring.coordinator;
    coordinator.local_is_online().await?;

    let name = coordinator.apply("job".into(), job).await?.job;
    let run = match coordinator.resume(name.clone(), params.clone()).await? {
        Some(run) => {
            note(format_args!(
                "finishing run {} instead of starting a new one; to give it up, delete {}",
                run.run,
                data.display()
            ));
            run
        }
        None => coordinator.start(name, params).await?,
    };
    let (id, mut progress): (RunId, _) = (run.run.parse()?, Progress::default());
    let cancel_on_request = async {
        stop.await;
        // It is refused only if the run has just ended.
        let _ = coordinator.cancel(id.clone()).await;
        std::future::pending().await
    };
    let ended = tokio::select! {
        ended = progress.follow(coordinator.watch(id.clone())) => ended?,
        never = cancel_on_request => never,
    };
    if let Err(fault) = coordinator.sweep().await {
        note(format_args!("warning: cannot remove old work tables: {fault}"));
    }
    Ok(ended)
}
