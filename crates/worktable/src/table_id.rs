//! The names of work tables, and the paths of their files in the store.
//!
//! The folder `RUN/TASK.ATTEMPT/` holds a table's segments (Parquet files) and its `manifest.json`, which lists them.
//! For the other kinds of table, that folder is below `_rejects/` or `_marks/`.

use object_store::path::Path;
use rowferry_core::{AgentName, Fault, Lease, Result};

use crate::manifest::SegmentInfo;

/// A table that is divided among agents has all its files in this folder.
const SLICES: &str = "slices";

/// The tables that one attempt can write. Each kind is kept for a time of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    Rows,
    Rejects,
    /// The state by which a cursor tells the rows that it has read from new ones, such as the hashes of the rows at its
    /// position.
    Marks,
}

/// Names one work table. It is written as its lease (the run, task and attempt that write it), followed by `/rejects`
/// or `/marks` for those kinds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableId {
    pub lease: Lease,
    pub kind: TableKind,
    /// This is no part of the written name, so a request cannot choose it.
    pub(crate) reader: Option<AgentName>,
}

impl TableKind {
    /// The table of this kind that the attempt with this lease writes.
    pub fn of(self, lease: &Lease) -> TableId {
        TableId { lease: lease.clone(), kind: self, reader: None }
    }

    fn name(self) -> Option<&'static str> {
        match self {
            Self::Rows => None,
            Self::Rejects => Some("rejects"),
            Self::Marks => Some("marks"),
        }
    }

    /// The folder that holds the runs with tables of this kind.
    pub(crate) fn folder(self) -> Path {
        match self.name() {
            Some(name) => Path::from(format!("_{name}")),
            None => Path::default(),
        }
    }
}

impl TableId {
    /// Names the table as one agent reads it. Of a table that is divided into slices, that is only the agent's own.
    #[must_use]
    pub fn read_by(self, agent: AgentName) -> Self {
        Self { reader: Some(agent), ..self }
    }

    fn path(&self, file: &str) -> Path {
        let Lease { run, task, attempt } = &self.lease;
        self.kind.folder().join(run.as_str()).join(format!("{task}.{attempt}")).join(file)
    }

    pub(crate) fn manifest_path(&self) -> Path {
        self.path("manifest.json")
    }

    /// The hash is part of the name, so no upload can change a segment that a manifest lists.
    pub(crate) fn segment_path(&self, info: SegmentInfo) -> Path {
        self.path(&segment_name(info))
    }

    /// The folder for the start of a segment that has not arrived whole. It is the same for all attempts.
    pub(crate) fn partial_folder(&self, info: SegmentInfo) -> Path {
        let Lease { run, task, .. } = &self.lease;
        self.kind
            .folder()
            .join(run.as_str())
            .join(format!("{task}.partial-{}", blake3::Hash::from(info.hash)))
    }

    pub(crate) fn slice_index_path(&self) -> Path {
        self.path(SLICES).join("index.json")
    }

    pub(crate) fn slice_path(&self, number: usize) -> Path {
        self.path(SLICES).join(format!("{number}.json"))
    }

    pub(crate) fn slice_segment_path(&self, info: SegmentInfo) -> Path {
        self.path(SLICES).join(segment_name(info))
    }

    /// The path of the checkpoint that follows the segment with this index. A checkpoint says where a later attempt can
    /// continue, and `chain` is a hash of the source table and its columns.
    pub(crate) fn checkpoint_path(&self, chain: u64, index: usize) -> Path {
        self.path(&format!("{index:06}-{chain:016x}.json"))
    }
}

fn segment_name(info: SegmentInfo) -> String {
    format!("{:06}-{}.parquet", info.index, blake3::Hash::from(info.hash))
}

impl std::fmt::Display for TableId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind.name() {
            Some(name) => write!(f, "{}/{name}", self.lease),
            None => write!(f, "{}", self.lease),
        }
    }
}

impl std::str::FromStr for TableId {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((lease, name)) = text.rsplit_once('/') {
            for kind in [TableKind::Rejects, TableKind::Marks] {
                if kind.name() == Some(name) {
                    return Ok(Self { lease: lease.parse()?, kind, reader: None });
                }
            }
        }
        Ok(Self { lease: text.parse()?, kind: TableKind::Rows, reader: None })
    }
}
