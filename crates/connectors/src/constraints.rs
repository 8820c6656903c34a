//! What a target's constraints and triggers mean for a load.

use async_trait::async_trait;
use rowferry_job::TableName;
use rowferry_types::Result;

#[async_trait]
pub trait Constraints: Send {
    /// The other tables whose rows would change if this one's were deleted.
    async fn cascades(&mut self, table: &TableName) -> Result<Vec<TableName>>;

    /// The tables that this one's foreign keys refer to.
    async fn parents(&mut self, table: &TableName) -> Result<Vec<TableName>>;

    /// The columns by which the table refers to itself, where they must be cleared before its rows can be deleted.
    async fn self_references(&mut self, _table: &TableName) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Whether a trigger, rule or policy could make a statement pass over a row without an error.
    async fn may_drop_rows(&mut self, table: &TableName) -> Result<bool>;

    /// A statement that upserts the rows that its two halves enclose through `table`'s primary key, if the engine has one
    /// that is faster than UPDATE and INSERT and does just the same. `key` and `values` are all the
    /// table's columns. It selects the numbers of rows inserted and updated.
    async fn upsert_by_primary_key(
        &mut self,
        _table: &TableName,
        _key: &[String],
        _values: &[String],
    ) -> Result<Option<[String; 2]>> {
        Ok(None)
    }
}
