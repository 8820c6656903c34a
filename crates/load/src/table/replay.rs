//! A journal's changes into a table. `apply` makes only each key's last change; a dimension takes them in turns.

use std::sync::PoisonError;

use rowferry_connectors::Temporary;
use rowferry_job::LoadType;
use rowferry_types::{Code, Result, Rows, Sieve, quote_list};

use super::changes::{self, ADDED, KIND, MOVED_OUT};
use super::keyed::{self, Part};
use super::scd::Dimension;
use super::stage::{self, COMMIT, EFFECTIVE, ROW, STAGE, Stage};
use super::{Target, omitted, plain};
use crate::Receipt;
use crate::session::Postponed;

/// Staged rows, each with its place among the changes of its key.
const TURNS: &str = "_rowferry_turns";
const TURN: &str = "_rowferry_turn";
/// So many rows are worth a statement more.
pub(super) const MANY: u64 = 5000;

pub(super) async fn apply(target: &mut Target<'_, '_>, input: Rows) -> Result<Receipt> {
    let (key, is_dimension) = (stage::key(target, &input)?, target.load.load_type == LoadType::Scd);
    let parts = target.links.iter().filter(|(column, _)| key.contains(&column.name));
    rowferry_types::changes::check_whole(
        parts.map(|(_, source)| &input.schema.fields()[*source]),
        "the load's key",
    )?;
    if target.terms.only_reloads() && !is_dimension && !target.session.rehearses() {
        return plain::apply(target, input).await;
    }
    if !target.terms.reloads() && target.session.created.contains(target.name) {
        target.terms.meter.note(
            "the new target has only the rows that change from now on; `rowferry reset` loads them all"
                .into(),
        );
    }
    // The target itself refuses a NULL, in the rows that reach it.
    target.links.iter_mut().for_each(|(column, _)| column.nullable = true);
    let (rows, seen) = changes::sorted(target, &key, input);
    let sieve = target.terms.rejects.sieve();
    let mut stage = Stage::fill(target, key, rows).await?;
    let seen = std::mem::take(&mut *seen.lock().unwrap_or_else(PoisonError::into_inner));

    let present =
        if is_dimension { Dimension::new(target, &stage)?.same_and_current } else { stage.same_key() };
    omitted::fill_in(target, &stage, &seen.omitted, &present).await?;
    if target.terms.only_reloads() {
        stage.keep_one_row_per_key(target).await?;
    } else {
        let version = if stage::follows_commits(target.load) { COMMIT } else { EFFECTIVE };
        let group = stage.key_list("") + &if is_dimension { format!(", {version}") } else { String::new() };
        stage.keep_first(target, &group, &format!("{ROW} DESC")).await?;
    }
    omitted::check_found(target, &seen.omitted).await?;

    let all = Part { from: STAGE.into(), rows: stage.rows };
    if !is_dimension && target.is_parent {
        postpone_deletes(target, &stage, &all).await?;
    }
    let receipt = match is_dimension {
        true => in_turns(target, &stage, &sieve, &seen.truncates).await?,
        false => keyed::sift(target, &stage, None, &sieve, all).await?,
    };
    Ok(Receipt { skipped: stage.skipped, ..receipt })
}

fn ends() -> String {
    format!("{KIND} >= {MOVED_OUT}")
}

/// Deletes come first, so that their unique values are free for other rows.
pub(super) async fn apply_part(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    dimension: Option<&Dimension<'_>>,
    part: &Part,
) -> Result<Receipt> {
    let ended = part.having(target, &ends()).await?;
    let mut receipt = match dimension {
        _ if ended.rows == 0 && !target.session.rehearses() => Receipt::default(),
        Some(dimension) => dimension.close(target, &ended).await?,
        None if target.is_parent => Receipt::default(),
        None => keyed::delete(target, stage, &ended).await?,
    };
    let kinds = |least: i64, beyond: i64| {
        format!("(SELECT * FROM {} AS part WHERE {KIND} >= {least} AND {KIND} < {beyond})", part.from)
    };
    let mut rest = Part { from: kinds(ADDED, MOVED_OUT), rows: part.rows - ended.rows };
    if let Some(fresh) = &stage.fresh {
        let (inserted, staged) = fresh.write(target).await?;
        (receipt.inserted, rest.rows) = (inserted, rest.rows + staged);
    }
    // Rows that are new to the source are nearly always new to the target, and its others are there. A plain insert
    // takes half the time of an upsert, and a plain update three quarters. The upsert is for what they cannot do.
    if stage.upsert.is_some() && (rest.rows >= MANY || target.session.rehearses()) {
        let columns = quote_list("", stage.key.iter().chain(&stage.values));
        let (insert, added) = (target.session.dialect.insert(target.name, &columns), kinds(ADDED, ADDED + 1));
        let insert = format!("{insert} SELECT {columns} FROM {added} AS s");
        if let Some(inserted) =
            unless_refused(target, async |target| target.session.run(&insert).await).await?
        {
            (receipt.inserted, rest) = (
                receipt.inserted + inserted,
                Part { from: kinds(ADDED + 1, MOVED_OUT), rows: rest.rows - inserted },
            );
        }
        if let Some(merged) =
            unless_refused(target, async |target| keyed::merge(target, stage, &rest).await).await?
        {
            receipt += merged;
            return Ok(receipt);
        }
    }
    receipt += keyed::apply_part(target, stage, dimension, &rest).await?;
    Ok(receipt)
}

/// `None`, with the work undone, if the target refuses a row.
pub(super) async fn unless_refused<T>(
    target: &mut Target<'_, '_>,
    work: impl AsyncFnOnce(&mut Target<'_, '_>) -> Result<T>,
) -> Result<Option<T>> {
    target.session.start_part().await?;
    let done = match work(target).await {
        Err(fault) if fault.code != Code::BadValue => return Err(fault),
        outcome => outcome.ok(),
    };
    target.session.end_part(done.is_some()).await.map(|()| done)
}

async fn postpone_deletes(target: &mut Target<'_, '_>, stage: &Stage, all: &Part) -> Result<()> {
    let Part { from, rows } = all.having(target, &ends()).await?;
    if rows > 0 || target.session.rehearses() {
        let (dialect, name) =
            (target.session.dialect, format!("_rowferry_gone_{}", target.session.postponed.len()));
        let keys = format!("SELECT {} FROM {from} AS s", stage.key_list(""));
        target.session.run(&dialect.create_temporary(&name, Temporary::Query(&keys), &[])).await?;
        target.session.postponed.push(Postponed {
            table: target.name.clone(),
            delete: dialect.delete(target.name, &name, &stage.key),
            rows,
        });
    }
    Ok(())
}

/// Between two truncates: every key's first change, then every key's second, and so on.
async fn in_turns(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    sieve: &Sieve,
    truncates: &[changes::Truncate],
) -> Result<Receipt> {
    let (dimension, mut receipt, mut after) = (Dimension::new(target, stage)?, Receipt::default(), 0);
    let turn = target
        .session
        .database
        .column_for(&arrow::datatypes::Field::new(TURN, arrow::datatypes::DataType::Int64, false), 0)
        .await?;
    for (last, truncated) in
        truncates.iter().map(|truncate| (truncate.after, Some(truncate))).chain([(target.terms.rows(), None)])
    {
        let numbered = format!(
            "SELECT s.*, row_number() OVER (PARTITION BY {} ORDER BY {ROW}) AS {TURN} FROM {STAGE} AS s WHERE {ROW} > {after} AND {ROW} <= {last}",
            stage.key_list("")
        );
        target.session.fill(TURNS, &numbered, &[&turn]).await?;
        let [turns] =
            target.session.numbers(&format!("SELECT coalesce(max({TURN}), 0) FROM {TURNS}")).await?;
        for number in 1..=turns.max(target.session.rehearses().into()) {
            let part =
                Part { from: TURNS.into(), rows: 0 }.having(target, &format!("{TURN} = {number}")).await?;
            receipt += keyed::sift(target, stage, Some(&dimension), sieve, part).await?;
        }
        if let Some(truncate) = truncated {
            receipt.deleted += dimension.close_all(target, truncate).await?;
        }
        after = last;
    }
    if target.terms.closes_missing() {
        receipt.deleted += dimension.close_missing(target).await?;
    }
    Ok(receipt)
}
