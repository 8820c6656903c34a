//! Runs SQL with `psql`, and keeps the session for the next call, since a new one costs more than most statements.
//! A kept session is reset after each call, so that a test cannot tell it from a new one.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;

use tempfile::NamedTempFile;

use super::postgres::programs;

/// The line that follows the output of a script.
const END: &str = "-- end of the script --";

/// This does what the end of a session does. It also publishes the session's statistics, which rowferry reads.
const RESET: &str =
    "ROLLBACK; DISCARD ALL; DO $$ BEGIN PERFORM pg_catalog.pg_stat_force_next_flush(); END $$;";

/// These statements take effect only in new sessions, or need a database to have none.
const NEED_NEW_SESSIONS: [&str; 5] =
    ["ALTER DATABASE", "DROP DATABASE", "ALTER ROLE", "ALTER USER", "ALTER SYSTEM"];

static IDLE: Mutex<Vec<Session>> = Mutex::new(Vec::new());

struct Session {
    url: String,
    psql: Child,
    output: BufReader<ChildStdout>,
    /// Notices would fill a pipe that nobody reads, so they go to a file.
    errors: File,
}

pub(super) fn command(url: &str) -> Command {
    let mut psql = Command::new(programs().join("psql"));
    psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-P", "null=NULL", "-d", url]);
    psql.envs([("PGTZ", "UTC"), ("PGDATESTYLE", "ISO"), ("PGCLIENTENCODING", "UTF8")]);
    psql.envs([("PGSSLMODE", "disable"), ("PGGSSENCMODE", "disable")]);
    psql.stdin(Stdio::piped()).stdout(Stdio::piped());
    psql
}

/// Returns what the statements print, or else the error of the first that fails.
pub(super) fn run(url: &str, sql: &str) -> Result<String, String> {
    let needs_new_sessions = NEED_NEW_SESSIONS.iter().any(|statement| sql.contains(statement));
    if needs_new_sessions {
        IDLE.lock().unwrap().clear();
    }
    // In a file of its own, a statement with an open quote is an error, and cannot swallow what follows it.
    let mut script = NamedTempFile::new().unwrap();
    script.write_all(sql.as_bytes()).unwrap();
    let mut session = take_idle(url).unwrap_or_else(|| Session::open(url));
    let output = session.send(&format!("\\include '{}'\n{RESET}", script.path().display()))?;
    if !needs_new_sessions {
        IDLE.lock().unwrap().push(session);
    }
    Ok(output)
}

/// Ends the kept sessions of one database.
pub(super) fn close(url: &str) {
    IDLE.lock().unwrap().retain(|session| session.url != url);
}

fn take_idle(url: &str) -> Option<Session> {
    let mut idle = IDLE.lock().unwrap();
    let index = idle.iter().position(|session| session.url == url)?;
    let mut session = idle.swap_remove(index);
    drop(idle);
    // The test may have restarted the server in the meantime.
    session.send("SELECT;").is_ok().then_some(session)
}

impl Session {
    fn open(url: &str) -> Self {
        let errors = tempfile::tempfile().unwrap();
        let mut psql = command(url).stderr(errors.try_clone().unwrap()).spawn().unwrap();
        let output = BufReader::new(psql.stdout.take().unwrap());
        Self { url: url.into(), psql, output, errors }
    }

    fn send(&mut self, commands: &str) -> Result<String, String> {
        // If psql has ended, this write fails, and the end of its output says so below.
        let _ = writeln!(self.psql.stdin.as_mut().unwrap(), "{commands}\n\\echo '{END}'");
        let end = format!("{END}\n");
        let mut printed = String::new();
        while self.output.read_line(&mut printed).unwrap() > 0 {
            if let Some(output) = printed.strip_suffix(&end) {
                return Ok(output.into());
            }
        }
        let mut errors = Vec::new();
        self.errors.rewind().unwrap();
        self.errors.read_to_end(&mut errors).unwrap();
        Err(String::from_utf8_lossy(&errors).into())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // This closes psql's input first, which ends it.
        let _ = self.psql.wait();
    }
}
