//! A load into one file, by writing its next version.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use futures::{TryStreamExt, stream};
use rowferry_connectors::FileTarget;
use rowferry_job::Load;
use rowferry_types::{Outlet, Result, Rows, Slot, describe, fault, produce};

use crate::ledger::FileLedger;
use crate::linking::Links;
use crate::{Attempt, Receipt, check_count, linking};

pub(crate) async fn load(target: FileTarget, attempt: Attempt) -> Result<Receipt> {
    let receipt = produce(move |outlet| outlet.send(rewrite(&target, attempt, outlet)?)).try_next().await?;
    receipt.ok_or_else(|| fault!(Internal, "the load ended without a receipt"))
}

fn rewrite(target: &FileTarget, attempt: Attempt, outlet: &Outlet<Receipt>) -> Result<Receipt> {
    let entry = attempt.entry.clone();
    let ledger = FileLedger::read(target.ledger(), &entry)?;
    if let Some(receipt) = ledger.committed()? {
        return Ok(receipt);
    }
    // `replace` need not understand the old file, unless it must know that it is empty.
    let present = if attempt.replaces() && !attempt.minds_present_rows() {
        target.rows().unwrap_or(0)
    } else {
        target.rows()?
    };
    let kept = target.schema().filter(|_| !attempt.replaces());
    let mut refusal = Ok(());
    if present > 0 {
        refusal = attempt.check_present_rows();
        if refusal.is_ok() && !attempt.replaces() && kept.is_none() {
            refusal = Err(fault!(
                Refused,
                "`insert` cannot add to a text file that has rows; use `replace`, a new name, or Avro or Parquet"
            ));
        }
    }
    // A text file has no ledger. After a doubt, its rows may be this batch's own.
    if !entry.in_doubt || target.schema().is_some() {
        refusal.clone()?;
    }

    let receipt = Receipt {
        inserted: attempt.rows,
        deleted: if attempt.replaces() { present } else { 0 },
        ..Receipt::default()
    };
    let mut rows = fitted(target, &attempt.load, kept, attempt.input)?;
    let mut written = 0;
    let batches =
        std::iter::from_fn(|| outlet.check().err().map(Err).or_else(|| outlet.pull(&mut rows.batches)));
    let batches =
        batches.inspect(|batch| written += batch.as_ref().map_or(0, |batch| batch.num_rows() as u64));
    let draft = target.draft(kept.is_some(), &rows.schema, &ledger.advanced(receipt)?, batches)?;
    check_count(attempt.rows, written)?;
    if let Err(refusal) = refusal {
        return if draft.is_in_place()? { Ok(receipt) } else { Err(refusal) };
    }
    draft
        .commit(|| outlet.check(), || outlet.pull(&mut stream::once(attempt.leave)).transpose().map(drop))?;
    Ok(receipt)
}

/// The input as the columns of the file that it joins, or else of a new file.
fn fitted(target: &FileTarget, load: &Load, kept: Option<&SchemaRef>, input: Rows) -> Result<Rows> {
    let schema = match kept {
        Some(schema) => Arc::clone(schema),
        None => Arc::new(Schema::new(
            linking::new_columns(load, &input.schema)?
                .iter()
                .map(|field| target.stored(field))
                .collect::<Result<Vec<_>>>()?,
        )),
    };
    let Links { sources: links, to_add } = linking::link(
        load,
        &input.schema,
        &schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>(),
    )?;
    if let Some(index) = to_add.first() {
        let name = input.schema.field(*index).name();
        return Err(fault!(
            Unsupported,
            "column `{name}` cannot be added to an existing file; use `replace`, or `drift: ignore`"
        ));
    }
    let mut slots = Vec::new();
    for (field, link) in schema.fields().iter().zip(&links) {
        if link.is_none() && !field.is_nullable() {
            return Err(linking::unfed(field.name()));
        }
        let (name, data_type) = (field.name().clone(), field.data_type().clone());
        slots.push(Slot {
            name,
            type_name: describe(&data_type),
            data_type,
            nullable: field.is_nullable(),
            limits: Vec::new(),
        });
    }
    linking::fit(input, schema, slots, links)
}
