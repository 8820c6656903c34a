//! One attempt's folder in the spool, where a remote agent's rows wait on disk as Parquet files called *segments*.
//!
//! The step writes to its outbox as it would to the work store. Meanwhile [`Outbox::send`] passes the segments on to
//! the real store, and removes each one that the store has acknowledged. After the last segment, each work table is
//! *sealed*: its manifest, the list of its segments, is stored.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use futures::{TryStreamExt, stream};
use rowferry_core::{Code, Counts, Lease, Meter, Result, blocking, failpoint};
use rowferry_worktable::{Manifest, Resumed, Segment, SegmentInfo, TableId, TableKind, WorkTables};
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::disk::spool_fault;
use super::folder::{Spool, discard};
use super::outcome::{Outcome, SpooledSegment, segment_file};
use crate::output::StepOutput;

/// This many segments are sent at once. While one segment waits for its acknowledgement, the next ones keep the link
/// busy.
const SEGMENTS_IN_FLIGHT: usize = 6;
/// A link that needs longer than this for the first segments is too slow for a pipelined load, which reads a work table
/// while it is still being written.
const LONGEST_CATCH_UP: Duration = Duration::from_millis(500);

pub(crate) struct Outbox {
    spool: Spool,
    folder: Arc<AttemptFolder>,
    store: Arc<dyn WorkTables>,
    lease: Lease,
    meter: Meter,
    /// Collects the segments and seals as the step writes them.
    outcome: Mutex<Outcome>,
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The indexes of the segments that are on disk and not yet under way, each with its room in the spool.
    waiting: BTreeMap<usize, Option<OwnedSemaphorePermit>>,
    /// Counts the segments that are waiting or under way.
    unacknowledged: usize,
    /// The step has written its last segment.
    is_complete: bool,
}

/// Removes the folder when it is dropped, unless a restarted agent could resume sending from it.
struct AttemptFolder {
    path: PathBuf,
    /// The folder has its [`Outcome`] on disk, which is all that a restarted agent needs to send the rest.
    has_outcome: AtomicBool,
    /// The coordinator has released the lease, and wants nothing more.
    is_released: AtomicBool,
}

impl Drop for AttemptFolder {
    fn drop(&mut self) {
        if *self.is_released.get_mut() || !*self.has_outcome.get_mut() {
            discard(&self.path);
        }
    }
}

impl Outbox {
    /// `rate` is only recorded for a later process. `store` applies it.
    pub(crate) fn new(
        spool: &Spool,
        lease: &Lease,
        meter: &Meter,
        store: Arc<dyn WorkTables>,
        rate: Option<u64>,
    ) -> Arc<Self> {
        let path = spool.folder_for(lease);
        Arc::new(Self {
            spool: spool.clone(),
            folder: Arc::new(AttemptFolder { path, has_outcome: false.into(), is_released: false.into() }),
            store,
            lease: lease.clone(),
            meter: meter.clone(),
            outcome: Mutex::new(Outcome { rate, ..Outcome::default() }),
            progress: watch::Sender::default(),
        })
    }

    /// Takes up what an earlier process has spooled. Its counts go into the meter, and its output is returned.
    pub(crate) fn restore(&self, outcome: Outcome) -> StepOutput {
        let meter = &self.meter;
        let mut waiting = BTreeMap::new();
        let mut delivered_bytes = 0;
        for (index, SpooledSegment { segment, .. }) in outcome.segments.iter().enumerate() {
            if self.file(index).exists() {
                // The segment is on disk already, so it is sent even if the spool's limit has been lowered.
                waiting.insert(index, self.spool.try_reserve(segment.bytes));
                meter.expect_on_link(segment.bytes);
            } else {
                delivered_bytes += segment.bytes;
            }
        }
        meter.update(|counts| *counts = Counts { wire_bytes: 0, delivered_bytes, ..outcome.counts });
        for (name, table_counts) in &outcome.tables {
            meter.of_table(name).update(|counts| *counts = *table_counts);
        }
        for note in &outcome.notes {
            meter.note(note.clone());
        }
        let output = StepOutput {
            position: outcome.position.clone(),
            digest: outcome.digest.clone(),
            has_several_shapes: outcome.has_several_shapes,
            ..StepOutput::default()
        };
        *self.outcome() = outcome;
        self.folder.has_outcome.store(true, Ordering::Relaxed);
        self.progress.send_replace(Progress { unacknowledged: waiting.len(), waiting, is_complete: true });
        output
    }

    fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file(&self, index: usize) -> PathBuf {
        segment_file(&self.folder.path, index)
    }

    /// Notes that the lease has been released, so that the folder is removed with the outbox.
    pub(crate) fn release(&self) {
        self.folder.is_released.store(true, Ordering::Relaxed);
    }

    /// Notes that the step has written everything. If segments are still unacknowledged, as the last one usually is,
    /// this makes the folder durable. A step without rows has nothing to save, and does not wait for the disk.
    pub(crate) async fn complete(&self, output: &StepOutput) -> Result<()> {
        let meter = &self.meter;
        if self.progress.borrow().unacknowledged > 0 {
            let outcome = Outcome {
                counts: meter.own_counts(),
                tables: meter.tables().into_iter().collect(),
                notes: meter.notes(),
                position: output.position.clone(),
                digest: output.digest.clone(),
                has_several_shapes: output.has_several_shapes,
                ..self.outcome().clone()
            };
            let folder = Arc::clone(&self.folder);
            blocking(move || {
                outcome.publish(&folder.path)?;
                folder.has_outcome.store(true, Ordering::Relaxed);
                Ok(())
            })
            .await?;
        }
        self.progress.send_modify(|progress| progress.is_complete = true);
        Ok(())
    }

    /// Sends segments until the step is complete and none is left, and then seals the work tables. Returns the size
    /// in bytes of each of the step's several tables.
    pub(crate) async fn send(&self) -> Result<BTreeMap<String, u64>> {
        let next_waiting = async |mut changes: watch::Receiver<Progress>| {
            drop(changes.wait_for(|progress| progress.is_complete || !progress.waiting.is_empty()).await);
            let mut first = None;
            self.progress.send_modify(|progress| first = progress.waiting.pop_first());
            Some((Ok(first?), changes))
        };
        // A segment keeps its room until its file has been removed.
        let send = async |(index, _room)| self.send_segment(index).await;
        stream::unfold(self.progress.subscribe(), next_waiting)
            .try_for_each_concurrent(SEGMENTS_IN_FLIGHT, send)
            .await?;

        let seals = self.outcome().seals.clone();
        let mut sizes = BTreeMap::new();
        for (table, manifest) in seals {
            let table: TableId = table.parse()?;
            self.store.seal(&table, &manifest).await?;
            if table != TableKind::Rows.of(&self.lease) {
                continue;
            }
            for part in manifest.parts {
                if let Some(name) = part.name {
                    sizes.insert(name, part.segments.iter().map(|segment| segment.bytes).sum());
                }
            }
        }
        Ok(sizes)
    }

    /// Sends one spooled segment, and then deletes its file. A file that fails its hash interrupts the attempt, so that
    /// the coordinator starts a new one.
    async fn send_segment(&self, index: usize) -> Result<()> {
        let SpooledSegment { table, segment: info, checkpoint } = self.outcome().segments[index].clone();
        let file = self.file(index);
        let mut segment =
            blocking(move || Segment::verified(info, std::fs::read(&file).map_err(spool_fault)?.into()))
                .await
                .map_err(|fault| fault.with_code(Code::Interrupted).within("the agent's spool is damaged"))?;
        segment.checkpoint = checkpoint;
        self.store.put(&table.parse()?, &segment).await?;
        failpoint("spool.acknowledged");
        tokio::fs::remove_file(self.file(index)).await.map_err(spool_fault)?;
        self.progress.send_modify(|progress| progress.unacknowledged -= 1);
        Ok(())
    }
}

#[async_trait]
impl WorkTables for Outbox {
    /// Returns once the segment is in the spool.
    async fn put(&self, table: &TableId, segment: &Segment) -> Result<()> {
        let room = self.spool.reserve(segment.info().bytes).await?;
        let index = {
            let listed = &mut self.outcome().segments;
            listed.push(SpooledSegment {
                table: table.to_string(),
                segment: segment.info(),
                checkpoint: segment.checkpoint.clone(),
            });
            listed.len() - 1
        };
        let folder = Arc::clone(&self.folder);
        let file = self.file(index);
        let bytes = segment.bytes().clone();
        failpoint("spool.writing");
        blocking(move || {
            std::fs::create_dir_all(&folder.path)
                .and_then(|()| std::fs::write(file, bytes))
                .map_err(spool_fault)
        })
        .await?;
        failpoint("spool.written");
        self.meter.expect_on_link(segment.info().bytes);
        self.progress.send_modify(|progress| {
            progress.waiting.insert(index, Some(room));
            progress.unacknowledged += 1;
        });
        Ok(())
    }

    /// Takes over the segments that an earlier attempt has stored. `chain` is a hash of the source table and its
    /// columns.
    async fn resume(&self, table: &TableId, chain: u64) -> Result<Resumed> {
        self.store.resume(table, chain).await
    }

    /// Offers the table to a pipelined load, but only if the link keeps up, since a pipelined load holds a transaction
    /// open while it waits.
    async fn announce(&self, table: &TableId, outline: &Manifest) -> Result<bool> {
        let mut changes = self.progress.subscribe();
        let has_caught_up = async { changes.wait_for(|progress| progress.unacknowledged == 0).await.is_ok() };
        if tokio::time::timeout(LONGEST_CATCH_UP, has_caught_up).await.is_err() {
            return Ok(false);
        }
        self.store.announce(table, outline).await
    }

    /// Only records the manifest. The table is sealed when all segments have been sent.
    async fn seal(&self, table: &TableId, manifest: &Manifest) -> Result<()> {
        self.outcome().seals.push((table.to_string(), manifest.clone()));
        Ok(())
    }

    /// Reads the manifest of a complete table, which lists its segments.
    async fn manifest(&self, table: &TableId) -> Result<Manifest> {
        self.store.manifest(table).await
    }

    /// Reads a segment (one file of a table's rows), checked against its hash.
    async fn get(&self, table: &TableId, info: SegmentInfo) -> Result<Segment> {
        self.store.get(table, info).await
    }

    fn reads_at_once(&self) -> usize {
        self.store.reads_at_once()
    }
}
