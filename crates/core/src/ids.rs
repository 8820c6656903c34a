//! The identifiers of agents, runs and attempts. Each is checked when it is made, so all are safe as path components.

use std::fmt::{self, Display};
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::{Fault, Result, fault};

/// The labels that the coordinator keeps for an agent, such as `region=north`.
pub type Labels = std::collections::BTreeMap<String, String>;

const MAX_NAME_LENGTH: usize = 63;
/// The format of the time with which a run's id starts.
const RUN_TIME_FORMAT: &str = "%Y%m%d-%H%M%S";

/// Checks the name of a job, step, agent or connection. `kind` says which it is, for the message.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    let has_safe_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if starts_well && has_safe_characters && name.len() <= MAX_NAME_LENGTH {
        return Ok(());
    }
    Err(fault!(BadUsage, "not a valid {kind} name").with_hint(format!(
        "use up to {MAX_NAME_LENGTH} ASCII letters (a to z, without accents), digits, `_`, `-` and `.`, \
         starting with a letter or digit"
    )))
}

/// Returns `N` bytes from a cryptographic generator, in hex.
pub fn random_hex<const N: usize>() -> String {
    hex::encode(rand::random::<[u8; N]>())
}

/// Defines a type for a text that has passed [`check_name`], also when it is parsed or deserialised.
macro_rules! checked_name {
    ($(#[$doc:meta])* $name:ident, $kind:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = Fault;

            fn try_from(name: String) -> Result<Self> {
                check_name($kind, &name)?;
                Ok(Self(name))
            }
        }

        impl FromStr for $name {
            type Err = Fault;

            fn from_str(name: &str) -> Result<Self> {
                name.to_owned().try_into()
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

checked_name!(
    /// The name under which an agent has joined, and by which jobs refer to it.
    AgentName,
    "agent"
);
checked_name!(
    /// The id of a run, such as `20250331-143000-9f3a61c2`. Its end is random, so that a coordinator that was restored
    /// from a backup never issues one twice.
    RunId,
    "run"
);

impl AgentName {
    /// Returns the name of the agent inside the coordinator's process.
    pub fn local() -> Self {
        Self("local".into())
    }

    pub fn is_local(&self) -> bool {
        self.0 == "local"
    }
}

impl RunId {
    pub fn new(now: DateTime<Utc>) -> Self {
        Self(format!("{}-{}", now.format(RUN_TIME_FORMAT), random_hex::<4>()))
    }

    /// Returns the time at which the run was made, to the second. An id that a user typed may have none.
    pub fn time(&self) -> Option<DateTime<Utc>> {
        let (time, _) = chrono::NaiveDateTime::parse_and_remainder(&self.0, RUN_TIME_FORMAT).ok()?;
        Some(time.and_utc())
    }
}

/// Identifies one attempt at one task of a run, and is written as `RUN.TASK.ATTEMPT`. It also names the work table, the
/// stored rows that the attempt writes, so two attempts never write the same file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lease {
    pub run: RunId,
    /// The index of the task within the run.
    pub task: usize,
    pub attempt: u32,
}

impl Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.run, self.task, self.attempt)
    }
}

impl From<Lease> for String {
    fn from(lease: Lease) -> Self {
        lease.to_string()
    }
}

impl TryFrom<String> for Lease {
    type Error = Fault;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Lease {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (rest, attempt) = text.rsplit_once('.')?;
            let (run, task) = rest.rsplit_once('.')?;
            Some(Self { run: run.parse().ok()?, task: task.parse().ok()?, attempt: attempt.parse().ok()? })
        };
        parse().ok_or_else(|| fault!(BadUsage, "not a lease").with_hint("send the one from the assignment"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_cannot_name_a_path() {
        for bad in ["", "..", "../x", "a/b", ".hidden", "a b", &"x".repeat(64)] {
            assert!(bad.parse::<AgentName>().is_err(), "{bad}");
            assert!(format!("{bad}.0.1").parse::<Lease>().is_err(), "{bad}");
        }
        let lease = Lease { run: RunId::new(Utc::now()), task: 3, attempt: 2 };
        assert_eq!(lease.to_string().parse(), Ok(lease));
    }
}
