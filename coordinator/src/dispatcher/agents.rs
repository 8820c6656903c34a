//! What happens when an agent joins, connects, reports, disconnects or is revoked.
//!
//! A *lease* is an agent's right to work on one attempt at a task. The *hello* is the first message of its session.

use std::time::Duration;

use rowferry_core::{AgentName, Counts, Fault, Lease, Result, check_name, fault};
use rowferry_identity::{Fingerprint, Peer};
use rowferry_job::StepKind;
use rowferry_proto::v1::session_response::Message;
use rowferry_proto::v1::{self, LeasePhase};

use super::active::RunKind;
use super::alarms::Alarm;
use super::engine::Dispatcher;
use super::sessions::{AgentStatus, Orders, SessionId};
use super::{advice, watches};
use crate::run::{BatchKind, Event, Progress};
use crate::store::Store;

/// What an agent says about itself is stored and shown, so its size is limited.
const LONGEST_VERSION: usize = 40;
const MOST_CONNECTIONS: usize = 1000;
/// The look for silent agents follows a connection by this long, so that one look serves a whole fleet that dials in.
const SILENCE_DELAY: Duration = Duration::from_secs(1);

/// Spends an invite for the agent with this key, and cuts off whoever had the name before.
pub(crate) fn enrol(
    dispatcher: &mut Dispatcher,
    invite: &Fingerprint,
    wanted: Option<&AgentName>,
    key: &Fingerprint,
) -> Result<AgentName> {
    let now = dispatcher.now();
    let name = dispatcher.store.enrol(invite, wanted, key, now)?;
    dispatcher.sessions.evict(&name, certificate_replaced(&name));
    dispatcher.note_fleet_changed();
    tracing::info!(agent = %name, "agent `{name}` joined");
    Ok(name)
}

/// Gives the name of the agent that `caller` is, if its key is still the one on record.
pub(crate) fn authenticate(store: &Store, caller: &Peer) -> Result<AgentName> {
    match caller {
        Peer::Agent { name, key, .. } if store.is_enrolled(name, key)? => Ok(name.clone()),
        Peer::Agent { name, .. } => Err(certificate_replaced(name)),
        Peer::Admin => Err(fault!(Denied, "only agents may use this method")),
    }
}

pub(crate) fn revoke(dispatcher: &mut Dispatcher, name: &AgentName) -> Result<()> {
    if name.is_local() {
        return Err(fault!(BadUsage, "`local` is the coordinator's own agent, and cannot be revoked")
            .with_hint("take away its connections instead"));
    }
    if !dispatcher.store.revoke_agent(name)? {
        return Err(
            fault!(NotFound, "there is no agent `{name}` to revoke").with_hint("see `rowferry agents list`")
        );
    }
    dispatcher.sessions.evict(name, certificate_replaced(name));
    dispatcher.note_fleet_changed();
    tracing::info!(agent = %name, "agent `{name}` is revoked");
    Ok(())
}

fn certificate_replaced(name: &AgentName) -> Fault {
    fault!(Denied, "this certificate of agent `{name}` has been revoked, or replaced by a later join")
        .with_hint("join again with a new invite")
}

/// Opens a session in place of any that the agent had. The leases that its hello does not list are lost.
pub(crate) fn connect(
    dispatcher: &mut Dispatcher,
    agent: AgentName,
    hello: v1::Hello,
    orders: Orders,
) -> Result<SessionId> {
    let held = hello.leases.iter().map(|lease| lease.parse()).collect::<Result<Vec<Lease>>>()?;
    // If the old session is this agent's own dead link, nobody hears this.
    let reason = fault!(Refused, "another process has connected as agent `{agent}`")
        .with_hint("give each host its own invite and name");
    dispatcher.sessions.evict(&agent, reason);

    let status = AgentStatus {
        version: hello.version.chars().take(LONGEST_VERSION).collect(),
        features: hello.features,
        connections: valid_connection_names(hello.connections),
        last_contact: dispatcher.now(),
    };
    dispatcher.store.note_contact(&agent, &status.version, &status.connections, status.last_contact)?;
    let process: String = hello.process.chars().take(LONGEST_VERSION).collect();
    let is_same_process = !process.is_empty() && dispatcher.store.is_last_process(&agent, &process)?;
    tracing::info!(%agent, "agent `{agent}` is online");

    let now = dispatcher.now();
    let id = dispatcher.sessions.open(agent.clone(), orders, status);
    if !is_same_process {
        dispatcher.back_offs.end(None, Some(&agent), now);
    }
    // The process is recorded only once the attempts of the one before have ended.
    let connected = dispatcher
        .advance_for_agent(&agent, &Event::Connected { agent: agent.clone(), held, is_same_process })
        .and_then(|()| dispatcher.store.note_process(&agent, &process));
    if let Err(fault) = connected {
        dispatcher.sessions.close(&id, now);
        return Err(fault);
    }
    super::kept_copies::remove_unused(dispatcher, &agent, hello.kept_copies);
    dispatcher.alarms.set_at_latest(Alarm::Silence, now + SILENCE_DELAY);
    dispatcher.changes.send_replace(());
    Ok(id)
}

/// Ends a session, unless another has replaced it. The agent keeps its leases.
pub(crate) fn disconnect(dispatcher: &mut Dispatcher, id: &SessionId) -> Result<()> {
    let now = dispatcher.now();
    let status = dispatcher.sessions.close(id, now);
    // A session that was evicted is closed already, but the runs have not been told.
    let told = dispatcher.advance_for_agent(&id.agent, &Event::Presence(id.agent.clone()));
    dispatcher.alarms.set_at_latest(Alarm::Silence, now + SILENCE_DELAY);
    let Some(status) = status else { return told };
    tracing::info!(agent = %id.agent, "agent `{}` is offline", id.agent);
    told.and(dispatcher.store.note_contact(
        &id.agent,
        &status.version,
        &status.connections,
        status.last_contact,
    ))
}

/// Takes in an agent's report. `leases` are those of the report, after the caller has parsed and checked them.
pub(crate) fn report(
    dispatcher: &mut Dispatcher,
    id: &SessionId,
    report: v1::Report,
    leases: Vec<(Lease, v1::LeaseReport)>,
) -> Result<()> {
    let now = dispatcher.now();
    let status =
        dispatcher.sessions.status_mut(id).ok_or_else(|| fault!(Unreachable, "the session is over"))?;
    status.last_contact = now;
    status.connections = valid_connection_names(report.connections);
    if report.draining && dispatcher.sessions.roster.draining.insert(id.agent.clone()) {
        dispatcher.advance_for_agent(&id.agent, &Event::Presence(id.agent.clone()))?;
    }
    for (lease, report) in leases {
        if dispatcher.active.with_lease(&id.agent, &lease).is_some() {
            report_lease(dispatcher, lease, report)?;
        } else {
            // The agent repeats a lease until it is released.
            dispatcher.sessions.send(&id.agent, Message::Release(report.lease));
        }
    }
    Ok(())
}

/// Turns the report of a current lease into an event for its run, unless it only shows progress.
fn report_lease(dispatcher: &mut Dispatcher, lease: Lease, report: v1::LeaseReport) -> Result<()> {
    let run = lease.run.clone();
    let now = dispatcher.now();
    let Some(active) = dispatcher.active.get_mut(&run) else { return Ok(()) };
    let counts: Counts = report.counts.unwrap_or_default().into();
    let progress = Progress {
        counts,
        bytes_left: report.bytes_left,
        tables: report.tables.iter().map(|(name, counts)| (name.clone(), (*counts).into())).collect(),
        notes: report.notes.clone(),
        digest: report.digest.clone(),
        has_several_shapes: report.has_several_shapes,
        batch_kind: match report.batch_kind() {
            v1::BatchKind::Unspecified => BatchKind::Any,
            // A batch with rows is never passed over, whatever an agent says.
            v1::BatchKind::Empty if counts.written > 0 => BatchKind::Any,
            v1::BatchKind::Empty => BatchKind::Empty,
            v1::BatchKind::Plain => BatchKind::Plain,
        },
    };
    active.machine.note_progress(&lease, progress, now);

    let task = &active.run().tasks[lease.task];
    let event = match report.phase() {
        LeasePhase::Running if report.announced && task.announced != lease.attempt => Event::Announced(lease),
        LeasePhase::Running | LeasePhase::Unspecified => {
            if !active.is_watch() {
                dispatcher.changes.send_replace(());
            } else if let Some(ago) = report.quiet_ago.and_then(|ago| Duration::try_from(ago).ok()) {
                watches::note_quiet(dispatcher, &run, ago);
            }
            return Ok(());
        }
        // A load of an ad-hoc run (a plan or a preview, say) never gets permission to commit.
        LeasePhase::Prepared if active.is_ad_hoc() && task.kind == StepKind::Load => return Ok(()),
        LeasePhase::Prepared => Event::Prepared(lease),
        LeasePhase::Succeeded => {
            let outcome = report.position.clone().map(TryInto::try_into).transpose();
            if let RunKind::AdHoc(state) = &mut active.kind {
                state.reports.insert(lease.task, report);
            }
            Event::Finished { lease, counts, outcome }
        }
        LeasePhase::Failed => {
            let fault =
                advice::for_attempt(dispatcher.view(), &lease, report.error.unwrap_or_default().into());
            Event::Finished { lease, counts, outcome: Err(fault) }
        }
    };
    dispatcher.advance(&run, event)
}

fn valid_connection_names(names: Vec<String>) -> Vec<String> {
    names.into_iter().filter(|name| check_name("connection", name).is_ok()).take(MOST_CONNECTIONS).collect()
}
