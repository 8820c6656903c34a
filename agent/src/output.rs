//! What a successful attempt reports to the coordinator besides its counts.

use std::collections::BTreeMap;

use rowferry_core::Position;
use rowferry_proto::v1;

/// Each kind of attempt fills in only the fields that belong to its purpose.
#[derive(Clone, Default)]
pub(crate) struct StepOutput {
    /// Where the step's next run starts.
    pub position: Option<Position>,
    /// A plan has one of these for each table.
    pub plans: Vec<v1::StepPlan>,
    /// The rows of a preview.
    pub sample: Option<v1::Sample>,
    /// How much log the source keeps for a journal, which is a transfer that reads that change log.
    pub gauge: Option<v1::LogGauge>,
    /// The tables or files of a connection that was browsed.
    pub names: Vec<String>,
    /// A hash of all rows, by which `verify` can tell whether the source has changed since. It is empty unless they
    /// are the whole source at one moment.
    pub digest: String,
    /// For each of several tables that crossed the link, the size in bytes of its Parquet files.
    pub table_bytes: BTreeMap<String, u64>,
    /// The verdicts of `verify`.
    pub comparisons: Vec<v1::Comparison>,
    /// What a cursor or a journal has found.
    pub batch_kind: v1::BatchKind,
    /// A hash of the work table's columns. It reaches the coordinator only as part of a position.
    pub sent_columns: String,
    /// A map has written one table in several parts, because the columns of its sites differ.
    pub has_several_shapes: bool,
}
