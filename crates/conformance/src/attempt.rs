//! One attempt at a load, put together as the agent does it. A case changes its fields, and then runs it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures::channel::oneshot;
use futures::{FutureExt, StreamExt, stream};
use rowferry_connector::sink::{
    Basis, InputContext, LoadInput, LoadPlan, PendingLedgerEntry, Receipt, run_load,
};
use rowferry_connector::{CommitPermit, Connection, Holds, Intent};
use rowferry_core::{Result, RunId, fault};
use rowferry_data::Rows;
use rowferry_job::{Destination, LoadType};

use crate::fixture::Fixture;
use crate::harness::{Harness, TABLE, granted, job_steps};
use crate::rows::{Row, to_batch};

/// Each input comes in batches of this many rows, so that even a small one has several.
const ROWS_IN_A_BATCH: usize = 2;

pub(crate) struct Attempt {
    connection: Arc<Connection>,
    pub context: InputContext,
    pub rows: Rows,
    pub permit: CommitPermit,
}

/// Holds an attempt back after its sink has begun, and before the sink gets the first row.
pub(crate) struct Pause {
    /// It is ready once the sink has asked for that row.
    pub reached: oneshot::Receiver<()>,
    /// Dropping it lets the attempt go on.
    pub hold: oneshot::Sender<()>,
}

impl Attempt {
    /// Prepares the first attempt of a new run, which brings these rows to [`TABLE`] as the stream's batch `batch`.
    pub(crate) fn new<F: Fixture>(
        harness: &Harness<F>,
        load_type: LoadType,
        batch: u64,
        rows: &[Row],
    ) -> Self {
        let connection = harness.connection();
        let (_, mut load) = job_steps("", "insert");
        let target = harness.fixture.name_in_job(TABLE);
        load.destination = match connection.capabilities.holds {
            Holds::Files => Destination::File(target),
            _ => Destination::Table(target),
        };
        load.load_type = load_type;
        if load_type.is_keyed() {
            load.key = vec!["id".into()];
        }
        let entry = PendingLedgerEntry {
            stream: "conformance.write".into(),
            generation: "0123456789abcdef".into(),
            batch,
            run: RunId::new(chrono::Utc::now()),
            attempt: 1,
            in_doubt: false,
            follows: None,
            digest: Arc::new(AtomicU64::new(batch)),
            basis: Basis::default(),
        };
        let provenance = Default::default();
        let context = InputContext {
            entry: entry.for_input(&load, &provenance, true),
            load,
            row_count: Arc::new(AtomicU64::new(rows.len() as u64)),
            rejected_upstream: 0,
            files_withheld: false,
            rejects: Default::default(),
            provenance,
            meter: Default::default(),
            script_state: None,
            overrides_script_state: false,
            awaits_sites: false,
            has_other_groups: false,
            scratch: harness.scratch().into(),
        };
        let batches = rows.chunks(ROWS_IN_A_BATCH).map(to_batch).collect();
        Self {
            connection,
            context,
            rows: Rows::from_batches(to_batch(&[]).schema(), batches),
            permit: granted(),
        }
    }

    /// Prepares the next attempt of the same run, at the same batch. `rows` must be this attempt's rows.
    pub(crate) fn successor<F: Fixture>(&self, harness: &Harness<F>, rows: &[Row]) -> Self {
        let entry = &self.context.entry;
        let mut next = Self::new(harness, self.context.load.load_type, entry.batch, rows);
        next.context.entry = PendingLedgerEntry { attempt: entry.attempt + 1, ..entry.clone() };
        next
    }

    /// Has the coordinator refuse the commit permit, with the code `cancelled`.
    pub(crate) fn with_refused_permit(self) -> Self {
        Self { permit: async { Err(fault!(Cancelled, "the permit is refused")) }.boxed(), ..self }
    }

    /// Calls `look` at the last moment before the commit, and then grants the permit. The receiver gets its result.
    pub(crate) fn look_before_commit<T: Send + 'static>(
        &mut self,
        look: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        self.permit = async move {
            let _ = sender.send(look());
            Ok(())
        }
        .boxed();
        receiver
    }

    /// Makes the input wait before its first row.
    pub(crate) fn pause(&mut self) -> Pause {
        let (announce, reached) = oneshot::channel();
        let (hold, released) = oneshot::channel();
        let batches = std::mem::replace(&mut self.rows.batches, stream::empty().boxed());
        let after_pause = async move {
            let _ = announce.send(());
            let _ = released.await;
            batches
        };
        self.rows.batches = after_pause.flatten_stream().boxed();
        Pause { reached, hold }
    }

    /// Opens the sink, and takes it through the whole commit protocol.
    pub(crate) async fn run(self) -> Result<Receipt> {
        let sink = self.connection.sink(&self.context.load, Intent::Write, &self.context.scratch).await?;
        let receipts =
            run_load(sink, vec![LoadInput::new(None, self.context, self.rows)], self.permit).await?;
        assert_eq!(receipts.len(), 1, "a load of one input has one receipt");
        Ok(receipts[0])
    }

    /// Asks the sink what the load would do. As in `rowferry plan`, nothing may change.
    pub(crate) async fn plan(self) -> Result<LoadPlan> {
        let sink = self.connection.sink(&self.context.load, Intent::Plan, &self.context.scratch).await?;
        sink.plan(vec![LoadInput::new(None, self.context, self.rows)]).await
    }
}
