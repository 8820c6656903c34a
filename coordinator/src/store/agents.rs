//! Stores invites, and the agents that have joined with them. Invites and keys are known by their hashes.

use rowferry_core::{AgentName, Labels, Result, fault};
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
    #[allow(dead_code)]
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
    pub(crate) fn add_invite(
        &mut self,
        invite: &Fingerprint,
        agent: &AgentName,
        expires: Timestamp,
    ) -> Result<()> {
        self.write("INSERT INTO invites VALUES (?1, ?2, ?3, NULL)", (invite, agent, expires))
    }

    /// Spends an invite, and makes `key` the only one that may use its name.
    pub(crate) fn enrol(
        &mut self,
        invite: &Fingerprint,
        key: &Fingerprint,
        now: Timestamp,
    ) -> Result<AgentName> {
        const INVITE: &str = "SELECT agent, expires_at, used_by FROM invites WHERE fingerprint = ?1";
        const ENROL: &str = "INSERT INTO agents (name, key, joined_at) VALUES (?1, ?2, ?3)
            ON CONFLICT (name) DO UPDATE SET key = ?2, joined_at = ?3";
        let row: Option<(AgentName, Timestamp, Option<Fingerprint>)> = self.one(INVITE, [invite])?;
        let Some((name, expires, used_by)) = row else {
            return Err(fault!(AuthFailed, "the coordinator does not know this invite")
                .with_hint("make one with `rowferry agents invite NAME`"));
        };

        let refused = |why| {
            Err(fault!(AuthFailed, "the invite {why}")
                .with_hint(format!("make a new one with `rowferry agents invite {name}`")))
        };
        match used_by {
            // The agent repeats its join, because the answer was lost on the way.
            Some(used_by) if used_by == *key && self.is_enrolled(&name, key)? => return Ok(name),
            Some(_) => return refused("was already used"),
            None if now >= expires => return refused("has expired"),
            None => {}
        }
        // The two names are failpoints, at which tests can crash the process before and after the commit.
        self.commit(["invite.spending", "invite.spent"], || {
            self.write("UPDATE invites SET used_by = ?2 WHERE fingerprint = ?1", [invite, key])?;
            self.write(ENROL, (&name, key, now))
        })?;
        Ok(name)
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

    /// Removes an agent and its invites. Returns false if it has neither joined nor been invited.
    pub(crate) fn revoke_agent(&mut self, name: &AgentName) -> Result<bool> {
        self.transaction(|| {
            let invites = self.change("DELETE FROM invites WHERE agent = ?1", [name])?;
            Ok(invites + self.change("DELETE FROM agents WHERE name = ?1", [name])? > 0)
        })
    }

    /// Gives an agent's labels. An agent that has not joined has none.
    pub(crate) fn labels(&self, name: &AgentName) -> Result<Labels> {
        Ok(self.records("SELECT labels FROM agents WHERE name = ?1", [name])?.pop().unwrap_or_default())
    }

    /// Gives the agents in the order of their names. `local` is not among them.
    pub(crate) fn agents(&self) -> Result<Vec<EnrolledAgent>> {
        const ALL: &str =
            "SELECT name, version, last_contact, connections, certified_until, is_silent, joined_at, labels
            FROM agents ORDER BY name";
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
