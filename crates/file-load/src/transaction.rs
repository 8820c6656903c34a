//! The steps of a load into files: write a draft of every file, and then put the drafts into place one by one.
//!
//! Drafts hold locks and uploads, and even dropping one blocks. So one worker thread owns them from the first step to
//! the last. It waits for the driver's go-ahead before each step, and [`FileTransaction`] is the driver's end of that.
//!
//! A *draft* is a file's next version, which no reader sees yet. The *driver* is `run_load`, which gets the *permit*
//! (the coordinator's consent to commit) between `prepare` and `commit`.

use std::cell::RefCell;

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::channel::mpsc;
use rowferry_connector::sink::{GrantedPermit, LoadInput, Prepared, Receipt, Transaction, Written};
use rowferry_core::{Code, Fault, Producer, Result, ResultStream, failpoint, fault, produce};
use rowferry_formats::FileTarget;

use crate::drafting::{Drafted, write_draft};

/// One input and its file.
pub(crate) struct FileLoad {
    pub target: FileTarget,
    pub input: LoadInput,
    /// This is set if an earlier attempt has put this file into place, and ended before it could do so for all.
    pub stored_receipt: Option<Receipt>,
}

/// What the worker reports before it waits again. After its last step it reports nothing, and ends.
enum Progress {
    Written(Vec<Written>),
    AwaitsPermit,
}

/// Dropping it stops the worker, which then drops its drafts.
pub(crate) struct FileTransaction {
    /// `Ok` lets the worker take its next step. A fault makes it clean up, and end with that fault.
    go_ahead: mpsc::Sender<Result<()>>,
    progress: ResultStream<Progress>,
}

impl FileTransaction {
    /// Starts the worker, which waits for its first go-ahead.
    pub(crate) fn start(loads: Vec<FileLoad>) -> Self {
        let (go_ahead, receiver) = mpsc::channel(1);
        let progress = produce(move |producer| {
            let receiver = RefCell::new(receiver);
            let await_go_ahead = || match producer.pull(&mut *receiver.borrow_mut()) {
                Some(decision) => decision,
                None => Err(fault!(Cancelled, "the step was stopped")),
            };
            write_and_commit(&loads, producer, &await_go_ahead)
        });
        Self { go_ahead, progress }
    }

    /// Passes a decision to the worker, and waits for its next report or its end.
    async fn step(&mut self, decision: Result<()>) -> Result<Option<Progress>> {
        // Only a worker that has ended cannot take the decision, and `progress` then has its fault.
        let _ = self.go_ahead.try_send(decision);
        self.progress.try_next().await
    }
}

#[async_trait]
impl Transaction for FileTransaction {
    /// Writes the rows of the inputs without committing them, and returns a result for each input.
    async fn write(&mut self) -> Result<Vec<Written>> {
        match self.step(Ok(())).await? {
            Some(Progress::Written(written)) => Ok(written),
            _ => Err(out_of_order()),
        }
    }

    /// Takes the first draft up to the point where it needs the permit. The receipts are not needed, since each draft
    /// already holds its own record of this batch.
    async fn prepare(&mut self, _receipts: &[Receipt]) -> Result<Prepared> {
        match self.step(Ok(())).await? {
            Some(Progress::AwaitsPermit) => Ok(Prepared::ReadyToCommit),
            None => Ok(Prepared::AlreadyCommitted),
            Some(Progress::Written(_)) => Err(out_of_order()),
        }
    }

    async fn commit(mut self: Box<Self>, _permit: GrantedPermit) -> Result<()> {
        match self.step(Ok(())).await? {
            None => Ok(()),
            Some(_) => Err(out_of_order()),
        }
    }

    /// Ends the transaction without a commit, waits for its cleanup, and returns the fault to report.
    async fn abort(mut self: Box<Self>, fault: Fault) -> Fault {
        self.step(Err(fault.clone())).await.err().unwrap_or(fault)
    }
}

/// Whether the input is one of several tables from many sites. A batch then lacks it if that batch's sites do.
pub(crate) fn may_skip_batches(input: &LoadInput) -> bool {
    input.source_table.is_some() && input.context.provenance.of_fleet
}

fn out_of_order() -> Fault {
    fault!(Internal, "the steps of a load came out of order")
}

/// The worker's whole task. Every file is written before any is put into place.
fn write_and_commit(
    loads: &[FileLoad],
    producer: &Producer<Progress>,
    await_go_ahead: &dyn Fn() -> Result<()>,
) -> Result<()> {
    await_go_ahead()?;
    let mut drafts = Vec::new();
    let mut results = Vec::new();
    let varying = loads.iter().filter(|load| may_skip_batches(&load.input));
    let files: Vec<String> = varying.map(|load| load.input.target_name().into()).collect();
    for FileLoad { target, input, stored_receipt } in loads {
        if let Some(receipt) = *stored_receipt {
            results.push(Written { receipt, rows_taken: None });
            continue;
        }
        let Drafted { draft, written } =
            write_draft(target, input, &files, producer).map_err(|fault| input.blame(fault))?;
        results.push(written);
        if let Some(draft) = draft {
            drafts.push((draft, input));
        }
    }
    producer.send(Progress::Written(results))?;

    await_go_ahead()?;
    let mut is_partly_committed = drafts.len() < loads.len();
    for (index, (draft, input)) in drafts.into_iter().enumerate() {
        // The store calls this once it has removed rival drafts and checked the target. Only the first file is
        // prepared that far before the permit, because files in one folder need the same lock.
        let await_permit = || {
            if index > 0 {
                return Ok(());
            }
            producer.send(Progress::AwaitsPermit)?;
            await_go_ahead()
        };
        // Tests can crash the process at a failpoint.
        failpoint("file.written");
        if let Err(fault) = draft.commit(&|| producer.check(), &await_permit) {
            let mut fault = input.blame(fault);
            // Once one file is in place, only another attempt can bring the rest.
            if is_partly_committed {
                fault = fault.within("only some of the files are in place").with_code(Code::CommitUnknown);
            }
            return Err(fault);
        }
        failpoint("file.committed");
        is_partly_committed = true;
    }
    Ok(())
}
