//! Decides which files a transfer reads in this run, and in which format, before any columns are known.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use rowferry_connector::source::{FileHistory, Request};
use rowferry_core::terms::FORMAT;
use rowferry_core::{Fault, Result, counted, fault};
use rowferry_job::{Cursor, Format, Options, Origin};

use crate::CheckCancelled;
use crate::cursor::{FileToRead, find_new_rows};
use crate::selection::select;
use crate::storage::{FileStore, StoredFile, changed_while_read, rewound};

/// Where a source finds its files.
#[derive(Clone)]
pub enum FileOrigin {
    /// A folder or a bucket, in which the transfer names its files.
    Store(Arc<dyn FileStore>),
    /// A program's output, as one file without a name, and the format that its connection states.
    Output(Arc<File>, Option<Format>),
}

/// The files whose rows one run reads.
pub(super) enum InputFiles {
    Stored {
        storage: Arc<dyn FileStore>,
        files: Vec<FileToRead>,
        /// The path or glob with which the transfer names them.
        pattern: String,
    },
    Output(Arc<File>),
}

/// What one run reads, and how.
pub(super) struct ReadPlan {
    pub files: InputFiles,
    /// If there are no rows to read and no earlier run has learnt the columns, this file gives them.
    pub file_for_columns: Option<(Arc<dyn FileStore>, StoredFile)>,
    pub format: Format,
    pub options: Options,
    /// For a folder that rowferry has written, the columns that its manifest lists. They name the columns of files
    /// without a header.
    pub manifest_columns: Vec<String>,
    /// The columns whose values are in the names of folders, such as `year=2024`.
    pub partition_columns: Vec<String>,
    /// With `cursor: files`, the *history* (the record of all files read so far) to store once the files have been
    /// read.
    pub history: Option<FileHistory>,
    /// Whether `min_age` has held files back for a later run.
    pub has_withheld_files: bool,
}

/// Chooses what to read. `defaults` are the connection's options, which those of the transfer override.
pub(super) fn plan_read(
    origin: FileOrigin,
    defaults: &Options,
    request: &Request,
    check_cancelled: CheckCancelled<'_>,
) -> Result<ReadPlan> {
    let transfer = &request.transfer;
    match (origin, &transfer.origin) {
        (FileOrigin::Output(file, format), _) => {
            let format = transfer.format.or(format).ok_or_else(|| {
                fault!(BadConfig, "the format of the program's output is not known")
                    .with_hint(format!("set {FORMAT} on its connection"))
            })?;
            Ok(ReadPlan {
                files: InputFiles::Output(file),
                file_for_columns: None,
                format,
                options: transfer.options.over(defaults, format)?,
                manifest_columns: Vec::new(),
                partition_columns: Vec::new(),
                history: None,
                has_withheld_files: false,
            })
        }
        (FileOrigin::Store(storage), Origin::Files(pattern)) => {
            plan_stored_files(storage, pattern, defaults, request, check_cancelled)
        }
        _ => Err(fault!(Internal, "the connection does not fit the transfer")),
    }
}

/// Lists the files that `pattern` names, and leaves out those that are too young or have been read before.
fn plan_stored_files(
    storage: Arc<dyn FileStore>,
    pattern: &str,
    defaults: &Options,
    request: &Request,
    check_cancelled: CheckCancelled<'_>,
) -> Result<ReadPlan> {
    let transfer = &request.transfer;
    let selection = select(storage.as_ref(), pattern, transfer, defaults, check_cancelled)?;
    if selection.files.is_empty() && request.last_columns.is_none() {
        return Err(no_such_file(transfer.cursor.as_ref()));
    }
    if request.needs_finished_files {
        crate::unfinished::await_writers(storage.as_ref(), &selection, transfer, check_cancelled)?;
    }
    let old_enough: Vec<StoredFile> =
        selection.files.iter().filter(|file| file.age() >= transfer.min_age).cloned().collect();
    let too_young = selection.files.len() - old_enough.len();
    if too_young > 0 {
        request.meter.note(format!("passed over {} younger than `min_age`", counted(too_young, "file")));
    }

    let mut history = request.known_files.as_deref().cloned();
    let files = match &mut history {
        Some(history) => {
            history.check_is_readable()?;
            find_new_rows(storage.as_ref(), &selection, &old_enough, history, request, check_cancelled)?
        }
        None => old_enough.into_iter().map(FileToRead::whole).collect(),
    };
    let mut file_for_columns = None;
    if files.is_empty() && request.last_columns.is_none() {
        // This is the last file that is not empty, if there is one.
        let file = selection.files.iter().max_by_key(|file| file.size > 0);
        file_for_columns = file.map(|file| (Arc::clone(&storage), file.clone()));
    }
    Ok(ReadPlan {
        files: InputFiles::Stored { storage, files, pattern: pattern.into() },
        file_for_columns,
        format: selection.format,
        options: selection.options,
        manifest_columns: selection.manifest_columns.unwrap_or_default(),
        partition_columns: selection.partition_columns,
        history,
        has_withheld_files: too_young > 0,
    })
}

/// The fault for a run that finds no file, and knows no columns from an earlier run.
fn no_such_file(cursor: Option<&Cursor>) -> Fault {
    const CAUSE: &str = "there is no such file in the connection's folder";
    match cursor {
        Some(Cursor::Files) => fault!(NotFound, "{CAUSE}, and a first one must give the columns")
            .with_hint("check the name, or run again when it is there"),
        _ => fault!(NotFound, "{CAUSE}").with_hint("check the name"),
    }
}

impl ReadPlan {
    /// Returns the paths of the files from which the columns are learnt.
    pub(super) fn paths(&self) -> Vec<&Path> {
        let mut paths = Vec::from_iter(self.file_for_columns.iter().map(|(_, file)| file.path.as_path()));
        if let InputFiles::Stored { files, .. } = &self.files {
            paths.extend(files.iter().map(|to_read| to_read.file.path.as_path()));
        }
        paths
    }
}

impl InputFiles {
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Stored { files, .. } if files.is_empty())
    }

    /// Opens each file, and calls `visit` with it, its path, and the number of its rows that earlier runs have read.
    /// It fails if a file changes meanwhile.
    pub(super) fn for_each(
        &self,
        check_cancelled: CheckCancelled<'_>,
        visit: &mut dyn FnMut(File, &str, u64) -> Result<()>,
    ) -> Result<()> {
        match self {
            // A program's output has no path, and no earlier run has read any of its rows.
            Self::Output(file) => visit(rewound(file)?, "", 0),
            Self::Stored { storage, files, pattern } => {
                for FileToRead { file, known_rows } in files {
                    let path = file.path.to_string_lossy();
                    let mut outcome = storage
                        .open(file, check_cancelled)
                        .and_then(|opened| visit(opened, &path, *known_rows));
                    // This replaces an error too: what looked like damage may be a file that was still being written.
                    if storage.has_changed(file)? {
                        outcome = Err(changed_while_read());
                    }
                    // The step's own context names the pattern already.
                    outcome.map_err(|fault| if path == *pattern { fault } else { fault.within(&path) })?;
                }
                Ok(())
            }
        }
    }
}
