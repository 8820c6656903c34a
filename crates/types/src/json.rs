//! Values as JSON: nested ones for a target that has no nesting, and whole rows.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Fields};

use crate::convert::Misfit;
use crate::{to_plain, to_text};

/// Each value as a JSON text. Numbers keep all their digits. NaN, infinities, dates, times and binary
/// data are strings, in their one spelling.
pub fn to_json(array: &ArrayRef) -> Result<StringArray, Misfit> {
    let is_valid = |row| !array.logical_nulls().is_some_and(|nulls| nulls.is_null(row));
    let nulls = array.logical_nulls();
    let each = |spell: &dyn Fn(usize) -> String| {
        let valid = |row: &usize| !nulls.as_ref().is_some_and(|nulls| nulls.is_null(*row));
        (0..array.len()).map(|row| Some(row).filter(valid).map(spell)).collect::<StringArray>()
    };
    // A misfit inside a value has a row of its own array, which only a search turns into one of this.
    let inner = |part: &ArrayRef| {
        to_json(part).map_err(|misfit| {
            let fails = |row: &usize| is_valid(*row) && to_json(&array.slice(*row, 1)).is_err();
            let row = if array.len() == 1 { 0 } else { (0..array.len()).find(fails).unwrap_or(0) };
            Misfit { row, ..misfit }
        })
    };
    Ok(match array.data_type() {
        DataType::Struct(fields) => {
            let members = array.as_struct().columns().iter().map(inner).collect::<Result<Vec<_>, _>>()?;
            each(&|row| object(fields, &members, row))
        }
        DataType::List(_) => {
            let (lists, offsets) = (array.as_list::<i32>(), array.as_list::<i32>().value_offsets());
            let (start, spans) = spans(offsets);
            let items = inner(&lists.values().slice(start, spans.last().map_or(0, |span| span.end)))?;
            each(&|row| format!("[{}]", joined(spans[row].clone().map(|item| cell(&items, item).into()))))
        }
        DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => {
            let list =
                arrow::compute::cast_with_options(array, &DataType::List(item.clone()), &Default::default());
            to_json(&list.map_err(|_| Misfit::new(0, "the lists are too long"))?)?
        }
        DataType::Map(..) => {
            let (maps, (start, spans)) = (array.as_map(), spans(array.as_map().value_offsets()));
            let length = spans.last().map_or(0, |span| span.end);
            let keys = inner(&maps.keys().slice(start, length))?;
            let values = inner(&maps.values().slice(start, length))?;
            let entry = |entry| match cell(&keys, entry) {
                key if key.starts_with('"') => format!("{key}:{}", cell(&values, entry)),
                key => format!("{}:{}", string(key), cell(&values, entry)),
            };
            each(&|row| format!("{{{}}}", joined(spans[row].clone().map(entry))))
        }
        DataType::Union(..) => {
            let branch = |row| {
                let text =
                    to_json(&array.as_union().value(row)).map_err(|misfit| Misfit { row, ..misfit })?;
                Ok(text.iter().next().flatten().map(str::to_owned))
            };
            (0..array.len()).map(branch).collect::<Result<Vec<_>, Misfit>>()?.into_iter().collect()
        }
        _ => {
            let plain = to_plain(array)?;
            let (text, kind) = (to_text(&plain)?, plain.data_type());
            let is_bare = |text: &str| {
                *kind == DataType::Boolean
                    || kind.is_numeric() && text.ends_with(|c: char| c.is_ascii_digit())
            };
            each(&|row| {
                if is_bare(text.value(row)) { text.value(row).into() } else { string(text.value(row)) }
            })
        }
    })
}

/// One row of columns that are JSON already, as an object.
pub fn object(fields: &Fields, members: &[StringArray], row: usize) -> String {
    let member = |(field, values): (&arrow::datatypes::FieldRef, _)| {
        format!("{}:{}", string(field.name()), cell(values, row))
    };
    format!("{{{}}}", joined(fields.iter().zip(members).map(member)))
}

/// Where the items start, and each row's items counted from there.
fn spans(offsets: &[i32]) -> (usize, Vec<std::ops::Range<usize>>) {
    let at = |offset: i32| offset.unsigned_abs() as usize;
    let start = offsets.first().copied().map_or(0, at);
    (start, offsets.windows(2).map(|pair| at(pair[0]) - start..at(pair[1]) - start).collect())
}

fn cell(values: &StringArray, row: usize) -> &str {
    if values.is_null(row) { "null" } else { values.value(row) }
}

fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(",")
}
