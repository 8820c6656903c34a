//! Starts watches, and takes in what they have found. A *watch* waits on an agent until the source of a continuous job's
//! transfer has something new. It holds no step slot there, and nothing of it is stored here.

use std::sync::Arc;
use std::time::Duration;

use rowferry_core::{AgentName, Result, RunId};

use super::active::{ActiveRun, RunKind};
use super::continuous;
use super::engine::Dispatcher;
use super::setup::Setup;
use crate::run::{BatchKind, Event, Machine, Phase, Run, StoredPosition, Task, watch_task};

/// A watch ends after this long without news. That shows that its source is still in order, and lets the source drop
/// the log of other tables.
const LONGEST_WATCH: Duration = Duration::from_secs(20);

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
    let length = job.fresh_within.map_or(LONGEST_WATCH, |limit| LONGEST_WATCH.min(limit / 3));
    let run = Run::new(id.clone(), job, vec![watch_task(job, step, agent, length)], now);
    let watch = ActiveRun { machine: Machine::new(run), job: Arc::clone(job), kind: RunKind::Watch(length) };
    dispatcher.active.insert(watch);
    dispatcher.advance(&id, Event::Tick)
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
