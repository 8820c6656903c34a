//! A bucket as a [`FileStore`], through which formats read and write its objects. A *folder* here is a prefix of keys.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use futures::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{Error, GetOptions, ObjectStoreExt};
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Code, Result, fault};
use rowferry_formats::CheckCancelled;
use rowferry_formats::storage::glob::{Pattern, relative};
use rowferry_formats::storage::{
    DraftDestination, DraftFile, FileStore, Forbidden, StoredFile, changed_while_read, scratch_fault,
};
use tempfile::{NamedTempFile, TempPath};

use crate::address::Cloud;
use crate::bucket::{Bucket, stored_file};
use crate::errors::classify_error;
use crate::listing::{Listed, list};
use crate::upload::ObjectDraft;

pub(crate) struct BucketStore {
    bucket: Bucket,
    /// The local copy of each version that has been opened. The key is the file's fingerprint. A file is read more than
    /// once, and downloaded only once.
    downloads: Mutex<HashMap<u128, TempPath>>,
    /// For each folder that has been listed, the folders below it that have objects. `holds` needs no request for a
    /// folder that is absent here.
    subfolders: Mutex<HashMap<PathBuf, HashSet<PathBuf>>>,
}

impl BucketStore {
    pub(crate) fn new(bucket: Bucket) -> Self {
        Self { bucket, downloads: Mutex::default(), subfolders: Mutex::default() }
    }

    /// Copies exactly this version of an object into the scratch folder.
    fn download(&self, file: &StoredFile, check_cancelled: CheckCancelled<'_>) -> Result<TempPath> {
        let bucket = &self.bucket;
        let mut copy = NamedTempFile::new_in(&bucket.scratch).map_err(scratch_fault)?;
        let options = GetOptions { if_match: file.e_tag.clone(), ..GetOptions::default() };
        let failed = |error| match classify_error(error) {
            fault if matches!(fault.code, Code::Conflict | Code::NotFound) => changed_while_read(),
            fault => fault,
        };
        bucket.wait(check_cancelled, async {
            let object = bucket.client.get_opts(&bucket.key(&file.path)?, options).await.map_err(failed)?;
            let mut chunks = object.into_stream();
            let mut size = 0;
            while let Some(chunk) = chunks.try_next().await.map_err(failed)? {
                copy.write_all(&chunk).map_err(scratch_fault)?;
                size += chunk.len() as u64;
            }
            if size == file.size { Ok(()) } else { Err(changed_while_read()) }
        })?;
        Ok(copy.into_temp_path())
    }

    /// The path within the connection for an object's key.
    fn path_of(&self, key: &str) -> PathBuf {
        Path::new(key).strip_prefix(self.root()).map(Path::to_owned).unwrap_or_default()
    }
}

impl FileStore for BucketStore {
    /// Returns where `path` leads, and the file there if there is one.
    fn find(&self, path: &Path) -> Result<(PathBuf, Option<StoredFile>)> {
        Ok((relative(path)?, self.bucket.stat(path)?))
    }

    /// Lists the objects that match a glob, sorted by path. One that the connection forbids is skipped or is an error,
    /// as `forbidden` says.
    fn matching(&self, pattern: &Path, forbidden: Forbidden) -> Result<Vec<StoredFile>> {
        let bucket = &self.bucket;
        let pattern = Pattern::new(pattern)?;
        let mut files = Vec::new();
        let mut folders = HashSet::new();
        let mut unusable_key = None;
        let visit = |listed| {
            match listed {
                Listed::Object(object) => {
                    let key = Path::new(object.location.as_ref());
                    if key.parent().is_some_and(|parent| !folders.contains(parent)) {
                        folders.extend(key.ancestors().skip(1).map(Path::to_owned));
                    }
                    let path = self.path_of(object.location.as_ref());
                    // Web consoles make an empty object for each folder, which is no file.
                    if pattern.matches(&path) && (object.size > 0 || path.extension().is_some()) {
                        files.push(stored_file(path, object));
                    }
                }
                Listed::Unusable(key) if pattern.matches(&self.path_of(&key)) => unusable_key = Some(key),
                Listed::Unusable(_) => {}
            }
            ControlFlow::Continue(())
        };
        bucket.block_on(list(bucket.client.as_ref(), &bucket.key(pattern.start())?, visit))?;
        if let Some(key) = unusable_key {
            return Err(fault!(
                Unsupported,
                "the object {key:?} has a control character or an empty part in its name"
            )
            .with_hint(in_job_or_copy(
                "rename it, or narrow `files`",
                "rename it, or narrow the source's pattern",
            )));
        }
        let start = self.root().join(pattern.start());
        self.subfolders.lock().unwrap_or_else(PoisonError::into_inner).insert(start, folders);
        files.sort_by(|a, b| a.path.cmp(&b.path));
        if forbidden == Forbidden::Skip {
            files.retain(|file| bucket.connection.check_file(&file.path).is_ok());
        }
        for file in &files {
            bucket.connection.check_file(&file.path)?;
        }
        Ok(files)
    }

    /// Opens the local copy of an object, which is downloaded on first use.
    fn open(&self, file: &StoredFile, check_cancelled: CheckCancelled<'_>) -> Result<File> {
        let mut downloads = self.downloads.lock().unwrap_or_else(PoisonError::into_inner);
        let copy = match downloads.remove(&file.mark()) {
            Some(copy) => copy,
            None => self.download(file, check_cancelled)?,
        };
        File::open(downloads.entry(file.mark()).or_insert(copy)).map_err(scratch_fault)
    }

    /// Always false: a download requests one exact version, and its local copy cannot change.
    fn has_changed(&self, _: &StoredFile) -> Result<bool> {
        Ok(false)
    }

    /// Frees the local copy that `open` has downloaded.
    fn release(&self, file: &StoredFile) {
        self.downloads.lock().unwrap_or_else(PoisonError::into_inner).remove(&file.mark());
    }

    /// Where the connection's folder lies in its bucket.
    fn root(&self) -> &Path {
        Path::new(&self.bucket.address.prefix)
    }

    /// Whether a non-empty object below `folder` has `text` in its name. A folder that the connection may not list
    /// counts as empty.
    fn holds(&self, folder: &Path, text: &str) -> Result<bool> {
        let subfolders = self.subfolders.lock().unwrap_or_else(PoisonError::into_inner);
        if subfolders.iter().any(|(listed, below)| folder.starts_with(listed) && !below.contains(folder)) {
            return Ok(false);
        }
        let folder = Key::parse(folder.to_string_lossy()).map_err(|error| classify_error(error.into()))?;
        let mut is_found = false;
        let visit = |listed| {
            if let Listed::Object(object) = listed {
                is_found =
                    object.size > 0 && object.location.filename().is_some_and(|name| name.contains(text));
            }
            if is_found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        match self.bucket.block_on(list(self.bucket.client.as_ref(), &folder, visit)) {
            Err(fault) if fault.code != Code::AuthFailed => Err(fault),
            _ => Ok(is_found),
        }
    }

    /// Begins a draft: a file that nobody sees until it is published.
    fn draft(&self, destination: DraftDestination<'_>) -> Result<Box<dyn DraftFile + '_>> {
        Ok(Box::new(ObjectDraft::new(&self.bucket, destination)?))
    }

    /// Removes a file. A missing file is not an error.
    fn remove(&self, path: &Path) -> Result<()> {
        match self.bucket.block_on(self.bucket.client.delete(&self.bucket.key(path)?)) {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(classify_error(error)),
        }
    }

    /// Deletes the object, unless it is no longer the version `file`. `await_permit` waits for the coordinator's
    /// consent.
    fn remove_version(
        &self,
        file: &StoredFile,
        _: CheckCancelled<'_>,
        await_permit: CheckCancelled<'_>,
    ) -> Result<()> {
        let bucket = &self.bucket;
        await_permit()?;
        let Some(present) = bucket.stat(&file.path)? else { return Ok(()) };
        // A listing and a HEAD request give the time with different precision, so only its seconds are compared.
        if present.e_tag != file.e_tag || present.seconds() != file.seconds() {
            return Ok(());
        }
        // The library removes Azure's blobs in batches, which take no condition.
        if bucket.address.cloud == Cloud::Azure {
            return self.remove(&file.path);
        }
        let conditional = bucket.client_with(bucket.precondition(Some(&present))?)?;
        match bucket.block_on(conditional.delete(&bucket.key(&file.path)?)).map_err(classify_error) {
            Err(fault) if matches!(fault.code, Code::NotFound | Code::Conflict) => Ok(()),
            Err(fault) if fault.code == Code::Unsupported => self.remove(&file.path),
            done => done,
        }
    }
}
