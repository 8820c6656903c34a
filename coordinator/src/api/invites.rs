//! Makes invites for agents and tokens for clients. Only the hash of each secret is stored.

use std::time::Duration;

use globset::Glob;
use rowferry_core::{AgentName, Result, check_name, fault};
use rowferry_identity::Invite;
use rowferry_proto::v1::{self, Role};

use super::labels;
use crate::dispatcher::sessions::Sessions;
use crate::store::{Invitee, NewInvite, Store};
use crate::time::Timestamp;

const DEFAULT_INVITE_LIFETIME: Duration = Duration::from_hours(24);
const LONGEST_PATTERN: usize = 200;

/// Stores an invite for the requested name or pattern.
pub(super) fn invite_agent(
    store: &mut Store,
    sessions: &Sessions,
    request: v1::InviteAgentRequest,
    mut secret: Invite,
    now: Timestamp,
) -> Result<v1::InviteAgentResponse> {
    labels::check(&request.labels)?;
    let invitee = match parse_pattern(&request.name)? {
        Some(pattern) => check_many(pattern, &request)?,
        None => check_one(sessions, &request)?,
    };
    let replaces = match &invitee {
        Invitee::One(name) => store.knows_agent(name)?,
        Invitee::Many { .. } => false,
    };
    secret.is_for_many = matches!(invitee, Invitee::Many { .. });
    let expires = expiry(request.lifetime, now)?.unwrap_or(now + DEFAULT_INVITE_LIFETIME);
    store.add_invite(&secret.fingerprint(), &NewInvite { invitee, labels: request.labels, expires })?;
    Ok(v1::InviteAgentResponse { token: secret.token()?, expires_at: Some(expires.into()), replaces })
}

/// Reads a pattern of agents, as a job's `agent` has it. Returns `None` for a text without wildcards.
pub(super) fn parse_pattern(text: &str) -> Result<Option<Glob>> {
    if !text.contains(['*', '?', '[', '{']) {
        return Ok(None);
    }
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.*?[]!{},".contains(c));
    match Glob::new(text) {
        Ok(pattern) if is_plain && text.len() <= LONGEST_PATTERN => Ok(Some(pattern)),
        _ => Err(fault!(BadUsage, "not a pattern of agents' names").with_hint("write it like 'store-*'")),
    }
}

/// Checks an invite for one name. If an agent of that name is online, the request must say `replace`.
fn check_one(sessions: &Sessions, request: &v1::InviteAgentRequest) -> Result<Invitee> {
    let name: AgentName = request.name.parse()?;
    if name.is_local() {
        return Err(
            fault!(BadUsage, "`local` is the coordinator's own agent").with_hint("choose another name")
        );
    }
    if request.uses > 1 {
        return Err(fault!(BadUsage, "only one agent can join as `{name}`")
            .with_hint("leave out --uses, or invite a pattern such as 'store-*'"));
    }
    if sessions.is_online(&name) && !request.replace {
        return Err(fault!(
            Refused,
            "agent `{name}` is online, and whoever joins with this invite would cut it off"
        )
        .with_hint(format!("choose another name, or use `rowferry agents invite {name} --replace`")));
    }
    Ok(Invitee::One(name))
}

fn check_many(pattern: Glob, request: &v1::InviteAgentRequest) -> Result<Invitee> {
    if request.uses == 0 {
        return Err(fault!(BadUsage, "an invite for a pattern must say how many agents may join")
            .with_hint("add --uses N"));
    }
    if request.replace {
        return Err(fault!(BadUsage, "an invite for a pattern replaces no agent")
            .with_hint("leave out --replace, or invite one name"));
    }
    Ok(Invitee::Many { pattern, uses: request.uses })
}

/// Checks the token's name, projects and role, stores it, and returns the text that its holder presents.
pub(super) fn create_token(
    store: &mut Store,
    request: &v1::CreateTokenRequest,
    secret: &Invite,
    now: Timestamp,
) -> Result<v1::CreateTokenResponse> {
    check_name("token", &request.name)?;
    for project in &request.projects {
        check_name("project", project)?;
    }
    if request.name == "admin" {
        return Err(fault!(BadUsage, "the audit log calls the holder of admin.yaml `admin`")
            .with_hint("choose another name"));
    }
    if request.role() == Role::Unspecified {
        return Err(fault!(BadUsage, "a token needs a role: viewer, operator or admin"));
    }
    store.add_token(request, &secret.fingerprint(), expiry(request.lifetime, now)?)?;
    Ok(v1::CreateTokenResponse { token: secret.client_token()? })
}

/// When something that is made now expires, if the request gives it a lifetime.
fn expiry(lifetime: Option<prost_types::Duration>, now: Timestamp) -> Result<Option<Timestamp>> {
    let Some(lifetime) = lifetime else { return Ok(None) };
    let lifetime =
        Duration::try_from(lifetime).map_err(|_| fault!(BadUsage, "a lifetime cannot be negative"))?;
    Ok(Some(now + lifetime))
}
