//! Stores invites, and decides who may join with one. An invite is known by the hash of its secret.
//!
//! An invite for one name works once, and replaces any agent of that name. An invite for a pattern works a number of
//! times, and only for names that are new.

use globset::Glob;
use rowferry_core::{AgentName, Code, Fault, Labels, OrFault, Result, fault};
use rowferry_identity::Fingerprint;
use rowferry_proto::v1;
use serde::Deserialize;

use super::connection::Store;
use super::database::{from_json, to_json};
use crate::time::Timestamp;

/// The condition that an invite can still be used at the time `?1`.
const IS_PENDING: &str = "expires_at > ?1 AND used_by IS NULL AND coalesce(uses_left, 1) > 0";

/// Who may join with an invite.
pub(crate) enum Invitee {
    One(AgentName),
    Many { pattern: Glob, uses: u32 },
}

pub(crate) struct NewInvite {
    pub invitee: Invitee,
    pub labels: Labels,
    pub expires: Timestamp,
}

/// An invite as the database has it. The fields are in the order of the query's columns.
#[derive(Deserialize)]
struct InviteRow {
    fingerprint: Fingerprint,
    name_or_pattern: String,
    expires: Timestamp,
    /// The key that has spent an invite for one agent.
    used_by: Option<Fingerprint>,
    labels_json: String,
    /// This is set in an invite for many agents.
    uses_left: Option<u32>,
}

const SELECT_INVITES: &str = "SELECT fingerprint, agent, expires_at, used_by, labels, uses_left FROM invites";

impl Store {
    pub(crate) fn add_invite(&mut self, secret: &Fingerprint, invite: &NewInvite) -> Result<()> {
        const ADD: &str = "INSERT INTO invites (fingerprint, agent, expires_at, labels, uses_left) VALUES (?1, ?2, ?3, ?4, ?5)";
        let (name_or_pattern, uses) = match &invite.invitee {
            Invitee::One(name) => (name.as_str(), None),
            Invitee::Many { pattern, uses } => (pattern.glob(), Some(*uses)),
        };
        self.write(ADD, (secret, name_or_pattern, invite.expires, to_json(&invite.labels)?, uses))
    }

    pub(crate) fn has_invite(&self, secret: &Fingerprint) -> Result<bool> {
        self.exists("SELECT 1 FROM invites WHERE fingerprint = ?1", [secret])
    }

    /// Gives the invites that can still be used, each with the hash of its secret, in the order of name and hash.
    pub(crate) fn pending_invites(&self, now: Timestamp) -> Result<Vec<(Fingerprint, v1::PendingInvite)>> {
        let query = format!("{SELECT_INVITES} WHERE {IS_PENDING} ORDER BY agent, fingerprint");
        let mut invites = Vec::new();
        for row in self.all::<InviteRow>(&query, [now])? {
            let invite = v1::PendingInvite {
                name: row.name_or_pattern,
                labels: from_json(&row.labels_json)?,
                uses_left: row.uses_left.unwrap_or(1),
                expires_at: Some(row.expires.into()),
            };
            invites.push((row.fingerprint, invite));
        }
        Ok(invites)
    }

    /// Voids the invites that were made for exactly this pattern. Returns false if there are none.
    pub(crate) fn revoke_invites(&mut self, pattern: &Glob) -> Result<bool> {
        Ok(self.change("DELETE FROM invites WHERE agent = ?1", [pattern.glob()])? > 0)
    }

    /// Spends an invite, and makes `key` the only one that may use the name which it returns. `wanted` is the name that
    /// the agent has asked for. An agent that repeats its join, because the answer was lost, spends nothing.
    pub(crate) fn enrol(
        &mut self,
        secret: &Fingerprint,
        wanted: Option<&AgentName>,
        key: &Fingerprint,
        now: Timestamp,
    ) -> Result<AgentName> {
        let query = format!("{SELECT_INVITES} WHERE fingerprint = ?1");
        let Some(invite) = self.one::<InviteRow>(&query, [secret])? else {
            return Err(fault!(AuthFailed, "the coordinator does not know this invite")
                .with_hint("make one with `rowferry agents invite NAME`"));
        };
        if invite.uses_left.is_some() {
            self.enrol_one_of_many(&invite, wanted, key, now)
        } else {
            self.enrol_the_one(&invite, wanted, key, now)
        }
    }

    fn enrol_the_one(
        &self,
        invite: &InviteRow,
        wanted: Option<&AgentName>,
        key: &Fingerprint,
        now: Timestamp,
    ) -> Result<AgentName> {
        let name: AgentName = invite.name_or_pattern.parse()?;
        if let Some(wanted) = wanted
            && *wanted != name
        {
            return Err(fault!(BadUsage, "the invite is for agent `{name}`, and --name says `{wanted}`")
                .with_hint(format!(
                    "correct --name, or make an invite with `rowferry agents invite {wanted}`"
                )));
        }
        match &invite.used_by {
            Some(used_by) if used_by == key && self.is_enrolled(&name, key)? => return Ok(name),
            Some(_) => return Err(void_invite("was already used", name.as_str())),
            None if now >= invite.expires => return Err(void_invite("has expired", name.as_str())),
            None => {}
        }
        if self.is_retiring(&name)? {
            return Err(fault!(Refused, "agent `{name}` is being retired").with_hint(format!(
                "finish that with `rowferry agents retire {name}`, and invite it again"
            )));
        }
        self.spend(invite, &name, key, now)?;
        Ok(name)
    }

    fn enrol_one_of_many(
        &self,
        invite: &InviteRow,
        wanted: Option<&AgentName>,
        key: &Fingerprint,
        now: Timestamp,
    ) -> Result<AgentName> {
        let pattern = &invite.name_or_pattern;
        let name = check_wanted_name(wanted, pattern)?;
        if self.is_enrolled(name, key)? {
            return Ok(name.clone());
        }
        let arguments = format!("'{pattern}' --uses N");
        if now >= invite.expires {
            return Err(void_invite("has expired", &arguments));
        }
        if invite.uses_left == Some(0) {
            return Err(void_invite("is used up", &arguments));
        }
        // A revoked agent counts as known. Its host may still have this invite, and another host would inherit its
        // positions.
        if self.knows_agent(name)? {
            return Err(fault!(
                Refused,
                "there is an agent `{name}` already, and an invite for many replaces none"
            )
            .with_hint(format!(
                "choose another --name, or replace it with `rowferry agents invite {name}`"
            )));
        }
        let has_own_invite = format!("SELECT 1 FROM invites WHERE {IS_PENDING} AND agent = ?2 LIMIT 1");
        if self.exists(&has_own_invite, (now, name))? {
            return Err(fault!(Refused, "agent `{name}` has an invite of its own")
                .with_hint(format!("join with that one, or void it with `rowferry agents revoke {name}`")));
        }
        self.spend(invite, name, key, now)?;
        Ok(name.clone())
    }

    /// Takes one use of the invite and adds the agent, in one transaction.
    fn spend(&self, invite: &InviteRow, name: &AgentName, key: &Fingerprint, now: Timestamp) -> Result<()> {
        const SPEND_ONE_USE: &str = "UPDATE invites SET uses_left = uses_left - 1 WHERE fingerprint = ?1";
        const SPEND_ONLY_USE: &str = "UPDATE invites SET used_by = ?2 WHERE fingerprint = ?1";
        // The two names are failpoints, at which tests can crash the process before and after the commit.
        self.commit(["invite.spending", "invite.spent"], || {
            if invite.uses_left.is_some() {
                self.write(SPEND_ONE_USE, [&invite.fingerprint])?;
            } else {
                self.write(SPEND_ONLY_USE, [&invite.fingerprint, key])?;
            }
            self.add_agent(name, key, &from_json(&invite.labels_json)?, now)
        })
    }
}

/// Gives the name that an agent has asked for, if an invite for `pattern` permits it.
fn check_wanted_name<'a>(wanted: Option<&'a AgentName>, pattern: &str) -> Result<&'a AgentName> {
    let Some(name) = wanted else {
        return Err(fault!(BadUsage, "the invite is for many agents, and this one has not said its name").with_hint(
            format!("pass a --name that matches `{pattern}`; release 0.1.0 has no --name, and needs an invite of its own"),
        ));
    };
    if name.is_local() {
        return Err(
            fault!(BadUsage, "`local` is the coordinator's own agent").with_hint("choose another --name")
        );
    }
    let glob = Glob::new(pattern).or_fault(Code::Corrupt, "read the invite's pattern")?;
    if !glob.compile_matcher().is_match(name.as_str()) {
        return Err(fault!(BadUsage, "the invite is for `{pattern}`, which `{name}` does not match")
            .with_hint("correct --name"));
    }
    Ok(name)
}

/// The fault for an invite that no longer works. `arguments` are those of the command that makes another like it.
fn void_invite(why: &str, arguments: &str) -> Fault {
    fault!(AuthFailed, "the invite {why}")
        .with_hint(format!("make a new one with `rowferry agents invite {arguments}`"))
}
