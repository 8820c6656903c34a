//! One connection of a host. It checks each step against the connector's capabilities and the host's permissions.

use std::path::Path;
use std::sync::Arc;

use rowferry_core::{Fault, Result, fault, hide_values};
use rowferry_job::{Destination, Load, Options, Origin, Transfer};
use secrecy::SecretString;

use crate::change_log::{ChangeLog, LogRequest};
use crate::privacy::{Guard, ProtectedLog, ProtectedSink, ProtectedSource};
use crate::sink::Sink;
use crate::source::Source;
use crate::{Access, Capabilities, ConnectionSettings, Connector, Endpoint, Holds, Intent, Registry};

/// A connector's endpoint (one server or folder), together with what the host's connections file permits on it.
pub struct Connection {
    pub settings: ConnectionSettings,
    /// Jobs may send it SQL of their own, which `allow` cannot restrict.
    pub allow_sql: bool,
    /// Transfers may follow its change log.
    pub journal: bool,
    registry: Registry,
    pub capabilities: Capabilities,
    endpoint: Arc<dyn Endpoint>,
    /// Without a list, the jobs of every project may use the connection.
    pub(crate) projects: Option<Vec<String>>,
    /// The SQL to run at the start of each session.
    pub(crate) on_connect: Option<SecretString>,
    /// A step may skip `on_connect`, with `access_code: false`.
    pub(crate) on_connect_optional: bool,
}

impl Connection {
    /// A connection that permits reading tables or files, and no more.
    pub fn new(
        name: &str,
        registry: Registry,
        connector: &dyn Connector,
        endpoint: Box<dyn Endpoint>,
        base: &Path,
    ) -> Self {
        Self {
            settings: ConnectionSettings {
                name: name.to_owned(),
                writable: false,
                row_security: false,
                options: Options::default(),
                base: base.to_owned(),
                old_columns: Arc::new(registry),
                allow_list: None,
                column_rules: None,
            },
            allow_sql: false,
            journal: false,
            registry,
            capabilities: connector.capabilities(),
            endpoint: endpoint.into(),
            projects: None,
            on_connect: None,
            on_connect_optional: false,
        }
    }

    /// Lists the tables or files that the connection permits. `scratch` is a folder for temporary files.
    pub async fn browse(&self, tries_write: bool, scratch: &Path) -> Result<Vec<String>> {
        // `true` asks for the connection's `on_connect` to be run.
        let access = self.access(true, scratch)?;
        // A test of the connection should show a mistake in `deny_columns` or `mask`.
        self.guard(&access).await?;
        self.endpoint.browse(access, tries_write && self.settings.writable).await
    }

    /// Opens what a transfer reads.
    pub async fn source(&self, transfer: &Transfer, scratch: &Path) -> Result<Arc<dyn Source>> {
        self.check_read(&transfer.origin)?;
        let access = self.access(transfer.access_code, scratch)?;
        let guard = self.guard(&access).await?;
        let source = self.endpoint.source(access, transfer).await?;
        Ok(match guard {
            Some(guard) => ProtectedSource::shared(source, guard),
            None => source,
        })
    }

    /// Opens the log that a journal (a transfer with `mode: journal`) follows.
    pub async fn change_log(&self, request: LogRequest, scratch: &Path) -> Result<Box<dyn ChangeLog>> {
        self.check_journal()?;
        // Connectors put this name into SQL.
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if !request.name.starts_with("rowferry_") || !request.name.bytes().all(is_plain) {
            return Err(fault!(Internal, "the journal has no valid name"));
        }
        let transfer = request.transfer.clone();
        let access = self.access(transfer.access_code, scratch)?;
        let log = self.endpoint.change_log(access.clone(), request).await?;
        Ok(match self.settings.column_rules.clone() {
            Some(rules) => ProtectedLog::boxed(log, rules, Arc::clone(&self.endpoint), access, transfer),
            None => log,
        })
    }

    /// Opens what a load writes.
    pub async fn sink(&self, load: &Load, intent: Intent, scratch: &Path) -> Result<Box<dyn Sink>> {
        self.check_write(load)?;
        let access = self.access(load.access_code, scratch)?;
        let guard = self.guard(&access).await?;
        let sink = self.endpoint.sink(access, intent).await?;
        Ok(match guard {
            Some(guard) => ProtectedSink::boxed(sink, guard),
            None => sink,
        })
    }

    /// Returns what enforces `deny_columns` and `mask` for one step, if the connection has any.
    async fn guard(&self, access: &Access) -> Result<Option<Guard>> {
        let Some(rules) = &self.settings.column_rules else { return Ok(None) };
        Guard::open(rules, self.endpoint.as_ref(), self.capabilities.holds, access).await.map(Some)
    }

    /// Returns what the endpoint gets for one step, unless the step skips an `on_connect` that the host insists on.
    fn access(&self, wants_on_connect: bool, scratch: &Path) -> Result<Access> {
        if self.on_connect.is_some() && !wants_on_connect && !self.on_connect_optional {
            return Err(fault!(
                Denied,
                "connection `{}` does not permit `access_code: false`",
                self.settings.name
            )
            .with_hint("remove that, or set `on_connect_optional: true` on the connection"));
        }
        let on_connect = if wants_on_connect { self.on_connect.clone() } else { None };
        Ok(Access { connection: Arc::new(self.settings.clone()), on_connect, scratch: scratch.into() })
    }

    /// The address of the cluster, if the connection is one.
    pub fn cluster_address(&self) -> Option<&str> {
        self.endpoint.cluster_address()
    }

    /// The address of the cluster, if maps (a job's SQL steps) may send it SQL.
    pub fn cluster_for_maps(&self) -> Result<&str> {
        let name = &self.settings.name;
        let Some(address) = self.cluster_address() else {
            return Err(fault!(BadJob, "connection `{name}` is no cluster")
                .with_hint("`engine` needs one with a URL like ballista://HOST:50050"));
        };
        if !self.allow_sql {
            return Err(fault!(
                Denied,
                "connection `{name}` does not permit SQL, which could read any of the cluster's files"
            )
            .with_hint("set `allow_sql: true` on it"));
        }
        Ok(address)
    }

    /// Refuses a transfer that names what this kind of connection does not hold, or a query that is not permitted.
    pub(crate) fn check_read(&self, origin: &Origin) -> Result<()> {
        let name = &self.settings.name;
        match (self.capabilities.holds, origin) {
            (Holds::Nothing, _) => Err(self.only_for_maps()),
            (Holds::Output, Origin::Output) | (Holds::Files, Origin::Files(_)) => Ok(()),
            (Holds::Output, _) => {
                Err(fault!(BadJob, "connection `{name}` is a program, whose output is read whole")
                    .with_hint("remove `table`, `tables`, `query` and `files`"))
            }
            (Holds::Files, _) => {
                Err(fault!(BadJob, "connection `{name}` is a folder").with_hint("read it with `files`"))
            }
            (Holds::Tables, Origin::Files(_) | Origin::Output) => {
                Err(fault!(BadJob, "connection `{name}` is a database")
                    .with_hint("read it with `table`, `tables` or `query`"))
            }
            (Holds::Tables, Origin::Query(_)) if !self.allow_sql => {
                Err(fault!(Denied, "connection `{name}` does not permit `query`")
                    .with_hint("use `table`, or set `allow_sql: true` on the connection"))
            }
            (Holds::Tables, _) => Ok(()),
        }
    }

    /// Refuses a load that the connector cannot do, or that the host does not permit.
    pub(crate) fn check_write(&self, load: &Load) -> Result<()> {
        let name = &self.settings.name;
        let holds = self.capabilities.holds;
        if holds == Holds::Nothing {
            return Err(self.only_for_maps());
        }
        if !self.capabilities.loads {
            let kind = if holds == Holds::Output { "a program" } else { "a source" };
            return Err(fault!(BadJob, "connection `{name}` is {kind}, which can only be read")
                .with_hint("load another"));
        }
        if !self.settings.writable {
            return Err(
                fault!(Denied, "connection `{name}` is read-only").with_hint("set `writable: true` on it")
            );
        }
        let offered = self.capabilities.load_types;
        if !offered.contains(&load.load_type) {
            let names: Vec<String> =
                offered.iter().map(|load_type| format!("`{}`", load_type.name())).collect();
            let wanted = load.load_type.name();
            return Err(fault!(Unsupported, "connection `{name}` does not offer loads of type `{wanted}`")
                .with_hint(format!("use {}", names.join(" or "))));
        }
        match (holds, &load.destination) {
            (Holds::Tables, Destination::File(_)) => {
                Err(fault!(BadJob, "connection `{name}` is a database").with_hint("write it with `table`"))
            }
            (Holds::Files, Destination::Table(_)) => {
                Err(fault!(BadJob, "connection `{name}` is a folder").with_hint("write it with `file`"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a journal if the connector has no change log, or the host does not permit following it.
    pub(crate) fn check_journal(&self) -> Result<()> {
        let name = &self.settings.name;
        if !self.capabilities.change_log {
            let names = self.registry.names_with(|capabilities| capabilities.change_log);
            return Err(fault!(Unsupported, "only {names} have a log to follow")
                .with_hint(format!("use a `cursor` on connection `{name}`")));
        }
        if !self.journal {
            return Err(fault!(Denied, "connection `{name}` does not permit a journal")
                .with_hint("set `journal: true` on it"));
        }
        Ok(())
    }

    fn only_for_maps(&self) -> Fault {
        fault!(BadJob, "connection `{}` is a cluster, which holds no tables", self.settings.name)
            .with_hint("name it in a map's `engine`")
    }

    /// Refuses a project that the connection's `projects` does not list.
    pub fn check_project(&self, project: &str) -> Result<()> {
        match &self.projects {
            Some(projects) if !projects.iter().any(|name| name == project) => {
                Err(fault!(Denied, "connection `{}` does not permit project `{project}`", self.settings.name)
                    .with_hint("add it to the connection's `projects`"))
            }
            _ => Ok(()),
        }
    }
}

/// The error for an `on_connect` that has failed. The server's message can quote that SQL, which may hold a key.
pub fn in_access_code(fault: Fault) -> Fault {
    let cause = format!("the connection's `on_connect` failed: {}", hide_values(&fault.problem()));
    Fault::new(fault.code, cause).with_hint("correct it there")
}
