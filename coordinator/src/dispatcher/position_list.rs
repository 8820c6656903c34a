//! Lists a job's positions as `rowferry positions` shows them, with an entry for each step, agent and table.
//!
//! A *position* is how far a step has read, and its *fingerprint* has the keys of the job that it was taken with. The
//! *backlog* is the rows that were read and still wait for a load. A *site* is one transfer on one agent.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Fault, Result};
use rowferry_job::{Fingerprint, Job};
use rowferry_proto::v1;

use super::advice::{self, BacklogAdvice, READ_AGAIN};
use super::placement::{self, PlacedStep};
use super::view::StateView;
use crate::run::{BacklogBatch, StoredPosition};
use crate::steps;

/// Lists the stored positions, and then the steps that will have one but have read nothing yet.
pub(crate) fn list(view: StateView<'_>, job: &Job) -> Result<Vec<v1::CursorPosition>> {
    let positions = view.store.positions(&job.name)?;
    let backlog = view.store.backlog(&job.name)?;
    let backlog = sum_backlog(&backlog);
    let mut entries = Vec::new();
    for stored in &positions {
        let step = job.steps.iter().find(|step| step.name == stored.step);
        let cursor_in_job = step.and_then(steps::fingerprint).and_then(|keys| cursor_name(&keys));
        let cursor = cursor_name(&stored.fingerprint).or(cursor_in_job);
        let entry = entry_without_value(&stored.step, &stored.agent, cursor, &backlog);
        entries.extend(with_values(entry, stored));
    }
    for PlacedStep { step, agent, .. } in placement::placements(view, job)? {
        // The positions are ordered by step and agent.
        let has_position = if step.agent.is_pattern() {
            positions
                .binary_search_by(|stored| (&stored.step, &stored.agent).cmp(&(&step.name, &agent)))
                .is_ok()
        } else {
            positions.iter().any(|stored| stored.step == step.name)
        };
        if !has_position && let Some(keys) = steps::fingerprint(step) {
            // An override may give this agent another `mode`.
            let finished = placement::step_on(view, step.clone(), &agent).ok();
            let keys = finished.as_ref().and_then(steps::fingerprint).unwrap_or(keys);
            entries.push(entry_without_value(&step.name, &agent, cursor_name(&keys), &backlog));
        }
    }
    for entry in &mut entries {
        entry.error = stop_with_advice(view, job, &positions, entry).map(Into::into);
    }
    Ok(entries)
}

/// The cursor's column, or else its kind, such as `journal`.
fn cursor_name(keys: &Fingerprint) -> Option<String> {
    keys.get("cursor").or(keys.get("mode")).cloned()
}

fn entry_without_value(
    step: &str,
    agent: &AgentName,
    cursor: Option<String>,
    backlog: &BacklogSums,
) -> v1::CursorPosition {
    let of_site = backlog.get(&(step.into(), Some(agent.clone())));
    let sums = of_site.into_iter().chain(backlog.get(&(step.into(), None))).flat_map(BTreeMap::values);
    v1::CursorPosition {
        step: step.into(),
        agent: agent.to_string(),
        cursor: cursor.unwrap_or_default(),
        backlog: sums.cloned().collect(),
        ..Default::default()
    }
}

/// For a transfer, and for its agent if it has a pattern, the waiting batches and rows by the name of their load.
type BacklogSums = BTreeMap<(String, Option<AgentName>), BTreeMap<String, v1::Backlog>>;

fn sum_backlog(backlog: &[BacklogBatch]) -> BacklogSums {
    let mut sums = BacklogSums::new();
    for waiting in backlog {
        for (transfer, parts) in &waiting.parts {
            for part in parts {
                let of_site = sums.entry((transfer.clone(), part.agent.clone())).or_default();
                let sum = of_site.entry(waiting.stream()).or_default();
                sum.load = waiting.stream();
                sum.batches += 1;
                sum.rows += part.rows;
            }
        }
    }
    sums
}

/// Fills in what is stored. A position with several tables gets an entry for each, and the first shows the backlog.
fn with_values(entry: v1::CursorPosition, stored: &StoredPosition) -> Vec<v1::CursorPosition> {
    let position = &stored.position;
    let whole = v1::CursorPosition {
        value: position.value.clone(),
        updated_at: Some(stored.updated.into()),
        x: position.x.clone(),
        stopped: position.stopped.clone(),
        ..entry
    };
    if position.tables.is_empty() {
        return vec![whole];
    }
    let mut entries = Vec::new();
    for (index, (table, of_table)) in position.tables.iter().enumerate() {
        entries.push(v1::CursorPosition {
            table: table.clone(),
            value: of_table.value.clone().or(whole.value.clone()),
            x: of_table.x.clone(),
            stopped: of_table.stopped.clone().or(whole.stopped.clone()),
            backlog: if index == 0 { whole.backlog.clone() } else { Vec::new() },
            ..whole.clone()
        });
    }
    entries
}

/// For an entry that has stopped because its source's history is lost, as after a restore, this gives the fault with
/// the reset that mends it.
fn stop_with_advice(
    view: StateView<'_>,
    job: &Job,
    positions: &[StoredPosition],
    entry: &v1::CursorPosition,
) -> Option<Fault> {
    let fault = Fault::history_lost(entry.stopped.as_ref()?, None);
    let has_other_sites = positions.iter().filter(|stored| stored.step == entry.step).count() > 1;
    let scope = v1::ResetJobRequest {
        step: entry.step.clone(),
        agent: if has_other_sites { entry.agent.clone() } else { String::new() },
        table: entry.table.clone(),
        ..Default::default()
    };
    Some(advice::add_reset(view, job, fault, READ_AGAIN, scope, BacklogAdvice::Drop))
}
