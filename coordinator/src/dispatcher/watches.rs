//! Starts watches, and takes in what they have found. A *watch* waits on an agent until the source of a continuous job's
//! transfer has something new. It holds no step slot there, and nothing of it is stored here.

use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Result, RunId};
use rowferry_job::Job;

use super::active::{ActiveRun, RunKind};
use super::continuous;
use super::engine::Dispatcher;
use super::setup::Setup;
use crate::run::{BatchKind, Event, Machine, Phase, Run, StoredPosition, Task, watch_task};

/// A watch makes sure this often that its source is in order and has nothing new. That costs the link nothing.
const CHECK_INTERVAL: Duration = Duration::from_secs(20);
/// A watch without news ends after this long, and a run follows.
const LONGEST_WATCH: Duration = Duration::from_hours(24);

/// How soon a watch is to report that there is nothing new. Its agent's regular reports say so too, so this matters only
/// for a site that would otherwise count as late.
pub(super) fn report_quiet_after(job: &Job) -> Duration {
    job.fresh_within.map_or(LONGEST_WATCH, |limit| limit / 6)
}

/// Has an agent watch the source of the transfer with this index, unless it does so already.
pub(super) fn start(
    dispatcher: &mut Dispatcher,
    setup: &Setup,
    step: usize,
    agent: &AgentName,
) -> Result<()> {
    let job = &setup.job;
    let now = dispatcher.now();
    let Some(flow) = dispatcher.flows.get_mut(&job.name) else { return Ok(()) };
    let of_agent = flow.watches.entry(agent.clone()).or_default();
    if of_agent.contains_key(&step) {
        return Ok(());
    }
    let id = RunId::new(now.into());
    of_agent.insert(step, id.clone());
    // A site that has nothing new must not become late.
    let interval = job.fresh_within.map_or(CHECK_INTERVAL, |limit| CHECK_INTERVAL.min(limit / 3));
    let run = Run::new(id.clone(), job, vec![watch_task(job, step, agent, LONGEST_WATCH)], now);
    let watch =
        ActiveRun { machine: Machine::new(run), job: Arc::clone(job), kind: RunKind::Watch(interval) };
    dispatcher.active.insert(watch);
    dispatcher.advance(&id, Event::Tick)
}

/// Takes in that a watch, which goes on, was sure `ago` that its source had nothing new.
pub(super) fn note_quiet(dispatcher: &mut Dispatcher, watch: &RunId, ago: Duration) {
    let time = dispatcher.now().minus(ago);
    let Some(run) = dispatcher.active.get(watch).map(ActiveRun::run) else { return };
    if let (Some(task), Some(flow)) = (run.tasks.first(), dispatcher.flows.get_mut(&run.outline.job)) {
        flow.quiet_at.insert((task.agent.clone(), task.step), time);
    }
}

/// Takes in a watch that has ended. One that was stopped counts for nothing, since its position may have moved.
pub(super) fn note_end(dispatcher: &mut Dispatcher, watch: &Run) -> Result<()> {
    let job = &watch.outline.job;
    let now = dispatcher.now();
    let (Some(task), Some(flow)) = (watch.tasks.first(), dispatcher.flows.get_mut(job)) else {
        return Ok(());
    };
    let Some(of_agent) = flow.watches.get_mut(&task.agent) else { return Ok(()) };
    if of_agent.get(&task.step) != Some(&watch.outline.id) {
        return Ok(());
    }
    of_agent.remove(&task.step);
    // A watch that has failed counts as news, so that a run reports the fault.
    if task.phase != Phase::Succeeded || task.batch_kind != BatchKind::Empty {
        continuous::make_due(dispatcher, job, &task.agent);
        return Ok(());
    }
    flow.quiet_at.insert((task.agent.clone(), task.step), now);
    continuous::note_released(dispatcher, job, std::slice::from_ref(&task.agent));
    store_position(dispatcher, job, task)
}

/// Stores the position of a journal that has passed over the changes of other tables.
fn store_position(dispatcher: &mut Dispatcher, job: &str, task: &Task) -> Result<()> {
    let Some(position) = task.position.clone() else { return Ok(()) };
    let Some(stored) = dispatcher.store.position(job, &task.name, &task.agent)? else { return Ok(()) };
    dispatcher.store.save_position(job, &StoredPosition { position, updated: dispatcher.now(), ..stored })
}
