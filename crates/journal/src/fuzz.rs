//! What a connector's fuzz target needs around its log decoder: a buffer to decode into, and a check of the result.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use rowferry_core::{Code, TableShape};
use rowferry_data::changes;
use rowferry_job::TableName;

use crate::buffer::ChangeBuffer;
use crate::decode::DecodeColumn;
use crate::record_batch::{decode_chunk, with_change_columns};
use crate::snapshot_need::SnapshotNeed;
use crate::table::{FollowedTable, LoggedTable};

/// Makes a buffer that follows the one table `shop.orders`, whose key is the first of its `fields`. That table has the
/// index 0. Without `has_whole_before_images`, the log shows only the key of an old row.
pub fn buffer_for_orders(
    fields: Vec<Field>,
    shape: TableShape,
    has_whole_before_images: bool,
) -> ChangeBuffer {
    let key: Vec<String> = fields.iter().take(1).map(|field| field.name().clone()).collect();
    let logged = LoggedTable {
        name: TableName { schema: Some("shop".into()), name: "orders".into() },
        shape,
        before_image_columns: if has_whole_before_images { None } else { Some(key.clone()) },
        notes: Vec::new(),
    };
    let table = FollowedTable { logged, schema: Arc::new(Schema::new(fields)), key };
    ChangeBuffer::new(vec![table], vec![SnapshotNeed::default()], 0, &std::env::temp_dir())
}

/// Returns whether the changes in such a buffer become record batches. A value that does not fit its column only
/// makes the answer false. A change that is lost or not whole is a bug, and makes this panic.
pub fn decodes_to_batches(buffer: &ChangeBuffer, decoder: DecodeColumn) -> bool {
    if buffer.is_reloaded(0) {
        return false;
    }
    let schema = with_change_columns(&buffer.table(0).schema);
    let mut batches = Vec::new();
    for chunk_index in 0..buffer.chunk_count(0) {
        match buffer
            .read_chunk(0, chunk_index)
            .and_then(|chunk| decode_chunk(&chunk, &schema, &[], decoder, 0))
        {
            Ok(batch) => batches.push(batch),
            Err(fault) => {
                assert!(!matches!(fault.code, Code::Internal | Code::Corrupt), "{fault}");
                return false;
            }
        }
    }
    let mut ops = Vec::new();
    for batch in &batches {
        if let Ok(column) = changes::texts(batch, changes::OP) {
            ops.extend(column.iter().flatten());
        }
    }
    assert_eq!(ops.len() as u64, buffer.change_count());
    for (row, op) in ops.iter().enumerate() {
        assert!(*op != changes::BEFORE || ops.get(row + 1) == Some(&changes::AFTER), "half an update");
    }
    true
}
