//! What released versions have stored must open in every later one. `samples/` has a folder for each set of format
//! versions; none is ever changed. To add one, name it in ROWFERRY_NEW_SAMPLE and run these tests.

use std::path::Path;
use std::process::Command;

use crate::lab::{CRASHED, Lab, eventually, read_file};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples");
const KEPT: &str = "hub ship files out.db shop.db job.yaml token";
const CONNECTIONS: &str =
    "shop: { url: 'sqlite://shop.db' }\nlite: { url: 'sqlite://out.db', writable: true }";
const JOB: &str = "- transfer: read
  agent: ship
  from: shop
  table: t
  cursor: id
  output: { add: { serial: bigint } }
  script: X.serial = (X.serial or 100) + 1; O.serial = X.serial
- { load: early, to: lite, type: insert }
- { load: late, to: lite, type: insert }
- { load: avro, to: files, file: t.avro, type: insert }
- { load: parquet, to: files, file: t.parquet, type: insert }
version: 1";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.declare(CONNECTIONS);
    lab
}

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(KEPT.split(' '))
            .arg(to)
            .current_dir(from)
            .status()
            .unwrap()
            .success()
    );
}

/// Rows 1 and 2 are loaded, but wait in the backlog of `late`. Row 3 is only in the spool of an active run.
fn make() -> Lab {
    let mut lab = lab();
    lab.sqlite("shop.db")
        .execute_batch("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
        .unwrap();
    lab.sqlite("out.db").execute_batch("CREATE TABLE late (id INTEGER, serial INTEGER CHECK (0))").unwrap();
    lab.start_coordinator_with(&["--certificate-lifetime", "3600d"]);
    lab.join("ship", &[]);
    lab.write("token", lab.token("reader", "viewer", &[]));
    lab.run_on_fleet(JOB).failed(1, &["CHECK"]);
    lab.sqlite("shop.db").execute_batch("INSERT INTO t VALUES (3)").unwrap();
    lab.kill("ship");
    lab.failpoint = Some("spool.completed".into());
    lab.start_agent("ship", &[]);
    lab.start(JOB);
    assert_eq!(lab.await_exit("ship"), CRASHED);
    lab.kill("hub");
    lab.sqlite("hub/state.db").execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    lab.sqlite("shop.db").execute_batch("DELETE FROM t WHERE id = 3").unwrap();
    lab
}

fn opened(sample: &Path) -> Lab {
    let lab = lab();
    copy(sample, &lab.path(""));
    lab.sqlite("out.db")
        .execute_batch("DROP TABLE late; CREATE TABLE late (id INTEGER, serial INTEGER)")
        .unwrap();
    lab
}

fn start_both(lab: &mut Lab) -> String {
    lab.start_coordinator();
    lab.start_agent("ship", &["--coordinator", &format!("https://127.0.0.1:{}", lab.port)]);
    lab.cli(&["runs", "list", "--json"]).json()[0]["run"].as_str().unwrap().into()
}

fn check(sample: &Path) {
    let mut lab = opened(sample);
    let run = start_both(&mut lab);
    assert_eq!(lab.watch(&run).step("read")["attempts"], 1);
    lab.sqlite("shop.db").execute_batch("INSERT INTO t VALUES (4)").unwrap();
    assert_eq!(lab.cli(&["apply", "job.yaml", "--json"]).succeeded().json()["changed"], false);
    lab.cli(&["start", "job", "--wait"]).succeeded();

    for table in ["early", "late"] {
        let rows = format!("SELECT group_concat(id || '=' || serial, ' ' ORDER BY id) FROM {table}");
        assert_eq!(
            lab.sqlite("out.db").query_row(&rows, [], |row| row.get(0)),
            Ok("1=101 2=102 3=103 4=104".to_owned())
        );
    }
    for file in ["files/t.avro", "files/t.parquet"] {
        let rows = read_file(&lab.path(file))["rows"].as_array().unwrap().clone();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["serial"])), [101, 102, 103, 104]);
    }
    let address = format!("https://127.0.0.1:{}", lab.port);
    let runs = lab.cli(&["runs", "list", "--json", "--token", &lab.read("token"), "--coordinator", &address]);
    assert_eq!(runs.succeeded().json().as_array().unwrap().len(), 3);
}

#[test]
fn what_this_version_stores_opens_again() {
    let lab = make();
    check(&lab.path(""));
    if let Ok(name) = std::env::var("ROWFERRY_NEW_SAMPLE") {
        assert!(!Path::new(SAMPLES).join(&name).exists());
        copy(&lab.path(""), &Path::new(SAMPLES).join(name));
    }
}

#[test]
fn every_stored_sample_opens_whole() {
    let samples: Vec<_> = Path::new(SAMPLES).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!samples.is_empty());
    samples.iter().for_each(|sample| check(sample));
}

#[test]
fn a_position_of_the_first_release_refuses_a_load_that_it_never_fed() {
    let mut lab = lab();
    let sample = Path::new(SAMPLES).join("1");
    copy(&sample, &lab.path(""));
    let run = start_both(&mut lab);
    lab.watch(&run);
    let added = "- { load: added, to: lite, type: insert }\nversion: 1";
    lab.write("job.yaml", lab.read("job.yaml").replace("version: 1", added));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.cli(&["start", "job"]).failed(1, &["load `added` is new"]);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let mut lab = opened(&Path::new(SAMPLES).join("1"));
    let raise = |lab: &Lab, name: &str, from: u8, to: u8| {
        let sed = format!(r#"s/"version":{from}/"version":{to}/"#);
        let arguments = ["-name", name, "-exec", "sed", "-i", &sed, "{}", "+"];
        // It fails on a work table that the coordinator removes meanwhile.
        eventually("the versions to be raised", || {
            Command::new("find").arg(lab.path("")).args(arguments).status().unwrap().success().then_some(())
        });
    };
    lab.write("newer.yaml", lab.read("job.yaml").replace("version: 1", "version: 2"));
    assert!(lab.cli(&["check", "newer.yaml"]).failed(2, &[]).stderr.contains("upgrade"));
    lab.sqlite("hub/state.db").pragma_update(None, "user_version", 99).unwrap();
    lab.cli(&["coordinator", "--data", "hub", "--listen", "127.0.0.1:0"])
        .failed(1, &["state.db", "newer rowferry"]);
    lab.sqlite("hub/state.db").pragma_update(None, "user_version", 1).unwrap();
    raise(&lab, "outcome.json", 1, 9);
    let nobody = format!("https://127.0.0.1:{}", crate::lab::free_port());
    lab.cli(&["agent", "--data", "ship", "--coordinator", &nobody]).failed(1, &["spool", "newer rowferry"]);
    raise(&lab, "outcome.json", 9, 1);

    let run = start_both(&mut lab);
    lab.watch(&run);
    lab.sqlite("out.db").execute_batch("UPDATE _rowferry_loads SET version = 9, receipt = '[]'").unwrap();
    raise(&lab, "t.avro", 1, 9);
    let ran = lab.cli(&["start", "job", "--wait", "--json"]);
    for step in ["early", "avro"] {
        assert!(
            ran.step(step)["error"]["message"].as_str().unwrap().contains("ledger was written by a newer"),
            "{ran:?}"
        );
    }
    raise(&lab, "manifest.json", 1, 9);
    assert!(lab.cli(&["start", "job", "--wait"]).stderr.contains("work table was written by a newer"));
}
