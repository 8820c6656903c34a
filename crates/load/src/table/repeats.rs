//! Whether two staged rows may have one key. Hashing the keys as they pass costs a tenth of asking the database.

use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use rowferry_types::Rows;

const MOST_ROWS: usize = 2 << 20;

/// The hashes so far; `None` if only the database can tell.
pub(super) struct Repeats(Arc<Mutex<Option<Vec<u64>>>>);

impl Repeats {
    /// `key` has places in `rows`, which are in the target's types.
    pub(super) fn watch(rows: Rows, key: Vec<usize>) -> (Self, Rows) {
        // The database may take texts or floats for equal whose bytes differ.
        let is_exact = |place: &usize| {
            let kind = rows.schema.field(*place).data_type();
            kind.is_primitive() && !kind.is_floating()
        };
        let hashes = Arc::new(Mutex::new(key.iter().all(is_exact).then(Vec::new)));
        let shared = Arc::clone(&hashes);
        let batches = rows.batches.inspect_ok(move |batch| {
            let mut hashes = shared.lock().unwrap_or_else(PoisonError::into_inner);
            hashes.take_if(|known| known.len() + batch.num_rows() > MOST_ROWS);
            hashes.iter_mut().for_each(|known| known.extend(hashed(batch, &key)));
        });
        (Self(hashes), Rows { batches: batches.boxed(), ..rows })
    }

    /// For when all the rows have passed.
    pub(super) fn are_possible(self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().is_none_or(|mut hashes| {
            hashes.sort_unstable();
            hashes.windows(2).any(|pair| pair[0] == pair[1])
        })
    }
}

fn hashed(batch: &RecordBatch, key: &[usize]) -> impl Iterator<Item = u64> {
    let columns: Vec<_> = key.iter().map(|place| batch.column(*place).to_data()).collect();
    (0..batch.num_rows()).map(move |row| {
        let mut hasher = DefaultHasher::new();
        for column in &columns {
            let width = column.data_type().primitive_width().unwrap_or_default();
            hasher.write(&column.buffers()[0][(column.offset() + row) * width..][..width]);
        }
        hasher.finish()
    })
}
