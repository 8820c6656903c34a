//! The agent's session with the coordinator. The agent says hello, sends reports on its leases, and carries out the
//! orders that come back. When the link breaks it dials again, and its attempts keep running meanwhile. A *lease* is
//! the coordinator's grant for one attempt at a step.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Code, Fault, Result, fault};
use rowferry_job::FEATURES;
use rowferry_proto::v1::{self, session_request, session_response};
use tokio_util::sync::CancellationToken;

use crate::back_off::BackOff;
use crate::host::Host;
use crate::{reports, runner};

/// The coordinator has this long to accept a session.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(60);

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
        .chain(reports::for_session(host).map(session_request::Message::Report))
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
            Some(session_response::Message::RemoveCopies(name)) => host.kept_copies.remove(name).await,
            Some(session_response::Message::Heartbeat(_)) | None => {}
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
        leases: host.attempts.leases(),
        connections: host.connections().names(),
        process: host.process.clone(),
        keep_alive: host.link.keep_alive().and_then(|interval| interval.try_into().ok()),
        kept_copies: host.kept_copies.names(),
    })
}
