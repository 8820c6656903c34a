//! Unites the work tables of a *fleet*, which is all agents that match a pattern. A transfer runs on each of them, and
//! later steps read all their rows as one table, with the agent's name in the added column `_agent`. Consecutive
//! batches of one transfer are united in the same way.
//!
//! A work table holds a step's output rows. A *piece* is what one agent, or one batch, has of a table.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_connector::sink::name_agents;
use rowferry_core::{Code, Fault, OrFault, Result, SiteBlame, fault};
use rowferry_data::changes::Provenance;
use rowferry_data::{Rows, Tags, build_batch, union};
use rowferry_job::TableName;
use rowferry_mapping::{Files, Scan, Table};
use rowferry_worktable::Gaps;

use super::input_table::{InputTable, combined_digest};

pub(super) const AGENT: &str = "_agent";

/// Adds the column `_agent` to one agent's rows, so that they look as later steps will see them.
pub(super) fn add_agent_column(rows: Rows, agent: String) -> Result<Rows> {
    let schema = schema_with_agent(&rows.schema)?;
    Ok(rows.map_batches(schema, move |batch, _| {
        Ok(batch.columns().iter().cloned().chain([agent_column(&agent, batch)]).collect())
    }))
}

/// Makes one agent's table a piece of the fleet's. It gets the column `_agent`, and so does its key.
pub(super) fn as_piece(input: InputTable, agent: &str) -> Result<InputTable> {
    let InputTable { table, provenance, .. } = input;
    let schema = schema_with_agent(&table.schema).map_err(|fault| blame_agent(fault, agent))?;
    let mut key = table.key.clone();
    if !key.is_empty() {
        key.insert(0, AGENT.into());
    }
    let urls = table.files.iter().flat_map(|files| files.urls.clone()).collect();
    let files = vec![Files { constant: Some((AGENT.into(), agent.into())), urls }];
    let scan = scan_with_agent(Arc::clone(&table.scan), Arc::clone(&schema), agent.into());
    let span = provenance.agents.values().next().copied().unwrap_or_default();
    Ok(InputTable {
        table: Table { schema, key, scan, files, ..table },
        provenance: Provenance { agents: [(agent.into(), span)].into(), of_fleet: true, ..provenance },
        sites: vec![agent.into()],
        segments: None,
        ..input
    })
}

/// Blames a work table that is missing or damaged on its agent. Any other fault is not that agent's own.
pub(super) fn blame_if_lost(fault: Fault, agent: &str) -> Fault {
    if matches!(fault.code, Code::NotFound | Code::Corrupt) { blame_agent(fault, agent) } else { fault }
}

fn blame_agent(fault: Fault, agent: &str) -> Fault {
    let agents = vec![agent.to_owned()];
    fault.within(name_agents(&agents)).blaming_sites(SiteBlame::Agents(agents))
}

/// Makes one table of pieces, which has their rows in order and the [`union`] of their columns.
pub(super) fn unite(mut pieces: Vec<InputTable>) -> Result<InputTable> {
    // A single piece may still be growing, so its counts must stay the shared ones.
    if pieces.len() == 1
        && let Some(only) = pieces.pop()
    {
        return Ok(only);
    }
    let first = pieces.first().cloned().ok_or_else(|| fault!(Corrupt, "the work table is empty"))?;
    let schemas: Vec<SchemaRef> = pieces.iter().map(|piece| Arc::clone(&piece.table.schema)).collect();
    let schema = union::united_schema(&schemas);
    let keys = pieces.iter().map(|piece| union::key_in(&schema, &piece.table.schema, &piece.table.key));
    let key = union::common_key(keys);
    let rows: u64 = pieces.iter().map(|piece| piece.table.rows).sum();
    let bytes = pieces.iter().map(|piece| piece.table.bytes).sum();
    let with_rows = || pieces.iter().filter(|piece| piece.table.rows > 0);
    let files = with_rows().flat_map(|piece| piece.table.files.clone()).collect();
    let scan = scan_in_turn(with_rows().map(|piece| scan_as(piece, &schema)).collect());
    Ok(InputTable {
        name: common_name(&pieces)?,
        is_converted: with_rows()
            .any(|piece| piece.is_converted || !has_columns_of(&piece.table.schema, &schema)),
        gaps: pieces.iter().map(|piece| piece.gaps).fold(Gaps::default(), Gaps::and),
        contents: first.contents,
        provenance: common_provenance(first.provenance, &pieces),
        sites: pieces.iter().flat_map(|piece| piece.sites.clone()).collect(),
        row_count: Arc::new(rows.into()),
        digest: combined_digest(&pieces),
        segments: None,
        table: Table { schema, key, rows, bytes, scan, files, ..first.table },
    })
}

/// Returns a scan of `piece` that gives the columns of `schema`.
pub(super) fn scan_as(piece: &InputTable, schema: &SchemaRef) -> Scan {
    let Table { schema: own, scan, .. } = piece.table.clone();
    if own.fields() == schema.fields() {
        return scan;
    }
    let sources = union::sources(&own, schema);
    let schema = Arc::clone(schema);
    let sites = piece.sites.clone();
    Arc::new(move |columns: Vec<usize>, batch_rows| {
        let mut scanned: Vec<usize> = columns.iter().filter_map(|column| sources[*column]).collect();
        scanned.sort_unstable();
        let positions = columns.iter().map(|column| scanned.binary_search(&sources[*column]?).ok()).collect();
        let rows =
            Rows { schema: project(&own, &scanned)?, key: Vec::new(), batches: scan(scanned, batch_rows)? };
        let sites = sites.clone();
        let name_sites = move |fault: Fault| {
            if fault.code == Code::BadValue && !sites.is_empty() {
                fault.within(name_agents(&sites))
            } else {
                fault
            }
        };
        Ok(union::conform(rows, project(&schema, &columns)?, positions).batches.map_err(name_sites).boxed())
    })
}

/// Whether `own` has each column of `united` under the same name, and with values that need no conversion.
fn has_columns_of(own: &Schema, united: &Schema) -> bool {
    united
        .fields()
        .iter()
        .all(|field| own.field_with_name(field.name()).is_ok_and(|own| !union::needs_conversion(own, field)))
}

/// Returns the name of the pieces' table. It has no schema if the sites keep the table in different ones.
fn common_name(pieces: &[InputTable]) -> Result<Option<String>> {
    let Some(name) = pieces.first().and_then(|first| first.name.as_ref()) else { return Ok(None) };
    if pieces.iter().all(|piece| piece.name.as_ref() == Some(name)) {
        return Ok(Some(name.clone()));
    }
    Ok(Some(TableName { schema: None, ..name.parse()? }.written()))
}

/// Adds the agents of all pieces to the first one's provenance. Among one agent's batches, the first says what they
/// build on, and the last truncate counts.
fn common_provenance(mut provenance: Provenance, pieces: &[InputTable]) -> Provenance {
    for (agent, span) in pieces.iter().flat_map(|piece| &piece.provenance.agents) {
        let common = provenance.agents.entry(agent.clone()).or_insert(*span);
        common.truncated = span.truncated.or(common.truncated);
    }
    provenance
}

/// Appends the column `_agent`, and refuses a source that has a column of that name.
fn schema_with_agent(schema: &Schema) -> Result<SchemaRef> {
    if schema.field_with_name(AGENT).is_ok() {
        return Err(fault!(
            SchemaMismatch,
            "the source has a column `{AGENT}`, which a pattern of agents adds"
        )
        .with_hint("leave it out with `columns`"));
    }
    let mut fields = schema.fields().to_vec();
    // The column is never NULL, and is tagged as one that rowferry has filled with agents' names.
    fields.push(Arc::new(Field::new(AGENT, DataType::Utf8, false).with_agent_names(true)));
    Ok(Arc::new(Schema::new(fields)))
}

fn agent_column(agent: &str, batch: &RecordBatch) -> ArrayRef {
    Arc::new(StringArray::new_repeated(agent, batch.num_rows()))
}

fn project(schema: &Schema, columns: &[usize]) -> Result<SchemaRef> {
    Ok(Arc::new(schema.project(columns).or_fault(Code::Internal, "pick columns")?))
}

/// Extends the scan of an agent's own table to `schema`, whose last column is `_agent`.
fn scan_with_agent(scan: Scan, schema: SchemaRef, agent: String) -> Scan {
    Arc::new(move |mut columns: Vec<usize>, batch_rows| {
        let wanted = project(&schema, &columns)?;
        let wants_agent = columns.pop_if(|last| *last + 1 == schema.fields().len()).is_some();
        let agent = agent.clone();
        let extend = move |batch: Result<RecordBatch>| {
            let batch = batch.map_err(|fault| blame_if_lost(fault, &agent))?;
            let mut columns = batch.columns().to_vec();
            if wants_agent {
                columns.push(agent_column(&agent, &batch));
            }
            build_batch(&wanted, columns, batch.num_rows())
        };
        Ok(scan(columns, batch_rows)?.map(extend).boxed())
    })
}

/// Runs one scan after the other.
fn scan_in_turn(scans: Vec<Scan>) -> Scan {
    Arc::new(move |columns: Vec<usize>, batch_rows| {
        let scans = scans.clone();
        let indexes = stream::iter(0..scans.len());
        Ok(indexes.map(move |index| scans[index](columns.clone(), batch_rows)).try_flatten().boxed())
    })
}
