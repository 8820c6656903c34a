//! A run as clients see it.

use rowferry_job::StepKind;
use rowferry_proto::v1;

use crate::run::{Phase, Run, State, Task};
use crate::time::Timestamp;

pub(crate) fn of(run: &Run, now: Timestamp) -> v1::Run {
    v1::Run { steps: run.tasks.iter().map(|task| step(run, task, now)).collect(), ..outline(run, now) }
}

/// The receipt without its steps.
pub(crate) fn outline(run: &Run, now: Timestamp) -> v1::Run {
    let state = match run.state {
        State::Running => v1::RunState::Running,
        State::Succeeded => v1::RunState::Succeeded,
        State::Failed => v1::RunState::Failed,
        State::Cancelled => v1::RunState::Cancelled,
    };
    v1::Run {
        run: run.id.to_string(),
        job: run.job.clone(),
        job_version: run.job_version,
        params: run.params.clone(),
        state: state.into(),
        started_at: Some(run.started.into()),
        seconds: run.ended.unwrap_or(now).since(run.started).as_secs_f64(),
        steps: Vec::new(),
    }
}

fn step(run: &Run, task: &Task, now: Timestamp) -> v1::StepReceipt {
    let kind = match task.kind {
        StepKind::Transfer => v1::StepKind::Transfer,
        StepKind::Map => v1::StepKind::Map,
        StepKind::Load => v1::StepKind::Load,
    };
    let state = match task.phase {
        Phase::Pending => v1::StepState::Pending,
        Phase::Waiting { .. } => v1::StepState::Waiting,
        Phase::Running | Phase::Committing => v1::StepState::Running,
        Phase::Succeeded => v1::StepState::Succeeded,
        Phase::Failed => v1::StepState::Failed,
        Phase::Cancelled => v1::StepState::Cancelled,
        Phase::Skipped => v1::StepState::Skipped,
        Phase::Unknown => v1::StepState::Unknown,
    };
    v1::StepReceipt {
        name: task.name.clone(),
        kind: kind.into(),
        agent: task.agent.to_string(),
        table: task.table.clone().unwrap_or_default(),
        state: state.into(),
        counts: Some(task.counts.into()),
        seconds: task.started.map_or(0.0, |started| task.ended.unwrap_or(now).since(started).as_secs_f64()),
        attempts: task.attempt,
        error: task.error.clone().map(Into::into),
        waiting_for: waiting_for(run, task),
    }
}

fn waiting_for(run: &Run, task: &Task) -> String {
    match task.phase {
        _ if task.has_ended() => String::new(),
        Phase::Pending => {
            let open = task.needs.iter().map(|need| &run.tasks[*need]).filter(|need| !need.has_ended());
            open.map(|need| format!("step `{}`", need.name)).collect::<Vec<_>>().join(", ")
        }
        _ if task.offline_since.is_some() => format!("agent `{}`, which is offline", task.agent),
        Phase::Waiting { .. } => "its next attempt".into(),
        _ => String::new(),
    }
}
