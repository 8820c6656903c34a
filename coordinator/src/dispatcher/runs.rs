//! Starts, resumes, cancels and retries the runs of stored jobs. Each of these returns the run's *receipt*, which is
//! its status and counts.
//!
//! A run is in doubt if one of its loads may have committed. No new run of its job starts until a retry has read the
//! target's *ledger* of committed loads, or a user has given the doubt up by cancelling the run.

use std::sync::Arc;

use rowferry_core::{Result, RunId, fault};
use rowferry_job::Params;
use rowferry_proto::v1;

use super::active::ActiveRun;
use super::engine::Dispatcher;
use super::setup::Setup;
use super::view::StateView;
use super::{continuous, overlap, participants, placement, regroup};
use crate::run::{Duty, Event, Run, RunOutline, RunState, job_tasks};

/// What starts a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    User,
    /// A schedule with `cron` or `every`.
    Schedule,
    Continuous,
}

/// Starts a run of a job's newest version for a user. If a run has been started with this idempotency `key`, it is
/// returned instead.
pub(crate) fn start(
    dispatcher: &mut Dispatcher,
    name: &str,
    params: &Params,
    key: Option<&str>,
) -> Result<v1::Run> {
    if let Some(key) = key
        && let Some(run) = dispatcher.store.run_with_key(name, key)?
    {
        if run.params != *params {
            return Err(fault!(Refused, "run {} has this key, and other parameters", run.id)
                .with_hint("use a new key"));
        }
        return dispatcher.view().receipt(&run.id);
    }
    check_may_run(dispatcher, name)?;
    check_no_doubt(dispatcher.view(), name)?;
    let setup = Setup::new(dispatcher.view(), name, params)?;
    if let Some(active) = overlap::run_in_the_way(dispatcher, &setup)? {
        return Err(fault!(Refused, "job `{name}` is running already")
            .with_hint(format!("wait for it, or stop it with `rowferry cancel {}`", active.id())));
    }
    let id = start_with(dispatcher, &setup, key, Trigger::User)?;
    dispatcher.view().receipt(&id)
}

/// Starts a run of a job whose schedule is due, and that has no run in doubt. Returns false if it has to wait for an
/// active run, or is continuous and has nothing to do.
pub(super) fn start_by_schedule(dispatcher: &mut Dispatcher, name: &str, trigger: Trigger) -> Result<bool> {
    let setup = match trigger {
        Trigger::Continuous => continuous::setup_if_due(dispatcher, name)?,
        _ => Some(Arc::new(Setup::new(dispatcher.view(), name, &Params::new())?)),
    };
    let Some(setup) = setup else {
        dispatcher.scheduler.clear_refusal(name);
        return Ok(false);
    };
    if let Some(id) = overlap::run_in_the_way(dispatcher, &setup)?.map(|active| active.id().clone()) {
        if trigger == Trigger::Schedule {
            overlap::look_again_later(dispatcher, &id);
        }
        return Ok(false);
    }
    start_with(dispatcher, &setup, None, trigger)?;
    Ok(true)
}

/// Lays out a run, stores it, and gives out its first steps. The run also loads the backlog, which is the rows that
/// earlier runs have read and not loaded.
fn start_with(
    dispatcher: &mut Dispatcher,
    setup: &Setup,
    key: Option<&str>,
    trigger: Trigger,
) -> Result<RunId> {
    let name = &setup.job.name;
    let now = dispatcher.now();
    let continuous = trigger == Trigger::Continuous;
    match dispatcher.store.active_run(name)? {
        None => regroup::regroup(&mut dispatcher.store, setup)?,
        Some(run) if dispatcher.active.contains(&run.id) => {}
        Some(run) => return Err(fault!(Refused, "run {} of the job is not settled", run.id)),
    }
    let choice = participants::choose(dispatcher, setup, trigger)?;
    let mut tasks = job_tasks(&setup.job, &setup.roles, &choice.participants, continuous)?;
    for task in &mut tasks {
        placement::finish_task(dispatcher.view(), &setup.job, task);
        if task.duty == Duty::Step {
            task.loads = setup.loads.get(&task.step).cloned();
        }
    }
    let id = RunId::new(now.into());
    let mut run = Run::new(id.clone(), &setup.job, tasks, now);
    run.outline.job_version = setup.version.number;
    run.outline.params = setup.params.clone();
    run.outline.continuous = continuous;
    run.outline.has_some_sites = choice.has_some_sites;

    // Only a job's last run can be retried, so the one before no longer needs its work tables.
    dispatcher.sweep_queue.add(dispatcher.store.latest_run(name)?.map(|run| run.id));
    dispatcher.store.add_run(&mut run, key)?;
    if !continuous {
        tracing::info!(job = name, run = %id, version = setup.version.number, "run {id} of job `{name}` started");
    }
    continuous::note_start(dispatcher, &run)?;
    dispatcher.active.insert(ActiveRun::of_job(
        run,
        Arc::clone(&setup.job),
        Arc::clone(&setup.version.job),
        now,
    ));
    dispatcher.advance(&id, Event::Tick)?;
    Ok(id)
}

/// Refuses while the coordinator is stopping, or the job is being reset, repaired or deleted.
fn check_may_run(dispatcher: &Dispatcher, job: &str) -> Result<()> {
    if dispatcher.is_draining {
        return Err(fault!(Unreachable, "the coordinator is stopping").with_hint("try again when it is back"));
    }
    dispatcher.holds.check_not_held(job)
}

/// Refuses a job that has a run in doubt.
fn check_no_doubt(view: StateView<'_>, job: &str) -> Result<()> {
    let Some(run) = view.store.run_in_doubt(job)? else { return Ok(()) };
    let id = &run.id;
    check_retry_can_settle(view, &run, &how_to_give_up(id))?;
    Err(fault!(Refused, "a load of run {id} may have committed").with_hint(format!(
        "settle that with `rowferry retry {id}`, or give it up with `rowferry cancel {id}`"
    )))
}

/// Resumes the job's last run if it was cut off or is in doubt. Returns `None` if a new run may start.
pub(crate) fn resume(dispatcher: &mut Dispatcher, name: &str, params: &Params) -> Result<Option<v1::Run>> {
    let Some(last) = dispatcher.store.latest_run(name)? else { return Ok(None) };
    let is_in_doubt = dispatcher.view().run(&last.id)?.totals().is_in_doubt;
    let newest_version = dispatcher.store.job(name, None)?.map(|(version, _)| version);
    let is_current = newest_version == Some(last.job_version) && last.params == *params;
    match last.state {
        RunState::Running if is_current || is_in_doubt => Ok(Some(dispatcher.view().receipt(&last.id)?)),
        RunState::Running => {
            cancel(dispatcher, &last.id)?;
            Ok(None)
        }
        _ if is_in_doubt => {
            // Without a coordinator service there is no `rowferry cancel` to advise.
            let hint = "finish the run with the release of rowferry that started it";
            check_retry_can_settle(dispatcher.view(), &last, hint)?;
            Ok(Some(retry(dispatcher, &last.id)?))
        }
        _ => Ok(None),
    }
}

/// Cancels an active run, or gives up the doubts of one that has ended.
pub(crate) fn cancel(dispatcher: &mut Dispatcher, id: &RunId) -> Result<v1::Run> {
    let run = dispatcher.view().outline(id)?;
    if run.state == RunState::Running {
        dispatcher.advance(id, Event::Cancel)?;
    } else if run.totals.is_in_doubt {
        let job = run.job.clone();
        dispatcher.reactivate(dispatcher.store.with_tasks(run)?, Event::Cancel)?;
        dispatcher.look_at_job(&job);
    } else {
        return Err(
            fault!(Refused, "run {id} has ended already").with_hint(format!("see `rowferry runs show {id}`"))
        );
    }
    dispatcher.view().receipt(id)
}

/// Runs again what has not succeeded in a job's last run. Of an earlier run, it only settles a doubt.
pub(crate) fn retry(dispatcher: &mut Dispatcher, id: &RunId) -> Result<v1::Run> {
    let mut run = dispatcher.view().outline(id)?;
    check_may_run(dispatcher, &run.job)?;
    dispatcher.holds.check_nothing_held(&run.job)?;
    let later = dispatcher.store.latest_run(&run.job)?.filter(|latest| latest.id != *id);
    if run.totals.is_in_doubt {
        run.superseded |= later.is_some();
    } else if let Some(later) = later {
        return Err(fault!(Refused, "run {} has superseded run {id}", later.id)
            .with_hint("retry that one, or start a new run"));
    } else if run.superseded {
        return Err(
            fault!(Refused, "the job was reset or deleted after run {id}").with_hint("start a new run")
        );
    }
    match run.state {
        RunState::Running => Err(fault!(Refused, "run {id} is still running")
            .with_hint(format!("follow it with `rowferry runs watch {id}`"))),
        RunState::Partial => Err(fault!(Refused, "run {id} went on without some agents")
            .with_hint("a new run catches up with them")),
        RunState::Succeeded => Err(fault!(Refused, "run {id} succeeded")
            .with_hint(format!("start a new run with `rowferry start {}`", run.job))),
        RunState::Failed | RunState::Cancelled => {
            check_retry_can_settle(dispatcher.view(), &run, &how_to_give_up(id))?;
            continuous::stop(dispatcher, &run.job)?;
            dispatcher.reactivate(dispatcher.store.with_tasks(run)?, Event::Retry)?;
            dispatcher.view().receipt(id)
        }
    }
}

/// Refuses with `hint` if the run is in doubt and its version of the job no longer parses. Only a retry reads the
/// ledger, and it needs that version.
fn check_retry_can_settle(view: StateView<'_>, run: &RunOutline, hint: &str) -> Result<()> {
    if run.totals.is_in_doubt && view.job_of_run(run)?.job.bind(&run.params).is_err() {
        let id = &run.id;
        return Err(fault!(
            Refused,
            "a load of run {id} may have committed, and its version of the job no longer parses"
        )
        .with_hint(hint));
    }
    Ok(())
}

fn how_to_give_up(id: &RunId) -> String {
    format!("look at the target, and give the run up with `rowferry cancel {id}`")
}
