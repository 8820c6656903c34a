//! The loads `update`, `upsert` and `delete`. The input goes into a temporary table, the stage, and a few statements
//! then change the target from it. In these, `t` is the target and `s` is the stage.
//!
//! The input of a slowly changing dimension (`scd`) is staged here too, unless it is changes from a database's log.
//! `apply` uses the same statements.
//!
//! A target column is linked if an input column feeds it. To put a row is to update or insert it.

use arrow::datatypes::SchemaRef;
use rowferry_connector::sink::Receipt;
use rowferry_core::{Fault, Result, Violation, quote_list};
use rowferry_data::{RejectHandler, Rows};
use rowferry_job::LoadType;

use super::key::Key;
use super::refusals::Outcome;
use super::scd::dimension::Dimension;
use super::sql::copy_assignments;
use super::stage::{STAGE, Stage};
use super::stage_columns::ROW;
use super::subset::{RowSubset, SubsetStatement};
use super::suspects::SuspectFinder;
use super::target::Target;
use super::{clashes, refusals};

/// An input that has been staged with one row for each key.
pub(super) struct StagedInput {
    pub stage: Stage,
    pub schema: SchemaRef,
    reject_handler: RejectHandler,
}

/// Stages the input, and changes the target from it.
pub(super) async fn load(target: &mut Target<'_, '_>, input: Rows) -> Result<Receipt> {
    let staged = stage_input(target, STAGE, input).await?;
    write_staged(target, staged).await
}

/// Copies the input into the temporary table `name`, and keeps one row for each key.
pub(super) async fn stage_input(target: &mut Target<'_, '_>, name: &str, input: Rows) -> Result<StagedInput> {
    let reject_handler = target.context.rejects.handler();
    let key = Key::new(target, &input.schema, &input.key)?;
    let schema = input.schema.clone();
    // `false` stages every row: none is held back in memory for a direct insert.
    let mut stage = Stage::fill(target, name, key, input, false).await?;
    stage.keep_one_row_per_key(target).await?;
    Ok(StagedInput { stage, schema, reject_handler })
}

/// Changes the target from the staged rows.
pub(super) async fn write_staged(target: &mut Target<'_, '_>, staged: StagedInput) -> Result<Receipt> {
    let StagedInput { mut stage, schema, reject_handler } = staged;
    let present = match target.load.load_type {
        LoadType::Scd => Dimension::new(target, &stage)?.same_key_and_current,
        _ => stage.same_key(),
    };
    clashes::check_other_sites(target, &stage, &present).await?;
    // A dimension whose versions are dated by an `effective` column has its own rule for rows from the past.
    if target.load.load_type != LoadType::Delete && target.load.scd.effective.is_none() {
        stage.remove_outdated(target, &schema, &present).await?;
    }
    check_narrow_key(target, &stage, &present).await?;
    let all = RowSubset::whole(&stage.name, stage.rows);
    let outcome = if target.load.load_type == LoadType::Scd {
        let dimension = Dimension::new(target, &stage)?;
        dimension.check_current_index(target).await?;
        // Versions close first, so that their unique values are free for others.
        let deleted = if target.load.scd.close_missing { dimension.close_missing(target).await? } else { 0 };
        let mut outcome = dimension.apply(target, &all).await?;
        outcome.receipt.deleted = deleted;
        dimension.index_history(target).await?;
        outcome
    } else {
        match target.load.load_type {
            LoadType::Delete => delete(target, &stage, &all).await?,
            _ => put(target, &stage, &all).await.map_err(explain_unique_violation)?,
        }
    };
    refusals::reject(&reject_handler, outcome.refused)?;
    Ok(Receipt { skipped: stage.skipped, ..outcome.receipt })
}

/// Adds advice to a clash in a unique key. The input has only each row's last state, so reading it again does not fix a
/// clash with a row's earlier state.
fn explain_unique_violation(mut fault: Fault) -> Fault {
    if fault.violation == Some(Violation::UniqueKey) {
        fault = fault.with_detail(
            "if the value has passed from one row to another at the source, as in a swap, reading the source \
             again does not help; drop that unique constraint from the target, and run again",
        );
    }
    fault
}

/// Fails if a row would overwrite another row of the source, because the target's primary key lacks a part of the
/// source's. The condition `present` matches a staged row with its row in the target.
async fn check_narrow_key(target: &mut Target<'_, '_>, stage: &Stage, present: &str) -> Result<()> {
    let dialect = target.session.dialect;
    let has_only_new_rows = target.context.entry.follows.is_some();
    let is_another = if stage.key.lacks_rest && has_only_new_rows && !stage.values.is_empty() {
        // The target cannot tell which row it holds, so any change may be the loss of one.
        dialect.rows_differ(&stage.columns(&stage.values))
    } else if !stage.key.rest.is_empty() {
        dialect.rows_differ(&stage.columns(&stage.key.rest))
    } else {
        return Ok(());
    };
    let first = format!(
        "SELECT coalesce(min(s.{ROW}), 0) FROM {} AS s, {} AS t WHERE {present} AND {is_another}",
        stage.name, target.table.sql_name
    );
    match target.session.select_numbers(&first).await? {
        [0] => Ok(()),
        [row] => Err(stage.key.ambiguous_row_fault(row)),
    }
}

/// Returns what follows FROM for the rows of `from` whose key the target lacks.
fn without_match(target: &Target<'_, '_>, stage: &Stage, from: &str) -> String {
    format!(
        "{from} AS s LEFT JOIN {} AS t ON {} WHERE {}",
        target.table.sql_name,
        stage.same_key(),
        stage.unmatched()
    )
}

/// Whether the target's primary key allows only one row for each key.
fn is_unique(target: &Target<'_, '_>, stage: &Stage) -> bool {
    let mut primary = target.table.columns.iter().filter(|column| column.in_primary_key).peekable();
    primary.peek().is_some() && primary.all(|column| stage.key.contains(&column.name))
}

/// Renders the UPDATE of the rows that differ from those of `from`. There is none if only the key is linked.
pub(super) fn update_statement(
    target: &Target<'_, '_>,
    stage: &Stage,
    from: &str,
) -> Option<SubsetStatement> {
    let updated = [&stage.values[..], &stage.key.folded_columns].concat();
    if updated.is_empty() {
        return None;
    }
    let changed =
        format!("{} AND {}", stage.same_key(), target.session.dialect.rows_differ(&stage.columns(&updated)));
    Some(SubsetStatement {
        sql: target.update(&copy_assignments(&updated), Some(from), &changed),
        rows: format!("{from} AS s, {} AS t WHERE {changed}", target.table.sql_name),
    })
}

/// Renders the INSERT of the rows of `from` whose key the target lacks.
pub(super) fn insert_statement(target: &Target<'_, '_>, stage: &Stage, from: &str) -> SubsetStatement {
    let rows = without_match(target, stage, from);
    let insert = target.session.dialect.insert(target.name, &quote_list("", stage.all_columns()));
    SubsetStatement {
        sql: format!("{insert} SELECT {} FROM {rows}", quote_list("s.", stage.all_columns())),
        rows,
    }
}

/// Renders the DELETE of the rows whose key is in `from`.
pub(super) fn delete_statement(target: &Target<'_, '_>, key: &Key, from: &str) -> SubsetStatement {
    let same_key = key.same("t", "s");
    SubsetStatement {
        sql: target.session.dialect.delete_joined(&target.table.sql_name, from, &key.columns, &same_key),
        rows: format!("{from} AS s, {} AS t WHERE {same_key}", target.table.sql_name),
    }
}

/// Updates the target's rows from `subset`, which has one row for each key. Unless the load is an `update`, it also
/// inserts the rest. Under `on_error`, the outcome lists the rows that the target has refused.
pub(super) async fn put(target: &mut Target<'_, '_>, stage: &Stage, subset: &RowSubset) -> Result<Outcome> {
    if !refusals::keeps_rejects(target) {
        return put_all(target, stage, subset).await.map(Outcome::without_refusals);
    }
    target.session.start_savepoint().await?;
    let receipt = put_all(target, stage, subset).await;
    match target.session.undo_if_refused(receipt).await? {
        Ok(receipt) => Ok(Outcome::without_refusals(receipt)),
        Err(_) => put_what_fits(target, stage, subset).await,
    }
}

/// As [`put`], but it fails if the target refuses any row.
pub(super) async fn put_all(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    subset: &RowSubset,
) -> Result<Receipt> {
    let Some(upsert) = &stage.upsert else { return update_then_insert(target, stage, subset).await };
    let [inserted, updated] = target.session.select_numbers(&upsert.for_rows(&subset.sql())).await?;
    Ok(Receipt {
        inserted,
        updated,
        unchanged: subset.rows.saturating_sub(inserted + updated),
        ..Receipt::default()
    })
}

/// As [`put`], once the target has refused at least one row of `subset`.
pub(super) async fn put_what_fits(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    subset: &RowSubset,
) -> Result<Outcome> {
    let mut receipt = Receipt::default();
    let update = update_statement(target, stage, &subset.template());
    let updates = update.is_some();
    let mut writes = Vec::from_iter(update);
    if target.load.load_type == LoadType::Update {
        receipt.unmatched = target.session.count(&without_match(target, stage, &subset.sql())).await?;
    } else {
        writes.push(insert_statement(target, stage, &subset.template()));
    }
    if stage.upsert.is_some() {
        stage.prepare_joins(target).await?;
    }
    // The finder queries for the rows that are likely to break a constraint, which are then tried one by one.
    let finder = SuspectFinder::new(target, Some(&stage.key)).await?;
    let written = refusals::write_around_refusals(target, subset, &writes, Some(&finder)).await?;
    let mut counts = written.counts.into_iter();
    if updates {
        receipt.updated = counts.next().unwrap_or(0);
    }
    receipt.inserted = counts.next().unwrap_or(0);
    let others = receipt.updated + receipt.inserted + receipt.unmatched + written.refused.len() as u64;
    receipt.unchanged = subset.rows.saturating_sub(others);
    Ok(Outcome { receipt, refused: written.refused })
}

/// As [`put_all`], with an UPDATE and then an INSERT, which need no unique index.
pub(super) async fn update_then_insert(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    subset: &RowSubset,
) -> Result<Receipt> {
    let from = subset.sql();
    let mut receipt = Receipt::default();
    let mut changed_keys = 0;
    if let Some(SubsetStatement { sql, rows }) = update_statement(target, stage, &from) {
        // Where the target may have several rows for a key, its rows and the input's are counted apart.
        let is_unique = is_unique(target, stage);
        if !is_unique {
            changed_keys =
                target.session.count(&format!("(SELECT DISTINCT s.{ROW} FROM {rows}) AS changed")).await?;
        }
        receipt.updated = target.change(&sql, &rows).await?;
        if is_unique {
            changed_keys = receipt.updated;
        }
    }
    if changed_keys == subset.rows && !target.session.is_planning() {
        return Ok(receipt);
    }
    let SubsetStatement { sql, rows } = insert_statement(target, stage, &from);
    if target.load.load_type == LoadType::Update {
        receipt.unmatched = target.session.count(&rows).await?;
    } else {
        receipt.inserted = target.change(&sql, &rows).await?;
    }
    receipt.unchanged = subset.rows.saturating_sub(changed_keys + receipt.inserted + receipt.unmatched);
    Ok(receipt)
}

/// Deletes the rows whose key is in `subset`, which has one row for each key.
pub(super) async fn delete(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    subset: &RowSubset,
) -> Result<Outcome> {
    // Where each key has at most one row, the rest follows from the number deleted.
    let mut unmatched = None;
    if !is_unique(target, stage) {
        unmatched = Some(target.session.count(&without_match(target, stage, &subset.sql())).await?);
    }
    let writes = [delete_statement(target, &stage.key, &subset.template())];
    let mut outcome = refusals::write_unscreened(target, subset, &writes).await?.into_delete_outcome(subset);
    outcome.receipt.unmatched = unmatched.unwrap_or(outcome.receipt.unmatched);
    Ok(outcome)
}
