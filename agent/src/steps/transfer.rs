//! A transfer: the source's rows through `types`, `where`, `cursor` and `columns`, into a work table.

use std::sync::{Arc, PoisonError};

use arrow::datatypes::{Field, FieldRef, Schema};
use futures::StreamExt;
use rowferry_connectors::{Reading, Request};
use rowferry_job::{Action, Cursor, Transfer};
use rowferry_types::{
    Code, OrFault, Position, Result, Rows, Sieve, Tags, always_converts, convert, convertible, describe,
    fault, find_column,
};

use super::{Findings, Gaps, Step, cursor};

impl Step {
    pub(super) async fn transfer(&self, transfer: &Transfer) -> Result<Findings> {
        let position: Position =
            self.assignment.position.clone().map(TryInto::try_into).transpose()?.unwrap_or_default();
        let known = self.marks_at(&position).await?;
        let mut request = Request {
            columns_only: self.assignment.limit == Some(0),
            rejects: self.rejects.clone(),
            ..Request::new(transfer.clone())
        };
        let column = match transfer.cursor.clone() {
            Some(Cursor::Column { name, lookback }) => {
                Some(cursor::Column { name, lookback, position: position.clone() })
            }
            _ => None,
        };
        match &column {
            Some(column) => {
                let is_left_out = !(transfer.columns.is_empty() || transfer.columns.contains(&column.name));
                request.transfer.columns.extend(is_left_out.then(|| column.name.clone()));
                request.since = column.since();
            }
            None => request.known_files = Arc::new(known.iter().copied().collect()),
        }
        let Reading { mut rows, filtered, expected, files } =
            rowferry_connectors::read(self.agent.connections.get(&transfer.connection)?, &request).await?;
        self.meter.update(|counts| counts.expected = expected);

        let risks = risks(&rows.schema, transfer);
        if let Some(column) = column.as_ref().filter(|_| self.rejects.are_kept()) {
            rows = column.without_old(rows, transfer.types.get(&column.name).copied())?;
        }
        rows = retyped(rows, transfer, self.rejects.sieve())?;
        if let Some(filter) = transfer.filter.as_ref().filter(|_| !filtered) {
            rows = self
                .agent
                .mapper
                .filter(rows, filter, &self.rejects)
                .await
                .map_err(|fault| fault.within("`where`"))?;
        }
        let mut tracker = None;
        if let Some(column) = column {
            let tracked = column.track(rows, known, self.rejects.sieve())?;
            (rows, tracker) = (tracked.0, Some(tracked.1));
        }
        let gaps = Gaps { is_delta: transfer.cursor.is_some(), rejected: 0 };
        let findings = self
            .deliver(selected(rows, &transfer.columns)?, gaps, &Action::Transfer(transfer.clone()), risks)
            .await?;
        if transfer.cursor.is_none() || self.assignment.limit.is_some() {
            return Ok(findings);
        }
        let moved = match tracker {
            Some(tracker) => tracker.lock().unwrap_or_else(PoisonError::into_inner).moved()?,
            None => with_files(&request, files),
        };
        Ok(Findings { position: Some(self.keep_position(moved).await?.unwrap_or(position)), ..findings })
    }

    async fn keep_position(&self, moved: Option<cursor::Moved>) -> Result<Option<Position>> {
        let Some((position, marks)) = moved else { return Ok(None) };
        if marks.is_empty() {
            return Ok(Some(position));
        }
        self.keep_marks(marks).await?;
        Ok(Some(Position { marks: Some(self.lease.clone()), ..position }))
    }
}

/// A file that has gone stays known, so that it is not read again if it comes back as it was.
fn with_files(request: &Request, mut files: Vec<u128>) -> Option<cursor::Moved> {
    files.retain(|file| !request.known_files.contains(file));
    files.first()?;
    files.extend(request.known_files.iter());
    Some((Position { value: Some(files.len().to_string()), ..Position::default() }, files))
}

fn risks(schema: &Schema, transfer: &Transfer) -> Vec<(String, String)> {
    let risk = |field: &FieldRef| {
        let to = transfer
            .types
            .get(field.name())
            .filter(|to| !always_converts(field.data_type(), &to.data_type()))?;
        Some((field.name().clone(), format!("the {} value does not fit {to}", describe(field.data_type()))))
    };
    schema.fields().iter().filter_map(risk).collect()
}

fn retyped(rows: Rows, transfer: &Transfer, sieve: Sieve) -> Result<Rows> {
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
    Ok(rows.sift_batches(Arc::clone(&schema), sieve, move |batch, before| {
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
