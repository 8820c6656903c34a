//! How a step writes and reads work tables, whether the store is in its own process or across a link.
//!
//! A work table holds the rows that one step hands to the next, as Parquet files called *segments*. Storing its
//! *manifest*, which lists them, *seals* it.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Result, ResultStream, produce};

use crate::checkpoint::Resumed;
use crate::growing::GrowingTable;
use crate::manifest::{Manifest, SegmentInfo};
use crate::segment::Segment;
use crate::table_id::TableId;

/// Access to work tables. Every call may be repeated, since its answer can be lost on a link.
#[async_trait]
pub trait WorkTables: Send + Sync {
    /// Stores a segment, and returns once it is durable.
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()>;

    /// Takes over the segments that an earlier attempt has stored with checkpoints, which hold their last keys. `chain`
    /// is a hash of the source table and its columns, and must match.
    async fn resume(&self, table: &TableId, chain: u64) -> Result<Resumed>;

    /// Lets readers start before the seal, and returns false if they cannot. `outline` is the manifest without rows
    /// and segments.
    async fn announce(&self, table: &TableId, outline: &Manifest) -> Result<bool>;

    /// Returns a table that has been announced and not yet sealed, if it can be followed from this process.
    fn growing(&self, _table: &TableId) -> Option<GrowingTable> {
        None
    }

    /// Stores the manifest, after which the table never changes. It fails if a listed segment is missing.
    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()>;

    /// Reads the manifest of a sealed table.
    async fn manifest(&self, table: &TableId) -> Result<Manifest>;

    /// Reads a segment, and checks it against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment>;

    /// How many segments a reader should ask for at once, so that a link with a long round trip is never idle.
    fn reads_at_once(&self) -> usize {
        1
    }
}

/// Reads the `listed` segments in order. It runs on a separate thread, so that the next segments arrive while the
/// caller decodes one.
pub fn fetch(
    tables: Arc<dyn WorkTables>,
    table: TableId,
    listed: ResultStream<SegmentInfo>,
) -> ResultStream<Segment> {
    let reads_at_once = tables.reads_at_once();
    let get = move |info| {
        let tables = Arc::clone(&tables);
        let table = table.clone();
        async move { tables.get(&table, info).await }
    };
    let mut segments = listed.map_ok(get).try_buffered(reads_at_once).boxed();
    produce(move |producer| {
        while let Some(segment) = producer.pull(&mut segments) {
            producer.send(segment?)?;
        }
        Ok(())
    })
}
