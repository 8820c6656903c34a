//! Gives loads their turns. A load that takes its sites' rows as they arrive commits them in *rounds*. Several runs of a
//! job can have rows for it, but its batches are numbered, so it has one round at a time.

use rowferry_core::{Fault, Result, RunId, fault};

use super::active::RunKind;
use super::engine::Dispatcher;
use crate::run::Event;

/// Starts a round for each load of the job that has rows for one and is free.
pub(super) fn start_rounds(dispatcher: &mut Dispatcher, job: &str) -> Result<()> {
    let now = dispatcher.now();
    let mut wanted = Vec::new();
    for active in dispatcher.active.of_job(job) {
        let last_round = active.stored().and_then(|state| state.last_round);
        for load in active.machine.loads_wanting_round(now) {
            wanted.push((last_round, active.id().clone(), load, active.run().tasks[load].name.clone()));
        }
    }
    // The runs take turns, so a site with a long backlog does not hold up the others.
    wanted.sort();
    for (_, id, load, name) in wanted {
        let round = dispatcher
            .active
            .of_job(job)
            .find_map(|other| Some((other.id(), other.machine.round_of_load(&name)?)));
        let event = match (round, dispatcher.store.run_in_doubt(job)?) {
            (Some((_, round)), _) if !round.has_ended() => continue,
            (Some((other, _)), _) => Event::RefuseRounds { load, fault: unsettled(other) },
            (None, Some(other)) => Event::RefuseRounds { load, fault: unsettled(&other.id) },
            (None, None) => Event::StartRound { load, batch: dispatcher.store.next_batch(job, &name, &id)? },
        };
        if let Some(active) = dispatcher.active.get_mut(&id)
            && let RunKind::Stored(state) = &mut active.kind
        {
            state.last_round = Some(now);
        }
        dispatcher.advance(&id, event)?;
    }
    Ok(())
}

fn unsettled(run: &RunId) -> Fault {
    fault!(Refused, "a load of run {run} may have committed, so no later batch can be loaded")
        .with_hint(format!("settle that with `rowferry retry {run}`"))
}
