//! Notices that a connection's `mask` or `mask_key` has changed since a cursor's last run. The rows that were sent then
//! hold other values than they would now, and perhaps unmasked ones.
//!
//! The cursor's *position*, which says how far it has read, stores the masks among its evidence. With
//! `cursor: files`, it also stores which columns have ever been read, since the masks of other columns do not matter.

use std::collections::BTreeSet;

use arrow::datatypes::Schema;
use rowferry_connector::privacy::{Masks, masks_any_file_column};
use rowferry_connector::source::{Request, Source};
use rowferry_core::{Code, Meter, OrFault, Position, Result, fault};
use rowferry_data::{Rejects, Rows};
use rowferry_job::{Cursor, Origin, Transfer};

use super::errors::unreadable_state;

const MASKS: &str = "masks";
const COLUMNS_READ: &str = "columns_read";

pub(in crate::steps) fn store_masks(position: &mut Position, masks: &Masks) -> Result<()> {
    position.evidence.remove(MASKS);
    if !masks.is_empty() {
        let json = serde_json::to_string(masks).or_fault(Code::Internal, "keep the masks")?;
        position.evidence.insert(MASKS.into(), json);
    }
    Ok(())
}

/// Adds the columns of the files that a run has read to a `position` that has not yet moved past them.
pub(in crate::steps) fn store_columns_read(position: &mut Position, schema: &Schema) -> Result<()> {
    let mut columns = match columns_read(position)? {
        Some(columns) => columns,
        None if position.value.is_none() => BTreeSet::new(),
        // Nobody knows the columns of the earlier files, so every mask goes on counting.
        None => return Ok(()),
    };
    columns.extend(schema.fields().iter().map(|field| field.name().clone()));
    let json = serde_json::to_string(&columns).or_fault(Code::Internal, "keep the names of the columns")?;
    position.evidence.insert(COLUMNS_READ.into(), json);
    Ok(())
}

fn columns_read(position: &Position) -> Result<Option<BTreeSet<String>>> {
    let Some(json) = position.evidence.get(COLUMNS_READ) else { return Ok(None) };
    serde_json::from_str(json).map(Some).map_err(|_| unreadable_state())
}

/// Whether a load's own `key` is made from this column of the source's `table`.
fn is_in_load_key(transfer: &Transfer, table: &str, column: &str) -> bool {
    let name = transfer.rename.new_name(Some(table), column).unwrap_or(column).to_lowercase();
    transfer.load_key_columns.iter().any(|key| key.to_lowercase() == name)
}

/// Returns the columns whose mask has changed since `position`, so that the table must be read again. It fails if the
/// rows that are read again might not take the place of the earlier ones. `table` is set if the step has several.
pub(in crate::steps) async fn remasked_columns(
    source: &dyn Source,
    request: &Request,
    position: &Position,
    table: Option<&str>,
) -> Result<BTreeSet<String>> {
    let transfer = &request.transfer;
    // With `reset --to`, a user has declared the earlier rows to be right as they are.
    let is_set_by_hand =
        position.evidence.is_empty() && position.columns.is_empty() && transfer.cursor != Some(Cursor::Files);
    if position.value.is_none() || is_set_by_hand {
        return Ok(BTreeSet::new());
    }
    let stored: Masks = match position.evidence.get(MASKS) {
        Some(json) => serde_json::from_str(json).map_err(|_| unreadable_state())?,
        None => Masks::new(),
    };
    let present = source.masks(request).await?;
    let mut changed: BTreeSet<String> = stored.keys().chain(present.keys()).cloned().collect();
    changed.retain(|column| stored.get(column) != present.get(column));
    if let Some(columns) = columns_read(position)? {
        for glob in std::mem::take(&mut changed) {
            if masks_any_file_column(&glob, &columns)? {
                changed.insert(glob);
            }
        }
    }

    // Files have no key, and may be gone by now.
    let mut is_key_unchanged = false;
    if !changed.is_empty()
        && let Origin::Table(name) = &transfer.origin
    {
        let for_columns = Request {
            columns_only: true,
            rejects: Rejects::default(),
            meter: Meter::default(),
            ..request.clone()
        };
        let Rows { schema, key, .. } = source.read(&for_columns).await?.rows;
        let is_read = |column: &String| schema.index_of(column).is_ok();
        changed.retain(is_read);
        is_key_unchanged = !key.is_empty()
            && key.iter().all(|column| is_read(column) && !changed.contains(column))
            && !changed.iter().any(|column| is_in_load_key(transfer, name, column));
    }
    let Some(column) = changed.first() else { return Ok(changed) };
    let fault = fault!(
        Refused,
        "the mask of column `{column}` has changed, and rows that are read again might not replace those that were sent"
    )
    .with_hint("remove this source's rows from the target and run `rowferry reset`, or restore the connection's `mask` and `mask_key`")
    .needing_reset(table);
    if transfer.feeds_insert || !is_key_unchanged {
        Err(fault)
    } else if transfer.is_load_key_unknown {
        Err(fault.with_detail(
            "if the rows pass no script, it is enough to give each load a `key`, which shows that this column is no part of it",
        ))
    } else {
        Ok(changed)
    }
}
