//! What a database offers to a load. The load's logic is written once, over this.

use arrow::datatypes::Field;
use async_trait::async_trait;
use rowferry_job::TableName;
use rowferry_types::{Result, Rows, Slot};

/// A column of an existing table.
#[derive(Clone, Debug)]
pub struct TargetColumn {
    pub name: String,
    pub nullable: bool,
    /// The database fills it in when a statement leaves it out.
    pub has_default: bool,
    /// The database computes it, and takes no value for it.
    pub computed: bool,
    pub in_primary_key: bool,
    /// The type as the database prints it.
    pub type_name: String,
    /// The engine's name for the type underneath, and its size or precision in the engine's encoding.
    pub(crate) base_type: String,
    pub(crate) modifier: i32,
    /// As SQL writes it, where it decides which values are equal.
    pub(crate) collation: Option<String>,
}

impl TargetColumn {
    pub(crate) fn collate(&self) -> String {
        self.collation.as_ref().map(|collation| format!(" COLLATE {collation}")).unwrap_or_default()
    }
}

/// Where SQL differs between engines.
pub trait Dialect: Send + Sync {
    /// The marker for parameter `number`, from 1.
    fn parameter(&self, number: usize) -> String;
    /// What makes a SELECT lock its rows until the transaction ends.
    fn row_lock(&self) -> &'static str;
    /// Refuses names that the engine would change or confuse in a new table.
    fn check_names(&self, table: &TableName, columns: &[&str]) -> Result<()>;
    /// How values of `input` get into `column` unchanged.
    fn slot(&self, column: &TargetColumn, input: &Field) -> Result<Slot>;
    /// The type for a column that is to hold and compare values as `column` does.
    fn same_type(&self, column: &TargetColumn) -> String;
    /// A value of rowferry's own making, never a user's, in the type of `column`.
    fn constant(&self, text: &str, column: &TargetColumn) -> String;
    /// True if `t` and `s` differ in any of these columns, by so much as a letter's case.
    fn differ(&self, columns: &[String]) -> String;
    /// An INSERT up to its SELECT, for a list of quoted columns.
    fn insert(&self, table: &TableName, columns: &str) -> String;
    /// An UPDATE up to its table's alias.
    fn update(&self, table: &TableName) -> String;
    /// What readies a temporary table for joins on a list of quoted columns.
    fn prepare_joins(&self, table: &TableName, columns: &str) -> String;
    /// A name for the one index that rowferry adds to a table; empty if the engine picks one.
    fn index_name(&self, table: &TableName) -> String;
}

/// One session with a writable database. Dropping it rolls back.
#[async_trait]
pub trait Database: Send {
    fn dialect(&self) -> &'static dyn Dialect;

    /// The full name under which the table exists or would be made, if the connection permits it.
    async fn locate(&mut self, table: &TableName) -> Result<TableName>;

    async fn begin(&mut self) -> Result<()>;

    /// Fails with `commit_unknown` unless the database said that it did not commit.
    async fn commit(&mut self) -> Result<()>;

    /// Keeps other loads that ask for the same name waiting until this transaction ends.
    async fn lock_name(&mut self, table: &TableName) -> Result<()>;

    /// `None` if the table does not exist.
    async fn columns(&mut self, table: &TableName) -> Result<Option<Vec<TargetColumn>>>;

    /// The other tables whose rows would change if this one's were deleted.
    async fn cascades(&mut self, table: &TableName) -> Result<Vec<String>>;

    /// The SQL type for a new column that holds `field`.
    async fn type_for(&mut self, field: &Field) -> Result<String>;

    /// Makes a table that goes with the transaction, from a list of columns or `AS` and a query.
    /// Statements may use its name alone; the other methods need the one that this returns.
    async fn create_temporary(&mut self, name: &str, definition: &str) -> Result<TableName>;

    /// Upserts the rows of a temporary table through `table`'s primary key, if the engine has a way that
    /// is faster than UPDATE and INSERT and does just the same. `key` and `values` are all its columns.
    /// Returns the numbers of rows inserted and updated.
    async fn upsert_by_primary_key(
        &mut self,
        _table: &TableName,
        _from: &str,
        _key: &[String],
        _values: &[String],
    ) -> Result<Option<(u64, u64)>> {
        Ok(None)
    }

    /// Returns the number of rows changed.
    async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64>;

    /// The first row of a query whose columns are all text.
    async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>>;

    /// Adds rows that already fit the slots of `columns`. Returns the database's own count of them.
    async fn append(&mut self, table: &TableName, columns: Vec<TargetColumn>, rows: Rows) -> Result<u64>;
}

pub(crate) fn nested_is_unsupported(field: &Field, target: &str) -> rowferry_types::Fault {
    rowferry_types::fault!(
        Unsupported,
        "column `{}` holds nested values, which cannot be loaded into {target}; flatten it in a map, or leave it out",
        field.name()
    )
}
