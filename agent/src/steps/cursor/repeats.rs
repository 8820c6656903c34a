//! Some rows come to a cursor in every run, although nothing has changed: those within a `lookback`, and bad rows that
//! have no place in the cursor's order. These are its *repeats*. A watch, which waits for something new, must not take
//! them for news, or a continuous job would never rest.
//!
//! So the agent remembers hashes of what each continuous cursor has last read. They are kept in memory only, and a
//! restart costs one more run. They count only while the stored position names that run's lease, because the
//! coordinator may have given up the run's rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rowferry_core::{Position, fingerprint, produce};
use rowferry_data::Rows;

use super::tracker::boundary_hashes;
use crate::steps::context::{Attempt, TableWork};
use crate::steps::last_batch;

/// Stands for some rows, in whatever order they came.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct RowSum {
    count: u64,
    hash: u128,
}

/// Sums up the rows of each table while they pass. Clones share the sums.
#[derive(Clone, Default)]
pub(in crate::steps) struct RowSums(Arc<Mutex<BTreeMap<Option<String>, RowSum>>>);

/// What one read of a cursor's source has brought.
#[derive(Default)]
pub(in crate::steps) struct Repeats {
    /// A table without rows has no entry.
    rows: BTreeMap<Option<String>, RowSum>,
    /// For the hash of each bad row, how many such rows there were.
    rejects: HashMap<u128, u64>,
}

/// The repeats of one run, with its lease.
struct Remembered {
    lease: String,
    repeats: Arc<Repeats>,
}

/// The repeats of each step's last run, by the names of its job and of the step.
#[derive(Default)]
pub(crate) struct LastRepeats(Mutex<HashMap<(String, String), Remembered>>);

impl RowSums {
    /// Passes the rows on unchanged, and adds them to the sum of `table`.
    pub(in crate::steps) fn observe(&self, table: Option<String>, rows: Rows) -> Rows {
        let sums = Arc::clone(&self.0);
        let columns: Vec<String> = rows.schema.fields().iter().map(|field| field.name().clone()).collect();
        let mut input = rows.batches;
        let batches = produce(move |producer| {
            let mut sum = RowSum::default();
            while let Some(batch) = producer.pull(&mut input).transpose()? {
                sum.count += batch.num_rows() as u64;
                sum.hash = boundary_hashes(&batch, &columns)?.into_iter().fold(sum.hash, u128::wrapping_add);
                producer.send(batch)?;
            }
            if sum.count > 0 {
                sums.lock().unwrap_or_else(PoisonError::into_inner).insert(table, sum);
            }
            Ok(())
        });
        Rows { batches, ..rows }
    }
}

impl Repeats {
    /// Gathers the sums and the rejects of a read whose rows have ended.
    pub(in crate::steps) fn new(sums: &RowSums, whole: &TableWork) -> Self {
        let mut rejects = HashMap::new();
        for work in whole.with_each_table() {
            for reject in work.rejects.sorted() {
                let texts = work.name.iter().chain([&reject.record]);
                *rejects.entry(fingerprint(texts.map(String::as_bytes))).or_default() += 1;
            }
        }
        Self { rows: sums.0.lock().unwrap_or_else(PoisonError::into_inner).clone(), rejects }
    }

    pub(in crate::steps) fn row_count(&self, table: &Option<String>) -> u64 {
        self.rows.get(table).map_or(0, |sum| sum.count)
    }

    /// Whether a `later` read has brought the same rows, and no other bad row. It may have fewer bad rows, since most
    /// are passed once, and a watch runs no script that could reject any.
    pub(in crate::steps) fn cover(&self, later: &Self) -> bool {
        let is_known = |(hash, count): (&u128, &u64)| self.rejects.get(hash) >= Some(count);
        (later.rows.is_empty() || later.rows == self.rows) && later.rejects.iter().all(is_known)
    }
}

impl LastRepeats {
    fn lock(&self) -> MutexGuard<'_, HashMap<(String, String), Remembered>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the attempt's repeats in place of those of the step's last run, and says whether it had any.
    pub(in crate::steps) fn remember(&self, attempt: &Attempt, repeats: Repeats) -> bool {
        if repeats.rows.is_empty() && repeats.rejects.is_empty() {
            self.lock().remove(&step_of(attempt));
            return false;
        }
        let remembered = Remembered { lease: attempt.lease.to_string(), repeats: Arc::new(repeats) };
        self.lock().insert(step_of(attempt), remembered);
        true
    }

    /// Returns the repeats of the run that has taken `position`. There are none if the agent does not remember it.
    pub(in crate::steps) fn recall(&self, attempt: &Attempt, position: &Position) -> Arc<Repeats> {
        match self.lock().get(&step_of(attempt)) {
            Some(last) if last_batch::remembered_lease(position) == Some(&last.lease) => {
                Arc::clone(&last.repeats)
            }
            _ => Arc::default(),
        }
    }
}

fn step_of(attempt: &Attempt) -> (String, String) {
    (attempt.assignment.job.clone(), attempt.assignment.step.clone())
}
