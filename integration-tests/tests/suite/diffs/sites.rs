//! Diffs on remote agents: crashes, sites with journals beside them, continuous jobs, and the removal of copies.

use super::{FAILPOINTS, assert_note};
use crate::lab::{CRASHED, Lab, eventually};

#[test]
fn a_crash_at_any_point_loses_and_repeats_no_change() {
    let mut lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t VALUES (DEFAULT)");
    let job = "- { transfer: read, agent: ship, from: source, table: t, mode: diff }
- { load: trail, to: target, type: insert }";
    lab.run_on_fleet(job).succeeded();
    let mut expected = String::from("PT1");
    for (round, point) in FAILPOINTS.split(' ').chain(["spool.completed"]).enumerate() {
        lab.source.sql("DELETE FROM t; INSERT INTO t VALUES (DEFAULT)");
        lab.kill("ship");
        lab.failpoint = Some(point.into());
        lab.start_agent("ship", &[]);
        let run = lab.start(job);
        assert_eq!(lab.await_exit("ship"), CRASHED, "{point}");
        lab.start_agent("ship", &[]);
        lab.watch(&run).succeeded();
        expected += &format!(" DL{} PT{}", round + 1, round + 2);
        assert_eq!(
            lab.target.sql("SELECT string_agg(_op || id, ' ' ORDER BY _seq) FROM trail"),
            expected,
            "{point}"
        );
        // A copy that could not be released goes with the next run.
        assert!(lab.files_in("ship/diff").len() == 1 || point == "diff.releasing", "{point}");
    }

    lab.cli(&["reset", "job"]).succeeded();
    eventually("the copies to go", || lab.files_in("ship/diff").is_empty().then_some(()));

    // An agent that is offline when its job is deleted removes the copies when it is back.
    lab.run_on_fleet(job).succeeded();
    lab.kill("ship");
    lab.await_agent("ship", false);
    lab.cli(&["jobs", "delete", "job"]).succeeded();
    assert_eq!(lab.files_in("ship/diff").len(), 1);
    lab.start_agent("ship", &[]);
    eventually("the copies to go", || lab.files_in("ship/diff").is_empty().then_some(()));
}

#[test]
fn a_continuous_diff_shares_its_step_with_a_journal_and_makes_no_run_while_idle() {
    let lab = Lab::fleet(&["site-log", "site-view"]);
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0);
        CREATE TABLE behind (id int, n int); INSERT INTO behind VALUES (1, 5), (2, 5);
        CREATE VIEW v AS SELECT * FROM behind",
    );
    let job = "- transfer: read
  agent: site-*
  from: source
  table: t
  mode: journal
  missing: skip
  overrides: { site-view: { mode: diff, table: v, key: [id] } }
- { load: t, to: target, type: apply }";
    let await_rows = |expected: &str| {
        let rows = || lab.target.sql("SELECT _agent, id, n FROM t ORDER BY 1, 2").replace('\n', " ");
        eventually(expected, || (lab.target.has_table("t") && rows() == expected).then_some(()));
    };
    lab.run_on_fleet(job).succeeded();
    await_rows("site-log|1|0 site-log|2|0 site-view|1|5 site-view|2|5");
    assert_eq!(
        lab.source.sql("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"),
        "1"
    );

    lab.write_job(&format!("{job}\nschedule: continuous"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.source.sql("DELETE FROM t WHERE id = 1; UPDATE behind SET n = 6 WHERE id = 2");
    await_rows("site-log|2|0 site-view|1|5 site-view|2|6");

    // The view is read again and again, and no run follows.
    let await_reads = |more: u64| {
        let scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'behind'";
        let reads = || lab.source.sql(scans).parse::<u64>().unwrap();
        let enough = reads() + more;
        eventually("more reads", || (reads() >= enough).then_some(()));
    };
    let run_count = || lab.cli(&["runs", "list", "--json"]).succeeded().json().as_array().unwrap().len();
    await_reads(2);
    let runs = run_count();
    await_reads(2);
    assert_eq!(run_count(), runs);
    lab.source.sql("DELETE FROM behind WHERE id = 1");
    await_rows("site-log|2|0 site-view|2|6");

    lab.cli(&["agents", "retire", "site-view"]).succeeded();
    eventually("the copies to go", || lab.files_in("site-view/diff").is_empty().then_some(()));
}

#[test]
fn changes_are_routed_and_a_restored_coordinator_sends_the_table_whole() {
    let mut lab = Lab::fleet(&["store-1", "store-2"]);
    lab.source
        .sql("CREATE TABLE price (id int PRIMARY KEY, store text); INSERT INTO price VALUES (1, 'store-1')");
    for table in ["store-1", "store-2"] {
        lab.target.sql(&format!("CREATE TABLE \"{table}\" (id int PRIMARY KEY, store text)"));
    }
    let job = "- { transfer: read, from: source, table: price, mode: diff }
- { load: prices, agent: store-*, route: store, to: target, table: '${agent.name}', type: apply }";
    let counts = r#"SELECT (SELECT count(*) FROM "store-1"), (SELECT count(*) FROM "store-2")"#;
    lab.run_on_fleet(job).succeeded();
    assert_eq!(lab.target.sql(counts), "1|0");
    lab.cli(&["backup", "--data", "hub", "backup"]).succeeded();
    lab.source.sql("UPDATE price SET store = 'store-2'");
    lab.run_on_fleet(job).succeeded();
    assert_eq!(lab.target.sql(counts), "0|1");

    // The row goes back to what the restored position has last sent, although the targets have moved on.
    lab.kill("hub");
    std::fs::rename(lab.path("hub/diff"), lab.path("backup/diff")).unwrap();
    std::fs::remove_dir_all(lab.path("hub")).unwrap();
    std::fs::rename(lab.path("backup"), lab.path("hub")).unwrap();
    lab.start_coordinator();
    lab.source.sql("UPDATE price SET store = 'store-1'");
    let job = job.replace("type: apply", "type: apply, allow_empty: true");
    let stopped = lab.run_on_fleet(&job).failed(1, &["restored from a backup"]);
    assert_note(&stopped, "all rows are sent again");
    lab.target.sql("DELETE FROM _rowferry_loads");
    lab.run_on_fleet(&job).succeeded();
    assert_eq!(lab.target.sql(counts), "1|0");
}
