//! With `missing: skip`, the trouble of one site holds up no other.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::lab::{Lab, Ran, eventually, free_port};
use crate::services::{get, receive};

const SHOP: &str =
    "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, amount INTEGER); INSERT INTO t VALUES (1, 5)";
const GATHER: &str =
    "- { transfer: read, agent: site-*, from: shop, table: t, cursor: id, missing: skip, retries: 0 }
- { map: doubled, set: { twice: amount * 2 } }
- { load: t, to: target, type: insert }";
const TARGET: &str = "CREATE TABLE t (id bigint, amount bigint CONSTRAINT positive CHECK (amount > 0), _agent text, twice bigint)";

impl Lab {
    fn sell_at(&self, sites: &[&str]) {
        for site in sites {
            self.at_branch(site, "INSERT INTO t (amount) VALUES (7)");
        }
    }

    /// The ids that the target's table `t` has of each site, as in `site-1=1,2 site-2=1`.
    fn ids_by_site(&self) -> String {
        let ids =
            "SELECT _agent || '=' || string_agg(id::text, ',' ORDER BY id) FROM t GROUP BY _agent ORDER BY 1";
        self.target.sql(ids).replace('\n', " ")
    }

    #[track_caller]
    fn await_ids(&self, expected: &str) {
        eventually(expected, || (self.ids_by_site() == expected).then_some(()));
    }

    pub(crate) fn site_status(&self, site: &str) -> Value {
        self.cli(&["status", "--agent", site, "--json"]).json()[0].clone()
    }

    #[track_caller]
    pub(crate) fn await_site(&self, site: &str, state: &str) -> Value {
        let has_state = |status: &Value| status["state"] == state;
        eventually(&format!("{site} to be {state}"), || Some(self.site_status(site)).filter(has_state))
    }

    fn count_runs(&self) -> usize {
        self.cli(&["runs", "list", "--json"]).json().as_array().unwrap().len()
    }
}

/// The step, agent and error code of each entry of a partial run that has an error.
#[track_caller]
fn troubles(ran: &Ran) -> Vec<String> {
    assert_eq!((ran.status, ran.json()["state"].as_str()), (Some(3), Some("partial")), "{ran:?}");
    let steps = ran.json()["steps"].as_array().unwrap().clone();
    let describe = |step: &Value| format!("{} {} {}", step["name"], step["agent"], step["error"]["code"]);
    steps.iter().filter(|step| !step["error"].is_null()).map(|step| describe(step).replace('"', "")).collect()
}

#[test]
fn failing_slow_and_dark_sites_hold_up_nobody_and_catch_up() {
    let mut lab = Lab::new();
    let hook = TcpListener::bind("127.0.0.1:0").unwrap();
    let http = format!("127.0.0.1:{}", free_port());
    lab.start_coordinator_with(&[
        "--webhook",
        &format!("http://{}", hook.local_addr().unwrap()),
        "--http",
        &http,
    ]);
    for site in ["site-1", "site-2", "site-3", "site-4", "site-5"] {
        lab.open_branch(site, SHOP);
    }
    lab.target.sql(TARGET);
    lab.at_branch("site-2", "UPDATE t SET amount = -1");
    lab.at_branch("site-3", "ALTER TABLE t RENAME TO away");
    lab.kill("site-4");
    lab.await_agent("site-4", false);
    lab.signal("site-5", "STOP");

    let first = lab.start(GATHER);
    lab.await_ids("site-1=1");
    lab.await_site("site-2", "failing");
    lab.await_site("site-3", "failing");
    // The first run still waits for two sites, and the second goes on without them.
    lab.sell_at(&["site-1", "site-2"]);
    let second =
        eventually("a second run", || Some(lab.cli(&["start", "job"])).filter(|ran| ran.status == Some(0)));
    let second = lab.watch(second.stdout.trim());
    let expected =
        ["read site-3 not_found", "read site-4 agent_offline", "read site-5 conflict", "t site-2 bad_value"];
    assert_eq!(troubles(&second), expected);
    assert_eq!(
        (&second.step("t")["written"], &second.step("doubled")["state"]),
        (&1.into(), &"succeeded".into())
    );
    assert_eq!(lab.ids_by_site(), "site-1=1,2");

    let status = lab.cli(&["status", "--json"]).json();
    let states =
        Vec::from_iter(status.as_array().unwrap().iter().map(|site| site["state"].as_str().unwrap()));
    assert_eq!(states[..3], ["failing", "failing", "offline"]);
    assert_eq!(lab.site_status("site-2")["backlog"], 2);
    assert!(lab.site_status("site-1")["lag_seconds"].is_number());
    let metrics = get(&http, "/metrics");
    for (site, value) in [("site-1", 0), ("site-2", 1)] {
        assert!(
            metrics.contains(&format!("rowferry_site_failing{{job_name=\"job\",agent=\"{site}\"}} {value}"))
        );
    }

    lab.signal("site-5", "CONT");
    lab.wake("site-4");
    assert_eq!(troubles(&lab.watch(&first)), ["read site-3 not_found", "t site-2 bad_value"]);
    lab.target.sql("ALTER TABLE t DROP CONSTRAINT positive");
    lab.at_branch("site-3", "ALTER TABLE away RENAME TO t");
    lab.run_on_fleet(GATHER).succeeded();
    assert_eq!(lab.ids_by_site(), "site-1=1,2 site-2=1,2 site-3=1 site-4=1 site-5=1");

    let mut told = Vec::new();
    while told.last().is_none_or(|last| last != "run_recovered") {
        let notice = receive(&hook, 200);
        let site = notice["agent"].as_str().map(|site| format!(" {site}")).unwrap_or_default();
        told.push(format!("{}{site}", notice["event"].as_str().unwrap()));
    }
    told.sort();
    let expected = "run_partial, run_recovered, site_failed site-2, site_failed site-3, \
        site_recovered site-2, site_recovered site-3";
    assert_eq!(told.join(", "), expected);
}

#[test]
fn an_idle_continuous_job_makes_no_run_and_a_silent_site_becomes_late() {
    let mut lab = Lab::new();
    let hook = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.start_coordinator_with(&["--webhook", &format!("http://{}", hook.local_addr().unwrap())]);
    for site in ["site-1", "site-2"] {
        lab.open_branch(site, SHOP);
    }
    lab.target.sql(TARGET);
    lab.write_job(&format!("{GATHER}\nschedule: continuous\nfresh_within: 4s"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.await_ids("site-1=1 site-2=1");
    let await_notice = |event: &str| loop {
        let notice = receive(&hook, 200);
        if notice["event"] == event && notice["agent"] == "site-2" {
            break;
        }
    };
    lab.await_site("site-2", "ok");
    let runs = lab.count_runs();
    lab.signal("site-2", "STOP");
    await_notice("site_late");
    lab.await_site("site-1", "ok");
    assert_eq!(lab.count_runs(), runs);

    lab.sell_at(&["site-1", "site-2"]);
    lab.await_ids("site-1=1,2 site-2=1");
    lab.signal("site-2", "CONT");
    lab.await_ids("site-1=1,2 site-2=1,2");
    await_notice("site_fresh");
}

#[test]
fn a_dark_or_new_site_of_a_load_stops_no_other() {
    let mut lab = Lab::fleet(&[]);
    for site in ["site-1", "site-2"] {
        lab.open_branch(site, "");
    }
    lab.source.sql("CREATE TABLE prices (id serial PRIMARY KEY)");
    let run = |lab: &Lab| {
        lab.source.sql("INSERT INTO prices DEFAULT VALUES");
        lab.run_on_fleet(
            "- { transfer: read, from: source, table: prices, cursor: id, max_backlog: 1 }
- { load: prices, agent: site-*, to: shop, type: insert, missing: skip, wait: 1s }",
        )
    };
    let ids = |lab: &Lab, site: &str| -> String {
        let shop = lab.sqlite(&format!("{site}/shop.db"));
        shop.query_row("SELECT group_concat(id) FROM prices", [], |row| row.get(0)).unwrap()
    };
    run(&lab).succeeded();
    lab.kill("site-2");
    for _ in 0..3 {
        assert_eq!(troubles(&run(&lab)), ["prices site-2 agent_offline"]);
    }
    assert_eq!(lab.site_status("site-2")["backlog"], 3);

    lab.open_branch("site-3", "");
    lab.wake("site-2");
    assert_eq!(troubles(&run(&lab)), ["prices site-3 refused"]);
    assert_eq!(lab.site_status("site-3")["state"], "stopped");
    lab.cli(&["reset", "job", "read", "--keep-position"]).succeeded();
    run(&lab).succeeded();
    assert_eq!(
        ["site-1", "site-2", "site-3"].map(|site| ids(&lab, site)),
        ["1,2,3,4,5,6", "1,2,3,4,5,6", "6"]
    );
}

#[test]
fn a_backlog_survives_a_change_of_missing_in_both_directions() {
    let mut lab = Lab::fleet(&[]);
    for site in ["site-1", "site-2"] {
        lab.open_branch(site, SHOP);
    }
    lab.target.sql(TARGET);
    lab.at_branch("site-2", "UPDATE t SET amount = -1");
    let all_or_nothing = GATHER.replace("missing: skip, ", "");
    lab.run_on_fleet(&all_or_nothing).failed(1, &["positive"]);
    assert_eq!(lab.ids_by_site(), "");

    lab.sell_at(&["site-1", "site-2"]);
    assert_eq!(troubles(&lab.run_on_fleet(GATHER)), ["t site-2 bad_value"]);
    assert_eq!(lab.ids_by_site(), "site-1=1,2");

    lab.target.sql("ALTER TABLE t DROP CONSTRAINT positive");
    lab.run_on_fleet(&all_or_nothing).succeeded();
    assert_eq!(lab.ids_by_site(), "site-1=1,2 site-2=1,2");
}

#[test]
fn two_sites_with_one_key_are_refused_although_they_arrive_apart() {
    let mut lab = Lab::fleet(&[]);
    for site in ["site-1", "site-2"] {
        lab.open_branch(site, SHOP);
    }
    lab.target.sql("CREATE TABLE t (id bigint PRIMARY KEY, amount bigint, _agent text)");
    lab.kill("site-2");
    let run = lab.start(
        "- { transfer: read, agent: site-*, from: shop, table: t, missing: skip }
- { load: t, to: target, type: upsert, key: [id] }",
    );
    lab.await_log("hub", "attempt at step `t` of job `job` failed");
    lab.wake("site-2");
    lab.watch(&run).failed(1, &["key"]);
    assert_eq!(lab.ids_by_site(), "");

    // Although such a load takes all sites at once, the bad row of one holds up no other.
    lab.target.sql("ALTER TABLE t ADD CHECK (amount > 0)");
    lab.at_branch("site-2", "UPDATE t SET id = 2, amount = -1");
    assert_eq!(troubles(&lab.cli(&["start", "job", "--wait", "--json"])), ["t site-2 bad_value"]);
    assert_eq!(lab.ids_by_site(), "site-1=1");
}

/// The first release jammed a backlog for good if one site had a further column. This sample of its state has two such
/// batches, and an active run that waits for `site-2`. To make one with another binary, see [`make_jammed_sample`].
const JAMMED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fleet-samples/1");
const JAMMED_JOB: &str =
    "- { transfer: read, agent: site-*, from: shop, table: t, cursor: id, missing: skip }
- { load: t, to: lite, type: insert }";
const JAMMED_FILES: [&str; 4] = ["hub", "site-1", "site-2", "out.db"];

fn copy_sample(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    assert!(
        Command::new("cp").arg("-r").args(JAMMED_FILES).arg(to).current_dir(from).status().unwrap().success()
    );
}

/// Runs only if ROWFERRY_NEW_FLEET_SAMPLE names the folder to write, and ROWFERRY_BINARY the release.
fn make_jammed_sample(folder: &Path) {
    let mut lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://out.db', writable: true }");
    lab.sqlite("out.db").execute_batch("VACUUM").unwrap();
    lab.start_coordinator_with(&["--certificate-lifetime", "3600d"]);
    for site in ["site-1", "site-2"] {
        lab.open_branch(site, SHOP);
    }
    lab.run_on_fleet(JAMMED_JOB).succeeded();
    lab.at_branch("site-2", "ALTER TABLE t ADD tip INTEGER");
    for _ in 0..2 {
        lab.sell_at(&["site-1", "site-2"]);
        lab.run_on_fleet(JAMMED_JOB).failed(1, &["`tip` is extra"]);
    }
    lab.kill("site-2");
    lab.sell_at(&["site-1", "site-2"]);
    let run = lab.start(JAMMED_JOB);
    lab.await_step(&run, "read", |step| step["state"] == "succeeded");
    lab.await_step(&run, "t", |step| step["state"] == "failed");
    lab.kill("site-1");
    lab.kill("hub");
    lab.sqlite("hub/state.db").execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    copy_sample(&lab.path(""), folder);
}

#[test]
fn a_backlog_that_the_first_release_has_jammed_is_freed() {
    if let Some(folder) = std::env::var_os("ROWFERRY_NEW_FLEET_SAMPLE") {
        return make_jammed_sample(Path::new(&folder));
    }
    let mut lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://out.db', writable: true }");
    copy_sample(Path::new(JAMMED), &lab.path(""));
    lab.start_coordinator();
    let address = format!("https://127.0.0.1:{}", lab.port);
    for site in ["site-1", "site-2"] {
        lab.spawn(site, &["agent", "--data", site, "--coordinator", &address]);
    }
    let runs = lab.cli(&["runs", "list", "--json"]).json();
    assert_eq!(lab.watch(runs[3]["run"].as_str().unwrap()).succeeded().step("t")["written"], 2);
    lab.watch(runs[0]["run"].as_str().unwrap()).failed(1, &[]);
    let ids = |lab: &Lab| -> String {
        let ids = "SELECT group_concat(substr(_agent, 6) || '.' || id, ' ' ORDER BY _agent, id) FROM t";
        lab.sqlite("out.db").query_row(ids, [], |row| row.get(0)).unwrap()
    };

    assert_eq!(troubles(&lab.run_on_fleet(JAMMED_JOB)), ["t site-2 schema_mismatch"]);
    assert_eq!(ids(&lab), "1.1 1.2 1.3 1.4 2.1");
    lab.run_on_fleet(&JAMMED_JOB.replace("insert", "insert, drift: evolve")).succeeded();
    assert_eq!(ids(&lab), "1.1 1.2 1.3 1.4 2.1 2.2 2.3 2.4");
}
