//! Sources and targets, one folder per system.
//!
//! - A connector touches only what its connection permits.
//! - A source's rows end without an error only if it said that there are no more.
//! - A target changes nothing before its commit, and dropping it undoes everything since it began.

mod database;
mod files;
mod postgres;
mod source;
mod sqlite;

use std::sync::Arc;

pub use database::{Database, Dialect, TargetColumn};
pub use files::{Draft, FileTarget};
use rowferry_job::{Connection, Destination, Load, Place, TableName, Transfer};
use rowferry_types::{Fault, Result, blocking, fault, hide_values};
pub use source::Reading;
use source::Source;

/// Starts to read what a transfer asks for.
pub async fn read(connection: Arc<Connection>, transfer: &Transfer) -> Result<Reading> {
    connection.check_read(&transfer.origin)?;
    let code = connection.access_code(transfer.access_code)?;
    let source: Box<dyn Source> = match &connection.place {
        Place::Postgres(url) => {
            Box::new(postgres::Session::connect(Arc::clone(&connection), url, code).await?)
        }
        Place::Sqlite(path) => {
            Box::new(sqlite::Reader::open(Arc::clone(&connection), path.clone(), code).await?)
        }
        Place::Folder(path) => Box::new(files::Folder::open(Arc::clone(&connection), path)?),
    };
    source.read(transfer).await
}

pub enum Target {
    Table(Box<dyn Database>, TableName),
    File(FileTarget),
}

/// Opens what a load writes.
pub async fn target(connection: Arc<Connection>, load: &Load) -> Result<Target> {
    connection.check_write(&load.destination)?;
    let code = connection.access_code(load.access_code)?;
    let (mut database, table): (Box<dyn Database>, _) = match (&connection.place, &load.destination) {
        (Place::Postgres(url), Destination::Table(table)) => {
            (Box::new(postgres::Session::connect(Arc::clone(&connection), url, code).await?), table)
        }
        (Place::Sqlite(path), Destination::Table(table)) => {
            (Box::new(sqlite::Writer::open(Arc::clone(&connection), path.clone(), code).await?), table)
        }
        (Place::Folder(path), Destination::File(file)) => {
            let (connection, path, file, load) =
                (Arc::clone(&connection), path.clone(), file.clone(), load.clone());
            return blocking(move || FileTarget::open(connection, &path, &file, &load))
                .await
                .map(Target::File);
        }
        _ => return Err(fault!(Internal, "the connection does not fit the load")),
    };
    let table = database.locate(&table.parse()?).await?;
    Ok(Target::Table(database, table))
}

/// The server's message can quote the access code, which may hold a key.
fn in_access_code(fault: Fault) -> Fault {
    let cause = fault.message.rsplit_once("; ").map_or(fault.message.as_str(), |(cause, _)| cause);
    Fault::new(
        fault.code,
        format!("the connection's `on_connect` failed: {}; correct it there", hide_values(cause)),
    )
}
