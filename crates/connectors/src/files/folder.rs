//! A connection's folder. Every path is opened relative to its handle, so neither `..` nor a link
//! leads out of it, even one that appears between a check and its use.

use std::collections::HashSet;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use cap_std::fs::{Dir, Metadata, MetadataExt};
use globset::{GlobBuilder, GlobMatcher};
use rowferry_job::Connection;
use rowferry_types::{Code, Fault, OrFault, Result, fault};

const GLOB_MARKS: [char; 4] = ['*', '?', '[', '{'];

pub(crate) struct Folder {
    pub(super) connection: Arc<Connection>,
    pub(super) root: Dir,
}

/// Changes when a file is written to or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

impl Stamp {
    /// Stands for this version of the file at `path`. A copy that keeps its time is the same version.
    pub(super) fn mark(&self, path: &Path) -> u128 {
        let version = format!("{} {:?} ", self.size, self.modified);
        rowferry_types::fingerprint([version.as_bytes(), path.as_os_str().as_encoded_bytes()])
    }

    pub(super) fn age(&self) -> Duration {
        let changed = UNIX_EPOCH + Duration::from_secs(self.modified.0.try_into().unwrap_or(0));
        changed.elapsed().unwrap_or_default()
    }
}

impl Folder {
    pub(crate) fn open(connection: Arc<Connection>, path: &Path) -> Result<Self> {
        let root = Dir::open_ambient_dir(path, cap_std::ambient_authority());
        Ok(Self {
            connection,
            root: root
                .map_err(|error| Fault::io(format_args!("open the folder {}", path.display()), &error))?,
        })
    }

    /// Where `path` leads once its links are followed, if the connection permits both. It need not exist.
    pub(super) fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let written = relative(path)?;
        self.connection.check_file(&written)?;
        let mut existing = written.as_path();
        let real = loop {
            match (self.root.canonicalize(Path::new(".").join(existing)), existing.parent()) {
                (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => existing = parent,
                (found, _) => break found.map_err(|error| failed(path, &error))?,
            }
        };
        let real =
            relative(&real.join(written.strip_prefix(existing).or_fault(Code::Internal, "split a path")?))?;
        self.connection.check_file(&real)?;
        Ok(real)
    }

    /// `None` if nothing has that name.
    pub(super) fn stamp(&self, path: &Path) -> Result<Option<Stamp>> {
        match self.root.metadata(path) {
            Ok(metadata) if metadata.is_file() => Ok(Some(metadata.into())),
            Ok(_) => Err(fault!(BadJob, "`{}` is not an ordinary file; name a file", path.display())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(path, &error)),
        }
    }

    pub(super) fn file(&self, path: &Path) -> Result<File> {
        self.root.open(path).map(cap_std::fs::File::into_std).map_err(|error| failed(path, &error))
    }

    /// The files that a path or glob names, resolved and in order.
    pub(super) fn matching(&self, pattern: &str) -> Result<Vec<(PathBuf, Stamp)>> {
        let path = relative(Path::new(pattern))?;
        let mut paths = Vec::new();
        let is_glob = pattern.contains(GLOB_MARKS) && !self.root.exists(&path);
        if !is_glob {
            paths.push(path);
        } else {
            self.walk(Path::new(""), &Pattern::new(&path)?, &mut HashSet::new(), &mut paths)?;
            paths.sort();
        }
        let missing = || fault!(NotFound, "there is no such file in the connection's folder; check the name");
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for path in paths {
            let real = self.resolve(&path)?;
            let stamp = self
                .stamp(&real)?
                .ok_or_else(|| if is_glob { missing().within(path.display()) } else { missing() })?;
            // A file is read once, however many links lead to it.
            files.extend(seen.insert(real.clone()).then_some((real, stamp)));
        }
        if files.is_empty() {
            return Err(missing());
        }
        Ok(files)
    }

    /// As in a shell, a glob passes over names that start with a dot: they are files still being written.
    fn walk(
        &self,
        folder: &Path,
        pattern: &Pattern,
        seen: &mut HashSet<PathBuf>,
        found: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let here = Path::new(".").join(folder);
        if !seen.insert(self.root.canonicalize(&here).map_err(|error| failed(folder, &error))?) {
            return Ok(());
        }
        for entry in self.root.read_dir(here).map_err(|error| failed(folder, &error))? {
            let name = entry.map_err(|error| failed(folder, &error))?.file_name();
            let path = folder.join(&name);
            let (is_match, leads_on) = (pattern.whole.is_match(&path), pattern.leads_through(&path));
            if name.as_encoded_bytes().starts_with(b".") && !pattern.literal.starts_with(&path)
                || !is_match && !leads_on
            {
                continue;
            }
            let is_folder = match self.root.metadata(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(failed(&path, &error)),
                metadata => metadata.is_ok_and(|metadata| metadata.is_dir()),
            };
            if is_folder && leads_on {
                self.walk(&path, pattern, seen, found)?;
            } else if !is_folder && is_match {
                found.push(path);
            }
        }
        Ok(())
    }
}

struct Pattern {
    literal: PathBuf,
    whole: GlobMatcher,
    /// One for each of the pattern's folders, matching the path up to it.
    folders: Vec<GlobMatcher>,
}

impl Pattern {
    fn new(pattern: &Path) -> Result<Self> {
        let compile = |part: &Path| {
            let glob = GlobBuilder::new(&part.to_string_lossy()).literal_separator(true).build();
            glob.map(|glob| glob.compile_matcher()).or_fault(Code::BadJob, "read `files`")
        };
        let folders = pattern
            .ancestors()
            .skip(usize::from(!pattern.ends_with("**")))
            .map(compile)
            .collect::<Result<_>>()?;
        Ok(Self { literal: pattern.to_owned(), whole: compile(pattern)?, folders })
    }

    fn leads_through(&self, path: &Path) -> bool {
        self.folders.iter().any(|folder| folder.is_match(path))
    }
}

fn relative(path: &Path) -> Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| if matches!(part, Component::Normal(_)) { Ok(part) } else { Err(outside(path)) })
        .collect()
}

fn outside(path: &Path) -> Fault {
    fault!(
        Denied,
        "`{}` leads outside the connection's folder; use a path inside it, without `..` or an absolute link",
        path.display()
    )
}

pub(super) fn failed(path: &Path, error: &std::io::Error) -> Fault {
    // An escape is the one refusal that does not come from the kernel.
    if error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
        outside(path)
    } else {
        Fault::io(format_args!("open `{}`", path.display()), error)
    }
}
