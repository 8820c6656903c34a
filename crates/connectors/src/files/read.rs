//! Files as a source.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use futures::TryStreamExt;
use rowferry_job::{Format, Origin};
use rowferry_types::{
    Code, OrFault, Result, Rows, Sieve, SqlType, Tags, batch_of, check_distinct, convert, describe, fault,
    plain_type, produce, to_plain,
};

use super::folder::Stamp;
use super::{Codec, Emit, Folder, codec, unreadable};
use crate::source::{Reading, Request, SET_TYPES, Source, wanted};

struct Files {
    folder: Folder,
    paths: Vec<(PathBuf, Stamp)>,
    codec: Arc<dyn Codec>,
}

#[async_trait]
impl Source for Folder {
    async fn read(self: Box<Self>, request: &Request) -> Result<Reading> {
        let transfer = &request.transfer;
        let (Origin::Files(pattern) | Origin::Table(pattern) | Origin::Query(pattern)) =
            transfer.origin.clone();
        let format = Format::choose(transfer.format, &pattern)?;
        let codec = codec(format, transfer.options.over(&self.connection.options, format)?)?;
        let (known, min_age) = (Arc::clone(&request.known_files), transfer.min_age);
        let mut surveyed = produce(move |outlet| {
            let mut paths = self.matching(&pattern)?;
            let last = paths.last().cloned();
            paths.retain(|(_, stamp)| stamp.age() >= min_age);
            let marks: Vec<u128> = paths.iter().map(|(path, stamp)| stamp.mark(path)).collect();
            paths.retain(|(path, stamp)| !known.contains(&stamp.mark(path)));
            // With nothing to read, the columns still have to come from somewhere.
            let is_idle = paths.is_empty();
            let mut files =
                Files { paths: if is_idle { Vec::from_iter(last) } else { paths }, folder: *self, codec };
            let schema = files.codec.schema(&|visit| files.each(visit), &|| outlet.check())?;
            files.paths.retain(|_| !is_idle);
            outlet.send((files, schema, marks))
        });
        let (files, stored, marks) =
            surveyed.try_next().await?.ok_or_else(|| fault!(Internal, "the files were not surveyed"))?;

        let columns = wanted(
            stored.fields().iter().map(|field| field.name().as_str()),
            transfer,
            transfer.filter.as_ref(),
        )?;
        let field = |field: &Field| match transfer.types.contains_key(field.name()) {
            true if format.is_text() => Ok(Field::new(field.name(), DataType::Utf8, true)),
            _ => plain_field(field),
        };
        let schema = Arc::new(Schema::new(
            columns.iter().map(|index| field(stored.field(*index))).collect::<Result<Vec<_>>>()?,
        ));
        check_distinct(&schema)?;

        let (output, sieves) = (Arc::clone(&schema), [request.rejects.sieve(), request.rejects.sieve()]);
        let batches = produce(move |outlet| {
            let mut before = 0;
            files.each(&mut |file| {
                let first = before;
                files.codec.read(file, &stored, &columns, &sieves[0], &mut |batch| {
                    sieves[1].sift(&batch, before, &mut |part, before| {
                        outlet.send(typed(part, &output, before - first)?)
                    })?;
                    before += batch.num_rows() as u64;
                    Ok(())
                })
            })
        });
        Ok(Reading { files: marks, ..Reading::unfiltered(Rows { schema, key: Vec::new(), batches }) })
    }
}

impl Files {
    fn each(&self, visit: &mut dyn FnMut(File) -> Result<()>) -> Result<()> {
        for (path, stamp) in &self.paths {
            let mut outcome = self.folder.file(path).and_then(&mut *visit);
            // What looked like damage may have been a file that was still being written.
            if self.folder.stamp(path)? != Some(*stamp) {
                outcome = Err(fault!(
                    Conflict,
                    "the file changed while it was being read; run again when it is complete"
                ));
            }
            outcome
                .map_err(|fault| if self.paths.len() > 1 { fault.within(path.display()) } else { fault })?;
        }
        Ok(())
    }
}

/// Reads all of a file as the types of `output`.
pub(super) fn read_as(codec: &dyn Codec, file: File, output: &SchemaRef, emit: Emit<'_>) -> Result<()> {
    let again = || file.try_clone().map_err(unreadable);
    let (stored, mut before) = (codec.schema(&|visit| visit(again()?), &|| Ok(()))?, 0);
    codec.read(
        again()?,
        &stored,
        &Vec::from_iter(0..output.fields().len()),
        &Sieve::default(),
        &mut |batch| {
            before += batch.num_rows() as u64;
            emit(typed(&batch, output, before - batch.num_rows() as u64)?)
        },
    )
}

fn typed(batch: &RecordBatch, output: &SchemaRef, before: u64) -> Result<RecordBatch> {
    let typed = |(column, field): (_, &Arc<Field>)| {
        to_plain(column)
            .and_then(|plain| convert(&plain, field.data_type()))
            .map_err(|misfit| misfit.at(field.name(), &describe(field.data_type()), before, SET_TYPES))
    };
    let typed = batch.columns().iter().zip(output.fields()).map(typed).collect::<Result<_>>()?;
    batch_of(output, typed, batch.num_rows())
        .or_fault(Code::BadFile, "read the file as its schema describes it")
}

/// A file's column as a work table holds it.
pub(super) fn plain_field(field: &Field) -> Result<Field> {
    if holds_union(field.data_type()) {
        return Err(fault!(
            Unsupported,
            "column `{}` holds a union of several types; leave it out with `columns`",
            field.name()
        ));
    }
    let plain = field.clone().with_data_type(plain_type(field.data_type()));
    let is_span = matches!(field.data_type(), DataType::Duration(_) | DataType::Interval(_));
    Ok(if is_span { plain.with_meaning(SqlType::Interval) } else { plain })
}

fn holds_union(data_type: &DataType) -> bool {
    match data_type {
        DataType::Union(..) => true,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => holds_union(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| holds_union(field.data_type())),
        _ => false,
    }
}
