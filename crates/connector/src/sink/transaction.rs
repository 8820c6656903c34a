//! The two traits that a target implements, and what their steps return.
//!
//! A load step is a *stream* of numbered *batches*, one for each run. The target's *ledger* records each stream's last
//! batch with its *receipts*, the counts of what was done. The *driver* is [`run_load`](super::run_load), and the
//! *permit* is the coordinator's consent to commit.

use async_trait::async_trait;
use rowferry_core::{Fault, Result};
use rowferry_job::Load;

use super::input::LoadInput;
use super::ledger_entry::PendingLedgerEntry;
use super::plan::LoadPlan;
use super::receipt::Receipt;
use crate::CommitPermit;

/// A writable connection, opened for one attempt at one load.
///
/// Each method gets at least one input. A load of several tables has one input for each, and commits them together.
#[async_trait]
pub trait Sink: Send {
    /// Looks in the target's ledger for the batch that the inputs bring, and reads none of their rows.
    ///
    /// Each input's `context.entry` names the stream and the batch. If the ledger has that batch from the same run, an
    /// earlier attempt has committed it, and this returns the receipts that were stored with it. If the ledger has it
    /// from another run, or has a later batch, this fails with `ledger_mismatch`. Otherwise
    /// [`PendingLedgerEntry::check_follows`] says whether the batch may follow the ledger's last one.
    ///
    /// Two attempts at one batch can overlap, and only one may commit. So the sink either locks the ledger here, or
    /// makes its commit depend on the ledger being unchanged.
    async fn begin<'a>(&'a mut self, inputs: &'a [LoadInput]) -> Result<Begun<'a>>;

    /// Describes what a load of these inputs would do, without changing anything or taking a lock.
    async fn plan(self: Box<Self>, inputs: Vec<LoadInput>) -> Result<LoadPlan>;

    /// Removes the target of a `transient` load at the end of its run, if that load has made it.
    ///
    /// `was_loaded` says that the load has committed in this run. A target that cannot record which run made it must
    /// await `permit` first, since a frozen attempt may wake up after a later run has made the target anew.
    async fn discard(
        self: Box<Self>,
        load: &Load,
        entry: &PendingLedgerEntry,
        was_loaded: bool,
        permit: CommitPermit,
    ) -> Result<()>;
}

/// What [`Sink::begin`] has found in the ledger.
pub enum Begun<'a> {
    /// An earlier attempt has committed the batch. These are its receipts, one for each input.
    Committed(Vec<Receipt>),
    /// The batch is still to be written.
    Open(Box<dyn Transaction + 'a>),
}

/// The writing of one batch. The driver calls `write`, `prepare` and `commit` once each, in that order.
///
/// No reader of the target may see a change before `commit`. Dropping the transaction undoes all that it has done,
/// and that can happen at any `await`, when the step is cancelled.
#[async_trait]
pub trait Transaction: Send {
    /// Whether [`Sink::begin`] has locked a ledger that lacks the batch. An earlier attempt can then neither have
    /// committed it nor still do so, and a load that was in doubt is settled even if its rows are refused now.
    fn has_locked_ledger(&self) -> bool {
        false
    }

    /// Writes the rows of all inputs, which [`LoadInput::take_rows`] gives, and returns a result for each input.
    ///
    /// It takes all inputs in one call because only the target knows their order, such as parents before children.
    /// A fault that belongs to one input goes through [`LoadInput::blame`].
    async fn write(&mut self) -> Result<Vec<Written>>;

    /// Adds the batch and its `receipts` to the ledger, and does everything else that is slow or may be refused.
    /// The permit is asked for next, so as little as possible should be left for `commit`.
    async fn prepare(&mut self, receipts: &[Receipt]) -> Result<Prepared>;

    /// Makes the rows and the ledger's new entry visible and durable, in one step.
    ///
    /// If the answer is lost, so that the commit may have happened, this must fail with `commit_unknown`. Another
    /// attempt then reads the ledger. Any other fault promises that nothing was committed.
    async fn commit(self: Box<Self>, permit: GrantedPermit) -> Result<()>;

    /// Ends the transaction because a count was wrong or the permit was refused, and returns the fault to report.
    /// Only a sink that has to wait for its cleanup, or can add to the fault, needs more than this default.
    async fn abort(self: Box<Self>, fault: Fault) -> Fault {
        fault
    }
}

/// What [`Transaction::write`] has done with one input.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub receipt: Receipt,
    /// The target's own count of the input's rows that it has taken. The driver compares it with the input's count.
    ///
    /// It is `None` where rows are matched by key, since one row may then change many or none. The sink has to check
    /// such rows itself, with [`check_count`](super::check_count).
    pub rows_taken: Option<u64>,
}

/// What is left to do after [`Transaction::prepare`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prepared {
    ReadyToCommit,
    /// An earlier attempt has committed these very rows. A target without a ledger, such as a CSV file, can tell so
    /// only by comparing itself with what was written.
    AlreadyCommitted,
}

/// Proof that the coordinator has let this attempt commit. Only the driver can get one, by awaiting the permit.
#[derive(Debug)]
pub struct GrantedPermit(());

impl GrantedPermit {
    pub(super) async fn ask_for(permit: CommitPermit) -> Result<Self> {
        permit.await?;
        Ok(Self(()))
    }
}
