//! Which input column feeds which target column.

use std::sync::Arc;

use arrow::array::new_null_array;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use rowferry_types::{Result, Rows, Slot, batch_of, convertible, describe, fault, fit_batch, suggest};

/// For each target column, the position of its input column: the one of the same name, else the
/// only one that differs from it in case. Every input column must find a place.
pub(crate) fn link(input: &Schema, targets: &[&str]) -> Result<Vec<Option<usize>>> {
    let inputs: Vec<&str> = input.fields().iter().map(|field| field.name().as_str()).collect();
    let exact = |target: &&str| inputs.iter().position(|name| name == target);
    let mut links: Vec<_> = targets.iter().map(exact).collect();
    for (index, name) in inputs.iter().enumerate().filter(|(_, name)| !targets.contains(name)) {
        let alike = |place: &usize| targets[*place].to_lowercase() == name.to_lowercase();
        match (0..targets.len()).filter(alike).collect::<Vec<_>>().as_slice() {
            [only] if links[*only].is_none() => links[*only] = Some(index),
            _ => {
                let fix = suggest(name, targets);
                return Err(fault!(
                    SchemaMismatch,
                    "the target has no column for `{name}`; add it there, leave it out, or rename it in a map ({fix})"
                ));
            }
        }
    }
    Ok(links)
}

pub(crate) fn unfed(column: &str) -> rowferry_types::Fault {
    fault!(
        SchemaMismatch,
        "the target's column `{column}` needs a value, and the input has no such column; add it with a map's `set`"
    )
}

/// The input converted for the slots, as the columns of `schema`. A slot without a link gets NULL.
pub(crate) fn fit(
    input: Rows,
    schema: SchemaRef,
    slots: Vec<Slot>,
    links: Vec<Option<usize>>,
) -> Result<Rows> {
    let mut fields = Vec::new();
    for (slot, link) in slots.iter().zip(&links) {
        let from = link.map_or(&DataType::Null, |index| input.schema.field(index).data_type());
        if !convertible(from, &slot.data_type) {
            let fix = match (from, &slot.data_type) {
                (DataType::Timestamp(..) | DataType::Date32, DataType::Timestamp(..) | DataType::Date32) => {
                    "no time zone is assumed, so state one in a map with `at time zone` or a cast"
                }
                _ => "convert it in a map",
            };
            return Err(fault!(
                SchemaMismatch,
                "column `{}` is {} in the input and {} in the target; {fix}",
                slot.name,
                describe(from),
                slot.type_name
            ));
        }
        fields.push(Field::new(&slot.name, from.clone(), true));
    }
    let linked = Arc::new(Schema::new(fields));
    Ok(input.map_batches(schema, move |batch, before| {
        let column = |link: &Option<usize>| {
            link.map_or_else(
                || new_null_array(&DataType::Null, batch.num_rows()),
                |index| batch.column(index).clone(),
            )
        };
        fit_batch(&slots, &batch_of(&linked, links.iter().map(column).collect(), batch.num_rows())?, before)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(inputs: &[&str], targets: &[&str]) -> Result<Vec<Option<usize>>> {
        link(
            &Schema::new(
                inputs.iter().map(|name| Field::new(*name, DataType::Utf8, true)).collect::<Vec<_>>(),
            ),
            targets,
        )
    }

    #[test]
    fn case_is_ignored_only_where_that_is_unambiguous() {
        assert_eq!(links(&["Name", "id"], &["id", "extra", "name"]), Ok(vec![Some(1), None, Some(0)]));
        assert_eq!(links(&["KEY", "key"], &["key", "KEY"]), Ok(vec![Some(1), Some(0)]));
        for (inputs, targets) in [
            (&["KEY", "key"][..], &["key"][..]),
            (&["Key"], &["key", "KEY"]),
            (&["KEY", "Key"], &["key"]),
            (&["a"], &["b"]),
        ] {
            assert!(links(inputs, targets).is_err(), "{inputs:?} into {targets:?}");
        }
    }
}
