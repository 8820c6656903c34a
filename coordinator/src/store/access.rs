//! Client tokens, and the audit log.

use rowferry_identity::Fingerprint;
use rowferry_proto::v1;
use rowferry_types::{Result, fault};

use super::{Store, failed};
use crate::time::Timestamp;

impl Store {
    pub(crate) fn add_token(
        &mut self,
        token: &v1::CreateTokenRequest,
        secret: &Fingerprint,
        expires: Option<Timestamp>,
    ) -> Result<()> {
        let row = (
            &token.name,
            secret.as_str(),
            token.role,
            serde_json::to_string(&token.projects).map_err(failed)?,
            expires.map(|time| time.0),
        );
        match self.change("INSERT OR IGNORE INTO tokens VALUES (?1, ?2, ?3, ?4, ?5)", row)? {
            0 => Err(fault!(
                Refused,
                "there is a token `{}` already; revoke it, or choose another name",
                token.name
            )),
            _ => Ok(()),
        }
    }

    /// All of them by name, or the one with this secret if it still works.
    pub(crate) fn tokens(&self, secret: Option<&Fingerprint>) -> Result<Vec<v1::Token>> {
        const TOKENS: &str = "SELECT name, role, projects, expires_at FROM tokens
            WHERE ?1 IS NULL OR fingerprint = ?1 AND (expires_at IS NULL OR expires_at > ?2) ORDER BY name";
        let token = |(name, role, projects, expires): (_, _, String, Option<i64>)| {
            Ok(v1::Token {
                name,
                role,
                projects: serde_json::from_str(&projects).map_err(failed)?,
                expires_at: expires.map(|time| Timestamp(time).into()),
            })
        };
        self.all(TOKENS, (secret.map(Fingerprint::as_str), Timestamp::now().0), |row| row.try_into())?
            .into_iter()
            .map(token)
            .collect()
    }

    pub(crate) fn revoke_token(&mut self, name: &str) -> Result<()> {
        match self.change("DELETE FROM tokens WHERE name = ?1", [name])? {
            0 => Err(fault!(NotFound, "there is no token `{name}`; see `rowferry tokens list`")),
            _ => Ok(()),
        }
    }

    pub(crate) fn audit(&mut self, who: &str, action: &str, subject: &str, outcome: &str) -> Result<()> {
        const ADD: &str = "INSERT INTO audit (at, who, action, subject, outcome) VALUES (?1, ?2, ?3, substr(?4, 1, 200), ?5)";
        self.change(ADD, (Timestamp::now().0, who, action, subject, outcome)).map(drop)
    }

    /// Entries with sequence numbers below `before`, newest first.
    pub(crate) fn audit_entries(&self, before: i64, limit: u32) -> Result<Vec<(i64, v1::AuditEntry)>> {
        const PAGE: &str = "SELECT sequence, at, who, action, subject, outcome FROM audit WHERE sequence < ?1 ORDER BY sequence DESC LIMIT ?2";
        let entry = |(sequence, at, who, action, subject, outcome)| {
            (sequence, v1::AuditEntry { at: Some(Timestamp(at).into()), who, action, subject, outcome })
        };
        self.all(PAGE, (before, limit), |row| row.try_into().map(entry))
    }
}
