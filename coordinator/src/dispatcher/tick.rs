//! What the dispatcher does when its alarms are due.

use rowferry_core::Result;

use super::active::{ActiveRun, RunKind};
use super::alarms::Alarm;
use super::engine::{Dispatcher, PAUSE_AFTER_FAULT};
use super::runs::{self, Trigger};
use super::{continuous, overlap, rounds, status};
use crate::run::Event;

/// Handles the alarms that are due. One that fails is set again, and holds up no other.
pub(crate) fn tick(dispatcher: &mut Dispatcher) -> Result<()> {
    let now = dispatcher.now();
    let mut result = Ok(());
    for alarm in dispatcher.alarms.take_due(now) {
        if let Err(fault) = ring(dispatcher, &alarm) {
            dispatcher.alarms.set(alarm, Some(now + PAUSE_AFTER_FAULT));
            result = Err(fault);
        }
    }
    result
}

/// Starts all pauses and time limits anew. Each would otherwise be longer by as much as the clock has been set back.
pub(crate) fn note_clock_set_back(dispatcher: &mut Dispatcher) -> Result<()> {
    let now = dispatcher.now();
    dispatcher.scheduler.note_clock_set_back(now);
    dispatcher.back_offs.end(None, None, now);
    dispatcher.alarms.set(Alarm::Silence, Some(now));
    for job in dispatcher.store.job_names()? {
        continuous::stop(dispatcher, &job)?;
        dispatcher.look_at_job(&job);
        dispatcher.alarms.set(Alarm::Freshness(job.clone()), Some(now));
        for id in dispatcher.active.ids_of_job(&job) {
            if let Some(ActiveRun { kind: RunKind::Stored(state), .. }) = dispatcher.active.get_mut(&id) {
                state.last_finish = now;
            }
            dispatcher.advance(&id, Event::Restarted)?;
        }
    }
    Ok(())
}

fn ring(dispatcher: &mut Dispatcher, alarm: &Alarm) -> Result<()> {
    match alarm {
        Alarm::Run(id) => dispatcher.advance(id, Event::Tick)?,
        Alarm::Job(job) => {
            // A run can start only between two rounds, so it goes first.
            start_if_due(dispatcher, job)?;
            rounds::start_rounds(dispatcher, job)?;
        }
        Alarm::EndOfBackOff(job, agent) => {
            continuous::note_released(dispatcher, job, std::slice::from_ref(agent))
        }
        Alarm::Poll(job, agent) => continuous::make_due(dispatcher, job, agent),
        Alarm::Freshness(job) => status::check_freshness(dispatcher, job)?,
        Alarm::Silence => {
            let now = dispatcher.now();
            let next = dispatcher.alerter.check_agents(&mut dispatcher.store, &dispatcher.sessions, now)?;
            dispatcher.alarms.set(Alarm::Silence, next);
        }
    }
    Ok(())
}

/// Starts a job whose schedule is due, unless it is running or is held for a reset, a repair or a deletion. Whatever
/// ends such a wait has the dispatcher look at the job again.
fn start_if_due(dispatcher: &mut Dispatcher, name: &str) -> Result<()> {
    let now = dispatcher.now();
    let Some(schedule) = dispatcher.scheduler.next_start(name) else { return Ok(()) };
    if dispatcher.is_draining || dispatcher.holds.is_held(name) {
        return Ok(());
    }
    let Some(earliest) = overlap::earliest_start(dispatcher, name, schedule.is_continuous) else {
        return Ok(());
    };
    let start = schedule.due.max(earliest);
    if start > now {
        dispatcher.alarms.set_at_latest(Alarm::Job(name.into()), start);
        return Ok(());
    }
    let trigger = if schedule.is_continuous { Trigger::Continuous } else { Trigger::Schedule };
    // If a load of an earlier run may have committed, that run is retried instead, to learn from the target whether it
    // did.
    let started = match dispatcher.store.run_in_doubt(name)? {
        Some(run) => runs::retry(dispatcher, &run.id).map(|_| true),
        None => runs::start_by_schedule(dispatcher, name, trigger),
    };
    if started == Ok(false) {
        return Ok(());
    }
    let refusal = started.err();
    // Only the first of consecutive refusals is reported.
    if let Some(fault) = &refusal
        && dispatcher.scheduler.refusal(name).is_none()
    {
        dispatcher.alerter.report_refusal(&mut dispatcher.store, name, fault, now)?;
    }
    dispatcher.scheduler.note_start(&mut dispatcher.store, name, refusal, now)?;
    dispatcher.look_at_job(name);
    Ok(())
}
