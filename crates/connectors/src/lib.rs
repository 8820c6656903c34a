//! Sources and targets, one folder per system.
//!
//! - A connector touches only what its connection permits.
//! - A source's rows end without an error only if it said that there are no more.
//! - A target's rows change only at its commit, and dropping it undoes everything since it began.

pub mod constraints;
mod database;
mod dialect;
mod files;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod journal;
mod mysql;
mod postgres;
mod snapshot;
mod source;
mod sqlite;
mod tls;

use std::path::Path;
use std::sync::Arc;

pub use constraints::Constraints;
pub use database::*;
pub use dialect::{Assignments, Dialect, Temporary};
pub use files::{
    Alive, Draft, FileHistory, FileTarget, FileTargets, Keep, avro_columns, bucket_fault, bucket_objects,
};
pub use journal::{Batch, Gauge, Journal, Permit, Resend};
pub use postgres::client as postgres_client;
use rowferry_job::{Connection, Load, Place, Transfer};
use rowferry_types::{Fault, Result, blocking, hide_values};
pub use source::*;
pub use sqlite::Scratch;

/// Opens what a transfer reads. `scratch` is a folder for files that go when it is done.
pub async fn source(
    connection: Arc<Connection>,
    transfer: &Transfer,
    scratch: &Path,
) -> Result<Arc<dyn Source>> {
    connection.check_read(&transfer.origin)?;
    let (code, shared, origin) =
        (connection.access_code(transfer.access_code)?, Arc::clone(&connection), &transfer.origin);
    match &connection.place {
        Place::Postgres(url) => postgres::open(shared, url, code, transfer).await,
        Place::Mysql(url) => mysql::Session::connect(shared, url, code).await?.snapshot(origin).await,
        Place::Sqlite(path) => sqlite::Reader::open(shared, path.clone(), code, origin.clone()).await,
        Place::Ballista(_) => Err(connection.only_for_maps()),
        Place::Folder(_) | Place::Bucket(_) | Place::Program(..) => {
            Ok(Arc::new(files::Files { connection: shared, scratch: scratch.into() }))
        }
    }
}

/// The names of the tables or files that a connection permits. It fails if the connection does not work,
/// or with `tries_write` if it is a `writable` folder or SQLite file that cannot be written. One that the first
/// load would make is empty.
pub async fn browse(connection: Arc<Connection>, tries_write: bool, scratch: &Path) -> Result<Vec<String>> {
    let (code, shared, all) =
        (connection.access_code(true)?, Arc::clone(&connection), rowferry_job::Origin::Tables(Vec::new()));
    let tries_write = tries_write && connection.writable;
    let tables = match &connection.place {
        Place::Postgres(url) => {
            postgres::Session::connect(shared, url, code).await?.chosen(&all, false).await?
        }
        Place::Mysql(url) => mysql::Session::connect(shared, url, code).await?.chosen(&all, false).await?,
        Place::Sqlite(path) | Place::Folder(path) if connection.writable && is_missing(path) => {
            if tries_write {
                // A load makes the folders above a folder, but not those above a SQLite file.
                let (path, is_folder) =
                    (Path::new(".").join(path), matches!(connection.place, Place::Folder(_)));
                blocking(move || {
                    path.ancestors()
                        .skip(1)
                        .find(|above| !(is_folder && is_missing(above)))
                        .map_or(Ok(()), try_write)
                })
                .await?;
            }
            Vec::new()
        }
        Place::Sqlite(path) => {
            let tables = sqlite::Reader::open(shared, path.clone(), code, all).await?.tables().to_vec();
            if tries_write {
                let path = path.clone();
                blocking(move || sqlite::check_writable(&path)).await?;
            }
            tables
        }
        Place::Ballista(_) => return Err(connection.only_for_maps()),
        Place::Program(..) => {
            return Err(rowferry_types::fault!(
                Unsupported,
                "a program is tried only by running it; preview a step that reads it"
            ));
        }
        Place::Folder(_) | Place::Bucket(_) => {
            let scratch = scratch.to_owned();
            return blocking(move || {
                let storage = files::open_storage(Arc::clone(&shared), None, &scratch)?;
                if tries_write && let Place::Folder(folder) = &shared.place {
                    try_write(folder)?;
                }
                storage.names()
            })
            .await;
        }
    };
    Ok(tables.iter().map(rowferry_job::TableName::written).collect())
}

fn is_missing(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// The file has no name, so nothing is left behind.
fn try_write(folder: &Path) -> Result<()> {
    tempfile::tempfile_in(folder)
        .map(drop)
        .map_err(|error| Fault::io(format_args!("write to the folder {}", folder.display()), &error))
}

pub enum Target {
    Tables(Box<dyn Database>),
    Files(FileTargets),
}

/// What a target is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Write,
    /// Nothing is made, not even a missing SQLite file or folder.
    Look,
}

/// Opens what a load writes.
pub async fn target(
    connection: Arc<Connection>,
    load: &Load,
    intent: Intent,
    scratch: &Path,
) -> Result<Target> {
    connection.check_write(&load.destination)?;
    let (code, shared) = (connection.access_code(load.access_code)?, Arc::clone(&connection));
    Ok(Target::Tables(match &connection.place {
        Place::Postgres(url) => Box::new(postgres::Session::connect(shared, url, code).await?),
        Place::Mysql(url) => Box::new(mysql::Session::connect(shared, url, code).await?.for_loads().await?),
        Place::Sqlite(path) => Box::new(sqlite::Writer::open(shared, path.clone(), code, intent).await?),
        Place::Ballista(_) => return Err(connection.only_for_maps()),
        Place::Folder(_) | Place::Bucket(_) | Place::Program(..) => {
            let scratch = scratch.to_owned();
            let storage = blocking(move || files::open_storage(shared, Some(intent), &scratch)).await?;
            return Ok(Target::Files(FileTargets { connection, storage }));
        }
    }))
}

/// The server's message can quote the access code, which may hold a key.
fn in_access_code(fault: Fault) -> Fault {
    let cause = fault.without_fix();
    Fault::new(
        fault.code,
        format!("the connection's `on_connect` failed: {}; correct it there", hide_values(cause)),
    )
}
