//! The file `outcome.json` in an attempt's spool folder. It is written when the attempt has read its last row, and has
//! all that a restarted agent needs to send the rest and to report the result. The spool is where the rows wait on disk
//! for the link, as Parquet files called *segments*.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rowferry_core::{Code, Counts, OrFault, Position, Result, failpoint, fault};
use rowferry_worktable::{Checkpoint, Manifest, SegmentInfo};
use serde::{Deserialize, Serialize};

use super::disk::{spool_fault, sync};

const FILE: &str = "outcome.json";
const DRAFT: &str = "outcome.draft";
const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// The step's limit in bytes a second.
    pub rate: Option<u64>,
    /// The step's own counts, without those of `tables`.
    pub counts: Counts,
    pub tables: BTreeMap<String, Counts>,
    pub notes: Vec<String>,
    pub position: Option<Position>,
    /// A hash of all rows, by which `verify` can tell whether the source has changed since.
    pub digest: String,
    /// A map has written one table in several parts, because the columns of its sites differ.
    #[serde(default)]
    pub has_several_shapes: bool,
    /// All segments that were spooled. Until one is acknowledged, it is in the file that is named after its index here.
    pub(super) segments: Vec<SpooledSegment>,
    /// The ids of the work tables, in order, each with the manifest that is stored after the last segment to complete
    /// it.
    pub(super) seals: Vec<(String, Manifest)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SpooledSegment {
    pub table: String,
    pub segment: SegmentInfo,
    /// With `resume: key`, where a later attempt could continue reading after this segment.
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl Outcome {
    /// Returns `None` if the folder has no outcome, or a damaged one.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let Ok(json) = std::fs::read(folder.join(FILE)) else { return Ok(None) };
        match serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&json) {
            Ok(Versioned { version, .. }) if version > VERSION => {
                Err(fault!(Unsupported, "{} was written by a newer rowferry", folder.display())
                    .with_hint("upgrade this one, or remove that folder to read its rows again"))
            }
            _ => Ok(serde_json::from_slice(&json).ok().map(|stored: Versioned<Self>| stored.content)),
        }
    }

    /// Makes the attempt's `folder` durable, and publishes the outcome in it. This blocks.
    ///
    /// The outcome gets its name only after it and the unsent segments are on disk, so it never vouches for a file
    /// that a power cut could tear.
    pub(super) fn publish(&self, folder: &Path) -> Result<()> {
        let json = serde_json::to_vec(&Versioned { version: VERSION, content: self })
            .or_fault(Code::Internal, "describe the spool")?;
        failpoint("spool.completing");
        self.write_durably(folder, &json).map_err(spool_fault)?;
        failpoint("spool.completed");
        Ok(())
    }

    /// Syncs the unsent segments, and then writes `json` under a temporary name, syncs it and renames it.
    fn write_durably(&self, folder: &Path, json: &[u8]) -> std::io::Result<()> {
        for index in 0..self.segments.len() {
            match sync(&segment_file(folder, index)) {
                // The segment has been acknowledged, perhaps just now.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result?,
            }
        }
        let draft = folder.join(DRAFT);
        std::fs::write(&draft, json)?;
        sync(&draft)?;
        std::fs::rename(draft, folder.join(FILE))?;
        sync(folder)?;
        // The folder's own name is new too.
        folder.parent().map_or(Ok(()), sync)
    }
}

/// The file for the segment that has this index in [`Outcome::segments`].
pub(super) fn segment_file(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("{index}.parquet"))
}
