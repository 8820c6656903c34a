//! One sheet of an Excel workbook, cell by cell. A cell gives the value that is stored, not the one shown.

use std::fmt::Write;
use std::fs::File;
use std::io::{BufReader, Read, Seek};

use arrow::datatypes::Schema;
use calamine::{DataRef, ExcelDateTime, Reader as _, SheetType, SheetVisible};
use chrono::NaiveDate;
use rowferry_job::Options;
use rowferry_types::{Fault, Meter, Result, fault, rare, suggest};

use super::grid::{self, Cell, Gridded, Layout, Record, Records};
use super::limits::{LARGEST_RECORD, MOST_COLUMNS, too_large, too_wide};
use super::{Codec, EachFile, Emit, Reader, unreadable};

/// A sheet's cells are read as they come, but the library holds one cell, and every other part, whole.
const LARGEST_SHEET: u64 = 4 << 30;

type Workbook = calamine::Xlsx<BufReader<File>>;

pub(super) struct Xlsx {
    sheet: Option<String>,
    layout: Layout,
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    let cause = rowferry_types::hide_values(&error.to_string());
    fault!(
        BadFile,
        "not a readable xlsx workbook ({cause}); check that it is complete, and save it as .xlsx without a password"
    )
}

impl Xlsx {
    pub(super) fn new(options: &Options) -> Self {
        Self { sheet: options.text("sheet").map(Into::into), layout: Layout::new(options, true) }
    }

    /// The stated sheet, else the only visible one that has values.
    fn choose(&self, workbook: &mut Workbook) -> Result<String> {
        let sheets: Vec<_> = workbook
            .sheets_metadata()
            .iter()
            .filter(|sheet| sheet.typ == SheetType::WorkSheet)
            .cloned()
            .collect();
        let names: Vec<String> = sheets.iter().map(|sheet| sheet.name.clone()).collect();
        if let Some(stated) = &self.sheet {
            let place = super::place_of(stated, names.iter());
            return place.map(|place| names[place].clone()).ok_or_else(|| {
                fault!(NotFound, "the workbook has no sheet `{stated}`; {}", suggest(stated, &names))
            });
        }
        let mut used = Vec::new();
        for sheet in sheets.into_iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
            let mut cells = workbook.worksheet_cells_reader(&sheet.name).map_err(damaged)?;
            while let Some(cell) = cells.next_cell().map_err(damaged)? {
                if *cell.get_value() != DataRef::Empty {
                    used.push(sheet.name);
                    break;
                }
            }
        }
        match &used[..] {
            [only] => Ok(only.clone()),
            [] => Err(fault!(
                BadFile,
                "the workbook is empty, so its columns are unknown; export it with a header"
            )),
            _ => Err(fault!(
                BadFile,
                "the workbook has several sheets; set the option `sheet` to one of `{}`",
                used.join("`, `")
            )),
        }
    }
}

fn check_sizes(mut file: &File) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(part.name_raw()).into_owned();
        if name.contains("worksheets/") {
            if part.size() > LARGEST_SHEET {
                return Err(fault!(
                    LimitExceeded,
                    "a sheet is larger than 4 GiB once it is unpacked; export it as CSV"
                ));
            }
        } else if name.ends_with(".xml")
            && std::io::copy(&mut part.take(LARGEST_RECORD as u64 + 1), &mut std::io::sink())
                .map_err(damaged)?
                > LARGEST_RECORD as u64
        {
            return Err(too_large("the workbook's shared text, once it is unpacked,", "export it as CSV"));
        }
    }
    file.rewind().map_err(unreadable)
}

impl Gridded for Xlsx {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn records(
        &self,
        file: File,
        _: &Meter,
        visit: &mut dyn FnMut(Records<'_>, bool) -> Result<()>,
    ) -> Result<()> {
        check_sizes(&file)?;
        let mut workbook = Workbook::new(BufReader::new(file)).map_err(damaged)?;
        let sheet = self.choose(&mut workbook)?;
        let mut cells = workbook.worksheet_cells_reader(&sheet).map_err(damaged)?;
        let mut next_cell = || loop {
            match cells.next_cell_with_formula_metadata().map_err(damaged)? {
                Some(cell) if cell.value == DataRef::Empty && cell.formula.is_none() => {}
                cell => break Ok::<_, Fault>(cell),
            }
        };
        let (mut waiting, mut row) = (next_cell()?, self.layout.skip_rows.unwrap_or(0));
        let mut next_row = |record: &mut Record| {
            *record = Record { line: row + 1, ..Record::default() };
            while let Some(cell) = waiting.take_if(|cell| u64::from(cell.pos.0) <= row) {
                if u64::from(cell.pos.0) == row {
                    add(record, cell.pos.1 as usize, &cell.value)?;
                } else if u64::from(cell.pos.0) >= self.layout.skip_rows.unwrap_or(0) {
                    return Err(damaged("its rows are out of order"));
                }
                waiting = next_cell()?;
            }
            row += 1;
            Ok(waiting.is_some() || !record.cells.is_empty())
        };
        visit(&mut next_row, false)
    }
}

fn add(record: &mut Record, column: usize, value: &DataRef<'_>) -> Result<()> {
    let start = record.text.len();
    let text = &mut record.text;
    let written = match value {
        DataRef::Int(number) => write!(text, "{number}").ok(),
        DataRef::Float(number) => write!(text, "{number}").ok(),
        DataRef::Bool(flag) => write!(text, "{flag}").ok(),
        DataRef::SharedString(words) => text.write_str(words).ok(),
        DataRef::String(words) | DataRef::DateTimeIso(words) | DataRef::DurationIso(words) => {
            text.write_str(words).ok()
        }
        DataRef::DateTime(moment) => spell(moment).and_then(|moment| text.write_str(&moment).ok()),
        DataRef::Error(_) | DataRef::Empty => None,
    };
    let flaw = match value {
        DataRef::Error(_) => "the cell shows an error, such as #N/A",
        DataRef::Empty => "the cell has a formula that was never calculated",
        _ => "the cell is a date that no calendar has",
    };
    record.flaw = record.flaw.or(written.is_none().then_some((column, flaw)));
    if column >= MOST_COLUMNS {
        return Err(too_wide());
    } else if record.text.len() > LARGEST_RECORD {
        return Err(too_large(format_args!("row {}", record.line), "export it as CSV"));
    }
    record.cells.resize(record.cells.len().max(column + 1), Cell { range: 0..0, quoted: false });
    record.cells[column] =
        Cell { range: start..record.text.len(), quoted: matches!(value, DataRef::Float(_)) };
    Ok(())
}

/// Excel keeps milliseconds, as a fraction of days.
fn spell(moment: &ExcelDateTime) -> Option<String> {
    let days = moment.as_f64();
    if moment.is_duration() || (0.0..1.0).contains(&days) {
        let millis: i64 = format!("{:.0}", days * 86_400_000.0).parse().ok()?;
        return Some(rare::clock(millis.checked_mul(1000)?));
    } else if !(1.0..2_958_466.0).contains(&days) {
        return None;
    }
    let (year, month, day, hour, minute, second, millis) = moment.to_ymd_hms_milli();
    let date = NaiveDate::from_ymd_opt(year.into(), month.into(), day.into())?;
    let time =
        ((i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second)) * 1000 + i64::from(millis);
    Some(match time {
        0 => date.to_string(),
        _ => (date.and_time(chrono::NaiveTime::MIN) + chrono::Duration::milliseconds(time)).to_string(),
    })
}

impl Codec for Xlsx {
    fn schema(&self, files: EachFile<'_>, reader: &Reader<'_>) -> Result<Schema> {
        grid::survey(self, files, reader)
    }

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
