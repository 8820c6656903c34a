//! Reads one table of a transfer. The source's rows pass through `types`, `where`, `cursor`, `columns` and `rename`,
//! in that order. Before that, a cursor on a database proves that its *position*, the greatest value that it has read,
//! still holds. If the source was restored or replaced since, it does not, and the *history is lost*.
//!
//! Two filters find a cursor's new rows. For a database, the *gate* drops the rows that were sent before. The *tracker*
//! then finds the new position. Where no gate has done so, it also drops old rows, and knows those at the position by
//! their stored *boundary hashes*.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use indexmap::IndexMap;
use rowferry_connector::privacy::Masks;
use rowferry_connector::source::{Reading, Request, Source};
use rowferry_core::{Fault, Result, find_column, fingerprint};
use rowferry_data::{Rejects, Rows, changes};
use rowferry_job::{Cursor, OnGap, Origin, Transfer};
use rowferry_mapping::{Mapper, Table};
use rowferry_worktable::{Gaps, Part, Resumed, TableKind};

use super::position::{CursorProgress, ReadState, TableStart};
use crate::steps::changes::{check_filter, map_changes};
use crate::steps::columns::{apply_types, conversion_risks, select_columns};
use crate::steps::context::{Attempt, TableWork};
use crate::steps::cursor::{self, ColumnCursor, CursorRecord, ProvenPosition, TrackerTask};
use crate::steps::deliver::{Resumption, TableRows};
use crate::steps::rename::NewNames;

/// The context of a fault in a transfer's filter.
const WHERE: &str = "`where`";

/// Reads all rows of one table, as if the transfer had never run, and leaves no position.
pub(in crate::steps) async fn read_without_position(
    attempt: &Attempt,
    work: &TableWork,
    source: &dyn Source,
    request: Request,
) -> Result<TableRows> {
    Ok(read_whole(attempt, work, source, request).await?.sent)
}

/// All rows of a table, and what its source has said about them.
pub(in crate::steps) struct WholeTable {
    pub sent: TableRows,
    /// The columns as the source gave them.
    pub source_columns: SchemaRef,
    /// How the connection has masked them.
    pub masks: Masks,
}

/// Does what [`read_without_position`] does, and also describes the source's columns.
pub(in crate::steps) async fn read_whole(
    attempt: &Attempt,
    work: &TableWork,
    source: &dyn Source,
    request: Request,
) -> Result<WholeTable> {
    let (sent, state) = read(attempt, work, source, request, TableStart::default()).await?;
    Ok(WholeTable { sent, source_columns: state.columns, masks: state.masks })
}

/// Starts to read a table. The [`ReadState`] is complete only once the rows have been read to their end.
pub(super) async fn read(
    attempt: &Attempt,
    work: &TableWork,
    source: &dyn Source,
    mut request: Request,
    mut start: TableStart,
) -> Result<(TableRows, ReadState)> {
    let transfer = request.transfer.clone();
    request.rejects = work.rejects.clone();
    request.meter = work.meter.clone();
    // The cursor needs its column even if `columns` leaves it out.
    if let Some(Cursor::Column { name, .. }) = &transfer.cursor
        && !(transfer.columns.is_empty() || transfer.columns.contains(name))
    {
        request.transfer.columns.push(name.clone());
    }
    let has_cursor = start.follows_cursor && transfer.cursor.is_some() && !transfer.is_journal();
    let masks = source.masks(&request).await?;
    let Proof { proven, is_reloaded } = if has_cursor {
        prove_or_reload(work, source, &request, &mut start).await?
    } else {
        Proof::default()
    };
    let column_cursor = column_cursor(&transfer, &start);
    if has_cursor && transfer.cursor == Some(Cursor::Files) {
        request.known_files = Some(Arc::new(start.file_history()?));
    }
    request.since = column_cursor.as_ref().and_then(ColumnCursor::since);
    if let Some(proven) = &proven
        && let Some(since) = &mut request.since
    {
        proven.add_late_rows(since);
    }
    let resumption = resume(attempt, work, source, &mut request).await?;

    let Reading { mut rows, filtered, expected, files, withheld, mut span } = source.read(&request).await?;
    // `from_start` tells a load that these rows build on no earlier batch. A table that is only read again does build
    // on its earlier batches, which hold the rows that the source has since purged.
    let rereads = proven.as_ref().is_some_and(|proven| proven.rereads);
    span.from_start |= has_cursor && start.position.value.is_none() && !rereads;
    work.meter.update(|counts| counts.expected = expected);
    let mut risks = conversion_risks(&rows.schema, &transfer);
    let columns = Arc::clone(&rows.schema);
    if !transfer.key.is_empty() && (rows.key.is_empty() || !request.is_one_of_many) {
        for column in &transfer.key {
            let names = columns.fields().iter().map(|field| field.name().as_str());
            find_column(column, names).map_err(|fault| fault.within("`key`"))?;
        }
        rows.key.clone_from(&transfer.key);
    }
    // A source that has applied `where` itself says so.
    let filter = if filtered { None } else { transfer.filter.as_deref() };

    let boundary_hashes = match start.record {
        Some(CursorRecord::BoundaryHashes(hashes)) => Some(hashes),
        _ => None,
    };
    let tracker_task = match &proven {
        Some(proven) => proven.tracker_task(boundary_hashes, &start.position, &rows.schema),
        None => TrackerTask::FilterAndHash(boundary_hashes),
    };
    // Old rows are dropped before `types` and `where`, which would otherwise reject a bad one in every run.
    let mut gated = None;
    if let Some(cursor) = &column_cursor {
        if let Some(proven) = proven {
            let may_drop_rows = work.rejects.are_kept() || filter.is_some();
            let (unsent, gated_read) = proven.gate(rows, cursor, &request, may_drop_rows)?;
            rows = unsent;
            gated = Some(Box::new(gated_read));
        } else if work.rejects.are_kept() {
            rows = cursor.drop_old_rows(rows, transfer.types.get(&cursor.name).copied())?;
        }
    }
    rows = apply_types(rows, &transfer, work.rejects.handler())?;
    if let Some(filter) = filter {
        rows = apply_filter(&attempt.host.mapper, rows, filter, transfer.is_journal(), &work.rejects).await?;
    }
    let progress = if let Some(cursor) = column_cursor {
        let (new_rows, tracker) = cursor::track(cursor, rows, tracker_task, work.rejects.handler())?;
        rows = new_rows;
        CursorProgress::Column { tracker, gated }
    } else {
        let changed_files = files.filter(|files| request.known_files.as_deref() != Some(files));
        CursorProgress::Files(changed_files.map(Box::new))
    };

    rows = select_columns(rows, &output_columns(&transfer))?;
    let table = work.name.clone().or_else(|| attempt.action.table());
    let new_names = NewNames::at_source(&transfer, table.as_deref(), &rows.schema);
    for risk in &mut risks {
        risk.column = new_names.of(&risk.column);
    }

    let table_rows = TableRows {
        rows: new_names.apply(rows)?,
        gaps: Gaps { rejected: 0, withheld },
        provenance: attempt.provenance(table, span),
        risks,
        resumption,
    };
    Ok((table_rows, ReadState { table: work.name.clone(), columns, masks, progress, is_reloaded }))
}

/// The columns that the transfer sends, or none if it sends all. A journal always sends those that describe a change.
fn output_columns(transfer: &Transfer) -> Vec<String> {
    let mut columns = transfer.columns.clone();
    if transfer.is_journal() && !columns.is_empty() {
        columns.extend(changes::COLUMNS.map(String::from));
    }
    columns
}

/// Applies `where` to the rows. `of_changes` says that they are the inserts, updates and deletes from a change log.
async fn apply_filter(
    mapper: &Mapper,
    rows: Rows,
    filter: &str,
    of_changes: bool,
    rejects: &Rejects,
) -> Result<Rows> {
    let filtered = if of_changes {
        // The message of this check names `where` itself, so it gets no context.
        check_filter(&rows.schema, filter)?;
        map_changes(mapper, Table::once(rows), IndexMap::new(), Some(filter), rejects).await
    } else {
        mapper.filter(rows, filter, rejects).await
    };
    filtered.map_err(
        |fault| if fault.context.iter().any(|part| part == WHERE) { fault } else { fault.within(WHERE) },
    )
}

fn column_cursor(transfer: &Transfer, start: &TableStart) -> Option<ColumnCursor> {
    let Some(Cursor::Column { name, lookback }) = transfer.cursor.clone() else { return None };
    Some(ColumnCursor { name, lookback, position: start.position.clone() })
}

#[derive(Default)]
struct Proof {
    /// Only a column cursor on a database has a position that can be proven.
    proven: Option<ProvenPosition>,
    /// The position was given up, and the table is read from nothing.
    is_reloaded: bool,
}

/// Proves the position of a cursor's table. This sets `start` back to nothing if the table's columns have changed, or
/// if the proof fails and the transfer has `on_gap: reload`.
async fn prove_or_reload(
    work: &TableWork,
    source: &dyn Source,
    request: &Request,
    start: &mut TableStart,
) -> Result<Proof> {
    let table = work.name.as_deref();
    match prove(table, source, request, start).await {
        Err(fault) if fault.is_history_lost() && request.transfer.on_gap == OnGap::Reload => {
            let cause = fault.reset.and_then(|advice| advice.lost_history).unwrap_or_default();
            work.meter.note(format!("{cause}, so it was read again from the start"));
            *start = TableStart::from_nothing();
            Ok(Proof { proven: prove(table, source, request, start).await?, is_reloaded: true })
        }
        Ok(Some(proven)) if proven.rereads => {
            *start = TableStart::from_nothing();
            Ok(Proof { proven: Some(proven), is_reloaded: true })
        }
        proven => Ok(Proof { proven: proven?, is_reloaded: false }),
    }
}

/// Checks that the position still holds, and fails if the history is lost. Returns `None` if there is nothing to prove,
/// because no rows are read, the cursor is not a column, or the source is not a database.
async fn prove(
    table: Option<&str>,
    source: &dyn Source,
    request: &Request,
    start: &TableStart,
) -> Result<Option<ProvenPosition>> {
    if let Some(cause) = &start.position.stopped {
        return Err(Fault::history_lost(cause, table));
    }
    if request.columns_only {
        return Ok(None);
    }
    if matches!(request.transfer.origin, Origin::Files(_)) {
        // Files are never read again by themselves, so this fails if a mask has changed.
        cursor::remasked_columns(source, request, &start.position, table).await?;
    }
    let Some(cursor) = column_cursor(&request.transfer, start) else { return Ok(None) };
    let state = match &start.record {
        Some(CursorRecord::State(state)) => Some(state.as_slice()),
        _ => None,
    };
    cursor::prove(&cursor, source, request, state, table).await
}

/// With `resume: key`, takes over what an earlier attempt has stored of the table, and narrows `request` to the rest.
async fn resume(
    attempt: &Attempt,
    work: &TableWork,
    source: &dyn Source,
    request: &mut Request,
) -> Result<Option<Resumption>> {
    if !request.transfer.resumes || attempt.assignment.trial {
        return Ok(None);
    }
    // The earlier attempt's Parquet files (segments) are of use only if they were read from this table, with the same
    // key and columns. `chain` is a hash of those three.
    let Rows { schema, key, .. } =
        source.read(&Request { columns_only: true, ..request.clone() }).await?.rows;
    let columns = Part::new(None, &schema, Vec::new())?.schema;
    let names = work.name.iter().chain(&key).map(String::as_bytes);
    let chain = u64::try_from(fingerprint(names.chain([&columns[..]])) >> 64).unwrap_or_default();
    let Resumed { segments, key } =
        attempt.work_tables.resume(&TableKind::Rows.of(&attempt.lease), chain).await?;
    if !segments.is_empty() {
        let note = "it went on after the last key that an earlier attempt had stored, \
                    so its rows are not of one moment";
        work.meter.note(note.into());
    }
    request.after = key;
    Ok(Some(Resumption { chain, segments }))
}
