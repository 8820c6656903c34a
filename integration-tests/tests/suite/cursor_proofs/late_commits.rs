//! A row whose transaction commits after a greater value has been read.

use super::sessions::Session;
use super::{connect, loaded, mysql_reader, postgres_reader};
use crate::lab::{Lab, Mysql, OwnMysql, OwnPostgres, eventually};

/// Every way to read `t` with a cursor, each into a table of its own with `insert`.
const CURSORS: [(&str, &str); 5] = [
    ("by_id", "table: t, cursor: id"),
    ("by_time", "table: t, cursor: at"),
    ("query_by_id", "query: 'select id, at, v from t', cursor: id"),
    ("query_by_time", "query: 'select id, at, v from t', cursor: at"),
    ("t", "tables: [t, other], cursor: id"),
];

/// Runs them all, and checks that each has sent `count` rows and that its target then has the rows `ids`.
#[track_caller]
fn run_all(lab: &Lab, count: u64, ids: &str) {
    let mut steps = String::new();
    for (name, keys) in CURSORS {
        steps += &format!("- {{ transfer: read_{name}, from: site, {keys} }}\n");
        steps += &format!("- {{ load: {name}, to: target, type: insert }}\n");
    }
    let receipt = lab.run(&steps).succeeded().json();
    let steps = receipt["steps"].as_array().unwrap();
    for (name, _) in CURSORS {
        assert_eq!(loaded(lab, name, "id"), ids, "{name}");
        let entries = steps.iter().filter(|step| step["name"] == format!("read_{name}"));
        assert_eq!(entries.map(|entry| entry["read"].as_u64().unwrap()).sum::<u64>(), count, "{name}");
    }
}

/// Two transactions stay open, one since before the first run, while other rows commit and change.
fn late_rows_arrive_once(lab: &Lab, connect: impl Fn() -> Session) {
    let insert = "INSERT INTO t (v) VALUES ('new')";
    let mut first = connect();
    let mut second = connect();
    let mut others = connect();
    first.sql(&format!("BEGIN; {insert}"));
    others.sql(insert);
    run_all(lab, 1, "2");
    second.sql(&format!("BEGIN; {insert}"));
    others.sql(&format!("{insert}; {insert}"));
    run_all(lab, 2, "2 4 5");
    others.sql("UPDATE t SET v = 'changed' WHERE id IN (2, 4)");
    run_all(lab, 0, "2 4 5");
    second.sql("COMMIT");
    run_all(lab, 1, "2 3 4 5");
    first.sql("COMMIT");
    others.sql(insert);
    run_all(lab, 2, "1 2 3 4 5 6");
    run_all(lab, 0, "1 2 3 4 5 6");
}

#[test]
fn a_late_commit_arrives_once_from_postgres() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY, at timestamptz NOT NULL DEFAULT now(), v text); CREATE TABLE other (id int)");
    connect(&lab, &postgres_reader(&lab.source));
    late_rows_arrive_once(&lab, || Session::postgres(&lab.source));
}

#[test]
fn a_late_commit_arrives_once_from_mysql_whether_or_not_it_lists_its_transactions() {
    for has_process_privilege in [true, false] {
        let lab = Lab::new();
        let source = Mysql::new();
        source.sql(
            "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, at datetime(6) NOT NULL DEFAULT current_timestamp(6), v text);
            CREATE TABLE other (id int)",
        );
        connect(&lab, &if has_process_privilege { source.url() } else { mysql_reader(&source) });
        late_rows_arrive_once(&lab, || Session::mysql(&source));
    }
}

#[test]
fn a_mysql_statement_that_waits_for_a_lock_holds_the_cursor_and_so_does_its_transaction() {
    let lab = Lab::new();
    // On a shared server, the transactions of other tests would hold the cursor too.
    let source = OwnMysql::new("");
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v int, at timestamp(6) NOT NULL DEFAULT now(6) ON UPDATE now(6));
        CREATE TABLE o (v int); CREATE TRIGGER noted AFTER UPDATE ON t FOR EACH ROW INSERT INTO o VALUES (NEW.v);
        INSERT INTO t (id, v) VALUES (1, 1)",
    );
    connect(&lab, &source.url());
    let run = || {
        lab.run(
            "- { transfer: s, from: site, table: t, cursor: at }\n- { load: t, to: target, type: upsert }",
        )
        .succeeded();
        loaded(&lab, "t", "v")
    };
    assert_eq!(run(), "1");
    let mut late = Session::mysql(&source);
    let mut locker = Session::mysql(&source);
    locker.sql("LOCK TABLES o READ");
    late.send("BEGIN; UPDATE t SET v = 2 WHERE id = 1");
    let waiting = "SELECT count(*) FROM information_schema.processlist WHERE state LIKE 'Waiting for table%'";
    eventually("the update to wait", || (source.sql(waiting) == "1").then_some(()));
    source.sql("INSERT INTO t (id, v) VALUES (2, 5)");
    assert_eq!([run(), run(), run()], ["1 5"; 3]);
    drop(locker);
    late.wait();
    assert_eq!([run(), run(), run()], ["1 5"; 3]);
    late.sql("COMMIT");
    assert_eq!(run(), "2 5");
}

#[test]
fn a_transaction_that_has_not_written_yet_or_is_prepared_holds_the_cursor_too() {
    let lab = Lab::new();
    let source = OwnPostgres::new("-c max_prepared_transactions=2");
    source.sql("CREATE TABLE t (v text, at timestamptz DEFAULT now()); INSERT INTO t VALUES ('a')");
    connect(&lab, &postgres_reader(&source));
    let run = || {
        lab.run(
            "- { transfer: s, from: site, table: t, cursor: at }\n- { load: t, to: target, type: insert }",
        )
        .succeeded();
        loaded(&lab, "t", "v")
    };
    assert_eq!(run(), "a");
    let mut late = Session::postgres(&source);
    late.sql("BEGIN");
    source.sql("INSERT INTO t VALUES ('c')");
    assert_eq!(run(), "a c");
    late.sql("INSERT INTO t VALUES ('b'); PREPARE TRANSACTION 'late'");
    source.sql("INSERT INTO t VALUES ('d')");
    assert_eq!([run(), run()], ["a c d", "a c d"]);
    source.sql("COMMIT PREPARED 'late'");
    assert_eq!([run(), run()], ["a b c d", "a b c d"]);
}

#[test]
fn an_id_from_a_cached_sequence_and_an_update_that_commits_late_arrive() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (CACHE 10) PRIMARY KEY, v text, at timestamptz DEFAULT now())");
    let run = || {
        let steps = "- { transfer: by_id, from: source, table: t, cursor: id }\n- { load: ids, to: target, type: insert }
- { transfer: by_time, from: source, table: t, cursor: { column: at, lookback: 1ms } }\n- { load: latest, to: target, type: upsert }";
        lab.run(steps).succeeded();
    };
    let mut slow = Session::postgres(&lab.source);
    slow.sql("INSERT INTO t (v) VALUES ('a')");
    lab.source.sql("INSERT INTO t (v) VALUES ('b')");
    run();
    slow.sql("INSERT INTO t (v) VALUES ('c'); BEGIN; UPDATE t SET v = 'A', at = now() WHERE id = 1");
    lab.source.sql("INSERT INTO t (v, at) VALUES ('d', now() + interval '1 minute')");
    run();
    slow.sql("COMMIT");
    run();
    assert_eq!(loaded(&lab, "ids", "id"), "1 2 11 21");
    assert_eq!(lab.target.dump("TABLE latest"), lab.source.dump("TABLE t"));
}

#[test]
fn a_row_in_the_overlap_is_rejected_only_once() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id serial, n text)");
    let run = || {
        let steps = "- { transfer: s, from: source, table: t, cursor: id, types: { n: int }, on_error: { reject: 1 } }
- { load: t, to: target, type: insert }";
        let step = lab.run(steps).succeeded().step("s");
        ["written", "rejected"].map(|count| step[count].as_u64().unwrap())
    };
    let mut late = Session::postgres(&lab.source);
    late.sql("BEGIN; INSERT INTO t (n) VALUES ('1')");
    lab.source.sql("INSERT INTO t (n) VALUES ('x'), ('3')");
    assert_eq!(run(), [1, 1]);
    late.sql("COMMIT");
    assert_eq!([run(), run()], [[1, 0], [0, 0]]);
}

#[test]
fn a_late_row_among_more_rows_than_an_overlap_holds_is_a_stop() {
    let lab = Lab::new();
    lab.source.sql("CREATE UNLOGGED TABLE t (n int)");
    let run = || {
        lab.run("- { transfer: s, from: source, table: t, cursor: n }\n- { load: t, to: files, file: t.parquet, type: insert }")
    };
    let mut late = Session::postgres(&lab.source);
    late.sql("BEGIN; INSERT INTO t VALUES (1)");
    lab.source.sql("INSERT INTO t SELECT generate_series(2, 1010000)");
    run().succeeded();
    late.sql("COMMIT");
    run().failed(1, &["committed too far behind", "reset"]);
}
