//! What a load needs from a session with a database: transactions, the catalog, statements and bulk inserts. Each SQL
//! connector implements [`Database`], and the logic of loads is written once over it.
//!
//! An *incarnation* identifies the table behind a name: a table that is dropped and created again is another one.

pub(crate) mod incarnation;

use arrow::datatypes::Field;
use async_trait::async_trait;
use rowferry_core::{Result, quote};
use rowferry_data::Rows;
use rowferry_job::TableName;

use crate::{Constraints, Dialect, Incarnation, TargetColumn};

/// When a transaction checks the constraints that can wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConstraintTiming {
    AtCommit,
    /// Each statement is checked, so that the row at fault can be found.
    AtOnce,
}

/// One session with a writable database. Dropping it rolls back.
#[async_trait]
pub trait Database: Constraints {
    /// Returns the renderer of this engine's SQL statements.
    fn dialect(&self) -> &'static dyn Dialect;

    /// Returns the full name under which the table exists or would be created. It fails unless the connection permits
    /// that table.
    async fn locate(&mut self, table: &TableName) -> Result<TableName>;

    /// Starts a transaction. `timing` says when its constraints are checked.
    async fn begin(&mut self, timing: ConstraintTiming) -> Result<()>;

    /// Commits. A failure must have the code `commit_unknown`, unless the database has said that it did not commit.
    async fn commit(&mut self) -> Result<()>;

    /// Makes other loads that lock the same name wait until this session's next commit. The table need not exist.
    async fn lock_name(&mut self, table: &TableName) -> Result<()>;

    /// Returns the table's columns, or `None` if it does not exist.
    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>>;

    /// Returns the comment that [`Dialect::create_table`] has left on a table.
    async fn table_comment(&mut self, table: &TableName) -> Result<Option<String>>;

    /// Returns the catalog's facts that tell this table from an earlier one of the same name, for noticing that it was
    /// replaced or truncated. It returns `None` for a view, or anything else that holds no rows itself.
    async fn incarnation(&mut self, _table: &TableName) -> Result<Option<Incarnation>> {
        Ok(None)
    }

    /// Says whether the table is known to have a row that was written in or before an [`Incarnation::transaction`].
    async fn has_rows_from(&mut self, _table: &TableName, _transaction: &str) -> Result<bool> {
        Ok(false)
    }

    /// Names the partition that has the table's newest rows, for [`Self::is_truncated`]. It is `None` unless the table
    /// is partitioned by ranges of a whole number or a time.
    async fn newest_partition(&mut self, _table: &TableName) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether the partition has been truncated since it was named, and is still empty.
    async fn is_truncated(&mut self, _partition: &str) -> Result<bool> {
        Ok(false)
    }

    /// Says whether a row-level security policy applies to this user although the connection does not set
    /// `row_security`.
    async fn has_unexpected_row_policy(&mut self, _table: &TableName) -> Result<bool> {
        Ok(false)
    }

    /// Lists the tables of this name in all schemas, except those that this user is known to be unable to read.
    async fn tables_named(&mut self, _name: &str) -> Result<Vec<TableName>> {
        Ok(Vec::new())
    }

    /// Moves the sequences that number these columns past the table's values. Returns notes for the receipt.
    async fn advance_sequences(&mut self, _table: &TableName, _columns: &[&str]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns the statement that lets a column without a default hold NULL. This is not a method of [`Dialect`], since
    /// an engine may have to read the catalog to write it.
    async fn allow_null_statement(&mut self, table: &TableName, column: &TargetColumn) -> Result<String> {
        Ok(format!("ALTER TABLE {} ALTER COLUMN {} DROP NOT NULL", table.quoted(), quote(&column.name)))
    }

    /// Returns the statement that gives `column` the type of `new`, if the engine has one. It is only shown as advice.
    async fn change_type_statement(
        &mut self,
        _table: &TableName,
        _column: &TargetColumn,
        _new: &TargetColumn,
    ) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns the SQL that [`Dialect::change_type`] must repeat, so that `column` keeps all but its type when it gets
    /// that of `wider`. It returns `None` if the column cannot be changed in that way.
    async fn kept_definition(
        &mut self,
        _table: &TableName,
        _column: &TargetColumn,
        _wider: &TargetColumn,
    ) -> Result<Option<String>> {
        Ok(None)
    }

    /// Lets the session read the catalog again after a statement has failed. Its transaction may be undone.
    async fn recover(&mut self) -> Result<()> {
        Ok(())
    }

    /// Describes a new column that can hold `field`. `key_parts` is the number of columns in the key that it is part
    /// of, or else 0, since an engine may limit the size of a key.
    async fn column_for(&mut self, field: &Field, key_parts: usize) -> Result<TargetColumn>;

    /// Runs a statement, and returns the number of rows that it has matched.
    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64>;

    /// Returns the first row of a query, as texts. Its columns must be text or whole numbers, and not NULL.
    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>>;

    /// Inserts rows in bulk, and returns the database's own count of them. The rows have already been converted to the
    /// [`Dialect::target_type`] of each of `columns`.
    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64>;
}
