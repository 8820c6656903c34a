//! Where a step runs: on one agent, or on each that a pattern, some labels or a list chooses.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::str::FromStr;

use globset::{Glob, GlobMatcher};
use rowferry_core::{AgentName, Fault, Labels, Result, fault};
use serde::{Deserialize, Serialize};

/// The value of a step's `agent` or `pool` key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Agents {
    One(AgentName),
    Pattern(#[serde(with = "crate::as_text")] NamePattern),
    /// The agents that have all of these labels.
    Labelled(Labels),
    /// The agents that any of these chooses.
    List(Vec<Agents>),
}

/// A glob over the names of agents. It is compiled once, since it is tried on every agent of a fleet.
#[derive(Clone, Debug)]
pub struct NamePattern(Box<GlobMatcher>);

impl Agents {
    /// Returns the agent's name, unless this is a pattern.
    pub fn one(&self) -> Option<&AgentName> {
        if let Self::One(name) = self { Some(name) } else { None }
    }

    /// Returns whether this can stand for several agents. Anything but a single name does, even a list of one.
    pub fn is_pattern(&self) -> bool {
        self.one().is_none()
    }

    /// Returns whether this chooses an agent. `local`, the agent inside the coordinator, is chosen only by its name.
    pub fn includes(&self, agent: &AgentName, labels: &Labels) -> bool {
        match self {
            Self::One(name) => name == agent,
            Self::Pattern(pattern) => !agent.is_local() && pattern.0.is_match(agent.as_str()),
            Self::Labelled(wanted) => {
                !agent.is_local() && wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
            }
            Self::List(choices) => choices.iter().any(|choice| choice.includes(agent, labels)),
        }
    }

    /// Returns whether this would choose an agent if it had the right labels.
    pub fn may_include(&self, agent: &AgentName) -> bool {
        match self {
            Self::One(_) | Self::Pattern(_) => self.includes(agent, &Labels::new()),
            Self::Labelled(labels) => self.includes(agent, labels),
            Self::List(choices) => choices.iter().any(|choice| choice.may_include(agent)),
        }
    }

    /// Returns the agents that this stands for, in the order of their names. A name stands for itself even if it is
    /// not enrolled.
    pub fn among_labelled<'a>(
        &self,
        enrolled: impl IntoIterator<Item = (&'a AgentName, &'a Labels)>,
    ) -> Vec<AgentName> {
        let choices = if let Self::List(choices) = self { choices } else { std::slice::from_ref(self) };
        let mut chosen: BTreeSet<&AgentName> = choices.iter().filter_map(Self::one).collect();
        let patterns: Vec<&Self> = choices.iter().filter(|choice| choice.is_pattern()).collect();
        for (agent, labels) in enrolled {
            if patterns.iter().any(|pattern| pattern.includes(agent, labels)) {
                chosen.insert(agent);
            }
        }
        chosen.into_iter().cloned().collect()
    }

    /// Does the same for a pool, which goes by names alone.
    pub fn among<'a>(&self, enrolled: impl IntoIterator<Item = &'a AgentName>) -> Vec<AgentName> {
        static NO_LABELS: Labels = Labels::new();
        self.among_labelled(enrolled.into_iter().map(|agent| (agent, &NO_LABELS)))
    }
}

/// Parses a name or a pattern.
impl FromStr for Agents {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains(['*', '?', '[', '{']) {
            text.parse().map(Self::Pattern)
        } else {
            text.parse().map(Self::One)
        }
    }
}

impl Display for Agents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(name) => name.fmt(f),
            Self::Pattern(pattern) => pattern.fmt(f),
            Self::Labelled(labels) => {
                let pairs: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
                f.write_str(&pairs.join(" and "))
            }
            Self::List(choices) => {
                let choices: Vec<_> = choices.iter().map(ToString::to_string).collect();
                write!(f, "[{}]", choices.join(", "))
            }
        }
    }
}

impl FromStr for NamePattern {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self> {
        match Glob::new(text) {
            Ok(glob) => Ok(Self(Box::new(glob.compile_matcher()))),
            Err(error) => {
                Err(fault!(BadJob, "not a pattern ({})", error.kind()).with_hint("write it like `branch-*`"))
            }
        }
    }
}

impl Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.glob().fmt(f)
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.glob() == other.0.glob()
    }
}

impl Eq for NamePattern {}
