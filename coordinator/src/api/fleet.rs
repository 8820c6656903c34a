//! Makes the pages of the lists of agents, invites and sites, and revokes an agent or an invite. A *site* is one job on
//! one agent.

use rowferry_core::{Result, fault};
use rowferry_proto::v1;

use super::{invites, paging};
use crate::dispatcher::{Dispatcher, agents, status};

pub(super) fn list_agents(
    dispatcher: &Dispatcher,
    request: &v1::ListAgentsRequest,
) -> Result<v1::ListAgentsResponse> {
    let mut all = dispatcher.sessions.list_agents(&dispatcher.store)?;
    for name in dispatcher.store.retiring_agents()? {
        all.push(v1::Agent {
            name: name.to_string(),
            online: dispatcher.sessions.is_online(&name),
            labels: dispatcher.store.labels(&name)?,
            retiring: true,
            ..Default::default()
        });
    }
    all.sort_by(|one, other| one.name.cmp(&other.name));
    let (agents, next_page_token) =
        paging::by_name(all, request.page_size, &request.page_token, |agent| agent.name.clone())?;
    Ok(v1::ListAgentsResponse { agents, next_page_token })
}

pub(super) fn list_invites(
    dispatcher: &Dispatcher,
    request: &v1::ListInvitesRequest,
) -> Result<v1::ListInvitesResponse> {
    let all = dispatcher.store.pending_invites(dispatcher.now())?;
    // A name can have several invites, which the start of their hashes tells apart. A space sorts before any name.
    let (page, next_page_token) =
        paging::by_name(all, request.page_size, &request.page_token, |(hash, invite)| {
            format!("{} {:.12}", invite.name, hash.as_str())
        })?;
    Ok(v1::ListInvitesResponse {
        invites: page.into_iter().map(|(_, invite)| invite).collect(),
        next_page_token,
    })
}

/// Lists the sites of the jobs in `projects`, or with none those of all jobs.
pub(super) fn list_sites(
    dispatcher: &Dispatcher,
    request: &v1::ListSitesRequest,
    projects: &[String],
) -> Result<v1::ListSitesResponse> {
    let job = (!request.job.is_empty()).then_some(request.job.as_str());
    let agent = (!request.agent.is_empty()).then_some(request.agent.as_str());
    let key = |site: &v1::SiteStatus| format!("{} {}", site.job, site.agent);
    let mut all = status::list(dispatcher, job, agent, projects)?;
    all.sort_by_cached_key(key);
    let (sites, next_page_token) = paging::by_name(all, request.page_size, &request.page_token, key)?;
    Ok(v1::ListSitesResponse { sites, next_page_token })
}

/// Revokes an agent. For a pattern, it voids the invites that were made for it, and leaves the agents alone.
pub(super) fn revoke(dispatcher: &mut Dispatcher, name: &str) -> Result<()> {
    let Some(pattern) = invites::parse_pattern(name)? else {
        return agents::revoke(dispatcher, &name.parse()?);
    };
    if !dispatcher.store.revoke_invites(&pattern)? {
        return Err(fault!(NotFound, "there is no invite for `{pattern}`")
            .with_hint("see `rowferry agents list`; agents are revoked one by one"));
    }
    Ok(())
}
