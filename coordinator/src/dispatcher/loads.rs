//! Finds out which loads have had all of a transfer's rows. Any other load would silently get only the rows after the
//! transfer's *position*, which is how far it has read. A *stream* is one load on one agent, and its *backlog* is the
//! rows that still wait for it.

use rowferry_job::{Action, Job, Step, StepKind};

use super::placement::PlacedStep;
use crate::run::{LoadTargets, StoredPosition, stream_name};
use crate::store::LoadStream;

/// Whether the rows of the transfer of this name, which has a position, reach `step`.
pub(super) fn feeds(job: &Job, transfer: &str, step: &Step) -> bool {
    step.cursors.iter().any(|cursor| job.steps[*cursor].name == transfer)
}

/// The loads that the transfer of this name feeds. `job` must have stand-ins for its parameters, so that a target
/// whose name is meant to change with each run stays the same target.
pub(super) fn fed_by(job: &Job, placements: &[PlacedStep<'_>], transfer: &str) -> LoadTargets {
    let mut loads = LoadTargets::new();
    for PlacedStep { step, agent, target } in placements {
        if step.action.kind() == StepKind::Load && feeds(job, transfer, step) {
            let stream = stream_name(&step.name, step.agent.is_pattern().then_some(agent));
            loads.insert(stream, target.clone());
        }
    }
    loads
}

/// The streams among `current` whose targets lack rows from before the position.
pub(super) fn lacking_earlier_rows<'a>(
    job: &Job,
    stored: &StoredPosition,
    current: &'a LoadTargets,
    streams: &[LoadStream],
) -> Vec<&'a String> {
    // The fingerprint, the job's keys that the position was taken with, is empty after `reset --to`, with which the
    // user has said where every load begins.
    if !stored.position.has_read() || stored.fingerprint.is_empty() {
        return Vec::new();
    }
    let earlier = stored.loads.clone().unwrap_or_else(|| loads_of_first_release(job, current, streams));
    let has_all_rows = |name: &String, target: &String| match earlier.get(name) {
        Some(earlier_target) if earlier_target == target => true,
        // A load that has not committed anything yet still has every row in its backlog.
        Some(_) => !streams.iter().any(|stream| stream.name == *name && stream.has_committed()),
        // A load that was only renamed continues with the target that it had.
        None => earlier
            .iter()
            .any(|(old_name, old_target)| old_target == target && !current.contains_key(old_name)),
    };
    current.iter().filter(|(name, target)| !has_all_rows(name, target)).map(|(name, _)| name).collect()
}

/// The first release did not list a position's loads, so every load that the job has run counts. It stored
/// their targets with the values of the parameters, which makes them useless for a job that has any.
pub(super) fn loads_of_first_release(
    job: &Job,
    current: &LoadTargets,
    streams: &[LoadStream],
) -> LoadTargets {
    let mut loads = LoadTargets::new();
    for stream in streams {
        let stored_target = if job.params.is_empty() { stream.target.as_ref() } else { None };
        if let Some(target) = stored_target.or(current.get(&stream.name)) {
            loads.insert(stream.name.clone(), target.clone());
        }
    }
    loads
}

/// Whether the step is a load that adds a row a second time if its source sends it again.
pub(super) fn doubles_rows(step: &Step) -> bool {
    // An audit table of changes is meant to show a snapshot again.
    matches!(&step.action, Action::Load(load) if !load.load_type.is_keyed() && !step.has_changes)
}
