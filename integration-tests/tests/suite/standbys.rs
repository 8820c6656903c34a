//! State in PostgreSQL, work tables in a bucket, and a second coordinator that waits for its turn.

use crate::lab::{Bucket, Database, Lab, eventually, free_port};

const ROWS: &str = "CREATE TABLE t (id int PRIMARY KEY, name text); INSERT INTO t SELECT n, md5(n::text) FROM generate_series(1, 5000) n";

/// The coordinators `hub` and `spare`.
struct Pair {
    lab: Lab,
    state: Database,
    bucket: Bucket,
    addresses: [String; 2],
}

impl Pair {
    fn start() -> Self {
        let addresses = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let mut pair = Self { lab: Lab::new(), state: Database::new(), bucket: Bucket::new(), addresses };
        pair.lab.source.sql(ROWS);
        pair.lab.target.sql("CREATE TABLE t (id int, name text)");
        pair.spawn("hub");
        pair.lab.await_agent("local", true);
        pair.lab.write("spare/authority.pem", pair.lab.read("hub/authority.pem"));
        pair.spawn("spare");
        pair.lab.await_log("spare", "standing by");
        pair
    }

    fn spawn(&mut self, name: &str) {
        let (listen, both) = (&self.addresses[usize::from(name == "spare")], self.addresses.join(","));
        let (state, work) = (self.state.url(), self.bucket.work());
        let own = ["coordinator", "--data", name, "--listen", listen, "--connections", "connections.yaml"];
        self.lab
            .spawn(name, &[&own[..], &["--advertise", &both, "--state", &state, "--work", &work]].concat());
    }

    fn check_loaded_once(&self) {
        assert_eq!(self.lab.target.dump("TABLE t"), self.lab.source.dump("TABLE t"));
        eventually("work tables to go", || (self.bucket.keys() == ["work/owner.json"]).then_some(()));
    }
}

#[test]
fn the_standby_finishes_the_run_of_a_killed_leader() {
    let mut pair = Pair::start();
    let profile = pair.lab.read("hub/admin.yaml");
    assert!(pair.addresses.iter().all(|address| profile.matches(address.as_str()).count() == 1));
    pair.lab.join("ship", &[]);
    let (unread, unwritten) = (pair.lab.source.lock("t"), pair.lab.target.lock("t"));
    let run = pair.lab.start(
        "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: insert }",
    );
    let watch = pair.lab.command(&["runs", "watch", &run, "--json"]).spawn().unwrap();
    pair.lab.source.await_blocked(1);
    // The watch outlasts a coordinator only once it has reached one, so a later command must have got through first.
    pair.lab.await_step(&run, "read", |step| step["state"] == "running");
    pair.lab.kill("hub");
    pair.lab.await_log("spare", "listening on");

    // And back again, in the middle of the load.
    pair.spawn("hub");
    pair.lab.await_log("hub", "standing by");
    drop(unread);
    pair.lab.target.await_blocked(1);
    pair.lab.kill("spare");
    drop(unwritten);

    let ran = Lab::finish(watch).succeeded();
    assert_eq!(ran.step("read")["attempts"], 1);
    assert!(pair.lab.read("hub.log").contains("taking over"));
    pair.check_loaded_once();
}

#[test]
fn a_frozen_leader_that_wakes_changes_nothing() {
    let mut pair = Pair::start();
    let unread = pair.lab.source.lock("t");
    let run = pair
        .lab
        .start("- { transfer: read, from: source, table: t }\n- { load: t, to: target, type: insert }");
    pair.lab.source.await_blocked(1);
    pair.lab.signal("hub", "STOP");
    drop(unread);
    pair.lab.await_log("spare", "listening on");
    pair.lab.watch(&run).succeeded();

    let state = |pair: &Pair| {
        ["runs", "streams", "schedules", "audit"]
            .map(|table| pair.state.dump(&format!("TABLE rowferry.{table}")))
    };
    let (before, old) = (state(&pair), format!("https://{}", pair.addresses[0]));
    let late = pair.lab.command(&["start", "job", "--coordinator", &old]).spawn().unwrap();
    pair.lab.signal("hub", "CONT");
    assert_eq!(pair.lab.await_exit("hub"), Some(1));
    assert_eq!(Lab::finish(late).status, Some(1));
    assert!(pair.lab.read("hub.log").contains("a standby has taken over"));
    assert_eq!(state(&pair), before);
    assert_eq!(pair.lab.target.dump("TABLE t"), pair.lab.source.dump("TABLE t"));
}

#[test]
fn a_coordinator_that_would_do_harm_does_not_start() {
    let pair = Pair::start();
    let (lab, state, work, other) = (&pair.lab, pair.state.url(), pair.bucket.work(), Database::new().url());
    let start = |data, more: &[&str]| {
        lab.cli(&[&["coordinator", "--data", data, "--listen", "127.0.0.1:0"], more].concat())
    };
    start("stranger", &["--state", &state, "--work", &work]).failed(2, &["copy that one's authority.pem"]);
    lab.write("third/authority.pem", lab.read("hub/authority.pem"));
    start("third", &["--state", &other, "--work", &work]).failed(2, &["another state"]);
    start("third", &["--work", &work]).failed(2, &["pass --state"]);
    start("third", &["--state", &state, "--work", &work, "--advertise", "hub-a,hub-b"])
        .failed(2, &["HOST:PORT"]);
    start("third", &["--work", "third/work"]).failed(2, &["private work folder"]);
    start("third", &["--state", "mysql://127.0.0.1/db"]).failed(2, &["postgres://"]);
    start("third", &["--state", &other, "--work", &work.replace("test-", "none-")])
        .failed(2, &["bucket does not exist"]);
    pair.bucket.put("lake/2026/sales.csv", "id");
    start("third", &["--state", &other, "--work", &work.replace("/work", "/lake")])
        .failed(2, &["a prefix or folder of its own"]);
    start("third", &["--state", &state]).failed(2, &["the same --work"]);
}

#[test]
fn a_move_takes_positions_backlogs_and_agents_along() {
    let (mut lab, state, bucket) = (Lab::fleet(&["ship"]), Database::new(), Bucket::new());
    lab.source.sql(ROWS);
    lab.target.sql("CREATE TABLE t (id int, name text CONSTRAINT never CHECK (false))");
    lab.run_on_fleet("- { transfer: read, agent: ship, from: source, table: t, cursor: id }\n- { load: t, to: target, type: insert }")
        .failed(1, &["never"]);
    let flags = ["--state", &state.url(), "--work", &bucket.work()];
    let with_flags = |lab: &Lab, command| lab.cli(&[&[command, "--data", "hub"], &flags[..]].concat());
    with_flags(&lab, "move").failed(1, &["another rowferry process"]);
    lab.kill("hub");
    with_flags(&lab, "coordinator").failed(2, &["rowferry move"]);

    let start = |lab: &Lab, more: &[&str]| {
        lab.cli(&[&["coordinator", "--data", "hub", "--listen", "127.0.0.1:0"], more].concat())
    };
    lab.cli(&[&["move", "--data", "hub"], &flags[..2]].concat()).succeeded();
    start(&lab, &[]).failed(2, &["pass --state"]);
    start(&lab, &["--state", &Database::new().url()]).failed(2, &["another state"]);
    with_flags(&lab, "move").succeeded();
    start(&lab, &flags[..2]).failed(2, &["pass --work"]);
    start(&lab, &[&flags[..2], &["--work", "empty"]].concat()).failed(2, &["not where it looks now"]);

    lab.start_coordinator_with(&flags);
    lab.source.sql(
        "UPDATE t SET name = 'not read again' WHERE id < 5000; INSERT INTO t VALUES (5001, md5('5001'))",
    );
    lab.target.sql("ALTER TABLE t DROP CONSTRAINT never");
    lab.cli(&["start", "job", "--wait"]).succeeded();
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("SELECT id, md5(id::text) FROM t"));
    assert_eq!(lab.cli(&["runs", "list", "--json"]).json().as_array().unwrap().len(), 2);
    lab.cli(&["backup", "--data", "hub", "copy"]).failed(1, &["pg_dump"]);
}

#[test]
fn a_restored_state_spares_the_tables_of_later_runs() {
    let mut lab = Lab::new();
    lab.source.sql(ROWS);
    lab.start_coordinator_with(&["--work", "shared"]);
    assert!(lab.cli(&["backup", "--data", "hub", "drill"]).succeeded().stderr.contains("not in this backup"));
    lab.run_on_fleet(
        "- { transfer: read, from: source, table: t, cursor: id }\n- { load: t, to: target, type: insert }",
    )
    .succeeded();
    lab.cli(&["plan", "job"]).succeeded();
    let marks = eventually("all but the marks to go", || {
        Some(lab.files_in("shared")).filter(|files| files.len() == 3)
    });

    // Once it has removed this one, it has looked at all.
    lab.write("shared/_rejects/20000101-000000-00000000/0.1/manifest.json", "");
    lab.spawn("drill", &["coordinator", "--data", "drill", "--listen", "127.0.0.1:0", "--work", "shared"]);
    eventually("a sweep", || lab.files_in("shared/_rejects").is_empty().then_some(()));
    assert_eq!(lab.files_in("shared"), marks);
}
