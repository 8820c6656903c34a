//! The dispatcher's side of cursors: whether a job still fits its positions, showing them, resetting them.

use rowferry_job::{Action, Cursor, Fingerprint, Job, Step, StepKind, Transfer};
use rowferry_proto::v1;
use rowferry_types::{AgentName, Position, Result, fault, suggest};

use super::Dispatcher;
use crate::run::{Queued, fingerprint};
use crate::store::{Place, Reset};
use crate::time::Timestamp;

fn cursor(step: &Step) -> Option<&Cursor> {
    if let Action::Transfer(Transfer { cursor, .. }) = &step.action { cursor.as_ref() } else { None }
}

/// The first key of the job that differs.
fn change(before: &Fingerprint, now: &Fingerprint) -> Option<String> {
    let key = before.keys().chain(now.keys()).find(|key| before.get(*key) != now.get(*key))?;
    Some(match (before.get(key), now.get(key)) {
        (Some(before), Some(now)) if before.len().max(now.len()) < 64 => {
            format!("its `{key}` has changed from `{before}` to `{now}`")
        }
        _ => format!("its `{key}` has changed"),
    })
}

impl Dispatcher {
    /// Refuses a job for which its positions would skip rows or repeat them.
    pub(super) fn check_positions(&self, job: &Job) -> Result<()> {
        for place in self.store.places(&job.name)? {
            let problem = match job.steps.iter().find(|step| step.name == place.step).and_then(fingerprint) {
                None => Some("the job has no such step with a `cursor` any more".into()),
                Some(_) if place.fingerprint.is_empty() => None,
                Some(now) => change(&place.fingerprint, &now),
            };
            if let Some(problem) = problem {
                return Err(fault!(
                    Refused,
                    "transfer `{0}` has a position, and {problem}; undo that, or run `rowferry reset` for `{1}` and `{0}`, \
                     with --to to go on from a value",
                    place.step,
                    job.name
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn positions(&self, job: &v1::JobChoice) -> Result<Vec<v1::CursorPosition>> {
        let job = self.placed(self.definition_of(job)?.check()?);
        let (places, backlog) = (self.store.places(&job.name)?, self.store.backlog(&job.name)?);
        let describe = |step: &str, agent: &AgentName, cursor: Option<String>, place: Option<&Place>| {
            let mut loads: Vec<v1::Backlog> = Vec::new();
            for (queued, table) in
                backlog.iter().filter_map(|queued| Some((queued, queued.tables.get(step)?)))
            {
                match loads.iter_mut().find(|known| known.load == queued.load) {
                    Some(known) => (known.batches, known.rows) = (known.batches + 1, known.rows + table.rows),
                    None => {
                        loads.push(v1::Backlog { load: queued.load.clone(), batches: 1, rows: table.rows })
                    }
                }
            }
            let whole = v1::CursorPosition {
                table: String::new(),
                step: step.into(),
                agent: agent.to_string(),
                cursor: place
                    .and_then(|place| place.fingerprint.get("cursor").cloned())
                    .or(cursor)
                    .unwrap_or_default(),
                value: place.and_then(|place| place.position.value.clone()),
                updated_at: place.map(|place| place.updated.into()),
                backlog: loads,
            };
            let of_table = |(index, (table, own)): (usize, (&String, &Position))| v1::CursorPosition {
                table: table.clone(),
                value: own.value.clone(),
                backlog: if index == 0 { whole.backlog.clone() } else { Vec::new() },
                ..whole.clone()
            };
            let tables: Vec<_> =
                place.iter().flat_map(|place| &place.position.tables).enumerate().map(of_table).collect();
            if tables.is_empty() { vec![whole] } else { tables }
        };
        let stored = places.iter().map(|place| {
            let step = job.steps.iter().find(|step| step.name == place.step);
            describe(
                &place.step,
                &place.agent,
                step.and_then(fingerprint).and_then(|mut keys| keys.remove("cursor")),
                Some(place),
            )
        });
        let unread = job.steps.iter().filter(|step| places.iter().all(|place| place.step != step.name));
        let unread = unread.filter_map(|step| {
            Some(describe(&step.name, &step.agent, fingerprint(step)?.remove("cursor"), None))
        });
        Ok(stored.chain(unread).flatten().collect())
    }

    pub(crate) fn reset(&mut self, request: &v1::ResetJobRequest) -> Result<v1::ResetJobResponse> {
        let job = self.placed(self.definition_of(&request.job.clone().unwrap_or_default())?.check()?);
        let mut latest = self.store.latest_run(&job.name)?;
        if let Some(run) = latest.as_ref().filter(|run| run.ended.is_none() || run.is_in_doubt()) {
            return Err(fault!(
                Refused,
                "run {} of the job is not settled; finish or cancel it first",
                run.id
            ));
        }
        let reset = resolve(&job, self.store.places(&job.name)?, self.store.backlog(&job.name)?, request)?;
        latest.iter_mut().for_each(|run| run.superseded = true);
        self.store.reset(&job.name, &reset, latest.as_ref())?;
        tracing::info!(job = job.name, step = request.step, "positions were reset");
        self.run_ended.notify_one();
        Ok(v1::ResetJobResponse {
            positions: self.positions(&request.job.clone().unwrap_or_default())?,
            dropped_batches: reset.drop.len() as u64,
            dropped_rows: reset
                .drop
                .iter()
                .flat_map(|queued| queued.tables.values())
                .map(|table| table.rows)
                .sum(),
        })
    }
}

fn resolve(
    job: &Job,
    places: Vec<Place>,
    backlog: Vec<Queued>,
    request: &v1::ResetJobRequest,
) -> Result<Reset> {
    let in_job = job.steps.iter().filter(|step| cursor(step).is_some());
    let known: Vec<(&String, &AgentName)> = in_job
        .clone()
        .map(|step| (&step.name, &step.agent))
        .chain(places.iter().map(|place| (&place.step, &place.agent)))
        .collect();
    let is_meant = |step: &String, agent: &AgentName| {
        (request.step.is_empty() || request.step == *step)
            && (request.agent.is_empty() || request.agent == agent.as_str())
    };
    let meant: Vec<&String> =
        known.iter().filter(|(step, agent)| is_meant(step, agent)).map(|(step, _)| *step).collect();
    if meant.is_empty() {
        return Err(match known.iter().find(|(step, _)| request.step.is_empty() || request.step == **step) {
            Some((step, agent)) => {
                fault!(NotFound, "agent `{}` has no position; `{step}` runs on `{agent}`", request.agent)
            }
            None if known.is_empty() => {
                fault!(NotFound, "job `{}` has no `cursor`, so there is nothing to reset", job.name)
            }
            None => fault!(
                NotFound,
                "step `{}` has no position; {}",
                request.step,
                suggest(&request.step, known.iter().map(|known| known.0))
            ),
        });
    }
    let mut reset = Reset::default();
    if let Some(value) = &request.to {
        let steps: Vec<&Step> = in_job.filter(|step| meant.contains(&&step.name)).collect();
        let [step] = steps[..] else {
            return Err(fault!(BadUsage, "--to sets one position; name a step that has a `cursor`"));
        };
        if cursor(step) == Some(&Cursor::Files) {
            return Err(fault!(
                BadUsage,
                "`cursor: files` has no value to go on from; reset it without --to"
            ));
        }
        let position = Position { value: Some(value.clone()), ..Position::default() };
        let (step, agent) = (step.name.clone(), step.agent.clone());
        reset.set.push(Place {
            step,
            agent,
            fingerprint: Fingerprint::new(),
            position,
            updated: Timestamp::now(),
        });
    } else if !request.keep_backlog {
        reset.drop = backlog
            .into_iter()
            .filter(|queued| queued.tables.keys().any(|step| meant.contains(&step)))
            .collect();
        if let Some(other) =
            reset.drop.iter().flat_map(|queued| queued.tables.keys()).find(|step| !meant.contains(step))
        {
            return Err(fault!(
                Refused,
                "the backlog also holds rows of `{other}`; reset the whole job, or pass --keep-backlog"
            ));
        }
    }
    let is_fed = |step: &&Step| step.cursors.iter().any(|cursor| meant.contains(&&job.steps[*cursor].name));
    reset.restart = job
        .steps
        .iter()
        .filter(|step| step.action.kind() == StepKind::Load)
        .filter(is_fed)
        .map(|step| step.name.clone())
        .collect();
    reset.forget = places.iter().filter(|place| is_meant(&place.step, &place.agent)).cloned().collect();
    Ok(reset)
}
