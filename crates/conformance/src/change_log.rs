//! The cases for a change log (CDC). The fixture changes a table, and the connector follows the database's log.
//!
//! Each run opens the log anew, as a scheduled job does, so nothing but the *position* leads from one to the next.

use rowferry_connector::change_log::{ChangeBatch, ChangeLog, LogRequest};
use rowferry_core::{Meter, Position, random_hex};
use rowferry_data::changes;
use rowferry_job::Transfer;

use crate::fixture::Change::{Delete, Insert, Update};
use crate::fixture::Ending::{Commit, RollBack};
use crate::fixture::{Change, ChangeLogFixture};
use crate::harness::{Harness, ReadTable, TABLE, granted, job_steps};
use crate::rows::{column_texts, from_batch, row};

/// A transfer with `mode: journal` that follows [`TABLE`].
struct Follower<'a, F> {
    harness: &'a Harness<F>,
    transfer: Transfer,
    /// The name for what the connector makes on the server, which other cases share.
    name: String,
    position: Position,
}

impl<'a, F: ChangeLogFixture> Follower<'a, F> {
    fn new(harness: &'a Harness<F>) -> Self {
        let (transfer, _) = job_steps("mode: journal", "apply");
        let name = format!("rowferry_{}", random_hex::<8>());
        Self { harness, transfer, name, position: Position::default() }
    }

    /// Makes an empty table, and takes its first snapshot.
    async fn after_snapshot(harness: &'a Harness<F>) -> Self {
        harness.fixture.create(TABLE, &[]);
        let mut follower = Self::new(harness);
        assert_eq!(follower.run().await, []);
        follower
    }

    async fn open(&self, is_dry_run: bool) -> Box<dyn ChangeLog> {
        let request = LogRequest { transfer: self.transfer.clone(), name: self.name.clone(), is_dry_run };
        self.harness.connection().change_log(request, self.harness.scratch()).await.unwrap()
    }

    /// Returns the changes after the position, and moves the position past them.
    async fn run(&mut self) -> Vec<Change> {
        self.run_with(|| {}).await
    }

    /// Does what [`Self::run`] does, and calls `meanwhile` after the batch has begun and before its rows are read.
    async fn run_with(&mut self, meanwhile: impl FnOnce()) -> Vec<Change> {
        let mut log = self.open(false).await;
        if self.position.value.is_none() {
            log.start_anew(granted()).await.unwrap();
        }
        let batch = log.next(&self.position, false, &Meter::default()).await.unwrap();
        meanwhile();
        let move_position = batch.position_mover();
        let changes = read_changes(batch, &self.transfer).await;
        move_position(&mut self.position);
        log.keep().await.unwrap();
        changes
    }
}

/// Reads a batch to its end. A snapshot's rows come as inserts. An update's old row is left out, since not every log
/// has it.
async fn read_changes(batch: Box<dyn ChangeBatch>, transfer: &Transfer) -> Vec<Change> {
    let table = ReadTable::read(batch.as_ref(), transfer).await.unwrap();
    let mut all = Vec::new();
    for rows in &table.batches {
        for (operation, row) in column_texts(rows, changes::OP).into_iter().zip(from_batch(rows)) {
            match operation.as_deref() {
                Some(changes::PUT) => all.push(Insert(row)),
                Some(changes::AFTER) => all.push(Update(row)),
                Some(changes::DELETE) => all.push(Delete(row.id)),
                Some(changes::BEFORE) => {}
                other => panic!("no case causes the operation {other:?}"),
            }
        }
    }
    all
}

/// A transaction commits while the snapshot is open. It belongs to the next batch, and only to that.
pub async fn changes_follow_the_snapshot_without_gap_or_overlap<F: ChangeLogFixture>(harness: Harness<F>) {
    harness.fixture.create(TABLE, &[row(1, "old")]);
    let changes = [Insert(row(2, "added")), Update(row(1, "new")), Delete(2)];
    let mut follower = Follower::new(&harness);

    let snapshot = follower.run_with(|| harness.fixture.change(TABLE, &changes, Commit)).await;

    assert_eq!(snapshot, [Insert(row(1, "old"))]);
    assert_eq!(follower.run().await, changes);
    assert_eq!(follower.run().await, []);
}

/// A run that fails after it has read the log is repeated from the stored position.
pub async fn the_same_position_gives_the_same_changes<F: ChangeLogFixture>(harness: Harness<F>) {
    let mut follower = Follower::after_snapshot(&harness).await;
    let stored = follower.position.clone();
    let changes = [Insert(row(1, "old")), Update(row(1, "new"))];
    harness.fixture.change(TABLE, &changes, Commit);
    assert_eq!(follower.run().await, changes);

    follower.position = stored;

    assert_eq!(follower.run().await, changes);
}

pub async fn a_rolled_back_transaction_is_absent<F: ChangeLogFixture>(harness: Harness<F>) {
    let mut follower = Follower::after_snapshot(&harness).await;

    harness.fixture.change(TABLE, &[Insert(row(1, "undone"))], RollBack);
    harness.fixture.change(TABLE, &[Insert(row(2, "done"))], Commit);

    assert_eq!(follower.run().await, [Insert(row(2, "done"))]);
}

pub async fn release_keeps_the_later_changes<F: ChangeLogFixture>(harness: Harness<F>) {
    let mut follower = Follower::after_snapshot(&harness).await;
    harness.fixture.change(TABLE, &[Insert(row(1, "earlier"))], Commit);
    follower.run().await;
    harness.fixture.change(TABLE, &[Insert(row(2, "later"))], Commit);

    follower.open(false).await.release(&follower.position).await.unwrap();

    assert_eq!(follower.run().await, [Insert(row(2, "later"))]);
}

pub async fn a_dry_run_leaves_nothing<F: ChangeLogFixture>(harness: Harness<F>) {
    harness.fixture.create(TABLE, &[row(1, "old")]);
    let objects = harness.fixture.objects();
    let follower = Follower::new(&harness);

    let mut log = follower.open(true).await;
    let batch = log.next(&Position::default(), false, &Meter::default()).await.unwrap();
    assert_eq!(read_changes(batch, &follower.transfer).await, [Insert(row(1, "old"))]);
    drop(log);

    assert_eq!(harness.fixture.objects(), objects);
}

pub async fn forget_leaves_nothing<F: ChangeLogFixture>(harness: Harness<F>) {
    harness.fixture.create(TABLE, &[row(1, "old")]);
    let objects = harness.fixture.objects();
    let mut follower = Follower::new(&harness);
    follower.run().await;

    follower.open(false).await.forget(granted()).await.unwrap();

    assert_eq!(harness.fixture.objects(), objects);
}
