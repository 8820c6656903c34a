//! The codec for JSONL, which has one JSON object on each line. Every key of any line is a column.
//!
//! Values are handled as the text that they are, so no number passes through a float. The files are read twice:
//! [`survey`] infers the columns' types, and [`read`] gives the rows.

mod json;
mod lines;
mod nested;
mod read;
mod survey;
mod write;

use std::fs::File;

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::Result;
use rowferry_data::{SqlType, Tags};
use rowferry_job::Options;

use crate::text::TextEncoding;
use crate::{CheckCancelled, Codec, EachFile, Emit, Reader, Summary, Version};

pub(crate) struct Jsonl {
    encoding: TextEncoding,
    /// Whether the JSON value `null` may be written, although it reads back as SQL's NULL.
    merges_nulls: bool,
}

impl Jsonl {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            encoding: TextEncoding::new(options),
            merges_nulls: options.parsed("merge_nulls") == Some(true),
        }
    }
}

impl Codec for Jsonl {
    /// Finds the columns that all the files share.
    fn schema(&self, files: EachFile<'_>, reader: &Reader<'_>) -> Result<Schema> {
        survey::infer_schema(&self.encoding, files, reader)
    }

    /// Reads the requested columns of one file's rows.
    fn read(
        &self,
        file: File,
        schema: &Schema,
        columns: &[usize],
        reader: &Reader<'_>,
        emit: Emit<'_>,
    ) -> Result<()> {
        let fields = columns.iter().map(|index| schema.field(*index));
        read::read_rows(self.encoding.open(file, reader.alive)?, fields, &reader.reject_handler, emit)
    }

    /// Returns the row count, the columns and the ledger (the record of loaded batches) of a load's existing target.
    fn summary(&self, file: File, check_cancelled: CheckCancelled<'_>) -> Result<Summary> {
        let mut lines = self.encoding.open(file, check_cancelled)?;
        let mut buffer = Vec::new();
        let mut rows = 0;
        while lines::next_line(&mut lines, &mut buffer)?.is_some() {
            rows += 1;
        }
        Ok(Summary { rows, ..Summary::default() })
    }

    /// Returns the type in which a new file of this format stores the column.
    fn stored_type(&self, field: &Field) -> Result<DataType> {
        // A boolean that is held as text is written as JSON's own `true` or `false`.
        Ok(match field.meaning() {
            Some(SqlType::Boolean) => DataType::Boolean,
            _ => field.data_type().clone(),
        })
    }

    /// Writes a whole new version of a file.
    fn write(&self, out: File, version: Version<'_>) -> Result<()> {
        self.encoding
            .write(out, |write_text| write::write_rows(self, version.schema, version.batches, write_text))
    }
}
