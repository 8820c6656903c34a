//! A table or a query, out of one read transaction.

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayBuilder, ArrayRef, BinaryBuilder, Float64Builder, Int64Builder, StringBuilder};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use async_trait::async_trait;
use futures::StreamExt;
use rowferry_job::{Connection, Origin, Transfer};
use rowferry_types::{
    BATCH_BYTES, BATCH_ROWS, Misfit, Outlet, Result, Rows, batch_of, blocking, check_distinct, convert,
    describe, fault, produce, quote, suggest,
};
use rusqlite::OpenFlags;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::types::ValueRef;
use secrecy::SecretString;

use super::survey::{self, Column};
use super::{Interrupter, failed, find, open, texts};
use crate::source::{Reading, SET_TYPES, Source, wanted};

pub(crate) struct Reader {
    connection: Arc<Connection>,
    database: rusqlite::Connection,
}

struct Plan {
    sql: String,
    key: Vec<String>,
    columns: Vec<Column>,
}

#[async_trait]
impl Source for Reader {
    /// Leaves `where` to the caller: SQLite's own would compare dates as text and decimals as floats.
    async fn read(mut self: Box<Self>, transfer: &Transfer) -> Result<Reading> {
        let (interrupter, transfer) = (Interrupter(self.database.get_interrupt_handle()), transfer.clone());
        let (plan, reader) = blocking(move || Ok((self.plan(&transfer)?, self))).await?;
        let schema =
            Arc::new(Schema::new(plan.columns.iter().map(|column| column.field.clone()).collect::<Vec<_>>()));
        check_distinct(&schema)?;
        let (key, output) = (plan.key.clone(), Arc::clone(&schema));
        let batches = produce(move |outlet| reader.scan(&plan, &output, outlet));
        let batches = batches.inspect(move |_| _ = &interrupter).boxed();
        Ok(Reading { rows: Rows { schema, key, batches }, filtered: false, expected: 0 })
    }
}

impl Reader {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        path: PathBuf,
        access_code: Option<SecretString>,
    ) -> Result<Self> {
        blocking(move || {
            Ok(Self { connection, database: open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY, access_code)? })
        })
        .await
    }

    fn plan(&mut self, transfer: &Transfer) -> Result<Plan> {
        self.database.execute_batch("BEGIN").map_err(failed)?;
        let (sql, key, not_null) = match &transfer.origin {
            Origin::Table(table) => {
                let name = self.table(table)?;
                let key = texts(
                    &self.database,
                    "SELECT name FROM pragma_table_xinfo(?1) WHERE pk ORDER BY pk",
                    [&name],
                )?;
                let not_null = texts(
                    &self.database,
                    "SELECT name FROM pragma_table_xinfo(?1) WHERE \"notnull\"",
                    [&name],
                )?;
                (format!("SELECT * FROM {}", quote(&name)), key, not_null)
            }
            Origin::Query(query) | Origin::Files(query) => {
                let only_reads = |context: AuthContext<'_>| match context.action {
                    AuthAction::Select
                    | AuthAction::Read { .. }
                    | AuthAction::Function { .. }
                    | AuthAction::Recursive => Authorization::Allow,
                    // Built-in virtual tables ask for this as they open. The file is read-only.
                    AuthAction::Update { table_name: "sqlite_master", .. } => Authorization::Allow,
                    _ => Authorization::Deny,
                };
                self.database.authorizer(Some(only_reads)).map_err(failed)?;
                (query.clone(), Vec::new(), Vec::new())
            }
        };
        let not_a_select = || fault!(BadSql, "a `query` may only read; write one SELECT");
        let mut statement = self.database.prepare(&sql).map_err(|error| match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::AuthorizationForStatementDenied) => not_a_select(),
            _ => failed(error),
        })?;
        if statement.column_count() == 0 || !statement.readonly() {
            return Err(not_a_select());
        }
        let names: Vec<&str> = statement.column_names().collect();
        let wanted = wanted(names.into_iter(), transfer, transfer.filter.as_ref())?;
        let mut columns = survey::columns(&mut statement, &wanted, |name| transfer.types.get(name).copied())?;
        for column in &mut columns {
            column.field.set_nullable(!not_null.contains(column.field.name()));
        }
        Ok(Plan { sql, key, columns })
    }

    fn table(&self, table: &str) -> Result<String> {
        const TABLES: &str = "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite%' ORDER BY 1";
        let table = table.parse()?;
        match find(&self.database, &self.connection, &table)? {
            (name, true) => Ok(name),
            (name, false) => {
                let mut others = texts(&self.database, TABLES, [])?;
                others.retain(|other| self.connection.check_table(&table.sibling(other), true).is_ok());
                Err(fault!(NotFound, "there is no table `{name}`; {}", suggest(&name, others)))
            }
        }
    }

    fn scan(
        &self,
        plan: &Plan,
        schema: &SchemaRef,
        outlet: &Outlet<arrow::array::RecordBatch>,
    ) -> Result<()> {
        let mut statement = self.database.prepare(&plan.sql).map_err(failed)?;
        let mut rows = statement.query([]).map_err(failed)?;
        let mut builders: Vec<Builder> = plan.columns.iter().map(Builder::new).collect();
        let (mut before, mut more) = (0, true);
        while more {
            let refuse = |column: &Column, misfit: Misfit| {
                misfit.at(column.field.name(), &describe(column.field.data_type()), before, SET_TYPES)
            };
            let (mut count, mut bytes) = (0, 0);
            while count < BATCH_ROWS && bytes < BATCH_BYTES {
                let Some(row) = rows.next().map_err(failed)? else {
                    more = false;
                    break;
                };
                for (column, builder) in plan.columns.iter().zip(&mut builders) {
                    let value = row.get_ref(column.index).map_err(failed)?;
                    bytes += builder
                        .push(value)
                        .ok_or_else(|| refuse(column, Misfit::new(count, stranger(value))))?;
                }
                count += 1;
            }
            let finish = |(column, builder): (&Column, &mut Builder)| {
                convert(&builder.finish(), column.field.data_type()).map_err(|misfit| refuse(column, misfit))
            };
            let columns = plan.columns.iter().zip(&mut builders).map(finish).collect::<Result<_>>()?;
            outlet.send(batch_of(schema, columns, count)?)?;
            before += count as u64;
        }
        Ok(())
    }
}

fn stranger(value: ValueRef<'_>) -> String {
    match value {
        ValueRef::Text(text) if str::from_utf8(text).is_err() => "the text is not UTF-8".into(),
        other => format!(
            "the value is stored as {}, unlike the column",
            other.data_type().to_string().to_lowercase()
        ),
    }
}

enum Builder {
    Integer(Int64Builder),
    Real(Float64Builder),
    Blob(BinaryBuilder),
    Text(StringBuilder),
    Spelled(StringBuilder),
}

impl Builder {
    fn new(column: &Column) -> Self {
        match column.field.data_type() {
            _ if column.spelled => Self::Spelled(StringBuilder::new()),
            DataType::Int64 => Self::Integer(Int64Builder::new()),
            DataType::Float64 => Self::Real(Float64Builder::new()),
            DataType::Binary => Self::Blob(BinaryBuilder::new()),
            _ => Self::Text(StringBuilder::new()),
        }
    }

    /// Returns the value's size, or `None` if the column cannot hold it.
    fn push(&mut self, value: ValueRef<'_>) -> Option<usize> {
        const EXACT_IN_A_FLOAT: u64 = 1 << f64::MANTISSA_DIGITS;
        match (self, value) {
            (Self::Integer(cells), ValueRef::Null) => cells.append_null(),
            (Self::Real(cells), ValueRef::Null) => cells.append_null(),
            (Self::Blob(cells), ValueRef::Null) => cells.append_null(),
            (Self::Text(cells) | Self::Spelled(cells), ValueRef::Null) => cells.append_null(),
            (Self::Integer(cells), ValueRef::Integer(number)) => cells.append_value(number),
            (Self::Real(cells), ValueRef::Real(number)) => cells.append_value(number),
            (Self::Real(cells), ValueRef::Integer(number)) if number.unsigned_abs() <= EXACT_IN_A_FLOAT => {
                cells.append_value(number as f64);
            }
            (Self::Blob(cells), ValueRef::Blob(bytes) | ValueRef::Text(bytes)) => cells.append_value(bytes),
            (Self::Text(cells) | Self::Spelled(cells), ValueRef::Text(text))
            | (Self::Spelled(cells), ValueRef::Blob(text)) => {
                cells.append_value(str::from_utf8(text).ok()?);
            }
            (Self::Spelled(cells), ValueRef::Integer(number)) => {
                cells.append_value(itoa::Buffer::new().format(number))
            }
            (Self::Spelled(cells), ValueRef::Real(number)) => {
                write!(cells, "{number}").ok()?;
                cells.append_value("");
            }
            _ => return None,
        }
        Some(value.as_bytes().map_or(8, <[u8]>::len))
    }

    fn finish(&mut self) -> ArrayRef {
        match self {
            Self::Integer(cells) => ArrayBuilder::finish(cells),
            Self::Real(cells) => ArrayBuilder::finish(cells),
            Self::Blob(cells) => ArrayBuilder::finish(cells),
            Self::Text(cells) | Self::Spelled(cells) => ArrayBuilder::finish(cells),
        }
    }
}
