//! Works out the columns of O, a script's output record, from the input's columns and the step's `output` key.
//!
//! A script sees a row through *buffers*, which are Lua tables: I is the input record, B the row before an update, and
//! F the row that a lookup found. A *journal* follows a database's log, and its rows have extra columns that describe
//! each change. A *notation* is a file's own way of writing numbers or dates.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use indexmap::IndexMap;
use rowferry_core::{Result, fault, find_column};
use rowferry_data::{ColumnFacts, SqlType, Tags, changes, check_distinct};
use rowferry_job::Program;

use crate::lookup::Lookup;
use crate::rewrite::{RowField, Rule};
use crate::writer::ColumnWriter;

/// The columns that a script reads and writes.
pub(crate) struct ScriptColumns {
    pub input: SchemaRef,
    pub outputs: IndexMap<String, OutputColumn>,
    /// This is the schema of the output: the columns of O, and then any that describe a change.
    pub schema: SchemaRef,
    /// The rows are a journal's changes, whose describing columns are not fields of I or O.
    pub of_changes: bool,
}

/// One column of O.
pub(crate) struct OutputColumn {
    /// The column starts out with the values of the input column with this index.
    pub source: Option<usize>,
    /// That input column has another type or notation, so its values must be converted.
    pub converts: bool,
    pub writer: ColumnWriter,
}

impl ScriptColumns {
    /// Applies `drop`, `add` and `only` of the `output` key to the input's columns, and refuses a name that is unknown
    /// or taken.
    pub(crate) fn new(
        Program { text, output }: &Program,
        input: &SchemaRef,
        of_changes: bool,
    ) -> Result<Self> {
        let is_record_field =
            |field: &&Arc<Field>| !(of_changes && changes::COLUMNS.contains(&field.name().as_str()));
        let record_fields = input.fields().iter().filter(is_record_field);
        for name in &output.drop {
            find_column(name, record_fields.clone().map(|field| field.name().as_str()))
                .map_err(|fault| fault.within("`output`"))?;
        }
        let declared = |name: &str, to: &SqlType| Field::new(name, to.data_type(), true).with_meaning(*to);
        let kept =
            record_fields.filter(|field| output.only.is_empty() && !output.drop.contains(field.name()));
        let mut fields: Vec<(Field, Option<usize>)> =
            kept.map(|field| (writable_field(text, field), input.index_of(field.name()).ok())).collect();
        for (name, to) in &output.add {
            if fields.iter().any(|(field, _)| field.name() == name) {
                return Err(fault!(SchemaMismatch, "`output` adds `{name}`, which the record has")
                    .with_hint("drop it too, to give it another type"));
            }
            fields.push((declared(name, to), None));
        }
        fields.extend(output.only.iter().map(|(name, to)| (declared(name, to), input.index_of(name).ok())));

        if of_changes {
            let written = crate::written::columns(text);
            for (field, source) in &mut fields {
                let is_written =
                    written.as_ref().is_none_or(|written| written.contains(&field.name().as_str()));
                let is_retyped =
                    source.is_some_and(|source| input.field(source).data_type() != field.data_type());
                if source.is_some() && (is_written || is_retyped) {
                    *field = field.clone().with_facts(ColumnFacts { key_may_repeat: true, ..field.facts() });
                }
            }
        }

        let changes =
            input.fields().iter().filter(|field| !is_record_field(field)).map(|field| field.as_ref().clone());
        let schema = Arc::new(Schema::new(
            fields.iter().map(|(field, _)| field.clone()).chain(changes).collect::<Vec<_>>(),
        ));
        check_distinct(&schema)?;
        let column = |(field, source): (Field, Option<usize>)| {
            let differs =
                |from: &Field| from.data_type() != field.data_type() || from.notation() != field.notation();
            let converts = source.is_some_and(|source| differs(input.field(source)));
            (field.name().clone(), OutputColumn { source, converts, writer: ColumnWriter::new(field) })
        };
        Ok(Self {
            input: Arc::clone(input),
            outputs: fields.into_iter().map(column).collect(),
            schema,
            of_changes,
        })
    }

    /// Lists the fields of the buffers I, B, O and F, each with the rule by which its values are compared. A field of
    /// O is listed twice, since it may hold a value of the input's column or of its own type.
    pub(crate) fn row_fields<'a>(&'a self, lookups: &'a IndexMap<String, Lookup>) -> Vec<RowField<'a>> {
        let mut schemas =
            vec![("I", &self.input), ("B", &self.input), ("O", &self.input), ("O", &self.schema)];
        schemas.extend(lookups.values().map(|lookup| ("F", lookup.schema())));
        let mut fields = Vec::new();
        for (buffer, schema) in schemas {
            for field in schema.fields() {
                fields.push(RowField { buffer, name: field.name(), rule: comparison_rule(field) });
            }
        }
        fields
    }

    /// Returns the names of the fields of I, the input record.
    pub(crate) fn readable(&self) -> impl Iterator<Item = &str> {
        let names = self.input.fields().iter().map(|field| field.name().as_str());
        names.filter(|name| !(self.of_changes && changes::COLUMNS.contains(name)))
    }
}

/// Returns the rule by which a script's `==` compares the values of this column.
fn comparison_rule(field: &Field) -> Rule {
    match field.sql_type() {
        Some(SqlType::Boolean) => Rule::Boolean,
        Some(SqlType::Uuid) => Rule::Uuid,
        _ if field.facts().padded_to.is_some() => Rule::Padded,
        _ => Rule::Ordinary,
    }
}

/// Returns the output field for an input field. If the script may write it, the field loses every guarantee beyond its
/// type, such as NOT NULL. The search of the script's text is rough, and may count a field as written that is only
/// read.
fn writable_field(text: &str, field: &Field) -> Field {
    let is_named =
        |start: &str| text.split(start).skip(1).any(|rest| rest.starts_with(field.name().as_str()));
    if !is_named("O.") && !text.contains("O[") {
        return field.clone();
    }
    let notation = field.notation().filter(|_| field.meaning().is_none());
    let writable = field
        .clone()
        .with_nullable(true)
        .with_agent_names(false)
        .with_origin(None)
        .with_notation(notation.as_ref());
    if field.facts().type_vouches_for_values { writable.without_declared_type() } else { writable }
}
