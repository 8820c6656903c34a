//! Removes a target's earlier rows when the input stands for all of them, as with `replace` or a journal's snapshot,
//! and checks that the load may do so.
//!
//! A table can gather the rows of many agents. Then only the rows of those agents are erased that have sent all theirs.
//!
//! A journal is a transfer that reads changes from a database's log (CDC). Its snapshot is a read of the whole table. A
//! [`Span`] says whether one agent's rows in the batch are a snapshot or include a truncate. A fleet is all agents that
//! match a pattern. A dimension keeps a row for each version of a key.

use rowferry_core::terms::Term;
use rowferry_core::{Fault, Result, SiteBlame, fault, quote};
use rowferry_data::changes::Span;
use rowferry_job::{LoadType, TableName};

use super::sql::comma_list;
use super::target::Target;
use crate::TargetColumn;
use crate::constraints::ForeignKey;
use crate::session::Session;

const USE_UPSERT: Term = Term { in_job: "use `upsert`", in_copy: "pass --type upsert" };

/// What a load has found in a table, and removed from it, before it writes.
#[derive(Clone, Default)]
pub(crate) struct Cleared {
    had_rows: bool,
    pub(super) deleted: u64,
    /// `apply` has kept the rows, as when others may refer to them. It is to reconcile them with the input instead:
    /// change those that differ, and delete those that the input lacks.
    pub(super) is_reconciled: bool,
    /// The agents that had rows, and that must not be left without any.
    agents: Vec<String>,
}

/// Checks the target's earlier rows, and deletes those that the input replaces. The delete may reach other tables only
/// if they are among `load_tables`.
pub(crate) async fn clear_target(target: &mut Target<'_, '_>, load_tables: &[TableName]) -> Result<Cleared> {
    let mut cleared = Cleared::default();
    if !target.context.concerns_existing_rows() {
        return Ok(cleared);
    }
    let all = target.session.dialect.always();
    let erased =
        if target.context.erases() || target.context.empties() { erased_rows(target, "")? } else { None };
    let condition = erased.unwrap_or_else(|| all.into());
    let checked = if target.load.require_empty { all } else { &condition };
    cleared.had_rows = target.session.has_any(&format!("{} WHERE {checked}", target.table.sql_name)).await?;
    if cleared.had_rows {
        let guarded = guarded_agents(target);
        cleared.agents = agents_with_rows(target, &guarded).await?;
        let has_gaps = target.context.rejected_upstream > 0 || target.context.files_withheld;
        if target.context.rows() == 0 && !has_gaps {
            refuse_emptying(cleared.agents.clone())?;
        }
        target.context.check_target_may_have_rows()?;
    }
    if !target.context.empties() || target.session.created.contains(target.name) {
        return Ok(cleared);
    }

    let references = target.session.database.references(target.name).await?;
    let may_have_hidden_children = cleared.had_rows
        && target.session.database.may_have_hidden_children(target.name, &references).await?;
    let mut reached = target.session.database.inheriting_tables(target.name).await?;
    let is_apply = target.load.load_type == LoadType::Apply;
    if !is_apply {
        reached.extend(references.iter().filter(|key| key.acts_on_delete).map(|key| key.child.clone()));
    }
    reached.retain(|table| !load_tables.contains(table));
    reached.dedup();
    if !reached.is_empty() {
        let fix = if is_apply { "follow them in the same transfer" } else { USE_UPSERT.text() };
        let fault = fault!(
            Refused,
            "emptying the target would also change rows of {}, through a foreign key's ON DELETE or by \
             inheritance",
            comma_list(&reached, ToString::to_string)
        )
        .with_hint(fix);
        // `apply` empties a table only for the sites that send a snapshot or a truncate, and the others can go on.
        return Err(if is_apply { fault } else { fault.blaming_target() });
    }
    let may_have_children = !references.is_empty() || may_have_hidden_children;
    if is_apply && cleared.had_rows && (may_have_children || would_lose_own_values(target)) {
        cleared.is_reconciled = true;
    } else if may_have_hidden_children {
        return Err(hidden_children_fault("emptying the target", USE_UPSERT.text()).blaming_target());
    } else {
        cleared.deleted = delete_rows(target, &condition, &references).await?;
    }
    Ok(cleared)
}

/// Says whether emptying would reset columns that only the target has, although the journal has read the table again by
/// itself and nobody has asked for that.
fn would_lose_own_values(target: &Target<'_, '_>) -> bool {
    let fed = target.table.columns.iter().filter(|column| column.computed).count() + target.table.links.len();
    fed < target.table.columns.len() && target.context.provenance.agents.values().any(|span| span.is_reread)
}

/// Deletes the rows that meet `condition`. Unlike TRUNCATE or DROP, that lets readers go on seeing the old rows, and
/// keeps views and grants.
async fn delete_rows(target: &mut Target<'_, '_>, condition: &str, references: &[ForeignKey]) -> Result<u64> {
    if target.session.database.checks_each_row() {
        // Such an engine refuses to delete a row while another row of the same table still refers to it.
        let own = references.iter().filter(|key| key.child == *target.name);
        for column in own.flat_map(|key| &key.columns) {
            if target.column(column)?.nullable {
                let set = [(quote(column), "NULL".into())];
                let update = target.update(&set, None, condition);
                target.session.run(&update).await?;
            }
        }
    }
    let rows = format!("{} WHERE {condition}", target.table.sql_name);
    target.change(&format!("DELETE FROM {rows}"), &rows).await
}

/// Checks again, after writing, that the load leaves no table or agent without rows. Rejects and skipped rows can have
/// made its input empty.
pub(super) async fn check_emptied(target: &mut Target<'_, '_>, cleared: &Cleared) -> Result<()> {
    if cleared.had_rows {
        target.context.check_target_may_have_rows()?;
    }
    let remaining = agents_with_rows(target, &cleared.agents).await?;
    refuse_emptying(cleared.agents.iter().filter(|agent| !remaining.contains(agent)).cloned().collect())
}

/// Fails if the load would leave any agents without the rows that they had.
fn refuse_emptying(emptied: Vec<String>) -> Result<()> {
    let Some(first) = emptied.first() else { return Ok(()) };
    let others = if emptied.len() > 1 { format!(" and {} more", emptied.len() - 1) } else { String::new() };
    Err(fault!(
        Refused,
        "the input has no rows from agent `{first}`{others}, so the load would erase that site's rows in the \
         target"
    )
    .with_hint("set `allow_empty` if that is meant")
    .blaming_sites(SiteBlame::Agents(emptied)))
}

/// Lists the agents whose rows the load may replace, but not erase altogether.
fn guarded_agents(target: &Target<'_, '_>) -> Vec<String> {
    if !target.load.of_fleet || target.load.allow_empty || !target.context.erases() {
        return Vec::new();
    }
    let is_guarded = |span: &Span| !target.load.of_changes || span.reloads && !span.is_reread;
    let agents = target.context.provenance.agents.iter().filter(|(_, span)| is_guarded(span));
    agents.map(|(name, _)| name.clone()).collect()
}

/// Returns those of `agents` that have rows in the target, which in a dimension must be current versions.
async fn agents_with_rows(target: &mut Target<'_, '_>, agents: &[String]) -> Result<Vec<String>> {
    if agents.is_empty() {
        return Ok(Vec::new());
    }
    let Some(column) = &target.table.agent else { return Ok(Vec::new()) };
    let dialect = target.session.dialect;
    let mut current = dialect.always().to_owned();
    if target.load.load_type == LoadType::Scd {
        let flag = target.column(&target.load.scd.is_current)?;
        current = format!("{} = {}", quote(&flag.name), dialect.constant("1", flag)?);
    }
    let values =
        format!("SELECT DISTINCT {} FROM {} WHERE {current}", quote(&column.name), target.table.sql_name);
    agents_among(target.session, agents, column, &values).await
}

/// Returns those of `agents` whose names the query `values` gives in `column`.
pub(super) async fn agents_among(
    session: &mut Session<'_>,
    agents: &[String],
    column: &TargetColumn,
    values: &str,
) -> Result<Vec<String>> {
    if agents.is_empty() {
        return Ok(Vec::new());
    }
    // The query gives each agent's index in `agents`, since a session reads lists of numbers only.
    let mut cases = String::new();
    for (index, agent) in agents.iter().enumerate() {
        cases += &format!(" WHEN {} THEN {index}", session.dialect.constant(agent, column)?);
    }
    let name = quote(&column.name);
    let query = format!("SELECT CASE {name}{cases} ELSE {} END FROM ({values}) AS present", agents.len());
    let indexes = session.select_number_list(&query).await?;
    Ok(indexes.into_iter().filter_map(|index| agents.get(usize::try_from(index).ok()?)).cloned().collect())
}

/// Returns the condition for the target's rows that the input stands for as a whole, or `None` for all rows. `prefix`,
/// such as `t.`, qualifies the column in the condition.
pub(super) fn erased_rows(target: &Target<'_, '_>, prefix: &str) -> Result<Option<String>> {
    let is_whole = |span: &Span| {
        !target.load.of_changes
            || span.reloads
            || span.truncated.is_some() && target.load.load_type == LoadType::Apply
    };
    let agents = target.context.provenance.agents.iter().filter(|(_, span)| is_whole(span));
    rows_of_agents(target, prefix, agents.map(|(name, _)| name.as_str()))
}

/// Returns the condition for the rows of some agents, or `None` if the target does not gather those of several.
pub(super) fn rows_of_agents<'n>(
    target: &Target<'_, '_>,
    prefix: &str,
    names: impl Iterator<Item = &'n str>,
) -> Result<Option<String>> {
    match &target.table.agent {
        _ if !target.load.of_fleet => Ok(None),
        None => Err(fault!(
            Refused,
            "the load may erase only the rows of agents that sent theirs, so `_agent` must reach the target \
             unchanged"
        )
        .with_hint("keep it, or use `upsert`")),
        Some(_) if target.context.provenance.agents.is_empty() => Err(fault!(
            Refused,
            "the input was made from the rows of differing sets of agents, so the load cannot tell whose to \
             erase"
        )
        .with_hint("give its transfers one pattern, and run again")),
        Some(column) => {
            let names = names
                .map(|name| target.session.dialect.constant(name, column))
                .collect::<Result<Vec<_>>>()?;
            Ok(Some(format!("{prefix}{} IN ({})", quote(&column.name), names.join(", "))))
        }
    }
}

/// The fault for a delete that could cascade into a table which the user cannot see. `deleting` says which rows would
/// be deleted, and `otherwise` what the user can do instead of a grant.
pub(super) fn hidden_children_fault(deleting: &str, otherwise: &str) -> Fault {
    fault!(
        Refused,
        "{deleting} could also change rows of a table that this user may not see, through a foreign key's ON \
         DELETE action"
    )
    .with_hint(format!(
        "run `GRANT REFERENCES ON *.*` for the user, so that the load can see all foreign keys, or {otherwise}"
    ))
}
