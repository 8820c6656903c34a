//! Builds an assignment, the message that tells an agent all that it needs for one attempt.
//!
//! A task's *duty* is what it does with its step, such as running or planning it. A *journal* is a transfer that reads
//! a database's change log, and a *position* is how far a transfer has read. The *backlog* is rows of earlier runs that
//! still wait for a load. A target's *ledger* records the last batch that each load has committed there.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::time::Duration;

use rowferry_core::{Lease, Position, Result, SiteBlame, fault};
use rowferry_job::{Action, LoadType, Params, Route, Step, StepKind};
use rowferry_proto::v1::{self, Purpose};

use super::active::{ActiveRun, RunKind};
use super::journals::journal_name;
use super::placement;
use super::position_checks::check_not_stopped;
use super::view::StateView;
use crate::run::{Duty, Phase, Run, SealedPart, Task, no_longer_parses};
use crate::steps;
use crate::store::Store;

/// How long the continuous journal of an agent that cannot watch waits for a change, before it reports only how far
/// the log has come.
const JOURNAL_WAIT: Duration = Duration::from_secs(10);
/// The same for a run with several transfers, which all wait for the slowest.
const SHARED_JOURNAL_WAIT: Duration = Duration::from_millis(500);

/// Builds the assignment for `lease`. It fails if the step is stopped because its source was restored or replaced, or
/// needs more than `agent_features`.
pub(super) fn build(
    view: StateView<'_>,
    active: &ActiveRun,
    lease: &Lease,
    agent_features: &[String],
) -> Result<v1::Assignment> {
    let run = active.run();
    let task = &run.tasks[lease.task];
    super::retirement::check_may_work(view, active, &task.agent)?;
    let step = placement::step_on(view, step_of_task(active, task)?, &task.agent)?;
    if active.stored().is_some() {
        placement::check_labels_unchanged(view, &active.job, task)?;
    }
    let position = start_position(view.store, run, task)?;
    let reads_source =
        matches!(task.duty, Duty::Step | Duty::Watch | Duty::Plan | Duty::Sample | Duty::Trace);
    if reads_source && let Some(position) = &position {
        check_not_stopped(&step, position)?;
    }
    let ad_hoc = active.ad_hoc();
    let is_trace = task.duty == Duty::Trace;
    let journal = if step.action.is_journal() {
        journal_name(view.store, &run.outline.job, &step.name, &task.agent)?
    } else {
        String::new()
    };
    let report_quiet_after = active.is_watch().then(|| super::watches::report_quiet_after(&active.job));
    let assignment = v1::Assignment {
        lease: lease.to_string(),
        job: run.outline.job.clone(),
        step: step.name.clone(),
        agent: task.agent.to_string(),
        action: Some(step.action.clone().into()),
        inputs: placement::with_renames(&active.job, &step, task, step_inputs(run, task, &step)),
        timeout: task.deadline.and_then(|deadline| deadline.since(view.now()).try_into().ok()),
        ledger: ledger_entry(view.store, run, task)?,
        purpose: purpose(&task.duty).into(),
        limit: task.limit,
        only: task.only.clone(),
        trial: ad_hoc.is_some(),
        trace: is_trace,
        awaits_sites: task.kind == StepKind::Load
            && run.round_of(task).is_some_and(|round| round.awaits_sites),
        in_round: task.is_round(),
        new_route: new_route(view.store, run, task, &step)?,
        try_write: task.duty == Duty::Probe,
        withhold: is_trace && task.kind == StepKind::Transfer && ad_hoc.is_some_and(|state| state.withholds),
        journal,
        project: run.outline.project.clone(),
        rate: task.policy.rate,
        is_member: task.is_member,
        head_start: task.is_following_input(),
        verification: ad_hoc.and_then(|state| state.verifications.get(lease.task)).cloned(),
        patience: patience(active, task, agent_features).and_then(|wait| wait.try_into().ok()),
        report_quiet_after: report_quiet_after.and_then(|after| after.try_into().ok()),
        reject: task.policy.reject,
        position: position.map(Into::into),
        was_loaded: task.discarded_load(&run.tasks).is_some_and(|load| load.phase == Phase::Succeeded),
    };
    // An older agent would let the rows of one round overwrite those of another site, where their keys collide.
    let is_keyed = matches!(&step.action, Action::Load(load) if load.load_type.is_keyed());
    if assignment.awaits_sites && is_keyed && !agent_features.iter().any(|feature| feature == "load.rounds") {
        return Err(fault!(Unsupported, "agent `{}` loads all sites at once", task.agent)
            .blaming_sites(SiteBlame::NeedsAll));
    }
    let mut needed = needed_features(&step, &assignment);
    needed.extend(features_for_stored_rows(view, run, task, &assignment));
    if let Some(feature) = needed.iter().find(|feature| !agent_features.contains(feature)) {
        return Err(fault!(Unsupported, "agent `{}` lacks the feature `{feature}`", task.agent)
            .with_hint("upgrade it"));
    }
    Ok(assignment)
}

/// The task's step, with the parameters of the run that has read its rows. So rows from the backlog go where their
/// own run would have put them.
fn step_of_task(active: &ActiveRun, task: &Task) -> Result<Step> {
    let own_params = &active.run().outline.params;
    if let (Some(earlier), Some(state)) = (task.earlier_params(), active.stored())
        && earlier != own_params
    {
        // The job may have gained or lost parameters since then.
        let mut params = Params::new();
        for (name, value) in own_params {
            params.insert(name.clone(), earlier.get(name).unwrap_or(value).clone());
        }
        return Ok(state.source.bind(&params)?.steps.swap_remove(task.step));
    }
    active.job.steps.get(task.step).cloned().ok_or_else(no_longer_parses)
}

/// The stored position from which a task starts, if its step has one.
pub(super) fn start_position(store: &Store, run: &Run, task: &Task) -> Result<Option<Position>> {
    if task.fingerprint.is_none() || task.duty == Duty::Reach {
        return Ok(None);
    }
    Ok(store.position(&run.outline.job, &task.name, &task.position_agent())?.map(|stored| stored.position))
}

/// Names the work tables that the task reads. An input from a pattern of agents has one for each agent.
fn step_inputs(run: &Run, task: &Task, step: &Step) -> Vec<v1::StepInput> {
    // The inputs of a comparison are messages between its own tasks, which get no column with the agent's name.
    let is_comparison = matches!(task.duty, Duty::Verify | Duty::Judge);
    let input_part = |part: SealedPart| v1::InputPart {
        work_table: part.lease.to_string(),
        agent: if is_comparison { None } else { part.agent.map(|agent| agent.to_string()) },
        without_tables: part.without_tables,
        rename: Default::default(),
    };
    let mut inputs = Vec::new();
    for (index, parts) in run.inputs(task).into_iter().enumerate() {
        inputs.push(v1::StepInput {
            name: step.inputs.get(index).map(|input| input.name.clone()).unwrap_or_default(),
            parts: parts.into_iter().map(input_part).collect(),
            absent_agents: run.absent_agents(task, index).iter().map(ToString::to_string).collect(),
        });
    }
    inputs
}

/// What a load writes into the target's ledger. The removal of a transient target, which exists only during a run, gets
/// the entry of its load.
fn ledger_entry(store: &Store, run: &Run, task: &Task) -> Result<Option<v1::LedgerEntry>> {
    let load = task.discarded_load(&run.tasks).unwrap_or(task);
    let Some(batch) = &load.batch else { return Ok(None) };
    Ok(Some(v1::LedgerEntry {
        stream: format!("{}/{}", run.outline.job, task.stream()),
        generation: batch.generation.clone(),
        batch: batch.number,
        run: batch.run.to_string(),
        // This is set if an earlier attempt may have committed the batch.
        in_doubt: task.in_doubt,
        follows: store.committed(&run.outline.job, &task.stream(), &task.placed_target())?,
    }))
}

/// The route of a load whose target may still have the rows that it got under another.
fn new_route(store: &Store, run: &Run, task: &Task, step: &Step) -> Result<Option<v1::NewRoute>> {
    let (Action::Load(load), Some(Route { column, value: Some(value), .. })) =
        (&step.action, &step.per_agent.route)
    else {
        return Ok(None);
    };
    // The other types add no rows, or remove the earlier ones.
    let keeps_rows =
        matches!(load.load_type, LoadType::Insert | LoadType::Upsert | LoadType::Scd | LoadType::Apply);
    if !keeps_rows || load.transient {
        return Ok(None);
    }
    let earlier = store.loaded_target(&run.outline.job, &task.stream())?;
    let has_changed = earlier.is_some_and(|earlier| steps::differ_in_route(&earlier, &task.placed_target()));
    Ok(has_changed.then(|| v1::NewRoute { column: column.clone(), value: value.clone() }))
}

/// Translates a duty into the purpose that the agent is told. Several duties share one.
fn purpose(duty: &Duty) -> Purpose {
    match duty {
        Duty::Step | Duty::Drain { .. } | Duty::Round { .. } => Purpose::Run,
        // No agent is given these.
        Duty::Gather | Duty::Share => Purpose::Unspecified,
        Duty::Watch => Purpose::Watch,
        Duty::Discard => Purpose::Discard,
        Duty::Plan => Purpose::Plan,
        Duty::Sample | Duty::Trace => Purpose::Sample,
        // Without a position, a release only connects to the source. Even the oldest agents can do that.
        Duty::Release | Duty::Reach => Purpose::Release,
        Duty::Browse | Duty::Probe => Purpose::Browse,
        Duty::Gauge => Purpose::Gauge,
        Duty::Forget => Purpose::Forget,
        Duty::Verify | Duty::Judge => Purpose::Verify,
    }
}

/// How long a watch lasts, or a journal of a continuous run waits for changes. It need not wait if its agent can watch.
fn patience(active: &ActiveRun, task: &Task, agent_features: &[String]) -> Option<Duration> {
    if let RunKind::Watch(interval) = active.kind {
        return Some(interval);
    }
    if !active.run().outline.continuous {
        return None;
    }
    if agent_features.iter().any(|feature| feature == "watch") {
        return Some(Duration::ZERO);
    }
    let transfers = active.job.steps.iter().filter(|step| step.action.kind() == StepKind::Transfer).count();
    let holds_up_nobody = transfers == 1 && (task.is_independent || !task.is_member);
    Some(if holds_up_nobody { JOURNAL_WAIT } else { SHARED_JOURNAL_WAIT })
}

/// What an agent must be able to do, since an older one would pass over a field that it does not know.
fn needed_features(step: &Step, assignment: &v1::Assignment) -> Vec<String> {
    let mut parts = assignment.inputs.iter().flat_map(|input| &input.parts);
    let verification = assignment.verification.as_ref();
    let is_appended = |input: &v1::StepInput| input.parts.len() > 1 && input.parts[0].agent.is_none();
    let optional = [
        ("verify", verification.is_some()),
        ("verify.table", verification.is_some_and(|verification| !verification.table.is_empty())),
        ("load.new_route", assignment.new_route.is_some()),
        ("trace.withhold", assignment.withhold),
        ("input.appended", assignment.inputs.iter().any(is_appended)),
        ("input.without_tables", parts.any(|part| !part.without_tables.is_empty())),
    ];
    let mut features = step.action.features();
    features.extend(optional.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name.into()));
    features
}

/// What an agent must be able to do because of the way in which its inputs were written.
fn features_for_stored_rows(
    view: StateView<'_>,
    run: &Run,
    task: &Task,
    assignment: &v1::Assignment,
) -> Vec<String> {
    let mut has_several_shapes = false;
    let mut may_have_old_names = false;
    let sent_parts = assignment.inputs.iter().flat_map(|input| &input.parts);
    for (part, sent) in run.inputs(task).iter().flatten().zip(sent_parts) {
        if part.lease.run == run.outline.id {
            has_several_shapes |=
                run.tasks.get(part.lease.task).is_some_and(|writer| writer.has_several_shapes);
        } else if !sent.rename.is_empty() && !may_have_old_names {
            // Rows that this version of the job has read were renamed at their source.
            let version = view.outline(&part.lease.run).ok().map(|earlier| earlier.job_version);
            may_have_old_names = version != Some(run.outline.job_version);
        }
    }
    let optional = [("input.shapes", has_several_shapes), ("rename", may_have_old_names)];
    optional.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name.into()).collect()
}
