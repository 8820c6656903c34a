//! Delimited text. An empty field is NULL and `""` is the empty string, a difference that the CSV
//! libraries lose; they also read a file that ends inside a quote as complete. Hence a parser of our own.

mod parser;
mod read;
mod write;

use std::fs::File;

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_job::Options;
use rowferry_types::{Result, Sieve, fault};

use super::{Codec, EachFile, Emit, Summary, Version};

pub(super) struct Csv {
    delimiter: u8,
    /// Whether the job or the connection chose the delimiter.
    delimiter_is_stated: bool,
    quote: u8,
    /// Inside quotes, makes the next quote or escape an ordinary character.
    escape: u8,
    header: bool,
    skip_rows: u64,
    /// Unquoted, this is NULL as the empty field is.
    null: String,
}

impl Csv {
    pub(super) fn new(options: &Options, delimiter: u8) -> Result<Self> {
        let quote = options.byte("quote").unwrap_or(b'"');
        let csv = Self {
            delimiter: options.byte("delimiter").unwrap_or(delimiter),
            delimiter_is_stated: options.byte("delimiter").is_some(),
            quote,
            escape: options.byte("escape").unwrap_or(quote),
            header: options.parsed("header").unwrap_or(true),
            skip_rows: options.parsed("skip_rows").unwrap_or(0),
            null: options.text("null").unwrap_or_default().to_owned(),
        };
        if [csv.quote, csv.escape].contains(&csv.delimiter)
            || csv.null.bytes().any(|b| b == csv.delimiter || b == csv.quote)
        {
            return Err(fault!(
                BadJob,
                "the options `delimiter`, `quote` and `null` share a character; change one"
            ));
        }
        Ok(csv)
    }
}

impl Codec for Csv {
    fn schema(&self, files: EachFile<'_>, alive: &dyn Fn() -> Result<()>) -> Result<Schema> {
        read::survey(self, files, alive)
    }

    fn read(&self, file: File, _: &Schema, columns: &[usize], sieve: &Sieve, emit: Emit<'_>) -> Result<()> {
        read::text_batches(self, file, columns, sieve, emit)
    }

    fn summary(&self, file: File) -> Result<Summary> {
        Ok(Summary { rows: read::count_rows(self, file)?, ..Summary::default() })
    }

    fn stored_type(&self, _: &Field) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn write(&self, out: File, version: Version<'_>) -> Result<()> {
        write::write(self, out, version.schema, version.batches)
    }
}
