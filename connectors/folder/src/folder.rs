//! A connection's folder, and the ways to find files in it.
//!
//! Every path is opened relative to the folder's handle, so neither `..` nor a link leads out of it, even a link that
//! appears between a check and its use.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use cap_std::fs::{Dir, MetadataExt};
use rowferry_connector::{ConnectionSettings, Intent};
use rowferry_core::{Code, Fault, OrFault, Result, fault, random_hex};
use rowferry_formats::storage::StoredFile;
use rowferry_formats::storage::glob::{Pattern, leads_outside, relative};
use rowferry_formats::{CheckCancelled, unwritable};
use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::Errno;

pub(super) struct Folder {
    connection: Arc<ConnectionSettings>,
    pub root: Dir,
    /// The path of `root`, with links followed.
    pub location: PathBuf,
    /// A random id in the names of this load's drafts (its files that are not yet in place), which tells them from
    /// those of other loads.
    pub writer_id: String,
    /// An empty folder that a plan uses in place of a missing one, which it must not create.
    _placeholder: Option<tempfile::TempDir>,
}

impl Folder {
    /// `intent` is `None` for a source. A load creates the folder if it is missing.
    pub(super) fn open(
        connection: Arc<ConnectionSettings>,
        path: &Path,
        intent: Option<Intent>,
    ) -> Result<Self> {
        let mut placeholder = None;
        if intent == Some(Intent::Plan) && !path.exists() {
            placeholder = Some(tempfile::tempdir().map_err(unwritable)?);
        }
        let path = placeholder.as_ref().map_or(path, tempfile::TempDir::path);
        let failed = |error| Fault::io(format_args!("open the folder {}", path.display()), &error);
        if intent.is_some() {
            std::fs::create_dir_all(path).map_err(failed)?;
        }
        let root = Dir::open_ambient_dir(path, cap_std::ambient_authority()).map_err(failed)?;
        let location = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Ok(Self { connection, root, location, writer_id: random_hex::<8>(), _placeholder: placeholder })
    }

    /// Returns where `path` leads once its links are followed, if the connection permits both the path and that place.
    /// The file need not exist.
    pub(super) fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let stated = relative(path)?;
        self.connection.check_file(&stated)?;
        // Only the part of the path that exists can have links.
        let mut existing = stated.as_path();
        let resolved = loop {
            match (self.root.canonicalize(Path::new(".").join(existing)), existing.parent()) {
                (Ok(resolved), _) => break resolved,
                (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => existing = parent,
                (Err(error), _) => return Err(cannot_open(path, &error)),
            }
        };
        let missing = stated.strip_prefix(existing).or_fault(Code::Internal, "split a path")?;
        let resolved = relative(&resolved.join(missing))?;
        self.connection.check_file(&resolved)?;
        Ok(resolved)
    }

    /// Looks at the file as it is now, and returns `None` if there is none.
    pub(super) fn stat(&self, path: &Path) -> Result<Option<StoredFile>> {
        // A network share may answer from a cache that lacks another host's changes. This call refreshes the cache.
        let flags = AtFlags::STATX_FORCE_SYNC | AtFlags::SYMLINK_NOFOLLOW;
        let refreshed =
            rustix::fs::statx(&self.root, Path::new(".").join(path), flags, StatxFlags::BASIC_STATS);
        if matches!(refreshed, Err(Errno::NOENT)) {
            return Ok(None);
        }
        match self.root.metadata(path) {
            Ok(metadata) if metadata.is_file() => Ok(Some(StoredFile {
                path: path.into(),
                size: metadata.len(),
                modified: metadata.modified().map_or(UNIX_EPOCH, cap_std::time::SystemTime::into_std),
                created: metadata.created().ok().map(cap_std::time::SystemTime::into_std),
                stamp: Some(rowferry_core::fingerprint([
                    &metadata.ino().to_le_bytes()[..],
                    &metadata.ctime().to_le_bytes(),
                    &metadata.ctime_nsec().to_le_bytes(),
                ])),
                version: Some(metadata.ino().to_string()),
                e_tag: None,
            })),
            Ok(_) => Err(fault!(BadJob, "`{}` is not an ordinary file", path.display())
                .with_hint("name a file, or end a folder's name in `/`")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(cannot_open(path, &error)),
        }
    }

    pub(super) fn open_file(&self, path: &Path) -> Result<File> {
        self.root.open(path).map(cap_std::fs::File::into_std).map_err(|error| cannot_open(path, &error))
    }

    /// Waits for an exclusive lock on `folder`, so that loads take turns and avoid conflicts. No commit depends on the
    /// lock, since a network share may keep each host's locks apart, or have none. The lock is the folder's, because a
    /// rename replaces the file that a lock would be on.
    pub(super) fn lock(&self, folder: &Path, check_cancelled: CheckCancelled<'_>) -> Result<File> {
        let lock = self.open_file(folder)?;
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            check_cancelled()?;
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(lock)
    }

    /// The paths that a glob matches, in order. They are not yet checked against the connection's permissions.
    pub(super) fn paths_matching(&self, pattern: &Pattern) -> Result<Vec<PathBuf>> {
        let mut matches = Vec::new();
        self.walk(pattern.start(), pattern, &mut HashSet::new(), &mut matches)?;
        matches.sort();
        Ok(matches)
    }

    /// Adds the matches below `folder`. `visited` has the folders so far, because links can lead in a circle.
    fn walk(
        &self,
        folder: &Path,
        pattern: &Pattern,
        visited: &mut HashSet<PathBuf>,
        matches: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let here = Path::new(".").join(folder);
        let resolved = match self.root.canonicalize(&here) {
            Ok(resolved) => resolved,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(cannot_open(folder, &error)),
        };
        if !visited.insert(resolved) {
            return Ok(());
        }
        for entry in self.root.read_dir(here).map_err(|error| cannot_open(folder, &error))? {
            let path = folder.join(entry.map_err(|error| cannot_open(folder, &error))?.file_name());
            let is_match = pattern.matches(&path);
            let may_hold_matches = pattern.leads_through(&path);
            if !is_match && !may_hold_matches {
                continue;
            }
            let is_folder = match self.root.metadata(&path) {
                Ok(metadata) => metadata.is_dir(),
                Err(error) if error.kind() == ErrorKind::NotFound => false,
                Err(error) => return Err(cannot_open(&path, &error)),
            };
            if is_folder && may_hold_matches {
                self.walk(&path, pattern, visited, matches)?;
            } else if !is_folder && is_match {
                matches.push(path);
            }
        }
        Ok(())
    }

    /// Whether the file is gone, or is another version now.
    pub(super) fn is_outdated(&self, file: &StoredFile) -> Result<bool> {
        Ok(self.stat(&file.path)?.as_ref() != Some(file))
    }
}

/// The folder that holds `path`. It starts with `.`, since an empty path cannot be opened.
pub(super) fn parent_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(Path::new("")))
}

/// The fault for a path that cannot be opened, or that leads outside the connection's folder.
pub(super) fn cannot_open(path: &Path, error: &std::io::Error) -> Fault {
    // When `cap_std` refuses a path that leads outside the folder, its error has no OS error code.
    if error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
        leads_outside(path)
    } else {
        Fault::io(format_args!("open `{}`", path.display()), error)
    }
}
