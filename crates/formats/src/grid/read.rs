//! The second pass over a file of delimited text or a worksheet, which gives its rows. All values stay text, and the
//! caller converts them to the types that the first pass has inferred.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayBuilder, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::Result;
use rowferry_core::terms::set_option_to;
use rowferry_data::{BATCH_BYTES, BATCH_ROWS, RejectHandler, Tags, build_batch, strip_number_format};

use super::format::GridFormat;
use super::rows::{GridRows, is_numeric, reads_empty_as_null};
use crate::errors::different_columns;
use crate::{CheckCancelled, Emit, Reader};

/// Collects one column's values for the next batch.
struct ColumnBuilder {
    index_in_file: usize,
    /// Whether `types` makes the column a number, so that marks such as a currency sign are removed.
    is_numeric: bool,
    reads_empty_as_null: bool,
    has_decimal_comma: bool,
    texts: StringBuilder,
}

impl ColumnBuilder {
    /// Appends this column's value in the current row.
    #[inline]
    fn push(&mut self, rows: &GridRows<'_>) {
        match rows.value(&rows.row, self.index_in_file) {
            Some("") if self.reads_empty_as_null => self.texts.append_null(),
            // All values of a column are read in one notation, so a stored number takes that of the text around it.
            Some(number)
                if self.has_decimal_comma && rows.is_stored_number(&rows.row, self.index_in_file) =>
            {
                self.texts.append_value(number.replace('.', ","));
            }
            Some(text) if self.is_numeric => self.texts.append_value(strip_number_format(text)),
            value => self.texts.append_option(value),
        }
    }
}

/// Reads the columns of one file that have these indexes in `schema`. They are found in the file by their names.
pub(crate) fn read(
    format: &dyn GridFormat,
    file: File,
    schema: &Schema,
    columns: &[usize],
    reader: &Reader<'_>,
    emit: Emit<'_>,
) -> Result<()> {
    let output = Arc::new(Schema::new(vec![Field::new("", DataType::Utf8, true); columns.len()]));
    format.with_records(file, reader, &mut |next_record, _| {
        let mut rows = GridRows::open(format.options(), next_record)?;
        let stated_types = rows.stated_types(&reader.types);
        let mut builders = Vec::new();
        for field in columns.iter().map(|index| schema.field(*index)) {
            let index_in_file = rows.index_of(field.name()).ok_or_else(different_columns)?;
            builders.push(ColumnBuilder {
                index_in_file,
                is_numeric: is_numeric(stated_types[index_in_file]),
                reads_empty_as_null: reads_empty_as_null(stated_types[index_in_file]),
                has_decimal_comma: field.notation().is_some_and(|notation| notation.decimal == Some(',')),
                texts: StringBuilder::with_capacity(0, 0),
            });
        }
        loop {
            let count = fill_batch(&mut rows, &mut builders, &reader.reject_handler)?;
            if count == 0 {
                break;
            }
            let arrays = builders.iter_mut().map(|column| ArrayBuilder::finish(&mut column.texts)).collect();
            emit(build_batch(&output, arrays, count)?)?;
        }
        if rows.skipped_empty_rows > 0 {
            reader.meter.update(|counts| counts.skipped += rows.skipped_empty_rows);
            reader.meter.note(format!(
                "rows with only empty fields count as skipped; \
                 {} to read them as NULLs",
                set_option_to("empty_rows", "keep")
            ));
        }
        Ok(())
    })
}

/// Appends rows to the builders until a batch is full or the file ends, and returns how many it has appended. Bad rows
/// go to `reject_handler`.
fn fill_batch(
    rows: &mut GridRows<'_>,
    builders: &mut [ColumnBuilder],
    reject_handler: &RejectHandler,
) -> Result<usize> {
    let mut count = 0;
    let mut bytes = 0;
    while count < BATCH_ROWS && bytes < BATCH_BYTES {
        match rows.advance() {
            Ok(true) => {
                for builder in builders.iter_mut() {
                    builder.push(rows);
                }
                count += 1;
                // Each value also takes an offset of four bytes.
                bytes += rows.row.buffer.len() + 4 * builders.len();
            }
            Ok(false) => break,
            Err(fault) => reject_handler.reject_line(count as u64, fault, || rows.row_as_reject())?,
        }
    }
    // The handler counts the good rows too, so that it can number the bad ones.
    reject_handler.pass(count as u64);
    Ok(count)
}

/// Counts the rows of a target's own file. It fails at the first bad one.
pub(crate) fn count_rows(
    format: &dyn GridFormat,
    file: File,
    check_cancelled: CheckCancelled<'_>,
) -> Result<u64> {
    let mut count = 0;
    format.with_records(file, &Reader::plain(check_cancelled), &mut |next_record, _| {
        let mut rows = GridRows::open(format.options(), next_record)?;
        while rows.advance()? {
            count += 1;
        }
        Ok(())
    })?;
    Ok(count)
}
