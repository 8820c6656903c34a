//! Knows when each job with a schedule is next due. A job that is due stays so until it can start, so missed and
//! overlapping times collapse into one run.

use std::collections::BTreeMap;
use std::time::Duration;

use rowferry_core::{Fault, Result};
use rowferry_job::{Job, Schedule};

use crate::run::{RunOutline, RunState};
use crate::store::Store;
use crate::time::{Timestamp, back_off};

/// The pause between the runs of a continuous job without a journal. A journal, which reads a database's change log,
/// waits for changes by itself.
pub(super) const MINIMUM_INTERVAL: Duration = Duration::from_secs(1);
const NEXT_RUNS_SHOWN: usize = 5;

/// Where one job's schedule stands.
struct Timer {
    schedule: Schedule,
    has_journal: bool,
    /// When the next run starts, or `None` while the job is paused.
    due: Option<Timestamp>,
    /// The consecutive failed runs of a continuous job. The pause before the next run doubles with each.
    failures: u32,
    /// Why the job could not start when it was last due.
    refusal: Option<Fault>,
}

impl Timer {
    fn is_continuous(&self) -> bool {
        self.schedule == Schedule::Continuous
    }

    fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        self.schedule.next_after(time.into()).map(|next| Timestamp(next.timestamp_millis()))
    }

    fn set_due_unless_paused(&mut self, time: Timestamp) {
        if self.due.is_some() {
            self.due = Some(time);
        }
    }

    fn back_off(&mut self, now: Timestamp) {
        self.set_due_unless_paused(now + back_off(self.failures));
        self.failures += 1;
    }
}

/// When a job that is not paused is next to start.
pub(super) struct NextStart {
    pub due: Timestamp,
    pub is_continuous: bool,
}

/// Has a timer for each job with a schedule. It has none if the coordinator keeps no schedules.
#[derive(Default)]
pub(crate) struct Scheduler {
    timers: BTreeMap<String, Timer>,
}

impl Scheduler {
    /// Sets a job's timer from its newest version. `has_changed` is true when the job has just been applied with
    /// changes, paused or resumed, and false at start-up. The job keeps its stored due time, unless `has_changed` is
    /// set and its schedule is not the one that the timer had.
    pub(super) fn reschedule(
        &mut self,
        store: &mut Store,
        job: &Job,
        has_changed: bool,
        now: Timestamp,
    ) -> Result<()> {
        let name = &job.name;
        let before = self.timers.remove(name);
        let Some(schedule) = job.schedule.clone() else {
            return if has_changed { store.unschedule(name) } else { Ok(()) };
        };
        let stored = store.schedule(name)?;
        let keeps_time = !has_changed || before.is_some_and(|before| before.schedule == schedule);
        let has_journal = job.steps.iter().any(|step| step.may_have_cursor(&rowferry_job::Cursor::Journal));
        let mut timer = Timer { schedule, has_journal, due: None, failures: 0, refusal: None };
        timer.due = match stored.due {
            _ if stored.is_paused => None,
            Some(due) if keeps_time => Some(due),
            _ => timer.next_after(now),
        };
        store.save_schedule(name, stored.is_paused, if timer.is_continuous() { None } else { timer.due })?;
        self.timers.insert(name.clone(), timer);
        Ok(())
    }

    pub(super) fn remove(&mut self, job: &str) {
        self.timers.remove(job);
    }

    /// The next few times at which a job starts. A continuous job has none to show.
    pub(super) fn next_runs(&self, job: &str) -> Vec<Timestamp> {
        match self.timers.get(job) {
            Some(timer) if !timer.is_continuous() => {
                std::iter::successors(timer.due, |time| timer.next_after(*time))
                    .take(NEXT_RUNS_SHOWN)
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    /// Why the job could not start when it was last due.
    pub(super) fn refusal(&self, job: &str) -> Option<&Fault> {
        self.timers.get(job)?.refusal.as_ref()
    }

    pub(super) fn next_start(&self, job: &str) -> Option<NextStart> {
        let timer = self.timers.get(job)?;
        Some(NextStart { due: timer.due?, is_continuous: timer.is_continuous() })
    }

    /// Records that a continuous job could start again, although it has nothing to do.
    pub(super) fn clear_refusal(&mut self, job: &str) {
        if let Some(timer) = self.timers.get_mut(job) {
            timer.refusal = None;
        }
    }

    /// Sets the next time of a job that was due, and that has now been started or has met `refusal`.
    pub(super) fn note_start(
        &mut self,
        store: &mut Store,
        job: &str,
        refusal: Option<Fault>,
        now: Timestamp,
    ) -> Result<()> {
        let Some(timer) = self.timers.get_mut(job) else { return Ok(()) };
        timer.refusal = refusal;
        if let Some(fault) = &timer.refusal {
            tracing::error!(job, code = %fault.code, "the schedule cannot start job `{job}`: {fault}");
        }
        if !timer.is_continuous() {
            // An interval counts from the time when the job was due, unless a whole one has been missed.
            timer.due = match timer.due.and_then(|due| timer.next_after(due)) {
                Some(next) if next > now => Some(next),
                _ => timer.next_after(now),
            };
            // A job that was due is not paused, hence `false`.
            store.save_schedule(job, false, timer.due)?;
        } else if timer.refusal.is_some() {
            timer.back_off(now);
        } else if !timer.has_journal {
            timer.set_due_unless_paused(now + MINIMUM_INTERVAL);
        }
        Ok(())
    }

    /// Sets the next time of a continuous job whose run has ended.
    pub(super) fn note_end(&mut self, run: &RunOutline, now: Timestamp) {
        let Some(timer) = self.continuous_timer(&run.job) else { return };
        if run.state == RunState::Failed {
            timer.back_off(now);
        } else {
            timer.set_due_unless_paused(if timer.has_journal { now } else { now + MINIMUM_INTERVAL });
            timer.failures = 0;
        }
    }

    /// Lets a continuous job start at once, because whatever made it fail may have been mended.
    pub(super) fn clear_back_off(&mut self, job: &str, now: Timestamp) {
        if let Some(timer) = self.continuous_timer(job) {
            timer.set_due_unless_paused(now);
            timer.failures = 0;
        }
    }

    /// Brings forward the starts that lie too far ahead, since the clock has been set back. A start that is less than a
    /// whole period too late stays, so that a small correction does not repeat a run.
    pub(super) fn note_clock_set_back(&mut self, now: Timestamp) {
        for timer in self.timers.values_mut() {
            if timer.is_continuous() {
                timer.set_due_unless_paused(now);
            } else if let Some(next) = timer.next_after(now)
                && timer.due > timer.next_after(next)
            {
                timer.set_due_unless_paused(next);
            }
        }
    }

    fn continuous_timer(&mut self, job: &str) -> Option<&mut Timer> {
        self.timers.get_mut(job).filter(|timer| timer.is_continuous())
    }
}
