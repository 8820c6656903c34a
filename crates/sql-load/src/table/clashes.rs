//! Refuses sites that have rows with the same key, since one site's row would silently take the place of another's.
//!
//! This concerns a table that many sites feed, and whose key lacks `_agent`. The fault names the sites, so that a load
//! with `missing: skip` can go on without them.
//!
//! The stage is the temporary table that holds a keyed load's input. A *group* is the rows of the sites that have the
//! same columns, and each group has a stage of its own.

use rowferry_connector::sink::{Basis, InputContext, name_agents};
use rowferry_core::{Fault, Result, SiteBlame, fault, quote};
use rowferry_job::LoadType;

use super::emptying::{agents_among, rows_of_agents};
use super::sql::staging_definitions;
use super::stage::Stage;
use super::stage_columns::SITE;
use super::target::Target;
use crate::Temporary;
use crate::dialect::names;

/// Fails if two sites have the same key within one stage.
pub(super) async fn check_within_stage(target: &mut Target<'_, '_>, stage: &Stage) -> Result<()> {
    let same_key = format!("OVER (PARTITION BY {})", stage.key.groups(""));
    let clashes = format!(
        "(SELECT {SITE}, min({SITE}) {same_key} AS first_site, max({SITE}) {same_key} AS last_site FROM {}) \
         AS s WHERE first_site <> last_site",
        stage.name
    );
    let sites = list_sites(target, stage, "s", &clashes).await?;
    if sites.is_empty() { Ok(()) } else { Err(same_key_fault(target, stage, sites)) }
}

/// Fails if a staged row has the key of another site's row, in an earlier group or in the target. The condition
/// `present` matches a staged row `s` with its row `t` in the target.
pub(super) async fn check_other_sites(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    present: &str,
) -> Result<()> {
    if stage.key.keeps_sites_apart || target.load.load_type == LoadType::Delete {
        return Ok(());
    }
    if target.context.has_other_groups {
        check_earlier_groups(target, stage).await?;
    }
    check_earlier_batches(target, stage, present).await
}

/// Compares the stage with the keys of the load's earlier groups, which a temporary table keeps.
async fn check_earlier_groups(target: &mut Target<'_, '_>, stage: &Stage) -> Result<()> {
    let dialect = target.session.dialect;
    let mut columns: Vec<_> = stage.key_columns().into_iter().cloned().collect();
    columns.extend(stage.site.clone());

    let known = target.session.with_shared_keys.iter().position(|table| table == target.name);
    let seen = format!("_rowferry_keys_{}", known.unwrap_or(target.session.with_shared_keys.len()));
    if known.is_none() {
        // The session does not list this among its temporary tables, since it drops those after each group.
        let definitions = staging_definitions(dialect, &columns);
        let create = dialect.create_temporary(&seen, Temporary::Columns(&definitions), &stage.key_columns());
        target.session.run(&create).await?;
        target.session.with_shared_keys.push(target.name.clone());
    }

    let clashes = format!("{} AS s, {seen} AS t WHERE {}", stage.name, stage.same_key());
    if target.session.has_any(&clashes).await? {
        let mut sites = list_sites(target, stage, "t", &clashes).await?;
        sites.extend(list_sites(target, stage, "s", &clashes).await?);
        return Err(same_key_fault(target, stage, sites));
    }
    target.session.compared_sites.extend(target.context.provenance.agents.keys().cloned());
    let list = names("", &columns.iter().collect::<Vec<_>>());
    target.session.run(&format!("INSERT INTO {seen} ({list}) SELECT {list} FROM {}", stage.name)).await?;
    Ok(())
}

/// Compares the first batch of a site with the rows that other sites have loaded before it. Without this, two sites
/// that were refused together would pass as soon as they came one by one.
async fn check_earlier_batches(target: &mut Target<'_, '_>, stage: &Stage, present: &str) -> Result<()> {
    let context = target.context;
    let Some(agent) = &target.table.agent else { return Ok(()) };
    let agent = quote(&agent.name);
    // `latest_by` says which site's row wins, and `update` finds rows that no site has sent.
    let may_overwrite = target.load.latest_by.is_some() || target.load.load_type == LoadType::Update;
    let starting =
        Vec::from_iter(context.provenance.agents.keys().filter(|site| sends_all_rows(context, site)));
    if may_overwrite || starting.is_empty() || do_all_sites_start(context) {
        return Ok(());
    }
    let Some(is_theirs) = rows_of_agents(target, "s.", starting.into_iter().map(String::as_str))? else {
        return Ok(());
    };
    let clashes = format!(
        "{} AS s, {} AS t WHERE {present} AND {is_theirs} AND t.{agent} <> s.{agent}",
        stage.name, target.table.sql_name
    );
    if !target.session.has_any(&clashes).await? {
        return Ok(());
    }
    let sites = list_sites(target, stage, "s", &clashes).await?;
    Err(same_key_fault(target, stage, sites).with_detail(
        "the other site's row is in the target; if that site no longer has the row, delete it there",
    ))
}

/// Whether the batch builds on no earlier batch of any site.
fn do_all_sites_start(context: &InputContext) -> bool {
    context.entry.basis == Basis::Whole || context.entry.follows.is_none_or(|batch| batch == 0)
}

fn sends_all_rows(context: &InputContext, site: &str) -> bool {
    let span = context.provenance.agents.get(site);
    do_all_sites_start(context) || span.is_some_and(|span| span.from_start || span.reloads)
}

/// Lists the sites of the rows named `alias` in `FROM {rows}`. There are none if the input does not say whose its rows are.
async fn list_sites(
    target: &mut Target<'_, '_>,
    stage: &Stage,
    alias: &str,
    rows: &str,
) -> Result<Vec<String>> {
    let Some(column) = &stage.site else { return Ok(Vec::new()) };
    let mut senders = target.session.compared_sites.clone();
    senders.extend(target.context.provenance.agents.keys().cloned());
    let values = format!("SELECT DISTINCT {alias}.{SITE} FROM {rows}");
    agents_among(target.session, &Vec::from_iter(senders), column, &values).await
}

/// The fault for `sites` that have the same key. It blames those that send all their rows. Among later batches, the one
/// that is loaded last wins, so a load with `missing: skip` may still take those one by one.
fn same_key_fault(target: &Target<'_, '_>, stage: &Stage, mut sites: Vec<String>) -> Fault {
    let other_fix = match &target.load.latest_by {
        _ if target.load.of_changes => "",
        Some(_) => ", or choose a `latest_by` that tells the rows apart, and that the target keeps",
        None => ", or say which row wins with a `latest_by` that the target keeps",
    };
    let key = stage.key.columns.join(", ");
    let fault =
        fault!(Refused, "two sites have the same key ({key}), so the load cannot tell which row to take")
            .with_hint(format!("add `_agent` to the load's `key` and to the target's own key{other_fix}"))
            .needing_reset(None);
    if sites.is_empty() {
        return fault;
    }
    sites.sort_unstable();
    let fault = fault.within(name_agents(&sites));
    sites.retain(|site| sends_all_rows(target.context, site));
    if sites.is_empty() { fault } else { fault.blaming_sites(SiteBlame::Agents(sites)) }
}
