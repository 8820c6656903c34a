//! An attempt's access to work tables: reading its inputs, and storing tables of its own.
//!
//! A work table holds one table, or several named ones. Its rows are in Parquet segments, which a manifest lists.
//! Storing the manifest *seals* the work table. A manifest has a `Part` for each table, whereas an input has an
//! `InputPart` for each agent that wrote it.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_connector::OldColumns;
use rowferry_connector::sink::{SegmentOffer, list_agents};
use rowferry_core::{Fault, Meter, Result, ResultStream, counted, fault};
use rowferry_data::Rows;
use rowferry_mapping::{Files, Table};
use rowferry_proto::v1;
use rowferry_worktable::{
    Contents, Manifest, Part, Segment, SegmentInfo, TableId, TableKind, WorkTables, decode, encode, fetch,
};

use super::context::Attempt;
use super::gather;
use super::input_table::InputTable;
use super::shapes::{self, Site, Sorting};

/// An input from a fleet, which is all agents that match a pattern, has a work table for each agent. This many of their
/// manifests are fetched at once.
const MANIFESTS_AT_ONCE: usize = 16;

/// Rows to store, with their table's name if it is one of several.
pub(super) type NamedRows = (Option<String>, Rows);

/// Opens the tables of each of the step's inputs, in the assignment's order. The pieces of a table are united.
pub(super) async fn open_inputs(attempt: &Attempt) -> Result<Vec<Vec<InputTable>>> {
    try_join_all(attempt.assignment.inputs.iter().map(|input| open_input(attempt, input))).await
}

/// Opens the tables of a step that has a single input, as a load has.
pub(super) async fn open_only_input(attempt: &Attempt) -> Result<Vec<InputTable>> {
    Ok(open_inputs(attempt).await?.pop().unwrap_or_default())
}

/// Opens one input, and unites its tables by name.
async fn open_input(attempt: &Attempt, input: &v1::StepInput) -> Result<Vec<InputTable>> {
    // The tables of `verify` are messages, which keep their order and may share a name.
    if attempt.purpose() == v1::Purpose::Verify {
        return Ok(open_parts(attempt, input).await?.into_iter().flat_map(|(_, tables)| tables).collect());
    }
    let tables = shapes::sort_by_shape(open_sites(attempt, input).await?, &Sorting::BY_NAME).await?;
    tables.iter().map(|groups| shapes::unite(groups)).collect()
}

/// Opens the tables that each site has in one input, or each of several consecutive batches.
pub(super) async fn open_sites(attempt: &Attempt, input: &v1::StepInput) -> Result<Vec<Site>> {
    note_absent_agents(attempt, input);
    let mut sites = Vec::new();
    for (agent, tables) in open_parts(attempt, input).await? {
        // Only the parts of a fleet name their agents.
        if let Some(agent) = agent {
            sites.push(
                tables.into_iter().map(|table| gather::as_piece(table, &agent)).collect::<Result<_>>()?,
            );
            continue;
        }
        let mut spans = tables.iter().flat_map(|table| table.provenance.agents.values());
        if !sites.is_empty() && spans.any(|span| span.reloads) {
            return Err(fault!(Internal, "a snapshot cannot be appended to the batch before it"));
        }
        sites.extend(split_by_site(tables));
    }
    Ok(sites)
}

/// Splits the output of a map, which has a part for each shape of a table, into the tables that belong together.
fn split_by_site(mut tables: Vec<InputTable>) -> Vec<Site> {
    // A single table may be a query's, which has the columns of all sites together. No site is to blame for those.
    if let [only] = &mut tables[..] {
        only.sites.clear();
    }
    let mut sites: Vec<Site> = Vec::new();
    for table in tables {
        let belongs = |site: &&mut Site| {
            site.first().is_some_and(|first| first.sites == table.sites)
                && site.iter().all(|other| other.name != table.name)
        };
        match sites.iter_mut().find(belongs) {
            Some(site) => site.push(table),
            None => sites.push(vec![table]),
        }
    }
    sites
}

/// Tells the user which agents' rows a step that waits for all of them has to do without.
fn note_absent_agents(attempt: &Attempt, input: &v1::StepInput) {
    if input.absent_agents.is_empty() {
        return;
    }
    let present = input.parts.iter().filter(|part| part.agent.is_some()).count();
    let all = counted(present + input.absent_agents.len(), "agent");
    let absent = list_agents(&input.absent_agents);
    let mut note = format!("made from {present} of {all}, without {absent}");
    if present == 0 {
        // A map has united the agents' rows already.
        note = format!("made without {absent}");
    }
    if attempt.assignment.inputs.len() > 1 {
        note = format!("input `{}`: {note}", input.name);
    }
    attempt.whole.meter.note(note);
}

/// Opens each part of one input with its agent's name, without the tables that a reset has given up.
async fn open_parts(
    attempt: &Attempt,
    input: &v1::StepInput,
) -> Result<Vec<(Option<String>, Vec<InputTable>)>> {
    let mut parts = Vec::new();
    for chunk in input.parts.chunks(MANIFESTS_AT_ONCE) {
        let open_part = async |part: &v1::InputPart| {
            let mut tables = open_part_of_agent(attempt, &input.name, part).await?;
            tables.retain(|table| table.name.as_ref().is_none_or(|name| !part.without_tables.contains(name)));
            let renames = rowferry_job::Renames(part.rename.clone());
            tables.iter_mut().try_for_each(|table| super::rename::catch_up(table, &renames))?;
            Ok::<_, Fault>((part.agent.clone(), tables))
        };
        parts.extend(try_join_all(chunk.iter().map(open_part)).await?);
    }
    Ok(parts)
}

/// Opens one part's work table. If that is lost, the fault blames the part's agent.
async fn open_part_of_agent(
    attempt: &Attempt,
    sql_name: &str,
    part: &v1::InputPart,
) -> Result<Vec<InputTable>> {
    open(attempt, sql_name, part.work_table.parse()?).await.map_err(|fault| match &part.agent {
        Some(agent) => gather::blame_if_lost(fault, agent),
        None => fault,
    })
}

/// Opens the tables of one work table, which a map's SQL knows as `sql_name`. Only a pipelined load (`head_start`) may
/// open a work table that is still being written.
pub(super) async fn open(attempt: &Attempt, sql_name: &str, id: TableId) -> Result<Vec<InputTable>> {
    let store = &attempt.work_tables;
    let id = id.read_by(attempt.assignment.agent.parse()?);
    let growing = if attempt.assignment.head_start { store.growing(&id) } else { None };
    let Manifest { contents, parts } = match &growing {
        Some(growing) => growing.outline.clone(),
        None => store.manifest(&id).await?,
    };
    let mut inputs = Vec::new();
    for part in parts {
        let schema = attempt.connections.registry().with_column_facts(part.arrow_schema()?)?;
        let bytes = part.decoded_bytes();
        let (row_count, digest) = match &growing {
            Some(growing) => (Arc::clone(&growing.rows), Arc::clone(&growing.digest)),
            None => (Arc::new(part.rows.into()), Arc::new(part.digest().into())),
        };
        let Part { name, gaps, provenance, key, rows, segments, .. } = part;
        // A cluster reads the segments itself, by their URLs.
        let url = |info: &SegmentInfo| attempt.host.link.work_store()?.url_of(&id, *info);
        let files = vec![Files { constant: None, urls: segments.iter().filter_map(url).collect() }];
        // The scan puts each segment here, so that a Parquet target can copy it without encoding it again.
        let offer = SegmentOffer::default();
        let scan = {
            let store = Arc::clone(store);
            let id = id.clone();
            let growing = growing.clone();
            let schema = Arc::clone(&schema);
            let offer = offer.clone();
            Arc::new(move |columns, batch_rows| {
                let listed = match &growing {
                    Some(growing) => {
                        let store = Arc::clone(&store);
                        let id = id.clone();
                        growing.segments(Box::pin(async move { store.manifest(&id).await }))
                    }
                    None => stream::iter(segments.clone()).map(Ok).boxed(),
                };
                let offer = offer.clone();
                let fetched = fetch(Arc::clone(&store), id.clone(), listed).inspect_ok(move |segment| {
                    offer.push(segment.info().index, segment.bytes(), segment.info().rows);
                });
                Ok(decode(Arc::clone(&schema), columns, batch_rows, fetched.boxed()))
            })
        };
        let table = Table { within: None, name: sql_name.into(), schema, key, rows, bytes, scan, files };
        let sites =
            if provenance.of_fleet { provenance.agents.keys().cloned().collect() } else { Vec::new() };
        inputs.push(InputTable {
            name,
            table,
            gaps,
            contents,
            provenance,
            sites,
            is_converted: false,
            row_count,
            digest,
            segments: Some(offer),
        });
    }
    Ok(inputs)
}

/// Stores segments two at a time, and yields each, in order, once it is stored. A segment comes with the index of
/// its table. This does not seal the work table.
pub(super) fn put_segments(
    store: &Arc<dyn WorkTables>,
    id: &TableId,
    segments: ResultStream<(usize, Segment)>,
) -> ResultStream<(usize, SegmentInfo)> {
    let store = Arc::clone(store);
    let id = id.clone();
    let put = move |(index, segment): (usize, Segment)| {
        let store = Arc::clone(&store);
        let id = id.clone();
        async move {
            store.put(&id, &segment).await?;
            Ok((index, segment.info()))
        }
    };
    segments.map_ok(put).try_buffered(2).boxed()
}

/// Stores and seals tables that no step of the job reads, such as rejects. Returns the number of their rows.
pub(super) async fn store_and_seal(
    attempt: &Attempt,
    kind: TableKind,
    tables: Vec<NamedRows>,
) -> Result<u64> {
    let id = kind.of(&attempt.lease);
    let mut parts = Vec::new();
    let mut meters = Vec::new();
    let mut streams = Vec::new();
    for (index, (name, rows)) in tables.into_iter().enumerate() {
        parts.push(Part::new(name, &rows.schema, rows.key.clone())?);
        meters.push(Meter::default());
        let rows = rows.metered(&meters[index]);
        // Encoding starts only when the table's turn has come.
        let segments = stream::once(async { encode(rows) }).flatten();
        streams.push(segments.map_ok(move |segment| (index, segment)).boxed());
    }
    let segments = stream::iter(streams).flatten().boxed();
    let stored: Vec<_> = put_segments(&attempt.work_tables, &id, segments).try_collect().await?;
    for (index, info) in stored {
        parts[index].rows = meters[index].counts().read;
        parts[index].segments.push(info);
    }
    let manifest = Manifest { contents: Contents::Full, parts };
    attempt.work_tables.seal(&id, &manifest).await?;
    Ok(manifest.rows())
}
