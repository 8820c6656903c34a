//! The constraints and triggers of a SQLite target.

use async_trait::async_trait;
use rowferry_job::TableName;
use rowferry_types::Result;

use super::{Writer, texts};
use crate::{Constraints, Database};

impl Writer {
    async fn related(&self, query: &'static str, table: &TableName) -> Result<Vec<TableName>> {
        let name = table.name.clone();
        Ok(self
            .with(move |database| texts(database, query, [name]))
            .await?
            .into_iter()
            .map(|name| TableName { schema: None, name })
            .collect())
    }
}

#[async_trait]
impl Constraints for Writer {
    async fn cascades(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        const CASCADES: &str =
            "SELECT DISTINCT t.name FROM sqlite_schema t, pragma_foreign_key_list(t.name) k
            WHERE t.type = 'table' AND t.name <> ?1 AND k.\"table\" = ?1 COLLATE NOCASE
                AND k.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT') ORDER BY 1";
        self.related(CASCADES, table).await
    }

    async fn parents(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        const PARENTS: &str = "SELECT DISTINCT t.name FROM pragma_foreign_key_list(?1) k JOIN sqlite_schema t ON t.name = k.\"table\" COLLATE NOCASE";
        self.related(PARENTS, table).await
    }

    async fn may_drop_rows(&mut self, table: &TableName) -> Result<bool> {
        const MAY: &str =
            "SELECT '' FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE";
        Ok(self.first_row(MAY, &[&table.name]).await?.is_some())
    }
}
