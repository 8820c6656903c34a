//! What runs leave behind for later runs: *positions*, which say how far steps have read, and the *backlog* of batches
//! that wait for a load. All are stored as JSON.
//!
//! A stream is one load step on one agent. Each of its commits has the stream's next batch number, which the load
//! writes into the target's *ledger*, its record of what has been committed.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Lease, Position, RunId};
use rowferry_job::{Fingerprint, Params};
use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// The name of a load's stream. `member` is the agent, if the load runs on a pattern of agents.
pub(crate) fn stream_name(load: &str, member: Option<&AgentName>) -> String {
    match member {
        Some(agent) => format!("{load}/{agent}"),
        None => load.into(),
    }
}

/// The target of each of some loads, as `agent/connection/table`, by the name of the load's stream.
pub(crate) type LoadTargets = BTreeMap<String, String>;

/// Identifies what one load commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The run that read the rows, or that gathered them from several sites.
    pub run: RunId,
    /// A random id of the stream, which tells it from a stream of the same name on another coordinator.
    pub generation: String,
    pub number: u64,
}

impl Batch {
    /// Stands for the rows of one site, which get a number only together with others, in a round.
    pub(crate) fn unnumbered(run: RunId) -> Self {
        Self { run, generation: String::new(), number: 0 }
    }
}

/// What the rows that a cursor or a journal has read mean for a load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BatchKind {
    /// They may be anything, such as a first snapshot.
    #[default]
    Any,
    /// There is nothing to load.
    Empty,
    /// They are only new rows or logged changes, which can be appended to the batch before.
    Plain,
}

/// The part of a work table that one attempt has written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SealedPart {
    pub lease: Lease,
    pub rows: u64,
    /// The agent that wrote it, if the step runs on a pattern of agents.
    pub agent: Option<AgentName>,
    /// The tables whose rows a reset has given up. `rows` does not count them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub without_tables: Vec<String>,
}

impl SealedPart {
    pub(super) fn new(lease: Lease, rows: u64, agent: Option<AgentName>) -> Self {
        Self { lease, rows, agent, without_tables: Vec::new() }
    }

    /// Whether the part belongs to this agent's position. The part of a step without a pattern belongs to any.
    pub(crate) fn is_from(&self, agent: &AgentName) -> bool {
        self.agent.as_ref().is_none_or(|writer| writer == agent)
    }
}

/// New rows that one run has read, and that one load has yet to take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BacklogBatch {
    pub load: String,
    /// The load's agent, if it runs on a pattern of agents.
    pub agent: Option<AgentName>,
    /// The one agent whose rows these are, if the load takes each site's rows independently.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<AgentName>,
    pub batch: Batch,
    /// The parameters of the run that read the rows.
    pub params: Params,
    /// The load may have committed this batch already.
    pub in_doubt: bool,
    /// If it is in doubt, it was sent as this batch, perhaps together with others. The first release did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_as: Option<Batch>,
    #[serde(default)]
    pub kind: BatchKind,
    /// The later runs whose rows have been appended to this batch for one load. They are stored by themselves.
    #[serde(skip)]
    pub appended: Vec<RunId>,
    /// The rows from each transfer that feeds the load, by the transfer's name.
    #[serde(rename = "tables")]
    pub parts: BTreeMap<String, Vec<SealedPart>>,
}

impl BacklogBatch {
    pub(crate) fn stream(&self) -> String {
        stream_name(&self.load, self.agent.as_ref())
    }

    pub(crate) fn key(&self) -> BacklogKey {
        BacklogKey { site: self.site.clone(), run: self.batch.run.clone() }
    }

    pub(crate) fn rows(&self) -> u64 {
        self.parts.values().flatten().map(|part| part.rows).sum()
    }
}

/// Finds a batch in the backlog of one stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BacklogKey {
    pub site: Option<AgentName>,
    /// The run that read its rows.
    pub run: RunId,
}

/// How far one step has come on one agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredPosition {
    pub step: String,
    pub agent: AgentName,
    /// The keys of the job with which the position was taken. They are empty after `reset --to`, when any will do.
    pub fingerprint: Fingerprint,
    pub position: Position,
    pub updated: Timestamp,
    /// The loads that have been given every batch up to the position. The first release did not store them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loads: Option<LoadTargets>,
}

impl StoredPosition {
    /// Makes a position that a user has set. It has no fingerprint, so it fits whatever the step says.
    pub(crate) fn set_by_hand(step: &str, agent: &AgentName, position: Position, now: Timestamp) -> Self {
        Self {
            step: step.into(),
            agent: agent.clone(),
            fingerprint: Fingerprint::new(),
            position,
            updated: now,
            loads: None,
        }
    }
}
