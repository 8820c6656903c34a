//! `insert` and `replace`, straight into the table.

use futures::TryStreamExt;
use rowferry_connectors::TargetColumn;
use rowferry_job::TableName;
use rowferry_types::{Result, Rows, fault};

use super::{Target, columns_of};
use crate::{Receipt, check_count};

pub(super) async fn apply(target: &mut Target<'_, '_>, input: Rows) -> Result<Receipt> {
    let rows = target.fit(&target.links, input)?;
    let inserted = append(target, target.name, columns_of(&target.links), rows).await?;
    Ok(Receipt { inserted, ..Receipt::default() })
}

/// Adds all of the input's rows that are not rejected to `table`, and returns their number.
pub(super) async fn append(
    target: &mut Target<'_, '_>,
    table: &TableName,
    columns: Vec<TargetColumn>,
    rows: Rows,
) -> Result<u64> {
    let inserted = match target.terms.rejects.are_kept() && !target.session.rehearses() {
        true => append_what_fits(target, table, columns, rows).await?,
        false => target.session.append(table, columns, rows).await?,
    };
    check_count(target.terms.good_rows(), inserted).map(|()| inserted)
}

/// DELETE rather than TRUNCATE or DROP: readers go on seeing the old rows, and views and grants stay.
pub(super) async fn empty(
    target: &mut Target<'_, '_>,
    family: &[TableName],
    rows: &str,
    condition: Option<&str>,
) -> Result<u64> {
    if target.session.created.contains(target.name) {
        return Ok(0);
    }
    let dependants = target.session.database.cascades(target.name).await?;
    let dependants: Vec<_> =
        dependants.iter().filter(|table| !family.contains(table)).map(ToString::to_string).collect();
    if !dependants.is_empty() {
        let fix = if target.load.of_changes { "follow them in the same transfer" } else { "use `upsert`" };
        return Err(fault!(
            Refused,
            "emptying the target would also change rows of {}, through a foreign key's ON DELETE or by inheritance; {fix}",
            dependants.join(", ")
        ));
    }
    let table = target.name.quoted();
    for column in target.session.database.self_references(target.name).await? {
        if target.column(&column)?.nullable {
            target
                .session
                .run(&format!(
                    "UPDATE {table} SET {} = NULL WHERE {}",
                    rowferry_types::quote(&column),
                    condition.unwrap_or("TRUE")
                ))
                .await?;
        }
    }
    target.change(&format!("DELETE FROM {rows}"), rows).await
}

/// Sends a batch that the table refuses again in halves, down to the rows at fault.
async fn append_what_fits(
    target: &mut Target<'_, '_>,
    table: &TableName,
    columns: Vec<TargetColumn>,
    mut rows: Rows,
) -> Result<u64> {
    let (sieve, mut before, mut inserted) = (target.terms.rejects.sieve(), 0, 0);
    while let Some(batch) = rows.batches.try_next().await? {
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            let (size, sent) = (part.num_rows(), Rows::of(rows.schema.clone(), vec![part.clone()]));
            target.session.start_part().await?;
            let fault = match target.session.append(table, columns.clone(), sent).await {
                Err(fault) if !sieve.takes(&fault) => return Err(fault),
                outcome => outcome.map(|count| inserted += count).err(),
            };
            target.session.end_part(fault.is_none()).await?;
            match fault {
                Some(_) if size > 1 => {
                    parts.extend([part.slice(size / 2, size - size / 2), part.slice(0, size / 2)]);
                    continue;
                }
                Some(fault) => sieve.reject(before + 1, fault, String::new)?,
                None => {}
            }
            before += size as u64;
        }
    }
    Ok(inserted)
}
