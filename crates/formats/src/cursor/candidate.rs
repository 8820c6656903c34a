//! A candidate is a file that may have new rows, because it is new or its bytes have changed. This file judges whether
//! reading a candidate from its start could repeat rows that an earlier run has read.
//!
//! The *history* is what `cursor: files` stores between runs. It has a *record* of each file that was read, which is
//! referred to by its index. A record's *samples* are the hashes of a few of the file's rows.

use std::time::Duration;

use rowferry_connector::source::file_history::{FileHistory, FileRecord};
use rowferry_core::Result;

use super::contents::Prefix;
use super::inspect::Inspection;
use crate::storage::StoredFile;

pub(super) struct Candidate<'a> {
    pub file: &'a StoredFile,
    /// The record of the last file at this path.
    pub last_at_path: Option<usize>,
    /// The record that the file may be a later version of. That is `last_at_path`, unless the file has been renamed.
    pub earlier_version: Option<usize>,
    pub inspection: Inspection,
    /// The rows at the file's start that count as read, once it is decided which record the file continues.
    pub read_prefix: Option<Prefix>,
    /// Whether the file has been read whole as it is, although no record has the hashes of its rows.
    pub is_already_read: bool,
}

impl Candidate<'_> {
    /// Returns all the recorded files whose rows this one starts with, the shortest first.
    pub(super) fn prefixes(&self) -> &[Prefix] {
        match &self.inspection.contents {
            Ok(contents) => &contents.prefixes,
            Err(_) => &[],
        }
    }

    /// If the file may hold rows that were read, but it cannot be shown which, this says why. The text completes "the
    /// file NAME ...". `departed` are the records whose files have vanished since the last run.
    pub(super) fn possible_overlap(
        &self,
        history: &FileHistory,
        departed: &[usize],
    ) -> Result<Option<String>> {
        if self.is_already_read || self.read_prefix.is_some() {
            return Ok(None);
        }
        if let Some(index) = self.earlier_version {
            if let Some(reason) = self.overlap_with_earlier_version(&history.records[index])? {
                return Ok(Some(reason.into()));
            }
        } else if self.was_likely_read_by_first_release(history) {
            return Ok(Some(
                "has changed since the first release read it, which kept no record of its rows".into(),
            ));
        }
        let original = departed
            .iter()
            .map(|index| &history.records[*index])
            .find(|record| self.has_most_rows_of(record));
        Ok(original.map(|record| format!("has most rows of `{}`, which was read and has gone", record.path)))
    }

    /// Whether the file has taken the place of one whose rows were read, and have not turned up under another name.
    /// Even if the two share no row, it may be that file with every row corrected.
    pub(super) fn replaces_rows(&self, history: &FileHistory) -> bool {
        if self.is_already_read || self.read_prefix.is_some() {
            return false;
        }
        let has_rows = self.inspection.contents.as_ref().is_ok_and(|contents| contents.total_rows > 0);
        has_rows && self.earlier_version.is_some_and(|index| has_rows_in_place(&history.records[index]))
    }

    /// Says what shows that the file is an edit of its earlier version, or why the two cannot be compared.
    fn overlap_with_earlier_version(&self, earlier: &FileRecord) -> Result<Option<&'static str>> {
        const CHANGED: &str = "has changed in rows that were read";
        if !has_rows_in_place(earlier) {
            return Ok(None);
        }
        let contents = match &self.inspection.contents {
            Ok(contents) => contents,
            Err(fault) => return Err(fault.clone().within(self.file.path.display())),
        };
        let Some(earlier_rows) = &earlier.rows else { return Ok(Some(CHANGED)) };
        let shares_rows = self.inspection.has_grown
            || !contents.matched_samples.keys.is_empty()
            || earlier_rows.samples.iter().any(|sample| contents.matched_samples.rows.contains(sample));
        if shares_rows {
            return Ok(Some(CHANGED));
        }
        // With other columns, the same rows would have other samples.
        let has_other_columns = contents.hashes.count > 0 && contents.hashes.columns != earlier_rows.columns;
        Ok(has_other_columns.then_some("has other columns than when it was read"))
    }

    /// Whether the file may have been made from a recorded one under a new name. That takes more than half of the
    /// samples, since two deliveries can share a few rows by chance.
    fn has_most_rows_of(&self, record: &FileRecord) -> bool {
        let Ok(contents) = &self.inspection.contents else { return false };
        let shared =
            record.samples().iter().filter(|sample| contents.matched_samples.rows.contains(*sample)).count();
        !record.is_moved && 2 * shared > record.samples().len()
    }

    /// Whether rowferry's first release has likely read an earlier version of the file.
    ///
    /// That release kept only fingerprints (hashes of a file's path, size and time), which match nothing once a file
    /// has changed. If a fingerprint is left unmatched, and this file existed before that release's last run and has
    /// changed since, the fingerprint is likely this file's.
    fn was_likely_read_by_first_release(&self, history: &FileHistory) -> bool {
        /// Writing a new file moves its time of change a little beyond its creation.
        const WRITING_TIME: Duration = Duration::from_millis(20);
        let Some(last_run) = history.first_release_run else { return false };
        let Some(created) = self.file.created else { return false };
        // The run's time has only whole seconds.
        let was_there = created < last_run + Duration::from_secs(1);
        let has_changed_since = self.file.modified > last_run.max(created + WRITING_TIME);
        !history.fingerprints.is_empty() && was_there && has_changed_since
    }
}

/// Whether a recorded file had rows, and has not been found under another name.
fn has_rows_in_place(record: &FileRecord) -> bool {
    !record.is_moved && record.rows.as_ref().is_none_or(|rows| rows.count > 0)
}
