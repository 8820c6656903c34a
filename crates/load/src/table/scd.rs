//! A slowly changing dimension, as set-based statements from the stage. A closed version never
//! changes, and the versions of one key never overlap. No statement names a temporary table twice,
//! which MySQL forbids.

use arrow::datatypes::{DataType, Field};
use chrono::{DateTime, SubsecRound, Utc};
use rowferry_connectors::{Dialect, TargetColumn};
use rowferry_job::Scd;
use rowferry_types::{Limit, Misfit, Result, SqlType, fault, find_column, quote};

use super::changes::Truncate;
use super::keyed::Part;
use super::stage::{EFFECTIVE, ROW, STAGE, Stage};
use super::{Target, list};
use crate::Receipt;

/// The staged rows that start a version, with the values that the load fills in.
const VERSIONS: &str = "_rowferry_versions";
/// For those of them whose key has closed versions, where these end.
const HISTORY: &str = "_rowferry_history";
/// One row, with the time at which missing keys are closed.
const CLOSING: &str = "_rowferry_closing";

/// The pieces of SQL that the statements share.
pub(super) struct Dimension<'a> {
    dialect: &'static dyn Dialect,
    scd: &'a Scd,
    stage: &'a Stage,
    table: String,
    valid_from: String,
    valid_to: String,
    is_current: String,
    /// The values of that column.
    yes: String,
    no: String,
    /// Matches a staged row with its key's current version.
    pub same_and_current: String,
    now: String,
    /// The stage says when each row took effect.
    is_dated: bool,
}

/// The later of two times; `a` if `b` is NULL.
fn later(a: &str, b: &str) -> String {
    format!("CASE WHEN {b} > {a} THEN {b} ELSE {a} END")
}

/// A time in UTC, as finely as the column keeps it.
fn moment(time: DateTime<Utc>, dialect: &dyn Dialect, column: &TargetColumn) -> Result<String> {
    let slot = dialect.slot(column, &Field::new("", SqlType::TimestampTz.data_type(), false))?;
    let digits = slot.limits.iter().find_map(|limit| {
        if let Limit::SecondDigits(digits) = limit { u16::try_from(*digits).ok() } else { None }
    });
    let format = match slot.data_type {
        DataType::Date32 => "%Y-%m-%d",
        DataType::Timestamp(_, None) => "%Y-%m-%d %H:%M:%S%.6f",
        _ => "%Y-%m-%d %H:%M:%S%.6f+00:00",
    };
    dialect.constant(&time.trunc_subsecs(digits.unwrap_or(6)).format(format).to_string(), column)
}

impl<'a> Dimension<'a> {
    pub(super) fn new<'t: 'a>(target: &Target<'t, '_>, stage: &'a Stage) -> Result<Self> {
        let (dialect, scd) = (target.session.dialect, &target.load.scd);
        for column in target.load.managed_columns() {
            target.column(column).map_err(|_| {
                fault!(
                    SchemaMismatch,
                    "the target has no column `{column}` for its history; add it, or give its name in `scd`"
                )
            })?;
        }
        for column in scd.overwrite.iter().chain(scd.previous.keys()) {
            find_column(column, stage.values.iter().map(String::as_str))
                .map_err(|fault| fault.within("`scd`, among the linked columns"))?;
        }
        let flags = target.column(&scd.is_current)?;
        let kind = dialect.slot(flags, &Field::new("", DataType::Boolean, false))?.data_type;
        if !(kind == DataType::Boolean || kind.is_integer()) {
            return Err(fault!(
                SchemaMismatch,
                "column `{}` is {}; make it a boolean, or an integer with 0 and 1",
                flags.name,
                flags.type_name
            ));
        }
        let (is_current, yes) = (quote(&scd.is_current), dialect.constant("1", flags)?);
        Ok(Self {
            table: target.name.quoted(),
            valid_from: quote(&scd.valid_from),
            valid_to: quote(&scd.valid_to),
            same_and_current: format!("{} AND t.{is_current} = {yes}", stage.same_key()),
            no: dialect.constant("0", flags)?,
            is_dated: super::stage::dated_by(target.load).is_some(),
            now: moment(Utc::now(), dialect, target.column(&scd.valid_from)?)?,
            is_current,
            yes,
            dialect,
            scd,
            stage,
        })
    }

    pub(super) async fn apply(&self, target: &mut Target<'_, '_>, part: &Part) -> Result<Receipt> {
        let in_place = |column: &String| {
            self.scd.overwrite.contains(column)
                || self.scd.previous.contains_key(column)
                || self.stage.dating.contains(column)
        };
        let (overwritten, versioned): (Vec<String>, Vec<String>) =
            self.stage.values.iter().cloned().partition(in_place);
        self.check_order(target, part).await?;
        self.find_versions(target, part, &versioned).await?;
        let superseded = self
            .update(target, &self.closing(format!("s.{}", self.valid_from)), VERSIONS, &self.same_and_current)
            .await?;
        let corrected = self.overwrite(target, part, &overwritten).await?;
        let opened = self.open_versions(target).await?;
        Ok(Receipt {
            inserted: opened.saturating_sub(superseded),
            updated: superseded + corrected,
            unchanged: part.rows.saturating_sub(opened + corrected),
            ..Receipt::default()
        })
    }

    async fn update(
        &self,
        target: &mut Target<'_, '_>,
        set: &[(String, String)],
        from: &str,
        condition: &str,
    ) -> Result<u64> {
        let pairs = format!("{from} AS s, {} AS t WHERE {condition}", self.table);
        target.change(&self.dialect.update(&self.table, set, Some(from), condition), &pairs).await
    }

    fn closing(&self, at: String) -> [(String, String); 2] {
        [(self.valid_to.clone(), at), (self.is_current.clone(), self.no.clone())]
    }

    async fn check_order(&self, target: &mut Target<'_, '_>, Part { from, .. }: &Part) -> Result<()> {
        let Self { table, valid_from, same_and_current, .. } = self;
        let Some(column) = &self.scd.effective else { return Ok(()) };
        // A row that changes nothing may be as old as it likes.
        let changed = self.changed(&self.stage.values);
        // The target's copy of the column may have moved on since the version started.
        let copies = self.stage.dating.iter().filter(|_| self.stage.dating_sorts);
        let earlier: String = copies.map(|column| format!(" OR s.{0} < t.{0}", quote(column))).collect();
        let backwards = format!(
            "SELECT s.{ROW} FROM {from} AS s, {table} AS t WHERE {same_and_current} AND (s.{EFFECTIVE} < t.{valid_from}{earlier}) AND {changed} LIMIT 1"
        );
        let [row] = target.session.numbers(&backwards).await?;
        let misfit = Misfit::new(0, "the value is earlier than that of its key's current version");
        row.checked_sub(1).map_or(Ok(()), |before| {
            Err(misfit.at(column, "`effective`", before, "load changes in their order"))
        })
    }

    fn changed(&self, columns: &[String]) -> String {
        if columns.is_empty() { "FALSE".into() } else { self.dialect.differ(&self.stage.columns(columns)) }
    }

    /// Each type 3 column's companion, with what it becomes.
    fn previous(&self) -> impl Iterator<Item = (String, String)> {
        self.scd.previous.iter().map(|(column, previous)| {
            let (changed, previous) = (self.changed(std::slice::from_ref(column)), quote(previous));
            (previous.clone(), format!("CASE WHEN {changed} THEN t.{} ELSE t.{previous} END", quote(column)))
        })
    }

    async fn find_versions(
        &self,
        target: &mut Target<'_, '_>,
        Part { from, .. }: &Part,
        versioned: &[String],
    ) -> Result<()> {
        let Self { scd, stage, table, valid_from, valid_to, same_and_current, is_current, no, .. } = self;
        let at = if self.is_dated { format!("s.{EFFECTIVE}") } else { self.now.clone() };
        let mut filled = vec![format!("{} AS {valid_from}", later(&at, &format!("t.{valid_from}")))];
        filled.extend(
            scd.version.iter().map(|version| format!("coalesce(t.{0}, 0) + 1 AS {0}", quote(version))),
        );
        filled.extend(self.previous().map(|(name, value)| format!("{value} AS {name}")));
        let query = format!(
            "SELECT s.*, {} FROM {from} AS s LEFT JOIN {table} AS t ON {same_and_current} WHERE {} OR {}",
            filled.join(", "),
            stage.unmatched(),
            self.changed(versioned)
        );
        let key = stage.columns(&stage.key);
        target.session.fill(VERSIONS, &query, &key).await?;
        if target
            .session
            .count(&format!("(SELECT 1 AS one FROM {VERSIONS} GROUP BY {ROW} HAVING count(*) > 1) AS twice"))
            .await?
            > 0
        {
            return Err(fault!(
                Refused,
                "the target has several current versions of one key; close all but one, or check `key`"
            ));
        }

        // A key that comes back after it was closed goes on from its last version.
        let mut last = vec![format!("max(t.{valid_to}) AS {valid_to}")];
        let mut set = vec![(valid_from.clone(), later(&format!("t.{valid_from}"), &format!("s.{valid_to}")))];
        for version in scd.version.iter().map(|version| quote(version)) {
            last.push(format!("max(t.{version}) + 1 AS {version}"));
            set.push((version.clone(), later(&format!("t.{version}"), &format!("s.{version}"))));
        }
        let (keys, same_key) = (stage.key_list("s."), stage.same_key());
        let history = format!(
            "SELECT {keys}, {} FROM {VERSIONS} AS s, {table} AS t WHERE {same_key} AND t.{is_current} = {no} GROUP BY {keys}",
            last.join(", ")
        );
        target.session.fill(HISTORY, &history, &key).await?;
        target.session.run(&self.dialect.update(VERSIONS, &set, Some(HISTORY), &same_key)).await.map(drop)
    }

    /// Changes of type 1 and 3, in the versions that stay current.
    async fn overwrite(&self, target: &mut Target<'_, '_>, part: &Part, columns: &[String]) -> Result<u64> {
        if columns.is_empty() {
            return Ok(0);
        }
        let values = columns.iter().map(|column| (quote(column), format!("s.{}", quote(column))));
        let set: Vec<_> = self.previous().chain(values).collect();
        self.update(
            target,
            &set,
            &part.from,
            &format!("{} AND {}", self.same_and_current, self.changed(columns)),
        )
        .await
    }

    async fn open_versions(&self, target: &mut Target<'_, '_>) -> Result<u64> {
        let Self { scd, stage, table, dialect, .. } = self;
        let copied = stage
            .key
            .iter()
            .chain(&stage.values)
            .chain(scd.previous.values())
            .chain(&scd.version)
            .chain([&scd.valid_from]);
        let mut columns: Vec<_> = copied.map(|column| (column, format!("s.{}", quote(column)))).collect();
        columns.push((&scd.valid_to, "NULL".into()));
        columns.push((&scd.is_current, self.yes.clone()));
        let mut from = format!("{VERSIONS} AS s");
        if let Some(surrogate) = &scd.surrogate_key
            && !target.column(surrogate)?.has_default
        {
            from += &format!(", (SELECT coalesce(max({}), 0) AS taken FROM {table}) AS t", quote(surrogate));
            columns.push((surrogate, format!("t.taken + row_number() OVER (ORDER BY s.{ROW})")));
        }
        let insert = dialect.insert(target.name, &list(&columns, |(column, _)| quote(column)));
        let values = list(columns, |(_, value)| value);
        target.change(&format!("{insert} SELECT {values} FROM {from} ORDER BY s.{ROW}"), VERSIONS).await
    }

    /// Closes the versions of the keys in `part`, which a journal has deleted.
    pub(super) async fn close(&self, target: &mut Target<'_, '_>, part: &Part) -> Result<Receipt> {
        let at = later(&format!("s.{EFFECTIVE}"), &format!("t.{}", self.valid_from));
        let deleted = self.update(target, &self.closing(at), &part.from, &self.same_and_current).await?;
        Ok(Receipt { deleted, unmatched: part.rows.saturating_sub(deleted), ..Receipt::default() })
    }

    pub(super) async fn close_all(
        &self,
        target: &mut Target<'_, '_>,
        Truncate { time, agent, .. }: &Truncate,
    ) -> Result<u64> {
        let (time, whose) = (*time, target.of_agents(agent.as_deref().into_iter())?.unwrap_or("TRUE".into()));
        let at = later(
            &moment(time, self.dialect, target.column(&self.scd.valid_from)?)?,
            &format!("t.{}", self.valid_from),
        );
        let current = format!("t.{} = {} AND {whose}", self.is_current, self.yes);
        let update = self.dialect.update(&self.table, &self.closing(at), None, &current);
        target.change(&update, &format!("{} AS t WHERE {current}", self.table)).await
    }

    pub(super) async fn close_missing(&self, target: &mut Target<'_, '_>) -> Result<u64> {
        let Self { valid_from, is_current, yes, now, .. } = self;
        // A dated input shows the world as of its latest row.
        let closing = match self.is_dated {
            true => format!("SELECT coalesce(max({EFFECTIVE}), {now}) AS moment FROM {STAGE}"),
            false => format!("SELECT {now} AS moment"),
        };
        target.session.fill(CLOSING, &closing, &[]).await?;
        let missing = format!(
            "t.{is_current} = {yes} AND NOT EXISTS (SELECT 1 FROM {STAGE} AS s WHERE {}){}",
            self.stage.same_key(),
            target.erased()?.map(|whose| format!(" AND {whose}")).unwrap_or_default()
        );
        self.update(target, &self.closing(later("s.moment", &format!("t.{valid_from}"))), CLOSING, &missing)
            .await
    }
}
