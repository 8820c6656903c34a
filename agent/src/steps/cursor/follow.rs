//! A cursor on a database, through the three stages of a run.
//!
//! 1. [`prove`] shows that the source is the one that the position was taken on, and finds the rows that have
//!    committed behind that position since the last run.
//! 2. [`ProvenPosition::gate`] lets those rows and the new ones through.
//! 3. [`GatedRead::finish`] makes the state for the next run. That has *witnesses*, a few rows to recognise the table
//!    by; the *overlap*, the rows just behind the position; and *holds*, the transactions that may still commit there.
//!
//! The *position* is the greatest value of the cursor's column that has been read, and *ties* are the rows with just
//! that value. The source's *history is lost* if it no longer continues what was read, as after a restore from a
//! backup. *Signs* are the server's hints at that, which the witnesses must confirm. The *review* reads the witnesses
//! and the overlap again, and finds the *due* rows, which are behind the position and still to be sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use arrow::datatypes::Schema;
use rowferry_connector::source::{Doubt, History, HistoryRequest, Request, Sign, Since, Source, Unlisted};
use rowferry_core::{Fault, Position, Result, fault, produce};
use rowferry_data::Rows;

use super::column::ColumnCursor;
use super::errors::unreadable_state;
use super::gate::{Gate, OverlapNeed};
use super::hashing::CursorLayout;
use super::holds::Holds;
use super::late::DueRows;
use super::masks::remasked_columns;
use super::overlap::{MOST_ENTRIES, Overlap};
use super::reshaping::{cannot_insert_again, reshaped_column};
use super::review::{HistoryReader, Review};
use super::state::{CursorState, Evidence};
use super::tracker::TrackerTask;
use super::witnesses::{Fate, Witness, WitnessPicker};
use super::{order, ordinal};

/// A run whose position is proven, and which has not read its new rows yet.
pub(in crate::steps) struct ProvenPosition {
    /// What the server says about itself and the table now, including its signs and its open transactions.
    history: History,
    /// What the connector knew about the source when the position was taken.
    earlier_facts: Option<String>,
    /// The names of all the columns that earlier runs have read.
    earlier_names: BTreeSet<String>,
    holds: Holds,
    /// A transaction that was open in the last run still is.
    has_lasting_transaction: bool,
    /// There is nothing to review without a position.
    review: Option<Review>,
    /// The table has changed its shape, so this run reads it from its start.
    pub rereads: bool,
    /// See [`GatedRead::is_stale`].
    is_stale: bool,
}

/// A run whose rows are passing, or have passed.
pub(in crate::steps) struct GatedRead {
    history: History,
    earlier_facts: Option<String>,
    /// The names of all the columns that earlier runs have read.
    earlier_names: BTreeSet<String>,
    holds: Holds,
    /// The witnesses of the last run.
    newest: Vec<Witness>,
    oldest: Vec<Witness>,
    /// The stream of rows puts its gate here when it ends.
    gate: Arc<Mutex<Option<Gate>>>,
    /// What the last run has stored is out of date, so that a run is worth making even if there are no new rows.
    pub is_stale: bool,
}

/// What a run leaves for the next one. The evidence is the few facts about the server by which that run recognises it,
/// and is stored in the position. The state has the witnesses and the overlap, and is stored in a work table.
pub(in crate::steps) struct NextState {
    pub evidence: BTreeMap<String, String>,
    pub state: Vec<u8>,
}

/// Fails with a lost history unless the position still holds. A source that is not a database gives `None`. `stored` is
/// the state that the last run kept, and `table` is set if the step has several.
pub(in crate::steps) async fn prove(
    cursor: &ColumnCursor,
    source: &dyn Source,
    request: &Request,
    stored: Option<&[u8]>,
    table: Option<&str>,
) -> Result<Option<ProvenPosition>> {
    let value = cursor.position.value.as_deref();
    let earlier = Evidence::read(&cursor.position.evidence)?;
    let earlier_facts = earlier.as_ref().map(|earlier| earlier.facts.clone());
    let inquiry = HistoryRequest {
        request: request.clone(),
        column: cursor.name.clone(),
        position: cursor.position.value.clone(),
        facts: earlier_facts.clone(),
    };
    let Some(mut history) = source.history(&inquiry).await? else { return Ok(None) };
    if earlier.as_ref().is_some_and(|earlier| earlier.engine != history.engine) {
        history.signs = vec![Sign::new(Doubt::Replaced, "the connection leads to another kind of database")];
    }
    // A `lookback` covers the transactions that began and ended while the server was being asked.
    if cursor.lookback.is_some() && history.writers.unlisted == Unlisted::Brief && !history.writers.may_lag {
        history.writers.unlisted = Unlisted::None;
    }
    let remasked = remasked_columns(source, request, &cursor.position, table).await?;
    history.altered_columns.extend(remasked.iter().cloned());

    let reader = HistoryReader { source, request, cursor, history: &history };
    let mut review = None;
    let mut rereads = false;
    let mut earlier_names = BTreeSet::new();
    if let Some(value) = value {
        let state = match &earlier {
            Some(_) => Some(CursorState::read(stored.ok_or_else(unreadable_state)?)?),
            None => None,
        };
        if let Some(state) = &state {
            earlier_names.extend(state.names.iter().chain(&state.dropped).cloned());
        }
        review = check_position(&reader, value, state, table).await?;
        if let Some(column) = remasked.first() {
            request.meter.note(format!(
                "the mask of column `{column}` has changed, so the table was read again; \
                 rows that the source no longer has keep their old values in the target"
            ));
            review = None;
        }
        rereads = review.is_none();
    }
    let has_state = review.as_ref().is_some_and(|review| review.had_state);
    let earlier_holds = match earlier {
        Some(earlier) if has_state => earlier.holds,
        _ => Holds::default(),
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let holds = earlier_holds.next(&history.writers, review.as_ref().map(|review| review.position), now);
    if let Some(review) = &mut review {
        check_forgotten(&reader, review, &holds, table).await?;
    }
    let has_lasting_transaction = earlier_holds.has_lasting_transaction(&history.writers);
    // A hold that has ended keeps the overlap long, and every read slow, until a run lets it go.
    let is_stale = review.as_ref().is_some_and(|review| {
        earlier_holds.behind(review.position) != holds.behind(review.position)
            || has_stale_evidence(review, &history, earlier_facts.as_deref())
    });
    Ok(Some(ProvenPosition {
        history,
        earlier_facts,
        earlier_names,
        holds,
        has_lasting_transaction,
        review,
        rereads,
        is_stale,
    }))
}

/// Whether a run would renew the witnesses, or put to rest a sign that the rows have not confirmed. Either would
/// otherwise weigh on a later proof. Facts that differ without a grave sign do not count, since some are counters that
/// grow with any work of the server.
fn has_stale_evidence(review: &Review, history: &History, earlier_facts: Option<&str>) -> bool {
    let is_as_stored = |(witness, fate): (&Witness, &Fate)| {
        *fate == if witness.was_missing { Fate::Missing } else { Fate::Same }
    };
    if !review.had_state || !review.newest.iter().zip(&review.report.newest).all(is_as_stored) {
        return true;
    }
    // While the newest row is missing, a run keeps the earlier facts, and with them their signs.
    let keeps_facts = review.newest.first().is_some_and(|witness| witness.was_missing);
    let has_signs = history.signs.iter().any(|sign| sign.doubt > Doubt::Slight)
        || !history.altered_columns.is_empty()
        || !history.replaced_columns.is_empty();
    has_signs && !keeps_facts && earlier_facts != Some(history.facts.as_str())
}

/// Reviews the rows up to the position `value`, and fails if the history is lost. Returns `None` if the table's
/// columns have changed so that it must be read again from its start.
async fn check_position(
    reader: &HistoryReader<'_>,
    value: &str,
    state: Option<CursorState>,
    table: Option<&str>,
) -> Result<Option<Review>> {
    let signs = &reader.history.signs;
    let feeds_insert = reader.request.transfer.feeds_insert;
    // Another table's column may have any type, so its rows are not even looked at.
    if let Some(sign) = signs.iter().find(|sign| sign.doubt == Doubt::Replaced) {
        return Err(Fault::history_lost(sign.cause, table));
    }
    let mut review = reader.review(value, state).await?;
    if let Some(Sign { cause, .. }) = review.report.confirmed(signs) {
        let cause = format!("the rows that the cursor has read are gone or are others, as if {cause}");
        return Err(Fault::history_lost(cause, table));
    }
    let is_held_back = review.add_changed_ids(!signs.is_empty(), feeds_insert);
    review.due.sort();

    if let Some(column) = reshaped_column(reader, &review).await? {
        if feeds_insert {
            return Err(cannot_insert_again(&column, value, table));
        }
        reader
            .request
            .meter
            .note(format!("column `{column}` is new or has changed, so the table was read again"));
        return Ok(None);
    }
    // An id that the database gives out is not given again, so its row has only been updated.
    if is_held_back && !reader.history.is_generated {
        let fault = fault!(
            Refused,
            "one of the newest rows has changed beyond recognition, or a new row has taken its `{}`, \
             which `insert` would either double or miss",
            reader.cursor.name
        )
        .with_hint(format!(
            "make the load an `upsert`, or empty its target and run `rowferry reset`. \
             To leave that row as it is, reset with `--to '{value}'`"
        ));
        return Err(fault.needing_reset(table));
    }
    Ok(Some(review))
}

/// Checks the rows that the overlap had no room for, once no transaction can commit among them any more. Only their
/// number is known, so a late row there cannot be singled out, and the history counts as lost.
async fn check_forgotten(
    reader: &HistoryReader<'_>,
    review: &mut Review,
    holds: &Holds,
    table: Option<&str>,
) -> Result<()> {
    let Some(forgotten) = review.overlap.forgotten else { return Ok(()) };
    let is_held = |holds: &Holds| holds.floor(forgotten.to) < Some(forgotten.to);
    if is_held(&holds.without_ended()) {
        return Ok(());
    }
    if reader.count_forgotten(forgotten, &review.layout).await? > forgotten.rows {
        let cause = format!(
            "a row was committed too far behind the position of cursor `{}` to be told from those that were read",
            reader.cursor.name
        );
        return Err(Fault::history_lost(cause, table));
    }
    if !is_held(holds) {
        review.overlap.forgotten = None;
    }
    Ok(())
}

impl ProvenPosition {
    /// Widens what a source is asked for to the rows that have committed late.
    pub(in crate::steps) fn add_late_rows(&self, since: &mut Since) {
        if let Some(review) = &self.review
            && let Some((least, greatest)) = review.due.ends()
        {
            since.ranges.push(review.layout.scale.range(Some(least), greatest));
        }
    }

    /// Whether all the rows that [`Self::gate`] lets through are new.
    fn gate_decides(&self) -> bool {
        self.review.as_ref().is_none_or(|review| review.had_state)
    }

    /// Says what is left to do for the tracker, which sees the rows after the gate and finds the new position. It must
    /// judge the ties itself if `position` has no state yet. `known` are such a position's boundary hashes, which are
    /// those of the ties that were read, and `schema` is that of the rows now.
    pub(in crate::steps) fn tracker_task(
        &self,
        known: Option<Vec<u128>>,
        position: &Position,
        schema: &Schema,
    ) -> TrackerTask {
        let Some(review) = self.review.as_ref().filter(|review| !review.had_state) else {
            return TrackerTask::PassAll;
        };
        // A position that was set by hand has no columns, and any hashes belong to an earlier position.
        let known = if position.columns.is_empty() { None } else { known };
        // The hashes say nothing once one of their columns has gone, but their number shows that no row has
        // joined them.
        let has_lost_column = position.columns.iter().any(|name| schema.index_of(name).is_err());
        let has_no_new_tie = known.as_ref().is_some_and(|known| review.ties <= known.len());
        TrackerTask::Filter(if has_lost_column && has_no_new_tie { None } else { known })
    }

    /// Drops the rows that have been sent. `may_drop_rows` says that `where` or a reject may drop more afterwards.
    pub(in crate::steps) fn gate(
        self,
        rows: Rows,
        cursor: &ColumnCursor,
        request: &Request,
        may_drop_rows: bool,
    ) -> Result<(Rows, GatedRead)> {
        let layout = CursorLayout::new(&rows, cursor, request.transfer.types.get(&cursor.name).copied())?;
        let leaves_ties_to_tracker = cursor.lookback.is_some() || !self.gate_decides();
        let passes_from =
            if leaves_ties_to_tracker { cursor.least_new(&layout.comparison_type)? } else { None };
        let need = if self.has_lasting_transaction {
            OverlapNeed::LongTransaction
        } else if !self.holds.is_empty() {
            OverlapNeed::Hold
        } else if may_drop_rows || layout.is_id {
            OverlapNeed::Position
        } else {
            OverlapNeed::None
        };
        let mut gate = Gate {
            name: cursor.name.clone(),
            position: None,
            passes_from,
            has_lookback: cursor.lookback.is_some(),
            due: DueRows::default(),
            overlap: Overlap::new(None, layout.is_id),
            need,
            newest: WitnessPicker::newest(),
            oldest: Some(WitnessPicker::oldest()),
            room: MOST_ENTRIES,
            layout,
        };
        let mut gated = GatedRead {
            history: self.history,
            earlier_facts: self.earlier_facts,
            earlier_names: self.earlier_names,
            holds: self.holds,
            newest: Vec::new(),
            oldest: Vec::new(),
            gate: Arc::default(),
            is_stale: self.is_stale,
        };
        if let Some(review) = self.review {
            gate.position = Some(review.position);
            gate.due = review.due;
            gate.overlap = review.overlap;
            gate.newest = review.picker;
            gate.oldest = None;
            gated.newest = review.newest;
            gated.oldest = review.oldest;
        }

        let ended = Arc::clone(&gated.gate);
        let mut input = rows.batches;
        let batches = produce(move |producer| {
            while let Some(batch) = producer.pull(&mut input).transpose()? {
                producer.send(gate.pass(&batch)?)?;
            }
            *ended.lock().unwrap_or_else(PoisonError::into_inner) = Some(gate);
            Ok(())
        });
        Ok((Rows { batches, ..rows }, gated))
    }
}

impl GatedRead {
    /// Makes what the next run needs, once all the rows have passed and the cursor stands at `value`.
    pub(in crate::steps) fn finish(self, value: &str) -> Result<NextState> {
        let gate = self.gate.lock().unwrap_or_else(PoisonError::into_inner).take();
        let gate = gate.ok_or_else(|| fault!(Internal, "the cursor's rows were not read to their end"))?;
        let position =
            order::parse(value, &gate.layout.comparison_type).and_then(|value| ordinal::of_single(&value));
        let position =
            position.ok_or_else(|| fault!(Internal, "the cursor's position is not of its column's type"))?;

        let mut overlap = gate.overlap;
        overlap.sort();
        let mut floor = self.holds.floor(position);
        // An id can be drawn long before the transaction that uses it, as when a session caches a sequence's.
        if self.history.writers.unlisted == Unlisted::Any || overlap.has_ids && self.history.is_generated {
            floor = floor.min(overlap.spare_floor());
        }
        if let Some(floor) = floor {
            overlap.raise_floor(floor);
        }

        // An emptied table shows nothing until it is filled again, so the signs must last until then. They come from
        // comparing the server with the stored facts, which therefore stay as they were.
        let newest = gate.newest.with_missing(self.newest);
        let is_undecided = newest.first().is_some_and(|witness| witness.was_missing);
        let facts = match self.earlier_facts {
            Some(earlier) if is_undecided => earlier,
            _ => self.history.facts,
        };
        let state = CursorState {
            scale: gate.layout.scale,
            position,
            dropped: self
                .earlier_names
                .into_iter()
                .filter(|name| !gate.layout.names.contains(name))
                .collect(),
            names: gate.layout.names,
            columns: gate.layout.columns,
            key: gate.layout.key,
            overlap,
            newest,
            oldest: gate.oldest.map_or(self.oldest, |oldest| oldest.picked),
        };
        let evidence = Evidence { engine: self.history.engine.into(), facts, holds: self.holds };
        Ok(NextState { evidence: evidence.write()?, state: state.write()? })
    }
}
