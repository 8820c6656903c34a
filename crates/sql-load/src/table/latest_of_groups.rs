//! A load with `latest_by` whose sites have different columns. All their rows are staged and compared before any is
//! written, since a row that loses must leave no value in the winner's row, and no version in a dimension.
//!
//! A *group* is the rows of the sites that have the same columns. The stage is the temporary table that holds them.

use rowferry_connector::sink::{LoadInput, Receipt};
use rowferry_core::{Result, quote, quote_list};
use rowferry_job::{LoadType, TableName};

use super::emptying::{Cleared, clear_target};
use super::keyed::{self, StagedInput};
use super::stage::STAGE;
use super::stage_columns::{LATEST, ROW};
use super::target::{LinkedTable, Target};
use super::write::finish_table;
use crate::Dialect;
use crate::session::Session;

/// A temporary table with the [`GROUP`] and the number of each staged row that loses to a row of another group.
const OUTRANKED: &str = "_rowferry_outranked";
/// The index of a row's group.
const GROUP: &str = "_rowferry_group";

/// A group whose rows wait in its stage.
struct StagedGroup<'a> {
    input: &'a LoadInput,
    table: LinkedTable,
    cleared: Cleared,
    rows: StagedInput,
}

/// Whether the groups of this input must be written with [`load`], and not one after the other.
pub(crate) fn applies_to(input: &LoadInput) -> bool {
    let load = &input.context.load;
    load.latest_by.is_some() && load.load_type != LoadType::Delete && input.groups().len() > 1
}

/// Writes all groups of one table. Each comes with the links from its own columns to the table's.
pub(crate) async fn load(
    session: &mut Session<'_>,
    name: &TableName,
    groups: Vec<(&LoadInput, LinkedTable)>,
) -> Result<Receipt> {
    let mut staged = Vec::new();
    let mut stage_names = Vec::new();
    for (index, (input, table)) in groups.into_iter().enumerate() {
        let blame = |fault| input.blame_sites(fault);
        let stage_name = format!("{STAGE}_{index}");
        let mut target = Target::with_table(session, name, &input.context, table);
        // A load with `latest_by` empties no table, so no delete can reach another.
        let cleared = clear_target(&mut target, &[]).await.map_err(blame)?;
        let rows = keyed::stage_input(&mut target, &stage_name, input.take_rows()).await.map_err(blame)?;
        staged.push(StagedGroup { input, table: target.table, cleared, rows });
        stage_names.push(stage_name);
    }
    remove_outranked(session, name, &mut staged).await?;

    let mut total = Receipt::default();
    for StagedGroup { input, table, cleared, rows } in staged {
        let blame = |fault| input.blame_sites(fault);
        let mut target = Target::with_table(session, name, &input.context, table);
        let receipt = keyed::write_staged(&mut target, rows).await.map_err(blame)?;
        total += finish_table(&mut target, receipt, &cleared, &input.schema).await.map_err(blame)?;
        session.drop_temporaries_except(&stage_names).await?;
    }
    session.drop_temporaries().await?;
    Ok(total)
}

/// Removes the rows that lose to a row of another group. Rows that tie or cannot be compared stay, and are refused when
/// their groups are written.
async fn remove_outranked(
    session: &mut Session<'_>,
    name: &TableName,
    groups: &mut [StagedGroup<'_>],
) -> Result<()> {
    let Some(outranked) = outranked_query(session.dialect, groups)? else { return Ok(()) };
    session.recreate_temporary(OUTRANKED, &outranked, &[]).await?;
    for (index, group) in groups.iter_mut().enumerate() {
        let mut target = Target::with_table(session, name, &group.input.context, group.table.clone());
        let losers = format!("SELECT {ROW} FROM {OUTRANKED} WHERE {GROUP} = {index}");
        group.rows.stage.remove_losers(&mut target, &losers).await?;
    }
    Ok(())
}

/// Renders the query that fills [`OUTRANKED`], or returns `None` if the groups need not or cannot be compared.
fn outranked_query(dialect: &dyn Dialect, groups: &[StagedGroup<'_>]) -> Result<Option<String>> {
    let Some(first) = groups.first() else { return Ok(None) };
    let key = &first.rows.stage.key;
    let Some(latest) = sortable_latest(dialect, first)? else { return Ok(None) };
    let mut selects = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        let stage = &group.rows.stage;
        let has_key = key.columns.iter().all(|column| stage.key.contains(column));
        if key.keeps_sites_apart || !has_key || sortable_latest(dialect, group)?.as_ref() != Some(&latest) {
            return Ok(None);
        }
        selects.push(format!(
            "SELECT {index} AS {GROUP}, {ROW}, {}, {latest} AS {LATEST} FROM {}",
            quote_list("", &key.columns),
            stage.name
        ));
    }
    Ok(Some(format!(
        "SELECT {GROUP}, {ROW} FROM (SELECT {GROUP}, {ROW}, rank() OVER (PARTITION BY {} ORDER BY {}) AS place \
         FROM ({}) AS staged) AS ranked WHERE place > 1",
        key.groups(""),
        dialect.descending_nulls_last(LATEST),
        selects.join(" UNION ALL ")
    )))
}

/// Returns the expression that orders a group's rows. It uses the target's column for `latest_by`, since the groups may
/// have different types for that.
fn sortable_latest(dialect: &dyn Dialect, group: &StagedGroup<'_>) -> Result<Option<String>> {
    for (column, source) in &group.table.links {
        let field = group.rows.schema.field(*source);
        if group.input.context.load.latest_by.as_ref() == Some(field.name()) {
            return dialect.sortable(&quote(&column.name), column, field);
        }
    }
    Ok(None)
}
