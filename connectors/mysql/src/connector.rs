//! The entry point of the MySQL connector. It recognises `mysql://` and `mariadb://` URLs, says what those servers can
//! do, and opens a source, a change log or a sink for a step.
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
use crate::journal::Binlog;
use crate::session::Session;
use crate::snapshot;

/// The value that stands for MySQL and MariaDB in the registry.
pub struct MysqlConnector;

/// One declared connection. Each step opens sessions of its own with the URL.
struct MysqlEndpoint {
    url: SecretString,
}

impl Connector for MysqlConnector {
    fn name(&self) -> &'static str {
        "MySQL"
    }

    /// Shows the URL's form in the message about a URL that no connector accepts.
    fn url_example(&self) -> Option<&'static str> {
        Some("mysql://USER@HOST/DATABASE")
    }

    /// Says what a job may ask of this kind of system.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            loads: true,
            catalog: true,
            change_log: true,
            ..Capabilities::source_of(Holds::Tables)
        }
    }

    /// Returns what opens sources and sinks at the address, or `None` if the address belongs to another connector.
    fn endpoint(&self, address: &Address) -> Result<Option<Box<dyn Endpoint>>> {
        match address {
            Address::Url { scheme, rest, .. } if scheme == "mysql" || scheme == "mariadb" => {
                // The driver knows only one of the two schemes.
                let url = format!("mysql://{}", rest.expose_secret()).into();
                Ok(Some(Box::new(MysqlEndpoint { url })))
            }
            _ => Ok(None),
        }
    }

    /// Works out how a column's values compare, for data that the first release stored without those facts.
    fn facts_of_old_column(&self, field: &Field) -> Option<ColumnFacts> {
        field.declared(ENGINE).map(column_facts)
    }

    /// Shows users how a position in this system's change log is written.
    fn log_position_example(&self) -> Option<&'static str> {
        Some("binlog.000012:345")
    }

    /// A position is the name of a binlog file, a colon, and an offset in that file.
    fn is_log_position(&self, text: &str) -> bool {
        text.rsplit_once(':')
            .is_some_and(|(file, offset)| file.contains('.') && offset.parse::<u64>().is_ok())
    }
}

impl MysqlEndpoint {
    async fn connect(&self, access: Access) -> Result<Session> {
        Session::connect(access.connection, &self.url, access.on_connect).await
    }
}

#[async_trait]
impl Endpoint for MysqlEndpoint {
    /// Lists the tables that the connection permits, which also tests the connection.
    async fn browse(&self, access: Access, _tries_write: bool) -> Result<Vec<String>> {
        let every_table = Origin::Tables(Vec::new());
        // `false` is `for_journal`: views are listed too.
        let tables = self.connect(access).await?.choose_tables(&every_table, false).await?;
        Ok(tables.iter().map(TableName::written).collect())
    }

    /// Lists all tables and their columns, for a connection that denies or masks some.
    async fn catalog(&self, access: Access) -> Result<Catalog> {
        crate::catalog::read(&mut self.connect(access).await?).await
    }

    /// Opens what a transfer reads.
    async fn source(&self, access: Access, transfer: &Transfer) -> Result<Arc<dyn Source>> {
        snapshot::open(self.connect(access).await?, &transfer.origin).await
    }

    /// Opens the log of changes that a transfer with `mode: journal` follows.
    async fn change_log(&self, access: Access, request: LogRequest) -> Result<Box<dyn ChangeLog>> {
        let binlog = Binlog::open(access.connection, self.url.clone(), access.on_connect).await?;
        Ok(Journal::boxed(binlog, request, access.scratch))
    }

    /// Opens the connection for one attempt at a load.
    async fn sink(&self, access: Access, _intent: Intent) -> Result<Box<dyn Sink>> {
        Ok(SqlSink::boxed(self.connect(access).await?.for_loads().await?))
    }
}
