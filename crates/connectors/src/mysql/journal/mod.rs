//! MySQL's and MariaDB's binary log, read by file and offset. It makes nothing on the server.

mod catalog;
mod events;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod jsonb;
mod statement;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use events::Stream;
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStreamRequest, Row};
use rowferry_job::{Connection, Origin, TableName};
use rowferry_types::{Code, Result, fault};
use secrecy::SecretString;

use super::error::failed;
use super::session::parts;
use super::{Session, backquote};
use crate::Source;
use crate::journal::{Collected, Described, Gauge, Log, Moment, Stretch, lost};
use crate::snapshot::Snapshot;

pub(crate) struct Binlog {
    session: Session,
    url: SecretString,
    code: Option<SecretString>,
    /// The server ends an earlier stream with the same one.
    replica_id: u32,
    /// Known once the settings have been checked.
    ignores_case: Option<bool>,
    /// The databases that the server logs if it names any, and those that it does not.
    filters: [String; 2],
    stream: Option<Stream>,
}

/// In the order of the log: a longer name has a greater number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    length: usize,
    file: String,
    offset: u64,
}

impl Place {
    fn new(file: String, offset: u64) -> Self {
        Self { length: file.len(), file, offset }
    }

    fn parse(position: &str) -> Result<Self> {
        let place = position
            .rsplit_once(':')
            .and_then(|(file, offset)| Some(Self::new(file.into(), offset.parse().ok()?)));
        place.ok_or_else(|| fault!(Refused, "`{position}` is no position in the binary log; give `rowferry reset --to` one like binlog.000012:345"))
    }

    fn of(row: &Row) -> Option<Self> {
        Some(Self::new(row.get_opt(0)?.ok()?, row.get_opt(1)?.ok()?))
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

impl Binlog {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        url: SecretString,
        code: Option<SecretString>,
        name: &str,
        only_looks: bool,
    ) -> Result<Self> {
        let session = Session::connect(connection, &url, code.clone()).await?;
        let [a, b, c, d, ..] = *blake3::hash(name.as_bytes()).as_bytes();
        let replica_id = 1 << 31 | if only_looks { rand::random() } else { u32::from_le_bytes([a, b, c, d]) };
        Ok(Self {
            session,
            url,
            code,
            replica_id,
            ignores_case: None,
            filters: Default::default(),
            stream: None,
        })
    }

    async fn connect(&self) -> Result<Session> {
        Session::connect(Arc::clone(&self.session.connection), &self.url, self.code.clone()).await
    }

    /// Each file with its end.
    async fn files(&mut self) -> Result<Vec<Place>> {
        let rows: Vec<Row> = self.session.server.query("SHOW BINARY LOGS").await.map_err(failed)?;
        Ok(rows.iter().filter_map(Place::of).collect())
    }

    async fn start(&mut self, from: Place) -> Result<Stream> {
        const SETTINGS: &str = "SET @mariadb_slave_capability = 4, @master_heartbeat_period = 5000000000, @source_heartbeat_period = 5000000000";
        check_leads_on(&self.files().await?, &from)?;
        let Session { mut server, .. } = self.connect().await?;
        server.query_drop(SETTINGS).await.map_err(failed)?;
        let request = BinlogStreamRequest::new(self.replica_id)
            .with_filename(from.file.as_bytes())
            .with_pos(from.offset);
        let events = server.get_binlog_stream(request).await.map_err(events::failed)?;
        Ok(Stream::new(events, from, self.ignores_case == Some(true)))
    }

    /// MySQL ties no snapshot to its log, so the tables' writers wait for the moment that it takes to begin one.
    async fn locked(&mut self, reader: &mut Session, tables: &[TableName]) -> Result<String> {
        let list: Vec<_> =
            tables.iter().map(|table| format!("{} READ", parts(table).map(backquote).join("."))).collect();
        let lock = format!("SET lock_wait_timeout = 10; LOCK TABLES {}", list.join(", "));
        self.session.server.query_drop(lock).await.map_err(|error| match failed(error) {
            fault if fault.code == Code::Denied => fault!(Denied, "a journal's snapshot locks its tables for a moment; grant LOCK TABLES to the connection's user"),
            fault => fault,
        })?;
        let position = async { reader.hold(tables).await.and(self.end().await) }.await;
        self.session.server.query_drop("UNLOCK TABLES").await.map_err(failed).and(position)
    }
}

fn check_leads_on(files: &[Place], from: &Place) -> Result<()> {
    match files.iter().find(|end| end.file == from.file) {
        None => Err(lost(format_args!(
            "the binary log {} has been purged (see `binlog_expire_logs_seconds`)",
            from.file
        ))),
        Some(end) if end < from => {
            Err(lost(format_args!("the job's position {from} is past the end of its file")))
        }
        Some(_) => Ok(()),
    }
}

#[async_trait]
impl Log for Binlog {
    async fn end(&mut self) -> Result<String> {
        if self.ignores_case.is_none() {
            self.ignores_case = Some(self.session.check_binlog().await?);
        }
        let is_renamed = !self.session.is_mariadb && self.session.server.server_version() >= (8, 2, 0);
        let status = self
            .session
            .server
            .query_first::<Row, _>(if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
            .await;
        let status = status.map_err(events::failed)?;
        self.filters = [2, 3]
            .map(|column| status.as_ref().and_then(|row| row.get_opt(column)?.ok()).unwrap_or_default());
        status
            .as_ref()
            .and_then(Place::of)
            .map(|end| end.to_string())
            .ok_or_else(|| fault!(Internal, "the server gave no position in its log"))
    }

    async fn tables(&mut self, origin: &Origin) -> Result<Vec<Described>> {
        let names = self.session.chosen(origin, true).await?;
        let [only, never] = self
            .filters
            .each_ref()
            .map(|list| list.split(',').filter(|name| !name.is_empty()).collect::<Vec<_>>());
        if let Some([schema, _]) = names
            .iter()
            .map(parts)
            .find(|[schema, _]| never.contains(schema) || !only.is_empty() && !only.contains(schema))
        {
            return Err(fault!(
                BadConfig,
                "the server does not log the database `{schema}`; change its `binlog-do-db` or `binlog-ignore-db`, and restart it"
            ));
        }
        self.session.describe(&names).await
    }

    async fn source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>> {
        let mut reader = self.connect().await?;
        reader.hold(&[]).await.map(|()| Snapshot::of([reader], tables))
    }

    async fn snapshot(&mut self, tables: Vec<TableName>, _: bool) -> Result<Moment> {
        let mut reader = self.connect().await?;
        let position = match reader.is_mariadb {
            true => {
                reader.hold(&tables).await?;
                let status: Vec<(String, String)> =
                    reader.server.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await.map_err(failed)?;
                let status: HashMap<String, String> =
                    status.into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect();
                ["binlog_snapshot_file", "binlog_snapshot_position"]
                    .map(|name| status.get(name).map_or("", String::as_str))
                    .join(":")
            }
            false => self.locked(&mut reader, &tables).await?,
        };
        Ok(Moment {
            position,
            tables: reader.describe(&tables).await?,
            source: Snapshot::of([reader], tables),
        })
    }

    async fn read(
        &mut self,
        stretch: Stretch<'_>,
        log: &mut String,
        changes: &mut Collected,
    ) -> Result<String> {
        let from = Place::parse(stretch.from)?;
        let mut stream = match self.stream.take().filter(|stream| stream.at == from) {
            Some(stream) => stream,
            None => self.start(from).await?,
        };
        stream.read(&Place::parse(stretch.to)?, stretch.enough, log, changes).await?;
        Ok(self.stream.insert(stream).at.to_string())
    }

    async fn gauge(&mut self, position: Option<&str>) -> Result<Gauge> {
        let (files, position) = (self.files().await?, position.map(Place::parse).transpose()?);
        let lag = |from: Place| {
            check_leads_on(&files, &from)?;
            Ok::<_, rowferry_types::Fault>(
                files.iter().filter(|end| **end >= from).map(|end| end.offset).sum::<u64>() - from.offset,
            )
        };
        Ok(Gauge { retained: files.iter().map(|end| end.offset).sum(), lag: position.map(lag).transpose()? })
    }
}
