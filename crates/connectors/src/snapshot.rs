//! A database as it was at one moment, read through one session or several.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::select_all;
use rowferry_job::TableName;
use rowferry_types::Result;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::source::{Reading, Request, Source};

/// A session that sees the snapshot, and reads one table at a time.
#[async_trait]
pub(crate) trait Lane: Send + Sized + 'static {
    /// The rows keep `lane` until they end.
    async fn read(lane: OwnedMutexGuard<Self>, request: &Request) -> Result<Reading>;
}

/// It ends when this and all its rows have been dropped.
pub(crate) struct Snapshot<L> {
    lanes: Vec<Arc<Mutex<L>>>,
    tables: Vec<TableName>,
}

impl<L: Lane> Snapshot<L> {
    pub(crate) fn of(lanes: impl IntoIterator<Item = L>, tables: Vec<TableName>) -> Arc<dyn Source> {
        Arc::new(Self { lanes: lanes.into_iter().map(|lane| Arc::new(Mutex::new(lane))).collect(), tables })
    }
}

#[async_trait]
impl<L: Lane> Source for Snapshot<L> {
    fn tables(&self) -> &[TableName] {
        &self.tables
    }

    fn lanes(&self) -> usize {
        self.lanes.len()
    }

    async fn read(&self, request: &Request) -> Result<Reading> {
        let (lane, ..) =
            select_all(self.lanes.iter().map(|lane| Box::pin(Arc::clone(lane).lock_owned()))).await;
        L::read(lane, request).await
    }
}
