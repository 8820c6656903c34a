//! The constraints and triggers of a MySQL target.

use async_trait::async_trait;
use rowferry_job::TableName;
use rowferry_types::Result;

use super::Session;
use super::session::parts;
use crate::Constraints;

impl Session {
    async fn related(&mut self, query: &str, table: &TableName) -> Result<Vec<TableName>> {
        Ok(self
            .rows(query, &parts(table))
            .await?
            .into_iter()
            .map(|(schema, name)| TableName { schema, name })
            .collect())
    }
}

#[async_trait]
impl Constraints for Session {
    async fn cascades(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        const CASCADES: &str = "SELECT DISTINCT constraint_schema, table_name FROM information_schema.referential_constraints
            WHERE unique_constraint_schema = ? AND referenced_table_name = ? AND delete_rule NOT IN ('RESTRICT', 'NO ACTION') ORDER BY 1, 2";
        self.related(CASCADES, table).await
    }

    async fn parents(&mut self, table: &TableName) -> Result<Vec<TableName>> {
        const PARENTS: &str = "SELECT DISTINCT unique_constraint_schema, referenced_table_name FROM information_schema.referential_constraints
            WHERE constraint_schema = ? AND table_name = ?";
        self.related(PARENTS, table).await
    }

    /// A foreign key is checked here after each row.
    async fn self_references(&mut self, table: &TableName) -> Result<Vec<String>> {
        const COLUMNS: &str = "SELECT DISTINCT column_name FROM information_schema.key_column_usage
            WHERE table_schema = ? AND table_name = ? AND referenced_table_schema = table_schema AND referenced_table_name = table_name";
        self.rows(COLUMNS, &parts(table)).await
    }

    /// A trigger here can only raise an error.
    async fn may_drop_rows(&mut self, _: &TableName) -> Result<bool> {
        Ok(false)
    }
}
