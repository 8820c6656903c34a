//! A transfer: the source's rows through `types`, `where` and `columns`, into a work table.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Schema};
use futures::StreamExt;
use rowferry_job::Transfer;
use rowferry_types::{Code, OrFault, Result, Rows, Tags, convert, convertible, describe, fault, find_column};

use super::Step;

impl Step<'_> {
    pub(super) async fn transfer(&self, transfer: &Transfer) -> Result<()> {
        let reading =
            rowferry_connectors::read(self.agent.connections.get(&transfer.connection)?, transfer).await?;
        self.meter.update(|counts| counts.expected = reading.expected);
        let mut rows = retyped(reading.rows, transfer)?;
        if let Some(filter) = transfer.filter.as_ref().filter(|_| !reading.filtered) {
            rows = self.agent.mapper.filter(rows, filter).await.map_err(|fault| fault.within("`where`"))?;
        }
        self.store(selected(rows, &transfer.columns)?).await.map(drop)
    }
}

fn retyped(rows: Rows, transfer: &Transfer) -> Result<Rows> {
    if transfer.types.is_empty() {
        return Ok(rows);
    }
    let retype = |field: &FieldRef| match transfer.types.get(field.name()) {
        None => Ok(field.as_ref().clone()),
        Some(to) if convertible(field.data_type(), &to.data_type()) => {
            Ok(Field::new(field.name(), to.data_type(), field.is_nullable()).with_meaning(*to))
        }
        Some(to) => Err(fault!(
            SchemaMismatch,
            "`types`: column `{}` is {}, which cannot become {to}; convert it in a map",
            field.name(),
            describe(field.data_type())
        )),
    };
    let schema = Arc::new(Schema::new(rows.schema.fields().iter().map(retype).collect::<Result<Vec<_>>>()?));
    Ok(rows.map_batches(Arc::clone(&schema), move |batch, before| {
        let converted = |(column, field): (_, &FieldRef)| {
            convert(column, field.data_type()).map_err(|misfit| {
                misfit.at(field.name(), &describe(field.data_type()), before, "correct the value, or `types`")
            })
        };
        batch.columns().iter().zip(schema.fields()).map(converted).collect()
    }))
}

/// Only `columns`, in their order. A key that has lost a column is no key.
fn selected(rows: Rows, columns: &[String]) -> Result<Rows> {
    if columns.is_empty() {
        return Ok(rows);
    }
    let names = rows.schema.fields().iter().map(|field| field.name().as_str());
    let positions =
        columns.iter().map(|column| find_column(column, names.clone())).collect::<Result<Vec<_>>>()?;
    Ok(Rows {
        schema: Arc::new(rows.schema.project(&positions).or_fault(Code::Internal, "pick columns")?),
        key: if rows.key.iter().all(|part| columns.contains(part)) { rows.key } else { Vec::new() },
        batches: rows
            .batches
            .map(move |batch| batch?.project(&positions).or_fault(Code::Internal, "pick columns"))
            .boxed(),
    })
}
