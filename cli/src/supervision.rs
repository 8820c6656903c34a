//! How a running service answers its supervisor: it reports that it is ready, feeds the watchdog, reloads and stops.
//!
//! To *drain* is to start no new step, and to let the running ones finish.

use std::convert::Infallible;
use std::time::Duration;

use rowferry_agent::{Agent, share_log_line};
use rowferry_coordinator::Coordinator;
use rowferry_core::Result;
use rowferry_platform::signals::{Request, Signals};
use rowferry_platform::systemd;
use rowferry_proto::v1::LogLevel;

use crate::settings::ConnectionsFile;

/// The parts of a running service that signals act on.
pub(crate) struct Service<'a> {
    pub agent: &'a Agent,
    /// The coordinator, if the service is one. `agent` is then its agent `local`.
    pub coordinator: Option<&'a Coordinator>,
    pub connections_file: ConnectionsFile,
    /// How long running steps may continue after SIGTERM.
    pub drain_timeout: Duration,
}

impl Service<'_> {
    /// Reports that the service is ready, and returns when it is to stop.
    pub(crate) async fn supervise(&self, signals: Signals) -> Result<()> {
        systemd::notify_ready();
        tokio::select! {
            stopped = self.obey_signals(signals) => stopped,
            never = feed_watchdog(self.coordinator) => match never {},
        }
    }

    /// Reloads the connections whenever a signal asks for that, and returns once the service is to stop.
    async fn obey_signals(&self, mut signals: Signals) -> Result<()> {
        loop {
            match signals.next_request().await {
                Request::StopNow => return Ok(()),
                Request::Drain => return self.drain(&mut signals).await,
                Request::Reload => self.reload_connections(),
            }
        }
    }

    fn reload_connections(&self) {
        match self.connections_file.read() {
            Ok(connections) => {
                self.agent.reload(connections);
                tracing::info!("reloaded the connections");
            }
            Err(fault) => {
                tracing::error!("kept the connections as they were: {fault}");
                share_log_line(
                    LogLevel::Error,
                    "kept the connections as they were; the log on this host says why",
                );
            }
        }
    }

    /// Waits until this host's steps have ended, the time is up, or a second signal comes.
    async fn drain(&self, signals: &mut Signals) -> Result<()> {
        systemd::notify_stopping();
        tracing::info!("stopping, once the steps on this host have ended");
        if let Some(coordinator) = self.coordinator {
            coordinator.drain().await?;
        }
        tokio::select! {
            () = self.agent.drain() => {}
            () = signals.wait_for_stop() => {}
            () = tokio::time::sleep(self.drain_timeout) => {
                tracing::warn!("some steps have not ended, and will be tried again");
            }
        }
        Ok(())
    }
}

/// Feeds the watchdog during a wait that may take days, as when a standby coordinator waits to take over. Returns
/// `None` if the service is told to stop first.
pub(crate) async fn stand_by<T>(signals: &mut Signals, wait: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        outcome = wait => Some(outcome),
        () = signals.wait_for_stop() => None,
        never = feed_watchdog(None) => match never {},
    }
}

/// Keeps systemd's watchdog from restarting the service, but only while the coordinator, if there is one, is healthy.
async fn feed_watchdog(coordinator: Option<&Coordinator>) -> Infallible {
    let Some(timeout) = systemd::watchdog_timeout() else { return std::future::pending().await };
    loop {
        let health = match coordinator {
            Some(coordinator) => coordinator.check_health().await,
            None => Ok(()),
        };
        match health {
            Ok(()) => systemd::notify_watchdog(),
            Err(fault) => tracing::error!("{fault}"),
        }
        tokio::time::sleep(timeout / 4).await;
    }
}
