//! The start of a segment whose upload is slow or was cut off, so that the next upload can go on at that byte.
//!
//! The bytes are stored as *pieces*, since a bucket cannot append to a file. A piece's name says where it belongs. The
//! pieces lie among their run's work tables, and so go with those at the latest. All attempts at a task share them.
//! Nothing here is trusted: the segment's hash covers the whole.

use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use rowferry_core::{Code, Result, blocking, failpoint, fault};

use crate::manifest::SegmentInfo;
use crate::objects::Objects;
use crate::segment::Segment;

/// Each piece is a round trip to a bucket, so several are read at once.
const READS_AT_ONCE: usize = 16;

pub struct PartialSegment {
    objects: Objects,
    folder: Path,
    info: SegmentInfo,
    /// The stored pieces, by their start. Two uploads that have overlapped in time leave pieces that overlap.
    pieces: Vec<Range<u64>>,
    /// The pieces cover the file up to here without a gap.
    saved: u64,
    /// The bytes that follow those.
    unsaved: Vec<u8>,
}

impl PartialSegment {
    /// Finds out what earlier uploads have left in `folder`.
    pub(crate) async fn open(objects: Objects, folder: Path, info: SegmentInfo) -> Result<Self> {
        let listed: Vec<_> = objects
            .client
            .list(Some(&folder))
            .try_collect()
            .await
            .map_err(|error| objects.classify(error))?;
        let mut pieces =
            Vec::from_iter(listed.iter().filter_map(|piece| parse_name(piece.location.filename()?)));
        pieces.sort_by_key(|piece| piece.start);
        let mut saved = 0;
        for piece in &pieces {
            if piece.start <= saved && piece.end <= info.bytes {
                saved = saved.max(piece.end);
            }
        }
        Ok(Self { objects, folder, info, pieces, saved, unsaved: Vec::new() })
    }

    /// How many of the segment's first bytes are here.
    pub fn received(&self) -> u64 {
        self.saved + self.unsaved.len() as u64
    }

    pub fn is_complete(&self) -> bool {
        self.received() >= self.info.bytes
    }

    /// Takes the next bytes, which stay in memory until [`Self::save`].
    pub fn append(&mut self, bytes: &[u8]) {
        self.unsaved.extend_from_slice(bytes);
    }

    /// Stores the bytes that are only in memory as one more piece.
    pub async fn save(&mut self) -> Result<()> {
        if self.unsaved.is_empty() {
            return Ok(());
        }
        let piece = self.saved..self.received();
        failpoint("piece.storing");
        self.objects.write(&self.path_of(&piece), std::mem::take(&mut self.unsaved).into()).await?;
        failpoint("piece.stored");
        self.saved = piece.end;
        self.pieces.push(piece);
        Ok(())
    }

    /// Puts the segment together, and checks it against its hash. If stored pieces are to blame for a failure, they are
    /// removed, and the fault tells the sender to try again.
    pub async fn assemble(&mut self) -> Result<Segment> {
        match self.join_and_verify().await {
            Err(fault) if self.saved > 0 && matches!(fault.code, Code::Corrupt | Code::NotFound) => {
                self.remove().await?;
                Err(fault!(Interrupted, "the stored start of segment {} is damaged", self.info.index))
            }
            segment => segment,
        }
    }

    async fn join_and_verify(&mut self) -> Result<Segment> {
        let mut bytes = std::mem::take(&mut self.unsaved);
        if self.saved > 0 {
            let mut whole = self.read_saved().await?;
            whole.append(&mut bytes);
            bytes = whole;
        }
        let info = self.info;
        blocking(move || Segment::verified(info, bytes.into())).await
    }

    async fn read_saved(&self) -> Result<Vec<u8>> {
        let mut wanted = self.pieces.clone();
        wanted.retain(|piece| piece.end <= self.saved);
        wanted.sort_by_key(|piece| piece.start);
        let read = async |piece: Range<u64>| -> Result<(u64, Bytes)> {
            Ok((piece.start, self.objects.read(&self.path_of(&piece)).await?))
        };
        let mut pieces = stream::iter(wanted).map(read).buffered(READS_AT_ONCE);
        let mut whole = Vec::new();
        while let Some((start, piece)) = pieces.try_next().await? {
            let overlap = usize::try_from((whole.len() as u64).saturating_sub(start)).unwrap_or(usize::MAX);
            whole.extend_from_slice(piece.get(overlap..).unwrap_or_default());
        }
        Ok(whole)
    }

    /// Removes the stored pieces.
    pub async fn remove(&mut self) -> Result<()> {
        if self.pieces.is_empty() {
            return Ok(());
        }
        let paths = Vec::from_iter(self.pieces.iter().map(|piece| Ok(self.path_of(piece))));
        let mut removals = self.objects.client.delete_stream(stream::iter(paths).boxed());
        while let Some(removal) = removals.next().await {
            match removal {
                // Another upload of the same segment may have been faster.
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.objects.classify(error)),
            }
        }
        self.pieces.clear();
        Ok(())
    }

    fn path_of(&self, piece: &Range<u64>) -> Path {
        self.folder.clone().join(format!("{}-{}", piece.start, piece.end))
    }
}

fn parse_name(name: &str) -> Option<Range<u64>> {
    let (start, end) = name.split_once('-')?;
    Some(start.parse().ok()?..end.parse().ok()?)
}
