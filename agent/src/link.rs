//! How an agent reaches the coordinator and the work store: over the network, or inside one process. The work store
//! holds the *work tables*, which are the rows that steps pass to each other.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use rowferry_core::{Lease, Meter, Result, ResultStream};
use rowferry_proto::v1;
use rowferry_worktable::{WorkStore, WorkTables};

use crate::spool::Inbox;

#[async_trait]
pub trait Link: Send + Sync {
    /// Opens a session. Its first response means that the coordinator has accepted it.
    async fn open(
        &self,
        requests: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>>;

    /// Sends pieces of the agent's log, until they end or the coordinator wants no more.
    async fn send_log(&self, pieces: BoxStream<'static, v1::SendLogRequest>) -> Result<()>;

    /// The work tables as the holder of `lease` may use them, at up to `rate` bytes a second. Downloads are kept in
    /// `inbox`.
    fn work_tables(
        &self,
        lease: &Lease,
        meter: &Meter,
        rate: Option<u64>,
        inbox: Option<&Inbox>,
    ) -> Arc<dyn WorkTables>;

    /// The work store, if this agent reaches it itself.
    fn work_store(&self) -> Option<&WorkStore>;

    /// Takes a new certificate for the same key.
    async fn renew(&self, _certificate: String) -> Result<()> {
        Ok(())
    }

    /// How long the link may be silent before each side sends a heartbeat. A link inside one process needs none.
    fn keep_alive(&self) -> Option<Duration> {
        None
    }

    /// Whether the agent is on another host than the coordinator. If so, it buffers its rows on disk (the spool).
    fn is_remote(&self) -> bool;
}
