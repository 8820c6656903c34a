//! The map step. A map is either one SQL query over its inputs, or `set` and `where` applied to each table of its
//! only input.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use futures::future::try_join_all;
use futures::{FutureExt, TryFutureExt};
use rowferry_core::{Code, Result, fault};
use rowferry_data::changes::{Provenance, Span};
use rowferry_data::{Rejects, Rows};
use rowferry_job::{Map, sql};
use rowferry_mapping::{Cluster, Table};
use rowferry_worktable::{Contents, Gaps, WorkStore};

use super::by_shape::{self, GroupWork};
use super::changes;
use super::context::{Attempt, TableWork};
use super::deliver::{PendingTable, TableRows, deliver};
use super::input_table::{InputTable, find_table};
use super::shapes::{self, Likeness, ShapeGroup, Site, Sorting, blame_shape};
use super::work_tables::open_sites;
use crate::output::StepOutput;

const TABLES_AT_ONCE: usize = 2;

/// One table that the map produces, with the tables that it is computed from.
struct MappedTable {
    work: TableWork,
    inputs: Vec<InputTable>,
    /// Whether sites with other columns have their rows of this table in another part of the output.
    has_other_groups: bool,
}

/// Computes the map's tables from its inputs, and stores them as a work table.
pub(super) async fn run(attempt: &Attempt, map: &Map) -> Result<StepOutput> {
    let mut inputs =
        try_join_all(attempt.assignment.inputs.iter().map(|input| open_sites(attempt, input))).await?;
    let is_partial =
        |sites: &&Vec<Site>| sites.iter().flatten().any(|table| table.contents != Contents::Full);
    let partial_inputs = inputs.iter().filter(is_partial).count();
    let mut outputs = Vec::new();
    match map {
        Map::Sql { query, .. } => {
            let tables = tables_in_query(attempt, query, &inputs).await?;
            outputs = divide_query(attempt, &tables)?;
        }
        Map::Shape { .. } | Map::Route(_) => {
            let groups = by_shape::divide(attempt, inputs.pop().unwrap_or_default()).await?;
            for GroupWork { work, input, has_other_groups } in groups {
                outputs.push(MappedTable { work, inputs: vec![input], has_other_groups });
            }
        }
    }
    if partial_inputs > 1 {
        let note =
            "several inputs have only new rows, so a join of them does not find the rows of earlier runs";
        attempt.whole.meter.note(note.into());
    }
    let is_row_by_row = matches!(map, Map::Shape { .. });
    let of_changes = is_row_by_row
        && outputs.iter().flat_map(|output| &output.inputs).any(|input| input.contents == Contents::Changes);
    let contents = if partial_inputs == 0 {
        Contents::Full
    } else if of_changes {
        Contents::Changes
    } else {
        Contents::Delta
    };
    let pending = outputs.iter().map(|output| pending_table(attempt, map, output, of_changes)).collect();
    let output = deliver(attempt, pending, TABLES_AT_ONCE, contents).await?;
    let has_several_shapes = outputs.iter().any(|output| output.has_other_groups);

    // A query may scan an input twice or stop early, so the rows that it was given count as read.
    for MappedTable { work, inputs, .. } in outputs {
        let read: u64 = inputs.iter().map(|input| input.table.rows).sum();
        work.meter.update(|counts| {
            counts.read = read;
            counts.skipped =
                if is_row_by_row { read.saturating_sub(counts.written + counts.rejected) } else { 0 };
        });
    }
    Ok(StepOutput { has_several_shapes, ..output })
}

/// Lists the runs of a query, given the groups of each table that it reads. Usually there is one, on their union.
///
/// A *round* has only the sites that happen to be ready, and what becomes of a site's rows must not depend on those. So
/// in a round, the query runs once for each group.
fn divide_query(attempt: &Attempt, tables: &[Vec<ShapeGroup>]) -> Result<Vec<MappedTable>> {
    let united = tables.iter().map(|groups| shapes::unite(groups)).collect::<Result<Vec<_>>>()?;
    let differing = tables.iter().position(|groups| groups.len() > 1);
    let (Some(index), true) = (differing, attempt.assignment.in_round) else {
        return Ok(vec![MappedTable {
            work: attempt.whole.clone(),
            inputs: united,
            has_other_groups: false,
        }]);
    };
    // This blames no site, so the coordinator halves the round until its sites are alike.
    if united.iter().filter(|table| table.provenance.of_fleet).count() > 1 {
        return Err(fault!(SchemaMismatch, "the query reads several tables of sites whose columns differ")
            .with_hint("make them alike with `columns` and `types`"));
    }
    let mut outputs = Vec::new();
    let mut rows_before = 0;
    for group in &tables[index] {
        let mut inputs = united.clone();
        inputs[index] = group.input.clone();
        outputs.push(MappedTable {
            work: attempt.whole.for_group(rows_before),
            inputs,
            has_other_groups: true,
        });
        rows_before += group.input.table.rows;
    }
    Ok(outputs)
}

/// Sets up the computation of one table. `of_changes` says that its input is the inserts, updates and deletes that a
/// journal has read from a database's log.
fn pending_table(attempt: &Attempt, map: &Map, output: &MappedTable, of_changes: bool) -> PendingTable {
    let gaps = output.inputs.iter().map(|input| input.gaps).fold(Gaps::default(), Gaps::and);
    let provenance = match (map, &output.inputs[..]) {
        (Map::Shape { .. }, [input]) => input.provenance.clone(),
        _ => query_provenance(attempt, &output.inputs),
    };
    let sites = match (map, &output.inputs[..]) {
        (Map::Shape { .. }, [input]) => input.sites.clone(),
        _ => Vec::new(),
    };
    let has_other_groups = output.has_other_groups;
    let is_converted = output.inputs.iter().any(|input| input.is_converted);
    let attempt = attempt.clone();
    let map = map.clone();
    let rejects = output.work.rejects.clone();
    let mut tables: Vec<Table> = output.inputs.iter().map(|input| input.table.clone()).collect();
    let rows = async move {
        let mapper = &attempt.host.mapper;
        let rows = match map {
            Map::Shape { set, filter } if of_changes && let Some(table) = tables.pop() => {
                changes::map_changes(mapper, table, set, filter.as_deref(), &rejects).await?
            }
            Map::Sql { engine: Some(_), .. } if is_converted => {
                return Err(fault!(
                    SchemaMismatch,
                    "the sites' columns differ, and a cluster reads their files as they are"
                )
                .with_hint("make them alike with `columns` and `types`, or remove `engine`"));
            }
            Map::Sql { query, engine: Some(engine) } => {
                run_on_cluster(&attempt, &engine, &query, tables, &rejects).await?
            }
            map => mapper.run(&map, tables, &rejects).await?,
        };
        Ok(TableRows { rows, gaps, provenance, risks: Vec::new(), resumption: None })
    };
    let rows = rows.map_err(move |fault| blame_shape(fault, &sites, has_other_groups));
    PendingTable { work: output.work.clone(), rows: rows.boxed() }
}

/// Runs a query on the cluster that the connection `engine` names.
async fn run_on_cluster(
    attempt: &Attempt,
    engine: &str,
    query: &str,
    tables: Vec<Table>,
    rejects: &Rejects,
) -> Result<Rows> {
    if !attempt.host.link.work_store().is_some_and(WorkStore::is_shared) {
        return Err(fault!(BadConfig, "a cluster reads work tables from a shared store")
            .with_hint("give --work to the coordinator, and to the agent that runs the map"));
    }
    let cluster = Cluster::connect(attempt.connections.get(engine)?.cluster_for_maps()?).await?;
    attempt.host.mapper.run_on(cluster, query, tables, rejects).await
}

/// Says whose rows a query's result holds. An input may come from a fleet, which is all agents that match a pattern.
/// Then the result is known to be complete for some agents only if all inputs come from just those agents. Otherwise it
/// names none.
fn query_provenance(attempt: &Attempt, inputs: &[InputTable]) -> Provenance {
    let mut provenance = attempt.provenance(None, Span::default());
    let mut fleets =
        inputs.iter().filter(|input| input.provenance.of_fleet).map(|input| input.provenance.agents.keys());
    let Some(first) = fleets.next() else { return provenance };
    provenance.of_fleet = true;
    provenance.agents.clear();
    if fleets.all(|other| other.eq(first.clone())) {
        provenance.agents.extend(first.map(|agent| (agent.clone(), query_span(agent, inputs))));
    }
    provenance
}

/// Says what a query's rows from one agent of a fleet build on. They build on nothing if those of no input do.
fn query_span(agent: &str, inputs: &[InputTable]) -> Span {
    let mut spans: Vec<&Span> = Vec::new();
    for input in inputs.iter().filter(|input| input.contents != Contents::Full) {
        let Provenance { agents, of_fleet, .. } = &input.provenance;
        spans.extend(agents.iter().filter(|(name, _)| !of_fleet || *name == agent).map(|(_, span)| span));
    }
    let from_start = !spans.is_empty() && spans.iter().all(|span| span.from_start && !span.is_reread);
    Span { from_start, ..Span::default() }
}

/// Finds the groups of each table that a query reads, and gives them the name that the query uses for it.
async fn tables_in_query(
    attempt: &Attempt,
    query: &str,
    inputs: &[Vec<Site>],
) -> Result<Vec<Vec<ShapeGroup>>> {
    let likeness = if attempt.assignment.in_round { Likeness::Values } else { Likeness::Exact };
    let mut tables = Vec::new();
    for read in sql::tables_read(query)? {
        let Some(index) = attempt.assignment.inputs.iter().position(|input| input.name == read.step) else {
            return Err(fault!(Internal, "the map lacks its input `{}`", read.step));
        };
        let pieces = find_pieces(&inputs[index], read.table.as_deref())
            .map_err(|fault| fault.within(format_args!("`{}`", read.step)))?;
        // The pieces are one table, whatever their sites call it.
        let sorting = Sorting { identify: &|_| Ok(None), keeps_names: false, likeness };
        let [groups] = &shapes::sort_by_shape(pieces, &sorting).await?[..] else {
            let name = read.table.unwrap_or_default();
            return Err(
                fault!(BadSql, "several schemas have a table `{name}`").with_hint("name its schema too")
            );
        };
        let mut groups = groups.clone();
        if let Some(name) = &read.table {
            for group in &mut groups {
                group.input.table.within = Some(read.step.clone());
                group.input.table.name.clone_from(name);
            }
        }
        tables.push(groups);
    }
    Ok(tables)
}

/// Returns what each site has of the table that a query calls `wanted`, or else of the input's only table.
fn find_pieces(sites: &[Site], wanted: Option<&str>) -> Result<Vec<Site>> {
    let mut pieces = Vec::new();
    let mut not_found = fault!(Corrupt, "the work table is empty");
    for site in sites {
        let index = match wanted {
            Some(name) => find_table(name, site.iter().filter_map(|input| input.name.as_deref())),
            None => Ok(0),
        };
        match index {
            Ok(index) => pieces.extend(site.get(index).map(|piece| vec![piece.clone()])),
            Err(fault) if fault.code == Code::NotFound => not_found = fault,
            Err(fault) => return Err(fault),
        }
    }
    if pieces.is_empty() { Err(not_found) } else { Ok(pieces) }
}
