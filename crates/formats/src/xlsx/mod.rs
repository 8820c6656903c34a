//! The codec that reads one sheet of an Excel workbook. It gives the sheet's rows as records, and [`crate::grid`] makes
//! a table of them. A cell gives the value that is stored, not the one that is shown.
//!
//! The libraries for workbooks pass every number through a float, hold a cell of any size in memory, and do not say
//! whether formulas were calculated. So this module reads the few XML files that it needs with a zip and an XML
//! library.

mod cells;
mod errors;
mod numbers;
mod package;
mod rows;
mod workbook;
mod xml;

use std::fs::File;

use arrow::datatypes::Schema;
use rowferry_core::terms::{in_job_or_copy, set_option};
use rowferry_core::{Meter, Result, fault, suggest};
use rowferry_job::Options;

use self::cells::{CellReader, CellValue};
use self::package::Package;
use self::rows::SheetRows;
use self::workbook::{Sheet, Workbook};
use crate::grid::{self, GridFormat, GridOptions, Record, VisitRecords};
use crate::names::index_of_name;
use crate::{Codec, EachFile, Emit, Reader};

/// A column of more texts than this is more likely a list than a remark on the data.
const MOST_REMARKS: usize = 20;

pub(crate) struct Xlsx {
    /// The sheet that the job names.
    sheet: Option<String>,
    options: GridOptions,
}

impl Xlsx {
    pub(crate) fn new(options: &Options) -> Self {
        Self { sheet: options.text("sheet").map(Into::into), options: GridOptions::for_sheet(options) }
    }
}

impl GridFormat for Xlsx {
    /// Returns the options that all formats of rows and cells have in common.
    fn options(&self) -> &GridOptions {
        &self.options
    }

    /// Finds the sheet, skips its first `skip_rows` rows, and hands `visit` a reader of the rest.
    fn with_records(&self, file: File, reader: &Reader<'_>, visit: VisitRecords<'_>) -> Result<()> {
        let mut package = Package::open(file, reader.alive)?;
        let workbook = Workbook::read(&mut package)?;
        let sheet = match &self.sheet {
            Some(name) => find_sheet(&workbook, name)?,
            None => choose_sheet(&mut package, &workbook, &reader.meter)?,
        };
        let mut rows = SheetRows::open(&mut package, &workbook, &sheet.path)?;
        for _ in 0..self.options.skip_rows.unwrap_or(0) {
            if !rows.advance(&mut Record::default())? {
                break;
            }
        }
        // `false`: a sheet has no semicolons between its fields, which in CSV would suggest decimal commas.
        visit(&mut |record| rows.advance(record), false)
    }
}

impl Codec for Xlsx {
    /// Finds the columns that all the files share.
    fn schema(&self, files: EachFile<'_>, reader: &Reader<'_>) -> Result<Schema> {
        grid::survey(self, files, reader)
    }

    /// Reads the requested columns of one file's rows.
    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        reader: &Reader<'_>,
        emit: Emit<'_>,
    ) -> Result<()> {
        grid::read(self, file, schema, columns, reader, emit)
    }
}

fn find_sheet<'w>(workbook: &'w Workbook, name: &str) -> Result<&'w Sheet> {
    let names = workbook.sheets.iter().map(|sheet| &sheet.name);
    match index_of_name(name, names.clone()) {
        Some(index) => Ok(&workbook.sheets[index]),
        None => Err(fault!(NotFound, "the workbook has no sheet `{name}`").with_hint(suggest(name, names))),
    }
}

/// Chooses the sheet for a job that names none. That is the only visible sheet with values, or the first if the others
/// hold only a few lines of text. Anything else is an error.
fn choose_sheet<'w>(package: &mut Package<'_>, workbook: &'w Workbook, meter: &Meter) -> Result<&'w Sheet> {
    let mut used = Vec::new();
    for sheet in workbook.sheets.iter().filter(|sheet| sheet.is_visible) {
        let contents = classify_sheet(CellReader::new(package.open_sheet(&sheet.path)?, workbook))?;
        if contents != SheetContents::Nothing {
            used.push((sheet, contents));
        }
    }
    match &used[..] {
        [] => Err(fault!(BadFile, "the workbook is empty, so its columns are unknown")
            .with_hint("export it with a header")),
        [(only, _)] => Ok(only),
        [(first, SheetContents::Data), others @ ..]
            if others.iter().all(|(_, contents)| *contents == SheetContents::Remarks) =>
        {
            meter.note(format!(
                "took the sheet `{}`, since the others have only a few lines of text; \
                 {} to read another",
                first.name,
                set_option("sheet")
            ));
            Ok(first)
        }
        _ => {
            let names: Vec<_> = used.iter().map(|(sheet, _)| sheet.name.as_str()).collect();
            Err(fault!(BadFile, "the workbook has several sheets").with_hint(format!(
                "{} one of `{}`",
                in_job_or_copy("set the option `sheet` to", "set --option sheet=NAME with"),
                names.join("`, `")
            )))
        }
    }
}

#[derive(PartialEq, Eq)]
enum SheetContents {
    Nothing,
    /// A few texts in one column, as on a sheet named "Read me".
    Remarks,
    Data,
}

/// Tells from its first cells what a sheet holds.
fn classify_sheet(mut cells: CellReader<'_>) -> Result<SheetContents> {
    let mut first_column = None;
    for _ in 0..=MOST_REMARKS {
        let Some((address, value)) = cells.advance()? else {
            return Ok(if first_column.is_none() { SheetContents::Nothing } else { SheetContents::Remarks });
        };
        let is_in_first_column = *first_column.get_or_insert(address.column) == address.column;
        if !is_in_first_column || !matches!(value, CellValue::Text(_)) {
            break;
        }
    }
    Ok(SheetContents::Data)
}
