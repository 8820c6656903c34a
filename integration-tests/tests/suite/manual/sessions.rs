//! The pages' `sh` blocks, typed into a shell with only their hosts, ports, folders and placeholders changed.
//! `deploy/trial` runs those that need systemd.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{fenced, root, shop};
use crate::lab::{Bucket, Database, Lab, PASSWORD, binary, eventually, free_port, server};

/// The pages' `sleep` stands for a wait until the coordinator has written its profile.
const PRELUDE: &str = r"set -euo pipefail
trap 'set +e; exec 2>/dev/null; kill -KILL $(jobs -p); wait' EXIT
sleep() { until [ -s hub/admin.yaml ]; do kill -0 $!; [ $SECONDS -lt 120 ]; command sleep 0.025; done; }";

/// Where the lab's own commands look for the coordinator.
const DATA: (&str, &str) = ("/var/lib/rowferry", "hub");

/// All of a page's blocks in a language, so that a new one cannot go unnoticed.
fn blocks<const N: usize>(page: &str, language: &str) -> [String; N] {
    let found = fenced(&std::fs::read_to_string(root().join(page)).unwrap(), language);
    found.try_into().unwrap_or_else(|found| panic!("expected {N} blocks in {page}: {found:#?}"))
}

/// A bash in the lab's folder, which logs to `shell.log`. What it has started ends with its input.
struct Shell {
    bash: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    fn open(lab: &Lab) -> Self {
        let variable = |name: &str| std::env::var(name).expect("run the tests with scripts/test");
        let programs: [PathBuf; 3] =
            [binary(), variable("ROWFERRY_PYTHON").into(), variable("ROWFERRY_GRPCURL").into()];
        let folders = programs.map(|program| program.parent().unwrap().display().to_string());
        let mut bash = Command::new("bash")
            .env_clear()
            .env("PATH", format!("{}:{}", folders.join(":"), variable("PATH")))
            // Without an index, pip only confirms that the tests have the packages that a page names.
            .envs([("PASSWORD", PASSWORD), ("ROWFERRY_LISTEN", "127.0.0.1:0"), ("PIP_NO_INDEX", "1")])
            .current_dir(lab.path(""))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(lab.path("shell.log")).unwrap())
            .spawn()
            .unwrap();
        let output = BufReader::new(bash.stdout.take().unwrap());
        let mut shell = Self { bash, output };
        shell.run(PRELUDE, &[]);
        shell
    }

    /// Gives the block's output. Every command must succeed, and every change must apply, so that no host
    /// that a page has renamed is dialled.
    #[track_caller]
    fn run(&mut self, block: &str, changes: &[(&str, &str)]) -> String {
        let mut script = block.to_owned();
        for &(written, here) in changes {
            assert!(script.contains(written), "no `{written}` in: {block}");
            script = script.replace(written, here);
        }
        let typed = format!("{{ {script}\n}} </dev/null\nprintf '\\0'\n");
        self.bash.stdin.as_mut().unwrap().write_all(typed.as_bytes()).unwrap();
        let mut bytes = Vec::new();
        self.output.read_until(0, &mut bytes).unwrap();
        let output = String::from_utf8(bytes).unwrap();
        assert!(output.ends_with('\0'), "this failed:\n{block}\n{output}");
        assert!(!output.contains(PASSWORD), "a password was shown: {output}");
        output.trim_end_matches(['\0', '\n']).to_owned()
    }

    /// For a service that its page leaves in the foreground.
    #[track_caller]
    fn start(&mut self, block: &str, changes: &[(&str, &str)]) {
        self.run(&format!("{} &", block.trim_end()), changes);
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.bash.wait();
    }
}

#[test]
fn a_fleet_is_set_up_runs_a_job_repairs_its_target_and_is_backed_up() {
    let [coordinator, agent] = blocks("docs/fleet.md", "sh");
    let [_, _, _, first_job, _, _, backup] = blocks("docs/deploy.md", "sh");
    let [verify] = blocks("docs/verify.md", "sh");
    let [job, _] = blocks("README.md", "yaml");
    let (lab, address) = (shop(), format!("127.0.0.1:{}", free_port()));
    lab.write("hub/connections.yaml", lab.read("connections.yaml"));
    lab.write("branch/connections.yaml", lab.read("connections.yaml"));
    lab.write("job.yaml", job);

    let mut shell = Shell::open(&lab);
    let address = address.as_str();
    let invite =
        shell.run(&coordinator, &[DATA, ("0.0.0.0:7420", address), ("hub.example.com:7420", address)]);
    shell.start(&agent, &[("/var/lib/rowferry-agent", "branch"), ("INVITE", invite.as_str())]);
    lab.await_agent("branch-7", true);
    shell.run(&first_job, &[]);
    assert_eq!(lab.target.sql("TABLE dim_customer"), "1|Ada|Ulm");

    let (compare, repair) = verify.split_once('\n').unwrap();
    shell.run(compare, &[]);
    lab.target.sql("UPDATE dim_customer SET city = 'Bonn'");
    shell.run(repair, &[]);
    assert_eq!(lab.target.sql("TABLE dim_customer"), "1|Ada|Ulm");

    shell.run(&backup, &[DATA, ("/var/backups/", "")]);
    assert_eq!(lab.read("rowferry-monday/authority.pem"), lab.read("hub/authority.pem"));
}

/// The stores of the walk-through, each with a database of its own.
struct Stores {
    shell: Shell,
    lab: Lab,
    shops: [Database; 2],
    start_agent: String,
}

impl Stores {
    /// Starts the agent of `store-001` or `store-002` in this folder, and returns its process id.
    fn start(&mut self, store: usize, folder: &str, invite: &str) -> String {
        let name = format!("store-00{store}");
        let shop = format!("shop: {{ url: '{}', journal: true }}", self.shops[store - 1].url());
        self.lab.write(&format!("{folder}/connections.yaml"), shop);
        let changes = [("/var/lib/rowferry-agent", folder), ("INVITE", invite), ("store-001", &name)];
        self.shell.start(&self.start_agent, &changes);
        self.lab.await_agent(&name, true);
        self.shell.run("echo $!", &[])
    }

    fn kill(&mut self, process: &str) {
        // The shell would otherwise log the command line of the killed agent, with its invite.
        self.shell.run(&format!("{{ kill -KILL {process}; wait {process} || true; }} 2>/dev/null"), &[]);
        self.lab.await_agent("store-001", false);
    }

    /// Waits until the warehouse has these sales, each as its store's number and its id.
    #[track_caller]
    fn await_sales(&self, expected: &str) {
        let sales = "SELECT string_agg(right(_agent, 1) || '.' || id, ' ' ORDER BY _agent, id) FROM sale";
        let has_table = || self.lab.target.sql("SELECT to_regclass('sale') IS NOT NULL") == "t";
        eventually(expected, || (has_table() && self.lab.target.sql(sales) == expected).then_some(()));
    }
}

#[test]
fn a_chain_of_stores_is_set_up_and_goes_through_the_runbook() {
    let [coordinator, start_agent, apply] = blocks("docs/many-sites.md", "sh");
    let [_, _, job] = blocks("docs/many-sites.md", "yaml");
    let [look, restored, upgraded, replaced, dark, closed, dropped] = blocks("docs/runbook.md", "sh");
    let [status] = blocks("docs/sites.md", "sh");
    let lab = shop();
    lab.write("hub/connections.yaml", lab.read("connections.yaml"));
    lab.write("sales.yaml", &job);
    let shops = [Database::new(), Database::new()];
    for shop in &shops {
        shop.sql(super::SHOP);
    }
    let mut shell = Shell::open(&lab);
    let address = format!("127.0.0.1:{}", free_port());
    let invite =
        shell.run(&coordinator, &[DATA, ("0.0.0.0:7420", &address), ("hub.example.com:7420", &address)]);
    let mut stores = Stores { shell, lab, shops, start_agent };
    let first = stores.start(1, "first", &invite);
    stores.shell.run(&apply, &[]);
    stores.await_sales("1.1");
    stores.start(2, "second", &invite);
    stores.await_sales("1.1 2.1");
    assert!(stores.shell.run(&status, &[]).contains("store-002"));
    stores.shell.run(&look, &[]);

    // The first store goes dark, and gets a new computer. Its database has gone on meanwhile.
    stores.kill(&first);
    stores.shops[0].sql("INSERT INTO sale VALUES (2, 1)");
    let invite = stores.shell.run(&replaced, &[]);
    let replacement = stores.start(1, "replacement", &invite);
    stores.await_sales("1.1 1.2 2.1");
    stores.shell.run(&dark, &[]);

    // It is restored from a dump, which has neither the last sale nor the replication slot.
    stores.kill(&replacement);
    let own_slots = "FROM pg_replication_slots WHERE database = current_database()";
    eventually("the slot to be free", || {
        (stores.shops[0].sql(&format!("SELECT count(*) {own_slots} AND active")) == "0").then_some(())
    });
    stores.shops[0].sql(&format!("SELECT pg_drop_replication_slot(slot_name) {own_slots}"));
    stores.shops[0].sql("DELETE FROM sale WHERE id = 2");
    stores.start(1, "replacement", &invite);
    let error = stores.lab.await_site("store-001", "stopped")["error"].clone();
    assert_eq!(error["command"], restored.trim());
    stores.shops[1].sql("INSERT INTO sale VALUES (2, 1)");
    stores.await_sales("1.1 1.2 2.1 2.2");
    stores.shell.run(&restored, &[]);
    stores.await_sales("1.1 2.1 2.2");

    stores.shops[0].sql("ALTER TABLE sale ADD tip int; INSERT INTO sale VALUES (3, 1, 1)");
    stores.shell.run(&upgraded, &[]);
    stores.await_sales("1.1 1.3 2.1 2.2");

    stores.lab.target.sql("DROP TABLE sale");
    stores.shops[1].sql("INSERT INTO sale VALUES (3, 1)");
    stores.lab.await_site("store-002", "stopped");
    stores.shell.run(&dropped, &[]);
    stores.await_sales("1.1 1.3 2.1 2.2 2.3");

    stores.shell.run(&closed, &[]);
    assert_eq!(stores.shops[1].sql(&format!("SELECT count(*) {own_slots}")), "0");
    stores.shops[0].sql("INSERT INTO sale VALUES (4, 1)");
    stores.await_sales("1.1 1.3 1.4 2.1 2.2 2.3");
}

#[test]
fn python_runs_a_job_and_grpcurl_lists_that_run() {
    let [python, grpcurl] = blocks("docs/api.md", "sh");
    let lab = Lab::fleet(&[]);
    lab.write("files/in.csv", "id\n7\n");
    lab.write_job(
        "- { transfer: read, from: files, files: in.csv }\n- { load: t, to: target, type: replace }",
    );
    lab.write("authority.crt", lab.read("hub/authority.crt"));
    std::os::unix::fs::symlink(root().join("examples"), lab.path("examples")).unwrap();

    let mut shell = Shell::open(&lab);
    shell.run(&python, &[DATA]);
    assert_eq!(lab.target.sql("TABLE t"), "7");
    shell.run("export ROWFERRY_PROFILE=hub/admin.yaml", &[]);
    let answers = shell.run(&grpcurl, &[("localhost:7420", format!("localhost:{}", lab.port).as_str())]);
    for words in ["rowferry.v1.CoordinatorService", "idempotency_key", "\"SERVING\"", "RUN_STATE_SUCCEEDED"] {
        assert!(answers.contains(words), "no {words} in: {answers}");
    }
}

/// The page's first block is the demo, which `console.rs` runs and visits.
#[test]
fn a_coordinator_with_a_console_gives_out_a_token() {
    let [_, coordinator] = blocks("docs/console.md", "sh");
    let lab = Lab::new();
    let mut shell = Shell::open(&lab);
    let token = shell.run(&coordinator, &[DATA, ("127.0.0.1:7421", "127.0.0.1:0")]);
    let mut list = lab.command(&["runs", "list", "--token", &token]);
    Lab::finish(list.env_remove("ROWFERRY_PROFILE").spawn().unwrap()).succeeded();
}

#[test]
fn a_state_moves_and_a_standby_takes_it_over() {
    let [moving, standby] = blocks("docs/scaling.md", "sh");
    let (mut lab, state, bucket) = (Lab::fleet(&[]), Database::new(), Bucket::new());
    lab.write_job("- { transfer: read, from: source, table: t }\n- { load: t, to: target, type: replace }");
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let database = format!("owner:${{PASSWORD}}@127.0.0.1:{}/{}", server().port, state.name);
    let work = format!("'{}'", bucket.work());
    let stores = [("rowferry:${PASSWORD}@db/rowferry", database.as_str()), ("s3://etl/work", work.as_str())];

    let mut shell = Shell::open(&lab);
    lab.kill("hub");
    shell.run(&moving, &[DATA, stores[0], stores[1]]);

    let spare = format!("127.0.0.1:{}", free_port());
    let both = format!("127.0.0.1:{},{spare}", lab.port);
    lab.start_coordinator_with(&["--state", &state.url(), "--work", &bucket.work(), "--advertise", &both]);
    lab.write("spare/authority.pem", lab.read("hub/authority.pem"));
    lab.write("spare/connections.yaml", lab.read("connections.yaml"));
    let hosts = [("0.0.0.0:7420", spare.as_str()), ("hub-a:7420,hub-b:7420", both.as_str())];
    shell.start(&standby, &[(DATA.0, "spare"), hosts[0], hosts[1], stores[0], stores[1]]);
    lab.await_log("shell", "standing by");

    lab.kill("hub");
    lab.await_log("shell", "listening on");
    lab.source.sql("CREATE TABLE t AS SELECT 7 AS id");
    lab.cli(&["start", "job", "--wait"]).succeeded();
    assert_eq!(lab.target.sql("TABLE t"), "7");
}
