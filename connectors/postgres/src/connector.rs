//! The entry point of the PostgreSQL connector. It recognises `postgres://` URLs, says what PostgreSQL can do, and
//! opens a source, a change log or a sink for a step.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use rowferry_connector::catalog::Catalog;
use rowferry_connector::change_log::{ChangeLog, LogRequest};
use rowferry_connector::sink::Sink;
use rowferry_connector::source::Source;
use rowferry_connector::{Access, Address, Capabilities, Connector, Endpoint, Holds, Intent};
use rowferry_core::Result;
use rowferry_data::{ColumnFacts, Tags};
use rowferry_job::{Origin, TableName, Transfer};
use rowferry_journal::Journal;
use rowferry_sql_load::SqlSink;
use secrecy::{ExposeSecret, SecretString};

use crate::facts::{ENGINE, column_facts};
use crate::journal::Wal;
use crate::session::Session;
use crate::snapshot;

/// The value that stands for PostgreSQL in the registry.
pub struct PostgresConnector;

/// One declared connection. Each step opens sessions of its own with the URL.
struct PostgresEndpoint {
    url: SecretString,
}

/// Returns the whole URL, if the address is one of PostgreSQL's.
pub fn url_of(address: &Address) -> Option<SecretString> {
    match address {
        Address::Url { scheme, rest, .. } if scheme == "postgres" || scheme == "postgresql" => {
            Some(format!("{scheme}://{}", rest.expose_secret()).into())
        }
        _ => None,
    }
}

impl Connector for PostgresConnector {
    fn name(&self) -> &'static str {
        "PostgreSQL"
    }

    /// Shows the URL's form in the message about a URL that no connector accepts.
    fn url_example(&self) -> Option<&'static str> {
        Some("postgres://USER@HOST/DATABASE")
    }

    /// Says what a job may ask of this kind of system.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            loads: true,
            catalog: true,
            change_log: true,
            schemas: true,
            row_security: true,
            ..Capabilities::source_of(Holds::Tables)
        }
    }

    /// Returns what opens sources and sinks at the address, or `None` if the address belongs to another connector.
    fn endpoint(&self, address: &Address) -> Result<Option<Box<dyn Endpoint>>> {
        let Some(url) = url_of(address) else { return Ok(None) };
        Ok(Some(Box::new(PostgresEndpoint { url })))
    }

    /// Works out how a column's values compare, for data that the first release stored without those facts.
    fn facts_of_old_column(&self, field: &Field) -> Option<ColumnFacts> {
        // A column that was merged from files with different declared types has no declared type, and gets no facts.
        field.declared(ENGINE)?;
        // Such data does not record a collation, so `false` assumes a deterministic one.
        Some(column_facts(field, false))
    }

    /// Shows users how a position in this system's change log is written.
    fn log_position_example(&self) -> Option<&'static str> {
        Some("0/16B3748")
    }

    /// A position is an LSN, which is two hexadecimal numbers with a slash between them.
    fn is_log_position(&self, text: &str) -> bool {
        let is_hex = |half| u32::from_str_radix(half, 16).is_ok();
        text.split_once('/').is_some_and(|(high, low)| is_hex(high) && is_hex(low))
    }
}

#[async_trait]
impl Endpoint for PostgresEndpoint {
    /// Lists the tables that the connection permits, which also tests the connection.
    async fn browse(&self, access: Access, _tries_write: bool) -> Result<Vec<String>> {
        let session = Session::connect(access.connection, &self.url, access.on_connect).await?;
        let every_table = Origin::Tables(Vec::new());
        // `false` is `for_journal`: views and unlogged tables are listed too.
        let tables = session.choose_tables(&every_table, false).await?;
        Ok(tables.iter().map(TableName::written).collect())
    }

    /// Lists all tables and their columns, for a connection that denies or masks some.
    async fn catalog(&self, access: Access) -> Result<Catalog> {
        crate::catalog::read(&Session::connect(access.connection, &self.url, access.on_connect).await?).await
    }

    /// Opens what a transfer reads.
    async fn source(&self, access: Access, transfer: &Transfer) -> Result<Arc<dyn Source>> {
        snapshot::open(access.connection, &self.url, access.on_connect, transfer).await
    }

    /// Opens the log of changes that a transfer with `mode: journal` follows.
    async fn change_log(&self, access: Access, request: LogRequest) -> Result<Box<dyn ChangeLog>> {
        let url = self.url.clone();
        let wal =
            Wal::open(access.connection, url, access.on_connect, &request.name, request.is_dry_run).await?;
        Ok(Journal::boxed(wal, request, access.scratch))
    }

    /// Opens the connection for one attempt at a load.
    async fn sink(&self, access: Access, _intent: Intent) -> Result<Box<dyn Sink>> {
        Ok(SqlSink::boxed(Session::connect(access.connection, &self.url, access.on_connect).await?))
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;
    use rowferry_data::TextKind;

    use super::*;

    fn declared(type_name: &str) -> Field {
        Field::new("name", DataType::Utf8, true).with_declared(ENGINE, type_name)
    }

    #[test]
    fn a_column_of_the_first_release_gets_the_facts_of_its_declared_type() {
        let facts = PostgresConnector.facts_of_old_column(&declared("character(4)")).unwrap();
        assert_eq!((facts.text_kind, facts.padded_to), (TextKind::Padded, Some(4)));
    }

    #[test]
    fn files_that_declare_different_types_give_plain_text() {
        let with_facts = |field: Field| field.clone().with_facts(column_facts(&field, false));
        let short = with_facts(declared("character varying(10)"));
        let merged = short.with_tags_shared_with(&with_facts(declared("text")));
        assert_eq!(merged.facts(), ColumnFacts::default());
        assert_eq!(PostgresConnector.facts_of_old_column(&merged), None);
    }
}
