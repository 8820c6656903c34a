//! The input of a keyed load in a temporary table, with the target's own types and one row for each key.
//! In the statements of this module and its users, `t` is the target and `s` the stage.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_connectors::{TargetColumn, Temporary};
use rowferry_job::{Load, LoadType, TableName};
use rowferry_types::{
    Fault, Result, Rows, Sieve, SqlType, Tags, changes, convert_column, describe, fault, find_column, quote,
    quote_list,
};

use super::changes::{KIND, MASK};
use super::fresh::{self, Fresh};
use super::repeats::Repeats;
use super::{Link, Target, columns_of, list, plain};
use crate::{check_count, linking};

pub(super) const STAGE: &str = "_rowferry_stage";
/// The row's number in the input.
pub(super) const ROW: &str = "_rowferry_row";
pub(super) const EFFECTIVE: &str = "_rowferry_effective";
/// For a dimension that a journal dates, what tells commits apart. Their times may be equal.
pub(super) const COMMIT: &str = "_rowferry_commit";
const LOSERS: &str = "_rowferry_losers";
const LATEST: &str = "_rowferry_latest";

/// Names of target columns, which the stage shares.
pub(super) struct Stage {
    pub key: Vec<String>,
    pub values: Vec<String>,
    /// Parts of the key that a change may spell differently, though the target takes them for the same.
    pub respelled: Vec<String>,
    /// The values that only repeat the input's `effective` column.
    pub dating: Vec<String>,
    /// False if they may be stored in a spelling that does not sort by time.
    pub dating_sorts: bool,
    pub rows: u64,
    /// Rows that lost to a later one with their key.
    pub skipped: u64,
    /// The engine's own statement for an upsert, before and after its rows, if that can be used.
    pub upsert: Option<[String; 2]>,
    /// Rows of the input that are not among `rows`.
    pub fresh: Option<Fresh>,
    may_repeat_keys: bool,
    shared: Vec<TargetColumn>,
}

/// An input column that orders rows, and the type in which it sorts by value and not by spelling.
fn ordering(input: &Schema, key: &str, column: &str) -> Result<(usize, DataType)> {
    let index = find_column(column, input.fields().iter().map(|field| field.name().as_str()))
        .map_err(|fault| fault.within(key))?;
    let field = input.field(index);
    let by_value = |meaning: SqlType| {
        if meaning == SqlType::Numeric { DataType::Decimal128(38, 12) } else { meaning.data_type() }
    };
    Ok((index, field.meaning().map_or_else(|| field.data_type().clone(), by_value)))
}

/// The input column that dates a dimension's versions.
pub(super) fn dated_by(load: &Load) -> Option<&str> {
    load.scd.effective.as_deref().or(follows_commits(load).then_some(changes::TIME))
}

/// Whether the load makes a version for each commit of a journal.
pub(super) fn follows_commits(load: &Load) -> bool {
    load.of_changes && load.load_type == LoadType::Scd && load.scd.effective.is_none()
}

pub(super) fn effective(input: &Schema, column: &str) -> Result<(usize, DataType)> {
    match ordering(input, "`effective`", column)? {
        found @ (_, DataType::Date32 | DataType::Timestamp(..)) => Ok(found),
        (_, other) => Err(fault!(
            SchemaMismatch,
            "`effective` names `{column}`, which is {}; give it a date or timestamp type with `types`",
            describe(&other)
        )),
    }
}

impl Stage {
    /// It may still have several rows for a key.
    pub(super) async fn fill(target: &mut Target<'_, '_>, key: Vec<String>, input: Rows) -> Result<Self> {
        let (load, dialect) = (target.load, target.session.dialect);
        target.links.retain(|(column, _)| load.load_type != LoadType::Delete || key.contains(&column.name));
        for (column, _) in target.links.iter_mut().filter(|(column, _)| key.contains(&column.name)) {
            (column.nullable, column.in_primary_key) = (false, true);
        }
        let effective = dated_by(load).map(|column| effective(&input.schema, column)).transpose()?;
        let is_text = |(column, source): &&Link| {
            load.of_changes
                && key.contains(&column.name)
                && input.schema.field(*source).sql_type() == Some(SqlType::Text)
        };
        let others = target.links.iter().filter(|(column, _)| !key.contains(&column.name));
        let dates = |(_, source): &&Link| effective.as_ref().is_some_and(|(index, _)| index == source);
        let mut stage = Self {
            values: others.clone().map(|(column, _)| column.name.clone()).collect(),
            dating: others.filter(dates).map(|(column, _)| column.name.clone()).collect(),
            dating_sorts: effective
                .as_ref()
                .is_some_and(|(index, _)| input.schema.field(*index).meaning().is_none()),
            respelled: target.links.iter().filter(is_text).map(|(column, _)| column.name.clone()).collect(),
            shared: columns_of(&target.links),
            key,
            rows: 0,
            skipped: 0,
            upsert: None,
            fresh: None,
            may_repeat_keys: true,
        };
        stage.upsert = stage.own_upsert(target).await?;

        // The stage's own columns, each with the input column that it copies.
        let number = Field::new(ROW, DataType::Int64, false);
        let mut own = vec![(target.session.database.column_for(&number, 0).await?, number, None)];
        if let Some(column) = &load.latest_by {
            let (index, data_type) = ordering(&input.schema, "`latest_by`", column)?;
            let field = Field::new(LATEST, data_type, true);
            own.push((target.session.database.column_for(&field, 0).await?, field, Some(index)));
        }
        for name in [KIND, MASK].into_iter().filter(|_| load.of_changes) {
            let (index, field) = (input.schema.index_of(name).ok(), Field::new(name, DataType::Int64, false));
            own.push((target.session.database.column_for(&field, 0).await?, field, index));
        }
        if follows_commits(load) {
            let index = input.schema.index_of(changes::POSITION).ok();
            let field = Field::new(COMMIT, DataType::Utf8, false);
            own.push((target.session.database.column_for(&field, 0).await?, field, index));
        }
        if let Some((index, data_type)) = effective {
            let mut column =
                target.column(&load.scd.valid_from).map_err(|fault| fault.within("`scd`"))?.clone();
            (column.name, column.nullable) = (EFFECTIVE.into(), false);
            own.push((column, Field::new(EFFECTIVE, data_type, false), Some(index)));
        }
        let mut links = target.links.clone();
        links.extend(own.iter().map(|(column, ..)| column.clone()).zip(input.schema.fields().len()..));
        let mut definitions =
            list(&links, |(column, _)| format!("{} {}", quote(&column.name), dialect.same_type(column)));
        if target.terms.rejects.are_kept()
            || (load.latest_by.is_some() || load.of_changes) && !dialect.defines_in_transactions()
        {
            definitions += &format!(", PRIMARY KEY ({ROW})");
        }
        target
            .session
            .create_temporary(STAGE, Temporary::Columns(&definitions), &stage.columns(&stage.key))
            .await?;
        let withholds = stage.upsert.is_some() && fresh::suits(target, &input);
        let copies = own.into_iter().map(|(_, field, source)| (field, source)).collect();
        let rows = target.fit(&links, extended(input, copies, target.terms.rejects.sieve()));
        let named = [(EFFECTIVE, &load.scd.effective), (LATEST, &load.latest_by)];
        let in_their_names = |mut fault: Fault| {
            named.iter().for_each(|(ours, theirs)| {
                fault.message = fault.message.replace(ours, theirs.as_deref().unwrap_or(ours))
            });
            fault
        };
        let table = TableName { schema: None, name: STAGE.into() };
        let key = (0..links.len()).filter(|place| stage.key.contains(&links[*place].0.name)).collect();
        let (repeats, rows) = Repeats::watch(rows.map_err(in_their_names)?, key);
        let staged = if withholds && repeats.can_tell {
            let (fresh, rows) = Fresh::withhold(rows, columns_of(&links), repeats.clone());
            let staged = target.session.append(&table, columns_of(&links), rows).await?;
            check_count(target.terms.good_rows(), staged + stage.fresh.insert(fresh).rows()).map(|()| staged)
        } else {
            plain::append(target, &table, columns_of(&links), rows).await
        };
        stage.may_repeat_keys = repeats.are_possible() || target.session.rehearses();
        stage.rows = staged.map_err(in_their_names)?;
        if stage.upsert.is_none() {
            target.session.prepare_joins(STAGE, &stage.columns(&stage.key)).await?;
        }
        Ok(stage)
    }

    async fn own_upsert(&self, target: &mut Target<'_, '_>) -> Result<Option<[String; 2]>> {
        // An unlinked column's default would be computed for updated rows too, and a sequence would lose numbers.
        let is_placed = |column: &TargetColumn| match column.in_primary_key {
            true => self.key.contains(&column.name),
            false => column.computed || self.values.contains(&column.name),
        };
        if !matches!(target.load.load_type, LoadType::Upsert | LoadType::Apply)
            || !self.respelled.is_empty()
            || !target.columns.iter().all(is_placed)
        {
            return Ok(None);
        }
        target.session.database.upsert_by_primary_key(target.name, &self.key, &self.values).await
    }

    /// Of the rows that share `group`, which has the key, keeps those that come first in `order`.
    pub(super) async fn keep_first(
        &mut self,
        target: &mut Target<'_, '_>,
        group: &str,
        order: &str,
    ) -> Result<()> {
        if !self.may_repeat_keys {
            return Ok(());
        }
        let ranked = format!(
            "SELECT {ROW}, rank() OVER (PARTITION BY {group} ORDER BY {order}) AS place FROM {STAGE}"
        );
        target
            .session
            .fill(LOSERS, &format!("SELECT {ROW} FROM ({ranked}) AS ranked WHERE place > 1"), &[])
            .await?;
        let stage = TableName { schema: None, name: STAGE.into() };
        self.skipped =
            target.session.run(&target.session.dialect.delete(&stage, LOSERS, &[ROW.into()])).await?;
        self.rows -= self.skipped;
        Ok(())
    }

    pub(super) async fn keep_one_row_per_key(&mut self, target: &mut Target<'_, '_>) -> Result<()> {
        if !self.may_repeat_keys {
            return Ok(());
        }
        let key = self.key_list("");
        if target.load.latest_by.is_some() {
            self.keep_first(target, &key, &format!("{LATEST} IS NULL, {LATEST} DESC")).await?;
        }
        let twice =
            format!("SELECT min({ROW}), max({ROW}) FROM {STAGE} GROUP BY {key} HAVING count(*) > 1 LIMIT 1");
        let Some(rows) = target.session.first_row(&twice, &[]).await? else { return Ok(()) };
        let fix = match &target.load.latest_by {
            Some(column) => format!("and the same `{column}`; choose a `latest_by` that tells them apart"),
            None => "so the load cannot tell which to take; say which wins with `latest_by`, or check `key`"
                .into(),
        };
        Err(fault!(
            BadValue,
            "rows {} have the same key ({}), {fix}",
            rows.join(" and "),
            self.key.join(", ")
        ))
    }

    /// The target's columns with these names.
    pub(super) fn columns(&self, names: &[String]) -> Vec<&TargetColumn> {
        names.iter().flat_map(|name| self.shared.iter().find(|column| column.name == *name)).collect()
    }

    /// The key's columns, each after `prefix`.
    pub(super) fn key_list(&self, prefix: &str) -> String {
        quote_list(prefix, &self.key)
    }

    pub(super) fn same_key(&self) -> String {
        self.key
            .iter()
            .map(|column| format!("t.{0} = s.{0}", quote(column)))
            .collect::<Vec<_>>()
            .join(" AND ")
    }

    /// After an outer join by key, true where no target row matched.
    pub(super) fn unmatched(&self) -> String {
        format!("t.{} IS NULL", quote(self.key.first().map_or("", String::as_str)))
    }
}

/// The stated key, else the target's primary key, else the input's.
pub(super) fn key(target: &Target<'_, '_>, input: &Rows) -> Result<Vec<String>> {
    let links = &target.links;
    let (load, linked) = (target.load, links.iter().map(|(column, _)| column.name.as_str()));
    let primary = target
        .columns
        .iter()
        .filter(|column| column.in_primary_key && !load.managed_columns().contains(&column.name.as_str()));
    let primary = primary.map(|column| column.name.clone()).collect();
    let key = [load.key.clone(), primary, linking::input_key(load, &input.key)]
        .into_iter()
        .find(|key: &Vec<String>| !key.is_empty());
    let key = key.ok_or_else(|| {
        // One `key` seldom suits all of several tables.
        let fix = match target.is_one_of_many {
            true => "give either of them one, or leave the table out with \"!NAME\" in `tables`, and run `rowferry reset`",
            false => "say which columns match rows with `key`",
        };
        fault!(BadJob, "neither the target nor the source has a primary key; {fix}")
    })?;
    let resolve = |part: &String| {
        let named = |name: &String| {
            links
                .iter()
                .find(|(column, source)| column.name == *name || input.schema.field(*source).name() == name)
        };
        let exact = links.iter().find(|(column, _)| column.name == *part);
        let fed = exact.or_else(|| named(part)).or_else(|| named(linking::new_name(load, part)?));
        fed.map(|(column, _)| column.name.clone()).ok_or_else(|| {
            let fix = rowferry_types::suggest(part, linked.clone());
            fault!(
                SchemaMismatch,
                "the key's column `{part}` gets no value from the input; link it, or set `key` ({fix})"
            )
        })
    };
    key.iter().map(resolve).collect()
}

/// The input with more columns: copies of others in the field's type, or else the row's number.
fn extended(input: Rows, more: Vec<(Field, Option<usize>)>, sieve: Sieve) -> Rows {
    let fields = input
        .schema
        .fields()
        .iter()
        .cloned()
        .chain(more.iter().map(|(field, _)| Arc::new(field.clone().with_nullable(true))));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    input.sift_batches(schema, sieve, move |batch, before| {
        let added = more.iter().map(|(field, source)| match source {
            Some(index) => {
                convert_column(batch.column(*index), batch.schema_ref().field(*index), field.data_type())
                    .map_err(|misfit| {
                        misfit.at(
                            batch.schema_ref().field(*index).name(),
                            &describe(field.data_type()),
                            before,
                            "correct the value",
                        )
                    })
            }
            None => Ok(Arc::new(Int64Array::from_iter_values(
                (before.cast_signed() + 1..).take(batch.num_rows()),
            )) as ArrayRef),
        });
        batch.columns().iter().cloned().map(Ok).chain(added).collect()
    })
}
