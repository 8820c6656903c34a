//! The change log that a journal gets in place of the connector's own, if the connection denies or masks columns.
//!
//! A journal's position has the *shape* of each table, and the table is read again if one of the shape's *facts* is no
//! longer true. The treatment of the table's columns is stored there as one more fact. The connector's log knows no such
//! fact, so it reads a table again exactly when it is shown one. That also happens once all rules are removed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rowferry_core::{Meter, Position, Result, TableShape};
use rowferry_job::{TableName, Transfer};

use super::guard::{Guard, altered_meanwhile};
use super::rules::ColumnRules;
use super::source::ProtectedSource;
use crate::change_log::{ChangeBatch, ChangeLog, LogUsage, OnFirstChange, Outlook};
use crate::source::{Reading, Request, Source};
use crate::{Access, CommitPermit, Endpoint, Holds};

/// The name of the fact. It completes the note "the table is read again, since its ... changed".
const MASK_FACT: &str = "mask";

/// A foreign key or a parent table can protect a column without changing its table's shape, so a batch needs a catalog
/// that is no older than this. A busy job has several batches a second, and a catalog can be large.
const CATALOG_LIFETIME: Duration = Duration::from_secs(2);

/// The shape of each table, by the table's name.
type Shapes = BTreeMap<String, TableShape>;

pub(crate) struct ProtectedLog {
    inner: Box<dyn ChangeLog>,
    rules: Arc<ColumnRules>,
    endpoint: Arc<dyn Endpoint>,
    access: Access,
    transfer: Transfer,
    /// What the last reading of the catalog has shown.
    last: Option<Arc<Followed>>,
}

/// The tables that a batch follows, and what the rules mean for them.
struct Followed {
    shapes: Shapes,
    guard: Arc<Guard>,
    /// When the guard got its catalog.
    read_at: Instant,
    /// The value of [`MASK_FACT`] for each table that has a protected column.
    facts: BTreeMap<String, String>,
}

struct ProtectedBatch {
    inner: Arc<dyn ChangeBatch>,
    source: ProtectedSource,
    followed: Arc<Followed>,
}

impl ProtectedLog {
    pub(crate) fn boxed(
        inner: Box<dyn ChangeLog>,
        rules: Arc<ColumnRules>,
        endpoint: Arc<dyn Endpoint>,
        access: Access,
        transfer: Transfer,
    ) -> Box<dyn ChangeLog> {
        Box::new(Self { inner, rules, endpoint, access, transfer, last: None })
    }

    /// Puts the rules around a batch of the connector's.
    async fn protect(&mut self, batch: Box<dyn ChangeBatch>) -> Result<ProtectedBatch> {
        let mut end = Position::default();
        batch.position_mover()(&mut end);
        let shapes = shapes_at(&mut end);
        let followed = match self.last.clone() {
            Some(last) if last.shapes == shapes && last.is_recent() => last,
            _ => Arc::new(Followed::new(shapes, self.open_guard().await?)?),
        };
        self.last = Some(Arc::clone(&followed));
        let inner = Arc::<dyn ChangeBatch>::from(batch);
        let guard = Arc::clone(&followed.guard);
        let source =
            ProtectedSource { inner: Arc::<dyn ChangeBatch>::clone(&inner), guard, of_changes: true };
        Ok(ProtectedBatch { inner, source, followed })
    }

    /// Reads the catalog, and refuses a `where` on a protected column.
    async fn open_guard(&mut self) -> Result<Guard> {
        let guard = Guard::open(&self.rules, self.endpoint.as_ref(), Holds::Tables, &self.access).await?;
        guard.check_filter(&self.transfer)?;
        Ok(guard)
    }
}

impl Followed {
    fn new(shapes: Shapes, guard: Guard) -> Result<Self> {
        let mut facts = BTreeMap::new();
        for (name, shape) in &shapes {
            let table = guard.table_rules(&name.parse()?)?.ok_or_else(altered_meanwhile)?;
            // A denied column that the journal starts to follow changes the fact too. Otherwise just the rows with a
            // value in it would be sent again, which would show which those are.
            let mut treatments = Vec::new();
            for column in shape.columns.keys() {
                if let Some(treatment) = table.treatment(column) {
                    treatments.push(format!("{column}: {}", guard.rules.stamp(treatment)));
                }
            }
            if !treatments.is_empty() {
                facts.insert(name.clone(), treatments.join(", "));
            }
        }
        Ok(Self { shapes, guard: Arc::new(guard), read_at: Instant::now(), facts })
    }

    fn is_recent(&self) -> bool {
        self.read_at.elapsed() < CATALOG_LIFETIME
    }
}

/// Returns a position's shapes without their signs, which can change while a table's columns stay.
fn shapes_at(position: &mut Position) -> Shapes {
    let mut shapes = Shapes::new();
    for (name, shape) in stored_shapes(position) {
        shapes.insert(name.clone(), TableShape { signs: BTreeMap::new(), ..shape.clone() });
    }
    shapes
}

/// Splits a position into the one that the connector's log has given, and each table's [`MASK_FACT`].
fn without_facts(position: &Position) -> (Position, BTreeMap<String, String>) {
    let mut position = position.clone();
    let mut facts = BTreeMap::new();
    for (name, shape) in stored_shapes(&mut position) {
        if let Some(fact) = shape.facts.remove(MASK_FACT) {
            facts.insert(name.clone(), fact);
        }
    }
    (position, facts)
}

fn stored_shapes(position: &mut Position) -> impl Iterator<Item = (&String, &mut TableShape)> {
    let tables = position.journal.iter_mut().flat_map(|state| state.tables.iter_mut());
    tables.filter_map(|(name, shape)| Some((name, shape.as_mut()?)))
}

/// Writes the treatment of each table's columns into a position of the connector's log.
fn add_facts(position: &mut Position, facts: &BTreeMap<String, String>) {
    for (name, shape) in stored_shapes(position) {
        if let Some(fact) = facts.get(name) {
            shape.facts.insert(MASK_FACT.into(), fact.clone());
        }
    }
}

#[async_trait]
impl ChangeLog for ProtectedLog {
    /// Reads the batch as if no mask had changed. Only the batch shows which tables and columns are followed, so if a
    /// mask turns out to have changed, the batch is read a second time.
    async fn next(
        &mut self,
        position: &Position,
        is_continuous: bool,
        meter: &Meter,
    ) -> Result<Box<dyn ChangeBatch>> {
        // A log may evaluate `where` while it gathers the batch, and an error from that would depend on the values.
        if self.transfer.filter.is_some() && !self.last.as_ref().is_some_and(|last| last.is_recent()) {
            self.open_guard().await?;
        }
        let (mut start, stored_facts) = without_facts(position);
        loop {
            let batch = self.inner.next(&start, is_continuous, meter).await?;
            let batch = self.protect(batch).await?;
            let mut has_changed_mask = false;
            for (name, shape) in stored_shapes(&mut start) {
                let is_followed = batch.followed.shapes.contains_key(name);
                let stored = stored_facts.get(name);
                if is_followed
                    && stored != batch.followed.facts.get(name)
                    && !shape.facts.contains_key(MASK_FACT)
                {
                    shape.facts.insert(MASK_FACT.into(), String::new());
                    has_changed_mask = true;
                }
            }
            if !has_changed_mask {
                return Ok(Box::new(batch));
            }
        }
    }

    /// A changed mask is news too, although the log has none. A thorough look reads the catalog again to find one.
    async fn look(
        &mut self,
        position: &Position,
        is_thorough: bool,
        on_first_change: OnFirstChange,
    ) -> Result<Outlook> {
        let (mut start, stored_facts) = without_facts(position);
        let shapes = shapes_at(&mut start);
        if is_thorough || self.last.as_ref().is_none_or(|last| last.shapes != shapes) {
            let guard = self.open_guard().await?;
            // If one of the position's tables has gone, a run has the better message.
            self.last = Followed::new(shapes, guard).ok().map(Arc::new);
        }
        if self.last.as_ref().is_none_or(|last| last.facts != stored_facts) {
            return Ok(Outlook::News);
        }
        let mut outlook = self.inner.look(&start, is_thorough, on_first_change).await?;
        if let Outlook::Nothing { passed: Some(passed) } = &mut outlook {
            add_facts(passed, &stored_facts);
        }
        Ok(outlook)
    }

    async fn keep(&mut self) -> Result<()> {
        self.inner.keep().await
    }

    async fn release(&mut self, durable: &Position) -> Result<()> {
        self.inner.release(durable).await
    }

    async fn start_anew(&mut self, permit: CommitPermit) -> Result<()> {
        self.inner.start_anew(permit).await
    }

    async fn forget(&mut self, permit: CommitPermit) -> Result<()> {
        self.inner.forget(permit).await
    }

    async fn usage(&mut self, position: Option<&str>) -> Result<LogUsage> {
        self.inner.usage(position).await
    }
}

#[async_trait]
impl Source for ProtectedBatch {
    fn tables(&self) -> &[TableName] {
        self.source.tables()
    }

    fn parallel_reads(&self) -> usize {
        self.source.parallel_reads()
    }

    async fn read(&self, request: &Request) -> Result<Reading> {
        self.source.read(request).await
    }
}

impl ChangeBatch for ProtectedBatch {
    fn position_mover(&self) -> Box<dyn FnOnce(&mut Position) + Send> {
        let move_past_batch = self.inner.position_mover();
        let facts = self.followed.facts.clone();
        Box::new(move |position| {
            move_past_batch(position);
            add_facts(position, &facts);
        })
    }

    fn has_snapshot(&self) -> bool {
        self.inner.has_snapshot()
    }

    fn may_move_omitted_values(&self, has_unseen_changes: bool) -> bool {
        self.inner.may_move_omitted_values(has_unseen_changes)
    }
}
