//! Refuses to continue from a position, which is how far a transfer has read, where that would skip rows or repeat
//! them. A position's *fingerprint* has the keys of the job that it was taken with, such as `table` and `cursor`.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{AgentName, Code, Fault, Position, Result, fault};
use rowferry_job::{Action, Fingerprint, Job, OnGap, Origin, Step, patterns_match};
use rowferry_proto::v1;

use super::advice::{self, BacklogAdvice, READ_AGAIN};
use super::view::StateView;
use super::{loads, placement};
use crate::run::{LoadTargets, StoredPosition};
use crate::steps;
use crate::store::LoadStream;

/// The sites that cannot run a step with `missing: skip` until someone resets them, by the step's index, each with the
/// fault. The job goes on without them.
pub(super) type StoppedSites = BTreeMap<(usize, AgentName), Fault>;

/// Refuses a transfer that has stopped because its source's history is lost, as after a restore from a backup. The
/// coordinator checks this itself, so that the stop needs neither the source nor an agent that knows of stops.
pub(super) fn check_not_stopped(step: &Step, position: &Position) -> Result<()> {
    let Action::Transfer(transfer) = &step.action else { return Ok(()) };
    if transfer.on_gap == OnGap::Reload {
        return Ok(());
    }
    if let Some(cause) = &position.stopped {
        return Err(Fault::history_lost(cause, None));
    }
    let Origin::Tables(patterns) = &transfer.origin else { return Ok(()) };
    for (table, table_position) in &position.tables {
        // A table that the job has left out since then holds up no other.
        if let Some(cause) = &table_position.stopped
            && patterns_match(patterns, &table.parse()?)
        {
            return Err(Fault::history_lost(cause, Some(table)).within(format_args!("table `{table}`")));
        }
    }
    Ok(())
}

/// Refuses a job in which a transfer with a position is gone, or has changed a key on which that position depends. If
/// that concerns only some sites that may be skipped, as after a change of their `overrides`, it returns those.
pub(super) fn check_fingerprints(view: StateView<'_>, job: &Job) -> Result<StoppedSites> {
    let mut positions = view.store.positions(&job.name)?;
    positions.retain(|stored| stored.position.has_read());
    let mut stopped = StoppedSites::new();
    for of_step in positions.chunk_by(|one, other| one.step == other.step) {
        let name = &of_step[0].step;
        let index = job.steps.iter().position(|step| step.name == *name);
        let step = index.map(|index| &job.steps[index]);
        let changed = Vec::from_iter(
            of_step.iter().filter_map(|stored| Some((stored, describe_change(view, step, stored)?))),
        );
        let may_skip = step.is_some_and(|step| step.policy.skips_missing) && changed.len() < of_step.len();
        for (stored, problem) in changed {
            let hint = if super::kept_copies::is_of_diff(stored) {
                "undo that, or use `rowferry reset`"
            } else {
                "undo that, or use `rowferry reset`, with --to to go on from a value"
            };
            let fault = fault!(Refused, "transfer `{name}` has a position, and {problem}").with_hint(hint);
            let agent = if may_skip { stored.agent.to_string() } else { String::new() };
            let scope = v1::ResetJobRequest { step: name.clone(), agent, ..Default::default() };
            let fault = advice::add_reset(view, job, fault, READ_AGAIN, scope, BacklogAdvice::Drop);
            match index {
                Some(index) if may_skip => stopped.insert((index, stored.agent.clone()), fault),
                _ => return Err(fault),
            };
        }
    }
    Ok(stopped)
}

/// Says how a step has changed since its position was taken, if that matters.
fn describe_change(view: StateView<'_>, step: Option<&Step>, stored: &StoredPosition) -> Option<String> {
    let current = match step {
        // An agent that lacks a label fails with that fault when its turn comes.
        Some(step) => steps::fingerprint(&placement::step_on(view, step.clone(), &stored.agent).ok()?),
        None => None,
    };
    match current.filter(|keys| !keys.is_empty()) {
        None => Some("the job has no such step with a `cursor` or a journal any more".into()),
        // A position from `reset --to` fits any keys.
        Some(_) if stored.fingerprint.is_empty() => None,
        Some(current) => describe_first_change(&stored.fingerprint, &current),
    }
}

/// Names a key that differs between the two fingerprints, with both its values if they are short.
fn describe_first_change(before: &Fingerprint, after: &Fingerprint) -> Option<String> {
    const LONGEST_QUOTED: usize = 63;
    let key = before.keys().chain(after.keys()).find(|key| before.get(*key) != after.get(*key))?;
    Some(match (before.get(key), after.get(key)) {
        (Some(before), Some(after)) if before.len().max(after.len()) <= LONGEST_QUOTED => {
            format!("its `{key}` has changed from `{before}` to `{after}`")
        }
        _ => format!("its `{key}` has changed"),
    })
}

/// Refuses a job with a load that would miss the rows before a position. If that concerns only some agents of a load
/// with `missing: skip`, such as a site that has just joined, it returns those. `job` has stand-ins for its parameters.
pub(super) fn check_no_new_loads(view: StateView<'_>, job: &Job) -> Result<StoppedSites> {
    let mut stopped = StoppedSites::new();
    let positions = view.store.positions(&job.name)?;
    if positions.is_empty() {
        return Ok(stopped);
    }
    let placements = placement::placements(view, job)?;
    let streams = view.store.streams(&job.name)?;
    for of_transfer in positions.chunk_by(|one, other| one.step == other.step) {
        let transfer = &of_transfer[0].step;
        let current = loads::fed_by(job, &placements, transfer);
        let lacking: BTreeSet<&String> = of_transfer
            .iter()
            .flat_map(|stored| loads::lacking_earlier_rows(job, stored, &current, &streams))
            .collect();
        for (index, step) in job.steps.iter().enumerate() {
            let is_of_step = |stream: &&String| stream.split('/').next() == Some(&step.name);
            let of_step = Vec::from_iter(lacking.iter().copied().filter(is_of_step));
            let Some(first) = of_step.first() else { continue };
            let describe = |stream: &str| describe_lack(transfer, stream, &current, &streams);
            // The advice is the same for all sites, and costs as much as the fleet is large.
            let fault = lacking_rows_fault(view, job, transfer, describe(first));
            if !step.policy.skips_missing || of_step.len() == current.keys().filter(is_of_step).count() {
                return Err(fault);
            }
            for stream in of_step {
                let Some((_, agent)) = stream.split_once('/') else { continue };
                // The site gets no more batches, so undoing the change will not be enough.
                let hint = Some("reset the transfer".into());
                stopped.insert(
                    (index, agent.parse()?),
                    Fault { cause: describe(stream), hint, ..fault.clone() },
                );
            }
        }
    }
    Ok(stopped)
}

/// Says why the target of `stream`, which is one load on one agent, lacks some of the transfer's rows.
fn describe_lack(transfer: &str, stream: &str, current: &LoadTargets, streams: &[LoadStream]) -> String {
    let loaded = streams.iter().find(|other| other.name == stream).and_then(|other| other.target.as_ref());
    let describe_route = |target: &str| match steps::split_route(target) {
        (_, Some(route)) => format!("the rows with `{route}`"),
        (_, None) => "all rows".into(),
    };
    let change = match loaded.zip(current.get(stream)) {
        Some((before, now)) if before == now => "has been left out of some runs".into(),
        Some((before, now)) if steps::differ_in_route(before, now) => {
            format!("now gets {} in place of {}", describe_route(now), describe_route(before))
        }
        _ => "is new or has another target".into(),
    };
    format!("load `{stream}` {change}, and would lack the rows that transfer `{transfer}` has read so far")
}

/// The fault for a load that would lack earlier rows, with the two `reset` commands that resolve it.
fn lacking_rows_fault(view: StateView<'_>, job: &Job, transfer: &str, cause: String) -> Fault {
    let fault = Fault::new(Code::Refused, cause).with_hint("undo that, or reset the transfer");
    let scope = v1::ResetJobRequest { step: transfer.into(), ..Default::default() };
    let keeping_position = v1::ResetJobRequest { keep_position: true, ..scope.clone() };
    let command = advice::reset_command(view.settings.job_file.as_ref(), &job.name, &keeping_position);
    advice::add_reset(view, job, fault, "to load all rows, run", scope, BacklogAdvice::Drop)
        .with_detail(format!("if it needs only the rows from now on, run `{command}`"))
}
