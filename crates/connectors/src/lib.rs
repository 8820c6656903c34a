//! Sources and targets, one folder per system.
//!
//! - A connector touches only what its connection permits.
//! - A source's rows end without an error only if it said that there are no more.
//! - A target's rows change only at its commit, and dropping it undoes everything since it began.

mod database;
mod dialect;
mod files;
mod mysql;
mod postgres;
mod source;
mod sqlite;
mod tls;

use std::sync::Arc;

pub use database::{Checks, Database, TargetColumn};
pub use dialect::{Assignments, Dialect, Temporary};
pub use files::{Draft, FileTarget, avro_columns};
use rowferry_job::{Connection, Destination, Load, Place, TableName};
use rowferry_types::{Fault, Result, blocking, fault, hide_values};
use source::Source;
pub use source::{Reading, Request, Since};
pub use sqlite::Scratch;

/// Starts to read what a transfer asks for.
pub async fn read(connection: Arc<Connection>, request: &Request) -> Result<Reading> {
    connection.check_read(&request.transfer.origin)?;
    let (code, shared) = (connection.access_code(request.transfer.access_code)?, Arc::clone(&connection));
    let source: Box<dyn Source> = match &connection.place {
        Place::Postgres(url) => Box::new(postgres::Session::connect(shared, url, code).await?),
        Place::Mysql(url) => Box::new(mysql::Session::connect(shared, url, code).await?),
        Place::Sqlite(path) => Box::new(sqlite::Reader::open(shared, path.clone(), code).await?),
        Place::Folder(path) => Box::new(files::Folder::open(shared, path)?),
    };
    source.read(request).await
}

pub enum Target {
    Table(Box<dyn Database>, TableName),
    File(FileTarget),
}

/// What a target is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Write,
    /// Nothing is made, not even a missing SQLite file or folder.
    Look,
}

/// Opens what a load writes.
pub async fn target(connection: Arc<Connection>, load: &Load, intent: Intent) -> Result<Target> {
    connection.check_write(&load.destination)?;
    let (code, shared) = (connection.access_code(load.access_code)?, Arc::clone(&connection));
    let (mut database, table): (Box<dyn Database>, _) = match (&connection.place, &load.destination) {
        (Place::Postgres(url), Destination::Table(table)) => {
            (Box::new(postgres::Session::connect(shared, url, code).await?), table)
        }
        (Place::Mysql(url), Destination::Table(table)) => {
            (Box::new(mysql::Session::connect(shared, url, code).await?.for_loads().await?), table)
        }
        (Place::Sqlite(path), Destination::Table(table)) => {
            (Box::new(sqlite::Writer::open(shared, path.clone(), code, intent).await?), table)
        }
        (Place::Folder(path), Destination::File(file)) => {
            let (path, file, load) = (path.clone(), file.clone(), load.clone());
            return blocking(move || FileTarget::open(shared, &path, &file, &load, intent))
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
