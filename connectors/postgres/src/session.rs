//! Opens a session on a PostgreSQL server, starts its transactions, and runs small queries in it.
//!
//! The session may go through a connection pooler such as PgBouncer, which can move a client to another server
//! connection between two transactions. Such a session is *pinned*: it always keeps a transaction open.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rowferry_connector::tls::Tls;
use rowferry_connector::{ConnectionSettings, in_access_code};
use rowferry_core::{Result, blocking, fault};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::oneshot;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage};

use crate::error::{connecting, failed};
use crate::verifier;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the driver of a dropped session has for an orderly end, before its socket is closed.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The settings that fix how values are written as text, whatever the server's defaults are, as rows for `VALUES`.
/// A replication connection takes all of them.
pub(crate) const TEXT_FORMAT_SETTINGS: &str =
    "('TimeZone', 'UTC'), ('DateStyle', 'ISO, YMD'), ('IntervalStyle', 'postgres'),
    ('extra_float_digits', '3'), ('bytea_output', 'hex'), ('lc_monetary', 'C'), ('xmloption', 'content'),
    ('array_nulls', 'on'), ('standard_conforming_strings', 'on')";

/// Begins a transaction, and returns a row if there is a pooler. A pooler does not pass the parameters of the login
/// on, but sets them afterwards, which shows in their `source`.
const BEGIN_AND_DETECT_POOLER: &str =
    "BEGIN; SELECT FROM pg_catalog.pg_settings WHERE name = 'application_name' AND source <> 'client'";

/// The values for a query's `$1`, `$2` and so on.
pub(crate) type Parameters<'a> = [&'a (dyn ToSql + Sync)];

/// One session on a server, in which the connection's `on_connect` has run.
pub(crate) struct Session {
    /// The declared connection, which says what this session may touch.
    pub(crate) connection: Arc<ConnectionSettings>,
    pub(crate) client: Client,
    /// The oids of the tables that are read with `ONLY`, so without the rows of the tables that inherit from them.
    pub(crate) read_with_only: Vec<u32>,
    /// The session is behind a pooler, and so is always in a transaction. A pooler in transaction mode would
    /// otherwise move it to another server connection, without its `on_connect` and its prepared statements. When
    /// the session ends, the pooler closes the server connection, so that no other client inherits those.
    pub(crate) is_pinned: bool,
    /// Dropping this tells the driver's task to end, even in the middle of a statement.
    _stop_driver_on_drop: oneshot::Sender<()>,
}

/// Parses a URL into the driver's configuration and the TLS settings. Relative paths start at `base`.
pub(crate) fn configuration(base: &Path, url: &SecretString) -> Result<(Config, Tls)> {
    let (url, tls) = Tls::split_from(url.expose_secret(), base)?;
    // The parser's own message is dropped, because it can quote a piece of the password.
    let Ok(mut config) = url.parse::<Config>() else {
        return Err(fault!(BadConfig, "cannot read the URL").with_hint(
            "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, and give a password with \
             special characters as ${NAME}",
        ));
    };
    let has_stray_at_sign = url.matches('@').count() > 1 && !url.contains('?');
    let lacks_host = config.get_hosts().is_empty() && config.get_hostaddrs().is_empty();
    if has_stray_at_sign || lacks_host {
        return Err(fault!(BadConfig, "the URL has no clear host")
            .with_hint("write an `@` in a password as %40, or give it as ${NAME}"));
    }
    config.ssl_mode(verifier::ssl_mode(&tls)).keepalives_idle(Duration::from_secs(15));
    config.keepalives_interval(Duration::from_secs(5)).keepalives_retries(3);
    if config.get_application_name().is_none() {
        config.application_name("rowferry");
    }
    Ok((config, tls))
}

/// Logs in, and returns the client and its driver. The driver does the socket's I/O, so a task must poll it.
async fn log_in(
    base: &Path,
    url: &SecretString,
) -> Result<(Client, impl Future<Output: Send> + Send + use<>)> {
    let (config, tls) = configuration(base, url)?;
    // This reads certificates from files, perhaps all of the system's.
    let connector = blocking(move || verifier::connector(&tls)).await?;
    match tokio::time::timeout(CONNECT_TIMEOUT, config.connect(connector)).await {
        Ok(connected) => connected.map_err(connecting),
        Err(_) => Err(fault!(Unreachable, "PostgreSQL did not answer within 30 seconds")
            .with_hint("check the URL's host and port")),
    }
}

/// Opens a bare client for code outside this connector, with the URL syntax and the TLS of a connection.
/// Relative paths start at `base`.
pub async fn client(base: &Path, url: &SecretString) -> Result<Client> {
    let (client, driver) = log_in(base, url).await?;
    tokio::spawn(async move { drop(driver.await) });
    Ok(client)
}

impl Session {
    /// Logs in, pins the session if there is a pooler, and runs the SQL in `on_connect`.
    pub(crate) async fn connect(
        connection: Arc<ConnectionSettings>,
        url: &SecretString,
        on_connect: Option<SecretString>,
    ) -> Result<Self> {
        let (client, driver) = log_in(&connection.base, url).await?;
        let (stop_driver, session_dropped) = oneshot::channel();
        tokio::spawn(async move {
            let deadline = async {
                let _ = session_dropped.await;
                tokio::time::sleep(CLOSE_TIMEOUT).await;
            };
            tokio::select! {
                _ = driver => {}
                () = deadline => {}
            }
        });
        let answer = client.simple_query(BEGIN_AND_DETECT_POOLER).await.map_err(failed)?;
        let is_pinned = answer.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_)));
        if !is_pinned {
            client.batch_execute("COMMIT").await.map_err(failed)?;
        }
        if let Some(sql) = on_connect {
            // A pooler looks at the transaction only between messages, so this commit does not free the connection.
            let end = if is_pinned { "\n; COMMIT; BEGIN" } else { "" };
            let sql = SecretString::from(format!("{}{end}", sql.expose_secret()));
            client.batch_execute(sql.expose_secret()).await.map_err(|error| in_access_code(failed(error)))?;
        }
        Ok(Self {
            connection,
            client,
            read_with_only: Vec::new(),
            is_pinned,
            _stop_driver_on_drop: stop_driver,
        })
    }

    /// Unpins the session, so that each statement commits at once. Behind a pooler, that works only if the pooler
    /// gives the session a server connection of its own.
    pub(crate) async fn autocommit(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_pinned) {
            self.client.batch_execute("COMMIT").await.map_err(failed)?;
        }
        Ok(())
    }

    /// Runs `begin`, which is the SQL that opens a transaction, and applies rowferry's settings. They last only for
    /// that transaction, which also suits a pooler.
    ///
    /// - The time zone, the currency and the order of a date's parts stay the database's own, since views, defaults
    ///   and triggers depend on them.
    /// - A database without an encoding sends its bytes unchecked, so that rowferry can name the row that is not UTF-8.
    /// - `client_connection_check_interval` makes the server notice during a long statement that rowferry has gone.
    pub(crate) async fn start_transaction(&self, begin: &str) -> Result<()> {
        // The join with `pg_settings` skips a setting that an older server lacks.
        let settings = format!(
            "SELECT pg_catalog.set_config(name, CASE name WHEN 'DateStyle' THEN 'ISO' ELSE wanted END, true)
            FROM pg_catalog.pg_settings
            JOIN (VALUES {TEXT_FORMAT_SETTINGS}, ('synchronize_seqscans', 'off'), ('client_encoding', 'SQL_ASCII'),
                ('client_connection_check_interval', '2s')) AS w (name, wanted) USING (name)
            WHERE name NOT IN ('TimeZone', 'lc_monetary')
            AND (name <> 'client_encoding' OR pg_catalog.current_setting('server_encoding') = wanted)
            AND (name <> 'client_connection_check_interval' OR pg_catalog.version() LIKE '%linux%')"
        );
        let end_of_pinning = if self.is_pinned { "COMMIT; " } else { "" };
        self.client.batch_execute(&format!("{end_of_pinning}{begin}; {settings}")).await.map_err(failed)
    }

    /// Runs a query, and returns all its rows.
    pub(crate) async fn rows(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        self.client.query(sql, parameters).await.map_err(failed)
    }

    /// Runs a query, and returns its first column, which must be text.
    pub(crate) async fn texts(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<String>> {
        self.rows(sql, parameters).await?.iter().map(|row| row.try_get(0).map_err(failed)).collect()
    }

    /// Runs a query with two columns of text, and returns them as keys and values.
    pub(crate) async fn text_map(
        &self,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<HashMap<String, String>> {
        let mut map = HashMap::new();
        for row in self.rows(sql, parameters).await? {
            map.insert(row.try_get(0).map_err(failed)?, row.try_get(1).map_err(failed)?);
        }
        Ok(map)
    }

    /// Runs a query that returns one boolean. No row counts as false.
    pub(crate) async fn is_true(&self, sql: &str, parameters: &Parameters<'_>) -> Result<bool> {
        match self.rows(sql, parameters).await?.first() {
            Some(row) => row.try_get(0).map_err(failed),
            None => Ok(false),
        }
    }

    /// Returns the types of a statement's columns as SQL writes them, such as `character varying(20)`.
    pub(crate) async fn type_names(&self, columns: &[tokio_postgres::Column]) -> Result<Vec<String>> {
        const NAMES: &str = "SELECT pg_catalog.format_type(t, m)
            FROM ROWS FROM (pg_catalog.unnest($1::oid[]), pg_catalog.unnest($2::int[]))
            WITH ORDINALITY AS c (t, m, n) ORDER BY n";
        let oids: Vec<u32> = columns.iter().map(|column| column.type_().oid()).collect();
        let modifiers: Vec<i32> = columns.iter().map(tokio_postgres::Column::type_modifier).collect();
        self.texts(NAMES, &[&oids, &modifiers]).await
    }
}
