//! How a load's target is addressed: for one of several tables, for reading it back, and in the ledger. The *ledger* is
//! the target's own record of the last batch that each load has committed there.

use rowferry_connector::sink::PendingLedgerEntry;
use rowferry_core::{Result, SiteBlame, fault};
use rowferry_job::{Destination, Format, Load, LoadType, Origin, Transfer};
use rowferry_proto::v1::Purpose;

use super::context::Attempt;
use super::gather;
use super::shapes::{self, Likeness, ShapeGroup, Sorting};
use super::work_tables::open_sites;

/// Opens a load's input, and returns the groups of the rows for each target. Sites may call a table by different names,
/// such as `public.sales` and `shop.sales`, so the name of its target says which are the same.
pub(super) async fn open_groups(attempt: &Attempt, load: &Load) -> Result<Vec<Vec<ShapeGroup>>> {
    let input = attempt.assignment.inputs.last().ok_or_else(|| fault!(Internal, "a load needs an input"))?;
    let identify = |name: Option<&str>| Ok(Some(load_for_table(load, name)?.destination.name().to_owned()));
    // `latest_by` chooses among the rows of all sites that have a key, so they should reach the target together.
    let compares_sites = load.latest_by.is_some() && !load.key.iter().any(|part| part == gather::AGENT);
    let likeness = if compares_sites { Likeness::Names } else { Likeness::Exact };
    let sorting = Sorting { identify: &identify, keeps_names: load.script.is_some(), likeness };
    let mut tables = shapes::sort_by_shape(open_sites(attempt, input).await?, &sorting).await?;
    // A plan describes each target once. A keyed load that makes its target anew does not keep the sites' rows apart,
    // so it must see them all together.
    let of_fleet = tables.iter().flatten().any(|group| group.input.provenance.of_fleet);
    if attempt.purpose() == Purpose::Plan || of_fleet && !load.of_fleet && load.load_type.is_keyed() {
        for groups in &mut tables {
            *groups = vec![ShapeGroup { turn: 0, input: shapes::unite(groups)? }];
        }
    }
    Ok(tables)
}

/// Fails if the load takes some sites now and others later, and a later round would undo or refuse this one.
pub(super) fn check_may_load_in_rounds(attempt: &Attempt, load: &Load) -> Result<()> {
    let is_text_file = load.format().is_ok_and(Format::is_text) && !load.destination.name().ends_with('/');
    let replaces_all = load.load_type == LoadType::Replace && !load.of_fleet;
    if attempt.assignment.awaits_sites
        && (is_text_file || replaces_all || load.transient || load.require_empty)
    {
        return Err(fault!(Refused, "the target takes the rows of all sites at once")
            .blaming_sites(SiteBlame::NeedsAll));
    }
    Ok(())
}

/// Narrows a load to one of its input's tables, by putting that table's name into the destination's pattern.
pub(super) fn load_for_table(load: &Load, table: Option<&str>) -> Result<Load> {
    let Some(table) = table else { return Ok(load.clone()) };
    Ok(Load { destination: load.destination.of(&table.parse()?)?, ..load.clone() })
}

/// Makes a transfer that reads what a load's target holds.
pub(super) fn transfer_from_target(load: &Load) -> Transfer {
    let name = load.destination.name().to_owned();
    let is_table = matches!(load.destination, Destination::Table(_));
    let origin = if is_table { Origin::Table(name) } else { Origin::Files(name) };
    let mut options = load.options.clone();
    if let Ok(format) = load.format() {
        options = options.for_own_files(format);
    }
    Transfer {
        access_code: load.access_code,
        format: load.format,
        options,
        ..Transfer::whole(&load.connection, origin)
    }
}

/// The batch that the coordinator wants this attempt to record in the target's ledger. The parts that depend on the
/// input are still empty.
pub(super) fn ledger_entry(attempt: &Attempt) -> Result<PendingLedgerEntry> {
    let entry =
        attempt.assignment.ledger.clone().ok_or_else(|| fault!(Internal, "a load needs a ledger entry"))?;
    Ok(PendingLedgerEntry {
        run: entry.run.parse()?,
        stream: entry.stream,
        generation: entry.generation,
        batch: entry.batch,
        // This is set if an earlier attempt may have committed the batch without being able to report it.
        in_doubt: entry.in_doubt,
        follows: entry.follows,
        digest: Default::default(),
        attempt: attempt.lease.attempt,
        basis: Default::default(),
    })
}
