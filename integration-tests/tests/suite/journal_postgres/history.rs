//! A restored server stops the journal, and a restarted or crashed one does not.

use super::{JOB, follows};
use crate::lab::{Gate, Lab, OwnPostgres, eventually};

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

/// What remains of the position is all that the first release stores.
fn strip_evidence(lab: &Lab) {
    const STRIP: &str = r#"UPDATE positions SET record = json_set(json_remove(record,
        '$.position.journal.tables."public.t".facts', '$.position.journal.tables."public.t".signs'), '$.position.journal.log', '')
        WHERE record ->> '$.position.journal.tables."public.t".facts' IS NOT NULL"#;
    assert_eq!(lab.sqlite(".rowferry/jobs/job/state.db").execute(STRIP, []), Ok(1));
}

#[test]
fn a_position_without_evidence_notices_a_publication_that_leaves_changes_out() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    lab.run(JOB).succeeded();
    strip_evidence(&lab);
    let name = lab.source.sql("SELECT pubname FROM pg_publication");
    lab.source.sql(&format!("ALTER PUBLICATION {name} SET (publish = 'insert'); DELETE FROM t WHERE id = 1"));
    lab.run(JOB).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t"), "2");
}

#[test]
fn a_position_without_evidence_goes_on_without_a_reload() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    lab.run(JOB).succeeded();
    strip_evidence(&lab);
    for id in [3, 4] {
        lab.source.sql(&format!("INSERT INTO t VALUES ({id})"));
        assert_eq!(lab.run(JOB).succeeded().step("read")["read"], 1);
    }
    assert_eq!(lab.target.dump(ROWS), lab.source.dump(ROWS));
}

#[test]
fn an_attempt_that_was_cut_off_leaves_its_successors_slot_alone() {
    const LOOKED_AT_SLOT: &str = "SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'stale' AND state = 'idle' AND query LIKE '%pg_replication_slots%'";
    let mut lab = Lab::fleet(&[]);
    let job = JOB.replace("from: source", "agent: ship, from: site");
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let link = Gate::to(lab.port);
    let database = Gate::to(lab.source.port);
    lab.declare(&format!(
        "site: {{ url: '{}?application_name=stale', journal: true }}",
        lab.source.url_at(database.port)
    ));
    lab.join("ship", &["--coordinator", &format!("https://127.0.0.1:{}", link.port)]);
    database.close();
    let run = lab.start(&job);
    database.await_held();
    link.close();

    lab.declare(&format!("site: {{ url: '{}', journal: true }}", lab.source.url()));
    let invite = lab.cli(&["agents", "invite", "ship", "--replace"]).succeeded().stdout;
    lab.spawn(
        "successor",
        &["agent", "--data", "successor", "--connections", "connections.yaml", "--join", invite.trim()],
    );
    lab.watch(&run).succeeded();

    database.open();
    eventually("the stale attempt to find the slot", || {
        (lab.source.sql(LOOKED_AT_SLOT) == "1").then_some(())
    });
    link.open();
    lab.await_exit("ship");
    lab.source.sql("INSERT INTO t VALUES (2)");
    assert_eq!(lab.run_on_fleet(&job).succeeded().step("read")["read"], 1);
}
