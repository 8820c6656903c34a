//! The work store, which keeps work tables in a folder or a bucket. The coordinator owns it, and agents reach it
//! through the coordinator, or directly if it is shared.
//!
//! A work table is a series of Parquet files called *segments*. Storing its *manifest*, which lists them, *seals* it.
//! The calls to `failpoint` mark where tests can crash the process.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use rowferry_core::{Code, Fault, OrFault, Result, RunId, blocking, failpoint, fault};

use crate::checkpoint::{Checkpoint, Resumed};
use crate::growing::{GrowingTable, UnsealedTables};
use crate::manifest::{Manifest, SegmentInfo};
use crate::objects::{Medium, Objects};
use crate::owner::{self, Owner};
use crate::partial::PartialSegment;
use crate::resume;
use crate::segment::Segment;
use crate::slices::{self, Slices};
use crate::table_id::{TableId, TableKind};
use crate::tables::WorkTables;

/// Each check of a segment and each copy is a round trip to a bucket, so several run at once.
const CHECKS_AT_ONCE: usize = 16;
const COPIES_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct WorkStore {
    objects: Objects,
    /// The store's URL, which ends in a slash. Only a store that other hosts can reach has one.
    url: Option<String>,
    unsealed: Arc<UnsealedTables>,
}

impl WorkStore {
    /// Opens a store in a local folder, and creates the folder if it is missing.
    pub fn in_folder(folder: &std::path::Path) -> Result<Self> {
        std::fs::create_dir_all(folder)
            .map_err(|error| Fault::io(format_args!("create {}", folder.display()), &error))?;
        let files =
            LocalFileSystem::new_with_prefix(folder).or_fault(Code::Storage, "open the work store")?;
        let client = Arc::new(files.with_fsync(true).with_automatic_cleanup(true));
        let objects = Objects { client, medium: Medium::Folder(folder.into()) };
        Ok(Self { objects, url: None, unsealed: Arc::default() })
    }

    /// Opens a store in a folder that other hosts have mounted at the same absolute path.
    pub fn in_shared_folder(folder: &std::path::Path) -> Result<Self> {
        let url = url::Url::from_directory_path(folder).ok().map(Into::into);
        Ok(Self { url, ..Self::in_folder(folder)? })
    }

    /// Opens a store below `prefix` in the bucket that `client` reaches. `classify` turns its errors into faults.
    pub fn in_bucket(
        client: Arc<dyn ObjectStore>,
        bucket_url: &str,
        prefix: &str,
        classify: fn(Error) -> Fault,
    ) -> Self {
        let prefix = Path::from(prefix);
        let mut url = format!("{bucket_url}/");
        for part in prefix.parts() {
            url += &part.as_ref().replace('%', "%25");
            url.push('/');
        }
        let client = Arc::new(PrefixStore::new(client, prefix));
        let objects = Objects { client, medium: Medium::Bucket(classify) };
        Self { objects, url: Some(url), unsealed: Arc::default() }
    }

    /// Returns the same store with its own list of unsealed tables, for a writer whose tables no reader in this process
    /// reads before their seal. What the list holds is then freed together with the writer.
    #[must_use]
    pub fn unfollowed(&self) -> Self {
        Self { unsealed: Arc::default(), ..self.clone() }
    }

    pub fn url(&self) -> Option<&str> {
        self.url.as_deref()
    }

    /// Whether other hosts can reach the store.
    pub fn is_shared(&self) -> bool {
        self.url.is_some()
    }

    /// The URL at which other systems find a segment, if the store is shared.
    pub fn url_of(&self, table: &TableId, info: SegmentInfo) -> Option<String> {
        Some(format!("{}{}", self.url.as_ref()?, table.segment_path(info)))
    }

    /// The coordinator that has claimed the store, if any has.
    pub async fn owner(&self) -> Result<Option<Owner>> {
        owner::read(&self.objects).await
    }

    /// Makes the store this owner's, and fails if it is another's.
    pub async fn claim(&self, owner: &Owner) -> Result<()> {
        owner::claim(&self.objects, owner).await
    }

    /// Whether the store holds anything.
    pub async fn is_used(&self) -> Result<bool> {
        match self.objects.client.list(None).try_next().await {
            Ok(first) => Ok(first.is_some()),
            // `object_store` gives a failed listing no error kind, so only the service's own words show a missing
            // bucket.
            Err(error) if error.to_string().contains("NoSuchBucket") => Err(owner::no_bucket()),
            Err(error) => Err(self.objects.classify(error)),
        }
    }

    /// Copies everything into `other`, and returns the number of bytes. It may be repeated.
    pub async fn copy_to(&self, other: &Self) -> Result<u64> {
        let copy = async |path: Path| {
            let bytes = self.objects.read(&path).await?;
            let size = bytes.len() as u64;
            other.objects.write(&path, bytes).await?;
            Ok(size)
        };
        let listed = self.objects.client.list(None).map_err(|error| self.objects.classify(error));
        let copies = listed.map_ok(|object| copy(object.location));
        copies.try_buffer_unordered(COPIES_AT_ONCE).try_fold(0, async |sum, size| Ok(sum + size)).await
    }

    /// Gives `table` this segment if this attempt or an earlier one has stored an undamaged copy, and returns whether
    /// there was such a copy. The writer then need not send it.
    pub async fn adopt(
        &self,
        table: &TableId,
        info: SegmentInfo,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<bool> {
        resume::adopt(&self.objects, &self.unsealed, table, info, checkpoint).await
    }

    /// Returns what has arrived of a segment, in this attempt and in earlier ones.
    pub async fn partial(&self, table: &TableId, info: SegmentInfo) -> Result<PartialSegment> {
        PartialSegment::open(self.objects.clone(), table.partial_folder(info), info).await
    }

    /// Stores a segment of a table that is divided among agents, and returns once it is durable.
    pub async fn put_in_slice(&self, table: &TableId, segment: &Segment) -> Result<()> {
        slices::put(&self.objects, table, segment).await
    }

    /// Completes such a table, once all its segments are stored.
    pub async fn seal_slices(&self, table: &TableId, divided: Slices) -> Result<()> {
        slices::seal(&self.objects, table, divided).await
    }

    /// The runs that have any table of this kind.
    pub async fn runs(&self, kind: TableKind) -> Result<Vec<RunId>> {
        let listing = self.objects.client.list_with_delimiter(Some(&kind.folder())).await;
        let folders = listing.map_err(|error| self.objects.classify(error))?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| folder.filename()?.parse().ok()).collect())
    }

    /// Removes all of a run's tables of this kind, sealed or not.
    pub async fn remove(&self, kind: TableKind, run: &RunId) -> Result<()> {
        self.unsealed.remove_run(run);
        let tables = kind.folder().join(run.as_str());
        let Medium::Folder(root) = &self.objects.medium else {
            let client = &self.objects.client;
            let listed = client.list(Some(&tables)).map_ok(|object| object.location).boxed();
            let removed = client.delete_stream(listed).try_for_each(async |_| Ok(())).await;
            return removed.map_err(|error| self.objects.classify(error));
        };
        // The library's listing would miss the files that a crash has left half written.
        let folder = root.join(tables.as_ref());
        blocking(move || match std::fs::remove_dir_all(&folder) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(Fault::io(format_args!("remove {}", folder.display()), &error))
            }
            _ => Ok(()),
        })
        .await
    }

    /// Fails unless the segment is in the store, with the right size.
    async fn check_stored(&self, table: &TableId, info: SegmentInfo) -> Result<()> {
        match self.objects.client.head(&table.segment_path(info)).await {
            Ok(stored) if stored.size == info.bytes => Ok(()),
            Ok(_) | Err(Error::NotFound { .. }) => {
                Err(fault!(Corrupt, "segment {} never arrived", info.index).with_hint("run the step again"))
            }
            Err(error) => Err(self.objects.classify(error)),
        }
    }
}

#[async_trait]
impl WorkTables for WorkStore {
    /// Stores a segment (one file of a table's rows), and returns once it is durable.
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        let info = segment.info();
        failpoint("segment.storing");
        self.objects.write(&table.segment_path(info), segment.bytes().clone()).await?;
        failpoint("segment.stored");
        resume::record_segment(&self.objects, &self.unsealed, table, info, segment.checkpoint.as_ref()).await
    }

    /// Takes over the segments that an earlier attempt has stored with checkpoints, so that reading can continue after
    /// their last key. `chain` identifies the source table and its columns.
    async fn resume(&self, table: &TableId, chain: u64) -> Result<Resumed> {
        resume::resume(&self.objects, &self.unsealed, table, chain).await
    }

    /// Lets readers in this process start before the seal. `outline` is the manifest without rows and segments.
    async fn announce(&self, table: &TableId, outline: &Manifest) -> Result<bool> {
        self.unsealed.announce(table, outline);
        Ok(true)
    }

    /// Returns a table that is still being written, if this process can follow it.
    fn growing(&self, table: &TableId) -> Option<GrowingTable> {
        self.unsealed.follow(table)
    }

    /// Checks that every listed segment is stored, and then creates the manifest. Repeating the call with the same
    /// manifest succeeds.
    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()> {
        manifest.check()?;
        let listed: Vec<SegmentInfo> = manifest.segments().collect();
        let checks = stream::iter(listed).map(|info| self.check_stored(table, info));
        checks.buffered(CHECKS_AT_ONCE).try_collect::<()>().await?;

        failpoint("table.sealing");
        let json = manifest.to_json()?;
        match self.objects.client.put_opts(&table.manifest_path(), json.into(), PutMode::Create.into()).await
        {
            Ok(_) => failpoint("table.sealed"),
            // This call is a repeat, since the answer to the first one was lost.
            Err(Error::AlreadyExists { .. }) if self.manifest(table).await? == *manifest => {}
            Err(Error::AlreadyExists { .. }) => {
                return Err(fault!(Refused, "the work table is sealed already, with other rows"));
            }
            Err(error) => return Err(self.objects.classify(error)),
        }
        self.unsealed.remove(table);
        Ok(())
    }

    /// Reads the manifest of a complete table, which lists its segments.
    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        match self.objects.read(&table.manifest_path()).await {
            // A table that is divided among agents keeps its files elsewhere.
            Err(fault) if fault.code == Code::NotFound => slices::manifest(&self.objects, table).await,
            json => Manifest::from_json(&json?),
        }
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        match self.objects.read_segment(table, info).await {
            Err(fault) if fault.code == Code::NotFound => slices::get(&self.objects, table, info).await,
            segment => segment,
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use rowferry_data::Rows;

    use super::*;
    use crate::{Part, decode, encode, fetch};

    struct Written {
        folder: tempfile::TempDir,
        store: WorkStore,
        table: TableId,
        batch: RecordBatch,
        segment: Segment,
        manifest: Manifest,
    }

    async fn three_rows() -> Written {
        let batch = RecordBatch::try_from_iter([(
            "n",
            Arc::new(Int64Array::from(vec![1, i64::MIN, i64::MAX])) as ArrayRef,
        )])
        .unwrap();
        let rows = Rows {
            schema: batch.schema(),
            key: vec![],
            batches: futures::stream::iter([Ok(batch.clone())]).boxed(),
        };
        let segment = encode(rows).try_next().await.unwrap().unwrap();
        let part = Part {
            rows: 3,
            segments: vec![segment.info()],
            ..Part::new(None, &batch.schema(), vec![]).unwrap()
        };
        let manifest = Manifest { contents: crate::Contents::Full, parts: vec![part] };
        let folder = tempfile::tempdir().unwrap();
        let store = WorkStore::in_folder(folder.path()).unwrap();
        Written { folder, store, table: "run.0.1".parse().unwrap(), batch, segment, manifest }
    }

    #[tokio::test]
    async fn only_a_complete_table_seals_and_then_it_never_changes() {
        let Written { folder: _folder, store, table, batch, segment, manifest } = three_rows().await;
        let with = |part| Manifest { parts: vec![part], ..manifest.clone() };
        assert_eq!(store.seal(&table, &manifest).await.unwrap_err().code, Code::Corrupt);
        store.put(&table, &segment).await.unwrap();
        assert_eq!(
            store.seal(&table, &with(Part { rows: 4, ..manifest.parts[0].clone() })).await.unwrap_err().code,
            Code::Corrupt
        );
        assert_eq!(store.manifest(&table).await.unwrap_err().code, Code::NotFound);

        store.seal(&table, &manifest).await.unwrap();
        store.seal(&table, &manifest).await.unwrap();
        let emptied = with(Part { rows: 0, segments: vec![], ..manifest.parts[0].clone() });
        assert_eq!(store.seal(&table, &emptied).await.unwrap_err().code, Code::Refused);

        let listed = futures::stream::iter(manifest.parts[0].segments.clone()).map(Ok).boxed();
        let segments = fetch(Arc::new(store), table, listed);
        let read: Vec<_> = decode(batch.schema(), vec![0], 9, segments).try_collect().await.unwrap();
        assert_eq!(read, [batch]);
    }

    #[tokio::test]
    async fn a_repeated_seal_ends_the_growth_too() {
        let Written { folder: _folder, store, table, segment, manifest, .. } = three_rows().await;
        store.put(&table, &segment).await.unwrap();
        store.announce(&table, &manifest).await.unwrap();
        // As if the manifest had been written, and the answer lost.
        store.unfollowed().seal(&table, &manifest).await.unwrap();
        assert!(store.growing(&table).is_some());
        store.seal(&table, &manifest).await.unwrap();
        assert!(store.growing(&table).is_none());
    }

    #[tokio::test]
    async fn a_damaged_segment_is_never_read() {
        let Written { folder, store, table, segment, .. } = three_rows().await;
        store.put(&table, &segment).await.unwrap();
        let mut damaged = segment.bytes().to_vec();
        damaged[20] ^= 1;
        std::fs::write(folder.path().join(table.segment_path(segment.info()).as_ref()), damaged).unwrap();
        assert_eq!(store.get(&table, segment.info()).await.unwrap_err().code, Code::Corrupt);
    }

    #[tokio::test]
    async fn a_later_attempt_goes_on_behind_overlapping_pieces() {
        let Written { folder, store, table, segment, .. } = three_rows().await;
        let bytes = segment.bytes();
        let mut first = store.partial(&table, segment.info()).await.unwrap();
        let mut second = store.partial(&table, segment.info()).await.unwrap();
        for (upload, piece) in [(&mut first, 0..70), (&mut second, 0..30)] {
            upload.append(&bytes[piece]);
            upload.save().await.unwrap();
        }
        second.append(&bytes[30..100]);
        second.save().await.unwrap();

        let mut last = store.partial(&"run.0.2".parse().unwrap(), segment.info()).await.unwrap();
        assert_eq!(last.received(), 100);
        last.append(&bytes[100..]);
        assert_eq!(last.assemble().await.unwrap().bytes(), bytes);
        last.remove().await.unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_damaged_start_is_given_up() {
        let Written { folder: _folder, store, table, segment, .. } = three_rows().await;
        let mut upload = store.partial(&table, segment.info()).await.unwrap();
        upload.append(&[0; 50]);
        upload.save().await.unwrap();
        upload.append(&segment.bytes()[50..]);
        assert_eq!(upload.assemble().await.unwrap_err().code, Code::Interrupted);
        assert_eq!(store.partial(&table, segment.info()).await.unwrap().received(), 0);
    }

    #[test]
    fn a_newer_manifest_is_refused_as_such() {
        assert_eq!(Manifest::from_json(br#"{"version":2,"parts":[]}"#).unwrap_err().code, Code::Unsupported);
    }
}
