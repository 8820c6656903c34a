//! Makes the output of `rowferry preview --trace`: each record's verdict, with the script's buffers before and after
//! it.
//!
//! The *verdict* is SELECT, SKIP or ERROR. The *buffers* are the script's Lua tables: I is the input record, O the
//! output record, B the row before an update, F the row that a lookup found, and W and V are scratch space. The old
//! values of columns that a script overwrites or drops can be *withheld*, since the script may be there to hide them.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use mlua::{Table, Value};
use rowferry_core::{Code, Result};
use rowferry_data::{SqlType, Tags, WITHHELD, build_batch};
use rowferry_job::Side;

use crate::error::from_lua_result;
use crate::json;
use crate::machine::Machine;
use crate::pass::Pass;
use crate::setting::ScriptContext;

/// Returns the columns of a trace. Users see their names, so those must stay.
pub(crate) fn trace_schema() -> SchemaRef {
    let text = |name| Field::new(name, DataType::Utf8, true);
    let json = |name| text(name).with_meaning(SqlType::Json);
    Arc::new(Schema::new(vec![
        Field::new("record", DataType::Int64, false),
        text("verdict"),
        text("reason"),
        json("before"),
        json("after"),
    ]))
}

/// Blanks the old values of `columns` in a copy of the buffers. O still has them unless the record `is_sent`.
fn withhold(buffers: &Table, columns: &[String], is_sent: bool) -> mlua::Result<()> {
    if columns.is_empty() {
        return Ok(());
    }
    let with_old_values: &[&str] = if is_sent { &["I", "B"] } else { &["I", "B", "O"] };
    for name in with_old_values {
        let Some(buffer) = buffers.raw_get::<Option<Table>>(*name)? else { continue };
        for column in columns {
            if buffer.contains_key(column.as_str())? {
                buffer.raw_set(column.as_str(), WITHHELD)?;
            }
        }
    }
    // The script may have copied an old value into its scratch buffers, or found a row by it.
    ["F", "W", "V"].into_iter().try_for_each(|name| buffers.raw_set(name, WITHHELD))
}

/// Runs the script one record at a time, and returns a row of the trace for each. The old values of the `withheld`
/// columns are left out.
pub(crate) fn trace(
    machine: &Machine,
    setting: &ScriptContext,
    withheld: &[String],
    batch: &RecordBatch,
    rows_before: u64,
) -> Result<RecordBatch> {
    let buffers = |row: usize, has_run, is_sent| -> Result<Option<String>> {
        let buffers = from_lua_result(machine.buffers(row + 1, has_run))?;
        // A load's script has only O.
        if setting.side == Side::Target {
            from_lua_result(buffers.raw_remove("I"))?;
            from_lua_result(buffers.raw_remove("B"))?;
        }
        from_lua_result(withhold(&buffers, withheld, is_sent))?;
        Ok(json::encode(&Value::Table(buffers), json::Form::Shown).ok())
    };
    let mut pass = Pass::new(machine, batch, rows_before)?;
    let mut numbers = Vec::new();
    let mut verdicts = Vec::new();
    let mut reasons = Vec::new();
    let mut buffers_before = Vec::new();
    let mut buffers_after = Vec::new();
    for row in 0..batch.num_rows() {
        if pass.truncates.contains(&row) {
            continue;
        }
        // The record has neither run nor been sent yet.
        buffers_before.push(buffers(row, false, false)?);
        // The closure says to continue after any failure.
        pass.run(row, row + 1, |_| true)?;
        let (verdict, reason) = match &pass.verdicts[row] {
            Ok(selected) => (if *selected { "SELECT" } else { "SKIP" }, None),
            Err(fault) if fault.code == Code::BadValue => ("ERROR", Some(fault.to_string())),
            Err(fault) => return Err(fault.clone()),
        };
        numbers.push((rows_before + row as u64 + 1).cast_signed());
        verdicts.push(verdict);
        reasons.push(reason);
        buffers_after.push(buffers(row, true, verdict == "SELECT")?);
    }
    let rows = numbers.len();
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from(numbers)),
        Arc::new(StringArray::from(verdicts)),
        Arc::new(StringArray::from(reasons)),
        Arc::new(StringArray::from(buffers_before)),
        Arc::new(StringArray::from(buffers_after)),
    ];
    build_batch(&trace_schema(), columns, rows)
}
