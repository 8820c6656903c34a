//! Lists and resets positions (how far steps have read), sets a script's buffer X, and deletes jobs. A *journal*, which
//! is a transfer that reads a database's change log, keeps a part of its position on its source, such as a replication
//! slot, so these commands also ask the agents.
//!
//! Everything that could refuse a command is checked before anything is stopped or removed, and again once the job is
//! *held*, so that none of its runs can start.

use rowferry_core::{Fault, Result};
use rowferry_job::{Job, Step};
use rowferry_proto::v1;

use super::ad_hoc;
use crate::dispatcher::ad_hoc::{AdHocRequest, AdHocResult};
use crate::dispatcher::journals::{journal_name, journal_steps};
use crate::dispatcher::{DispatcherHandle, jobs, position_commands, position_list};
use crate::run::Duty;

/// What the agent of one journal has answered.
struct JournalAnswer {
    step: String,
    agent: String,
    /// The name of the journal's slot and publication.
    journal: String,
    /// The size of the log, if the agent was asked to measure it.
    result: Result<Option<v1::LogGauge>>,
}

async fn chosen_job(handle: &DispatcherHandle, choice: Option<v1::JobChoice>) -> Result<Job> {
    handle.with(move |dispatcher| jobs::chosen(dispatcher.view(), choice)).await
}

/// Lists a job's positions, each journal's with the log that its source holds for it.
pub(crate) async fn list(
    handle: &DispatcherHandle,
    choice: Option<v1::JobChoice>,
) -> Result<Vec<v1::CursorPosition>> {
    let job = chosen_job(handle, choice).await?;
    let listed = job.clone();
    let (mut positions, journals) = handle
        .with(move |dispatcher| {
            let view = dispatcher.view();
            Ok((position_list::list(view, &listed)?, journal_steps(view, &listed)?))
        })
        .await?;
    for answer in ask_journals(handle, &job, Duty::Gauge, journals).await? {
        for position in &mut positions {
            if position.step != answer.step || position.agent != answer.agent {
                continue;
            }
            position.journal.clone_from(&answer.journal);
            match &answer.result {
                Ok(log) => position.log = *log,
                // A position that is stopped, as after a restore of its source, is the first thing to mend, whatever
                // the source says now.
                Err(_) if position.stopped.is_some() => {}
                Err(fault) => position.error = Some(fault.clone().into()),
            }
        }
    }
    Ok(positions)
}

/// Removes the journals that start anew from their sources, and then resets the positions. Unless it is forced, it
/// first makes sure that those sources can be reached.
pub(crate) async fn reset(
    handle: &DispatcherHandle,
    request: v1::ResetJobRequest,
) -> Result<v1::ResetJobResponse> {
    let job = chosen_job(handle, request.job.clone()).await?;
    let journals = check_reset(handle, job.clone(), request.clone()).await?;
    if !request.force {
        check_sources_reachable(handle, &job, journals).await?;
    }
    let name = job.name.clone();
    let agent = request.agent.parse().ok();
    let work = move |handle: DispatcherHandle| async move {
        let journals = check_reset(&handle, job.clone(), request.clone()).await?;
        let leftovers = remove_journals(&handle, &job, journals).await?;
        let mut response =
            handle.with(move |dispatcher| position_commands::reset(dispatcher, &job, &request)).await?;
        response.notes.extend(leftovers);
        Ok(response)
    };
    handle.while_holding_site(name, agent, work).await
}

/// Returns the journals that the reset would remove from their sources.
async fn check_reset(handle: &DispatcherHandle, job: Job, request: v1::ResetJobRequest) -> Result<Vec<Step>> {
    handle.with(move |dispatcher| position_commands::check_reset(dispatcher.view(), &job, &request)).await
}

/// Sets the buffer X that a step's script keeps between runs, and lists the job's positions.
pub(crate) async fn set_buffer(
    handle: &DispatcherHandle,
    request: v1::SetBufferRequest,
) -> Result<Vec<v1::CursorPosition>> {
    let to_check = request.clone();
    let job = handle
        .with(move |dispatcher| {
            let job = jobs::chosen(dispatcher.view(), to_check.job.clone())?;
            position_commands::position_with_buffer(dispatcher.view(), &job, &to_check)?;
            Ok(job)
        })
        .await?;
    let name = job.name.clone();
    let work = move |handle: DispatcherHandle| async move {
        handle.with(move |dispatcher| position_commands::set_buffer(dispatcher, &job, &request)).await
    };
    handle.while_holding(name, work).await
}

/// Deletes a job. Returns a note for each journal that could not be removed from its source.
pub(crate) async fn delete_job(
    handle: &DispatcherHandle,
    request: v1::DeleteJobRequest,
) -> Result<Vec<String>> {
    let v1::DeleteJobRequest { job: name, force } = request;
    let job = handle.with(move |dispatcher| jobs::for_deletion(dispatcher.view(), &name)).await?;
    let journals = check_delete(handle, job.clone(), force).await?;
    if !force {
        check_sources_reachable(handle, &job, journals).await?;
    }
    let name = job.name.clone();
    let work = move |handle: DispatcherHandle| async move {
        let journals = check_delete(&handle, job.clone(), force).await?;
        let leftovers = remove_journals(&handle, &job, journals).await?;
        handle.with(move |dispatcher| jobs::delete(dispatcher, &job.name)).await?;
        Ok(leftovers)
    };
    handle.while_holding(name, work).await
}

/// Returns the journals that the deletion would remove from their sources.
async fn check_delete(handle: &DispatcherHandle, job: Job, force: bool) -> Result<Vec<Step>> {
    handle.with(move |dispatcher| jobs::check_delete(dispatcher.view(), &job, force)).await
}

/// Refuses unless every journal's source can be reached, since a dropped slot cannot be put back.
pub(super) async fn check_sources_reachable(
    handle: &DispatcherHandle,
    job: &Job,
    journals: Vec<Step>,
) -> Result<()> {
    for JournalAnswer { step, agent, result, .. } in ask_journals(handle, job, Duty::Reach, journals).await? {
        if let Err(fault) = result {
            let cause = format!("step `{step}` on `{agent}` cannot clean up its source: {}", fault.problem());
            return Err(Fault::new(fault.code, cause).with_hint("mend that, or pass --force"));
        }
    }
    Ok(())
}

/// Removes the journals from their sources, and returns a note for each that has failed. Even a failed removal may have
/// dropped its slot, so the command must not stop from here on, or that journal would keep a position without its slot.
pub(super) async fn remove_journals(
    handle: &DispatcherHandle,
    job: &Job,
    journals: Vec<Step>,
) -> Result<Vec<String>> {
    let mut leftovers = Vec::new();
    for JournalAnswer { step, agent, journal, result } in
        ask_journals(handle, job, Duty::Forget, journals).await?
    {
        if let Err(fault) = result {
            leftovers.push(format!(
                "step `{step}` on `{agent}`: {}; on PostgreSQL, drop the replication slot and the publication \
                 {journal} by hand",
                fault.problem()
            ));
        }
    }
    Ok(leftovers)
}

/// Has the agent of each journal do `duty`, in an ad-hoc run.
async fn ask_journals(
    handle: &DispatcherHandle,
    job: &Job,
    duty: Duty,
    journals: Vec<Step>,
) -> Result<Vec<JournalAnswer>> {
    if journals.is_empty() {
        return Ok(Vec::new());
    }
    let job = Job { steps: journals, ..job.clone() };
    let AdHocResult { run, reports, .. } = ad_hoc::run(handle, AdHocRequest::EachStep { duty, job }).await?;
    handle
        .with(move |dispatcher| {
            let mut answers = Vec::new();
            for (index, task) in run.tasks.into_iter().enumerate() {
                answers.push(JournalAnswer {
                    journal: journal_name(&dispatcher.store, &run.outline.job, &task.name, &task.agent)?,
                    step: task.name,
                    agent: task.agent.to_string(),
                    result: match task.error {
                        Some(fault) => Err(fault),
                        None => Ok(reports.get(&index).and_then(|report| report.gauge)),
                    },
                });
            }
            Ok(answers)
        })
        .await
}
