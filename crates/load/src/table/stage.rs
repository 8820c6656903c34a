//! The input of a keyed load in a temporary table, with the target's own types and one row for each key.
//! In the statements of this module and its users, `t` is the target and `s` the stage.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Field, Schema};
use rowferry_connectors::TargetColumn;
use rowferry_job::{LoadType, TableName};
use rowferry_types::{Result, Rows, SqlType, Tags, convert, describe, fault, find_column, quote, quote_list};

use super::{Link, Target, append, list};
use crate::linking;

pub(super) const STAGE: &str = "_rowferry_stage";
/// The row's number in the input.
pub(super) const ROW: &str = "_rowferry_row";
pub(super) const EFFECTIVE: &str = "_rowferry_effective";
const LATEST: &str = "_rowferry_latest";

/// Names of target columns, which the stage shares.
pub(super) struct Stage {
    pub key: Vec<String>,
    pub values: Vec<String>,
    /// The values that only repeat the input's `effective` column.
    pub dating: Vec<String>,
    /// False if they may be stored in a spelling that does not sort by time.
    pub dating_sorts: bool,
    pub rows: u64,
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
    pub(super) async fn fill(
        target: &mut Target<'_>,
        mut links: Vec<Link>,
        input: Rows,
        rows: u64,
    ) -> Result<Self> {
        let (load, dialect) = (target.load, target.database.dialect());
        let key = key(target, &links, &input)?;
        links.retain(|(column, _)| load.load_type != LoadType::Delete || key.contains(&column.name));
        links.iter_mut().for_each(|(column, _)| column.nullable &= !key.contains(&column.name));
        let effective =
            load.scd.effective.as_ref().map(|column| effective(&input.schema, column)).transpose()?;
        let dating_sorts =
            effective.as_ref().is_some_and(|(index, _)| input.schema.field(*index).meaning().is_none());
        let mut stage = Self { key, values: Vec::new(), dating: Vec::new(), dating_sorts, rows };
        for (column, source) in &links {
            if !stage.key.contains(&column.name) {
                stage.values.push(column.name.clone());
                stage.dating.extend(
                    effective.as_ref().filter(|(index, _)| index == source).map(|_| column.name.clone()),
                );
            }
        }

        // The stage's own columns, each with its SQL type.
        let mut own = vec![(Field::new(ROW, DataType::Int64, false), None, "BIGINT".to_owned())];
        if let Some(column) = &load.latest_by {
            let (index, data_type) = ordering(&input.schema, "`latest_by`", column)?;
            let field = Field::new(LATEST, data_type, true);
            let sql_type = target.database.type_for(&field).await?;
            own.push((field, Some(index), sql_type));
        }
        if let Some((index, data_type)) = effective {
            let valid_from = target.column(&load.scd.valid_from).map_err(|fault| fault.within("`scd`"))?;
            own.push((Field::new(EFFECTIVE, data_type, false), Some(index), dialect.same_type(valid_from)));
        }
        let shared =
            list(&links, |(column, _)| format!("{} {}", quote(&column.name), dialect.same_type(column)));
        let definitions = list(&own, |(field, _, sql_type)| format!("{} {sql_type}", field.name()));
        let table = target.database.create_temporary(STAGE, &format!("({shared}, {definitions})")).await?;

        let made = target.database.columns(&table).await?.unwrap_or_default().into_iter().skip(links.len());
        let own_link = |(place, (mut column, (field, ..))): (usize, (TargetColumn, &(Field, _, _)))| {
            column.nullable = field.is_nullable();
            (column, input.schema.fields().len() + place)
        };
        links.extend(made.zip(&own).enumerate().map(own_link).collect::<Vec<_>>());
        let input = extended(input, own.into_iter().map(|(field, source, _)| (field, source)).collect());
        append(target.database, &table, links, input, rows).await.map_err(|mut fault| {
            let named = [(EFFECTIVE, &load.scd.effective), (LATEST, &load.latest_by)];
            named.iter().for_each(|(ours, theirs)| {
                fault.message = fault.message.replace(ours, theirs.as_deref().unwrap_or(ours))
            });
            fault
        })?;
        stage.keep_one_row_per_key(target, &table).await?;
        Ok(stage)
    }

    async fn keep_one_row_per_key(&mut self, target: &mut Target<'_>, table: &TableName) -> Result<()> {
        let key = self.key_list("");
        target.run(&target.database.dialect().prepare_joins(table, &key)).await?;
        if target.load.latest_by.is_some() {
            let ranked = format!(
                "SELECT {ROW}, rank() OVER (PARTITION BY {key} ORDER BY {LATEST} DESC NULLS LAST) AS place FROM {STAGE}"
            );
            self.rows -= target.run(&format!("DELETE FROM {STAGE} WHERE {ROW} IN (SELECT {ROW} FROM ({ranked}) AS ranked WHERE place > 1)")).await?;
        }
        let twice = format!(
            "SELECT CAST(min({ROW}) AS TEXT), CAST(max({ROW}) AS TEXT) FROM {STAGE} GROUP BY {key} HAVING count(*) > 1 LIMIT 1"
        );
        let Some(rows) = target.database.first_row(&twice, &[]).await? else { return Ok(()) };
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
fn key(target: &Target<'_>, links: &[Link], input: &Rows) -> Result<Vec<String>> {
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
        fault!(
            BadJob,
            "neither the target nor the source has a primary key; say which columns match rows with `key`"
        )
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
fn extended(input: Rows, more: Vec<(Field, Option<usize>)>) -> Rows {
    let fields = input
        .schema
        .fields()
        .iter()
        .cloned()
        .chain(more.iter().map(|(field, _)| Arc::new(field.clone().with_nullable(true))));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    input.map_batches(schema, move |batch, before| {
        let added = more.iter().map(|(field, source)| match source {
            Some(index) => convert(batch.column(*index), field.data_type()).map_err(|misfit| {
                misfit.at(field.name(), &describe(field.data_type()), before, "correct the value")
            }),
            None => Ok(Arc::new(Int64Array::from_iter_values(
                (before.cast_signed() + 1..).take(batch.num_rows()),
            )) as ArrayRef),
        });
        batch.columns().iter().cloned().map(Ok).chain(added).collect()
    })
}
