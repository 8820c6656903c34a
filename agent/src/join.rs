//! Gives an agent its identity, which is its certificate and the coordinator's address. The first start redeems an
//! invite for it, and later starts read it from the data folder.

use std::path::Path;
use std::time::Duration;

use rowferry_core::{AgentName, Class, Fault, Result, fault};
use rowferry_identity::{AgentKey, Invite, Profile};
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::{Proxy, Route, dial_to_join, from_status, v1};
use tokio::time::Instant;

use crate::back_off::BackOff;

pub(crate) const IDENTITY_FILE: &str = "identity.yaml";
/// A join with an invite for one agent is retried only for this long, since someone is usually watching, and can simply
/// repeat it. An invite for many is used by unattended hosts, perhaps all at once, so they keep trying.
const RETRY_PERIOD: Duration = Duration::from_secs(4);
/// One request to join may take this long.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads the agent's identity, or joins with the invite `token` if that has not been used here yet. `name` is the name
/// that the user expects it to have. `address` overrides the coordinator's address in the invite or the identity.
pub async fn identity(
    data: &Path,
    token: Option<&str>,
    name: Option<&AgentName>,
    address: Option<&str>,
    proxy: &Proxy,
) -> Result<Profile> {
    let file = data.join(IDENTITY_FILE);
    let stored = if file.exists() { Some(Profile::read(&file)?) } else { None };
    let invite = token.map(Invite::from_token).transpose()?;
    let mut profile = match (stored, invite) {
        (Some(stored), None) => stored,
        (Some(stored), Some(invite)) if has_no_need_of(&stored, &invite)? => stored,
        (_, Some(invite)) => {
            // The key is on disk before the invite is spent, so that a join which is cut off can be repeated.
            let key_file = data.join("joining.key");
            let key = AgentKey::open(&key_file)?;
            let route =
                Route { addresses: address.unwrap_or(&invite.coordinator).into(), proxy: proxy.clone() };
            let profile = join(&invite, name, &route, &key).await?;
            // Tests can crash the process at these failpoints, before and after the identity is stored.
            rowferry_core::failpoint("identity.writing");
            profile.write(&file)?;
            rowferry_core::failpoint("identity.written");

            std::fs::remove_file(&key_file).map_err(|error| Fault::io("remove joining.key", &error))?;
            profile
        }
        (None, None) => {
            return Err(fault!(BadUsage, "this agent has not joined yet")
                .with_hint("pass --join with an invite from `rowferry agents invite NAME`"));
        }
    };
    // A data folder that was copied with an image would otherwise make all its hosts the same agent.
    if let (Some(name), Some(certified)) = (name, profile.credentials.agent_name())
        && *name != certified
    {
        return Err(fault!(
            BadUsage,
            "this data folder is that of agent `{certified}`, and --name says `{name}`"
        )
        .with_hint(format!("correct --name, or delete {} to join as a new agent", file.display())));
    }
    if let Some(address) = address {
        address.clone_into(&mut profile.coordinator);
    }
    Ok(profile)
}

/// Whether an agent with this identity ignores the invite. An invite for many never replaces an agent, so a fleet can be
/// given a new one without harm to the hosts that have joined.
fn has_no_need_of(stored: &Profile, invite: &Invite) -> Result<bool> {
    if invite.is_for_many {
        return Ok(stored.credentials.authority_fingerprint()? == invite.authority);
    }
    Ok(stored.invite == Some(invite.fingerprint()))
}

/// Asks the coordinator to certify `key` in exchange for the invite.
async fn join(invite: &Invite, name: Option<&AgentName>, route: &Route, key: &AgentKey) -> Result<Profile> {
    let address = &route.addresses;
    let request = v1::JoinRequest {
        secret: invite.secret.clone(),
        certificate_request: key.request()?,
        name: name.map(AgentName::to_string).unwrap_or_default(),
    };
    let started = Instant::now();
    let mut back_off = BackOff::new();
    let answer = loop {
        let call = async {
            let mut client = AgentServiceClient::new(dial_to_join(route, &invite.authority).await?);
            client.join(request.clone()).await.map_err(from_status)
        };
        let late = |_| {
            Err(fault!(Unreachable, "the coordinator at {address} did not answer").with_hint("check its log"))
        };
        match tokio::time::timeout(REQUEST_TIMEOUT, call).await.unwrap_or_else(late) {
            Err(fault) if fault.class() == Class::Transient && invite.is_for_many => {
                tracing::warn!("{fault} (trying again)");
            }
            Err(fault) if fault.class() == Class::Transient && started.elapsed() < RETRY_PERIOD => {}
            answer => break answer?.into_inner(),
        }
        back_off.pause().await;
    };
    tracing::info!("joined as `{}`", answer.name);
    let credentials = key.certified(answer.authority, answer.certificate);
    Ok(Profile { coordinator: address.clone(), credentials, invite: Some(invite.fingerprint()) })
}
