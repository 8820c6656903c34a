//! Finds the header among a file's first records, which are called the sample, and takes the columns' names from it.
//!
//! A report may have a title above its header. A wrong guess would drop rows, so a record other than the first is
//! taken only on strong evidence. "Typed" here means that a text looks like a number, a date or a boolean.

use std::collections::{HashMap, HashSet};

use rowferry_data::{Inference, Notation};

use super::record::{Record, ValueOrigin};

/// The most records in a sample.
pub(crate) const SAMPLE_RECORDS: usize = 100;

/// Whether a text looks like a number, a date or a boolean.
pub(crate) fn looks_typed(text: &str) -> bool {
    let mut inference = Inference::new(&Notation::default());
    inference.see(text);
    inference.finding().is_typed()
}

/// Whether a text is one of those that people and programs write for a missing value.
pub(super) fn is_placeholder(text: &str) -> bool {
    ["", "-", "–", "n/a", "na", "nan", "null", "\\N"].iter().any(|other| other.eq_ignore_ascii_case(text))
}

/// A rule for whether a possible header has a name for the column with this index.
type HasName = fn(&Record, usize) -> bool;

fn has_own_name(header: &Record, index: usize) -> bool {
    !header.text(index).is_empty()
}

/// This also accepts a name that is merged over several columns, unless it is the record's only text, as a title is.
fn has_own_or_merged_name(header: &Record, index: usize) -> bool {
    has_own_name(header, index) || (header.origin(index) == ValueOrigin::Left && header.filled_cells() > 1)
}

/// Whether `header` names each column in which most of `rows` have a value. The first column needs no name.
fn names_all_used_columns(header: &Record, rows: &[&Record], has_name: HasName) -> bool {
    let is_used =
        |index: usize| 2 * rows.iter().filter(|row| !row.text(index).is_empty()).count() > rows.len();
    let widest = rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let much_wider_rows = rows.iter().filter(|row| row.cells.len() > header.cells.len() + 1).count();
    2 * much_wider_rows <= rows.len() && (1..widest).all(|index| has_name(header, index) || !is_used(index))
}

/// Whether each of a record's texts is merged over several columns, as titles and the names of groups are.
fn is_banner(record: &Record) -> bool {
    (0..record.cells.len())
        .all(|index| record.text(index).is_empty() || record.origin(index + 1) == ValueOrigin::Left)
}

/// Returns the index of the header. That is the first record with a text, unless it cannot be the header and a later
/// one plainly is.
pub(crate) fn find_header(sample: &[Record]) -> usize {
    let Some(first) = sample.iter().position(|record| !record.is_blank()) else { return 0 };
    find_header_below_title(sample, first, has_own_name)
        .or_else(|| find_header_below_title(sample, first, has_own_or_merged_name))
        .unwrap_or(first)
}

/// Returns the index of a header further down, if the record at `first` is plainly a title.
fn find_header_below_title(sample: &[Record], first: usize, has_name: HasName) -> Option<usize> {
    let rows_below =
        |index: usize| sample[index + 1..].iter().filter(|row| !row.is_blank()).collect::<Vec<_>>();
    let count_names =
        |record: &Record| (0..record.cells.len()).filter(|index| has_name(record, *index)).count();

    // The only candidate is the first record that is wide enough to be the header.
    let most_filled = sample.iter().map(Record::filled_cells).max().unwrap_or(0);
    let all_rows = rows_below(first);
    let index = sample.iter().position(|record| {
        count_names(record) + 1 >= most_filled
            && record.filled_cells() > 1
            && names_all_used_columns(record, &all_rows, has_name)
    })?;
    if index <= first {
        return None;
    }
    let header = &sample[index];
    let rows = rows_below(index);

    // The candidate must be twice as wide as all above it, and the first record must be unfit for a header.
    let is_twice_as_wide =
        sample[..index].iter().all(|above| 2 * above.filled_cells() <= count_names(header));
    let first_could_be_header =
        sample[first].filled_cells() >= 2 && names_all_used_columns(&sample[first], &all_rows, has_name);
    if !is_twice_as_wide || first_could_be_header || header.texts().any(looks_typed) || rows.is_empty() {
        return None;
    }
    // It must also stand out: below a blank row or a banner, or as a name above typed values.
    let is_set_apart = sample[index - 1].is_blank() || is_banner(&sample[index - 1]);
    let names_typed_column = |column: usize| {
        let mut values = rows.iter().map(|row| row.text(column)).filter(|text| !text.is_empty()).peekable();
        !header.text(column).is_empty() && values.peek().is_some() && values.all(looks_typed)
    };
    (is_set_apart || (0..header.cells.len()).any(names_typed_column)).then_some(index)
}

/// Returns a later record that could be the header instead of the one at `header_index`.
///
/// A report may begin with a block of labels and values, such as `Period,January`, which looks like a table too. The
/// real header then follows a blank row, and has other names above a typed column.
pub(super) fn find_rival_header(sample: &[Record], header_index: usize) -> Option<&Record> {
    const LONGEST_BLOCK: usize = 20;
    let header = &sample[header_index];
    let block_length = sample[header_index..].iter().take(LONGEST_BLOCK).position(Record::is_blank)?;
    let mut below = sample[header_index + block_length..].iter().filter(|record| !record.is_blank());
    let rival = below.next()?;
    let rows: Vec<&Record> = below.collect();
    let names_typed_column = |column: usize| {
        !is_placeholder(rival.text(column)) && rows.iter().all(|row| looks_typed(row.text(column)))
    };
    let is_rival = rival.filled_cells() >= header.filled_cells().max(2)
        && !rival.texts().any(looks_typed)
        && !rival.texts().eq(header.texts())
        && !rows.is_empty()
        && (0..rival.cells.len()).any(names_typed_column);
    is_rival.then_some(rival)
}

/// Returns a name for each cell of the header, which is empty if the cell is. A name that is repeated, or merged over
/// further columns, gets a number that no other name has: `amount`, `amount_2`.
pub(super) fn column_names(header: &Record) -> Vec<String> {
    let mut taken: HashSet<String> = header.texts().map(Into::into).collect();
    let mut last_numbers = HashMap::new();
    let mut names = Vec::new();
    // A single merged text is a title, which names no further columns.
    let is_title = header.filled_cells() < 2;
    let mut name = "";
    for index in 0..header.cells.len() {
        if is_title || header.origin(index) != ValueOrigin::Left {
            name = header.text(index);
        }
        let number = last_numbers.entry(name).or_insert(0);
        *number += 1;
        if *number == 1 || name.is_empty() {
            names.push(name.to_owned());
            continue;
        }
        while !taken.insert(format!("{name}_{number}")) {
            *number += 1;
        }
        names.push(format!("{name}_{number}"));
    }
    names
}

/// Whether one of the header's names is like the text below it: it recurs in its column, it is a URL or an email
/// address above others, or it is a code like all the others.
pub(super) fn has_value_as_name<'a>(header: &Record, rows: impl Iterator<Item = &'a Record>) -> bool {
    let is_address =
        |text: &str| text.contains("://") || text.split_once('@').is_some_and(|(_, host)| host.contains('.'));
    // Where files were joined, the whole header recurs.
    let rows: Vec<&Record> = rows.filter(|row| !row.texts().eq(header.texts())).collect();
    header.texts().enumerate().any(|(index, name)| {
        let mut values = rows.iter().map(|row| row.text(index));
        if is_address(name) {
            return values.any(is_address);
        }
        let filled: Vec<&str> = values.clone().filter(|value| !value.is_empty()).collect();
        if filled.len() > 1 && filled.iter().all(|value| are_like_codes(name, value)) {
            return true;
        }
        // Once is not enough: a list of fields may well have one that is called `name`.
        !is_placeholder(name) && values.filter(|value| *value == name).count() > 1
    })
}

/// Whether two texts are codes of one pattern, as `AB-123` and `XY-456` or two UUIDs are. Both have a digit, the same
/// length, and the same punctuation in the same places.
fn are_like_codes(one: &str, other: &str) -> bool {
    let pattern = |text: &str| text.replace(char::is_alphanumeric, "x");
    let has_digit = |text: &str| text.contains(|c: char| c.is_ascii_digit());
    has_digit(one) && has_digit(other) && pattern(one) == pattern(other)
}

/// Whether the supposed header is really the first row of a file without a header. That is so if, above typed columns,
/// it has only more values of their types. `columns` have seen all rows, of which `first_row` is the first.
///
/// If no column is typed, the result of [`has_value_as_name`] decides.
pub(super) fn looks_like_data(
    header: &Record,
    first_row: &Record,
    columns: &[Inference],
    has_value_as_name: bool,
) -> bool {
    // These are the columns whose name could be one of their values.
    let mut fitting = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let name = header.text(index);
        let values = column.finding();
        let is_text_column = values.has_values() && !values.is_typed();
        if is_placeholder(name) || is_text_column {
            continue;
        }
        let mut with_name = column.clone();
        with_name.see(name);
        if with_name.finding().is_typed() {
            fitting.push(index);
        } else if values.has_values() {
            return false;
        }
    }
    if fitting.is_empty() {
        return has_value_as_name;
    }
    // Several years, above numbers that are not years, are names.
    let has_years =
        |record: &Record| fitting.iter().all(|index| matches!(record.text(*index).parse(), Ok(1800..=2200)));
    let is_header_of_years = fitting.len() > 1 && has_years(header) && !has_years(first_row);
    !is_header_of_years
}
