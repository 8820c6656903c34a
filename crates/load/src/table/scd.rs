//! A slowly changing dimension, as set-based statements from the stage. A closed version never
//! changes, and the versions of one key never overlap.

use arrow::datatypes::{DataType, Field};
use chrono::Utc;
use rowferry_connectors::Dialect;
use rowferry_job::Scd;
use rowferry_types::{Result, fault, find_column, quote};

use super::stage::{EFFECTIVE, ROW, STAGE, Stage};
use super::{Target, list};
use crate::Receipt;

/// The staged rows that start a version, with the values that the load fills in.
const VERSIONS: &str = "_rowferry_versions";

/// The pieces of SQL that the statements share.
struct Dimension<'a> {
    dialect: &'static dyn Dialect,
    scd: &'a Scd,
    stage: &'a Stage,
    table: String,
    valid_from: String,
    valid_to: String,
    /// Matches a staged row with its key's current version.
    same_and_current: String,
    is_current: String,
    /// The assignment that ends a version's currency.
    not_current: String,
    now: String,
}

pub(super) async fn apply(target: &mut Target<'_>, stage: &Stage) -> Result<Receipt> {
    let dimension = Dimension::new(target, stage)?;
    let in_place = |column: &String| {
        dimension.scd.overwrite.contains(column)
            || dimension.scd.previous.contains_key(column)
            || stage.dating.contains(column)
    };
    let (overwritten, versioned): (Vec<String>, Vec<String>) =
        stage.values.iter().cloned().partition(in_place);

    dimension.check_order(target).await?;
    dimension.find_versions(target, &versioned).await?;
    let superseded = dimension.close_superseded(target).await?;
    let corrected = dimension.overwrite(target, &overwritten).await?;
    let opened = dimension.open_versions(target).await?;
    let deleted = if dimension.scd.close_missing { dimension.close_missing(target).await? } else { 0 };
    let unchanged = stage.rows.saturating_sub(opened + corrected);
    Ok(Receipt {
        inserted: opened.saturating_sub(superseded),
        updated: superseded + corrected,
        deleted,
        unchanged,
        ..Receipt::default()
    })
}

/// The later of two times; `a` if `b` is NULL.
fn later(a: &str, b: &str) -> String {
    format!("CASE WHEN {b} > {a} THEN {b} ELSE {a} END")
}

impl<'a> Dimension<'a> {
    fn new<'t: 'a>(target: &Target<'t>, stage: &'a Stage) -> Result<Self> {
        let (dialect, scd) = (target.database.dialect(), &target.load.scd);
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
        let flags =
            dialect.slot(target.column(&scd.is_current)?, &Field::new("", DataType::Boolean, false))?;
        if !(flags.data_type == DataType::Boolean || flags.data_type.is_integer()) {
            return Err(fault!(
                SchemaMismatch,
                "column `{}` is {}; make it a boolean, or an integer with 0 and 1",
                flags.name,
                flags.type_name
            ));
        }
        let flag = |value| {
            Ok::<_, rowferry_types::Fault>(format!(
                "{} = {}",
                quote(&scd.is_current),
                dialect.constant(value, target.column(&scd.is_current)?)
            ))
        };
        let now = format!("{}+00:00", Utc::now().format("%Y-%m-%d %H:%M:%S%.6f"));
        Ok(Self {
            table: target.name.quoted(),
            valid_from: quote(&scd.valid_from),
            valid_to: quote(&scd.valid_to),
            same_and_current: format!("{} AND t.{}", stage.same_key(), flag("1")?),
            is_current: flag("1")?,
            not_current: flag("0")?,
            now: dialect.constant(&now, target.column(&scd.valid_from)?),
            dialect,
            scd,
            stage,
        })
    }

    async fn check_order(&self, target: &mut Target<'_>) -> Result<()> {
        let Self { table, valid_from, same_and_current, .. } = self;
        let Some(column) = &self.scd.effective else { return Ok(()) };
        // A row that changes nothing may be as old as it likes.
        let changed = self.changed(&self.stage.values);
        // The target's copy of the column may have moved on since the version started.
        let copies = self.stage.dating.iter().filter(|_| self.stage.dating_sorts);
        let earlier: String = copies.map(|column| format!(" OR s.{0} < t.{0}", quote(column))).collect();
        let backwards = format!(
            "SELECT CAST(s.{ROW} AS TEXT) FROM {STAGE} AS s, {table} AS t WHERE {same_and_current} AND (s.{EFFECTIVE} < t.{valid_from}{earlier}) AND {changed} LIMIT 1"
        );
        match target.database.first_row(&backwards, &[]).await? {
            Some(row) => Err(fault!(
                BadValue,
                "column `{column}`, row {}: the value is earlier than that of its key's current version; load changes in their order",
                row.concat()
            )),
            None => Ok(()),
        }
    }

    fn changed(&self, columns: &[String]) -> String {
        if columns.is_empty() { "FALSE".into() } else { self.dialect.differ(columns) }
    }

    /// What a type 3 column's companion becomes.
    fn previous(&self, column: &String, previous: &str) -> String {
        format!(
            "CASE WHEN {} THEN t.{} ELSE t.{} END",
            self.dialect.differ(std::slice::from_ref(column)),
            quote(column),
            quote(previous)
        )
    }

    async fn find_versions(&self, target: &mut Target<'_>, versioned: &[String]) -> Result<()> {
        let Self { scd, stage, table, valid_from, valid_to, same_and_current, not_current, .. } = self;
        let at = if scd.effective.is_some() { format!("s.{EFFECTIVE}") } else { self.now.clone() };
        let mut filled = vec![format!("{} AS {valid_from}", later(&at, &format!("t.{valid_from}")))];
        filled.extend(
            scd.version.iter().map(|version| format!("coalesce(t.{0}, 0) + 1 AS {0}", quote(version))),
        );
        filled.extend(
            scd.previous.iter().map(|(column, previous)| {
                format!("{} AS {}", self.previous(column, previous), quote(previous))
            }),
        );
        let changed = self.changed(versioned);
        let query = format!(
            "SELECT s.*, {} FROM {STAGE} AS s LEFT JOIN {table} AS t ON {same_and_current} WHERE {} OR {changed}",
            filled.join(", "),
            stage.unmatched()
        );
        let versions = target.database.create_temporary(VERSIONS, &format!("AS {query}")).await?;
        target.run(&self.dialect.prepare_joins(&versions, &stage.key_list(""))).await?;
        if target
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
        let mut set =
            vec![format!("{valid_from} = {}", later(&format!("s.{valid_from}"), &format!("t.{valid_to}")))];
        for version in scd.version.iter().map(|version| quote(version)) {
            last.push(format!("max(t.{version}) + 1 AS {version}"));
            set.push(format!("{version} = {}", later(&format!("s.{version}"), &format!("t.{version}"))));
        }
        let (key, same_key) = (stage.key_list("t."), stage.same_key());
        let history = format!(
            "SELECT {key}, {} FROM {VERSIONS} AS s, {table} AS t WHERE {same_key} AND t.{not_current} GROUP BY {key}",
            last.join(", ")
        );
        target
            .run(&format!(
                "UPDATE {VERSIONS} AS s SET {} FROM ({history}) AS t WHERE {same_key}",
                set.join(", ")
            ))
            .await
            .map(drop)
    }

    async fn close_superseded(&self, target: &mut Target<'_>) -> Result<u64> {
        let Self { valid_from, valid_to, same_and_current, not_current, .. } = self;
        let update = self.dialect.update(target.name);
        target.run(&format!("{update} AS t SET {valid_to} = s.{valid_from}, {not_current} FROM {VERSIONS} AS s WHERE {same_and_current}")).await
    }

    /// Changes of type 1 and 3, in the versions that stay current.
    async fn overwrite(&self, target: &mut Target<'_>, columns: &[String]) -> Result<u64> {
        if columns.is_empty() {
            return Ok(0);
        }
        let values = columns.iter().map(|column| format!("{0} = s.{0}", quote(column)));
        let previous =
            self.scd.previous.iter().map(|(column, previous)| {
                format!("{} = {}", quote(previous), self.previous(column, previous))
            });
        let (update, set) =
            (self.dialect.update(target.name), list(values.chain(previous), |assignment| assignment));
        target
            .run(&format!(
                "{update} AS t SET {set} FROM {STAGE} AS s WHERE {} AND {}",
                self.same_and_current,
                self.dialect.differ(columns)
            ))
            .await
    }

    async fn open_versions(&self, target: &mut Target<'_>) -> Result<u64> {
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
        columns.push((&scd.is_current, dialect.constant("1", target.column(&scd.is_current)?)));
        if let Some(surrogate) = &scd.surrogate_key
            && !target.column(surrogate)?.has_default
        {
            let next = format!(
                "(SELECT coalesce(max({}), 0) FROM {table}) + row_number() OVER (ORDER BY s.{ROW})",
                quote(surrogate)
            );
            columns.push((surrogate, next));
        }
        let insert = dialect.insert(target.name, &list(&columns, |(column, _)| quote(column)));
        target
            .run(&format!(
                "{insert} SELECT {} FROM {VERSIONS} AS s ORDER BY s.{ROW}",
                list(columns, |(_, value)| value)
            ))
            .await
    }

    async fn close_missing(&self, target: &mut Target<'_>) -> Result<u64> {
        let Self { valid_from, valid_to, is_current, not_current, .. } = self;
        // A dated input shows the world as of its latest row.
        let at = match self.scd.effective {
            Some(_) => format!("coalesce((SELECT max({EFFECTIVE}) FROM {STAGE}), {})", self.now),
            None => self.now.clone(),
        };
        let (update, end) = (self.dialect.update(target.name), later(&at, &format!("t.{valid_from}")));
        let missing = format!("NOT EXISTS (SELECT 1 FROM {STAGE} AS s WHERE {})", self.stage.same_key());
        target
            .run(&format!(
                "{update} AS t SET {valid_to} = {end}, {not_current} WHERE t.{is_current} AND {missing}"
            ))
            .await
    }
}
