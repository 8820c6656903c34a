//! A transfer's `rename`, which gives columns other names before they leave the source's host.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::TableName;

/// Each key is a column of the source, as `column` or `table.column`, and its value is the column's new name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renames(pub BTreeMap<String, String>);

impl Renames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the ways in which a key can name a column of a table, the most exact first.
    pub fn keys_for(table: Option<&str>, column: &str) -> Vec<String> {
        let mut keys = Vec::new();
        if let Some(table) = table.and_then(|table| table.parse::<TableName>().ok()) {
            keys.push(format!("{table}.{column}"));
            keys.push(format!("{}.{column}", table.name));
        }
        keys.push(column.into());
        keys
    }

    /// Returns the name that a column of a table gets, if an entry names it.
    pub fn new_name(&self, table: Option<&str>, column: &str) -> Option<&str> {
        Self::keys_for(table, column).iter().find_map(|key| self.0.get(key)).map(String::as_str)
    }

    /// Returns whether some column gets this name.
    pub fn gives(&self, name: &str) -> bool {
        self.0.values().any(|new_name| new_name == name)
    }
}

impl Display for Renames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(column, name)| format!("{column}: {name}")).collect();
        f.write_str(&pairs.join(", "))
    }
}
