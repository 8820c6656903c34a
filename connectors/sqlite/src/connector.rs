//! The entry point of the SQLite connector. It recognises `sqlite://` URLs and the names of database files, says what
//! SQLite can do, and opens a source or a sink for a step.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rowferry_connector::catalog::Catalog;
use rowferry_connector::sink::Sink;
use rowferry_connector::source::Source;
use rowferry_connector::{
    Access, Address, Capabilities, Connector, Endpoint, Holds, Intent, is_missing, try_write,
};
use rowferry_core::{Result, blocking};
use rowferry_job::{Origin, TableName, Transfer};
use rowferry_sql_load::SqlSink;
use rusqlite::OpenFlags;
use secrecy::ExposeSecret;

use crate::database::{check_writable, open};
use crate::error::failed;
use crate::read::open_source;
use crate::write::Writer;

/// `rowferry copy` takes a file with one of these endings for a database.
const EXTENSIONS: [&str; 3] = ["db", "sqlite", "sqlite3"];

/// The value that stands for SQLite in the registry.
pub struct SqliteConnector;

/// One declared connection. Each step opens the file for itself.
struct SqliteEndpoint {
    path: PathBuf,
}

impl Connector for SqliteConnector {
    fn name(&self) -> &'static str {
        "SQLite"
    }

    /// Shows the URL's form in the message about a URL that no connector accepts.
    fn url_example(&self) -> Option<&'static str> {
        Some("sqlite://PATH")
    }

    /// Says what a job may ask of this kind of system.
    fn capabilities(&self) -> Capabilities {
        Capabilities { loads: true, catalog: true, ..Capabilities::source_of(Holds::Tables) }
    }

    /// Returns what opens sources and sinks at the address, or `None` if the address belongs to another connector.
    fn endpoint(&self, address: &Address) -> Result<Option<Box<dyn Endpoint>>> {
        match address {
            Address::Url { scheme, rest, base, .. }
                if scheme == "sqlite" && !rest.expose_secret().is_empty() =>
            {
                Ok(Some(Box::new(SqliteEndpoint { path: base.join(rest.expose_secret()) })))
            }
            _ => Ok(None),
        }
    }

    /// Accepts a path that `rowferry copy` was given, if its extension is that of a database file.
    fn endpoint_of_file(&self, path: &Path) -> Option<Box<dyn Endpoint>> {
        if !EXTENSIONS.contains(&path.extension()?.to_str()?) {
            return None;
        }
        Some(Box::new(SqliteEndpoint { path: path.into() }))
    }
}

#[async_trait]
impl Endpoint for SqliteEndpoint {
    /// Lists the file's tables. With `tries_write`, it also checks that a load could write there.
    async fn browse(&self, access: Access, tries_write: bool) -> Result<Vec<String>> {
        let path = self.path.clone();
        // A missing file is no error for a target, since the first load makes it. Its folder must exist, though.
        if access.connection.writable && is_missing(&path) {
            if tries_write && let Some(folder) = Path::new(".").join(path).parent().map(Path::to_owned) {
                blocking(move || try_write(&folder)).await?;
            }
            return Ok(Vec::new());
        }
        let every_table = Origin::Tables(Vec::new());
        let source = open_source(access.connection, path.clone(), access.on_connect, every_table).await?;
        let names = source.tables().iter().map(TableName::written).collect();
        // The source's open transaction would get in the way of the test below.
        drop(source);
        if tries_write {
            blocking(move || check_writable(&path)).await?;
        }
        Ok(names)
    }

    /// Lists all tables and their columns, for a connection that denies or masks some.
    async fn catalog(&self, access: Access) -> Result<Catalog> {
        let path = self.path.clone();
        blocking(move || {
            // The first load makes the file.
            if access.connection.writable && is_missing(&path) {
                return Ok(Catalog::default());
            }
            let database = open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY, access.on_connect)?;
            crate::catalog::read(&database).map_err(failed)
        })
        .await
    }

    /// Opens what a transfer reads.
    async fn source(&self, access: Access, transfer: &Transfer) -> Result<Arc<dyn Source>> {
        open_source(access.connection, self.path.clone(), access.on_connect, transfer.origin.clone()).await
    }

    /// Opens the connection for one attempt at a load.
    async fn sink(&self, access: Access, intent: Intent) -> Result<Box<dyn Sink>> {
        Ok(SqlSink::boxed(
            Writer::open(access.connection, self.path.clone(), access.on_connect, intent).await?,
        ))
    }
}
