//! A folder as a load's target. Each load adds files called *parts*, and commits by creating the folder's next
//! *manifest*. The folder's rows are those of the parts that its newest manifest lists, and no others.
//!
//! Manifests are `_manifests/NUMBER.json`. Parts are `part-NUMBER-ATTEMPT-INDEX.EXTENSION`, with the number of the
//! manifest that they were written for.
//!
//! A manifest also holds the *ledger*, the last batch that each load has committed. A *draft* is a file that is not yet
//! visible, and `await_permit` waits for the coordinator's consent to commit.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use rowferry_core::terms::REPLACE;
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::storage::{
    DraftDestination, DraftFile, FileStore, StoredFile, changed_by_another, changed_while_read,
};
use super::{CheckCancelled, layouts, unwritable};

pub(super) const MANIFESTS: &str = "_manifests";
const VERSION: u32 = 1;
/// Old manifests are kept so that a slow writer cannot take one of their numbers again.
const KEPT_MANIFESTS: u64 = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u32,
    pub format: String,
    /// The format's options without which the parts would read differently.
    pub options: BTreeMap<String, String>,
    pub columns: Vec<String>,
    pub parts: Vec<Part>,
    /// The last batch of each load, as JSON that only the load understands.
    pub ledger: Box<RawValue>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub file: String,
    pub rows: u64,
    pub bytes: u64,
}

/// A folder of parts, as it was when it was opened.
pub(super) struct Parts {
    folder: PathBuf,
    /// The number of the newest manifest, or 0 if there is none.
    number: u64,
    pub manifest: Option<Manifest>,
    manifest_file: Option<StoredFile>,
}

/// The folder's manifests with their numbers, oldest first.
fn list_manifests(store: &(dyn FileStore + 'static), folder: &Path) -> Result<Vec<(u64, StoredFile)>> {
    let files = store.list(&folder.join(MANIFESTS), "*.json")?.into_iter();
    Ok(files.filter_map(|file| Some((file.name().strip_suffix(".json")?.parse().ok()?, file))).collect())
}

/// The number of the manifest that a part was written for. It is `None` for a file that rowferry did not name.
pub(super) fn number_of(part: &StoredFile) -> Option<u64> {
    let (number, rest) = part.name().strip_prefix("part-")?.split_once('-')?;
    let is_own_name = number.len() == 10 && rest.find('-') == Some(16);
    if is_own_name { number.parse().ok() } else { None }
}

impl Manifest {
    pub(super) fn new(
        format: &str,
        options: BTreeMap<String, String>,
        columns: Vec<String>,
        parts: Vec<Part>,
        ledger: String,
    ) -> Result<Self> {
        let ledger = RawValue::from_string(ledger).or_fault(Code::Internal, "write a ledger")?;
        Ok(Self { version: VERSION, format: format.into(), options, columns, parts, ledger })
    }
}

impl Parts {
    /// Reads the folder's newest manifest, if it has any.
    pub(super) fn open(
        store: &(dyn FileStore + 'static),
        folder: &Path,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Self> {
        let Some((number, file)) = list_manifests(store, folder)?.pop() else {
            return Ok(Self { folder: folder.into(), number: 0, manifest: None, manifest_file: None });
        };
        let contents = BufReader::new(store.open(&file, check_cancelled)?);
        match serde_json::from_reader::<_, Manifest>(contents) {
            Ok(manifest) if manifest.version == VERSION => Ok(Self {
                folder: folder.into(),
                number,
                manifest: Some(manifest),
                manifest_file: Some(file),
            }),
            Err(error) if error.is_io() => {
                Err(Fault::io(format_args!("read {}", file.path.display()), &error.into()))
            }
            _ => Err(fault!(Unsupported, "cannot read {}", file.path.display())
                .with_hint("upgrade this agent if a newer one wrote it, or else restore it")),
        }
    }

    /// The files that hold the folder's rows. Without a manifest, they are the files that another program has written,
    /// except those whose names start with `_`, which such programs use for their own notes.
    pub(super) fn files(&self, store: &(dyn FileStore + 'static)) -> Result<Vec<StoredFile>> {
        let mut present = store.list(&self.folder, "[!_]*")?;
        let Some(manifest) = &self.manifest else {
            present.retain(|file| number_of(file).is_none());
            present.extend(layouts::files_in_partitions(store, &self.folder)?);
            return Ok(present);
        };
        let by_name: HashMap<&str, &StoredFile> = present.iter().map(|file| (file.name(), file)).collect();
        let mut files = Vec::new();
        for part in &manifest.parts {
            match by_name.get(part.file.as_str()) {
                Some(file) if file.size == part.bytes => files.push((*file).clone()),
                _ if self.has_newer_manifest(store)? => return Err(changed_while_read()),
                _ => {
                    return Err(fault!(Corrupt, "the part {} is missing or has changed", part.file)
                        .with_hint(format!("restore it, or load the folder anew with {REPLACE}")));
                }
            }
        }
        Ok(files)
    }

    fn has_newer_manifest(&self, store: &(dyn FileStore + 'static)) -> Result<bool> {
        Ok(list_manifests(store, &self.folder)?.pop().is_some_and(|(newest, _)| newest > self.number))
    }

    /// The manifest's last part, if it is still there. A consumer of the folder may have deleted it.
    pub(super) fn last_part(&self, store: &(dyn FileStore + 'static)) -> Result<Option<StoredFile>> {
        let Some(part) = self.manifest.as_ref().and_then(|manifest| manifest.parts.last()) else {
            return Ok(None);
        };
        let (_, file) = store.find(&self.folder.join(&part.file))?;
        Ok(file)
    }

    /// Returns the name of a new part, and the path that the name leads to. `attempt` has 16 characters.
    pub(super) fn name_new_part(
        &self,
        store: &(dyn FileStore + 'static),
        attempt: &str,
        index: usize,
        extension: &str,
    ) -> Result<(String, PathBuf)> {
        let name = format!("part-{:010}-{attempt}-{index:05}.{extension}", self.number + 1);
        let (path, _) = store.find(&self.folder.join(&name))?;
        Ok((name, path))
    }

    /// Publishes `new_parts`, which are the last ones that `manifest` lists, and then the manifest. Afterwards it
    /// deletes the parts that are no longer listed, and old manifests.
    pub(super) fn commit(
        &self,
        store: &(dyn FileStore + 'static),
        manifest: &Manifest,
        new_parts: Vec<Box<dyn DraftFile + '_>>,
        check_cancelled: CheckCancelled<'_>,
        await_permit: CheckCancelled<'_>,
    ) -> Result<()> {
        let number = self.number + 1;
        let (kept, added) = manifest.parts.split_at(manifest.parts.len() - new_parts.len());
        let (path, _) = store.find(&self.folder.join(MANIFESTS).join(format!("{number:010}.json")))?;
        let model = if kept.is_empty() { self.manifest_file.as_ref() } else { None };
        let destination = DraftDestination { path: &path, target: MANIFESTS, model };
        // The parts to delete are listed before the commit, since afterwards a later run may have recreated the folder.
        let earlier_parts = store.list(&self.folder, "part-*").unwrap_or_default();

        if let Err(fault) = publish(store, destination, manifest, new_parts, check_cancelled, await_permit) {
            if fault.code != Code::CommitUnknown {
                for part in added {
                    // A part that stays is removed after the next commit.
                    let _ = store.remove(&self.folder.join(&part.file));
                }
            }
            return Err(fault);
        }

        let manifests =
            list_manifests(store, &self.folder).map_err(|fault| fault.with_code(Code::CommitUnknown))?;
        // If this many later loads have committed, another manifest may have had this number, and been deleted since.
        if manifests.last().is_some_and(|(newest, _)| *newest >= number + KEPT_MANIFESTS) {
            return Err(changed_by_another().with_code(Code::CommitUnknown));
        }

        // The load is committed, whether or not these removals work.
        let listed: HashSet<&str> = manifest.parts.iter().map(|part| part.file.as_str()).collect();
        for part in earlier_parts {
            if number_of(&part).is_some_and(|written_for| written_for <= number)
                && !listed.contains(part.name())
            {
                let _ = store.remove(&part.path);
            }
        }
        for (old_number, file) in manifests {
            if old_number + KEPT_MANIFESTS <= number {
                let _ = store.remove(&file.path);
            }
        }
        Ok(())
    }

    /// All files that loads have written. The manifests come last, so that a removal which is cut off leaves the
    /// ledger.
    pub(super) fn own_files(&self, store: &(dyn FileStore + 'static)) -> Result<Vec<StoredFile>> {
        let mut files = store.list(&self.folder, "part-*")?;
        files.retain(|part| number_of(part).is_some());
        files.extend(list_manifests(store, &self.folder)?.into_iter().map(|(_, file)| file));
        Ok(files)
    }
}

/// Writes the manifest as a draft, publishes the new parts, and then publishes the manifest, which is the commit.
fn publish(
    store: &dyn FileStore,
    destination: DraftDestination<'_>,
    manifest: &Manifest,
    new_parts: Vec<Box<dyn DraftFile + '_>>,
    check_cancelled: CheckCancelled<'_>,
    await_permit: CheckCancelled<'_>,
) -> Result<()> {
    let draft = store.draft(destination)?;
    let json = serde_json::to_vec(manifest).or_fault(Code::Internal, "write a manifest")?;
    if let Err(error) = draft.handle()?.write_all(&json) {
        return Err(if draft.is_lost() { changed_by_another() } else { unwritable(error) });
    }
    for part in new_parts {
        // Readers ignore a part until its manifest exists. So `check_cancelled` stands in for the permit, and a part
        // whose fate is unknown has still committed nothing. `None` says that no file may have its name yet.
        match part.publish(None, check_cancelled, check_cancelled) {
            Err(fault) if fault.code == Code::CommitUnknown => return Err(fault.with_code(Code::Unreachable)),
            published => published?,
        }
    }
    draft.publish(None, check_cancelled, await_permit)
}
