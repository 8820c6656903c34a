//! Keeps the agent's latest log lines in memory, and sends them to the coordinator when it asks for them.
//!
//! These lines leave the host, so they must hold neither rows nor secrets. A step's error may quote what a script or a
//! database has said about a row, so only its code is kept here. The run's receipt has the rest.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use futures::stream::{self, BoxStream, StreamExt};
use rowferry_core::{Code, Fault, Lease, hide_passwords};
use rowferry_proto::v1::{self, LogLevel};
use tokio::sync::watch;

use crate::host::Host;

const MOST_LINES: usize = 1000;
/// A line is cut after this many characters. Even a full log then fits into one message of 4 MiB.
const LONGEST_LINE: usize = 500;

/// A process has one log. Those who follow it are woken by each new line.
static RECENT: LazyLock<watch::Sender<RecentLog>> =
    LazyLock::new(|| watch::Sender::new(RecentLog::default()));

#[derive(Default)]
struct RecentLog {
    lines: VecDeque<v1::LogLine>,
    /// How many lines have been added, including those that are gone.
    added: usize,
}

impl RecentLog {
    fn add(&mut self, line: v1::LogLine) {
        if self.lines.len() == MOST_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(line);
        self.added += 1;
    }

    /// Returns the lines that were added after the first `seen`, as far as they are still here.
    fn after(&self, seen: usize) -> Vec<v1::LogLine> {
        let new_lines = (self.added - seen).min(self.lines.len());
        self.lines.range(self.lines.len() - new_lines..).cloned().collect()
    }
}

/// Adds a line to the log that `rowferry agents logs` shows. The caller vouches that it has no row and no secret.
pub fn share_log_line(level: LogLevel, text: &str) {
    let text = hide_passwords(text).chars().take(LONGEST_LINE).collect();
    let line = v1::LogLine { at: Some(SystemTime::now().into()), level: level.into(), text };
    RECENT.send_modify(|log| log.add(line));
}

/// Adds a line about an attempt, such as that it has `started`. `subject` names its step and job.
pub(crate) fn note_attempt(lease: &str, subject: &str, event: &str) {
    share_log_line(LogLevel::Info, &format!("{subject}{} {event}", in_run(lease)));
}

/// Adds a line about an attempt that has not succeeded, without the fault's text.
pub(crate) fn note_failure(lease: &str, subject: &str, fault: &Fault) {
    if fault.code == Code::Cancelled {
        return note_attempt(lease, subject, "stopped");
    }
    share_log_line(LogLevel::Warn, &format!("{subject}{} failed with `{}`", in_run(lease), fault.code));
}

fn in_run(lease: &str) -> String {
    lease.parse::<Lease>().map(|lease| format!(" in run {}", lease.run)).unwrap_or_default()
}

/// Answers the coordinator's order in a call of its own, so that the session is not held up.
pub(crate) fn send(host: &Arc<Host>, order: v1::LogOrder) {
    let host = Arc::clone(host);
    tokio::spawn(async move {
        if let Err(fault) = host.link.send_log(pieces(order)).await {
            tracing::warn!("cannot send the log: {fault}");
        }
    });
}

/// Yields the lines that the log has now, and then the new ones if the order follows it.
fn pieces(order: v1::LogOrder) -> BoxStream<'static, v1::SendLogRequest> {
    let mut changes = RECENT.subscribe();
    changes.mark_changed();
    let batches = stream::unfold((changes, 0), |(mut changes, seen)| async move {
        changes.changed().await.ok()?;
        let (lines, added) = {
            let log = changes.borrow_and_update();
            (log.after(seen), log.added)
        };
        Some((lines, (changes, added)))
    });
    let wanted = if order.follow { usize::MAX } else { 1 };
    batches.take(wanted).map(move |lines| v1::SendLogRequest { order: order.id.clone(), lines }).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_lines_make_room_and_a_follower_gets_each_line_once() {
        let mut log = RecentLog::default();
        for number in 1..=MOST_LINES + 5 {
            log.add(v1::LogLine { text: number.to_string(), ..Default::default() });
        }
        let texts = |seen| Vec::from_iter(log.after(seen).into_iter().map(|line| line.text));
        assert_eq!((texts(0).len(), texts(0)[0].as_str()), (MOST_LINES, "6"));
        assert_eq!(texts(1003), ["1004", "1005"]);
        assert!(texts(1005).is_empty());
    }
}
