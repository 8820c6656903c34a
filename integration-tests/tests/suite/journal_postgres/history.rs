//! A restored server stops the journal, and a restarted or crashed one does not.

use super::{JOB, follows};
use crate::lab::{Lab, OwnPostgres};

const ROWS: &str = "TABLE t";

fn followed(job: &str) -> (Lab, OwnPostgres) {
    let lab = Lab::new();
    let server = OwnPostgres::new("");
    lab.declare(&format!("site: {{ url: '{}', journal: true }}", server.url()));
    server.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE SCHEMA other; INSERT INTO t VALUES (0)");
    follows(&lab, &server, job, ROWS);
    (lab, server)
}

fn job() -> String {
    JOB.replace("from: source", "from: site")
}

/// Lets the log grow well past any position, without a change to a followed table.
fn grow_log(server: &OwnPostgres) {
    server.sql(
        "DROP TABLE IF EXISTS other.filler; CREATE TABLE other.filler AS SELECT generate_series(1, 20000)",
    );
}

#[test]
fn a_restored_server_stops_the_journal_until_a_person_decides() {
    let job = job();
    let (lab, mut server) = followed(&job);
    server.back_up();
    for a_run_sees_the_short_log in [false, true] {
        server.sql("INSERT INTO t SELECT generate_series(1, 20)");
        follows(&lab, &server, &job, ROWS);
        let before = lab.target.dump(ROWS);
        server.restore();
        if a_run_sees_the_short_log {
            lab.run(&job).failed(1, &["past the end", "rowferry reset"]);
        }
        server.sql("INSERT INTO t SELECT generate_series(101, 140)");
        grow_log(&server);
        for _ in 0..2 {
            lab.run(&job).failed(1, &["changes may be missing", "rowferry reset"]);
        }
        assert_eq!(lab.target.dump(ROWS), before);

        server.sql("DELETE FROM t WHERE id > 0");
        lab.cli(&["reset", "job.yaml"]).succeeded();
        follows(&lab, &server, &job, ROWS);
        server.back_up();
    }
}

#[test]
fn a_restore_that_undoes_only_a_snapshot_stops_too_and_on_gap_reloads() {
    let job = job();
    let (lab, mut server) = followed(&job);
    server.back_up();
    server.sql("ALTER TABLE t ALTER id TYPE int USING id + 7");
    follows(&lab, &server, &job, ROWS);
    server.restore();
    grow_log(&server);
    lab.run(&job).failed(1, &["restore from a backup"]);
    assert_eq!(lab.target.sql(ROWS), "7");

    let reloading = job.replace("mode: journal", "mode: journal, on_gap: reload");
    assert!(follows(&lab, &server, &reloading, ROWS).contains("on_gap: reload"));
    server.sql("INSERT INTO t VALUES (1)");
    assert_eq!(follows(&lab, &server, &job, ROWS), "");

    // This backup has the slot of the journal before the reload.
    server.restore();
    grow_log(&server);
    grow_log(&server);
    lab.run(&job).failed(1, &["restore from a backup"]);
}

#[test]
fn restarts_and_crashes_that_lose_nothing_do_not_stop_the_journal() {
    let job = job();
    let (lab, mut server) = followed(&job);
    for id in 1..=4 {
        server.sql(&format!("INSERT INTO t VALUES ({id})"));
        assert_eq!(follows(&lab, &server, &job, ROWS), "");
        // After a crash, the slot stands where the last checkpoint has left it.
        if id % 2 == 0 {
            server.restart();
        } else {
            server.crash();
        }
    }
    assert_eq!(follows(&lab, &server, &job, ROWS), "");
}
