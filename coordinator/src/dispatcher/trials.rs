//! The dispatcher's side of plans and previews.

use rowferry_job::{Job, Params};
use rowferry_proto::v1;
use rowferry_types::{Result, RunId, fault, suggest};

use super::{Active, Dispatcher};
use crate::run::{Event, Run};
use crate::time::Timestamp;
use crate::trial::{Findings, Trial};

impl Dispatcher {
    pub(crate) fn start_trial(
        &mut self,
        job: &v1::JobChoice,
        params: &Params,
        trial: &Trial,
    ) -> Result<RunId> {
        let definition = self.definition_of(job)?;
        let (job, id) = (self.placed(definition.bind(params)?), RunId::new(chrono::Utc::now()));
        self.check_positions(&job)?;
        let run = match trial {
            Trial::Plan => Run::plan(id.clone(), &job, Timestamp::now()),
            Trial::Preview { step, table, rows } => {
                let index = job.steps.iter().position(|known| known.name == *step).ok_or_else(|| {
                    fault!(
                        BadUsage,
                        "the job has no step `{step}`; {}",
                        suggest(step, job.steps.iter().map(|step| &step.name))
                    )
                })?;
                Run::preview(id.clone(), &job, index, table, (*rows).into(), Timestamp::now())
            }
        };
        self.active.insert(id.clone(), Active { run, job, definition, trial: Some(Findings::new()) });
        self.advance(&id, Event::Tick).map(|()| id)
    }

    /// Stops whatever of it still runs.
    pub(crate) fn end_trial(&mut self, id: &RunId) -> Result<(Run, Job, Findings)> {
        self.advance(id, Event::Cancel)?;
        let Active { run, job, trial, .. } =
            self.active.remove(id).ok_or_else(|| fault!(Internal, "the trial was lost"))?;
        self.run_ended.notify_one();
        Ok((run, job, trial.unwrap_or_default()))
    }
}
