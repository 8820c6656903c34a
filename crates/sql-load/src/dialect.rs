//! The SQL that differs between engines. A load builds its statements from standard SQL and from the methods of
//! [`Dialect`], whose defaults suit most engines. [`crate::golden`] shows what each method renders.
//!
//! In statements that join, `t` is the table that changes and `s` is the one that it changes from.
//!
//! The rest of the crate takes for granted that an engine reads names in double quotes, has window functions, takes
//! `AS` before a table's alias, and takes unquoted names that start with `_rowferry_`.
//!
//! The ledger is the table in which a target records the last batch that each load has committed. A stage is a
//! temporary table that holds a load's input.

mod exact_form;

use arrow::datatypes::{Field, Schema};
pub use exact_form::ExactForm;
use rowferry_core::{Result, quote, quote_list};
use rowferry_data::{Folding, SqlType, Tags, TargetType};
use rowferry_job::TableName;

use crate::TargetColumn;

/// What a new temporary table is made from.
pub enum Temporary<'a> {
    /// Column definitions, with commas between them.
    Columns(&'a str),
    /// A query, which gives both the columns and the rows.
    Query(&'a str),
}

/// Quoted columns, each with its new value. No value may read a column that is assigned before it.
pub type Assignments = [(String, String)];

/// Renders one engine's SQL, and says how values get into its columns. No method talks to the database.
///
/// A table that is given as `&str` is SQL text, so it is quoted already, or a subquery.
pub trait Dialect: Send + Sync {
    // What the engine can do.

    /// Says whether two tables may have names that differ only in case.
    fn has_case_sensitive_names(&self) -> bool {
        false
    }

    /// Returns false if creating or altering a table ends the transaction.
    fn has_transactional_ddl(&self) -> bool {
        true
    }

    /// Refuses names that the engine would change or confuse in a new table.
    fn check_names(&self, table: &TableName, columns: &[&str]) -> Result<()>;

    // Types.

    /// Returns the type for the names in the ledger's primary key.
    fn name_type(&self) -> &'static str {
        "TEXT"
    }

    /// Returns the type for the ledger's short texts, such as the id of a run.
    fn short_text_type(&self) -> &'static str {
        "TEXT"
    }

    /// Returns the type for the ledger's texts of any length.
    fn text_type(&self) -> &'static str {
        "TEXT"
    }

    /// Returns the type for the ledger's 64-bit integers.
    fn big_integer_type(&self) -> &'static str {
        "BIGINT"
    }

    /// Says which Arrow type and which checks get the values of `input` into `column` unchanged.
    fn target_type(&self, column: &TargetColumn, input: &Field) -> Result<TargetType>;

    /// Says whether `input` comes from a column of this engine that has just the type of `column`.
    fn is_declared_alike(&self, column: &TargetColumn, input: &Field) -> bool;

    /// Returns the type with which to create `column`.
    fn type_of(&self, column: &TargetColumn) -> String {
        format!("{}{}", column.type_name, column.collate())
    }

    /// Returns the type for a temporary column that is to hold and compare values as `column` does.
    fn staging_type(&self, column: &TargetColumn) -> String {
        self.type_of(column)
    }

    // Expressions and conditions.

    /// Returns the marker for parameter `number`, from 1. Markers stand in the order of their numbers.
    fn parameter(&self, number: usize) -> String;

    /// Turns a value in rowferry's text format into a literal of the type of `column`.
    fn constant(&self, text: &str, column: &TargetColumn) -> Result<String>;

    /// Returns a condition that every row meets.
    fn always(&self) -> &'static str {
        "TRUE"
    }

    /// Returns a condition that no row meets.
    fn never(&self) -> &'static str {
        "FALSE"
    }

    /// Tests a flag that is stored as a number, in the words that [`Self::index_current_versions`] uses for it.
    fn is_flag_set(&self, flag: &str) -> String {
        format!("{flag} = TRUE")
    }

    /// Returns a condition that holds where `condition` is false or NULL.
    fn is_not_true(&self, condition: &str) -> String {
        format!("({condition}) IS NOT TRUE")
    }

    /// As [`Self::is_not_true`], for the condition `then` where `test` holds, and `otherwise` elsewhere.
    fn is_chosen_not_true(&self, test: &str, then: &str, otherwise: &str) -> String {
        format!("CASE WHEN {test} THEN {then} ELSE {otherwise} END IS NOT TRUE")
    }

    /// Returns a condition that holds where the pair `left` sorts after the pair `right`. Parameter markers may be
    /// among them, so an engine whose markers have no numbers must name each only once.
    fn pair_sorts_after(&self, left: [&str; 2], right: [&str; 2]) -> String {
        format!("({}) > ({})", left.join(", "), right.join(", "))
    }

    /// Returns the bitwise AND of a 64-bit integer and `bits`.
    fn bit_and(&self, value: &str, bits: i64) -> String {
        format!("({value} & {bits})")
    }

    /// Returns the one whole number that `query` selects as text, which is blank for NULL. Spaces may follow it.
    fn number_as_text(&self, query: &str) -> String {
        format!("coalesce(CAST(({query}) AS CHAR(24)), '')")
    }

    /// Returns a condition that holds if `t` and `s` differ in any of these columns, by so much as a letter's case.
    fn rows_differ(&self, columns: &[&TargetColumn]) -> String;

    /// Says how to tell apart the values that `column` treats as equal and the source does not. `folding` lists the
    /// differences, such as case, that the source's collation ignores. It returns `None` if there are no such values.
    fn exact_form(&self, _column: &TargetColumn, _folding: Folding) -> Option<ExactForm> {
        None
    }

    /// Returns an expression that sorts as the values of `input` do. `value` holds one of them in the type of
    /// `column`. The result is `None` if that type loses their order, as text does for numbers.
    fn sortable(&self, value: &str, column: &TargetColumn, input: &Field) -> Result<Option<String>> {
        Ok(keeps_order(&self.target_type(column, input)?, input).then(|| value.into()))
    }

    /// Returns what follows ORDER BY to put the greatest value first and NULL last.
    fn descending_nulls_last(&self, value: &str) -> String {
        format!("{value} IS NULL, {value} DESC")
    }

    // Queries.

    /// Limits a query to its first rows. The query starts with `SELECT `, and may also serve as a subquery.
    fn limit(&self, query: &str, rows: u64) -> String {
        format!("{query} LIMIT {rows}")
    }

    /// Selects one row of expressions that need no table.
    fn select_values(&self, values: &str) -> String {
        format!("SELECT {values}")
    }

    /// Selects rows, and locks them until the transaction ends.
    fn select_for_update(&self, columns: &str, table: &str, condition: &str) -> String {
        format!("SELECT {columns} FROM {table} WHERE {condition} FOR UPDATE")
    }

    /// Names a table such that statements do not reach the tables that inherit from it.
    fn without_inheriting_tables(&self, table: &str) -> String {
        format!("ONLY {table}")
    }

    // Changes of rows.

    /// Returns an INSERT up to its SELECT or VALUES, for a list of quoted columns.
    fn insert(&self, table: &TableName, columns: &str) -> String {
        format!("INSERT INTO {} ({columns})", table.quoted())
    }

    /// Inserts one row of the ledger, unless its primary key is taken.
    fn insert_unless_present(&self, table: &str, columns: &[&str], values: &str) -> String {
        format!("INSERT INTO {table} ({}) VALUES ({values}) ON CONFLICT DO NOTHING", columns.join(", "))
    }

    /// Returns the statement with which [`crate::Database::append`] sends rows of `schema`, which a plan shows.
    fn append(&self, table: &TableName, columns: &[TargetColumn], _schema: &Schema) -> String {
        let names = quote_list("", columns.iter().map(|column| &column.name));
        format!("{} VALUES ({})", self.insert(table, &names), vec!["?"; columns.len()].join(", "))
    }

    /// Updates the rows `t` of `table` that meet `condition`, together with a row `s` of `from` if that is given.
    fn update(&self, table: &str, set: &Assignments, from: Option<&str>, condition: &str) -> String {
        standard_update("UPDATE", table, set, from, condition)
    }

    /// Deletes the rows whose `key` is in `from`.
    fn delete(&self, table: &TableName, from: &str, key: &[String]) -> String {
        let key = quote_list("", key);
        format!("DELETE FROM {} WHERE ({key}) IN (SELECT {key} FROM {from} AS s)", table.quoted())
    }

    /// Deletes the rows `t` of `table` that meet `condition` with a row `s` of `from`. The condition implies that the
    /// two are equal in the columns of `key`.
    fn delete_joined(&self, table: &str, from: &str, key: &[String], condition: &str) -> String {
        // The test with IN is redundant, but only it lets SQLite use an index of the table.
        let key = quote_list("", key);
        format!(
            "DELETE FROM {table} AS t WHERE ({key}) IN (SELECT {key} FROM {from} AS s) \
             AND EXISTS (SELECT 1 FROM {from} AS s WHERE {condition})"
        )
    }

    /// Joins changes into one statement, at whose end foreign keys are checked, if the engine can.
    fn as_one_statement(&self, _changes: &[String]) -> Option<String> {
        None
    }

    /// For an engine that can store one value in several formats, returns a statement that gives the keys in `stage`
    /// the format that `table` already has for them. `row` is the column that numbers the staged rows, and `key` has
    /// each column of the key with the input's field.
    fn adopt_stored_formats(
        &self,
        _table: &TableName,
        _stage: &str,
        _row: &str,
        _key: &[(&TargetColumn, &Field)],
    ) -> Option<String> {
        None
    }

    // Tables and indexes.

    /// Defines a column for [`Self::create_table`]. `default` is a [`Self::constant`].
    fn column_definition(&self, column: &TargetColumn, default: Option<&str>) -> String {
        // MySQL may make a timestamp NOT NULL unless it is told otherwise.
        let null = if !column.nullable {
            " NOT NULL"
        } else if column.type_name == "timestamp" || column.type_name.starts_with("timestamp(") {
            " NULL"
        } else {
            ""
        };
        let default = default.map(|value| format!(" DEFAULT ({value})")).unwrap_or_default();
        format!("{} {}{null}{default}", quote(&column.name), self.type_of(column))
    }

    /// Returns the statements that create a table. `comment` holds only letters, digits, spaces and `_-./`.
    fn create_table(&self, table: &TableName, definitions: &str, comment: Option<&str>) -> Vec<String>;

    /// Adds a column that is NULL in the existing rows.
    fn add_column(&self, table: &TableName, column: &TargetColumn) -> String {
        format!(
            "ALTER TABLE {} ADD COLUMN {} {} NULL",
            table.quoted(),
            quote(&column.name),
            self.type_of(column)
        )
    }

    /// Returns `column` with the narrowest type that also holds the values of `wanted`, and in which its own stay the
    /// same. It returns `None` if the column is wide enough, or if there is no such type.
    fn widened(&self, _column: &TargetColumn, _wanted: &TargetColumn) -> Option<TargetColumn> {
        None
    }

    /// Returns the statements that give a column its [`Self::widened`] type. `kept` is its
    /// [`crate::Database::kept_definition`].
    fn change_type(&self, table: &TableName, column: &TargetColumn, kept: &str) -> Vec<String> {
        vec![format!(
            "ALTER TABLE {} ALTER COLUMN {} TYPE {}{kept}",
            table.quoted(),
            quote(&column.name),
            column.type_name
        )]
    }

    /// Renders the statement that drops a table.
    fn drop_table(&self, table: &TableName) -> String {
        format!("DROP TABLE {}", table.quoted())
    }

    /// Creates the index by which the current versions of a slowly changing dimension are found.
    fn index_current_versions(&self, table: &TableName, key: &[&TargetColumn], is_current: &str) -> String;

    /// Indexes `key` in the rows that meet `condition`. It returns `None` where an index always covers all rows.
    fn index_rows_where(&self, _table: &TableName, _key: &[String], _condition: &str) -> Option<String> {
        None
    }

    // Temporary tables.

    /// Creates a table that lasts for the load, and will be joined on `key`.
    fn create_temporary(&self, name: &str, content: Temporary<'_>, key: &[&TargetColumn]) -> String;

    /// Makes a filled temporary table quick to join on `key`, as by an index or by statistics.
    fn prepare_joins(&self, name: &str, key: &[&TargetColumn]) -> Option<String>;

    /// Gives a temporary table a unique index on `column`, unless it has that index already. Loads use this only if
    /// the engine [has transactional DDL](Self::has_transactional_ddl).
    fn index_temporary(&self, name: &str, column: &str) -> String {
        format!("CREATE UNIQUE INDEX IF NOT EXISTS {name}_by_row ON {name} ({column})")
    }

    /// Renders the statement that deletes all rows of a temporary table.
    fn clear_temporary(&self, name: &str) -> String {
        format!("DELETE FROM {name}")
    }

    /// Renders the statement that drops a temporary table.
    fn drop_temporary(&self, name: &str) -> String {
        format!("DROP TABLE {name}")
    }

    // Savepoints.

    /// Renders the statement that sets a savepoint, to which the transaction can later roll back.
    fn savepoint(&self, name: &str) -> String {
        format!("SAVEPOINT {name}")
    }

    /// Renders the statement that undoes everything since the savepoint, and leaves the transaction open.
    fn rollback_to_savepoint(&self, name: &str) -> String {
        format!("ROLLBACK TO SAVEPOINT {name}")
    }

    /// Returns `None` if the engine cannot release a savepoint. The engine must then allow the name to be used again.
    fn release_savepoint(&self, name: &str) -> Option<String> {
        Some(format!("RELEASE SAVEPOINT {name}"))
    }
}

/// Says whether the values of `input` still sort in their own order once they are in `target_type`.
pub fn keeps_order(target_type: &TargetType, input: &Field) -> bool {
    let is_named = |words: [&str; 2]| words.iter().any(|word| target_type.type_name.contains(word));
    if is_named(["char", "text"]) {
        return input.sql_type() == Some(SqlType::Text);
    }
    target_type.data_type.is_numeric()
        || target_type.data_type.is_temporal()
        || is_named(["numeric", "decimal"])
}

/// Says whether different values of `input` are sure to be different in `target_type` too. Text is not, if the target
/// reads it as another type, or ignores its trailing spaces.
pub(crate) fn keeps_values_apart(target_type: &TargetType, input: &Field) -> bool {
    if input.is_mixed() {
        return false;
    }
    if input.sql_type() != Some(SqlType::Text) {
        return true;
    }
    let name = target_type.type_name.to_lowercase();
    let is_fixed_width = ["char(", "character(", "bpchar"].iter().any(|start| name.starts_with(start));
    let is_text = ["char", "text"].iter().any(|word| name.contains(word));
    is_text && (!is_fixed_width || input.facts().is_fixed_width)
}

/// Renders [`Dialect::update`] in the form `UPDATE ... SET ... FROM`. `verb` is the words before the table.
pub fn standard_update(
    verb: &str,
    table: &str,
    set: &Assignments,
    from: Option<&str>,
    condition: &str,
) -> String {
    let from = from.map(|from| format!(" FROM {from} AS s")).unwrap_or_default();
    format!("{verb} {table} AS t SET {}{from} WHERE {condition}", assignments("", set))
}

/// Renders what follows SET, with `prefix` before each column.
pub fn assignments(prefix: &str, set: &Assignments) -> String {
    set.iter().map(|(column, value)| format!("{prefix}{column} = {value}")).collect::<Vec<_>>().join(", ")
}

/// Quotes the columns' names, with `prefix` before each and commas between them.
pub fn names(prefix: &str, columns: &[&TargetColumn]) -> String {
    quote_list(prefix, columns.iter().map(|column| &column.name))
}

/// Renders a string literal, for a session in which a backslash is an ordinary character.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Creates a unique index on `key` in the rows whose `flag` is set. `name` is empty, or ends with a space.
pub fn partial_unique_index(name: &str, table: &TableName, key: &[&TargetColumn], flag: &str) -> String {
    format!(
        "CREATE UNIQUE INDEX {name}ON {} ({}) WHERE {} = TRUE",
        table.quoted(),
        names("", key),
        quote(flag)
    )
}
