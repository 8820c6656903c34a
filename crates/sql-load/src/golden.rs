//! The golden test of a [`Dialect`]: each kind of statement is rendered for one sample table, and compared with a
//! checked-in file. Any change to an engine's SQL therefore shows in a review, without a server.

use std::path::Path;

use arrow::datatypes::{DataType, Field, Schema};
use rowferry_core::{Fault, Result, fault, quote};
use rowferry_data::{Folding, SqlType};
use rowferry_job::TableName;

use crate::ledger::record::LEDGER_TABLE;
use crate::ledger::table::ledger_columns;
use crate::table::sql::staging_definitions;
use crate::{Dialect, TargetColumn, Temporary};

/// If this environment variable is set, [`check`] rewrites the file instead of comparing with it.
const UPDATE: &str = "ROWFERRY_UPDATE_GOLDEN";
const STAGE: &str = "_rowferry_stage";
const ROW: &str = "_rowferry_row";

/// The engine's types for the columns of the sample table, as its catalog prints them.
pub struct SampleTypes {
    pub integer: &'static str,
    pub text: &'static str,
    /// A collation for that text which ignores case.
    pub collation: &'static str,
    pub timestamp: &'static str,
    pub boolean: &'static str,
}

/// Compares the dialect's SQL with the file at `path`. The fault shows the first line that differs.
pub fn check(dialect: &dyn Dialect, types: &SampleTypes, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let rendered = render(dialect, types)?;
    if std::env::var_os(UPDATE).is_some() {
        return std::fs::write(path, rendered)
            .map_err(|error| Fault::io(format_args!("write {}", path.display()), &error));
    }
    let hint =
        format!("if the SQL is meant to change, run this test with {UPDATE}=1, and review the file's diff");
    let expected = std::fs::read_to_string(path)
        .map_err(|error| Fault::io(format_args!("read {}", path.display()), &error).with_hint(&hint))?;
    let expected: Vec<&str> = expected.lines().collect();
    let rendered: Vec<&str> = rendered.lines().collect();
    for index in 0..expected.len().max(rendered.len()) {
        if expected.get(index) != rendered.get(index) {
            return Err(fault!(Internal, "the SQL differs from line {} of {}", index + 1, path.display())
                .with_hint(hint)
                .with_detail(format!("expected: {}", expected.get(index).unwrap_or(&"")))
                .with_detail(format!("rendered: {}", rendered.get(index).unwrap_or(&""))));
        }
    }
    Ok(())
}

/// The sample table, whose key is `id`, `name` and `changed_at`.
struct Sample {
    table: TableName,
    columns: Vec<TargetColumn>,
    input: Schema,
}

impl Sample {
    fn new(types: &SampleTypes) -> Self {
        let fields = vec![
            Field::new("id", DataType::Int64, false),
            Field::new("name", DataType::Utf8, false),
            Field::new("changed_at", SqlType::Timestamp.data_type(), true),
            Field::new("is_current", DataType::Boolean, true),
        ];
        let mut columns = Vec::new();
        for (field, type_name) in
            fields.iter().zip([types.integer, types.text, types.timestamp, types.boolean])
        {
            columns.push(TargetColumn::new(field, type_name.into()));
        }
        columns[1].collation = Some(types.collation.into());
        let table = TableName { schema: Some("shop".into()), name: "orders".into() };
        Self { table, columns, input: Schema::new(fields) }
    }

    fn key(&self) -> Vec<&TargetColumn> {
        self.columns[..3].iter().collect()
    }

    fn key_names(&self) -> Vec<String> {
        self.key().iter().map(|column| column.name.clone()).collect()
    }
}

/// The text of the file, in which a comment names the method that has rendered the lines below it.
#[derive(Default)]
struct Listing(String);

impl Listing {
    fn add(&mut self, method: &str, sql: impl AsRef<str>) {
        self.0 += &format!("-- {method}\n{}\n", sql.as_ref());
    }

    fn add_optional(&mut self, method: &str, sql: Option<String>) {
        self.add(method, sql.as_deref().unwrap_or("-- (none)"));
    }
}

/// Returns the whole text of the golden file.
fn render(dialect: &dyn Dialect, types: &SampleTypes) -> Result<String> {
    let sample = Sample::new(types);
    let mut listing = Listing::default();
    render_definitions(dialect, &sample, &mut listing)?;
    render_expressions(dialect, &sample, &mut listing)?;
    render_queries(dialect, &sample, &mut listing);
    render_changes(dialect, &sample, &mut listing);
    render_temporaries(dialect, &sample, &mut listing);
    listing.add("savepoint", dialect.savepoint("part_0"));
    listing.add("rollback_to_savepoint", dialect.rollback_to_savepoint("part_0"));
    listing.add_optional("release_savepoint", dialect.release_savepoint("part_0"));
    Ok(listing.0)
}

/// Adds the DDL for tables, columns and indexes. The ledger is the table that records committed batches.
fn render_definitions(dialect: &dyn Dialect, sample: &Sample, listing: &mut Listing) -> Result<()> {
    let Sample { table, columns, .. } = sample;
    let mut definitions = Vec::new();
    for (column, default) in columns.iter().zip(["7", "it's", "2026-01-02 03:04:05", "1"]) {
        definitions.push(dialect.column_definition(column, Some(&dialect.constant(default, column)?)));
    }
    let create = dialect.create_table(table, &definitions.join(", "), Some("a comment"));
    listing.add("create_table, column_definition, type_of, constant", create.join(";\n"));
    let ledger = TableName { schema: table.schema.clone(), name: LEDGER_TABLE.into() };
    listing
        .add("the ledger's types", dialect.create_table(&ledger, &ledger_columns(dialect), None).join(";\n"));
    listing.add("add_column", dialect.add_column(table, &columns[2]));
    listing.add("change_type", dialect.change_type(table, &columns[0], " /* kept */").join(";\n"));
    listing.add("drop_table", dialect.drop_table(table));
    listing.add("index_current_versions", dialect.index_current_versions(table, &sample.key(), "is_current"));
    listing.add_optional("index_rows_where", dialect.index_rows_where(table, &sample.key_names(), "a = 0"));
    Ok(())
}

fn render_expressions(dialect: &dyn Dialect, sample: &Sample, listing: &mut Listing) -> Result<()> {
    let Sample { columns, input, .. } = sample;
    listing.add("always", dialect.always());
    listing.add("never", dialect.never());
    listing.add("is_flag_set", dialect.is_flag_set("a"));
    listing.add("is_not_true", dialect.is_not_true("a = 1"));
    listing.add("is_chosen_not_true", dialect.is_chosen_not_true("a = 1", "b = 2", "c = 3"));
    let after = dialect.pair_sorts_after(["a", "b"], [&dialect.parameter(1), &dialect.parameter(2)]);
    listing.add("pair_sorts_after, parameter", after);
    listing.add("bit_and", dialect.bit_and("a", 4));
    listing.add("rows_differ", dialect.rows_differ(&columns.iter().collect::<Vec<_>>()));
    let exact_form = dialect.exact_form(&columns[1], Folding::default());
    listing.add_optional("exact_form", exact_form.map(|form| form.wrap("a")));
    listing.add_optional("sortable", dialect.sortable("a", &columns[1], input.field(1))?);
    listing.add("descending_nulls_last", dialect.descending_nulls_last("a"));
    Ok(())
}

fn render_queries(dialect: &dyn Dialect, sample: &Sample, listing: &mut Listing) {
    let table = sample.table.quoted();
    listing.add("limit", dialect.limit(&format!("SELECT 1 FROM {table}"), 5));
    let count = dialect.number_as_text(&format!("SELECT count(*) FROM {table}"));
    listing.add("select_values, number_as_text", dialect.select_values(&count));
    listing.add("select_for_update", dialect.select_for_update("a, b", &table, "a = 1"));
    listing.add("without_inheriting_tables", dialect.without_inheriting_tables(&table));
}

/// Adds the statements that insert, update and delete rows.
fn render_changes(dialect: &dyn Dialect, sample: &Sample, listing: &mut Listing) {
    let Sample { table, columns, input } = sample;
    let quoted = table.quoted();
    listing.add("insert", dialect.insert(table, "a, b"));
    listing.add("insert_unless_present", dialect.insert_unless_present(&quoted, &["a", "b"], "1, 2"));
    listing.add("append", dialect.append(table, columns, input));
    let set = [(quote("is_current"), "NULL".to_owned())];
    listing.add("update", dialect.update(&quoted, &set, None, "t.a = 1"));
    listing.add("update from a table", dialect.update(&quoted, &set, Some(STAGE), "t.a = s.a"));
    listing.add("delete", dialect.delete(table, STAGE, &sample.key_names()));
    listing.add("delete_joined", dialect.delete_joined(&quoted, STAGE, &sample.key_names(), "t.a = s.a"));
    let changes = ["DELETE FROM a".into(), "DELETE FROM b".into()];
    listing.add_optional("as_one_statement", dialect.as_one_statement(&changes));
    let key: Vec<_> = sample.key().into_iter().zip(input.fields().iter().map(AsRef::as_ref)).collect();
    listing.add_optional("adopt_stored_formats", dialect.adopt_stored_formats(table, STAGE, ROW, &key));
}

fn render_temporaries(dialect: &dyn Dialect, sample: &Sample, listing: &mut Listing) {
    let key = sample.key();
    let definitions = staging_definitions(dialect, &sample.columns);
    let create = dialect.create_temporary(STAGE, Temporary::Columns(&definitions), &key);
    listing.add("create_temporary, staging_type", create);
    let create = dialect.create_temporary(STAGE, Temporary::Query("SELECT a FROM b"), &[]);
    listing.add("create_temporary from a query", create);
    listing.add_optional("prepare_joins", dialect.prepare_joins(STAGE, &key));
    listing.add("index_temporary", dialect.index_temporary(STAGE, ROW));
    listing.add("clear_temporary", dialect.clear_temporary(STAGE));
    listing.add("drop_temporary", dialect.drop_temporary(STAGE));
}
