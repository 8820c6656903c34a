//! Writes the next version of an Avro file.
//!
//! A version that builds on an earlier one keeps that file's schema, compression and metadata. So the earlier rows
//! need not be encoded again, and are copied as the blocks that they are.
//!
//! The *ledger* is the file's own record of the last batch that each load has committed, with its row counts.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::datatypes::Schema;
use arrow_avro::compression::CompressionCodec;
use arrow_avro::writer::WriterBuilder;
use rowferry_core::{Code, OrFault, Result, fault};
use rowferry_data::build_batch;

use super::container::{BlocksOnly, Header};
use super::layout::ParsedSchema;
use super::records::WireType;
use super::schema::{add_missing_columns, widen_columns};
use super::{blocks, values};
use crate::calendar::Calendars;
use crate::columns::{to_file_type, unfit};
use crate::errors::unwritable;
use crate::{Batches, Version};

/// How many bytes the ledger may grow while the rows are written. Only its count of rejects gains digits.
const LEDGER_GROWTH: usize = 32;

/// Writes a whole file to `out`. `compression` applies only if there is no earlier version.
pub(super) fn write_version(
    out: File,
    version: Version<'_>,
    compression: Option<CompressionCodec>,
) -> Result<()> {
    let Version {
        earlier, appends, schema: columns, declared, ledger, batches, alive: check_cancelled, ..
    } = version;
    let mut header = match &earlier {
        Some(earlier) => Header::read(earlier)?,
        None => Header::new(declared.unwrap_or_default().into(), compression),
    };
    if earlier.is_some() && !appends {
        let earlier_columns = ParsedSchema::parse(&header.schema())?.columns;
        header.set_schema(widen_columns(&header.schema(), &earlier_columns, columns)?);
    }
    header.set_schema(add_missing_columns(&header.schema(), columns)?);
    if !appends {
        header.declare_gregorian();
    }
    let schema = ParsedSchema::parse(&header.schema())?;

    // The ledger is in the header, but is final only at the end. Spaces keep room for it until then.
    let ledger_room = ledger()?.len() + LEDGER_GROWTH;
    let mut out = BufWriter::new(out);
    header.write(&" ".repeat(ledger_room), &mut out).map_err(unwritable)?;
    if appends && let Some(mut earlier) = earlier {
        // The earlier records are checked first, since rows that were added to a damaged file could not be read.
        let record_type = WireType::new(&schema.expanded);
        // Only the check is wanted, so the callback ignores each record.
        blocks::each_record(&earlier, &header, &record_type, check_cancelled, &mut |_, _| Ok(()))?;
        earlier.seek(SeekFrom::Start(header.length)).map_err(unwritable)?;
        io::copy(&mut earlier, &mut out).map_err(unwritable)?;
    }
    write_blocks(&mut out, &header, &schema, columns, batches)?;

    let ledger = ledger()?;
    let padding = ledger_room
        .checked_sub(ledger.len())
        .ok_or_else(|| fault!(Internal, "the ledger outgrew its room"))?;
    out.rewind().map_err(unwritable)?;
    header.write(&(ledger + &" ".repeat(padding)), &mut out).map_err(unwritable)?;
    out.flush().map_err(unwritable)
}

/// Encodes `batches`, which have `columns` in rowferry's own types, as blocks for a file with this `header`.
fn write_blocks(
    out: &mut impl Write,
    header: &Header,
    schema: &ParsedSchema,
    columns: &Schema,
    batches: Batches<'_>,
) -> Result<()> {
    let calendars = Calendars::of(&header.text_metadata());
    let library_columns = Arc::new(schema.columns_for_writer());
    let mut writer = WriterBuilder::new(header.schema_for_writer(&library_columns, &schema.library_json))
        .with_compression(header.compression)
        .build::<_, BlocksOnly>(out)
        .or_fault(Code::Unsupported, "write these columns as Avro")?;
    let mut rows_before = 0;
    for batch in batches {
        let batch = batch?;
        let mut arrays = Vec::new();
        for (index, plain) in batch.columns().iter().enumerate() {
            let array = to_file_type(plain, schema.columns.field(index))
                .and_then(|array| values::to_library(&array, library_columns.field(index), &calendars));
            arrays.push(array.map_err(|error| unfit(error, columns.field(index), rows_before))?);
        }
        rows_before += batch.num_rows() as u64;
        if batch.num_rows() > 0 {
            let batch = build_batch(&library_columns, arrays, batch.num_rows())?;
            writer.write(&batch).or_fault(Code::Storage, "write the file")?;
        }
    }
    writer.finish().or_fault(Code::Storage, "write the file")
}
