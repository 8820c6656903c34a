//! What a database's catalog says about its tables and their columns.
//!
//! A connection's `deny_columns` and `mask` name columns, but the same values can often be read under other names:
//! through a partition, a generated column or a foreign key. A connector lists those relations here, and
//! [`crate::privacy`] draws the conclusions.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_job::TableName;

/// A table's schema and name, as the database spells them. An engine without schemas gives `main`.
pub type TableId = (String, String);

/// All of a database's tables and views, whether or not the connection permits them. The system's own are left out.
///
/// The catalog may change while a connector reads it, so whatever is added to an unknown table is ignored.
#[derive(Default)]
pub struct Catalog {
    pub(crate) tables: BTreeMap<TableId, CatalogTable>,
}

/// Where a table's rows come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowOrigin {
    /// It is an ordinary table, which stores its own rows.
    Own,
    /// It may show the values of other tables, as a view or a foreign table does.
    Elsewhere,
}

pub(crate) struct CatalogTable {
    /// A name without a schema leads to this table.
    pub is_in_search_path: bool,
    pub row_origin: RowOrigin,
    pub columns: BTreeMap<String, CatalogColumn>,
    parents: Vec<TableId>,
    children: Vec<TableId>,
}

pub(crate) struct CatalogColumn {
    /// For a generated column, this is SQL text that has the names of all the columns from which it is computed.
    pub generation: Option<String>,
    /// The columns whose values a foreign key makes this one repeat.
    pub references: Vec<(TableId, String)>,
}

impl Catalog {
    pub fn add_table(&mut self, id: TableId, is_in_search_path: bool, row_origin: RowOrigin) {
        let table = CatalogTable {
            is_in_search_path,
            row_origin,
            columns: BTreeMap::new(),
            parents: Vec::new(),
            children: Vec::new(),
        };
        self.tables.insert(id, table);
    }

    /// Adds a column. `generation` is the expression of a generated one.
    pub fn add_column(&mut self, table: &TableId, name: String, generation: Option<String>) {
        if let Some(table) = self.tables.get_mut(table) {
            table.columns.insert(name, CatalogColumn { generation, references: Vec::new() });
        }
    }

    /// Records that a foreign key makes `column` refer to `target`, which is a table and one of its columns.
    pub fn add_reference(&mut self, table: &TableId, column: &str, target: (TableId, String)) {
        if let Some(column) = self.tables.get_mut(table).and_then(|table| table.columns.get_mut(column)) {
            column.references.push(target);
        }
    }

    /// Records that `child` is a partition of `parent`, or inherits from it.
    pub fn add_inheritance(&mut self, child: TableId, parent: TableId) {
        if let Some(table) = self.tables.get_mut(&child) {
            table.parents.push(parent.clone());
        }
        if let Some(table) = self.tables.get_mut(&parent) {
            table.children.push(child);
        }
    }

    /// Finds the table that a job's name leads to. Some engines ignore case, so a name in another case matches too,
    /// unless several tables have such a name.
    pub(crate) fn find(&self, wanted: &TableName) -> Option<(&TableId, &CatalogTable)> {
        let matching = |is_same: fn(&str, &str) -> bool| {
            let mut found = Vec::new();
            for (id, table) in &self.tables {
                let is_in_schema = match &wanted.schema {
                    Some(schema) => is_same(schema, &id.0),
                    None => table.is_in_search_path,
                };
                if is_in_schema && is_same(&wanted.name, &id.1) {
                    found.push((id, table));
                }
            }
            found
        };
        let mut found = matching(|a, b| a == b);
        if found.is_empty() {
            found = matching(|a, b| a.to_lowercase() == b.to_lowercase());
        }
        if found.len() == 1 { found.pop() } else { None }
    }

    /// Returns the table and all its ancestors, each of which shows its rows too.
    pub(crate) fn with_ancestors<'a>(&'a self, id: &'a TableId) -> BTreeSet<&'a TableId> {
        self.reachable(vec![id], |table| &table.parents)
    }

    /// Returns all tables that share rows with this one: itself, its descendants, and the ancestors of any of those.
    pub(crate) fn family<'a>(&'a self, id: &'a TableId) -> BTreeSet<&'a TableId> {
        let with_descendants = self.reachable(vec![id], |table| &table.children);
        self.reachable(with_descendants.into_iter().collect(), |table| &table.parents)
    }

    fn reachable<'a>(
        &'a self,
        mut waiting: Vec<&'a TableId>,
        neighbours: fn(&CatalogTable) -> &Vec<TableId>,
    ) -> BTreeSet<&'a TableId> {
        let mut reached = BTreeSet::new();
        while let Some(id) = waiting.pop() {
            if reached.insert(id)
                && let Some(table) = self.tables.get(id)
            {
                waiting.extend(neighbours(table));
            }
        }
        reached
    }
}

pub(crate) fn table_name((schema, name): &TableId) -> TableName {
    TableName { schema: Some(schema.clone()), name: name.clone() }
}
