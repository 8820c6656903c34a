//! Reads the file in which a host declares its connections, usually `connections.yaml`.
//!
//! Jobs know a connection only by its name. Its address, its secrets and its permissions stay in this file, on the
//! host. A value there may hold variables, which are filled in from the environment or from other files.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use rowferry_core::{Code, Fault, OrFault, Result, check_name, fault, suggest};
use rowferry_job::{Action, Format, Options, read_settings};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::privacy::{ColumnRules, Mask};
use crate::settings::AllowList;
use crate::variables::{environment_names, expand};
use crate::{Address, Capabilities, Connection, Holds, ProgramEnvironment, Registry};

/// One connection as the file has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredConnection {
    url: Option<SecretString>,
    command: Option<Vec<SecretString>>,
    format: Option<Format>,
    #[serde(default)]
    storage: IndexMap<String, SecretString>,
    #[serde(default)]
    writable: bool,
    #[serde(default)]
    allow_sql: bool,
    #[serde(default)]
    journal: bool,
    #[serde(default)]
    row_security: bool,
    #[serde(default)]
    env: IndexMap<String, SecretString>,
    // Not an `Option` to serde: `allow:` with nothing after it must not read as "everything".
    #[serde(default, deserialize_with = "patterns")]
    allow: Option<Vec<String>>,
    #[serde(default, deserialize_with = "patterns")]
    projects: Option<Vec<String>>,
    #[serde(default)]
    options: Options,
    on_connect: Option<SecretString>,
    #[serde(default)]
    on_connect_optional: bool,
    #[serde(default)]
    deny_columns: Vec<String>,
    #[serde(default)]
    mask: IndexMap<String, Mask>,
    mask_key: Option<SecretString>,
}

/// Deserializes a list whose key is present. The result is never `None`, which would permit everything.
fn patterns<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    Vec::deserialize(input).map(Some)
}

/// The connections of one host.
///
/// A connection that cannot be set up, for lack of a variable say, fails only the steps that use it.
pub struct Connections {
    registry: Registry,
    file: Option<PathBuf>,
    by_name: IndexMap<String, Result<Arc<Connection>>>,
}

impl Connections {
    /// Makes an empty set, for a caller that adds its connections by hand.
    pub fn new(registry: Registry) -> Self {
        Self { registry, file: None, by_name: IndexMap::new() }
    }

    /// Reads a connections file. Relative paths in it start in the file's own folder.
    pub fn read(file: &Path, registry: Registry) -> Result<Self> {
        let entries: Option<IndexMap<String, DeclaredConnection>> = read_settings(file)?;
        let entries = entries.unwrap_or_default();
        let file = std::path::absolute(file).or_fault(Code::BadConfig, "find the connections file")?;
        let base = file.parent().unwrap_or(Path::new("/"));
        let variables: BTreeSet<String> = entries.values().flat_map(DeclaredConnection::variables).collect();
        let mut by_name = IndexMap::new();
        for (name, entry) in entries {
            check_name("connection", &name)
                .map_err(|fault| fault.with_code(Code::BadConfig).within(file.display()))?;
            let connection = entry
                .resolve(&name, base, &variables, registry)
                .map_err(|fault| fault.within(format_args!("connection `{name}`")));
            by_name.insert(name, connection.map(Arc::new));
        }
        Ok(Self { registry, file: Some(file), by_name })
    }

    /// Reads `file` if it exists. A host without it can still run maps, the SQL steps that need no connection.
    pub fn read_if_present(file: &Path, registry: Registry) -> Result<Self> {
        if file.exists() {
            Self::read(file, registry)
        } else {
            Ok(Self { file: Some(file.to_owned()), ..Self::new(registry) })
        }
    }

    pub fn registry(&self) -> Registry {
        self.registry
    }

    pub fn add(&mut self, connection: Connection) {
        self.by_name.insert(connection.settings.name.clone(), Ok(Arc::new(connection)));
    }

    /// Returns the connection, or the reason why it could not be set up.
    pub fn get(&self, name: &str) -> Result<Arc<Connection>> {
        if let Some(connection) = self.by_name.get(name) {
            return connection.clone();
        }
        let file = self.file.as_deref().unwrap_or(Path::new("connections.yaml")).display();
        let fault = fault!(BadConfig, "this host has no connection `{name}`")
            .with_hint(format!("declare it in {file}"));
        if self.by_name.is_empty() {
            return Err(fault);
        }
        Err(fault.with_other_fix(suggest(name, self.by_name.keys())))
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    /// Returns the fault of each connection that could not be set up.
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.by_name.values().filter_map(|connection| connection.as_ref().err())
    }

    /// Checks what can be known without connecting: that the step's connection exists, that its connector is
    /// capable of the step, and that the host permits it.
    pub fn check(&self, action: &Action, project: &str) -> Result<()> {
        let Some(name) = action.connection() else { return Ok(()) };
        let connection = self.get(name)?;
        connection.check_project(project)?;
        for (name, lookup) in action.script().into_iter().flat_map(|script| &script.lookups) {
            self.check(&Action::Transfer(lookup.transfer.clone()), project)
                .map_err(|fault| fault.within(format_args!("lookup `{name}`")))?;
        }
        match action {
            Action::Transfer(transfer) if transfer.is_journal() => connection.check_journal(),
            Action::Transfer(transfer) => connection.check_read(&transfer.origin),
            Action::Load(load) => connection.check_write(load),
            Action::Map(_) => connection.cluster_for_maps().map(drop),
        }
    }
}

impl DeclaredConnection {
    /// Lists the environment variables that the connection's values read.
    fn variables(&self) -> BTreeSet<String> {
        let secrets = self.url.iter().chain(self.command.iter().flatten()).chain(&self.on_connect);
        let secrets = secrets.chain(self.storage.values()).chain(self.env.values()).chain(&self.mask_key);
        secrets.flat_map(|value| environment_names(value.expose_secret())).map(Into::into).collect()
    }

    /// Finds the connection's connector, fills in its variables, and refuses keys that this connector does not take.
    /// `all_variables` are those that any connection of the file reads.
    fn resolve(
        self,
        name: &str,
        base: &Path,
        all_variables: &BTreeSet<String>,
        registry: Registry,
    ) -> Result<Connection> {
        let address = self.address(base, all_variables, registry)?;
        let (connector, endpoint) = registry.endpoint(&address)?;
        let capabilities = connector.capabilities();
        if !self.storage.is_empty() && !capabilities.storage_settings {
            return Err(fault!(BadConfig, "`storage` applies to a bucket's URL only").with_hint("remove it"));
        }
        if self.row_security && !capabilities.row_security {
            let names = registry.names_with(|capabilities| capabilities.row_security);
            return Err(fault!(BadConfig, "`row_security` applies to {names} only").with_hint("remove it"));
        }
        if !self.env.is_empty() && self.command.is_none() {
            return Err(fault!(BadConfig, "`env` applies to a `command` only").with_hint("remove it"));
        }

        let mut connection = Connection::new(name, registry, connector, endpoint, base);
        connection.settings.column_rules = self.column_rules(name, base, capabilities)?.map(Arc::new);
        connection.settings.writable = self.writable;
        connection.allow_sql = self.allow_sql;
        connection.journal = self.journal;
        connection.settings.row_security = self.row_security;
        connection.projects = self.projects;
        connection.on_connect_optional = self.on_connect_optional;
        if let Some(patterns) = &self.allow {
            let patterns: Result<Vec<String>> =
                patterns.iter().map(|pattern| fill_variables(pattern, base)).collect();
            connection.settings.allow_list = Some(AllowList::new(&patterns?)?);
        }
        if let Some(sql) = &self.on_connect {
            connection.on_connect = Some(fill_secret_variables(sql, base)?);
        }
        for (key, value) in &self.options.0 {
            let value = fill_variables(value, base)?;
            Format::check_any_option(key, &value).map_err(|fault| fault.with_code(Code::BadConfig))?;
            connection.settings.options.0.insert(key.clone(), value);
        }
        Ok(connection)
    }

    /// Reads `deny_columns`, `mask` and `mask_key`, and refuses them where they could not be enforced.
    fn column_rules(
        &self,
        name: &str,
        base: &Path,
        capabilities: Capabilities,
    ) -> Result<Option<ColumnRules>> {
        const KEYS: &str = "`deny_columns` and `mask`";
        let key = self.mask_key.as_ref().map(|key| fill_secret_variables(key, base)).transpose()?;
        let holds = capabilities.holds;
        let Some(rules) = ColumnRules::new(name, holds, &self.deny_columns, &self.mask, key.as_ref())? else {
            return Ok(None);
        };
        if holds != Holds::Files && !capabilities.catalog {
            return Err(fault!(BadConfig, "this kind of connection cannot enforce {KEYS}")
                .with_hint("remove them, and leave those columns out at the source itself"));
        }
        if self.allow_sql {
            return Err(fault!(
                BadConfig,
                "{KEYS} cannot be enforced with `allow_sql`, since a query can read any column"
            )
            .with_hint("remove `allow_sql`"));
        }
        if holds == Holds::Files && self.writable {
            return Err(fault!(BadConfig, "{KEYS} cannot be enforced on files that jobs may write")
                .with_hint("remove `writable`, and declare another folder for loads"));
        }
        Ok(Some(rules))
    }

    /// Returns where the connection leads: to its `url`, or to its `command`.
    fn address(&self, base: &Path, all_variables: &BTreeSet<String>, registry: Registry) -> Result<Address> {
        match (&self.url, &self.command) {
            (Some(url), None) if self.format.is_none() => {
                let mut settings = BTreeMap::new();
                for (key, value) in &self.storage {
                    settings.insert(key.clone(), fill_secret_variables(value, base)?);
                }
                registry.address(url.expose_secret(), settings, base)
            }
            (None, Some(command)) if !command.is_empty() => {
                let words =
                    command.iter().map(|word| fill_secret_variables(word, base)).collect::<Result<_>>()?;
                let mut given = IndexMap::new();
                for (name, value) in &self.env {
                    given.insert(name.clone(), fill_secret_variables(value, base)?);
                }
                let environment = ProgramEnvironment {
                    given,
                    own: self.variables(),
                    used_by_connections: all_variables.clone(),
                };
                Ok(Address::Command { words, format: self.format, environment })
            }
            _ => Err(fault!(BadConfig, "a connection has either `url`, or `command` and its `format`")
                .with_hint("give it one of the two")),
        }
    }
}

/// Fills in the value's variables from this process's environment, and from files below `base`.
fn fill_variables(value: &str, base: &Path) -> Result<String> {
    expand(value, base, |name| std::env::var(name).ok())
}

fn fill_secret_variables(value: &SecretString, base: &Path) -> Result<SecretString> {
    fill_variables(value.expose_secret(), base).map(SecretString::from)
}
