//! The columns that a read selects, and the form in which each one travels.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use rowferry_job::Transfer;
use rowferry_types::{Engine, Result, SqlType, Tags, quote};
use tokio_postgres::Column;

use super::Relation;
use crate::postgres::decode::Decoder;
use crate::postgres::{Session, types};
use crate::source::{Request, wanted};

pub(super) struct Selection {
    pub schema: SchemaRef,
    /// The expression that selects each field of `schema`.
    expressions: Vec<String>,
}

impl Selection {
    /// Picks what `request` wants from `columns`, which are all the columns of `relation`.
    pub(super) async fn new(
        session: &Session,
        relation: &Relation,
        columns: &[Column],
        request: &Request,
    ) -> Result<Self> {
        let declared = session.type_names(columns).await?;
        let mut fields = Vec::new();
        let mut expressions = Vec::new();
        for index in wanted(columns.iter().map(Column::name), request, None)? {
            let name = columns[index].name();
            let (field, expression) = describe(&columns[index], &declared[index], &request.transfer);
            let field = field.with_domain(relation.domains.get(name).map(String::as_str));
            fields.push(field.with_nullable(!relation.not_null.iter().any(|other| other == name)));
            expressions.push(expression);
        }
        Ok(Self { schema: Arc::new(Schema::new(fields)), expressions })
    }

    /// The SELECT list.
    pub(super) fn list(&self) -> String {
        self.expressions.join(", ")
    }

    /// A decoder for the binary COPY of that list.
    pub(super) fn decoder(&self) -> Decoder {
        Decoder::new(Arc::clone(&self.schema))
    }
}

/// A column's field, and the expression that selects it in a form that the decoder reads.
fn describe(column: &Column, declared: &str, transfer: &Transfer) -> (Field, String) {
    let built_in = column.type_().schema() == "pg_catalog";
    let sql_type = types::sql_type(column.type_().name(), column.type_modifier()).filter(|_| built_in);
    // The server can spell NaN and infinity, which the column's Arrow type could not hold on the way.
    let text_is_asked =
        transfer.types.get(column.name()).is_some_and(|to| matches!(to, SqlType::Text | SqlType::Numeric));
    let data_type = sql_type.filter(|_| !text_is_asked).map_or(DataType::Utf8, SqlType::data_type);
    let name = quote(column.name());
    // A cast to text would drop the padding of a char(n), and add a mask to an address.
    let expression = match column.type_().name() {
        "inet" if built_in => format!("pg_catalog.abbrev({name})"),
        _ if data_type == DataType::Utf8 && sql_type != Some(SqlType::Text) => format!("{name}::text"),
        _ => name,
    };
    let field = Field::new(column.name(), data_type, true).with_declared(Engine::Postgres, declared);
    (field.with_meaning(sql_type.unwrap_or(SqlType::Text)), expression)
}
