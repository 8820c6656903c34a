//! Stores how each site of each job has last fared. A *site* is an agent with a transfer, or one of a load's pattern of
//! agents.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Fault, Result};
use serde::{Deserialize, Serialize};

use super::connection::Store;
use super::database::{from_json, to_json};
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SiteHealth {
    /// When a run last brought the site up to date.
    pub loaded_at: Option<Timestamp>,
    /// When that run read the source. All rows from before then have been loaded.
    pub read_at: Option<Timestamp>,
    /// Why its last run did not bring it up to date.
    pub error: Option<Fault>,
    /// An alert has said that the site fails, and none has said yet that it has recovered.
    pub is_failing: bool,
    /// The same for being late.
    pub is_late: bool,
}

/// A site's new health, with the alert that it is worth.
pub(crate) struct SiteUpdate {
    pub agent: AgentName,
    pub health: SiteHealth,
    /// The JSON to post to the webhook.
    pub alert: Option<String>,
    pub at: Timestamp,
}

impl Store {
    /// Gives a site's health. One that has had no run has the default.
    pub(crate) fn site(&self, job: &str, agent: &AgentName) -> Result<SiteHealth> {
        const ONE: &str = "SELECT record FROM sites WHERE job = ?1 AND agent = ?2";
        Ok(self.records(ONE, (job, agent))?.pop().unwrap_or_default())
    }

    pub(crate) fn sites(&self, job: &str) -> Result<BTreeMap<AgentName, SiteHealth>> {
        let rows: Vec<(AgentName, String)> =
            self.all("SELECT agent, record FROM sites WHERE job = ?1", [job])?;
        rows.into_iter().map(|(agent, record)| Ok((agent, from_json(&record)?))).collect()
    }

    pub(crate) fn save_sites(&mut self, job: &str, updates: &[SiteUpdate]) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        self.transaction(|| self.write_sites(job, updates))
    }

    /// Writes the updates within the caller's transaction.
    pub(super) fn write_sites(&self, job: &str, updates: &[SiteUpdate]) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO sites VALUES (?1, ?2, ?3) ON CONFLICT (job, agent) DO UPDATE SET record = ?3";
        for update in updates {
            self.write(SAVE, (job, &update.agent, to_json(&update.health)?))?;
            if let Some(body) = &update.alert {
                self.add_alert(body, update.at)?;
            }
        }
        Ok(())
    }

    /// Whether `process` is the one that the agent named in its last session.
    pub(crate) fn is_last_process(&self, agent: &AgentName, process: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM agents WHERE name = ?1 AND process = ?2", (agent, process))
    }

    pub(crate) fn note_process(&mut self, agent: &AgentName, process: &str) -> Result<()> {
        self.write("UPDATE agents SET process = ?2 WHERE name = ?1 AND process <> ?2", (agent, process))
    }

    /// Forgets how an agent has fared in all jobs, so that a later one of its name starts from nothing.
    pub(crate) fn forget_site(&mut self, agent: &AgentName) -> Result<()> {
        self.write("DELETE FROM sites WHERE agent = ?1", [agent])
    }
}
