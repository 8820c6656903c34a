//! Extracts, cursors and loads through PgBouncer.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::lab::{Database, Lab, PASSWORD, eventually, free_port, server};

/// PgBouncer refuses to run as root.
const NOBODY: u32 = 65534;

/// A pooler in front of the lab's PostgreSQL.
struct Pooler {
    port: u16,
    /// It ends the pooler when its input is closed, which also happens when the test binary dies.
    shell: Child,
    _folder: tempfile::TempDir,
}

impl Pooler {
    /// Its pool hands out server connections in turn, so a session that lets go of one gets another.
    fn start(mode: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users.txt\npool_mode = {mode}\n\
             server_round_robin = 1\nmin_pool_size = 3\n",
            server().port
        );
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        std::fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
        std::fs::write(folder.path().join("users.txt"), format!("\"owner\" \"{PASSWORD}\"\n")).unwrap();

        let program = std::env::var("ROWFERRY_PGBOUNCER").unwrap_or_else(|_| "/usr/sbin/pgbouncer".into());
        assert!(std::fs::exists(&program).unwrap(), "there is no {program}; run the tests with scripts/test");
        // That user may have no way into the program's own folder.
        std::fs::copy(program, folder.path().join("pgbouncer")).unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", "./pgbouncer -q pgbouncer.ini & read -r _; kill -KILL $!; wait"])
            .current_dir(&folder);
        if folder.path().metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        let shell = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        eventually("PgBouncer to start", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        Self { port, shell, _folder: folder }
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        self.shell.wait().unwrap();
    }
}

#[test]
fn on_connect_holds_for_a_whole_step_and_for_no_other_client_in_either_mode() {
    for mode in ["session", "transaction"] {
        let lab = Lab::new();
        let pooler = Pooler::start(mode);
        let pooled = |database: &Database| {
            let url = database.url_at(pooler.port);
            format!(
                "{{ url: '{url}', writable: true, on_connect: \"SET search_path = tenant; SET app.site = 'north'\" }}"
            )
        };
        lab.declare(&format!("a: {}\nb: {}", pooled(&lab.source), pooled(&lab.target)));
        lab.source.sql(
            "CREATE SCHEMA tenant; CREATE TABLE tenant.t (id int PRIMARY KEY, tags text[]); INSERT INTO tenant.t VALUES (1, '{a}');
            CREATE VIEW tenant.site AS SELECT current_setting('app.site', true) AS name;
            CREATE TABLE public.t AS SELECT 99 AS id",
        );
        lab.target.sql(
            "CREATE SCHEMA tenant; CREATE TABLE tenant.added (id int, tags text[], site text DEFAULT current_setting('app.site', true))",
        );
        let job = "- { transfer: all, from: a, tables: ['*'] }\n- { load: copy, to: b, type: replace }
- { transfer: new, from: a, table: t, cursor: id }\n- { load: added, to: b, type: insert }\n- { load: merged, to: b, type: upsert }";
        lab.run(job).succeeded();
        lab.source.sql("INSERT INTO tenant.t VALUES (2, NULL)");
        lab.run(job).succeeded();
        assert_eq!(
            lab.target.sql("SELECT * FROM tenant.added ORDER BY id"),
            "1|{a}|north\n2|NULL|north",
            "{mode}"
        );
        assert_eq!(lab.target.sql("SELECT name FROM tenant.site"), "north");
        for table in ["t", "merged"] {
            assert_eq!(lab.target.dump(&format!("TABLE tenant.{table}")), lab.source.dump("TABLE tenant.t"));
        }

        let other_client = Database { name: lab.source.name.clone(), port: pooler.port };
        assert_eq!(other_client.sql(&"SELECT id FROM t;".repeat(8)), ["99"; 8].join("\n"), "{mode}");
    }
}
