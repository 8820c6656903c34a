//! Decides to which slice each row belongs, by the text of its value in the column that `route` names.
//!
//! A journal's changes need more care. An update is two rows, its before image and its after image. If they belong to
//! different slices, the first becomes a delete and the second an insert. A truncate belongs to every slice.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::{BTreeSet, HashMap};

use arrow::array::{Array, BooleanArray, RecordBatch, StringArray};
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::Schema;
use futures::StreamExt;
use rowferry_core::{Code, OrFault, Result, counted, fault, find_column};
use rowferry_data::{Rows, Tags, changes, mixed, to_text};
use rowferry_job::Routing;

/// A note names at most this many of the values that no agent has, each with at most this many characters.
const MOST_VALUES_NAMED: usize = 5;
const LONGEST_VALUE_NAMED: usize = 64;

/// The column that says whose a row is.
pub(super) struct RouteColumn {
    name: String,
    index: usize,
    /// Trailing spaces are no part of a value, as in `char(n)`.
    is_padded: bool,
    /// The column comes from SQLite, and its texts are encoded with their storage classes.
    is_mixed: bool,
}

impl RouteColumn {
    pub(super) fn find(schema: &Schema, name: &str) -> Result<Self> {
        let index = find_column(name, schema.fields().iter().map(|field| field.name().as_str()))
            .map_err(|fault| fault.within("`route`"))?;
        let field = schema.field(index);
        Ok(Self {
            name: name.into(),
            index,
            is_padded: field.facts().is_fixed_width,
            is_mixed: field.is_mixed(),
        })
    }

    /// Returns the column's values in the form in which they are compared with the agents'.
    pub(super) fn values(&self, batch: &RecordBatch) -> Result<StringArray> {
        let texts = to_text(batch.column(self.index)).map_err(|_| {
            fault!(BadValue, "a value of column `{}` has no text to compare with an agent's", self.name)
                .with_hint("route by a column of texts or integers")
        })?;
        if !self.is_padded && !self.is_mixed {
            return Ok(texts);
        }
        Ok(texts.iter().map(|text| text.map(|text| self.plain_text(text))).collect())
    }

    fn plain_text<'a>(&self, text: &'a str) -> &'a str {
        if self.is_padded {
            return text.trim_end_matches(' ');
        }
        if let mixed::Value::Text(decoded) = mixed::Value::read(text) { decoded } else { text }
    }
}

/// Divides the rows of one table, and counts those that belong to nobody.
pub(super) struct Router {
    column: RouteColumn,
    slice_by_value: HashMap<String, usize>,
    of_changes: bool,
    null_rows: u64,
    unmatched_rows: u64,
    /// These are the first few values of the unmatched rows.
    unmatched_values: BTreeSet<String>,
}

impl Router {
    /// Makes a router with a slice for each of `values`. `of_changes` says that the rows are a journal's changes.
    pub(super) fn new(schema: &Schema, column: &str, values: &[&String], of_changes: bool) -> Result<Self> {
        let column = RouteColumn::find(schema, column)?;
        if of_changes {
            changes::require_before_images([&schema.fields()[column.index]], "`route`")?;
        }
        Ok(Self {
            column,
            slice_by_value: values.iter().map(ToString::to_string).zip(0..).collect(),
            of_changes,
            null_rows: 0,
            unmatched_rows: 0,
            unmatched_values: BTreeSet::new(),
        })
    }

    pub(super) fn slice_count(&self) -> usize {
        self.slice_by_value.len()
    }

    /// Returns the rows of each slice that has any, in their order. No batch may end between the rows of an update.
    pub(super) fn divide(&mut self, batches: &[RecordBatch]) -> Result<Vec<Option<RecordBatch>>> {
        let mut rewritten = Vec::new();
        // Each row is given by the index of its batch, and its index in that.
        let mut rows_by_slice = vec![Vec::new(); self.slice_count()];
        for (index, batch) in batches.iter().enumerate() {
            let values = self.column.values(batch)?;
            let slices: Vec<Option<usize>> =
                values.iter().map(|value| self.slice_by_value.get(value?).copied()).collect();
            let operations = if self.of_changes { Some(changes::texts(batch, changes::OP)?) } else { None };
            for (row, value) in values.iter().enumerate() {
                if operations.is_some_and(|operations| operations.value(row) == changes::TRUNCATE) {
                    for rows in &mut rows_by_slice {
                        rows.push((index, row));
                    }
                } else if let Some(slice) = slices[row] {
                    rows_by_slice[slice].push((index, row));
                } else {
                    self.count_unrouted(value);
                }
            }
            rewritten.push(if self.of_changes { split_moves(batch, &slices)? } else { batch.clone() });
        }

        let batches: Vec<&RecordBatch> = rewritten.iter().collect();
        let mut pieces = Vec::new();
        for rows in rows_by_slice {
            pieces.push(if rows.is_empty() {
                None
            } else {
                Some(interleave_record_batch(&batches, &rows).or_fault(Code::Internal, "route rows")?)
            });
        }
        Ok(pieces)
    }

    fn count_unrouted(&mut self, value: Option<&str>) {
        let Some(value) = value else {
            self.null_rows += 1;
            return;
        };
        self.unmatched_rows += 1;
        if self.unmatched_values.len() < MOST_VALUES_NAMED {
            self.unmatched_values.insert(value.chars().take(LONGEST_VALUE_NAMED).collect());
        }
    }

    pub(super) fn unrouted_rows(&self) -> u64 {
        self.null_rows + self.unmatched_rows
    }

    /// Describes the rows that belong to nobody, for the receipt.
    pub(super) fn notes(&self) -> Vec<String> {
        let column = &self.column.name;
        let mut notes = Vec::new();
        if self.null_rows > 0 {
            notes.push(format!("no agent gets {} whose `{column}` is NULL", counted(self.null_rows, "row")));
        }
        if self.unmatched_rows > 0 {
            let values: Vec<_> =
                self.unmatched_values.iter().map(|value| format!("`{}`", value.escape_debug())).collect();
            notes.push(format!(
                "no agent gets {} whose `{column}` matches none of them, such as {}",
                counted(self.unmatched_rows, "row"),
                values.join(", ")
            ));
        }
        notes
    }
}

/// Turns each update that moves a row to another slice into a delete and an insert. `slices` has the slice of each row.
fn split_moves(batch: &RecordBatch, slices: &[Option<usize>]) -> Result<RecordBatch> {
    let mut operations: Vec<&str> = changes::texts(batch, changes::OP)?.iter().flatten().collect();
    let omitted = changes::texts(batch, changes::OMITTED)?;
    for (row, is_after_image) in changes::paired_after_images(batch)?.into_iter().enumerate() {
        if !is_after_image || slices[row - 1] == slices[row] {
            continue;
        }
        // The new agent's target has no earlier version of the row from which to take the value.
        if slices[row].is_some() && omitted.is_valid(row) {
            return Err(fault!(
                Refused,
                "a row moves to another agent, and the log leaves out its large, unchanged values in {}",
                omitted.value(row)
            )
            .with_hint("give the source's table REPLICA IDENTITY FULL, and then reset it")
            .needing_reset(None));
        }
        operations[row - 1] = changes::DELETE;
        operations[row] = changes::PUT;
    }
    changes::with_text_column(batch, changes::OP, operations.into())
}

/// Keeps the rows that go to any of the routing's agents. `verify` uses this to learn what one agent should have.
pub(in crate::steps) fn keep_routed_rows(rows: Rows, routing: &Routing) -> Result<Rows> {
    let column = RouteColumn::find(&rows.schema, &routing.column)?;
    let wanted: BTreeSet<String> = routing.values.values().cloned().collect();
    let keep = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let values = column.values(&batch)?;
        let is_kept: BooleanArray = values.iter().map(|value| Some(wanted.contains(value?))).collect();
        filter_record_batch(&batch, &is_kept).or_fault(Code::Internal, "select rows")
    };
    Ok(Rows { batches: rows.batches.map(keep).boxed(), ..rows })
}
