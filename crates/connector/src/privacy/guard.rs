//! Works out from a database's catalog which columns a connection's rules protect.
//!
//! A rule reaches further than its own column, since other names can show the same values:
//!
//! - A table's partitions, children and parents share its rows, so the rule holds for them too.
//! - A column that refers to a protected one by a foreign key is treated like that one.
//! - A column that is generated from a protected one is denied.
//! - A view can show any value under any name, so it is closed unless the connections file names it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rowferry_core::{Code, Fault, Result, fault, suggest};
use rowferry_job::{Origin, TableName, TablePattern, Transfer};

use super::rules::{ColumnRules, Rule, Treatment};
use super::table_rules::{Columns, TableRules};
use crate::catalog::{Catalog, CatalogTable, RowOrigin, TableId, table_name};
use crate::{Access, ConnectionSettings, Endpoint, Holds};

/// A connection's rules, together with its catalog as one step has found it.
pub(crate) struct Guard {
    pub(super) rules: Arc<ColumnRules>,
    pub(super) settings: Arc<ConnectionSettings>,
    /// A connection that holds files has an empty catalog.
    catalog: Catalog,
}

impl Guard {
    /// Reads the catalog, and fails if a rule names a table or a column that does not exist.
    pub(crate) async fn open(
        rules: &Arc<ColumnRules>,
        endpoint: &dyn Endpoint,
        holds: Holds,
        access: &Access,
    ) -> Result<Self> {
        let mut guard = Self {
            rules: Arc::clone(rules),
            settings: Arc::clone(&access.connection),
            catalog: Catalog::default(),
        };
        if holds == Holds::Tables {
            guard.catalog = endpoint.catalog(access.clone()).await?;
            for rule in rules.rules.iter().filter(|rule| rule.has_exact_owner()) {
                guard.check_matches_somewhere(rule)?;
            }
        }
        Ok(guard)
    }

    /// A rule that protects nothing probably has a typing mistake, and the column that was meant would be sent.
    fn check_matches_somewhere(&self, rule: &Rule) -> Result<()> {
        let named: Vec<_> = self.catalog.tables.iter().filter(|(id, _)| is_for(rule, id)).collect();
        if named.iter().any(|(_, table)| has_column(table, rule)) {
            return Ok(());
        }
        match named.iter().max_by_key(|(_, table)| table.is_in_search_path) {
            Some((id, table)) => Err(self.no_such_column(rule, id, table)),
            None => Err(fault!(
                BadConfig,
                "connection `{}` protects `{}`, and there is no such table",
                self.rules.connection,
                rule.text
            )
            .with_hint("correct its `deny_columns` or `mask`")),
        }
    }

    fn no_such_column(&self, rule: &Rule, id: &TableId, table: &CatalogTable) -> Fault {
        fault!(
            BadConfig,
            "connection `{}` protects `{}`, and `{}` has no such column",
            self.rules.connection,
            rule.text,
            table_name(id)
        )
        .with_hint(format!(
            "correct its `deny_columns` or `mask`: {}",
            suggest(&rule.column.text, table.columns.keys())
        ))
    }

    /// Returns the rules for a table that a job names, or `None` if the catalog lacks it.
    pub(super) fn table_rules(&self, name: &TableName) -> Result<Option<TableRules>> {
        let Some((id, table)) = self.catalog.find(name) else { return Ok(None) };
        // This comes first, so that the messages below tell nothing about a table that `allow` hides.
        self.settings.check_table(&table_name(id), table.is_in_search_path)?;
        let mut is_named = self.settings.allows_by_exact_name(&table_name(id), table.is_in_search_path);
        let with_ancestors = self.catalog.with_ancestors(id);
        for rule in self.rules.rules.iter().filter(|rule| rule.has_exact_owner()) {
            if with_ancestors.iter().any(|id| is_for(rule, id)) {
                if !has_column(table, rule) {
                    return Err(self.no_such_column(rule, id, table));
                }
                is_named = true;
            }
        }
        if table.row_origin == RowOrigin::Elsewhere && !is_named {
            return Err(fault!(
                Denied,
                "`{name}` is no ordinary table, so it may show a column that connection `{}` denies or masks",
                self.rules.connection
            )
            .with_hint("leave it out, or if it is safe, add its exact name to the connection's `allow`"));
        }
        Ok(Some(self.rules_of(id, table)))
    }

    /// The fault for a table that exists and that the catalog lacks. The system's own tables are like that, and some
    /// of them hold samples of other tables' values.
    pub(super) fn unknown_table(&self, name: &TableName) -> Fault {
        let connection = &self.rules.connection;
        fault!(
            Denied,
            "connection `{connection}` denies or masks columns, so it permits no table of the system"
        )
        .with_hint(format!("leave out `{name}`"))
    }

    fn rules_of(&self, id: &TableId, table: &CatalogTable) -> TableRules {
        let mut columns = BTreeMap::new();
        for name in table.columns.keys() {
            columns.insert(name.clone(), self.treatment(id, name, &mut BTreeSet::new()));
        }
        TableRules { rules: Arc::clone(&self.rules), columns: Columns::OfTable(columns) }
    }

    /// Finds a column's treatment. `visited` has the columns that were looked at, since foreign keys can form a cycle.
    fn treatment(
        &self,
        id: &TableId,
        name: &str,
        visited: &mut BTreeSet<(TableId, String)>,
    ) -> Option<Treatment> {
        let table = self.catalog.tables.get(id)?;
        // Nobody knows which tables a view reads, so the rules of all tables hold for its columns.
        let applies = |rule: &Rule| {
            table.row_origin == RowOrigin::Elsewhere
                || self.catalog.family(id).iter().any(|member| is_for(rule, member))
        };
        if let Some(treatment) = self.rules.treatment(name, applies) {
            return Some(treatment);
        }
        let column = table.columns.get(name)?;
        if !visited.insert((id.clone(), name.into())) {
            return None;
        }
        let mut strictest = None;
        for (other_table, other_column) in &column.references {
            strictest = strictest.max(self.treatment(other_table, other_column, visited));
        }
        if let Some(expression) = &column.generation {
            for input in table.columns.keys().filter(|input| mentions(expression, input)) {
                if input != name && self.treatment(id, input, visited).is_some() {
                    strictest = Some(Treatment::Deny);
                }
            }
        }
        strictest
    }

    /// Checks a transfer's `where` against each table that it could choose, before any of them is read.
    pub(super) fn check_filter(&self, transfer: &Transfer) -> Result<()> {
        let mut chosen = Vec::new();
        match &transfer.origin {
            Origin::Table(name) => chosen.extend(self.catalog.find(&name.parse()?)),
            Origin::Tables(patterns) => {
                for pattern in patterns.iter().filter(|pattern| !pattern.starts_with('!')) {
                    let pattern = TablePattern::new(pattern)?;
                    let tables = self.catalog.tables.iter();
                    chosen.extend(
                        tables
                            .filter(|(id, table)| pattern.matches(&table_name(id), table.is_in_search_path)),
                    );
                }
            }
            Origin::Query(_) | Origin::Files(_) | Origin::Output => {}
        }
        chosen.into_iter().try_for_each(|(id, table)| self.rules_of(id, table).check_filter(transfer))
    }

    /// Returns a protected column that the target has, or would have if it were given the columns `written`.
    pub(super) fn protected_target_column<'a>(
        &self,
        target: &TableName,
        mut written: impl Iterator<Item = &'a String>,
    ) -> Result<Option<String>> {
        let (Some((id, table)), Some(rules)) = (self.catalog.find(target), self.table_rules(target)?) else {
            let applies = |rule: &Rule| rule.matches_table(target.schema.as_deref(), &target.name);
            return Ok(written.find(|name| self.rules.treatment(name, applies).is_some()).cloned());
        };
        let present = table.columns.keys().find(|name| rules.treatment(name).is_some());
        let added = written.find(|name| self.treatment(id, name, &mut BTreeSet::new()).is_some());
        Ok(present.cloned().or_else(|| added.cloned()))
    }
}

/// The fault for a table whose columns are not those that the catalog showed a moment ago. Another attempt reads the
/// catalog anew.
pub(super) fn altered_meanwhile() -> Fault {
    Fault::new(Code::Conflict, "the table was altered while the step began").with_hint("run it again")
}

fn is_for(rule: &Rule, (schema, name): &TableId) -> bool {
    rule.matches_table(Some(schema), name)
}

fn has_column(table: &CatalogTable, rule: &Rule) -> bool {
    table.columns.keys().any(|column| rule.column.matches(column))
}

/// Whether SQL text may name this column. It compares only words, so it works with every engine's quotes.
fn mentions(expression: &str, column: &str) -> bool {
    let words = |text: &str| -> Vec<String> {
        let pieces = text.split(|character: char| !character.is_alphanumeric() && character != '_');
        pieces.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
    };
    let wanted = words(column);
    wanted.is_empty() || words(expression).windows(wanted.len()).any(|window| window == wanted)
}
