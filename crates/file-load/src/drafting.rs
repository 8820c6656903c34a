//! Writes the next version of one file as a draft, with the ledger that records this batch.
//!
//! A *draft* is invisible to readers until the commit. The *ledger* is the file's own record of the last batch that
//! each load has committed, with its *receipt* of row counts. A *merge* combines the input with the file's old rows in
//! a temporary database. *Segments* are the Parquet files that hold the input, whose pages can be copied as they are.

use std::cell::Cell;

use rowferry_connector::sink::{InputContext, LoadInput, Receipt, SegmentCursor, Written, transient_exists};
use rowferry_core::terms::REPLACE;
use rowferry_core::{Producer, Result, ScriptState, fault};
use rowferry_data::Rows;
use rowferry_formats::{Draft, FileTarget, Keep};
use rowferry_sql_load::for_files::{FileLedger, check_round_may_create};

use crate::columns::{FileColumns, kept_schema};
use crate::merge::{merge_rows, needs_merge};

/// The result of writing one input.
pub(crate) struct Drafted<'a> {
    /// It is `None` if the file turned out to hold this batch already.
    pub draft: Option<Draft<'a>>,
    pub written: Written,
}

/// The rows to write into the file's next version.
struct NextRows {
    rows: Rows,
    keep: Keep,
    /// The receipt of a merge, which is complete before the file is written. Otherwise the rows are the input's own.
    merge_receipt: Option<Receipt>,
    segments: Option<SegmentCursor>,
}

/// Reads all rows of `input`, and writes them into a draft. It blocks, and stops when nobody waits for `producer`.
/// The ledger records `files` as those of the batch.
pub(crate) fn write_draft<'a, T>(
    target: &'a FileTarget,
    input: &LoadInput,
    files: &[String],
    producer: &Producer<T>,
) -> Result<Drafted<'a>> {
    let context = &input.context;
    let refusal = check_may_rewrite(target, context).err();
    // A text file has no ledger. If an earlier attempt may have committed without reporting it (`in_doubt`), the rows
    // that cause the refusal may be this batch's own.
    let may_be_in_place = context.entry.in_doubt && target.schema().is_none();
    if let Some(refusal) = &refusal
        && !may_be_in_place
    {
        return Err(refusal.clone());
    }

    let next = next_rows(target, input, producer)?;
    let (draft, written) = write_rows(target, context, files, next, producer)?;
    if let Some(refusal) = refusal {
        if !draft.is_in_place(&|| producer.check())? {
            return Err(refusal);
        }
        return Ok(Drafted { draft: None, written });
    }
    // Rows that were rejected meanwhile can be a new reason to refuse.
    check_may_rewrite(target, context)?;
    Ok(Drafted { draft: Some(draft), written })
}

/// Fails if the load must not replace the file, as far as that is known yet.
fn check_may_rewrite(target: &FileTarget, context: &InputContext) -> Result<()> {
    if context.load.transient {
        let is_free = !target.exists() || FileLedger::read(target.ledger(), &context.entry)?.is_transient();
        return if is_free { Ok(()) } else { Err(transient_exists()) };
    }
    // A merge erases only the rows of the input's own agents, and makes these checks for them.
    if context.load.of_fleet && context.erases() && target.schema().is_some() {
        return Ok(());
    }
    // `replace` need not understand the old file, unless it must know that the file is empty.
    if context.replaces() && context.check_target_may_have_rows().is_ok() || target.rows()? == 0 {
        return Ok(());
    }
    context.check_target_may_have_rows()?;
    if target.schema().is_none() {
        return Err(fault!(Refused, "`insert` cannot add to a text file that has rows")
            .with_hint(format!("use {REPLACE}, a folder, or Avro or Parquet"))
            .blaming_target());
    }
    Ok(())
}

/// Returns the rows to write: the result of a merge, or else the input converted to the file's columns.
fn next_rows<T>(target: &FileTarget, input: &LoadInput, producer: &Producer<T>) -> Result<NextRows> {
    let context = &input.context;
    let keeps_columns = kept_schema(target, &context.load).is_some();
    if !keeps_columns {
        check_round_may_create(input)?;
    }
    if needs_merge(target, input)? {
        let (rows, receipt) = producer.wait(merge_rows(target, input))?;
        let keep = if keeps_columns { Keep::Columns } else { Keep::Nothing };
        return Ok(NextRows { rows, keep, merge_receipt: Some(receipt), segments: None });
    }

    let columns = FileColumns::link(target, &context.load, &input.schema)?;
    let mut segments = None;
    if target.copies_pages()
        && let Some(offer) = &input.segments
        && let Some(unchanged) = columns.unchanged_sources(&input.schema)
    {
        segments = Some(offer.accept(unchanged, context.rejects.clone()));
    }
    let rows = match input.groups() {
        [only] => columns.fit(only.take_rows(), context.rejects.handler())?,
        groups => columns.fit_groups(groups),
    };
    let keep = if keeps_columns { Keep::Rows } else { Keep::Nothing };
    Ok(NextRows { rows, keep, merge_receipt: None, segments })
}

/// Writes the rows and the updated ledger into a new draft, and counts them.
fn write_rows<'a, T>(
    target: &'a FileTarget,
    context: &InputContext,
    files: &[String],
    next: NextRows,
    producer: &Producer<T>,
) -> Result<(Draft<'a>, Written)> {
    let NextRows { mut rows, keep, merge_receipt, segments } = next;
    let ledger = FileLedger::read(target.ledger(), &context.entry)?;
    let deleted = if context.replaces() && !context.load.transient { target.rows().unwrap_or(0) } else { 0 };
    // How many rows are rejected is known only once all have been written.
    let receipt = || {
        merge_receipt.unwrap_or(Receipt {
            inserted: context.good_rows(),
            skipped: context.skipped(),
            rejected: context.rejects.count(),
            deleted,
            ..Receipt::default()
        })
    };

    let mut rows_written = 0;
    let has_ended = Cell::new(false);
    let batches = std::iter::from_fn(|| {
        // A stream that has ended must not be asked again.
        if has_ended.get() {
            return None;
        }
        if let Err(cancelled) = producer.check() {
            return Some(Err(cancelled));
        }
        let batch = producer.pull(&mut rows.batches);
        match &batch {
            Some(Ok(batch)) => rows_written += batch.num_rows() as u64,
            Some(Err(_)) => {}
            None => has_ended.set(true),
        }
        batch
    });
    // An Avro file reserves room for its ledger before the rows, when the script's state may still grow.
    let next_ledger = || {
        let may_grow = context.script_state.is_some() && !has_ended.get();
        let padding = " ".repeat(if may_grow { 2 * ScriptState::LARGEST } else { 0 });
        Ok(ledger.advanced(receipt(), context, files)? + &padding)
    };
    let draft = target.draft(keep, &rows.schema, batches, segments, &next_ledger, &|| producer.check())?;

    // A merge has checked the counts of its own statements.
    let rows_taken = if merge_receipt.is_some() { None } else { Some(rows_written) };
    Ok((draft, Written { receipt: receipt(), rows_taken }))
}
