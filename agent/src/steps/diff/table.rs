//! The diff of one table in one run: it reads and sorts all rows, compares them with the kept copy, and writes the next
//! copy once the changes have been passed on. The *kept copy* has the rows that were last sent.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use rowferry_core::{Producer, Result, ResultStream, counted, fault};
use rowferry_data::Reject;

use super::compare::{Changes, Kind, Spared};
use super::copy::{CopyName, CopyReader, CopyWriter, Salt, Shape};
use super::encoding::RowEncoding;
use super::rejected::{KeyColumn, LoneUpdates, rejected_changes, spared_by};
use super::sort::{CheckCancelled, SORT_MEMORY, Sorter};
use super::source::{Baseline, Digest};
use crate::steps::context::TableWork;

/// What a table's comparison starts from.
pub(super) struct TableDiff {
    pub work: TableWork,
    pub shape: Shape,
    pub key: Vec<KeyColumn>,
    pub encoding: Arc<RowEncoding>,
    pub baseline: Baseline,
    pub salt: Salt,
    /// Some files were too young to be read.
    pub has_withheld_files: bool,
    /// Rows have been sent before, and the job does not permit that all of them are deleted.
    pub must_have_rows: bool,
    /// The folder for temporary files.
    pub scratch: PathBuf,
    pub lone_updates: LoneUpdates,
}

/// What a table's comparison has found.
pub(super) struct Comparison {
    pub changes: Changes,
    pub digest: String,
    /// The rows that were rejected while they were read.
    pub rejects: Vec<Reject>,
}

impl TableDiff {
    /// Reads all `batches`, and finds their changes. This blocks.
    pub(super) fn compare<T>(
        &self,
        mut batches: ResultStream<RecordBatch>,
        producer: &Producer<T>,
    ) -> Result<Comparison> {
        let check_cancelled = || producer.check();
        let mut sorter = Sorter::new(&self.scratch, SORT_MEMORY);
        let mut digest = Digest::new(self.salt);
        let mut has_rows = false;
        while let Some(batch) = producer.pull(&mut batches).transpose()? {
            let encoded = self.encoding.encode(&batch)?;
            has_rows |= encoded.row_count() > 0;
            digest.add_rows(&encoded);
            sorter.add(encoded)?;
        }
        // This ends the source's snapshot.
        drop(batches);

        let rejects = self.work.rejects.sorted();
        self.check_is_complete()?;
        let spared = if self.has_withheld_files {
            Spared::All
        } else {
            spared_by(&rejects, &self.key, &self.encoding)?
        };
        let old = CopyReader::new(self.baseline.copy(), &self.encoding)?;
        let new = sorter.finish(&check_cancelled)?;
        let changes = Changes::find(old, new, &self.shape.key, &spared, &self.scratch, &check_cancelled)?;

        let deletes_rows = self.baseline.copy().is_none() || changes.rows_of(Kind::Delete) > 0;
        if !has_rows && deletes_rows && self.must_have_rows {
            return Err(fault!(Refused, "the source has no rows, so the diff would empty the target")
                .with_hint("set `allow_empty` on its loads if that is meant"));
        }
        if matches!(spared, Spared::All) && changes.spared > 0 {
            self.note_spared(changes.spared);
        }
        Ok(Comparison { changes, digest: digest.finish(&rejects, self.has_withheld_files), rejects })
    }

    /// Refuses to send a table whole while some of its rows are missing. A load would refuse that too, but only once
    /// it is in the backlog, where it would hold up all later changes.
    fn check_is_complete(&self) -> Result<()> {
        if self.has_withheld_files && self.baseline.copy().is_none() {
            return Err(fault!(Refused, "all rows must be sent, and some files are younger than `min_age`")
                .with_hint("run again later"));
        }
        match self.baseline {
            Baseline::Unusable(reason) if self.work.rejects.count() > 0 => Err(fault!(
                Refused,
                "the table must be sent whole, since {reason}, and the target would then lose the good versions of \
                 its rejected rows"
            )
            .with_hint("correct them (see `rowferry runs rejects`)")),
            _ => Ok(()),
        }
    }

    fn note_spared(&self, rows: u64) {
        let cause = if self.has_withheld_files {
            "some files are younger than `min_age`"
        } else {
            "the key of a rejected row is not known"
        };
        let rows = counted(rows, "missing row");
        self.work.meter.note(format!("the delete of {rows} waits, since {cause}"));
    }

    /// Returns the copy that has all rows which have been sent by now, and writes it to `folder` unless the old one will
    /// do. The script must have seen all changes, of which the first follows `sequence`. This blocks.
    pub(super) fn keep(
        &self,
        changes: &Changes,
        earlier_rejects: &[Reject],
        sequence: i64,
        folder: &Path,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<CopyName> {
        if let Some(copy) = self.baseline.copy()
            && changes.row_count() == 0
        {
            return Ok(copy.name.clone());
        }
        self.check_is_complete()?;
        let rejected = rejected_changes(&self.work.rejects.sorted(), earlier_rejects, sequence)?;
        let mut next = CopyWriter::create(folder, &self.shape, &self.salt, &self.encoding)?;
        let old = CopyReader::new(self.baseline.copy(), &self.encoding)?;
        changes.apply(old, &rejected, &self.lone_updates.take(), &mut next, check_cancelled)?;
        next.finish()
    }
}
