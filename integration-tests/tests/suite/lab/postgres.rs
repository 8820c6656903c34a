//! One throwaway PostgreSQL for the whole test binary, with TLS and passwords. It is reached with
//! `psql`, which shares no code with rowferry.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use super::server::{PASSWORD, Server};
use super::{eventually, psql};

/// This script makes the folder `data`. The owner's password is [`PASSWORD`], stored as a SCRAM verifier with 2 rounds
/// of hashing in place of 4,096, which every login would repeat.
pub(super) const INITDB: &str = r#"
echo 'SCRAM-SHA-256$2:cm93ZmVycnk=$fSuwUlO2feu2JSZAks67EjXSVFayDNlwhVc2+qcklLM=:+BUW+szjbeOnuvOl7xgwzA64lUcEbBbqmQhOd99KcnQ=' >verifier
"$ROWFERRY_PG_BIN/initdb" -D data -U owner --pwfile verifier -A scram-sha-256 -E UTF8 --no-locale --no-sync"#;

/// Autovacuum is off because it would visit each of the hundreds of databases every minute.
const SERVE: &str = r#"
"$ROWFERRY_PG_BIN/postgres" -D data -h 127.0.0.1 -p "$PORT" -k '' -F -c max_connections=200 -c timezone=Asia/Tokyo -c datestyle=German \
    -c autovacuum=off -c jit=off -c full_page_writes=off -c shared_buffers=32MB \
    -c wal_level=logical -c max_replication_slots=40 -c max_wal_senders=40 -c ssl=on -c ssl_cert_file=../server.crt -c ssl_key_file=../server.key >>log 2>&1 &"#;

pub(super) fn programs() -> PathBuf {
    std::env::var("ROWFERRY_PG_BIN")
        .expect("run the tests with scripts/test, which installs PostgreSQL")
        .into()
}

pub(super) fn is_ready(port: u16) -> bool {
    let mut check = Command::new(programs().join("pg_isready"));
    check.args(["-q", "-h", "127.0.0.1", "-p", &port.to_string()]).status().unwrap().success()
}

pub(crate) fn server() -> &'static Server {
    static SERVER: LazyLock<Server> =
        LazyLock::new(|| Server::start(&format!("{INITDB} >log 2>&1 || exit{SERVE}"), "QUIT", is_ready));
    &SERVER
}

pub(crate) struct Database {
    pub name: String,
    pub port: u16,
}

/// An open transaction. Dropping it rolls back.
pub(crate) struct Holding(Child);

impl Drop for Holding {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

/// Slots are the whole server's, and few.
impl Drop for Database {
    fn drop(&mut self) {
        const DROP: &str = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database() AND NOT active";
        let _ = psql::run(&self.url(), DROP);
        psql::close(&self.url());
    }
}

impl Database {
    pub(crate) fn new() -> Self {
        Self::at(server().port)
    }

    /// A new database in the server at this port.
    pub(crate) fn at(port: u16) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut database = Self { name: "postgres".into(), port };
        // The default strategy writes the whole template to the WAL, which every running journal then has to read.
        database.sql(&format!("CREATE DATABASE {name} STRATEGY FILE_COPY"));
        database.name = name;
        database
    }

    pub(crate) fn url(&self) -> String {
        self.url_at(self.port)
    }

    pub(crate) fn url_at(&self, port: u16) -> String {
        format!("postgres://owner:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }

    /// Rows on lines, columns between bars.
    #[track_caller]
    pub(crate) fn sql(&self, sql: &str) -> String {
        match psql::run(&self.url(), sql) {
            Ok(output) => output.trim_end_matches('\n').into(),
            Err(error) => panic!("{error}"),
        }
    }

    /// Every value of a query's rows as the server spells it, in a fixed order.
    #[track_caller]
    pub(crate) fn dump(&self, query: &str) -> Vec<String> {
        let rows =
            self.sql(&format!("SELECT to_json(whole::text) FROM ({query}) whole ORDER BY whole::text"));
        rows.lines().map(Into::into).collect()
    }

    /// The same for rows in JSON, read as rows of `table`.
    #[track_caller]
    pub(crate) fn dump_json(&self, table: &str, rows: &Value) -> Vec<String> {
        self.dump(&format!("SELECT * FROM json_populate_recordset(NULL::{table}, $rows${rows}$rows$)"))
    }

    /// The columns with their types and NOT NULLs, then the primary key.
    pub(crate) fn definition(&self, table: &str) -> String {
        self.sql(&format!(
            "SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod) || CASE WHEN attnotnull THEN ' not null' ELSE '' END, ', ' ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0;
             SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = '{table}'::regclass AND contype = 'p'"
        ))
    }

    pub(crate) fn has_table(&self, table: &str) -> bool {
        self.sql(&format!("SELECT to_regclass('{table}')")) != "NULL"
    }

    /// Keeps everyone else out of a table.
    pub(crate) fn lock(&self, table: &str) -> Holding {
        let mut psql = psql::command(&self.url()).spawn().unwrap();
        writeln!(psql.stdin.as_mut().unwrap(), "BEGIN; LOCK {table}; SELECT 'held';").unwrap();
        assert_eq!(BufReader::new(psql.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "held");
        Holding(psql)
    }

    /// Waits until exactly this many of rowferry's sessions wait for a lock.
    pub(crate) fn await_blocked(&self, sessions: usize) {
        const BLOCKED: &str = "SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database() AND application_name = 'rowferry' AND wait_event_type = 'Lock'";
        eventually("sessions to block", || (self.sql(BLOCKED) == sessions.to_string()).then_some(()));
    }
}
