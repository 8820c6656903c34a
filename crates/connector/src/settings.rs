//! The part of a connection that its connector is handed: the host's settings, and the tables or files that it permits.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_job::{Options, TableName, TablePattern};

use crate::OldColumns;
use crate::privacy::ColumnRules;

/// What a host's connections file says about one connection, as far as a connector has to obey it.
#[derive(Clone)]
pub struct ConnectionSettings {
    pub name: String,
    /// Loads may write to it.
    pub writable: bool,
    /// The user accepts that steps see only the rows that row security policies show.
    pub row_security: bool,
    /// The defaults for the options of its files.
    pub options: Options,
    /// The folder in which relative paths inside the URL start.
    pub base: PathBuf,
    /// This completes the columns of files that rowferry's first release wrote.
    pub old_columns: Arc<dyn OldColumns>,
    /// Without a list, steps may touch every table or file.
    pub(crate) allow_list: Option<AllowList>,
    /// The entries of `deny_columns` and `mask`, if there are any.
    pub(crate) column_rules: Option<Arc<ColumnRules>>,
}

/// The patterns of a connection's `allow`, read both as paths and as the names of tables.
#[derive(Clone)]
pub(crate) struct AllowList {
    files: GlobSet,
    tables: Vec<TablePattern>,
    /// Those of `tables` that have no wildcard.
    exact_tables: Vec<TablePattern>,
}

impl ConnectionSettings {
    /// Refuses a file that `allow` does not list. The path starts in the connection's folder.
    pub fn check_file(&self, path: &Path) -> Result<()> {
        match &self.allow_list {
            Some(list) if !list.files.is_match(path) => Err(self.not_allowed(path.display())),
            _ => Ok(()),
        }
    }

    /// Refuses a table that `allow` does not list. A pattern without a schema matches only in the default one.
    pub fn check_table(&self, table: &TableName, in_default_schema: bool) -> Result<()> {
        let Some(list) = &self.allow_list else { return Ok(()) };
        if list.tables.iter().any(|pattern| pattern.matches(table, in_default_schema)) {
            return Ok(());
        }
        Err(self.not_allowed(table))
    }

    /// Whether `allow` has this table's own name, and not only a glob that matches it.
    pub(crate) fn allows_by_exact_name(&self, table: &TableName, in_default_schema: bool) -> bool {
        let mut exact = self.allow_list.iter().flat_map(|list| &list.exact_tables);
        exact.any(|pattern| pattern.matches(table, in_default_schema))
    }

    /// Whether the connection denies or masks columns. Their rows are protected outside the connector, which only has
    /// to keep hashes of their values out of the evidence that it stores with a position.
    pub fn protects_columns(&self) -> bool {
        self.column_rules.is_some()
    }

    fn not_allowed(&self, name: impl std::fmt::Display) -> Fault {
        fault!(Denied, "connection `{}` does not permit `{name}`", self.name)
            .with_hint("add it to the connection's `allow` list")
    }
}

impl AllowList {
    pub(crate) fn new(patterns: &[String]) -> Result<Self> {
        const DOING: &str = "read `allow`";
        let mut files = GlobSetBuilder::new();
        let mut tables = Vec::new();
        let mut exact_tables = Vec::new();
        for pattern in patterns {
            files.add(
                GlobBuilder::new(pattern).literal_separator(true).build().or_fault(Code::BadConfig, DOING)?,
            );
            let table = TablePattern::new(pattern).or_fault(Code::BadConfig, DOING)?;
            if !pattern.contains(['*', '?', '[']) {
                exact_tables.push(table.clone());
            }
            tables.push(table);
        }
        Ok(Self { files: files.build().or_fault(Code::BadConfig, DOING)?, tables, exact_tables })
    }
}
