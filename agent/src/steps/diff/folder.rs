//! The folder in which an agent keeps the copies of its diffs, as `JOB/STEP/ID.copy`. A *kept copy* has the rows of one
//! table as a diff last sent them. Only the agent's own user can enter the folder.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rowferry_core::{Fault, Result, blocking, check_name, failpoint};
use rowferry_platform::folders::{create_private, sync};

use super::copy::file_name;

pub(crate) struct KeptCopies {
    root: PathBuf,
    /// The diffs that have a folder, each as `JOB/STEP`.
    names: Mutex<BTreeSet<String>>,
}

/// Lists the names in a folder. A folder that cannot be read has none.
fn entries(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

impl KeptCopies {
    /// Looks at what an earlier process has left in `root`, which is made only when a diff needs it. This blocks.
    pub(crate) fn open(root: PathBuf) -> Self {
        let mut names = BTreeSet::new();
        for job in entries(&root) {
            names.extend(entries(&root.join(&job)).iter().map(|step| format!("{job}/{step}")));
        }
        Self { root, names: Mutex::new(names) }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lists the diffs that may have copies, each as `JOB/STEP`.
    pub(crate) fn names(&self) -> Vec<String> {
        self.lock().iter().cloned().collect()
    }

    /// Returns the folder of `JOB` or `JOB/STEP`. The names come from the coordinator, and must not lead elsewhere.
    pub(super) fn folder(&self, name: &str) -> Result<PathBuf> {
        for part in name.split('/') {
            check_name("job or step", part)?;
        }
        Ok(self.root.join(name))
    }

    /// Makes the folder of the diff `JOB/STEP` ready for a run. The coordinator has stored the position that names the
    /// copies `in_use`, so all others are older, or were left by attempts that have failed, and are removed.
    pub(super) async fn prepare(&self, name: &str, in_use: &[String]) -> Result<()> {
        let folder = self.folder(name)?;
        let in_use: BTreeSet<String> = in_use.iter().map(|id| file_name(id)).collect();
        self.lock().insert(name.into());
        blocking(move || {
            let failed = |error| Fault::io(format_args!("prepare {}", folder.display()), &error);
            create_durably(&folder).map_err(failed)?;
            for file in entries(&folder).iter().filter(|file| !in_use.contains(*file)) {
                unless_missing(std::fs::remove_file(folder.join(file))).map_err(failed)?;
            }
            Ok(())
        })
        .await
    }

    /// Removes the copies of the diff `JOB/STEP` that a stored position has `replaced`. A coordinator that is restored to
    /// the position before must not find them, since the target has moved on.
    pub(super) async fn release(&self, name: &str, replaced: &[String]) -> Result<()> {
        let folder = self.folder(name)?;
        let replaced: BTreeSet<String> = replaced.iter().map(|id| file_name(id)).collect();
        blocking(move || {
            for file in entries(&folder).iter().filter(|file| replaced.contains(*file)) {
                failpoint("diff.releasing");
                unless_missing(std::fs::remove_file(folder.join(file)))
                    .map_err(|error| Fault::io(format_args!("clean up {}", folder.display()), &error))?;
            }
            Ok(())
        })
        .await
    }

    /// Removes the copies of the diff `JOB/STEP`, or of all diffs of `JOB`. A failure only wastes space, and is logged.
    pub(crate) async fn remove(&self, name: String) {
        let Ok(folder) = self.folder(&name) else { return };
        let job_folder = self.root.join(name.split('/').next().unwrap_or_default());
        let removal = blocking(move || {
            unless_missing(std::fs::remove_dir_all(&folder))
                .map_err(|error| Fault::io(format_args!("remove {}", folder.display()), &error))?;
            // This fails, as it should, while the job has other diffs.
            let _ = std::fs::remove_dir(job_folder);
            Ok(())
        });
        match removal.await {
            Ok(()) => self.lock().retain(|held| !Path::new(held).starts_with(&name)),
            Err(fault) => tracing::warn!("{fault}"),
        }
    }
}

fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Makes a private folder and those above it, such that they outlast a power cut.
fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    match create_private(folder) {
        // Another diff has just made it.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created.and_then(|()| sync(parent)),
    }
}
