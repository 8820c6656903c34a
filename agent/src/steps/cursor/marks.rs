//! The hashes by which a cursor knows the rows that tie with its position, or the files that it has read.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, FixedSizeBinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_types::{
    BATCH_ROWS, Code, OrFault, Position, Result, Rows, batch_of, blocking, fault, fingerprint, show, to_text,
};
use rowferry_worktable::Shelf;

use crate::steps::Step;
use crate::steps::shelves::whole;

/// The name of the table without rows that keeps the columns of the last files. No source's is written so.
const COLUMNS: &str = ".";

/// What a position keeps in the work store.
#[derive(Default)]
pub(in crate::steps) struct Marks {
    /// Sorted, by the name of their table if there are several.
    pub of_tables: BTreeMap<Option<String>, Vec<u128>>,
    pub columns: Option<SchemaRef>,
}

impl Step {
    pub(in crate::steps) async fn marks_at(&self, position: &Position) -> Result<Marks> {
        let (Some(lease), mut all) = (&position.marks, Marks::default()) else { return Ok(Marks::default()) };
        for stored in self.stored("", Shelf::Marks.of(lease)).await? {
            if stored.name.as_deref() == Some(COLUMNS) {
                all.columns = Some(stored.table.schema);
                continue;
            }
            let (mut batches, mut marks) =
                (whole(stored.table).batches, all.of_tables.remove(&stored.name).unwrap_or_default());
            while let Some(batch) = batches.try_next().await? {
                let column = batch.columns().first().and_then(|column| column.as_fixed_size_binary_opt());
                let column = column
                    .ok_or_else(|| fault!(Corrupt, "cannot read the cursor's marks; run `rowferry reset`"))?;
                marks.extend(
                    column.iter().flatten().filter_map(|mark| mark.try_into().ok()).map(u128::from_le_bytes),
                );
            }
            let sorted = blocking(move || {
                marks.sort_unstable();
                Ok(marks)
            });
            all.of_tables.insert(stored.name, sorted.await?);
        }
        Ok(all)
    }

    pub(in crate::steps) async fn keep_marks(&self, all: Marks) -> Result<()> {
        let schema = Arc::new(Schema::new(vec![Field::new("mark", DataType::FixedSizeBinary(16), false)]));
        let table = |(name, marks): (Option<String>, Vec<u128>)| {
            let output = Arc::clone(&schema);
            let batches = stream::iter(marks).chunks(BATCH_ROWS).map(move |marks| {
                let column = FixedSizeBinaryArray::try_from_iter(marks.iter().map(|mark| mark.to_le_bytes()));
                batch_of(
                    &output,
                    vec![Arc::new(column.or_fault(Code::Internal, "list the marks")?)],
                    marks.len(),
                )
            });
            (name, Rows { schema: Arc::clone(&schema), key: Vec::new(), batches: batches.boxed() })
        };
        let columns = all.columns.map(|schema| (Some(COLUMNS.into()), Rows::of(schema, Vec::new())));
        self.shelve(Shelf::Marks, all.of_tables.into_iter().map(table).chain(columns).collect())
            .await
            .map(drop)
    }
}

/// A mark for each row, from the text of these columns.
pub(super) fn of_rows(batch: &RecordBatch, columns: &[String]) -> Result<Vec<u128>> {
    /// No text holds this byte.
    const NULL: &[u8] = &[0xff];
    let spell = |name: &String| {
        let column = batch.column_by_name(name).ok_or_else(|| {
            fault!(
                Refused,
                "column `{name}` is gone, and the cursor knew by it which rows at its position it had read; \
                 give `rowferry reset --to` the value that `rowferry positions` shows"
            )
        })?;
        Ok(to_text(column).unwrap_or_else(|_| (0..column.len()).map(|row| show(column, row)).collect()))
    };
    let texts = columns.iter().map(spell).collect::<Result<Vec<_>>>()?;
    let mark = |row| {
        fingerprint(
            texts.iter().map(|text| if text.is_null(row) { NULL } else { text.value(row).as_bytes() }),
        )
    };
    Ok((0..batch.num_rows()).map(mark).collect())
}
