//! The statements that change a slowly changing dimension from the stage, which is the temporary table with the input.
//! In them, `t` is a version in the target and `s` is a staged row.
//!
//! A change of most columns closes the key's current version and opens a new one (type 2). A column in `overwrite`
//! changes in place (type 1). So does one in `previous`, whose companion column then gets its old value (type 3).
//!
//! A version is one row of a key, valid from `valid_from` until it is closed at `valid_to`. A target column is linked
//! if an input column feeds it. A journal is a transfer that reads changes from a database's log (CDC).

use arrow::datatypes::{DataType, Field};
use chrono::{DateTime, SubsecRound, Utc};
use rowferry_connector::sink::Receipt;
use rowferry_core::terms::{KEY, in_job_or_copy};
use rowferry_core::{Fault, Result, fault, find_column, quote, quote_list};
use rowferry_data::{ConversionError, Limit, SqlType};
use rowferry_job::Scd;

use crate::table::classify::Truncate;
use crate::table::emptying::{erased_rows, rows_of_agents};
use crate::table::ordering::dated_by;
use crate::table::refusals;
use crate::table::refusals::{Outcome, RefusedRow};
use crate::table::sql::{comma_list, copy_assignments, number_column};
use crate::table::stage::Stage;
use crate::table::stage_columns::{EFFECTIVE, ROW, rows_except};
use crate::table::subset::{RowSubset, SubsetStatement};
use crate::table::suspects::SuspectFinder;
use crate::table::target::Target;
use crate::{Dialect, TargetColumn};

/// A temporary table with the staged rows that start a version, and the values that the load fills in for them.
const VERSIONS: &str = "_rowferry_versions";
/// A column of [`VERSIONS`], which is 1 for a row whose key has no current version.
const IS_NEW: &str = "_rowferry_is_new";
/// A temporary table that has the last end time and the next version number of each key that has only closed versions.
const HISTORY: &str = "_rowferry_history";
/// A temporary table whose one row has the time at which missing keys are closed.
const CLOSING: &str = "_rowferry_closing";

/// A dimension and its stage, with the pieces of SQL that the statements share. Names are quoted.
pub(in crate::table) struct Dimension<'a> {
    dialect: &'static dyn Dialect,
    pub(super) scd: &'a Scd,
    pub(super) stage: &'a Stage,
    pub(super) table: String,
    pub(super) valid_from: String,
    pub(super) valid_to: String,
    pub(super) is_current: String,
    /// The literal for `is_current` in a current version. `flag_clear` is that in a closed one.
    pub(super) flag_set: String,
    pub(super) flag_clear: String,
    /// The condition that matches a staged row with its key's current version.
    pub(in crate::table) same_key_and_current: String,
    /// The time of the load, as a literal.
    now: String,
    /// The stage says when each row took effect.
    is_dated: bool,
}

/// Returns an expression for the greater of two values, which is `a` if `b` is NULL.
pub(super) fn later_of(a: &str, b: &str) -> String {
    format!("CASE WHEN {b} > {a} THEN {b} ELSE {a} END")
}

/// Renders a time in UTC, as finely as the column keeps it.
fn time_literal(time: DateTime<Utc>, dialect: &dyn Dialect, column: &TargetColumn) -> Result<String> {
    let target_type =
        dialect.target_type(column, &Field::new("", SqlType::TimestampTz.data_type(), false))?;
    let digits = target_type.limits.iter().find_map(|limit| {
        if let Limit::SecondDigits(digits) = limit { u16::try_from(*digits).ok() } else { None }
    });
    let format = match target_type.data_type {
        DataType::Date32 => "%Y-%m-%d",
        DataType::Timestamp(_, None) => "%Y-%m-%d %H:%M:%S%.6f",
        _ => "%Y-%m-%d %H:%M:%S%.6f+00:00",
    };
    dialect.constant(&time.trunc_subsecs(digits.unwrap_or(6)).format(format).to_string(), column)
}

impl<'a> Dimension<'a> {
    /// Checks that the target has the columns of a dimension.
    pub(in crate::table) fn new<'t: 'a>(target: &Target<'t, '_>, stage: &'a Stage) -> Result<Self> {
        let dialect = target.session.dialect;
        let scd = &target.load.scd;
        for column in target.load.managed_columns() {
            target.column(column).map_err(|_| {
                fault!(SchemaMismatch, "the target has no column `{column}` for its history")
                    .with_hint(in_job_or_copy(
                        "add it, or give its name in `scd`",
                        "add it, or give its name in a job file's `scd`",
                    ))
                    .blaming_target()
            })?;
        }
        for column in scd.overwrite.iter().chain(scd.previous.keys()) {
            find_column(column, stage.values.iter().map(String::as_str))
                .map_err(|fault| fault.within("`scd`, among the linked columns"))?;
        }
        let flags = target.column(&scd.is_current)?;
        let kind = dialect.target_type(flags, &Field::new("", DataType::Boolean, false))?.data_type;
        if !(kind == DataType::Boolean || kind.is_integer()) {
            return Err(fault!(SchemaMismatch, "column `{}` is {}", flags.name, flags.type_name)
                .with_hint("make it a boolean, or an integer with 0 and 1")
                .blaming_target());
        }
        let is_current = quote(&scd.is_current);
        let flag_set = dialect.constant("1", flags)?;
        let mut same_key_and_current = format!("{} AND t.{is_current} = {flag_set}", stage.same_key());
        if flag_set == "1" {
            // SQLite uses the index of current versions only for a condition that is written as the index's own.
            same_key_and_current += &format!(" AND {}", dialect.is_flag_set(&format!("t.{is_current}")));
        }
        Ok(Self {
            table: target.table.sql_name.clone(),
            valid_from: quote(&scd.valid_from),
            valid_to: quote(&scd.valid_to),
            same_key_and_current,
            flag_clear: dialect.constant("0", flags)?,
            is_dated: dated_by(target.load).is_some(),
            now: time_literal(Utc::now(), dialect, target.column(&scd.valid_from)?)?,
            is_current,
            flag_set,
            dialect,
            scd,
            stage,
        })
    }

    /// Gives a new dimension an index of its closed versions, in which later loads look up each new key.
    pub(in crate::table) async fn index_history(&self, target: &mut Target<'_, '_>) -> Result<()> {
        if !target.session.created.contains(target.name)
            || target.session.with_history_index.contains(target.name)
        {
            return Ok(());
        }
        target.session.with_history_index.push(target.name.clone());
        let key = &self.stage.key.columns;
        let closed = format!("{} = {}", self.is_current, self.flag_clear);
        if let Some(statement) = self.dialect.index_rows_where(target.name, key, &closed) {
            target.session.run(&statement).await?;
        }
        Ok(())
    }

    /// Returns the linked columns that change in place, and then those whose change starts a version.
    pub(super) fn overwritten_and_versioned(&self) -> (Vec<String>, Vec<String>) {
        let in_place = |column: &String| {
            self.scd.overwrite.contains(column)
                || self.scd.previous.contains_key(column)
                || self.stage.effective_copies.contains(column)
        };
        self.stage.values.iter().cloned().partition(in_place)
    }

    /// Makes the rows of `part`, which has one for each key, the current versions.
    pub(in crate::table) async fn apply(
        &self,
        target: &mut Target<'_, '_>,
        part: &RowSubset,
    ) -> Result<Outcome> {
        let (overwritten, versioned) = self.overwritten_and_versioned();
        let mut refused = self.rows_from_the_past(target, part).await?;
        let late: Vec<u64> = refused.iter().map(|refusal| refusal.row).collect();
        let part = part
            .narrow(&rows_except(target.session.dialect, &late), part.rows.saturating_sub(late.len() as u64));
        self.find_versions(target, &part, &versioned).await?;

        let writes = self.version_statements(target, &part, &overwritten)?;
        let counts = match refusals::try_all(target, &writes).await? {
            Some(counts) => counts,
            None => {
                target.session.index_by_row(VERSIONS, ROW).await?;
                let finder = SuspectFinder::new(target, Some(&self.stage.key)).await?;
                let written = refusals::write_around_refusals(target, &part, &writes, Some(&finder)).await?;
                refused.extend(written.refused);
                written.counts
            }
        };
        let superseded = counts[0];
        let corrected = if overwritten.is_empty() { 0 } else { counts[1] };
        let opened = counts[counts.len() - 1];
        let refused_by_target = (refused.len() - late.len()) as u64;
        let receipt = Receipt {
            inserted: opened.saturating_sub(superseded),
            updated: superseded + corrected,
            unchanged: part.rows.saturating_sub(opened + corrected + refused_by_target),
            ..Receipt::default()
        };
        Ok(Outcome { receipt, refused })
    }

    /// Renders the statements that close superseded versions, correct the `overwritten` columns if there are any, and
    /// open the new versions, in that order.
    fn version_statements(
        &self,
        target: &Target<'_, '_>,
        part: &RowSubset,
        overwritten: &[String],
    ) -> Result<Vec<SubsetStatement>> {
        let versions = RowSubset::whole(VERSIONS, 0).template();
        let closing = self.closing_assignments(format!("s.{}", self.valid_from));
        let mut writes = vec![self.update_statement(target, &closing, &versions, &self.same_key_and_current)];
        if !overwritten.is_empty() {
            // Changes of type 1 and 3 go into the versions that stay current.
            let set: Vec<_> = self.previous_assignments().chain(copy_assignments(overwritten)).collect();
            let condition = format!("{} AND {}", self.same_key_and_current, self.differ_in(overwritten));
            writes.push(self.update_statement(target, &set, &part.template(), &condition));
        }
        let history = self.scd.previous.values().chain(&self.scd.version).chain([&self.scd.valid_from]);
        let mut filled = copy_assignments(history);
        filled.push((self.valid_to.clone(), "NULL".into()));
        filled.push((self.is_current.clone(), self.flag_set.clone()));
        writes.push(self.open_versions_statement(target, filled, &format!("{versions} AS s"))?);
        Ok(writes)
    }

    /// Renders an UPDATE of the versions `t` that meet `condition` with a row `s` of `from`.
    fn update_statement(
        &self,
        target: &Target<'_, '_>,
        set: &[(String, String)],
        from: &str,
        condition: &str,
    ) -> SubsetStatement {
        SubsetStatement {
            sql: target.update(set, Some(from), condition),
            rows: format!("{from} AS s, {} AS t WHERE {condition}", self.table),
        }
    }

    /// Runs [`Self::update_statement`], and returns the number of versions that it has changed.
    pub(super) async fn update(
        &self,
        target: &mut Target<'_, '_>,
        set: &[(String, String)],
        from: &str,
        condition: &str,
    ) -> Result<u64> {
        let SubsetStatement { sql, rows } = self.update_statement(target, set, from, condition);
        target.change(&sql, &rows).await
    }

    /// Returns the assignments that close a version at the time `at`.
    pub(super) fn closing_assignments(&self, at: String) -> [(String, String); 2] {
        [(self.valid_to.clone(), at), (self.is_current.clone(), self.flag_clear.clone())]
    }

    /// Returns the condition that the staged row `s` took effect before the current version `t`.
    pub(super) fn is_earlier(&self) -> String {
        // The target's copy of the column may have moved on since the version started.
        let mut earlier = String::new();
        if self.stage.effective_copies_sort {
            for column in &self.stage.effective_copies {
                earlier += &format!(" OR s.{0} < t.{0}", quote(column));
            }
        }
        format!("(s.{EFFECTIVE} < t.{}{earlier})", self.valid_from)
    }

    /// Finds the rows that would start a version before the current one. Without `on_error`, the first is the fault.
    async fn rows_from_the_past(
        &self,
        target: &mut Target<'_, '_>,
        part: &RowSubset,
    ) -> Result<Vec<RefusedRow>> {
        let Self { table, same_key_and_current, .. } = self;
        let Some(column) = &self.scd.effective else { return Ok(Vec::new()) };
        // A row that changes nothing may have any date.
        let backwards = format!(
            "SELECT s.{ROW} FROM {} AS s, {table} AS t WHERE {same_key_and_current} AND {} AND {} ORDER BY 1",
            part.sql(),
            self.is_earlier(),
            self.differ_in(&self.stage.values)
        );
        // One more row than `on_error` has room for is enough to fail the step.
        let backwards =
            self.dialect.limit(&backwards, target.context.rejects.room().min(u64::from(u32::MAX)) + 1);
        let fault = |row: u64| -> Fault {
            let error =
                ConversionError::new(0, "the value is earlier than that of its key's current version");
            error.at(column, "`effective`", row.saturating_sub(1), "load changes in their order")
        };
        let rows = target.session.select_number_list(&backwards).await?;
        match rows.first() {
            Some(row) if !target.context.rejects.are_kept() => Err(fault(*row)),
            _ => Ok(rows.into_iter().map(|row| RefusedRow { row, fault: fault(row) }).collect()),
        }
    }

    /// Returns the condition that `s` and `t` differ in any of these columns.
    pub(super) fn differ_in(&self, columns: &[String]) -> String {
        if columns.is_empty() {
            self.dialect.never().into()
        } else {
            self.dialect.rows_differ(&self.stage.columns(columns))
        }
    }

    /// Returns the assignment for the companion of each type 3 column.
    fn previous_assignments(&self) -> impl Iterator<Item = (String, String)> {
        self.scd.previous.iter().map(|(column, previous)| {
            let changed = self.differ_in(std::slice::from_ref(column));
            let previous = quote(previous);
            (previous.clone(), format!("CASE WHEN {changed} THEN t.{} ELSE t.{previous} END", quote(column)))
        })
    }

    /// Fills [`VERSIONS`] with the rows of `part` that have a new key, or differ in a `versioned` column.
    async fn find_versions(
        &self,
        target: &mut Target<'_, '_>,
        part: &RowSubset,
        versioned: &[String],
    ) -> Result<()> {
        let Self { scd, stage, table, valid_from, same_key_and_current, .. } = self;
        let at = if self.is_dated { format!("s.{EFFECTIVE}") } else { self.now.clone() };
        let mut filled = vec![format!("{} AS {valid_from}", later_of(&at, &format!("t.{valid_from}")))];
        filled.extend(
            scd.version.iter().map(|version| format!("coalesce(t.{0}, 0) + 1 AS {0}", quote(version))),
        );
        filled.extend(self.previous_assignments().map(|(name, value)| format!("{value} AS {name}")));
        filled.push(format!("CASE WHEN {} THEN 1 ELSE 0 END AS {IS_NEW}", stage.unmatched()));
        let query = format!(
            "SELECT s.*, {} FROM {} AS s LEFT JOIN {table} AS t ON {same_key_and_current} WHERE {} OR {}",
            filled.join(", "),
            part.sql(),
            stage.unmatched(),
            self.differ_in(versioned)
        );
        let row = number_column(ROW);
        target.session.fill_temporary(VERSIONS, &query, &[&row]).await?;
        let counts =
            format!("SELECT count(*), count(DISTINCT {ROW}), coalesce(max({IS_NEW}), 0) FROM {VERSIONS}");
        let [versions, keys, has_new_keys] = target.session.select_numbers(&counts).await?;
        if versions > keys {
            return Err(fault!(Refused, "the target has several current versions of one key")
                .with_hint(format!("close all but one, or check {KEY}")));
        }
        // A current version is later than all closed ones, so only a key without one needs the closed versions, which
        // may be long and without an index.
        if has_new_keys == 0 && !target.session.is_planning() {
            return Ok(());
        }

        self.continue_closed_keys(target).await
    }

    /// Makes a key that comes back after it was closed continue from its last version, in time and in number.
    async fn continue_closed_keys(&self, target: &mut Target<'_, '_>) -> Result<()> {
        let Self { scd, stage, table, valid_from, valid_to, is_current, flag_clear, .. } = self;
        let mut last = vec![format!("max(t.{valid_to}) AS {valid_to}")];
        let mut set =
            vec![(valid_from.clone(), later_of(&format!("t.{valid_from}"), &format!("s.{valid_to}")))];
        for version in scd.version.iter().map(|version| quote(version)) {
            last.push(format!("max(t.{version}) + 1 AS {version}"));
            set.push((version.clone(), later_of(&format!("t.{version}"), &format!("s.{version}"))));
        }
        let history = format!(
            "SELECT s.{ROW}, {} FROM {VERSIONS} AS s, {table} AS t \
             WHERE s.{IS_NEW} = 1 AND {} AND t.{is_current} = {flag_clear} GROUP BY s.{ROW}",
            last.join(", "),
            stage.same_key()
        );
        target.session.fill_temporary(HISTORY, &history, &[&number_column(ROW)]).await?;
        let same_row = format!("t.{ROW} = s.{ROW}");
        target.session.run(&self.dialect.update(VERSIONS, &set, Some(HISTORY), &same_row)).await?;
        Ok(())
    }

    /// Renders the INSERT of a version for each row `s` of `from`. `filled` has the columns that the load fills in,
    /// with their values.
    pub(super) fn open_versions_statement(
        &self,
        target: &Target<'_, '_>,
        filled: Vec<(String, String)>,
        from: &str,
    ) -> Result<SubsetStatement> {
        let mut columns = copy_assignments(self.stage.all_columns());
        columns.extend(filled);
        if let Some(surrogate) = &self.scd.surrogate_key
            && !target.column(surrogate)?.has_default
        {
            let surrogate = quote(surrogate);
            let taken = format!("coalesce((SELECT max({surrogate}) FROM {} AS taken), 0)", self.table);
            columns.push((surrogate, format!("{taken} + row_number() OVER (ORDER BY s.{ROW})")));
        }
        let insert = self.dialect.insert(target.name, &comma_list(&columns, |(column, _)| column.clone()));
        let values = comma_list(columns, |(_, value)| value);
        Ok(SubsetStatement {
            sql: format!("{insert} SELECT {values} FROM {from} ORDER BY s.{ROW}"),
            rows: from.into(),
        })
    }

    /// Closes the versions of the keys in `part`, which a journal has deleted.
    pub(super) async fn close(&self, target: &mut Target<'_, '_>, part: &RowSubset) -> Result<Outcome> {
        let at = later_of(&format!("s.{EFFECTIVE}"), &format!("t.{}", self.valid_from));
        let writes = [self.update_statement(
            target,
            &self.closing_assignments(at),
            &part.template(),
            &self.same_key_and_current,
        )];
        Ok(refusals::write_unscreened(target, part, &writes).await?.into_delete_outcome(part))
    }

    /// Fails with advice if the source's key has grown, and the target allows only one current version for the old key.
    pub(in crate::table) async fn check_current_index(&self, target: &mut Target<'_, '_>) -> Result<()> {
        let key = &self.stage.key;
        if !target.load.key.is_empty() || key.columns.len() == 1 {
            return Ok(());
        }
        let unique_keys = target.session.database.unique_keys(target.name).await?;
        let is_part_of_key = |columns: &[String]| {
            columns.len() < key.columns.len() && columns.iter().all(|column| key.contains(column))
        };
        let Some(index) = unique_keys.iter().find(|index| index.is_partial && is_part_of_key(&index.columns))
        else {
            return Ok(());
        };
        let columns = quote_list("", key.columns.iter().filter(|column| index.columns.contains(column)));
        let all = quote_list("", &key.columns);
        let keys = format!(
            "SELECT {all} FROM {} UNION SELECT {all} FROM {} WHERE {} = {}",
            self.stage.name,
            self.table,
            self.is_current,
            if target.context.closes_missing() { "NULL" } else { &self.flag_set }
        );
        let shared = format!("({keys}) AS s GROUP BY {columns} HAVING count(*) > 1");
        if target.load.of_changes && !target.context.only_reloads()
            || !target.session.has_any(&shared).await?
        {
            return Ok(());
        }
        Err(fault!(
            Refused,
            "the source's key is ({}), but a unique index of the target allows one current version for each \
             ({})",
            key.columns.join(", "),
            index.columns.join(", ")
        )
        .with_hint(
            "replace it with an index on the source's key, and fill in that key for the existing versions",
        ))
    }

    /// Closes all current versions that a truncate of the source has removed, and returns their number.
    pub(super) async fn close_all(
        &self,
        target: &mut Target<'_, '_>,
        Truncate { time, agent, .. }: &Truncate,
    ) -> Result<u64> {
        let whose = rows_of_agents(target, "t.", agent.as_deref().into_iter())?
            .unwrap_or(self.dialect.always().into());
        let at = later_of(
            &time_literal(*time, self.dialect, target.column(&self.scd.valid_from)?)?,
            &format!("t.{}", self.valid_from),
        );
        let current = format!("t.{} = {} AND {whose}", self.is_current, self.flag_set);
        let update = target.update(&self.closing_assignments(at), None, &current);
        target.change(&update, &format!("{} AS t WHERE {current}", self.table)).await
    }

    /// Closes the current versions of the keys that the stage lacks, and returns their number.
    pub(in crate::table) async fn close_missing(&self, target: &mut Target<'_, '_>) -> Result<u64> {
        let Self { valid_from, is_current, flag_set, now, .. } = self;
        let stage = &self.stage.name;
        // A dated input shows the world as of its latest row.
        let closing = if self.is_dated {
            format!("SELECT coalesce(max({EFFECTIVE}), {now}) AS moment FROM {stage}")
        } else {
            self.dialect.select_values(&format!("{now} AS moment"))
        };
        target.session.fill_temporary(CLOSING, &closing, &[]).await?;
        let missing = format!(
            "t.{is_current} = {flag_set} AND NOT EXISTS (SELECT 1 FROM {stage} AS s WHERE {}){}",
            self.stage.same_key(),
            erased_rows(target, "t.")?.map(|whose| format!(" AND {whose}")).unwrap_or_default()
        );
        self.update(
            target,
            &self.closing_assignments(later_of("s.moment", &format!("t.{valid_from}"))),
            CLOSING,
            &missing,
        )
        .await
    }
}
