//! Stores the agents that have joined, with their labels, and the names of those that are revoked or being retired.
//! A key is known by its hash.

use rowferry_core::{AgentName, Labels, Result};
use rowferry_identity::Fingerprint;
use serde::Deserialize;

use super::connection::Store;
use super::database::{from_json, to_json};
use crate::time::Timestamp;

/// An agent that has joined, as it was when it last connected or disconnected.
pub(crate) struct EnrolledAgent {
    pub name: AgentName,
    pub version: String,
    pub last_contact: Option<Timestamp>,
    /// The names of the connections that it has.
    pub connections: Vec<String>,
    /// When its certificate expires.
    pub certified_until: Option<Timestamp>,
    /// An alert has said that it is offline, and none has said yet that it is back.
    pub is_silent: bool,
    pub joined: Timestamp,
    pub labels: Labels,
}

/// An agent as the database has it. The fields are in the order of the query's columns.
#[derive(Deserialize)]
struct AgentRow {
    name: AgentName,
    version: String,
    last_contact: Option<Timestamp>,
    connections_json: String,
    certified_until: Option<Timestamp>,
    is_silent: u8,
    joined: Timestamp,
    labels_json: String,
}

impl Store {
    /// Makes `key` the only one that may use this name, within the caller's transaction. With no `labels`, the agent
    /// keeps those that the name has had.
    pub(super) fn add_agent(
        &self,
        name: &AgentName,
        key: &Fingerprint,
        labels: &Labels,
        now: Timestamp,
    ) -> Result<()> {
        const ADD: &str = "INSERT INTO agents (name, key, joined_at, labels) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT (name) DO UPDATE SET key = ?2, joined_at = ?3, labels = ?4";
        const UNREVOKE: &str = "DELETE FROM revoked_agents WHERE name = ?1 RETURNING labels";
        const INHERIT: &str = "INSERT INTO positions (job, step, agent, record)
            SELECT job, step, agent, record FROM successor_positions WHERE agent = ?1 ON CONFLICT DO NOTHING";
        self.write(INHERIT, [name])?;
        self.write("DELETE FROM successor_positions WHERE agent = ?1", [name])?;
        let earlier_labels = match self.records::<Labels>(UNREVOKE, [name])?.pop() {
            Some(of_revoked) => of_revoked,
            None => self.labels(name)?,
        };
        let labels = if labels.is_empty() { &earlier_labels } else { labels };
        self.write(ADD, (name, key, now, to_json(labels)?))
    }

    /// Whether an agent of this name has joined, and has not been revoked.
    pub(crate) fn has_joined(&self, name: &AgentName) -> Result<bool> {
        self.exists("SELECT 1 FROM agents WHERE name = ?1", [name])
    }

    /// Whether the name is that of an agent which has joined, even if it has been revoked. A retired one is forgotten.
    pub(crate) fn knows_agent(&self, name: &AgentName) -> Result<bool> {
        Ok(self.has_joined(name)? || self.exists("SELECT 1 FROM revoked_agents WHERE name = ?1", [name])?)
    }

    /// Whether `key` is the one that may use this name.
    pub(crate) fn is_enrolled(&self, name: &AgentName, key: &Fingerprint) -> Result<bool> {
        self.exists("SELECT 1 FROM agents WHERE name = ?1 AND key = ?2", (name, key))
    }

    /// Records what an agent has said about itself, to show while it is offline.
    pub(crate) fn note_contact(
        &mut self,
        name: &AgentName,
        version: &str,
        connections: &[String],
        at: Timestamp,
    ) -> Result<()> {
        const NOTE: &str =
            "UPDATE agents SET version = ?2, connections = ?3, last_contact = ?4 WHERE name = ?1";
        self.write(NOTE, (name, version, to_json(&connections)?, at))
    }

    pub(crate) fn note_certificate(&mut self, name: &AgentName, expires: Timestamp) -> Result<()> {
        self.write("UPDATE agents SET certified_until = ?2 WHERE name = ?1", (name, expires))
    }

    /// Records whether the last alert about an agent has said that it is offline.
    pub(crate) fn note_silence(&mut self, name: &AgentName, is_silent: bool) -> Result<()> {
        self.write("UPDATE agents SET is_silent = ?2 WHERE name = ?1", (name, is_silent))
    }

    /// Voids an agent's key and its invites. Returns false if it has neither joined nor been invited.
    pub(crate) fn revoke_agent(&mut self, name: &AgentName) -> Result<bool> {
        self.transaction(|| {
            let invites = self.change("DELETE FROM invites WHERE agent = ?1", [name])?;
            self.write("INSERT INTO revoked_agents SELECT name, labels FROM agents WHERE name = ?1", [name])?;
            Ok(invites + self.change("DELETE FROM agents WHERE name = ?1", [name])? > 0)
        })
    }

    /// Takes an agent out of [`Self::agents`], so that no pattern and no label chooses it any more. Its key still works.
    pub(crate) fn begin_retiring(&mut self, name: &AgentName) -> Result<()> {
        self.write("INSERT INTO retiring_agents VALUES (?1) ON CONFLICT DO NOTHING", [name])
    }

    pub(crate) fn abandon_retiring(&mut self, name: &AgentName) -> Result<()> {
        self.write("DELETE FROM retiring_agents WHERE name = ?1", [name])
    }

    pub(crate) fn is_retiring(&self, name: &AgentName) -> Result<bool> {
        self.exists("SELECT 1 FROM retiring_agents WHERE name = ?1", [name])
    }

    pub(crate) fn retiring_agents(&self) -> Result<Vec<AgentName>> {
        self.all("SELECT name FROM retiring_agents ORDER BY name", ())
    }

    /// Forgets a retiring agent that has been revoked, so that its name is free.
    pub(crate) fn finish_retiring(&mut self, name: &AgentName) -> Result<()> {
        self.transaction(|| {
            self.write("DELETE FROM invites WHERE agent = ?1", [name])?;
            self.write("DELETE FROM revoked_agents WHERE name = ?1", [name])?;
            self.write("DELETE FROM retiring_agents WHERE name = ?1", [name])
        })
    }

    pub(crate) fn set_labels(&mut self, name: &AgentName, labels: &Labels) -> Result<()> {
        self.write("UPDATE agents SET labels = ?2 WHERE name = ?1", (name, to_json(labels)?))
    }

    /// Gives an agent's labels. An agent that has not joined has none.
    pub(crate) fn labels(&self, name: &AgentName) -> Result<Labels> {
        Ok(self.records("SELECT labels FROM agents WHERE name = ?1", [name])?.pop().unwrap_or_default())
    }

    /// Gives the agents in the order of their names. `local` is not among them, nor is one that is being retired.
    pub(crate) fn agents(&self) -> Result<Vec<EnrolledAgent>> {
        const ALL: &str =
            "SELECT name, version, last_contact, connections, certified_until, is_silent, joined_at, labels
            FROM agents WHERE name NOT IN (SELECT name FROM retiring_agents) ORDER BY name";
        let mut agents = Vec::new();
        for row in self.all::<AgentRow>(ALL, ())? {
            agents.push(EnrolledAgent {
                name: row.name,
                version: row.version,
                last_contact: row.last_contact,
                connections: from_json(&row.connections_json)?,
                certified_until: row.certified_until,
                is_silent: row.is_silent == 1,
                joined: row.joined,
                labels: from_json(&row.labels_json)?,
            });
        }
        Ok(agents)
    }
}
