//! A transfer: the source's rows through `types`, `where`, `cursor` and `columns`, into a work table.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use futures::{FutureExt, StreamExt};
use indexmap::IndexMap;
use rowferry_connectors::{Reading, Request, Source};
use rowferry_job::{Cursor, Origin, TableName, Transfer};
use rowferry_mapping::Table;
use rowferry_types::changes::{self, Provenance, Span};
use rowferry_types::{
    Code, Limit, OrFault, Position, Result, Rows, Sieve, SqlType, Tags, always_converts, convert,
    convertible, describe, fault, find_column, fingerprint, respelled,
};
use rowferry_worktable::{Contents, Gaps, Part, Resumed, SegmentInfo, Shelf};

use super::cursor::{self, Marks};
use super::script::Scripts;
use super::{Feed, Findings, Step};

/// What reading one table leaves behind, besides its rows.
struct Trail {
    table: Option<String>,
    columns: SchemaRef,
    progress: Progress,
}

enum Progress {
    Column(Arc<Mutex<cursor::Tracker>>),
    Files(Option<cursor::Moved>),
}

/// Those of `tables`, or else one without a name.
pub(super) fn table_names(source: &dyn Source, transfer: &Transfer) -> Vec<Option<String>> {
    match transfer.origin {
        Origin::Tables(_) => source.tables().iter().map(TableName::written).map(Some).collect(),
        _ => vec![None],
    }
}

/// For one of [`table_names`].
pub(super) fn request_for(transfer: &Transfer, table: Option<String>) -> Request {
    let mut request = Request { is_one_of_many: table.is_some(), ..Request::new(transfer.clone()) };
    request.transfer.origin = table.map_or(request.transfer.origin, Origin::Table);
    request
}

impl Step {
    pub(super) async fn transfer(&self, transfer: &Transfer) -> Result<Findings> {
        let (connection, scratch) =
            (self.connections.get(&transfer.connection)?, &self.agent.mapper.spill_folder);
        let scripts = self.scripts().await?;
        self.read_all(rowferry_connectors::source(connection, transfer, scratch).await?, transfer, scripts)
            .await
    }

    pub(super) fn provenance(&self, table: Option<String>, span: Span) -> Provenance {
        Provenance {
            run: self.lease.run.to_string(),
            table,
            agents: [(self.assignment.agent.clone(), span)].into(),
            of_fleet: false,
        }
    }

    pub(super) async fn read_all(
        &self,
        source: Arc<dyn Source>,
        transfer: &Transfer,
        scripts: Scripts,
    ) -> Result<Findings> {
        let position = self.position()?;
        let marks = self.marks_at(&position).await?;
        let tables = table_names(source.as_ref(), transfer);
        let trails = Arc::new(Mutex::new(Vec::new()));
        let feeding = |table: Option<String>| {
            let request = Request {
                columns_only: self.assignment.limit == Some(0),
                last_columns: marks.columns.clone(),
                ..request_for(transfer, table.clone())
            };
            // What `reset --to` has set holds for every table.
            let own = table.as_ref().and_then(|table| position.tables.get(table)).unwrap_or(&position);
            let (own, known) = (
                Position {
                    value: own.value.clone().or(position.value.clone()),
                    columns: own.columns.clone(),
                    ..Position::default()
                },
                marks.of_tables.get(&table).cloned(),
            );
            let scripts = scripts.clone();
            let (step, source, trails) =
                (self.of_table(table.as_deref()), Arc::clone(&source), Arc::clone(&trails));
            (
                step.clone(),
                async move {
                    let (mut feed, trail) = step.read(source.as_ref(), request, own, known).await?;
                    feed.rows = scripts.apply(&step, step.table.as_deref(), &feed.provenance, feed.rows)?;
                    trails.lock().unwrap_or_else(PoisonError::into_inner).push(trail);
                    Ok(feed)
                }
                .boxed(),
            )
        };
        let (feedings, lanes) =
            (self.wanted(tables, Option::as_deref)?.into_iter().map(feeding).collect(), source.lanes());
        // The snapshot ends with the last table's reading, however long the link then takes.
        drop(source);
        let contents = match transfer.cursor {
            None => Contents::Full,
            Some(Cursor::Journal) => Contents::Changes,
            Some(_) => Contents::Delta,
        };
        let findings = self.deliver(feedings, lanes, contents).await?;
        let trails = std::mem::take(&mut *trails.lock().unwrap_or_else(PoisonError::into_inner));
        if matches!(transfer.origin, Origin::Tables(_)) && self.assignment.only.is_none() {
            let names: BTreeSet<&str> = trails
                .iter()
                .flat_map(|trail| trail.columns.fields())
                .map(|field| field.name().as_str())
                .collect();
            transfer
                .types
                .keys()
                .try_for_each(|column| find_column(column, names.iter().copied()).map(drop))
                .map_err(|fault| fault.within("`types`"))?;
        }
        let position = match contents {
            _ if self.assignment.limit.is_some() => return Ok(findings),
            Contents::Full if !self.action.keeps_x() => return Ok(findings),
            Contents::Delta => self.keep_position(position, marks, trails).await?,
            _ => position,
        };
        Ok(Findings { position: Some(scripts.remembered(position)), ..findings })
    }

    /// Rows that are not the step's own, of which none may be bad.
    pub(super) async fn read_aside(&self, transfer: &Transfer) -> Result<Rows> {
        let connection = self.connections.get(&transfer.connection)?;
        let source =
            rowferry_connectors::source(connection, transfer, &self.agent.mapper.spill_folder).await?;
        let rows = source.read(&Request::new(transfer.clone())).await?.rows;
        selected(retyped(rows, transfer, Sieve::default())?, &transfer.columns)
    }

    /// With `resume: key`, takes over what an earlier attempt has stored of the table, and asks for only the rest.
    async fn resumed(
        &self,
        source: &dyn Source,
        request: &mut Request,
    ) -> Result<Option<(u64, Vec<SegmentInfo>)>> {
        if !request.transfer.resumes || self.assignment.trial {
            return Ok(None);
        }
        let Rows { schema, key, .. } =
            source.read(&Request { columns_only: true, ..request.clone() }).await?.rows;
        let columns = Part::new(None, &schema, Vec::new())?.schema;
        let names = self.table.iter().chain(&key).map(String::as_bytes);
        let chain = u64::try_from(fingerprint(names.chain([&columns[..]])) >> 64).unwrap_or_default();
        let Resumed { segments, key } = self.tables.resume(&Shelf::Rows.of(&self.lease), chain).await?;
        if !segments.is_empty() {
            self.meter.note("it went on after the last key that an earlier attempt had stored, so its rows are not of one moment".into());
        }
        request.after = key;
        Ok(Some((chain, segments)))
    }

    /// The rows of one table without a position, and with nothing left behind.
    pub(super) async fn read_whole(&self, source: &dyn Source, request: Request) -> Result<Feed> {
        Ok(self.read(source, request, Position::default(), None).await?.0)
    }

    /// `known` are the marks at the table's `position`.
    async fn read(
        &self,
        source: &dyn Source,
        mut request: Request,
        position: Position,
        known: Option<Vec<u128>>,
    ) -> Result<(Feed, Trail)> {
        let transfer = request.transfer.clone();
        (request.rejects, request.meter) = (self.rejects.clone(), self.meter.clone());
        let column = match transfer.cursor.clone() {
            Some(Cursor::Column { name, lookback }) => Some(cursor::Column { name, lookback, position }),
            _ => None,
        };
        match &column {
            Some(column) => {
                let is_left_out = !(transfer.columns.is_empty() || transfer.columns.contains(&column.name));
                request.transfer.columns.extend(is_left_out.then(|| column.name.clone()));
                request.since = column.since();
            }
            None => request.known_files = Arc::new(known.iter().flatten().copied().collect()),
        }
        let resumed = self.resumed(source, &mut request).await?;
        let Reading { mut rows, filtered, expected, files, withheld, span } = source.read(&request).await?;
        self.meter.update(|counts| counts.expected = expected);
        let (risks, columns) = (risks(&rows.schema, &transfer), Arc::clone(&rows.schema));
        if let Some(column) = column.as_ref().filter(|_| self.rejects.are_kept()) {
            rows = column.without_old(rows, transfer.types.get(&column.name).copied())?;
        }
        rows = retyped(rows, &transfer, self.rejects.sieve())?;
        if let Some(filter) = transfer.filter.as_ref().filter(|_| !filtered) {
            let (mapper, rejects) = (&self.agent.mapper, &self.rejects);
            let kept = match transfer.is_journal() {
                true => {
                    super::changes::shaped(mapper, Table::once(rows), IndexMap::new(), Some(filter), rejects)
                        .await
                }
                false => mapper.filter(rows, filter, rejects).await,
            };
            rows = kept.map_err(|fault| {
                if fault.message.starts_with("`where`") { fault } else { fault.within("`where`") }
            })?;
        }
        let (rows, progress) = match column {
            Some(column) => column
                .track(rows, known, self.rejects.sieve())
                .map(|(rows, tracker)| (rows, Progress::Column(tracker)))?,
            None => (rows, Progress::Files(with_files(&request, files))),
        };
        let mut wanted = transfer.columns.clone();
        if transfer.is_journal() && !wanted.is_empty() {
            wanted.extend(changes::COLUMNS.map(String::from));
        }
        let provenance = self.provenance(self.table.clone().or_else(|| self.action.table()), span);
        let feed = Feed {
            rows: selected(rows, &wanted)?,
            gaps: Gaps { rejected: 0, withheld },
            provenance,
            risks,
            resumed,
        };
        Ok((feed, Trail { table: self.table.clone(), columns, progress }))
    }

    async fn keep_position(
        &self,
        mut position: Position,
        mut marks: Marks,
        trails: Vec<Trail>,
    ) -> Result<Position> {
        let (mut has_moved, shared) = (false, position.value.clone());
        for Trail { table, columns, progress } in trails {
            let moved = match progress {
                Progress::Column(tracker) => {
                    tracker.lock().unwrap_or_else(PoisonError::into_inner).moved()?
                }
                Progress::Files(moved) => moved.inspect(|_| marks.columns = Some(columns)),
            };
            let own = match &table {
                Some(table) => {
                    position.value = None;
                    let own = position.of_mut(Some(table));
                    own.value = own.value.take().or(shared.clone());
                    own
                }
                None => &mut position,
            };
            if let Some((Position { value, columns, .. }, ties)) = moved {
                (own.value, own.columns, has_moved) = (value, columns, true);
                marks.of_tables.insert(table, ties);
            }
        }
        marks.of_tables.retain(|_, ties| !ties.is_empty());
        if has_moved {
            position.marks = (!marks.of_tables.is_empty()).then(|| self.lease.clone());
            if position.marks.is_some() {
                self.keep_marks(marks).await?;
            }
        }
        Ok(position)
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
    if !rows.schema.fields().iter().any(|field| transfer.types.contains_key(field.name())) {
        return Ok(rows);
    }
    let retype = |field: &FieldRef| match transfer.types.get(field.name()) {
        None => Ok(field.as_ref().clone()),
        Some(to) if convertible(field.data_type(), &to.data_type()) => {
            Ok(Field::new(field.name(), to.data_type(), field.is_nullable())
                .with_meaning(*to)
                .lacking_before(field.lacks_before()))
        }
        Some(to) => Err(fault!(
            SchemaMismatch,
            "`types`: column `{}` is {}, which cannot become {to}; convert it in a map",
            field.name(),
            describe(field.data_type())
        )),
    };
    let schema = Arc::new(Schema::new(rows.schema.fields().iter().map(retype).collect::<Result<Vec<_>>>()?));
    let (input, types) = (Arc::clone(&rows.schema), transfer.types.clone());
    Ok(rows.sift_batches(schema, sieve, move |batch, before| {
        let converted = |(column, field): (&ArrayRef, &FieldRef)| {
            let Some(to) = types.get(field.name()) else { return Ok(Arc::clone(column)) };
            let values = if *to == SqlType::Text { Ok(Arc::clone(column)) } else { respelled(column, field) };
            let values = values.and_then(|values| convert(&values, &to.data_type()));
            let checked = values.and_then(|values| {
                Limit::of_meaning(*to).map_or(Ok(()), |limit| limit.check(&values)).map(|()| values)
            });
            checked.map_err(|misfit| {
                misfit.at(field.name(), &to.to_string(), before, "correct the value, or `types`")
            })
        };
        batch.columns().iter().zip(input.fields()).map(converted).collect()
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
