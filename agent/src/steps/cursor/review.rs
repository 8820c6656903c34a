//! The *review* is the look that a run takes at and behind its position, before it reads what is new. It reads two
//! things again:
//!
//! - The *overlap*, which is the rows just behind the position. A row there that the last run has not seen has
//!   committed late, and is *due* to be sent.
//! - The *witnesses*, which are a few of the newest rows. What has become of them shows whether the source was
//!   restored or replaced.
//!
//! A row's *value* is that of the cursor's column, as an *ordinal*: a whole number that sorts as the values do. The
//! *position* is the greatest value that has been read, and *ties* are the rows that have it. The *state* is the
//! overlap and the witnesses as the last run stored them. The overlap has a *digest* of each row: its value, with
//! hashes of its key and its content.
//!
//! The source's *history is lost* if it was restored or replaced. *Signs* are the server's hints at that, which the
//! witnesses must confirm. A witness's *fate* is what has become of it: missing, different, updated or the same.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, RecordBatch};
use rowferry_connector::source::{Doubt, History, NEWEST_WITNESSES, Range, Request, Since, Source};
use rowferry_core::{Meter, Result, compute, fault};
use rowferry_data::{Rejects, Rows};
use rowferry_job::Lookback;

use super::column::ColumnCursor;
use super::errors::MOST_TIES;
use super::hashing::{CursorLayout, sum};
use super::late::{self, CurrentRow, DueRows, UpdateRules};
use super::order;
use super::ordinal::{Ordinal, Scale};
use super::overlap::{Forgotten, Overlap, RowDigest};
use super::proof::WitnessReport;
use super::state::CursorState;
use super::witnesses::{Fate, Witness, WitnessPicker, WitnessSearch};

/// Reads stretches of a table's rows as the source has them, without counting or rejecting any.
pub(super) struct HistoryReader<'a> {
    pub source: &'a dyn Source,
    pub request: &'a Request,
    pub cursor: &'a ColumnCursor,
    pub history: &'a History,
}

/// What a review has found.
pub(super) struct Review {
    pub layout: CursorLayout,
    pub position: Ordinal,
    /// A row that has changed at this value or above it is sent anyway, so it does not point to a lost history.
    resent_from: Ordinal,
    /// The overlap holds all the rows at or behind the position that the source has now, down to its floor.
    pub overlap: Overlap,
    pub due: DueRows,
    /// Whether `due` is known. Without a state it is not, and the rows at the position are judged by their boundary
    /// hashes, which are those of the ties that were read.
    pub had_state: bool,
    /// How many rows the source has at the position.
    pub ties: usize,
    pub report: WitnessReport,
    /// The witnesses that the last run has left.
    pub newest: Vec<Witness>,
    pub oldest: Vec<Witness>,
    /// Picks the next run's newest witnesses, so far from the rows at or behind the position.
    pub picker: WitnessPicker,
    /// The columns that the last run did not read.
    pub added_columns: Vec<String>,
    /// A column that was dropped and added again, so that its name stands for other values than it did.
    pub replaced_column: Option<String>,
    /// The columns whose type or definition has changed since the last run.
    altered_columns: BTreeSet<String>,
    /// An altered column in which a witness has another value now.
    pub converted_column: Option<String>,
}

impl HistoryReader<'_> {
    async fn read(&self, ranges: Vec<Range>) -> Result<Rows> {
        Ok(self.source.read(&self.request_for(ranges)).await?.rows)
    }

    /// Asks for the rows in these ranges of values. Bad rows among them fail nothing, and are not reported.
    fn request_for(&self, ranges: Vec<Range>) -> Request {
        Request {
            since: Some(Since { column: self.cursor.name.clone(), ranges }),
            rejects: Rejects::up_to(u64::MAX),
            meter: Meter::default(),
            ..self.request.clone()
        }
    }

    /// Reviews the rows up to `value`, which is the cursor's position.
    pub(super) async fn review(&self, value: &str, state: Option<CursorState>) -> Result<Review> {
        let ranges = match &state {
            Some(state) => ranges_of(state),
            None => vec![first_range(value)],
        };
        let rows = self.read(ranges).await?;
        let asked = self.request.transfer.types.get(&self.cursor.name).copied();
        let layout = CursorLayout::new(&rows, self.cursor, asked)?;
        let position = self.cursor.position_ordinal(value, &layout.comparison_type)?;
        // A state is of no use if the column's type or the position has been changed since.
        let state =
            state.filter(|state| state.scale.is_comparable_with(layout.scale) && state.position == position);

        let resent_from = self.resent_from(&layout, position)?;
        let reviewer = Reviewer::new(self, layout.clone(), position, resent_from, state);
        let reviewer = fold_rows(rows, &layout, reviewer, Reviewer::observe).await?;
        let mut review = compute(move |_| reviewer.finish()).await?;
        if !self.history.signs.is_empty() && !review.newest.is_empty() && !review.report.has_survivor() {
            self.look_further_back(&mut review).await?;
        }
        let signs = &self.history.signs;
        if signs.iter().any(|sign| sign.doubt >= Doubt::Restarted) && review.report.confirmed(signs).is_none()
        {
            review.report.has_gone_back = self.has_gone_back(&review).await?;
        }
        Ok(review)
    }

    /// Finds the least value from which changed rows are sent again. Another row under a known id always points to a
    /// lost history, since sending it would overwrite what may be the only copy of the first.
    fn resent_from(&self, layout: &CursorLayout, position: Ordinal) -> Result<Ordinal> {
        let beyond = position.saturating_add(1);
        if layout.is_id || self.history.is_generated {
            return Ok(beyond);
        }
        if self.cursor.lookback.is_some() {
            return Ok(self.cursor.least_new(&layout.comparison_type)?.unwrap_or(beyond));
        }
        let sends_changed_ties = layout.key.is_empty() || !self.request.transfer.feeds_insert;
        Ok(if sends_changed_ties && layout.scale != Scale::Number { position } else { beyond })
    }

    /// Looks for the oldest witnesses. With all the newest gone, only older rows can tell a purge from a new start.
    async fn look_further_back(&self, review: &mut Review) -> Result<()> {
        let signs = &self.history.signs;
        let was_emptied = signs.iter().any(|sign| matches!(sign.doubt, Doubt::Emptied | Doubt::Renumbered));
        let end =
            if was_emptied { Some(review.position) } else { review.oldest.last().map(|last| last.value) };
        let Some(end) = end else { return Ok(()) };
        let rows = self.read(vec![review.layout.scale.range(None, end)]).await?;
        let layout = review.layout.clone();
        let start = (WitnessSearch::new(&review.oldest, &layout, &review.altered_columns), Ordinal::MAX);
        let (search, least) = fold_rows(rows, &review.layout, start, move |(search, least), batch, rows| {
            *least = rows.iter().map(|(_, value)| *value).fold(*least, Ordinal::min);
            search.look(&layout, batch, rows)
        })
        .await?;
        review.report.oldest = search.fates(review.resent_from);
        if least < review.resent_from {
            review.report.has_old_rows = true;
            review.report.has_earlier_rows = review.oldest.first().is_some_and(|first| least < first.value);
        }
        Ok(())
    }

    /// Whether a witness that has left its place now has a lesser value, at which it would not be sent again.
    /// Only the hash of its key is known, so this reads all the rows behind it.
    async fn has_gone_back(&self, review: &Review) -> Result<bool> {
        let layout = review.layout.clone();
        if !layout.has_lasting_key() {
            return Ok(false);
        }
        // For the key of each such witness, the value below which it has gone back.
        let mut limits = BTreeMap::new();
        for (witness, fate) in review.newest.iter().zip(&review.report.newest) {
            if *fate < Fate::Updated && !witness.was_missing {
                let key = sum(layout.key.iter().filter_map(|name| witness.hashes.get(name).copied()));
                limits.insert(key, witness.value.min(review.resent_from));
            }
        }
        let Some(end) = limits.values().max() else { return Ok(false) };
        let rows = self.read(vec![layout.scale.range(None, *end)]).await?;
        fold_rows(rows, &review.layout, false, move |has_gone_back, batch, rows| {
            let keys = layout.key_sums(batch);
            *has_gone_back |=
                rows.iter().any(|(row, value)| limits.get(&keys[*row]).is_some_and(|limit| value < limit));
            Ok(())
        })
        .await
    }

    /// Finds an added column that has a value in some row that was sent. Due rows do not count, since they are sent
    /// now.
    pub(super) async fn filled_column(&self, review: &Review) -> Result<Option<String>> {
        let layout = review.layout.clone();
        let position = review.position;
        let added = review.added_columns.clone();
        let request =
            self.request_for(vec![layout.scale.range(None, position)]).with_a_value_in(added.clone());
        let rows = self.source.read(&request).await?.rows;
        let start = (None, review.due.clone());
        let (filled, _) = fold_rows(rows, &review.layout, start, move |(filled, due), batch, rows| {
            for (row, value) in rows.iter().filter(|(_, value)| *value <= position) {
                let has_value =
                    |name: &&String| batch.column_by_name(name).is_some_and(|all| all.is_valid(*row));
                if filled.is_some() {
                    break;
                }
                let Some(name) = added.iter().find(has_value) else { continue };
                let is_due =
                    layout.digests(batch, &[(*row, *value)])?.into_iter().any(|digest| due.take(digest));
                if !is_due {
                    *filled = Some(name.clone());
                }
            }
            Ok(())
        })
        .await?;
        Ok(filled)
    }

    /// Counts the rows that the source now has in the stretch that the overlap had no room for.
    pub(super) async fn count_forgotten(&self, forgotten: Forgotten, layout: &CursorLayout) -> Result<u64> {
        let rows = self.read(vec![layout.scale.range(forgotten.from, forgotten.to)]).await?;
        let is_forgotten = move |value: Ordinal| forgotten.from <= Some(value) && value < forgotten.to;
        fold_rows(rows, layout, 0, move |count, _, rows| {
            *count += rows.iter().filter(|(_, value)| is_forgotten(*value)).count() as u64;
            Ok(())
        })
        .await
    }
}

/// The range to read for a position that has no state yet: its ties, and a few numbers before it as witnesses.
fn first_range(position: &str) -> Range {
    let to = order::least_new(position, None);
    let from = order::least_new(position, Some(&Lookback::Amount(NEWEST_WITNESSES.to_string())));
    Range { from: from.or_else(|| to.clone()), to }
}

/// The ranges in which the overlap's late rows and the newest witnesses can be.
fn ranges_of(state: &CursorState) -> Vec<Range> {
    let mut stretches = state.overlap.stretches(state.position);
    let values = state.newest.iter().map(|witness| witness.value);
    let least = values.clone().fold(state.position, Ordinal::min);
    stretches.push((Some(least), values.fold(state.position, Ordinal::max)));
    stretches.into_iter().map(|(from, to)| state.scale.range(from, to)).collect()
}

/// Folds the rows into `summary`, off the runtime. `observe` gets each batch, with the index and the value of each
/// row that has a value.
async fn fold_rows<T: Send + 'static>(
    rows: Rows,
    layout: &CursorLayout,
    mut summary: T,
    observe: impl Fn(&mut T, &RecordBatch, &[(usize, Ordinal)]) -> Result<()> + Send + 'static,
) -> Result<T> {
    let layout = layout.clone();
    let mut batches = rows.batches;
    compute(move |producer| {
        while let Some(batch) = producer.pull(&mut batches).transpose()? {
            let values = layout.ordinals(&batch).into_iter().enumerate();
            let rows: Vec<_> = values.filter_map(|(row, value)| Some((row, value?))).collect();
            observe(&mut summary, &batch, &rows)?;
        }
        Ok(summary)
    })
    .await
}

/// A review that is under way, while its rows are being read.
struct Reviewer {
    review: Review,
    search: WitnessSearch,
    feeds_insert: bool,
    /// The overlap as the last run left it.
    known: Overlap,
    /// For each column, whether the known digests were made from it.
    is_known_column: Vec<bool>,
    has_same_key: bool,
    /// The rows that the source now has in the overlap.
    current_rows: Vec<CurrentRow>,
}

impl Reviewer {
    /// Starts a review from the last run's state, and works out which columns have changed since. Without a state, it
    /// starts from an overlap that has no rows and begins at the position.
    fn new(
        reader: &HistoryReader<'_>,
        layout: CursorLayout,
        position: Ordinal,
        resent_from: Ordinal,
        state: Option<CursorState>,
    ) -> Self {
        let had_state = state.is_some();
        let mut state = state.unwrap_or_else(|| CursorState {
            scale: layout.scale,
            position,
            names: layout.names.clone(),
            dropped: BTreeSet::new(),
            columns: layout.columns.clone(),
            key: layout.key.clone(),
            overlap: Overlap::new(Some(position), layout.is_id),
            newest: Vec::new(),
            oldest: Vec::new(),
        });
        adapt_digests(&mut state, &layout);
        let is_replaced =
            |name: &&String| reader.history.replaced_columns.contains(*name) || state.dropped.contains(*name);
        let replaced_column = layout.names.iter().find(is_replaced).cloned();
        let mut added_columns = Vec::new();
        let mut altered_columns = &reader.history.altered_columns | &reader.history.replaced_columns;
        for (name, column) in layout.names.iter().zip(&layout.columns) {
            if !state.names.contains(name) {
                added_columns.push(name.clone());
            } else if !state.columns.contains(column) {
                altered_columns.insert(name.clone());
            }
        }
        let overlap = if state.overlap.has_ids && !layout.is_id {
            // Ids no longer name rows, and digests can be made only for the rows that are read now.
            Overlap::new(Some(position), false)
        } else {
            let mut overlap = Overlap::new(state.overlap.floor, state.overlap.has_ids);
            overlap.forgotten = state.overlap.forgotten;
            overlap
        };
        Self {
            search: WitnessSearch::new(&state.newest, &layout, &altered_columns),
            feeds_insert: reader.request.transfer.feeds_insert,
            is_known_column: layout.columns.iter().map(|column| state.columns.contains(column)).collect(),
            has_same_key: state.key == layout.key,
            known: state.overlap,
            current_rows: Vec::new(),
            review: Review {
                report: WitnessReport {
                    is_numbered: layout.scale == Scale::Number,
                    ..WitnessReport::default()
                },
                layout,
                position,
                resent_from,
                overlap,
                due: DueRows::default(),
                had_state,
                ties: 0,
                newest: state.newest,
                oldest: state.oldest,
                picker: WitnessPicker::newest(),
                added_columns,
                replaced_column,
                altered_columns,
                converted_column: None,
            },
        }
    }

    /// Takes in one batch. It looks for the witnesses, counts the ties, and makes digests of the rows in the overlap.
    fn observe(&mut self, batch: &RecordBatch, rows: &[(usize, Ordinal)]) -> Result<()> {
        let review = &mut self.review;
        let layout = &review.layout;
        self.search.look(layout, batch, rows)?;
        let mut rows = rows.to_vec();
        rows.retain(|(_, value)| *value <= review.position);
        review.report.has_old_rows |= rows.iter().any(|(_, value)| *value < review.resent_from);
        review.ties += rows.iter().filter(|(_, value)| *value == review.position).count();
        review.picker.offer(layout, batch, &rows)?;

        // An id that is known needs no hash, unless it must get a digest now.
        let is_known_id =
            |id: Ordinal| self.known.has_id(id) && (review.overlap.has_ids || id < review.position);
        rows.retain(|(_, value)| self.known.covers(*value) && !is_known_id(*value));
        let hashes = layout.hashes(batch, rows.iter().map(|(row, _)| *row))?;
        for (row, (_, value)) in rows.into_iter().enumerate() {
            let key = layout.key_hash(&hashes, row);
            let known_hashes = hashes.row(row).zip(&self.is_known_column).filter(|(_, is_known)| **is_known);
            let comparable = RowDigest {
                value,
                key: if self.has_same_key { key } else { 0 },
                content: RowDigest::content_of(sum(known_hashes.map(|(hash, _)| hash))),
            };
            self.current_rows.push(CurrentRow {
                comparable,
                key,
                content: RowDigest::content_of(sum(hashes.row(row))),
            });
        }
        if self.current_rows.len() > MOST_TIES && !review.had_state {
            // They are ties, which only a `lookback` allows in such numbers, and it reads them again anyway.
            self.current_rows.clear();
            self.known.floor = Some(review.position.saturating_add(1));
            review.overlap.floor = self.known.floor;
        } else if self.current_rows.len() > MOST_TIES {
            return Err(fault!(
                LimitExceeded,
                "over 8 million rows tie with the cursor's position or were committed behind it, \
                 which is too many to tell from those that were read"
            )
            .with_hint("run `rowferry reset`")
            .needing_reset(None));
        }
        Ok(())
    }

    /// Compares the rows that were found with the known ones, which gives the due rows and the new overlap.
    fn finish(self) -> Result<Review> {
        let mut review = self.review;
        review.report.newest = self.search.fates(review.resent_from);
        review.converted_column =
            self.search.converted_column().map(|index| review.layout.names[index].clone());
        if self.known.has_ids {
            for CurrentRow { comparable, key, .. } in &self.current_rows {
                if !self.known.has_id(comparable.value) {
                    review.due.add(comparable.value, *key);
                }
            }
            if review.overlap.has_ids {
                review.overlap = self.known;
                for row in &self.current_rows {
                    review.overlap.add_id(row.comparable.value);
                }
            } else {
                let ties = self.current_rows.iter().filter(|row| row.comparable.value == review.position);
                review.overlap.digests = ties.map(CurrentRow::digest).collect();
            }
        } else {
            let values: Vec<Ordinal> = review.newest.iter().map(|witness| witness.value).collect();
            let rules = UpdateRules {
                position: review.position,
                has_key: self.has_same_key && !review.layout.key.is_empty(),
                is_number: review.layout.scale == Scale::Number,
                has_unique_values: values.len() > 1 && values.windows(2).all(|pair| pair[0] != pair[1]),
                feeds_insert: self.feeds_insert,
            };
            review.overlap.digests =
                late::compare(self.known.digests, self.current_rows, &rules, &mut review.due)?;
        }
        if !review.had_state {
            review.due = DueRows::default();
        }
        Ok(review)
    }
}

impl Review {
    /// An overlap of ids takes any row with a known id for an old one. This makes such rows due if their witnesses show
    /// that they have changed. Returns whether one is held back because it may be an update, which `insert` would
    /// double.
    pub(super) fn add_changed_ids(&mut self, has_signs: bool, feeds_insert: bool) -> bool {
        let mut is_held_back = false;
        if !self.layout.is_id {
            return is_held_back;
        }
        let displaced = if has_signs { self.report.displaced() } else { Vec::new() };
        for (index, (witness, fate)) in self.newest.iter().zip(&self.report.newest).enumerate() {
            // Such a row may have been given the id of one that was deleted.
            let may_be_new = displaced.contains(&index);
            let is_new = may_be_new && witness.was_missing;
            let is_changed_tie =
                witness.value == self.position && matches!(fate, Fate::Different | Fate::Updated);
            if is_new || !feeds_insert && (may_be_new || is_changed_tie) {
                self.due.add(witness.value, witness.key);
            } else {
                is_held_back |= may_be_new;
            }
        }
        is_held_back
    }
}

/// Makes the known digests comparable with rows that have another key, or have lost a column.
fn adapt_digests(state: &mut CursorState, layout: &CursorLayout) {
    let digests = &mut state.overlap.digests;
    // The run reads the rows beyond its position anyway, and makes their digests anew.
    digests.retain(|digest| digest.value <= state.position);
    if state.key != layout.key {
        for digest in digests.iter_mut() {
            digest.key = 0;
        }
    }
    if state.columns.iter().all(|column| layout.columns.contains(column)) {
        return;
    }
    // Only a witness has the hashes of its single values, from which its content can be made again.
    let kept_columns =
        layout.names.iter().zip(&layout.columns).filter(|(_, column)| state.columns.contains(column));
    let kept_names: Vec<&String> = kept_columns.map(|(name, _)| name).collect();
    let mut contents = BTreeMap::new();
    for Witness { hashes, .. } in &state.newest {
        let kept = hashes.iter().filter(|(name, _)| kept_names.contains(name));
        let before = RowDigest::content_of(sum(hashes.values().copied()));
        contents.insert(before, RowDigest::content_of(sum(kept.map(|(_, hash)| *hash))));
    }
    for digest in digests {
        let content = contents.get(&digest.present().content).copied().unwrap_or(RowDigest::ANY);
        let fitted = RowDigest { content, ..*digest };
        *digest = if digest.is_gone() { fitted.gone() } else { fitted };
    }
}
