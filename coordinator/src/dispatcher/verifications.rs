//! Which sources and targets `verify` compares, and what their agents are told of the job.

use rowferry_job::{Action, Cursor, Destination, Job, Load, LoadType, StepKind};
use rowferry_proto::v1::{self, VerifyStage};
use rowferry_types::{Result, fault, suggest};

use super::Dispatcher;
use super::positions::cursor;
use crate::run::{Duty, Members, Pair, Phase, Task, stream};

/// Of the load `only`, or of all if that is empty. Loads that cannot be judged have none.
pub(super) fn pairs(job: &Job, members: &Members, only: &str) -> Result<Vec<Pair>> {
    let loads = || job.steps.iter().enumerate().filter(|(_, step)| step.action.kind() == StepKind::Load);
    if loads().all(|(_, step)| !only.is_empty() && step.name != only) {
        return Err(match only {
            "" => fault!(BadUsage, "the job has no load, so there is no target to verify"),
            _ => fault!(
                BadUsage,
                "the job has no load `{only}`; {}",
                suggest(only, loads().map(|(_, step)| &step.name))
            ),
        });
    }
    let agents = |step| {
        members.get(&step).cloned().unwrap_or_else(|| Vec::from_iter(job.steps[step].agent.one().cloned()))
    };
    let mut pairs = Vec::new();
    for (load, _) in loads().filter(|(_, step)| only.is_empty() || step.name == only) {
        let Ok(trail) = job.trail(load) else { continue };
        for source in agents(trail.transfer) {
            pairs.extend(agents(load).into_iter().map(|target| Pair {
                load,
                trail: trail.clone(),
                source: source.clone(),
                target,
            }));
        }
    }
    Ok(pairs)
}

fn objection(load: &Load) -> &'static str {
    match &load.destination {
        _ if load.load_type == LoadType::Scd => {
            "a dimension's history would be false if rows were mended in place; run the job, which adds versions"
        }
        Destination::File(file)
            if file.ends_with('/') || load.format().is_ok_and(|format| format.is_text()) =>
        {
            "rows of a text file or a folder cannot be changed; write it anew with `type: replace`"
        }
        _ => "",
    }
}

impl Dispatcher {
    /// One for each of the pairs' tasks.
    pub(super) fn verifications(
        &self,
        job: &Job,
        pairs: &[Pair],
        request: &v1::VerifyJobRequest,
    ) -> Result<Vec<v1::Verification>> {
        if request.repair {
            self.settled(&job.name)?;
        }
        let (backlog, mut all) = (self.store.backlog(&job.name)?, Vec::new());
        let last = self.store.latest_run(&job.name)?.filter(|run| run.params == request.params);
        for Pair { load, trail, source, target } in pairs {
            let (transfer, step) = (&job.steps[trail.transfer], &job.steps[*load]);
            let Action::Load(load) = &step.action else { continue };
            let has_read = |task: &&Task| {
                task.name == transfer.name
                    && task.agent == *source
                    && (&task.duty, task.phase) == (&Duty::Step, Phase::Succeeded)
            };
            let own = stream(&step.name, step.agent.is_pattern().then_some(target));
            let (inserts, erases) = (
                load.load_type == LoadType::Insert,
                load.load_type == LoadType::Replace || load.scd.close_missing,
            );
            let is_partial = !request.params.is_empty() || cursor(transfer) == Some(&Cursor::Files);
            let verification = v1::Verification {
                stage: 0,
                trail: trail.actions.iter().cloned().map(Into::into).collect(),
                unsteady: trail.unsteady.clone(),
                ignored: trail.ignored.clone(),
                source_agent: source.to_string(),
                ignores_extra: load.load_type == LoadType::Update || is_partial && !erases,
                keeps_extra: inserts && cursor(transfer).is_none(),
                adds_new_rows: inserts && cursor(transfer).is_some(),
                repair: request.repair,
                table: request.table.clone(),
                objection: objection(load).into(),
                digest: last
                    .iter()
                    .flat_map(|run| &run.tasks)
                    .find(has_read)
                    .map(|task| task.digest.clone())
                    .unwrap_or_default(),
                has_backlog: backlog.iter().any(|queued| queued.stream() == own && queued.rows() > 0),
            };
            let stages = [VerifyStage::Outline, VerifyStage::Digest, VerifyStage::Select, VerifyStage::Judge];
            all.extend(stages.map(|stage| v1::Verification { stage: stage.into(), ..verification.clone() }));
        }
        Ok(all)
    }
}
