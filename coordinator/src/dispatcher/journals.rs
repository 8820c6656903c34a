//! Finds a job's journals, which are its transfers that read a database's change log, and names the objects that they
//! create on their sources, such as a replication slot.

use rowferry_core::{AgentName, Result, fingerprint};
use rowferry_job::{Action, Cursor, Job, Origin, Step, Transfer};

use super::placement::{self, PlacedStep};
use super::view::StateView;
use crate::steps::ad_hoc_step;
use crate::store::Store;

/// The name of a journal's slot and publication. It must never change, since sources have them under this name.
pub(crate) fn journal_name(store: &Store, job: &str, step: &str, agent: &AgentName) -> Result<String> {
    let hash = fingerprint([&store.instance()?, job, step, agent.as_str()].map(str::as_bytes));
    let readable: String = job
        .chars()
        .take(24)
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' })
        .collect();
    Ok(format!("rowferry_{readable}_{:016x}", hash >> 64))
}

/// Makes a step for each journal that the job has on each agent, and for each journal that the job no longer has, but
/// whose position in the log is still stored. Such a step says no more than where the source is, which is enough to
/// measure or remove the journal.
pub(crate) fn journal_steps(view: StateView<'_>, job: &Job) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for PlacedStep { step, agent, .. } in placement::placements(view, job)? {
        if let Action::Transfer(transfer) = &step.action
            && step.cursor_on(&agent) == Some(&Cursor::Journal)
        {
            steps.push(journal_step(&step.name, &agent, &transfer.connection, transfer.access_code));
        }
    }
    for stored in view.store.positions(&job.name)? {
        // A position's fingerprint has the job's keys that it was taken with. Its `from` is the connection.
        if stored.fingerprint.get("mode").is_none_or(|mode| mode != "journal") {
            continue;
        }
        let Some(connection) = stored.fingerprint.get("from") else { continue };
        let is_listed = steps.iter().any(|step| {
            step.name == stored.step
                && step.agent.one() == Some(&stored.agent)
                && step.action.connection() == Some(connection)
        });
        if !is_listed {
            // `true` runs the connection's `on_connect`. That is the default, and the fingerprint does not record the
            // step's own `access_code`.
            steps.push(journal_step(&stored.step, &stored.agent, connection, true));
        }
    }
    Ok(steps)
}

fn journal_step(name: &str, agent: &AgentName, connection: &str, access_code: bool) -> Step {
    let without_tables = Transfer::whole(connection, Origin::Tables(Vec::new()));
    ad_hoc_step(name, agent, Transfer { cursor: Some(Cursor::Journal), access_code, ..without_tables })
}
