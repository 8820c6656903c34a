//! An attempt's bad rows as a table of their own. Its columns are public.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use futures::TryStreamExt;
use rowferry_job::Action;
use rowferry_proto::v1::Purpose;
use rowferry_types::{Code, OrFault, Reject, Result, Rows, record};
use rowferry_worktable::Shelf;

use super::{Step, whole};

impl Step {
    pub(super) async fn keep_rejects(&self, action: &Action) -> Result<()> {
        let mut rejects = self.rejects.sorted();
        if rejects.is_empty() || self.assignment.purpose() != Purpose::Run {
            return Ok(());
        }
        if matches!(action, Action::Load(_)) {
            self.restore_records(&mut rejects).await?;
        }
        let same = |text: Option<&str>| Arc::new(StringArray::from(vec![text; rejects.len()])) as ArrayRef;
        let each = |text: fn(&Reject) -> Option<&str>| {
            Arc::new(rejects.iter().map(text).collect::<StringArray>()) as ArrayRef
        };
        let batch = RecordBatch::try_from_iter_with_nullable([
            ("step", same(Some(&self.assignment.step)), false),
            ("agent", same(Some(&self.assignment.agent)), false),
            ("table", same(action.table()), true),
            (
                "row",
                Arc::new(rejects.iter().map(|reject| reject.row.cast_signed()).collect::<Int64Array>()),
                false,
            ),
            ("column", each(|reject| reject.column.as_deref()), true),
            ("reason", each(|reject| Some(&reject.reason)), false),
            ("record", each(|reject| Some(&reject.record)), false),
        ])
        .or_fault(Code::Internal, "list the rejected rows")?;
        self.shelve(Shelf::Rejects, Rows::of(batch.schema(), vec![batch]), rejects.len()).await
    }

    /// A load finds bad rows after it has converted them, or in the database. This gives them as they came.
    async fn restore_records(&self, rejects: &mut [Reject]) -> Result<()> {
        let Some(table) = self.inputs().await?.0.pop() else { return Ok(()) };
        let (mut batches, mut open, mut before) = (whole(table)?.batches, rejects.iter_mut().peekable(), 0);
        while open.peek().is_some()
            && let Some(batch) = batches.try_next().await?
        {
            while let Some(reject) = open.next_if(|reject| reject.row <= before + batch.num_rows() as u64) {
                reject.record = record(&batch, usize::try_from(reject.row - before - 1).unwrap_or_default());
            }
            before += batch.num_rows() as u64;
        }
        Ok(())
    }
}
