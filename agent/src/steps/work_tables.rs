//! An attempt's access to work tables: reading its inputs, and storing tables of its own.
//!
//! A work table holds one table, or several named ones. Its rows are in Parquet segments, which a manifest lists.
//! Storing the manifest *seals* the work table. A manifest has a `Part` for each table, whereas an input has an
//! `InputPart` for each agent that wrote it.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_connector::OldColumns;
use rowferry_connector::sink::SegmentOffer;
use rowferry_core::{Fault, Meter, Result, ResultStream};
use rowferry_data::Rows;
use rowferry_mapping::{Files, Table};
use rowferry_proto::v1;
use rowferry_worktable::{
    Contents, Manifest, Part, Segment, SegmentInfo, TableId, TableKind, WorkTables, decode, encode, fetch,
};

use super::context::Attempt;
use super::gather;
use super::input_table::InputTable;

/// An input from a fleet, which is all agents that match a pattern, has a work table for each agent. This many of their
/// manifests are fetched at once.
const MANIFESTS_AT_ONCE: usize = 16;

/// Rows to store, with their table's name if it is one of several.
pub(super) type NamedRows = (Option<String>, Rows);

/// Opens the tables of each of the step's inputs, in the assignment's order.
pub(super) async fn open_inputs(attempt: &Attempt) -> Result<Vec<Vec<InputTable>>> {
    try_join_all(attempt.assignment.inputs.iter().map(|input| open_input(attempt, input))).await
}

/// Opens the tables of a step that has a single input, as a load has.
pub(super) async fn open_only_input(attempt: &Attempt) -> Result<Vec<InputTable>> {
    Ok(open_inputs(attempt).await?.pop().unwrap_or_default())
}

/// Opens the tables of one input, without those that a reset has given up. A fleet's tables are united by name.
async fn open_input(attempt: &Attempt, input: &v1::StepInput) -> Result<Vec<InputTable>> {
    let mut parts = Vec::new();
    for chunk in input.parts.chunks(MANIFESTS_AT_ONCE) {
        let open_part = async |part: &v1::InputPart| {
            let mut tables = open(attempt, &input.name, part.work_table.parse()?).await?;
            tables.retain(|table| table.name.as_ref().is_none_or(|name| !part.without_tables.contains(name)));
            Ok::<_, Fault>((part.agent.clone(), tables))
        };
        parts.extend(try_join_all(chunk.iter().map(open_part)).await?);
    }
    // Only the parts of a fleet name their agents.
    if let Some((_, tables)) = parts.pop_if(|(agent, _)| agent.is_none()) {
        return Ok(tables);
    }
    gather::unite(parts.into_iter().map(|(agent, tables)| (agent.unwrap_or_default(), tables)).collect())
}

/// Opens the tables of one work table, which a map's SQL knows as `sql_name`. Only a pipelined load (`head_start`) may
/// open a work table that is still being written.
pub(super) async fn open(attempt: &Attempt, sql_name: &str, id: TableId) -> Result<Vec<InputTable>> {
    let store = &attempt.work_tables;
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
        inputs.push(InputTable {
            name,
            table,
            gaps,
            contents,
            provenance,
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
