//! The stage: a temporary table that holds the input of a keyed load in the target's own types, so that a few
//! statements can change the target from it. In those statements, `t` is the target and `s` is the stage.
//!
//! A keyed load, such as `upsert`, matches rows by a key. A target column is linked if an input column feeds it. A
//! dimension is a slowly changing dimension, which keeps a row for each version of a key. Its `effective` column says
//! when a version starts. `latest_by` names the column whose greatest value wins among the rows of one key.

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_connector::sink::{Basis, InputContext, check_count};
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Result, fault, quote};
use rowferry_data::{RejectHandler, Rows, Tags, changes, convert_column, describe};
use rowferry_job::{LoadType, TableName};

use super::emptying::rows_of_agents;
use super::key::Key;
use super::ordering::{dated_by, effective_column, follows_commits, ordering_column};
use super::repeats::Repeats;
use super::sql::staging_definitions;
use super::stage_columns::{
    AFTER, BEFORE, COMMIT, EFFECTIVE, KIND, LATEST, MASK, ROW, SEQUENCE, SITE, rows_among,
};
use super::target::{Target, columns_of};
use super::withheld::WithheldRows;
use super::{append, clashes, sites};
use crate::constraints::NativeUpsert;
use crate::session::Session;
use crate::{TargetColumn, Temporary};

/// The stage's name. A load that needs several at once adds a number to it.
pub(super) const STAGE: &str = "_rowferry_stage";
/// A temporary table with the numbers of staged rows that are about to be removed.
const LOSERS: &str = "_rowferry_losers";

/// A filled stage. Its columns have the names of the target's.
pub(super) struct Stage {
    /// The temporary table's name.
    pub name: String,
    pub key: Key,
    /// The linked columns outside the key.
    pub values: Vec<String>,
    /// Those of `values` that only repeat the input's `effective` column.
    pub effective_copies: Vec<String>,
    /// This is false if those copies may be stored in a format that does not sort by time.
    pub effective_copies_sort: bool,
    pub rows: u64,
    /// How many rows have been removed because a later one has their key.
    pub skipped: u64,
    /// The engine's own statement for an upsert, if that can be used.
    pub upsert: Option<NativeUpsert>,
    /// New rows that wait in memory to be inserted straight into the target, and are not among `rows`.
    pub withheld: Option<WithheldRows>,
    /// This is false once it is known that each key has only one staged row.
    pub may_repeat_keys: bool,
    /// The column [`SITE`], if the stage has it.
    pub site: Option<TargetColumn>,
    linked_columns: Vec<TargetColumn>,
}

/// One of the columns that the stage has beyond the target's.
struct ExtraColumn {
    column: TargetColumn,
    field: Field,
    /// The index of the input column that it copies. Without one, it numbers the rows.
    source: Option<usize>,
}

impl Stage {
    /// Creates the temporary table `name`, and copies the input into it. A key may still have several rows afterwards.
    /// With `may_withhold`, rows that are new to the source can wait in [`Self::withheld`] instead.
    pub(super) async fn fill(
        target: &mut Target<'_, '_>,
        name: &str,
        key: Key,
        input: Rows,
        may_withhold: bool,
    ) -> Result<Self> {
        let load = target.load;
        let effective = match dated_by(load) {
            Some(column) => Some(effective_column(&input.schema, column)?),
            None => None,
        };
        let mut stage =
            Self::new(target, name, key, &input.schema, effective.as_ref().map(|(index, _)| *index));
        stage.upsert = stage.native_upsert(target).await?;
        let mut extras = extra_columns(target, &input.schema, effective).await?;
        if let Some(site) = site_column(target, &input.schema, &stage.key).await? {
            stage.site = Some(site.column.clone());
            extras.push(site);
        }
        let mut columns = stage.linked_columns.clone();
        columns.extend(extras.iter().map(|extra| extra.column.clone()));
        stage.create(target.session, target.context, &columns).await?;
        let adoption = stage.adoption_statement(target, &input.schema);

        let mut links = target.table.links.clone();
        links.extend(extras.iter().map(|extra| extra.column.clone()).zip(input.schema.fields().len()..));
        let rows = target.fit(&links, with_extra_columns(input, extras, target.context.rejects.handler()))?;
        stage.insert_rows(target, columns, rows, may_withhold).await?;
        if let Some(statement) = adoption {
            stage.may_repeat_keys |= target.session.run(&statement).await? > 0;
        }
        if stage.upsert.is_none() {
            stage.prepare_joins(target).await?;
        }
        Ok(stage)
    }

    /// Describes an empty stage. It also changes the target's links, so that a NULL in the key is refused and a delete
    /// stages nothing but keys. `effective` is the index of the input column that dates a dimension's rows.
    fn new(
        target: &mut Target<'_, '_>,
        name: &str,
        key: Key,
        input: &Schema,
        effective: Option<usize>,
    ) -> Self {
        let links = &mut target.table.links;
        if target.load.load_type == LoadType::Delete {
            links.retain(|(column, _)| key.contains(&column.name) || key.rest.contains(&column.name));
        }
        let mut values = Vec::new();
        let mut effective_copies = Vec::new();
        for (column, source) in links.iter_mut() {
            if key.contains(&column.name) {
                column.nullable = false;
                column.in_primary_key = true;
                continue;
            }
            values.push(column.name.clone());
            if effective == Some(*source) {
                effective_copies.push(column.name.clone());
            }
        }
        Self {
            name: name.into(),
            key,
            values,
            effective_copies,
            effective_copies_sort: effective.is_some_and(|index| input.field(index).meaning().is_none()),
            rows: 0,
            skipped: 0,
            upsert: None,
            withheld: None,
            may_repeat_keys: true,
            site: None,
            linked_columns: columns_of(links),
        }
    }

    /// Creates the empty temporary table.
    async fn create(
        &self,
        session: &mut Session<'_>,
        context: &InputContext,
        columns: &[TargetColumn],
    ) -> Result<()> {
        let mut definitions = staging_definitions(session.dialect, columns);
        let is_read_by_row =
            context.rejects.are_kept() || context.load.latest_by.is_some() || context.load.of_changes;
        // Without transactional DDL, adding the index later would end the transaction.
        if is_read_by_row && !session.dialect.has_transactional_ddl() {
            definitions += &format!(", PRIMARY KEY ({ROW})");
        }
        session.create_temporary(&self.name, Temporary::Columns(&definitions), &self.key_columns()).await
    }

    /// Sends the converted rows to the temporary table, and notes on the way whether a key repeats.
    async fn insert_rows(
        &mut self,
        target: &mut Target<'_, '_>,
        columns: Vec<TargetColumn>,
        rows: Rows,
        may_withhold: bool,
    ) -> Result<()> {
        let table = self.table_name();
        let key = (0..columns.len()).filter(|index| self.key.contains(&columns[*index].name)).collect();
        let (repeats, rows) = Repeats::watch(rows, key);
        if may_withhold && self.upsert.is_some() && repeats.can_tell {
            let (withheld, rows) = WithheldRows::withhold(rows, columns.clone(), repeats.clone());
            self.rows = target.session.append(&table, columns, rows).await?;
            check_count(target.context.good_rows(), self.rows + withheld.rows())?;
            self.withheld = Some(withheld);
        } else {
            self.rows = append::append_rows(target, &table, columns, rows).await?;
        }
        self.may_repeat_keys = repeats.are_possible() || target.session.is_planning();
        Ok(())
    }

    /// Returns the statement that gives staged keys the formats in which the target already has their values, if the
    /// engine needs one.
    fn adoption_statement(&self, target: &Target<'_, '_>, input: &Schema) -> Option<String> {
        if target.session.created.contains(target.name) {
            return None;
        }
        let links = target.table.links.iter().filter(|(column, _)| self.key.contains(&column.name));
        let key: Vec<_> = links.map(|(column, source)| (column, input.field(*source))).collect();
        target.session.dialect.adopt_stored_formats(target.name, &self.name, ROW, &key)
    }

    /// Makes the stage quick to join by its key.
    pub(super) async fn prepare_joins(&self, target: &mut Target<'_, '_>) -> Result<()> {
        target.session.prepare_joins(&self.name, &self.key_columns()).await
    }

    pub(super) fn table_name(&self) -> TableName {
        TableName { schema: None, name: self.name.clone() }
    }

    /// Removes the staged rows with these numbers.
    pub(super) async fn remove(&self, target: &mut Target<'_, '_>, rows: &[u64]) -> Result<u64> {
        let mut removed = 0;
        for condition in rows_among(rows) {
            removed += target.session.run(&format!("DELETE FROM {} WHERE {condition}", self.name)).await?;
        }
        Ok(removed)
    }

    /// Asks for the engine's own upsert, if the load's key is the primary key and the input feeds every other column.
    async fn native_upsert(&self, target: &mut Target<'_, '_>) -> Result<Option<NativeUpsert>> {
        // An unlinked column's default would be computed for updated rows too, and a sequence would lose numbers.
        let is_covered = |column: &TargetColumn| {
            if column.in_primary_key {
                self.key.contains(&column.name)
            } else {
                column.computed || self.values.contains(&column.name)
            }
        };
        if !matches!(target.load.load_type, LoadType::Upsert | LoadType::Apply)
            || !self.key.is_plain()
            || !target.table.columns.iter().all(is_covered)
        {
            return Ok(None);
        }
        target.session.database.upsert_by_primary_key(target.name, &self.key.columns, &self.values).await
    }

    /// Groups the rows that meet `condition` by `group`, which includes the key, and keeps those of each group that
    /// come first in `order`. It returns how many rows it has removed.
    pub(super) async fn keep_first(
        &self,
        target: &mut Target<'_, '_>,
        condition: &str,
        group: &str,
        order: &str,
    ) -> Result<u64> {
        if !self.may_repeat_keys {
            return Ok(0);
        }
        let ranked = format!(
            "SELECT {ROW}, rank() OVER (PARTITION BY {group} ORDER BY {order}) AS place FROM {} WHERE {condition}",
            self.name
        );
        target
            .session
            .fill_temporary(LOSERS, &format!("SELECT {ROW} FROM ({ranked}) AS ranked WHERE place > 1"), &[])
            .await?;
        target.session.run(&target.session.dialect.delete(&self.table_name(), LOSERS, &[ROW.into()])).await
    }

    /// Removes the rows that lose by `latest_by`, and fails if a key still has two rows.
    pub(super) async fn keep_one_row_per_key(&mut self, target: &mut Target<'_, '_>) -> Result<()> {
        if !self.may_repeat_keys {
            return Ok(());
        }
        let key = self.key.groups("");
        if target.load.latest_by.is_some() {
            let order = target.session.dialect.descending_nulls_last(LATEST);
            let all = target.session.dialect.always();
            self.skipped = self.keep_first(target, all, &key, &order).await?;
            self.rows -= self.skipped;
        }
        let twice =
            format!("SELECT min({ROW}), max({ROW}) FROM {} GROUP BY {key} HAVING count(*) > 1", self.name);
        let twice = target.session.dialect.limit(&twice, 1);
        let Some(rows) = target.session.first_row(&twice, &[]).await? else {
            self.may_repeat_keys = false;
            return Ok(());
        };
        clashes::check_within_stage(target, self).await?;
        let rows = format!("rows {} have the same key ({})", rows.join(" and "), self.key.columns.join(", "));
        Err(match &target.load.latest_by {
            Some(column) => fault!(BadValue, "{rows}, and the same `{column}`")
                .with_hint("choose a `latest_by` that tells them apart"),
            None if target.load.of_changes || self.key.is_too_narrow => self.key.not_unique_fault(&rows),
            None => {
                fault!(BadValue, "{rows}, so the load cannot tell which to take").with_hint(in_job_or_copy(
                    "say which wins with `latest_by`, or check `key`",
                    "check --key, or say which wins with `latest_by` in a job file",
                ))
            }
        })
    }

    /// Removes the rows that lose by `latest_by` to the target's row, which the condition `present` matches. A row may
    /// come late, and must then not overwrite a later one of an earlier batch.
    ///
    /// An input of all rows is left as it is, so that a reset brings the target back to a source that was restored.
    pub(super) async fn remove_outdated(
        &mut self,
        target: &mut Target<'_, '_>,
        input: &Schema,
        present: &str,
    ) -> Result<()> {
        let Some(latest_by) = &target.load.latest_by else { return Ok(()) };
        // Where the source has one row for each key, the row that was read last is its present state.
        let is_one_row = self.key.holds_source_key && self.key.keeps_sites_apart;
        let basis = target.context.entry.basis;
        if !matches!(basis, Basis::FromStart | Basis::Continued) || is_one_row {
            return Ok(());
        }
        let (index, _) = ordering_column(input, "`latest_by`", latest_by)?;
        let Some((column, _)) = target.table.links.iter().find(|(_, source)| *source == index) else {
            return Err(fault!(
                SchemaMismatch,
                "the target does not keep the `latest_by` column `{latest_by}`, so a row that comes late could \
                 overwrite a later one"
            )
            .with_hint("add that column to the target, and link it").blaming_target());
        };
        // Where sites share keys, the target's row may be another site's, which only a reset of all has given up.
        let is_first_batch = target.context.entry.follows.is_none_or(|batch| batch == 0);
        if basis == Basis::FromStart && (self.key.keeps_sites_apart || is_first_batch) {
            return Ok(());
        }
        let mut present = present.to_owned();
        let continuing = sites::continuing_agents(target.context);
        if self.key.keeps_sites_apart
            && continuing.len() < target.context.provenance.agents.len()
            && let Some(their_rows) = rows_of_agents(target, "s.", continuing.iter().map(String::as_str))?
        {
            present += &format!(" AND {their_rows}");
        }
        let dialect = target.session.dialect;
        let name = quote(&column.name);
        let sortable = |alias: &str| dialect.sortable(&format!("{alias}.{name}"), column, input.field(index));
        let Some((staged, stored)) = sortable("s")?.zip(sortable("t")?) else {
            return Err(fault!(
                SchemaMismatch,
                "the type of the target's column `{}` does not sort as `latest_by` does, so a row that comes \
                 late could overwrite a later one",
                column.name
            )
            .with_hint("give the column the input's type"));
        };
        let outdated = format!(
            "SELECT s.{ROW} FROM {} AS s, {} AS t WHERE {present} AND ({staged} < {stored} OR s.{name} IS NULL \
             AND t.{name} IS NOT NULL)",
            self.name, target.table.sql_name
        );
        self.remove_losers(target, &outdated).await
    }

    /// Removes the rows whose numbers `query` selects, and counts them as skipped.
    pub(super) async fn remove_losers(&mut self, target: &mut Target<'_, '_>, query: &str) -> Result<()> {
        let dialect = target.session.dialect;
        target.session.fill_temporary(LOSERS, query, &[]).await?;
        let removed = target.session.run(&dialect.delete(&self.table_name(), LOSERS, &[ROW.into()])).await?;
        self.skipped += removed;
        self.rows -= removed;
        Ok(())
    }

    /// Returns the linked columns that have these names.
    pub(super) fn columns(&self, names: &[String]) -> Vec<&TargetColumn> {
        names.iter().flat_map(|name| self.linked_columns.iter().find(|column| column.name == *name)).collect()
    }

    pub(super) fn key_columns(&self) -> Vec<&TargetColumn> {
        self.columns(&self.key.columns)
    }

    /// Lists the names of the key's columns, and then of the other linked ones.
    pub(super) fn all_columns(&self) -> impl Iterator<Item = &String> + Clone {
        self.key.columns.iter().chain(&self.values)
    }

    /// Returns the condition that `t` and `s` have the same key.
    pub(super) fn same_key(&self) -> String {
        self.key.same("t", "s")
    }

    /// Returns the condition that an outer join by key has found no row `t`.
    pub(super) fn unmatched(&self) -> String {
        self.key.unmatched()
    }
}

/// Describes the columns that the stage needs beyond the target's. `effective` has the index and the type of the input
/// column that dates a dimension's rows.
async fn extra_columns(
    target: &mut Target<'_, '_>,
    input: &Schema,
    effective: Option<(usize, DataType)>,
) -> Result<Vec<ExtraColumn>> {
    let load = target.load;
    let field = Field::new(ROW, DataType::Int64, false);
    let integer = target.session.database.column_for(&field, 0).await?;
    let mut extras = vec![ExtraColumn { column: integer.clone(), field, source: None }];
    if let Some(latest_by) = &load.latest_by {
        let (index, data_type) = ordering_column(input, "`latest_by`", latest_by)?;
        let field = Field::new(LATEST, data_type, true);
        let mut column = target.session.database.column_for(&field, 0).await?;
        column.copy_of = Some(latest_by.clone());
        extras.push(ExtraColumn { column, field, source: Some(index) });
    }
    if load.of_changes {
        // Each of these has its name in the stage, and then its name in the input.
        let mut integers = vec![(KIND, KIND), (MASK, MASK), (BEFORE, BEFORE), (AFTER, AFTER)];
        if load.load_type == LoadType::Apply {
            integers.push((SEQUENCE, changes::SEQ));
        }
        for (name, source) in integers {
            if let Ok(index) = input.index_of(source) {
                let column = TargetColumn { name: name.into(), ..integer.clone() };
                let field = Field::new(name, DataType::Int64, false);
                extras.push(ExtraColumn { column, field, source: Some(index) });
            }
        }
    }
    if follows_commits(load) {
        let field = Field::new(COMMIT, DataType::Utf8, false);
        let column = target.session.database.column_for(&field, 0).await?;
        extras.push(ExtraColumn { column, field, source: input.index_of(changes::POSITION).ok() });
    }
    if let Some((index, data_type)) = effective {
        let valid_from = target.column(&load.scd.valid_from).map_err(|fault| fault.within("`scd`"))?;
        let column = TargetColumn {
            name: EFFECTIVE.into(),
            copy_of: dated_by(load).map(Into::into),
            nullable: false,
            ..valid_from.clone()
        };
        extras.push(ExtraColumn {
            column,
            field: Field::new(EFFECTIVE, data_type, false),
            source: Some(index),
        });
    }
    Ok(extras)
}

/// Describes the column [`SITE`], if the stage is to be searched for sites that have the same key.
async fn site_column(target: &mut Target<'_, '_>, input: &Schema, key: &Key) -> Result<Option<ExtraColumn>> {
    let source = input.fields().iter().position(|field| field.holds_agent_names());
    let has_logged_changes = target.load.of_changes && !target.context.only_reloads();
    if source.is_none() || key.keeps_sites_apart || has_logged_changes {
        return Ok(None);
    }
    let field = Field::new(SITE, DataType::Utf8, true);
    let column = target.session.database.column_for(&field, 0).await?;
    Ok(Some(ExtraColumn { column, field, source }))
}

/// Appends the extra columns to each batch of the input.
fn with_extra_columns(input: Rows, extras: Vec<ExtraColumn>, reject_handler: RejectHandler) -> Rows {
    let mut fields = input.schema.fields().to_vec();
    fields.extend(extras.iter().map(|extra| Arc::new(extra.field.clone().with_nullable(true))));
    input.map_batches_with_rejects(Arc::new(Schema::new(fields)), reject_handler, move |batch, before| {
        let mut columns = batch.columns().to_vec();
        for ExtraColumn { field, source, .. } in &extras {
            let Some(index) = *source else {
                let numbers = (before.cast_signed() + 1..).take(batch.num_rows());
                columns.push(Arc::new(Int64Array::from_iter_values(numbers)));
                continue;
            };
            let original = batch.schema_ref().field(index);
            let copy = convert_column(batch.column(index), original, field.data_type()).map_err(|error| {
                error.at(original.name(), &describe(field.data_type()), before, "correct the value")
            })?;
            columns.push(copy);
        }
        Ok(columns)
    })
}
