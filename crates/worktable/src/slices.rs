//! A work table that is divided into *slices*, of which each agent may read one. A load with `route` reads such a table.
//!
//! ```text
//! RUN/TASK.ATTEMPT/slices/index.json   the columns, and which slice each agent has. Storing it seals the table
//!                         N.json       the segments of slice N, if it has rows
//!                         *.parquet    the segments of all slices
//! ```
//!
//! The table has no `manifest.json`, and its segments are not where those of other tables are. So nothing of it can be
//! read except through this file, which finds the slice of the table's [reader](TableId::read_by).

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use rowferry_core::{AgentName, Code, OrFault, Result, fault};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::manifest::{IF_LOST, Manifest, SegmentInfo};
use crate::objects::Objects;
use crate::segment::Segment;
use crate::table_id::TableId;

const VERSION: u32 = 1;
/// Each write waits for a disk or a bucket, so several run at once.
const WRITES_AT_ONCE: usize = 16;

/// Describes a divided work table.
pub struct Slices {
    /// The table's parts without segments, each with the number of its rows that are in some slice.
    pub outline: Manifest,
    /// The index of each agent's slice. Several agents may have the same.
    pub readers: BTreeMap<AgentName, usize>,
    /// Each slice has an entry for each part of the outline.
    pub slices: Vec<Vec<SlicePart>>,
}

/// The rows that one slice has of one part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SlicePart {
    /// The writer counts these apart from the segments, so that a lost segment is noticed.
    pub rows: u64,
    pub segments: Vec<SegmentInfo>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    outline: Manifest,
    /// An agent whose slice is `None` has no rows.
    readers: BTreeMap<AgentName, Option<usize>>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

pub(crate) async fn put(objects: &Objects, table: &TableId, segment: &Segment) -> Result<()> {
    objects.write(&table.slice_segment_path(segment.info()), segment.bytes().clone()).await
}

/// Stores the list of each slice that has rows, and then the index.
pub(crate) async fn seal(objects: &Objects, table: &TableId, divided: Slices) -> Result<()> {
    let Slices { outline, readers, slices } = divided;
    let has_rows = |number: &usize| slices[*number].iter().any(|part| part.rows > 0);
    let mut writes = Vec::new();
    for number in (0..slices.len()).filter(has_rows) {
        writes.push(write(objects, table.slice_path(number), &slices[number]));
    }
    stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).try_collect::<()>().await?;

    let readers = readers.into_iter().map(|(agent, number)| (agent, Some(number).filter(has_rows))).collect();
    write(objects, table.slice_index_path(), &Index { outline, readers }).await
}

/// Returns the manifest of the reader's slice, as if the table had no other rows. Without a reader it returns the
/// outline, from which the coordinator learns that the table is sealed.
pub(crate) async fn manifest(objects: &Objects, table: &TableId) -> Result<Manifest> {
    let Index { outline: mut manifest, readers } = read(objects, &table.slice_index_path()).await?;
    let Some(reader) = &table.reader else { return Ok(manifest) };
    let slice: Vec<SlicePart> = match readers.get(reader) {
        Some(Some(number)) => read(objects, &table.slice_path(*number)).await?,
        Some(None) => vec![SlicePart::default(); manifest.parts.len()],
        None => {
            return Err(fault!(Denied, "the rows were routed when agent `{reader}` had no slice of them")
                .with_hint("start a new run"));
        }
    };
    for (part, own) in manifest.parts.iter_mut().zip(slice) {
        part.rows = own.rows;
        part.segments = own.segments;
    }
    manifest.check()?;
    Ok(manifest)
}

/// Reads a segment, if it is one of the reader's slice.
pub(crate) async fn get(objects: &Objects, table: &TableId, info: SegmentInfo) -> Result<Segment> {
    if !manifest(objects, table).await?.segments().any(|listed| listed == info) {
        return Err(fault!(Denied, "the segment is not one of this agent's"));
    }
    objects.read_segment_at(&table.slice_segment_path(info), info).await
}

async fn write<T: Serialize + Sync>(objects: &Objects, path: Path, content: &T) -> Result<()> {
    let json = serde_json::to_vec(&Versioned { version: VERSION, content });
    objects.write(&path, json.or_fault(Code::Internal, "write a manifest")?.into()).await
}

async fn read<T: DeserializeOwned>(objects: &Objects, path: &Path) -> Result<T> {
    let json = objects.read(path).await?;
    let damaged = |error| fault!(Corrupt, "cannot read a manifest: {error}").with_hint(IF_LOST);
    let header: Versioned<serde::de::IgnoredAny> = serde_json::from_slice(&json).map_err(damaged)?;
    if header.version != VERSION {
        return Err(fault!(Unsupported, "the work table was written by a newer rowferry")
            .with_hint("upgrade this one"));
    }
    Ok(serde_json::from_slice::<Versioned<T>>(&json).map_err(damaged)?.content)
}
