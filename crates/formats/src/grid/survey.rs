//! The first pass over a transfer's files of delimited text or worksheets. It names their columns, and settles on one
//! type and *notation* (decimal mark and date format) for each. A *finding* is what a column's values have shown about
//! these. A column stays text wherever its values could be read in two ways.

use arrow::datatypes::Schema;
use rowferry_core::terms::{SKIP_ROWS, TYPES, in_job_or_copy, set_option, set_option_to};
use rowferry_core::{Meter, Result, fault};
use rowferry_data::{InferredType, Notation, SqlType, TextReason};

use super::format::GridFormat;
use super::rows::{GridRows, UNNAMED_FIRST_COLUMN, is_numeric};
use super::scan::infer_columns;
use crate::errors::different_columns;
use crate::{EachFile, Reader};

/// A column with what its values show about it.
struct SurveyedColumn {
    name: String,
    /// The column's index in the first file that had it.
    index_in_file: usize,
    /// The column's entry in `types`.
    stated_type: Option<SqlType>,
    finding: InferredType,
}

impl SurveyedColumn {
    fn has_decimal_commas(&self) -> bool {
        self.finding.decimal_mark() == Some(',')
    }
}

/// Returns the columns that the files share. It reads every file to its end, so that a value on the last line counts
/// as much as one on the first.
pub(crate) fn survey(format: &dyn GridFormat, files: EachFile<'_>, reader: &Reader<'_>) -> Result<Schema> {
    let options = format.options();
    let mut columns = Vec::new();
    files(&mut |file| {
        format.with_records(file, reader, &mut |next_record, has_semicolons| {
            let mut rows = GridRows::open(options, next_record)?;
            let file_columns = survey_file(&mut rows, has_semicolons, reader)?;
            if columns.is_empty() {
                columns = file_columns;
                return Ok(());
            }
            merge_findings(&mut columns, &file_columns, &rows)
        })
    })?;
    let mut fields = Vec::new();
    for column in &columns {
        if let Some(note) = note_on_inference(column, &options.notation) {
            reader.meter.note(note);
        }
        fields.push(column.finding.field(&column.name, &options.notation));
    }
    Ok(Schema::new(fields))
}

/// Reads the rest of one file, and returns its named columns with their findings.
fn survey_file(
    rows: &mut GridRows<'_>,
    has_semicolons: bool,
    reader: &Reader<'_>,
) -> Result<Vec<SurveyedColumn>> {
    if rows.has_title {
        let header = rows.options.describe_line(rows.header.line);
        reader.meter.note(format!("took {header} as the header, and passed over what is above it"));
    }
    let stated_types = rows.stated_types(&reader.types);
    let findings = infer_columns(rows, &stated_types, reader)?;
    let mut columns = name_columns(rows, findings, &stated_types, &reader.meter)?;
    if rows.options.notation.decimal.is_none() {
        refuse_ambiguous_points(&columns, has_semicolons)?;
        keep_ambiguous_commas_as_text(&mut columns, has_semicolons);
    }
    Ok(columns)
}

/// Adds what a later file shows to `columns`. That file, which `rows` has read, must have the same names in any order.
fn merge_findings(
    columns: &mut [SurveyedColumn],
    file_columns: &[SurveyedColumn],
    rows: &GridRows<'_>,
) -> Result<()> {
    if file_columns.len() != columns.len() {
        return Err(different_columns());
    }
    for column in columns {
        let index = rows.index_of(&column.name);
        let in_file = file_columns
            .iter()
            .find(|other| Some(other.index_in_file) == index)
            .ok_or_else(different_columns)?;
        column.finding = std::mem::take(&mut column.finding).and(in_file.finding.clone());
    }
    Ok(())
}

/// Returns a note for the user if a column's notation was guessed, or if a doubt has kept the column as text. `stated`
/// is the notation that the job gives.
fn note_on_inference(column: &SurveyedColumn, stated: &Notation) -> Option<String> {
    let name = &column.name;
    if column.stated_type.is_some() {
        return None;
    }
    if column.has_decimal_commas() && stated.decimal.is_none() {
        return Some(format!(
            "took the commas in column `{name}` as decimal ones; if they are not, make it text with {TYPES}"
        ));
    }
    if stated.date.is_none()
        && let Some(format) = column.finding.notation.as_ref().and_then(|notation| notation.date.as_ref())
    {
        return Some(format!("took the dates in column `{name}` as {format}"));
    }
    let reason = match column.finding.doubt? {
        TextReason::Code => return None,
        TextReason::NotPlain => {
            format!("its numbers are not plain ones; make it numeric with {TYPES} to read them")
        }
        TextReason::Percent => {
            format!(
                "its numbers end in %; remove that sign in {}, and cast the rest to numeric",
                in_job_or_copy("a map", "a job file's map")
            )
        }
        TextReason::List => format!(
            "nothing in the file shows that its commas are decimal ones; {} if they are",
            set_option_to("decimal", "\",\"")
        ),
        TextReason::DecimalMark => {
            format!(
                "its marks could be decimal ones or stand between thousands; {} to read it",
                set_option("decimal")
            )
        }
        TextReason::DateOrder => {
            format!("day and month could be in either order; {} to read it", set_option("date_format"))
        }
    };
    Some(format!("column `{name}` stays text, since {reason}"))
}

/// Pairs each finding with its column's name. A column with neither a name of its own nor a value is dropped, since a
/// stray delimiter or a merged cell has left it. Of the others, only the first may lack a name.
fn name_columns(
    rows: &GridRows<'_>,
    findings: Vec<InferredType>,
    stated_types: &[Option<SqlType>],
    meter: &Meter,
) -> Result<Vec<SurveyedColumn>> {
    let mut columns = Vec::new();
    for (index, (name, finding)) in rows.names.iter().zip(findings).enumerate() {
        let name_in_header = if rows.options.has_header { rows.header.text(index) } else { name };
        if name_in_header.is_empty() && !finding.has_values() {
            continue;
        }
        if name.is_empty() && index > 0 {
            return Err(rows
                .options
                .fault_at(rows.header.line, format_args!("column {} has no name", index + 1))
                .with_hint(format!("name it, or pass over a title with {SKIP_ROWS}")));
        }
        if name != name_in_header {
            meter.note(format!("named column {} `{name}`, since an earlier one has its name", index + 1));
        }
        let name = if name.is_empty() { UNNAMED_FIRST_COLUMN } else { name };
        columns.push(SurveyedColumn {
            name: name.into(),
            index_in_file: index,
            stated_type: stated_types[index],
            finding,
        });
    }
    Ok(columns)
}

/// Refuses a column of numbers like `1.234` in a file with semicolons or decimal commas, where it may mean 1234.
/// In any other file it is a plain number.
fn refuse_ambiguous_points(columns: &[SurveyedColumn], has_semicolons: bool) -> Result<()> {
    if !has_semicolons && !columns.iter().any(SurveyedColumn::has_decimal_commas) {
        return Ok(());
    }
    for column in columns {
        if column.finding.may_be_thousands && column.stated_type != Some(SqlType::Text) {
            return Err(fault!(
                BadFile,
                "column `{}` has three digits after each point, which in this file could stand between thousands",
                column.name
            )
            .with_hint(format!("{} or \".\"", set_option_to("decimal", "\",\""))));
        }
    }
    Ok(())
}

/// Makes a column of values like `2,4` text, since each may be a list of two numbers. It stays a number if `types` or
/// its own values say so. It also does if semicolons or another column point to decimal commas, and no column
/// contradicts that.
fn keep_ambiguous_commas_as_text(columns: &mut [SurveyedColumn], has_semicolons: bool) {
    let is_proven = |mark| columns.iter().any(|column| column.finding.proven_decimal_mark == Some(mark));
    if (has_semicolons || is_proven(',')) && !is_proven('.') {
        return;
    }
    for column in columns {
        if column.has_decimal_commas()
            && column.finding.proven_decimal_mark.is_none()
            && !is_numeric(column.stated_type)
        {
            column.finding = InferredType::text(Some(TextReason::List));
        }
    }
}
