//! Converts segments and manifests to and from the messages of the segment service. Both of its ends use this.
//!
//! A work table is a step's stored output. Its *segments* are Parquet files, and its *manifest* lists them in one
//! *part* for each table. A *span* says what one agent's rows mean for those that it sent earlier, such as that they
//! replace them. A *checkpoint* is the key after which a later attempt could continue reading.

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use rowferry_core::{Result, blocking, fault};
use rowferry_data::changes::{Provenance, Span};
use rowferry_proto::v1;
use rowferry_worktable::{Checkpoint, Contents, Gaps, LARGEST_SEGMENT, Manifest, Part, Segment, SegmentInfo};

/// One message carries at most this many bytes of a segment.
pub(crate) const LARGEST_PIECE: usize = 256 << 10;

/// Cuts a segment into chunks that each fit into a message.
pub(crate) fn chunks(segment: &Segment) -> impl Iterator<Item = Bytes> + use<> {
    let bytes = segment.bytes().clone();
    let starts = (0..bytes.len()).step_by(LARGEST_PIECE);
    starts.map(move |start| bytes.slice(start..bytes.len().min(start + LARGEST_PIECE)))
}

/// Joins chunks into the segment that `info` describes. A cancelled stream can look like one that has ended, so only
/// the length and the hash say that the segment is whole.
pub(crate) async fn assemble(
    info: SegmentInfo,
    chunks: impl Stream<Item = Result<Bytes>>,
) -> Result<Segment> {
    let mut chunks = std::pin::pin!(chunks);
    let size = usize::try_from(info.bytes).unwrap_or(usize::MAX);
    // The size is only the sender's claim, so at most 8 MiB are reserved in advance.
    let mut bytes = Vec::with_capacity(size.min(32 * LARGEST_PIECE));
    while bytes.len() <= size
        && let Some(chunk) = chunks.try_next().await?
    {
        bytes.extend_from_slice(&chunk);
    }
    if bytes.len() < size {
        return Err(fault!(Unreachable, "segment {} was cut off on the way", info.index));
    }
    blocking(move || Segment::verified(info, bytes.into())).await
}

pub(crate) fn info_to_proto(info: SegmentInfo) -> v1::SegmentInfo {
    let SegmentInfo { index, rows, bytes, decoded_bytes, hash } = info;
    v1::SegmentInfo { index, rows, bytes, decoded_bytes, hash: hash.to_vec().into() }
}

/// Decodes a segment's description, and refuses one that is too large or has no valid hash.
pub(crate) fn info_from_proto(info: Option<v1::SegmentInfo>) -> Result<SegmentInfo> {
    let v1::SegmentInfo { index, rows, bytes, decoded_bytes, hash } = info.unwrap_or_default();
    if bytes > LARGEST_SEGMENT {
        return Err(fault!(LimitExceeded, "a segment may have up to 512 MiB"));
    }
    let hash =
        hash.as_ref().try_into().map_err(|_| fault!(BadUsage, "a segment needs a hash of 32 bytes"))?;
    Ok(SegmentInfo { index, rows, bytes, decoded_bytes, hash })
}

pub(crate) fn manifest_to_proto(manifest: Manifest) -> v1::Manifest {
    let contents = match manifest.contents {
        Contents::Full => v1::Contents::Full,
        Contents::Delta => v1::Contents::Delta,
        Contents::Changes => v1::Contents::Changes,
    };
    v1::Manifest {
        contents: contents.into(),
        tables: manifest.parts.into_iter().map(part_to_proto).collect(),
    }
}

fn part_to_proto(part: Part) -> v1::ManifestTable {
    let Part { name, gaps: Gaps { rejected, withheld }, provenance, schema, key, rows, segments } = part;
    let Provenance { run: source_run, table: source_table, agents, of_fleet } = provenance;
    let span = |(agent, Span { reloads, truncated, from_start, is_reread })| {
        (agent, v1::Span { reloads, truncated, from_start, is_reread })
    };
    v1::ManifestTable {
        name,
        schema: schema.into(),
        key,
        rows,
        segments: segments.into_iter().map(info_to_proto).collect(),
        rejected,
        withheld,
        source_run,
        source_table,
        of_fleet,
        spans: agents.into_iter().map(span).collect(),
    }
}

pub(crate) fn manifest_from_proto(manifest: Option<v1::Manifest>) -> Result<Manifest> {
    let manifest = manifest.unwrap_or_default();
    let contents = match manifest.contents() {
        v1::Contents::Full => Contents::Full,
        v1::Contents::Delta => Contents::Delta,
        v1::Contents::Changes => Contents::Changes,
        v1::Contents::Unspecified => {
            return Err(
                fault!(Unsupported, "the work table is of an unknown kind").with_hint("upgrade rowferry")
            );
        }
    };
    Ok(Manifest { contents, parts: manifest.tables.into_iter().map(part_from_proto).collect::<Result<_>>()? })
}

fn part_from_proto(table: v1::ManifestTable) -> Result<Part> {
    let span = |(agent, v1::Span { reloads, truncated, from_start, is_reread })| {
        (agent, Span { reloads, truncated, from_start, is_reread })
    };
    let agents = table.spans.into_iter().map(span).collect();
    Ok(Part {
        name: table.name,
        provenance: Provenance {
            run: table.source_run,
            table: table.source_table,
            agents,
            of_fleet: table.of_fleet,
        },
        gaps: Gaps { rejected: table.rejected, withheld: table.withheld },
        schema: table.schema.into(),
        key: table.key,
        rows: table.rows,
        segments: table.segments.into_iter().map(Some).map(info_from_proto).collect::<Result<_>>()?,
    })
}

pub(crate) fn checkpoint_to_proto(segment: &Segment) -> Option<v1::Checkpoint> {
    segment.checkpoint.clone().map(|Checkpoint { chain, key }| v1::Checkpoint { chain, key })
}

pub(crate) fn checkpoint_from_proto(checkpoint: Option<v1::Checkpoint>) -> Option<Checkpoint> {
    checkpoint.map(|v1::Checkpoint { chain, key }| Checkpoint { chain, key })
}
