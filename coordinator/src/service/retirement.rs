//! Retires an agent: closes its site in each job, and then revokes it.
//!
//! Everything that could refuse the command is checked for all jobs before anything changes. The agent is then marked
//! as retiring, which keeps it out of new runs, since a job that has forgotten its position would read it from the
//! start. It stays connected meanwhile, to remove its *journals*, such as replication slots, from its sources. If the
//! work is cut off, the mark stays, and the same command finishes it.

use rowferry_core::{AgentName, Code, Fault, Result};
use rowferry_proto::v1;

use super::positions::{check_sources_reachable, remove_journals};
use crate::dispatcher::DispatcherHandle;
use crate::dispatcher::retirement::{self, Site};

pub(crate) async fn retire(
    handle: &DispatcherHandle,
    request: v1::RetireAgentRequest,
) -> Result<v1::RetireAgentResponse> {
    let agent: AgentName = request.name.parse()?;
    let force = request.force;
    if !force {
        check_all_sources_reachable(handle, agent.clone()).await?;
    }
    let name = agent.clone();
    let (was_retiring, sites) = handle
        .with(move |dispatcher| {
            Ok((dispatcher.store.is_retiring(&name)?, retirement::begin(dispatcher, &name, force)?))
        })
        .await?;

    let mut response = v1::RetireAgentResponse::default();
    for site in sites {
        let job = format!("job `{}`", site.job.name);
        match close_site(handle, site, agent.clone(), force).await {
            Ok((retired, notes)) => {
                response.jobs.push(retired);
                response.notes.extend(notes.iter().map(|note| format!("{job}: {note}")));
            }
            // Only the check under the hold refuses, and nothing has been removed before it.
            Err(fault) if fault.code == Code::Refused && response.jobs.is_empty() && !was_retiring => {
                handle.with(move |dispatcher| retirement::abandon(dispatcher, &agent)).await?;
                return Err(fault.within(job));
            }
            Err(fault) => return Err(half_done(fault.within(job), &agent, &response)),
        }
    }
    handle.with(move |dispatcher| retirement::finish(dispatcher, &agent)).await?;
    Ok(response)
}

async fn check_all_sources_reachable(handle: &DispatcherHandle, agent: AgentName) -> Result<()> {
    // `false` says that the command is not forced.
    let sites = handle.with(move |dispatcher| retirement::check(dispatcher.view(), &agent, false)).await?;
    for Site { job, journals } in sites {
        let reached = check_sources_reachable(handle, &job, journals).await;
        reached.map_err(|fault| fault.within(format_args!("job `{}`", job.name)))?;
    }
    Ok(())
}

/// Holds one job, and removes from it all that is the agent's. Returns what was removed, and notes for the user.
async fn close_site(
    handle: &DispatcherHandle,
    site: Site,
    agent: AgentName,
    force: bool,
) -> Result<(v1::RetiredSite, Vec<String>)> {
    let Site { job, journals } = site;
    let name = job.name.clone();
    let held_agent = Some(agent.clone());
    let work = move |handle: DispatcherHandle| async move {
        let checked_job = job.clone();
        let checked_agent = agent.clone();
        handle
            .with(move |dispatcher| {
                retirement::check_site(dispatcher.view(), &checked_job, &checked_agent, force)
            })
            .await?;
        let leftovers = remove_journals(&handle, &job, journals).await?;
        let (retired, notes) =
            handle.with(move |dispatcher| retirement::close_site(dispatcher, &job, &agent)).await?;
        Ok((retired, [leftovers, notes].concat()))
    };
    handle.while_holding_site(name, held_agent, work).await
}

/// Adds to a fault what has been done before it, which a second call could no longer tell.
fn half_done(mut fault: Fault, agent: &AgentName, done: &v1::RetireAgentResponse) -> Fault {
    for site in &done.jobs {
        fault = fault.with_detail(format!("job `{}` is done; rows dropped: {}", site.job, site.dropped_rows));
    }
    for note in &done.notes {
        fault = fault.with_detail(note);
    }
    fault.with_detail(format!(
        "agent `{agent}` takes part in no more runs; repeat `rowferry agents retire {agent}` to finish"
    ))
}
