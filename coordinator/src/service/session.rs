//! Serves one agent's session, whether it has come over a link or from this process. The agent sends a hello and then
//! reports, and gets orders back. A report gives the state of each of its *leases*, which are its attempts at tasks.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rowferry_core::{AgentName, Code, Lease, Result, ResultStream, fault};
use rowferry_identity::Peer;
use rowferry_proto::v1;
use rowferry_proto::v1::session_request::Message;
use rowferry_worktable::{TableKind, WorkStore, WorkTables};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::dispatcher::sessions::{Orders, SessionId};
use crate::dispatcher::{DispatcherHandle, agents, grants};

/// The queue of orders has room for more steps than fit into a job file.
const ORDER_QUEUE: usize = 1 << 16;
/// Agents report several times within this. Keep-alives find a dead link sooner, so this finds a stuck agent.
const LONGEST_SILENCE: Duration = Duration::from_secs(90);

/// Waits for the session of the agent `local`, which opens as the process starts.
pub(crate) async fn wait_for_local(handle: &DispatcherHandle) -> Result<()> {
    let mut changes = handle.changes();
    while !handle.with(|dispatcher| Ok(dispatcher.sessions.is_online(&AgentName::local()))).await? {
        if tokio::time::timeout(LONGEST_SILENCE, changes.changed()).await.is_err() {
            return Err(
                fault!(Internal, "agent `local` did not start").with_hint("set ROWFERRY_LOG=warn to see why")
            );
        }
    }
    Ok(())
}

/// Opens a session, and returns the orders for its agent. `caller` is `None` for the agent `local`.
pub(crate) async fn attach(
    handle: &DispatcherHandle,
    work: &WorkStore,
    caller: Option<Peer>,
    mut requests: ResultStream<v1::SessionRequest>,
) -> Result<ResultStream<v1::SessionResponse>> {
    let Some(Message::Hello(hello)) = next_message(&mut requests).await? else {
        return Err(fault!(BadUsage, "a session starts with a hello"));
    };
    let (orders, to_agent) = mpsc::channel(ORDER_QUEUE);
    let handle = handle.clone();
    let work = work.clone();
    // The session has a task of its own, so that it is closed even if the caller hangs up at this moment.
    tokio::spawn(async move {
        if let Err(fault) = serve(&handle, &work, caller, hello, requests, &orders).await {
            let _ = orders.try_send(Err(fault));
        }
    });
    Ok(ReceiverStream::new(to_agent).boxed())
}

/// Registers the session, takes in its reports until either side ends it, and then closes it.
async fn serve(
    handle: &DispatcherHandle,
    work: &WorkStore,
    caller: Option<Peer>,
    hello: v1::Hello,
    requests: ResultStream<v1::SessionRequest>,
    orders: &Orders,
) -> Result<()> {
    let sender = orders.clone();
    let id = handle
        .for_agent(move |dispatcher| {
            let agent = match &caller {
                Some(caller) => agents::authenticate(&dispatcher.store, caller)?,
                None => AgentName::local(),
            };
            agents::connect(dispatcher, agent, hello, sender)
        })
        .await?;
    // An agent without orders needs this empty answer to learn that it is accepted.
    let _ = orders.try_send(Ok(v1::SessionResponse::default()));
    let ended = tokio::select! {
        ended = take_reports(handle, work, &id, requests) => ended,
        () = orders.closed() => Ok(()),
    };
    let closed = handle.for_agent(move |dispatcher| agents::disconnect(dispatcher, &id)).await;
    ended.and(closed)
}

/// Passes each of the agent's reports to the dispatcher, after checking that a step which claims success has stored its
/// rows.
async fn take_reports(
    handle: &DispatcherHandle,
    work: &WorkStore,
    id: &SessionId,
    mut requests: ResultStream<v1::SessionRequest>,
) -> Result<()> {
    while let Some(message) = next_message(&mut requests).await? {
        let Message::Report(mut report) = message else { continue };
        let mut leases = Vec::new();
        for mut lease_report in std::mem::take(&mut report.leases) {
            let lease: Lease = lease_report.lease.parse()?;
            if lease_report.phase() == v1::LeasePhase::Succeeded
                && must_write_rows(handle, &id.agent, &lease).await?
            {
                fail_unless_sealed(work, &lease, &mut lease_report).await?;
            }
            leases.push((lease, lease_report));
        }
        let id = id.clone();
        handle.for_agent(move |dispatcher| agents::report(dispatcher, &id, report, leases)).await?;
    }
    Ok(())
}

/// Whether the lease is current, and its task writes a work table.
async fn must_write_rows(handle: &DispatcherHandle, agent: &AgentName, lease: &Lease) -> Result<bool> {
    let agent = agent.clone();
    let lease = lease.clone();
    match handle.for_agent(move |dispatcher| grants::for_lease(dispatcher.view(), &agent, &lease)).await {
        Ok(grant) => Ok(grant.writes.contains(&TableKind::Rows)),
        // The lease is over, and the report will only be answered with its release.
        Err(fault) if fault.code == Code::Denied => Ok(false),
        Err(fault) => Err(fault),
    }
}

/// Turns a reported success into a failure, unless the work store has its table sealed (complete, with a manifest) and
/// with as many rows as were reported.
async fn fail_unless_sealed(work: &WorkStore, lease: &Lease, report: &mut v1::LeaseReport) -> Result<()> {
    let sealed_rows = match work.manifest(&TableKind::Rows.of(lease)).await {
        Ok(manifest) => Some(manifest.rows()),
        Err(fault) if matches!(fault.code, Code::NotFound | Code::Corrupt | Code::Unsupported) => None,
        // The work store cannot say. This ends the session, and the agent reports again in its next one.
        Err(fault) => return Err(fault.with_code(Code::Unreachable)),
    };
    if sealed_rows != Some(report.counts.unwrap_or_default().written) {
        let fault =
            fault!(Corrupt, "the agent's rows are not sealed in the work store").with_hint("retry the run");
        report.set_phase(v1::LeasePhase::Failed);
        report.error = Some(fault.into());
    }
    Ok(())
}

/// Waits for the agent's next message. A message of a kind that this release does not know is skipped.
async fn next_message(requests: &mut ResultStream<v1::SessionRequest>) -> Result<Option<Message>> {
    let mut known = requests.try_filter_map(|request| std::future::ready(Ok(request.message)));
    tokio::time::timeout(LONGEST_SILENCE, known.try_next())
        .await
        .map_err(|_| fault!(Unreachable, "the agent fell silent"))?
}
