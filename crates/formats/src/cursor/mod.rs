//! Implements `cursor: files`: it finds the files with rows that no earlier run has read, and where those rows start.
//!
//! The transfer stores a *history* between runs, with a *record* of each file that was read: its *fingerprint* (a hash
//! of its path, size and time), and hashes of its bytes and rows. A *candidate* is a file that may have new rows. A
//! file is known by its rows and not only by its name, so it may be touched, extended, renamed or compressed. If a file
//! may hold rows that were read, and it cannot be shown which, a cursor that feeds an `insert` load stops. Any other
//! cursor reads that file whole.

mod candidate;
mod contents;
mod continuation;
mod inspect;
mod samples;

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use rowferry_connector::source::Request;
use rowferry_connector::source::file_history::{FileHistory, FileRecord, RowHashes};
use rowferry_core::{Fault, Meter, Result, counted, fault};
use rowferry_job::split_compression;

use self::candidate::Candidate;
use self::contents::RecordIndex;
use self::continuation::{find_continued_records, is_in_place};
use self::inspect::{FileState, Inspector};
use crate::CheckCancelled;
use crate::selection::Selection;
use crate::storage::{FileStore, StoredFile};

pub(crate) struct FileToRead {
    pub file: StoredFile,
    /// How many rows at the file's start have been read before, with the bad ones among them.
    pub known_rows: u64,
}

impl FileToRead {
    pub(crate) fn whole(file: StoredFile) -> Self {
        Self { file, known_rows: 0 }
    }
}

/// Returns the files that have new rows, and changes `history` to what it is once they have been read.
///
/// `ready` are those of the selection's files that are old enough for `min_age`.
pub(crate) fn find_new_rows(
    storage: &dyn FileStore,
    selection: &Selection,
    ready: &[StoredFile],
    history: &mut FileHistory,
    request: &Request,
    check_cancelled: CheckCancelled<'_>,
) -> Result<Vec<FileToRead>> {
    let lookup = RecordLookup::new(&history.records);
    let is_untouched = |file: &StoredFile| {
        let record = lookup.last_at_path(file).map(|index| &history.records[index]);
        record.is_some_and(|record| record.fingerprint == file.mark() && record.stamp == file.stamp)
    };
    let touched: Vec<&StoredFile> = ready.iter().filter(|file| !is_untouched(file)).collect();
    if request.columns_only {
        // No rows will be sent, so the files need no inspection.
        let new = touched.into_iter().filter(|file| !history.fingerprints.contains(&file.mark()));
        return Ok(new.cloned().map(FileToRead::whole).collect());
    }

    let listed_paths: HashSet<String> = selection.files.iter().map(path_of).collect();
    let repeats_matter = would_repeat_rows(selection, request);
    let departed = if repeats_matter && !touched.is_empty() {
        departed_records(storage, &history.records, &listed_paths)
    } else {
        Vec::new()
    };
    let inspector = Inspector {
        storage,
        selection,
        transfer: &request.transfer,
        records: RecordIndex::new(&history.records),
        departed_samples: departed
            .iter()
            .flat_map(|index| history.records[*index].samples())
            .copied()
            .collect(),
        check_cancelled,
    };
    let meter = &request.meter;
    let mut candidates = inspect_files(&inspector, &touched, &lookup, history, meter)?;
    find_continued_records(
        storage,
        &selection.files,
        &mut candidates,
        &mut history.records,
        repeats_matter,
        meter,
    );
    let reuses_names = selection.options.parsed("reused_names") == Some(true);
    let files = record_candidates(candidates, &departed, history, request, reuses_names)?;
    history.track_gone_files(|path| listed_paths.contains(path), SystemTime::now());
    Ok(files)
}

/// Finds the index of a file's record in the history, as that was when the run began.
struct RecordLookup {
    by_path: HashMap<String, usize>,
    by_identity: HashMap<u128, usize>,
}

impl RecordLookup {
    fn new(records: &[FileRecord]) -> Self {
        let mut by_path = HashMap::new();
        let mut by_identity = HashMap::new();
        for (index, record) in records.iter().enumerate() {
            if !record.is_replaced {
                by_path.insert(record.path.clone(), index);
            }
            if let Some(identity) = record.identity {
                by_identity.insert(identity, index);
            }
        }
        Self { by_path, by_identity }
    }

    /// Returns the record of the last file that had this one's path.
    fn last_at_path(&self, file: &StoredFile) -> Option<usize> {
        self.by_path.get(&path_of(file)).copied()
    }

    /// Returns the record that `file` may be a later version of. The same inode counts more than the same path, since
    /// the file may have been renamed.
    fn earlier_version(&self, file: &StoredFile, records: &[FileRecord]) -> Option<usize> {
        let last_at_path = self.last_at_path(file);
        let identity = file.identity();
        if last_at_path.is_some_and(|index| records[index].identity == identity) {
            return last_at_path;
        }
        identity.and_then(|identity| self.by_identity.get(&identity).copied()).or(last_at_path)
    }
}

/// Whether equal rows in two files would end up twice in the target. That takes an `insert` load. With a column that
/// comes from the path, the rows would not be equal there.
fn would_repeat_rows(selection: &Selection, request: &Request) -> bool {
    let has_path_column =
        selection.options.text("file_column").is_some() || !selection.partition_columns.is_empty();
    request.transfer.feeds_insert && !has_path_column
}

/// Returns the indexes of the records whose files have vanished since the last run.
fn departed_records(
    storage: &dyn FileStore,
    records: &[FileRecord],
    listed_paths: &HashSet<String>,
) -> Vec<usize> {
    let has_departed = |record: &FileRecord| {
        record.gone_since.is_none()
            && !listed_paths.contains(&record.path)
            && !is_in_place(storage, record, None)
    };
    (0..records.len()).filter(|index| has_departed(&records[*index])).collect()
}

/// Inspects `files`, and returns those that may have new rows. A file that was only touched gets its record renewed.
/// One that is empty or unfinished is left for a later run.
fn inspect_files<'f>(
    inspector: &Inspector<'_>,
    files: &[&'f StoredFile],
    lookup: &RecordLookup,
    history: &mut FileHistory,
    meter: &Meter,
) -> Result<Vec<Candidate<'f>>> {
    inspector.wait_for_quiet(files)?;
    let mut candidates = Vec::new();
    let mut unfinished = 0;
    for &file in files {
        let last_at_path = lookup.last_at_path(file);
        let earlier_version = lookup.earlier_version(file, &history.records);
        let earlier = earlier_version.map(|index| &history.records[index]);
        match inspector.inspect(file, earlier)? {
            FileState::Changed(inspection) => {
                // A record without row hashes can still identify a file by the hash of its bytes.
                let has_known_bytes = earlier.is_some_and(|record| {
                    record.rows.is_none() && record.bytes_hash == inspection.bytes_hash
                });
                // A bare fingerprint is no longer needed, since the file gets a record in this run.
                let is_already_read = history.fingerprints.remove(&file.mark()) || has_known_bytes;
                if is_already_read {
                    inspector.storage.release(file);
                }
                candidates.push(Candidate {
                    file,
                    last_at_path,
                    earlier_version,
                    inspection: *inspection,
                    read_prefix: None,
                    is_already_read,
                });
            }
            FileState::Touched => {
                if let Some(index) = last_at_path {
                    let record = &mut history.records[index];
                    *record = new_record(file, record.bytes_hash, record.rows.take());
                    inspector.storage.release(file);
                }
            }
            FileState::Unfinished => unfinished += 1,
            FileState::Empty => {}
        }
    }
    if unfinished > 0 {
        meter.note(format!("left {} for a later run, as still being written", counted(unfinished, "file")));
    }
    Ok(candidates)
}

/// Gives each candidate a record in `history`, and returns those with rows to read. `departed` are the records whose
/// files have vanished since the last run. `reuses_names` says that new deliveries come under the names of old ones.
fn record_candidates(
    candidates: Vec<Candidate<'_>>,
    departed: &[usize],
    history: &mut FileHistory,
    request: &Request,
    reuses_names: bool,
) -> Result<Vec<FileToRead>> {
    let mut files = Vec::new();
    // While a file is being compressed, it is there under both names, and must be read only once.
    let mut names_and_digests = HashSet::new();
    for candidate in candidates {
        let path = path_of(candidate.file);
        if let Some(reason) = candidate.possible_overlap(history, departed)? {
            let cause = format!("the file `{path}` {reason}");
            if request.transfer.feeds_insert {
                return Err(could_load_twice(&cause));
            }
            request.meter.note(format!("{cause}, so it was read whole"));
        }
        if request.transfer.feeds_insert && !reuses_names && candidate.replaces_rows(history) {
            return Err(may_be_correction(&path));
        }
        let Candidate { file, last_at_path, inspection, read_prefix, is_already_read, .. } = candidate;
        let contents = inspection.contents.ok();
        let known_rows = read_prefix.map_or(0, |prefix| prefix.rows);
        let mut needs_reading = !is_already_read;
        if let Some(contents) = &contents {
            // A file that has been emptied may be about to get its rows back, so it keeps its old record.
            if contents.total_rows == 0 && last_at_path.is_some() {
                continue;
            }
            let is_first_copy =
                names_and_digests.insert((split_compression(&path).0.to_owned(), contents.hashes.digest));
            let has_more = read_prefix.is_none() || contents.total_rows > known_rows || contents.is_cut_short;
            needs_reading &= is_first_copy && has_more;
        }
        if needs_reading {
            files.push(FileToRead { file: file.clone(), known_rows });
        }

        let record = new_record(file, inspection.bytes_hash, contents.map(|contents| contents.hashes));
        match last_at_path {
            Some(index) if read_prefix.is_some_and(|prefix| prefix.record == index) => {
                history.records[index] = record;
            }
            // The old record stays, since its file may turn up under another name.
            Some(index) => {
                history.records[index].is_replaced = true;
                history.records.push(record);
            }
            None => history.records.push(record),
        }
    }
    Ok(files)
}

/// The fault for a file that may repeat rows. The failed run stores no history, so the next run succeeds once the file
/// has been corrected.
fn could_load_twice(cause: &str) -> Fault {
    fault!(Refused, "{cause}, so `insert` could load rows twice")
        .with_hint(
            "move it away and run again, and then deliver the rows that are new in a new file with another name. \
             Or make the load an `upsert`, or empty the target and reset the transfer",
        )
        // `None`: the advice to reset names no particular table.
        .needing_reset(None)
}

/// The fault for a file that has none of its earlier rows. Only the user knows whether it is the next delivery.
fn may_be_correction(path: &str) -> Fault {
    fault!(
        Refused,
        "the file `{path}` has other rows than when it was read, which may be new ones or corrections"
    )
    .with_hint(
        "set the option `reused_names` to true if each delivery replaces the last one's file. \
             For corrections, make the load an `upsert`, or empty the target and reset the transfer",
    )
    .needing_reset(None)
}

/// Returns a file's path as a record holds it.
fn path_of(file: &StoredFile) -> String {
    file.path.to_string_lossy().into_owned()
}

/// Makes the record of a file that has been read.
fn new_record(file: &StoredFile, bytes_hash: u128, rows: Option<RowHashes>) -> FileRecord {
    // A position cannot hold a time before 1970, and a packager's fixed time of 0 says nothing. An object's time is
    // only that of its upload.
    let has_useful_time = !file.is_object() && file.modified > SystemTime::UNIX_EPOCH;
    FileRecord {
        path: path_of(file),
        fingerprint: file.mark(),
        stamp: file.stamp,
        modified: has_useful_time.then_some(file.modified),
        identity: file.identity(),
        size: file.size,
        bytes_hash,
        rows,
        is_moved: false,
        is_replaced: false,
        gone_since: None,
    }
}
