//! Looks into a file that is new or has changed since the last run: whether its writer has finished, and what it holds.
//!
//! A *record* is what `cursor: files` keeps of a file that it has read. Its *samples* are the hashes of a few rows, by
//! which an edited or renamed copy is recognised.

use std::path::Path;

use rowferry_connector::source::file_history::FileRecord;
use rowferry_core::{Class, Code, Result};
use rowferry_job::{Format, Transfer};

use super::contents::{Contents, RecordIndex, RowHasher, hash_bytes};
use super::samples::SampleSet;
use crate::registry::codec;
use crate::selection::Selection;
use crate::storage::{FileStore, StoredFile};
use crate::unfinished::{self, CUT_SHORT_WAIT, QUIET_TIME, ends_in_line_break};
use crate::{CheckCancelled, Reader};

/// Inspects the files of one run.
pub(super) struct Inspector<'a> {
    pub storage: &'a dyn FileStore,
    pub selection: &'a Selection,
    pub transfer: &'a Transfer,
    pub records: RecordIndex,
    /// The samples of the files that have vanished since the last run, whose rows may be back under another name.
    pub departed_samples: Vec<u64>,
    pub check_cancelled: CheckCancelled<'a>,
}

/// What the inspection of a file has found.
pub(super) enum FileState {
    /// The file's writer may not be done.
    Unfinished,
    /// The file has no bytes, as a log has just after its rotation.
    Empty,
    /// The file has the bytes of the last file of its name, so only its time has changed.
    Touched,
    /// The file may have new rows.
    Changed(Box<Inspection>),
}

/// What a new or changed file holds.
pub(super) struct Inspection {
    pub bytes_hash: u128,
    /// Whether the file starts with the bytes of its earlier version.
    pub has_grown: bool,
    /// An error here does not stop the run yet, since the transfer may not need the column that has caused it.
    pub contents: Result<Contents>,
}

impl Inspector<'_> {
    fn may_grow(&self, file: &StoredFile) -> bool {
        unfinished::may_grow(file, self.selection, self.transfer)
    }

    /// Waits until [`QUIET_TIME`] has passed since the last listed change of any file. A file that is growing has
    /// changed again by then, which [`Self::inspect`] notices.
    pub(super) fn wait_for_quiet(&self, files: &[&StoredFile]) -> Result<()> {
        let youngest = files.iter().filter(|file| self.may_grow(file)).map(|file| file.age()).min();
        unfinished::sleep(QUIET_TIME.saturating_sub(youngest.unwrap_or(QUIET_TIME)), self.check_cancelled)
    }

    /// Reads and hashes a file. `earlier` is the record that it may be a later version of. A file that has changed
    /// since it was listed is unfinished, even if reading it has failed.
    pub(super) fn inspect(&self, file: &StoredFile, earlier: Option<&FileRecord>) -> Result<FileState> {
        if self.storage.has_changed(file)? {
            return Ok(FileState::Unfinished);
        }
        let state = self.read_state(file, earlier);
        if self.storage.has_changed(file)? { Ok(FileState::Unfinished) } else { state }
    }

    /// Hashes a file's bytes and rows, and classifies the file. A recent file that looks cut short is unfinished. The
    /// caller checks that the file has not changed meanwhile.
    fn read_state(&self, file: &StoredFile, earlier: Option<&FileRecord>) -> Result<FileState> {
        if file.size == 0 {
            return Ok(FileState::Empty);
        }
        let opened = self.storage.open(file, self.check_cancelled)?;
        let hashes = hash_bytes(&opened, earlier.map_or(0, |earlier| earlier.size), self.check_cancelled)?;
        if let Some(earlier) = earlier
            && earlier.bytes_hash == hashes.of_whole
            && !earlier.is_replaced
            && file.path == Path::new(&earlier.path)
        {
            return Ok(FileState::Touched);
        }

        let is_recent = self.may_grow(file) && unfinished::time_from_change(file) < CUT_SHORT_WAIT;
        let Selection { format, options, .. } = self.selection;
        let is_plain_delimited = unfinished::is_plain_delimited(file, *format);
        if is_recent && is_plain_delimited && !ends_in_line_break(&opened, file.size)? {
            return Ok(FileState::Unfinished);
        }

        let has_grown = earlier.is_some_and(|earlier| earlier.bytes_hash == hashes.of_start);
        // A file that has grown needs no samples to show what it was made from.
        let sought_samples = if has_grown { SampleSet::default() } else { self.samples_of_origins(earlier) };
        let hasher = RowHasher::new(&self.records, &sought_samples);
        let contents = if *format == Format::Jsonl {
            hasher.hash_json_lines(&opened, options, self.check_cancelled)
        } else {
            let reader = Reader { types: self.transfer.types.clone(), ..Reader::plain(self.check_cancelled) };
            hasher.hash_rows(&opened, codec(*format, options)?.as_ref(), reader)
        };
        let looks_cut_short = match &contents {
            Ok(contents) => contents.is_cut_short,
            Err(fault) if fault.code == Code::Cancelled || fault.class() != Class::Permanent => {
                return Err(fault.clone());
            }
            Err(fault) => fault.code == Code::BadFile && !is_plain_delimited,
        };
        if is_recent && looks_cut_short {
            return Ok(FileState::Unfinished);
        }
        Ok(FileState::Changed(Box::new(Inspection { bytes_hash: hashes.of_whole, has_grown, contents })))
    }

    /// Returns the samples of the files that a file may have been made from: its earlier version, and those that have
    /// vanished.
    fn samples_of_origins(&self, earlier: Option<&FileRecord>) -> SampleSet {
        let mut samples = SampleSet::default();
        samples.rows.extend(&self.departed_samples);
        if let Some(rows) = earlier.and_then(|earlier| earlier.rows.as_ref()) {
            samples.rows.extend(&rows.samples);
            samples.keys.extend(&rows.keys);
        }
        samples
    }
}
