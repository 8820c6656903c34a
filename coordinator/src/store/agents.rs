//! Invites, and the agents that used them.

use rowferry_identity::Fingerprint;
use rowferry_types::{AgentName, Result, fault};
use rusqlite::OptionalExtension;

use super::{Store, failed};
use crate::time::Timestamp;

pub(crate) struct Enrolled {
    pub name: AgentName,
    pub version: String,
    pub last_contact: Option<Timestamp>,
    pub connections: Vec<String>,
    pub certified_until: Option<Timestamp>,
    pub is_silent: bool,
    pub joined: Timestamp,
}

impl Store {
    pub(crate) fn add_invite(
        &mut self,
        invite: &Fingerprint,
        agent: &AgentName,
        expires: Timestamp,
    ) -> Result<()> {
        let row = (invite.as_str(), agent.as_str(), expires.0);
        self.0.execute("INSERT INTO invites VALUES (?1, ?2, ?3, NULL)", row).map(drop).map_err(failed)
    }

    /// Spends an invite, and makes `key` the only one that may use its name.
    pub(crate) fn enrol(
        &mut self,
        invite: &Fingerprint,
        key: &Fingerprint,
        now: Timestamp,
    ) -> Result<AgentName> {
        const INVITE: &str = "SELECT agent, expires_at, used_by FROM invites WHERE fingerprint = ?1";
        const ENROL: &str = "INSERT INTO agents (name, key, joined_at) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET key = ?2, joined_at = ?3";
        let found: Option<(String, i64, Option<String>)> =
            self.0.query_row(INVITE, [invite.as_str()], |row| row.try_into()).optional().map_err(failed)?;
        let Some((name, expires, used_by)) = found else {
            return Err(fault!(
                AuthFailed,
                "the coordinator does not know this invite; make one with `rowferry agents invite NAME`"
            ));
        };
        let name: AgentName = name.parse()?;
        let refused = |why| {
            Err(fault!(AuthFailed, "the invite {why}; make a new one with `rowferry agents invite {name}`"))
        };
        match used_by {
            // The answer to this very join was lost on the way.
            Some(used_by) if used_by == key.as_str() && self.is_enrolled(&name, key)? => return Ok(name),
            Some(_) => return refused("was already used"),
            None if now.0 >= expires => return refused("has expired"),
            None => {}
        }
        let transaction = self.0.transaction().map_err(failed)?;
        transaction
            .execute(
                "UPDATE invites SET used_by = ?2 WHERE fingerprint = ?1",
                [invite.as_str(), key.as_str()],
            )
            .map_err(failed)?;
        transaction.execute(ENROL, (name.as_str(), key.as_str(), now.0)).map_err(failed)?;
        transaction.commit().map_err(failed)?;
        Ok(name)
    }

    pub(crate) fn is_enrolled(&self, name: &AgentName, key: &Fingerprint) -> Result<bool> {
        let found = self.all(
            "SELECT 1 FROM agents WHERE name = ?1 AND key = ?2",
            [name.as_str(), key.as_str()],
            |_| Ok(()),
        )?;
        Ok(!found.is_empty())
    }

    pub(crate) fn note_contact(
        &mut self,
        name: &AgentName,
        version: &str,
        connections: &[String],
        at: Timestamp,
    ) -> Result<()> {
        let row = (name.as_str(), version, serde_json::to_string(connections).map_err(failed)?, at.0);
        self.change(
            "UPDATE agents SET version = ?2, connections = ?3, last_contact = ?4 WHERE name = ?1",
            row,
        )
        .map(drop)
    }

    pub(crate) fn note_certificate(&mut self, name: &AgentName, expires: Timestamp) -> Result<()> {
        self.change("UPDATE agents SET certified_until = ?2 WHERE name = ?1", (name.as_str(), expires.0))
            .map(drop)
    }

    pub(crate) fn note_silence(&mut self, name: &AgentName, is_silent: bool) -> Result<()> {
        self.change("UPDATE agents SET is_silent = ?2 WHERE name = ?1", (name.as_str(), is_silent)).map(drop)
    }

    /// False if it has neither joined nor been invited.
    pub(crate) fn revoke_agent(&mut self, name: &AgentName) -> Result<bool> {
        let invites = self.change("DELETE FROM invites WHERE agent = ?1", [name.as_str()])?;
        Ok(invites + self.change("DELETE FROM agents WHERE name = ?1", [name.as_str()])? > 0)
    }

    /// In the order of their names.
    pub(crate) fn agents(&self) -> Result<Vec<Enrolled>> {
        const ALL: &str = "SELECT name, version, last_contact, connections, certified_until, is_silent, joined_at FROM agents ORDER BY name";
        let enrolled = |(name, version, at, connections, until, is_silent, joined): (
            String,
            _,
            Option<i64>,
            String,
            Option<i64>,
            _,
            _,
        )| {
            Ok(Enrolled {
                name: name.parse()?,
                version,
                last_contact: at.map(Timestamp),
                connections: serde_json::from_str(&connections).map_err(failed)?,
                certified_until: until.map(Timestamp),
                is_silent,
                joined: Timestamp(joined),
            })
        };
        self.all(ALL, (), |row| row.try_into())?.into_iter().map(enrolled).collect()
    }
}
