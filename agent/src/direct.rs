//! Work tables in a shared store (`--work`), which a remote agent reads and writes without the coordinator's host in
//! between. This adds retries, the step's rate limit and its counts of bytes to the store's own calls. A work table is
//! a step's stored output: Parquet files called *segments*, and a *manifest* that lists them. Writing the manifest
//! *seals* the table.

use async_trait::async_trait;
use rowferry_core::{Meter, Result, fault};
use rowferry_identity::Credentials;
use rowferry_worktable::{Manifest, Resumed, Segment, SegmentInfo, TableId, WorkStore, WorkTables};

use crate::back_off::retry_transient;
use crate::rate_limiter::RateLimiter;

pub(crate) struct DirectTables {
    pub store: WorkStore,
    pub meter: Meter,
    pub limiter: RateLimiter,
}

/// Fails unless the store belongs to this agent's coordinator, which would never find rows written anywhere else.
pub(crate) async fn check_owner(store: &WorkStore, credentials: &Credentials) -> Result<()> {
    match store.owner().await? {
        Some(owner) if owner.authority == credentials.authority_fingerprint()?.as_str() => Ok(()),
        Some(_) => Err(fault!(BadConfig, "--work names another coordinator's store")
            .with_hint("give it the same as this agent's coordinator")),
        None => Err(fault!(Unreachable, "no coordinator uses the store that --work names")
            .with_hint("give the coordinator the same")),
    }
}

impl DirectTables {
    /// Waits until the rate allows the segment to cross, and counts it. Each retry counts again.
    async fn admit(&self, info: SegmentInfo) {
        self.limiter.admit(info.bytes.try_into().unwrap_or(usize::MAX)).await;
        self.meter.update(|counts| counts.wire_bytes += info.bytes);
    }

    /// Counts a segment as having arrived. Unlike `wire_bytes`, this count leaves out failed tries.
    fn count_delivered(&self, info: SegmentInfo) {
        self.meter.update(|counts| counts.delivered_bytes += info.bytes);
        self.meter.crossed_link(info.bytes);
    }
}

#[async_trait]
impl WorkTables for DirectTables {
    /// Stores a segment (one file of a table's rows), and returns once it is durable.
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        let put = || async {
            self.admit(segment.info()).await;
            self.store.put(table, segment).await
        };
        retry_transient(put).await?;
        self.count_delivered(segment.info());
        Ok(())
    }

    /// Takes over the segments that an earlier attempt has stored. `chain` is a hash of the source table and its
    /// columns.
    async fn resume(&self, table: &TableId, chain: u64) -> Result<Resumed> {
        let resumed = retry_transient(|| self.store.resume(table, chain)).await?;
        for info in &resumed.segments {
            self.meter.expect_on_link(info.bytes);
            self.count_delivered(*info);
        }
        Ok(resumed)
    }

    /// No load can start on the table before it is sealed, because the coordinator's host does not see the table grow.
    async fn announce(&self, _: &TableId, _: &Manifest) -> Result<bool> {
        Ok(false)
    }

    /// Completes the table by storing its manifest, after which it never changes.
    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()> {
        retry_transient(|| self.store.seal(table, manifest)).await
    }

    /// Reads the manifest of a complete table, which lists its segments.
    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        let manifest = retry_transient(|| self.store.manifest(table)).await?;
        self.meter.expect_on_link(manifest.segments().map(|segment| segment.bytes).sum());
        Ok(manifest)
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        let get = || async {
            self.admit(info).await;
            self.store.get(table, info).await
        };
        let segment = retry_transient(get).await?;
        self.count_delivered(info);
        Ok(segment)
    }
}
