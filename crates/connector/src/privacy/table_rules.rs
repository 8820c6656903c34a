//! What a connection's `deny_columns` and `mask` mean for one table, or for the files of one read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rowferry_core::terms::TYPES;
use rowferry_core::{Result, fault};
use rowferry_job::{Cursor, Transfer, sql};

use super::rules::{ColumnRules, NamePattern, Treatment};

/// For each masked column, a text that changes whenever its masked values would. A position stores it.
///
/// The columns of files are not known before they are read, so their masks have a rule's glob in place of a name.
pub type Masks = BTreeMap<String, String>;

/// Whether the mask of files that [`Masks`] has under `glob` holds for one of these columns.
pub fn masks_any_file_column(glob: &str, columns: &BTreeSet<String>) -> Result<bool> {
    let pattern = NamePattern::from_glob(glob)?;
    Ok(columns.iter().any(|column| pattern.matches(column) || pattern.matches(without_number(column))))
}

/// If a header repeats a name, the second column is called `name_2`. This returns `name` for it.
fn without_number(column: &str) -> &str {
    match column.rsplit_once('_') {
        Some((name, number)) if number.parse::<u32>().is_ok() => name,
        _ => column,
    }
}

/// The treatment of each column in one read.
pub struct TableRules {
    pub(super) rules: Arc<ColumnRules>,
    pub(super) columns: Columns,
}

pub(super) enum Columns {
    /// These are all the columns of a database's table, each with its treatment if it is protected.
    OfTable(BTreeMap<String, Option<Treatment>>),
    /// The columns of files are not known before they are read. A glob or a link can reach a file under many names,
    /// so each rule holds for its column in all the connection's files.
    OfFiles,
}

impl TableRules {
    pub(super) fn treatment(&self, column: &str) -> Option<Treatment> {
        match &self.columns {
            Columns::OfTable(columns) => columns.get(column).copied().flatten(),
            Columns::OfFiles => {
                let of_name = |name| self.rules.treatment(name, |_| true);
                of_name(column).max(of_name(without_number(column)))
            }
        }
    }

    /// Whether the column is left out, so that a source need not read it.
    pub fn denies(&self, column: &str) -> bool {
        self.treatment(column) == Some(Treatment::Deny)
    }

    /// Whether the column is hashed or redacted.
    pub fn masks(&self, column: &str) -> bool {
        matches!(self.treatment(column), Some(Treatment::Hash | Treatment::Redact))
    }

    /// Fails if a rule names the file at `path`, and matches none of its `columns`. The rule then has a typing
    /// mistake, or the file has lost its header. The message lists no columns, because their names may be values.
    pub fn check_file(&self, path: &str, columns: &[String]) -> Result<()> {
        for rule in self.rules.rules.iter().filter(|rule| rule.names_file(path)) {
            if !columns.iter().any(|column| rule.column.matches(column)) {
                return Err(fault!(
                    BadConfig,
                    "connection `{}` protects `{}`, and `{path}` has no such column",
                    self.rules.connection,
                    rule.text
                )
                .with_hint("correct its `deny_columns` or `mask`, or the file's header"));
            }
        }
        Ok(())
    }

    pub(super) fn stamps(&self) -> Masks {
        let mut treatments: BTreeMap<&str, Option<Treatment>> = BTreeMap::new();
        match &self.columns {
            Columns::OfTable(columns) => {
                treatments.extend(columns.iter().map(|(name, of)| (name.as_str(), *of)))
            }
            Columns::OfFiles => {
                for rule in &self.rules.rules {
                    let strictest = treatments.entry(rule.column.as_glob()).or_insert(None);
                    *strictest = Some(rule.treatment).max(*strictest);
                }
            }
        }
        let mut stamps = Masks::new();
        for (name, treatment) in treatments {
            if let Some(treatment @ (Treatment::Hash | Treatment::Redact)) = treatment {
                stamps.insert(name.to_owned(), self.rules.stamp(treatment));
            }
        }
        stamps
    }

    /// Refuses a transfer that asks for a denied column, or whose outcome would depend on a protected value. Which
    /// rows come, and whether the step fails, would tell a job's author as much as the value itself.
    pub(super) fn check_transfer(&self, transfer: &Transfer) -> Result<()> {
        if let Some(column) = transfer.columns.iter().find(|column| self.denies(column)) {
            return Err(fault!(Denied, "connection `{}` denies column `{column}`", self.rules.connection)
                .with_hint("leave it out of `columns`"));
        }
        self.check_filter(transfer)?;
        for column in transfer.types.keys() {
            self.check_unprotected(column, TYPES.text(), "leave it out there")?;
        }
        if let Some(Cursor::Column { name, .. }) = &transfer.cursor {
            self.check_unprotected(name, "`cursor`", "choose another column")?;
        }
        Ok(())
    }

    pub(super) fn check_filter(&self, transfer: &Transfer) -> Result<()> {
        let Some(filter) = &transfer.filter else { return Ok(()) };
        for word in sql::words(filter).into_iter().chain(sql::column_names(filter)) {
            self.check_unprotected(
                &word,
                "`where`",
                "filter by other columns, or by masked values in a map",
            )?;
        }
        Ok(())
    }

    /// Refuses a protected column, in whatever case a job has written it. `used_by` is the job's key that names it.
    pub(super) fn check_unprotected(&self, name: &str, used_by: &str, hint: &str) -> Result<()> {
        let is_protected = match &self.columns {
            Columns::OfTable(columns) => columns.iter().any(|(column, treatment)| {
                treatment.is_some() && column.to_lowercase() == name.to_lowercase()
            }),
            Columns::OfFiles => self.treatment(name).is_some(),
        };
        if !is_protected {
            return Ok(());
        }
        let connection = &self.rules.connection;
        Err(fault!(
            Denied,
            "{used_by} cannot use column `{name}`, which connection `{connection}` denies or masks"
        )
        .with_hint(hint))
    }
}
