//! What the server's settings and its catalog say about following some tables.

use std::collections::{BTreeSet, HashMap};

use mysql_async::prelude::Queryable;
use rowferry_job::TableName;
use rowferry_types::{Result, Shape, fault};

use super::values;
use crate::journal::Described;
use crate::mysql::Session;
use crate::mysql::error::failed;
use crate::mysql::session::parts;
use crate::mysql::types::Declared;

/// Each with the value that it needs. A server that lacks one of the last two does not need it.
const SETTINGS: [(&str, &str); 6] = [
    ("log_bin", "ON"),
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_metadata", "FULL"),
    ("binlog_row_value_options", ""),
    ("log_bin_compress", "OFF"),
];

impl Session {
    /// Returns whether the server ignores the case of tables' names.
    pub(super) async fn check_binlog(&mut self) -> Result<bool> {
        let show = format!(
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('lower_case_table_names', '{}')",
            SETTINGS.map(|(name, _)| name).join("', '")
        );
        let found: HashMap<String, String> =
            self.server.query(show).await.map_err(failed)?.into_iter().collect();
        let wrong: Vec<_> = SETTINGS
            .into_iter()
            .filter(|(name, wanted)| found.get(*name).is_some_and(|value| value != wanted))
            .collect();
        match wrong.first() {
            _ if !found.contains_key("binlog_row_metadata") => {
                Err(fault!(BadConfig, "a journal needs MySQL 8 or MariaDB 10.5 or later; upgrade the server"))
            }
            Some(("log_bin", _)) => Err(fault!(
                BadConfig,
                "the server keeps no binary log; start it with --log-bin --server-id=1 --binlog-format=ROW --binlog-row-metadata=FULL"
            )),
            Some(_) => {
                let settings: Vec<_> =
                    wrong.iter().map(|(name, wanted)| format!("{name} = '{wanted}'")).collect();
                Err(fault!(
                    BadConfig,
                    "the binary log does not show whole rows; run SET GLOBAL {}, and put that into the server's option file",
                    settings.join(", ")
                ))
            }
            None => Ok(found.get("lower_case_table_names").is_some_and(|value| value != "0")),
        }
    }

    pub(super) async fn describe(&mut self, tables: &[TableName]) -> Result<Vec<Described>> {
        const COLUMNS: &str = "SELECT table_name, column_name, concat(column_type, coalesce(concat(' collate ', collation_name), ''))
            FROM information_schema.columns WHERE table_schema = ?";
        const KINDS: &str = "SELECT table_name, table_type = 'BASE TABLE' AND engine = 'InnoDB' FROM information_schema.tables WHERE table_schema = ?";
        const CASCADES: &str =
            "SELECT table_name FROM information_schema.referential_constraints WHERE constraint_schema = ?
            AND NOT (delete_rule IN ('RESTRICT', 'NO ACTION') AND update_rule IN ('RESTRICT', 'NO ACTION'))";
        let mut all: HashMap<[String; 2], Described> = HashMap::new();
        for schema in tables.iter().map(|table| parts(table)[0]).collect::<BTreeSet<_>>() {
            let wanted = |name: &String| tables.iter().find(|table| parts(table) == [schema, name]);
            for (name, is_plain) in self.rows::<(String, Option<bool>)>(KINDS, &[schema]).await? {
                let Some(table) = wanted(&name) else { continue };
                if is_plain != Some(true) {
                    return Err(fault!(
                        Unsupported,
                        "`{table}` is not a plain InnoDB table, so no snapshot of it fits the log; read it with a transfer of its own"
                    ));
                }
                all.insert(
                    [schema.into(), name],
                    Described {
                        name: table.clone(),
                        shape: Shape::default(),
                        identity: None,
                        notes: Vec::new(),
                    },
                );
            }
            for (name, column, kind) in self.rows::<(String, String, String)>(COLUMNS, &[schema]).await? {
                all.entry([schema.into(), name])
                    .and_modify(|table| drop(table.shape.columns.insert(column, signature(&kind))));
            }
            for name in self.rows::<String>(CASCADES, &[schema]).await? {
                all.entry([schema.into(), name]).and_modify(|table| {
                    table.notes.push(format!("a foreign key of `{}` cascades, and the log does not show what that changes; give the target the same key", table.name));
                });
            }
        }
        let take = |table: &TableName| {
            all.remove(&parts(table).map(Into::into))
                .ok_or_else(|| fault!(NotFound, "there is no table `{table}`; check the name"))
        };
        tables.iter().map(take).collect()
    }
}

/// A longer text or another member changes no value.
fn signature(kind: &str) -> String {
    match Declared::parse(kind) {
        Some(declared) if declared.is_text() && declared.base != "json" => {
            let family =
                if declared.base == "varchar" || declared.is_long() { "text" } else { declared.base };
            format!("{family} {}", values::charset(&declared))
        }
        declared => declared.map_or_else(|| kind.into(), |declared| declared.to_string()),
    }
}
