//! A bucket as one step uses it: its client, and the requests that both reading and writing need.
//!
//! The library `object_store` is async and the callers here block, so each request is run to completion on the agent's
//! runtime.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path as Key;
use object_store::{Error, HeaderMap, HeaderValue, ObjectMeta, ObjectStoreExt};
use rowferry_connector::ConnectionSettings;
use rowferry_core::{Result, fault};
use rowferry_formats::CheckCancelled;
use rowferry_formats::storage::StoredFile;
use rowferry_formats::storage::glob::relative;
use tokio::runtime::Handle;

use crate::address::{BucketAddress, Cloud};
use crate::client::{BucketClient, build_client};
use crate::errors::classify_error;

const GENERATION_MATCH: &str = "x-goog-if-generation-match";
/// How often a long transfer checks whether its step has been cancelled.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Bucket {
    pub connection: Arc<ConnectionSettings>,
    pub address: BucketAddress,
    pub client: Arc<dyn BucketClient>,
    /// The folder for local copies of objects.
    pub scratch: PathBuf,
    runtime: Handle,
}

impl Bucket {
    pub(crate) fn open(
        connection: Arc<ConnectionSettings>,
        address: BucketAddress,
        scratch: PathBuf,
    ) -> Result<Self> {
        let client = build_client(&address, HeaderMap::new())?;
        Ok(Self { connection, address, client, scratch, runtime: Handle::current() })
    }

    /// The object's key for a path within the connection.
    pub(crate) fn key(&self, path: &Path) -> Result<Key> {
        Key::parse(Path::new(&self.address.prefix).join(path).to_string_lossy())
            .map_err(|error| classify_error(error.into()))
    }

    pub(crate) fn block_on<T>(&self, request: impl Future<Output = T>) -> T {
        self.runtime.block_on(request)
    }

    /// Waits for a long transfer, but abandons it soon after the step is cancelled.
    pub(crate) fn wait<T>(
        &self,
        check_cancelled: CheckCancelled<'_>,
        transfer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.block_on(async {
            let mut transfer = std::pin::pin!(transfer);
            loop {
                match tokio::time::timeout(CHECK_INTERVAL, &mut transfer).await {
                    Ok(done) => break done,
                    Err(_) => check_cancelled()?,
                }
            }
        })
    }

    /// Fetches the object's current metadata, or `None` if it is missing. It fails if the connection forbids the path.
    pub(crate) fn stat(&self, path: &Path) -> Result<Option<StoredFile>> {
        let path = relative(path)?;
        self.connection.check_file(&path)?;
        match self.block_on(self.client.head(&self.key(&path)?)) {
            Ok(object) => Ok(Some(stored_file(path, object))),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(classify_error(error)),
        }
    }

    /// A client that sends these headers with every request.
    pub(crate) fn client_with(&self, headers: HeaderMap) -> Result<Arc<dyn BucketClient>> {
        if headers.is_empty() { Ok(Arc::clone(&self.client)) } else { build_client(&self.address, headers) }
    }

    /// The header with which a request succeeds only while the object is `old`, or is missing if that is `None`.
    /// The library itself cannot put a condition on completing a multipart upload, on a copy or on a removal.
    pub(crate) fn precondition(&self, old: Option<&StoredFile>) -> Result<HeaderMap> {
        let (name, value) = match (self.address.cloud, old) {
            (Cloud::Google, None) => (GENERATION_MATCH, Some("0")),
            (Cloud::Google, Some(old)) => (GENERATION_MATCH, old.version.as_deref()),
            (_, None) => ("if-none-match", Some("*")),
            (_, Some(old)) => ("if-match", old.e_tag.as_deref()),
        };
        let value = value.and_then(|value| HeaderValue::from_str(value).ok()).ok_or_else(|| {
            fault!(
                Unsupported,
                "the storage service gives the object no version, so another writer's rows could be lost"
            )
            .with_hint("use one that does")
        })?;
        let mut headers = HeaderMap::new();
        headers.insert(name, value);
        Ok(headers)
    }
}

/// Describes an object whose path within the connection is `path`.
pub(crate) fn stored_file(path: PathBuf, object: ObjectMeta) -> StoredFile {
    StoredFile {
        path,
        size: object.size,
        modified: object.last_modified.into(),
        created: None,
        stamp: None,
        version: object.version,
        e_tag: object.e_tag,
    }
}
