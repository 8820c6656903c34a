//! Changing positions by hand, while no run of the job can start.

use rowferry_job::{Cursor, Fingerprint, Job, Step, StepKind};
use rowferry_proto::v1;
use rowferry_types::{AgentName, Bookmark, Position, Result, fault, suggest};

use super::Dispatcher;
use super::positions::cursor;
use crate::run::{Event, Queued, Run, Sealed, stream};
use crate::store::{Place, Reset};
use crate::time::Timestamp;

impl Dispatcher {
    /// Keeps runs of the job from starting, and stops a continuous one, which it returns.
    pub(crate) fn hold(&mut self, job: &str) -> Result<Option<rowferry_types::RunId>> {
        *self.held.entry(job.into()).or_default() += 1;
        let run = self.running(job).filter(|run| run.continuous).map(|run| run.id.clone());
        run.iter().try_for_each(|run| self.advance(run, Event::Cancel)).map(|()| run)
    }

    pub(crate) fn let_go(&mut self, job: &str) {
        self.held.entry(job.into()).and_modify(|callers| *callers -= 1);
        self.held.retain(|_, callers| *callers > 0);
    }

    pub(super) fn check_not_held(&self, job: &str) -> Result<()> {
        match self.held.contains_key(job) {
            true => {
                Err(fault!(Conflict, "job `{job}` is being reset or repaired; try again when that is done"))
            }
            false => Ok(()),
        }
    }

    /// The job's last run, marked as one that cannot be retried.
    pub(super) fn settled(&self, job: &str) -> Result<Option<Run>> {
        match self.store.latest_run(job)? {
            Some(run) if run.ended.is_none() || run.is_in_doubt() => {
                Err(fault!(Refused, "run {} of the job is not settled; finish or cancel it first", run.id))
            }
            latest => Ok(latest.map(Run::superseded)),
        }
    }

    fn resolve_reset(&self, job: &Job, request: &v1::ResetJobRequest) -> Result<Reset> {
        let placements = self.placements(job)?;
        resolve(job, &placements, self.store.places(&job.name)?, self.store.backlog(&job.name)?, request)
    }

    /// The journals that the reset would make start anew.
    pub(crate) fn check_reset(&self, job: &Job, request: &v1::ResetJobRequest) -> Result<Vec<Step>> {
        self.settled(&job.name)?;
        self.resolve_reset(job, request)?;
        let mut journals = self.journals(job)?;
        journals.retain(|step| {
            request.to.is_none() && step.agent.one().is_some_and(|agent| is_meant(request, &step.name, agent))
        });
        Ok(journals)
    }

    pub(crate) fn reset(&mut self, job: &Job, request: &v1::ResetJobRequest) -> Result<v1::ResetJobResponse> {
        let latest = self.settled(&job.name)?;
        let reset = self.resolve_reset(job, request)?;
        self.store.reset(&job.name, &reset, latest.as_ref())?;
        tracing::info!(job = job.name, step = request.step, "positions of job `{}` were reset", job.name);
        self.hurry(&job.name);
        self.run_ended.notify_one();
        Ok(v1::ResetJobResponse {
            positions: self.positions(job)?,
            dropped_batches: reset.drop.len() as u64,
            dropped_rows: reset.drop.iter().map(Queued::rows).sum(),
            notes: Vec::new(),
        })
    }

    pub(crate) fn set_buffer(
        &mut self,
        job: &Job,
        request: &v1::SetBufferRequest,
    ) -> Result<Vec<v1::CursorPosition>> {
        let keepers = || job.steps.iter().filter(|step| step.action.keeps_x());
        let step = keepers().find(|step| step.name == request.step).ok_or_else(|| {
            fault!(
                NotFound,
                "the job has no step `{}` whose script uses X; {}",
                request.step,
                suggest(&request.step, keepers().map(|step| &step.name))
            )
        })?;
        let mut placements = self.placements(job)?;
        placements.retain(|(own, agent)| {
            own.name == step.name && (request.agent.is_empty() || request.agent == agent.as_str())
        });
        let [(_, agent)] = &placements[..] else {
            return Err(fault!(
                NotFound,
                "`{}` runs on `{}`; name one such agent with --agent",
                step.name,
                step.agent
            ));
        };
        let mut place = self
            .store
            .place(&job.name, &step.name, agent)?
            .unwrap_or_else(|| unbound(step, agent, Position::default()));
        let table = Some(request.table.as_str()).filter(|table| !table.is_empty());
        if table.is_some() != step.has_tables {
            let fix = if step.has_tables {
                "has an X for each table; name one with --table"
            } else {
                "has only one table; leave out --table"
            };
            return Err(fault!(BadUsage, "step `{}` {fix}", step.name));
        } else if let Some(table) = table
            .filter(|table| !place.position.tables.is_empty() && !place.position.tables.contains_key(*table))
        {
            return Err(fault!(
                NotFound,
                "the step has no table `{table}`; {}",
                suggest(table, place.position.tables.keys())
            ));
        }
        let own = place.position.of_mut(table);
        (own.x, own.overrides) =
            (Some(rowferry_script::x_from_json(&request.x)?), step.action.kind() == StepKind::Load);
        self.settled(&job.name)?;
        self.store.reset(
            &job.name,
            &Reset { set: vec![Place { updated: Timestamp::now(), ..place }], ..Reset::default() },
            None,
        )?;
        tracing::info!(job = job.name, step = request.step, "X was set in job `{}`", job.name);
        self.positions(job)
    }
}

/// A position that fits whatever the step says.
fn unbound(step: &Step, agent: &AgentName, position: Position) -> Place {
    Place {
        step: step.name.clone(),
        agent: agent.clone(),
        fingerprint: Fingerprint::new(),
        position,
        updated: Timestamp::now(),
    }
}

/// At `value`, with the X and the count of changes that it had. A journal takes its tables as it finds them.
fn moved_to(value: &str, before: Position) -> Position {
    let unshaped = |Bookmark { sequence, tables, .. }| Bookmark {
        log: String::new(),
        sequence,
        tables: tables.into_keys().map(|name| (name, None)).collect(),
    };
    let only_x =
        |(name, own): (String, Position)| Some((name, Position { x: Some(own.x?), ..Position::default() }));
    let tables = before.tables.into_iter().filter_map(only_x).collect();
    Position {
        value: Some(value.into()),
        journal: before.journal.map(|bookmark| Box::new(unshaped(*bookmark))),
        x: before.x,
        tables,
        ..Position::default()
    }
}

fn is_meant(request: &v1::ResetJobRequest, step: &str, agent: &AgentName) -> bool {
    (request.step.is_empty() || request.step == step)
        && (request.agent.is_empty() || request.agent == agent.as_str())
}

fn resolve(
    job: &Job,
    placements: &[(&Step, AgentName)],
    mut places: Vec<Place>,
    backlog: Vec<Queued>,
    request: &v1::ResetJobRequest,
) -> Result<Reset> {
    // A load's X belongs to its target's rows.
    places.retain(|place| {
        !job.steps.iter().any(|step| {
            step.name == place.step && step.action.kind() == StepKind::Load && !place.position.has_read()
        })
    });
    let in_job = placements.iter().filter(|(step, _)| cursor(step).is_some());
    let known: Vec<(&String, &AgentName)> = in_job
        .clone()
        .map(|(step, agent)| (&step.name, agent))
        .chain(places.iter().map(|place| (&place.step, &place.agent)))
        .collect();
    let is_meant = |step: &str, agent: &AgentName| is_meant(request, step, agent);
    let meant: Vec<&String> =
        known.iter().filter(|(step, agent)| is_meant(step, agent)).map(|(step, _)| *step).collect();
    if meant.is_empty() {
        return Err(match known.iter().find(|(step, _)| request.step.is_empty() || request.step == **step) {
            Some((step, agent)) => {
                fault!(NotFound, "agent `{}` has no position; `{step}` runs on `{agent}`", request.agent)
            }
            None if known.is_empty() => {
                fault!(
                    NotFound,
                    "job `{}` has no `cursor` or journal, so there is nothing to reset",
                    job.name
                )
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
        let chosen: Vec<_> = in_job.filter(|(step, agent)| is_meant(&step.name, agent)).collect();
        let [(step, agent)] = chosen[..] else {
            return Err(fault!(
                BadUsage,
                "--to sets one position; name a step that has a `cursor`, and with --agent one of several agents"
            ));
        };
        if cursor(step) == Some(&Cursor::Files) {
            return Err(fault!(
                BadUsage,
                "`cursor: files` has no value to go on from; reset it without --to"
            ));
        }
        if step.action.is_journal() && !is_log_position(value) {
            return Err(fault!(
                BadUsage,
                "`{value}` is no place in a log; write it like 0/16B3748 for PostgreSQL, or binlog.000012:345 for MySQL"
            ));
        }
        let before = places
            .iter()
            .find(|place| place.step == step.name && place.agent == *agent)
            .map(|place| place.position.clone());
        reset.set.push(unbound(step, agent, moved_to(value, before.unwrap_or_default())));
    } else if !request.keep_backlog {
        let parts = |queued: &Queued| {
            let is_own = |step: &String, part: &Sealed| {
                part.agent.as_ref().map_or(meant.contains(&step), |agent| is_meant(step, agent))
            };
            let named = |step: &String, part: &Sealed| {
                part.agent.as_ref().map_or(format!("`{step}`"), |agent| format!("`{step}` on `{agent}`"))
            };
            queued
                .tables
                .iter()
                .flat_map(|(step, parts)| {
                    parts.iter().map(move |part| (is_own(step, part), named(step, part)))
                })
                .collect::<Vec<_>>()
        };
        reset.drop =
            backlog.into_iter().filter(|queued| parts(queued).iter().any(|(is_own, _)| *is_own)).collect();
        if let Some((_, other)) = reset.drop.iter().flat_map(parts).find(|(is_own, _)| !is_own) {
            return Err(fault!(
                Refused,
                "the backlog also holds rows of {other}; reset the whole job, or pass --keep-backlog"
            ));
        }
    }
    let is_fed = |step: &Step| {
        step.action.kind() == StepKind::Load
            && step.cursors.iter().any(|cursor| meant.contains(&&job.steps[*cursor].name))
    };
    let loads = placements.iter().filter(|(step, _)| is_fed(step));
    reset.restart =
        loads.map(|(step, agent)| stream(&step.name, step.agent.is_pattern().then_some(agent))).collect();
    reset.forget = places.iter().filter(|place| is_meant(&place.step, &place.agent)).cloned().collect();
    Ok(reset)
}

fn is_log_position(text: &str) -> bool {
    let is_hex = |half| u32::from_str_radix(half, 16).is_ok();
    text.split_once('/').is_some_and(|(high, low)| is_hex(high) && is_hex(low))
        || text
            .rsplit_once(':')
            .is_some_and(|(file, offset)| file.contains('.') && offset.parse::<u64>().is_ok())
}
