//! A journal's changes in a stage, as `apply` and `scd` take them: every change, classified and with all its values.
//!
//! A journal is a transfer that reads changes from a database's log (CDC). The stage is the temporary table that holds
//! them. Classifying gives each change its [`KIND`]. An update of a key is a [`MOVED_OUT`] with the old key and a
//! [`MOVED_IN`] with the new one. A change ends a key if it leaves that key without a row, as a delete does. A reject
//! is a bad row that `on_error` keeps aside.

use std::sync::PoisonError;

use rowferry_core::Result;
use rowferry_data::changes::require_before_images;
use rowferry_data::{RejectHandler, Rows};
use rowferry_job::LoadType;

use super::classify::ChangeSummary;
use super::key::Key;
use super::scd::dimension::Dimension;
use super::stage::Stage;
use super::stage_columns::{KIND, MOVED_IN, MOVED_OUT, ROW, ends_key, puts_row};
use super::subset::RowSubset;
use super::target::Target;
use super::{clashes, classify, omitted};

/// The staged changes of one table.
pub(super) struct StagedChanges {
    pub stage: Stage,
    pub summary: ChangeSummary,
    /// This takes the staged rows that the target refuses.
    pub reject_handler: RejectHandler,
    /// Each staged [`MOVED_OUT`] is followed by its [`MOVED_IN`], unless that was rejected.
    pub is_paired: bool,
    /// How many staged rows have been removed as needless.
    pub skipped: u64,
}

/// Fails unless the log shows each column of the key as it was before a change.
pub(super) fn check_key(target: &Target<'_, '_>, key: &Key, input: &Rows) -> Result<()> {
    let parts = target.table.links.iter().filter(|(column, _)| key.contains(&column.name));
    require_before_images(parts.map(|(_, source)| &input.schema.fields()[*source]), "the load's key")
}

/// Splits changes, of which each key has one, into those that end their key and those that give it a row.
pub(super) async fn ends_and_puts(target: &mut Target<'_, '_>, part: &RowSubset) -> Result<[RowSubset; 2]> {
    let counts = format!(
        "SELECT count(CASE WHEN {} THEN 1 END), count(CASE WHEN {} THEN 1 END) FROM {} AS s",
        ends_key("s"),
        puts_row("s"),
        part.sql()
    );
    let [ending, putting] = target.session.select_numbers(&counts).await?;
    Ok([part.narrow(&ends_key("part"), ending), part.narrow(&puts_row("part"), putting)])
}

impl StagedChanges {
    /// Stages the input in the temporary table `name`. It also fills in the unchanged values that the log has omitted.
    /// With `may_withhold`, inserted rows may stay in memory, to go straight into the target.
    pub(super) async fn stage(
        target: &mut Target<'_, '_>,
        name: &str,
        key: Key,
        input: Rows,
        may_withhold: bool,
    ) -> Result<Self> {
        if !target.context.reloads() && target.session.created.contains(target.name) {
            target.context.meter.note(
                "the new target has only the rows that change from now on; `rowferry reset` loads them all"
                    .into(),
            );
        }
        // The target itself refuses a NULL, in the rows that reach it.
        for (column, _) in &mut target.table.links {
            column.nullable = true;
        }
        let (rows, summary) = classify::classify(target, &key, input);
        let reject_handler = target.context.rejects.handler();
        let mut stage = Stage::fill(target, name, key, rows, may_withhold).await?;
        let summary = std::mem::take(&mut *summary.lock().unwrap_or_else(PoisonError::into_inner));
        let present = match target.load.load_type {
            LoadType::Scd => Dimension::new(target, &stage)?.same_key_and_current,
            _ => stage.same_key(),
        };
        if target.context.only_reloads() {
            stage.keep_one_row_per_key(target).await?;
            clashes::check_other_sites(target, &stage, &present).await?;
        }
        omitted::fill_in(target, &stage, &summary.omitted, &present).await?;
        let mut changes = Self { stage, summary, reject_handler, is_paired: true, skipped: 0 };
        if target.context.rejects.count() > 0 {
            changes.keep_old_rows(target).await?;
        }
        Ok(changes)
    }

    /// Removes each [`MOVED_OUT`] whose [`MOVED_IN`] was rejected, so that the row stays under its old key.
    pub(super) async fn keep_old_rows(&mut self, target: &mut Target<'_, '_>) -> Result<()> {
        if !self.summary.has_moves || !self.is_paired {
            return Ok(());
        }
        let alone = format!(
            "SELECT {ROW} FROM (SELECT {ROW}, {KIND}, lead({ROW}) OVER (ORDER BY {ROW}) AS next_row FROM {} \
             WHERE {KIND} IN ({MOVED_IN}, {MOVED_OUT})) AS halves WHERE {KIND} = {MOVED_OUT} AND \
             coalesce(next_row, 0) <> {ROW} + 1",
            self.stage.name
        );
        let rows = target.session.select_number_list(&alone).await?;
        self.skipped += self.stage.remove(target, &rows).await?;
        Ok(())
    }
}
