//! One attempt at a transfer, a map or a load.

mod changes;
mod cursor;
mod gather;
mod journal;
mod load;
mod map;
mod plan;
mod rejects;
mod sample;
mod script;
mod shelves;
mod transfer;

use std::sync::{Arc, Mutex, PoisonError};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use rowferry_job::{Action, TableName};
use rowferry_proto::v1::{self, Purpose};
use rowferry_types::changes::Provenance;
use rowferry_types::{Fault, Lease, Meter, Position, Rejects, Result, Rows, fault, suggest};
use rowferry_worktable::{Contents, Gaps, Manifest, Part, Shelf, WorkTables, encode, is_brisk};
use std::time::Instant;

use crate::Agent;

/// The attempt, or its work on one of several tables.
#[derive(Clone)]
struct Step {
    agent: Arc<Agent>,
    /// As they were when the attempt began.
    connections: Arc<rowferry_job::Connections>,
    assignment: Arc<v1::Assignment>,
    action: Arc<Action>,
    lease: Lease,
    tables: Arc<dyn WorkTables>,
    /// Which of the several it is.
    table: Option<String>,
    meter: Meter,
    rejects: Rejects,
}

/// What an attempt reports beside its counts.
#[derive(Clone, Default)]
pub(crate) struct Findings {
    pub position: Option<Position>,
    pub plans: Vec<v1::StepPlan>,
    pub sample: Option<v1::Sample>,
    pub gauge: Option<v1::LogGauge>,
    pub names: Vec<String>,
}

/// The rows that a transfer or a map gives for one table.
struct Feed {
    rows: Rows,
    /// Those of its inputs.
    gaps: Gaps,
    provenance: Provenance,
    /// For a plan: columns, each with a conversion of it that can fail.
    risks: Vec<(String, String)>,
}

/// Nothing is read until it is polled.
type Feeding = (Step, BoxFuture<'static, Result<Feed>>);

impl Agent {
    pub(crate) async fn run_step(
        self: &Arc<Self>,
        assignment: v1::Assignment,
        meter: Meter,
        leave: BoxFuture<'static, Result<()>>,
    ) -> Result<Findings> {
        let lease: Lease = assignment.lease.parse()?;
        let action = Arc::new(Action::try_from(assignment.action.clone().unwrap_or_default())?);
        if assignment.purpose() == Purpose::Unspecified {
            return Err(fault!(Unsupported, "this agent does not understand the step; upgrade it"));
        }
        let connections = self.connections();
        if assignment.purpose() == Purpose::Browse {
            let connection = connections.get(action.connection().unwrap_or_default())?;
            connection.check_project(&assignment.project)?;
            let mut names = rowferry_connectors::browse(connection, &self.mapper.spill_folder).await?;
            names.truncate(10_000);
            return Ok(Findings { names, ..Findings::default() });
        }
        connections.check(&action, &assignment.project)?;
        let (tables, rejects) =
            (self.link.work_tables(&lease, &meter, assignment.rate), Rejects::up_to(assignment.reject));
        let (agent, assignment) = (Arc::clone(self), Arc::new(assignment));
        let step =
            Step { agent, connections, assignment, action, lease, tables, table: None, meter, rejects };
        let done = match &*step.action {
            Action::Transfer(transfer) if transfer.is_journal() => step.journal(transfer).await,
            Action::Transfer(transfer) => step.transfer(transfer).await,
            Action::Map(map) => step.map(map).await,
            Action::Load(load) => step.load(load, leave).await,
        };
        // They show why a step failed, too. Its own fault comes first.
        if done.is_err() && step.keep_rejects().await.is_ok() {
            step.each_table()
                .for_each(|step| step.meter.update(|counts| counts.rejected = step.rejects.count()));
        }
        done.and_then(plan::within_limit).map_err(|fault| {
            match (step.action.connection(), step.action.table().filter(|name| !name.contains("{table}"))) {
                (Some(connection), Some(table)) => fault.within(format_args!("`{table}` in `{connection}`")),
                (Some(connection), None) => fault.within(format_args!("in `{connection}`")),
                (None, _) => fault,
            }
        })
    }
}

impl Step {
    fn of_table(&self, table: Option<&str>) -> Self {
        let Some(name) = table else { return self.clone() };
        Self {
            table: Some(name.into()),
            meter: self.meter.of_table(name),
            rejects: self.rejects.of_table(name),
            ..self.clone()
        }
    }

    /// The step itself, and its work on each table that may have rejects.
    fn each_table(&self) -> impl Iterator<Item = Self> {
        [self.clone()]
            .into_iter()
            .chain(self.rejects.tables().into_keys().map(|name| self.of_table(Some(&name))))
    }

    fn position(&self) -> Result<Position> {
        self.assignment.position.clone().map_or_else(|| Ok(Position::default()), TryInto::try_into)
    }

    fn blame(&self, fault: Fault) -> Fault {
        self.table.iter().fold(fault, |fault, table| fault.within(format_args!("table `{table}`")))
    }

    /// All of `tables`, or the one that a preview wants.
    fn wanted<T>(&self, mut tables: Vec<T>, name: impl Fn(&T) -> Option<&str>) -> Result<Vec<T>> {
        let Some(only) =
            self.assignment.only.as_deref().filter(|_| tables.iter().any(|table| name(table).is_some()))
        else {
            return Ok(tables);
        };
        let place = if only.is_empty() { 0 } else { find_table(only, tables.iter().filter_map(&name))? };
        if only.is_empty() && tables.len() > 1 {
            self.meter.note(format!(
                "this is `{}`, the first of {} tables; choose another with --table",
                name(&tables[0]).unwrap_or_default(),
                tables.len()
            ));
        }
        Ok(vec![tables.swap_remove(place)])
    }

    /// Does with the rows of a transfer or a map what they were asked for, `at_once` tables at a time.
    async fn deliver(
        &self,
        mut feedings: Vec<Feeding>,
        at_once: usize,
        contents: Contents,
    ) -> Result<Findings> {
        if self.assignment.purpose() == Purpose::Sample
            && let Some((step, feeding)) = feedings.pop()
        {
            let mut rows = step.limited(feeding.await?.rows)?;
            if self.assignment.is_member && !self.assignment.trace {
                self.meter.note(format!("these are the rows of agent `{}`", self.assignment.agent));
                rows = gather::named(rows, self.assignment.agent.clone())?;
            }
            return Ok(Findings { sample: Some(sample::of(rows).await?), ..Findings::default() });
        }
        let steps: Vec<Step> = feedings.iter().map(|(step, _)| step.clone()).collect();
        let described = Arc::new(Mutex::new(vec![None; steps.len()]));
        let segments = |(index, (step, feeding)): (usize, Feeding)| {
            let (described, blamed) = (Arc::clone(&described), step.clone());
            let started = feeding.map(move |feed| {
                let Feed { rows, gaps, provenance, risks } = feed?;
                let (mut rows, mut plan) = (step.limited(rows)?, None);
                if step.assignment.purpose() == Purpose::Plan {
                    rows.schema = plan::with_origins(&rows.schema, &step.assignment.step);
                    plan = Some(step.plan_of_rows(&rows.schema, risks)?);
                }
                let part = Part {
                    gaps,
                    provenance,
                    ..Part::new(step.table.clone(), &rows.schema, rows.key.clone())?
                };
                described.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some((part, plan));
                Ok(encode(rows.metered(&step.meter)))
            });
            started
                .try_flatten_stream()
                .map_ok(move |segment| (index, segment))
                .map_err(move |fault| blamed.blame(fault))
                .boxed()
        };
        let flows: Vec<_> = feedings.into_iter().enumerate().map(segments).collect();
        let (id, merged) =
            (Shelf::Rows.of(&self.lease), futures::stream::iter(flows).flatten_unordered(at_once).boxed());
        let (mut storing, mut stored, mut bytes, started) =
            (self.put(&id, merged), Vec::new(), 0, Instant::now());
        let mut may_announce = self.assignment.purpose() == Purpose::Run
            && self.assignment.reject == 0
            && !self.assignment.is_member
            && matches!(&steps[..], [only] if only.table.is_none());
        while let Some((index, info)) = storing.try_next().await? {
            self.count_stored(&steps[index], info);
            stored.push((index, info));
            bytes += info.decoded_bytes;
            if may_announce && is_brisk(bytes, started.elapsed()) {
                let parts = described
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .iter()
                    .flatten()
                    .map(|(part, _)| part.clone())
                    .collect();
                self.tables.announce(&id, &Manifest { contents, parts }).await?;
                self.agent.attempts.note_announced(&self.lease);
                may_announce = false;
            }
        }
        self.keep_rejects().await?;

        let described = std::mem::take(&mut *described.lock().unwrap_or_else(PoisonError::into_inner));
        let (mut parts, plans): (Vec<Part>, Vec<_>) = described.into_iter().flatten().unzip();
        stored.into_iter().for_each(|(index, info)| parts[index].segments.push(info));
        for (part, step) in parts.iter_mut().zip(&steps) {
            (part.rows, part.gaps.rejected) =
                (step.meter.counts().read, part.gaps.rejected + step.rejects.count());
        }
        self.tables.seal(&id, &Manifest { contents, parts }).await?;
        for step in steps {
            let rejected = step.rejects.count();
            step.meter.update(|counts| {
                (counts.read, counts.rejected) = (counts.read + counts.skipped + rejected, rejected)
            });
        }
        Ok(Findings { plans: plans.into_iter().flatten().collect(), ..Findings::default() })
    }

    /// The link counts for the whole step, so a table takes its share from there.
    fn count_stored(&self, step: &Self, info: rowferry_worktable::SegmentInfo) {
        let mut bytes = 0;
        self.meter.update(|counts| {
            bytes = counts.wire_bytes.min(info.bytes);
            counts.wire_bytes -= bytes;
        });
        step.meter.update(|counts| {
            (counts.written, counts.wire_bytes) = (counts.written + info.rows, counts.wire_bytes + bytes)
        });
    }

    fn limited(&self, rows: Rows) -> Result<Rows> {
        if rows.schema.fields().is_empty() {
            return Err(fault!(
                Unsupported,
                "the table has no columns; select at least one, or leave it out"
            ));
        }
        Ok(match self.assignment.limit {
            Some(limit) => rows.first(limit),
            None => rows,
        })
    }
}

/// The place of the table with this whole name, or else of the only one that has it after its schema.
fn find_table<'a>(wanted: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    let parsed: Vec<TableName> = names.clone().map(str::parse).collect::<Result<_>>()?;
    let alike: Vec<usize> = (0..parsed.len()).filter(|place| parsed[*place].name == wanted).collect();
    match (parsed.iter().position(|name| name.to_string() == wanted), &alike[..]) {
        (Some(place), _) | (None, &[place]) => Ok(place),
        (None, []) => Err(fault!(
            NotFound,
            "there is no table `{wanted}`; {}",
            suggest(wanted, parsed.iter().map(|name| &name.name))
        )),
        (None, [first, ..]) => Err(fault!(
            BadSql,
            "several schemas have a table `{wanted}`; write it like \"{}\"",
            parsed[*first]
        )),
    }
}
