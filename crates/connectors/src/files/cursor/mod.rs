//! `cursor: files`: which files have rows that no earlier run has read, and where those rows start.
//!
//! A file is known by its rows and not only by its name, so it may be touched, extended, renamed or compressed.

mod contents;
mod history;
mod inspect;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use contents::{Known, Prefix};
pub use history::FileHistory;
use history::Record;
use inspect::{Finding, Inspected, Inspector};
use rowferry_job::split_compression;
use rowferry_types::{Fault, Result, counted};

use super::Alive;
use super::selection::Selection;
use super::storage::{Found, Storage};
use crate::Request;

/// A file to read.
pub(super) struct Unread {
    pub file: Found,
    /// How many rows at its start have been read before, with the bad ones among them.
    pub known_rows: u64,
}

pub(super) struct Progress {
    pub unread: Vec<Unread>,
    /// As it is once they have been read.
    pub history: FileHistory,
}

/// A file whose bytes are not those of the last file of its name.
struct Candidate<'a> {
    file: &'a Found,
    /// The place of the record of the last file of its name.
    last: Option<usize>,
    inspected: Inspected,
    /// Its rows that have been read before.
    prefix: Option<Prefix>,
    /// A position without a record of the file says that it was read whole.
    is_marked: bool,
}

/// `ready` are those of the selection's files that are old enough for `min_age`.
pub(super) fn follow(
    storage: &dyn Storage,
    selection: &Selection,
    ready: &[Found],
    mut history: FileHistory,
    request: &Request,
    alive: Alive<'_>,
) -> Result<Progress> {
    let mut latest = HashMap::new();
    for (place, record) in history.records.iter().enumerate().filter(|(_, record)| !record.is_replaced) {
        latest.insert(record.path.clone(), place);
    }
    let last_of = |file: &Found| latest.get(&path_of(file)).copied();
    let is_untouched =
        |file: &Found| last_of(file).is_some_and(|last| history.records[last].mark == file.mark());
    let others: Vec<&Found> = ready.iter().filter(|file| !is_untouched(file)).collect();
    if request.columns_only {
        let new = others.into_iter().filter(|file| !history.marks.contains(&file.mark()));
        return Ok(Progress { unread: new.cloned().map(Unread::whole).collect(), history });
    }

    let known = Known::new(&history.records);
    let inspector = Inspector { storage, selection, transfer: &request.transfer, known, alive };
    inspector.wait_for_quiet(&others)?;
    let mut candidates = Vec::new();
    let mut unfinished = 0;
    for file in others {
        let last = last_of(file);
        match (inspector.inspect(file, last.map(|last| &history.records[last]))?, last) {
            (Finding::Read(inspected), _) => {
                let is_marked = history.marks.remove(&file.mark());
                candidates.push(Candidate { file, last, inspected, prefix: None, is_marked });
                if !is_marked {
                    continue;
                }
            }
            (Finding::Touched, Some(last)) => {
                let Record { bytes, rows, .. } = &history.records[last];
                history.records[last] = record_of(file, *bytes, rows.clone());
            }
            (Finding::Unfinished, _) => unfinished += 1,
            _ => {}
        }
        storage.release(file);
    }
    if unfinished > 0 {
        request
            .meter
            .note(format!("left {} for a later run, as still being written", counted(unfinished, "file")));
    }

    find_prefixes(storage, selection, &mut candidates, &mut history, request);
    let unread = take(candidates, &mut history, request)?;
    let present: HashSet<String> = selection.files.iter().map(path_of).collect();
    history.age(|path| present.contains(path), SystemTime::now());
    Ok(Progress { unread, history })
}

/// Finds for each candidate the record that it continues: that of its own name, or else that of a file which it is
/// a copy of, or was renamed from.
fn find_prefixes(
    storage: &dyn Storage,
    selection: &Selection,
    candidates: &mut [Candidate<'_>],
    history: &mut FileHistory,
    request: &Request,
) {
    let mut continued = HashSet::new();
    for candidate in candidates.iter_mut() {
        let own = candidate.prefixes().find(|prefix| Some(prefix.record) == candidate.last);
        continued.extend(own.map(|prefix| prefix.record));
        candidate.prefix = own;
    }
    // Two deliveries may well have the same rows. Without other evidence, they only count as one file if the first
    // has just gone and a load would double its rows. With `file_column` those rows would not be the same.
    let rows_are_evidence = request.transfer.feeds_insert && selection.options.text("file_column").is_none();
    for candidate in
        candidates.iter_mut().filter(|candidate| candidate.prefix.is_none() && !candidate.is_marked)
    {
        for prefix in candidate.prefixes().rev().collect::<Vec<_>>() {
            let record = &mut history.records[prefix.record];
            let has_left =
                !continued.contains(&prefix.record) && !is_in_place(storage, &selection.files, record);
            let has_just_left = has_left && !record.is_moved && record.gone_since.is_none();
            if is_same_file(record, candidate.file) || rows_are_evidence && has_just_left {
                record.is_moved |= has_left;
                candidate.prefix = Some(prefix);
                let path = path_of(candidate.file);
                request
                    .meter
                    .note(format!("`{path}` has the rows of `{}`, which were not read again", record.path));
                break;
            }
        }
    }
}

/// `files` need not match the record's path in this run, as when it has a parameter.
fn is_in_place(storage: &dyn Storage, matched: &[Found], record: &Record) -> bool {
    let path = Path::new(&record.path);
    match matched.iter().find(|file| file.path == path) {
        Some(file) => file.mark() == record.mark,
        None => matches!(storage.find(path), Ok((_, Some(file))) if file.size == record.size),
    }
}

/// Whether something besides its rows shows that `file` was made from the file of `record`.
fn is_same_file(record: &Record, file: &Found) -> bool {
    let path = path_of(file);
    let is_repacked = path != record.path && split_compression(&path).0 == split_compression(&record.path).0;
    is_repacked
        || record.modified == Some(file.modified)
        || record.identity.is_some() && record.identity == file.identity()
}

/// Records the candidates, and gives those with rows to read.
fn take(candidates: Vec<Candidate<'_>>, history: &mut FileHistory, request: &Request) -> Result<Vec<Unread>> {
    let mut unread = Vec::new();
    let mut taken = HashSet::new();
    for candidate in candidates {
        let path = path_of(candidate.file);
        let change = candidate.change(history)?;
        if let Some(change) = change {
            let cause = format!("the file `{path}` {change}");
            if request.transfer.feeds_insert {
                return Err(Fault::history_lost(cause, None));
            }
            request.meter.note(format!("{cause}, so it was read whole"));
        }
        let Candidate { file, last, inspected, prefix, is_marked } = candidate;
        let contents = inspected.contents.ok();
        let known_rows = prefix.map_or(0, |prefix| prefix.length);
        let mut has_news = !is_marked;
        if let Some(contents) = &contents {
            // A file that has been emptied may be about to get its rows back.
            if contents.length == 0 && last.is_some() {
                continue;
            }
            // While a file is being compressed, it is there under both names.
            has_news &= taken.insert((split_compression(&path).0.to_owned(), contents.rows.digest));
            has_news &= prefix.is_none() || contents.length > known_rows || contents.is_cut;
        }
        if has_news {
            unread.push(Unread { file: file.clone(), known_rows });
        }
        let record = record_of(file, inspected.bytes, contents.map(|contents| contents.rows));
        match last {
            Some(last) if prefix.is_some_and(|prefix| prefix.record == last) => {
                history.records[last] = record
            }
            Some(last) => {
                history.records[last].is_replaced = true;
                history.records.push(record);
            }
            None => history.records.push(record),
        }
    }
    Ok(unread)
}

impl Candidate<'_> {
    fn prefixes(&self) -> impl DoubleEndedIterator<Item = Prefix> {
        self.inspected.contents.iter().flat_map(|contents| contents.prefixes.iter().copied())
    }

    /// Why rows of it may have been read before, although it does not start with them. A file that shares nothing
    /// with the last one of its name is a new delivery.
    fn change(&self, history: &FileHistory) -> Result<Option<&'static str>> {
        if self.is_marked || self.prefix.is_some() {
            return Ok(None);
        }
        let Some(last) = self.last.map(|last| &history.records[last]) else {
            let change = "has changed since the first release read it, which kept no record of its rows";
            return Ok(self.may_have_an_old_mark(history).then_some(change));
        };
        if last.is_moved || last.rows.as_ref().is_some_and(|rows| rows.count == 0) {
            return Ok(None);
        }
        let contents = self.inspected.contents.as_ref().map_err(|fault| fault.clone().within(&last.path))?;
        let shares_rows = contents.has_sample || self.inspected.has_grown || last.rows.is_none();
        Ok(shares_rows.then_some("has changed in rows that were read"))
    }

    /// A mark says nothing once its file has changed. But if one is left over, and this file was there before the
    /// last run of the first release and has changed since, it is likely the same.
    fn may_have_an_old_mark(&self, history: &FileHistory) -> bool {
        /// Writing a new file moves its time of change a little beyond its creation.
        const WRITING: Duration = Duration::from_millis(20);
        let (Some(run), Some(created)) = (history.first_release_run, self.file.created) else { return false };
        // The run's time has only whole seconds.
        let was_there = created < run + Duration::from_secs(1);
        !history.marks.is_empty() && was_there && self.file.modified > run.max(created + WRITING)
    }
}

impl Unread {
    pub(super) fn whole(file: Found) -> Self {
        Self { file, known_rows: 0 }
    }
}

fn path_of(file: &Found) -> String {
    file.path.to_string_lossy().into_owned()
}

fn record_of(file: &Found, bytes: u128, rows: Option<history::Rows>) -> Record {
    Record {
        path: path_of(file),
        mark: file.mark(),
        // A position cannot hold a time before 1970, and a packager's fixed time of 0 says nothing.
        modified: Some(file.modified).filter(|time| !file.is_object() && *time > SystemTime::UNIX_EPOCH),
        identity: file.identity(),
        size: file.size,
        bytes,
        rows,
        is_moved: false,
        is_replaced: false,
        gone_since: None,
    }
}
