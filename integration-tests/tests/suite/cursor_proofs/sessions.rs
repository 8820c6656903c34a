//! A client of a database that stays connected, so that a test can keep a transaction open.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::lab::{Database, Mysql, PASSWORD};

/// Dropping it rolls back.
pub(crate) struct Session {
    client: Child,
    output: BufReader<ChildStdout>,
}

impl Session {
    pub(crate) fn postgres(database: &Database) -> Self {
        let mut psql = Command::new(Path::new(&std::env::var("ROWFERRY_PG_BIN").unwrap()).join("psql"));
        Self::start(psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-d", &database.url()]))
    }

    pub(crate) fn mysql(database: &Mysql) -> Self {
        let mut client = Command::new("mysql");
        client.env("PATH", std::env::var("ROWFERRY_MYSQL_PATH").unwrap()).env("MYSQL_PWD", PASSWORD);
        client.args(["--no-defaults", "-NBn", "-h127.0.0.1", "-uowner"]);
        Self::start(client.arg(format!("-P{}", database.port)).arg(&database.name))
    }

    fn start(command: &mut Command) -> Self {
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(client.stdout.take().unwrap()), client }
    }

    /// Returns when the statements have ended.
    #[track_caller]
    pub(crate) fn sql(&mut self, sql: &str) {
        self.send(sql);
        self.wait();
    }

    pub(crate) fn send(&mut self, sql: &str) {
        writeln!(self.client.stdin.as_mut().unwrap(), "{sql};\nSELECT 'done';").unwrap();
    }

    /// Waits for the statements that were sent.
    #[track_caller]
    pub(crate) fn wait(&mut self) {
        assert!((&mut self.output).lines().any(|line| line.unwrap() == "done"), "a statement failed");
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.client.wait().unwrap();
    }
}
