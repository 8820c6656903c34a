//! Decides and stores what retiring an agent changes in each job. `service::retirement` has the order of the work.
//!
//! A *position* is how far a transfer has read, and a *journal* is a transfer that reads a database's change log. The
//! *backlog* is the rows that wait for a load, and a *stream* is one load on one agent.

use rowferry_core::{AgentName, Code, Position, Result, counted, fault};
use rowferry_job::{Job, Step};
use rowferry_proto::v1;

use super::active::ActiveRun;
use super::engine::Dispatcher;
use super::placement::{self, PlacedStep};
use super::view::StateView;
use super::{agents, holds, jobs, journals, kept_copies, loads, reset, sites};
use crate::run::{BacklogBatch, StoredPosition};
use crate::store::ResetChanges;

/// A job that the agent takes part in, or has left something in.
#[derive(Clone)]
pub(crate) struct Site {
    pub job: Job,
    /// The job's journals on the agent, which have to be removed from their sources.
    pub journals: Vec<Step>,
}

/// What closing a site changes in its job.
#[derive(Default)]
struct Closing {
    changes: ResetChanges,
    /// The rows that are dropped although no target has them, or may never get them.
    lost_rows: u64,
    /// The rows that are dropped because only this agent, as one target among many, was still to get them.
    unsent_rows: u64,
    notes: Vec<String>,
}

/// Refuses to give a step of a run to an agent that is being retired. A job that names the agent would otherwise read
/// all its rows again, between the removal of its position and its revocation.
pub(super) fn check_may_work(view: StateView<'_>, run: &ActiveRun, agent: &AgentName) -> Result<()> {
    if !run.is_ad_hoc() && view.store.is_retiring(agent)? {
        return Err(fault!(Refused, "agent `{agent}` is being retired").with_hint("take it out of the job"));
    }
    Ok(())
}

/// Finds the agent's sites, and refuses if one of them cannot be closed. This changes nothing.
pub(crate) fn check(view: StateView<'_>, agent: &AgentName, force: bool) -> Result<Vec<Site>> {
    if agent.is_local() {
        return Err(fault!(BadUsage, "`local` is the coordinator's own agent, and cannot be retired")
            .with_hint("delete or change its jobs instead"));
    }
    if !view.store.knows_agent(agent)? {
        return Err(
            fault!(NotFound, "there is no agent `{agent}` to retire").with_hint("see `rowferry agents list`")
        );
    }
    let mut sites = Vec::new();
    for name in view.store.job_names()? {
        let job = jobs::for_deletion(view, &name)?;
        let ResetChanges { forget, set, drop, trim, restart, .. } = plan(view, &job, agent)?.changes;
        let has_left_nothing = forget.len() + set.len() + drop.len() + trim.len() + restart.len() == 0;
        if has_left_nothing && !runs_on(view, &job, agent)? {
            continue;
        }
        check_site(view, &job, agent, force).map_err(|fault| fault.within(format_args!("job `{name}`")))?;
        let mut journals = journals::journal_steps(view, &job)?;
        journals.retain(|journal| journal.agent.one() == Some(agent));
        sites.push(Site { job, journals });
    }
    Ok(sites)
}

/// Refuses while a run of the job is not settled, and without `force` if rows would be lost.
pub(crate) fn check_site(view: StateView<'_>, job: &Job, agent: &AgentName, force: bool) -> Result<()> {
    holds::check_can_hold_site(view, job, Some(agent))?;
    if force {
        return Ok(());
    }
    match plan(view, job, agent)?.lost_rows {
        0 => Ok(()),
        rows => {
            Err(fault!(Refused, "retiring `{agent}` would drop {} from the backlog", counted(rows, "row"))
                .with_hint("run the job to load the backlog, or give that up with --force"))
        }
    }
}

/// Checks again, and then keeps the agent out of all later runs. Returns its sites.
pub(crate) fn begin(dispatcher: &mut Dispatcher, agent: &AgentName, force: bool) -> Result<Vec<Site>> {
    let sites = check(dispatcher.view(), agent, force)?;
    dispatcher.store.begin_retiring(agent)?;
    dispatcher.note_fleet_changed();
    Ok(sites)
}

/// Lets the agent take part in runs again, because the command was refused before it had changed anything.
pub(crate) fn abandon(dispatcher: &mut Dispatcher, agent: &AgentName) -> Result<()> {
    dispatcher.store.abandon_retiring(agent)?;
    dispatcher.note_fleet_changed();
    Ok(())
}

/// Removes the agent's positions and backlog from a job that is held. Returns what was removed, and notes for the user.
pub(crate) fn close_site(
    dispatcher: &mut Dispatcher,
    job: &Job,
    agent: &AgentName,
) -> Result<(v1::RetiredSite, Vec<String>)> {
    let superseded = holds::settle_site(dispatcher, &job.name, Some(agent))?;
    let Closing { changes, lost_rows, unsent_rows, mut notes } = plan(dispatcher.view(), job, agent)?;
    dispatcher.store.reset(&job.name, &changes, superseded.as_ref())?;
    kept_copies::remove_forgotten(dispatcher, &job.name, &changes.forget);
    tracing::info!(job = job.name, %agent, "agent `{agent}` is retired from job `{}`", job.name);
    sites::note_reset(dispatcher, &job.name, Some(agent))?;
    dispatcher.sweep_queue.request_all();

    // No pattern and no label chooses a retiring agent, so a step that still runs on it has its name.
    let names_agent = runs_on(dispatcher.view(), job, agent)?;
    if names_agent {
        notes.push(format!("a step still names agent `{agent}`, so change or delete the job"));
    }
    let retired = v1::RetiredSite {
        job: job.name.clone(),
        positions: changes.forget.len() as u64,
        dropped_rows: lost_rows + unsent_rows,
        names_agent,
    };
    Ok((retired, notes))
}

/// Revokes the agent unless that has been done before, and frees its name.
pub(crate) fn finish(dispatcher: &mut Dispatcher, agent: &AgentName) -> Result<()> {
    if dispatcher.store.has_joined(agent)? {
        agents::revoke(dispatcher, agent)?;
    }
    dispatcher.store.forget_site(agent)?;
    dispatcher.back_offs.forget_agent(agent);
    dispatcher.store.finish_retiring(agent)?;
    dispatcher.note_fleet_changed();
    Ok(())
}

fn runs_on(view: StateView<'_>, job: &Job, agent: &AgentName) -> Result<bool> {
    Ok(placement::placements(view, job)?.iter().any(|placed| placed.agent == *agent))
}

/// Works out what closing the site changes, from what is stored now.
fn plan(view: StateView<'_>, job: &Job, agent: &AgentName) -> Result<Closing> {
    let mut closing = close_as_source(view, job, agent)?;
    let placements = placement::placements(view, job)?;
    drop_own_backlog(view.store.backlog(&job.name)?, &placements, agent, &mut closing);

    let streams = view.store.streams(&job.name)?;
    let is_on_agent = |target: &str| target.split('/').next() == Some(agent.as_str());
    for stream in &streams {
        let is_member = stream.name.split('/').nth(1) == Some(agent.as_str());
        if is_member || stream.target.as_deref().is_some_and(is_on_agent) {
            closing.changes.restart.push(stream.name.clone());
        }
    }

    // Unlike a reset, this also forgets the buffer X of a load's script.
    closing.changes.forget.clear();
    for stored in view.store.positions(&job.name)? {
        if stored.agent == *agent {
            closing.changes.leave_to_successor.extend(stop_for_successor(job, &stored));
            closing.changes.forget.push(stored);
            continue;
        }
        // A position lists the loads that have had all its rows. A later agent of this name must not count as one.
        let mut served = match &stored.loads {
            Some(served) => served.clone(),
            None => {
                loads::loads_of_first_release(job, &loads::fed_by(job, &placements, &stored.step), &streams)
            }
        };
        if served.values().any(|target| is_on_agent(target)) {
            served.retain(|_, target| !is_on_agent(target));
            closing.changes.set.push(StoredPosition { loads: Some(served), ..stored });
        }
    }
    Ok(closing)
}

/// A stopped position for a later agent of the same name, if a load would insert this site's rows a second time.
fn stop_for_successor(job: &Job, stored: &StoredPosition) -> Option<StoredPosition> {
    let is_fed = |load: &Step| loads::feeds(job, &stored.step, load);
    let has_sent_rows = stored.position.has_read() || stored.position.stopped.is_some();
    if !has_sent_rows || !job.steps.iter().any(|step| loads::doubles_rows(step) && is_fed(step)) {
        return None;
    }
    let cause = "an earlier agent of this name has been retired, and its position is gone";
    let position = Position { stopped: Some(cause.into()), ..Position::default() };
    Some(StoredPosition::set_by_hand(&stored.step, &stored.agent, position, stored.updated))
}

/// Plans what `reset --agent` would do, which takes the rows that the agent has read out of the backlog.
fn close_as_source(view: StateView<'_>, job: &Job, agent: &AgentName) -> Result<Closing> {
    let request = v1::ResetJobRequest { agent: agent.to_string(), ..Default::default() };
    match reset::plan(view, job, &request) {
        Ok(plan) => Ok(Closing { changes: plan.changes, lost_rows: plan.dropped_rows, ..Closing::default() }),
        // The agent has no cursor and no journal in this job.
        Err(fault) if fault.code == Code::NotFound => Ok(Closing::default()),
        // A query needs the agent's waiting rows together with those of other transfers, which must not be lost.
        Err(fault) if fault.code == Code::Refused => {
            let plan = reset::plan(view, job, &v1::ResetJobRequest { keep_backlog: true, ..request })?;
            let note =
                format!("the rows of `{agent}` stay in the backlog, since a query combines them with others");
            Ok(Closing { changes: plan.changes, notes: vec![note], ..Closing::default() })
        }
        Err(fault) => Err(fault),
    }
}

/// Adds the batches that wait for a load on the agent to those that are dropped.
fn drop_own_backlog(
    backlog: Vec<BacklogBatch>,
    placements: &[PlacedStep<'_>],
    agent: &AgentName,
    closing: &mut Closing,
) {
    let own_steps: Vec<&String> =
        placements.iter().filter(|placed| placed.agent == *agent).map(|placed| &placed.step.name).collect();
    for batch in backlog {
        let is_own = match &batch.agent {
            Some(member) => member == agent,
            // A reset with `--keep-backlog` leaves a site's batches without its position.
            None => own_steps.contains(&&batch.load) || batch.site.as_ref() == Some(agent),
        };
        if !is_own || closing.changes.drop.contains(&batch) {
            continue;
        }
        // The rows that the agent has read itself are counted already.
        let is_same = |other: &BacklogBatch| other.stream() == batch.stream() && other.key() == batch.key();
        let rows = match closing.changes.trim.iter().position(is_same) {
            Some(index) => closing.changes.trim.remove(index).rows(),
            None => batch.rows(),
        };
        if batch.agent.is_some() {
            closing.unsent_rows += rows;
        } else {
            closing.lost_rows += rows;
        }
        closing.changes.drop.push(batch);
    }
}
