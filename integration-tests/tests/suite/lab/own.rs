//! Database servers that belong to one test, which may stop, crash, back up and restore them.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::server::{NOBODY, PASSWORD};
use super::{Database, Mysql, eventually, free_port, mysql, postgres};

const SERVE_POSTGRES: &str = r#""$ROWFERRY_PG_BIN/postgres" -D data -h 127.0.0.1 -p "$PORT" -k '' -F -c wal_level=logical -c shared_buffers=16MB"#;

const CHOOSE_MYSQL: &str = r#"
PATH=$ROWFERRY_MYSQL_PATH:$PATH
if command -v mariadbd >/dev/null && [ -z "$ROWFERRY_TEST_MYSQL" ]; then
    install='mariadb-install-db --no-defaults --skip-test-db'
    serve='mariadbd --no-defaults'
else
    install='mysqld --no-defaults --initialize-insecure'
    serve='mysqld --no-defaults --mysqlx=off'
fi
"#;
const MAKE_MYSQL: &str = r#"
printf '%s;\n' 'SET sql_log_bin = 0' "CREATE USER IF NOT EXISTS owner IDENTIFIED BY '$(cat password)'" 'GRANT ALL ON *.* TO owner WITH GRANT OPTION' >init.sql
$install --datadir="$PWD/data" --tmpdir="$PWD" --innodb-log-file-size=8M"#;
const SERVE_MYSQL: &str = r#"$serve --datadir="$PWD/data" --socket="$PWD/socket" --tmpdir="$PWD" --bind-address=127.0.0.1 --port="$PORT" \
    --init-file="$PWD/init.sql" --skip-name-resolve --innodb-log-file-size=8M --log-bin=binlog --server-id=1 --binlog-format=ROW --binlog-row-metadata=FULL"#;

/// A server with one database, whose methods it has too. It keeps its port for life.
pub(crate) struct Own<D> {
    pub database: D,
    process: Process,
}

pub(crate) type OwnPostgres = Own<Database>;
pub(crate) type OwnMysql = Own<Mysql>;

struct Process {
    folder: tempfile::TempDir,
    port: u16,
    serve: String,
    is_ready: fn(u16) -> bool,
    stop_signal: &'static str,
    crash_signal: &'static str,
    /// It sends the server the signal that it reads, or else ends it when the test binary ends.
    shell: Option<Child>,
}

impl OwnPostgres {
    /// `flags` are added to the server's command line.
    pub(crate) fn new(flags: &str) -> Self {
        let serve = format!("{SERVE_POSTGRES} {flags}");
        let process = Process::new(postgres::INITDB, serve, postgres::is_ready, "INT", "QUIT");
        let database = Database::at(process.port);
        Self { process, database }
    }
}

impl OwnMysql {
    /// `flags` are added to the server's command line.
    pub(crate) fn new(flags: &str) -> Self {
        let make = format!("{CHOOSE_MYSQL}{MAKE_MYSQL}");
        let serve = format!("{CHOOSE_MYSQL}{SERVE_MYSQL} {flags}");
        let process = Process::new(&make, serve, mysql::is_ready, "TERM", "KILL");
        let database = Mysql::at(process.port);
        Self { process, database }
    }
}

impl<D> std::ops::Deref for Own<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.database
    }
}

#[allow(dead_code, reason = "not every kind of server needs every method")]
impl<D> Own<D> {
    pub(crate) fn restart(&mut self) {
        self.while_stopped("true");
    }

    /// Ends the server without a checkpoint, and lets it recover.
    pub(crate) fn crash(&mut self) {
        self.process.end(self.process.crash_signal);
        self.process.start();
    }

    /// Copies the stopped server's data folder.
    pub(crate) fn back_up(&mut self) {
        self.while_stopped("rm -rf backup && cp -a data backup");
    }

    /// Puts that copy back.
    pub(crate) fn restore(&mut self) {
        self.while_stopped("rm -rf data && cp -a backup data");
    }

    /// Runs a shell script as the server's user, beside the folder `data`.
    pub(crate) fn while_stopped(&mut self, script: &str) {
        self.process.end(self.process.stop_signal);
        self.process.run(script);
        self.process.start();
    }
}

impl Process {
    fn new(
        make: &str,
        serve: String,
        is_ready: fn(u16) -> bool,
        stop_signal: &'static str,
        crash_signal: &'static str,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("password"), PASSWORD).unwrap();
        chown(folder.path(), user_for_servers(), None).unwrap();
        let mut process =
            Self { folder, port: free_port(), serve, is_ready, stop_signal, crash_signal, shell: None };
        process.run(make);
        process.start();
        process
    }

    fn command(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(self.folder.path());
        shell.env("PORT", self.port.to_string()).env("HOME", self.folder.path());
        // A test may build locales there with `localedef`.
        shell.env("LOCPATH", self.folder.path());
        if let Some(user) = user_for_servers() {
            shell.uid(user).gid(user);
        }
        shell
    }

    fn run(&self, script: &str) {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn log(&self) -> PathBuf {
        self.folder.path().join("log")
    }

    fn start(&mut self) {
        let script = format!(
            "{} >>log 2>&1 &\nread -r signal; kill -\"${{signal:-{}}}\" $!; wait",
            self.serve, self.crash_signal
        );
        let mut command = self.command(&script);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        self.shell = Some(command.spawn().unwrap());
        eventually("a server to start", || (self.is_ready)(self.port).then_some(()));
    }

    fn end(&mut self, signal: &str) {
        if let Some(mut shell) = self.shell.take() {
            writeln!(shell.stdin.as_mut().unwrap(), "{signal}").unwrap();
            shell.wait().unwrap();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end(self.crash_signal);
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.log()).unwrap_or_default();
            let last_lines: Vec<&str> = log.lines().rev().take(10).collect();
            eprintln!("--- the server's log, newest first\n{}", last_lines.join("\n"));
        }
    }
}

/// The servers refuse to run as root.
fn user_for_servers() -> Option<u32> {
    let is_root = Path::new("/proc/self").metadata().unwrap().uid() == 0;
    is_root.then_some(NOBODY)
}
