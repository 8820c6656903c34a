//! The connections that a host declares, and what it permits on each.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use indexmap::IndexMap;
use rowferry_types::{Code, OrFault, Result, check_name, fault, suggest};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::tables::Pattern;
use crate::variables::{environment_names, expand};
use crate::{
    Action, Destination, Format, Options, Origin, Place, ProgramEnvironment, TableName, read_settings,
};

#[derive(Debug)]
pub struct Connection {
    pub name: String,
    pub place: Place,
    pub writable: bool,
    pub allow_sql: bool,
    pub journal: bool,
    /// Reading only the rows that PostgreSQL's row security policies show is meant.
    pub row_security: bool,
    /// For a program.
    pub environment: ProgramEnvironment,
    allowed: Allowed,
    /// The only projects whose jobs may use it.
    projects: Option<Vec<String>>,
    pub options: Options,
    on_connect: Option<SecretString>,
    on_connect_optional: bool,
    /// Where relative paths inside the URL start.
    pub base: PathBuf,
}

/// The tables or files that steps may touch.
#[derive(Clone, Debug, Default)]
struct Allowed(Option<Patterns>);

#[derive(Clone, Debug)]
struct Patterns {
    files: GlobSet,
    tables: Vec<Pattern>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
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
}

fn patterns<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    Vec::deserialize(input).map(Some)
}

/// A connection that cannot be set up, for lack of a variable say, fails only the steps that use it.
#[derive(Debug, Default)]
pub struct Connections {
    file: Option<PathBuf>,
    by_name: IndexMap<String, Result<Arc<Connection>>>,
}

impl Connections {
    pub fn read(file: &Path) -> Result<Self> {
        let entries: Option<IndexMap<String, Entry>> = read_settings(file)?;
        let file = std::path::absolute(file).or_fault(Code::BadConfig, "find the connections file")?;
        let base = file.parent().unwrap_or(Path::new("/"));
        let mut by_name = IndexMap::new();
        let entries = entries.unwrap_or_default();
        let variables: BTreeSet<String> = entries.values().flat_map(Entry::variables).collect();
        for (name, entry) in entries {
            check_name("connection", &name)
                .map_err(|fault| fault!(BadConfig, "{}: {fault}", file.display()))?;
            let connection = entry
                .resolve(&name, base, &variables)
                .map_err(|fault| fault.within(format_args!("connection `{name}`")));
            by_name.insert(name, connection.map(Arc::new));
        }
        Ok(Self { file: Some(file), by_name })
    }

    /// Reads `file` if it exists; a host without it can still run maps.
    pub fn read_if_present(file: &Path) -> Result<Self> {
        if file.exists() {
            Self::read(file)
        } else {
            Ok(Self { file: Some(file.to_owned()), ..Self::default() })
        }
    }

    pub fn add(&mut self, connection: Connection) {
        self.by_name.insert(connection.name.clone(), Ok(Arc::new(connection)));
    }

    pub fn get(&self, name: &str) -> Result<Arc<Connection>> {
        self.by_name.get(name).cloned().unwrap_or_else(|| {
            let file = self.file.as_deref().unwrap_or(Path::new("connections.yaml")).display();
            let others = if self.by_name.is_empty() {
                String::new()
            } else {
                format!(", or {}", suggest(name, self.by_name.keys()))
            };
            Err(fault!(BadConfig, "this host has no connection `{name}`; declare it in {file}{others}"))
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    /// Why each unusable connection is so.
    pub fn faults(&self) -> impl Iterator<Item = &rowferry_types::Fault> {
        self.by_name.values().filter_map(|connection| connection.as_ref().err())
    }

    /// Checks what can be known without connecting: that the step's connection exists, is of the
    /// right kind, and permits it.
    pub fn check(&self, action: &Action, project: &str) -> Result<()> {
        action.connection().map_or(Ok(()), |name| self.get(name)?.check_project(project))?;
        for (name, lookup) in action.script().into_iter().flat_map(|script| &script.lookups) {
            self.check(&Action::Transfer(lookup.transfer.clone()), project)
                .map_err(|fault| fault.within(format_args!("lookup `{name}`")))?;
        }
        match action {
            Action::Transfer(transfer) if transfer.is_journal() => {
                self.get(&transfer.connection)?.check_journal()
            }
            Action::Transfer(transfer) => self.get(&transfer.connection)?.check_read(&transfer.origin),
            Action::Load(load) => self.get(&load.connection)?.check_write(&load.destination),
            Action::Map(_) => action.connection().map_or(Ok(()), |name| self.get(name)?.engine().map(drop)),
        }
    }
}

impl Entry {
    /// The environment variables that its values read.
    fn variables(&self) -> BTreeSet<String> {
        let secrets = self.url.iter().chain(self.command.iter().flatten()).chain(&self.on_connect);
        let secrets = secrets.chain(self.storage.values()).chain(self.env.values());
        secrets.flat_map(|value| environment_names(value.expose_secret())).map(Into::into).collect()
    }

    /// `all_variables` are those that any connection of the file reads.
    fn resolve(self, name: &str, base: &Path, all_variables: &BTreeSet<String>) -> Result<Connection> {
        let fill = |value: &String| expand(value, base, |name| std::env::var(name).ok());
        let secret = |value: &SecretString| fill(&value.expose_secret().to_owned()).map(SecretString::from);
        let options = self.options.0.iter().map(|(key, value)| {
            let value = fill(value)?;
            Format::check_any_option(key, &value).map_err(|fault| fault!(BadConfig, "{fault}"))?;
            Ok((key.clone(), value))
        });
        let mut place = match (&self.url, &self.command) {
            (Some(url), None) if self.format.is_none() => Place::parse(url.expose_secret(), base)?,
            (None, Some(command)) if !command.is_empty() => {
                Place::Program(command.iter().map(secret).collect::<Result<_>>()?, self.format)
            }
            _ => {
                return Err(fault!(
                    BadConfig,
                    "a connection has either `url`, or `command` and its `format`; give it one of the two"
                ));
            }
        };
        for (key, value) in &self.storage {
            let Place::Bucket(bucket) = &mut place else {
                return Err(fault!(BadConfig, "`storage` applies to a bucket's URL only; remove it"));
            };
            bucket.settings.insert(key.clone(), secret(value)?);
        }
        if self.row_security && !matches!(place, Place::Postgres(_)) {
            return Err(fault!(BadConfig, "`row_security` applies to PostgreSQL only; remove it"));
        }
        if !self.env.is_empty() && !matches!(place, Place::Program(..)) {
            return Err(fault!(BadConfig, "`env` applies to a `command` only; remove it"));
        }
        let given = self.env.iter().map(|(name, value)| Ok((name.clone(), secret(value)?)));
        let environment = ProgramEnvironment {
            given: given.collect::<Result<_>>()?,
            own: self.variables(),
            of_connections: all_variables.clone(),
        };
        let allow =
            self.allow.map(|patterns| patterns.iter().map(fill).collect::<Result<Vec<_>>>()).transpose()?;
        Ok(Connection {
            on_connect: self.on_connect.as_ref().map(secret).transpose()?,
            on_connect_optional: self.on_connect_optional,
            writable: self.writable,
            allow_sql: self.allow_sql,
            journal: self.journal,
            row_security: self.row_security,
            environment,
            projects: self.projects.clone(),
            allowed: allow.as_deref().map(Allowed::only).transpose()?.unwrap_or_default(),
            options: Options(options.collect::<Result<_>>()?),
            ..Connection::new(name, place, base)
        })
    }
}

impl Connection {
    /// A connection that permits reading tables or files, and no more.
    pub fn new(name: &str, place: Place, base: &Path) -> Self {
        Self {
            name: name.to_owned(),
            place,
            on_connect: None,
            on_connect_optional: false,
            writable: false,
            allow_sql: false,
            journal: false,
            row_security: false,
            environment: ProgramEnvironment::default(),
            allowed: Allowed::default(),
            projects: None,
            options: Options::default(),
            base: base.to_owned(),
        }
    }

    /// The SQL to run before a step, which says whether it `wants` that.
    pub fn access_code(&self, wants: bool) -> Result<Option<SecretString>> {
        match &self.on_connect {
            Some(_) if !wants && !self.on_connect_optional => Err(fault!(
                Denied,
                "connection `{}` does not permit `access_code: false`; remove that, or set `on_connect_optional: true` on the connection",
                self.name
            )),
            code => Ok(code.clone().filter(|_| wants)),
        }
    }

    pub fn check_read(&self, origin: &Origin) -> Result<()> {
        let name = &self.name;
        match (origin, self.place.has_files()) {
            _ if matches!(self.place, Place::Ballista(_)) => Err(self.only_for_maps()),
            (Origin::Output, _) if matches!(self.place, Place::Program(..)) => Ok(()),
            _ if matches!(self.place, Place::Program(..)) => Err(fault!(
                BadJob,
                "connection `{name}` is a program, whose output is read whole; remove `table`, `tables`, `query` and `files`"
            )),
            (Origin::Files(_) | Origin::Output, false) => Err(fault!(
                BadJob,
                "connection `{name}` is a database; read it with `table`, `tables` or `query`"
            )),
            (Origin::Files(_), true) => Ok(()),
            (_, true) => Err(fault!(BadJob, "connection `{name}` is a folder; read it with `files`")),
            (Origin::Query(_), _) if !self.allow_sql => Err(fault!(
                Denied,
                "connection `{name}` does not permit `query`; use `table`, or set `allow_sql: true` on the connection"
            )),
            _ => Ok(()),
        }
    }

    pub fn only_for_maps(&self) -> rowferry_types::Fault {
        fault!(
            BadJob,
            "connection `{}` is a cluster, which holds no tables; name it in a map's `engine`",
            self.name
        )
    }

    /// The address of the cluster, if maps may send it SQL.
    pub fn engine(&self) -> Result<&str> {
        let name = &self.name;
        match &self.place {
            Place::Ballista(address) if self.allow_sql => Ok(address),
            Place::Ballista(_) => Err(fault!(
                Denied,
                "connection `{name}` does not permit SQL, which could read any of the cluster's files; set `allow_sql: true` on it"
            )),
            _ => Err(fault!(
                BadJob,
                "connection `{name}` is no cluster; `engine` needs one with a URL like ballista://HOST:50050"
            )),
        }
    }

    pub fn check_project(&self, project: &str) -> Result<()> {
        match &self.projects {
            Some(projects) if !projects.iter().any(|name| name == project) => Err(fault!(
                Denied,
                "connection `{}` does not permit project `{project}`; add it to the connection's `projects`",
                self.name
            )),
            _ => Ok(()),
        }
    }

    pub fn check_journal(&self) -> Result<()> {
        match self.place {
            Place::Postgres(_) | Place::Mysql(_) if self.journal => Ok(()),
            Place::Postgres(_) | Place::Mysql(_) => Err(fault!(
                Denied,
                "connection `{}` does not permit a journal; set `journal: true` on it",
                self.name
            )),
            _ => Err(fault!(
                Unsupported,
                "only PostgreSQL and MySQL have a log to follow; use a `cursor` on connection `{}`",
                self.name
            )),
        }
    }

    pub fn check_write(&self, destination: &Destination) -> Result<()> {
        let name = &self.name;
        match (destination, self.place.has_files()) {
            _ if matches!(self.place, Place::Ballista(_)) => Err(self.only_for_maps()),
            _ if matches!(self.place, Place::Program(..)) => {
                Err(fault!(BadJob, "connection `{name}` is a program, which can only be read; load another"))
            }
            _ if !self.writable => {
                Err(fault!(Denied, "connection `{name}` is read-only; set `writable: true` on it"))
            }
            (Destination::File(_), false) => {
                Err(fault!(BadJob, "connection `{name}` is a database; write it with `table`"))
            }
            (Destination::Table(_), true) => {
                Err(fault!(BadJob, "connection `{name}` is a folder; write it with `file`"))
            }
            _ => Ok(()),
        }
    }

    pub fn check_file(&self, path: &Path) -> Result<()> {
        self.check_allowed(path.display(), |patterns| patterns.files.is_match(path))
    }

    /// A pattern without a schema matches only tables of the default one.
    pub fn check_table(&self, table: &TableName, in_default_schema: bool) -> Result<()> {
        self.check_allowed(table, |patterns| {
            patterns.tables.iter().any(|pattern| pattern.matches(table, in_default_schema))
        })
    }

    fn check_allowed(
        &self,
        shown: impl std::fmt::Display,
        matches: impl Fn(&Patterns) -> bool,
    ) -> Result<()> {
        if self.allowed.0.as_ref().is_none_or(matches) {
            return Ok(());
        }
        Err(fault!(
            Denied,
            "connection `{}` does not permit `{shown}`; add it to the connection's `allow` list",
            self.name
        ))
    }
}

impl Allowed {
    fn only(patterns: &[String]) -> Result<Self> {
        let mut files = GlobSetBuilder::new();
        for pattern in patterns {
            files.add(
                GlobBuilder::new(pattern)
                    .literal_separator(true)
                    .build()
                    .or_fault(Code::BadConfig, "read `allow`")?,
            );
        }
        let files = files.build().or_fault(Code::BadConfig, "read `allow`")?;
        let tables = patterns
            .iter()
            .map(|pattern| Pattern::new(pattern))
            .collect::<Result<_>>()
            .or_fault(Code::BadConfig, "read `allow`")?;
        Ok(Self(Some(Patterns { files, tables })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Connections> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Connections::read(file.path())
    }

    #[test]
    fn no_mistake_in_the_file_shows_a_password() {
        for text in [
            "a:\n  url: postgres://me:hunter2@h/d\n  writeable: true",
            "a: postgres://me:hunter2@h/d",
            "a:\n  url: postgres:/me:hunter2@h/d",
            "a:\n  url: oracle://me:hunter2@h/d",
            "a:\n  url: host=h password=hunter2",
            "a:\n  url: \"postgres://me:hunter2@h/d\n",
            "a:\n  url:postgres://me:hunter2@h/d\n  writable: true",
            "a: { url: x, writable: 'postgres://me:hunter2@h/d' }",
        ] {
            let fault = read(text).and_then(|connections| connections.get("a")).unwrap_err();
            assert!(fault.code == Code::BadConfig && !fault.message.contains("hunter2"), "{text}: {fault}");
        }
    }

    #[test]
    fn an_empty_allow_list_permits_nothing() {
        for text in ["a:\n  url: x\n  allow: []", "a:\n  url: x\n  allow:\n"] {
            assert!(read(text).and_then(|all| all.get("a")?.check_file(Path::new("t"))).is_err(), "{text}");
        }
    }
}
