//! Decides what the agent reports on its leases, and when. A *lease* is the coordinator's grant for one attempt.
//!
//! A coordinator may have a thousand agents, so a lease is reported only when there is something new to say. A session
//! delivers its messages unless it breaks, and the next session starts by reporting everything. Everything is also
//! repeated now and then. So a lost message costs nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use rowferry_proto::v1::{self, LeasePhase};
use tokio::time::Instant;

use crate::attempts::LeaseStatus;
use crate::host::Host;

/// While the agent has work, it checks this often whether a report is due.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);
/// Mere progress is reported after a tenth of the attempt's age, but at least this often.
const LONGEST_PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// Everything is reported this often, or as often as the link's heartbeats if those are rarer.
const IDLE_INTERVAL: Duration = Duration::from_secs(20);
/// Leases are packed into reports of this size. The coordinator takes messages of up to 4 MiB, and one lease's result
/// may have 3.
const REPORT_BYTES: usize = 1 << 20;

/// What the coordinator has been told in one session.
struct Told {
    leases: HashMap<String, SentReport>,
    /// The part of the last report that is about the agent itself.
    about_agent: v1::Report,
    full_report_interval: Duration,
    next_full_report: Instant,
}

struct SentReport {
    report: v1::LeaseReport,
    time: Instant,
}

/// Yields the reports of one session.
pub(crate) fn for_session(host: &Arc<Host>) -> impl Stream<Item = v1::Report> + use<> {
    let told = Told {
        leases: HashMap::new(),
        about_agent: v1::Report::default(),
        full_report_interval: IDLE_INTERVAL.max(host.link.keep_alive().unwrap_or_default()),
        next_full_report: Instant::now(),
    };
    let start = (Arc::clone(host), host.attempts.changes(), told);
    let rounds = stream::unfold(start, |(host, mut changes, mut told)| async move {
        let next_check = told.next_full_report.min(Instant::now() + check_interval(&host));
        let _ = tokio::time::timeout_at(next_check, changes.changed()).await;
        let about_agent = v1::Report {
            leases: Vec::new(),
            connections: host.connections().names(),
            draining: host.is_draining.load(Ordering::Relaxed),
        };
        let reports = told.due_reports(host.attempts.statuses(), about_agent, Instant::now());
        Some((stream::iter(reports), (host, changes, told)))
    });
    rounds.flatten()
}

/// How long to wait before the next check, unless an attempt changes its phase sooner.
fn check_interval(host: &Host) -> Duration {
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

impl Told {
    /// Returns the reports to send now, which may be none, and remembers them as sent.
    fn due_reports(
        &mut self,
        statuses: Vec<LeaseStatus>,
        about_agent: v1::Report,
        now: Instant,
    ) -> Vec<v1::Report> {
        let is_full = now >= self.next_full_report;
        if is_full {
            self.next_full_report = now + self.full_report_interval;
        }
        // What is not put back belongs to leases that have been released.
        let mut earlier = std::mem::take(&mut self.leases);
        let mut due = Vec::new();
        for status in statuses {
            let lease = status.report.lease.clone();
            let mut sent = earlier.remove(&lease);
            if is_full || is_due(&status, sent.as_ref(), now) {
                due.push(status.report.clone());
                sent = Some(SentReport { report: status.report, time: now });
            }
            if let Some(sent) = sent {
                self.leases.insert(lease, sent);
            }
        }
        if !is_full && due.is_empty() && about_agent == self.about_agent {
            return Vec::new();
        }
        self.about_agent = about_agent;
        pack_reports(due, &self.about_agent)
    }
}

/// Whether a lease must be reported now. `sent` is what this session has last said about it.
fn is_due(status: &LeaseStatus, sent: Option<&SentReport>, now: Instant) -> bool {
    let report = &status.report;
    if status.is_watch && report.phase() == LeasePhase::Running {
        // A watch that is still waiting for something new has little to report.
        let last_report = sent.map_or(status.started, |sent| sent.time);
        return status.report_quiet_after.is_some_and(|interval| now - last_report >= interval);
    }
    let Some(sent) = sent else { return true };
    if status.awaits_permit || report.phase != sent.report.phase || report.announced != sent.report.announced
    {
        return true;
    }
    let interval = ((now - status.started) / 10).clamp(BUSY_INTERVAL, LONGEST_PROGRESS_INTERVAL);
    now - sent.time >= interval && *report != sent.report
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
