//! One throwaway MariaDB, or MySQL, for the whole test binary. It is reached with the server's own client.
//! Its defaults are the careless ones that some servers have: no strict mode, MyISAM, latin1, a zone of +09:00.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::server::{PASSWORD, Server};

const SERVE: &str = r#"
PATH=$ROWFERRY_MYSQL_PATH:$PATH
printf '%s;\n' "CREATE USER owner IDENTIFIED BY '$(cat password)'" 'GRANT ALL ON *.* TO owner WITH GRANT OPTION' >init.sql
if command -v mariadbd >/dev/null && [ -z "$ROWFERRY_TEST_MYSQL" ]; then
    mariadb-install-db --no-defaults --datadir="$PWD/data" --tmpdir="$PWD" --skip-test-db >log 2>&1 || exit
    set -- mariadbd --no-defaults
else
    mysqld --no-defaults --initialize-insecure --datadir="$PWD/data" >log 2>&1 || exit
    set -- mysqld --no-defaults --mysqlx=off
fi
"$@" --datadir="$PWD/data" --socket="$PWD/socket" --tmpdir="$PWD" --bind-address=127.0.0.1 --port="$PORT" --init-file="$PWD/init.sql" \
    --skip-name-resolve --innodb-flush-log-at-trx-commit=0 --max-allowed-packet=64M --sql-mode= --default-time-zone=+09:00 \
    --log-bin=binlog --server-id=1 --binlog-format=ROW --binlog-row-metadata=FULL --sync-binlog=0 \
    --default-storage-engine=MyISAM --character-set-server=latin1 \
    --ssl-ca="$PWD/authority.crt" --ssl-cert="$PWD/server.crt" --ssl-key="$PWD/server.key" >>log 2>&1 &"#;

fn client(port: u16) -> Command {
    let path = std::env::var("ROWFERRY_MYSQL_PATH")
        .expect("run the tests with scripts/test, which installs MariaDB");
    let mut client = Command::new("mysql");
    client.env("PATH", path).env("MYSQL_PWD", PASSWORD);
    client.args([
        "--no-defaults",
        "-NBr",
        "--binary-mode",
        "--default-character-set=utf8mb4",
        "-h127.0.0.1",
        "-uowner",
        &format!("-P{port}"),
    ]);
    // Setting up TLS is most of the cost of MariaDB's client. MySQL's needs TLS to log in, and ignores this option.
    client.arg("--loose-skip-ssl");
    client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    client
}

pub(super) fn is_ready(port: u16) -> bool {
    client(port).args(["-e", "DO 1"]).output().unwrap().status.success()
}

pub(crate) fn server() -> &'static Server {
    static SERVER: LazyLock<Server> = LazyLock::new(|| Server::start(SERVE, "KILL", is_ready));
    &SERVER
}

pub(crate) struct Mysql {
    pub name: String,
    pub port: u16,
}

impl Mysql {
    pub(crate) fn new() -> Self {
        Self::at(server().port)
    }

    /// A new database in the server at this port.
    pub(crate) fn at(port: u16) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        Self { name: "mysql".into(), port }.sql(&format!("CREATE DATABASE {name} CHARACTER SET utf8mb4"));
        Self { name, port }
    }

    pub(crate) fn url(&self) -> String {
        self.url_at(self.port)
    }

    pub(crate) fn url_at(&self, port: u16) -> String {
        format!("mysql://owner:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }

    /// Rows on lines, columns between bars. The session is in UTC, reads standard quotes and `||`, and makes InnoDB tables.
    #[track_caller]
    pub(crate) fn sql(&self, sql: &str) -> String {
        const SESSION: &str = "SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT,ALLOW_INVALID_DATES', time_zone = '+00:00', default_storage_engine = InnoDB;";
        let mut client = client(self.port).arg(&self.name).spawn().unwrap();
        let sent = client
            .stdin
            .take()
            .unwrap()
            .write_all(format!("{SESSION}\n{}", sql.trim_start_matches(';')).as_bytes());
        let output = client.wait_with_output().unwrap();
        assert!(output.status.success() && sent.is_ok(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').replace('\t', "|")
    }
}
