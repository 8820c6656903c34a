//! An attempt as its agent is told about it.

use rowferry_job::{Action, Step};
use rowferry_proto::v1::{self, Purpose};
use rowferry_types::{Lease, Position, Result};

use crate::run::{Duty, Phase, Run, Task};
use crate::store::Store;
use crate::time::Timestamp;

/// How long a continuous journal waits for a change before it reports only how far the log has come.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(10);

/// `step` is the task's, with the parameters of the run whose rows it takes.
pub(crate) fn of(
    store: &Store,
    run: &Run,
    step: &Step,
    lease: &Lease,
    trial: bool,
) -> Result<v1::Assignment> {
    let task = &run.tasks[lease.task];
    let input = |(input, table): (&rowferry_job::Input, Lease)| v1::StepInput {
        name: input.name.clone(),
        work_table: table.to_string(),
    };
    let entry = |batch: &crate::run::Batch| {
        Ok::<_, rowferry_types::Fault>(v1::LedgerEntry {
            stream: format!("{}/{}", run.job, step.name),
            generation: batch.generation.clone(),
            batch: batch.number,
            run: batch.run.to_string(),
            in_doubt: task.in_doubt,
            follows: store.committed(&run.job, &step.name, &target(&task.agent, &step.action))?,
        })
    };
    let purpose = match task.duty {
        Duty::Step | Duty::Drain { .. } => Purpose::Run,
        Duty::Discard => Purpose::Discard,
        Duty::Plan => Purpose::Plan,
        Duty::Sample | Duty::Trace => Purpose::Sample,
        Duty::Release => Purpose::Release,
        Duty::Gauge => Purpose::Gauge,
        Duty::Forget => Purpose::Forget,
    };
    let load = run.tasks.get(task.step).filter(|_| task.duty == Duty::Discard);
    Ok(v1::Assignment {
        lease: lease.to_string(),
        job: run.job.clone(),
        step: step.name.clone(),
        agent: task.agent.to_string(),
        action: Some(step.action.clone().into()),
        inputs: step.inputs.iter().zip(run.inputs(task)).map(input).collect(),
        timeout: task.deadline.and_then(|deadline| deadline.since(Timestamp::now()).try_into().ok()),
        ledger: load.unwrap_or(task).batch.as_ref().map(entry).transpose()?,
        purpose: purpose.into(),
        limit: task.limit,
        only: task.only.clone(),
        trial,
        trace: task.duty == Duty::Trace,
        journal: if step.action.is_journal() {
            journal_name(store, &run.job, &step.name, &task.agent)?
        } else {
            String::new()
        },
        patience: PATIENCE.try_into().ok().filter(|_| run.continuous),
        reject: task.policy.reject,
        position: position(store, run, task)?.map(Into::into),
        was_loaded: load.is_some_and(|load| load.phase == Phase::Succeeded),
    })
}

/// Where a transfer's cursor stands.
pub(crate) fn position(store: &Store, run: &Run, task: &Task) -> Result<Option<Position>> {
    if task.fingerprint.is_none() {
        return Ok(None);
    }
    Ok(store
        .places(&run.job)?
        .into_iter()
        .find(|place| place.step == task.name && (place.agent == task.agent || place.position.has_read()))
        .map(|place| place.position))
}

/// Tells one target of a load from another that it has had.
pub(crate) fn target(agent: &rowferry_types::AgentName, action: &Action) -> String {
    format!("{agent}/{}/{}", action.connection().unwrap_or_default(), action.table().unwrap_or_default())
}

/// The name of a journal's slot and publication. It must never change.
pub(crate) fn journal_name(
    store: &Store,
    job: &str,
    step: &str,
    agent: &rowferry_types::AgentName,
) -> Result<String> {
    let mark =
        rowferry_types::fingerprint([&store.instance()?, job, step, agent.as_str()].map(str::as_bytes));
    let plain =
        job.chars().take(24).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' });
    Ok(format!("rowferry_{}_{:016x}", plain.collect::<String>(), mark >> 64))
}
