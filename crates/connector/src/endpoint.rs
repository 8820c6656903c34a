//! The two traits that every connector implements.
//!
//! A [`Connector`] recognises the addresses of one kind of system, and says what that kind can do. For each connection
//! that a host declares, it makes an [`Endpoint`], which opens sources, change logs and sinks for the steps of jobs.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::ColumnFacts;
use rowferry_job::{Format, LoadType, Transfer};
use secrecy::SecretString;

use crate::catalog::Catalog;
use crate::change_log::{ChangeLog, LogRequest};
use crate::sink::Sink;
use crate::source::Source;
use crate::{ConnectionSettings, ProgramEnvironment};

/// One kind of system, such as a database engine. Nothing here touches a server.
pub trait Connector: Sync {
    /// The system's name, as messages show it.
    fn name(&self) -> &'static str;

    /// How a URL of this connector looks, for the message about a URL that no connector accepts.
    fn url_example(&self) -> Option<&'static str>;

    /// Says what this kind of system can do.
    fn capabilities(&self) -> Capabilities;

    /// Returns `None` if the address is not one of this connector's.
    fn endpoint(&self, address: &Address) -> Result<Option<Box<dyn Endpoint>>>;

    /// For a database that is one file, the endpoint for a path that `rowferry copy` was given.
    fn endpoint_of_file(&self, _path: &Path) -> Option<Box<dyn Endpoint>> {
        None
    }

    /// An example of a position in this system's log, if it has a log.
    fn log_position_example(&self) -> Option<&'static str> {
        None
    }

    /// Whether a user's text has the form of a position in this system's log.
    fn is_log_position(&self, _text: &str) -> bool {
        false
    }

    /// Derives a column's facts, such as that it is padded with spaces, from its declared type. Only columns from the
    /// first release's agents, work tables and files lack their facts. A new connector has none, and keeps this
    /// default.
    fn facts_of_old_column(&self, _field: &Field) -> Option<ColumnFacts> {
        None
    }
}

/// Where a declared connection leads, with its variables filled in.
pub enum Address {
    Url {
        /// What stands before `://`.
        scheme: String,
        /// What follows it, which may hold a password.
        rest: SecretString,
        /// The connection's `storage`.
        settings: BTreeMap<String, SecretString>,
        /// The folder in which relative paths start.
        base: PathBuf,
    },
    /// A `url` without `://`, joined to the folder in which relative paths start.
    Path(PathBuf),
    Command {
        /// The program and its arguments.
        words: Vec<SecretString>,
        /// The format of its output.
        format: Option<Format>,
        environment: ProgramEnvironment,
    },
}

/// What a connector can do. `rowferry check` and the agent refuse a step that needs more, before they connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub holds: Holds,
    /// It has a sink, so a load can write to it.
    pub loads: bool,
    /// The types of load that its sink offers. That is all of them, unless the connector lists fewer.
    pub load_types: &'static [LoadType],
    /// It has a change log, so a transfer can follow it with `mode: journal`.
    pub change_log: bool,
    /// One database holds several schemas, so a copy between two of them keeps a table's schema.
    pub schemas: bool,
    /// Policies can hide rows from a user, so the connection takes `row_security`.
    pub row_security: bool,
    /// The connection takes `storage`.
    pub storage_settings: bool,
    /// It holds tables and can list their [`Catalog`], so the connection takes `deny_columns` and `mask`.
    pub catalog: bool,
}

/// What a step names in a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Tables,
    Files,
    /// There is only one stream of rows, such as a program's output.
    Output,
    /// It has no data, and only runs maps, which are a job's SQL steps.
    Nothing,
}

impl Capabilities {
    /// A connector that can only be read. One that can do more sets further fields.
    pub const fn source_of(holds: Holds) -> Self {
        Self {
            holds,
            loads: false,
            load_types: &[
                LoadType::Insert,
                LoadType::Replace,
                LoadType::Update,
                LoadType::Upsert,
                LoadType::Delete,
                LoadType::Scd,
                LoadType::Apply,
            ],
            change_log: false,
            schemas: false,
            row_security: false,
            storage_settings: false,
            catalog: false,
        }
    }
}

/// What one step may use of a connection, once the host's permissions have let the step through.
#[derive(Clone)]
pub struct Access {
    /// The connector asks it about each table or file, since only the connector can resolve their names.
    pub connection: Arc<ConnectionSettings>,
    /// The SQL to run at the start of each session.
    pub on_connect: Option<SecretString>,
    /// A folder for temporary files.
    pub scratch: PathBuf,
}

/// What a sink is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Write,
    /// It only plans a load, so nothing is created, not even a missing file or folder.
    Plan,
}

/// One declared connection. A method is called only if the connector's [`Capabilities`] offer it.
#[async_trait]
pub trait Endpoint: Send + Sync {
    /// Lists the tables or files that the connection permits, and fails if the connection does not work.
    /// With `tries_write`, it also fails if it can tell that a load could not write.
    async fn browse(&self, _access: Access, _tries_write: bool) -> Result<Vec<String>> {
        Err(not_offered("a list of its contents"))
    }

    /// Lists all tables with their columns, whatever the connection permits. Only a connection that denies or masks
    /// columns asks for this.
    async fn catalog(&self, _access: Access) -> Result<Catalog> {
        Err(not_offered("a catalog"))
    }

    /// Opens what a transfer reads. If the system has snapshots, all reads from one source see the same one.
    async fn source(&self, _access: Access, _transfer: &Transfer) -> Result<Arc<dyn Source>> {
        Err(not_offered("a source"))
    }

    /// Opens the log that a transfer with `mode: journal` follows.
    async fn change_log(&self, _access: Access, _request: LogRequest) -> Result<Box<dyn ChangeLog>> {
        Err(not_offered("a change log"))
    }

    /// Opens the connection for one attempt at a load. The sink learns its tables or files from its inputs.
    async fn sink(&self, _access: Access, _intent: Intent) -> Result<Box<dyn Sink>> {
        Err(not_offered("a sink"))
    }

    /// The `HOST:PORT` of the Flight SQL service, if this is a cluster that runs maps.
    fn cluster_address(&self) -> Option<&str> {
        None
    }

    /// On the command line, one address names both a folder or bucket and the files in it. A connector that holds files
    /// splits it into the endpoint above those files and their name or glob.
    fn split_files(&self) -> Result<Option<(Box<dyn Endpoint>, String)>> {
        Ok(None)
    }
}

fn not_offered(what: &str) -> Fault {
    fault!(Unsupported, "this kind of connection does not offer {what}")
}

/// Whether nothing has this path. A link that leads nowhere counts as present.
pub fn is_missing(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// Fails unless a file can be made in the folder. The file has no name, so nothing is left behind.
pub fn try_write(folder: &Path) -> Result<()> {
    match tempfile::tempfile_in(folder) {
        Ok(_) => Ok(()),
        Err(error) => Err(Fault::io(format_args!("write to the folder {}", folder.display()), &error)),
    }
}
