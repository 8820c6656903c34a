//! An attempt as its agent is told about it.

use rowferry_job::Step;
use rowferry_proto::v1;
use rowferry_types::Lease;

use crate::run::Run;
use crate::time::Timestamp;

pub(crate) fn of(run: &Run, step: &Step, lease: &Lease, now: Timestamp) -> v1::Assignment {
    let task = &run.tasks[lease.task];
    let input = |input: &rowferry_job::Input| v1::StepInput {
        name: input.name.clone(),
        work_table: run.lease(input.step).to_string(),
    };
    v1::Assignment {
        lease: lease.to_string(),
        job: run.job.clone(),
        step: step.name.clone(),
        action: Some(step.action.clone().into()),
        inputs: step.inputs.iter().map(input).collect(),
        timeout: task.deadline.and_then(|deadline| deadline.since(now).try_into().ok()),
        ledger: task.batch.as_ref().map(|batch| v1::LedgerEntry {
            stream: format!("{}/{}", run.job, step.name),
            generation: batch.generation.clone(),
            batch: batch.number,
            in_doubt: task.in_doubt,
        }),
    }
}
