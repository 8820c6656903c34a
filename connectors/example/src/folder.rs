//! Finds and opens the files that hold the tables.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::ipc::reader::FileReader;
use rowferry_connector::{ConnectionSettings, Listed, choose_tables};
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_job::TableName;

/// The folder, as far as the host lets a step use it.
pub(crate) struct Folder {
    pub path: PathBuf,
    pub connection: Arc<ConnectionSettings>,
}

impl Folder {
    /// Returns a table's file. Every read and load comes through here, so none can miss the checks.
    pub(crate) fn file_of(&self, table: &str) -> Result<PathBuf> {
        let name: TableName = table.parse()?;
        self.connection.check_table(&name, true)?;
        if name.schema.is_some() || name.is_reserved() || name.name.contains(['/', '\\', ':']) {
            return Err(
                fault!(Denied, "`{table}` cannot be a table in this folder").with_hint("use a plain name")
            );
        }
        Ok(self.path.join(format!("{}.arrow", name.name)))
    }

    /// Lists the permitted tables that the patterns choose. This blocks.
    pub(crate) fn choose(&self, patterns: &[String]) -> Result<Vec<TableName>> {
        let failed = |error| Fault::io("list the tables", &error);
        let mut listed = Vec::new();
        for entry in self.path.read_dir().map_err(failed)? {
            let file_name = entry.map_err(failed)?.file_name();
            if let Some(name) = file_name.to_str().and_then(|name| name.strip_suffix(".arrow")) {
                let name = TableName { schema: None, name: name.into() };
                listed.push(Listed { name, in_default_schema: true, needs_exact_name: false });
            }
        }
        choose_tables(patterns, listed, &self.connection)
    }
}

/// Opens a table's file, or returns `None` if there is none. This blocks.
pub(crate) fn open_table(path: &Path) -> Result<Option<FileReader<File>>> {
    match File::open(path) {
        Ok(file) => Ok(Some(FileReader::try_new(file, None).or_fault(Code::Corrupt, "open the table")?)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Fault::io("open the table", &error)),
    }
}
