//! The transfer step, which reads a source's tables into a work table. [`table`] reads one of them, and [`position`]
//! works out where a cursor stands afterwards.
//!
//! A cursor's *position* is how far it has read. Its *records* are what else it remembers between runs, such as hashes
//! of rows. A *journal* is a transfer that reads a database's change log.

mod poll;
mod position;
mod table;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use futures::FutureExt;
pub(super) use poll::{CursorPoller, Finding};
use position::TableStart;
use rowferry_connector::source::{Request, Source};
use rowferry_core::terms::TYPES;
use rowferry_core::{Result, find_column};
use rowferry_job::{Cursor, Origin, TableName, Transfer};
use rowferry_proto::v1::BatchKind;
use rowferry_worktable::Contents;
pub(super) use table::{WholeTable, read_whole, read_without_position};

use super::context::Attempt;
use super::cursor::{CursorRecords, Repeats, RowSums};
use super::deliver::{PendingTable, deliver};
use super::last_batch::SourceColumns;
use super::script::StepScript;
use super::{last_batch, preview, rename};
use crate::output::StepOutput;

pub(super) async fn run(attempt: &Attempt, transfer: &Transfer) -> Result<StepOutput> {
    let script = StepScript::prepare(attempt).await?;
    read_tables(attempt, attempt.open_source(transfer).await?, transfer, script).await
}

/// Lists the tables that the transfer's `tables` select. Any other transfer has one table, without a name.
pub(super) fn table_names(source: &dyn Source, transfer: &Transfer) -> Vec<Option<String>> {
    match transfer.origin {
        Origin::Tables(_) => source.tables().iter().map(TableName::written).map(Some).collect(),
        _ => vec![None],
    }
}

/// Makes the request for one of the [`table_names`].
pub(super) fn request_for(transfer: &Transfer, table: Option<String>) -> Request {
    let mut request = Request { is_one_of_many: table.is_some(), ..Request::new(transfer.clone()) };
    if let Some(table) = table {
        request.transfer.origin = Origin::Table(table);
    }
    request
}

/// Reads all tables of `source` into a complete work table. The output has a position if the next run needs one.
pub(super) async fn read_tables(
    attempt: &Attempt,
    source: Arc<dyn Source>,
    transfer: &Transfer,
    script: StepScript,
) -> Result<StepOutput> {
    let position = attempt.position()?;
    let records = CursorRecords::read(attempt, &position).await?;
    let names = preview::choose_tables(attempt, table_names(source.as_ref(), transfer), Option::as_deref)?;
    let read_states = Arc::new(Mutex::new(Vec::new()));
    let has_lookback = matches!(transfer.cursor, Some(Cursor::Column { lookback: Some(_), .. }));
    let row_sums = RowSums::default();
    let mut tables = Vec::new();
    for name in names {
        let request = Request {
            columns_only: attempt.assignment.limit == Some(0),
            last_columns: records.file_columns.clone(),
            ..request_for(transfer, name.clone())
        };
        let start = TableStart::new(&name, &position, &records);
        let work = attempt.whole.for_table(name.as_deref());
        // A watch compares the rows of a `lookback` with these sums. A first run has far more rows than those.
        let is_summed = has_lookback && attempt.is_continuous() && start.position.value.is_some();
        let row_sums = is_summed.then(|| row_sums.clone());
        let rows = {
            let attempt = attempt.clone();
            let work = work.clone();
            let script = script.clone();
            let source = Arc::clone(&source);
            let read_states = Arc::clone(&read_states);
            async move {
                let (mut table, read_state) =
                    table::read(&attempt, &work, source.as_ref(), request, start).await?;
                if let Some(row_sums) = row_sums {
                    table.rows = row_sums.observe(work.name.clone(), table.rows);
                }
                table.rows = script.apply(&work, work.name.as_deref(), &table.provenance, table.rows)?;
                read_states.lock().unwrap_or_else(PoisonError::into_inner).push(read_state);
                Ok(table)
            }
        };
        tables.push(PendingTable { work, rows: rows.boxed() });
    }
    let at_once = source.parallel_reads();
    // The source's snapshot should end as soon as the last table is read, however long the link then takes.
    drop(source);
    let contents = match transfer.cursor {
        None => Contents::Full,
        Some(Cursor::Journal) => Contents::Changes,
        Some(_) => Contents::Delta,
    };
    let mut output = deliver(attempt, tables, at_once, contents).await?;

    let read_states = std::mem::take(&mut *read_states.lock().unwrap_or_else(PoisonError::into_inner));
    let source_columns: Vec<_> =
        read_states.iter().map(|state| (state.table.clone(), Arc::clone(&state.columns))).collect();
    check_named_columns(attempt, transfer, &source_columns)?;
    let has_read_all = attempt.assignment.limit.is_none();
    if !has_read_all || contents == Contents::Full && !script.keeps_state {
        return Ok(output);
    }
    // Rows that were sent before do not make a plain batch.
    if read_states.iter().any(|state| state.is_reloaded)
        || has_lookback && output.batch_kind == BatchKind::Plain
    {
        output.batch_kind = BatchKind::Unspecified;
    }
    // A journal's position is moved by the caller, which has the log.
    let mut position = match contents {
        Contents::Delta => position::advance(attempt, position, records, read_states).await?,
        Contents::Full | Contents::Changes => position,
    };
    if contents != Contents::Full {
        let may_repeat = attempt.is_continuous() && matches!(transfer.cursor, Some(Cursor::Column { .. }));
        let is_remembered = may_repeat
            && attempt.host.last_repeats.remember(attempt, Repeats::new(&row_sums, &attempt.whole));
        position.last_batch =
            last_batch::describe(attempt, &source_columns, &output.sent_columns, is_remembered)?;
    }
    Ok(StepOutput { position: Some(script.save_states(position)), ..output })
}

/// Looks for columns that `types` or `rename` name and that no table has, unless only one table was read for a preview.
pub(super) fn check_named_columns(
    attempt: &Attempt,
    transfer: &Transfer,
    tables: &[SourceColumns],
) -> Result<()> {
    if attempt.assignment.only.is_some() {
        return Ok(());
    }
    if matches!(transfer.origin, Origin::Tables(_)) {
        check_types_are_used(transfer, tables)?;
    }
    if !transfer.rename.is_empty() {
        let with_name = |(table, columns): &SourceColumns| {
            (table.clone().or_else(|| attempt.action.table()), Arc::clone(columns))
        };
        let tables: Vec<_> = tables.iter().map(with_name).collect();
        rename::note_unused(transfer, &tables, &attempt.whole.meter);
    }
    Ok(())
}

/// Fails if `types` names a column that none of several tables has, which is probably a misspelling.
fn check_types_are_used(transfer: &Transfer, tables: &[SourceColumns]) -> Result<()> {
    let fields = tables.iter().flat_map(|(_, columns)| columns.fields());
    let names: BTreeSet<&str> = fields.map(|field| field.name().as_str()).collect();
    for column in transfer.types.keys() {
        find_column(column, names.iter().copied()).map_err(|fault| fault.within(TYPES))?;
    }
    Ok(())
}
