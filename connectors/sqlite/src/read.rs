//! Reads tables and queries from a SQLite file, all in one read transaction.
//!
//! A read has three phases. It *plans* the SELECT and the types of its columns, *scans* the rows in the types in which
//! SQLite stores them, and then converts those to the columns' real types, such as dates and decimals.
//!
//! The transfer's `where` is applied by the caller, because SQLite would compare dates as text and decimals as floats.
//!
//! A cursor, which is an incremental read, also asks for the *history*: what has happened to its table since the last
//! run.

mod columns;
mod history;
mod plan;
mod pushdown;
mod reader;
mod scan;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow::datatypes::{Field, Schema};
use async_trait::async_trait;
use futures::StreamExt;
use rowferry_connector::snapshot::{Snapshot, SnapshotSession};
use rowferry_connector::source::{History, HistoryRequest, Reading, Request, Source, converted};
use rowferry_connector::{ConnectionSettings, choose_tables};
use rowferry_core::{Result, blocking, produce};
use rowferry_data::{Rows, check_distinct};
use rowferry_job::Origin;
use secrecy::SecretString;
use tokio::sync::OwnedMutexGuard;

use self::plan::ReadPlan;
use self::reader::Reader;
use crate::database::Interrupter;

/// Opens the file at `path` as the source for a transfer that reads `origin`.
pub(crate) async fn open_source(
    connection: Arc<ConnectionSettings>,
    path: PathBuf,
    on_connect: Option<SecretString>,
    origin: Origin,
) -> Result<Arc<dyn Source>> {
    blocking(move || {
        let reader = Reader::open(connection, path, on_connect)?;
        let tables = match origin {
            Origin::Tables(patterns) => choose_tables(&patterns, reader.list_tables()?, &reader.connection)?,
            _ => Vec::new(),
        };
        Ok(Snapshot::of([reader], tables))
    })
    .await
}

#[async_trait]
impl SnapshotSession for Reader {
    /// Reports the open transactions, and events such as a truncate that could make an incremental read miss rows.
    async fn history(reader: OwnedMutexGuard<Self>, request: &HistoryRequest) -> Result<History> {
        let request = request.clone();
        blocking(move || history::read(&reader, &request)).await
    }

    /// Plans one read, and returns its rows as a stream that scans them on a thread that may block.
    async fn read(mut reader: OwnedMutexGuard<Self>, request: &Request) -> Result<Reading> {
        // Planning may look at every row, so it must be interrupted too if this future is dropped.
        let mut interrupter = Interrupter::of(&reader.database);
        let scan_rejects = request.rejects.handler();
        let owned_request = request.clone();
        let (plan, reader) =
            blocking(move || Ok((ReadPlan::new(&mut reader, &owned_request)?, reader))).await?;
        let fields: Vec<Field> = plan.columns.iter().map(|column| column.field.clone()).collect();
        let schema = Arc::new(Schema::new(fields));
        check_distinct(&schema)?;
        let key = plan.key.clone();
        if request.columns_only {
            interrupter.disarm();
            return Ok(Reading::unfiltered(Rows { key, ..Rows::from_batches(schema, Vec::new()) }));
        }

        // The stream owns the interrupter, so dropping the stream stops the scan. A scan that ends disarms it, because
        // a later interrupt would hit the next table's scan.
        let interrupter = Arc::new(Mutex::new(interrupter));
        let weak_interrupter = Arc::downgrade(&interrupter);
        let stored_schema = scan::stored_schema(&plan.columns);
        let batch_schema = Arc::clone(&stored_schema);
        let batches = produce(move |producer| {
            scan::send_batches(&reader.database, &plan, &batch_schema, &scan_rejects, producer)?;
            if let Some(interrupter) = weak_interrupter.upgrade()
                && let Ok(mut interrupter) = interrupter.lock()
            {
                interrupter.disarm();
            }
            Ok(())
        });
        let batches = batches.inspect(move |_| _ = &interrupter).boxed();
        let stored_rows = Rows { schema: stored_schema, key, batches };
        Ok(Reading::unfiltered(converted(stored_rows, schema, request.rejects.handler())))
    }
}
