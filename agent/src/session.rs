//! The agent's session with the coordinator. The agent says hello, sends reports on its leases, and carries out the
//! orders that come back. When the link breaks it dials again, and its attempts keep running meanwhile. A *lease* is
//! the coordinator's grant for one attempt at a step.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use rowferry_core::{Code, Fault, Result, fault};
use rowferry_job::FEATURES;
use rowferry_proto::v1::{self, session_request, session_response};
use tokio_util::sync::CancellationToken;

use crate::back_off::BackOff;
use crate::host::Host;
use crate::runner;

/// The time between reports while the agent holds leases, and while it holds none.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_INTERVAL: Duration = Duration::from_secs(20);
/// The coordinator has this long to accept a session.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(60);
/// Leases are packed into reports of this size. The coordinator takes messages of up to 4 MiB, and one lease's result
/// may have 3.
const REPORT_BYTES: usize = 1 << 20;

/// Runs one session after the other until the coordinator refuses this agent for good, and returns why.
pub(crate) async fn serve(host: &Arc<Host>) -> Fault {
    let mut back_off = BackOff::new();
    let mut was_ever_accepted = false;
    loop {
        let mut is_accepted = false;
        let Err(fault) = run_session(host, &mut is_accepted).await;
        if is_accepted {
            back_off = BackOff::new();
            was_ever_accepted = true;
        }
        match fault.code {
            Code::Denied | Code::Refused | Code::BadUsage | Code::BadConfig => return fault,
            // Once a session has worked, a strange certificate is more likely a captive portal or a wrong clock than
            // a mistake in the settings.
            Code::AuthFailed if !was_ever_accepted => return fault,
            _ => tracing::warn!("{fault} (trying again)"),
        }
        back_off.pause().await;
    }
}

/// Runs a session until it fails. `is_accepted` is set once the coordinator has answered the hello.
async fn run_session(host: &Arc<Host>, is_accepted: &mut bool) -> Result<Infallible> {
    let session_over = CancellationToken::new();
    let _ends_the_reports = session_over.drop_guard_ref();
    let requests = stream::iter([hello(host)])
        .chain(reports(host))
        .take_until(session_over.clone().cancelled_owned())
        .map(|message| v1::SessionRequest { message: Some(message) });
    let opening = async {
        let mut orders = host.link.open(requests.boxed()).await?;
        let first = orders.try_next().await?;
        Ok::<_, Fault>((first, orders))
    };
    let too_late = |_| fault!(Unreachable, "the coordinator did not answer").with_hint("check its log");
    let (mut order, mut orders) = tokio::time::timeout(ACCEPT_TIMEOUT, opening).await.map_err(too_late)??;
    *is_accepted = order.is_some();
    if *is_accepted && host.link.is_remote() {
        tracing::info!("connected to the coordinator");
    }
    while let Some(response) = order {
        match response.message {
            Some(session_response::Message::Assign(assignment)) => runner::start(host, assignment),
            Some(session_response::Message::Commit(lease)) => host.attempts.grant_permit(&lease),
            Some(session_response::Message::Release(lease)) => host.attempts.release(&lease),
            Some(session_response::Message::Certificate(certificate)) => {
                if let Err(fault) = host.link.renew(certificate).await {
                    tracing::error!("cannot keep the new certificate: {fault}");
                }
            }
            Some(session_response::Message::SendLog(order)) => crate::recent_log::send(host, order),
            None => {}
        }
        order = orders.try_next().await?;
    }
    Err(fault!(Unreachable, "the coordinator closed the session"))
}

/// The first message of a session. The coordinator treats any lease that this message does not list as lost.
fn hello(host: &Host) -> session_request::Message {
    session_request::Message::Hello(v1::Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        features: FEATURES.iter().map(|feature| (*feature).into()).collect(),
        leases: host.attempts.report().into_iter().map(|report| report.lease).collect(),
        connections: host.connections().names(),
        process: String::new(),
    })
}

/// Yields a report whenever an attempt changes its phase, and otherwise at intervals.
fn reports(host: &Arc<Host>) -> impl Stream<Item = session_request::Message> + use<> {
    let start = (Arc::clone(host), host.attempts.changes());
    let rounds = stream::unfold(start, |(host, mut changes)| async move {
        let _ = tokio::time::timeout(report_interval(&host), changes.changed()).await;
        let common = v1::Report {
            leases: Vec::new(),
            connections: host.connections().names(),
            draining: host.is_draining.load(Ordering::Relaxed),
        };
        let reports = pack_reports(host.attempts.report(), &common);
        Some((stream::iter(reports), (host, changes)))
    });
    rounds.flatten().map(session_request::Message::Report)
}

fn report_interval(host: &Host) -> Duration {
    if host.attempts.is_empty() {
        IDLE_INTERVAL
    } else if !host.link.is_remote() && host.attempts.any_awaits_permit() {
        // A load that started before its input was complete can ask for permission to commit a moment too early. Each
        // report repeats the request, so the next one comes soon.
        BUSY_INTERVAL / 10
    } else {
        BUSY_INTERVAL
    }
}

/// Spreads the leases over as many copies of `common` as their size needs, and at least one. That is safe because a
/// report, unlike a hello, says nothing about the leases that it leaves out.
fn pack_reports(leases: Vec<v1::LeaseReport>, common: &v1::Report) -> Vec<v1::Report> {
    let mut reports = Vec::new();
    let mut report = common.clone();
    let mut bytes = 0;
    for lease in leases {
        let size = prost::Message::encoded_len(&lease);
        if bytes + size > REPORT_BYTES && !report.leases.is_empty() {
            reports.push(std::mem::replace(&mut report, common.clone()));
            bytes = 0;
        }
        bytes += size;
        report.leases.push(lease);
    }
    reports.push(report);
    reports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_results_go_in_reports_of_their_own() {
        let lease = |bytes: usize| v1::LeaseReport { notes: vec!["x".repeat(bytes)], ..Default::default() };
        let leases = Vec::from([3 << 20, 2 << 20, 10, 20, 3 << 20].map(lease));
        let common = v1::Report { leases: Vec::new(), connections: vec!["shop".into()], draining: true };
        let reports = pack_reports(leases.clone(), &common);
        assert_eq!(Vec::from_iter(reports.iter().map(|report| report.leases.len())), [1, 1, 2, 1]);
        for report in &reports {
            assert!(prost::Message::encoded_len(report) < 4 << 20);
            assert!(report.draining && report.connections == common.connections);
        }
        assert!(reports.into_iter().flat_map(|report| report.leases).eq(leases));
        assert_eq!(pack_reports(Vec::new(), &common), [common]);
    }
}
