//! PostgreSQL's log, through one replication slot and one publication of the same name.

mod catalog;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod link;
mod peek;
mod pgoutput;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use link::Link;
use pgoutput::Stream;
use rowferry_job::{Connection, Origin, TableName};
use rowferry_types::{Code, Result, fault, random_hex};
use secrecy::SecretString;
use tokio_postgres::types::PgLsn;

use super::error::failed;
use super::{Session, snapshot};
use crate::Source;
use crate::journal::{Collected, Described, Gauge, Log, Moment, Stretch, lost};

pub(crate) struct Wal {
    session: Session,
    url: SecretString,
    code: Option<SecretString>,
    name: String,
    only_looks: bool,
    is_checked: bool,
    /// The temporary slot of a first snapshot, with the session that owns it.
    first: Option<(Link, String)>,
    stream: Option<Stream>,
}

struct Slot {
    confirmed: u64,
    restart: u64,
    is_lost: bool,
    reader: Option<i32>,
}

fn parse(position: &str) -> Result<u64> {
    let unknown = |_| {
        fault!(
            Refused,
            "`{position}` is no position in PostgreSQL's log; give `rowferry reset --to` one like 0/16B3748"
        )
    };
    position.parse::<PgLsn>().map(Into::into).map_err(unknown)
}

fn spell(position: u64) -> String {
    PgLsn::from(position).to_string()
}

impl Wal {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        url: SecretString,
        code: Option<SecretString>,
        name: &str,
        only_looks: bool,
    ) -> Result<Self> {
        let session = Session::connect(connection, &url, code.clone()).await?;
        Ok(Self {
            session,
            url,
            code,
            name: name.into(),
            only_looks,
            is_checked: false,
            first: None,
            stream: None,
        })
    }

    async fn link(&self) -> Result<Link> {
        Link::connect(&self.session.connection, &self.url, self.code.as_ref()).await
    }

    async fn slot(&self) -> Result<Option<Slot>> {
        const SLOT: &str = "SELECT confirmed_flush_lsn, restart_lsn, wal_status = 'lost', active_pid FROM pg_catalog.pg_replication_slots
            WHERE slot_name = $1::text AND database = pg_catalog.current_database()";
        let slot = |row: tokio_postgres::Row| {
            let position = |column| {
                Ok::<_, tokio_postgres::Error>(row.try_get::<_, Option<PgLsn>>(column)?.map_or(0, Into::into))
            };
            Ok(Slot {
                confirmed: position(0)?,
                restart: position(1)?,
                is_lost: row.try_get::<_, Option<bool>>(2)? != Some(false),
                reader: row.try_get(3)?,
            })
        };
        self.session.rows(SLOT, &[&self.name]).await?.pop().map(slot).transpose().map_err(failed)
    }

    /// A session that still reads the slot belongs to an attempt that is over.
    async fn free_slot(&self) -> Result<Option<Slot>> {
        self.end_copy().await;
        for attempt in 0..200 {
            match self.slot().await? {
                Some(Slot { reader: Some(reader), .. }) if attempt % 40 == 20 => {
                    drop(self.session.rows("SELECT pg_catalog.pg_terminate_backend($1)", &[&reader]).await);
                }
                Some(Slot { reader: Some(_), .. }) => tokio::time::sleep(Duration::from_millis(25)).await,
                slot => return Ok(slot),
            }
        }
        Err(fault!(Conflict, "another session reads the slot {}; end it", self.name))
    }

    async fn drop_slot(&mut self) -> Result<()> {
        self.stream = None;
        if self.free_slot().await?.is_some() {
            self.session.rows("SELECT pg_catalog.pg_drop_replication_slot($1::text)", &[&self.name]).await?;
        }
        Ok(())
    }

    async fn present_end(&self) -> Result<u64> {
        parse(&self.session.texts("SELECT pg_catalog.pg_current_wal_flush_lsn()::text", &[]).await?.concat())
    }

    fn check_leads_on(&self, slot: Option<&Slot>, from: u64) -> Result<()> {
        let name = &self.name;
        match slot {
            None => Err(lost(format_args!("the replication slot {name} is not there"))),
            Some(slot) if slot.is_lost => Err(lost(format_args!(
                "the server has dropped log that the slot {name} needed (see `max_slot_wal_keep_size`)"
            ))),
            Some(slot) if slot.confirmed > from => Err(lost(format_args!(
                "the slot {name} is at {}, past the job's position {}",
                spell(slot.confirmed),
                spell(from)
            ))),
            Some(_) => Ok(()),
        }
    }

    async fn start(&self, from: u64) -> Result<Stream> {
        self.check_leads_on(
            if self.only_looks { self.slot().await? } else { self.free_slot().await? }.as_ref(),
            from,
        )?;
        let (mut link, mut slot) = (self.link().await?, self.name.clone());
        if self.only_looks {
            slot = format!("rowferry_look_{}", random_hex::<8>());
            link.query(&format!(
                "SELECT pg_catalog.pg_copy_logical_replication_slot('{}', '{slot}', true)",
                self.name
            ))
            .await?;
        }
        link.query(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {} (proto_version '1', publication_names '{}')",
            spell(from),
            self.name
        ))
        .await?;
        Ok(Stream::new(link, from))
    }
}

#[async_trait]
impl Log for Wal {
    async fn end(&mut self) -> Result<String> {
        if !self.is_checked {
            self.session.check_replication().await?;
            self.is_checked = true;
        }
        self.present_end().await.map(spell)
    }

    async fn tables(&mut self, origin: &Origin) -> Result<Vec<Described>> {
        let names = self.session.chosen(origin, true).await?;
        // Nothing is published before it is known to be safe: that can make the source refuse its own updates.
        let described = self.session.describe(&names, &self.name, false).await?;
        match !self.only_looks && self.session.publish(&names, &self.name).await? {
            true => self.session.describe(&names, &self.name, false).await,
            false => Ok(described),
        }
    }

    async fn source(&mut self, tables: Vec<TableName>) -> Result<Arc<dyn Source>> {
        let leader =
            Session::connect(Arc::clone(&self.session.connection), &self.url, self.code.clone()).await?;
        snapshot::Start::new(leader, tables, None)
            .await?
            .alone()
            .await?
            .share(&self.url, self.code.clone())
            .await
    }

    async fn snapshot(&mut self, tables: Vec<TableName>, is_first: bool) -> Result<Moment> {
        if is_first {
            self.drop_slot().await?;
        }
        let (mut link, slot) = (self.link().await?, format!("rowferry_snapshot_{}", random_hex::<8>()));
        let made = link
            .query(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"))
            .await?;
        let [_, position, exported, ..] = &made[..] else {
            return Err(fault!(Internal, "PostgreSQL exported no snapshot"));
        };
        let leader =
            Session::connect(Arc::clone(&self.session.connection), &self.url, self.code.clone()).await?;
        let start = snapshot::Start::new(leader, tables.clone(), Some(exported)).await?.alone().await?;
        let tables = start.leader.describe(&tables, &self.name, true).await?;
        let moment = Moment {
            position: position.clone(),
            tables,
            source: start.share(&self.url, self.code.clone()).await?,
        };
        self.first = is_first.then_some((link, slot));
        Ok(moment)
    }

    async fn read(
        &mut self,
        stretch: Stretch<'_>,
        _: &mut String,
        changes: &mut Collected,
    ) -> Result<String> {
        let (mut from, to) = (parse(stretch.from)?, parse(stretch.to)?);
        if self.first.is_some() {
            return Ok(stretch.to.into());
        } else if from > to {
            return Err(lost(format_args!(
                "the job's position {} is past the end of the server's log",
                stretch.from
            )));
        }
        if stretch.enough == u64::MAX
            && !self.only_looks
            && self.stream.is_none()
            && stretch.durable == stretch.from
            && peek::STRETCHES.contains(&(to - from))
        {
            self.release(stretch.from).await?;
            self.check_leads_on(self.slot().await?.as_ref(), from)?;
            from = self.peek(from, to, changes).await?;
            if from == to {
                return Ok(stretch.to.into());
            }
        }
        let mut stream = match self.stream.take().filter(|stream| stream.at == from) {
            Some(stream) => stream,
            None => self.start(from).await?,
        };
        stream.read(parse(stretch.durable)?, to, stretch.enough, changes).await?;
        Ok(spell(self.stream.insert(stream).at))
    }

    async fn keep(&mut self) -> Result<()> {
        let Some((_owner, slot)) = self.first.take() else { return Ok(()) };
        self.session
            .rows(
                "SELECT FROM pg_catalog.pg_copy_logical_replication_slot($1::text, $2::text, false)",
                &[&slot, &self.name],
            )
            .await
            .map(drop)
    }

    async fn release(&mut self, durable: &str) -> Result<()> {
        let position = parse(durable)?;
        if self.free_slot().await?.is_some_and(|slot| slot.confirmed < position) {
            self.session
                .rows(
                    "SELECT FROM pg_catalog.pg_replication_slot_advance($1::text, $2)",
                    &[&self.name, &PgLsn::from(position)],
                )
                .await?;
        }
        Ok(())
    }

    async fn forget(&mut self) -> Result<()> {
        self.drop_slot().await?;
        match self
            .session
            .client
            .batch_execute(&format!("DROP PUBLICATION IF EXISTS {}", self.name))
            .await
            .map_err(failed)
        {
            // Its owner made it, and may keep it. It holds no log.
            Err(fault) if fault.code == Code::Denied => Ok(()),
            dropped => dropped,
        }
    }

    async fn gauge(&mut self, position: Option<&str>) -> Result<Gauge> {
        let (slot, position, end) =
            (self.slot().await?, position.map(parse).transpose()?, self.present_end().await?);
        // A running stream may have confirmed more since the position was looked up.
        position
            .filter(|_| slot.as_ref().is_none_or(|slot| slot.reader.is_none()))
            .map_or(Ok(()), |from| self.check_leads_on(slot.as_ref(), from))?;
        Ok(Gauge {
            retained: slot.map_or(0, |slot| end.saturating_sub(slot.restart)),
            lag: position.map(|position| end.saturating_sub(position)),
        })
    }
}
