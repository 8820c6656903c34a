//! Chooses the sources and targets that `verify` compares, and what their agents are told about the job.
//!
//! A comparison has four *stages*, each a task on the source's agent or on the target's. Its *trail* is the steps from
//! the transfer to the load. The *backlog* is rows that were read and still wait for that load.

use std::collections::BTreeSet;

use rowferry_core::{AgentName, Fault, Result, fault, suggest};
use rowferry_job::{Action, Cursor, Destination, Job, Load, LoadType, Map, Step, StepKind};
use rowferry_proto::v1::{self, VerifyStage};

use super::holds::check_settled;
use crate::run::{COMPARISON_TASKS, ComparisonPair, Duty, Members, Phase, Run, stream_name};
use crate::steps::cursor;
use crate::store::Store;
use crate::table_names::may_be_same;

/// The stage of each task of a comparison.
const STAGES: [VerifyStage; COMPARISON_TASKS] =
    [VerifyStage::Outline, VerifyStage::Digest, VerifyStage::Select, VerifyStage::Judge];

/// Whether the step at `index` is a load that the request asks for. The request's step, table and agent may each be
/// that of the load, or of a transfer that feeds it.
pub(crate) fn is_asked_for(job: &Job, index: usize, request: &v1::VerifyJobRequest) -> bool {
    if job.steps[index].action.kind() != StepKind::Load {
        return false;
    }
    let ends = load_and_its_transfers(job, index);
    // Only the agent knows which tables a pattern chooses.
    let has_table = |step: &&Step| {
        step.has_tables || step.action.table().is_some_and(|table| may_be_same(&request.table, &table))
    };
    let has_agent = |step: &&Step| {
        let Ok(agent) = request.agent.parse::<AgentName>() else { return false };
        let is_run_from_a_file = agent.is_local() && step.agent.is_pattern();
        is_run_from_a_file || step.agent.may_include(&agent)
    };
    (request.step.is_empty() || ends.iter().any(|step| step.name == request.step))
        && (request.table.is_empty() || ends.iter().any(has_table))
        && (request.agent.is_empty() || ends.iter().any(has_agent))
}

/// Lists the load at this index, and then every transfer whose rows reach it.
fn load_and_its_transfers(job: &Job, load: usize) -> Vec<&Step> {
    let mut ends = vec![&job.steps[load]];
    let mut to_visit = BTreeSet::from([load]);
    while let Some(index) = to_visit.pop_last() {
        let step = &job.steps[index];
        to_visit.extend(step.inputs.iter().map(|input| input.step));
        if step.action.kind() == StepKind::Transfer {
            ends.push(step);
        }
    }
    ends
}

/// The fault for a request whose step, agent and table together match no load.
pub(crate) fn nothing_matches(request: &v1::VerifyJobRequest) -> Fault {
    let mut named = Vec::new();
    for (kind, name) in [("step", &request.step), ("agent", &request.agent), ("table", &request.table)] {
        if !name.is_empty() {
            named.push(format!("{kind} `{name}`"));
        }
    }
    fault!(NotFound, "no load of the job has {}", named.join(" and ")).with_hint("see `rowferry plan`")
}

/// The pairs of a source and a target that the request asks for. A load that cannot be judged has none.
pub(super) fn pairs(
    job: &Job,
    members: &Members,
    request: &v1::VerifyJobRequest,
) -> Result<Vec<ComparisonPair>> {
    check_step_name(job, &request.step)?;
    let loads: Vec<usize> = (0..job.steps.len()).filter(|index| is_asked_for(job, *index, request)).collect();
    if loads.is_empty() {
        return Err(nothing_matches(request));
    }
    let agents = |step: usize| match members.get(&step) {
        Some(agents) => agents.clone(),
        None => Vec::from_iter(job.steps[step].agent.one().cloned()),
    };
    let mut pairs = Vec::new();
    for load in loads {
        let Ok(trail) = job.verify_chain(load) else { continue };
        for source in agents(trail.transfer) {
            for target in agents(load) {
                if request.agent.is_empty()
                    || request.agent == source.as_str()
                    || request.agent == target.as_str()
                {
                    pairs.push(ComparisonPair { load, trail: trail.clone(), source: source.clone(), target });
                }
            }
        }
    }
    Ok(pairs)
}

/// Refuses a job without loads, and a name that is neither empty nor that of a load or a transfer.
fn check_step_name(job: &Job, name: &str) -> Result<()> {
    let names = |kind| job.steps.iter().filter(move |step| step.action.kind() == kind).map(|step| &step.name);
    if names(StepKind::Load).next().is_none() {
        return Err(fault!(BadUsage, "the job has no load, so there is no target to verify"));
    }
    if !name.is_empty() && !names(StepKind::Load).chain(names(StepKind::Transfer)).any(|known| known == name)
    {
        return Err(
            fault!(BadUsage, "the job has no load `{name}`").with_hint(suggest(name, names(StepKind::Load)))
        );
    }
    Ok(())
}

/// What each task of each pair is told, in the order of those tasks.
pub(super) fn instructions(
    store: &Store,
    job: &Job,
    pairs: &[ComparisonPair],
    request: &v1::VerifyJobRequest,
) -> Result<Vec<v1::Verification>> {
    if request.repair {
        check_settled(store, &job.name)?;
    }
    let backlog = store.backlog(&job.name)?;
    let last_run = store.latest_run(&job.name)?.filter(|run| run.params == request.params);
    let last_run = last_run.map(|outline| store.with_tasks(outline)).transpose()?;
    let mut instructions = Vec::new();
    for ComparisonPair { load, trail, source, target } in pairs {
        let transfer = &job.steps[trail.transfer];
        let actions = finished_trail(store, job, *load, target)?.unwrap_or_else(|| trail.actions.clone());
        let step = &job.steps[*load];
        let Action::Load(load) = &step.action else { continue };
        let stream = stream_name(&step.name, step.agent.is_pattern().then_some(target));
        let inserts = load.load_type == LoadType::Insert;
        let erases_missing_rows = load.load_type == LoadType::Replace || load.scd.close_missing;
        // With parameters, or with files that may have been removed, the source shows only some of the target's rows.
        let source_is_partial = !request.params.is_empty() || cursor(transfer) == Some(&Cursor::Files);
        let verification = v1::Verification {
            // Each task gets a copy with its own stage, below.
            stage: 0,
            trail: actions.into_iter().map(Into::into).collect(),
            unsteady: trail.unsteady.clone(),
            ignored: trail.ignored.clone(),
            source_agent: source.to_string(),
            ignores_extra: load.load_type == LoadType::Update || (source_is_partial && !erases_missing_rows),
            keeps_extra: inserts && cursor(transfer).is_none(),
            adds_new_rows: inserts && cursor(transfer).is_some(),
            repair: request.repair,
            table: if step.has_tables { request.table.clone() } else { String::new() },
            objection: objection_to_repair(load).into(),
            digest: last_run
                .as_ref()
                .and_then(|run| digest_of_rows_read(run, transfer, source))
                .unwrap_or_default(),
            has_backlog: backlog.iter().any(|waiting| waiting.stream() == stream && waiting.rows() > 0),
        };
        instructions
            .extend(STAGES.map(|stage| v1::Verification { stage: stage.into(), ..verification.clone() }));
    }
    Ok(instructions)
}

/// Gives the maps and the load of a trail as they are for one `target` agent, or `None` if they are the same for all.
fn finished_trail(store: &Store, job: &Job, load: usize, target: &AgentName) -> Result<Option<Vec<Action>>> {
    let trail = std::iter::successors(Some(load), |step| Some(job.steps[*step].inputs.first()?.step));
    let is_finished_here = |step: &Step| step.varies_by_agent() && step.action.kind() != StepKind::Transfer;
    let varying: Vec<usize> = trail.filter(|index| is_finished_here(&job.steps[*index])).collect();
    if varying.is_empty() {
        return Ok(None);
    }
    let labels = store.labels(target)?;
    // The target's own task fails for the same reason, before anything is compared. The other agents go on.
    let Ok(finished_load) = job.steps[load].clone().on_agent(target, &labels) else { return Ok(None) };
    let route_value = finished_load.per_agent.route.as_ref().and_then(|route| route.value.clone());

    let mut finished = job.clone();
    finished.steps[load] = finished_load;
    for index in varying.into_iter().filter(|index| *index != load) {
        let map = &mut finished.steps[index];
        if let Action::Map(Map::Route(routing)) = &mut map.action {
            routing.values.extend(route_value.clone().map(|value| (target.clone(), value)));
        } else if let Some(agent) = map.agent.one().cloned() {
            *map = map.clone().on_agent(&agent, &store.labels(&agent)?)?;
        }
    }
    Ok(Some(finished.verify_chain(load)?.actions))
}

/// The hash of what a transfer has read on `agent` in this run, which shows whether the source has changed since.
fn digest_of_rows_read(run: &Run, transfer: &Step, agent: &AgentName) -> Option<String> {
    let task = run.tasks.iter().find(|task| {
        task.name == transfer.name
            && task.agent == *agent
            && task.duty == Duty::Step
            && task.phase == Phase::Succeeded
    })?;
    Some(task.digest.clone())
}

/// Why a load's target cannot be repaired. It is empty if it can.
fn objection_to_repair(load: &Load) -> &'static str {
    if load.load_type == LoadType::Scd {
        return "a dimension's history would be false if rows were mended in place; run the job, which adds versions";
    }
    match &load.destination {
        Destination::File(file)
            if file.ends_with('/') || load.format().is_ok_and(|format| format.is_text()) =>
        {
            "rows of a text file or a folder cannot be changed; write it anew with `type: replace`"
        }
        _ => "",
    }
}
