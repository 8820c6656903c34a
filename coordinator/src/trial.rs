//! Plans and previews: runs that go through the agents as any other does, but are never stored, and
//! change no target and no position.

use rowferry_job::Params;
use rowferry_proto::v1;
use rowferry_types::{Result, RunId, fault};
use tokio::sync::oneshot;

use crate::Coordinator;
use crate::run::{Duty, Phase, Run};

const MOST_ROWS: u32 = 10_000;

/// What the agents of a trial have reported, by task.
pub(crate) type Findings = std::collections::BTreeMap<usize, v1::LeaseReport>;

pub(crate) enum Trial {
    Plan,
    Preview {
        step: String,
        table: String,
        rows: u32,
        trace: bool,
    },
    /// Something for these journals, which the job need not have any more.
    Journals(Duty, Vec<rowferry_job::Step>),
}

impl Coordinator {
    pub async fn plan(&self, request: v1::PlanJobRequest) -> Result<v1::PlanJobResponse> {
        let (run, job, mut findings) = self.try_out(request.job, request.params, Trial::Plan).await?;
        let describe = |(index, (task, step)): (usize, (&crate::run::Task, &rowferry_job::Step))| {
            let unplanned = (task.phase == Phase::Skipped)
                .then(|| fault!(Refused, "its input could not be planned; see above"));
            let plans =
                findings.remove(&index).map_or_else(|| vec![v1::StepPlan::default()], |report| report.plans);
            let complete = |plan: v1::StepPlan| v1::StepPlan {
                name: task.name.clone(),
                kind: crate::receipt::kind(task.kind).into(),
                agent: task.agent.to_string(),
                connection: step.action.connection().unwrap_or_default().into(),
                table: Some(plan.table.clone())
                    .filter(|table| !table.is_empty())
                    .or(task.table.clone())
                    .unwrap_or_default(),
                notes: task.notes.clone(),
                inputs: step.inputs.iter().map(|input| job.steps[input.step].name.clone()).collect(),
                delta: !step.cursors.is_empty(),
                error: task.error.clone().or(unplanned.clone()).map(Into::into),
                ..plan
            };
            plans.into_iter().map(complete).collect::<Vec<_>>()
        };
        let steps = run.tasks.iter().zip(&job.steps).enumerate().flat_map(describe).collect();
        Ok(v1::PlanJobResponse { job: run.job, steps })
    }

    pub async fn preview(&self, request: v1::PreviewStepRequest) -> Result<v1::PreviewStepResponse> {
        if request.rows > MOST_ROWS {
            return Err(fault!(BadUsage, "a preview has up to {MOST_ROWS} rows; load a file for more"));
        }
        let trial = Trial::Preview {
            step: request.step,
            table: request.table,
            rows: request.rows,
            trace: request.trace,
        };
        let (run, _, mut findings) = self.try_out(request.job, request.params, trial).await?;
        if let Some((task, fault)) = run.tasks.iter().find_map(|task| Some((task, task.error.clone()?))) {
            return Err(fault.within(format_args!("step `{}` on `{}`", task.name, task.agent)));
        }
        let notes = run.tasks.iter().flat_map(|task| task.notes.clone()).collect();
        Ok(v1::PreviewStepResponse {
            notes,
            sample: findings.pop_last().and_then(|(_, report)| report.sample),
        })
    }

    pub(crate) async fn try_out(
        &self,
        job: Option<v1::JobChoice>,
        params: Params,
        trial: Trial,
    ) -> Result<(Run, rowferry_job::Job, Findings)> {
        let (coordinator, (answer, answered)) = (self.clone(), oneshot::channel());
        // On a task of its own, so that a caller who hangs up leaves no trial behind.
        tokio::spawn(async move {
            let mut answer = answer;
            let started = coordinator
                .with(move |dispatcher| dispatcher.start_trial(&job.unwrap_or_default(), &params, &trial));
            let id: RunId = match started.await {
                Ok(id) => id,
                Err(fault) => return drop(answer.send(Err(fault))),
            };
            tokio::select! {
                _ = futures::StreamExt::count(coordinator.watch(id.clone())) => {}
                () = answer.closed() => {}
            }
            drop(answer.send(coordinator.with(move |dispatcher| dispatcher.end_trial(&id)).await));
        });
        answered.await.map_err(|_| fault!(Internal, "the trial was lost"))?
    }
}
