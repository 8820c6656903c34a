//! Watches a transfer's rows on their way out. It checks the cursor's values, drops old rows, and finds the greatest
//! value, which becomes the new position.
//!
//! Rows that have just the position's value are *ties*, and a later run may find more of them. So the position keeps
//! a *boundary hash* of each tie, and a tie whose hash is not among those is new.

use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, Scalar};
use arrow::compute::kernels::cmp::{eq, gt, gt_eq, lt};
use arrow::compute::{SortOptions, filter_record_batch, sort_limit};
use arrow::datatypes::{DataType, Field, Float64Type};
use rowferry_core::terms::TYPES;
use rowferry_core::{Result, fault, fingerprint, produce};
use rowferry_data::{ConversionError, RejectHandler, Rows, convert_column, show, special, to_text};

use super::column::{Bounds, ColumnCursor};
use super::errors::{MOST_TIES, comparison_failed, too_many_ties};
use super::order;

/// What a [`Tracker`] must do besides finding the greatest value. The lists are the old position's boundary hashes,
/// sorted. Without a list, no tie is new.
pub(in crate::steps) enum TrackerTask {
    /// Drop the old rows, and make the boundary hashes for the new position. This is for files.
    FilterAndHash(Option<Vec<u128>>),
    /// Only drop the old rows. This is for a database whose position has no stored state for the gate yet. This run
    /// makes that state.
    Filter(Option<Vec<u128>>),
    /// Let all rows through, because an earlier filter for databases, the gate, has dropped the old ones.
    PassAll,
}

/// What a transfer has seen of its cursor so far.
pub(in crate::steps) struct Tracker {
    cursor: ColumnCursor,
    /// The old position's boundary hashes, sorted.
    known_ties: Option<Vec<KnownTie>>,
    /// With a key, a row that differs from a known one may have replaced it.
    has_key: bool,
    columns: Vec<String>,
    greatest: Option<ArrayRef>,
    /// The boundary hashes of the rows that have the greatest value.
    ties: Vec<u128>,
    has_new_rows: bool,
    hashes_ties: bool,
    passes_all: bool,
}

struct KnownTie {
    hash: u128,
    /// A row of this run has had this hash.
    is_matched: bool,
}

/// Where a cursor has moved to.
pub(in crate::steps) struct NewPosition {
    pub value: Option<String>,
    /// The names of the columns that the boundary hashes were made from.
    pub columns: Vec<String>,
    pub boundary_hashes: Vec<u128>,
}

/// Returns only the new rows, and a tracker that knows the new position once those have ended.
pub(in crate::steps) fn track(
    cursor: ColumnCursor,
    rows: Rows,
    task: TrackerTask,
    reject_handler: RejectHandler,
) -> Result<(Rows, Arc<Mutex<Tracker>>)> {
    let index = cursor.index_in(&rows.schema)?;
    let comparison_type = order::comparison_type(rows.schema.field(index))?;
    // A `lookback` sends the ties again in any case, so it needs no hashes.
    let hashes_ties = matches!(task, TrackerTask::FilterAndHash(_)) && cursor.lookback.is_none();
    let passes_all = matches!(task, TrackerTask::PassAll);
    let known_hashes = match task {
        TrackerTask::FilterAndHash(hashes) | TrackerTask::Filter(hashes) => hashes,
        TrackerTask::PassAll => None,
    };
    let unmatched = |hash| KnownTie { hash, is_matched: false };
    let tracker = Arc::new(Mutex::new(Tracker {
        cursor,
        known_ties: known_hashes.map(|hashes| hashes.into_iter().map(unmatched).collect()),
        has_key: !rows.key.is_empty(),
        columns: rows.schema.fields().iter().map(|field| field.name().clone()).collect(),
        greatest: None,
        ties: Vec::new(),
        has_new_rows: false,
        hashes_ties,
        passes_all,
    }));
    let shared = Arc::clone(&tracker);
    let mut input = rows.batches;
    let batches = produce(move |producer| {
        let mut rows_before = 0;
        while let Some(batch) = producer.pull(&mut input).transpose()? {
            let mut tracker = shared.lock().unwrap_or_else(PoisonError::into_inner);
            if batch.num_rows() > 0 {
                reject_handler.process(&batch, rows_before, &mut |part, rows_before| {
                    let field = part.schema_ref().field(index);
                    let values =
                        tracker.checked_values(part.column(index), field, &comparison_type, rows_before)?;
                    producer.send(tracker.keep_new_rows(part, &values)?)
                })?;
            }
            rows_before += batch.num_rows() as u64;
        }
        Ok(())
    });
    Ok((Rows { batches, ..rows }, tracker))
}

impl Tracker {
    /// Converts the cursor's column to its comparison type, and refuses values that have no place in the order.
    fn checked_values(
        &self,
        column: &ArrayRef,
        field: &Field,
        comparison_type: &DataType,
        rows_before: u64,
    ) -> Result<ArrayRef> {
        let name = &self.cursor.name;
        let refuse = |error: ConversionError, fix| error.at(name, "the cursor", rows_before, fix);
        if let Some(row) = column.logical_nulls().and_then(|nulls| nulls.iter().position(|valid| !valid)) {
            let error =
                ConversionError::new(row, "the value is NULL, so no run can tell whether the row is new");
            return Err(refuse(error, "fill it in, or leave such rows out with `where`"));
        }
        let values = special::check(column)
            .and_then(|()| convert_column(column, field, comparison_type))
            .map_err(|error| refuse(error, "correct the value"))?;
        if let Some(floats) = values.as_primitive_opt::<Float64Type>()
            && let Some(row) = floats.values().iter().position(|value| !value.is_finite())
        {
            return Err(refuse(
                ConversionError::new(row, "the value is NaN or infinite"),
                "correct the value",
            ));
        }
        if let Some(texts) = values.as_string_opt::<i32>() {
            let earlier =
                self.cursor.position.value.clone().or_else(|| order::format(self.greatest.as_ref()?));
            let length = earlier.map_or(texts.value(0).len(), |earlier| earlier.len());
            if texts.iter().flatten().any(|text| text.len() != length) {
                return Err(fault!(
                    Refused,
                    "cursor `{name}` is text of differing lengths, in which 10 comes before 9"
                )
                .with_hint(format!("give it its real type with {TYPES}")));
            }
        }
        Ok(values)
    }

    /// Notes the batch's greatest value, and returns the rows to send. `values` is the cursor's column, converted.
    fn keep_new_rows(&mut self, batch: &RecordBatch, values: &ArrayRef) -> Result<RecordBatch> {
        self.note_greatest(batch, values)?;
        let keep = match self.cursor.bounds(values.data_type())? {
            None => BooleanArray::from(vec![true; values.len()]),
            Some(_) if self.passes_all => BooleanArray::from(vec![true; values.len()]),
            Some(Bounds { least_new, .. }) if self.cursor.lookback.is_some() => {
                gt_eq(values, &Scalar::new(least_new)).map_err(comparison_failed)?
            }
            Some(Bounds { position, .. }) => self.find_new_rows(batch, values, &position)?,
        };
        self.has_new_rows |= keep.true_count() > 0;
        filter_record_batch(batch, &keep).map_err(comparison_failed)
    }

    /// Says for each row whether it lies beyond `position`, or is a tie that no earlier run has read.
    fn find_new_rows(
        &mut self,
        batch: &RecordBatch,
        values: &ArrayRef,
        position: &ArrayRef,
    ) -> Result<BooleanArray> {
        let position = Scalar::new(position);
        let mut is_new: Vec<bool> =
            gt(values, &position).map_err(comparison_failed)?.values().iter().collect();
        let is_tie = eq(values, &position).map_err(comparison_failed)?;
        if let Some(known_ties) = &mut self.known_ties
            && is_tie.true_count() > 0
        {
            let ties = filter_record_batch(batch, &is_tie).map_err(comparison_failed)?;
            let hashes = boundary_hashes(&ties, &self.cursor.position.columns)?;
            for (row, hash) in is_tie.values().set_indices().zip(hashes) {
                is_new[row] = !match_known_tie(known_ties, hash);
            }
        }
        Ok(is_new.into())
    }

    /// Updates the greatest value so far, and the boundary hashes of the rows that have it.
    fn note_greatest(&mut self, batch: &RecordBatch, values: &ArrayRef) -> Result<()> {
        let top =
            sort_limit(values, Some(SortOptions::default().desc()), Some(1)).map_err(comparison_failed)?;
        // A `lookback` that does not suit the column should fail the first run, and not only the second.
        self.cursor.subtract_lookback(&top)?;
        match &self.greatest {
            Some(greatest) if lt(&top, greatest).map_err(comparison_failed)?.value(0) => return Ok(()),
            Some(greatest) if greatest == &top => {}
            _ => self.ties.clear(),
        }
        // Too many ties are not a fault yet, since a greater value may still come.
        if self.hashes_ties && self.ties.len() <= MOST_TIES {
            let is_top = eq(values, &Scalar::new(&top)).map_err(comparison_failed)?;
            let ties = filter_record_batch(batch, &is_top).map_err(comparison_failed)?;
            self.ties.extend(boundary_hashes(&ties, &self.columns)?);
        }
        self.greatest = Some(top);
        Ok(())
    }

    /// Call this once, after the last row. It returns `None` if the position stays as it is.
    pub(in crate::steps) fn new_position(&mut self) -> Result<Option<NewPosition>> {
        if !self.has_new_rows {
            return Ok(None);
        }
        let Some(greatest) = self.greatest.take() else { return Ok(None) };
        if self.ties.len() > MOST_TIES {
            return Err(too_many_ties(&self.cursor.name));
        }
        let mut boundary_hashes = std::mem::take(&mut self.ties);
        if let Some(Bounds { position, .. }) = self.cursor.bounds(greatest.data_type())? {
            if lt(&greatest, &position).map_err(comparison_failed)?.value(0) {
                return Ok(None);
            }
            // A row that was not there this time is still not new if it comes back.
            if *position == *greatest && !self.has_key && self.hashes_ties {
                let absent = self.known_ties.iter().flatten().filter(|tie| !tie.is_matched);
                boundary_hashes.extend(absent.map(|tie| tie.hash));
            }
        }
        Ok(Some(NewPosition {
            value: order::format(&greatest),
            columns: self.columns.clone(),
            boundary_hashes,
        }))
    }
}

/// Uses up one known tie with this hash, and says whether there was one. Each stands for one row, so that a second
/// row just like it is new.
fn match_known_tie(known_ties: &mut [KnownTie], hash: u128) -> bool {
    let first_unmatched =
        known_ties.partition_point(|tie| tie.hash < hash || tie.hash == hash && tie.is_matched);
    match known_ties.get_mut(first_unmatched) {
        Some(tie) if tie.hash == hash => {
            tie.is_matched = true;
            true
        }
        _ => false,
    }
}

/// Hashes each row from the text of these columns. The hashes are stored, so they must never change.
pub(super) fn boundary_hashes(batch: &RecordBatch, columns: &[String]) -> Result<Vec<u128>> {
    /// No text holds this byte.
    const NULL: &[u8] = &[0xff];
    let mut texts = Vec::new();
    for name in columns {
        let Some(column) = batch.column_by_name(name) else {
            return Err(fault!(
                Refused,
                "column `{name}` is gone, and the cursor knew by it which rows at its position it had read"
            )
            .with_hint("give `rowferry reset --to` the value that `rowferry positions` shows"));
        };
        texts.push(
            to_text(column).unwrap_or_else(|_| (0..column.len()).map(|row| show(column, row)).collect()),
        );
    }
    let hash_row = |row| {
        fingerprint(
            texts.iter().map(|text| if text.is_null(row) { NULL } else { text.value(row).as_bytes() }),
        )
    };
    Ok((0..batch.num_rows()).map(hash_row).collect())
}
