//! Which of a file's first records is its header.

use rowferry_types::{Inference, Notation};

use super::Record;

pub(super) fn looks_typed(word: &str) -> bool {
    let mut inference = Inference::new(&Notation::default());
    inference.see(word);
    inference.finding().is_typed()
}

fn filled(record: &Record) -> usize {
    record.words().filter(|word| !word.is_empty()).count()
}

/// Whether `header` names each column, but for the first, in which most of `rows` have a value.
fn covers(header: &Record, rows: &[&Record]) -> bool {
    let is_used =
        |index: usize| 2 * rows.iter().filter(|row| !row.word(index).is_empty()).count() > rows.len();
    let widest = rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let is_narrower =
        2 * rows.iter().filter(|row| row.cells.len() > header.cells.len() + 1).count() > rows.len();
    !is_narrower && (1..widest).all(|index| !header.word(index).is_empty() || !is_used(index))
}

/// The first record, unless that cannot be the header and a later one plainly is: it is twice as wide as all above it,
/// has only names, and stands below a blank row or above a column of numbers or dates.
pub(in crate::files) fn find_header(sample: &[Record]) -> usize {
    let below = |index: usize| sample[index + 1..].iter().filter(|row| !row.is_blank()).collect::<Vec<_>>();
    let Some(first) = sample.iter().position(|record| !record.is_blank()) else { return 0 };
    let most = sample.iter().map(filled).max().unwrap_or(0);
    let Some(index) = sample
        .iter()
        .position(|record| filled(record) + 1 >= most && covers(record, &below(first)) && filled(record) > 1)
        .filter(|index| *index > first)
    else {
        return first;
    };
    let (header, rows) = (&sample[index], below(index));
    let is_typed = |column: usize| {
        let mut values = rows.iter().map(|row| row.word(column)).filter(|word| !word.is_empty()).peekable();
        !header.word(column).is_empty() && values.peek().is_some() && values.all(looks_typed)
    };
    let is_plain = sample[..index].iter().all(|above| 2 * filled(above) <= filled(header))
        && (filled(&sample[first]) < 2 || !covers(&sample[first], &below(first)))
        && !header.words().any(looks_typed)
        && !rows.is_empty()
        && (sample[index - 1].is_blank() || (0..header.cells.len()).any(is_typed));
    if is_plain { index } else { first }
}
