//! `update`, `upsert` and `delete`, as set-based statements from the stage, and the search for the
//! staged rows that a target refuses.

use rowferry_connectors::TargetColumn;
use rowferry_job::LoadType;
use rowferry_types::{Result, Rows, Sieve, quote, quote_list};

use super::scd::Dimension;
use super::stage::{self, ROW, STAGE, Stage};
use super::{Target, replay};
use crate::Receipt;

/// Some of the staged rows.
pub(super) struct Part {
    /// What follows FROM, before an alias.
    pub from: String,
    pub rows: u64,
}

pub(super) async fn apply(target: &mut Target<'_, '_>, input: Rows) -> Result<Receipt> {
    let sieve = target.terms.rejects.sieve();
    let key = stage::key(target, &input)?;
    let mut stage = Stage::fill(target, key, input).await?;
    stage.keep_one_row_per_key(target).await?;
    let dimension =
        (target.load.load_type == LoadType::Scd).then(|| Dimension::new(target, &stage)).transpose()?;
    let all = Part { from: STAGE.into(), rows: stage.rows };
    let mut receipt = sift(target, &stage, dimension.as_ref(), &sieve, all).await?;
    receipt.skipped = stage.skipped;
    if let Some(dimension) = dimension.filter(|_| target.load.scd.close_missing) {
        receipt.deleted = dimension.close_missing(target).await?;
    }
    Ok(receipt)
}

impl Part {
    pub(super) async fn having(&self, target: &mut Target<'_, '_>, condition: &str) -> Result<Self> {
        let from = format!("(SELECT * FROM {} AS part WHERE {condition})", self.from);
        Ok(Self { rows: target.session.count(&format!("{from} AS s")).await?, from })
    }
}

/// Applies the rows of `all`, which has one for each key, except those that the target refuses and `sieve` takes.
pub(super) async fn sift(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    dimension: Option<&Dimension<'_>>,
    sieve: &Sieve,
    all: Part,
) -> Result<Receipt> {
    let apply = async |target: &mut Target<'_, '_>, part: &Part| match target.load.of_changes {
        true => replay::apply_part(target, stage, dimension, part).await,
        false => apply_part(target, stage, dimension, part).await,
    };
    if !target.terms.rejects.are_kept() || target.session.rehearses() {
        return apply(target, &all).await;
    }
    // The empty range comes first. It makes the temporary tables, which no undoing may then remove.
    let (mut ranges, mut receipt) = (vec![(1, target.terms.rows()), (1, 0)], Receipt::default());
    while let Some((first, last)) = ranges.pop() {
        let part = all.having(target, &format!("{ROW} BETWEEN {first} AND {last}")).await?;
        target.session.start_part().await?;
        let fault = match apply(target, &part).await {
            Err(fault) if !sieve.takes(&fault) || part.rows == 0 => return Err(fault),
            outcome => outcome.map(|done| receipt += done).err(),
        };
        target.session.end_part(fault.is_none()).await?;
        match fault {
            Some(_) if first < last => {
                ranges.extend([(first.midpoint(last) + 1, last), (first, first.midpoint(last))])
            }
            Some(fault) => sieve.reject(first, fault, String::new)?,
            None => {}
        }
    }
    Ok(receipt)
}

pub(super) async fn apply_part(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    dimension: Option<&Dimension<'_>>,
    part: &Part,
) -> Result<Receipt> {
    match (dimension, target.load.load_type) {
        (Some(dimension), _) => dimension.apply(target, part).await,
        (None, LoadType::Delete) => delete(target, stage, part).await,
        (None, _) if let Some(upsert) = &stage.upsert => {
            let [inserted, updated] = target.session.numbers(&upsert.join(&part.from)).await?;
            Ok(Receipt { inserted, updated, unchanged: part.rows - inserted - updated, ..Receipt::default() })
        }
        (None, _) => merge(target, stage, part).await,
    }
}

/// The rows of `part` whose key the target lacks, as what follows FROM.
fn without_match(target: &Target<'_, '_>, stage: &Stage, part: &Part) -> String {
    format!(
        "{} AS s LEFT JOIN {} AS t ON {} WHERE {}",
        part.from,
        target.name.quoted(),
        stage.same_key(),
        stage.unmatched()
    )
}

fn is_unique(target: &Target<'_, '_>, stage: &Stage) -> bool {
    let primary: Vec<&TargetColumn> = target.columns.iter().filter(|column| column.in_primary_key).collect();
    !primary.is_empty() && primary.iter().all(|column| stage.key.contains(&column.name))
}

/// `update`, and for `upsert` an insert of the rest.
pub(super) async fn merge(target: &mut Target<'_, '_>, stage: &Stage, part: &Part) -> Result<Receipt> {
    let (dialect, table, mut receipt) = (target.session.dialect, target.name.quoted(), Receipt::default());
    let mut changed_keys = 0;
    let updated = [&stage.values[..], &stage.respelled].concat();
    if !updated.is_empty() {
        let changed = format!("{} AND {}", stage.same_key(), dialect.differ(&stage.columns(&updated)));
        let pairs = format!("{} AS s, {table} AS t WHERE {changed}", part.from);
        // Where the target may have several rows for a key, its rows and the input's are counted apart.
        let is_unique = is_unique(target, stage);
        if !is_unique {
            changed_keys =
                target.session.count(&format!("(SELECT DISTINCT s.{ROW} FROM {pairs}) AS changed")).await?;
        }
        let set: Vec<_> =
            updated.iter().map(|column| (quote(column), format!("s.{}", quote(column)))).collect();
        receipt.updated =
            target.change(&dialect.update(&table, &set, Some(&part.from), &changed), &pairs).await?;
        if is_unique {
            changed_keys = receipt.updated;
        }
    }
    if changed_keys == part.rows && !target.session.rehearses() {
        return Ok(receipt);
    }
    let new = without_match(target, stage, part);
    if target.load.load_type != LoadType::Update {
        let columns = || stage.key.iter().chain(&stage.values);
        let insert = dialect.insert(target.name, &quote_list("", columns()));
        receipt.inserted = target
            .change(&format!("{insert} SELECT {} FROM {new}", quote_list("s.", columns())), &new)
            .await?;
    } else {
        receipt.unmatched = target.session.count(&new).await?;
    }
    receipt.unchanged = part.rows.saturating_sub(changed_keys + receipt.inserted + receipt.unmatched);
    Ok(receipt)
}

pub(super) async fn delete(target: &mut Target<'_, '_>, stage: &Stage, part: &Part) -> Result<Receipt> {
    // Where each key has at most one row, the rest follows from the number deleted.
    let unmatched = match is_unique(target, stage) {
        true => None,
        false => Some(target.session.count(&without_match(target, stage, part)).await?),
    };
    let matched = format!("{} AS s, {} AS t WHERE {}", part.from, target.name.quoted(), stage.same_key());
    let deleted =
        target.change(&target.session.dialect.delete(target.name, &part.from, &stage.key), &matched).await?;
    Ok(Receipt {
        deleted,
        unmatched: unmatched.unwrap_or(part.rows.saturating_sub(deleted)),
        ..Receipt::default()
    })
}
