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

    pub(crate) fn note_contact(&mut self, name: &AgentName, version: &str, at: Timestamp) -> Result<()> {
        let row = (name.as_str(), version, at.0);
        self.0
            .execute("UPDATE agents SET version = ?2, last_contact = ?3 WHERE name = ?1", row)
            .map(drop)
            .map_err(failed)
    }

    pub(crate) fn agents(&self) -> Result<Vec<Enrolled>> {
        let rows: Vec<(String, String, Option<i64>)> =
            self.all("SELECT name, version, last_contact FROM agents", (), |row| row.try_into())?;
        let enrolled = |(name, version, at): (String, _, Option<i64>)| {
            Ok(Enrolled { name: name.parse()?, version, last_contact: at.map(Timestamp) })
        };
        rows.into_iter().map(enrolled).collect()
    }
}
