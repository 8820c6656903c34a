//! Rejects are bad rows that a step keeps aside, up to the job's limit, instead of failing.
//!
//! Rows pass through the stages of a step, such as reading, mapping and loading, and each stage may drop some. A later
//! stage no longer sees those, and so numbers the rows differently. But a user needs a reject's number among the rows
//! that the step read. So [`Rejects`] remembers where each stage dropped rows, and a stage reports its bad rows through
//! a [`RejectHandler`], which translates their numbers. All row numbers here count from 1.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::RecordBatch;
use rowferry_core::{Code, Fault, Result, fault};

use crate::conversion::show;

/// Rejected rows wait in memory until their step ends, so their size is limited.
const MAX_BYTES: u64 = 256 << 20;

/// This stands in a reject or a trace for a value that must not leave its host.
pub const WITHHELD: &str = "(withheld)";

/// Turns the record of a bad row into the one that may be kept.
type RewriteRecord = dyn Fn(&str) -> String + Send + Sync;

/// One bad row, and why it is bad.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reject {
    /// The row's number among the rows that the step read.
    pub row: u64,
    /// The column with the bad value, if one value is to blame.
    pub column: Option<String>,
    pub reason: String,
    /// The row as a JSON object, with each value as text or null.
    pub record: String,
    /// A file's line could not be split into the right fields, so a value may stand under another's name.
    pub is_misshapen: bool,
}

/// The rejects of one attempt at a step, or of one of the step's tables. Clones share them.
///
/// The default keeps none, so that the first bad row fails the step.
#[derive(Clone, Default)]
pub struct Rejects {
    /// This is `None` if no rejects are kept.
    store: Option<Arc<Mutex<RejectStore>>>,
    /// The stage that [`Self::reserve`] has set aside, which [`Self::handler`] then gives out.
    reserved_stage: Option<usize>,
    /// [`Self::rewriting_records`] sets this, for one clone and the handlers that it gives out.
    rewrite_record: Option<Arc<RewriteRecord>>,
}

#[derive(Default)]
struct RejectStore {
    /// The most rows that the whole step may reject.
    limit: u64,
    rejects: Vec<Reject>,
    totals: Arc<StepTotals>,
    /// For a step with several tables, the rejects of each by its name.
    tables: BTreeMap<String, Rejects>,
    /// For a table that is read in several groups, the rejects of each, after the number of rows before that group.
    groups: Vec<(u64, Rejects)>,
    /// The stages, in the order in which rows pass them.
    stages: Vec<DroppedRows>,
}

/// What the whole step has rejected, over all its tables.
#[derive(Default)]
struct StepTotals {
    rows: AtomicU64,
    bytes: AtomicU64,
}

/// Where one stage has dropped rows.
#[derive(Default)]
struct DroppedRows {
    /// For each dropped row, this has the number of rows that the stage had let through before it.
    passed_before: Vec<u64>,
}

impl DroppedRows {
    /// Notes that the stage drops this row of its input. Rows must come in order.
    fn add(&mut self, input_row: u64) {
        let dropped_before = self.passed_before.len() as u64;
        self.passed_before.push((input_row - 1).saturating_sub(dropped_before));
    }

    /// Translates a row's number in the stage's output into its number in the stage's input.
    fn input_row(&self, output_row: u64) -> u64 {
        let dropped_before = self.passed_before.partition_point(|passed| *passed < output_row);
        output_row + dropped_before as u64
    }
}

impl Rejects {
    /// Keeps up to `limit` bad rows. With a limit of 0, none is kept.
    pub fn up_to(limit: u64) -> Self {
        if limit == 0 { Self::default() } else { Self::with_store(limit, Arc::default()) }
    }

    fn with_store(limit: u64, totals: Arc<StepTotals>) -> Self {
        let store = RejectStore { limit, totals, ..RejectStore::default() };
        Self { store: Some(Arc::new(Mutex::new(store))), ..Self::default() }
    }

    /// Returns `None` if no rejects are kept.
    fn lock_store(&self) -> Option<MutexGuard<'_, RejectStore>> {
        Some(self.store.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns the rejects of one of a step's several tables. The tables number their rows separately, and share the
    /// limit.
    #[must_use]
    pub fn of_table(&self, name: &str) -> Self {
        let Some(mut store) = self.lock_store() else { return Self::default() };
        let empty = Self::with_store(store.limit, Arc::clone(&store.totals));
        store.tables.entry(name.into()).or_insert(empty).clone()
    }

    /// Returns the rejects of the group of this table that follows its first `rows_before` rows. A group has stages of
    /// its own, and its rejects count as the table's too.
    #[must_use]
    pub fn of_group(&self, rows_before: u64) -> Self {
        let Some(mut store) = self.lock_store() else { return Self::default() };
        let group = Self::with_store(store.limit, Arc::clone(&store.totals));
        store.groups.push((rows_before, group.clone()));
        group
    }

    /// Returns the same rejects, for stages whose records must pass through `rewrite` before they are kept.
    #[must_use]
    pub fn rewriting_records(&self, rewrite: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { rewrite_record: Some(Arc::new(rewrite)), ..self.clone() }
    }

    /// Returns the rejects of each table for which [`Self::of_table`] was called.
    pub fn tables(&self) -> BTreeMap<String, Self> {
        self.lock_store().map(|store| store.tables.clone()).unwrap_or_default()
    }

    /// Whether bad rows are kept aside at all.
    pub fn are_kept(&self) -> bool {
        self.store.is_some()
    }

    /// Counts the rejects so far, without those of its tables.
    pub fn count(&self) -> u64 {
        let Some(store) = self.lock_store() else { return 0 };
        store.rejects.len() as u64 + store.groups.iter().map(|(_, group)| group.count()).sum::<u64>()
    }

    /// Says how many more bad rows the step may keep.
    pub fn room(&self) -> u64 {
        let Some(store) = self.lock_store() else { return 0 };
        store.limit.saturating_sub(store.totals.rows.load(Ordering::Relaxed))
    }

    /// Returns the rejects in the order of their rows.
    pub fn sorted(&self) -> Vec<Reject> {
        let Some(store) = self.lock_store() else { return Vec::new() };
        let mut rejects = store.rejects.clone();
        for (rows_before, group) in &store.groups {
            rejects.extend(
                group.sorted().into_iter().map(|reject| Reject { row: rows_before + reject.row, ..reject }),
            );
        }
        rejects.sort_by_key(|reject| reject.row);
        rejects
    }

    /// Returns the handler for the next stage. Stages must take theirs in the order in which rows pass them.
    pub fn handler(&self) -> RejectHandler {
        RejectHandler { rejects: self.clone(), stage: self.take_stage(), ..RejectHandler::default() }
    }

    /// Sets the next stage aside for code that starts only after later stages have taken their handlers. That code
    /// calls [`Self::handler`] on the result.
    #[must_use]
    pub fn reserve(&self) -> Self {
        Self { reserved_stage: Some(self.take_stage()), ..self.clone() }
    }

    /// Returns the index of the reserved stage, or else of a new one.
    fn take_stage(&self) -> usize {
        if let Some(stage) = self.reserved_stage {
            return stage;
        }
        let Some(mut store) = self.lock_store() else { return 0 };
        store.stages.push(DroppedRows::default());
        store.stages.len() - 1
    }
}

/// Takes the bad rows of one stage. Its methods take row numbers as the stage counts them, and rows must come in order.
///
/// The default takes none, and gives every fault back.
#[derive(Clone, Default)]
pub struct RejectHandler {
    rejects: Rejects,
    /// The index of this stage among those of the step.
    stage: usize,
    /// The rows so far, good and bad, of a file reader that leaves the counting to the handler.
    counted_rows: Arc<AtomicU64>,
    /// An earlier run has read the rows up to this number, and has rejected the bad ones among them.
    ignores_up_to: u64,
    /// How many bad rows were ignored for that reason.
    ignored_rows: Arc<AtomicU64>,
}

/// The form that a bad row had when it was refused.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RowForm {
    Columns,
    FileLine,
}

impl RejectHandler {
    /// Whether rejects are kept, and this is the fault of a bad row and not of the whole step.
    pub fn takes(&self, fault: &Fault) -> bool {
        self.rejects.are_kept() && (fault.blames_a_row() || fault.code == Code::BadValue)
    }

    /// Keeps a bad row aside. This fails with the same fault if the handler does not take it, and with another if there
    /// are too many rejects. `record` formats the row, and is called only if the row is kept.
    pub fn reject(&self, row: u64, fault: Fault, record: impl FnOnce() -> String) -> Result<()> {
        self.keep(row, fault, RowForm::Columns, record)
    }

    /// Stores a bad row under its number among the rows that the step read, and enforces the limits on rows and bytes.
    fn keep(&self, row: u64, fault: Fault, form: RowForm, record: impl FnOnce() -> String) -> Result<()> {
        if !self.takes(&fault) {
            return Err(fault);
        }
        let Some(mut store) = self.rejects.lock_store() else { return Err(fault) };
        let mut row_in_step = row;
        for earlier_stage in store.stages[..self.stage].iter().rev() {
            row_in_step = earlier_stage.input_row(row_in_step);
        }
        let (column, reason) = match fault.bad_row {
            Some(bad_row) => (bad_row.column, bad_row.cause),
            None => (None, fault.problem()),
        };

        let limit = store.limit;
        if store.totals.rows.fetch_add(1, Ordering::Relaxed) >= limit {
            let column = column.map(|name| format!("column `{name}`, ")).unwrap_or_default();
            return Err(fault!(
                LimitExceeded,
                "more bad rows than {limit}, the next at {column}row {row_in_step}: {reason}"
            )
            .with_hint("see `rowferry runs rejects`, then correct them or raise `reject`"));
        }
        let record = match &self.rejects.rewrite_record {
            Some(rewrite) => rewrite(&record()),
            None => record(),
        };
        let bytes = (record.len() + reason.len()) as u64;
        if store.totals.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_BYTES {
            return Err(fault!(LimitExceeded, "the bad rows take more than 256 MiB")
                .with_hint("correct them at the source"));
        }

        store.stages[self.stage].add(row);
        // If no single value of a line is to blame, the line was not split into the right fields.
        let is_misshapen = form == RowForm::FileLine && column.is_none();
        store.rejects.push(Reject { row: row_in_step, column, reason, record, is_misshapen });
        Ok(())
    }

    /// Notes that the stage leaves out a row that is not bad, so that later stages' rejects still get the right number.
    pub fn skip(&self, row: u64) {
        if let Some(mut store) = self.rejects.lock_store() {
            store.stages[self.stage].add(row);
        }
    }

    /// Counts good rows that a file reader has sent on, so that [`Self::reject_line`] can number the bad ones.
    pub fn pass(&self, rows: u64) {
        self.counted_rows.fetch_add(rows, Ordering::Relaxed);
    }

    /// Does what [`Self::reject`] does, for a line of a file. The line follows all rows counted so far, and `pending`
    /// more good ones, which the reader has not yet given to [`Self::pass`].
    pub fn reject_line(&self, pending: u64, fault: Fault, record: impl FnOnce() -> String) -> Result<()> {
        let row = self.counted_rows.fetch_add(1, Ordering::Relaxed) + pending + 1;
        if row <= self.ignores_up_to && self.takes(&fault) {
            self.ignored_rows.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        self.keep(row, fault, RowForm::FileLine, record)
    }

    /// Returns the handler for a file whose first `rows` rows, good and bad, an earlier run has read. The bad ones
    /// among them are not rejected a second time.
    #[must_use]
    pub fn ignoring(&self, rows: u64) -> Self {
        let ignores_up_to = self.counted_rows.load(Ordering::Relaxed) + rows;
        Self { ignores_up_to, ignored_rows: Arc::default(), ..self.clone() }
    }

    /// Counts the bad rows that a handler from [`Self::ignoring`] has skipped.
    pub fn ignored(&self) -> u64 {
        self.ignored_rows.load(Ordering::Relaxed)
    }

    /// Runs `work` on a batch. If a bad row makes it fail, the batch is halved again and again, until each bad row is
    /// rejected by itself and `work` has taken all other rows, in their order.
    ///
    /// `work` also gets the number of rows before its part, and must leave no trace when it fails.
    pub fn process(
        &self,
        batch: &RecordBatch,
        rows_before: u64,
        work: &mut dyn FnMut(&RecordBatch, u64) -> Result<()>,
    ) -> Result<()> {
        let rows = batch.num_rows();
        match work(batch, rows_before) {
            Err(fault) if rows == 1 => self.reject(rows_before + 1, fault, || record(batch, 0)),
            Err(fault) if rows > 1 && self.takes(&fault) => {
                let half = rows / 2;
                self.process(&batch.slice(0, half), rows_before, work)?;
                self.process(&batch.slice(half, rows - half), rows_before + half as u64, work)
            }
            outcome => outcome,
        }
    }
}

/// Formats the row at `index` of a batch as the `record` of a [`Reject`].
pub fn record(batch: &RecordBatch, index: usize) -> String {
    let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
    let values = batch.columns().iter().map(|column| show(column, index));
    record_of(names.zip(values))
}

/// Formats each column's name and value as the `record` of a [`Reject`]. The object is joined by hand, so that the
/// columns keep their order.
pub fn record_of<'a>(cells: impl Iterator<Item = (&'a str, Option<String>)>) -> String {
    let mut members = Vec::new();
    for (name, value) in cells {
        members.push(format!("{}:{}", serde_json::Value::from(name), serde_json::Value::from(value)));
    }
    format!("{{{}}}", members.join(","))
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, AsArray, Int64Array};
    use arrow::datatypes::Int64Type;

    use super::*;

    /// Lets through the numbers that `divisor` does not divide.
    fn without_multiples(
        reject_handler: &RejectHandler,
        numbers: Vec<i64>,
        divisor: i64,
    ) -> Result<Vec<i64>> {
        let batch =
            RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from(numbers)) as ArrayRef)]).unwrap();
        let mut passed = Vec::new();
        reject_handler.process(&batch, 0, &mut |part, _| {
            let values = part.column(0).as_primitive::<Int64Type>().values();
            if values.iter().any(|value| value % divisor == 0) {
                return Err(fault!(BadValue, "a multiple").with_hint("fix it"));
            }
            passed.extend(values);
            Ok(())
        })?;
        Ok(passed)
    }

    #[test]
    fn rows_keep_their_numbers_through_stages_that_drop_some() {
        let rejects = Rejects::up_to(22);
        let mut numbers: Vec<i64> = (1..=30).collect();
        for divisor in [3, 2, 5] {
            numbers = without_multiples(&rejects.handler(), numbers, divisor).unwrap();
        }
        assert_eq!(numbers, [1, 7, 11, 13, 17, 19, 23, 29]);
        assert_eq!(rejects.count(), 22);
        for reject in rejects.sorted() {
            assert_eq!(
                (reject.record, &*reject.reason),
                (format!(r#"{{"n":"{}"}}"#, reject.row), "a multiple")
            );
        }
        let past = without_multiples(&rejects.handler(), numbers, 7).unwrap_err();
        assert!(past.to_string().contains("more bad rows than 22, the next at row 7"), "{past}");
    }
}
