//! The commit protocol, which is the same for every target.
//!
//! A *receipt* counts what a load did with one input. The *permit* is the coordinator's consent to commit. If an
//! earlier attempt has committed the same rows, nothing is committed again.

use rowferry_core::{Fault, Result, fault};

use super::input::LoadInput;
use super::receipt::{Receipt, check_count};
use super::transaction::{Begun, GrantedPermit, Prepared, Sink, Written};
use crate::CommitPermit;

/// Makes one attempt at loading `inputs` into `sink`, and returns a receipt for each input.
///
/// The coordinator stores that it has granted a permit before it answers. The permit is asked for last, so an attempt
/// that fails, times out or is cancelled at any earlier step has certainly changed nothing.
pub async fn run_load(
    mut sink: Box<dyn Sink>,
    inputs: Vec<LoadInput>,
    permit: CommitPermit,
) -> Result<Vec<Receipt>> {
    if inputs.is_empty() {
        return Err(fault!(Internal, "a load needs an input"));
    }
    let mut transaction = match sink.begin(&inputs).await? {
        Begun::Committed(receipts) => return Ok(receipts),
        Begun::Open(transaction) => transaction,
    };

    let is_batch_absent = transaction.has_locked_ledger();
    let written = transaction.write().await.map_err(|fault| Fault { is_batch_absent, ..fault })?;
    if let Err(fault) = check_counts(&inputs, &written) {
        return Err(transaction.abort(fault).await);
    }
    let receipts: Vec<Receipt> = written.iter().map(|written| written.receipt).collect();

    if transaction.prepare(&receipts).await? == Prepared::AlreadyCommitted {
        return Ok(receipts);
    }
    match GrantedPermit::ask_for(permit).await {
        Ok(granted) => transaction.commit(granted).await?,
        Err(refusal) => return Err(transaction.abort(refusal).await),
    }
    Ok(receipts)
}

/// Fails unless the target has taken every row of each input that was neither rejected nor skipped.
fn check_counts(inputs: &[LoadInput], written: &[Written]) -> Result<()> {
    if written.len() != inputs.len() {
        return Err(fault!(
            Internal,
            "the target gave {} results for {} inputs",
            written.len(),
            inputs.len()
        ));
    }
    for (input, written) in inputs.iter().zip(written) {
        if let Some(rows_taken) = written.rows_taken {
            check_count(input.context.good_rows(), rows_taken).map_err(|fault| input.blame(fault))?;
        }
    }
    Ok(())
}
