//! Files as a source.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use futures::TryStreamExt;
use rowferry_job::{Format, Origin, Transfer};
use rowferry_types::{
    Code, OrFault, Result, Rows, SqlType, Tags, batch_of, check_distinct, convert, describe, fault,
    plain_type, produce, to_plain,
};

use super::folder::Stamp;
use super::{Codec, Emit, Folder, codec};
use crate::source::{Reading, SET_TYPES, Source, wanted};

struct Files {
    folder: Folder,
    paths: Vec<(PathBuf, Stamp)>,
    codec: Box<dyn Codec>,
}

#[async_trait]
impl Source for Folder {
    async fn read(self: Box<Self>, transfer: &Transfer) -> Result<Reading> {
        let (Origin::Files(pattern) | Origin::Table(pattern) | Origin::Query(pattern)) =
            transfer.origin.clone();
        let format = Format::choose(transfer.format, &pattern)?;
        let codec = codec(format, transfer.options.over(&self.connection.options, format)?)?;
        let mut surveyed = produce(move |outlet| {
            let files = Files { paths: self.matching(&pattern)?, folder: *self, codec };
            let schema = files.codec.schema(&|visit| files.each(visit), &|| outlet.check())?;
            outlet.send((files, schema))
        });
        let (files, stored) =
            surveyed.try_next().await?.ok_or_else(|| fault!(Internal, "the files were not surveyed"))?;

        let columns = wanted(
            stored.fields().iter().map(|field| field.name().as_str()),
            transfer,
            transfer.filter.as_ref(),
        )?;
        let is_text = matches!(format, Format::Csv | Format::Tsv);
        let field = |field: &Field| match transfer.types.contains_key(field.name()) {
            true if is_text => Ok(Field::new(field.name(), DataType::Utf8, true)),
            _ => plain_field(field),
        };
        let schema = Arc::new(Schema::new(
            columns.iter().map(|index| field(stored.field(*index))).collect::<Result<Vec<_>>>()?,
        ));
        check_distinct(&schema)?;

        let output = Arc::clone(&schema);
        let batches = produce(move |outlet| {
            files.each(&mut |file| {
                read_as(files.codec.as_ref(), file, &stored, &columns, &output, &mut |batch| {
                    outlet.send(batch)
                })
            })
        });
        Ok(Reading { rows: Rows { schema, key: Vec::new(), batches }, filtered: false, expected: 0 })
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

/// Reads `columns` of a file whose own schema is `stored`, as the types of `output`.
pub(super) fn read_as(
    codec: &dyn Codec,
    file: File,
    stored: &Schema,
    columns: &[usize],
    output: &SchemaRef,
    emit: Emit<'_>,
) -> Result<()> {
    let mut before = 0;
    codec.read(file, stored, columns, &mut |batch: RecordBatch| {
        let typed = |(column, field): (_, &Arc<Field>)| {
            to_plain(column)
                .and_then(|plain| convert(&plain, field.data_type()))
                .map_err(|misfit| misfit.at(field.name(), &describe(field.data_type()), before, SET_TYPES))
        };
        let typed = batch.columns().iter().zip(output.fields()).map(typed).collect::<Result<_>>()?;
        before += batch.num_rows() as u64;
        emit(
            batch_of(output, typed, batch.num_rows())
                .or_fault(Code::BadFile, "read the file as its schema describes it")?,
        )
    })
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
