//! Opens a session on a MySQL or MariaDB server, and runs small queries in it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{ClientIdentity, Conn, DriverError, Error, Opts, OptsBuilder, Params, SslOpts};
use rowferry_connector::tls::{Mode, Tls};
use rowferry_connector::{ConnectionSettings, in_access_code};
use rowferry_core::{Fault, Result, blocking, fault};
use secrecy::{ExposeSecret, SecretString};
use tokio::runtime::Handle;

use crate::error::{connecting, failed};
pub(crate) use crate::names::parts;
use crate::zone::Zone;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The driver gets the protocol's own limit, so that only the server's `max_allowed_packet` decides.
const LARGEST_PACKET: usize = 1 << 30;

/// The settings of every session, whatever the server's defaults are.
///
/// - `net_write_timeout` is a day, because an agent with a full disk buffer can pause a read for a long time.
/// - A CHAR is read without padding, as the binlog has it, so that a row is the same whatever the server's mode.
/// - A backslash in a string has no special meaning, because a job's parameters are quoted without regard to it.
const SETTINGS: &str =
    "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, sql_select_limit = 18446744073709551615,
    net_write_timeout = 86400,
    sql_mode = concat(replace(@@sql_mode, 'PAD_CHAR_TO_FULL_LENGTH', ''), ',NO_BACKSLASH_ESCAPES')";

/// This runs before [`SETTINGS`] changes the zone. Its own LIMIT overrules the server's `sql_select_limit`.
const VERSION_AND_ZONES: &str =
    "SELECT version(), @@session.time_zone, coalesce(@@system_time_zone, '') LIMIT 1";

/// One session on a server, in which the connection's `on_connect` has run. It starts in UTC.
pub(crate) struct Session {
    /// The declared connection, which says what this session may touch.
    pub(crate) connection: Arc<ConnectionSettings>,
    /// The driver's link to the server.
    pub(crate) server: Conn,
    pub(crate) is_mariadb: bool,
    /// The time zone that the session had before it was put into UTC.
    pub(crate) zone: Zone,
    pub(crate) guard: KillOnDrop,
    /// The named locks that a load has taken in this session, and must release.
    pub(crate) locks: Vec<String>,
    /// The database that the URL names.
    pub(crate) default_database: String,
}

/// Kills the session from a second connection if it is dropped during a long statement. Otherwise the driver would
/// read the whole result first, and the server would keep the session's locks until the statement ends.
pub(crate) struct KillOnDrop {
    /// How to open the second connection.
    options: Opts,
    connection_id: u32,
    /// Code that starts a long statement sets this, and clears it once the statement has ended.
    pub is_busy: bool,
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if self.is_busy
            && let Ok(runtime) = Handle::try_current()
        {
            let options = self.options.clone();
            let kill = format!("KILL CONNECTION {}", self.connection_id);
            runtime.spawn(tokio::time::timeout(CONNECT_TIMEOUT, async move {
                Conn::new(options).await?.query_drop(kill).await
            }));
        }
    }
}

impl Session {
    /// Logs in, runs the SQL in `on_connect`, and applies rowferry's settings.
    pub(crate) async fn connect(
        connection: Arc<ConnectionSettings>,
        url: &SecretString,
        on_connect: Option<SecretString>,
    ) -> Result<Self> {
        let ParsedUrl { options, database, tls } = ParsedUrl::parse(url, &connection.base)?;
        let mut server = log_in(options, tls).await?;
        if let Some(sql) = on_connect {
            server.query_drop(sql.expose_secret()).await.map_err(on_connect_failed)?;
        }
        let row: Option<(String, String, Vec<u8>)> =
            server.query_first(VERSION_AND_ZONES).await.map_err(failed)?;
        let (version, zone, system_zone) = row.unwrap_or_default();
        server.query_drop(SETTINGS).await.map_err(failed)?;
        Ok(Self {
            connection,
            is_mariadb: version.contains("MariaDB"),
            zone: Zone::new(zone, &String::from_utf8_lossy(&system_zone)),
            guard: KillOnDrop { options: server.opts().clone(), connection_id: server.id(), is_busy: false },
            server,
            locks: Vec::new(),
            default_database: database,
        })
    }

    /// Runs a query with a text for each `?`, and returns all its rows, each as one value or a tuple.
    pub(crate) async fn rows<T: FromRow + Send + 'static>(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<T>> {
        let rows: Vec<mysql_async::Row> = self.server.exec(sql, bound(parameters)).await.map_err(failed)?;
        let typed = rows.into_iter().map(T::from_row_opt).collect::<Result<_, _>>();
        typed.map_err(|_| fault!(Internal, "unexpected answer from MySQL's catalog"))
    }
}

/// Turns texts into the driver's parameters for a prepared statement.
pub(crate) fn bound(parameters: &[&str]) -> Params {
    parameters.iter().map(mysql_async::Value::from).collect::<Vec<_>>().into()
}

/// A connection's URL, taken apart.
struct ParsedUrl {
    options: Opts,
    database: String,
    tls: Tls,
}

impl ParsedUrl {
    /// Parses a URL, which must name a database. Relative paths start at `base`.
    fn parse(url: &SecretString, base: &Path) -> Result<Self> {
        let (url, tls) = Tls::split_from(url.expose_secret(), base)?;
        if url.matches('@').count() <= 1
            && let Ok(options) = Opts::from_url(&url)
            && let Some(database) = options.db_name().map(str::to_owned)
        {
            return Ok(Self { options, database, tls });
        }
        // The parser's own message is dropped, because it can quote a piece of the password.
        Err(fault!(BadConfig, "cannot read the URL").with_hint(
            "write mysql://USER:PASSWORD@HOST:PORT/DATABASE, and give a password with \
             special characters as ${NAME}",
        ))
    }
}

/// Connects with TLS, and again without it if the server has none and the URL does not insist. The driver's own TLS
/// parameters in the URL, such as `require_ssl`, take precedence over `sslmode`.
async fn log_in(options: Opts, tls: Tls) -> Result<Conn> {
    let requires_tls = tls.mode > Mode::Prefer || options.ssl_opts().is_some();
    let is_socket = options.socket().is_some();
    let ssl_by_mode = blocking(move || ssl_options(&tls, is_socket)).await?;
    let ssl = options.ssl_opts().cloned().or(ssl_by_mode);
    // Without `prefer_socket(false)`, the driver would move to whatever local socket the server names.
    let options = OptsBuilder::from_opts(options)
        .prefer_socket(false)
        .client_found_rows(true)
        .tcp_keepalive(Some(Duration::from_secs(15)))
        .max_allowed_packet(Some(LARGEST_PACKET));
    let connect = async {
        match Conn::new(options.clone().ssl_opts(ssl)).await {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) if !requires_tls => {
                Conn::new(options).await
            }
            connected => connected,
        }
    };
    match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
        Ok(connected) => connected.map_err(connecting),
        Err(_) => Err(fault!(Unreachable, "MySQL did not answer within 30 seconds")
            .with_hint("check the URL's host and port")),
    }
}

/// Translates `sslmode` and its files for the driver. It blocks, because it reads certificates from files, perhaps all
/// of the system's.
fn ssl_options(tls: &Tls, is_socket: bool) -> Result<Option<SslOpts>> {
    if tls.mode == Mode::Disable || is_socket {
        return Ok(None);
    }
    let trusted: Vec<_> =
        tls.trusted_authorities()?.iter().map(|certificate| certificate.to_vec().into()).collect();
    let identity = tls
        .client_identity()?
        .map(|(certificate, key)| ClientIdentity::new(certificate.to_owned().into(), key.to_owned().into()));
    Ok(Some(
        SslOpts::default()
            .with_disable_built_in_roots(tls.root.is_some() && tls.mode >= Mode::VerifyCa)
            .with_root_certs(trusted)
            .with_danger_accept_invalid_certs(tls.mode < Mode::VerifyCa)
            .with_client_identity(identity),
    ))
}

/// Converts an error from `on_connect`, which may hold a secret. Only the number of the server's error is shown,
/// because its message may repeat any part of the statement, with or without quotes.
fn on_connect_failed(error: Error) -> Fault {
    in_access_code(match error {
        Error::Server(error) => {
            fault!(BadSql, "the server gave error {}", error.code).with_hint("look it up")
        }
        other => failed(other),
    })
}
