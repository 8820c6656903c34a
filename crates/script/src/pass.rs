//! Runs a script over one batch, and collects a verdict for each row and the columns of O, the output record.
//!
//! A *journal* follows a database's log, and its rows are changes. A script may write UNCHANGED to a column of a
//! change, which *omits* that column, so that the target keeps its value. A *staged* value is one that was copied out
//! of Lua as soon as the script wrote it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::nullif;
use arrow::datatypes::Field;
use mlua::{Table, Value};
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_data::{RejectHandler, SqlType, Tags, changes, convert, mixed, record, to_canonical_text};

use crate::checked_value::CheckedValue;
use crate::columns::OutputColumn;
use crate::error::{CHUNK, from_lua_result};
use crate::machine::{Machine, Results};

/// Names the work in the message of an internal fault.
pub(crate) const DOING: &str = "collect the script's records";

/// `Ok(true)` selects a row, `Ok(false)` skips it, and a fault says why the script failed on it.
pub(crate) type Verdict = Result<bool>;

/// The values of one output column for the rows of one pass.
#[derive(Clone)]
pub(crate) enum Piece {
    /// The values are those of the input column with this index, unchanged.
    Input(usize),
    New(ArrayRef),
}

/// One run of a script over the rows of a batch.
pub(crate) struct Pass<'a> {
    machine: &'a Machine,
    batch: &'a RecordBatch,
    /// This many rows of the input came before the batch. Messages number rows in the whole input.
    rows_before: u64,
    results: Results,
    pub verdicts: Vec<Verdict>,
    /// These rows are truncates in a journal. A truncate is not a record, so the script is not run for it.
    pub truncates: Vec<usize>,
}

impl<'a> Pass<'a> {
    /// Makes `batch` the machine's current batch. Every row counts as selected until the script says otherwise.
    pub(crate) fn new(machine: &'a Machine, batch: &'a RecordBatch, rows_before: u64) -> Result<Self> {
        let mut halves = Vec::new();
        let mut truncates = Vec::new();
        if machine.columns.of_changes {
            let ops = changes::texts(batch, changes::OP)?;
            halves = changes::paired_after_images(batch)?;
            truncates.extend((0..ops.len()).filter(|row| ops.value(*row) == changes::TRUNCATE));
        }
        let results = from_lua_result(machine.begin(batch, rows_before, halves))?;
        Ok(Self {
            machine,
            batch,
            rows_before,
            results,
            verdicts: vec![Ok(true); batch.num_rows()],
            truncates,
        })
    }

    /// Runs the script for the rows from `next` up to `end`, which count from 0, and notes their verdicts. After a
    /// row has failed, `goes_on` decides whether the others are still run.
    pub(crate) fn run(
        &mut self,
        mut next: usize,
        end: usize,
        goes_on: impl Fn(&Fault) -> bool,
    ) -> Result<()> {
        while next < end {
            let stop = self.truncates.iter().copied().find(|row| (next..end).contains(row)).unwrap_or(end);
            let Err(fault) = from_lua_result(self.machine.run(next + 1, stop)) else {
                next = stop + 1;
                continue;
            };
            next = usize::try_from(from_lua_result(self.machine.record())? - self.rows_before).unwrap_or(end);
            let is_last = !goes_on(&fault);
            self.verdicts[next - 1] = Err(fault);
            if is_last {
                break;
            }
        }
        for entry in self.results.verdicts.pairs::<usize, Value>() {
            let (row, verdict) = from_lua_result(entry)?;
            self.verdicts[row - 1] =
                match verdict.as_string().map(mlua::LuaString::to_string_lossy).as_deref() {
                    Some("SKIP") => Ok(false),
                    Some("ERROR") => Err(fault!(BadValue, "{}", self.error_reason(row)?)),
                    _ => Err(fault!(BadJob, "the {CHUNK} returned a {}", verdict.type_name())
                        .with_hint("return nothing, SELECT, SKIP, or ERROR and a reason")),
                };
        }
        from_lua_result(self.results.verdicts.clear())
    }

    /// Returns the reason that the script gave with ERROR for a row, which counts from 1.
    fn error_reason(&self, row: usize) -> Result<String> {
        let reason: Value = from_lua_result(self.results.reasons.raw_get(row))?;
        if reason.is_nil() {
            Ok("the script returned ERROR".into())
        } else {
            from_lua_result(reason.to_string())
        }
    }

    /// Builds the output column with this index from what the script wrote, and from the input where it wrote
    /// nothing. Each row that the script left UNCHANGED is added to `omitted`, with the column's name.
    pub(crate) fn output<'c>(
        &mut self,
        index: usize,
        column: &'c OutputColumn,
        omitted: &mut Vec<(usize, &'c str)>,
    ) -> Result<Piece> {
        let field = &column.writer.field;
        let written: Option<Table> = from_lua_result(self.results.written.raw_get(field.name().as_str()))?;
        if let Some(source) = column.source
            && written.is_none()
            && !column.converts
        {
            return Ok(Piece::Input(source));
        }
        let staging = self.machine.staging.lock();
        let mut values = vec![CheckedValue::Null; self.batch.num_rows()];
        let mut is_written = vec![false; self.batch.num_rows()];
        staging[index].for_each(|row, value| {
            values[row - 1] = value;
            is_written[row - 1] = true;
        });
        // Only a row's first value can be staged, so a value that is still in Lua was written later, and overrides it.
        if let Some(written) = written {
            from_lua_result(written.for_each(|row: usize, value: Value| {
                values[row - 1] = if value.as_table() == Some(&self.machine.unchanged) {
                    omitted.push((row - 1, field.name()));
                    CheckedValue::Null
                } else {
                    column.writer.check(&value)?
                };
                is_written[row - 1] = true;
                Ok(())
            }))?;
        }
        let new = column
            .writer
            .build_array(&values)
            .map_err(|error| error.at(field.name(), "O", self.rows_before, "correct the script"))?;
        let new = mixed::encode_values(new, field);
        let source = match column.source {
            Some(source) if is_written.contains(&false) => source,
            _ => return Ok(Piece::New(new)),
        };
        let old = if column.converts {
            self.converted(source, field, &is_written)?
        } else {
            Arc::clone(self.batch.column(source))
        };
        zip(&BooleanArray::from(is_written), &new, &old).map(Piece::New).or_fault(Code::Internal, DOING)
    }

    /// Converts an input column to the type of the output column `to`. Only selected rows that the script has not
    /// overwritten are converted, since a bad value in any other row does no harm.
    fn converted(&mut self, source: usize, to: &Field, is_written: &[bool]) -> Result<ArrayRef> {
        let from = self.batch.schema_ref().field(source);
        let values = &mixed::plain_values(self.batch.column(source), from);
        let typed = |values: &ArrayRef| match to.sql_type() {
            Some(SqlType::Text) => convert(values, to.data_type()),
            _ => convert(&to_canonical_text(values, from)?, to.data_type()),
        };
        let mut unneeded: Vec<bool> = is_written
            .iter()
            .zip(&self.verdicts)
            .map(|(written, verdict)| *written || *verdict != Ok(true))
            .collect();
        let masked = |unneeded: &[bool]| {
            nullif(values, &BooleanArray::from(unneeded.to_vec())).or_fault(Code::Internal, DOING)
        };
        if let Ok(whole) = typed(&masked(&unneeded)?) {
            return Ok(whole);
        }
        // Some value does not convert. Each is tried alone, so that only its own row fails.
        for (row, is_unneeded) in unneeded.iter_mut().enumerate() {
            if !*is_unneeded
                && values.is_valid(row)
                && let Err(error) = typed(&values.slice(row, 1))
            {
                *is_unneeded = true;
                self.verdicts[row] =
                    Err(fault!(BadValue, "O.{} starts as I's, and {}", to.name(), error.cause));
            }
        }
        Ok(typed(&masked(&unneeded)?).unwrap_or_else(|_| new_null_array(to.data_type(), values.len())))
    }

    /// Ends the pass, and adds to `selected` whether each row is selected. A bad row gets `None` and goes to the reject
    /// handler, which sets it aside if `on_error` allows. Any other fault is blamed on the script, and fails the step.
    pub(crate) fn judge(
        self,
        reject_handler: &RejectHandler,
        selected: &mut Vec<Option<bool>>,
    ) -> Result<()> {
        for (row, verdict) in self.verdicts.into_iter().enumerate() {
            let number = self.rows_before + row as u64 + 1;
            selected.push(verdict.as_ref().ok().copied());
            match verdict {
                Ok(true) => {}
                Ok(false) => reject_handler.skip(number),
                Err(fault) if fault.code == Code::BadValue => {
                    // The advice of the script's fault stays in the cause, where no later hint can replace it.
                    let hint = if is_past(self.batch, row) {
                        "the row is how a record was before it was deleted or updated; let the script accept it when \
                         `S.op` is `DL` or `UB`, or run `rowferry reset`"
                    } else {
                        "correct the row or the script, or set `on_error`"
                    };
                    let numbered = fault!(BadValue, "row {number}: {fault}").with_hint(hint);
                    reject_handler.reject(number, numbered.blaming_row(None, fault.to_string()), || {
                        record(self.batch, row)
                    })?;
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }
}

/// Whether a row is a change that shows values which the source no longer has.
fn is_past(batch: &RecordBatch, row: usize) -> bool {
    let operations = changes::texts(batch, changes::OP);
    operations.is_ok_and(|operations| matches!(operations.value(row), changes::DELETE | changes::BEFORE))
}
