//! What clients do with positions, where that needs the agents too: a journal has a part on its source.

use rowferry_job::{Job, Step};
use rowferry_proto::v1;
use rowferry_types::{Code, Fault, OrFault, Result};

use crate::Coordinator;
use crate::assignment::journal_name;
use crate::run::Duty;
use crate::trial::Trial;

/// What one journal's agent has answered.
struct Outcome {
    step: String,
    agent: String,
    name: String,
    gauge: Result<Option<v1::LogGauge>>,
}

impl Coordinator {
    pub(crate) async fn positions(&self, choice: v1::JobChoice) -> Result<Vec<v1::CursorPosition>> {
        let job = self.chosen(&choice).await?;
        let asked = job.clone();
        let (mut positions, journals) = self
            .with(move |dispatcher| Ok((dispatcher.positions(&job)?, dispatcher.journals(&job)?)))
            .await?;
        for Outcome { step, agent, name, gauge } in self.ask_journals(&asked, Duty::Gauge, journals).await? {
            for position in
                positions.iter_mut().filter(|position| position.step == step && position.agent == agent)
            {
                position.journal.clone_from(&name);
                (position.log, position.error) =
                    (gauge.clone().ok().flatten(), gauge.clone().err().map(Into::into));
            }
        }
        Ok(positions)
    }

    pub(crate) async fn reset(&self, request: v1::ResetJobRequest) -> Result<v1::ResetJobResponse> {
        let choice = request.job.clone().unwrap_or_default();
        self.holding(choice, move |this, job| async move {
            let (asked, checked) = (request.clone(), job.clone());
            let journals = this.with(move |dispatcher| dispatcher.check_reset(&checked, &asked)).await?;
            let notes = this.forget(&job, journals, request.force).await?;
            Ok(v1::ResetJobResponse {
                notes,
                ..this.with(move |dispatcher| dispatcher.reset(&job, &request)).await?
            })
        })
        .await
    }

    pub(crate) async fn set_buffer(&self, request: v1::SetBufferRequest) -> Result<Vec<v1::CursorPosition>> {
        let choice = request.job.clone().unwrap_or_default();
        self.holding(choice, move |this, job| async move {
            this.with(move |dispatcher| dispatcher.set_buffer(&job, &request)).await
        })
        .await
    }

    /// Returns what is left on sources.
    pub(crate) async fn delete(
        &self,
        v1::DeleteJobRequest { job, force }: v1::DeleteJobRequest,
    ) -> Result<Vec<String>> {
        let job = self.with(move |dispatcher| dispatcher.to_delete(&job)).await?;
        self.holding_job(job, move |this, job| async move {
            let (name, checked) = (job.name.clone(), job.clone());
            let journals = this.with(move |dispatcher| dispatcher.check_delete(&checked, force)).await?;
            let notes = this.forget(&job, journals, force).await?;
            this.with(move |dispatcher| dispatcher.delete(&name)).await.map(|()| notes)
        })
        .await
    }

    async fn chosen(&self, choice: &v1::JobChoice) -> Result<Job> {
        let choice = choice.clone();
        self.with(move |dispatcher| dispatcher.chosen(&choice)).await
    }

    /// Does `work` while no run of the job can start, to its end even if the caller hangs up.
    pub(crate) async fn holding<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        choice: v1::JobChoice,
        work: impl FnOnce(Self, Job) -> F + Send + 'static,
    ) -> Result<T> {
        let job = self.chosen(&choice).await?;
        self.holding_job(job, work).await
    }

    async fn holding_job<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        job: Job,
        work: impl FnOnce(Self, Job) -> F + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let task = async move {
            let [held, freed] = [(); 2].map(|()| job.name.clone());
            let done = async {
                if let Some(run) = this.with(move |dispatcher| dispatcher.hold(&held)).await? {
                    futures::StreamExt::count(this.watch(run)).await;
                }
                work(this.clone(), job).await
            };
            let done = done.await;
            this.with(move |dispatcher| {
                dispatcher.let_go(&freed);
                done
            })
            .await
        };
        tokio::spawn(task).await.or_fault(Code::Internal, "change the job")?
    }

    async fn ask_journals(&self, job: &Job, duty: Duty, steps: Vec<Step>) -> Result<Vec<Outcome>> {
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        let (run, _, findings) = self.try_out(Trial::Errands(duty, Job { steps, ..job.clone() })).await?;
        self.with(move |dispatcher| {
            let outcome = |(index, task): (usize, &crate::run::Task)| {
                let gauge = task
                    .error
                    .clone()
                    .map_or_else(|| Ok(findings.get(&index).and_then(|report| report.gauge)), Err);
                let name = journal_name(&dispatcher.store, &run.job, &task.name, &task.agent)?;
                Ok(Outcome { step: task.name.clone(), agent: task.agent.to_string(), name, gauge })
            };
            run.tasks.iter().enumerate().map(outcome).collect()
        })
        .await
    }

    /// With `force`, returns what is left on sources.
    async fn forget(&self, job: &Job, journals: Vec<Step>, force: bool) -> Result<Vec<String>> {
        let left = |Outcome { step, agent, name, gauge }| {
            let Fault { code, message, .. } = gauge.err()?;
            let cause = message.split_once("; ").map_or(&*message, |(cause, _)| cause);
            Some(match force {
                true => Ok(format!(
                    "step `{step}` on `{agent}`: {cause}; on PostgreSQL, drop the replication slot and the publication {name} by hand"
                )),
                false => Err(Fault::new(
                    code,
                    format!(
                        "step `{step}` on `{agent}` cannot clean up its source: {cause}; mend that, or pass --force"
                    ),
                )),
            })
        };
        self.ask_journals(job, Duty::Forget, journals).await?.into_iter().filter_map(left).collect()
    }
}
