//! The second pass over a file: its rows as text.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayBuilder, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_types::{BATCH_BYTES, BATCH_ROWS, Meter, Result, batch_of};

use super::{Grid, Gridded};
use crate::files::{Emit, Reader, other_columns};

pub(in crate::files) fn read(
    format: &dyn Gridded,
    file: File,
    schema: &Schema,
    columns: &[usize],
    reader: &Reader<'_>,
    emit: Emit<'_>,
) -> Result<()> {
    let output = Arc::new(Schema::new(vec![Field::new("", DataType::Utf8, true); columns.len()]));
    format.records(file, &reader.meter, &mut |records, _| {
        let mut grid = Grid::open(format.layout(), records)?;
        let places = grid.places(columns.iter().map(|index| schema.field(*index).name())).ok_or_else(other_columns)?;
        let mut builders: Vec<_> = places.iter().map(|_| StringBuilder::new()).collect();
        loop {
            let (mut rows, mut bytes) = (0, 0);
            while rows < BATCH_ROWS && bytes < BATCH_BYTES {
                match grid.advance() {
                    Ok(true) => {
                        builders.iter_mut().zip(&places).for_each(|(cells, place)| cells.append_option(grid.value(*place)));
                        (rows, bytes) = (rows + 1, bytes + grid.row.text.len() + 4 * places.len());
                    }
                    Ok(false) => break,
                    Err(fault) => reader.sieve.reject_after(rows as u64, fault, || grid.rejected())?,
                }
            }
            reader.sieve.pass(rows as u64);
            if rows == 0 {
                break;
            }
            emit(batch_of(&output, builders.iter_mut().map(ArrayBuilder::finish).collect(), rows)?)?;
        }
        if grid.empty_rows > 0 {
            reader.meter.update(|counts| counts.skipped += grid.empty_rows);
            reader.meter.note("rows with only empty fields count as skipped; set the option `empty_rows` to keep to read them as NULLs".into());
        }
        Ok(())
    })
}

pub(in crate::files) fn count_rows(format: &dyn Gridded, file: File) -> Result<u64> {
    let mut rows = 0;
    format.records(file, &Meter::default(), &mut |records, _| {
        let mut grid = Grid::open(format.layout(), records)?;
        while grid.advance()? {
            rows += 1;
        }
        Ok(())
    })?;
    Ok(rows)
}
