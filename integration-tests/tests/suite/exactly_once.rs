//! Links that break and processes that die, at the worst moments.

use crate::lab::{Lab, Proxy, Trap, read_file, server};

const SMALL_JOB: &str =
    "- { transfer: read, from: source, table: t }\n- { load: t, agent: ship, to: flaky, type: insert }";

/// The connection `flaky` leads to the target, and loses the answer to the first load's commit.
fn with_a_lost_commit() -> (Lab, Proxy) {
    let (lab, proxy) = (Lab::new(), Proxy::to(server().port, Trap::AfterCommit));
    lab.declare(&format!(
        "flaky: {{ url: '{}?sslmode=disable', writable: true }}",
        lab.target.url_at(proxy.port)
    ));
    lab.source.sql("CREATE TABLE t AS SELECT generate_series(1, 500) AS id");
    (lab, proxy)
}

/// Changes if any row is added, removed or rewritten.
fn versions(lab: &Lab) -> String {
    lab.target.sql("SELECT count(*), string_agg(DISTINCT xmin::text, ',') FROM t")
}

#[test]
fn a_load_repeated_after_a_lost_answer_a_dead_agent_or_a_dead_coordinator_changes_nothing() {
    for victim in [None, Some("ship"), Some("hub")] {
        let (mut lab, proxy) = with_a_lost_commit();
        lab.start_coordinator();
        lab.join("ship", &[]);
        let run = lab.start(&SMALL_JOB.replace("ship", if victim == Some("hub") { "local" } else { "ship" }));
        proxy.await_caught();
        let committed = versions(&lab);
        assert!(committed.starts_with("500|"));

        victim.into_iter().for_each(|victim| lab.kill(victim));
        proxy.cut();
        match victim {
            Some("hub") => lab.start_coordinator(),
            Some(agent) => lab.start_agent(agent, &[]),
            None => {}
        }
        let ran = lab.watch(&run).succeeded();
        let figures = [&ran.step("t")["attempts"], &ran.step("t")["inserted"], &ran.step("read")["attempts"]]
            .map(|n| n.as_u64().unwrap());
        assert_eq!((figures, versions(&lab)), ([2, 500, 1], committed), "{victim:?}");
    }
}

#[test]
fn a_commit_in_doubt_is_unknown_until_a_retry_reads_the_ledger() {
    let (mut lab, proxy) = with_a_lost_commit();
    lab.start_coordinator();
    lab.join("ship", &[]);
    let run = lab.start(&SMALL_JOB.replace("type:", "wait: 1s, type:"));
    proxy.await_caught();
    lab.kill("ship");
    assert_eq!(lab.watch(&run).failed(1, &["may have committed", "retry"]).step("t")["state"], "unknown");

    let committed = versions(&lab);
    lab.start_agent("ship", &[]);
    lab.cli(&["start", "job"]).failed(1, &["may have committed", &format!("rowferry retry {run}")]);
    lab.cli(&["retry", &run, "--wait"]).succeeded();
    assert_eq!(versions(&lab), committed);
}

#[test]
fn rowferry_run_finishes_a_killed_run_before_it_starts_another() {
    let (lab, proxy) = with_a_lost_commit();
    lab.write_job(SMALL_JOB);
    let mut first = lab.command(&["run", "job.yaml"]).spawn().unwrap();
    proxy.await_caught();
    lab.run(SMALL_JOB).failed(1, &["another rowferry process"]);
    first.kill().and_then(|()| first.wait()).unwrap();

    let said = lab.run(SMALL_JOB).succeeded().stderr;
    assert!(said.contains("finishing run") && said.contains("to give it up, press Ctrl-C"), "{said}");
    assert!(versions(&lab).starts_with("500|"));
    lab.run(SMALL_JOB).succeeded();
    assert!(versions(&lab).starts_with("1000|"));
}

/// The coordinator's state goes back to before the loads, so it hands out the same batches again.
#[test]
fn a_batch_that_comes_again_changes_no_kind_of_target_and_an_altered_or_older_one_is_refused() {
    let mut lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://out.db', writable: true }");
    lab.source.sql("CREATE TABLE t AS SELECT generate_series(1, 3) AS id");
    lab.start_coordinator();
    lab.join("ship", &[]);
    lab.kill("ship");
    let run = lab.start(
        "- { transfer: read, agent: ship, from: source, table: t }
- { load: t, to: target, type: insert }
- { load: lite, to: lite, type: insert }
- { load: avro, to: files, file: t.avro, type: insert }
- { load: parquet, to: files, file: t.parquet, type: insert }",
    );
    lab.sqlite("hub/state.db").execute("VACUUM INTO ?1", [lab.path("backup.db").to_str()]).unwrap();
    let restore = |lab: &mut Lab| {
        lab.kill("hub");
        ["hub/state.db-wal", "hub/state.db-shm"]
            .iter()
            .for_each(|file| drop(std::fs::remove_file(lab.path(file))));
        std::fs::copy(lab.path("backup.db"), lab.path("hub/state.db")).unwrap();
        let _ = std::fs::remove_dir_all(lab.path("hub/work"));
        lab.start_coordinator();
    };
    let counts = |lab: &Lab| {
        let in_file = |name: &str| read_file(&lab.path(name))["rows"].as_array().unwrap().len().to_string();
        let lite: i64 =
            lab.sqlite("out.db").query_row("SELECT count(*) FROM lite", [], |row| row.get(0)).unwrap();
        [
            lab.target.sql("SELECT count(*) FROM t"),
            lite.to_string(),
            in_file("files/t.avro"),
            in_file("files/t.parquet"),
        ]
    };
    lab.start_agent("ship", &[]);
    lab.watch(&run).succeeded();

    restore(&mut lab);
    assert_eq!(lab.watch(&run).succeeded().step("avro")["inserted"], 3);
    assert_eq!(counts(&lab), ["3"; 4]);

    let is_refused = |lab: &mut Lab, what: &str| {
        restore(lab);
        let ran = lab.watch(&run).failed(1, &[what, "restored from a backup"]);
        assert_eq!(
            ["t", "lite", "avro", "parquet"].map(|step| ran.step(step)["error"]["code"].clone()),
            ["ledger_mismatch"; 4]
        );
    };
    lab.source.sql("UPDATE t SET id = 4 WHERE id = 3");
    is_refused(&mut lab, "this run brings other rows");

    lab.cli(&["start", "job", "--wait"]).succeeded();
    is_refused(&mut lab, "this run brings batch 1");
    assert_eq!(counts(&lab), ["6"; 4]);
}

#[test]
fn a_doubt_outlasts_an_edit_of_the_job_until_it_is_settled_or_given_up() {
    let timed = SMALL_JOB.replace("agent: ship", "timeout: 5s");
    let (lab, _proxy) = with_a_lost_commit();
    assert_eq!(lab.run(&timed).step("t")["state"], "unknown");
    assert!(lab.run(SMALL_JOB).succeeded().stderr.contains("finishing run"));
    assert!(versions(&lab).starts_with("500|"));

    let (mut lab, _proxy) = with_a_lost_commit();
    lab.start_coordinator();
    let run = lab.start(&timed);
    assert_eq!(lab.watch(&run).step("t")["state"], "unknown");
    lab.cli(&["cancel", &run]).succeeded();
    lab.cli(&["start", "job", "--wait"]).succeeded();
    assert!(versions(&lab).starts_with("1000|"));
}

#[test]
fn a_file_load_that_gives_up_waiting_for_the_lock_never_commits() {
    let mut lab = Lab::new();
    lab.write("files/in.csv", "id\n1\n");
    lab.start_coordinator();
    let lock = std::fs::File::open(lab.path("files")).unwrap();
    lock.lock().unwrap();
    let run = lab.start("- { transfer: read, from: files, files: in.csv }\n- { load: out, to: files, file: out.csv, type: insert, timeout: 2s }");
    assert_eq!(lab.watch(&run).step("out")["state"], "failed");
    drop(lock);
    assert_eq!(lab.cli(&["retry", &run, "--wait", "--json"]).succeeded().step("out")["attempts"], 2);
    assert_eq!(lab.read("files/out.csv"), "id\n1\n");
}
