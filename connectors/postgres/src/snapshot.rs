//! Takes the snapshot in which a transfer reads its tables, and shares it between several sessions.
//!
//! The *leader* is the session that takes the snapshot. If there are several tables, it exports the snapshot to
//! *followers*, so that they can be read in parallel. Each session locks the tables before its snapshot begins,
//! because a table that is truncated or rewritten after that moment would look empty.
//!
//! The *writers* are the open transactions that could still commit rows which the snapshot does not show. Only an
//! incremental read by a cursor needs them.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

pub(crate) mod rewrites;
mod writers;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rowferry_connector::ConnectionSettings;
use rowferry_connector::snapshot::Snapshot;
use rowferry_connector::source::{Source, Writers};
use rowferry_core::Result;
use rowferry_job::{TableName, Transfer};
use rowferry_sql_load::dialect::literal;
use secrecy::SecretString;

use self::rewrites::{LockingPlans, find_rewritten_table, locked_relations, rewritten};
use crate::error::failed;
use crate::session::Session;
use crate::tables::WITH_CHOSEN;
pub(crate) use crate::tables::parts;

/// The most sessions that read for one transfer, counting the leader.
const MAX_SESSIONS: usize = 3;
/// How often the leader takes a snapshot before it gives up on tables that are being rewritten.
const MAX_ATTEMPTS: usize = 4;
/// A follower that has no locks after this time is waiting behind a session that waits for the leader.
const FOLLOWER_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Opens the source of a transfer that is not a journal.
pub(crate) async fn open(
    connection: Arc<ConnectionSettings>,
    url: &SecretString,
    on_connect: Option<SecretString>,
    transfer: &Transfer,
) -> Result<Arc<dyn Source>> {
    let leader = Session::connect(connection, url, on_connect.clone()).await?;
    // `false` is `for_journal`: wildcards take views and unlogged tables too.
    let tables = leader.choose_tables(&transfer.origin, false).await?;
    let plans = LockingPlans::new(&leader, &transfer.origin, &tables).await?;
    // A cursor needs the open transactions, which are listed both before and after the snapshot begins.
    let earlier_writers =
        if transfer.cursor.is_some() { Some(writers::list_before_snapshot(&leader).await?) } else { None };
    // `None` takes a new snapshot, and does not adopt an exported one.
    let mut start = Start::new(leader, tables, None).await?;
    start.lock_by_planning(plans).await?;
    if let Some(earlier) = earlier_writers {
        start.writers = Some(writers::complete_in_snapshot(&start.leader, earlier).await?);
    }
    start.leader.read_with_only = parents_with_all_children(&start.leader, &start.tables).await?;
    start.share(url, on_connect).await
}

/// A snapshot that the leader has taken, and has not shared yet.
pub(crate) struct Start {
    pub leader: Session,
    tables: Vec<TableName>,
    /// The LOCK statement that came before the snapshot. Each follower repeats it.
    lock: Option<String>,
    /// The plans that locked further tables inside the snapshot. Each follower repeats these too.
    plans: LockingPlans,
    writers: Option<Writers>,
}

impl Start {
    /// Locks the tables, and then takes a new snapshot, or adopts one that another session has `exported`.
    pub(crate) async fn new(leader: Session, tables: Vec<TableName>, exported: Option<&str>) -> Result<Self> {
        let lock = lock_statement(&lockable_tables(&leader, &tables).await?);
        leader.start_transaction(&begin_statements(&leader.connection, exported, lock.as_deref())).await?;
        Ok(Self { leader, tables, lock, plans: LockingPlans::default(), writers: None })
    }

    /// Locks the tables behind views and queries. If one of them was rewritten before it was locked, this takes the
    /// snapshot again, and this time locks beforehand all that the plans have revealed.
    async fn lock_by_planning(&mut self, plans: LockingPlans) -> Result<()> {
        self.plans = plans;
        if self.plans.is_empty() {
            return Ok(());
        }
        for attempt in 1.. {
            self.plans.take_locks(&self.leader).await?;
            let Some(table) = find_rewritten_table(&self.leader).await? else { break };
            if attempt == MAX_ATTEMPTS {
                return Err(rewritten(&table));
            }
            self.lock = lock_statement(&locked_relations(&self.leader).await?);
            let begin = begin_statements(&self.leader.connection, None, self.lock.as_deref());
            self.leader.start_transaction(&format!("ROLLBACK; {begin}")).await?;
        }
        Ok(())
    }

    /// Marks each ordinary table to be read with `ONLY`, so without the tables that inherit from it. A journal needs
    /// that, because the WAL shows their changes under their own names.
    pub(crate) async fn alone(mut self) -> Result<Self> {
        let ordinary = "SELECT oid FROM chosen WHERE relkind = 'r'";
        self.leader.read_with_only = query_oids(&self.leader, ordinary, &self.tables).await?;
        Ok(self)
    }

    /// Connects followers if there are several tables, and returns the source that reads with all the sessions.
    pub(crate) async fn share(
        self,
        url: &SecretString,
        on_connect: Option<SecretString>,
    ) -> Result<Arc<dyn Source>> {
        let Self { leader, tables, lock, plans, writers } = self;
        let mut followers = Vec::new();
        if tables.len() > 1 {
            let snapshot = leader.texts("SELECT pg_catalog.pg_export_snapshot()", &[]).await?.concat();
            // Waiting behind a session that waits for the leader would never end.
            let lock = lock.map(|lock| format!("{lock} NOWAIT"));
            let begin = begin_statements(&leader.connection, Some(&snapshot), lock.as_deref());
            // A follower that fails is simply missing. The leader can read everything alone, as it must if the
            // server has no more connections, or if another session is waiting for one of the tables.
            let connect_follower = async || {
                let mut follower =
                    Session::connect(Arc::clone(&leader.connection), url, on_connect.clone()).await.ok()?;
                follower.read_with_only.clone_from(&leader.read_with_only);
                follower.start_transaction(&begin).await.ok()?;
                tokio::time::timeout(FOLLOWER_LOCK_TIMEOUT, plans.take_locks(&follower)).await.ok()?.ok()?;
                Some(follower)
            };
            let attempts = join_all((1..tables.len().min(MAX_SESSIONS)).map(|_| connect_follower())).await;
            followers.extend(attempts.into_iter().flatten());
        }
        Ok(Snapshot::with_writers([leader].into_iter().chain(followers), tables, writers))
    }
}

/// Writes the statements that begin a reading transaction. None of them takes a new snapshot, which happens at the
/// first query. So `lock` takes effect before the snapshot does.
fn begin_statements(connection: &ConnectionSettings, exported: Option<&str>, lock: Option<&str>) -> String {
    let mut statements = vec!["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY".to_owned()];
    if let Some(name) = exported {
        statements.push(format!("SET TRANSACTION SNAPSHOT {}", literal(name)));
    }
    // When this is off, the server refuses a read from which a policy could hide rows.
    statements.push(format!("SET LOCAL row_security = {}", connection.row_security));
    if let Some(lock) = lock {
        statements.push(lock.to_owned());
    }
    statements.join("; ")
}

/// Writes the statement that keeps tables from being truncated, altered or dropped. Writes to them are not blocked.
fn lock_statement(quoted_names: &[String]) -> Option<String> {
    if quoted_names.is_empty() {
        return None;
    }
    Some(format!("LOCK TABLE {} IN ACCESS SHARE MODE", quoted_names.join(", ")))
}

/// Returns the quoted names of the real tables among `tables` that the user may lock. A user with rights on only some
/// columns of a table may not.
async fn lockable_tables(session: &Session, tables: &[TableName]) -> Result<Vec<String>> {
    let (schemas, names) = parts(tables);
    let sql = format!(
        "{WITH_CHOSEN} SELECT name FROM chosen
        WHERE relkind IN ('r', 'p') AND pg_catalog.has_table_privilege(oid, 'SELECT') ORDER BY 1"
    );
    session.texts(&sql, &[&schemas, &names]).await
}

/// Returns the oids of the inheritance parents among `tables` whose children are all among them too. Such a parent
/// must be read with `ONLY`, or the children's rows would arrive twice.
async fn parents_with_all_children(session: &Session, tables: &[TableName]) -> Result<Vec<u32>> {
    const PARENTS: &str =
        "SELECT inhparent FROM pg_catalog.pg_inherits JOIN chosen ON oid = inhparent AND relkind = 'r'
        GROUP BY 1 HAVING bool_and(inhrelid IN (SELECT oid FROM chosen))";
    if tables.len() < 2 {
        return Ok(Vec::new());
    }
    query_oids(session, PARENTS, tables).await
}

/// Runs a SELECT of oids, in which `chosen` stands for the catalog's rows for `tables`.
async fn query_oids(session: &Session, select: &str, tables: &[TableName]) -> Result<Vec<u32>> {
    let (schemas, names) = parts(tables);
    let rows = session.rows(&format!("{WITH_CHOSEN} {select}"), &[&schemas, &names]).await?;
    rows.iter().map(|row| row.try_get(0).map_err(failed)).collect()
}
