//! A checked job, with every default filled in. Steps refer to each other by their index in [`Job::steps`].
//!
//! A transfer reads only new rows if it has a *cursor*, such as a column that only grows, or is a *journal*, which
//! reads changes from a database's log. Its *position* is how far it has read, and a *batch* is the new rows of one
//! run. X is the Lua table that a script keeps between runs.

use std::collections::BTreeSet;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::{Load, OnGap, Origin, Transfer};

/// A map's SQL uses this name for its default input, which is normally the nearest transfer or map above it.
pub const LAST: &str = "_last_";

pub const DEFAULT_PROJECT: &str = "default";

/// The features that this build's agent supports. A step that uses anything added after the first release must name a
/// new feature in [`Action::features`], because an older agent would silently ignore it.
pub const FEATURES: &[&str] = &[
    "transfer",
    "map",
    "load.insert",
    "load.replace",
    "load.update",
    "load.upsert",
    "load.delete",
    "load.scd",
    "load.apply",
    "journal",
    "watch",
    "script",
    "resume",
    "verify",
    "engine",
    "on_gap",
    "input.without_tables",
    "trace.withhold",
    "verify.table",
    "logs",
    "drift.evolve",
    "load.rounds",
    "load.new_route",
    "input.appended",
    "input.shapes",
    "rename",
    "diff",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub project: String,
    pub description: String,
    pub owner: String,
    pub administrator: String,
    pub schedule: Option<crate::Schedule>,
    /// A site is late if its loaded rows are older than this.
    pub fresh_within: Option<Duration>,
    /// These are the names of the job's parameters.
    pub params: Vec<String>,
    pub steps: Vec<Step>,
}

/// One transfer, map or load, with its links to the other steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub description: String,
    pub owner: String,
    pub administrator: String,
    /// The step runs here. With a pool this is `local`, under whose name the buffer X of the step's script is kept.
    pub agent: crate::Agents,
    /// Each attempt goes to the least busy of these.
    pub pool: Option<crate::Agents>,
    pub inputs: Vec<Input>,
    /// These steps must succeed first: the inputs, those in `after`, and for a load those in `moves_with`.
    pub needs: Vec<usize>,
    /// The rows of these transfers with a cursor or a journal reach this step, which then has only new rows.
    pub cursors: Vec<usize>,
    /// This has `cursors`, and every other cursor that shares a load with one of them. All their positions advance
    /// together. The list is empty if no load takes their rows.
    pub moves_with: Vec<usize>,
    /// The step works on each of the `tables` of a transfer.
    pub has_tables: bool,
    /// The step's rows are the changes of a journal or a diff.
    pub has_changes: bool,
    /// The job means this map to aggregate each batch of new rows by itself.
    pub per_batch: bool,
    pub policy: Policy,
    pub action: Action,
    pub per_agent: crate::PerAgent,
}

/// A work table that a step reads. A work table holds the result of a transfer or a map.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// What the step calls it.
    pub name: String,
    /// This is the index of the step that makes the table.
    pub step: usize,
}

/// The limits of a step, and what happens when it meets trouble.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// This many further attempts follow a transient fault.
    pub retries: u32,
    /// The whole step may take this long, from when its inputs are ready.
    pub timeout: Duration,
    /// The step's agent may stay offline for this long.
    pub wait: Duration,
    /// After `wait`, the run continues without an agent of a pattern that is still offline.
    pub skips_missing: bool,
    /// The step sends or fetches at most this many bytes a second.
    pub rate: Option<u64>,
    /// This many bad rows may be kept aside before the step fails.
    pub reject: u64,
    /// A transfer with a cursor stops while one of its loads has this many batches waiting.
    pub max_backlog: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retries: 3,
            timeout: Duration::from_hours(24),
            wait: Duration::from_mins(5),
            skips_missing: false,
            rate: None,
            reject: 0,
            max_backlog: 100,
        }
    }
}

/// What a step does. This is the part of a step that is sent to its agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one for each step, not for each row")]
pub enum Action {
    Transfer(Transfer),
    Map(Map),
    Load(Load),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Transfer,
    Map,
    Load,
}

/// A step that computes a work table from others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Map {
    Sql {
        query: String,
        /// This names the connection to a cluster that runs the query in the agent's place.
        engine: Option<String>,
    },
    /// Keeps the rows that pass `filter`, then adds or replaces columns. Both see the input's values.
    Shape { set: IndexMap<String, String>, filter: Option<String> },
    /// Divides the rows among the agents of a load with `route`. The check adds this map, and no job file has it.
    Route(crate::Routing),
}

impl Step {
    /// Returns whether the step's script keeps the buffer X between runs.
    pub fn keeps_x(&self) -> bool {
        self.action.script().is_some_and(crate::Script::keeps_x)
    }

    /// Describes where the step runs, for people: its agent, its pattern or its pool.
    pub fn host(&self) -> String {
        self.pool.as_ref().map_or_else(|| self.agent.to_string(), |pool| format!("pool {pool}"))
    }

    /// Changes the step to run within one process, without a pool or a cluster. A pattern of agents stays.
    pub fn make_local(&mut self) {
        if !self.agent.is_pattern() {
            self.agent = crate::Agents::One(rowferry_core::AgentName::local());
            self.pool = None;
        }
        if let Action::Map(Map::Sql { engine, .. }) = &mut self.action {
            *engine = None;
        }
    }
}

impl StepKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Transfer => "transfer",
            Self::Map => "map",
            Self::Load => "load",
        }
    }
}

impl Action {
    pub fn kind(&self) -> StepKind {
        match self {
            Self::Transfer(_) => StepKind::Transfer,
            Self::Map(_) => StepKind::Map,
            Self::Load(_) => StepKind::Load,
        }
    }

    pub fn connection(&self) -> Option<&str> {
        match self {
            Self::Transfer(Transfer { connection, .. }) | Self::Load(Load { connection, .. }) => {
                Some(connection)
            }
            Self::Map(Map::Sql { engine, .. }) => engine.as_deref(),
            Self::Map(Map::Shape { .. } | Map::Route(_)) => None,
        }
    }

    /// Returns the table or file that the step reads or writes, for the run's receipt, which reports what each step
    /// did.
    pub fn table(&self) -> Option<String> {
        match self {
            Self::Transfer(Transfer { origin: Origin::Table(name) | Origin::Files(name), .. }) => {
                Some(name.clone())
            }
            Self::Transfer(Transfer { origin: Origin::Tables(patterns), .. }) => Some(patterns.join(", ")),
            Self::Load(load) => Some(load.destination.name().into()),
            Self::Transfer(_) | Self::Map(_) => None,
        }
    }

    pub fn script(&self) -> Option<&crate::Script> {
        match self {
            Self::Transfer(Transfer { script, .. }) | Self::Load(Load { script, .. }) => script.as_deref(),
            Self::Map(_) => None,
        }
    }

    pub fn is_journal(&self) -> bool {
        matches!(self, Self::Transfer(transfer) if transfer.is_journal())
    }

    pub fn is_diff(&self) -> bool {
        matches!(self, Self::Transfer(transfer) if transfer.is_diff())
    }

    /// Returns whether this is a transfer whose rows are inserts, updates and deletes.
    pub fn sends_changes(&self) -> bool {
        matches!(self, Self::Transfer(transfer) if transfer.sends_changes())
    }

    /// Returns the [`FEATURES`] that an agent must have to be given this step.
    pub fn features(&self) -> Vec<String> {
        let kind = if let Self::Load(load) = self {
            format!("load.{}", load.load_type.name())
        } else {
            self.kind().name().into()
        };
        let more = [
            ("journal", self.is_journal()),
            ("diff", self.is_diff()),
            ("script", self.script().is_some()),
            ("drift.evolve", matches!(self, Self::Load(load) if load.drift == crate::Drift::Evolve)),
            ("engine", matches!(self, Self::Map(Map::Sql { engine: Some(_), .. }))),
            ("resume", matches!(self, Self::Transfer(transfer) if transfer.resumes)),
            ("rename", matches!(self, Self::Transfer(transfer) if !transfer.rename.is_empty())),
            ("on_gap", matches!(self, Self::Transfer(transfer) if transfer.on_gap == OnGap::Reload)),
        ];
        let mut features = vec![kind];
        for (name, is_used) in more {
            if is_used {
                features.push(name.into());
            }
        }
        features
    }
}

/// Returns every step that must succeed before step `index` starts, whether it needs that directly or through others.
pub fn waits_for(steps: &[Step], index: usize) -> BTreeSet<usize> {
    let mut needed = BTreeSet::new();
    let mut unvisited = steps[index].needs.clone();
    while let Some(need) = unvisited.pop() {
        if needed.insert(need) {
            unvisited.extend(&steps[need].needs);
        }
    }
    needed
}
