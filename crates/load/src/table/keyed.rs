//! `update`, `upsert` and `delete`, as set-based statements from the stage.

use rowferry_connectors::TargetColumn;
use rowferry_job::LoadType;
use rowferry_types::{Result, quote, quote_list};

use super::stage::{STAGE, Stage};
use super::{Target, list};
use crate::Receipt;

/// The staged rows whose key the target lacks, as what follows FROM.
fn without_match(target: &Target<'_>, stage: &Stage) -> String {
    format!(
        "{STAGE} AS s LEFT JOIN {} AS t ON {} WHERE {}",
        target.name.quoted(),
        stage.same_key(),
        stage.unmatched()
    )
}

/// `update`, and for `upsert` an insert of the rest.
pub(super) async fn merge(target: &mut Target<'_>, stage: &Stage) -> Result<Receipt> {
    // An unlinked column's default would be computed for updated rows too, and a sequence would lose numbers.
    let is_placed = |column: &TargetColumn| match column.in_primary_key {
        true => stage.key.contains(&column.name),
        false => column.computed || stage.values.contains(&column.name),
    };
    if target.load.load_type == LoadType::Upsert
        && target.columns.iter().all(is_placed)
        && let Some((inserted, updated)) =
            target.database.upsert_by_primary_key(target.name, STAGE, &stage.key, &stage.values).await?
    {
        return Ok(Receipt {
            inserted,
            updated,
            unchanged: stage.rows - inserted - updated,
            ..Receipt::default()
        });
    }

    let (dialect, table, mut receipt) = (target.database.dialect(), target.name.quoted(), Receipt::default());
    let mut changed_keys = 0;
    if !stage.values.is_empty() {
        let changed = format!("{} AND {}", stage.same_key(), dialect.differ(&stage.values));
        // Where the target may have several rows for a key, its rows and the input's are counted apart.
        let primary: Vec<_> = target.columns.iter().filter(|column| column.in_primary_key).collect();
        let is_unique = !primary.is_empty() && primary.iter().all(|column| stage.key.contains(&column.name));
        if !is_unique {
            changed_keys = target
                .count(&format!(
                    "(SELECT DISTINCT {} FROM {STAGE} AS s, {table} AS t WHERE {changed}) AS changed",
                    stage.key_list("s.")
                ))
                .await?;
        }
        let set = list(&stage.values, |column| format!("{0} = s.{0}", quote(column)));
        receipt.updated = target
            .run(&format!("{} AS t SET {set} FROM {STAGE} AS s WHERE {changed}", dialect.update(target.name)))
            .await?;
        if is_unique {
            changed_keys = receipt.updated;
        }
    }
    let new = without_match(target, stage);
    if target.load.load_type == LoadType::Upsert {
        let columns = || stage.key.iter().chain(&stage.values);
        let insert = dialect.insert(target.name, &quote_list("", columns()));
        receipt.inserted =
            target.run(&format!("{insert} SELECT {} FROM {new}", quote_list("s.", columns()))).await?;
    } else {
        receipt.unmatched = target.count(&new).await?;
    }
    receipt.unchanged = stage.rows.saturating_sub(changed_keys + receipt.inserted + receipt.unmatched);
    Ok(receipt)
}

pub(super) async fn delete(target: &mut Target<'_>, stage: &Stage) -> Result<Receipt> {
    let (unmatched, key) = (target.count(&without_match(target, stage)).await?, stage.key_list(""));
    let deleted = target
        .run(&format!("DELETE FROM {} WHERE ({key}) IN (SELECT {key} FROM {STAGE})", target.name.quoted()))
        .await?;
    Ok(Receipt { deleted, unmatched, ..Receipt::default() })
}
