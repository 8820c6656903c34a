//! A load that starts while its input is still being written.

use crate::lab::{Holding, Lab, eventually};

/// Rows that take much memory and little work, and then a wait for the table `gate`.
const SOURCE: &str = "CREATE TABLE gate (last int); INSERT INTO gate VALUES (1);
    CREATE FUNCTION behind_gate() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT 1 / last FROM gate); END';
    CREATE VIEW t AS SELECT n AS id, CASE WHEN n < 400 THEN repeat('x', 100000) ELSE behind_gate()::text END AS body
        FROM generate_series(1, 400) n";
const JOB: &str =
    "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: replace }";
const SUMS: &str = "SELECT count(*), sum(id), sum(length(body)) FROM t";

fn lab() -> Lab {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql(SOURCE);
    lab.target.sql("CREATE TABLE t AS SELECT 0 AS id, 'old' AS body");
    lab
}

/// A run whose transfer stops at the gate, and whose load has started. A head start needs brisk first segments,
/// which a busy machine does not always give, so a run without one is cancelled and another takes its place.
fn ahead(lab: &Lab) -> (Holding, String) {
    /// Only the last segment before the gate passes this. The agent has judged the earlier ones by then.
    const ROWS: u64 = 200;
    eventually("a head start", || {
        let (gate, run) = (lab.source.lock("gate"), lab.start(JOB));
        lab.await_step(&run, "read", |step| step["written"].as_u64() > Some(ROWS));
        if lab.cli(&["runs", "show", &run, "--json"]).step("t")["state"] == "running" {
            return Some((gate, run));
        }
        lab.cli(&["cancel", &run]).succeeded();
        None
    })
}

#[test]
fn a_load_follows_its_transfer_and_commits_only_after_the_seal() {
    let lab = lab();
    let (gate, run) = ahead(&lab);
    assert_eq!(lab.target.sql(SUMS), "1|0|3");
    drop(gate);
    let load = lab.watch(&run).succeeded().step("t");
    assert_eq!([&load["read"], &load["inserted"], &load["attempts"]], [400, 400, 1]);
    assert_eq!(lab.target.sql(SUMS), lab.source.sql(SUMS));
}

#[test]
fn a_stalled_transfer_holds_no_transaction_and_a_failed_one_loads_nothing() {
    let lab = lab();
    let (gate, run) = ahead(&lab);
    lab.await_log("hub", "the input is not ready");
    lab.await_step(&run, "t", |step| step["state"] == "pending");
    drop(lab.target.lock("t"));
    drop(gate);
    assert_eq!(lab.watch(&run).succeeded().step("t")["attempts"], 1);
    let loaded = lab.target.sql(SUMS);
    assert_eq!(loaded, lab.source.sql(SUMS));

    lab.source.sql("UPDATE gate SET last = 0");
    let (gate, run) = ahead(&lab);
    drop(gate);
    assert_eq!(lab.watch(&run).failed(1, &["division by zero"]).step("t")["state"], "skipped");
    assert_eq!(lab.target.sql(SUMS), loaded);
}
