//! Bounded streams between the async runtime and the threads that do the heavy work.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream, Stream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::{Code, Meter, OrFault, Result, Sieve, fault};

/// A reader ends a batch at whichever of these it reaches first.
pub const BATCH_ROWS: usize = 8192;
pub const BATCH_BYTES: usize = 2 << 20;

/// Items that may wait between two stages.
const QUEUE: usize = 2;

/// Dropping a flow stops whatever feeds it.
pub type Flow<T> = BoxStream<'static, Result<T>>;

/// A table on the move.
pub struct Rows {
    pub schema: SchemaRef,
    /// The source's primary key, or empty.
    pub key: Vec<String>,
    pub batches: Flow<RecordBatch>,
}

impl Rows {
    /// Rows that are in memory already.
    pub fn of(schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        Self { schema, key: Vec::new(), batches: stream::iter(batches).map(Ok).boxed() }
    }

    /// Stops reading after `limit` rows.
    #[must_use]
    pub fn first(self, limit: u64) -> Self {
        let start = (self.batches, usize::try_from(limit).unwrap_or(usize::MAX));
        let batches = stream::try_unfold(start, async |(mut batches, left): (Flow<RecordBatch>, usize)| {
            let Some(batch) = (if left == 0 { None } else { batches.try_next().await? }) else {
                return Ok(None);
            };
            let taken = left.min(batch.num_rows());
            Ok(Some((batch.slice(0, taken), (batches, left - taken))))
        });
        Self { batches: batches.boxed(), ..self }
    }

    /// Counts the rows as read when they pass.
    #[must_use]
    pub fn metered(self, meter: &Meter) -> Self {
        let meter = meter.clone();
        let batches = self.batches.inspect_ok(move |batch| {
            meter.update(|counts| {
                counts.read += batch.num_rows() as u64;
                counts.bytes += batch_bytes(batch) as u64;
            });
        });
        Self { batches: batches.boxed(), ..self }
    }

    /// Rewrites each batch off the runtime. `change` also gets the number of rows before the batch.
    #[must_use]
    pub fn map_batches(
        self,
        schema: SchemaRef,
        change: impl FnMut(&RecordBatch, u64) -> Result<Vec<ArrayRef>> + Send + 'static,
    ) -> Self {
        self.sift_batches(schema, Sieve::default(), change)
    }

    /// The same, leaving out the rows that fail and that `sieve` takes.
    #[must_use]
    pub fn sift_batches(
        self,
        schema: SchemaRef,
        sieve: Sieve,
        mut change: impl FnMut(&RecordBatch, u64) -> Result<Vec<ArrayRef>> + Send + 'static,
    ) -> Self {
        let (mut input, output) = (self.batches, Arc::clone(&schema));
        let batches = produce(move |outlet| {
            let mut before = 0;
            while let Some(batch) = outlet.pull(&mut input).transpose()? {
                sieve.sift(&batch, before, &mut |part, before| {
                    outlet.send(batch_of(&output, change(part, before)?, part.num_rows())?)
                })?;
                before += batch.num_rows() as u64;
            }
            Ok(())
        });
        Self { schema, key: self.key, batches }
    }
}

/// A batch, which may have no columns.
pub fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)
        .or_fault(Code::Internal, "assemble a batch")
}

/// The bytes that a batch's own rows take, without the spare room of shared buffers.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| {
        column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size())
    };
    batch.columns().iter().map(size).sum()
}

/// The sending end of [`produce`].
pub struct Outlet<T> {
    sender: mpsc::Sender<T>,
    runtime: Handle,
}

impl<T> Outlet<T> {
    /// Waits for room in the queue.
    pub fn send(&self, item: T) -> Result<()> {
        self.sender.blocking_send(item).map_err(|_| stopped())
    }

    /// Fails once nobody reads any more. For long work between two sends.
    pub fn check(&self) -> Result<()> {
        if self.sender.is_closed() { Err(stopped()) } else { Ok(()) }
    }

    /// Waits for `work`, but not after this flow's reader has gone.
    pub fn wait<I>(&self, work: impl Future<Output = Result<I>>) -> Result<I> {
        self.pull(&mut std::pin::pin!(stream::once(work))).unwrap_or_else(|| Err(stopped()))
    }

    /// Waits for the next item of another stream, but not after this flow's reader has gone.
    pub fn pull<I>(&self, input: &mut (impl Stream<Item = Result<I>> + Unpin)) -> Option<Result<I>> {
        // Entering the runtime costs more than a short row does.
        if let Some(ready) = input.next().now_or_never() {
            return ready;
        }
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                item = input.next() => item,
                () = self.sender.closed() => Some(Err(stopped())),
            }
        })
    }
}

fn stopped() -> crate::Fault {
    fault!(Cancelled, "the step was stopped")
}

/// Runs `work` on a thread of its own. Its error, or its panic, is the flow's last item.
pub fn produce<T: Send + 'static>(work: impl FnOnce(&Outlet<T>) -> Result<()> + Send + 'static) -> Flow<T> {
    let (sender, mut receiver) = mpsc::channel(QUEUE);
    let outlet = Outlet { sender, runtime: Handle::current() };
    let ending = blocking(move || work(&outlet));
    let items = stream::poll_fn(move |context| receiver.poll_recv(context).map(|item| item.map(Ok)));
    items.chain(stream::once(ending).filter_map(async |ending| ending.err().map(Err))).boxed()
}

/// Runs `work` on a thread of its own, with a way to learn that nobody waits for its result any more.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce(&Outlet<T>) -> Result<T> + Send + 'static,
) -> Result<T> {
    produce(|outlet| outlet.send(work(outlet)?)).try_next().await?.ok_or_else(stopped)
}

/// Starts `work` off the runtime at once, inside the caller's span.
pub fn blocking<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).map(|joined| {
        joined.unwrap_or_else(|_| Err(fault!(Internal, "a worker thread crashed; please report this")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_crashed_producer_is_not_a_clean_end() {
        let items: Vec<_> = produce(|outlet| {
            outlet.send(1)?;
            panic!("crash")
        })
        .collect()
        .await;
        assert_eq!(items[0], Ok(1));
        assert_eq!(items[1].as_ref().unwrap_err().code, Code::Internal);
    }

    #[tokio::test]
    async fn dropping_a_flow_frees_a_producer_that_waits_for_input() {
        let (tell, told) = tokio::sync::oneshot::channel();
        drop(produce::<()>(|outlet| {
            tell.send(outlet.pull(&mut stream::pending::<Result<()>>())).unwrap();
            Ok(())
        }));
        assert_eq!(told.await.unwrap(), Some(Err(stopped())));
    }
}
