//! Serves one agent's session, whether it has come over a link or from this process. The agent sends a hello and then
//! reports, and gets orders back. A report gives the state of each of its *leases*, which are its attempts at tasks.

use std::collections::HashSet;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};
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
/// At most this many waiting reports are taken as one, so that an agent cannot keep its session from answering.
const REPORTS_AT_ONCE: usize = 1000;
/// An agent without heartbeats reports several times within this. Its pings would go on even if it were stuck.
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

/// Reads the first message of a session.
pub(crate) async fn hello(requests: &mut ResultStream<v1::SessionRequest>) -> Result<v1::Hello> {
    match next_message(requests, LONGEST_SILENCE).await? {
        Some(Message::Hello(hello)) => Ok(hello),
        _ => Err(fault!(BadUsage, "a session starts with a hello")),
    }
}

/// Opens a session, and returns the orders for its agent. `caller` is `None` for the agent `local`.
pub(crate) fn attach(
    handle: &DispatcherHandle,
    work: &WorkStore,
    caller: Option<Peer>,
    hello: v1::Hello,
    requests: ResultStream<v1::SessionRequest>,
) -> ResultStream<v1::SessionResponse> {
    let (orders, to_agent) = mpsc::channel(ORDER_QUEUE);
    let handle = handle.clone();
    let work = work.clone();
    // The session has a task of its own, so that it is closed even if the caller hangs up at this moment.
    tokio::spawn(async move {
        if let Err(fault) = serve(&handle, &work, caller, hello, requests, &orders).await {
            let _ = orders.try_send(Err(fault));
        }
    });
    ReceiverStream::new(to_agent).boxed()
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
    // With heartbeats, only the bytes on the link count. A large report may take any time to arrive.
    let longest_silence = if hello.keep_alive.is_some() { Duration::MAX } else { LONGEST_SILENCE };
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
        ended = take_reports(handle, work, &id, requests, longest_silence) => ended,
        () = orders.closed() => Ok(()),
    };
    let closed = handle.for_agent(move |dispatcher| agents::disconnect(dispatcher, &id)).await;
    ended.and(closed)
}

/// Passes the agent's reports to the dispatcher, after checking that a step which claims success has stored its rows.
async fn take_reports(
    handle: &DispatcherHandle,
    work: &WorkStore,
    id: &SessionId,
    requests: ResultStream<v1::SessionRequest>,
    longest_silence: Duration,
) -> Result<()> {
    // `catch_up` may be the first to reach the end of the stream.
    let mut requests = requests.fuse().boxed();
    while let Some(message) = next_message(&mut requests, longest_silence).await? {
        let Message::Report(mut report) = message else { continue };
        // If the link breaks meanwhile, the reports that came before still count.
        let link = catch_up(&mut report, &mut requests);
        let mut leases = Vec::new();
        for lease_report in std::mem::take(&mut report.leases) {
            leases.push((lease_report.lease.parse::<Lease>()?, lease_report));
        }
        let must_have_rows = successes_with_rows(handle, &id.agent, &leases).await?;
        for (lease, lease_report) in &mut leases {
            if must_have_rows.contains(lease) {
                fail_unless_sealed(work, lease, lease_report).await?;
            }
        }
        let id = id.clone();
        handle.for_agent(move |dispatcher| agents::report(dispatcher, &id, report, leases)).await?;
        link?;
    }
    Ok(())
}

/// Brings `report` up to date with the reports that are already waiting behind it. Without this, an agent that reports
/// faster than a busy coordinator answers would be heard later and later.
fn catch_up(report: &mut v1::Report, requests: &mut ResultStream<v1::SessionRequest>) -> Result<()> {
    for _ in 0..REPORTS_AT_ONCE {
        let Some(Some(request)) = requests.next().now_or_never() else { break };
        let Some(Message::Report(mut newer)) = request?.message else { continue };
        let repeated: HashSet<String> = newer.leases.iter().map(|lease| lease.lease.clone()).collect();
        report.leases.retain(|lease| !repeated.contains(&lease.lease));
        report.leases.append(&mut newer.leases);
        report.connections = newer.connections;
        report.draining |= newer.draining;
    }
    Ok(())
}

/// The leases that are reported as succeeded, are current, and whose tasks write a work table.
async fn successes_with_rows(
    handle: &DispatcherHandle,
    agent: &AgentName,
    leases: &[(Lease, v1::LeaseReport)],
) -> Result<Vec<Lease>> {
    let succeeded: Vec<Lease> = leases
        .iter()
        .filter(|(_, report)| report.phase() == v1::LeasePhase::Succeeded)
        .map(|(lease, _)| lease.clone())
        .collect();
    if succeeded.is_empty() {
        return Ok(succeeded);
    }
    let agent = agent.clone();
    handle
        .for_agent(move |dispatcher| {
            let mut with_rows = Vec::new();
            for lease in succeeded {
                match grants::for_lease(dispatcher.view(), &agent, &lease) {
                    Ok(grant) if grant.writes.contains(&TableKind::Rows) => with_rows.push(lease),
                    Ok(_) => {}
                    // The lease is over, and the report will only be answered with its release.
                    Err(fault) if fault.code == Code::Denied => {}
                    Err(fault) => return Err(fault),
                }
            }
            Ok(with_rows)
        })
        .await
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

/// Waits for the agent's next message. A heartbeat, or a message that this release does not know, is skipped.
async fn next_message(
    requests: &mut ResultStream<v1::SessionRequest>,
    limit: Duration,
) -> Result<Option<Message>> {
    let mut known = requests.try_filter_map(|request| std::future::ready(Ok(request.message)));
    tokio::time::timeout(limit, known.try_next())
        .await
        .map_err(|_| fault!(Unreachable, "the agent fell silent"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(leases: &[(&str, v1::LeasePhase)]) -> v1::Report {
        let leases = leases.iter().map(|(lease, phase)| v1::LeaseReport {
            lease: lease.to_string(),
            phase: (*phase).into(),
            ..Default::default()
        });
        v1::Report { leases: leases.collect(), ..Default::default() }
    }

    #[test]
    fn waiting_reports_become_one_with_the_latest_of_each_lease() {
        use v1::LeasePhase::{Failed, Running, Succeeded};
        let waiting = [report(&[("a", Running), ("c", Running)]), report(&[("a", Succeeded)])];
        let waiting = waiting.map(|report| Ok(v1::SessionRequest { message: Some(Message::Report(report)) }));
        let mut requests = futures::stream::iter(waiting).chain(futures::stream::pending()).boxed();
        let mut first = report(&[("a", Running), ("b", Failed)]);
        catch_up(&mut first, &mut requests).unwrap();
        assert_eq!(first, report(&[("b", Failed), ("c", Running), ("a", Succeeded)]));
    }
}
