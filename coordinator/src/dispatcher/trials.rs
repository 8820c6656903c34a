//! The dispatcher's side of plans and previews.

use rowferry_job::{Job, Params};
use rowferry_proto::v1;
use rowferry_types::{Result, RunId, fault, suggest};

use super::{Active, Dispatcher};
use crate::run::{Duty, Event, Run};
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
        let mut job = self.placed(if let Trial::Journals(..) = trial {
            definition.check()?
        } else {
            definition.bind(params)?
        });
        let id = RunId::new(chrono::Utc::now());
        match trial {
            Trial::Journals(_, steps) => job.steps.clone_from(steps),
            _ => self.check_positions(&job)?,
        }
        let run = match trial {
            Trial::Plan => Run::each(id.clone(), &job, &Duty::Plan, Timestamp::now()),
            Trial::Journals(duty, _) => Run::each(id.clone(), &job, duty, Timestamp::now()),
            Trial::Preview { step, table, rows, trace } => {
                let index = job.steps.iter().position(|known| known.name == *step).ok_or_else(|| {
                    fault!(
                        BadUsage,
                        "the job has no step `{step}`; {}",
                        suggest(step, job.steps.iter().map(|step| &step.name))
                    )
                })?;
                if *trace && job.steps[index].action.script().is_none() {
                    return Err(fault!(
                        BadUsage,
                        "step `{step}` has no script to trace; preview it without --trace"
                    ));
                }
                Run::preview(
                    id.clone(),
                    &job,
                    index,
                    if *trace { &Duty::Trace } else { &Duty::Sample },
                    table,
                    (*rows).into(),
                    Timestamp::now(),
                )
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
