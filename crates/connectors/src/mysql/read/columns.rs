//! The columns that a read selects, and the form in which each one travels.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use mysql_async::Column;
use rowferry_job::Transfer;
use rowferry_types::{Engine, Result, Rows, SqlType, Tags, show};

use super::Relation;
use crate::mysql::{backquote, decode};
use crate::source::{Request, wanted};

pub(super) struct Selection {
    pub fields: Vec<Field>,
    /// The expression that selects each of `fields`.
    expressions: Vec<String>,
}

impl Selection {
    /// Picks what `request` wants from `columns`, which are all the columns of `relation`.
    pub(super) fn new(relation: &Relation, columns: &[Column], request: &Request) -> Result<Self> {
        let names: Vec<String> = columns.iter().map(|column| column.name_str().into_owned()).collect();
        let mut fields = Vec::new();
        let mut expressions = Vec::new();
        for index in wanted(names.iter().map(String::as_str), request, request.transfer.filter.as_ref())? {
            let name = &names[index];
            let sql_type = decode::sql_type(&columns[index]);
            let (declared, nullable) =
                relation.declared.get(name).map_or(("", true), |(text, nullable)| (text, *nullable));
            let field = Field::new(name, sql_type.data_type(), nullable);
            fields.push(field.with_meaning(sql_type).with_declared(Engine::Mysql, declared));
            expressions.push(backquote(name));
        }
        Ok(Self { fields, expressions })
    }

    /// The SELECT list.
    pub(super) fn list(&self) -> String {
        self.expressions.join(", ")
    }
}

/// Dates and times that the job asks for as text, so that zero dates can come too.
pub(super) fn spelled(rows: Rows, transfer: &Transfer) -> Rows {
    let is_asked = |field: &FieldRef| {
        field.data_type().is_temporal() && transfer.types.get(field.name()) == Some(&SqlType::Text)
    };
    if !rows.schema.fields().iter().any(is_asked) {
        return rows;
    }
    let retype = |field: &FieldRef| {
        if is_asked(field) {
            Arc::new(Field::new(field.name(), DataType::Utf8, field.is_nullable()))
        } else {
            Arc::clone(field)
        }
    };
    let schema = Arc::new(Schema::new(rows.schema.fields().iter().map(retype).collect::<Vec<_>>()));
    rows.map_batches(Arc::clone(&schema), move |batch, _| {
        let spell = |(column, field): (&ArrayRef, &FieldRef)| match column.data_type() == field.data_type() {
            true => Arc::clone(column),
            false => Arc::new((0..column.len()).map(|row| show(column, row)).collect::<StringArray>()),
        };
        Ok(batch.columns().iter().zip(schema.fields()).map(spell).collect())
    })
}
