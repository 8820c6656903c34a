//! The folder or bucket that holds a work store's files, and the meaning of its errors.
//!
//! The work store keeps work tables, the rows that steps hand to each other, as Parquet files called *segments*.

use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt};
use rowferry_core::{Fault, Result, blocking, fault};

use crate::manifest::{IF_LOST, SegmentInfo};
use crate::segment::Segment;
use crate::table_id::TableId;

#[derive(Clone)]
pub(crate) struct Objects {
    pub client: Arc<dyn ObjectStore>,
    pub medium: Medium,
}

#[derive(Clone)]
pub(crate) enum Medium {
    Folder(std::path::PathBuf),
    /// A bucket, with its connector's function for turning the service's errors into faults.
    Bucket(fn(Error) -> Fault),
}

impl Objects {
    /// Turns an error of `object_store` into a fault, with advice that suits a folder or a bucket.
    pub(crate) fn classify(&self, error: Error) -> Fault {
        match (&self.medium, error) {
            (_, Error::NotFound { .. }) => {
                fault!(NotFound, "the work table is not in the store").with_hint(IF_LOST)
            }
            (Medium::Bucket(classify), error) => classify(error).within("the work store"),
            (Medium::Folder(_), error) => {
                fault!(Storage, "the work store failed: {error}").with_hint("check the disk that holds it")
            }
        }
    }

    pub(crate) async fn read(&self, path: &Path) -> Result<Bytes> {
        let object = self.client.get(path).await.map_err(|error| self.classify(error))?;
        object.bytes().await.map_err(|error| self.classify(error))
    }

    /// Writes a file in place of any other at this path, and returns once it is durable.
    pub(crate) async fn write(&self, path: &Path, bytes: Bytes) -> Result<()> {
        self.client.put(path, bytes.into()).await.map_err(|error| self.classify(error))?;
        Ok(())
    }

    /// Reads a segment, and checks it against its hash.
    pub(crate) async fn read_segment(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        self.read_segment_at(&table.segment_path(info), info).await
    }

    pub(crate) async fn read_segment_at(&self, path: &Path, info: SegmentInfo) -> Result<Segment> {
        let bytes = self.read(path).await?;
        blocking(move || Segment::verified(info, bytes).map_err(|fault| fault.with_hint(IF_LOST))).await
    }
}
