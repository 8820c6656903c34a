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
        let job = self.chosen(Some(choice)).await?;
        let asked = job.clone();
        let (mut positions, journals) = self
            .with(move |dispatcher| Ok((dispatcher.positions(&job)?, dispatcher.journals(&job)?)))
            .await?;
        for Outcome { step, agent, name, gauge } in self.ask_journals(&asked, Duty::Gauge, journals).await? {
            for position in
                positions.iter_mut().filter(|position| position.step == step && position.agent == agent)
            {
                position.journal.clone_from(&name);
                match &gauge {
                    Ok(log) => position.log = *log,
                    // A stored stop is the first thing to mend, whatever the source says now.
                    Err(_) if position.stopped.is_some() => {}
                    Err(fault) => position.error = Some(fault.clone().into()),
                }
            }
        }
        Ok(positions)
    }

    /// Everything that could refuse it is checked before anything is stopped or removed.
    pub(crate) async fn reset(&self, request: v1::ResetJobRequest) -> Result<v1::ResetJobResponse> {
        let job = self.chosen(request.job.clone()).await?;
        let journals = self.check_reset(&job, &request).await?;
        self.check_sources(&job, journals, request.force).await?;
        self.holding(job, move |this, job| async move {
            let journals = this.check_reset(&job, &request).await?;
            let leftovers = this.forget(&job, journals).await?;
            let mut response = this.with(move |dispatcher| dispatcher.reset(&job, &request)).await?;
            response.notes.extend(leftovers);
            Ok(response)
        })
        .await
    }

    async fn check_reset(&self, job: &Job, request: &v1::ResetJobRequest) -> Result<Vec<Step>> {
        let job = job.clone();
        let request = request.clone();
        self.with(move |dispatcher| dispatcher.check_reset(&job, &request)).await
    }

    pub(crate) async fn set_buffer(&self, request: v1::SetBufferRequest) -> Result<Vec<v1::CursorPosition>> {
        let job = self.chosen(request.job.clone()).await?;
        let checked = job.clone();
        let asked = request.clone();
        self.with(move |dispatcher| dispatcher.place_with_buffer(&checked, &asked)).await?;
        self.holding(job, move |this, job| async move {
            this.with(move |dispatcher| dispatcher.set_buffer(&job, &request)).await
        })
        .await
    }

    /// Returns what is left on sources. Even an errand that fails may have dropped its slot, so the command must
    /// go through from here on, or that site would keep a position without its slot.
    async fn forget(&self, job: &Job, journals: Vec<Step>) -> Result<Vec<String>> {
        let outcomes = self.ask_journals(job, Duty::Forget, journals).await?;
        Ok(outcomes.iter().filter_map(Outcome::leftover).collect())
    }
}

impl Outcome {
    fn refusal(&self) -> Option<Fault> {
        let Self { step, agent, .. } = self;
        let fault = self.gauge.as_ref().err()?;
        let cause = fault.without_fix();
        let message = format!(
            "step `{step}` on `{agent}` cannot clean up its source: {cause}; mend that, or pass --force"
        );
        Some(Fault::new(fault.code, message))
    }

    fn leftover(&self) -> Option<String> {
        let Self { step, agent, name, .. } = self;
        let cause = self.gauge.as_ref().err()?.without_fix();
        Some(format!(
            "step `{step}` on `{agent}`: {cause}; on PostgreSQL, drop the replication slot and the publication {name} by hand"
        ))
    }
}
