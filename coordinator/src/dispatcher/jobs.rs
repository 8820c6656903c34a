//! Applies, describes, pauses and deletes stored jobs, and stores the schemas that they can name.
//!
//! A stored job may no longer parse after an upgrade with stricter rules. It then holds up no other job, and can
//! still be listed, replaced and deleted.
//!
//! A *position* is how far a transfer has read, and the *backlog* is the rows that still wait for a load. A *journal*
//! is a transfer that reads a database's change log, and may keep a replication slot there.

use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{Code, Fault, OrFault, Result, check_name, counted, fault, suggest};
use rowferry_job::{Definition, GLOBAL, Job, Params, Step, TargetSchema};
use rowferry_proto::v1;

use super::access::Caller;
use super::alarms::Alarm;
use super::catalog::{LoadedJob, job_without_steps};
use super::engine::Dispatcher;
use super::scheduler::Scheduler;
use super::view::StateView;
use super::{continuous, holds, journals, kept_copies, placement};
use crate::run::BacklogBatch;
use crate::settings::Placement;
use crate::store::Store;

/// Stores a job as a new version, if it has changed. Job names are shared by all projects, so a name that is taken
/// in another project is most likely a clash, and is refused unless `may_move` is set.
pub(crate) fn apply(
    dispatcher: &mut Dispatcher,
    definition: Definition,
    may_move: bool,
) -> Result<v1::ApplyJobResponse> {
    let loaded = load_file(dispatcher.view(), definition)?;
    let job = loaded.checked()?;
    if let Some(project) = dispatcher.store.project(&job.name)?
        && project != job.project
        && !may_move
    {
        return Err(fault!(
            Refused,
            "job `{}` is in project `{project}`, and this file puts it into project `{}`",
            job.name,
            job.project
        )
        .with_hint("give the file another `name`, or pass --move to move the job with its positions"));
    }
    let now = dispatcher.now();
    let (version, changed) = dispatcher.store.save_job(&job.name, &job.project, &loaded.definition, now)?;
    if changed {
        reschedule(dispatcher, job)?;
    }
    Ok(v1::ApplyJobResponse { job: job.name.clone(), version, changed })
}

/// Loads a job that a client has sent, with the stored schemas that it names: its project's, or else global ones.
fn load_file(view: StateView<'_>, definition: Definition) -> Result<Arc<LoadedJob>> {
    let sent = view.catalog.sent(definition);
    let lacking = sent.parsed()?.missing_schemas();
    if lacking.is_empty() {
        return Ok(sent);
    }
    let project = &sent.checked()?.project;
    let mut schemas = view.store.schemas()?;
    schemas.retain(|schema| schema.project == *project || schema.project == GLOBAL);
    let mut parsed = sent.parsed()?.clone();
    for name in lacking {
        let named = schemas.iter().filter(|schema| schema.name == name);
        let Some(schema) = named.max_by_key(|schema| schema.project == *project) else {
            return Err(no_such_schema(view.settings.placement, &name, project, &schemas));
        };
        parsed.attach_schema(name, schema.source.clone());
    }
    Ok(Arc::new(LoadedJob::from_parsed(parsed)))
}

/// The fault for a job that names a schema which is not stored.
fn no_such_schema(placement: Placement, name: &str, project: &str, schemas: &[v1::Schema]) -> Fault {
    if placement == Placement::AllLocal {
        return fault!(
            BadJob,
            "`schema: {name}` names a coordinator's schema, and this job runs without one"
        )
        .with_hint("name an .avsc file or list the columns, or use `rowferry apply`");
    }
    let others = suggest(name, schemas.iter().map(|schema| &schema.name));
    fault!(BadJob, "the coordinator has no schema `{name}` for project `{project}`")
        .with_hint(format!("store it with `rowferry schemas put`, or name an .avsc file ({others})"))
}

/// Stores a schema, once its names are valid and its text parses.
pub(crate) fn put_schema(store: &mut Store, schema: &v1::Schema) -> Result<()> {
    check_name("project", &schema.project)?;
    check_name("schema", &schema.name)?;
    if schema.name.contains('.') {
        return Err(fault!(BadUsage, "a job takes a schema with a dot in its name for a file")
            .with_hint("choose a name without one"));
    }
    schema.source.parse::<TargetSchema>()?;
    store.put_schema(schema)
}

/// Loads the job that a request names or has brought along as a file.
pub(super) fn load_chosen(view: StateView<'_>, choice: Option<v1::JobChoice>) -> Result<Arc<LoadedJob>> {
    match choice.and_then(|choice| choice.job) {
        Some(v1::job_choice::Job::Name(name)) => Ok(view.newest_job(&name)?.job),
        Some(v1::job_choice::Job::File(file)) => load_file(view, file.into()),
        None => Err(fault!(BadUsage, "the request names no job").with_hint("add one")),
    }
}

/// Gives the job of a request with stand-ins for its parameters, for whatever does not depend on their values.
pub(crate) fn chosen(view: StateView<'_>, choice: Option<v1::JobChoice>) -> Result<Job> {
    let job = load_chosen(view, choice)?.checked()?.clone();
    Ok(placement::place(view.settings.placement, job))
}

/// Sets the timer of a job that has been changed, paused or resumed.
fn reschedule(dispatcher: &mut Dispatcher, job: &Job) -> Result<()> {
    if !dispatcher.settings.keeps_schedules {
        return Ok(());
    }
    let now = dispatcher.now();
    continuous::stop(dispatcher, &job.name)?;
    dispatcher.back_offs.end(Some(&job.name), None, now);
    dispatcher.look_at_job(&job.name);
    dispatcher.alarms.set(Alarm::Freshness(job.name.clone()), Some(now));
    // `true` says that the job has changed, so a different schedule gets a new due time.
    dispatcher.scheduler.reschedule(&mut dispatcher.store, job, true, now)
}

/// Sets every job's timer at start-up.
pub(super) fn schedule_all(dispatcher: &mut Dispatcher) -> Result<()> {
    if !dispatcher.settings.keeps_schedules {
        return Ok(());
    }
    let scheduled = dispatcher.store.scheduled()?;
    for name in dispatcher.store.job_names()? {
        let was_scheduled = scheduled.contains(&name);
        let now = dispatcher.now();
        let newest = dispatcher.view().newest_job(&name)?.job;
        dispatcher.look_at_job(&name);
        // No site could be kept fresh while the coordinator was down, so each gets the time to catch up.
        if let Ok(Job { fresh_within: Some(limit), .. }) = newest.checked() {
            let first_look = now + (*limit).min(Duration::from_mins(1));
            dispatcher.alarms.set(Alarm::Freshness(name.clone()), Some(first_look));
        }
        match newest.checked() {
            Ok(job) if job.schedule.is_some() => {
                // `false` says that the job has not changed, so it keeps its stored due time.
                dispatcher.scheduler.reschedule(&mut dispatcher.store, job, false, now)?
            }
            // The job has lost its schedule while no timers were kept.
            Ok(_) if was_scheduled => dispatcher.store.unschedule(&name)?,
            Ok(_) => {}
            Err(fault) => {
                tracing::error!(
                    job = name,
                    code = %fault.code,
                    "job `{name}` no longer parses; apply a corrected file, or delete it: {fault}"
                );
                if was_scheduled {
                    dispatcher.alerter.report_refusal(&mut dispatcher.store, &name, &fault, now)?;
                }
            }
        }
    }
    Ok(())
}

/// Pauses or resumes a job's schedule. The times that pass during a pause are not made up for.
pub(crate) fn set_paused(dispatcher: &mut Dispatcher, name: &str, paused: bool) -> Result<v1::Job> {
    let newest = dispatcher.view().newest_job(name)?.job;
    let job = newest.checked()?;
    if dispatcher.store.schedule(name)?.is_paused != paused {
        dispatcher.store.save_schedule(name, paused, None)?;
        reschedule(dispatcher, job)?;
        tracing::info!(job = name, "job `{name}` is {}", if paused { "paused" } else { "resumed" });
    }
    describe(dispatcher.view(), &dispatcher.scheduler, name)
}

/// The names of the jobs that `caller` may see, in order.
pub(crate) fn visible_names(store: &Store, caller: &Caller) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in store.job_names()? {
        if store.project(&name)?.is_some_and(|project| caller.has_project(&project)) {
            names.push(name);
        }
    }
    Ok(names)
}

/// Describes a job as a list shows it. A job that no longer parses has only what is known without its text.
pub(crate) fn describe(view: StateView<'_>, scheduler: &Scheduler, name: &str) -> Result<v1::Job> {
    let newest = view.newest_job(name)?;
    let stored = v1::Job {
        name: name.into(),
        version: newest.number,
        paused: view.store.schedule(name)?.is_paused,
        backlog_batches: view.store.count_backlog_batches(name)?,
        last_run: view.store.latest_run(name)?.map(|run| view.listed(&run)),
        ..Default::default()
    };
    Ok(match newest.job.checked() {
        Ok(job) => v1::Job {
            project: job.project.clone(),
            description: job.description.clone(),
            owner: job.owner.clone(),
            administrator: job.administrator.clone(),
            params: job.params.clone(),
            has_journal: job.steps.iter().any(|step| step.may_have_cursor(&rowferry_job::Cursor::Journal)),
            schedule: job.schedule.as_ref().map(ToString::to_string).unwrap_or_default(),
            next_runs: scheduler.next_runs(name).into_iter().map(Into::into).collect(),
            error: scheduler.refusal(name).cloned().map(Into::into),
            ..stored
        },
        Err(fault) => v1::Job {
            project: view.store.project(name)?.unwrap_or_default(),
            error: Some(fault.into()),
            ..stored
        },
    })
}

/// Describes a job, with the file of the version that is asked for. That version is also returned, for
/// [`add_checked_json`].
pub(crate) fn describe_with_file(
    view: StateView<'_>,
    scheduler: &Scheduler,
    request: &v1::GetJobRequest,
) -> Result<(v1::GetJobResponse, Arc<LoadedJob>)> {
    let name = &request.job;
    let job = describe(view, scheduler, name)?;
    let version = (request.version > 0).then_some(request.version);
    let Some(stored) = view.catalog.find(view.store, name, version)? else {
        return Err(fault!(NotFound, "job `{name}` has no version {}", request.version)
            .with_hint(format!("its newest is {}", job.version)));
    };
    let response = v1::GetJobResponse {
        job: Some(job),
        file: Some(stored.job.definition.clone().into()),
        versions: view.store.versions(name)?,
        checked_json: String::new(),
    };
    Ok((response, stored.job))
}

/// Adds the checked job that the console draws. Filling in a job's parameters compiles its scripts, so this runs
/// outside the dispatcher, where it holds up no run.
pub(crate) fn add_checked_json(
    mut response: v1::GetJobResponse,
    loaded: &LoadedJob,
) -> Result<v1::GetJobResponse> {
    if let Some(shown) = response.job.as_ref().and_then(|described| bind_for_display(loaded, described)) {
        response.checked_json =
            serde_json::to_string(&shown).or_fault(Code::Internal, "write the checked job")?;
    }
    Ok(response)
}

/// Gives the job with each parameter's name in place of a value. A parameter that is a whole file name has to give
/// the format too, so then the last run's values stand in, or else names that end in `.csv`.
fn bind_for_display(loaded: &LoadedJob, described: &v1::Job) -> Option<Job> {
    let names = |ending: &str| -> Params {
        described.params.iter().map(|name| (name.clone(), format!("‹{name}›{ending}"))).collect()
    };
    let last_values = described.last_run.as_ref().map(|run| run.params.clone()).unwrap_or_default();
    let bound = [names(""), last_values, names(".csv")].iter().find_map(|params| loaded.bind(params).ok());
    bound.or_else(|| loaded.checked().ok().cloned())
}

/// Gives a job that is to be deleted. If it no longer parses it has no steps, but its journals can still be found from
/// its positions.
pub(crate) fn for_deletion(view: StateView<'_>, name: &str) -> Result<Job> {
    match view.newest_job(name)?.job.checked() {
        Ok(job) => Ok(placement::place(view.settings.placement, job.clone())),
        Err(_) => job_without_steps(view.store, name),
    }
}

/// Refuses a deletion that would lose rows, unless it is forced. Returns the journals that it must clean up.
pub(crate) fn check_delete(view: StateView<'_>, job: &Job, force: bool) -> Result<Vec<Step>> {
    holds::check_can_hold(view, &job.name)?;
    let mut backlog = view.store.backlog(&job.name)?;
    // The rows of a continuous run that is under way may well be loaded before it has stopped.
    backlog.retain(|waiting| !view.active.contains(&waiting.batch.run));
    let rows: u64 = backlog.iter().map(BacklogBatch::rows).sum();
    if rows > 0 && !force {
        return Err(fault!(Refused, "the job's backlog holds {}", counted(rows, "row"))
            .with_hint("run the job to load it, or give it up with --force"));
    }
    journals::journal_steps(view, job)
}

/// Deletes a job with its positions and its backlog. Its runs stay in the history.
pub(crate) fn delete(dispatcher: &mut Dispatcher, name: &str) -> Result<()> {
    let superseded = holds::check_settled(&dispatcher.store, name)?;
    let holders = kept_copies::holders(dispatcher, name)?;
    dispatcher.store.delete_job(name, superseded.as_ref())?;
    for agent in &holders {
        kept_copies::order_removal(dispatcher, agent, name.into());
    }
    dispatcher.scheduler.remove(name);
    dispatcher.back_offs.forget_job(name);
    dispatcher.catalog.forget(name);
    tracing::info!(job = name, "job `{name}` is deleted");
    dispatcher.sweep_queue.request_all();
    Ok(())
}
