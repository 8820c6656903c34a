//! Reads files, or a program's output, as the source of a transfer.
//!
//! A read has three stages. It chooses the files ([`input`]), takes a first pass over them to learn their columns
//! ([`decoder`]), and then streams their rows.

mod decoder;
mod input;

use std::sync::Arc;

use arrow::datatypes::Schema;
use async_trait::async_trait;
use rowferry_connector::ConnectionSettings;
use rowferry_connector::source::{Reading, Request, Source};
use rowferry_core::{Result, compute, produce};
use rowferry_data::{RejectHandler, Rows};

use self::decoder::FileDecoder;
pub use self::input::FileOrigin;
use self::input::{InputFiles, ReadPlan};
use crate::{Emit, Reader};

/// The source of every connector that has files.
pub struct FileSource {
    connection: Arc<ConnectionSettings>,
    origin: FileOrigin,
}

impl FileSource {
    /// Makes the source in the form that an endpoint returns.
    pub fn shared(connection: Arc<ConnectionSettings>, origin: FileOrigin) -> Arc<dyn Source> {
        Arc::new(Self { connection, origin })
    }
}

#[async_trait]
impl Source for FileSource {
    /// Chooses the files, learns their columns, and returns a stream that decodes their rows on a separate thread.
    async fn read(&self, request: &Request) -> Result<Reading> {
        // Each stage that can reject rows has its own handler. They are taken in the order in which rows pass them.
        let parse_rejects = request.rejects.handler();
        let conversion_rejects = request.rejects.handler();

        let (plan, decoder) = self.prepare(request.clone(), parse_rejects.clone()).await?;
        let ReadPlan { files, history, has_withheld_files, .. } = plan;
        let rows = match decoder {
            None => {
                let columns = request.last_columns.clone().unwrap_or_else(|| Arc::new(Schema::empty()));
                Rows::from_batches(columns, Vec::new())
            }
            Some(decoder) if request.columns_only => Rows::from_batches(decoder.output_schema(), Vec::new()),
            Some(decoder) => {
                let schema = decoder.output_schema();
                let meter = request.meter.clone();
                let types = request.transfer.types.clone();
                let batches = produce(move |producer| {
                    let check_cancelled = || producer.check();
                    let reader =
                        Reader { alive: &check_cancelled, reject_handler: parse_rejects, meter, types };
                    send_rows(&files, &decoder, reader, &conversion_rejects, &mut |rows| producer.send(rows))
                });
                Rows { schema, key: Vec::new(), batches }
            }
        };
        Ok(Reading { files: history, withheld: has_withheld_files, ..Reading::unfiltered(rows) })
    }
}

impl FileSource {
    /// Chooses the files and learns their columns, on a thread of its own. There is no decoder if there is no file
    /// to look at.
    async fn prepare(
        &self,
        request: Request,
        parse_rejects: RejectHandler,
    ) -> Result<(ReadPlan, Option<FileDecoder>)> {
        let connection = Arc::clone(&self.connection);
        let origin = self.origin.clone();
        compute(move |producer| {
            let check_cancelled = || producer.check();
            let plan = input::plan_read(origin, &connection.options, &request, &check_cancelled)?;
            let decoder = FileDecoder::survey(
                &plan,
                &request,
                connection.old_columns.as_ref(),
                parse_rejects,
                &check_cancelled,
            )?;
            Ok((plan, decoder))
        })
        .await
    }
}

/// Reads each file, and sends those of its rows that no earlier run has read.
///
/// The reject handler of `reader` takes the rows that the codec cannot read. `conversion_rejects` takes those
/// whose values cannot be converted to their column's type.
fn send_rows(
    files: &InputFiles,
    decoder: &FileDecoder,
    mut reader: Reader<'_>,
    conversion_rejects: &RejectHandler,
    emit: Emit<'_>,
) -> Result<()> {
    let check_cancelled = reader.alive;
    let parse_rejects = reader.reject_handler.clone();
    // Rejects (the bad rows that are kept aside) are numbered among the new rows of all files, while a message names
    // the row within its file.
    let mut new_rows_in_step = 0;
    files.for_each(check_cancelled, &mut |file, path, known_rows| {
        reader.reject_handler = parse_rejects.ignoring(known_rows);
        let mut rows_in_file = 0;
        decoder.read(file, &reader, &mut |batch| {
            // `known_rows` counts bad rows too, which never reach a batch.
            let known_good_rows = known_rows - reader.reject_handler.ignored();
            let left_to_skip = usize::try_from(known_good_rows.saturating_sub(rows_in_file));
            let skipped = left_to_skip.unwrap_or(usize::MAX).min(batch.num_rows());
            let new = batch.slice(skipped, batch.num_rows() - skipped);
            rows_in_file += skipped as u64;
            if new.num_rows() > 0 {
                conversion_rejects.process(&new, new_rows_in_step, &mut |part, before_in_step| {
                    let before_in_file = rows_in_file + before_in_step - new_rows_in_step;
                    emit(decoder.convert(part, path, before_in_file)?)
                })?;
            }
            rows_in_file += new.num_rows() as u64;
            new_rows_in_step += new.num_rows() as u64;
            check_cancelled()
        })
    })
}
