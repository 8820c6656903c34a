//! The settings of an incremental transfer. Its cursor says how it tells new rows from old ones, and its position
//! says how far it has read.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use rowferry_core::{Fault, Result, fault};
use rowferry_data::Number;
use serde::{Deserialize, Serialize};

use crate::yaml::parse_duration;

/// How a transfer finds the rows that are new since its last run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cursor {
    /// New rows have a greater value in this column.
    Column { name: String, lookback: Option<Lookback> },
    /// New rows are those of files that no earlier run has read.
    Files,
    /// The database's own log lists the changes (CDC).
    Journal,
    /// The agent compares all rows with a copy of those that it last sent, and so finds the same kinds of changes.
    Diff,
}

/// How far behind its position a transfer reads again, to catch rows that were committed late.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lookback {
    Time(Duration),
    /// A positive number, as it was written.
    Amount(String),
}

/// What a transfer does when it can no longer continue from its position, as when the source has purged its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnGap {
    /// Fail until someone resets the position, since the target may hold the only copy of some rows.
    #[default]
    Stop,
    /// Read the source again from its start.
    Reload,
}

/// The keys of a transfer that its position depends on, each with its value. If one changes, the position is no longer
/// valid.
pub type Fingerprint = BTreeMap<String, String>;

impl FromStr for Lookback {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self> {
        match Number::parse(text) {
            Some(number) if number.significant_digits() > 0 && !text.starts_with('-') => {
                Ok(Self::Amount(text.into()))
            }
            Some(_) => {
                Err(fault!(BadJob, "`lookback` must be more than zero").with_hint("or else leave it out"))
            }
            None => parse_duration(text).map(Self::Time),
        }
    }
}

impl std::fmt::Display for Lookback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Time(time) => humantime::format_duration(*time).fmt(f),
            Self::Amount(amount) => f.write_str(amount),
        }
    }
}
