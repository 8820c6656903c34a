//! A replication connection to PostgreSQL. The driver does not offer one, so this speaks the wire protocol itself.
//!
//! Such a connection runs simple queries and replication commands, and can then receive a stream of changes.

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{self, DataRowBody, ErrorFields, Message};
use postgres_protocol::message::frontend;
use rowferry_connector::ConnectionSettings;
use rowferry_connector::tls::Mode;
use rowferry_core::{Fault, Result, blocking, fault};
use rowferry_journal::history_lost;
use secrecy::{ExposeSecret, SecretString};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, Host, TargetSessionAttrs};
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::session::{TEXT_FORMAT_SETTINGS, configuration};
use crate::{error, verifier};

/// Each host in the URL gets this long to accept the login.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The input buffer has at least this much room before each read from the socket.
const READ_SIZE: usize = 256 << 10;

/// A Unix socket, a TCP socket, or TLS over TCP.
trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub(super) struct ReplicationConnection {
    socket: Box<dyn Socket>,
    /// The bytes that have been received and not yet parsed.
    input: BytesMut,
}

impl ReplicationConnection {
    /// Logs in at the first host of the URL that works, and runs the connection's `on_connect` there.
    pub(super) async fn connect(
        connection: &ConnectionSettings,
        url: &SecretString,
        on_connect: Option<&SecretString>,
    ) -> Result<Self> {
        let (config, tls) = configuration(&connection.base, url)?;
        if config.get_channel_binding() == ChannelBinding::Require {
            return Err(fault!(BadConfig, "a journal cannot bind its login to the channel")
                .with_hint("in the URL, put `sslmode=verify-full` in place of `channel_binding=require`"));
        }
        let tls_mode = tls.mode;
        let tls_connector = blocking(move || verifier::connector(&tls)).await?;
        let mut outcome = Err(connection_lost("it has no host"));
        for host_index in 0..config.get_hosts().len().max(config.get_hostaddrs().len()) {
            let attempt = Self::connect_to_host(&config, host_index, tls_mode, tls_connector.clone());
            outcome = tokio::time::timeout(CONNECT_TIMEOUT, attempt).await.map_err(connection_lost).flatten();
            if outcome.is_ok() {
                break;
            }
        }
        let mut replication = outcome?;
        if let Some(sql) = on_connect {
            replication.query(sql.expose_secret()).await.map_err(rowferry_connector::in_access_code)?;
        }
        replication.apply_settings().await?;
        Ok(replication)
    }

    /// Logs in at the URL's host with this index.
    async fn connect_to_host(
        config: &Config,
        host_index: usize,
        tls_mode: Mode,
        tls_connector: MakeRustlsConnect,
    ) -> Result<Self> {
        let socket = open_socket(config, host_index, tls_mode, tls_connector).await?;
        let mut replication = Self { socket, input: BytesMut::new() };
        replication.log_in(config).await?;
        // The driver skips a read-only host for such a URL, and this must reach the same host as its sessions do.
        if config.get_target_session_attrs() == TargetSessionAttrs::ReadWrite
            && replication.query("SHOW transaction_read_only").await? == ["on"]
        {
            return Err(connection_lost("the server is read-only"));
        }
        Ok(replication)
    }

    /// Fixes how the server formats values, and turns off its timeouts.
    async fn apply_settings(&mut self) -> Result<()> {
        // The agent may be busy with a batch for any time. A session that is left over is terminated by the next reader
        // of its replication slot.
        const NO_TIMEOUTS: &str = "('wal_sender_timeout', '0'), ('idle_in_transaction_session_timeout', '0'), \
            ('idle_session_timeout', '0'), ('statement_timeout', '0')";
        // A database without an encoding then sends its bytes unchecked, so that the row at fault can be named.
        const RAW_TEXT: &str = "SELECT pg_catalog.set_config('client_encoding', 'SQL_ASCII', false)
            WHERE pg_catalog.current_setting('server_encoding') = 'SQL_ASCII'";
        // The join leaves out the settings that this version of the server lacks.
        let settings = format!(
            "SELECT pg_catalog.set_config(name, wanted, false) FROM pg_catalog.pg_settings \
             JOIN (VALUES {TEXT_FORMAT_SETTINGS}, {NO_TIMEOUTS}) AS w (name, wanted) USING (name)"
        );
        self.query(&settings).await?;
        self.query(RAW_TEXT).await?;
        Ok(())
    }

    /// Sends the startup message, and answers the server's requests for a password until it is ready.
    async fn log_in(&mut self, config: &Config) -> Result<()> {
        let user = match config.get_user() {
            Some(user) => user.to_owned(),
            None => std::env::var("USER").unwrap_or_default(),
        };
        self.send(|out| frontend::startup_message(startup_parameters(config, &user), out)).await?;

        let password = config.get_password().unwrap_or_default();
        let unproved = |_| {
            fault!(AuthFailed, "the server could not prove that it knows the password")
                .with_hint("check the URL's host")
        };
        // This is set while a SCRAM exchange is under way. The server must not be able to skip its own proof.
        let mut scram = None;
        loop {
            match self.next_message().await? {
                Message::ReadyForQuery(_) if scram.is_none() => return Ok(()),
                Message::AuthenticationCleartextPassword => {
                    self.send(|out| frontend::password_message(password, out)).await?;
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                Message::AuthenticationSasl(_) => {
                    let scram =
                        scram.insert(sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported()));
                    self.send(|out| {
                        frontend::sasl_initial_response(sasl::SCRAM_SHA_256, scram.message(), out)
                    })
                    .await?;
                }
                Message::AuthenticationSaslContinue(body) if let Some(scram) = &mut scram => {
                    scram.update(body.data()).map_err(unproved)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                Message::AuthenticationSaslFinal(body) if let Some(mut scram) = scram.take() => {
                    scram.finish(body.data()).map_err(unproved)?;
                }
                _ => {}
            }
        }
    }

    /// Runs a query or a command, and returns the last row of its answer, with an empty text for NULL. For a COPY or
    /// a `START_REPLICATION`, it returns as soon as the server begins to send data.
    pub(super) async fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        self.send(|out| frontend::query(sql, out)).await?;
        let mut last_row = Vec::new();
        loop {
            match self.next_message().await? {
                Message::ReadyForQuery(_) | Message::CopyOutResponse(_) => return Ok(last_row),
                Message::DataRow(row) => last_row = row_texts(&row)?,
                _ => {}
            }
        }
    }

    /// Waits for the next row of a COPY. Returns `None` once the server says that the COPY has succeeded.
    pub(super) async fn next_copy_row(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.next_message().await? {
                Message::CopyData(data) => return Ok(Some(data.into_bytes())),
                Message::CommandComplete(_) => return Ok(None),
                _ => {}
            }
        }
    }

    /// Returns the next frame of a replication stream, if it has arrived whole. [`Self::receive`] waits for more.
    pub(super) fn buffered_frame(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.buffered_message()? {
                Some(Message::CopyData(data)) => return Ok(Some(data.into_bytes())),
                Some(Message::CopyDone | Message::CommandComplete(_)) => {
                    return Err(connection_lost("the server ended the stream"));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// How many bytes have been received and not yet parsed.
    pub(super) fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    /// Waits for more bytes. Nothing is lost if this is cancelled, so it may be given a timeout.
    pub(super) async fn receive(&mut self) -> Result<()> {
        self.input.reserve(READ_SIZE);
        match self.socket.read_buf(&mut self.input).await.map_err(connection_lost)? {
            0 => Err(connection_lost("it was closed")),
            _ => Ok(()),
        }
    }

    /// Sends a standby status update. It lets the server drop its WAL before `durable_lsn`, and asks for a keepalive,
    /// which says how far the server has read.
    pub(super) async fn send_status(&mut self, durable_lsn: u64) -> Result<()> {
        const STATUS_UPDATE: u8 = b'r';
        const REPLY_AT_ONCE: u8 = 1;
        let mut status = BytesMut::new();
        status.put_u8(STATUS_UPDATE);
        for _stage in ["written", "flushed", "applied"] {
            status.put_u64(durable_lsn);
        }
        // The client's time is only used for statistics.
        status.put_u64(0);
        status.put_u8(REPLY_AT_ONCE);
        self.send(|out| frontend::CopyData::new(status.freeze()).map(|data| data.write(out))).await
    }

    /// Sends the message that `encode` writes.
    async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode(&mut message).map_err(connection_lost)?;
        self.socket.write_all(&message).await.map_err(connection_lost)?;
        self.socket.flush().await.map_err(connection_lost)
    }

    /// Returns the next message if it has arrived whole. An error from the server becomes a fault.
    fn buffered_message(&mut self) -> Result<Option<Message>> {
        const COPY_BOTH_RESPONSE_TAG: u8 = b'W';
        // The library does not know the answer to START_REPLICATION. The answer to a COPY has the same form.
        if let Some(tag @ &mut COPY_BOTH_RESPONSE_TAG) = self.input.first_mut() {
            *tag = backend::COPY_OUT_RESPONSE_TAG;
        }
        match Message::parse(&mut self.input).map_err(connection_lost)? {
            Some(Message::ErrorResponse(body)) => Err(server_fault(body.fields())),
            message => Ok(message),
        }
    }

    /// Waits for the next whole message.
    async fn next_message(&mut self) -> Result<Message> {
        loop {
            match self.buffered_message()? {
                Some(message) => return Ok(message),
                None => self.receive().await?,
            }
        }
    }
}

/// Connects to one of the URL's hosts, and starts TLS if the URL and the server allow it.
async fn open_socket(
    config: &Config,
    host_index: usize,
    tls_mode: Mode,
    mut tls_connector: MakeRustlsConnect,
) -> Result<Box<dyn Socket>> {
    // A URL has a port for each host, one for all, or none.
    let port = config.get_ports().get(host_index).or(config.get_ports().first()).copied().unwrap_or(5432);
    let address = config.get_hostaddrs().get(host_index).map(ToString::to_string);
    let host_name = match config.get_hosts().get(host_index) {
        Some(Host::Unix(folder)) => {
            let path = folder.join(format!(".s.PGSQL.{port}"));
            return Ok(Box::new(UnixStream::connect(path).await.map_err(connection_lost)?));
        }
        Some(Host::Tcp(name)) => name.clone(),
        None => address.clone().unwrap_or_default(),
    };
    // With `hostaddr`, the host's name serves only to check its certificate.
    let target = address.as_deref().unwrap_or(&host_name);
    let mut tcp = TcpStream::connect((target, port)).await.map_err(connection_lost)?;
    tcp.set_nodelay(true).map_err(connection_lost)?;
    let keepalive = TcpKeepalive::new()
        .with_time(config.get_keepalives_idle())
        .with_interval(config.get_keepalives_interval().unwrap_or_default())
        .with_retries(config.get_keepalives_retries().unwrap_or_default());
    SockRef::from(&tcp).set_tcp_keepalive(&keepalive).map_err(connection_lost)?;

    if tls_mode > Mode::Disable {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        tcp.write_all(&request).await.map_err(connection_lost)?;
        let offers_tls = tcp.read_u8().await.map_err(connection_lost)? == b'S';
        if offers_tls {
            let handshake = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls_connector, &host_name)
                .map_err(connection_lost)?;
            return Ok(Box::new(handshake.connect(tcp).await.map_err(connection_lost)?));
        }
        if tls_mode > Mode::Prefer {
            return Err(fault!(AuthFailed, "the server does not offer TLS")
                .with_hint("turn on `ssl` there, or lower the URL's `sslmode`"));
        }
    }
    Ok(Box::new(tcp))
}

/// Returns the parameters of the login. `replication=database` is what makes this a replication connection.
fn startup_parameters<'a>(config: &'a Config, user: &'a str) -> Vec<(&'a str, &'a str)> {
    let mut parameters = vec![("user", user), ("replication", "database"), ("client_encoding", "UTF8")];
    let optional = [
        ("database", config.get_dbname()),
        ("options", config.get_options()),
        ("application_name", config.get_application_name()),
    ];
    for (name, value) in optional {
        if let Some(value) = value {
            parameters.push((name, value));
        }
    }
    parameters
}

/// Returns a row's values, with an empty text for NULL.
fn row_texts(row: &DataRowBody) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    let mut ranges = row.ranges();
    while let Some(range) = ranges.next().map_err(connection_lost)? {
        let bytes = &row.buffer()[range.unwrap_or(0..0)];
        texts.push(String::from_utf8_lossy(bytes).into_owned());
    }
    Ok(texts)
}

fn connection_lost(error: impl std::fmt::Display) -> Fault {
    fault!(Unreachable, "lost the replication connection to PostgreSQL: {error}")
        .with_hint("check the server and the network")
}

/// Makes a fault of the server's error. On this connection, a missing object is the slot or the publication, and a
/// missing file is a part of the WAL, so both mean that history is lost: the changes since the job's position can no
/// longer be read.
fn server_fault(mut fields: ErrorFields<'_>) -> Fault {
    const UNDEFINED_OBJECT: &str = "42704";
    const UNDEFINED_FILE: &str = "58P01";
    let mut sqlstate = String::new();
    let mut message = String::new();
    while let Ok(Some(field)) = fields.next() {
        match field.type_() {
            b'C' => sqlstate = String::from_utf8_lossy(field.value_bytes()).into(),
            b'M' => message = String::from_utf8_lossy(field.value_bytes()).into(),
            _ => {}
        }
    }
    match sqlstate.as_str() {
        UNDEFINED_OBJECT | UNDEFINED_FILE => history_lost(format_args!("PostgreSQL says: {message}")),
        _ => error::classified(&sqlstate, &message, ""),
    }
}
